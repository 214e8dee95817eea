"""Reads a dataset of event records, with NONMEM's meanings, into a Study."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mflc.compiler.model import DataRules
from mflc.runtime.arrays import Floats, Integers, Mask
from mflc.runtime.data.blq import apply_blq, marked_blq, restore_blq
from mflc.runtime.data.clock import CLOCKED
from mflc.runtime.data.columns import (
    BLQ_FLAGS,
    EVENT_COLUMNS,
    apply_rules,
    event_ids,
    expected_names,
    export_columns,
    formula_names,
    is_typed_blq,
    zero_filled,
)
from mflc.runtime.data.dialects import MONOLIX_NAMES, STATE_IT, compartments, implied_roles, translate
from mflc.runtime.data.study import RECORD, Delivery, Reading, SteadyState, Study
from mflc.runtime.data.table import COMMENTED, Column, Table, column_name
from mflc.runtime.formats.datainfo import DataInfo, describe, find_datainfo
from mflc.runtime.formats.files import read_file
from mflc.runtime.formats.frames import read_frame

MAX_DOSES = 10_000_000  # with the repeats that ADDL asks for

_CODES = {"EVID": (0, 1, 2, 3, 4), "MDV": (0, 1, 100, 101), "SS": (0, 1, 2, 3)}
_PERIODS = ("OCC", "OCCASION", "PERIOD", "PER", "VISIT", "DAY")
_WHOLE = re.compile(r"(\d+)[.,]0+")
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|mean|median|average|min|max|sd)\W*", re.I)
_LARGEST = 1e100  # its square is finite
_MAX_CMT = 10_000
_MAX_PAIRS = 5_000_000  # of a repeated dose and a sample, in the search for a warning
_SPLIT_ROW = "put the sample on a row of its own: above the dose if it was taken before it, otherwise below"
_RXODE2_EVENTS = (
    "of nlmixr2's own codes, those of a bolus (101, 110, 201...) are read; write an infusion as EVID 1 with AMT and DUR"
)


def read_study(data: str | Path | pd.DataFrame, rules: DataRules, *, need_dv: bool = True) -> Study:
    """Raises one MflError with every fault found. Without `need_dv`, a sample is scored even if it has no DV."""
    table, info = _read_table(data, rules)
    stated = {role: column_name(name) for role, name in rules.roles}
    roles = {r: n for r, n in (info.roles if info else {}).items() if r != n and n not in stated.values()} | stated
    roles |= implied_roles(table, {*roles, *roles.values(), *(n for n, f in rules.derived if n not in f.names())})
    spec, rules = rules, replace(rules, roles=tuple(roles.items()))
    apply_rules(table, rules, ("ID", "TIME", *["AMT"] * rules.dosed, *["DV"] * need_dv))
    _drop_commented(table)
    ragged = any(d.code == "data-ragged" for d in table.diagnostics)  # what seems absent may be in those rows
    if not len(table.lines):
        if not ragged:
            table.report("data-empty", "the dataset has no records")
        table.stop_on_errors()
    translate(table, rules)
    sound = _check_cells(table)
    ids, first = _subjects(table)
    subject = np.cumsum(first) - 1
    evid = event_ids(table)

    records = np.zeros(len(evid), RECORD)
    records["time"] = np.nan_to_num(table.columns["TIME"].values, nan=np.nan, posinf=np.nan, neginf=np.nan)
    records["reset"] = np.isin(evid, (3, 4))
    segment = np.cumsum(first | records["reset"])  # time runs forwards within one
    _check_times(table, records["time"], segment)
    _read_doses(table, records, evid, sound)
    marked = marked_blq(table)
    hidden = _read_samples(table, records, evid, sound, marked, rules, need_dv)
    dropped = hidden | apply_blq(table, records, rules, marked, segment)
    records["scored"] &= ~dropped
    _check_design(table, records, ids, first, rules, need_dv, bool(sound.all()) and not ragged)
    table.stop_on_errors()
    lost = (dropped | marked & (evid == 0)) & ~records["scored"] & ~hidden & (rules.blq in (None, "M1", "M6"))
    restored = restore_blq(table, records, rules, lost) if need_dv and lost.any() else None
    for own in (records,) if restored is None else (records, restored):
        own["dv"] = np.where(own["scored"], np.nan_to_num(own["dv"]), 0)
    _warn_about_repeats(table, records, segment)

    table.columns["EVID"] = Column.of(evid)
    table.columns.setdefault("MDV", Column.of(1.0 - records["scored"]))
    table.keep(~hidden, "MDV is 100 or 101")
    whole = None if restored is None else _study(table, restored, subject, ids, ~hidden)
    table.keep(~dropped[~hidden], f"below the limit of quantification ({rules.blq or 'M1'})")
    study = _study(table, records, subject, ids, ~dropped)
    warnings = tuple(dict.fromkeys(table.diagnostics))
    reading = Reading(roles, table.dropped, tuple(table.notes), table.changing, table.doubts)
    if info:
        units = {r: e.unit for r in ("AMT", "DV") for e in info.entries if e.name == roles.get(r, r) and e.unit}
        changed = spec.log_dv or not {*units, *map(roles.get, units)}.isdisjoint(dict(spec.derived))
        reading = replace(reading, covariates=info.covariates, units={} if changed else units)
    return replace(study, warnings=warnings, reading=reading, whole=whole)


def _study(table: Table, records: NDArray[Any], subject: Integers, ids: NDArray[np.object_], kept: Mask) -> Study:
    """The table holds the kept rows already."""
    starts = np.flatnonzero(np.diff(subject[kept], prepend=-1, append=-1))
    columns, levels = export_columns(table)
    for name in {*EVENT_COLUMNS[2:], *BLQ_FLAGS} & set(columns) - set(levels):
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


def _check_cells(table: Table) -> Mask:
    """Reports cells that cannot be used, and returns the rows without any, so that one slip gives one message."""
    sound = np.ones(len(table.lines), bool)
    for name in table.columns:
        sound &= ~_check_column(table, name)
    return sound


def _check_column(table: Table, name: str) -> Mask:
    column = table.columns[name]
    bad = np.isinf(column.values) & (name != "LIMIT")
    if name not in (*EVENT_COLUMNS, *BLQ_FLAGS, "DV", "LLOQ"):
        table.warn(bad, "data-not-finite", f"{name} is infinite, and is treated as missing")
        return np.zeros(len(bad), bool)
    bad |= (np.abs(column.values) > _LARGEST) & (name != "ID")
    text = column.text & (name not in ("ID", "CMT"))
    if name == "DV":  # a cell that is never scored may hold anything, such as the logarithm of zero
        used = (event_ids(table) == 0) & (zero_filled(table, "MDV") == 0) & ~marked_blq(table)
        bad, text = bad & used, text & used & ~column.map_text(is_typed_blq, bool)
    table.fault(bad, "data-not-finite", f"{name} is infinite, or past the limit of {_LARGEST:g}")
    if text.any():
        hint = "write . for a missing value, and start a row of units or remarks with #"
        if re.fullmatch(r"[+-]?\d+([.,'\s]\d+)+", column.cell(int(text.argmax()))):
            hint = "a comma, point or space in it may separate thousands: save numbers without such separators"
        elif name in ("ADMID", *BLQ_FLAGS):
            hint = f'give it numbers, as in DERIVE({name} = IF({name} == "{column.cell(int(text.argmax()))}", 1, 0))'
        table.fault(text, "data-not-a-number", lambda row: f"{name} '{column.cell(row)}' is not a number", hint)
    bad |= text
    if name in ("ID", "TIME"):
        table.fault(column.missing, "data-missing-value", f"{name} is missing", f"every row needs its {name}")
        return bad | column.missing
    values = zero_filled(table, name)
    if name in _CODES:
        wrong, rule = ~np.isin(values, _CODES[name]), "one of " + ", ".join(map(str, _CODES[name]))
    elif name == "RATE":
        wrong, rule = (values < 0) & ~np.isin(values, (-1, -2)), "0, positive, -1 or -2"
    elif name in ("AMT", "II"):
        wrong, rule = values < 0, "0 or positive"
    elif name == "ADDL":
        wrong, rule = (values < 0) | (values % 1 != 0), "a whole number, 0 or more"
    elif name in ("CMT", "ADMID"):
        wrong, rule = (values < 0) | (values % 1 != 0) | (values > _MAX_CMT), f"a whole number from 0 to {_MAX_CMT}"
    else:
        return bad
    advice = _RXODE2_EVENTS if name == "EVID" else None
    table.fault(wrong, "data-bad-value", lambda row: f"{name} is {column.cell(row)}, but must be {rule}", advice)
    return bad | wrong


def _subjects(table: Table) -> tuple[NDArray[np.object_], Mask]:
    """Each row's ID, and whether the row is the first of its subject."""
    column = table.columns["ID"]
    ids = column.map(str, object)
    keys = column.map(lambda cell: whole[1] if (whole := _WHOLE.fullmatch(cell)) else cell, object)
    first = np.append(True, keys[1:] != keys[:-1])
    alike = column.map(lambda cell: cell.upper(), object)
    same = (alike[1:] == alike[:-1]) | ((column.values[1:] == column.values[:-1]) & (np.abs(column.values[1:]) < 1e15))
    table.fault(
        first & np.append(False, same),
        "data-id",
        lambda row: f"ID {ids[row]} follows {ids[row - 1]}, and may or may not be the same subject",
        "spell one subject's ID alike on all its rows",
    )
    if column.text.any() and not column.text.all():
        table.fault(
            column.map_text(lambda cell: bool(re.fullmatch(r"C\s*\d*", cell)), bool),
            "data-id",
            lambda row: f"'{ids[row]}' among numeric IDs may be a subject or a record commented out for NONMEM",
            "comment a record out with #",
        )
        table.fault(
            column.map_text(lambda cell: bool(_SUMMARY.fullmatch(cell)), bool),
            "data-id",
            lambda row: f"'{ids[row]}' is a summary of the rows above, not a subject",
            "remove the row, or comment it out with #",
        )
    return ids, first


