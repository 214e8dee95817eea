"""A study beside its replicates under the fitted model, and the NPDE that follow. Every check reads the same draws."""

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Literal

import numpy as np

from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic
from mflc.runtime.arrays import Floats, Integers, Mask
from mflc.runtime.data.study import Study
from mflc.runtime.evaluation.population import Population
from mflc.runtime.evaluation.simulation import draw, with_every_sample
from mflc.runtime.fitting.binding import bind
from mflc.runtime.fitting.result import Estimate

_ACCURACY = 1e-4  # of the ODE solver; a percentile of 500 replicates is a hundred times less certain
FEWEST = 20


@dataclass(frozen=True, eq=False)
class Replicates:
    population: Population  # of the subjects that take part
    rows: Integers  # their samples, among those of the fit; -1 for one below the limit that the fit left out
    simulated: Floats  # by replicate and sample, before any limit of quantification
    seed: int
    warnings: tuple[Diagnostic, ...]

    @cached_property
    def observed(self) -> Floats:
        values: Floats = self.population.study.records["dv"][self.population.samples]
        return values

    @cached_property
    def limit(self) -> Floats:
        """Each sample's limit of quantification, where the BLQ method knows one; otherwise minus infinity."""
        p, rules = self.population, self.population.model.data
        records = p.study.records[p.samples]
        stated = p.study.columns.get("LLOQ", np.zeros(len(p.study.records)))[p.samples]
        limit = np.where((stated > 0) & ~np.isin(p.output, rules.discrete), stated, -np.inf)
        if rules.lloq is not None:
            limit[p.output == 1 if rules.several_outputs else slice(None)] = rules.lloq
        limit = np.where(records["limit"] > 0, records["limit"], limit)
        for output in np.unique(p.output[records["censored"]]):
            own = p.output == output
            # A limit that only the censored samples state; failing that, the lowest value that was reported.
            known = records["limit" if records["limit"][own].any() else "dv"][own]
            limit[own & np.isinf(limit)] = known[known > 0].min(initial=known.max())
        if rules.blq in ("M5", "M6", "M7"):
            return limit
        # Where an assay reported values under its limit, that limit hid nothing.
        reported = ~records["censored"] & (records["dv"] < limit)
        return np.where(reported if records["censored"].any() else reported.any(), -np.inf, limit)

    @cached_property
    def below(self) -> Mask:
        below: Mask = self.population.study.records["censored"][self.population.samples] | (self.observed < self.limit)
        return below

    @property
    def censoring(self) -> Literal["none", "kept", "dropped"]:
        """Whether the study still holds its samples below the limit."""
        if np.isinf(self.limit).all():
            return "none"
        p = self.population
        held = p.model.data.blq in ("M3", "M4", "M5", "M7") or p.study.records["censored"].any()
        return "kept" if held else "dropped"

    def as_reported(self, rows: Integers) -> Floats:
        """The study, then each replicate. A value below the limit becomes the limit, or NaN if the study drops such."""
        values, limit = np.vstack([self.observed[rows], self.simulated[:, rows]]), self.limit[rows]
        if self.censoring == "dropped":
            values[values < limit] = np.nan
        return np.maximum(values, limit, out=values) if self.censoring == "kept" else values

    @cached_property
    def npde(self) -> Floats:
        """The study joins its replicates in their mean and covariance, so under the model its rank is exactly uniform.

        NaN for a sample that no error can reach, and for a subject with over half as many samples as replicates.
        """
        p, count = self.population, len(self.simulated)
        generator, npde = np.random.default_rng([self.seed, 1]), np.full(len(self.rows), np.nan)
        scores = np.array([NormalDist().inv_cdf((half + 1) / (2 * count + 2)) for half in range(2 * count + 1)])
        for rows in p.alike(np.ptp(self.simulated, axis=0) > 0, count):
            if 2 * rows.shape[1] > count:
                continue
            flat = rows.ravel()
            values = np.column_stack([self.observed[flat], self.simulated[:, flat].T])
            if self.censoring == "kept":
                _impute(values, self.below[flat], self.limit[flat], generator)
            logged = p.logarithmic[flat]
            values[logged] = np.log(np.maximum(values[logged], p.columns["lowest"][flat[logged], None]))
            values = (values - values.mean(axis=1, keepdims=True)).reshape(*rows.shape, -1)
            values /= np.maximum(np.linalg.norm(values, axis=2, keepdims=True), 1e-300)
            root = np.linalg.cholesky(values @ values.mT + 1e-10 * np.eye(rows.shape[1]))
            values = np.linalg.inv(root) @ values
            own, others = values[..., :1], values[..., 1:]
            npde[rows] = scores[np.count_nonzero(others < own, axis=2) + np.count_nonzero(others <= own, axis=2)]
        return npde


def _impute(values: Floats, censored: Mask, limit: Floats, generator: np.random.Generator) -> None:
    """Each value below the limit, observed or simulated, becomes a draw from that sample's simulated ones below it."""
    below = values < limit[:, None]
    below[:, 0] = False
    pool, counts = values[below], below.sum(axis=1)
    values[censored, 0] = limit[censored]
    below[:, 0] = censored & (counts > 0)
    sample = np.nonzero(below)[0]
    values[below] = pool[(np.cumsum(counts) - counts)[sample] + generator.integers(counts[sample])]


def replicate(estimate: Estimate, study: Study, count: int, seed: int, max_samples: int | None) -> Replicates:
    """Of a study with over `max_samples` observations, of a random sample of its subjects that has about that many."""
    if count < FEWEST or seed < 0:
        refuse("simulation", f"a predictive check needs {FEWEST} replicates or more, and a seed of 0 or more", None)
    p = Population(with_every_sample(bind(estimate.model, study, scoring=False)), estimate.parameters)
    records, warnings = p.study.records[p.samples], []
    left_out = records["censored"] & (p.study is not study)
    rows = np.where(left_out, -1, np.cumsum(~left_out) - 1)
    if left_out.any() and not records["limit"].any():
        message = "the data state no limit of quantification, so the lowest reported value stands for it"
        warnings.append(Diagnostic("vpc-blq", message, None, "BLQ(M1, limit) states it", "warning"))
    if max_samples is not None and len(rows) > max_samples:
        order = np.random.default_rng([seed, 2]).permutation(len(p.subjects))
        chosen = order[: max(1, int(np.searchsorted(np.cumsum(np.bincount(p.subject)[order]), max_samples, "right")))]
        message = f"simulation uses a random sample of {len(chosen):,} of the {len(p.subjects):,} subjects"
        warnings.append(Diagnostic("subject-sample", message, None, "max_samples sets its size", "warning"))
        rows = rows[np.isin(p.subject, chosen)]
        p = p.part(np.flatnonzero(np.isin(p.design.subject, p.subjects[chosen])))
    if crowded := np.count_nonzero(2 * np.bincount(p.subject) > count):
        message = f"{crowded} subjects have no NPDE, which need twice as many replicates as a subject has samples"
        warnings.append(Diagnostic("few-replicates", message, severity="warning"))
    draws = draw(p, count, seed, _ACCURACY, most_lost=0.25)
    return Replicates(p, rows, draws.dv, seed, (*warnings, *draws.warnings))
