"""A subject's conditional mode, by Newton's method on ℓ = -2 log p(data | η) + η'Ω⁻¹η.

The variable is the point φ = η + shift, where the shift holds the thetas that act just as η does.
"""

import math

from mflc.compiler.kernels import abi
from mflc.runtime.engine.algebra import back_substitute, cholesky, dot, leading_cholesky, solve
from mflc.runtime.engine.events import likelihood, observation, predict
from mflc.runtime.engine.extension import compiled
from mflc.runtime.engine.jets import copy, first, second, seed
from mflc.runtime.engine.machine import TOTAL, VARIABLES, Machine


@compiled
def final_directions(m: Machine) -> int:
    return m.all_directions if m.with_gradient else m.eta_directions


@compiled
def place(m: Machine) -> None:
    for a in range(m.etas):
        m.values[VARIABLES + a] = m.point[a]


@compiled
def prior(m: Machine, subject: int) -> float:
    """η'Ω⁻¹η. Leaves Ω⁻¹η in `pull`."""
    total = 0.0
    for a in range(m.etas):
        pull = 0.0
        for b in range(m.etas):
            pull += m.precision[a, b] * (m.point[b] - m.mean[subject, b])
        m.pull[a] = pull
        total += pull * (m.point[a] - m.mean[subject, a])
    return total


@compiled
def fisher(m: Machine) -> bool:
    """Factors H = Ω⁻¹ + Σ w ∇q ∇q' into `information`."""
    size, matrix, slopes = m.etas, m.information, m.traces
    for a in range(size):
        for b in range(a + 1):
            matrix[a, b] = m.precision[a, b]
    for j in range(m.scored):
        for channel in range(m.channels):
            own = observation(m, j) + 2 * channel
            for a in range(size):
                slopes[a] = first(m, own, a)
                weighted = m.values[own + abi.WEIGHT] * slopes[a]
                for b in range(a + 1):
                    matrix[a, b] += weighted * slopes[b]
    return cholesky(matrix, size)


@compiled
def find_mode(m: Machine, subject: int) -> float:
    """Returns ℓ near the mode. The last pass was at `point`, and `newton` is what remains of the way."""
    if m.probing and m.etas and math.isnan(m.modes[m.accepted + subject, 0, m.variables + 1]):
        return math.inf
    if not m.interaction:
        _predict_typical(m, subject)
    _guess(m, subject)
    directions = final_directions(m)
    value = _joint(m, subject, directions if m.eager else m.eta_directions)
    if value == math.inf:
        for a in range(m.etas):
            m.point[a] = m.mean[subject, a]
        value = _joint(m, subject, m.eta_directions)
    stuck = False
    for iteration in range(200):
        if value == math.inf or not _newton_step(m):
            return math.inf
        decrement = -dot(m.slope, m.newton, m.etas)
        if m.probing and m.convex and decrement < 2 and _is_familiar(m, subject):
            return math.inf
        if not m.convex and decrement < 1e-3 and not stuck:
            _turn_downhill(m)
            decrement = 1e-3
        remaining = max(decrement, _prior_length(m))  # the second counts where ℓ is flatter than its prior
        if (remaining < m.mode_tolerance or stuck) and m.directions == directions:
            m.stuck = remaining > 10 * m.mode_tolerance
            return value
        if stuck:
            value = _joint(m, subject, directions)
            continue
        last = min(remaining, 0.2 * remaining**2) < m.mode_tolerance
        reached = _line_search(m, subject, value, decrement, directions if last else m.eta_directions)
        stuck = iteration > 150 or value - reached < 1e-3 * min(decrement, 1e-4) - m.noise * (iteration < 20)
        value = reached
    return math.inf


@compiled
def _joint(m: Machine, subject: int, directions: int) -> float:
    m.directions = directions
    place(m)
    value = likelihood(m, subject) + prior(m, subject)
    for a in range(m.etas):
        m.slope[a] = first(m, TOTAL, a) / 2 + m.pull[a]
    return value


@compiled
def _newton_step(m: Machine) -> bool:
    """On half the Hessian of ℓ, or on H where that is not positive definite. `curvature` keeps the factor."""
    size = m.etas
    for a in range(size):
        m.newton[a] = -m.slope[a]
        for b in range(a + 1):
            m.curvature[a, b] = second(m, TOTAL, a, b) / 2 + m.precision[a, b]
    m.convex = cholesky(m.curvature, size)
    if not m.convex:
        if not fisher(m):
            return False
        for a in range(size):
            for b in range(a + 1):
                m.curvature[a, b] = m.information[a, b]
    solve(m.curvature, m.newton, size)
    return abs(dot(m.slope, m.newton, size)) < math.inf