def _check_times(table: Table, time: Floats, segment: Integers) -> None:
    table.fault(
        np.append(False, (time[1:] < time[:-1]) & (np.diff(segment) == 0)),
        "data-time-order",
        lambda row: f"TIME falls from {time[row - 1]:g} to {time[row]:g} within a subject",
        "sort the subject's rows; a new period starts with EVID 3 or 4, or under READ(dialect = MONOLIX) with a new "
        "OCC; clock times past midnight need a DATE",
    )


def _read_doses(table: Table, records: NDArray[Any], evid: Floats, sound: Mask) -> None:
    amount, rate, interval, repeats, steady = (zero_filled(table, n) for n in ("AMT", "RATE", "II", "ADDL", "SS"))
    dose = np.isin(evid, (1, 4)) & sound
    other = ~dose & sound
    table.fault(
        other & (amount != 0),
        "data-dose-on-other-row",
        lambda row: f"AMT is {amount[row]:g}, but EVID {evid[row]:g} is not a dose",
        "a dose has EVID 1 or 4 and a row of its own",
    )
    for name, values in (("RATE", rate), ("ADDL", repeats), ("SS", steady)):
        hint = f"if it is only carried down from the dose, write DERIVE({name} = IF(AMT > 0, {name}, 0))"
        table.fault(
            other & (amount == 0) & (values != 0),
            "data-dose-on-other-row",
            f"{name} is set on a row without a dose",
            hint,
        )

    constant = dose & (amount == 0) & (steady != 0) & (rate > 0) & (interval == 0) & (repeats == 0)
    empty = dose & (amount == 0) & ~constant
    placebo = empty & ("AMT" in table.columns and ~table.columns["AMT"].missing) & (rate == 0) & (steady == 0)
    hint = "only a constant infusion at steady state (SS 1, a positive RATE, II 0) has no amount"
    table.fault(empty & ~placebo, "data-dose", "this dose has no amount", hint)
    table.warn(placebo, "data-zero-dose", "this dose has AMT 0, and gives nothing")
    dose &= ~empty
    for name, values in (("ADDL", repeats), ("SS", steady)):
        message = f"{name} needs the dosing interval in II"
        table.fault(dose & ~constant & (values != 0) & (interval == 0), "data-dose", message)
    if "ADDL" not in table.columns:
        table.warn(dose & (interval > 0) & (steady == 0), "data-interval", "II without ADDL or SS repeats nothing")
    total = np.cumsum(np.where(dose, np.minimum(repeats, MAX_DOSES) + 1, 0))
    over = total > MAX_DOSES
    message = f"with this row's ADDL the dataset has over {MAX_DOSES:,} doses, which is the limit"
    table.fault(over & (np.cumsum(over) == 1), "data-limit", message, "SS = 1 gives the steady state directly")

    records["delivery"] = np.select(
        [~dose, constant, rate > 0, rate == -1, rate == -2],
        [
            Delivery.NONE,
            Delivery.CONSTANT_INFUSION,
            Delivery.INFUSION,
            Delivery.MODELLED_RATE,
            Delivery.MODELLED_DURATION,
        ],
        Delivery.BOLUS,
    )
    records["steady"] = np.select(
        [~dose | (steady == 0), steady == 2], [SteadyState.NO, SteadyState.ADD], SteadyState.REPLACE
    )
    records["amount"] = np.where(dose, amount, 0)
    records["rate"] = np.where(dose & (rate > 0), rate, 0)
    records["interval"] = np.where(dose & ((repeats > 0) | (steady > 0)), interval, 0)
    records["repeats"] = np.where(dose, np.minimum(repeats, MAX_DOSES), 0)
    route = zero_filled(table, "ADMID")
    records["cmt"] = np.where(dose & (route > 0), route, compartments(table)).clip(0, _MAX_CMT)


