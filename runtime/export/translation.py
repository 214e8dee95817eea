"""Joins a model to its data and starting values, and has them written for another tool."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mflc.compiler.covariates import CATEGORICAL, Covariate
from mflc.compiler.export.coding import Coder
from mflc.compiler.export.mrgsolve import Mrgsolve
from mflc.compiler.export.nlmixr2 import Nlmixr2
from mflc.compiler.export.nonmem import Nonmem
from mflc.compiler.export.outline import outline_of
from mflc.compiler.export.program import (
    DATA,
    INPUT,
    MODEL,
    OCCASION,
    Program,
    blocks_of,
    cannot,
    stated_values,
    with_plain_inputs,
)
from mflc.compiler.export.rewriting import compares_text, rewrite, rewrite_statistics
from mflc.compiler.model import Model
from mflc.compiler.outputs import OUTPUT
from mflc.compiler.statistics import OCCASION as OCCASION_COLUMN
from mflc.compiler.statistics import (
    TIME_AFTER_DOSE,
    Statistics,
    columns_used,
    covariate_effects,
    error_cuts,
    statistics_of,
)
from mflc.compiler.system import System, system_of
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic
from mflc.grammar.formula import Formula
from mflc.runtime.arrays import Floats
from mflc.runtime.data.columns import BLQ_FLAGS, EVENT_COLUMNS
from mflc.runtime.data.study import Study
from mflc.runtime.export.differences import (
    blank_samples,
    check_pending_doses,
    check_supported,
    dosing_note,
    method_notes,
)
from mflc.runtime.export.events import Events, is_shaped
from mflc.runtime.fitting.binding import Binding, bind
from mflc.runtime.fitting.coordinates import fixed_names
from mflc.runtime.fitting.covariates import Columns
from mflc.runtime.fitting.observations import observation_columns

CODERS: Mapping[str, tuple[type[Coder], str]] = {
    "nonmem": (Nonmem, "ctl"),
    "nlmixr2": (Nlmixr2, "R"),
    "mrgsolve": (Mrgsolve, "cpp"),
}
_EVENTS = ("ID", "TIME", "DV", "AMT", "RATE", "EVID", "MDV", "CMT")
_FILE_TIME = "file_time"


@dataclass(frozen=True)
class Translation:
    files: dict[str, str]
    key: list[tuple[str, str, str]]  # an exported name, a code in that column or nothing, and what it stands for
    warnings: list[Diagnostic]


def translate(model: Model, study: Study | None, target: str) -> Translation:
    kind, suffix = CODERS[target]
    check_supported(model, kind)
    if study is not None:
        return _with_data(bind(model, study, scoring=kind is not Mrgsolve), kind, f"{MODEL}.{suffix}")
    coder = kind(_without_data(model, kind.TARGET))
    files = {f"{MODEL}.{suffix}": coder.write()}
    return Translation(files, _renamed(coder), [*method_notes(coder), dosing_note(coder.program)])


def _with_data(binding: Binding, kind: type[Coder], file: str) -> Translation:
    model, study = binding.model, binding.study
    system, statistics, known = _formulas(binding)
    events = Events(binding, system, kind.TARGET)
    values, warnings = _values(binding, statistics), list(binding.diagnostics)
    ignored = np.zeros(len(study.records), bool)
    if kind is not Mrgsolve:
        ignored = blank_samples(binding, values, warnings, kind.TARGET)
    table = events.table(ignored)
    if kind is not Nonmem:
        table["TIME"] = events.rising_times(apart=kind is Nlmixr2)

    added, doses = events.input_columns(table["TIME"].to_numpy())
    columns = {name: column[events.record] for name, column in known.items()} | added
    plain = with_plain_inputs(system, doses, kind.TARGET)
    check_pending_doses(events, plain, statistics, columns)
    formulas = (*plain.formulas(), *statistics.parameters.values(), statistics.variance)
    read = {name for formula in formulas for name in formula.names()}.union([OCCASION] * bool(model.iov.etas))
    columns = {name: column for name, column in columns.items() if name in read}
    unread = _unread(events, columns, table["TIME"].to_numpy())
    censored, table = "BLQ" in table, _in_dialect(table, events, kind)

    program = Program(
        model,
        plain,
        statistics,
        values,
        fixed_names(model, statistics),
        tuple(table.columns),
        (*columns, *(f"{name} " for name in unread)),  # one that is not read may have the name of a parameter
        {name: float(np.median(column)) for name, column in columns.items()},
        int(known[OCCASION].max()) if model.iov.etas else 0,
        float(observation_columns(model, study)["lowest"].min()),
        censored,
    )
    coder = kind(program)
    warnings += method_notes(coder)
    text, columns = coder.write(), columns | unread
    labels = dict(zip(columns, map(coder.name, program.columns), strict=True))
    table = pd.concat([table, pd.DataFrame({labels[name]: x for name, x in columns.items()})], axis=1)
    key = _renamed(coder)
    key += [(labels[n], str(k), level) for n in columns for k, level in enumerate(study.levels.get(n, ()))]
    key += [("ID", str(code), name) for code, name in zip(events.ids(), study.ids, strict=True) if str(code) != name]
    missing = "-99" if kind is Nonmem else "NA"
    rows = table.to_csv(index=False, float_format="%.15G", na_rep=missing, lineterminator="\n")
    return Translation({file: text, DATA: rows}, key, warnings)


def _unread(events: Events, read: Iterable[str], times: Floats) -> dict[str, Floats]:
    """The dataset's other columns, and its own times if they had to change."""
    consumed = {*read, *EVENT_COLUMNS, *BLQ_FLAGS, "DV", "LLOQ"}
    columns = {name: x[events.record] for name, x in events.binding.study.columns.items() if name not in consumed}
    if (times != events.records["time"]).any():
        columns[_FILE_TIME] = events.records["time"]
    return columns


