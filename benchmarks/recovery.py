"""Simulates datasets from varied true models, searches each, and sets the winner beside the refitted true model.

A dataset depends on its seed alone. Seeds that the results file holds are not run again, unless they ended in an error.
"""

import json
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import click
import numpy as np
import pandas as pd
from scipy.stats import binomtest

import mflc
from benchmarks.shared import header, row
from mflc.compiler.model import Model
from mflc.runtime.data.dataset import read_study
from mflc.runtime.fitting import estimation

T = TypeVar("T")
Result = dict[str, Any]

WITHIN, REQUIRED = 1.0, 0.95
NOISE = ("NOISE", "COIN")  # a continuous and a binary column that act on nothing
TARGETS = ("CL", "CLMM", "VC")
COMMON = """PERIPHERALS(0..1)
IIV?(@PK, EXP); COVARIANCE?(IIV, @IIV)
ERROR([PROP, COMBINED, POWER]); ERROR?(IIV)
COVARIATE?([CL, VC], [WT, NOISE], POW); COVARIATE?([CL, VC], [SEX, COIN], CAT)
"""
SPACES = {
    "ORAL": "ROUTE(ORAL); ABSORPTION([FO, ZO]); LAGTIME([OFF, ON]); TRANSITS([0, 3], DEPOT)\n" + COMMON,
    "IV": "ROUTE(IV); ELIMINATION([FO, MM])\n" + COMMON.replace("[CL, VC]", "[CL, CLMM, VC]"),
}
# Each true option with its typical values, in h, mg and L
STRUCTURES = {
    "ORAL": (
        ("ABSORPTION(FO)", {"CL": 4, "MAT": 1.0}),
        ("ABSORPTION(ZO)", {"CL": 4, "MAT": 1.2}),
        ("LAGTIME(ON)", {"CL": 4, "MAT": 1.0, "MDT": 0.3}),
        ("TRANSITS(3, DEPOT)", {"CL": 4, "MAT": 0.8, "MDT": 0.8}),
    ),
    "IV": (("ELIMINATION(FO)", {"CL": 4}), ("ELIMINATION(MM)", {"CLMM": 6, "KM": 3})),
}
ERRORS = (
    ("PROP", {"SIGMA_PROP": 0.02}),
    ("COMBINED", {"SIGMA_PROP": 0.01, "SIGMA_ADD": 0.002}),
    ("POWER", {"SIGMA_PROP": 0.02, "POP_POWER": 0.7}),
)
DOSES = (100, 200, 400)
TIMES = np.array([0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 20, 24])
COMPONENTS: dict[str, Callable[[Model], object]] = {
    "Absorption and delay": lambda m: (m.structure.absorption, m.structure.lag, m.structure.transits),
    "Distribution": lambda m: m.structure.peripherals,
    "Elimination": lambda m: m.structure.elimination,
    "Etas": lambda m: [eta.parameter for eta in m.iiv.etas],
    "Covariances": lambda m: m.iiv.covariances,
    "IOV": lambda m: [eta.parameter for eta in m.iov.etas],
    "Residual error": lambda m: (m.error.form, m.error.iiv),
    "Covariates": lambda m: sorted((e.parameter, e.covariate) for e in m.covariates),
}


@dataclass(frozen=True)
class Case:
    design: str
    truth: str  # one model, with its values
    space: str
    open_components: tuple[str, ...]
    data: pd.DataFrame


