"""Reads a dataset of event records, with NONMEM's meanings, into a Study."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mflc.compiler.model import DataRules
from mflc.runtime.arrays import Integers, Mask
from mflc.runtime.data.blq import apply_blq, marked_blq, restore_blq
from mflc.runtime.data.checks import check_cells, check_design, check_subjects, check_times, warn_about_repeats
from mflc.runtime.data.columns import (
    BLQ_FLAGS,
    EVENT_COLUMNS,
    ZERO_IF_EMPTY,
    event_ids,
    export_columns,
)
from mflc.runtime.data.dialects import MONOLIX_NAMES, implied_roles, translate
from mflc.runtime.data.events import read_doses, read_samples
from mflc.runtime.data.rules import apply_rules, expected_names, formula_names
from mflc.runtime.data.study import RECORD, Reading, Study
from mflc.runtime.data.table import COMMENTED, Column, Table, column_name
from mflc.runtime.formats.datainfo import DataInfo, describe, find_datainfo
from mflc.runtime.formats.files import read_file
from mflc.runtime.formats.frames import read_frame


def read_study(data: str | Path | pd.DataFrame, rules: DataRules, *, need_dv: bool = True) -> Study:
    """Raises one MflError with every fault found. Without `need_dv`, a sample is scored even if it has no DV."""
    table, info = _read_table(data, rules)
    rules = replace(rules, roles=tuple(_roles(table, info, rules).items()))
    apply_rules(table, rules, ("ID", "TIME", *["AMT"] * rules.dosed, *["DV"] * need_dv))
    _drop_commented(table)
    ragged = any(d.code == "data-ragged" for d in table.diagnostics)  # what seems absent may be in those rows
    if not len(table.lines):
        if not ragged:
            table.report("data-empty", "the dataset has no records")
        table.stop_on_errors()
    translate(table, rules)
    sound = check_cells(table)
    ids, first = check_subjects(table)
    subject = np.cumsum(first) - 1
    evid = event_ids(table)

    records = np.zeros(len(evid), RECORD)
    records["time"] = np.nan_to_num(table.columns["TIME"].values, nan=np.nan, posinf=np.nan, neginf=np.nan)
    records["reset"] = np.isin(evid, (3, 4))
    segment = np.cumsum(first | records["reset"])  # time runs forwards within one
    check_times(table, records["time"], segment)
    read_doses(table, records, evid, sound)
    marked = marked_blq(table)
    hidden = read_samples(table, records, evid, sound, marked, rules, need_dv)
    dropped = hidden | apply_blq(table, records, rules, marked, segment)
    records["scored"] &= ~dropped
    check_design(table, records, ids, first, rules, need_dv, bool(sound.all()) and not ragged)
    table.stop_on_errors()
    lost = (dropped | marked & (evid == 0)) & ~records["scored"] & ~hidden & (rules.blq in (None, "M1", "M6"))
    restored = restore_blq(table, records, rules, lost) if need_dv and lost.any() else None
    for own in (records,) if restored is None else (records, restored):
        own["dv"] = np.where(own["scored"], np.nan_to_num(own["dv"]), 0)
    warn_about_repeats(table, records, segment)

    table.columns["EVID"] = Column.of(evid)
    table.columns.setdefault("MDV", Column.of(1.0 - records["scored"]))
    table.keep(~hidden, "MDV is 100 or 101")
    whole = None if restored is None else _study(table, restored, subject, ids, ~hidden)
    table.keep(~dropped[~hidden], f"below the limit of quantification ({rules.blq or 'M1'})")
    study = _study(table, records, subject, ids, ~dropped)
    warnings = tuple(dict.fromkeys(table.diagnostics))
    return replace(study, warnings=warnings, reading=_reading(table, info, rules), whole=whole)


def _roles(table: Table, info: DataInfo | None, rules: DataRules) -> dict[str, str]:
    """Each role's column: by the spec, else by a .datainfo, else by another tool's name for it."""
    stated = {role: column_name(name) for role, name in rules.roles}
    roles = {r: n for r, n in (info.roles if info else {}).items() if r != n and n not in stated.values()} | stated
    derived = (name for name, formula in rules.derived if name not in formula.names())
    return roles | implied_roles(table, {*roles, *roles.values(), *derived})


def _reading(table: Table, info: DataInfo | None, rules: DataRules) -> Reading:
    roles = dict(rules.roles)
    reading = Reading(roles, table.dropped, tuple(table.notes), table.changing, table.doubts)
    if info is None:
        return reading
    units = {r: e.unit for r in ("AMT", "DV") for e in info.entries if e.name == roles.get(r, r) and e.unit}
    changed = rules.log_dv or not {*units, *map(roles.get, units)}.isdisjoint(dict(rules.derived))
    return replace(reading, covariates=info.covariates, units={} if changed else units)


def _study(table: Table, records: NDArray[Any], subject: Integers, ids: NDArray[np.object_], kept: Mask) -> Study:
    """The table holds the kept rows already."""
    starts = np.flatnonzero(np.diff(subject[kept], prepend=-1, append=-1))
    columns, levels = export_columns(table)
    for name in set(ZERO_IF_EMPTY) & set(columns) - set(levels):
        columns[name] = np.nan_to_num(columns[name])
    return Study(table.source, records[kept], starts, tuple(ids[kept][starts[:-1]]), table.lines, columns, levels)


def _read_table(data: str | Path | pd.DataFrame, rules: DataRules) -> tuple[Table, DataInfo | None]:
    if isinstance(data, pd.DataFrame):
        return read_frame(data), None
    expected = expected_names(rules).union(*MONOLIX_NAMES.values())
    if not (info := find_datainfo(Path(data))):
        return read_file(Path(data), expected, (), rules.sheet), None
    table = read_file(info.data, expected.union(info.names), info.names, rules.sheet)
    used = formula_names(rules) - {*EVENT_COLUMNS, *BLQ_FLAGS, "DV"}
    describe(table, info, used | {column_name(name) for _, name in rules.roles})
    return table, info


def _drop_commented(table: Table) -> None:
    """NONMEM's IGNORE=C, for a DataFrame or a C column that is not the first; a file's reader has done the rest."""
    if (flag := table.columns.get("C")) is None:
        return
    struck = flag.map_text(lambda cell: cell.upper() == "C", bool)
    if next(iter(table.columns)) == "C":
        hint = 'write C to leave the row out or . to use it; FILTER(C == ".") leaves out every marked row'
        table.fault(flag.text & ~struck, "data-comment", lambda row: f"the C column holds '{flag.cell(row)}'", hint)
    elif (flag.text & ~struck).any():
        return  # a covariate that happens to be named C
    table.warn(struck, "data-commented", "a record that is commented out is not used")
    table.keep(~struck, COMMENTED)
