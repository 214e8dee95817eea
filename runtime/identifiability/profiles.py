"""Profile likelihoods: one quantity is moved away from its estimate, and all else is fitted anew at each step."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy.optimize import approx_fprime, minimize

from mflc.grammar.diagnostic import MflError
from mflc.runtime.arrays import Floats
from mflc.runtime.data.study import Study
from mflc.runtime.fitting.coordinates import Values
from mflc.runtime.fitting.modes import search_modes
from mflc.runtime.fitting.problem import Problem
from mflc.runtime.identifiability.quantities import Quantity
from mflc.runtime.identifiability.surface import OnSurface, descend, point
from mflc.runtime.storage import Record

_FIRST_STEP, _LONGEST_STEP, _MOST_STEPS = 0.1, math.log(10), 60
_OFF_THE_SADDLE = 0.2  # no gradient leads away from a variance of zero, or from a correlation of one
_RISE, _BEYOND, _CLOSE = 0.7, 1.03, 0.1  # of the root of the rise in OFV: a step's aim, the last one's, and its miss


@dataclass(frozen=True)
class Step:
    position: float
    ofv: float
    values: Values
    etas: dict[str, Floats]


@dataclass(frozen=True)
class Profile(OnSurface):
    """One side of one profile, from the point `start`.

    Its `end` is "limit" where the OFV has risen by `threshold`, "bound" at the quantity's own bound, "open" after
    `reach`, or "failed" where no fit can go on.
    """

    quantity: Quantity
    side: int
    start: Record
    least: float  # the best OFV
    threshold: float
    reach: float
    leap: float = 0.0  # a first step that is tried alone: if it fits worse, the walk has no points

    def run(self, study: Study) -> Record:
        quantity, values = self.quantity, self.start["values"]
        problem = self.problem(study, values)
        # The driver can hold a parameter. But a variance that it holds within a block has a wall at a correlation of 1.
        elements = problem.coordinates.elements
        if len(quantity.terms) == 1 and all(elements[a, a] != quantity.name for a, b in elements if a != b):
            problem = self.problem(study, values, quantity.name)
        x = problem.coordinates.encode(values)
        etas = problem.etas_of(x, search_modes(problem, x).best.points)
        path = [Step(quantity.position(quantity.of(values)), self.start["ofv"], values, etas)]
        end, limit, beyond = self._walk(problem, path)
        points = [point(problem, s.ofv, s.values) | {"value": quantity.value(s.position)} for s in path[1:] + beyond]
        return {"end": end, "limit": quantity.value(limit), "points": points}

    def _walk(self, problem: Problem, path: list[Step]) -> tuple[str, float, list[Step]]:
        """The root of the rise is linear in a regular problem, so steps are aimed and the limit is found on that."""
        quantity, goal, step = self.quantity, math.sqrt(self.threshold), self.leap or _FIRST_STEP
        bound = quantity.position(quantity.upper if self.side > 0 else quantity.lower)
        for _ in range(_MOST_STEPS):
            last, gone = path[-1], abs(path[-1].position - path[0].position)
            if (room := self.side * (bound - last.position)) < 1e-6 or gone > self.reach - 1e-6:
                return "bound" if room < 1e-6 else "open", last.position, []
            step = min(step, room - 1e-7, self.reach - gone)
            new = self._fit(problem, path, last.position + self.side * step)
            low, high = (math.sqrt(max(s.ofv - self.least, 0)) for s in (last, new))
            if high < goal:
                path.append(new)
                step *= min(max(min(_RISE, _BEYOND * goal - high) / max(high - low, 1e-9), 0.05), 4)
                step = min(step, _LONGEST_STEP)
                continue
            if self.leap and len(path) == 1:
                break
            share = max(goal - low, 0) / (high - low or 1)
            # The error of the interpolation goes with the product of the distances to its two points.
            if (high < (1 + _CLOSE) * goal and step**2 * share * (1 - share) < 2e-3) or step < max(1e-3 * gone, 1e-7):
                if math.isinf(high):
                    break
                return "limit", last.position + self.side * step * share, [new]
            step *= min(max(min(_RISE, _BEYOND * goal - low) / (high - low or 1), 0.1), 0.8)
        return "failed", path[-1].position, []

    def _fit(self, problem: Problem, path: list[Step], position: float) -> Step:
        quantity, last, coordinates = self.quantity, path[-1], problem.coordinates
        held = {quantity.name: quantity.value(position)} if quantity.name in coordinates.fixed else {}
        problem.anchor({**path[0].values, **held}, last.values)
        if not (starts := list(self._starts(problem, path, position, held))):
            return Step(position, math.inf, {}, {})
        starts = [np.clip(x, coordinates.lower, coordinates.upper) for x in starts]
        tried = [problem.evaluate(x, problem.points_of(x, last.etas), roughly=True) for x in starts]
        x, modes = min(zip(starts, tried, strict=True), key=lambda pair: pair[1].objectives.sum())
        diagonal = [k for k in coordinates.cells.diagonal() if k >= 0]
        x[diagonal] = np.maximum(np.abs(x[diagonal]), _OFF_THE_SADDLE)
        if held:
            ofv, values, etas = descend(problem, x, modes.points)
            return Step(position, ofv, {**last.values, **values}, etas)
        return _constrained(problem, quantity, position, x, modes.points)

    def _starts(self, problem: Problem, path: list[Step], position: float, held: Values) -> Iterator[Floats]:
        """The last step's values with their correlations, and where the last two steps point."""
        coordinates, last = problem.coordinates, path[-1]

        def encoded(values: Values) -> Floats:
            moved, elements = {**values, **held}, coordinates.elements
            for (a, b), name in (item for item in elements.items() if item[0][0] != item[0][1]):
                ratios = (moved[elements[k, k]] / values[elements[k, k]] for k in (a, b))
                moved[name] = values[name] * math.sqrt(math.prod(ratios))
            return coordinates.encode(moved)

        with suppress(MflError):  # a fixed covariance may leave no room for this variance
            yield (x := encoded(last.values))
            if len(path) > 1:
                places = [path[-2].position, last.position, position]
                before, now, then = map(self.quantity.value, places) if self.quantity.scale else places
                yield x + (x - encoded(path[-2].values)) * (then - now) / (now - before)


