"""Reading, checking and writing specs. Without data, nothing here loads a numerical library."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from mflc.compiler import writer
from mflc.compiler.model import Model
from mflc.compiler.reading.checks import unsupported
from mflc.compiler.reading.spec import parse_spec
from mflc.compiler.space import Space
from mflc.compiler.statistics import columns_used
from mflc.folders.files import create, rewrite
from mflc.folders.folder import path_from
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import MflError, in_order, raise_errors
from mflc.grammar.layout import format_text
from mflc.grammar.tree import Tree
from mflc.inputs.arguments import checking, wrong
from mflc.inputs.loading import Data, Spec, read_data, read_spec, source_of
from mflc.inputs.suitability import ready_to_search
from mflc.results.expansion import Expansion
from mflc.results.findings import Findings


def parse(spec: Spec) -> Tree:
    """The syntax tree of MFL text, or of the file at a `pathlib.Path`."""
    parsed = parse_spec(source_of(spec))
    raise_errors(parsed.diagnostics)
    return parsed.tree


@checking
def compile(spec: Spec, *, route: str | None = None, algorithm: str | None = None) -> Space:
    """The search space. It needs no data, and a route only once its candidates are asked for."""
    checked = read_spec(spec, route=route, algorithm=algorithm)
    return replace(checked.space, warnings=checked.warnings())


@checking
def check(spec: Spec | None = None, data: Data | None = None, *, route: str | None = None) -> Findings:
    """Every fault of the spec and of its dataset, and what was understood of the data. Faults are not raised."""
    try:
        if spec is None and data is None:
            refuse("no-data", "there is neither a spec nor a dataset", None, "give a spec, or pass --data")
        checked = read_data(read_spec("" if spec is None else spec, data, route=route), required=False)
    except MflError as error:
        return Findings((), error.diagnostics)
    space = checked.space
    report = Findings(tuple(sorted(map(str, space.features))), checked.diagnostics)
    if checked.study:
        from mflc.results.overview import overview

        used = {*columns_used(space.shared), *(name for feature in space.features for name in feature.arguments)}
        report = replace(report, data=overview(checked.study, space.shared.data, space.route, used))
    if spec is None or not (report.ok and checked.study and space.route) or any(unsupported(space)):
        return report
    try:
        found = ready_to_search(checked).warnings
    except MflError as error:
        found = error.diagnostics
    return replace(report, diagnostics=in_order((*report.diagnostics, *found)))


@checking
def expand(spec: Spec, *, route: str | None = None, algorithm: str | None = None) -> Expansion:
    """The size of each step, the base, the layers of candidates, and each excluded structure with its reason."""
    checked = read_spec(spec, route=route, algorithm=algorithm)
    warnings = checked.warnings()
    return Expansion(str(checked.space.route), checked.space.plan, checked.space.counts, warnings)


@checking
def write(model: Model, data: str | os.PathLike[str] | None = None) -> str:
    """The model as a spec that needs no other, with a DATA statement if `data` is given."""
    return writer.write(model, None if data is None else os.fspath(data))


def fmt(spec: Spec) -> str:
    """The spec in the standard layout, with its comments. A text with syntax errors is refused."""
    source = source_of(spec)
    return format_text(source.text, source.name)


@checking
def fmt_file(path: str | os.PathLike[str], *, check: bool = False) -> bool:
    """Format a file in place, or with `check` leave it. Says whether its layout differed."""
    source = source_of(Path(path))
    text = fmt(source)
    if text != source.text and not check:
        rewrite(Path(path), text)
    return text != source.text


@checking
def init(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    route: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> str:
    """A commented spec that suits the dataset, also written to the new file `out`. `columns` maps roles to columns."""
    from mflc.inputs.scaffold import scaffold

    if not isinstance(data, str | os.PathLike):
        wrong("data", "a path, which the spec will name", data)
    path = None if out is None else Path(out)
    text = scaffold(Path(data), path_from(path.parent if path else Path(), Path(data)), route, columns or {})
    raise_errors(check(text, data).diagnostics)
    if path:
        create(path, text)
    return text
