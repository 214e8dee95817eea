"""The block-diagonal information of continuous outcomes, by first-order linearisation at zero etas.

With V = L Ω L' + R, it is J' V⁻¹ J for the thetas that move the prediction, and tr(V⁻¹ V_a V⁻¹ V_b)/2 for the rest.
"""

import math

import numpy as np

from mflc.compiler.outputs import of_output
from mflc.compiler.statistics import CORRELATION_HALF_LIFE
from mflc.grammar.statements import DISCRETE
from mflc.runtime.arrays import Floats, Integers, Mask
from mflc.runtime.evaluation.population import Population
from mflc.runtime.planning.unknowns import STEP, Unknowns

_RANGE = 1e6  # more than any assay spans. Further down, the solver's error would pass for information.


def relative(p: Population) -> Mask:
    """The continuous samples whose error vanishes with the prediction."""
    vanishes = p.variance(np.zeros_like(p.shifts), np.zeros(len(p.samples))) == 0
    found: Mask = (vanishes | p.logarithmic) & ~p.with_error(*DISCRETE)
    return found


def informative(p: Population, typical: Floats) -> Mask:
    """Not below the limit, nor where a relative error meets next to no prediction."""
    limit, variance = p.study.records["limit"][p.samples], p.variance(np.zeros_like(p.shifts), typical)
    curves = p.subject, np.unique(p.dvids, return_inverse=True)[1]
    peaks = np.zeros((len(p.subjects), len(p.model.errors)))
    np.fmax.at(peaks, curves, np.abs(typical))
    faint = relative(p) & (np.where(p.logarithmic, typical, np.abs(typical)) <= peaks[curves] / _RANGE)
    silent: Mask = (((limit > 0) & (typical < limit)) | (variance == 0) | faint) & ~p.with_error(*DISCRETE)
    return ~silent


def linearised(p: Population, unknowns: Unknowns) -> Floats:
    """By subject. NaN where the model has no solution."""
    typical, zeros, count = p.predict(), np.zeros_like(p.shifts), len(unknowns.structural)
    heard = informative(p, typical)
    slopes = np.zeros((len(typical), count + len(p.factor)))
    for k, name in enumerate(unknowns.structural):
        below, above = (moved.predict() for moved in unknowns.around(p, name))
        slopes[:, k] = _change(below, typical, above) / (STEP * unknowns.scales[name])
    for a, step in enumerate(STEP * np.maximum(np.linalg.norm(p.factor, axis=1), p.problem.coordinates.eta_scales)):
        move = step * np.eye(len(p.factor))[a]
        slopes[:, count + a] = _change(p.predict(-move), typical, p.predict(move)) / step
    variance = np.where(heard, p.variance(zeros, typical), 1.0)
    # In units of each residual SD, since predictions may span many orders of magnitude.
    slopes *= (heard / np.sqrt(variance) / np.where(p.logarithmic & heard, typical, 1))[:, None]
    errors = [
        (np.where(heard, np.sqrt(np.abs(moved.variance(zeros, typical) / variance)), 0.0), _clock(moved))
        for moved in (p, *(moved for name in unknowns.residual for moved in unknowns.around(p, name)))
    ]
    matrices = np.zeros((len(p.subjects), len(unknowns.names), len(unknowns.names)))
    for rows in p.alike(np.ones(len(typical), bool), len(unknowns.names) * int(np.bincount(p.subject).max())):
        by_theta, by_eta = slopes[rows, :count], slopes[rows, count:]
        stated, *moved = (_covariance(deviations, clock, rows) for deviations, clock in errors)
        spread = by_eta @ p.factor
        inverse = np.linalg.inv(spread @ spread.mT + stated + np.eye(rows.shape[1]) * ~heard[rows][..., None])
        steps = (2 * STEP * unknowns.scales[name] for name in unknowns.residual)
        changes = [(up - down) / step for down, up, step in zip(moved[::2], moved[1::2], steps, strict=True)]
        changes += [by_eta @ cell @ by_eta.mT for cell in unknowns.cells.values()]
        subjects = p.subject[rows[:, 0]]
        matrices[subjects, :count, :count] = by_theta.mT @ inverse @ by_theta
        if changes:
            products = inverse[:, None] @ np.stack(changes, axis=1)
            flat = (len(rows), len(changes), -1)
            matrices[subjects, count:, count:] = products.reshape(flat) @ products.mT.reshape(flat).mT / 2
    return matrices


def _change(below: Floats, at: Floats, above: Floats) -> Floats:
    """Over one step. A sample on a jump or a corner, as at the end of a lag, gets that of its flatter side."""
    left, right = at - below, above - at
    flatter = np.where(np.abs(left) < np.abs(right), left, right)
    kinked = np.abs(right - left) > np.abs(right + left) / 2 + 100 * STEP**2 * np.abs(at)
    return np.where(kinked, flatter, (left + right) / 2)


def _clock(p: Population) -> Floats:
    """Each sample's output, and a time such that errors of one output correlate as exp(-|difference|)."""
    clock = np.stack([p.dvids, np.arange(len(p.dvids)) * 40.0])
    for dvid in (dvid for dvid, error in p.model.errors.items() if error.autocorrelated):
        rate, own = math.log(2) / p.values[of_output(CORRELATION_HALF_LIFE, dvid)], p.dvids == dvid
        clock[1, own] = np.minimum(p.columns["elapsed"][own] * rate, 40).cumsum()
    return clock


def _covariance(deviations: Floats, clock: Floats, rows: Integers) -> Floats:
    outputs, times = (own[rows][:, None] - own[rows][..., None] for own in clock)
    correlation = np.exp(-np.minimum(np.abs(times), 40)) * (outputs == 0)
    covariance: Floats = deviations[rows][:, None] * deviations[rows][..., None] * correlation
    return covariance
