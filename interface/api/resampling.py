"""The bootstrap, case deletion and repeated searches: their workers, and their place in the run folder."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from mflc.api import pipeline as running
from mflc.api.loading import Data, Spec
from mflc.api.report import add_report
from mflc.folders.analyses import holds, keep
from mflc.folders.folder import REPORT, Folder, locked
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic
from mflc.results.evidence import SEED, names_in
from mflc.results.fits import Fit, Run
from mflc.results.resampling import Bootstrap, Influence, Record, Resampled, Stability

if TYPE_CHECKING:
    from mflc.runtime.data.study import Study
    from mflc.runtime.evaluation.resampling import Draws
    from mflc.runtime.search import Progress
    from mflc.runtime.work.jobs import Job
    from mflc.runtime.work.workers import Workers

R = TypeVar("R", bound=Resampled)
SAMPLES, SEARCHES, MOST_SAMPLES = 1000, 100, 100_000
_TRIED, _SAME_OPTIMUM = 20, 0.1  # so many samples are fitted with and without restarts, and must agree this well in OFV


def bootstrap(
    source: Spec | Fit | Run,
    data: Data | None = None,
    *,
    route: str | None = None,
    samples: int = SAMPLES,
    seed: int = SEED,
    stratify: str | Sequence[str] = (),
    level: float = 0.95,
    restarts: bool | None = None,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Bootstrap:
    """Refit a model to subjects drawn with replacement. `source` is a spec, a fit, a run or a run folder.

    Each fit starts from the estimates. By default it also has `restarts` if they improve any of the first samples.
    """
    from mflc.runtime.evaluation.precision import check_level
    from mflc.runtime.evaluation.resampling import Refit

    check_level(level)
    options = _drawing(samples, seed, stratify) | {"level": float(level)}
    with _session(Bootstrap, source, data, route, out, workers, scheduler, progress) as session:
        original, draws = session.fit.estimate, session.draws(options)

        def fits(last: int, restarts: bool, first: int = 1) -> list[Refit]:
            return [Refit(original, draws, k, "global" if restarts else "local") for k in range(first, last + 1)]

        records: list[Record] = []
        if restarts is None:
            tried = min(int(samples), _TRIED)
            both = session.map([*fits(tried, False), *fits(tried, True)])
            pairs = zip(both[:tried], both[tried:], strict=True)
            restarts = any(a["ofv"] is not None and a["ofv"] > b["ofv"] + _SAME_OPTIMUM for a, b in pairs if b["ofv"])
            records = both[tried:] if restarts else both[:tried]
            if restarts:
                session.progress.note("Samples have more than one optimum, so each fit gets restarts.")
        records += session.map(fits(int(samples), restarts, len(records) + 1))
        return session.finish(Bootstrap, options | {"restarts": bool(restarts)}, records)


def influence(
    source: Spec | Fit | Run,
    data: Data | None = None,
    *,
    route: str | None = None,
    ids: str | Sequence[object] | None = None,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Influence:
    """Refit a model without each subject in turn, or without each of `ids`, and mark those that stand out."""
    from mflc.runtime.evaluation.deletion import Deletion
    from mflc.runtime.evaluation.resampling import observed_subjects

    with _session(Influence, source, data, route, out, workers, scheduler, progress) as session:
        fit, names = session.fit, session.study.ids
        subjects, wanted = observed_subjects(session.study).tolist(), None if ids is None else sorted({*names_in(ids)})
        if len(subjects) < 2:
            refuse("resampling", "the study has one subject, so none can be left out", None)
        if wanted is not None:
            if (unknown := set(wanted) - {names[i] for i in subjects}) or not wanted:
                refuse("resampling", f"no subject with an observation has the ID {min(unknown, default='')!r}", None)
            subjects = [i for i in subjects if names[i] in wanted]
        if failure := fit.uncertainty.failure:
            session.warn("no-errors", f"Cook's distance and the covariance ratio need standard errors, but {failure}")
        records = session.map([Deletion(fit.estimate, fit.uncertainty, i) for i in subjects])
        return session.finish(Influence, {"ids": wanted}, records)


def stability(
    source: Spec | Run,
    data: Data | None = None,
    *,
    route: str | None = None,
    samples: int = SEARCHES,
    seed: int = SEED,
    stratify: str | Sequence[str] = (),
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Stability:
    """Repeat a whole search on subjects drawn with replacement, and count how often each feature is chosen."""
    from mflc.runtime.evaluation.resampling import Research

    options = _drawing(samples, seed, stratify)
    with _session(Stability, source, data, route, out, workers, scheduler, progress) as session:
        run = session.source
        if not (isinstance(run, Run) and run.inputs and len(run.ranking) > 1):
            refuse(
                "not-a-search", "this is one model, so there is no choice to repeat", None, "mflc bootstrap refits it"
            )
        space, draws = run.inputs.space(session.study), session.draws(options)
        asked = [run.inputs.spec, run.inputs.start, sorted(run.inputs.options.items())]
        records = session.map([Research(space, asked, draws, k) for k in range(1, int(samples) + 1)])
        return session.finish(Stability, options, records)


def _drawing(samples: int, seed: int, stratify: str | Sequence[str]) -> Record:
    if not 1 <= samples <= MOST_SAMPLES:
        refuse("resampling", f"the number of samples must be from 1 to {MOST_SAMPLES:,}", None)
    if seed < 0:
        refuse("resampling", "the seed must be 0 or more", None)
    return {"samples": int(samples), "seed": int(seed), "stratify": sorted({c.upper() for c in names_in(stratify)})}


@dataclass
class _Session:
    source: Fit | Run
    fit: Fit
    study: Study
    folder: Folder | None
    workers: Workers
    progress: Progress
    notes: tuple[Diagnostic, ...] = ()

    def warn(self, code: str, message: str) -> None:
        self.notes += (Diagnostic(code, message, severity="warning"),)

    def draws(self, options: Record) -> Draws:
        from mflc.runtime.evaluation.resampling import Draws

        draws = Draws.of(self.study, options["seed"], options["stratify"])
        if alone := int((draws.sizes == 1).sum()):
            message = f"{alone} of {len(draws.sizes)} strata have one subject, who is then in every sample"
            self.warn("resample-strata", f"{message}, so the spread comes out too small")
        return draws

    def map(self, jobs: Sequence[Job[Record]]) -> list[Record]:
        self.progress.expect(len(jobs))
        records = []
        for record in self.workers.map(jobs):
            records.append(record)
            self.progress.advanced()
        return records

    def finish(self, kind: type[R], options: Record, records: Sequence[Record]) -> R:
        result = kind(self.source, options, records, self.notes)
        if result.counts["failed"] == len(records) and kind is not Influence:
            refuse("fit-failed", f"no sample could be fitted: {records[0]['reason']}", None)
        if self.folder:
            result = replace(result, path=keep(result, self.folder))
            if self.folder.owns(REPORT):
                add_report(self.source, self.folder, self.progress)
        return result


@contextmanager
def _session(
    kind: type[Resampled],
    source: Spec | Fit | Run,
    data: Data | None,
    route: str | None,
    out: str | os.PathLike[str] | None,
    workers: int | None,
    scheduler: str | None,
    progress: Progress | None,
) -> Iterator[_Session]:
    from mflc.runtime.search import Progress
    from mflc.runtime.work.workers import working

    running.check_workers(workers, scheduler)
    progress, path = progress or Progress(), None
    if isinstance(source, str | os.PathLike) and source and os.path.isdir(source):
        path = Path(source)
    if path or isinstance(source, Fit | Run):
        if data is not None or route is not None or out is not None:
            message = "a fit or a run has its own data, route and folder"
            refuse("bad-argument", message, None, "--data, --route and --out go with a spec")
        source = source if isinstance(source, Fit | Run) else running.open_run(source)  # type: ignore[arg-type]
    elif kind is Stability:
        source = running.run(
            source, data, route=route, out=out, workers=workers, scheduler=scheduler, report=False, progress=progress
        )
    else:
        source = running.fit(source, data, route=route, out=out, workers=workers, report=False, progress=progress)
    fit = source.final
    study = _study_of(source, fit)
    with ExitStack() as stack:
        folder = stack.enter_context(locked(source.folder)) if source.folder else None
        if folder and not holds(folder.manifest, folder.path, source):
            refuse("output", f"{folder.path} no longer holds this result", None, "open it again with mflc.load")
        journal = folder.journal(f"{kind.kind}.jsonl") if folder else None
        if journal and journal.keys:
            progress.note(
                f"Resuming: {journal.path} holds {len(journal.keys):,} results, which serve where they apply."
            )
        pool = stack.enter_context(working(study, progress, workers=workers, scheduler=scheduler, journal=journal))
        session = _Session(source, fit, study, folder, pool, progress)
        if not fit.converged:
            session.warn("not-converged", f"the original fit did not converge: {fit.failure}")
        yield session


def _study_of(source: Fit | Run, fit: Fit) -> Study:
    if fit.study is None:
        refuse("no-data", "a fit by an outside estimator has no data", None, "pass its mfl and the dataset")
    if isinstance(source, Run) and not source.complete:
        refuse("partial-run", "this run has not finished, so it has no final model", None, "repeat its command first")
    if fit.status == "failed":
        refuse("fit-failed", f"the model could not be fitted: {fit.failure}", None)
    if fit.evaluated or fit.screened:
        refuse("not-fitted", f"this model was only {fit.status}", None, "pass its mfl and the dataset, to fit it")
    if not fit.n_estimated:
        refuse("not-fitted", "this model has no estimated parameter", None)
    return fit.study
