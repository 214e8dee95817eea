"""Names for the types of arrays, and two helpers."""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]


def aligned_zeros(size: int) -> Floats:
    """At the start of a cache line, since kernels load whole vectors."""
    memory = np.zeros(size + 8)
    return memory[-memory.ctypes.data % 64 // 8 :][:size]


def median(values: Floats) -> float:
    """NumPy's own takes ten times as long on the small arrays of a fit."""
    ordered, count = np.sort(values, axis=None), values.size
    if not count or math.isnan(ordered[-1]):
        return math.nan
    return (float(ordered[(count - 1) // 2]) + float(ordered[count // 2])) / 2
