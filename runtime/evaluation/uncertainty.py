"""The covariance of a fit's estimates, from differences of the exact gradient."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np

from mflc.compiler.families import BASELINE
from mflc.grammar.arguments import refuse
from mflc.runtime.arrays import Floats
from mflc.runtime.data.study import Study
from mflc.runtime.engine.machine import VARIANCE
from mflc.runtime.fitting.estimation import at_stated_values, is_sampled
from mflc.runtime.fitting.problem import REPORTING, Problem
from mflc.runtime.fitting.result import Estimate
from mflc.runtime.sampling.importance import Integral
from mflc.runtime.sampling.sampler import Sampler
from mflc.runtime.soundness import flaws, is_sound

Method = Literal["sandwich", "hessian"]

_LONGEST_STEP, _STEP_IN_ERRORS = 0.01, 0.1  # in the optimiser's coordinates, and in standard errors
_MANY = 1000  # subjects, whose standard errors make the steps so short that one side suffices
_NO_CHANGE = 1e-9  # of a subject's OFV over a step
_SINGULAR = 1e-7  # the least eigenvalue of the Hessian with a unit diagonal that differences can tell from zero


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """On the natural scale. With R the Hessian of the OFV and S the scatter of the subjects' gradients."""

    names: tuple[str, ...]  # the estimated parameters, in the order of the matrices
    values: Floats
    sandwich: Floats  # R⁻¹ S R⁻¹, NONMEM's default
    hessian: Floats  # 2 R⁻¹, its MATRIX=R
    significant_digits: float = math.nan  # that a Newton step would leave in the least settled estimate
    idle: frozenset[str] = frozenset()  # parameters that move no subject's OFV, or leave it without a value
    failure: str | None = None  # why the matrices are NaN, wholly or for the parameters at a boundary
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # of the thetas and variances
    method: Method = "sandwich"  # the default; S is singular unless the subjects outnumber the parameters

    @property
    def shortfall(self) -> str | None:
        """Which standard errors are missing and why, as a clause."""
        missing = [name for name, error in self.standard_errors().items() if math.isnan(error)]
        if len(missing) == len(self.names):
            return self.failure and f"there are no standard errors: {self.failure}"
        rest = "the others take that boundary as known"
        return self.failure and f"{self.failure}, so there is no standard error for {', '.join(missing)}, and {rest}"

    def covariance(self, method: Method | None = None) -> Floats:
        method = method or self.method
        if method not in ("sandwich", "hessian"):
            refuse("method", f'standard errors are by "sandwich" or "hessian", not {method!r}', None)
        return self.sandwich if method == "sandwich" else self.hessian

    def correlation(self, method: Method | None = None) -> Floats:
        return _with_unit_diagonal(self.covariance(method))

    def standard_errors(self, method: Method | None = None) -> dict[str, float]:
        return dict(zip(self.names, np.sqrt(self.covariance(method).diagonal()).tolist(), strict=True))

    def relative_errors(self, method: Method | None = None) -> dict[str, float]:
        errors = zip(self.standard_errors(method).items(), self.values.tolist(), strict=True)
        return {name: error / abs(value) if value else math.inf for (name, error), value in errors}

    def condition_number(self, method: Method | None = None) -> float:
        """Of the correlation matrix of the estimates."""
        if self.failure or not self.names:
            return math.nan if self.failure else 1.0
        return float(np.linalg.cond(self.correlation(method)))


_known: WeakKeyDictionary[Estimate, Uncertainty] = WeakKeyDictionary()


def uncertainty_of(estimate: Estimate, study: Study) -> Uncertainty:
    """Costs up to two gradients for each estimated parameter, once for each fit. `study` is the one that was fitted."""
    if estimate not in _known:
        _known[estimate] = _calculate(estimate, study)
    return _known[estimate]


def _calculate(estimate: Estimate, study: Study) -> Uncertainty:
    names = tuple(name for name in estimate.parameters if name not in estimate.fixed)
    values, blank = np.array([estimate.parameters[name] for name in names]), np.full((len(names),) * 2, math.nan)
    result = Uncertainty(names, values, blank, blank)
    if not math.isfinite(estimate.ofv):
        return replace(result, failure=is_sound(estimate).reason)
    if not names:
        return replace(result, significant_digits=math.inf)
    if estimate.model.sequential and estimate.model.structure.extension.response != BASELINE:
        return replace(result, failure="a sequential fit is no optimum of one likelihood; fit the response jointly")
    problem, _, x = at_stated_values(estimate.model, study)
    problem.accuracy = REPORTING
    coordinates = problem.coordinates
    gradient, hessian, scores, slopes = _differences(problem, x, _objective(problem, x, estimate), names)
    moving = np.isfinite(scores).all(axis=0) & (np.abs(scores).max(axis=0) > _NO_CHANGE / _LONGEST_STEP)
    idle = [name for name, moves in zip(coordinates.names, moving, strict=True) if not moves]
    edges = _boundaries(estimate, problem, x)
    result = replace(result, idle=frozenset(idle), failure=next(iter(edges.values()), None))
    held, unknown = _held(problem, edges, idle)
    free = np.array([name not in held for name in coordinates.names])
    hessian, scores, slopes, gradient = hessian[np.ix_(free, free)], scores[:, free], slopes[:, free], gradient[free]
    if unknown >= {*names} or (objection := _objection(hessian, [name for name in idle if name not in held])):
        return replace(result, failure=result.failure or objection)
    slopes[[name in unknown for name in names]] = math.nan
    response = slopes @ np.linalg.inv(hessian)  # of the estimates to a change in the gradient
    influences, covariance = response @ scores.T, 2 * response @ slopes.T
    # An estimate near zero, as a covariance may be, is settled when it moves little beside its standard error.
    moves = np.abs(response @ gradient) / np.maximum(np.abs(values), np.sqrt(covariance.diagonal()))
    digits = math.nan if edges else -math.log10(max(float(moves.max()), 1e-16))
    ranges = {theta.name: (theta.lower, theta.upper) for theta in coordinates.thetas}
    ranges |= {name: (0.0, math.inf) for (a, b), name in coordinates.elements.items() if a == b}
    method: Method = "sandwich" if len(scores) > len(names) else "hessian"
    sandwich = influences @ influences.T
    return replace(
        result, sandwich=sandwich, hessian=covariance, significant_digits=digits, ranges=ranges, method=method
    )