def _read_samples(
    table: Table, records: NDArray[Any], evid: Floats, sound: Mask, marked: Mask, rules: DataRules, need_dv: bool
) -> Mask:
    """Fills in DV and what is scored, and returns the rows that MDV hides."""
    mdv = zero_filled(table, "MDV")
    dv = table.columns["DV"].values if "DV" in table.columns else np.full(len(evid), np.nan)
    given = {n: ~table.columns[n].missing if n in table.columns else np.zeros(len(evid), bool) for n in ("EVID", "MDV")}

    stray = sound & (evid != 0) & (mdv == 0) & (np.abs(dv) > 0)
    unclear = stray & (given["MDV"] | ~given["EVID"])
    table.fault(
        unclear,
        "data-dose-and-sample",
        lambda row: f"this row is both {'a dose' if evid[row] in (1, 4) else 'an event'} and a sample (DV {dv[row]:g})",
        f"{_SPLIT_ROW}; or without EVID, state READ(sample = BEFORE) or AFTER; MDV = 1 says that DV means nothing here",
    )
    table.warn(stray & ~unclear, "data-dose-and-sample", "DV is not scored on a row whose EVID is not 0", _SPLIT_ROW)
    hidden: Mask = sound & (mdv >= 100)
    message = "MDV 100 and 101 hide a row from estimation, which would lose this dose or reset"
    table.fault(hidden & np.isin(evid, (1, 3, 4)), "data-bad-value", message, "give it MDV = 1, or remove the row")
    table.warn(hidden, "data-hidden", "a row with MDV 100 or 101 is not used")

    sample = sound & (evid == 0) & (mdv == 0)
    absent = sample & np.isnan(dv) & ~marked & need_dv
    table.warn(absent, "data-missing-dv", "DV is missing, so this sample is not scored")
    records["scored"] = sample & ~absent
    with np.errstate(over="ignore"):
        records["dv"] = np.exp(dv) if rules.log_dv else dv
    measured = records["scored"] & ~marked
    table.fault(measured & np.isinf(records["dv"]), "data-not-finite", "DV is too large to be a logarithm")
    return hidden


