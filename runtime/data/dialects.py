"""nlmixr2's and Monolix's conventions as NONMEM's records. Where the tools disagree, READ(dialect = ...) decides."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from mflc.compiler.model import DataRules
from mflc.grammar.diagnostic import Diagnostic
from mflc.runtime.arrays import Floats, Integers, Mask
from mflc.runtime.data.columns import BLQ_FLAGS, EVENT_COLUMNS, event_ids, zero_filled
from mflc.runtime.data.study import BY_DURATION
from mflc.runtime.data.table import Table

MONOLIX_NAMES = {
    "DV": ("Y", "OBSERVATION"),
    "AMT": ("AMOUNT",),
    "DVID": ("YTYPE", "OBSERVATION_ID", "OBSID"),
    "RATE": ("INFUSION_RATE",),
    "SS": ("STEADY_STATE",),
    "II": ("INTERDOSE_INTERVAL",),
    "ADDL": ("ADDITIONAL_DOSES",),
    "EVID": ("EVENT_ID",),
    "MDV": ("IGNORED_OBSERVATION",),
    "CENS": ("CENSORING", "CENSORED"),
}
STATE_IT = "READ(dialect = NONMEM), READ(dialect = MONOLIX) or READ(dialect = NLMIXR2) says whose rules hold"

_ADMINISTRATIONS = ("ADM", "ADMINISTRATION_ID", "ADMINISTRATION")
_DURATIONS = ("TINF", "INFDUR", "INFUSION_DURATION", "DUR", "DURATION")  # the last two may be those of a treatment
_COMPARTMENTS = {"DEPOT": 1, "CENTRAL": 2, "CENTER": 2, "CENTRE": 2, "CENTR": 2, "(DEFAULT)": 0}
_DOSING = ("AMT", "RATE", "II", "ADDL", "SS")
_SAMPLING = ("DV", "MDV", *BLQ_FLAGS)


def implied_roles(table: Table, taken: Collection[str]) -> dict[str, str]:
    """By Monolix's names, where no column has the role. `taken` are the roles and columns that are spoken for."""
    roles = {}
    for role, names in MONOLIX_NAMES.items():
        found = [name for name in names if name in table.columns and name not in taken]
        if found and role not in (*table.columns, *taken):
            roles[role], table.foreign = found[0], True
            if len(found) > 1:
                table.report("data-role", f"{role} may be {' or '.join(found)}", f"write COLUMN({role} = {found[0]})")
    return roles


def translate(table: Table, rules: DataRules) -> None:
    """Leaves records that mean the same by NONMEM's rules."""
    stated = {*dict(rules.derived), *dict(rules.roles)}
    _compound_events(table)
    _administrations(table)
    if "RATE" not in stated:
        _durations(table, rules)
    table.foreign |= "CMT" in table.columns and bool(table.columns["CMT"].text.any())
    if rules.sample:
        shared = _split_shared_rows(table, rules)
        table.notes += [f"a sample at the time of a dose is taken {rules.sample.lower()} it"]
        table.notes += ["a row with both a dose and a sample is two records"] * shared
    if rules.sample or rules.sorted:
        _arrange(table, rules)
    changing = _changing(table, set(dict(rules.roles).values()) - {dict(rules.roles).get("OCC")})
    if rules.sorted:
        _carry_forward(table, changing)
        if rules.blq is None:
            message = "this sample is censored, and the spec does not say how to treat it"
            censored = zero_filled(table, "CENS") == 1
            table.fault(
                censored & (np.cumsum(censored) == 1), "data-blq", message, "BLQ(M3) scores it; BLQ(M1) drops it"
            )
    elif table.foreign and not rules.dialect:
        for name, rows in changing.items():
            message = f"{name} changes here; up to this row NONMEM uses the new value, and Monolix and nlmixr2 the old"
            table.doubts[name] = Diagnostic("data-dialect", message, table.span(int(rows.argmax())), STATE_IT)
    table.changing = tuple(changing)


def compartments(table: Table) -> Floats:
    """CMT, with nlmixr2's names for the depot and the central compartment as 1 and 2."""
    if "CMT" not in table.columns or not (column := table.columns["CMT"]).text.any():
        return zero_filled(table, "CMT")
    numbers = column.map_text(lambda cell: _COMPARTMENTS.get(cell.upper(), np.nan))
    table.fault(
        np.isnan(numbers) & np.isin(event_ids(table), (1, 4)) & (zero_filled(table, "ADMID") == 0),
        "data-compartment",
        lambda row: f"this dose goes to '{column.cell(row)}', which is neither depot nor central",
        'number the routes, as in DERIVE(ADMID = IF(CMT == "gut", 1, 2)): 1 is oral and 2 intravenous',
    )
    return np.where(column.text, np.nan_to_num(numbers), zero_filled(table, "CMT"))


