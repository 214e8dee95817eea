"""SAEM from a first optimum, and the check of where its chains ended against the marginal likelihood."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mflc.compiler.model import Sampling
from mflc.grammar.diagnostic import Diagnostic
from mflc.runtime.arrays import Floats
from mflc.runtime.engine import machine as at
from mflc.runtime.fitting.problem import Problem
from mflc.runtime.sampling.importance import Integral
from mflc.runtime.sampling.sampler import Mixture, Sampler

_SAMPLES = 100  # subjects times chains, unless the spec gives the chains
_BLOCK = 200_000  # chain steps whose random numbers are drawn at a time
_FROM_PRIOR = 0.15  # the share of proposals
_ALIVE = 0.5  # the coordinate of a variance, below which EM hardly moves it
_CLOSE = 0.05  # OFV that is left to gain
_FAR = 2.0
_NEAR = 5.0  # by FOCE-I's OFV, which may order two such points wrongly
_MOST_STEPS = 15


@dataclass(frozen=True, eq=False)
class Outcome:
    integral: Integral
    shortfall: float  # how far the OFV at the chains' own estimates lay above it
    failure: str | None

    @property
    def warnings(self) -> list[Diagnostic]:
        message = f"SAEM's chains had not converged: they ended {self.shortfall:.1f} above the OFV of these estimates"
        hint = "more burn_in and iterations would confirm them"
        late = self.shortfall > _FAR and not self.failure
        return [Diagnostic("chains-short", message, None, hint, "warning")] * late


def saem(problem: Problem, start: Floats, known: Sequence[Floats], options: Sampling) -> Outcome:
    """Ends no worse than it starts, or than the `known` points: a parent's estimates, or the spec's values."""
    sampler = Sampler(problem)
    trace = run_chains(sampler, start, options)
    best = Integral(sampler, trace.mean(axis=0), options.seed).sketch(gradient=True)
    own, points, approximate = best.ofv, best.modes.points, float(best.modes.objectives.sum())
    # The chains can settle in a worse basin than they began in, and are slow to take a variance back to zero.
    margins = [(start, math.inf if (_revived(problem, start) != start).any() else -_FAR), *((x, _NEAR) for x in known)]
    for x, margin in margins:
        if problem.evaluate(x, points).objectives.sum() < approximate + margin:
            best = min(best, Integral(sampler, x, options.seed).sketch(gradient=True), key=lambda found: found.ofv)
    if not math.isfinite(best.ofv):
        return Outcome(best, 0.0, None)
    best, hessian, left = _finish(best)
    shortfall = own - best.ofv
    failure = None
    if left > _FAR:
        half = len(trace) // 2
        drift = trace[half:].mean(axis=0) - trace[: max(half, 1)].mean(axis=0)
        if shortfall > _FAR or not half or drift @ hessian @ drift / 2 > _FAR:
            failure = "SAEM's chains have not converged; raise burn_in and iterations in ESTIMATION(SAEM, ...)"
    return Outcome(best.refine(), shortfall, failure)


def run_chains(sampler: Sampler, start: Floats, options: Sampling) -> Floats:
    """The coordinates after each iteration past the burn-in. The gain is 1 until then, and k^-0.6 after it."""
    problem, m, generator = sampler.problem, sampler.problem.machine, np.random.default_rng(options.seed)
    chains = options.chains or -(-_SAMPLES // m.subjects)
    rows, subjects, x = m.subjects * chains, np.arange(m.subjects), _revived(problem, start)
    gains = np.concatenate([np.ones(options.burn_in), np.arange(1.0, options.iterations + 1) ** -0.6])
    states, traces = None, []
    for phase in filter(len, np.split(gains, [options.burn_in])):
        mixture = sampler.modes(x)[1]
        _guide(problem, x, mixture)
        states = mixture.centres[:, 0, :, None].repeat(chains, axis=2) if states is None else states
        for block in np.array_split(phase, min(len(phase), 1 + len(phase) * rows // _BLOCK)):
            m.iterations, m.gains, m.trace = len(block), block, np.tile(x, (len(block), 1))
            m.normals = generator.standard_normal((len(block) * rows, 2, m.etas))
            m.uniforms = generator.random((len(block) * rows, 4))
            if not problem.cancelled[0]:
                sampler.perform(at.ITERATE, x, subjects, states)
            traces.append(m.trace)
            x = m.trace[-1]
    return np.concatenate(traces)[options.burn_in :]


def _revived(problem: Problem, x: Floats) -> Floats:
    coordinates = problem.coordinates
    variances = np.isin(np.arange(len(x)), coordinates.cells.diagonal())
    variances[: len(coordinates.links)] = np.equal(coordinates.links, at.VARIANCE)
    return np.where(variances, np.maximum(np.abs(x), _ALIVE) * np.where(x < -_ALIVE, -1, 1), x)


def _guide(problem: Problem, x: Floats, mixture: Mixture) -> None:
    """What the data add to the prior at each mode, so that the proposals follow Ω and the shifts. Then the prior."""
    m, (mean, factor) = problem.machine, problem.prior(x)
    subjects, modes, size = mixture.centres.shape
    inverses, inverse = np.linalg.inv(mixture.roots), np.linalg.inv(np.tril(factor))
    data, prior = inverses.mT @ inverses - inverse.T @ inverse, inverse.T @ inverse
    guides = np.zeros((subjects, modes + 1, size + 1, size))
    guides[:, :modes, :size] = data
    guides[:, :modes, size] = (data @ mixture.centres[..., None])[..., 0] + (mixture.centres - mean[:, None]) @ prior
    shares = 0.6 ** np.arange(modes) * (np.arange(modes) < mixture.counts[:, None])
    m.shares = np.column_stack([(1 - _FROM_PRIOR) * shares / shares.sum(axis=1)[:, None], [_FROM_PRIOR] * subjects])
    m.n_guides, m.guides = modes + 1, guides.reshape(-1, size + 1, size)
    m.proposals = np.zeros((modes + 1, size + 2, size))


def _finish(best: Integral) -> tuple[Integral, Floats, float]:
    """Damped BFGS on the sampled likelihood. Also returns its Hessian, and the OFV that it still expects to gain."""
    coordinates, hessian, radius, expected = best.sampler.problem.coordinates, _hessian(best), 1.0, 0.0
    for _ in range(_MOST_STEPS):
        x, gradient, step = best.x, best.scores.sum(axis=0), np.zeros(len(best.x))
        free = np.where(gradient > 0, x > coordinates.lower + 1e-3, x < coordinates.upper - 1e-3)
        step[free] = -np.linalg.solve(hessian[np.ix_(free, free)], gradient[free])
        expected = -float(gradient @ step) / 2
        if not expected > _CLOSE:
            break
        step = np.clip(x + step / max(1, np.abs(step).max() / radius), coordinates.lower, coordinates.upper) - x
        if not -gradient @ step > _CLOSE / 2:
            break
        trial = Integral(best.sampler, x + step, best.seed).sketch(gradient=True)
        change, noise = trial.scores.sum(axis=0) - gradient, 2 * math.hypot(best.error, trial.error)
        # A gain that the OFVs' errors would hide shows in the slopes.
        if trial.ofv < best.ofv + (noise if (gradient + change / 2) @ step < 0 else -noise):
            best = trial
        else:
            radius = np.abs(step).max() / 3
        if math.isfinite(trial.ofv):
            product = hessian @ step
            modelled, found = step @ product, step @ change
            share = 0.8 * modelled / (modelled - found) if found < 0.2 * modelled else 1.0
            change = share * change + (1 - share) * product
            hessian = hessian + np.outer(change, change) / (step @ change) - np.outer(product, product) / modelled
    return best, hessian, expected


def _hessian(integral: Integral) -> Floats:
    """FOCE-I's, made positive definite. It only has to point the way."""
    problem, x = integral.sampler.problem, integral.x
    m, size = problem.machine, len(x)

    def gradient(position: Floats) -> Floats:
        finite = np.isfinite(problem.evaluate(position, integral.modes.points, gradient=True).objectives).all()
        return m.scores[m.subjects, :size].copy() if finite else np.full(size, math.nan)

    scatter = integral.scores.T @ integral.scores / 2 + np.eye(size)
    scales, here = np.sqrt(scatter.diagonal()), gradient(x)
    steps = np.minimum(0.1 / scales, 0.01) * np.where(x + 0.01 < problem.coordinates.upper, 1, -1)
    hessian = np.array([gradient(x + step) - here for step in np.diag(steps)]) / steps[:, None]
    # Where a subject has changed its mode between two of these, the matrix is far from symmetric.
    scaled = hessian / scales / scales[:, None]
    if not np.abs(scaled - scaled.T).max(initial=0) < 0.5:
        return scatter
    values, vectors = np.linalg.eigh((scaled + scaled.T) / 2)
    vectors *= scales[:, None]
    definite: Floats = (vectors * np.abs(values)) @ vectors.T + 0.5 * np.eye(size)
    return definite
