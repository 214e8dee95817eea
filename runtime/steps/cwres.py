"""The search for the residual error that screens the conditional weighted residuals, and fits what they suggest."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import chdtrc, logsumexp

from mflc.compiler.model import Model
from mflc.compiler.statistics import cut_of
from mflc.compiler.summary import change
from mflc.runtime.arrays import Floats
from mflc.runtime.data.study import Study
from mflc.runtime.evaluation.residuals import residuals
from mflc.runtime.fitting.outputs import output_column
from mflc.runtime.fitting.result import Estimate
from mflc.runtime.ranking import likelihood_ratio
from mflc.runtime.search import Routine
from mflc.runtime.steps.error import cuts_of, differences
from mflc.runtime.steps.visit import Visit

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(31)


def search(visit: Visit, *, p_value: float = 0.001) -> Routine[None]:
    for dvid in visit.incumbent.errors:
        yield from _search(visit, dvid, p_value)


def _search(visit: Visit, dvid: int, alpha: float) -> Routine[None]:
    path = visit.path
    assert path.study
    every = visit.choices.errors(visit.incumbent, cuts_of(visit, dvid), dvid)
    models = [model for model in every if not visit.choices.space.excludes(model)]
    barred: set[str] = set()
    while np.isfinite(path[current := visit.incumbent].ofv):
        offered = {
            m: kind
            for m in models
            if (kind := _extension(current, m, dvid)) and barred.isdisjoint(differences(current, m, dvid))
        }
        if not offered:
            break
        residuals = Residuals(path[current], path.study, dvid)
        tests = {model: residuals.test(kind) for model, kind in offered.items()}
        best = max(tests, key=lambda model: tests[model][0])
        found = (
            f"{change(current, best)} lowers the OFV of the CWRES by {tests[best][0]:.2f} (p = {tests[best][1]:.2g})"
        )
        if tests[best][1] >= alpha:
            visit.adopt(current, f"the best of {len(tests)} extensions is not significant at {alpha:g}: {found}")
            break
        yield from visit.screen([best], current)
        yield from visit.deepen([best])
        drop, _, p = likelihood_ratio(path[current], path[best])
        verdict = "confirm" if p < alpha and visit.passes(best) else "do not confirm"
        visit.adopt(
            best if verdict == "confirm" else current, f"{found}; the data {verdict} it ({drop:.2f}, p = {p:.2g})"
        )
        barred.update(differences(current, best, dvid))
    # CWRES have no model for these options.
    current = visit.incumbent
    others = (
        m
        for m in models
        if differences(current, m, dvid) == ["correlation"]
        or (
            differences(current, m, dvid) == ["form"]
            and not {current.errors[dvid].form, m.errors[dvid].form} <= {"PROP", "POWER", "COMBINED"}
        )
    )
    yield from visit.compare(others, "error models that CWRES cannot screen")


def _extension(model: Model, other: Model, dvid: int) -> str | float | None:
    """What `other` adds, if CWRES can show it: a form, IIV, or the time at which the error changes."""
    before, after = model.errors[dvid], other.errors[dvid]
    match differences(model, other, dvid):
        case ["form"] if before.form == "PROP" and after.form in ("POWER", "COMBINED"):
            return after.form
        case ["iiv"] if after.iiv:
            return "IIV"
        case ["time"] if not before.time_varying:
            return cut_of(other, dvid)
    return None


class Residuals:
    """CWRES = θ + η + ε, where an extension shapes the variance of ε."""

    def __init__(self, estimate: Estimate, study: Study, dvid: int = 1) -> None:
        table, design = residuals(estimate, study), study.design
        usable = (np.isfinite(table["CWRES"]) & (table["IPRED"] > 0)).to_numpy()
        usable = usable & (output_column(estimate.model, study)[design.scored] == dvid)
        self.values, self.times = table["CWRES"].to_numpy()[usable], table["TAD"].to_numpy()[usable]
        predictions = table["IPRED"].to_numpy()[usable]
        self.levels = np.log(predictions / np.median(predictions))
        self.subject = np.unique(design.subject[design.scored][usable], return_inverse=True)[1]
        self.base = self._fit(None)

    def test(self, extension: str | float) -> tuple[float, float]:
        """The drop in OFV and its p value. The extension is POWER, COMBINED, IIV, or the time of a change."""
        drop = max(self.base - self._fit(extension), 0.0)
        return drop, float(chdtrc(1, drop))

    def _fit(self, extension: str | float | None) -> float:
        start = [0.0, 0.1, 0.0, {"COMBINED": -3.0, "IIV": 0.3}.get(str(extension), 0.0)]
        bounds = [(-5, 5), (0, 5), (-15, 5), (-40, 15) if extension == "COMBINED" else (-5, 5)]
        return float(minimize(self._ofv, start, (extension,), "L-BFGS-B", bounds=bounds).fun)

    def _ofv(self, x: Floats, extension: str | float | None) -> float:
        """Exact in η, and by quadrature in the eta on the error."""
        mean, spread, log_variance, size = x
        shape = np.zeros(len(self.values))
        if extension == "POWER":
            shape = 2 * size * self.levels
        elif extension == "COMBINED":
            shape = np.logaddexp(0, size - 2 * self.levels)
        elif isinstance(extension, float):
            shape = 2 * size * (self.times < extension)
        logs, errors = np.clip(log_variance + shape, -200, 200), self.values - mean
        weights = np.exp(-logs)
        count, total, w, we, wee = (
            np.bincount(self.subject, terms)[:, None]
            for terms in (None, logs, weights, weights * errors, weights * errors**2)
        )
        nodes, masses = (_NODES, _WEIGHTS / _WEIGHTS.sum()) if extension == "IIV" else (np.zeros(1), np.ones(1))
        precision = np.exp(-2 * size * nodes)
        inflation = 1 + spread**2 * w * precision
        ofvs = (
            total
            + count * 2 * size * nodes
            + np.log(inflation)
            + wee * precision
            - (spread * we * precision) ** 2 / inflation
        )
        return float(-2 * np.sum(logsumexp(-ofvs / 2, axis=1, b=masses)))
