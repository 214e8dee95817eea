"""Made-up studies, and a brute-force solver of their records that shares nothing with mflc's."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.special import gammainc

from mflc.inputs.loading import read_data, read_spec
from mflc.runtime.fitting import estimation
from mflc.runtime.fitting.binding import bind
from mflc.runtime.fitting.initial import starting_values
from mflc.runtime.fitting.problem import Problem

VALUES = {
    **{"CL": 4.0, "VC": 30.0, "CLMM": 6.0, "KM": 1.2, "BIO": 0.7},
    **{"MAT": 1.3, "MDT": 0.83, "N": 3.4, "LAMBDA": 1.7, "K": 1.6},
    **{"QP1": 7.0, "VP1": 20.0, "QP2": 2.0, "VP2": 12.0, "QP3": 11.0, "VP3": 5.0},
}
TIMES = (0.1, 0.3, 0.7, 1.1, 2.0, 3.5, 6.0, 11.5, 12.2, 13.4, 16.0, 24.0, 36.0)


def dose(time, amount=100.0, **columns):
    return {"TIME": time, "EVID": 1, "AMT": amount, **columns}


def samples(*times, **columns):
    return [{"TIME": time, "EVID": 0, "DV": 1.0, **columns} for time in times]


def table(*subjects):
    rows = [{"ID": i + 1, **row} for i, subject in enumerate(subjects) for row in subject]
    return pd.DataFrame(rows).fillna(0)


def in_time(*rows):
    return sorted(rows, key=lambda row: row["TIME"])


TWO_DOSES = in_time(dose(0), dose(12, 50), *samples(*TIMES))


def inits(values, prefix=""):
    return "".join(f"\nINIT({prefix}{name}, {float(value)!r})" for name, value in values.items())


def option(structure, keyword, default):
    found = re.search(rf"{keyword}\(([^)]*)\)", structure)
    return found[1].replace(" ", "") if found else default


def values_of(structure, **changes):
    """The individual parameters that a built-in structure has."""
    absorption, transits = option(structure, "ABSORPTION", "FO"), option(structure, "TRANSITS", "0")
    elimination = option(structure, "ELIMINATION", "FO")
    names = ["VC", *{"FO": ["CL"], "MIX-FO-MM": ["CL", "CLMM", "KM"]}.get(elimination, ["CLMM", "KM"])]
    names += {"INST": [], "WEIBULL": ["LAMBDA", "K"]}.get(absorption, ["MAT"] * ("NODEPOT" not in transits))
    names += ["MDT"] * (transits != "0" or absorption == "SEQ-ZO-FO" or "LAGTIME(ON)" in structure)
    names += ["N"] * (transits == "N") + ["BIO"] * ("IVORAL" in structure)
    names += [f"{kind}P{j + 1}" for j in range(int(option(structure, "PERIPHERALS", 0))) for kind in "QV"]
    return {name: VALUES[name] for name in names} | changes


def typical(structure, values):
    return f"{structure}; IIV(NONE){inits(values, 'POP_')}"


def model_and_study(spec, data):
    loaded = read_data(read_spec(spec, data, fitting=True))
    assert not [d for d in loaded.diagnostics if d.severity == "error"]
    return loaded.space.model(), loaded.study


def problem_at(spec, data, integrate=False):
    """The problem, and the coordinates of the spec's values."""
    problem = Problem(bind(*model_and_study(spec, data)), integrate=integrate)
    values = starting_values(problem)
    problem.anchor(values)
    return problem, problem.coordinates.encode(values)


def individual_predictions(spec, data, variances, generator):
    """Predictions at independent normal etas with these variances, and the etas."""
    model, study = model_and_study(spec, data)
    etas = {name: generator.normal(0, variance**0.5, len(study.ids)) for name, variance in variances.items()}
    return estimation.predict(model, study, etas), etas


def observed(data, values):
    data = data.copy()
    data.loc[data["EVID"] == 0, "DV"] = values
    return data


@dataclass
class Entry:
    compartment: int
    cmt: int | None = None
    fraction: float = 1.0
    lag: float = 0.0
    duration: float = 0.0
    rate: float = 0.0
    cumulative: Callable | None = None


@dataclass
class Kinetics:
    """dx/dt = matrix x + nonlinear(x) + inputs."""

    matrix: np.ndarray
    entries: list[Entry]
    output: Callable
    nonlinear: Callable | None = None
    initial: tuple | float = 0.0
    method: str = "LSODA"


def rate_matrix(size, flows):
    matrix = np.zeros((size, size))
    for source, target, rate in flows:
        matrix[source, source] -= rate
        if target is not None:
            matrix[target, source] += rate
    return matrix


