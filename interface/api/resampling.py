"""The bootstrap, case deletion and repeated searches."""

from __future__ import annotations

import os
from collections.abc import Sequence

from mflc.api.refitting import refitting
from mflc.api.session import Resources
from mflc.grammar.arguments import refuse
from mflc.inputs.arguments import checking, names_in
from mflc.inputs.defaults import MOST_SAMPLES, SAMPLES, SEARCHES, SEED
from mflc.inputs.loading import Data, Spec
from mflc.results.fits import Fit, Run
from mflc.results.resampling import Bootstrap, Influence, Record, Stability
from mflc.runtime.evaluation.deletion import Deletion
from mflc.runtime.evaluation.precision import check_level
from mflc.runtime.evaluation.resampling import Refit, Research, observed_subjects
from mflc.runtime.search import Progress

_TRIED, _SAME_OPTIMUM = 50, 0.1  # so many samples are fitted with and without restarts, and must agree this well in OFV


@checking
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
    check_level(level)
    options = _drawing(samples, seed, stratify) | {"level": float(level)}
    with refitting(Bootstrap, source, data, route, Resources.of(workers, scheduler, progress, out)) as session:
        original, draws = session.fit.estimate, session.draws(options)

        def fits(last: int, restarts: bool, first: int = 1) -> list[Refit]:
            return [Refit(original, draws, k, "global" if restarts else "local") for k in range(first, last + 1)]

        records: list[Record] = []
        if restarts is None:
            tried = min(samples, _TRIED)
            both = session.map([*fits(tried, False), *fits(tried, True)])
            pairs = zip(both[:tried], both[tried:], strict=True)
            restarts = any(a["ofv"] is not None and a["ofv"] > b["ofv"] + _SAME_OPTIMUM for a, b in pairs if b["ofv"])
            records = both[tried:] if restarts else both[:tried]
            if restarts:
                session.progress.note("Samples have more than one optimum, so each fit gets restarts.")
        records += session.map(fits(samples, restarts, len(records) + 1))
        return session.finish(Bootstrap, options | {"restarts": bool(restarts)}, records)


@checking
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
    with refitting(Influence, source, data, route, Resources.of(workers, scheduler, progress, out)) as session:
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


@checking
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
    options = _drawing(samples, seed, stratify)
    with refitting(Stability, source, data, route, Resources.of(workers, scheduler, progress, out)) as session:
        run = session.source
        if not (isinstance(run, Run) and run.inputs and len(run.ranking) > 1):
            refuse(
                "not-a-search", "this is one model, so there is no choice to repeat", None, "mflc bootstrap refits it"
            )
        space, draws = run.inputs.space(session.study), session.draws(options)
        asked = [run.inputs.spec, run.inputs.start, sorted(run.inputs.options.items())]
        records = session.map([Research(space, asked, draws, k) for k in range(1, samples + 1)])
        return session.finish(Stability, options, records)


def _drawing(samples: int, seed: int, stratify: str | Sequence[str]) -> Record:
    if samples > MOST_SAMPLES:
        refuse("resampling", f"the number of samples must be from 1 to {MOST_SAMPLES:,}", None)
    return {"samples": samples, "seed": seed, "stratify": sorted({c.upper() for c in names_in(stratify)})}
