"""The objective over all subjects, as a function of the optimiser's coordinates."""

import math

from mflc.runtime.engine import machine as at
from mflc.runtime.engine.algebra import cholesky
from mflc.runtime.engine.events import observation, predict
from mflc.runtime.engine.extension import compiled
from mflc.runtime.engine.jets import seed
from mflc.runtime.engine.machine import SMALLEST_SD, VARIABLES, Machine
from mflc.runtime.engine.marginal import marginal
from mflc.runtime.engine.mode import place


@compiled
def objective(m: Machine) -> float:
    """The OFV at `x`, and its gradient in the last row of `scores`. The modes stay on trial until `accept`."""
    m.evaluations += 1
    if not set_population(m):
        return math.inf
    total, size, last = 0.0, m.etas, m.subjects
    for subject in range(m.subjects):
        m.objectives[subject] = math.inf if m.cancelled[0] else marginal(m, subject)
        total += m.objectives[subject]
        if total == math.inf and m.with_gradient:
            return math.inf
    if m.with_gradient:
        for k in range(m.size):
            m.scores[last, k] = 0.0
            for subject in range(m.subjects):
                m.scores[last, k] += m.scores[subject, k]
        for a in range(size):
            for b in range(size):
                m.moments[last, a, b] = 0.0
                for subject in range(m.subjects):
                    m.moments[last, a, b] += m.moments[subject, a, b]
        score_variances(m, last, m.subjects)
        for k in range(m.size):
            if not abs(m.scores[last, k]) < math.inf:
                return math.inf
    return total


@compiled
def accept(m: Machine) -> None:
    m.accepted = m.subjects - m.accepted
    for k in range(m.size):
        m.previous[k] = m.x[k]


@compiled
def predict_all(m: Machine) -> None:
    """Predictions at the accepted modes, or where those are NaN at zero etas. NaN where the model has no solution."""
    m.directions, done = 0, 0
    for subject in range(m.subjects):
        for a in range(m.etas):
            known = m.modes[m.accepted + subject, a, m.variables + 1]
            m.point[a] = m.mean[subject, a] if math.isnan(known) else known
        place(m)
        predict(m, subject)
        begun = done
        for record in range(m.starts[subject], m.starts[subject + 1]):
            if m.events[record, at.LIKELIHOOD]:
                m.predictions[done] = math.nan if m.broken else m.values[observation(m, done - begun)]
                done += 1


@compiled
def set_population(m: Machine) -> bool:
    size = m.etas
    for k in range(m.variables - size):
        _set_theta(m, k)
    for subject in range(m.subjects):
        for a in range(size):
            m.mean[subject, a] = 0.0
        for term in range(m.n_shifts):
            m.mean[subject, m.shifts[term, 0]] += m.shift_weights[subject, term] * m.x[m.shifts[term, 1]]

    for k in range(m.first_cell, m.size if m.with_gradient else 0):
        x = m.x[k]
        for sign in range(-1, 2, 2):
            m.x[k] = x + sign * 1e-6
            _build_factor(m)
            for a in range(size):
                for b in range(a + 1):
                    m.factor_slopes[k, a, b] = (
                        m.factor[a, b] if sign < 0 else (m.factor[a, b] - m.factor_slopes[k, a, b]) / 2e-6
                    )
        m.x[k] = x
    _build_factor(m)
    m.log_determinant = 0.0
    for a in range(size):
        m.log_determinant += 2 * math.log(m.factor[a, a])
        for b in range(a + 1):
            rest = 1.0 * (a == b)
            for c in range(b, a):
                rest -= m.factor[a, c] * m.factor_inverse[c, b]
            m.factor_inverse[a, b] = rest / m.factor[a, a]
    for a in range(size):
        for b in range(size):
            m.precision[a, b] = 0.0
            for c in range(max(a, b), size):
                m.precision[a, b] += m.factor_inverse[c, a] * m.factor_inverse[c, b]
    return abs(m.log_determinant) < math.inf


@compiled
def score_variances(m: Machine, row: int, subjects: int) -> None:
    """Turns a row's derivative N by Ω⁻¹ into that by the coordinates of the factor C: 2 (n C⁻ᵀ - Ω⁻¹ N C⁻ᵀ)."""
    size, product, slopes = m.etas, m.information, m.inverse
    for a in range(size):
        for b in range(size):
            product[a, b] = 0.0
            for c in range(b + 1):
                product[a, b] += m.moments[row, a, c] * m.factor_inverse[b, c]
    for a in range(size):
        for b in range(a + 1):
            slopes[a, b] = 2 * subjects * m.factor_inverse[b, a]
            for c in range(size):
                slopes[a, b] -= 2 * m.precision[a, c] * product[c, b]
    for k in range(m.first_cell, m.size):
        m.scores[row, k] = 0.0
        for a in range(size):
            for b in range(a + 1):
                m.scores[row, k] += slopes[a, b] * m.factor_slopes[k, a, b]


@compiled
def _set_theta(m: Machine, k: int) -> None:
    x, scale, link = m.x[k], m.scales[k], m.links[k]
    if link == at.LINEAR:
        value, slope, curvature = scale * x, scale, 0.0
    elif link == at.LOG:
        value = slope = curvature = math.exp(x)
    elif link == at.LOGIT:
        value = 1 / (1 + math.exp(-x))
        slope = value * (1 - value)
        curvature = slope * (1 - 2 * value)
    else:
        value = scale * (math.sinh(x) ** 2 + SMALLEST_SD**2)
        slope, curvature = scale * math.sinh(2 * x), 2 * scale * math.cosh(2 * x)
    m.values[VARIABLES + m.etas + k] = value
    seed(m, m.etas + k, slope, curvature)


@compiled
def _build_factor(m: Machine) -> None:
    """The Cholesky factor of Ω = C C' + a ridge. An element of C is free, or follows from a zero or a fixed value of Ω.

    A free diagonal is exponential in x when large and linear near zero, so a variance can reach its bound. Without
    the ridge, several such bounds would multiply into a matrix that rounding error rules.
    """
    size, root = m.etas, m.factor_inverse
    for a in range(size):
        ridge = (SMALLEST_SD * m.eta_scales[a]) ** 2
        for b in range(a + 1):
            if m.cells[a, b] >= 0:
                x = m.x[m.cells[a, b]]
                root[a, b] = m.eta_scales[a] * (math.sqrt(math.sinh(x) ** 2 + 1e-14) if a == b else 3 * x)
            else:
                rest = m.given[a, b]
                for c in range(b):
                    rest -= root[a, c] * root[b, c]
                root[a, b] = math.sqrt(rest - min(ridge, rest / 2)) if a == b else rest / root[b, b]
            m.factor[a, b] = ridge * (a == b)
            for c in range(b + 1):
                m.factor[a, b] += root[a, c] * root[b, c]
    definite = cholesky(m.factor, size)
    for a in range(size):
        m.factor[a, a] = 1 / m.factor[a, a] if definite else math.nan
