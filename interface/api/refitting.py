"""What the analyses that refit a result share: its study, its folder and their workers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from mflc.api.fitting import fit, run
from mflc.api.origins import opened
from mflc.api.report import add_report
from mflc.api.session import Resources
from mflc.folders.analyses import holds, keep
from mflc.folders.folder import REPORT, Folder, locked_if_any
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic
from mflc.inputs.loading import Data, Spec
from mflc.results.fits import Fit, Run
from mflc.results.resampling import Influence, Record, Resampled, Stability
from mflc.runtime.data.study import Study
from mflc.runtime.evaluation.resampling import Resampler
from mflc.runtime.search import Progress
from mflc.runtime.work.jobs import Job
from mflc.runtime.work.workers import Workers

R = TypeVar("R", bound=Resampled)


@dataclass
class Refitting:
    source: Fit | Run
    study: Study
    folder: Folder | None
    workers: Workers
    progress: Progress
    notes: tuple[Diagnostic, ...] = ()

    @property
    def fit(self) -> Fit:
        return self.source.final

    def warn(self, code: str, message: str) -> None:
        self.notes += (Diagnostic(code, message, severity="warning"),)

    def draws(self, options: Record) -> Resampler:
        draws = Resampler.of(self.study, options["seed"], options["stratify"])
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
def refitting(
    kind: type[Resampled], source: Spec | Fit | Run, data: Data | None, route: str | None, resources: Resources
) -> Iterator[Refitting]:
    """A spec is fitted first, or for `Stability` searched."""
    if isinstance(source := opened(source), Fit | Run):
        if data is not None or route is not None or resources.out:
            message = "a fit or a run has its own data, route and folder"
            refuse("bad-argument", message, None, "--data, --route and --out go with a spec")
    else:
        first = partial(run, scheduler=resources.scheduler) if kind is Stability else fit
        out, workers, progress = resources.out, resources.workers, resources.progress
        source = first(source, data, route=route, out=out, workers=workers, report=False, progress=progress)
    study = _study_of(source)
    with locked_if_any(source.folder) as folder:
        if folder and not holds(folder.manifest, folder.path, source):
            refuse("output", f"{folder.path} no longer holds this result", None, "open it again with mflc.load")
        with resources.working(study, folder, f"{kind.kind}.jsonl") as pool:
            session = Refitting(source, study, folder, pool, resources.progress)
            if not source.final.converged:
                session.warn("not-converged", f"the original fit did not converge: {source.final.failure}")
            yield session


def _study_of(source: Fit | Run) -> Study:
    fit = source.final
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