def _check_design(
    table: Table,
    records: NDArray[Any],
    ids: NDArray[np.object_],
    first: Mask,
    rules: DataRules,
    fitted: bool,
    sound: bool,
) -> None:
    dose, scored = records["delivery"] != Delivery.NONE, records["scored"]
    filtered = " after its filters" if rules.filters else ""
    if sound and rules.dosed and not dose.any():
        hint = "a dose is a row with a positive AMT" + (
            "; EVID != 0 OR ... in a FILTER keeps the doses" if filtered else ""
        )
        table.report("data-no-doses", f"the dataset has no doses{filtered}", hint)
    if sound and not scored.any():
        hint = "an observation is a row with a DV, no dose, and neither EVID nor MDV set"
        table.report("data-no-observations", f"the dataset has no observations{filtered}", hint)
    elif sound and fitted and not records["dv"][scored].any():
        table.report("data-no-observations", "every observation is zero, so there is nothing to fit")
    table.warn(
        scored & (records["dv"] < 0) & fitted,
        "data-negative-dv",
        lambda row: f"DV is negative ({records['dv'][row]:g})",
        "if DV holds logarithms, say so with COLUMN(LOG_DV = DV)",
    )
    if not (sound and dose.any()):
        return
    starts = np.flatnonzero(first)
    undosed, returns, split = np.zeros((3, len(first)), bool)
    undosed[starts] = np.logical_or.reduceat(scored, starts) & ~np.logical_or.reduceat(dose, starts)
    runs = pd.Index(ids[starts])
    returns[starts], split[starts] = runs.duplicated(), runs.duplicated(keep=False)
    table.fault(
        undosed & split,
        "data-split-subject",
        lambda row: f"the rows of ID {ids[row]} are not together, and those that start here have samples but no dose",
        "a subject is a run of adjacent rows: sort by ID, then by time, or state READ(dialect = MONOLIX) or NLMIXR2",
    )
    doubtful = table.foreign or (returns.any() and _may_go_on(table, records, starts, runs))
    (table.fault if doubtful else table.warn)(
        returns & ~(undosed & split) & (rules.dialect is None),
        "data-id-returns",
        lambda row: f"ID {ids[row]} was used earlier: to NONMEM this is a new subject, and to Monolix the same one",
        f"sort by ID, then by time; or {STATE_IT}" if doubtful else f"{STATE_IT}; NONMEM's hold otherwise",
    )
    table.warn(undosed, "data-undosed", lambda row: f"subject {ids[row]} has observations but no dose")


