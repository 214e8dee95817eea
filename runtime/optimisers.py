"""Seeded population optimisers over a box, asked and told so that the caller decides where the work is done.

PSO, GA and DE are pymoo's. It has no quantum PSO. The defaults are those of the paper "Metaheuristics for
pharmacometrics". The same seed and the same answers give the same questions, so a journal can replay a search.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mflc.runtime.arrays import Floats

SIZES = {"PSO": 40, "QPSO": 40, "GA": 50, "DE": 80}
SMALLEST = 5  # DE draws three members besides the one it replaces


class Optimiser:
    """Minimises between `lower` and `upper`: `ask` for a generation, one position a row, then `tell` their values.

    `first` replaces the leading rows of the first generation, a Latin hypercube. `generations` is the length of the
    swarms' schedules (PSO's inertia falls from 0.9 to 0.4, QPSO's alpha from 1.4 to 0.4); the caller decides when to
    stop. `options` go to pymoo's constructor.
    """

    def __init__(
        self,
        method: str,
        lower: ArrayLike,
        upper: ArrayLike,
        *,
        seed: int,
        size: int | None = None,
        generations: int = 100,
        first: ArrayLike | None = None,
        **options: Any,
    ) -> None:
        self.method = method.upper()
        if self.method not in SIZES:
            raise ValueError(f"there is no optimiser {method}: use one of {', '.join(SIZES)}")
        self.size = SIZES[self.method] if size is None else size
        if self.size < SMALLEST:
            raise ValueError(f"an optimiser needs a population of at least {SMALLEST}")
        self.lower, self.upper = np.array(lower, dtype=float), np.array(upper, dtype=float)
        if not (self.lower.size and np.all(self.lower <= self.upper) and np.isfinite(self.upper - self.lower).all()):
            raise ValueError("an optimiser needs finite bounds, the lower ones first")
        self.generations, self.generation = generations, 0
        self.best: Floats = (self.lower + self.upper) / 2
        self.value = np.inf
        random = np.random.default_rng([seed, 1])
        strata = np.tile(np.arange(self.size), (self.lower.size, 1))
        start = (random.permuted(strata, axis=1).T + random.random(strata.T.shape)) / self.size
        if first is not None:
            given = self._unit(np.reshape(first, (-1, self.lower.size)))[: self.size]
            start[: len(given)] = given
        self._rule = _Quantum(start, random) if self.method == "QPSO" else _Library(self.method, start, seed, options)

    def ask(self) -> Floats:
        progress = min(1.0, (self.generation - 1) / max(1, self.generations - 2))
        self._asked = np.clip(self._rule.ask(progress), 0, 1)
        return self._placed(self._asked)

    def tell(self, values: ArrayLike, positions: ArrayLike | None = None) -> None:
        """NaN counts as infinitely bad. `positions` are where a local method took the members, and replace them.

        One outside the box steers from the nearest point inside, and is kept as it is in `best`.
        """
        scores = np.array(values, dtype=float)
        scores[np.isnan(scores)] = np.inf
        placed = self._placed(self._asked) if positions is None else np.array(positions, dtype=float)
        if scores.min() < self.value:
            self.best, self.value = placed[scores.argmin()], float(scores.min())
        self._rule.tell(self._asked if positions is None else self._unit(placed), scores)
        self.generation += 1

    def members(self) -> tuple[Floats, Floats]:
        """The positions and values that are remembered: each particle's best, or the survivors."""
        positions, values = self._rule.members()
        return self._placed(positions), values

    def minimise(self, objective: Callable[[Floats], ArrayLike]) -> Floats:
        """Runs the generations that are left, with an objective that takes a whole one."""
        while self.generation < self.generations:
            self.tell(objective(self.ask()))
        return self.best

    def _placed(self, unit: Floats) -> Floats:
        return np.asarray(np.clip(self.lower + unit * (self.upper - self.lower), self.lower, self.upper))

    def _unit(self, positions: ArrayLike) -> Floats:
        width = np.where(self.upper > self.lower, self.upper - self.lower, 1.0)
        return np.asarray(np.clip((np.asarray(positions, dtype=float) - self.lower) / width, 0, 1))


class _Library:
    def __init__(self, method: str, start: Floats, seed: int, options: dict[str, Any]) -> None:
        from pymoo.config import Config

        Config.warnings["not_compiled"] = False  # it would be printed among the results
        from pymoo.core.problem import Problem
        from pymoo.core.termination import NoTermination

        if method == "PSO":
            from pymoo.algorithms.soo.nonconvex.pso import PSO as Algorithm

            defaults: dict[str, Any] = {"adaptive": False, "c1": 2.0, "c2": 2.0}
        elif method == "GA":
            from pymoo.algorithms.soo.nonconvex.ga import GA as Algorithm
            from pymoo.operators.crossover.sbx import SBX
            from pymoo.operators.mutation.pm import PM

            defaults = {"crossover": SBX(prob=0.8), "mutation": PM(prob=1.0, prob_var=0.1)}
        else:
            from pymoo.algorithms.soo.nonconvex.de import DE as Algorithm

            defaults = {"variant": "DE/rand/1/bin", "F": 0.8, "CR": 0.5}
        self.scheduled = method == "PSO" and "w" not in options
        self.algorithm = Algorithm(pop_size=len(start), sampling=start, **defaults | options)
        self.algorithm.setup(Problem(n_var=start.shape[1], xl=0.0, xu=1.0), seed=seed, termination=NoTermination())

    def ask(self, progress: float) -> Floats:
        if self.scheduled:
            self.algorithm.w = 0.9 - 0.5 * progress
        self.asked = self.algorithm.ask()
        return np.array(self.asked.get("X"), dtype=float)

    def tell(self, positions: Floats, values: Floats) -> None:
        self.asked.set("X", positions, "F", values[:, None])
        self.algorithm.tell(infills=self.asked)

    def members(self) -> tuple[Floats, Floats]:
        return self.algorithm.pop.get("X"), self.algorithm.pop.get("F")[:, 0]


class _Quantum:
    """x = p ± α |mean of the particles' bests - x| log(1/u), with p between the particle's best and the swarm's."""

    def __init__(self, start: Floats, random: np.random.Generator) -> None:
        self.random, self.positions, self.bests = random, start, start.copy()
        self.values = np.full(len(start), np.inf)

    def ask(self, progress: float) -> Floats:
        if progress < 0:
            return self.positions
        share = self.random.random(self.bests.shape)
        attractor = share * self.bests + (1 - share) * self.bests[self.values.argmin()]
        reach = (1.4 - progress) * np.abs(self.bests.mean(axis=0) - self.positions)
        return np.asarray(attractor + reach * self.random.laplace(size=reach.shape))

    def tell(self, positions: Floats, values: Floats) -> None:
        better = values <= self.values
        self.positions, self.bests[better], self.values[better] = positions, positions[better], values[better]

    def members(self) -> tuple[Floats, Floats]:
        return self.bests, self.values.copy()