def simulate(seed: int) -> Case:
    random = np.random.default_rng(seed)

    def pick(options: Sequence[T]) -> T:
        return options[random.integers(len(options))]

    design, route = ("rich", "sparse")[seed % 2], "ORAL" if random.random() < 0.7 else "IV"
    occasions = 2 if random.random() < 0.2 else 1
    (structure, typical), (error, sigmas) = pick(STRUCTURES[route]), pick(ERRORS)
    lines, clearance = [f"ROUTE({route})", structure, f"ERROR({error})"], next(iter(typical))
    typical = typical | {"VC": 40}
    if random.random() < 0.4:
        lines.append("PERIPHERALS(1)")
        typical |= {"QP1": 10, "VP1": 60}
    values = {f"POP_{name}": x * random.uniform(0.8, 1.25) for name, x in typical.items()} | sigmas

    # A lag has no eta, so that no sample precedes the drug.
    optional = [name for name in ("MAT", "VP1", "MDT" * ("TRANSITS" in structure)) if name in typical]
    varying = [clearance, "VC", *(name for name in optional if random.random() < 0.6)]
    variances = {name: random.uniform(0.04, 0.15) for name in varying}
    omega = np.diag(list(variances.values()))
    lines.append(f"IIV([{', '.join(varying)}], EXP)")
    values |= {f"IIV_{name}": variance for name, variance in variances.items()}
    if random.random() < 0.5:
        lines.append(f"COVARIANCE(IIV, [{clearance}, VC])")
        values[f"IIV_{clearance}_IIV_VC"] = omega[0, 1] = omega[1, 0] = 0.6 * np.sqrt(omega[0, 0] * omega[1, 1])
    for parameter, column, size in ((clearance, "WT", 0.75), ("VC", "WT", 1.0), (clearance, "SEX", 0.5)):
        if random.random() < 0.35:
            form, reference, suffix = ("POW", 70, "") if column == "WT" else ("CAT", 0, "_1")
            lines.append(f"COVARIATE({parameter}, {column}, {form}); REFERENCE({column}, {reference})")
            values[f"POP_{parameter}{column}{suffix}"] = size

    count = int(random.integers(20, 31)) if design == "rich" else 40
    draws = np.linalg.cholesky(omega) @ random.standard_normal((len(varying), count))
    etas = {f"ETA_{name}": drawn for name, drawn in zip(varying, draws, strict=True)}
    if occasions > 1 and random.random() < 0.7:
        lines.append(f"IOV({clearance}, EXP)")
        values[f"IOV_{clearance}"] = 0.04
        etas |= {f"KAPPA_{clearance}_{k + 1}": random.normal(0, 0.2, count) for k in range(occasions)}
    scales = np.ones(count)
    if random.random() < 0.2:
        lines.append("ERROR(IIV)")
        values["IIV_RUV"], scales = 0.09, np.exp(random.normal(0, 0.3, count))

    truth = "\n".join([*lines, *(f"INIT({name}, {value:.6g})" for name, value in values.items())])
    data = _records(random, count, design, occasions)
    model, samples = mflc.compile(truth).model(), data["EVID"] == 0
    f = estimation.predict(model, read_study(data, model.data, need_dv=False), etas)
    variance = values["SIGMA_PROP"] * f ** (2 * values.get("POP_POWER", 1)) + values.get("SIGMA_ADD", 0)
    spread, dv = np.sqrt(variance) * scales[data["ID"][samples] - 1], np.zeros(len(f))
    while (redrawn := dv <= 0).any():  # an assay reports no negative value
        dv[redrawn] = random.normal(f, spread)[redrawn]
    data.loc[samples, "DV"] = dv
    closed = {"Elimination" if route == "ORAL" else "Absorption and delay", "IOV" * (occasions == 1)}
    space = SPACES[route] + "IOV?(@IIV, EXP)\n" * (occasions > 1)
    return Case(design, truth, space, tuple(name for name in COMPONENTS if name not in closed), data)


def _records(random: np.random.Generator, count: int, design: str, occasions: int) -> pd.DataFrame:
    """Rich: 12 samples, or 6 on each of two occasions. Sparse: one from each third of the times, on each occasion."""
    rows = []
    for subject in range(1, count + 1):
        weight, noise = np.round(70 * np.exp(random.normal(0, 0.25, 2)), 1)
        traits = {"ID": subject, "WT": weight, "SEX": random.integers(2), "NOISE": noise, "COIN": random.integers(2)}
        for k in range(occasions):
            times = TIMES[k::occasions] if design == "rich" else [random.choice(w) for w in TIMES.reshape(3, -1)]
            shared = traits | ({"OCC": k + 1} if occasions > 1 else {}) | {"DV": 0.0}
            rows.append(shared | {"TIME": 168 * k, "AMT": DOSES[subject % len(DOSES)], "EVID": 4 if k else 1})
            rows += [shared | {"TIME": 168 * k + t, "AMT": 0, "EVID": 0} for t in times]
    return pd.DataFrame(rows)


