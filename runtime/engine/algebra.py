"""Small dense matrices, in place."""

import math

from mflc.runtime.arrays import Floats
from mflc.runtime.engine.extension import compiled


@compiled
def cholesky(matrix: Floats, size: int) -> bool:
    """Overwrites the lower triangle with the factor, its diagonal inverted. False unless positive definite."""
    return leading_cholesky(matrix, size) == size


@compiled
def leading_cholesky(matrix: Floats, size: int) -> int:
    """Returns the size of the leading block that is positive definite."""
    for i in range(size):
        for j in range(i + 1):
            rest = matrix[i, j]
            for k in range(j):
                rest -= matrix[i, k] * matrix[j, k]
            if j < i:
                matrix[i, j] = rest * matrix[j, j]
            elif 0 < rest < math.inf:
                matrix[i, i] = 1 / math.sqrt(rest)
            else:
                return i
    return size


@compiled
def back_substitute(factor: Floats, vector: Floats, size: int) -> None:
    for i in range(size - 1, -1, -1):
        rest = vector[i]
        for k in range(i + 1, size):
            rest -= factor[k, i] * vector[k]
        vector[i] = rest * factor[i, i]


@compiled
def solve(factor: Floats, vector: Floats, size: int) -> None:
    for i in range(size):
        rest = vector[i]
        for k in range(i):
            rest -= factor[i, k] * vector[k]
        vector[i] = rest * factor[i, i]
    back_substitute(factor, vector, size)


@compiled
def invert(factor: Floats, inverse: Floats, size: int) -> float:
    """Fills in the inverse of the factored matrix and returns the matrix's log determinant."""
    logarithm = 0.0
    for j in range(size - 1, -1, -1):
        logarithm -= 2 * math.log(factor[j, j])
        for i in range(j, -1, -1):
            rest = factor[i, i] if i == j else 0.0
            for k in range(i + 1, size):
                rest -= factor[k, i] * inverse[k, j]
            inverse[i, j] = inverse[j, i] = rest * factor[i, i]
    return logarithm


@compiled
def dot(a: Floats, b: Floats, size: int) -> float:
    total = 0.0
    for i in range(size):
        total += a[i] * b[i]
    return total


@compiled
def invert_unpivoted(matrix: Floats, size: int) -> None:
    """Gauss-Jordan elimination, for matrices with a dominant diagonal."""
    for k in range(size):
        scale = 1 / matrix[k, k]
        matrix[k, k] = 1.0
        for j in range(size):
            matrix[k, j] *= scale
        for i in range(size):
            if i != k:
                multiple = matrix[i, k]
                matrix[i, k] = 0.0
                for j in range(size):
                    matrix[i, j] -= multiple * matrix[k, j]
