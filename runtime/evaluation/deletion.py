"""Case deletion: what the fit owes to one subject, and how that subject fares under the others' estimates."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from mflc.grammar.diagnostic import MflError
from mflc.runtime.data.study import Study
from mflc.runtime.evaluation.resampling import lent, observed_subjects, outcome, refit
from mflc.runtime.evaluation.residuals import residuals
from mflc.runtime.evaluation.uncertainty import Uncertainty, uncertainty_of
from mflc.runtime.fitting import estimation
from mflc.runtime.fitting.modes import search_modes
from mflc.runtime.fitting.problem import REPORTING
from mflc.runtime.fitting.result import Estimate
from mflc.runtime.fitting.standard import of_subjects
from mflc.runtime.storage import Record, estimate_digest
from mflc.runtime.work.jobs import RecordJob

MEASURES = ("dofv", "cook", "covariance_ratio", "parameter", "shift", "shift_se", "held_out_dofv", "rms_cwres", "p")


@dataclass(frozen=True)
class Deletion(RecordJob):
    original: Estimate
    uncertainty: Uncertainty  # the original's
    subject: int

    def run(self, study: Study) -> Record:
        everyone = observed_subjects(study)
        subjects = everyone[everyone != self.subject]
        others, parent, before = of_subjects(study, subjects)[0], lent(self.original, subjects), math.nan
        with suppress(MflError):  # the refit then fails for the same cause, and records it
            start = estimation.evaluate(self.original.model, others)
            parent, before = replace(parent, ofv=start.ofv, jacobian=start.jacobian), start.ofv  # it must not end worse
        fit = refit(parent, others, "local")
        record, found = outcome(fit, self.original, study, others), {}
        if record["ofv"] is not None:
            found = self._shifts(record["parameters"], fit, others)
            found["dofv"] = before - fit.ofv
            if len(record["parameters"]) == len(self.uncertainty.names):  # else the others cannot predict it
                found |= self._held_out(fit, of_subjects(study, np.array([self.subject]))[0])
        kept = {name: x if isinstance(x, str) else float(x) for name, x in found.items() if _is_known(x)}
        return {"ID": study.ids[self.subject]} | dict.fromkeys(MEASURES) | kept | record

    def _shifts(self, values: dict[str, float], fit: Estimate, others: Study) -> Record:
        """By the inverse Hessian. The sandwich grows with an outlier's own gradient, and so would hide it."""
        whole = self.uncertainty
        places = [k for k, name in enumerate(whole.names) if name in values]
        if not places:
            return {}
        names, covariance = [whole.names[k] for k in places], whole.hessian[np.ix_(places, places)]
        change, errors = np.array([values[name] for name in names]) - whole.values[places], covariance.diagonal() ** 0.5
        with np.errstate(all="ignore"):
            relative, scaled = change / np.abs(whole.values[places]), change / errors
        k = np.nan_to_num(np.abs(relative if whole.failure else scaled)).argmax()
        found = {"parameter": names[k], "shift": relative[k], "shift_se": scaled[k]}
        if not whole.failure:
            found["cook"] = math.sqrt(scaled @ np.linalg.solve(covariance / np.outer(errors, errors), scaled))
            if not (rest := uncertainty_of(fit, others)).failure and rest.names == whole.names:
                ratio = np.linalg.slogdet(rest.hessian).logabsdet - np.linalg.slogdet(whole.hessian).logabsdet
                found["covariance_ratio"] = math.exp(ratio / 2)
        return found

    def _held_out(self, fit: Estimate, alone: Study) -> Record:
        """If the subject is like the others, its squared CWRES add up to about a χ² of their number."""
        from scipy.special import chdtrc

        try:
            before, after = _evaluated(self.original, alone), _evaluated(fit, alone)
        except MflError:  # its covariate lies where the others' slope gives no positive parameter
            return {"p": 0.0}
        if not math.isfinite(after.ofv):
            return {"p": 0.0}
        squares, found = residuals(after, alone)["CWRES"].dropna() ** 2, {"held_out_dofv": after.ofv - before.ofv}
        if len(squares):
            found |= {"rms_cwres": math.sqrt(squares.mean()), "p": chdtrc(len(squares), squares.sum())}
        return found

    def identity(self) -> Sequence[object]:
        return estimate_digest(self.original), self.subject

    def describe(self) -> Record:
        return {"subject": self.subject}


def _evaluated(fit: Estimate, alone: Study) -> Estimate:
    problem, _, x = estimation.at_stated_values(fit.model, alone, scoring=False)
    problem.accuracy = REPORTING
    modes = search_modes(problem, x).best
    return replace(fit, ofv=float(modes.objectives.sum()), etas=problem.etas_of(x, modes.points))


def _is_known(value: str | float) -> bool:
    return isinstance(value, str) or math.isfinite(value)
