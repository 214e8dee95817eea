"""Jobs that fit, or search, on other sets of a study's subjects. Each result is a record that is fit for JSON."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from mflc.compiler.space import Space
from mflc.compiler.statistics import columns_used, is_variance
from mflc.compiler.summary import features_of, summary
from mflc.compiler.writer import write
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import MflError, suggest
from mflc.runtime.arrays import Floats, Integers
from mflc.runtime.data.study import Study
from mflc.runtime.evaluation.population import Population
from mflc.runtime.fitting import estimation
from mflc.runtime.fitting.problem import Problem
from mflc.runtime.fitting.result import Effort, Estimate, estimated
from mflc.runtime.fitting.standard import of_subjects
from mflc.runtime.ranking import mixed_bic
from mflc.runtime.search import Progress, Proposal, interpret
from mflc.runtime.soundness import is_sound
from mflc.runtime.storage import Record, digest, estimate_digest
from mflc.runtime.work.jobs import Candidate, RecordJob

_MOST_PREDICTIONS = 20_000_000
_INCOMPARABLE = 1e300  # as a parent's OFV, since that of other data is no mark to reach


def observed_subjects(study: Study) -> Integers:
    return np.flatnonzero(np.add.reduceat(study.records["scored"], study.starts[:-1], dtype=int))


@dataclass(frozen=True, eq=False)
class Resampler:
    """Subjects drawn with replacement, as many from each stratum as it has."""

    seed: int
    columns: tuple[str, ...]
    members: Integers  # stratum by stratum
    sizes: Integers

    @classmethod
    def of(cls, study: Study, seed: int, columns: Sequence[str]) -> "Resampler":
        subjects = np.array(sorted(observed_subjects(study).tolist(), key=study.ids.__getitem__))  # in any file order
        keys = np.column_stack([np.zeros(len(subjects)), *(_by_subject(study, name, subjects) for name in columns)])
        _, stratum, sizes = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
        if sizes.max() < 2:
            who = f"each stratum of {', '.join(columns)}" if columns else "the study"
            refuse("resampling", f"{who} has one subject, so every sample would be the study itself", None)
        return cls(seed, tuple(columns), subjects[stratum.ravel().argsort(kind="stable")], sizes)

    def subjects(self, sample: int) -> Integers:
        """From the raw bits, as NumPy keeps those alike in all its releases."""
        bits = (np.random.PCG64([self.seed, sample]).random_raw(len(self.members)) >> 1).astype(np.int64)
        firsts = np.cumsum(self.sizes) - self.sizes
        return self.members.take(np.sort(firsts.repeat(self.sizes) + bits % self.sizes.repeat(self.sizes)))


def _by_subject(study: Study, name: str, subjects: Integers) -> Floats:
    """Subjects without a value make a stratum of their own."""
    if name not in study.columns:
        hint = suggest(name, study.columns, f"the columns are {', '.join(study.columns)}")
        refuse("data-missing-column", f"there is no column {name} to stratify by", None, hint)
    low, high = (end.reduceat(study.columns[name], study.starts[:-1])[subjects] for end in (np.fmin, np.fmax))
    if (varies := low < high).any():
        message = f"{name} changes within ID {study.ids[subjects[varies].min()]}, and whole subjects are drawn"
        refuse("resampling", message, None, "stratify by a column with one value for each subject")
    return np.where(np.isnan(low), np.inf, low)


def refit(parent: Estimate, part: Study, effort: Effort) -> Estimate:
    """From the parent's estimates and modes, with its covariate references. Restarts follow if that fails."""
    # No gradient leads away from a variance of zero. Without its INIT it starts afresh, as the parent lends none.
    settings = (s for s in parent.model.settings if s.fixed or not is_variance(s.name))
    model = replace(parent.model, settings=tuple(settings))
    fit = Candidate(Proposal(model, "", 0, (parent,), effort)).run(part)
    if not fit.converged and effort != "global":
        again = Candidate(Proposal(model, "", 0, (parent,), "global")).run(part)
        fit = min(fit, again, key=lambda fit: fit.ofv + 0.1 * (not fit.converged))
    return fit


def lent(original: Estimate, subjects: Integers) -> Estimate:
    return replace(original, etas={name: eta[subjects] for name, eta in original.etas.items()}, ofv=_INCOMPARABLE)


def outcome(fit: Estimate, original: Estimate, study: Study, part: Study) -> Record:
    """A parameter that these subjects cannot give is left out, so that its start does not pass for an estimate."""
    if not math.isfinite(fit.ofv):
        return {"status": "failed", "reason": fit.failure, "ofv": None, "parameters": {}}
    known = (estimated(fit) & estimated(original)) - _idle(fit, original, study, part)
    parameters = {name: float(x) for name, x in fit.parameters.items() if name in known}
    return _status(fit) | {"ofv": float(fit.ofv), "parameters": parameters}


