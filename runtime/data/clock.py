"""Clock times and dates, as hours since each subject's first row."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import date, datetime

import numpy as np
import pandas as pd

from mflc.runtime.arrays import Floats, Integers, Mask
from mflc.runtime.data.table import Column, Table

CLOCKED = "clock times are read as hours since each subject's first row"

_ORDERS = {"DATE": "mdy", "DAT1": "dmy", "DAT2": "ymd", "DAT3": "ydm"}
_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_CLOCK = re.compile(r"(-?)(\d+):([0-5]\d)(?::(\d\d+(?:\.\d+)?))?\s*([AP]M)?", re.I)
_STAMP = re.compile(r"(.{6,}?)[\sT:]+(\d\d?:\d\d(?::[\d.]+)?\s*(?:[AP]M)?)", re.I)
_DAYS = re.compile(r"\w*DATE\w*|(\w+_)?(STUDY|VISIT)?DAY|DAT|DT|DATUM")
_LAST20 = 50  # NONMEM's: two-digit years up to this are 20xx
_WRITE_DATES = "write dates as 2024-03-31; DATE is month-day-year, DAT1 day-month-year, DAT2 year-month-day"


@dataclass
class Clock:
    """Reads a table's clock times before any filter. Its faults wait, since a row that is dropped may hold anything."""

    table: Table
    subject: Integers
    reset: Mask
    faults: list[tuple[Mask, str, str | Callable[[int], str], str]] = field(default_factory=list)

    def convert(self, unit: str, *, derived: bool) -> None:
        """Replaces TIME if it holds clock times. A cell that cannot be read stays text. `derived`: the spec sets it."""
        table, time = self.table, self.table.columns["TIME"]
        dated = next((n for n in _ORDERS if n in table.columns and not table.columns[n].missing.all()), None)
        stamps, stamped = time.map_text(_stamp), time.map_text(lambda cell: bool(_STAMP.fullmatch(cell)), bool)
        if (stamped & ~(stamps > 0)).any():
            parts = [_STAMP.fullmatch(str(cell)) for cell in time.spellings]
            dates = replace(time, spellings=np.array([part[1] if part else "" for part in parts], object))
            hours = self._add_days("TIME", dates, np.array([_clock(p[2]) if p else np.nan for p in parts])[time.codes])
        elif (stamps > 0).any():
            hours = np.where(stamps > 0, stamps, np.nan)
        elif (clocked := np.isfinite(clock := time.map_text(_clock)) & time.text).any():
            hours = np.where(clocked, clock, time.values)
            if dated:
                self._check_times_of_day(dated, hours)
                hours = self._add_days(dated, table.columns[dated], hours)
            elif not derived and not (hours >= 24).any():
                self._check_other_days()
        elif dated and self._needs_dates(dated):
            hours = self._add_days(dated, table.columns[dated], time.values)
        else:
            return
        if unit.lower() not in ("h", "hr", "hrs", "hour", "hours"):
            table.report("data-clock", f"clock times are read as hours, but UNITS gives TIME in {unit}")
        table.notes.append(CLOCKED)
        converted = Column.of(_elapsed(hours, self.subject))
        unread = time.text & np.isnan(hours)
        table.columns["TIME"] = replace(time, values=converted.values, text=unread) if unread.any() else converted

    def report(self, kept: Mask) -> None:
        for rows, code, message, hint in self.faults:
            self.table.fault(rows & kept, code, message, hint)

    def _changes(self, name: str) -> Mask:
        """The rows on which a column has a new value, other than those that start a subject or a period."""
        column = self.table.columns[name]
        cells = pd.Series(np.where(column.missing, np.nan, column.codes))
        before = cells.groupby(self.subject).ffill().groupby(self.subject).shift().to_numpy()
        rows: Mask = (np.abs(cells.to_numpy() - before) > 0) & ~self.reset
        return rows

    def _check_times_of_day(self, name: str, hours: Floats) -> None:
        time = self.table.columns["TIME"]

        def message(row: int) -> str:
            return f"TIME {time.cell(row)} is no time of day, so the days in {name} may be in it already"

        rows = (hours < 0) | (hours > 24) | ((hours == 24) & self._changes(name))
        self.faults.append((rows, "data-clock", message, f"if TIME is the time since the start, remove {name}"))

    def _check_other_days(self) -> None:
        for name in filter(_DAYS.fullmatch, self.table.columns):
            message = f"{name} changes here, but TIME is a time of day and would be read without it"
            hint = f"COLUMN(DATE = {name}) adds its days; DERIVE(TIME = TIME) says that TIME is complete"
            self.faults.append((self._changes(name), "data-clock", message, hint))

    def _needs_dates(self, name: str) -> bool:
        """Beside a date, NONMEM takes a plain number in TIME for the time of day. Often it is the elapsed time."""
        column, changes = self.table.columns["TIME"], self._changes(name)
        time, hint = column.values, f"write times of day as 08:30, or else rename the column {name}"
        if (time > 24).any():
            if all(re.fullmatch(r"[0-2]\d[0-5]\d", str(cell)) for cell in column.spellings[column.codes[:1000]]):
                self.table.report("data-clock", f"TIME {column.cell(0)} may be a time of day without its colon", hint)
            return False
        if changes.any() and not (changes & (np.diff(time, prepend=0) <= 0)).any():
            message = f"beside the column {name}, TIME may be either the time of day or the time since the start"
            self.table.report("data-clock", message, hint)
        elif changes.any() and not (time >= 1).any():
            message = (
                f"beside the column {name}, TIME may be either in hours or, as in a spreadsheet, a part of the day"
            )
            self.table.report("data-clock", message, hint)
        return bool(changes.any())

    def _add_days(self, name: str, column: Column, hours: Floats) -> Floats:
        days = column.map(lambda cell: _day(cell, _ORDERS.get(name, "mdy")))
        timed = np.isfinite(hours)
        if name in ("DATE", "TIME"):
            day_first = column.map(lambda cell: _day(cell, "dmy"))
            # Only a date that works one way tells the order.
            month, day = ((timed & np.isnan(b) & ~np.isnan(a)).any() for a, b in ((days, day_first), (day_first, days)))
            if day and not month:
                days = day_first
            elif not month:
                self._check_order(name, column, 24 * days + hours, 24 * day_first + hours)
        undated = np.isnan(days) & timed
        self.faults.append((undated, "data-date", lambda r: f"{name} '{column.cell(r)}' is not a date", _WRITE_DATES))
        result = pd.Series(24 * days + hours)
        nearby = result.groupby(self.subject).ffill().groupby(self.subject).bfill().fillna(0)  # one slip, one message
        return np.where(undated, nearby, result)

    def _check_order(self, name: str, column: Column, hours: Floats, other: Floats) -> None:
        if _falls(other, self.subject) <= _falls(hours, self.subject):
            differs = np.abs(_elapsed(other, self.subject) - _elapsed(hours, self.subject)) > 1
            self.table.fault(
                differs & (np.cumsum(differs) == 1),
                "data-date",
                lambda row: f"{name} '{column.cell(row)}' may have either the month or the day first",
                _WRITE_DATES,
            )


