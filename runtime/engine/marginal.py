"""A subject's share of the objective, L = ℓ + log|Ω| + log|H| at the mode, and its exact gradient.

With A half the Hessian of ℓ and A v = ∂log|H|/∂η, any parameter has dL/dθ = ∂L/∂θ - ½ v' ∂²ℓ/∂η∂θ.
"""

import math

from mflc.compiler.kernels import abi
from mflc.runtime.arrays import Floats
from mflc.runtime.engine.algebra import back_substitute, dot, invert, solve
from mflc.runtime.engine.events import likelihood, observation
from mflc.runtime.engine.extension import compiled
from mflc.runtime.engine.jets import along, first, second
from mflc.runtime.engine.machine import TOTAL, VARIABLES, Machine
from mflc.runtime.engine.mode import find_mode, fisher, prior

_TRUSTED = 2.0  # how far Laplace's log|A| may lie from FOCE's log|H|


@compiled
def marginal(m: Machine, subject: int) -> float:
    size, trial = m.etas, m.subjects - m.accepted + subject
    count = m.variables if m.with_gradient else size
    value = find_mode(m, subject)
    if value == math.inf or not fisher(m):
        return math.inf
    for a in range(size):
        if m.stuck:
            m.newton[a] = 0.0
        m.modes[trial, a, m.variables] = first(m, TOTAL, a) / 2
        m.modes[trial, a, m.variables + 1] = m.point[a]
        for k in range(count):
            m.modes[trial, a, k] = second(m, TOTAL, a, k) / 2
    for k in range(m.size):
        m.scores[subject, k] = first(m, TOTAL, size + k) if size + k < count else 0.0

    logarithm, excess = invert(m.information, m.inverse, size), 0.0
    if m.laplace:
        # Where a mode is about to vanish, log|A| falls without bound although the likelihood does not rise. At a
        # rounded corner it is as arbitrarily high.
        excess = -2 * _log_diagonal(m.curvature, size) - logarithm if m.convex else -math.inf
    if m.laplace and -_TRUSTED < excess < (_TRUSTED if m.corner_width else math.inf):
        logarithm = invert(m.curvature, m.inverse, size)
        _hessian_traces(m, subject, count)
    else:
        logarithm += min(max(excess, -_TRUSTED), _TRUSTED)
        _information_traces(m, count)
    # The last Newton step is not taken, but its effect is added to first order.
    value += dot(m.slope, m.newton, size)
    value += m.log_determinant + logarithm + min(max(dot(m.traces, m.newton, size), -0.05), 0.05)
    if m.with_gradient:
        _score(m, subject, trial)
    return value if abs(value) < math.inf else math.inf


@compiled
def _log_diagonal(matrix: Floats, size: int) -> float:
    total = 0.0
    for a in range(size):
        total += math.log(matrix[a, a])
    return total


@compiled
def _score(m: Machine, subject: int, trial: int) -> None:
    size, v = m.etas, m.traces
    solve(m.curvature, v, size)
    for k in range(size, m.variables):
        m.scores[subject, k - size] += m.traces[k]
        for a in range(size):
            m.scores[subject, k - size] += (2 * m.newton[a] - v[a]) * m.modes[trial, a, k]
    for a in range(size):
        m.point[a] += m.newton[a]
    for a in range(size):
        for b in range(size):
            eta_a, eta_b = m.point[a] - m.mean[subject, a], m.point[b] - m.mean[subject, b]
            m.moments[subject, a, b] = eta_a * eta_b + m.inverse[a, b] - (v[a] * eta_b + v[b] * eta_a) / 2
    for a in range(size):
        m.point[a] -= v[a] / 2
    prior(m, subject)
    for term in range(m.n_shifts):
        m.scores[subject, m.shifts[term, 1]] -= 2 * m.pull[m.shifts[term, 0]] * m.shift_weights[subject, term]


@compiled
def _information_traces(m: Machine, count: int) -> None:
    """∂log|H|/∂k = Σ [∂w/∂k g'H⁻¹g + 2 w (H⁻¹g)' ∂g/∂k], with g = ∇q."""
    size, slopes, u = m.etas, m.origin, m.pull
    for k in range(count):
        m.traces[k] = 0.0
    for j in range(m.scored):
        for channel in range(m.channels):
            own = observation(m, j) + 2 * channel
            weight = m.values[own + abi.WEIGHT]
            for a in range(size):
                slopes[a] = first(m, own, a)
            leverage = total = diagonal = 0.0
            for a in range(size):
                product = 0.0
                for b in range(size):
                    product += m.inverse[a, b] * slopes[b]
                u[a] = product
                leverage += product * slopes[a]
                total += product
                diagonal += product * along(m, own, a, a)
            for k in range(count):  # the sum over a of 2 u_a second(a, k), with the terms that a leaves alone taken out
                twice = -diagonal - along(m, own, k, k) * (total - 3 * u[k] if k < size else total)
                for a in range(size):
                    twice += u[a] * along(m, own, k, a)
                m.traces[k] += first(m, own + abi.WEIGHT, k) * leverage + weight * twice


@compiled
def _hessian_traces(m: Machine, subject: int, count: int) -> None:
    """Laplace's ∂log|A|/∂k = ½ Σ D³ℓ[c, c, k] over columns c with Σ c c' = A⁻¹, by differences of exact Hessians."""
    size, column, step = m.etas, m.origin, 2e-3
    for k in range(count):
        m.traces[k] = 0.0
    for r in range(size):
        for a in range(size):
            column[a] = 1.0 * (a == r)
        back_substitute(m.curvature, column, size)
        for sign in range(-1, 2, 2):
            for a in range(size):
                m.values[VARIABLES + a] = m.point[a] + sign * step * column[a]
            likelihood(m, subject)
            for k in range(count):
                for a in range(size):
                    m.traces[k] += sign * column[a] * second(m, TOTAL, a, k) / (4 * step)
