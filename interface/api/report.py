"""Reports of runs and fits, and their place in the run folder. Importing this loads no numerical library."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mflc.api.arguments import checking, names_in, wrong
from mflc.folders.folder import REPORT, Folder
from mflc.grammar.diagnostic import Diagnostic, MflError
from mflc.results.evidence import REPLICATES, SEED
from mflc.results.fits import Fit, Run

if TYPE_CHECKING:
    from mflc.reporting.document import Report
    from mflc.runtime.search import Progress

MAX_SAMPLES = 10_000


@checking
def report(
    source: Run | Fit | str | os.PathLike[str],
    *,
    stratify: str | Sequence[str] = (),
    replicates: int = REPLICATES,
    seed: int = SEED,
    max_samples: int | None = MAX_SAMPLES,
) -> Report:
    """The report of a run, a fit or a run folder: `plots`, `tables` and `html`. Nothing is written until asked for.

    Each column of `stratify` gets a VPC of its own. The other options are those of `Fit.vpc`.
    """
    from mflc.folders.reading import open_folder
    from mflc.reporting.document import Report
    from mflc.reporting.source import Source

    if not isinstance(source, Run | Fit | str | os.PathLike):
        wrong("source", "a run, a fit or a run folder", source)
    result = source if isinstance(source, Run | Fit) else open_folder(Path(source))
    draws = {"replicates": replicates, "seed": seed, "max_samples": max_samples}
    return Report.of(Source(result, draws, [name.upper() for name in names_in(stratify)]).checked())


def add_report(result: Run | Fit, folder: Folder, progress: Progress) -> None:
    """The result is stored by now, so whatever goes wrong here is only a warning."""
    try:
        made = report(result)
        folder.publish({REPORT: made.html.encode()})
    except Exception as error:
        progress.warn(failure(REPORT, error))
    else:
        for warning in made.warnings:
            progress.warn(warning)


def failure(what: str, error: Exception) -> Diagnostic:
    cause = error.diagnostics[0].message if isinstance(error, MflError) else f"{type(error).__name__}: {error}"
    return Diagnostic("report", f"{what} could not be made: {cause}", severity="warning")
