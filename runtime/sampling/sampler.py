"""A subject's likelihood at any points, and the normal approximations at its modes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from mflc.compiler.kernels import abi
from mflc.runtime.arrays import Floats, Integers, aligned_zeros
from mflc.runtime.engine import driver
from mflc.runtime.engine import machine as at
from mflc.runtime.fitting.modes import best_of, every_mode
from mflc.runtime.fitting.problem import Modes, Problem

_ACCURACY = 1e-6  # of the ODE solver
_MOST_MODES = 4
_NEGLIGIBLE = 20.0  # how far a mode's OFV may lie above the best one's


@dataclass(frozen=True, eq=False)
class Mixture:
    """By subject, normal distributions of the point: those at its modes, best first, then any that were added."""

    counts: Integers  # [N]
    centres: Floats  # [N, K, n]
    roots: Floats  # [N, K, n, n]: R R' is the covariance


class Sampler:
    """Lends the problem's machine fewer directions: the thetas, the etas, then pairs of thetas."""

    def __init__(self, problem: Problem) -> None:
        self.problem, m = problem, problem.machine
        thetas, etas = range(m.etas, m.variables), range(m.etas)
        directions = [*((a, a) for a in (*thetas, *etas)), *combinations(thetas, 2)]
        m.theta_directions, chunks = len(thetas), -(-len(directions) // abi.LANES)
        taylor = aligned_zeros((chunks + 1) * m.stride)
        places = np.full((m.variables, m.variables), chunks * m.stride)  # a spare chunk, which no kernel reads
        for index, (a, b) in enumerate(directions):
            places[a, b] = places[b, a] = index // abi.LANES * m.stride + index % abi.LANES
        for a in etas:
            taylor[places[a, a] + (at.VARIABLES + a) * abi.WIDTH] = 1.0
        self._layout = {
            "taylor": taylor,
            "places": places,
            "eta_directions": m.variables,
            "all_directions": len(directions),
        }

    @contextmanager
    def _lent(self) -> Iterator[at.Machine]:
        m = self.problem.machine
        kept = {name: getattr(m, name) for name in self._layout}
        for name, value in self._layout.items():
            setattr(m, name, value)
        try:
            yield m
        finally:
            for name, value in kept.items():
                setattr(m, name, value)

    def perform(self, task: int, x: Floats, subjects: Integers, points: Floats) -> Floats:
        """`points` is [subjects, n, draws]. Returns -2 log p(data | point) of each, then its gradient if asked for."""
        with self._lent() as m:
            m.x[:], m.corner_width, m.with_gradient = x, 0.0, task in (at.GRADIENTS, at.ITERATE)
            m.values[at.CONTROL + abi.TOLERANCE] = self.problem.accuracy if task == at.ITERATE else _ACCURACY
            m.n_owners, m.owners, m.n_draws, m.draws = len(subjects), subjects, points.shape[2], points
            m.densities = np.zeros((m.n_owners, 1 + m.variables * (task == at.GRADIENTS), m.n_draws))
            m.densities[:, 0] = math.inf
            driver.perform(m, task, driver.SAMPLER)
        return m.densities

    def roots(self, x: Floats, subjects: Integers, points: Floats) -> Floats:
        """Of the inverse of the information matrix H at each subject's point, or of Ω where there is none."""
        m, factor = self.problem.machine, self.problem.prior(x)[1]
        m.fishers = np.zeros((len(subjects), m.etas, m.etas))
        self.perform(at.FISHERS, x, subjects, points[..., None])
        roots, found = np.broadcast_to(factor, m.fishers.shape).copy(), m.fishers.any(axis=(1, 2))
        roots[found] = np.linalg.inv(m.fishers[found]).mT
        return roots

    def modes(self, x: Floats) -> tuple[Modes, Mixture]:
        """Each subject's best mode, and all its distinct ones that may hold a share of the likelihood."""
        problem = self.problem
        found = every_mode(problem, x, thorough=not problem.integrates)
        best = best_of(found)
        points = np.stack([modes.points for modes in (best, *found)], axis=1)
        objectives = np.stack([modes.objectives for modes in (best, *found)], axis=1)
        lost = ~np.isfinite(objectives)
        points = np.where(lost[..., None], problem.prior(x)[0][:, None], points)
        objectives[lost | (objectives > objectives[:, :1] + _NEGLIGIBLE)] = math.inf
        subjects = np.arange(len(points))
        counts, centres, roots = np.ones_like(subjects), [points[:, 0]], list[Floats]()
        while True:
            roots.append(self.roots(x, subjects, centres[-1]))
            distances = np.linalg.solve(roots[-1], (points - centres[-1][:, None]).mT)
            objectives[(distances**2).sum(axis=1) < 1] = math.inf
            further = np.isfinite(objectives).any(axis=1)
            if len(centres) == _MOST_MODES or not further.any():
                return best, Mixture(counts, np.stack(centres, axis=1), np.stack(roots, axis=1))
            counts += further
            centres.append(points[subjects, objectives.argmin(axis=1)])
