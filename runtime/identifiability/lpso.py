"""Kim and Li's LPSO: a swarm whose particles take simplex steps, which need no gradient and mind no singularity."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from mflc.compiler.model import Model
from mflc.runtime.arrays import Floats
from mflc.runtime.data.study import Study
from mflc.runtime.fitting.coordinates import Values
from mflc.runtime.fitting.initial import default_values, values_from_data
from mflc.runtime.fitting.modes import search_modes
from mflc.runtime.fitting.problem import Problem
from mflc.runtime.fitting.swarm import box, first_generation, is_fixed_effect
from mflc.runtime.identifiability.surface import SAME, OnSurface, descend, estimates_of, point
from mflc.runtime.optimisers import Optimiser
from mflc.runtime.storage import Record
from mflc.runtime.work.jobs import Job

Runner = Callable[[Sequence[Job[Record]]], list[Record]]
_EVALUATIONS = 10  # of a simplex, for each of its corners
_GATHERED = 1.0  # the swarm stops when the median particle is within this of the best, and the best has come to rest
_WORST = 1e300


@dataclass(frozen=True)
class Landscape(OnSurface):
    """The fixed effects, with the variances at their estimates. A study that is not small is seen by a sample."""

    def space(self, study: Study) -> tuple[Problem, Floats, list[int]]:
        problem, values = self.problem(study), estimates_of(self.model)
        problem = problem if problem.is_small else problem.sample(values)
        moving = [k for k, name in enumerate(problem.coordinates.names) if is_fixed_effect(problem, name)]
        return problem, problem.coordinates.encode(values), moving


@dataclass(frozen=True)
class Box(Landscape):
    """Where the swarm flies and starts, and the values that the data alone suggest."""

    particles: int
    seed: int

    def run(self, study: Study) -> Record:
        problem, x, moving = self.space(study)
        values = problem.values(x)
        derived = default_values(problem, values_from_data(problem, values))
        problem.anchor(values, derived)
        lower, upper = box(problem, values, derived)
        first = first_generation(problem, lower, upper, self.particles, self.seed)
        arrays = {"lower": lower, "upper": upper, "first": first}
        return {name: array[..., moving].tolist() for name, array in arrays.items()} | {"derived": derived}


@dataclass(frozen=True)
class Simplex(Landscape):
    derived: Values
    position: list[float]
    size: float

    def run(self, study: Study) -> Record:
        problem, x, moving = self.space(study)
        problem.anchor(problem.values(x), self.derived)
        lower, upper = problem.coordinates.lower[moving], problem.coordinates.upper[moving]

        def objective(position: Floats) -> float:
            x[moving] = np.clip(position, lower, upper)
            return min(float(problem.evaluate(x, roughly=True).objectives.sum()), _WORST)

        corners = np.array(self.position) + self.size * np.eye(len(moving) + 1, len(moving), -1)
        found = minimize(
            objective,
            corners[0],
            method="Nelder-Mead",
            options={"initial_simplex": corners, "maxfev": _EVALUATIONS * len(corners), "fatol": 0.01, "xatol": 1.0},
        )
        x[moving] = np.clip(found.x, lower, upper)
        ofv = float(found.fun) if found.fun < _WORST else math.inf
        return point(problem, ofv, problem.values(x)) | {"position": x[moving].tolist()}


@dataclass(frozen=True)
class Finish(OnSurface):
    """A descent in all parameters, on all subjects."""

    values: Values

    def run(self, study: Study) -> Record:
        problem = self.problem(study, self.values)
        x = problem.coordinates.encode(self.values)
        return point(problem, *descend(problem, x, search_modes(problem, x).best.points)[:2])


def fly(model: Model, run: Runner, limits: Record, generations: int, seed: int) -> tuple[list[Record], list[Record]]:
    """Each generation's diagnostics, and the point at which each particle ends. None starts at the estimates."""
    if not limits["lower"]:
        return [], []
    lower, upper, first = (limits[name] for name in ("lower", "upper", "first"))
    swarm = Optimiser("PSO", lower, upper, seed=seed, size=len(first), generations=generations, first=first)
    history: list[Record] = []
    bests: list[Record | None] = [None] * len(first)
    while swarm.generation < generations:
        before, size = swarm.value, 1 / (1 + swarm.generation / 2)
        found = run([Simplex(model, limits["derived"], position, size) for position in swarm.ask().tolist()])
        swarm.tell([math.inf if p["ofv"] is None else p["ofv"] for p in found], [p["position"] for p in found])
        bests = [
            p if p["ofv"] is not None and (not q or p["ofv"] < q["ofv"]) else q
            for p, q in zip(found, bests, strict=True)
        ]
        if kept := [p for p in bests if p]:
            gap = float(np.median([p["ofv"] for p in kept])) - swarm.value
            spread = float(np.std([p["position"] for p in kept], axis=0).max())
            history.append({"generation": swarm.generation, "best": swarm.value, "median_gap": gap, "spread": spread})
            if gap < _GATHERED and swarm.value > before - SAME:
                break
    return history, run([Finish(model, p["values"]) for p in bests if p])