def _boundaries(estimate: Estimate, problem: Problem, x: Floats) -> dict[str, str]:
    """Each parameter at the edge of the model, with the reason."""
    coordinates, edges = problem.coordinates, dict(flaws(estimate))
    for k, link in enumerate(coordinates.links):
        if link != VARIANCE and min(x[k] - coordinates.lower[k], coordinates.upper[k] - x[k]) < 1e-6:
            edges.setdefault(coordinates.names[k], f"{coordinates.names[k]} is at its bound")
    return edges


def _held(problem: Problem, edges: Mapping[str, str], idle: list[str]) -> tuple[set[str], set[str]]:
    """The coordinates that stay at a boundary, and the parameters that have no standard error there.

    The OFV is even in the diagonal of Ω's factor, so a correlation of one is an ordinary optimum where that is zero.
    """
    elements = problem.coordinates.elements
    variances = {a: name for (a, b), name in elements.items() if a == b}
    covariances = {name: {variances[a], variances[b]} for (a, b), name in elements.items() if a != b}
    held = edges.keys() - covariances.keys()
    unknown = {*edges, *(name for name, pair in covariances.items() if pair & held)}
    singular = {name for covariance in unknown & covariances.keys() for name in covariances[covariance]}
    return held | singular.intersection(idle), unknown


def _objective(problem: Problem, x: Floats, estimate: Estimate) -> Callable[[Floats], Floats]:
    """Each subject's OFV near x. It leaves the gradients in the machine's scores."""
    if not is_sampled(problem):
        points = problem.points_of(x, estimate.etas)
        return lambda position: problem.evaluate(position, points, gradient=True).objectives
    integral = Integral(Sampler(problem), x, estimate.model.sampling.seed).sketch().refine(times=len(x))

    def sampled(position: Floats) -> Floats:
        moved = integral.moved(position)
        problem.machine.scores[:] = np.vstack([moved.scores, moved.scores.sum(axis=0)])
        return moved.objectives

    return sampled


def _differences(
    problem: Problem, x: Floats, objective: Callable[[Floats], Floats], names: tuple[str, ...]
) -> tuple[Floats, Floats, Floats, Floats]:
    """By the coordinates: the gradient, the Hessian, each subject's gradient, and the slopes of the named values."""
    machine, size = problem.machine, len(x)

    def at(position: Floats) -> Floats:
        objectives = objective(position)
        gradient = machine.scores[machine.subjects, :size].copy()
        values = problem.values(position)
        row = np.concatenate([gradient, objectives, [values[name] for name in names]])
        return row if np.isfinite(row).all() else np.full_like(row, math.nan)

    centre = at(x)
    # The subjects' scores gauge each theta's standard error, whatever its unit. Those of Ω are of order one.
    thetas, steps = len(problem.coordinates.thetas), np.full(size, _LONGEST_STEP)
    information = np.nan_to_num(np.linalg.norm(machine.scores[: machine.subjects, :thetas], axis=0)) / 2
    steps[:thetas] /= np.maximum(1, information * _LONGEST_STEP / _STEP_IN_ERRORS)
    if machine.subjects < _MANY and not is_sampled(problem):
        columns = np.column_stack([at(x + step) - at(x - step) for step in np.diag(steps)]) / (2 * steps)
    else:
        steps[0 if is_sampled(problem) else thetas :] /= 10
        columns = np.column_stack([at(x + step) - centre for step in np.diag(steps)]) / steps
    hessian, scores, slopes = np.split(columns, [size, size + machine.subjects])
    return centre[:size], (hessian + hessian.T) / 2, scores, slopes


def _objection(hessian: Floats, idle: list[str]) -> str | None:
    if not np.isfinite(hessian).all():
        return "the OFV has no value close to the estimates"
    if idle:
        return f"the data say nothing about {', '.join(idle)}"
    if (hessian.diagonal() <= 0).any() or np.linalg.eigvalsh(_with_unit_diagonal(hessian))[0] < _SINGULAR:
        return "the Hessian is not positive definite"
    return None


def _with_unit_diagonal(matrix: Floats) -> Floats:
    scales = np.sqrt(matrix.diagonal())
    scaled: Floats = matrix / scales / scales[:, None]
    return scaled