def _constrained(problem: Problem, quantity: Quantity, position: float, start: Floats, modes: Floats) -> Step:
    """SLSQP holds any function of the parameters, and takes the driver's gradient."""
    machine, coordinates = problem.machine, problem.coordinates
    first = float(problem.evaluate(start, modes, gradient=True).objectives.sum())
    if math.isinf(first):
        return Step(position, math.inf, {}, {})
    scores = machine.scores[: machine.subjects, : len(start)].copy()
    scores[:, len(coordinates.thetas) :] = 1  # those of Ω are of that order
    # In these coordinates the Hessian is near the identity, also across a ridge.
    thetas, hessian = len(coordinates.thetas), np.diag(1 + (scores**2).sum(axis=0) / 2)
    hessian[:thetas, :thetas] = np.eye(thetas) + scores[:, :thetas].T @ scores[:, :thetas] / 2
    basis = np.linalg.inv(np.linalg.cholesky(hessian)).T
    etas = problem.etas_of(start, modes)

    def placed(u: Floats) -> Floats:
        return np.clip(start + basis @ u, coordinates.lower, coordinates.upper)

    def objective(u: Floats) -> tuple[float, Floats]:
        x = placed(u)
        ofv = float(problem.evaluate(x, problem.points_of(x, etas), gradient=True).objectives.sum())
        gradient = machine.scores[machine.subjects, : len(x)] * (x == start + basis @ u)
        return (ofv - first, basis.T @ gradient) if math.isfinite(ofv) else (1e10, 0 * u)

    def miss(u: Floats) -> float:
        return 100 * (quantity.position(quantity.of(problem.values(placed(u)))) - position)

    held = {"type": "eq", "fun": miss, "jac": lambda u: approx_fprime(u, miss, 1e-6)}
    found = minimize(objective, 0 * start, jac=True, method="SLSQP", constraints=held, tol=1e-3)  # type: ignore[call-overload]
    x = placed(found.x)
    reached = problem.evaluate(x, problem.points_of(x, etas)).best_with(search_modes(problem, x).best, 0.005)
    ofv = float(reached.objectives.sum()) if abs(miss(found.x)) < 0.1 else math.inf
    return Step(position, ofv, problem.values(x), problem.etas_of(x, reached.points))
