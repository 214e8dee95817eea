"""From what a caller passes to a checked space and its study. Faults are gathered, to be reported together."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, cast

from mflc.compiler import strictness, units
from mflc.compiler.covariates import CATEGORICAL
from mflc.compiler.features import settle
from mflc.compiler.model import Model, Route
from mflc.compiler.options import ALGORITHMS
from mflc.compiler.reading.checks import MISMATCH, check_columns, check_space, unsupported
from mflc.compiler.reading.spec import parse_spec, read_space
from mflc.compiler.space import Space
from mflc.grammar.arguments import one_of, refuse
from mflc.grammar.diagnostic import Diagnostic, MflError, in_order, raise_errors
from mflc.grammar.formula import Name, Text
from mflc.grammar.sources import Parsed, Source, read_source
from mflc.grammar.statements import FAMILIES, FEATURES, ROUTES, STRUCTURAL, bind
from mflc.grammar.tree import Argument, Listing, Statement
from mflc.inputs.arguments import wrong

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
class Request:
    """A spec, and what overrides its statements."""

    spec: Source
    data: Data | None = None
    route: str | None = None
    algorithm: str | None = None
    strategy: str | None = None  # a name, or steps with commas between them
    start: Source | None = None  # one model, to stand for the start model
    written: str | None = None  # the spec's text, if mflc wrote it


@dataclass(frozen=True)
class Checked:
    space: Space
    diagnostics: tuple[Diagnostic, ...]
    broken: frozenset[str]  # the keywords of statements that a fault has left out; "" for any
    data: Path | pd.DataFrame | None
    study: Study | None = None

    def warnings(self) -> tuple[Diagnostic, ...]:
        """Raises all diagnostics if one is an error."""
        return raise_errors(self.diagnostics)


def dataset_of(data: Data) -> Path | pd.DataFrame:
    return Path(data) if isinstance(data, str | os.PathLike) else data


def source_of(spec: Spec) -> Source:
    if isinstance(spec, Source):
        return spec
    if not isinstance(spec, str | os.PathLike):
        wrong("a spec", "MFL text or a pathlib.Path", spec)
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


def read_spec(
    spec: Spec,
    data: Data | None = None,
    *,
    route: str | None = None,
    algorithm: str | None = None,
    fitting: bool = False,
) -> Checked:
    request = Request(source_of(spec), data, route, algorithm)
    return check_spec(parse_spec(request.spec), request, fitting=fitting)


def check_spec(parsed: Parsed, request: Request, *, fitting: bool = False) -> Checked:
    """Unless `fitting`, what cannot be run is only a warning."""
    space, found = _space_of(parsed, request)
    found += _strictness_faults(space)
    # A fault found so far may have left a statement out, as an unreadable one does.
    broken = {*parsed.broken, *(("",) if any(d.severity == "error" for d in found) else ())}
    broken.update("PARAMETER" for d in found if d.code in ("cycle", "too-large"))
    if "" in broken and any(c.keyword == "DEFINE" for c in space.clauses):
        broken.add("DEFINE")  # a faulty form is left out, though statements name it
    data = space.data if request.data is None else dataset_of(request.data)
    whole = fitting or request.route or data is not None or any(c.keyword == "ROUTE" for c in space.clauses)
    found += [d if whole or d.code != MISMATCH else replace(d, severity="warning") for d in check_space(space, broken)]
    found += [d if fitting else replace(d, severity="warning") for d in unsupported(space)]
    if fitting and not broken:
        found += _route_faults(space)
    return Checked(space, in_order(found), frozenset(broken), data)


def read_data(checked: Checked, *, need_dv: bool = True, required: bool = True) -> Checked:
    """With its study, unless a statement that reading needs is at fault."""
    space, found, study = checked.space, list(checked.diagnostics), None
    if checked.data is not None and not checked.broken & _DATA_RULES:
        from mflc.runtime.data.dataset import read_study

        try:
            study = read_study(checked.data, space.shared.data, need_dv=need_dv)
            found += [*study.warnings, *check_columns(space, study.columns, checked.broken)]
            space = with_columns(space, study, found)
        except MflError as error:
            found += error.diagnostics
    elif required and checked.data is None and "DATA" not in checked.broken:
        found.append(Diagnostic("no-data", "there is no dataset", None, 'add DATA("file.csv"), or pass --data'))
    return replace(checked, space=space, diagnostics=in_order(found), study=study)


def _space_of(parsed: Parsed, request: Request) -> tuple[Space, list[Diagnostic]]:
    if request.strategy:
        listing = Listing(tuple(Name(name.strip().upper()) for name in request.strategy.split(",")))
        order = bind(Statement(Name("STRATEGY"), False, (Argument(None, listing),)))
        parsed = replace(parsed, clauses=(*(c for c in parsed.clauses if c.keyword != "STRATEGY"), order))
    named = request.algorithm and Name(request.algorithm.upper().replace("-", "_"))
    algorithm = one_of(*ALGORITHMS["STRUCTURE"])(named) if named else None
    route = request.route and one_of(*ROUTES)(Name(request.route.upper()))
    if request.start is None:
        return read_space(parsed, cast("Route | None", route), algorithm)
    stated = next((clause.values[0] for clause in parsed.clauses if clause.keyword == "ROUTE"), None)
    start = read_spec(request.start, route=route or stated, fitting=True)
    start.warnings()
    model = only_model(start.space)
    own = {clause.keyword for clause in parsed.clauses} & {"ROUTE", "BLQ", "ESTIMATION"}
    lent = tuple(c for c in start.space.clauses if c.keyword not in (*FEATURES, *_NOT_LENT, *own))
    parsed = replace(parsed, clauses=(*lent, *parsed.clauses))
    space, found = read_space(parsed, start.space.route, algorithm, start.space.structures[0].extension)
    return replace(space.starting_from(model), data=space.data or start.space.data), found


def only_model(space: Space) -> Model:
    """Refuses a space that leaves something open."""
    if space.steps:
        categories = [f.category for f in space.features if f.category in (*STRUCTURAL, *FAMILIES)]
        several = (f.span for f in space.features if categories.count(f.category) > 1)
        span = next(several, None) if len(space) > 1 else space.open_steps[space.steps[0]].span
        what = f"describes {len(space)}" if len(space) > 1 else f"leaves {' and '.join(space.steps)} open"
        hint = "state one option in each category, without ?, or search them with mflc run"
        refuse("not-one-model", f"this takes one model, and the spec {what}", span, hint)
    return space.model()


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
