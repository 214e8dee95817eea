"""The outer problem: damped BFGS within bounds, starting from the outer product of the subjects' gradients."""

import math

from mflc.runtime.engine import machine as at
from mflc.runtime.engine.algebra import cholesky, dot, solve
from mflc.runtime.engine.extension import compiled
from mflc.runtime.engine.machine import Machine
from mflc.runtime.engine.population import accept, objective, score_variances

_LONGEST_STEP = 1.5
_HIGHEST_JUMP = 25.0


@compiled
def minimise(m: Machine) -> int:
    """Leaves the best point in `x` and `ofv`, with its modes accepted."""
    finest, tolerance, begun, size = m.mode_tolerance, m.tolerance, m.evaluations, m.size
    m.mode_tolerance, m.eager = max(finest, 1e-4), False
    m.ofv = objective(m)
    if m.ofv == math.inf:
        return at.FAILED
    accept(m)
    m.warm, m.jumps = True, 12
    _restart_hessian(m, 1.0)
    gain, recent, fresh, restarted_at, radius = math.inf, math.inf, True, math.inf, _LONGEST_STEP
    caution = 1.0
    while m.evaluations < m.budget:
        # A fit that takes long is creeping along a crease of the OFV, where the last digits are dear.
        m.tolerance = min(tolerance * (1 + ((m.evaluations - begun) / m.patience) ** 3), 5e-3)
        expected = find_direction(m)
        if m.ofv - m.to_beat > 20 * (expected + recent) or _is_known(m, expected):
            return at.OUTCLASSED
        # Both the model and the last steps must promise little. A Hessian that was learnt elsewhere may hide a slope.
        flat = (expected < m.tolerance and gain < 30 * m.tolerance) or recent < m.tolerance / 3
        reached = math.inf
        if not flat:
            m.mode_tolerance = min(max(1e-2 * min(expected, recent) / m.subjects, finest), 1e-3)
            m.eager = expected < 0.01 * m.subjects
            reached = _line_search(m, radius, fresh)
        if reached == math.inf:
            if m.cancelled[0]:
                return at.FAILED
            if fresh or abs(restarted_at - m.ofv) < 10 * m.tolerance or (flat and _is_level(m)):
                return at.CONVERGED if flat or expected < 1e3 * m.tolerance else at.STALLED
            m.mode_tolerance, m.eager = finest, True
            again = objective(m)
            if again == math.inf:
                return at.STALLED
            accept(m)
            _restart_hessian(m, 1.0)
            m.ofv = restarted_at = again
            gain, recent, fresh, radius = 0.0, math.inf, True, _LONGEST_STEP
            continue
        gain = m.ofv - reached
        recent = gain if recent == math.inf else 0.6 * recent + 0.4 * gain
        longest = 0.0
        for k in range(size):
            m.direction[k] = m.x[k] - m.previous[k]
            longest = max(longest, abs(m.direction[k]))
        radius = min(_LONGEST_STEP, max(4 * longest, radius / 2))
        m.ofv = reached
        accept(m)
        fresh = False
        if gain > 0.5 * m.subjects:  # far from the optimum, curvature does not carry over
            caution = min(caution * (0.3 if gain > 1.6 * expected else 1.0 if gain > expected else 3.0), 1.0)
            _restart_hessian(m, caution)
        else:
            _update_hessian(m)
    return at.EXHAUSTED


@compiled
def _is_held(m: Machine, k: int) -> bool:
    held: bool = m.x[k] <= m.lower[k] if m.gradient[k] > 0 else m.x[k] >= m.upper[k]
    return held


@compiled
def _is_level(m: Machine) -> bool:
    """Whether no slope is left that a step of ordinary size could turn into a gain."""
    for k in range(m.size):
        if not _is_held(m, k) and m.gradient[k] ** 2 > 30 * m.tolerance * m.first_curvature[k]:
            return False
    return True


