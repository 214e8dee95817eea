"""What a fit says of its subjects and samples at the modes: residuals, individual parameters and shrinkage."""

import math
from functools import cached_property

import numpy as np
import pandas as pd

from mflc.compiler.outputs import of_output
from mflc.compiler.statistics import OCCASION, eta_name, variance_name
from mflc.grammar.statements import DISCRETE
from mflc.runtime.arrays import Floats
from mflc.runtime.data.study import Study
from mflc.runtime.evaluation.population import Population
from mflc.runtime.evaluation.whitening import whiten
from mflc.runtime.fitting.problem import Problem
from mflc.runtime.fitting.result import Estimate
from mflc.runtime.work import sharing

EPSILON = "EPSILON"
_WORKING_SET = 200  # about five arrays of forty nodes


class _AtModes:
    """By sample. Residuals, variances and slopes are on the scale of the error model."""

    def __init__(self, estimate: Estimate, study: Study) -> None:
        self.population = p = Population.of(estimate, study)
        self.etas = p.modes(estimate)
        self.individual = p.predict(self.etas)
        scaling = self.individual if p.problem.machine.interaction else p.predict()
        scaling = np.where(p.logarithmic, np.maximum(scaling, p.columns["lowest"]), scaling)
        stated = p.variance(self.etas, scaling)
        self.variance = np.maximum(stated, p.columns["floor"])
        self.censored, self.blank = study.records["censored"][p.samples], p.blank(self.individual, stated)
        self.usable = ~self.censored & ~self.blank & np.isfinite(self.individual)
        self.residual = np.where(self.blank, 0.0, p.columns["observed"] - p.on_scale(self.individual))

    @cached_property
    def slopes(self) -> Floats:
        p = self.population
        steps = np.diag(1e-4 * p.problem.coordinates.eta_scales)

        def slope(problem: Problem, a: int) -> Floats:
            above, below = (p.on_scale(problem.predict(p.x, p.shifts + self.etas + s * steps[a])) for s in (1, -1))
            return np.nan_to_num((above - below) / (2 * float(steps[a, a])))

        with sharing.helped():
            return np.reshape(sharing.repeat(p.problem, slope, len(steps)), (len(steps), len(p.samples))).T

    def iwres(self) -> Floats:
        """Of autocorrelated errors, the part that the sample before does not foretell."""
        z, correlation = self.residual / np.sqrt(self.variance), self.population.correlation
        innovation = (z - correlation * z[self.population.previous]) / np.sqrt(1 - correlation**2)
        return np.where(self.usable, innovation, np.nan)

    def cwres(self) -> Floats:
        """(G Ω G' + R)^(-1/2) (y - f + G η), with the symmetric root that NONMEM takes."""
        p, weighted = self.population, np.full(len(self.usable), np.nan)
        centred, spread = self.residual + (self.slopes * self.etas[p.subject]).sum(axis=1), self.slopes @ p.factor
        deviations = np.sqrt(np.maximum(self.variance, 1e-12 * (spread**2).sum(axis=1)))
        for rows in p.alike(self.usable, _WORKING_SET * (spread.shape[1] + 1)):
            rows = np.take_along_axis(rows, p.dvids[rows].argsort(axis=1, kind="stable"), 1)
            linked = p.previous[rows] == np.roll(rows, 1, axis=1)
            weighted[rows] = whiten(centred[rows], spread[rows], deviations[rows], p.correlation[rows], linked)
        return weighted


def residuals(estimate: Estimate, study: Study) -> pd.DataFrame:
    """One row for each scored record. One that is censored, or that no error can reach, has no residuals."""
    fit = _AtModes(estimate, study)
    p = fit.population
    observed = {"DV": study.records["dv"][p.samples], "BLQ": fit.censored}
    predicted = {"PRED": p.predict(), "IPRED": fit.individual, "IWRES": fit.iwres(), "CWRES": fit.cwres()}
    return pd.DataFrame(p.places() | observed | predicted)


def individuals(estimate: Estimate, study: Study) -> pd.DataFrame:
    """A row for each subject, or under IOV for each of its occasions with a sample. Parameters are at its first."""
    p = Population.of(estimate, study)
    rows = p.occasion_firsts
    table = {"ID": p.ids[p.subject[rows]]} | ({OCCASION: p.labels(OCCASION)[rows]} if p.model.iov.etas else {})
    table |= p.parameters(p.modes(estimate))
    return pd.DataFrame(table | {"OFV": estimate.subject_ofvs[p.subjects[p.subject[rows]]]})


def shrinkage(estimate: Estimate, study: Study) -> dict[str, float]:
    """1 - SD(η)/ω under the name of each variance, and 1 - SD(IWRES) as EPSILON, EPSILON_2...

    An IOV's occasions are pooled.
    """
    fit = _AtModes(estimate, study)
    p, standardised = fit.population, {}
    rows = {"IIV": p.firsts, "IOV": p.occasion_firsts}
    for level, parameter, _, occasion in p.problem.coordinates.etas:
        if not occasion:
            name, at = variance_name(level, parameter, parameter), p.eta_columns[eta_name(level, parameter)]
            standardised[name] = fit.etas[p.subject, at][rows[level]] / (math.sqrt(p.values[name]) or math.nan)
    for dvid in (dvid for dvid, error in p.model.errors.items() if error.form not in DISCRETE):
        standardised[of_output(EPSILON, dvid)] = fit.iwres()[fit.usable & (p.dvids == dvid)]
    return {name: 1 - float(z.std(ddof=1)) if len(z) > 1 else math.nan for name, z in standardised.items()}


def conditional_draws(estimate: Estimate, study: Study, count: int, seed: int) -> dict[str, Floats]:
    """By eta, an array of draws by IDs, from the normal approximation about each subject's mode."""
    fit, generator = _AtModes(estimate, study), np.random.default_rng(seed)
    p, size = fit.population, len(fit.population.factor)
    scaled = fit.slopes @ p.factor / np.sqrt(fit.variance)[:, None]
    information = np.tile(np.eye(size), (len(p.subjects), 1, 1))
    for rows in p.alike(np.ones(len(scaled), bool), size):
        information[p.subject[rows[:, 0]]] += scaled[rows].mT @ scaled[rows]
    ranks = p.design.order.argsort()[p.subjects]  # a subject gets the same draws wherever it stands in the file
    normal = generator.standard_normal((len(study.ids), size, count))[ranks]
    draws = p.factor @ np.linalg.solve(np.linalg.cholesky(information).mT, normal)
    named = [p.problem.etas_of(p.x, p.shifts + fit.etas + draws[:, :, k]) for k in range(count)]
    return {name: np.array([etas[name] for etas in named]) for name in estimate.etas}
