"""The public functions. Those that need no data load no numerical library."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from mflc.api.loading import Data, Spec, against_data, load, source_of
from mflc.api.pipeline import one_model, options_against_data, session
from mflc.compiler.reading.checks import unsupported
from mflc.compiler.reading.spec import parse_spec
from mflc.compiler.space import Space
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic, MflError, in_order, raise_errors
from mflc.grammar.tree import Tree
from mflc.results.expansion import Expansion
from mflc.results.findings import Findings

if TYPE_CHECKING:
    import pandas as pd

    from mflc.runtime.search import Progress


def parse(spec: Spec) -> Tree:
    """The syntax tree of MFL text, or of the file at a `pathlib.Path`."""
    parsed = parse_spec(source_of(spec))
    raise_errors(parsed.diagnostics)
    return parsed.tree


def compile(spec: Spec, *, route: str | None = None, algorithm: str | None = None) -> Space:
    """The search space. It needs no data, and a route only once its candidates are asked for."""
    loaded = load(spec, route=route, algorithm=algorithm)
    return replace(loaded.space, warnings=raise_errors(loaded.diagnostics))


def check(spec: Spec | None = None, data: Data | None = None, *, route: str | None = None) -> Findings:
    """Every fault of the spec and of its dataset, and what was understood of the data. Faults are not raised."""
    try:
        if spec is None and data is None:
            refuse("no-data", "there is neither a spec nor a dataset", None, "give a spec, or pass --data")
        loaded = load(spec or "", data, route=route, read_data=True)
    except MflError as error:
        return Findings((), error.diagnostics)
    space = loaded.space
    report = Findings(tuple(sorted(map(str, space.features))), loaded.diagnostics)
    if loaded.study:
        from mflc.results.overview import overview

        report = replace(report, data=overview(loaded.study, space.shared.data, space.route))
    if spec is None or not (report.ok and loaded.study and space.route) or any(unsupported(space)):
        return report
    try:
        found: Sequence[Diagnostic] = against_data(list(space), loaded.study)[0] + options_against_data(
            space, loaded.study
        )
    except MflError as error:
        found = error.diagnostics
    return replace(report, diagnostics=in_order((*report.diagnostics, *found)))


def expand(spec: Spec, *, route: str | None = None, algorithm: str | None = None) -> Expansion:
    """The size of each step, the base, the layers of candidates, and each excluded structure with its reason."""
    loaded = load(spec, route=route, algorithm=algorithm)
    warnings = raise_errors(loaded.diagnostics)
    return Expansion(str(loaded.space.route), loaded.space.plan, loaded.space.counts, warnings)


def fmt(spec: Spec) -> str:
    """The spec in the standard layout, with its comments. A text with syntax errors is refused."""
    from mflc.grammar.layout import format_text

    source = source_of(spec)
    return format_text(source.text, source.name)


def fmt_file(path: str | os.PathLike[str], *, check: bool = False) -> bool:
    """Format a file in place, or with `check` leave it. Says whether its layout differed."""
    from mflc.folders.files import rewrite

    source = source_of(Path(path))
    text = fmt(source)
    if text != source.text and not check:
        rewrite(Path(path), text)
    return text != source.text


def init(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    route: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> str:
    """A commented spec that suits the dataset, also written to the new file `out`. `columns` maps roles to columns."""
    from mflc.api.scaffold import scaffold
    from mflc.folders.files import create
    from mflc.folders.folder import path_from

    path = None if out is None else Path(out)
    text = scaffold(Path(data), path_from(path.parent if path else Path(), Path(data)), route, columns or {})
    report = check(text, data)
    raise_errors(report.diagnostics)
    if path:
        create(path, text)
    return text


def predict(
    spec: Spec, data: Data | None = None, *, route: str | None = None, progress: Progress | None = None
) -> pd.DataFrame:
    """ID, TIME and PRED of each scored observation, at the INIT values. Warnings are in `attrs["warnings"]`."""
    model, study, warnings = one_model(
        load(spec, data, route=route, read_data=True, need_dv=False, fitting=True), scoring=False
    )
    import numpy as np
    import pandas as pd

    from mflc.runtime.fitting import estimation
    from mflc.runtime.fitting.outputs import output_column

    warnings = (*warnings, *estimation.unstated(model, study, estimation.prediction_thetas(model)))
    with session(study, warnings, progress, workers=1) as (workers, _):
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
