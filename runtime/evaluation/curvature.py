"""The Hessian of a fit's OFV and each subject's gradient, from differences of the exact gradient."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mflc.runtime.arrays import Floats, Integers, Mask
from mflc.runtime.fitting.estimation import is_sampled
from mflc.runtime.fitting.problem import REPORTING, Problem
from mflc.runtime.fitting.result import Estimate
from mflc.runtime.sampling.importance import Integral
from mflc.runtime.sampling.sampler import Sampler
from mflc.runtime.work import sharing

_LONGEST_STEP, _STEP_IN_ERRORS = 0.01, 0.1  # in the optimiser's coordinates, and in standard errors
_MANY = 1000  # subjects, whose standard errors make the steps so short that one side suffices
_NO_CHANGE = 1e-9  # of a subject's OFV over a step
_UNEVEN = 0.1  # the share by which the curvature on one side differs from the mean of both
_NOISE = 0.05  # in a slope of the OFV from its values


class Curvature(NamedTuple):
    """The last axis runs over the optimiser's coordinates."""

    gradient: Floats
    hessian: Floats
    scores: Floats  # by subject
    slopes: Floats  # of the estimated parameters
    uneven: Mask  # where the OFV has a corner or a jump within a step
    corners: Mask  # where no way round it was found, so that differences tell nothing of the precision

    @property
    def moving(self) -> list[bool]:
        """Whether each coordinate changes some subject's OFV, and leaves it with a value."""
        largest = np.abs(self.scores).max(axis=0)
        return list(np.isfinite(largest) & (largest > _NO_CHANGE / _LONGEST_STEP))

    def only(self, kept: Sequence[bool]) -> tuple[Floats, Floats, Floats, Floats]:
        return self.gradient[kept], self.hessian[kept][:, kept], self.scores[:, kept], self.slopes[:, kept]


def curvature(problem: Problem, x: Floats, estimate: Estimate, names: Sequence[str]) -> Curvature:
    problem.accuracy = REPORTING
    machine, size, points = problem.machine, len(x), problem.points_of(x, estimate.etas)

    def row(own: Problem, position: Floats, gradient: Floats, objectives: Floats) -> Floats:
        found = np.concatenate([gradient, objectives, [*map(own.values(position).__getitem__, names)]])
        return found if np.isfinite(found).all() else np.full_like(found, math.nan)

    def at(own: Problem, position: Floats) -> Floats:
        objectives = own.evaluate(position, points, gradient=True).objectives
        return row(own, position, own.machine.scores[-1, :size].copy(), objectives)

    def stepped(steps: Floats, axes: Integers) -> Floats:
        with sharing.helped():
            return np.array(sharing.repeat(problem, lambda own, k: at(own, x + np.diag(steps)[axes[k]]), len(axes)))

    def differences(steps: Floats, axes: Integers) -> tuple[Floats, Mask]:
        """The slope of each entry of a row along these axes, and whether the OFV is far from a parabola there."""
        signs = (1,) if machine.subjects >= _MANY and not laplace else (1, -1)
        sides = np.array([sign * (stepped(sign * steps, axes) - centre) / steps[axes, None] for sign in signs])
        curvatures, chords = sides[:, range(len(axes)), axes], sides[..., size : size + machine.subjects].sum(axis=2)
        from_values = 2 * (chords - centre[axes]) / np.outer(signs, steps[axes])
        mean, noise = curvatures.mean(axis=0), _NOISE / steps[axes]
        lopsided = np.abs(curvatures - mean) > _UNEVEN * np.maximum(np.abs(mean), 0.5)
        broken = np.abs(from_values - curvatures) > np.maximum(3 * _UNEVEN * np.abs(mean), noise)
        return sides.mean(axis=0), (lopsided | broken).any(axis=0)

    centre, steps, laplace = at(problem, x), _steps(problem), machine.laplace
    gradient, every = centre[:size], np.arange(size)
    if is_sampled(problem):
        steps /= 10
        positions = [x, *(x + np.diag(steps))]
        integral = Integral(Sampler(problem), x, estimate.model.sampling.seed).sketch().refine(times=size)
        near = zip(positions, *integral.near(positions), strict=True)
        rows = np.array([row(problem, position, scores.sum(axis=0), shares) for position, shares, scores in near])
        gradient, changes = rows[0, :size], (rows[1:] - rows[0]) / steps[:, None]
        uneven = corners = np.zeros(size, bool)
    else:
        steps[len(problem.coordinates.thetas) :] /= 10 if machine.subjects >= _MANY and not laplace else 1
        changes, corners = differences(steps, every)
        uneven = corners.copy()
        if laplace and corners.any():
            # A bound on some subject's log|A| has a corner here. With the expected information for A, there is none.
            machine.laplace = False
            centre = at(problem, x)
            changes, corners = differences(steps, every)
        if len(axes := np.flatnonzero(corners)):
            # A shorter step escapes a nearby change of some subject's mode. On a corner, it finds a sharper bend.
            shorter, corners[axes] = differences(steps / 10, axes)
            short, long = shorter[:, axes].diagonal(), changes[axes, axes]
            corners[axes] |= np.abs(short - long) > np.maximum(np.minimum(short, long), 1) / 2
            changes[axes] = shorter
    hessian, scores, slopes = np.split(changes.T, [size, size + machine.subjects])
    return Curvature(gradient, (hessian + hessian.T) / 2, scores, slopes, uneven, corners)


def _steps(problem: Problem) -> Floats:
    """The last evaluation's scores gauge each theta's standard error, whatever its unit. Ω's are of order one."""
    thetas, steps = len(problem.coordinates.thetas), np.full(problem.machine.size, _LONGEST_STEP)
    information = np.nan_to_num(np.linalg.norm(problem.machine.scores[:-1, :thetas], axis=0)) / 2
    steps[:thetas] /= np.maximum(1, information * _LONGEST_STEP / _STEP_IN_ERRORS)
    return steps