def builtin(structure, p):
    """The equations in docs/language.md. The central compartment comes first, and the absorption chain last."""
    absorption = option(structure, "ABSORPTION", "FO")
    count, _, depot = option(structure, "TRANSITS", "0").partition(",")
    flows, last = [(0, None, p.get("CL", 0) / p["VC"])], int(option(structure, "PERIPHERALS", 0))
    for j in range(1, last + 1):
        flows += [(0, j, p[f"QP{j}"] / p["VC"]), (j, 0, p[f"QP{j}"] / p[f"VP{j}"])]
    chain = [1 / p["MAT"]] if absorption in ("FO", "SEQ-ZO-FO") and depot != "NODEPOT" else []
    if length := 0 if count == "N" else int(count) + (depot == "NODEPOT"):
        chain += [length / p["MDT"]] * length
    entry = Entry(0, fraction=p.get("BIO", 1), lag=p["MDT"] if "LAGTIME(ON)" in structure else 0)
    for place, rate in enumerate(chain, last + 1):
        flows.append((place, entry.compartment, rate))
        entry.compartment = place
    if absorption in ("ZO", "SEQ-ZO-FO"):
        entry.duration = 2 * p["MAT" if absorption == "ZO" else "MDT"]
    if absorption == "WEIBULL":
        entry.cumulative = lambda age: -np.expm1(-((age / p["LAMBDA"]) ** p["K"]))
    if count == "N":
        entry.cumulative = lambda age: gammainc(p["N"], age * p["N"] / p["MDT"])
    entries, size = [entry], 1 + last + len(chain)
    if "IVORAL" in structure:
        entry.cmt, entries = 1, [entry, Entry(0, cmt=2)]
    central = np.eye(size)[0]

    def saturable(x):
        return -central * p["CLMM"] * p["KM"] * x[0] / (p["KM"] * p["VC"] + abs(x[0]))

    return Kinetics(rate_matrix(size, flows), entries, lambda x: x[0] / p["VC"], saturable if "KM" in p else None)


class _Body:
    def __init__(self, kinetics, time):
        self.time, self.amounts = time, np.zeros(len(kinetics.matrix)) + kinetics.initial
        self.boluses, self.infusions, self.curves = [], [], []

    def give(self, kinetics, row, times):
        for entry in (entry for entry in kinetics.entries if entry.cmt in (None, row.get("CMT"))):
            amount, stated = entry.fraction * row["AMT"], row.get("RATE", 0)
            rate = stated if stated > 0 else amount / entry.duration if entry.duration else entry.rate
            starts = np.array(times) + entry.lag
            if entry.cumulative:
                self.curves.append((starts, entry.compartment, amount, entry.cumulative))
            elif rate:
                self.infusions += [(start, start + amount / rate, entry.compartment, rate) for start in starts]
            else:
                self.boluses += [(start, entry.compartment, amount) for start in starts]

    def run(self, kinetics, end):
        cuts = [b[0] for b in self.boluses] + [t for i in self.infusions for t in i[:2]]
        cuts += [t for curve in self.curves for t in curve[0]]
        for time in sorted({t for t in cuts if self.time <= t < end} | {end}):
            if time > self.time:
                self._flow(kinetics, time - self.time)
            self.time = time
            for _, compartment, amount in (b for b in self.boluses if b[0] == time):
                self.amounts[compartment] += amount
            self.boluses = [b for b in self.boluses if b[0] > time]
            self.infusions = [i for i in self.infusions if i[1] > time]

    def _flow(self, kinetics, length):
        size = len(self.amounts)
        inflow = np.zeros(size)
        for start, _, compartment, rate in self.infusions:
            inflow[compartment] += rate * (start <= self.time)
        if not (kinetics.nonlinear or self.curves):
            augmented = np.zeros((size + 1, size + 1))
            augmented[:size, :size], augmented[:size, size] = kinetics.matrix, inflow
            augmented[size, 0] = 1e-30  # SciPy's path for triangular matrices fails where rates nearly coincide
            self.amounts = expm(augmented * length)[:size] @ np.append(self.amounts, 1)
            return

        def arrived(t):
            total = np.zeros(size)
            for starts, compartment, amount, cumulative in self.curves:
                total[compartment] += amount * cumulative(np.maximum(self.time - starts + t, 0)).sum()
            return total

        before = arrived(0)

        def slope(t, y):  # y leaves out what the curves have brought, whose rate may be infinite
            x = y + (arrived(t) - before) if self.curves else y
            return kinetics.matrix @ x + inflow + (kinetics.nonlinear(x) if kinetics.nonlinear else 0)

        solution = solve_ivp(slope, (0, length), self.amounts, kinetics.method, rtol=1e-10, atol=1e-11)
        assert solution.success
        self.amounts = solution.y[:, -1] + (arrived(length) - before)


def brute_force(rows, kinetics, history=400.0):
    """One subject's predictions. `kinetics` may depend on the row. A steady state is `history` hours of dosing."""
    body, results = None, []
    for row in rows:
        now, time, steady = kinetics(row) if callable(kinetics) else kinetics, row["TIME"], row.get("SS", 0)
        if body is None or row["EVID"] in (3, 4) or steady == 1:
            body = _Body(now, time)
        body.run(now, time)
        if steady:
            past = _Body(now, time - history)
            if row["AMT"]:
                past.give(now, row, time - row["II"] * np.arange(1, history // row["II"]))
            else:
                entry = next(entry for entry in now.entries if entry.cmt in (None, row.get("CMT")))
                past.infusions.append((past.time, time, entry.compartment, row["RATE"]))
            past.run(now, time)
            body.amounts += past.amounts - now.initial
            body.boluses += past.boluses
            body.infusions += past.infusions
            body.curves += past.curves
        if row.get("AMT"):
            body.give(now, row, time + row.get("II", 0) * np.arange(row.get("ADDL", 0) + 1))
        if row["EVID"] == 0:
            results.append(now.output(body.amounts))
    return np.array(results)


def assert_close(actual, expected, tolerance, floor=1e-3):
    """Relative to each value, down to `floor` times the largest."""
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * floor * np.abs(expected).max())
