"""The symmetric inverse root of a subject's covariance, at a cost in proportion to its number of samples.

A^(-1/2) = 2/π ∫ (t² + A)⁻¹ dt, by the trapezoidal rule in log t, which is good to 1e-7. With A = S S' + R, each inverse
follows by Woodbury's identity from that of t² + R. Arrays run over subjects, nodes, etas and samples.
"""

import math

import numpy as np

from mflc.runtime.arrays import Floats, Mask

_STEP, _MARGIN = 0.55, 5.0  # in log t: between nodes, and beyond the roots of the eigenvalues


def whiten(residuals: Floats, spread: Floats, deviations: Floats, correlation: Floats, linked: Mask) -> Floats:
    """(S S' + R)^(-1/2) r. A standardised error has `correlation` with an earlier one: the one before, if `linked`."""
    closest = (1 - correlation.max()) / 2
    low = np.log(deviations.min(axis=1) * closest) - _MARGIN
    high = np.log(np.linalg.norm(spread, axis=(1, 2)) + deviations.max(axis=1) / math.sqrt(closest)) + _MARGIN
    nodes = np.exp(low[:, None] + _STEP * np.arange(math.ceil((high - low).max() / _STEP) + 1))
    weights = 2 / math.pi * _STEP * nodes
    weights[:, [0, -1]] /= 1 - math.exp(-_STEP)  # the terms beyond each end are a geometric series
    columns = np.concatenate([spread.mT, residuals[:, None]], axis=1)
    if correlation.any():
        solved = _autocorrelated(nodes**2, columns, deviations, correlation, linked)
    else:
        solved = columns[:, None] * (1 / (nodes[..., None] ** 2 + deviations[:, None] ** 2))[:, :, None]
    subjects, count, etas = spread.shape
    products = (solved.reshape(subjects, -1, count) @ spread).reshape(*nodes.shape, etas + 1, etas)
    shifts = np.linalg.solve(products[:, :, :etas] + np.eye(etas), products[:, :, etas, :, None])[..., 0]
    shares = np.concatenate([-shifts, np.ones((*nodes.shape, 1))], axis=2) * weights[..., None]
    whitened: Floats = shares.reshape(subjects, 1, -1) @ solved.reshape(subjects, -1, count)
    return whitened[:, 0]


def _autocorrelated(squares: Floats, columns: Floats, deviations: Floats, correlation: Floats, linked: Mask) -> Floats:
    """(t² + R)⁻¹ of each column, by a Kalman filter and its smoother, with the errors as its state and t² as noise."""
    carried = (correlation * linked * deviations / np.roll(deviations, 1, axis=1)).T[..., None, None]
    fresh = (deviations**2 * (1 - correlation**2)).T[..., None, None]
    noise, count = squares[..., None], columns.shape[2]
    solved, gains = np.empty((count, *squares.shape, columns.shape[1])), np.empty((count, *noise.shape))
    mean = variance = later = np.zeros(1)
    for j in range(count):
        mean, variance = carried[j] * mean, carried[j] ** 2 * variance + fresh[j]
        solved[j], gains[j] = (columns[:, None, :, j] - mean) / (variance + noise), variance / (variance + noise)
        mean, variance = mean + variance * solved[j], noise * gains[j]
    for j in reversed(range(count)):
        solved[j] -= gains[j] * later
        later = carried[j] * (solved[j] + later)
    return np.moveaxis(solved, 0, -1).copy()
