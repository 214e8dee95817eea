"""The covariance of a fit's estimates, or why there is none."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np

from mflc.compiler.families import BASELINE
from mflc.compiler.model import Setting
from mflc.compiler.stages import drug_estimates, precursor
from mflc.grammar.arguments import refuse
from mflc.runtime.arrays import Floats
from mflc.runtime.data.study import Study
from mflc.runtime.engine.machine import VARIANCE
from mflc.runtime.evaluation.curvature import curvature
from mflc.runtime.fitting.binding import bind
from mflc.runtime.fitting.estimation import at_stated_values, evaluate
from mflc.runtime.fitting.problem import Problem
from mflc.runtime.fitting.result import Estimate
from mflc.runtime.soundness import flaws, is_sound

Method = Literal["sandwich", "hessian"]

_SINGULAR = 1e-7  # the least eigenvalue of the Hessian with a unit diagonal that differences can tell from zero
_CORNER = "the OFV has a corner at or near the estimates"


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
    influences: Floats = field(default_factory=lambda: np.zeros((0, 0)))  # R⁻¹ times each subject's gradient
    rough: bool = False  # they were taken round a corner of the OFV

    @property
    def shortfall(self) -> str | None:
        """Which standard errors are missing or rough and why, as a clause."""
        missing = [name for name, error in self.standard_errors().items() if math.isnan(error)]
        if len(missing) == len(self.names):
            return self.failure and f"there are no standard errors: {self.failure}"
        rest = "the others take that boundary as known"
        edge = self.failure and f"{self.failure}, so there is no standard error for {', '.join(missing)}, and {rest}"
        rough = f"{_CORNER}, so the standard errors are rough: check them with a bootstrap" * self.rough
        return "; ".join(filter(None, (edge, rough))) or None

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
    problem, _, x = at_stated_values(estimate.model, study)
    coordinates, found = problem.coordinates, curvature(problem, x, estimate, names)
    idle = [name for name, moves in zip(coordinates.names, found.moving, strict=True) if not moves]
    edges = _boundaries(estimate, problem, x)
    result = replace(result, idle=frozenset(idle), failure=next(iter(edges.values()), None))
    held, unknown = _held(problem, edges, idle)
    free = [name not in held for name in coordinates.names]
    if found.corners[free].any():
        return replace(result, failure=result.failure or f"{_CORNER}, so only a bootstrap can show their precision")
    gradient, hessian, scores, slopes = found.only(free)
    first = _first_stage(estimate, study, unknown, len(scores))
    basis, follow = _split(slopes[[names.index(name) for name in first.names]])
    objection = first.failure or _objection(basis.T @ hessian @ basis, [name for name in idle if name not in held])
    if objection or unknown >= {*names}:
        return replace(result, failure=result.failure or objection)
    slopes[[name in unknown for name in names]] = math.nan
    # How the estimates answer a change in the gradient, and one in the first stage's estimates.
    response = slopes @ basis @ np.linalg.inv(basis.T @ hessian @ basis) @ basis.T
    carried = (slopes - response @ hessian) @ follow
    influences = response @ scores.T + carried @ first.influences
    covariance = 2 * response @ slopes.T + carried @ first.hessian @ carried.T
    # An estimate near zero, as a covariance may be, is settled when it moves little beside its standard error.
    moves = np.abs(response @ gradient) / np.maximum(np.abs(values), np.sqrt(covariance.diagonal()))
    digits = math.nan if edges else min(-math.log10(max(float(moves.max()), 1e-16)), first.significant_digits)
    ranges = {theta.name: (theta.lower, theta.upper) for theta in coordinates.thetas}
    ranges |= {name: (0.0, math.inf) for (a, b), name in coordinates.elements.items() if a == b}
    method: Method = "sandwich" if len(scores) > len(names) else "hessian"
    result = replace(result, sandwich=influences @ influences.T, hessian=covariance, influences=influences)
    rough = first.rough or bool(found.uneven[free].any())
    return replace(result, significant_digits=digits, ranges=ranges, method=method, rough=rough)


def _first_stage(estimate: Estimate, study: Study, unknown: set[str], subjects: int) -> Uncertainty:
    """Of the drug's parameters in a sequential fit, which carry their error into the rest (Murphy and Topel).

    Any other fit has none. The stage's baseline shares nothing with the drug, so any values serve for it.
    """
    model, empty = estimate.model, np.zeros((0, 0))
    none = Uncertainty((), np.zeros(0), empty, empty, math.inf, influences=np.zeros((0, subjects)))
    simpler = model.sequential and model.structure.extension.response not in ((), BASELINE) and precursor(model)
    if not simpler:
        return none
    drug = drug_estimates(simpler, bind(simpler, study).statistics) - estimate.fixed
    settings = tuple(Setting(name, value, name not in drug) for name, value in estimate.parameters.items())
    stage = _calculate(evaluate(replace(simpler, settings=settings), study), study)
    if not (kept := [k for k, name in enumerate(stage.names) if name not in unknown]):
        return none
    if np.isnan(covariance := stage.hessian[np.ix_(kept, kept)]).any():
        return replace(none, failure=f"for the drug alone, {stage.failure}")
    names = tuple(stage.names[k] for k in kept)
    return replace(stage, names=names, hessian=covariance, influences=stage.influences[kept], failure=None)


def _split(slopes: Floats) -> tuple[Floats, Floats]:
    """The directions that leave these parameters alone, and for each parameter a move that raises it alone by 1."""
    if not len(slopes):
        return np.eye(slopes.shape[1]), slopes.T
    lengths = np.linalg.norm(slopes := np.nan_to_num(slopes), axis=1, keepdims=True) + 1e-300
    return np.linalg.svd(slopes / lengths).Vh[len(slopes) :].T, np.linalg.pinv(slopes / lengths) / lengths.T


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


def _objection(hessian: Floats, idle: list[str]) -> str | None:
    if not np.isfinite(hessian).all():
        return "the OFV has no value close to the estimates"
    if idle:
        return f"the data say nothing about {', '.join(idle)}"
    if (hessian.diagonal() <= 0).any() or (np.linalg.eigvalsh(_with_unit_diagonal(hessian)) < _SINGULAR).any():
        return "the Hessian is not positive definite"
    return None


def _with_unit_diagonal(matrix: Floats) -> Floats:
    scales = np.sqrt(matrix.diagonal())
    scaled: Floats = matrix / scales / scales[:, None]
    return scaled
