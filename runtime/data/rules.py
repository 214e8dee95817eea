"""A spec's roles, derived columns and filters, applied to a table."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from difflib import get_close_matches

import numpy as np

from mflc.compiler.model import DataRules
from mflc.grammar.formula import Formula
from mflc.runtime.arrays import Mask
from mflc.runtime.data.clock import Clock
from mflc.runtime.data.columns import (
    EVENT_COLUMNS,
    zero_filled,
)
from mflc.runtime.data.formulas import derive, evaluate, report_undecided
from mflc.runtime.data.table import Table, column_name

_MISSING_CODE = -99
_OTHER_CODES = (-999, -9999)  # missing only in a column without other negative numbers
_EXCLUSIONS = ("IGNORE", "IGNORED", "IGNORED_LINE", "EXCLUDE", "EXCLUDED", "EXCL")
_TIME_UNIT = re.compile(r"[(\[]?(s|sec|second|min|minute|h|hr|hour|d|day|wk|week|hh:mm)s?[)\]]?", re.I)
_USUAL_NAMES = {
    "ID": ("SUBJECT", "SUBJ", "SUBJID", "USUBJID", "PATIENT", "PAT"),
    "TIME": ("T", "HOURS", "HOUR", "HR", "TAFD", "TSFD"),
    "AMT": ("DOSE", "AMOUNT"),
    "DV": ("CONC", "CONCENTRATION", "Y", "OBS", "OBSERVATION", "CP", "LNDV"),
}


def expected_names(rules: DataRules) -> set[str]:
    usual = (name for names in _USUAL_NAMES.values() for name in names)
    return {*EVENT_COLUMNS, "DV", *usual, *(column_name(column) for _, column in rules.roles)}


def formula_names(rules: DataRules) -> set[str]:
    """The columns that a FILTER or a DERIVE reads."""
    return {name for formula in (*rules.filters, *dict(rules.derived).values()) for name in formula.names()}


def apply_rules(table: Table, rules: DataRules, required: tuple[str, ...]) -> None:
    """Leaves the rows that pass the filters, with each role and derived column under its name."""
    roles = {role: column_name(column) for role, column in rules.roles}
    _check_names(table, rules, roles, required)
    _blank_codes(table, {roles.get(name, name) for name in ("ID", "TIME")})
    table.columns |= {role: table.columns[name] for role, name in roles.items() if name in table.columns}
    clock = None
    if "ID" in table.columns and "TIME" in table.columns:
        if len(table.lines) and _TIME_UNIT.fullmatch(table.columns["TIME"].cell(0)):
            table.keep(np.arange(len(table.lines)) > 0, "units, which are not read")
        ids, resets = table.columns["ID"].codes, np.isin(zero_filled(table, "EVID"), (3, 4))
        clock = Clock(table, ids if rules.sorted else np.cumsum(np.diff(ids, prepend=-1) != 0), resets)
        clock.convert(dict(rules.units).get("TIME", "h"), derived="TIME" in dict(rules.derived))

    # Text in arithmetic is a fault only in a row that the filters keep.
    misused: list[tuple[Mask, Formula]] = []
    for name, formula in rules.derived:
        column, unread = derive(table, formula)
        misused.append((unread, formula))
        table.columns |= dict.fromkeys([name, *(role for role in roles if roles[role] == name)], column)
    verdicts = [evaluate(formula, table) for formula in rules.filters]
    kept = np.ones(len(table.lines), bool)
    for verdict in verdicts:
        kept &= verdict != 0
    if clock:
        clock.report(kept)
    for rows, formula in misused:
        report_undecided(table, rows & kept, formula, "DERIVE")
    for verdict, formula in zip(verdicts, rules.filters, strict=True):
        report_undecided(table, np.isnan(verdict) & kept, formula, "FILTER")
    if len(kept) and not kept.any():
        table.report("data-empty", "no row passes " + " and ".join(f"FILTER({f})" for f in rules.filters))
        table.stop_on_errors()
    for formula in rules.filters:
        table.keep(verdicts[0] != 0, f"left out by FILTER({formula})")
        verdicts = [verdict[verdicts[0] != 0] for verdict in verdicts[1:]]
    _check_exclusions(table, rules)
    if "TIME" not in dict(rules.derived):
        time = table.columns["TIME"].values
        table.fault(
            (time == _MISSING_CODE) & (time[time < 0] == _MISSING_CODE).all(),
            "data-missing-value",
            "TIME is -99, which may be a time or the code for a missing one",
            "every row needs its TIME; DERIVE(TIME = TIME) says that -99 is one",
        )


def _blank_codes(table: Table, spared: Collection[str]) -> None:
    for name in (name for name in table.columns if name not in spared):
        values = table.columns[name].values
        coded, other = values == _MISSING_CODE, np.isin(values, _OTHER_CODES)
        if other.any() and (coded | other)[values < 0].all():
            table.notes.append(f"{values[other.argmax()]:g} in {name} is a missing value")
            coded |= other
        if coded.any():
            table.columns[name] = replace(table.columns[name], values=np.where(coded, np.nan, values))


def _check_exclusions(table: Table, rules: DataRules) -> None:
    """A flag that a control stream or a Monolix project would act on."""
    used = {*formula_names(rules), *dict(rules.roles).values()}
    for name in (n for n in _EXCLUSIONS if n in table.columns and n not in used):
        message = f"{name} marks this row, which is used all the same"
        table.warn(
            zero_filled(table, name) != 0, "data-marked", message, f'FILTER({name} == "." OR {name} == 0) drops it'
        )


def _check_names(table: Table, rules: DataRules, roles: Mapping[str, str], required: tuple[str, ...]) -> None:
    known = {*table.columns, *(role for role, name in roles.items() if name in table.columns)}
    absent: dict[str, str] = {}
    for name, formula in rules.derived:
        absent |= {n: f"DERIVE({name} = {formula})" for n in formula.names() if n not in {*known, "EVID", "MDV"}}
        known |= {name, *(role for role in roles if roles[role] == name)}
    absent |= {n: f"COLUMN({r} = {n})" for r, n in roles.items() if n not in known and (r != "DV" or r in required)}
    known |= set(roles)
    for formula in rules.filters:
        absent |= {n: f"FILTER({formula})" for n in formula.names() if n not in {*known, "EVID", "MDV"}}
    absent |= {name: "" for name in required if name not in known}
    for name, use in absent.items():
        others = [n for n in table.columns if use or n not in (*EVENT_COLUMNS, "DV")]
        close = [n for n in _USUAL_NAMES.get(name, ()) if n in others] or get_close_matches(name, others, 1)
        hint = f"the columns are {', '.join(table.columns)}"
        if not use:
            hint = f"COLUMN({name} = {close[0] if close else 'name'}) gives another column this role; {hint}"
        hint = f"did you mean {close[0]}? {hint}" if close else hint
        table.report("data-missing-column", f"there is no column {name}" + (use and f", which {use} needs"), hint)
    if absent:
        table.stop_on_errors()
