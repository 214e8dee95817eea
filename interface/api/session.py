"""Where work runs, where it is kept, and who is told."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, TypeVar

from mflc.api.first_run import compile_driver, prepare
from mflc.folders.folder import FITS, Folder
from mflc.folders.writing import recording
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import count
from mflc.inputs.asked import Inputs
from mflc.inputs.suitability import Ready
from mflc.results.fits import Fit, Run
from mflc.runtime.data.study import Study
from mflc.runtime.search import Progress
from mflc.runtime.work.workers import Workers, working

R = TypeVar("R", Fit, Run)


class Store(Protocol):
    def __call__(self, result: R) -> R: ...


@dataclass(frozen=True)
class Resources:
    workers: int | None
    scheduler: str | None
    progress: Progress
    out: Path | None
    report: bool

    @classmethod
    def of(
        cls,
        workers: int | None,
        scheduler: str | None = None,
        progress: Progress | None = None,
        out: str | os.PathLike[str] | None = None,
        report: bool = False,
    ) -> Resources:
        if scheduler is not None and (workers is not None or not scheduler):
            refuse("bad-argument", "scheduler must be an address, and excludes workers", None)
        return cls(workers, scheduler, progress or Progress(), None if out is None else Path(out), report)

    def working(self, study: Study, folder: Folder | None = None, name: str = FITS) -> AbstractContextManager[Workers]:
        """The workers, which keep their results in the folder's journal of this name."""
        if self.scheduler is None:
            compile_driver(self.progress)
        journal = folder.journal(name) if folder else None
        if journal and journal.keys:
            self.progress.note(f"Resuming: {journal.path} holds {count(len(journal.keys), 'finished job')}.")
        return working(study, self.progress, workers=self.workers, scheduler=self.scheduler, journal=journal)


@contextmanager
def session(
    ready: Ready, inputs: Inputs | None, resources: Resources, written: str | None = None
) -> Iterator[tuple[Workers, Store]]:
    """The workers of a fit or a search, and a function that stores its result if there is a folder."""
    progress, record = resources.progress, None
    for warning in ready.warnings:
        progress.warn(warning)
    with ExitStack() as stack:
        if resources.out and inputs:
            opened = recording(resources.out, inputs, ready.data, ready.study, written, progress, resources.report)
            record = stack.enter_context(opened)
        if resources.scheduler is None:
            prepare(ready, progress, bool(record) and resources.report)
        workers = stack.enter_context(resources.working(ready.study, record.folder if record else None))

        def store(result: R) -> R:
            if record:
                record.finish(result := replace(result, folder=resources.out), workers)
                if resources.report:
                    from mflc.api.report import add_report  # only a report needs Jinja

                    add_report(result, record.folder, progress)
            return result

        yield workers, store
