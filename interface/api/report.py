"""Reports of runs and fits, and their place in the run folder."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from mflc.folders.folder import REPORT, Folder
from mflc.folders.reading import open_folder
from mflc.inputs.arguments import checking, names_in, wrong
from mflc.inputs.defaults import REPLICATES, REPORT_SAMPLES, SEED
from mflc.reporting.document import Report, failure
from mflc.reporting.source import Source
from mflc.results.fits import Fit, Run
from mflc.runtime.search import Progress


@checking
def report(
    source: Run | Fit | str | os.PathLike[str],
    *,
    stratify: str | Sequence[str] = (),
    replicates: int = REPLICATES,
    seed: int = SEED,
    max_samples: int | None = REPORT_SAMPLES,
) -> Report:
    """The report of a run, a fit or a run folder: `plots`, `tables` and `html`. Nothing is written until asked for.

    Each column of `stratify` gets a VPC of its own. The other options are those of `Fit.vpc`.
    """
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