def _formulas(binding: Binding) -> tuple[System, Statistics, dict[str, Floats]]:
    """With the data's centres and levels, and a column of 0 and 1 for each comparison with text."""
    model, columns = binding.model, Columns(binding.study)
    categorical = {e.covariate for e in covariate_effects(model) if e.form in CATEGORICAL}
    names = [*columns_used(model), *[TIME_AFTER_DOSE] * (TIME_AFTER_DOSE in binding.columns)]
    references = dict(model.references)
    covariates = {name: columns.add(name, references.get(name), categorical=name in categorical) for name in names}
    if model.other_errors:
        columns.values[OUTPUT] = binding.columns[OUTPUT]
        covariates |= {cut: Covariate(references[cut]) for cut in error_cuts(model).values()}

    def rule(node: Formula) -> Formula:
        return columns.resolve(node) if compares_text(node) else node

    system = system_of(model).rewritten(lambda formula: rewrite(formula, rule))
    statistics = rewrite_statistics(statistics_of(model, covariates), rule)
    if model.iov.etas:  # counted within each subject, as the estimator does
        occasions = pd.Series(columns.values[OCCASION_COLUMN]).groupby(binding.study.design.subject)
        columns.values[OCCASION] = occasions.transform(lambda own: pd.factorize(own)[0] + 1).to_numpy(float)
    return system, statistics, columns.values


def _stated(model: Model, statistics: Statistics) -> tuple[dict[str, float], list[str]]:
    """The values that need no data, and the parameters that are left."""
    values = stated_values(model, statistics)
    needed = (*statistics.thetas, *(name for block in blocks_of(model) for name in block.elements))
    return values, [name for name in needed if name not in values]


def _values(binding: Binding, statistics: Statistics) -> dict[str, float]:
    values, missing = _stated(binding.model, statistics)
    if not missing:
        return values
    from mflc.runtime.fitting.initial import starting_values
    from mflc.runtime.fitting.problem import Problem

    return {name: float(f"{value:.6g}") for name, value in starting_values(Problem(binding)).items()} | values


def _in_dialect(table: pd.DataFrame, events: Events, kind: type[Coder]) -> pd.DataFrame:
    if kind is Nonmem:
        return table
    if kind is Mrgsolve:
        return table.drop(columns=["DV", "MDV", "BLQ", "LLOQ"], errors="ignore")
    if (events.copy & (events.records["steady"] > 0)).any():
        cannot(events.target, "the steady state of a split dose", "use ADDL in place of SS")
    model = events.binding.model
    table = table.assign(CMT=table["CMT"].where(table["EVID"].isin((1, 4))), DV=table["DV"].where(table["MDV"] == 0))
    if "BLQ" in table and model.data.blq == "M4" and model.error.form != "LTBS":
        table["LIMIT"] = np.where(table["BLQ"] == 1, 0, np.nan)
    return table.drop(columns="LLOQ", errors="ignore").rename(columns={"BLQ": "CENS"})


def _without_data(model: Model, target: str) -> Program:
    outline = outline_of(model)
    lacking = [f"the levels of {name}" for name in outline.categories]
    lacking += [f"the reference value of {name}" for name in outline.unknown_centres]
    lacking += ["the number of occasions"] * bool(model.iov.etas) + ["the censored samples"] * bool(model.data.blq)
    lacking += [f"the codes in {name}" for name in outline.covariates if name.startswith("[")]
    lacking += ["the doses, for an input with a density"] * any(map(is_shaped, outline.system.inputs))
    values, missing = _stated(model, outline.statistics)
    if lacking := lacking + [f"a value for {', '.join(missing)}"] * bool(missing):
        hint = "pass the dataset" + ", or state them with INIT" * bool(missing)
        refuse("no-data", f"without data, the export lacks {' and '.join(lacking)}", None, hint)
    system = with_plain_inputs(outline.system, [], target)
    columns = (*outline.covariates, *({INPUT} & set(system.names())))
    references = dict(filter(None, (*model.references, model.allometry)))
    typical = {name: x if isinstance(x := references.get(name, 1.0), int | float) else 1.0 for name in columns}
    fixed = fixed_names(model, outline.statistics)
    return Program(model, system, outline.statistics, values, fixed, _EVENTS, columns, typical)


def _renamed(coder: Coder) -> list[tuple[str, str, str]]:
    """What the spec or the data call otherwise. Names that the export adds are in lower case."""
    names = ((theirs, ours.strip()) for ours, theirs in coder.names.items() if ours not in coder.references)
    return [(theirs, "", ours) for theirs, ours in names if theirs != ours and not ours.islower()]
