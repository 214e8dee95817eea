"""A search with an outside estimator: what that is given, what it returns, and how that is checked."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from math import exp, isfinite
from typing import TypeAlias

from mflc.api.pipeline import ranked
from mflc.compiler.catalogue import held_thetas
from mflc.compiler.model import Model, Setting
from mflc.compiler.options import ALGORITHMS
from mflc.compiler.statistics import has_parameter, random_class, statistics_of, variance_names
from mflc.grammar.arguments import refuse
from mflc.inputs.arguments import checking
from mflc.inputs.loading import Spec, read_spec
from mflc.results.fits import Fit, Run
from mflc.runtime import search as interpreter
from mflc.runtime.fitting.result import Estimate
from mflc.runtime.ranking import mixed_bic
from mflc.runtime.search import Progress, Proposal
from mflc.runtime.steps.strategy import develop


@dataclass(frozen=True, slots=True)
class Estimates:
    """What an outside estimator found for one model."""

    ofv: float  # -2 log-likelihood; any constant must be the same for all models
    parameters: Mapping[str, float]  # by the names of `population_parameters`; fixed ones may be left out
    n_subjects: int
    n_observations: int
    converged: bool = True


Estimator: TypeAlias = "Callable[[Model, Sequence[Fit]], Estimates]"  # a model and its parents' fits


@checking
def population_parameters(model: Model) -> tuple[str, ...]:
    """The thetas, variances and covariances. A category's thetas are not among them, as only data have its levels."""
    return (*statistics_of(model, {}).thetas, *variance_names(model))


@checking
def search(
    spec: Spec,
    estimator: Estimator,
    *,
    route: str | None = None,
    algorithm: str | None = None,
    workers: int = 1,
    progress: Progress | None = None,
) -> Run:
    """Search as `run` does, with your own estimator. It has the data; mflc reads none.

    `estimator(model, parents)` returns `Estimates`, on a worker thread. If it raises, that candidate has failed.
    """
    checked = read_spec(spec, route=route, algorithm=algorithm, fitting=True)
    warnings = checked.warnings()
    for step, options in checked.space.searches:
        if options.algorithm and ALGORITHMS[step][options.algorithm].needs_data:
            refuse("unsupported", f"{options.algorithm} in SEARCH({step}) needs mflc's own estimator", None)
    for feature in (f for f in checked.space.features if f.category == "COVARIATE" and f.arguments[1][0] == "@"):
        refuse("unsupported", f"without data, {feature.arguments[1]} needs a LET", feature.place(1))

    def adapted(proposal: Proposal) -> Estimate:
        model, parents = proposal.model, proposal.parents
        try:
            return _as_estimate(model, estimator(model, tuple(Fit(p, mixed_bic(p)) for p in parents)))
        except Exception as error:  # the search goes on and lists the cause
            return replace(interpreter.failed(model, error, 0, 0), failure=f"{type(error).__name__}: {error}")

    progress = progress or interpreter.Progress()
    pool = ThreadPoolExecutor(workers, "mflc")
    try:
        routine = develop(checked.space, None, progress)
        return ranked(interpreter.interpret(routine, lambda p: pool.submit(adapted, p), progress), warnings, None)
    finally:
        pool.shutdown(cancel_futures=True)


def _as_estimate(model: Model, found: Estimates) -> Estimate:
    """The BIC counts parameters, so an answer that lacks one, or has one too many, is refused."""
    held = {s.name: s.value for s in model.settings if s.fixed}
    values = {name: x for name, x in held.items() if x is not None} | {n: float(x) for n, x in found.parameters.items()}
    names = population_parameters(model)
    if lacking := [name for name in names if name not in values]:
        refuse("estimator", f"the estimator gave no value for {', '.join(lacking)}", None)
    if extra := [name for name in values if name not in names and not has_parameter(model, name)]:
        refuse("estimator", f"the estimator gave {', '.join(extra)}, which the model lacks", None)
    if not all(map(isfinite, (found.ofv, *values.values()))):
        refuse("estimator", "the estimator gave a number that is not finite", None)
    if min(found.n_subjects, found.n_observations) < 1:
        refuse("estimator", "the estimator counted no subjects or no observations", None)
    fixed = frozenset((*held, *held_thetas(model.structure))) & frozenset(values)
    # Without data the OFV gives the samples' size: each adds about log(variance) + 1, at a CV of some 10%.
    size = 10 * exp(min(max(found.ofv / found.n_observations - 1, -600), 600) / 2)
    return Estimate(
        model=replace(model, settings=tuple(Setting(name, values[name], name in fixed) for name in sorted(values))),
        ofv=float(found.ofv),
        converged=found.converged,
        failure=None if found.converged else "the estimator did not converge",
        parameters=values,
        fixed=fixed,
        random_class=random_class(model, values.keys() - fixed),
        n_subjects=found.n_subjects,
        n_observations=found.n_observations,
        levels={} if model.other_errors or model.error.form == "LTBS" else {1: size},
    )