def _status(fit: Estimate) -> Record:
    reason = fit.failure or is_sound(fit).reason
    status = "not converged" if not fit.converged else "boundary" if reason else "converged"
    return {"status": status if math.isfinite(fit.ofv) else "failed", "reason": reason}


def _idle(fit: Estimate, original: Estimate, study: Study, part: Study) -> set[str]:
    """Thetas that move no subject's OFV, or move each as another theta does, as when all are of one sex."""
    start, now = original.parameters, fit.parameters
    unmoved = {name for name in estimated(fit) & start.keys() if math.isclose(now[name], start[name], rel_tol=1e-9)}
    lost = any(_varies(study, name) and not _varies(part, name) for name in columns_used(original.model))
    if not (unmoved or lost):
        return set()
    problem, _, x = estimation.at_stated_values(fit.model, part)
    problem.evaluate(x, problem.points_of(x, fit.etas), gradient=True)
    names = [theta.name for theta in problem.coordinates.thetas]
    scores = problem.machine.scores[: problem.machine.subjects, : len(names)]
    sizes = np.linalg.norm(scores, axis=0)
    alike = np.abs(scores.T @ scores) > (1 - 1e-9) * np.outer(sizes, sizes)
    twins = (alike.sum(axis=0) > 1) & (lost and len(set(part.ids)) > 2)
    return {name for k, name in enumerate(names) if twins[k] or (name in unmoved and sizes[k] < 1e-9)}


def prediction_band(typical: Population, samples: Sequence[Mapping[str, float]], level: float) -> pd.DataFrame:
    """PRED with its percentiles over the samples' estimates. `n` counts those under which it has a value."""
    if len(samples) * len(typical.samples) > _MOST_PREDICTIONS:
        refuse("resampling", f"this needs over {_MOST_PREDICTIONS:,} predictions", None, "pass a smaller design")
    drawn = pd.DataFrame(np.array([Population(typical.binding, {**typical.values, **x}).predict() for x in samples]))
    lower, median, upper = drawn.quantile([(1 - level) / 2, 0.5, (1 + level) / 2]).to_numpy()
    band = {"PRED": typical.predict(), "median": median, "lower": lower, "upper": upper, "n": drawn.count()}
    return pd.DataFrame(typical.places() | band)


def _varies(study: Study, name: str) -> bool:
    return bool(np.fmin.reduce(study.columns[name]) < np.fmax.reduce(study.columns[name]))


@dataclass(frozen=True)
class Refit(RecordJob):
    original: Estimate
    draws: Resampler
    sample: int
    effort: Effort

    def run(self, study: Study) -> Record:
        subjects = self.draws.subjects(self.sample)
        part = of_subjects(study, subjects)[0]
        fit = refit(lent(self.original, subjects), part, self.effort)
        return {"sample": self.sample} | outcome(fit, self.original, study, part)

    def identity(self) -> Sequence[object]:
        return estimate_digest(self.original), *self.describe().values()

    def describe(self) -> Record:
        return {"sample": self.sample, "seed": self.draws.seed, "stratify": self.draws.columns, "effort": self.effort}


@dataclass(frozen=True)
class Research(RecordJob):
    """A whole search on one worker, so that workers never wait for the end of a layer."""

    space: Space
    asked: object  # the spec, the start model and the options that the space was made of
    draws: Resampler
    sample: int

    def run(self, study: Study) -> Record:
        from mflc.runtime.steps.strategy import develop

        part, cancelled = of_subjects(study, self.draws.subjects(self.sample))[0], Problem.cancelled

        def submit(proposal: Proposal) -> Future[Estimate]:
            if cancelled[0]:
                raise InterruptedError
            (future := Future[Estimate]()).set_result(Candidate(proposal).run(part))
            return future

        record: Record = {"sample": self.sample, "status": "failed", "reason": None}
        record |= {"description": None, "bic": None, "features": [], "mfl": None}
        try:
            with suppress(InterruptedError):  # the pool keeps no result of a job that was called off
                fit = interpret(develop(self.space, part, Progress()), submit, Progress()).winner.estimate
                record |= _status(fit)
                if math.isfinite(fit.ofv):
                    record |= {"description": summary(fit.model), "bic": mixed_bic(fit)}
                    record |= {"features": list(features_of(fit.model)), "mfl": write(fit.model)}
        except MflError as error:
            if any(d.code == "machine" for d in error.diagnostics):
                raise
            record["reason"] = "; ".join(d.message for d in error.diagnostics if d.severity == "error")
        return record

    def identity(self) -> Sequence[object]:
        return digest(self.asked), *self.describe().values()

    def describe(self) -> Record:
        return {"sample": self.sample, "seed": self.draws.seed, "stratify": self.draws.columns}
