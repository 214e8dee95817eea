"""Population parameters by name, and the unconstrained coordinates in which the optimiser moves them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mflc.compiler.catalogue import held_thetas
from mflc.compiler.model import Model, Theta
from mflc.compiler.outputs import of_output
from mflc.compiler.statistics import Statistics, random_effects, variance_name
from mflc.grammar.diagnostic import Diagnostic, MflError
from mflc.runtime.arrays import Floats
from mflc.runtime.engine.machine import LINEAR, LOG, LOGIT, SMALLEST_SD, VARIANCE

Values = Mapping[str, float]
_RANGE = math.log(1e6)  # how far a positive parameter may move from its start


class EtaPlace(NamedTuple):
    level: str
    parameter: str
    form: str
    occasion: int = 0


def links_of(model: Model, statistics: Statistics) -> dict[str, int]:
    """Of the estimated thetas."""
    fixed = fixed_names(model, statistics)
    starts = {s.name: s.value for s in reversed(model.settings) if s.value is not None}
    combined = (dvid for dvid, error in model.errors.items() if error.form == "COMBINED")
    parts = {of_output(name, dvid) for dvid in combined for name in ("SIGMA_ADD", "SIGMA_PROP")}  # either may vanish
    thetas = (theta for name, theta in statistics.thetas.items() if name not in fixed)
    return {theta.name: VARIANCE if theta.name in parts else _link(theta, starts.get(theta.name)) for theta in thetas}


def _link(theta: Theta, start: float | None) -> int:
    if theta.lower < 0 or (start == 0 and not theta.name.startswith("SIGMA_")):
        return LINEAR
    return LOGIT if (theta.lower, theta.upper) == (0, 1) and start != 1 else LOG


def fixed_names(model: Model, statistics: Statistics) -> frozenset[str]:
    """Beside each FIX: allometric exponents that have no INIT, and the KM that makes elimination zero-order."""
    started = {s.name for s in model.settings}
    exponents = {name for name in statistics.coefficients if name.startswith("ALLO_")} - started
    return frozenset({s.name for s in model.settings if s.fixed} | exponents | held_thetas(model.structure))


class Coordinates:
    """The estimated thetas in the given order, then the free elements of Ω's Cholesky factor."""

    def __init__(self, model: Model, statistics: Statistics, links: Mapping[str, int], occasions: int) -> None:
        self.model, self.statistics, self.fixed = model, statistics, fixed_names(model, statistics)
        self.thetas, self.links = [statistics.thetas[name] for name in links], list(links.values())
        effects = random_effects(model)

        def places(level: str, occasion: int = 0) -> list[EtaPlace]:
            """Fixed variances first: below a free one in the factor, they would wall off high correlations."""
            etas = (EtaPlace(level, e.parameter, e.form, occasion) for e in effects[level].etas)
            return sorted(etas, key=lambda eta: variance_name(level, eta.parameter, eta.parameter) not in self.fixed)

        self.etas = [*places("IIV"), *(eta for k in range(occasions) for eta in places("IOV", k))]
        self.elements: dict[tuple[int, int], str] = {}  # the lower triangle of Ω, where it is not zero
        for a, row in enumerate(self.etas):
            for b, column in enumerate(self.etas[: a + 1]):
                pair = tuple(sorted((row.parameter, column.parameter)))
                together = (row.level, row.occasion) == (column.level, column.occasion)
                if a == b or (together and pair in effects[row.level].covariances):
                    self.elements[a, b] = variance_name(row.level, *pair)
        self.names = [*links, *dict.fromkeys(name for name in self.elements.values() if name not in self.fixed)]
        size = len(self.etas)
        self.cells = np.full((size, size), -1)
        for cell, name in self.elements.items():
            self.cells[cell] = -1 if name in self.fixed else self.names.index(name)
        self.given, self.eta_scales = np.zeros((size, size)), np.full(size, 0.1)
        self.scales, self.lower, self.upper = (np.full(len(self.names), value) for value in (1.0, -30.0, 30.0))
        self.held: dict[str, float] = {}
        self.level: float | None = None  # under a power error, SIGMA_PROP's coordinate is the squared CV at this DV
        self.least_scales: dict[str, float] = {}  # of signed thetas that have a unit

    def anchor(self, start: Values, rival: Values | None = None) -> None:
        """Takes fixed values, scales and bounds from the start, so that no unit matters. Bounds reach the rival too."""
        self.held = {name: value for name, value in start.items() if name in self.fixed}
        start, rival = self._levelled(start, 1), self._levelled(rival or start, 1)
        for k, (theta, link) in enumerate(zip(self.thetas, self.links, strict=True)):
            coefficient, value = self.statistics.coefficients.get(theta.name), start[theta.name]
            if link == LINEAR:
                self.scales[k] = (
                    coefficient.scale if coefficient else max(abs(value), self.least_scales.get(theta.name, 0.3))
                )
            elif link == VARIANCE:
                self.scales[k] = (value or 1e-6) / 100
            centres = self._encode(k, value), self._encode(k, rival[theta.name])
            reach = {LINEAR: math.inf, VARIANCE: 2 * _RANGE}.get(link, _RANGE)
            inside = 1e-9 * (link == LINEAR and coefficient is not None)  # a factor of 1 + θ x must stay above zero
            self.lower[k] = (
                -reach if link == VARIANCE else max(self._encode(k, theta.lower) + inside, min(centres) - reach)
            )
            self.upper[k] = min(self._encode(k, theta.upper) - inside, max(centres) + reach)
        for (a, b), name in self.elements.items():
            self.given[a, b] = start[name]
            if a == b and self.etas[a].form == "ADD":
                self.eta_scales[a] = math.sqrt(start[name]) / 3 or 0.1
            if a == b and self.cells[a, a] >= 0:
                self.lower[self.cells[a, a]], self.upper[self.cells[a, a]] = -6.0, 6.0

    def encode(self, values: Values) -> Floats:
        x, values = np.empty(len(self.names)), self._levelled(values, 1)
        x[: len(self.thetas)] = [self._encode(k, values[theta.name]) for k, theta in enumerate(self.thetas)]
        omega = np.zeros(self.given.shape)
        for (a, b), name in self.elements.items():
            omega[a, b] = omega[b, a] = self.held.get(name, values[name])
        factor = self._cholesky(omega / (self.eta_scales[:, None] * self.eta_scales))
        for a, b in self.elements:
            if self.cells[a, b] >= 0:
                x[self.cells[a, b]] = math.asinh(factor[a, a]) if a == b else factor[a, b] / 3
        return x

    def decode(self, x: Floats, factor: Floats) -> dict[str, float]:
        """`factor` is the Cholesky factor of Ω at x."""
        values = {}
        for theta, link, scale, position in zip(
            self.thetas, self.links, self.scales.tolist(), x.tolist(), strict=False
        ):
            if link == VARIANCE:
                values[theta.name] = scale * (math.sinh(position) ** 2 + SMALLEST_SD**2)
            else:
                natural = scale * position if link == LINEAR else math.exp(position)
                values[theta.name] = min(
                    max(natural / (1 + natural) if link == LOGIT else natural, theta.lower), theta.upper
                )
        omega = factor @ factor.T
        values |= {name: omega[cell] for cell, name in self.elements.items()}
        return {name: float(value) for name, value in self._levelled(values | self.held, -1).items()}

    def _levelled(self, values: Values, sign: int) -> Values:
        if self.level is None:
            return values
        exponent = sign * 2 * (values["POP_POWER"] - 1) * math.log(self.level)
        return {**values, "SIGMA_PROP": values["SIGMA_PROP"] * math.exp(min(max(exponent, -600), 600))}

    def _encode(self, k: int, value: float) -> float:
        link, scale = self.links[k], float(self.scales[k])
        if link == LINEAR:
            return value / scale
        if link == VARIANCE:
            return math.asinh(math.sqrt(max(value / scale - SMALLEST_SD**2, 0)))
        odds = value if link == LOG else value / (1 - value) if value < 1 else math.inf
        return math.log(odds) if odds > 0 else -math.inf

    def _cholesky(self, omega: Floats) -> Floats:
        """Of the scaled Ω less its ridge, or as much of that as it has. The nudge admits a singular matrix."""
        try:
            ridge = max(min([SMALLEST_SD**2, *np.linalg.eigvalsh(omega).tolist()]), 0)
            return np.linalg.cholesky(omega + np.diag(1e-12 * (omega.diagonal() + 1) - ridge))
        except np.linalg.LinAlgError:
            names = {name for (a, b), name in self.elements.items() if a != b} or set(self.elements.values())
            spans = [s.span for s in self.model.settings if s.name in names]
            message = f"the values of {', '.join(sorted(names))} and their variances are no covariance matrix"
            hint = "each covariance must be smaller than the product of the two standard deviations"
            raise MflError([Diagnostic("value-covariance", message, spans[0] if spans else None, hint)]) from None