def _may_go_on(table: Table, records: NDArray[Any], starts: Integers, ids: "pd.Index[Any]") -> bool:
    """Whether an ID's later rows look like more of one subject, as in a file that was sorted by time or by period."""
    time, names = records["time"], ids.to_numpy()

    def earlier(values: Floats) -> Floats:
        return np.asarray(pd.Series(values).groupby(names).shift(), np.float64)

    later = (time[starts] >= earlier(np.maximum.reduceat(time, starts))) & (time[starts] > earlier(time[starts]))
    unsampled = ids.duplicated(keep=False) & ~np.logical_or.reduceat(records["scored"], starts)
    periods = [table.columns[name].codes[starts].astype(float) for name in _PERIODS if name in table.columns]
    moved = any((np.abs(codes - earlier(codes)) > 0).any() for codes in periods)
    return moved or CLOCKED in table.notes or bool((later | unsampled).any())  # a clock starts anew with each run


def _warn_about_repeats(table: Table, records: NDArray[Any], segment: Integers) -> None:
    twice = (records[1:] == records[:-1]) & (np.diff(segment) == 0) & (records["amount"][1:] > 0)
    twice &= records["steady"][1:] != SteadyState.REPLACE
    table.warn(np.append(False, twice), "data-duplicate-dose", "this dose is the same as the one above, and adds to it")
    doses, samples = np.flatnonzero(records["repeats"]), np.flatnonzero(records["scored"])
    time, interval = records["time"], records["interval"]
    order = segment + 1j * time  # complex numbers sort by the real part first
    low = np.searchsorted(order[samples], order[doses], "right")
    last = order[doses] + 1j * (records["repeats"][doses] + 0.5) * interval[doses]
    lengths = np.searchsorted(order[samples], last) - low
    lengths[np.cumsum(lengths) > _MAX_PAIRS] = 0
    sample = samples[np.arange(lengths.sum()) + np.repeat(low - np.cumsum(lengths) + lengths, lengths)]
    dose = np.repeat(doses, lengths)
    periods = (time[sample] - time[dose]) / interval[dose]
    hit = np.zeros(len(records), bool)
    hit[sample[(np.abs(periods - periods.round()) < 1e-9) & (periods > 0.5)]] = True
    table.warn(
        hit,
        "data-repeat-at-sample",
        "a repeated dose (ADDL) falls exactly on this sample, and is given before it",
        "if the sample is a trough, make its time a little earlier",
    )
