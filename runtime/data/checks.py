"""What can be wrong in a dataset's cells, in its IDs and times, and in its records as a whole."""

import re
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mflc.compiler.model import DataRules
from mflc.runtime.arrays import Floats, Integers, Mask
from mflc.runtime.data.blq import marked_blq
from mflc.runtime.data.clock import CLOCKED
from mflc.runtime.data.columns import (
    BLQ_FLAGS,
    EVENT_COLUMNS,
    event_ids,
    is_typed_blq,
    zero_filled,
)
from mflc.runtime.data.dialects import STATE_IT
from mflc.runtime.data.study import Delivery, SteadyState
from mflc.runtime.data.table import Table

_CODES = {"EVID": (0, 1, 2, 3, 4), "MDV": (0, 1, 100, 101), "SS": (0, 1, 2, 3)}
_PERIODS = ("OCC", "OCCASION", "PERIOD", "PER", "VISIT", "DAY")
_WHOLE = re.compile(r"(\d+)[.,]0+")
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|mean|median|average|min|max|sd)\W*", re.I)
_LARGEST = 1e100  # its square is finite
MAX_CMT = 10_000
_MAX_PAIRS = 5_000_000  # of a repeated dose and a sample, in the search for a warning
_RXODE2_EVENTS = (
    "of nlmixr2's own codes, those of a bolus (101, 110, 201...) are read; write an infusion as EVID 1 with AMT and DUR"
)


def check_cells(table: Table) -> Mask:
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
        wrong, rule = (values < 0) | (values % 1 != 0) | (values > MAX_CMT), f"a whole number from 0 to {MAX_CMT}"
    else:
        return bad
    advice = _RXODE2_EVENTS if name == "EVID" else None
    table.fault(wrong, "data-bad-value", lambda row: f"{name} is {column.cell(row)}, but must be {rule}", advice)
    return bad | wrong


def check_subjects(table: Table) -> tuple[NDArray[np.object_], Mask]:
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


def check_times(table: Table, time: Floats, segment: Integers) -> None:
    table.fault(
        np.append(False, (time[1:] < time[:-1]) & (np.diff(segment) == 0)),
        "data-time-order",
        lambda row: f"TIME falls from {time[row - 1]:g} to {time[row]:g} within a subject",
        "sort the subject's rows; a new period starts with EVID 3 or 4, or under READ(dialect = MONOLIX) with a new "
        "OCC; clock times past midnight need a DATE",
    )


def check_design(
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
    if sound and dose.any():
        _check_runs(table, records, ids, first, rules)


def _check_runs(table: Table, records: NDArray[Any], ids: NDArray[np.object_], first: Mask, rules: DataRules) -> None:
    """A subject is a run of adjacent rows. One without doses, or with an ID that was used before, may be a slip."""
    dose, scored = records["delivery"] != Delivery.NONE, records["scored"]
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


def warn_about_repeats(table: Table, records: NDArray[Any], segment: Integers) -> None:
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
