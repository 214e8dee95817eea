"""The parameters that a design is to estimate, and what an information matrix says of each."""

import math
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass

import numpy as np

from mflc.compiler.statistics import eta_name, random_effects
from mflc.grammar.statements import DISCRETE
from mflc.runtime.arrays import Floats
from mflc.runtime.engine.machine import LINEAR, LOGIT
from mflc.runtime.evaluation.population import Population

STEP = 1e-4  # of central differences, relative. With predictions good to 1e-9, slopes are good to 1e-5.
_NOTHING = 1e-8  # information of this size is the square of those errors


class Unknowns:
    """Thetas that move the prediction, thetas of the residual error alone, then the elements of Ω."""

    def __init__(self, p: Population) -> None:
        statistics, coordinates = p.binding.statistics, p.problem.coordinates
        self.linearised = all(error.form not in DISCRETE for error in p.model.errors.values())
        moving = {name for formula in p.binding.system.formulas() for name in statistics.inline(formula).names()}
        self.scales: dict[str, float] = {}  # a change that matters
        for theta, link, scale in zip(coordinates.thetas, coordinates.links, coordinates.scales, strict=False):
            value = p.values[theta.name]
            own = scale if link == LINEAR else min(value, 1 - value) if link == LOGIT else value
            self.scales[theta.name] = float(own) or 1e-6
        self.unseen: dict[str, str] = {}  # parameters that get no standard error, with the reason
        held = self._beyond_linearisation(p, moving) if self.linearised else set()
        thetas = [name for name in sorted(self.scales) if name not in held]
        self.structural, self.residual = [n for n in thetas if n in moving], [n for n in thetas if n not in moving]
        self.cells: dict[str, Floats] = {}  # the slope of Ω
        deviations = np.maximum(np.linalg.norm(p.factor, axis=1), coordinates.eta_scales)  # a fit's may be at zero
        for (a, b), name in coordinates.elements.items():
            if name not in coordinates.fixed and name not in held:
                self.cells.setdefault(name, np.zeros_like(p.factor))[[a, b], [b, a]] = 1.0
                self.scales[name] = float(deviations[a] * deviations[b])
        self.names = [*self.structural, *self.residual, *self.cells]

    def _beyond_linearisation(self, p: Population, moving: set[str]) -> set[str]:
        """Those that change nothing at zero etas. They are taken as known."""
        statistics, coordinates = p.binding.statistics, p.problem.coordinates
        etas = (eta for effects in random_effects(p.model).values() for eta in effects.etas)
        shapes = {f"POP_{eta.parameter}_{eta.transform}" for eta in etas if eta.transform != "NONE"}
        self.unseen |= dict.fromkeys(sorted(shapes & self.scales.keys()), "linearisation cannot see an eta's shape")
        names = [eta_name(eta.level, eta.parameter) for eta in coordinates.etas]
        reason = "linearisation cannot see an eta on the residual error"
        for cell, name in coordinates.elements.items():
            if name not in coordinates.fixed and any(names[a] not in moving for a in cell):
                self.unseen[name] = reason
        held = set(self.unseen)
        for used in (set(statistics.inline(variance).names()) for variance in statistics.variances.values()):
            if used & set(names) - moving:
                self.unseen |= dict.fromkeys(sorted(used & self.scales.keys() - moving), reason)
        return held

    def around(self, p: Population, name: str) -> Iterator[Population]:
        """The population a step below this theta's value, and a step above."""
        for sign in (-1, 1):
            moved = copy(p)
            moved.values = {**p.values, name: p.values[name] + sign * STEP * self.scales[name]}
            if name in self.structural:
                moved.x = p.problem.coordinates.encode(moved.values)
                moved.shifts = p.problem.prior(moved.x)[0]
            yield moved

    def precision(self, matrix: Floats) -> "Precision":
        scales = np.array([self.scales[name] for name in self.names])
        seen = matrix.diagonal() * scales**2 > _NOTHING**1.5 * max(1.0, (matrix.diagonal() * scales**2).max())
        roots = np.sqrt(np.where(seen, matrix.diagonal(), np.inf))
        values, vectors = np.linalg.eigh(matrix / np.outer(roots, roots))
        sound = values > _NOTHING
        lost = (vectors[:, ~sound] ** 2).sum(axis=1) > 1e-5
        errors = np.where(lost, np.nan, np.sqrt(vectors[:, sound] ** 2 @ (1 / values[sound])) / roots)
        criterion = math.exp(np.log(values).mean() + 2 * np.log(roots).mean()) if sound.all() else 0.0
        undetermined = tuple(name for name, gone in zip(self.names, lost, strict=True) if gone)
        return Precision(matrix, criterion, errors, undetermined)


@dataclass(frozen=True, eq=False)
class Precision:
    matrix: Floats
    criterion: float  # det^(1/p), or 0 if it is singular
    errors: Floats  # NaN for the undetermined
    undetermined: tuple[str, ...]
