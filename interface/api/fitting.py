"""Predictions, fits and searches, and opening a stored one."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from mflc.api.pipeline import pipeline
from mflc.api.session import Resources, session
from mflc.folders.reading import open_folder
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic, in_order
from mflc.inputs.arguments import checking, names_in
from mflc.inputs.asked import Inputs
from mflc.inputs.loading import Data, Request, Spec, dataset_of, read_data, read_spec, source_of
from mflc.inputs.scaffold import default_spec
from mflc.inputs.suitability import ready_to_fit
from mflc.results.fits import Fit, Run
from mflc.runtime.fitting import estimation
from mflc.runtime.fitting.outputs import output_column
from mflc.runtime.fitting.result import Estimate
from mflc.runtime.ranking import mixed_bic
from mflc.runtime.search import Progress
from mflc.runtime.soundness import is_sound
from mflc.runtime.work.jobs import Fitting


@checking
def predict(
    spec: Spec, data: Data | None = None, *, route: str | None = None, progress: Progress | None = None
) -> pd.DataFrame:
    """ID, TIME and PRED of each scored observation, at the INIT values. Warnings are in `attrs["warnings"]`."""
    checked = read_data(read_spec(spec, data, route=route, fitting=True), need_dv=False)
    ready = ready_to_fit(checked, scoring=False)
    model, study = ready.space.model(), ready.study
    warnings = (*ready.warnings, *estimation.unstated(model, study, estimation.prediction_thetas(model)))
    with session(replace(ready, warnings=warnings), None, Resources.of(1, None, progress)) as (workers, _):
        predictions = workers.pool.submit(partial(estimation.predict, model)).result()
    scored = study.records["scored"]
    ids = pd.Series(np.repeat(study.ids, np.diff(study.starts))[scored])
    if ids.str.fullmatch("0|-?[1-9][0-9]{0,17}").all():
        ids = ids.astype("int64")
    table = pd.DataFrame({"ID": ids, "TIME": study.records["time"][scored], "PRED": predictions})
    if model.other_errors:
        table["DVID"] = output_column(model, study)[scored].astype("int64")
    table.attrs["warnings"] = warnings
    return table


@checking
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
    ready = ready_to_fit(read_data(read_spec(source := source_of(spec), data, route=route, fitting=True)))
    model = ready.space.model()
    inputs = None if out is None else Inputs.of("fit", source, None, route=model.route, evaluate=evaluate)
    with session(ready, inputs, Resources.of(workers, None, progress, out, report)) as (pool, store):
        estimate = pool.submit(Fitting(model, evaluate)).result()
        warnings = in_order((*ready.warnings, *(() if evaluate else _unsound(estimate)), *estimate.warnings))
        return store(Fit(estimate, mixed_bic(estimate), warnings, evaluate, study=ready.study, workers=workers))


def _unsound(estimate: Estimate) -> list[Diagnostic]:
    flaw = is_sound(estimate).reason if estimate.converged else None
    if (count := len(estimate.parameters) - len(estimate.fixed)) >= estimate.n_observations:
        flaw = f"{count} parameters are estimated from {estimate.n_observations} observations"
    return [Diagnostic("unsound-fit", f"the data do not determine this model: {flaw}", severity="warning")] * bool(flaw)


@checking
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
    resources, written = Resources.of(workers, scheduler, progress, out, report), None
    if spec is None:
        spec = written = _default_spec(data, route, start)
        resources.progress.note(f"Without a spec, mflc searches this one:\n\n{written}")
    order = strategy if strategy is None or isinstance(strategy, str) else ",".join(names_in(strategy))
    source, first = source_of(spec), None if start is None else source_of(start)
    return pipeline(Request(source, data, route, algorithm, order, first, written), resources)


def _default_spec(data: Data | None, route: str | None, start: Spec | None) -> str:
    if data is None:
        refuse("no-data", "there is neither a spec nor a dataset", None, "give a spec, or pass --data and --route")
    if start is not None:
        refuse("no-spec", "a start model needs a spec that says what to search", None, "mflc init writes one")
    return default_spec(dataset_of(data), route)


@checking
def load(folder: str | os.PathLike[str]) -> Run | Fit:
    """What `run` or `fit` stored in this folder, finished or not. It needs no other file, and fits nothing."""
    return open_folder(folder)
