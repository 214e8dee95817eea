"""Prints the tables of docs/evaluation.md: standard errors and CWRES beside NONMEM's, at its estimates.

Where they differ, a third calculation decides. It reads only the case's files, and uses nothing of mflc. The
formulas in FOLDER/nonmem/*.json run as Python code, so name only a folder that you trust.
"""

import json
from itertools import combinations_with_replacement

import click
import numpy as np
import pandas as pd

import mflc
from benchmarks.shared import header, reference_option, row
from tests import nonmem_cases

FUNCTIONS = {"exp": np.exp, "log": np.log, "where": np.where}


class Independent:
    """One compartment in closed form. Slopes are by complex steps, and modes by Newton's method."""

    def __init__(self, case, reference):
        data = pd.read_csv(reference / case["dataset"])
        self.case, self.model, self.final = case, case["model"], case["final"]
        self.samples = data[data["MDV"] == 0].reset_index()
        self.subject = pd.factorize(self.samples["ID"])[0]
        doses = data[data["EVID"] == 1].reindex(columns=["ID", "TIME", "AMT", "II"], fill_value=0).reset_index()
        pairs = self.samples.reset_index(names="sample").merge(doses, on="ID", suffixes=("", "_DOSE"))
        pairs = pairs[pairs["index_DOSE"] < pairs["index"]]
        self.interval = pairs["II_DOSE" if "II" in data else "II"]
        latest = pairs["index_DOSE"].where(self.interval > 0, 0).groupby(pairs["sample"]).transform("max")
        kept = pairs["index_DOSE"] >= latest  # a steady state replaces what came before
        pairs, self.interval = pairs[kept], self.interval[kept].to_numpy()
        self.sample, self.age = pairs["sample"].to_numpy(), (pairs["TIME"] - pairs["TIME_DOSE"]).to_numpy()
        self.amount = self.model["structure"].get("dose_amount") or pairs["AMT_DOSE"].to_numpy()
        self.columns = {name: column.to_numpy() for name, column in self.samples.items()}
        self.size = size = len(self.final["omega"])
        errors = case["standard_errors"]
        self.places = [(kind, key) for kind in ("theta", "sigma") for key in errors[kind]]
        self.cells = [(a, b) for a, b in combinations_with_replacement(range(size), 2) if errors["omega"][a][b]]
        self.start, self.stored = (self.flat(values) for values in (self.final, errors))
        self.modes = np.zeros((self.subject.max() + 1, size))
        if file := case["files"]["individuals"]:  # some subjects have a second mode
            self.modes = pd.read_csv(reference / "nonmem" / file)[self.model["random_effects"]["etas"]].to_numpy()

    def flat(self, values):
        return np.array([*(values[k][n] for k, n in self.places), *(values["omega"][a][b] for a, b in self.cells)])

    def named(self, x):
        """In the form of a case's values."""
        values = {"theta": {}, "sigma": {}, "omega": np.zeros((self.size, self.size))}
        for (kind, key), value in zip(self.places, x, strict=False):
            values[kind][key] = float(value)
        for (a, b), value in zip(self.cells, x[len(self.places) :], strict=True):
            values["omega"][a, b] = values["omega"][b, a] = value
        return values | {"omega": values["omega"].tolist()}

    def moments(self, thetas, etas):
        known = FUNCTIONS | self.columns | thetas
        known |= dict(zip(self.model["random_effects"]["etas"], etas[self.subject].T, strict=True))
        for name, formula in self.model["parameters"].items():
            known[name] = eval(formula, known) + np.zeros(len(self.subject))
        k, volume = (known["CL"] / known["V"])[self.sample], known["V"][self.sample]
        age = self.age - (known["TLAG"][self.sample] if "TLAG" in known else 0)
        age = np.where(age < 0, np.where(self.interval > 0, age + self.interval, 0), age)

        def decay(rate):
            return np.exp(-rate * age) / np.where(self.interval > 0, 1 - np.exp(-rate * self.interval), 1)

        ka = known["KA"][self.sample] if "KA" in known else None
        terms = self.amount / volume * (decay(k) if ka is None else ka / (ka - k) * (decay(k) - decay(ka)))
        known["F"] = np.zeros(len(self.subject), terms.dtype)
        np.add.at(known["F"], self.sample, terms)
        return [eval(self.model["error"][part], known) + 0 * known["F"] for part in ("mean", "variance")]

    def by_subject(self, terms):
        return np.add.reduceat(terms, np.flatnonzero(np.diff(self.subject, prepend=-1)))

    def shares(self, x):
        """Each subject's OFV, by the formula in the folder's README."""
        values, method, axes = self.named(x), self.case["method"], np.eye(self.size)
        thetas, precision = values["theta"] | values["sigma"], np.linalg.inv(values["omega"])
        typical = self.moments(thetas, 0 * self.modes)[1]

        def moments(etas):
            mean, variance = self.moments(thetas, etas)
            return mean, variance if method["interaction"] else typical

        def joint(etas):
            mean, variance = moments(etas)
            terms = np.log(variance) + (self.columns[self.model["dv_column"]] - mean) ** 2 / variance
            return self.by_subject(terms) + (etas @ precision * etas).sum(axis=1)

        def slope(etas):
            return np.stack([joint(etas + 1e-30j * axis).imag * 1e30 for axis in axes], axis=1)

        etas = self.modes
        for _ in range(200):
            curvature = np.stack([slope(etas + 1e-5 * a) - slope(etas - 1e-5 * a) for a in axes], axis=1) / 2e-5
            sizes, vectors = np.linalg.eigh(curvature)
            step = (vectors @ (vectors.mT @ slope(etas)[..., None] / np.abs(sizes)[..., None]))[..., 0]
            etas = etas - step / np.maximum(1, 5 * np.abs(step).max(axis=1, keepdims=True))
            if np.abs(step).max() < 1e-8:
                break
        if not self.modes.any():
            self.modes = etas
        g, d = np.stack([np.imag(moments(etas + 1e-30j * axis)) * 1e30 for axis in axes], axis=2)
        r = moments(etas)[1][:, None, None]
        terms = g[:, None] * g[..., None] / r + d[:, None] * d[..., None] / r**2 / 2
        matrix = curvature / 2 if method["laplace"] else precision + self.by_subject(terms)
        return joint(etas) - np.linalg.slogdet(precision)[1] + np.linalg.slogdet(matrix)[1]

    def errors(self, share):
        """The sandwich, from central differences of the OFV in steps of this share of NONMEM's standard errors."""
        x, steps = self.start, np.diag(share * self.stored)
        centre = self.shares(x).sum()
        up, down = (np.array([self.shares(x + sign * step) for step in steps]) for sign in (1, -1))
        along = (up + down).sum(axis=1) - 2 * centre
        hessian = np.diag(along)
        for a, b in zip(*np.triu_indices(len(x), 1), strict=True):
            both = sum(self.shares(x + sign * (steps[a] + steps[b])).sum() for sign in (1, -1)) - 2 * centre
            hessian[a, b] = hessian[b, a] = (both - along[a] - along[b]) / 2
        influence = np.linalg.solve(hessian, (up - down) / 2)
        errors = np.sqrt((influence**2).sum(axis=1)) * steps.diagonal()
        return centre, nonmem_cases.standard_errors(self.case | {"standard_errors": self.named(errors)})


