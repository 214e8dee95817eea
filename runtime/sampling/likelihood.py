"""The marginal likelihood of any fit, by importance sampling or adaptive Gaussian quadrature."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic
from mflc.runtime.arrays import Floats, Integers
from mflc.runtime.data.study import Study
from mflc.runtime.engine import machine as at
from mflc.runtime.fitting import estimation
from mflc.runtime.fitting.problem import REPORTING, Problem
from mflc.runtime.fitting.result import Estimate
from mflc.runtime.sampling import importance
from mflc.runtime.sampling.grids import grid
from mflc.runtime.sampling.importance import Integral
from mflc.runtime.sampling.sampler import Mixture, Sampler
from mflc.runtime.sampling.whitened import Whitened, batches, normal_densities, normalised

_NODES = (3, 5, 9, 15, 25, 41)  # for each eta
_LARGEST_GRID = 100_000
_APART = 0.03  # of a subject's OFV, beyond four standard errors


@dataclass(frozen=True, eq=False)
class Likelihood:
    method: str
    ofv: float  # on NONMEM's scale
    error: float  # the Monte Carlo standard error, or what the last refinement of the grids changed
    subject_ofvs: Floats  # one for each of the study's IDs
    warnings: tuple[Diagnostic, ...] = ()

    @property
    def summary(self) -> str:
        words = {"importance": "importance sampling", "saem": "SAEM"}.get(self.method, self.method)
        return f"OFV by {words}: {self.ofv:.3f} ± {self.error:.3f}"

    def to_dict(self) -> dict[str, Any]:
        finite = math.isfinite(self.ofv)
        return {"method": self.method, "ofv": self.ofv if finite else None, "error": self.error if finite else None}

    def __repr__(self) -> str:
        return f"<{self.summary}>"


def likelihood(
    estimate: Estimate,
    study: Study,
    method: str = "importance",
    precision: float = importance.PRECISION,
    nodes: int | None = None,
    seed: int = 1,
) -> Likelihood:
    if method not in ("importance", "quadrature"):
        refuse("bad-argument", f"the method must be importance or quadrature, not {method}", None)
    if not 1e-3 <= precision < math.inf:
        raise ValueError("the precision must be at least 0.001")
    if nodes is not None and (method != "quadrature" or not 1 <= nodes <= 100):
        raise ValueError("nodes are for quadrature, which takes from 1 to 100")
    problem, _, x = estimation.at_stated_values(replace(estimate.model, estimation="SAEM"), study)
    size, shares, warnings = problem.machine.etas, np.zeros(len(study.ids)), list[Diagnostic]()
    if method == "quadrature" and (count := (nodes or _NODES[0]) ** size) > _LARGEST_GRID:
        message = f"quadrature over {size} etas needs {count:,} points, and the limit is {_LARGEST_GRID:,}"
        refuse("too-large", message, None, "use importance sampling")
    if not size:
        problem.accuracy = REPORTING
        objectives, error = problem.evaluate(x).objectives, 0.0
    else:
        sampled = importance.integrate(sampler := Sampler(problem), x, seed, precision)
        objectives, error, warnings = sampled.objectives, sampled.error, sampled.warnings
        if method == "quadrature" and math.isfinite(sampled.ofv):
            objectives, error, warnings = _checked(problem, *_quadrature(sampler, x, nodes, precision), sampled, nodes)
    shares[problem.assembly.subjects] = objectives
    return Likelihood(method, float(objectives.sum()), error, shares, tuple(warnings))


def refitted(estimate: Estimate, study: Study) -> Likelihood:
    """At its maximum, which SAEM finds from the fit's estimates."""
    if estimate.model.estimation != "SAEM":
        estimate = estimation.estimate(replace(estimate.model, estimation="SAEM"), study, [estimate], "local")
    warnings = [d for d in estimate.warnings if d.code in ("imprecise-ofv", "chains-short")]
    warnings += [Diagnostic("not-converged", estimate.failure, severity="warning")] if estimate.failure else []
    return Likelihood("saem", estimate.ofv, estimate.ofv_error or 0.0, estimate.subject_ofvs, tuple(warnings))


def _checked(
    problem: Problem, objectives: Floats, changes: Floats, sampled: Integral, nodes: int | None
) -> tuple[Floats, float, list[Diagnostic]]:
    """A grid can miss a mode or a ridge and still seem settled, so each subject is held against its sampled value."""
    gaps = np.abs(objectives - sampled.objectives)
    off = ~(gaps < _APART + 4 * sampled.errors)
    ids = [problem.binding.study.ids[i] for i in problem.assembly.subjects[off]]
    who = "ID " + ", ".join(ids[:8]) + ", ..." * (len(ids) > 8)
    if nodes:
        error = float(abs(objectives.sum() - sampled.ofv)) + sampled.error
        message = f"{nodes} nodes are too few for {who}; importance sampling gives an OFV of {sampled.ofv:.2f}"
    else:
        off |= changes > _APART + 4 * sampled.errors
        objectives = np.where(off, sampled.objectives, objectives)
        error = float(changes[~off].sum() + np.linalg.norm(sampled.errors[off]))
        message = f"quadrature does not settle for {who}, whose share of the OFV comes from importance sampling"
    return objectives, error, [Diagnostic("quadrature", message, severity="warning")] * bool(ids)


def _quadrature(sampler: Sampler, x: Floats, nodes: int | None, precision: float) -> tuple[Floats, Floats]:
    """Each subject's OFV on grids that grow until it settles, and its last change."""
    m, mixture, space = sampler.problem.machine, sampler.modes(x)[1], Whitened(sampler, x)
    pending, limit = np.arange(m.subjects), m.work + importance.MOST_WORK
    objectives, changes = _on_grids(space, mixture, pending, nodes or 1), np.zeros(m.subjects)
    for count in (count for count in _NODES if not nodes and count**m.etas <= _LARGEST_GRID):
        finer = _on_grids(space, mixture, pending, count)[pending]
        with np.errstate(invalid="ignore"):
            changes[pending], objectives[pending] = np.nan_to_num(np.abs(finer - objectives[pending])), finer
        pending = pending[(changes[pending] > precision / 5 / m.subjects) | (count == _NODES[0])]
        if m.work > limit:
            break
    return objectives, changes


def _on_grids(space: Whitened, mixture: Mixture, pending: Integers, nodes: int) -> Floats:
    """One grid at each mode. Each takes the share of the integrand that its normal distribution has of them all."""
    objectives, (points, weights) = np.zeros(len(mixture.counts)), grid("quadrature", nodes, len(space.factor))
    for subjects in batches(mixture.counts, pending, mixture.counts * len(weights)):
        centres, roots = space.parts(mixture, subjects)
        u = np.concatenate((centres[..., None] + roots @ points).swapaxes(0, 1), axis=2)
        ratios = space.joint(at.DENSITIES, subjects, u)[0] - normalised(normal_densities(u, centres, roots))[1]
        objectives[subjects] = -2 * normalised(ratios + np.tile(np.log(weights), centres.shape[1]))[1]
    return objectives
