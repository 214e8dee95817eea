"""The compiled half of sampling: the likelihood at many points, and SAEM's iterations."""

import math

from mflc.compiler.kernels.abi import WIDTH
from mflc.runtime.engine import machine as at
from mflc.runtime.engine.algebra import cholesky, solve
from mflc.runtime.engine.events import likelihood
from mflc.runtime.engine.extension import compiled
from mflc.runtime.engine.jets import first, second
from mflc.runtime.engine.machine import TOTAL, VARIABLES, Machine
from mflc.runtime.engine.minimise import find_direction
from mflc.runtime.engine.mode import fisher, place, prior
from mflc.runtime.engine.population import score_variances, set_population

_LONGEST_STEP = 0.5
_CURVATURE_EVERY = 5  # iterations


def perform(m: Machine, task: int) -> int:
    if not set_population(m):
        return at.FAILED
    if task == at.ITERATE:
        _iterate(m)
        return at.CONVERGED
    for owner in range(m.n_owners):
        for draw in range(m.n_draws):
            _load(m, owner, draw)
            value = _density(m, m.owners[owner], 0 if task == at.DENSITIES else m.eta_directions)
            m.densities[owner, 0, draw] = value
            for k in range(m.variables if task == at.GRADIENTS else 0):
                slope = first(m, TOTAL, k)
                m.densities[owner, k + 1, draw] = slope if value + abs(slope) < 1e30 else 0.0
            if task == at.FISHERS and value < math.inf and fisher(m):
                for a in range(m.etas):
                    for b in range(a + 1):
                        m.fishers[owner, a, b] = m.information[a, b] if b < a else 1 / m.information[a, a]
    return at.CONVERGED


@compiled
def _load(m: Machine, owner: int, draw: int) -> None:
    for a in range(m.etas):
        m.point[a] = m.draws[owner, a, draw]


@compiled
def _density(m: Machine, subject: int, directions: int) -> float:
    m.directions = directions
    place(m)
    return math.inf if m.cancelled[0] else likelihood(m, subject)


@compiled
def _iterate(m: Machine) -> None:
    """Each iteration moves the chains, and then x by its gain times a scoring step on the complete likelihood."""
    last, thetas = m.subjects, m.variables - m.etas
    _refresh(m)
    for iteration in range(m.iterations):
        curved = iteration % _CURVATURE_EVERY == 0
        for k in range(m.size):
            m.gradient[k], m.previous[k] = 0.0, m.x[k]
            for j in range(k + 1):
                m.hessian[k, j] *= 0.0 if k >= thetas or not iteration else 0.5 if curved else 1.0
        for a in range(m.etas):
            for b in range(m.etas):
                m.moments[last, a, b] = 0.0
        if curved:
            _seed_pairs(m)
        for subject in range(m.subjects):
            _fit_proposals(m, subject)
            for chain in range(m.n_draws):
                _move(m, subject, chain, (iteration * m.subjects + subject) * m.n_draws + chain)
                _score(m, subject, chain, (0.5 if iteration else 1.0) * curved)
        _score_variances(m)
        _step(m, m.gains[iteration])
        for k in range(m.size):
            m.trace[iteration, k] = m.x[k]


@compiled
def _seed_pairs(m: Machine) -> None:
    for k in range(m.etas, m.variables):
        for j in range(m.etas, m.variables):
            for order in range(2):
                offset = (VARIABLES + k) * WIDTH + order * WIDTH // 2
                m.taylor[m.places[k, j] + offset] = m.taylor[m.places[k, k] + offset]


@compiled
def _refresh(m: Machine) -> float:
    """The chains' likelihoods at the present thetas. Returns the mean rise of their sum."""
    rise = 0.0
    for subject in range(m.subjects):
        for chain in range(m.n_draws):
            _load(m, subject, chain)
            before = m.densities[subject, 0, chain]
            m.densities[subject, 0, chain] = after = _density(m, subject, 0)
            rise += after - before if before < math.inf else 0.0
    return rise / m.n_draws


@compiled
def _fit_proposals(m: Machine, subject: int) -> None:
    """Each guide times the prior is a normal distribution."""
    size = m.etas
    for g in range(m.n_guides):
        guide, weight = subject * m.n_guides + g, m.shares[subject, g]
        if weight > 0:
            for a in range(size):
                m.newton[a] = m.guides[guide, size, a]
                for b in range(size):
                    m.curvature[a, b] = m.guides[guide, a, b] + m.precision[a, b]
                    m.newton[a] += m.precision[a, b] * m.mean[subject, b]
            weight *= cholesky(m.curvature, size)
            solve(m.curvature, m.newton, size)
            for a in range(size):
                m.proposals[g, size, a] = m.newton[a]
                for b in range(a):
                    m.proposals[g, a, b] = m.curvature[a, b]
                m.proposals[g, a, a] = 1 / m.curvature[a, a]
                weight *= m.proposals[g, a, a]
        m.proposals[g, size + 1, 0] = weight