def _compound_events(table: Table) -> None:
    """rxode2's classic EVID is 100 times the compartment, plus 1 for a bolus or 10 times SS for a steady state."""
    evid = zero_filled(table, "EVID")
    if not (evid > 100).any():
        return
    cmt, flag = np.divmod(evid, 100)
    rows = (cmt >= 1) & (cmt < 100) & np.isin(flag, (1, 10, 20))
    given = zero_filled(table, "CMT")
    table.fault(
        rows & (given != 0) & (given != cmt),
        "data-compartment",
        lambda row: f"EVID {evid[row]:g} is a dose into compartment {cmt[row]:g}, but CMT is {given[row]:g}",
    )
    table.put("EVID", rows, 1)
    table.put("CMT", rows, cmt)
    table.put("SS", rows & (flag > 1), flag // 10)
    table.notes += ["an EVID such as 101 is a dose, in nlmixr2's code"] * bool(rows.any())
    table.foreign = True


def _administrations(table: Table) -> None:
    """Monolix's numbers mean what each project's model makes of them."""
    dose = np.isin(event_ids(table), (1, 4))
    for name in (name for name in _ADMINISTRATIONS if name in table.columns and "ADMID" not in table.columns):
        column, table.foreign = table.columns[name], True
        given = dose & ~column.missing
        other = given & (column.codes != column.codes[given.argmax()])
        table.fault(
            other & (np.cumsum(other) == 1),
            "data-role",
            f"{name} tells kinds of dose apart, but not which is which",
            f"COLUMN(ADMID = {name}) if 1 is oral and 2 IV; DERIVE(ADMID = 3 - {name}) if the reverse; "
            "DERIVE(ADMID = 0) if all take one route",
        )


def _durations(table: Table, rules: DataRules) -> None:
    amount, dose = zero_filled(table, "AMT"), np.isin(event_ids(table), (1, 4))
    for name in (name for name in _DURATIONS if name in table.columns):
        column, duration = table.columns[name], zero_filled(table, name)
        asked = dose & (zero_filled(table, "RATE") == 0) & ((duration != 0) | column.text | np.isinf(column.values))
        # NONMEM would give a bolus where RATE is 0, and a column that is filled on samples too may be a covariate.
        unrated = table.columns["RATE"].missing if "RATE" in table.columns else True
        plain = unrated & (not name.startswith("DUR") or not duration[~dose].any())
        rows = asked & (duration > 0) & (rules.sorted or (plain & (rules.dialect is None)))
        table.fault(
            asked & ~rows,
            "data-duration",
            f"{name} suggests an infusion, but without a RATE this dose would be a bolus",
            f"write DERIVE(RATE = IF({name} > 0, AMT / {name}, 0)), or DERIVE(RATE = 0) if these are boluses",
        )
        if rows.any():
            with np.errstate(over="ignore"):
                table.put("RATE", rows, amount / np.where(rows, duration, 1))
            table.notes.append(f"{name} is the duration of an infusion")
            message = f"a bioavailability would change this infusion's duration, which {name} fixes"
            hint = f"DERIVE(RATE = IF({name} > 0, -2, 0)) with DOSE(..., duration = {name}) keeps it"
            span = table.span(int(rows.argmax()))
            table.doubts[BY_DURATION], table.foreign = Diagnostic("data-duration", message, span, hint), True


def _split_shared_rows(table: Table, rules: DataRules) -> bool:
    if "DV" not in table.columns:
        return False
    dv = table.columns["DV"]
    shared = (event_ids(table) == 1) & (zero_filled(table, "MDV") == 0) & ~dv.missing
    shared &= (dv.values != 0) | (rules.dialect == "MONOLIX")  # elsewhere a 0 beside a dose only fills the cell
    if "EVID" in table.columns:  # where it is given it decides, in Monolix too
        shared &= table.columns["EVID"].missing
    sample = _insert_above(table, shared, 0)
    _clear(table, _DOSING, sample)
    _clear(table, _SAMPLING, np.roll(sample, 1))
    return bool(shared.any())


def _arrange(table: Table, rules: DataRules) -> None:
    """Brings each subject's rows together and into order, where that can mean one thing only."""
    column, time, evid = table.columns["ID"], table.columns["TIME"].values, event_ids(table)
    ids = pd.factorize(column.map(str, object))[0]
    dose, reset, new = np.isin(evid, (1, 4)), np.isin(evid, (3, 4)), np.diff(ids, prepend=-1) != 0
    stretch = np.cumsum(new | reset | (np.diff(time, prepend=0) < 0))  # rows that the file itself puts in order
    subject = group = ids if rules.sorted else np.cumsum(new)
    occasion = next((table.columns[name] for name in ("OCC", "OCCASION") if name in table.columns), None)
    if rules.dialect == "MONOLIX" and occasion:
        table.fault(occasion.missing, "data-missing-value", "the occasion is missing", "every row needs its occasion")
        group = pd.factorize(subject * len(occasion.spellings) + occasion.codes)[0]
    # Sorting would merge two periods if there is a reset, or if a dose goes back in time to an earlier one.
    latest, dosed = (pd.Series(np.where(rows, time, -np.inf)).groupby(group).cummax() for rows in (True, dose))
    merging = dose & (time < latest.to_numpy()) & (time <= dosed.groupby(group).shift().to_numpy())
    merging |= reset & pd.Index(group).duplicated()
    kept = np.isin(group, group[merging]) | (not rules.sorted)
    rank = np.select([reset, evid == 0], [-2, {"BEFORE": -1, "AFTER": 1, None: 0}[rules.sample]], 0)
    order = np.lexsort((rank, time, np.where(kept, stretch, 0), group, subject))
    table.take(order)
    subject, group, stretch = subject[order], group[order], stretch[order]
    time, dose, evid = time[order], dose[order], evid[order]
    if not rules.sorted:
        return
    table.notes += ["each subject's rows are brought together, in order of time"] * bool((np.diff(order) < 0).any())
    tie = np.cumsum((np.diff(group, prepend=-1) != 0) | (np.diff(time, prepend=np.nan) != 0))
    doses = pd.Series(np.where(dose, stretch, np.nan)).groupby(tie).transform("max").to_numpy()
    table.fault(
        (evid == 0) & (np.abs(doses - stretch) > 0) & ~kept[order] & (rules.sample is None),
        "data-dose-and-sample",
        "this sample has the time of a dose elsewhere in the file, and may be taken before or after it",
        "READ(sample = BEFORE) or READ(sample = AFTER) says which",
    )
    starts = np.flatnonzero(np.diff(group, prepend=-1))
    low, high = np.minimum.reduceat(time, starts), np.maximum.reduceat(time, starts)
    washout = np.zeros(len(time), bool)
    washout[starts[1:]] = (np.diff(subject[starts]) == 0) & (low[1:] < high[:-1]) & (high[1:] >= low[:-1])
    if (washout := washout & ~np.isin(evid, (3, 4))).any():
        _insert_event(table, washout, 0, 3)
        table.notes.append("occasions that overlap in time have a washout between them")


def _changing(table: Table, taken: Collection[str]) -> dict[str, Mask]:
    """By column, the rows that end an interval with another value than it began with."""
    ids, time = table.columns["ID"].codes, table.columns["TIME"].values
    subject = np.cumsum(np.diff(ids, prepend=-1) != 0)
    with np.errstate(invalid="ignore"):
        ends = (np.diff(subject, prepend=0) == 0) & (np.diff(time, prepend=0) > 0) & ~np.isin(event_ids(table), (3, 4))
    found = {}
    for name, column in table.columns.items():
        if name not in (*EVENT_COLUMNS, *_SAMPLING, *_DURATIONS, *_ADMINISTRATIONS, "DVID", "LLOQ", "LIMIT", *taken):
            known = ~column.missing
            before = np.roll(np.maximum.accumulate(np.where(known, np.arange(len(known)), 0)), 1)
            rows = ends & known & known[before] & (subject[before] == subject) & (column.codes[before] != column.codes)
            if (rows := rows & (column.values[before] != column.values)).any():
                found[name] = rows
    return found


def _carry_forward(table: Table, changing: dict[str, Mask]) -> None:
    """An interval has the values of the row that ends it, so a copy of the row above is made to end it."""
    if changing:
        _insert_event(table, np.logical_or.reduce(list(changing.values())), -1, 2)


def _insert_event(table: Table, rows: Mask, offset: int, evid: int) -> None:
    new = _insert_above(table, rows, offset)
    _clear(table, (*_DOSING, *_SAMPLING), new)
    table.put("EVID", new, evid)
    table.put("TIME", new, np.roll(table.columns["TIME"].values, -1))


def _insert_above(table: Table, rows: Mask, offset: int) -> Mask:
    """Copies of the rows, or with offset -1 of those above them. Returns the new ones."""
    order: Integers = np.repeat(np.arange(len(rows)), rows + 1)
    new: Mask = np.diff(order, append=-1) == 0
    table.take(order + offset * new)
    return new


def _clear(table: Table, names: Collection[str], rows: Mask) -> None:
    for name in table.columns.keys() & names:
        table.put(name, rows, np.nan)