def worst(errors, others):
    name = max(others, key=lambda name: abs(errors[name] / others[name] - 1))
    return abs(errors[name] / others[name] - 1), f"{errors[name] / others[name] - 1:+z.1%} ({name})"


@click.command(help=__doc__)
@reference_option
def main(reference):
    doubts = []
    header("Case", "Estimator", "Largest difference in SE:", "In CWRES:")
    for name in nonmem_cases.TEXTS:
        case = json.loads((reference / "nonmem" / f"{name}.json").read_text("utf-8"))
        if case["minimization"] != "successful" or not case["standard_errors"]:
            continue
        fit = mflc.fit(nonmem_cases.spec(case, "final"), reference / case["dataset"], evaluate=True)
        method = "sandwich" if case["covariance_estimator"] == "sandwich" else "hessian"
        ours, stored, residuals = fit.uncertainty.standard_errors(method), nonmem_cases.standard_errors(case), ""
        if case["files"]["records"] and "CWRES" in (
            rows := pd.read_csv(reference / "nonmem" / case["files"]["records"])
        ):
            residuals = f"{(fit.residuals(replicates=0)['CWRES'] - rows['CWRES']).abs().max():.4f}"
        size, text = worst(ours, stored)
        doubts += [(case, ours, stored)] * (size > 0.05)
        row(name, method, text, residuals)
    header("Case", "Its OFV less NONMEM's:", "mflc against it:", "NONMEM against it:")
    for case, ours, stored in doubts:
        third = Independent(case, reference)
        ofv, errors = third.errors(0.02)
        cells = f"{ofv - case['ofv']:+z.4f}", worst(ours, errors)[1], worst(stored, errors)[1]
        row(case["name"], *cells)


if __name__ == "__main__":
    main()
