"""Normal draws that cover the space more evenly than random ones."""

import math
from functools import cache

import numpy as np

from mflc.runtime.arrays import Floats


def normal_points(shifts: Floats, count: int, size: int) -> Floats:
    """[G, size, R * count] from uniform shifts [G, size made even, R], by Box and Muller's map of a lattice."""
    groups, even, _ = shifts.shape
    uniform = (_lattice(count, even).T[:, None] + shifts[..., None]).reshape(groups, even, -1)
    uniform -= uniform >= 1
    radius = np.sqrt(-2 * np.log(np.maximum(np.abs(2 * uniform[:, ::2] - 1), 1e-16)))  # folded, so periodic
    angle = (2 * math.pi * uniform[:, 1::2]).astype(np.float32)  # NumPy's fast sines are single-precision
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)], axis=1)[:, :size]


@cache
def _lattice(count: int, size: int) -> Floats:
    """Korobov's rule, with the multiplier among 48 that has the least worst-case error P₂. `count` is a power of 2."""

    def rule(multiplier: int) -> Floats:
        return np.outer(np.arange(count), [pow(multiplier, k, count) for k in range(size)]) % count / count

    def error(multiplier: int) -> float:
        points = rule(multiplier)
        return float(np.prod(1 + 2 * math.pi**2 / size * (points**2 - points + 1 / 6), axis=1).mean())

    return np.asfortranarray(
        rule(min(sorted({int(k * 0.618034 % 1 * count / 2) | 1 for k in range(1, 49)}), key=error))
    )