@compiled
def find_direction(m: Machine) -> float:
    """Returns the fall in OFV that the quadratic model expects."""
    for k in range(m.size):
        m.direction[k] = 0.0 if _is_held(m, k) else -m.gradient[k]
        for j in range(k + 1):
            m.reduced[k, j] = 1.0 * (k == j) if _is_held(m, k) or _is_held(m, j) else m.hessian[k, j]
    if not cholesky(m.reduced, m.size):
        return math.inf
    solve(m.reduced, m.direction, m.size)
    return -dot(m.gradient, m.direction, m.size) / 2


@compiled
def _line_search(m: Machine, radius: float, fresh: bool) -> float:
    """Returns the OFV of an acceptable point, or infinity with `x` restored."""
    length = 1.0
    for k in range(m.size):
        length = min(length, radius / (abs(m.direction[k]) + 1e-300))
    for _ in range(12 if fresh else 6):
        slope = 0.0
        for k in range(m.size):
            m.x[k] = min(max(m.previous[k] + length * m.direction[k], m.lower[k]), m.upper[k])
            slope += m.gradient[k] * (m.x[k] - m.previous[k])
        if not slope < 0:
            length /= 4
            continue
        reached = objective(m)
        if reached < m.ofv + 1e-4 * slope:
            return reached
        # The OFV jumps where a subject's mode vanishes. The edge is no optimum, so the gradients alone judge the step.
        if m.jumps and reached < m.ofv + _HIGHEST_JUMP and -slope < 2 and _final_slope(m) < -0.5 * slope:
            m.jumps -= 1
            m.ofv = reached - slope / 2
            return reached
        if -slope < m.tolerance / 3:
            break
        length *= min(max(slope / (2 * (m.ofv + slope - reached)), 0.15), 0.5)
    for k in range(m.size):
        m.x[k] = m.previous[k]
    return math.inf


@compiled
def _final_slope(m: Machine) -> float:
    slope = 0.0
    for k in range(m.size):
        slope += m.scores[m.subjects, k] * (m.x[k] - m.previous[k])
    return slope


@compiled
def _is_known(m: Machine, expected: float) -> bool:
    """Whether the fit is about to end at an optimum that an earlier start found."""
    for j in range(m.n_known if expected < 1 else 0):
        distance = 0.0
        for k in range(m.size):
            distance += m.first_curvature[k] * (m.x[k] + m.direction[k] - m.known[j, k]) ** 2
        if distance < 2 and 0.9 * expected < m.ofv - m.known[j, m.size] < 2 * expected + 0.1:
            return True
    return False


@compiled
def _restart_hessian(m: Machine, caution: float) -> None:
    """Half the scatter of the subjects' gradients, which estimates the Hessian, plus the identity.

    Their mean counts by the share `caution`. In full, it lets a step gain at most 2 for each subject.
    """
    for subject in range(m.subjects):
        score_variances(m, subject, 1)
    for k in range(m.size):
        m.gradient[k] = m.scores[m.subjects, k]
        for j in range(k + 1):
            total = (caution - 1) * m.scores[m.subjects, k] * m.scores[m.subjects, j] / m.subjects
            for subject in range(m.subjects):
                total += m.scores[subject, k] * m.scores[subject, j]
            m.hessian[k, j] = m.hessian[j, k] = total / 2 + (k == j) * (1 + 1e-8 * total)
        m.first_curvature[k] = m.hessian[k, k]


@compiled
def _update_hessian(m: Machine) -> None:
    """Powell's damped update for the step in `direction`."""
    size, step, change = m.size, m.direction, m.gradient
    for k in range(size):
        change[k] = m.scores[m.subjects, k] - m.gradient[k]
        m.product[k] = 0.0
        for j in range(size):
            m.product[k] += m.hessian[k, j] * step[j]
    modelled, found = dot(step, m.product, size), dot(step, change, size)
    if found < 0.2 * modelled:
        share = 0.8 * modelled / (modelled - found)
        for k in range(size):
            change[k] = share * change[k] + (1 - share) * m.product[k]
        found = 0.2 * modelled
    for k in range(size):
        for j in range(size):
            m.hessian[k, j] += change[k] * change[j] / found - m.product[k] * m.product[j] / modelled
    for k in range(size):
        m.gradient[k] = m.scores[m.subjects, k]