def trial(seed: int) -> Result:
    case, began = simulate(seed), time.perf_counter()
    result: Result = {"seed": seed, "design": case.design, "truth": case.truth}
    try:
        true, final = mflc.fit(case.truth, case.data), mflc.run(case.space, case.data, workers=1).final
    except Exception as error:  # it counts as a miss, and the study goes on
        return result | {"error": f"{type(error).__name__}: {error}"}
    entered = {(e.parameter, e.covariate) for e in final.model.covariates}
    return result | {
        "selected": final.mfl,
        "true_bic": true.bic,
        "bic": final.bic,
        "recovered": {c: COMPONENTS[c](final.model) == COMPONENTS[c](true.model) for c in case.open_components},
        "noise": sum(column in NOISE for _, column in entered),
        "noise_offered": len(NOISE) * sum(f"POP_{name}" in final.parameters for name in TARGETS),
        "seconds": time.perf_counter() - began,
    }


def report(results: Sequence[Result], nominal: float) -> bool:
    """Prints the table, and says whether both targets are met."""

    def close(r: Result) -> bool:
        return "error" not in r and r["bic"] <= r["true_bic"] + WITHIN

    def of(component: str) -> Callable[[Result], tuple[int, int]]:
        return lambda r: (r.get("recovered", {}).get(component, 0), component in r.get("recovered", {}))

    def noise(r: Result) -> tuple[int, int]:
        return r.get("noise", 0), r.get("noise_offered", 0)

    rows: dict[str, Callable[[Result], tuple[int, int]]] = {
        "Searches that finished": lambda r: ("error" not in r, 1),
        f"BIC no more than {WITHIN:g} above the true model's": lambda r: (close(r), 1),
        **{f"{component} recovered": of(component) for component in COMPONENTS},
        "Every component recovered": lambda r: ("error" not in r and all(r["recovered"].values()), 1),
        "Noise effects that entered": noise,
    }

    def total(count: Callable[[Result], tuple[int, int]], *designs: str) -> tuple[int, int]:
        pairs = [count(r) for r in results if r["design"] in designs]
        return sum(hits for hits, _ in pairs), sum(chances for _, chances in pairs)

    header("", "Rich:", "Sparse:", "All:")
    for title, count in rows.items():
        totals = [total(count, *designs) for designs in (["rich"], ["sparse"], ["rich", "sparse"])]
        row(title, *(f"{k} of {n}" if n else "" for k, n in totals))
    entered, offered = total(noise, "rich", "sparse")
    if offered:
        interval = "{:.2%} to {:.2%}".format(*binomtest(entered, offered).proportion_ci())
        seconds = np.median([r["seconds"] for r in results if "seconds" in r])
        print(f"\nNoise enters at {entered / offered:.2%} (95% interval {interval}); nominal {nominal:.2%}.")
        print(f"A dataset took a median of {seconds:.1f} s on one core.")
    for r in (r for r in results if not close(r)):
        miss = r["error"].splitlines()[0] if "error" in r else f"{r['bic'] - r['true_bic']:.1f} above"
        print(f"- Seed {r['seed']}: {miss}")
    return sum(map(close, results)) >= REQUIRED * len(results) and entered <= nominal * offered


@click.command(help=__doc__)
@click.option("--results", "path", required=True, type=click.Path(dir_okay=False, path_type=Path))
@click.option("--datasets", default=100, show_default=True, type=click.IntRange(1))
@click.option("--first-seed", default=0, show_default=True, type=click.IntRange(0))
@click.option("--workers", default=2, show_default=True, type=click.IntRange(1))
@click.option("--nominal", default=0.01, show_default=True, help="The level at which the search keeps a covariate.")
def main(path: Path, datasets: int, first_seed: int, workers: int, nominal: float) -> None:
    seeds = range(first_seed, first_seed + datasets)
    with path.open("a+", encoding="utf-8") as file, ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        file.seek(0)
        results = {r["seed"]: r for r in map(json.loads, file) if r["seed"] in seeds and "error" not in r}
        try:
            for future in as_completed([pool.submit(trial, seed) for seed in seeds if seed not in results]):
                result = future.result()
                results[result["seed"]] = result
                print(json.dumps(result), file=file, flush=True)
                print(f"{len(results)} of {datasets}", end="\r", file=sys.stderr)
        finally:
            pool.shutdown(cancel_futures=True)
    sys.exit(int(not report([results[seed] for seed in seeds], nominal)))


if __name__ == "__main__":
    main()
