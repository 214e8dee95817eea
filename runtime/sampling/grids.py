"""Nodes and weights for the standard normal distribution. A rule of level k is exact up to total degree 2k - 1."""

from collections import Counter
from functools import cache
from itertools import combinations_with_replacement
from math import comb

import numpy as np

from mflc.runtime.arrays import Floats


def node_count(integrator: str, level: int, size: int) -> int:
    """At most. A sparse grid's product rules share some nodes."""
    return int(level**size) if integrator == "quadrature" else comb(2 * size + level - 1, level - 1)


@cache
def grid(integrator: str, level: int, size: int) -> tuple[Floats, Floats]:
    """Gauss and Hermite's product rule, or Smolyak's sum of small ones, in which some weights are negative."""
    if integrator == "quadrature" or not size:
        return _product([level] * size)
    nodes, weights = [], []
    for extra in range(max(0, level - size), level):
        for raised in map(Counter, combinations_with_replacement(range(size), extra)):
            points, own = _product([1 + raised[a] for a in range(size)])
            nodes.append(points)
            weights.append((-1) ** (level - 1 - extra) * comb(size - 1, level - 1 - extra) * own)
    distinct, index = np.unique(np.hstack(nodes), axis=1, return_inverse=True)
    return distinct, np.bincount(index.ravel(), np.concatenate(weights)).astype(float)


def _product(counts: list[int]) -> tuple[Floats, Floats]:
    nodes, weights = np.zeros((0, 1)), np.ones(1)
    for count in counts:
        points, own = np.polynomial.hermite_e.hermegauss(count)
        nodes = np.vstack([np.repeat(nodes, count, axis=1), np.tile(points, len(weights))])
        weights = np.outer(weights, own / own.sum()).ravel()
    return nodes, weights
