"""The Hessian of a fit's OFV and each subject's gradient, from differences of the exact gradient."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mflc.runtime.arrays import Floats
from mflc.runtime.fitting.estimation import is_sampled
from mflc.runtime.fitting.problem import REPORTING, Problem
from mflc.runtime.fitting.result import Estimate
from mflc.runtime.sampling.importance import Integral
from mflc.runtime.sampling.sampler import Sampler
from mflc.runtime.work import sharing

_LONGEST_STEP, _STEP_IN_ERRORS = 0.01, 0.1  # in the optimiser's coordinates, and in standard errors
_MANY = 1000  # subjects, whose standard errors make the steps so short that one side suffices
_NO_CHANGE = 1e-9  # of a subject's OFV over a step
_CORNER = 0.1  # the share by which the curvatures on the two sides differ from their mean


class Curvature(NamedTuple):
    """The last axis runs over the optimiser's coordinates."""

    gradient: Floats
    hessian: Floats
    scores: Floats  # by subject
    slopes: Floats  # of the estimated parameters

    @property
    def moving(self) -> list[bool]:
        """Whether each coordinate changes some subject's OFV, and leaves it with a value."""
        largest = np.abs(self.scores).max(axis=0)
        return list(np.isfinite(largest) & (largest > _NO_CHANGE / _LONGEST_STEP))

    def only(self, kept: Sequence[bool]) -> "Curvature":
        return Curvature(self.gradient[kept], self.hessian[kept][:, kept], self.scores[:, kept], self.slopes[:, kept])


def curvature(problem: Problem, x: Floats, estimate: Estimate, names: Sequence[str]) -> Curvature:
    problem.accuracy = REPORTING
    machine, size, points = problem.machine, len(x), problem.points_of(x, estimate.etas)

    def row(own: Problem, position: Floats, gradient: Floats, objectives: Floats) -> Floats:
        found = np.concatenate([gradient, objectives, [*map(own.values(position).__getitem__, names)]])
        return found if np.isfinite(found).all() else np.full_like(found, math.nan)

    def at(own: Problem, position: Floats) -> Floats:
        objectives = own.evaluate(position, points, gradient=True).objectives
        return row(own, position, own.machine.scores[-1, :size].copy(), objectives)

    def stepped(steps: Floats) -> Floats:
        with sharing.helped():
            return np.array(sharing.repeat(problem, lambda own, k: at(own, x + np.diag(steps)[k]), size))

    centre, steps = at(problem, x), _steps(problem)
    if is_sampled(problem):
        steps /= 10
        positions = [x, *(x + np.diag(steps))]
        integral = Integral(Sampler(problem), x, estimate.model.sampling.seed).sketch().refine(times=size)
        near = zip(positions, *integral.near(positions), strict=True)
        rows = np.array([row(problem, position, scores.sum(axis=0), shares) for position, shares, scores in near])
        centre, changes = rows[0], rows[1:] - rows[0]
    elif machine.subjects >= _MANY and not machine.laplace:
        steps[len(problem.coordinates.thetas) :] /= 10
        changes = stepped(steps) - centre
    else:
        ahead, behind = stepped(steps), stepped(-steps)
        bend, rise = (np.abs(own.diagonal()) for own in (ahead + behind - 2 * centre, ahead - behind))
        if machine.laplace and (bend > _CORNER * np.maximum(rise, steps)).any():
            # A bound on some subject's log|A| has a corner here. With the expected information for A, there is none.
            machine.laplace = False
            ahead, behind = stepped(steps), stepped(-steps)
        changes = (ahead - behind) / 2
    hessian, scores, slopes = np.split(changes.T / steps, [size, size + machine.subjects])
    return Curvature(centre[:size], (hessian + hessian.T) / 2, scores, slopes)


def _steps(problem: Problem) -> Floats:
    """The last evaluation's scores gauge each theta's standard error, whatever its unit. Ω's are of order one."""
    thetas, steps = len(problem.coordinates.thetas), np.full(problem.machine.size, _LONGEST_STEP)
    information = np.nan_to_num(np.linalg.norm(problem.machine.scores[:-1, :thetas], axis=0)) / 2
    steps[:thetas] /= np.maximum(1, information * _LONGEST_STEP / _STEP_IN_ERRORS)
    return steps
