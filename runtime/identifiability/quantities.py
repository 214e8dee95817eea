"""Parameters and their combinations, and which combinations hold still while the data let their members move."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np

from mflc.compiler.catalogue import unit_of
from mflc.compiler.model import Structure
from mflc.compiler.statistics import is_variance
from mflc.runtime.fitting.coordinates import Values

_MOST_MEMBERS, _MOST_LOOSE = 4, 16
_STILL, _CALMER = math.log(10), 0.3  # a combination's range on the log scale, and its share of each member's range
_DIVISORS = ("POP_BIO", "POP_KM", "POP_EC_50", "POP_VC")  # in the order in which the field divides by them


@dataclass(frozen=True)
class Quantity:
    """A product of powers, or a weighted sum. It is walked on the log scale or, if signed, in units of `scale`."""

    terms: tuple[tuple[str, int], ...]
    is_sum: bool = False
    scale: float | None = None
    lower: float = -math.inf
    upper: float = math.inf

    @property
    def members(self) -> list[str]:
        return [name for name, _ in self.terms]

    @property
    def name(self) -> str:
        if self.is_sum:
            return " ".join(f"{'+' if sign > 0 else '-'} {name}" for name, sign in self.terms)[2:]
        parts = (
            f"{'*' if power > 0 else '/'}{name}" + f"^{abs(power)}" * (abs(power) > 1) for name, power in self.terms
        )
        return "".join(parts)[1:]

    def of(self, values: Values) -> float:
        if self.is_sum:
            return sum(sign * values[name] for name, sign in self.terms)
        return math.prod(values[name] ** power for name, power in self.terms)

    def position(self, value: float) -> float:
        return math.asinh(value / self.scale) if self.scale else math.log(max(value, 1e-300))

    def value(self, position: float) -> float:
        return min(max(self.scale * math.sinh(position) if self.scale else math.exp(position), self.lower), self.upper)


def steady_combinations(loose: Sequence[Quantity], cloud: Sequence[Values], structure: Structure) -> list[Quantity]:
    """The simplest independent ones. `cloud` has the values that fit as well as the best, the best first."""
    order = {name: k for k, name in enumerate(reversed(_DIVISORS), 1)}
    loose = sorted(loose[:_MOST_LOOSE], key=lambda q: (order.get(q.name, 0), not q.scale))
    columns = {q.name: np.array([values[q.name] for values in cloud]) for q in loose}
    logs = {name: np.log(np.abs(x)) for name, x in columns.items() if x.all() and not is_variance(name)}
    positive = {name: x for name, x in logs.items() if (columns[name] > 0).all()}
    # Last, as the ratio of two numbers with a steady sum is steady too once they are large.
    signed = (t for t in _products(logs) if not np.ptp(np.prod([np.sign(columns[n]) ** k for n, k in t], axis=0)))
    found: list[Quantity] = []
    for is_sum, candidates in ((False, _products(positive)), (True, _sums(columns, structure)), (False, signed)):
        rows = [[dict(q.terms).get(name, 0) for name in columns] for q in found if q.is_sum == is_sum]
        for terms in candidates:
            row = [dict(terms).get(name, 0) for name in columns]
            wider = any({*known.members} <= dict(terms).keys() for known in found)
            if not wider and np.linalg.matrix_rank(np.array([*rows, row])) > len(rows):
                rows.append(row)
                scales = [q.scale for q in loose if q.scale and q.name in dict(terms)]
                size = Quantity(terms, is_sum).of(cloud[0])
                found.append(Quantity(terms, is_sum, min(scales, default=None) if is_sum else max(-size, 0) or None))
    return found


def _products(logs: Mapping[str, np.ndarray]) -> Iterator[tuple[tuple[str, int], ...]]:
    for size in range(2, _MOST_MEMBERS + 1):
        exponents = [(1, *rest) for rest in product((-1, 1), repeat=size - 1)]
        exponents += [(1, -2), (1, 2), (2, -1), (2, 1)] * (size == 2)
        for names in sorted(combinations(logs, size), key=lambda names: -list(logs).index(names[-1])):
            matrix = np.array([logs[name] for name in names])
            ranges = np.ptp(np.array(exponents) @ matrix, axis=1)
            if ranges.min() < min(_STILL, _CALMER * np.ptp(matrix, axis=1).min()):
                yield tuple(zip(names, exponents[ranges.argmin()], strict=True))


def _sums(columns: Mapping[str, np.ndarray], structure: Structure) -> Iterator[tuple[tuple[str, int], ...]]:
    """Each member must range over most of a positive sum, which tells that they have one unit where names do not."""
    for size in range(2, _MOST_MEMBERS):
        for names, signs in product(combinations(columns, size), product((1, -1), repeat=size - 1)):
            matrix = np.array([columns[name] for name in names])
            total, least = np.array((1, *signs)) @ matrix, np.ptp(matrix, axis=1).min()
            if min(signs) > 0 and (matrix > 0).all():
                steady = np.ptp(np.log(total)) < _STILL and (np.ptp(matrix / total, axis=1) > 0.9).all()
            else:
                steady = (matrix < 0).any() and np.ptp(total) < _CALMER * least
            units = {unit_of(name[4:], structure) for name in names if name.startswith("POP_")} - {"other"}
            if steady and len(units) < 2 and len({*map(is_variance, names)}) == 1:
                yield tuple(zip(names, (1, *signs), strict=True))