@compiled
def _proposal_density(m: Machine) -> float:
    """Of the mixture, at the point."""
    size, total = m.etas, 1e-300
    for g in range(m.n_guides):
        if m.proposals[g, size + 1, 0] > 0:
            squares = 0.0
            for b in range(size):
                z = 0.0
                for a in range(b, size):
                    z += m.proposals[g, a, b] * (m.point[a] - m.proposals[g, size, a])
                squares += z * z
            total += m.proposals[g, size + 1, 0] * math.exp(-squares / 2)
    return total


@compiled
def _move(m: Machine, subject: int, chain: int, chance: int) -> None:
    """Two Metropolis-Hastings steps: a draw from the mixture, which can change modes, and a random walk."""
    size, chosen, rest = m.etas, 0, m.uniforms[chance, 2]
    while chosen < m.n_guides - 1 and rest >= m.shares[subject, chosen]:
        rest -= m.shares[subject, chosen]
        chosen += 1
    _load(m, subject, chain)
    own, odds = prior(m, subject), _proposal_density(m)
    for walks in range(2):
        g, scale = 0 if walks else chosen, (0.2 + 2.5 * m.uniforms[chance, 3]) / math.sqrt(size) if walks else 1.0
        for a in range(size - 1, -1, -1):
            z = scale * m.normals[chance, walks, a]
            for b in range(a + 1, size):
                z -= m.proposals[g, b, a] * m.newton[b]
            m.newton[a] = z / m.proposals[g, a, a]
            m.point[a] = m.newton[a] + (m.draws[subject, a, chain] if walks else m.proposals[g, size, a])
        value, other = _density(m, subject, 0), prior(m, subject)
        odds = 1.0 if walks else odds / _proposal_density(m)
        if m.uniforms[chance, walks] < odds * math.exp((m.densities[subject, 0, chain] + own - value - other) / 2):
            m.densities[subject, 0, chain], own = value, other
            for a in range(size):
                m.draws[subject, a, chain] = m.point[a]


@compiled
def _score(m: Machine, subject: int, chain: int, curvature: float) -> None:
    """Adds one chain's share of the gradient and the information. The thetas' curvature comes with that weight."""
    size, share = m.etas, 1 / m.n_draws
    _load(m, subject, chain)
    if m.variables > size and _density(m, subject, m.all_directions if curvature else m.theta_directions) < math.inf:
        for k in range(m.variables - size):
            m.gradient[k] += share * first(m, TOTAL, size + k)
            for j in range(k + 1 if curvature else 0):
                m.hessian[k, j] += share * curvature * second(m, TOTAL, size + k, size + j)
    prior(m, subject)
    for term in range(m.n_shifts):
        eta, k, weight = m.shifts[term, 0], m.shifts[term, 1], 2 * share * m.shift_weights[subject, term]
        m.gradient[k] -= weight * m.pull[eta]
        for other in range(m.n_shifts):
            product = weight * m.shift_weights[subject, other] * m.precision[eta, m.shifts[other, 0]]
            m.hessian[k, m.shifts[other, 1]] += product * (m.shifts[other, 1] <= k)
    for a in range(size):
        for b in range(size):
            product = (m.point[a] - m.mean[subject, a]) * (m.point[b] - m.mean[subject, b])
            m.moments[m.subjects, a, b] += share * product


@compiled
def _score_variances(m: Machine) -> None:
    """With M = C⁻¹ dC for each coordinate of the factor C, the information is N tr((M + M')(M + M'))."""
    score_variances(m, m.subjects, m.subjects)
    slopes = m.factor_slopes
    for k in range(m.first_cell, m.size):
        m.gradient[k] = m.scores[m.subjects, k]
        for a in range(m.etas - 1, -1, -1):
            for b in range(a + 1):
                total = 0.0
                for c in range(b, a + 1):
                    total += m.factor_inverse[a, c] * slopes[k, c, b]
                slopes[k, a, b] = total
                for j in range(m.first_cell, k + 1):
                    m.hessian[k, j] += m.subjects * (4 if a == b else 2) * total * slopes[j, a, b]


@compiled
def _step(m: Machine, gain: float) -> None:
    """Shortened until it leaves Ω definite and the chains' likelihood no worse."""
    thetas, damping = m.variables - m.etas, 0.1
    for _ in range(20):
        for k in range(m.size):
            m.hessian[k, k] += damping
        if find_direction(m) < math.inf:
            break
        damping *= 4
    longest = 0.0
    for k in range(m.size):
        longest = max(longest, abs(m.direction[k]) if k < thetas else 0.0)
    share, rise = min(1.0, _LONGEST_STEP / (longest + 1e-300)), 0.0
    for attempt in range(4):
        for k in range(m.size):
            step = m.direction[k] * (share if k < thetas else 1.0)
            step = gain * 0.2**attempt * step if attempt < 3 and abs(step) < math.inf else 0.0
            m.x[k] = min(max(m.previous[k] + min(max(step, -1.0), 1.0), m.lower[k]), m.upper[k])
        if set_population(m):
            rise += _refresh(m) if thetas else 0.0
            if rise < 1:
                return
