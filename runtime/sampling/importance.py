"""The marginal likelihood and its gradient by adaptive importance sampling."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from mflc.grammar.diagnostic import Diagnostic
from mflc.runtime.arrays import Floats, Integers
from mflc.runtime.engine import machine as at
from mflc.runtime.sampling.lattice import normal_points
from mflc.runtime.sampling.sampler import Mixture, Sampler
from mflc.runtime.sampling.whitened import Whitened, batches, log_integrand, normal_densities, normalised

PRECISION = 0.05  # the standard error of the OFV that is aimed at
MOST_WORK = 3e7  # after which no subject gets more draws; a few seconds
_ROUGH, _IMPRECISE = 0.25, 0.5
_REPLICATES = 4  # independent shifts of each lattice, whose scatter gives the error
_PILOT, _FIRST, _LARGEST = 16, 64, 16384  # points of one lattice
_MOST_PARTS = 8
_HEAVY = 6.0  # times the mean weight: the mixture misses something there


class _Draws(NamedTuple):
    """Of subjects with equally many parts and draws."""

    subjects: Integers
    u: Floats
    weights: Floats  # with a sum of 1
    parts: Floats  # each part's share of the mixture's density
    slopes: Floats


def integrate(sampler: Sampler, x: Floats, seed: int, precision: float = PRECISION) -> "Integral":
    return Integral(sampler, x, seed).sketch().refine(precision)


class Integral:
    """Each subject's OFV, from a mixture that starts at its modes. It depends on x and the seed alone."""

    def __init__(self, sampler: Sampler, x: Floats, seed: int) -> None:
        self.sampler, self.seed = sampler, seed
        self.modes, found = sampler.modes(x)
        spare = (0, 0), (0, _MOST_PARTS - found.centres.shape[1]), (0, 0)
        self._mixture = Mixture(found.counts, np.pad(found.centres, spare), np.pad(found.roots, (*spare, (0, 0))))
        self._next = copy.deepcopy(self._mixture)  # what the last draws suggest
        self._sizes = np.full(len(found.counts), _PILOT)
        self._work = 0.0  # for each point of a lattice
        self.x, self._space, count = x, Whitened(sampler, x), len(found.counts)
        self.objectives, self.errors, self.scores = np.zeros(count), np.zeros(count), np.zeros((count, len(x)))
        self._spreads, self._peaks = np.zeros(count), np.zeros(count)  # of the weights: their variance, and the largest

    @property
    def ofv(self) -> float:
        return float(self.objectives.sum())

    @property
    def error(self) -> float:
        return float(np.linalg.norm(self.errors))

    @property
    def warnings(self) -> list[Diagnostic]:
        problem = self.sampler.problem
        worst = problem.binding.study.ids[problem.assembly.subjects[self.errors.argmax()]]
        message = f"the sampled OFV has a Monte Carlo error of {self.error:.2f}, with the largest share from ID {worst}"
        hint = "differences below three times that may be chance"
        return [Diagnostic("imprecise-ofv", message, None, hint, "warning")] * (self.error > _IMPRECISE)

    def sketch(self, *, gradient: bool = False) -> Self:
        """A pilot, and enough draws to steer by. With `gradient`, they give the `scores`."""
        everyone, machine = np.arange(len(self._sizes)), self.sampler.problem.machine
        before = machine.work
        for draws in self._draw(everyone, gradient=False):
            self._suggest(draws)
        self._work = (machine.work - before) / (_PILOT * (self._mixture.counts + 1).sum())
        self._sizes[:] = _FIRST
        self._improve(everyone, extend=False, gradient=gradient)
        return self._refine(_ROUGH, MOST_WORK / 4, gradient=gradient)

    def refine(self, precision: float = PRECISION, times: int = 1) -> Self:
        """A mixture that will be drawn from so many `times` gets that much less work."""
        work = max(MOST_WORK, 5 * self._work * _FIRST * (self._mixture.counts + 1).sum())  # at least one whole round
        return self._refine(precision, work * max(PRECISION / precision, 1) ** 2 / times, gradient=False)

    def near(self, positions: Sequence[Floats]) -> tuple[Floats, Floats]:
        """Each subject's OFV and gradient at points close by. The draws stay, so that differences are smooth.

        The data's likelihood of a draw is computed anew only where a theta has moved that is not just a shift.
        """
        space, m = self._space, self.sampler.problem.machine
        objectives, scores = np.zeros((len(positions), m.subjects)), np.zeros((len(positions), m.subjects, m.size))
        spaces, directed = [Whitened(self.sampler, x) for x in positions], slice(m.variables - m.etas)
        for subjects, u, parts, proposal in self._propose(np.arange(m.subjects)):
            points = space.points(subjects, u)
            here = self.sampler.perform(at.GRADIENTS, self.x, subjects, points)
            for k, moved in enumerate(spaces):
                same = (moved.x == self.x)[directed].all()
                densities = here if same else self.sampler.perform(at.GRADIENTS, moved.x, subjects, points)
                own, stretch = (
                    moved.inverse @ (points - moved.mean[subjects, :, None]),
                    moved.log_volume - space.log_volume,
                )
                weights, logarithms = normalised(log_integrand(densities, own) - proposal - stretch)
                objectives[k, subjects] = -2 * (logarithms - math.log(_REPLICATES))
                scores[k, subjects] = self._scores(moved, _Draws(subjects, own, weights, parts, densities[:, 1:]))
        return objectives, scores

    def _refine(self, precision: float, work: float, *, gradient: bool) -> Self:
        """The worst subjects get four times the draws, and a part at their heaviest draw if that stands out."""
        problem = self.sampler.problem
        limit = problem.machine.work + work
        while self.error > precision and problem.machine.work < limit and not problem.cancelled[0]:
            # Choosing by each subject's own error would keep those that are small by chance, and understate the whole.
            levels = np.unique(self._sizes, return_inverse=True)[1]
            gains = np.bincount(levels, self.errors**2) / np.bincount(levels, self._spreads)
            variances = gains[levels] * self._spreads * (self._sizes < _LARGEST)
            order = np.argsort(-variances)
            variances = variances[order]
            # As many as should bring the error within the aim, with a margin.
            enough = np.cumsum(variances) - variances > 1.3 * (self.error**2 - precision**2)
            costs = 4 * (self._work * self._sizes * (self._mixture.counts + 1))[order]
            enough |= np.cumsum(costs) > limit - problem.machine.work
            if not (worst := np.sort(order[~enough & (variances > precision**2 / len(order) / 2)])).size:
                break
            self._sizes[worst] *= 4
            self._improve(worst, extend=True, gradient=gradient)
        return self

    def _improve(self, subjects: Integers, *, extend: bool, gradient: bool) -> None:
        mixture = self._mixture
        mixture.centres[subjects], mixture.roots[subjects] = self._next.centres[subjects], self._next.roots[subjects]
        if extend:
            growing = subjects[(mixture.counts[subjects] < _MOST_PARTS) & (self._peaks[subjects] > _HEAVY)]
            new = growing, mixture.counts[growing]
            mixture.roots[new] = self.sampler.roots(self.x, growing, mixture.centres[new])
            mixture.counts[growing] += 1
        for draws in self._draw(subjects, gradient=gradient):
            self._suggest(draws)
            if gradient:
                self.scores[draws.subjects] = self._scores(self._space, draws)

    def _propose(self, pending: Integers) -> Iterator[tuple[Integers, Floats, Floats, Floats]]:
        """From the mixture's parts, a wider copy of the first, and the prior, which bounds the weights.

        Yields subjects, their draws, each part's share of the density there, and that density's logarithm.
        """
        mixture, space, sizes, size = self._mixture, self._space, self._sizes, len(self._space.factor)
        totals = _REPLICATES * sizes * (mixture.counts + 1)
        for subjects in batches(sizes * (_MOST_PARTS + 1) + mixture.counts, pending, totals):
            (centres, roots), count, groups = space.parts(mixture, subjects), int(sizes[subjects[0]]), len(subjects)
            counts = [count] * centres.shape[1] + [count // 2, count // 4]
            wide, prior = roots[:, :1] * (1 + 1.5 / math.sqrt(size)), np.broadcast_to(np.eye(size), roots[:, :1].shape)
            centres = np.concatenate([centres, centres[:, :1], 0 * centres[:, :1]], axis=1)
            roots = np.concatenate([roots, wide, prior], axis=1)
            generator = np.random.default_rng([self.seed, count, subjects[0]])
            shifts = generator.random((len(counts), groups, size + size % 2, _REPLICATES))
            layers = (
                centres[:, k, :, None] + roots[:, k] @ normal_points(shifts[k], n, size) for k, n in enumerate(counts)
            )
            u = np.concatenate([layer.reshape(groups, size, _REPLICATES, -1) for layer in layers], axis=3)
            u = u.reshape(groups, size, -1)
            parts, proposal = normalised(normal_densities(u, centres, roots) + np.log(counts)[:, None])
            yield subjects, u, parts[:, :-2], proposal

    def _draw(self, pending: Integers, *, gradient: bool) -> Iterator[_Draws]:
        for subjects, u, parts, proposal in self._propose(pending):
            joint, densities = self._space.joint(at.GRADIENTS if gradient else at.DENSITIES, subjects, u)
            weights, logarithms = normalised(joint - proposal)
            scatter = weights.reshape(len(u), _REPLICATES, -1).sum(axis=2).var(axis=1, ddof=1)
            self.objectives[subjects] = -2 * (logarithms - math.log(_REPLICATES))
            self.errors[subjects] = 2 * np.sqrt(_REPLICATES * scatter)
            self._spreads[subjects] = weights.var(axis=1) + 1e-30
            self._peaks[subjects] = weights.max(axis=1) * u.shape[2]
            yield _Draws(subjects, u, weights, parts, densities[:, 1:])

    def _suggest(self, draws: _Draws) -> None:
        """Each part moves towards the moments of the draws that are its own. The heaviest draw may become a part."""
        space, subjects, u = self._space, draws.subjects, draws.u
        centres, roots = space.parts(self._mixture, subjects)
        weights = draws.parts * (draws.weights / draws.parts.sum(axis=1))[:, None] + 1e-100
        weights /= weights.sum(axis=2, keepdims=True)
        trust = 1 / (1 + 3 * u.shape[1] * np.einsum("gks,gks->gk", weights, weights)[..., None])
        centres += trust * (weights @ u.mT - centres)
        spread = np.linalg.inv(roots) @ (u[:, None] - centres[..., None])
        values, vectors = np.linalg.eigh((weights[:, :, None] * spread) @ spread.mT)
        # The symmetric root leaves the draws as they were where nothing needs to change.
        roots = roots @ (vectors * np.sqrt(1 + trust * (np.maximum(values, 0) - 1))[:, :, None]) @ vectors.mT
        heaviest = u[np.arange(len(u)), None, :, draws.weights.argmax(axis=1)]
        centres = np.concatenate([centres, heaviest], axis=1)[:, :_MOST_PARTS]
        self._next.centres[subjects, : centres.shape[1]] = space.points(subjects, centres.mT).mT
        self._next.roots[subjects, : roots.shape[1]] = space.factor @ roots

    def _scores(self, space: Whitened, draws: _Draws) -> Floats:
        """Fisher's identity. With g half the gradient of ℓ, E[g] = 0 and E[g u'] = I serve as control variates.

        They leave no Monte Carlo error where the posterior is normal, and little beside a variance that is near zero.
        """
        m, size = self.sampler.problem.machine, draws.u.shape[1]
        gradient = space.factor.T / 2 @ draws.slopes[:, :size] + draws.u
        rows = np.concatenate([gradient, draws.u, draws.slopes[:, size:]], axis=1)
        means = rows @ draws.weights[..., None]
        rows -= means
        moments = rows @ (draws.weights[:, None] * rows[:, : 2 * size]).mT
        g, u, others, unit = slice(size), slice(size, 2 * size), slice(size, None), np.eye(size)
        regression = moments[:, others, g] @ np.linalg.pinv(moments[:, g, g], hermitian=True)
        expected = means[:, others] - regression @ means[:, g]
        centre, first = means[:, u], expected[:, :size]
        correction = regression[:, :size] @ (unit - moments[:, g, u])
        second = moments[:, u, u] + (correction + correction.mT) / 2 + centre @ (first - centre).mT + first @ centre.mT

        scores, pull = np.zeros((len(first), m.size)), first[..., 0] @ space.inverse
        scores[:, : m.variables - size] = expected[:, size:, 0]
        for term, (eta, k) in enumerate(m.shifts):
            scores[:, k] -= 2 * pull[:, eta] * m.shift_weights[draws.subjects, term]
        changes = space.inverse @ space.slopes[m.first_cell :]
        scores[:, m.first_cell :] = 2 * np.einsum("kab,gab->gk", changes, unit - second)
        return scores