def _elapsed(hours: Floats, subject: Integers) -> Floats:
    origin = pd.Series(np.where(np.isfinite(hours), hours, np.nan)).groupby(subject).transform("first")
    result: Floats = hours - origin.to_numpy()
    return result.round(8)  # so that a sample 24 h after a dose is at 24 exactly


def _falls(hours: Floats, subject: Integers) -> int:
    return int(np.count_nonzero((np.diff(hours) < 0) & (np.diff(subject) == 0)))


def _clock(cell: str) -> float:
    if not (match := _CLOCK.fullmatch(cell)):
        return np.nan
    sign, hours, minutes, seconds, half = match.groups("")
    hour = int(hours) % 12 + 12 * (half.upper() == "PM") if half else int(hours)
    return (hour + int(minutes) / 60 + float(seconds or 0) / 3600) * (-1 if sign else 1)


def _stamp(cell: str) -> float:
    """An ISO date and time in one cell."""
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        return np.nan
    offset = moment.utcoffset()
    seconds = (moment.replace(tzinfo=None) - datetime(1800, 1, 1)).total_seconds()
    return (seconds - (offset.total_seconds() if offset else 0)) / 3600


def _day(cell: str, order: str) -> float:
    if re.fullmatch(r"-?\d{1,5}", cell):
        return float(cell)  # a day number; six digits would be a date in an unknown order
    fields = re.findall(r"\d+|[A-Z]+", cell.upper().removesuffix(" 00:00:00"))
    if re.fullmatch(r"\d{8}", cell):
        fields = [cell[:4], cell[4:6], cell[6:]]
    if len(fields) != 3:
        return np.nan
    if len(fields[0]) == 4 and fields[0].isdigit() and order != "ydm":
        order = "ymd"
    elif fields[1].isalpha() and order != "ymd":
        order = "dmy"
    elif fields[0].isalpha():
        order = "mdy"
    parts = dict(zip(order, fields, strict=True))
    try:
        year = int(parts["y"])
        month = _MONTHS.index(parts["m"][:3]) + 1 if parts["m"].isalpha() else int(parts["m"])
        century = 0 if year >= 100 else 2000 if year <= _LAST20 else 1900
        return float((date(century + year, month, int(parts["d"])) - date(1800, 1, 1)).days)
    except (ValueError, OverflowError):
        return np.nan
