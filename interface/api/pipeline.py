"""Fits and searches: on which workers they run, and into which folder. Importing this loads no numerical library."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING

from mflc.api.loading import Data, Loaded, Spec, against_data, load, not_one_model, source_of
from mflc.api.outside import Estimator, as_estimate
from mflc.compiler.model import Model
from mflc.compiler.options import ALGORITHMS
from mflc.compiler.space import Space
from mflc.folders.inputs import Inputs
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic, in_order, raise_errors
from mflc.results.fits import Decision, Fit, Run

if TYPE_CHECKING:
    import pandas as pd

    from mflc.folders.stored import Recording
    from mflc.runtime.data.study import Study
    from mflc.runtime.fitting.result import Estimate
    from mflc.runtime.search import Outcome, Progress, Proposal, Trial
    from mflc.runtime.work.workers import Workers


def fit(
    spec: Spec,
    data: Data | None = None,
    *,
    route: str | None = None,
    evaluate: bool = False,
    out: str | os.PathLike[str] | None = None,
    report: bool = True,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Fit:
    """Fit the one model that the spec describes. With `evaluate`, give the OFV at the INIT values."""
    loaded = load(source := source_of(spec), data, route=route, read_data=True, fitting=True)
    model, study, warnings = one_model(loaded)
    from mflc.runtime.ranking import mixed_bic
    from mflc.runtime.soundness import is_sound
    from mflc.runtime.work.jobs import Fitting

    folder = None if out is None else Path(out)
    inputs = Inputs.of("fit", source, None, route=model.route, evaluate=evaluate) if folder else None
    _announce_sampler(model, progress)
    working = session(study, warnings, progress, folder, inputs, loaded.data, workers=workers, report=report)
    with working as (pool, recording):
        estimate = pool.submit(Fitting(model, evaluate)).result()
        count = len(estimate.parameters) - len(estimate.fixed)
        flaw = is_sound(estimate).reason if estimate.converged else None
        if count >= estimate.n_observations:
            flaw = f"{count} parameters are estimated from {estimate.n_observations} observations"
        if flaw and not evaluate:
            warnings += (
                Diagnostic("unsound-fit", f"the data do not determine this model: {flaw}", severity="warning"),
            )
        warnings = in_order((*warnings, *estimate.warnings))
        result = Fit(estimate, mixed_bic(estimate), warnings, evaluate, study=study, folder=folder)
        if recording:
            recording.finish(result, pool)
    return result


def run(
    spec: Spec | None = None,
    data: Data | None = None,
    *,
    route: str | None = None,
    algorithm: str | None = None,
    strategy: str | Sequence[str] | None = None,
    start: Spec | None = None,
    out: str | os.PathLike[str] | None = None,
    report: bool = True,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Run:
    """Search what the spec leaves open; without a spec, the default space. With `out`, store each fit, and resume.

    `strategy` overrides STRATEGY. `start` is a spec of one model, which takes the place of the start model.
    Fits run on `workers` threads, or on the workers of the Dask scheduler at the address `scheduler`.
    """
    from mflc.runtime.search import Progress, interpret

    check_workers(workers, scheduler)
    progress, written = progress or Progress(), None
    if spec is None:
        spec = written = _default_spec(data, route, start)
        progress.note(f"Without a spec, mflc searches this one:\n\n{written}")
    source, origin = source_of(spec), None if start is None else source_of(start)
    loaded = load(
        source, data, route=route, algorithm=algorithm, strategy=strategy, start=origin, read_data=True, fitting=True
    )
    warnings = raise_errors(loaded.diagnostics)
    space, study = loaded.space, loaded.study
    assert study and loaded.data is not None
    warnings = in_order((*warnings, *against_data(list(space), study)[0], *options_against_data(space, study)))
    from mflc.runtime.steps.strategy import develop
    from mflc.runtime.work.jobs import Candidate

    folder = None if out is None else Path(out)
    strategy = strategy if strategy is None or isinstance(strategy, str) else ",".join(strategy)
    inputs = Inputs.of("run", source, origin, route=space.route, algorithm=space.algorithm, strategy=strategy)
    _announce_sampler(space.shared, None if scheduler else progress)
    working = session(study, warnings, progress, folder, inputs, loaded.data, written, workers, scheduler, report)
    with working as (pool, record):
        outcome = interpret(develop(space, study, progress), lambda p: pool.submit(Candidate(p)), progress)
        result = replace(_ranked(outcome, warnings, study), spec=written, inputs=inputs, folder=folder)
        if record:
            record.finish(result, pool)
    return result


def open_run(folder: str | os.PathLike[str]) -> Run | Fit:
    """What `run` or `fit` stored in this folder, finished or not. It needs no other file, and fits nothing."""
    from mflc.folders.stored import open_folder

    return open_folder(folder)


@contextmanager
def session(
    study: Study,
    warnings: Sequence[Diagnostic],
    progress: Progress | None,
    folder: Path | None = None,
    inputs: Inputs | None = None,
    data: Path | pd.DataFrame | None = None,
    written: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    report: bool = False,
) -> Iterator[tuple[Workers, Recording | None]]:
    from mflc.runtime.search import Progress
    from mflc.runtime.work.workers import working

    check_workers(workers, scheduler)
    progress, record = progress or Progress(), None
    for warning in warnings:
        progress.warn(warning)
    with ExitStack() as stack:
        if folder:
            from mflc.folders.stored import recording

            assert inputs and data is not None
            record = stack.enter_context(recording(folder, inputs, data, study, written, progress, report))
        journal = record.journal if record else None
        yield (
            stack.enter_context(working(study, progress, workers=workers, scheduler=scheduler, journal=journal)),
            record,
        )


def _announce_sampler(model: Model, progress: Progress | None) -> None:
    from mflc.runtime.engine import driver

    if progress and model.estimation == "SAEM" and not driver.is_cached(driver.SAMPLER):
        progress.note("First use of SAEM: compiling the sampler, which takes about 10 seconds and is done once.")


def _default_spec(data: Data | None, route: str | None, start: Spec | None) -> str:
    from mflc.api.scaffold import default_spec

    if data is None:
        refuse("no-data", "there is neither a spec nor a dataset", None, "give a spec, or pass --data and --route")
    if start is not None:
        refuse("no-spec", "a start model needs a spec that says what to search", None, "mflc init writes one")
    return default_spec(Path(data) if isinstance(data, str | os.PathLike) else data, route)


def options_against_data(space: Space, study: Study) -> list[Diagnostic]:
    """Warnings of the later steps' options that the data cannot bear. Raises if IOV is open and none can."""
    from mflc.runtime.fitting.binding import check_model
    from mflc.runtime.steps.strategy import examples

    found: list[Diagnostic] = []
    for step, models in examples(space).items():
        if step == "IOV" and models:
            against_data(models, study)
        faults = (d for model in models for d in check_model(model, study) if d.severity == "error")
        found += (
            replace(d, message=f"some candidates cannot be fitted: {d.message}", severity="warning") for d in faults
        )
    return found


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
    from concurrent.futures import ThreadPoolExecutor

    from mflc.runtime import search as interpreter
    from mflc.runtime.ranking import mixed_bic
    from mflc.runtime.steps.strategy import develop

    loaded = load(spec, route=route, algorithm=algorithm, fitting=True, need_data=False)
    warnings = raise_errors(loaded.diagnostics)
    for step, options in loaded.space.searches:
        if options.algorithm and ALGORITHMS[step][options.algorithm].needs_data:
            refuse("unsupported", f"{options.algorithm} in SEARCH({step}) needs mflc's own estimator", None)
    for feature in (f for f in loaded.space.features if f.category == "COVARIATE" and f.arguments[1][0] == "@"):
        refuse("unsupported", f"without data, {feature.arguments[1]} needs a LET", feature.place(1))

    def adapted(proposal: Proposal) -> Estimate:
        model, parents = proposal.model, proposal.parents
        try:
            return as_estimate(model, estimator(model, tuple(Fit(p, mixed_bic(p)) for p in parents)))
        except Exception as error:  # the search goes on and lists the cause
            return replace(interpreter.failed(model, error, 0, 0), failure=f"{type(error).__name__}: {error}")

    progress = progress or interpreter.Progress()
    pool = ThreadPoolExecutor(workers, "mflc")
    try:
        routine = develop(loaded.space, None, progress)
        return _ranked(interpreter.interpret(routine, lambda p: pool.submit(adapted, p), progress), warnings, None)
    finally:
        pool.shutdown(cancel_futures=True)


