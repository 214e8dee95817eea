"""The information of counts and binary outcomes: the mean square of the marginal likelihood's score.

The mean is over subjects simulated from Sobol points. Each one's score is the mean over its etas, given its data, of
the score with those etas known. That integral is taken on a grid, placed at the subject's mode and scaled by its
curvature. Arrays end in the axes of nodes and simulated subjects, and z are the etas in units of Ω's factor.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy import special

from mflc.compiler.kernels.abi import LEAST_MEAN
from mflc.compiler.statistics import PREDICTION
from mflc.grammar.formula import Formula
from mflc.runtime.arrays import Floats, Integers, Mask
from mflc.runtime.evaluation.population import Population
from mflc.runtime.fitting.covariates import calculate
from mflc.runtime.fitting.standard import rebound
from mflc.runtime.planning.linearised import informative
from mflc.runtime.planning.plan import taken
from mflc.runtime.planning.unknowns import STEP, Unknowns
from mflc.runtime.sampling.grids import grid

_SCORING_STEPS, _LONGEST = 3, 2.0  # towards each mode, from the etas that the subject was drawn with
_BLOCK, _COPIES = 65_000, 1024  # values at a time, and subjects in a call of the driver
_MOST_LOST = 0.01


@dataclass(frozen=True)
class Integration:
    integrator: str  # quadrature or sparse
    level: int
    samples: int  # simulated subjects of each kind
    seed: int


def integrated(p: Population, unknowns: Unknowns, counts: Integers, rule: Integration, kinds: int) -> Floats:
    """By subject; `counts` by sample. NaN where over 1% of the simulated subjects have no score.

    Every design has `kinds` subjects, and takes the same points, so that two designs differ by little noise.
    """
    heard = informative(p, p.predict())
    moved = {name: tuple(unknowns.around(p, name)) for name in (*unknowns.structural, *unknowns.residual)}
    matrices = np.zeros((len(p.subjects), len(unknowns.names), len(unknowns.names)))
    for subject in range(len(p.subjects)):
        own = _Subject(p, subject, heard, counts)
        if len(own.rows):
            with np.errstate(all="ignore"):
                scores = own.scores(unknowns, moved, replace(rule, seed=rule.seed * kinds + subject % kinds))
            sound = np.isfinite(scores).all(axis=0)
            enough = sound.mean() >= 1 - _MOST_LOST
            matrices[subject] = scores[:, sound] @ scores[:, sound].T / sound.sum() if enough else np.nan
    return matrices


class _Subject:
    def __init__(self, p: Population, subject: int, heard: Mask, counts: Integers) -> None:
        self.p, self.subject, self.all = p, subject, np.flatnonzero(p.subject == subject)
        forms = np.select([p.with_error("POISSON"), p.with_error("BINARY")], [0, 1], 2)[self.all]
        self.places = np.argsort(forms, kind="stable")
        self.places = self.places[heard[self.all][self.places]]
        self.rows, (first, second) = self.all[self.places], np.searchsorted(forms[self.places], [1, 2])
        self.poisson, self.binary, self.normal = slice(first), slice(first, second), slice(second, None)
        self.has_binary, self.has_normal = second > first, second < len(self.rows)
        self.counts = counts[self.rows, None].astype(float)
        self.prediction = p.binding.statistics.inline(p.binding.system.prediction)
        self.variance = p.binding.statistics.inline(p.binding.statistics.variance)
        self.copies: Population | None = None
        if not set(self.prediction.names()) <= {*p.values, *p.binding.columns, *p.eta_columns}:
            self.copies = _copies(p, subject)  # it has compartments, so it is no formula

    def _formula(self, formula: Formula, at: Population, etas: Floats, rows: Integers, **more: Floats) -> Floats:
        p, names = self.p, formula.names()
        known = {name: p.columns[name][rows, None, None] for name in names if name in p.binding.columns}
        for name in p.eta_columns.keys() & names:
            columns = p.eta_columns[name][rows]
            known[name] = etas[columns if (columns != columns[0]).any() else columns[0]]
        return np.broadcast_to(calculate(formula, {**at.values, **known, **more}), (len(rows), *etas.shape[1:]))

    def predict(self, at: Population, etas: Floats) -> Floats:
        if self.copies is None:
            return self._formula(self.prediction, at, etas, self.rows)
        problem, size, total = self.copies.problem, len(self.copies.factor), etas.shape[1] * etas.shape[2]
        x = problem.coordinates.encode(at.values)
        points = np.zeros((-(-total // _COPIES) * _COPIES, size))
        points[:total] = etas[:size].reshape(size, total).T + problem.prior(x)[0][0]
        parts = [problem.predict(x, own) for own in np.split(points, len(points) // _COPIES)]
        return np.reshape(parts, (len(points), -1))[:total].T[self.places].reshape(-1, *etas.shape[1:])

    def moments(self, at: Population, etas: Floats, mean: Floats | None = None) -> tuple[Floats, Floats]:
        """Each sample's mean, and the variance of the continuous ones, on the scale of their errors."""
        mean = self.predict(at, etas) if mean is None else mean
        if not self.has_normal:
            return mean, mean[self.normal]
        rows, mean = self.rows[self.normal], mean.copy()
        variance = self._formula(self.variance, at, etas, rows, **{PREDICTION: mean[self.normal]})
        logarithmic = self.normal.start + np.flatnonzero(self.p.logarithmic[rows])
        mean[logarithmic] = np.log(mean[logarithmic])
        return mean, variance

    def simulate(self, etas: Floats, uniform: Floats) -> Floats:
        """Like discrete samples as their sum, which is sufficient."""
        mean, variance = (own[:, 0] for own in self.moments(self.p, etas[:, None]))
        y, n = np.empty_like(mean), self.counts
        rate, chance = n[self.poisson] * np.maximum(mean[self.poisson], 0), np.clip(mean[self.binary], 0, 1)
        y[self.poisson] = _quantiles(uniform[self.poisson], rate, rate, 1.0, lambda k, own: special.pdtr(k, rate[own]))
        trials = np.broadcast_to(n[self.binary], chance.shape)

        def binomial(k: Floats, own: Mask) -> Floats:
            return np.asarray(special.bdtr(np.minimum(k, trials[own]), trials[own].astype(np.int64), chance[own]))

        events = trials * chance
        y[self.binary] = _quantiles(uniform[self.binary], events, events * (1 - chance), 1 - 2 * chance, binomial)
        y[self.normal] = mean[self.normal] + np.sqrt(variance) * special.ndtri(uniform[self.normal])
        return y

    def likelihood(self, at: Population, etas: Floats, y: Floats, mean: Floats | None) -> Floats:
        """log p(y | etas), but for a constant. `mean` is the prediction, if it is known."""
        (mean, variance), n = self.moments(at, etas, mean), self.counts
        rate = np.maximum(mean[self.poisson], LEAST_MEAN)
        total = -np.einsum("r,rks->ks", n[self.poisson, 0], rate)
        total += np.einsum("rs,rks->ks", y[self.poisson], np.log(rate, out=rate))
        if self.has_binary:
            chance, events = np.clip(mean[self.binary], LEAST_MEAN, 1 - LEAST_MEAN), y[self.binary, None]
            total += (events * np.log(chance) + (n[self.binary, None] - events) * np.log1p(-chance)).sum(axis=0)
        if self.has_normal:
            total -= (np.log(variance) + (y[self.normal, None] - mean[self.normal]) ** 2 / variance).sum(axis=0) / 2
        return np.asarray(total)

    def modes(self, z: Floats, y: Floats) -> tuple[Floats, Floats]:
        """By Fisher scoring. Returns the modes, and roots R such that R R' is the inverse curvature."""
        factor, size, n = self.p.factor, len(z), self.counts
        steps = STEP * factor @ np.eye(size, size + 1, 1)
        for _ in range(_SCORING_STEPS):
            mean, variance = self.moments(self.p, (factor @ z)[:, None] + steps[..., None])
            spread = np.maximum(mean[:, 0], LEAST_MEAN)
            spread[self.binary] *= np.maximum(1 - mean[self.binary, 0], LEAST_MEAN)
            spread[self.normal] = variance[:, 0]
            slopes, residuals = (mean[:, 1:] - mean[:, :1]) / STEP, y - n * mean[:, 0]
            widening = np.log(variance[:, 1:] / variance[:, :1]) / STEP
            gradient = np.einsum("ras,rs->as", slopes, residuals / spread) - z
            curvature = np.einsum("ras,rbs->abs", slopes * (n / spread)[:, None], slopes) + np.eye(size)[..., None]
            if self.has_normal:
                gradient += np.einsum("ras,rs->as", widening, residuals[self.normal] ** 2 / variance[:, 0] - 1) / 2
                curvature += np.einsum("ras,rbs->abs", widening, widening) / 2
            roots = _inverse_roots(curvature)
            step = np.einsum("abs,bs->as", roots, np.einsum("abs,as->bs", roots, gradient))
            z = z + step / np.maximum(np.linalg.norm(step, axis=0) / _LONGEST, 1)
        return z, roots

    def scores(self, unknowns: Unknowns, moved: dict[str, tuple[Population, ...]], rule: Integration) -> Floats:
        p, size = self.p, len(self.p.factor)
        uniform = _sobol(rule.samples, size + len(self.rows), rule.seed)
        drawn = special.ndtri(uniform[:size])
        y = self.simulate(p.factor @ drawn, uniform[size:])
        centres, roots = self.modes(drawn, y)
        nodes, weights = grid(rule.integrator, rule.level, size)
        basis = np.vstack([np.ones(len(weights)), nodes])
        squares = (basis[:, None] * basis).reshape(-1, len(weights))
        placing = np.concatenate([centres[:, None], roots], axis=1)  # z = placing @ (1, node)
        to_etas = np.einsum("ab,bcs->acs", p.factor, placing)
        prior = np.einsum("abs,acs->bcs", placing, placing).reshape(len(squares), -1) / 2
        prior[size + 2 :: size + 2] -= 0.5  # over the density that the weights hold

        shifting = {shift.theta for shift in p.problem.assembly.shifts}
        scores, sums = np.empty((len(unknowns.names), rule.samples)), np.empty((len(squares), rule.samples))
        step = max(1, _BLOCK // (len(weights) * len(y)))
        for part in (slice(k, k + step) for k in range(0, rule.samples, step)):
            etas = basis.T @ to_etas[..., part]
            mean = self.predict(p, etas)
            share = self.likelihood(p, etas, y[:, part], mean) - squares.T @ prior[:, part]
            share -= np.fmax.reduce(share, axis=0)
            np.exp(np.fmax(share, -300, out=share), out=share)  # a node without a solution has no likelihood
            sums[:, part] = (squares * weights) @ share
            for k, name in enumerate(moved):
                if name not in shifting:
                    known = mean if name in unknowns.residual else None
                    less, more = (self.likelihood(at, etas, y[:, part], known) for at in moved[name])
                    scores[k, part] = weights @ np.nan_to_num(share * (more - less)) / sums[0, part]
        means = (sums / np.where(sums[0] > 0, sums[0], np.nan)).reshape(size + 1, size + 1, -1)

        # With v = Ω⁻¹ η, the score of a shift of the etas is v, and that of Ω is (v v' - Ω⁻¹)/2.
        inverse = np.linalg.inv(p.factor)
        to_pull = np.einsum("ba,bcs->acs", inverse, placing)
        half = np.einsum("abs,bcs->acs", to_pull, means)
        excess = np.einsum("acs,bcs->abs", half, to_pull) - (inverse.T @ inverse)[..., None]
        for k, (name, (below, above)) in enumerate(moved.items()):
            if name in shifting:
                scores[k] = (above.shifts[self.subject] - below.shifts[self.subject]) @ half[:, 0]
            scores[k] /= 2 * STEP * unknowns.scales[name]
        for k, cell in enumerate(unknowns.cells.values(), len(moved)):
            scores[k] = np.tensordot(cell, excess, 2) / 2
        return scores


def _copies(p: Population, subject: int) -> Population:
    own = np.flatnonzero(p.design.subject == p.subjects[subject])
    rows = np.tile(own, _COPIES)
    return Population(rebound(p.binding, taken(p.study, rows, [len(own)] * _COPIES), rows), p.values)


@cache
def _sobol(count: int, size: int, seed: int) -> Floats:
    from scipy.stats import qmc

    points = qmc.Sobol(size, seed=seed).random_base2((count - 1).bit_length())[:count]
    return np.ascontiguousarray(np.clip(points.T, 1e-10, 1 - 1e-10))


def _quantiles(
    uniform: Floats,
    mean: Floats,
    variance: Floats,
    skew: Floats | float,
    cumulative: Callable[[Floats, Mask], Floats],
) -> Floats:
    """Steps from Cornish and Fisher's guess. SciPy's own quantiles would cost more than all the rest."""
    z = special.ndtri(uniform)
    guess = mean + np.sqrt(variance) * z + skew * (z**2 - 1) / 6
    k: Floats = np.maximum(np.ceil(guess - 0.5), 0)
    doubtful = (mean < 1e9) & ((variance < 20) | (np.abs(z) > 3) | (np.abs(guess % 1 - 0.5) < 0.1))
    for sign in (1, -1):
        own = doubtful & (k + sign >= 0)
        while own.any():
            own[own] = (cumulative(k[own] - (sign < 0), own) >= uniform[own]) == (sign < 0)
            k[own] += sign
            own &= k > 0
    return k


def _inverse_roots(matrices: Floats) -> Floats:
    """L⁻ᵀ of each matrix L L', by Gram and Schmidt. LAPACK's overhead would be most of its time."""
    roots = np.zeros_like(matrices)
    for a in range(len(matrices)):
        overlaps = np.einsum("bs,bcs->cs", matrices[a, :a], roots[:a, :a])
        roots[:a, a], roots[a, a] = -np.einsum("bcs,cs->bs", roots[:a, :a], overlaps), 1.0
        roots[:, a] /= np.sqrt(matrices[a, a] - (overlaps**2).sum(axis=0))
    return roots
