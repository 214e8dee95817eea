"""From what a caller passes to a checked space and its study, with every fault in one report."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, cast

from mflc.compiler import strictness, units
from mflc.compiler.features import settle
from mflc.compiler.model import Model, Route
from mflc.compiler.options import ALGORITHMS
from mflc.compiler.reading.checks import MISMATCH, check_columns, check_space, unsupported
from mflc.compiler.reading.spec import parse_spec, read_space
from mflc.compiler.space import Space
from mflc.compiler.statistics import CATEGORICAL
from mflc.grammar.arguments import one_of, refuse
from mflc.grammar.diagnostic import Diagnostic, MflError, Span, in_order, raise_errors
from mflc.grammar.formula import Name, Text
from mflc.grammar.sources import Parsed, Source, read_source
from mflc.grammar.statements import FAMILIES, FEATURES, ROUTES, STRUCTURAL, bind
from mflc.grammar.tree import Argument, Listing, Statement

if TYPE_CHECKING:
    import pandas as pd

    from mflc.runtime.data.study import Study

Spec: TypeAlias = str | os.PathLike[str] | Source  # a str is MFL text
Data: TypeAlias = "str | os.PathLike[str] | pd.DataFrame"

MAX_CANDIDATES = 10_000

_NOT_LENT = ("DATA", "INIT", "FIX", "REFERENCE", "LET", "EXCLUDE", "SEARCH", "STRATEGY")  # as statements
_DATA_ENDINGS = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".xpt", ".sas7bdat", ".parquet", ".datainfo")
_DATA_RULES = frozenset(("DATA", "READ", "COLUMN", "DERIVE", "FILTER", "BLQ", "INCLUDE"))


@dataclass(frozen=True)
class Loaded:
    space: Space
    diagnostics: tuple[Diagnostic, ...]
    includes: Mapping[str, Span | None]
    data: Path | pd.DataFrame | None = None
    study: Study | None = None


def source_of(spec: Spec) -> Source:
    if isinstance(spec, Source):
        return spec
    if not isinstance(spec, str):
        path = Path(spec)
        if path.suffix.lower() in _DATA_ENDINGS:
            refuse("not-a-spec", f"{path} is named like a dataset, not a spec", None, f"pass it as --data {path}")
        if os.path.isfile(final := path / "final.mfl"):
            refuse("not-a-spec", f"{path} is a run folder, not a spec", None, f"its model is {final}")
        return read_source(path)
    if spec.lower().endswith(".mfl") and "(" not in spec and "#" not in spec:
        refuse("syntax", f"a str is read as MFL text, and {spec} looks like a path", None, "pass a pathlib.Path")
    return Source(spec)


def load(
    spec: Spec,
    data: Data | None = None,
    *,
    route: str | None = None,
    algorithm: str | None = None,
    read_data: bool = False,
    need_data: bool = True,
    need_dv: bool = True,
    fitting: bool = False,
    start: Spec | None = None,
    strategy: str | Sequence[str] | None = None,
) -> Loaded:
    """Unless `fitting`, what cannot be run is only a warning. `start` is one model, to stand for the start model."""
    parsed = parse_spec(source_of(spec))
    if strategy:
        names = strategy.split(",") if isinstance(strategy, str) else strategy
        listing = Listing(tuple(Name(name.strip().upper()) for name in names))
        order = bind(Statement(Name("STRATEGY"), False, (Argument(None, listing),)))
        parsed = replace(parsed, clauses=(*(c for c in parsed.clauses if c.keyword != "STRATEGY"), order))
    given = None if start is None else _start_space(start, route or _stated_route(parsed))
    if given:
        own = {clause.keyword for clause in parsed.clauses} & {"ROUTE", "BLQ", "ESTIMATION"}
        lent = tuple(c for c in given.clauses if c.keyword not in (*FEATURES, *_NOT_LENT, *own))
        parsed, route = replace(parsed, clauses=(*lent, *parsed.clauses)), given.route
    route = route and one_of(*ROUTES)(Name(route.upper()))
    algorithm = algorithm and one_of(*ALGORITHMS["STRUCTURE"])(Name(algorithm.upper().replace("-", "_")))
    space, found = read_space(
        parsed, cast("Route | None", route), algorithm, given.structures[0].extension if given else None
    )
    if given:
        space = replace(space.starting_from(given.model()), data=space.data or given.data)
    found += _strictness_faults(space)
    # A fault found so far may have left a statement out, as an unreadable one does.
    broken = {*parsed.broken, *(("",) if any(d.severity == "error" for d in found) else ())}
    broken.update("PARAMETER" for d in found if d.code in ("cycle", "too-large"))
    if "" in broken and any(c.keyword == "DEFINE" for c in space.clauses):
        broken.add("DEFINE")  # a faulty form is left out, though statements name it
    dataset = space.data if data is None else Path(data) if isinstance(data, str | os.PathLike) else data
    whole = fitting or route or dataset is not None or any(c.keyword == "ROUTE" for c in space.clauses)
    found += [d if whole or d.code != MISMATCH else replace(d, severity="warning") for d in check_space(space, broken)]
    found += [d if fitting else replace(d, severity="warning") for d in unsupported(space)]

    study = None
    if fitting and not broken:
        found += _route_faults(space)
    if read_data and dataset is not None and not broken & _DATA_RULES:
        from mflc.runtime.data.dataset import read_study

        try:
            study = read_study(dataset, space.shared.data, need_dv=need_dv)
            found += [*study.warnings, *check_columns(space, study.columns, broken)]
            space = with_columns(space, study, found)
        except MflError as error:
            found += error.diagnostics
    elif fitting and need_data and dataset is None and "DATA" not in broken:
        found.append(Diagnostic("no-data", "there is no dataset", None, 'add DATA("file.csv"), or pass --data'))
    return Loaded(space, in_order(found), parsed.includes, dataset, study)


def not_one_model(space: Space) -> None:
    """Refuses a space that leaves something open."""
    if space.steps:
        categories = [f.category for f in space.features if f.category in (*STRUCTURAL, *FAMILIES)]
        several = (f.span for f in space.features if categories.count(f.category) > 1)
        span = next(several, None) if len(space) > 1 else space.open_steps[space.steps[0]].span
        what = f"describes {len(space)}" if len(space) > 1 else f"leaves {' and '.join(space.steps)} open"
        hint = "state one option in each category, without ?, or search them with mflc run"
        refuse("not-one-model", f"this takes one model, and the spec {what}", span, hint)


def _stated_route(parsed: Parsed) -> str | None:
    return next((clause.values[0] for clause in parsed.clauses if clause.keyword == "ROUTE"), None)


def _start_space(start: Spec, route: str | None) -> Space:
    loaded = load(start, route=route, fitting=True, need_data=False)
    raise_errors(loaded.diagnostics)
    not_one_model(loaded.space)
    return loaded.space


def _strictness_faults(space: Space) -> list[Diagnostic]:
    faults: list[Diagnostic] = []
    for clause in (clause for clause in space.clauses if clause.keyword == "SEARCH"):
        if isinstance(text := clause.option("STRICTNESS"), Text):
            try:
                strictness.read(text.value)
            except MflError as error:
                faults += (replace(d, span=text.span) for d in error.diagnostics)
    return faults


def with_columns(space: Space, study: Study, found: list[Diagnostic]) -> Space:
    """An optional effect's @CONTINUOUS or @CATEGORICAL, where no LET defines it, stands for the data's covariates."""
    space = _with_units(space, study, found)
    symbolic = [f for f in space.features if f.category == "COVARIATE" and f.optional and f.arguments[1][0] == "@"]
    if not symbolic:
        return space
    from mflc.runtime.automatic import covariate_columns

    rules = space.shared.data
    forms = covariate_columns(study, {column for _, column in rules.roles}).forms
    features = [f for f in space.features if f not in symbolic]
    for feature in symbolic:
        parameter, symbol, form, operator = feature.arguments
        kind = {"@CATEGORICAL": True, "@CONTINUOUS": False}.get(symbol, form in CATEGORICAL)
        names = [name for name, usual in forms.items() if (usual == "CAT") == kind]
        features += (
            replace(feature, arguments=(parameter, name, form, operator))
            for name in names
            if form != "POW" or forms[name] == "POW"
        )
        message, hint = f"{symbol} is taken to be {', '.join(names) or 'empty'}", f"LET({symbol[1:]}, [...]) sets it"
        found.append(Diagnostic("automatic-columns", message, feature.place(1), hint, "warning"))
    return replace(space, features=settle(features))


def _with_units(space: Space, study: Study, found: list[Diagnostic]) -> Space:
    """A .datainfo's units of dose and concentration stand for a UNITS statement that gives neither."""
    rules, given = space.shared.data, study.reading.units
    if len(given) < 2 or not given.keys().isdisjoint(dict(rules.units)):
        return space
    stated = f"the .datainfo gives AMT in {given['AMT']} and DV in {given['DV']}"
    try:
        if (scale := units.scale(given["AMT"], given["DV"], None)) == 1:
            return space
        rules = replace(rules, units=tuple(sorted((*rules.units, *given.items()))), scale=scale)
        stated += ", so the prediction is scaled to make volumes litres"
    except MflError:
        stated += ", which mflc cannot convert, so volumes need not be litres"
    found.append(Diagnostic("data-units", stated, None, "UNITS(AMT = ..., DV = ...) overrides it", "warning"))
    return replace(space, shared=replace(space.shared, data=rules))


def _route_faults(space: Space) -> tuple[Diagnostic, ...]:
    try:
        stepwise = len(space) > 1 and space.strategy != ("JOINT",)
        if stepwise and (total := sum(c.replicates for c in space.plan)) > MAX_CANDIDATES:
            message = (
                f"{total:,} candidates, counting each path to a structure, are past the limit of {MAX_CANDIDATES:,}"
            )
            refuse("too-large", message, None, "offer fewer options, or search in two runs")
    except MflError as error:
        return error.diagnostics
    return ()


def against_data(
    models: list[Model], study: Study, *, scoring: bool = True
) -> tuple[list[Diagnostic], dict[Model, MflError]]:
    """The warnings, and the models that do not suit the data. Raises if none does."""
    from mflc.runtime.fitting.binding import check_model

    found = {model: check_model(model, study, scoring=scoring) for model in models}
    unfit = {model: MflError(ds) for model, ds in found.items() if any(d.severity == "error" for d in ds)}
    everything = list(in_order(d for ds in found.values() for d in ds))
    if len(unfit) == len(found):
        raise_errors(everything)
    note = "some candidates cannot be fitted: "
    return [
        replace(d, message=note + d.message, severity="warning") if d.severity == "error" else d for d in everything
    ], unfit