def _ranked(outcome: Outcome, warnings: Sequence[Diagnostic], study: Study | None) -> Run:
    from mflc.runtime.ranking import mixed_bic, standing

    if not isfinite(outcome.winner.estimate.ofv):
        refuse("fit-failed", f"no candidate could be fitted: {outcome.winner.estimate.failure}", None)

    def as_fit(t: Trial) -> Fit:
        estimate, screened = t.estimate, t.proposal.effort == "screen"
        return Fit(estimate, mixed_bic(estimate), estimate.warnings, False, t.step, t.proposal.layer, screened, study)

    fits = {trial.estimate: as_fit(trial) for trial in outcome.trials}
    start, *candidates = (fits[t.estimate] for t in outcome.trials for _ in range(t.proposal.replicates))
    ranking = sorted(fits.values(), key=lambda f: (f.estimate is not outcome.winner.estimate, standing(f.estimate)))
    decisions = (
        Decision(d.step, d.path, d.action, d.reason, fits.get(d.trial.estimate) or as_fit(d.trial))
        for d in outcome.decisions
    )
    warnings = in_order((*warnings, *ranking[0].warnings, *outcome.warnings))
    return Run(start, tuple(candidates), tuple(ranking), warnings, tuple(decisions))


def one_model(loaded: Loaded, *, scoring: bool = True) -> tuple[Model, Study, tuple[Diagnostic, ...]]:
    warnings, space = raise_errors(loaded.diagnostics), loaded.space
    assert loaded.study
    not_one_model(space)
    model = space.model()
    return model, loaded.study, in_order((*warnings, *against_data([model], loaded.study, scoring=scoring)[0]))


def check_workers(workers: int | None, scheduler: str | None) -> None:
    if scheduler is not None and (workers is not None or not scheduler):
        raise ValueError("scheduler must be an address, and excludes workers")
    if workers is not None and workers < 1:
        raise ValueError("workers must be at least 1")