@compiled
def _is_familiar(m: Machine, subject: int) -> bool:
    """Whether Newton's step ends within a small part of a conditional SD of the mode that is known."""
    distance = 0.0
    for b in range(m.etas):
        total = 0.0
        for a in range(b, m.etas):
            element = m.curvature[a, b] if a > b else 1 / m.curvature[a, a]
            total += element * (m.point[a] + m.newton[a] - m.familiar[subject, a])
        distance += total**2
    return distance < 0.05


@compiled
def _prior_length(m: Machine) -> float:
    total = 0.0
    for a in range(m.etas):
        for b in range(m.etas):
            total += m.newton[a] * m.precision[a, b] * m.newton[b]
    return total


@compiled
def _turn_downhill(m: Machine) -> None:
    """Near a saddle, as between two modes that mirror each other, steps along a direction of negative curvature."""
    size, matrix = m.etas, m.inverse
    for a in range(size):
        for b in range(a + 1):
            matrix[a, b] = second(m, TOTAL, a, b) / 2 + m.precision[a, b]
    failed = leading_cholesky(matrix, size)
    for a in range(size):
        m.newton[a] = -matrix[failed, a] if a < failed else 1.0 * (a == failed)
    back_substitute(matrix, m.newton, failed)
    scale = math.copysign(0.3 / math.sqrt(_prior_length(m)), -dot(m.slope, m.newton, size))
    for a in range(size):
        m.newton[a] *= scale


@compiled
def _line_search(m: Machine, subject: int, value: float, decrement: float, directions: int) -> float:
    """Brackets shrink to where their ends' tangents meet, which finds a corner in a few passes."""
    size, length, longest = m.etas, 1.0, math.inf
    for a in range(size):
        m.origin[a] = m.point[a]
        longest = min(longest, m.reach[a] / (abs(m.newton[a]) + 1e-300))
    length = min(length, longest)
    noise = m.noise + 1e-13 * abs(value)
    low, low_value, low_slope = 0.0, value, -2 * decrement
    high, high_value, high_slope = math.inf, math.inf, 0.0
    for attempt in range(31):
        for a in range(size):
            m.point[a] = m.origin[a] + length * m.newton[a]
        reached = _joint(m, subject, m.eta_directions if attempt else directions)
        slope = 2 * dot(m.slope, m.newton, size)
        lower = reached <= low_value + noise
        if length == low or (lower and abs(slope) <= 1.2 * decrement):
            break
        if lower and slope < 0:
            if length == longest or (high < math.inf and not m.corner_width):
                break
            low, low_value, low_slope = length, reached, slope
        elif lower and not m.corner_width:
            break
        else:
            high, high_value, high_slope = length, reached, slope
        width = high - low
        meeting = (high_value - low_value - high_slope * width) / (low_slope - high_slope) / width
        if high == math.inf:
            length = min(3 * length, longest)
        elif attempt == 29 or width < 1e-10:
            length = low
        elif high_slope > 0 and 0 < meeting < 1 and high_value - low_value < -50 * low_slope * width:
            length = low + width * min(max(meeting, 1e-3), 0.9 if m.corner_width else 0.5)
        else:
            length = low + width * 0.3
    return reached


@compiled
def _guess(m: Machine, subject: int) -> None:
    """Starts from the accepted mode, moved by a Newton step on the data's quadratic model under the new parameters."""
    size, kept, count = m.etas, m.accepted + subject, m.variables
    for a in range(size):
        known = m.modes[kept, a, count + 1]
        m.point[a] = m.mean[subject, a] if math.isnan(known) else known
    if not m.warm:
        return
    prior(m, subject)
    for a in range(size):
        m.newton[a] = -m.pull[a] - m.modes[kept, a, count]
        for k in range(size, count):
            m.newton[a] -= m.modes[kept, a, k] * (m.x[k - size] - m.previous[k - size])
        for b in range(a + 1):
            m.curvature[a, b] = m.modes[kept, a, b] + m.precision[a, b]
    if cholesky(m.curvature, size):
        solve(m.curvature, m.newton, size)
        share = 1.0
        for a in range(size):
            share = min(share, m.reach[a] / (abs(m.newton[a]) + 1e-300))
        for a in range(size):
            m.point[a] += share * m.newton[a]


@compiled
def _predict_typical(m: Machine, subject: int) -> None:
    """Without interaction, the residual variance takes the prediction at zero etas."""
    m.directions = final_directions(m)
    for a in range(m.etas):
        m.values[VARIABLES + a] = 0.0
        seed(m, a, 0.0, 0.0)
    predict(m, subject)
    for j in range(m.scored):
        copy(m, observation(m, j) + abi.TYPICAL, observation(m, j), 1)
    if m.broken:
        m.values[m.observations + abi.TYPICAL] = math.nan
    for a in range(m.etas):
        seed(m, a, 1.0, 0.0)
