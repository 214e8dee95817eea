"""A dataset as named columns of cells, with the file's own lines. Nothing here knows what a dose is."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic, MflError, Span, count, ranges
from mflc.runtime.arrays import Floats, Integers, Mask

MAX_ROWS = 2_000_000
MAX_CELLS = 100_000_000
SHOWN = 5  # faults of one kind that get their own message
MISSING = frozenset({"", ".", "NA", "N/A", "#N/A", "<NA>", "NAN", "NULL"})
COMMENTED = "commented out"

_UNIT = re.compile(r"\s*[(\[].*[)\]]$")


@dataclass(frozen=True, slots=True)
class Column:
    values: Floats  # NaN where a cell is missing or text
    text: Mask
    spellings: NDArray[np.object_]  # the distinct cells as typed
    codes: Integers  # cell i is spellings[codes[i]]

    @classmethod
    def of(cls, values: Floats) -> "Column":
        codes, distinct = pd.factorize(values, use_na_sentinel=False)
        return cls(values, np.zeros(len(values), bool), np.asarray(distinct, object), codes.astype(np.int64))

    @property
    def missing(self) -> Mask:
        return np.isnan(self.values) & ~self.text

    def cell(self, row: int) -> str:
        return spell(self.spellings[self.codes[row]])

    def map(self, function: Callable[[str], object], dtype: type = float) -> NDArray[Any]:
        """A function of each cell's spelling, called once for each distinct one."""
        return np.array([function(spell(cell)) for cell in self.spellings], dtype)[self.codes]

    def map_text(self, function: Callable[[str], object], dtype: type = float) -> NDArray[Any]:
        """The same for the text cells alone; zero elsewhere."""
        result: NDArray[Any] = np.zeros(len(self.codes), dtype)
        used, codes = np.unique(self.codes[self.text], return_inverse=True)
        result[self.text] = np.array([function(cell) for cell in self.spellings[used]], dtype)[codes]
        return result

    def take(self, rows: Mask | Integers) -> "Column":
        return replace(self, values=self.values[rows], text=self.text[rows], codes=self.codes[rows])


@dataclass(slots=True)
class Table:
    """The rows still in use, and what has been found wrong so far."""

    source: str
    header: int
    lines: Integers
    columns: dict[str, Column] = field(default_factory=dict)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    dropped: dict[str, Integers] = field(default_factory=dict)  # lines, by the reason
    notes: list[str] = field(default_factory=list)  # each convention that was applied
    foreign: bool = False  # the file has marks of another tool than NONMEM
    doubts: dict[str, Diagnostic] = field(default_factory=dict)  # faults that depend on the model
    changing: tuple[str, ...] = ()

    def keep(self, rows: Mask, reason: str) -> None:
        if not rows.all():
            self.dropped[reason] = np.append(self.dropped.get(reason, self.lines[:0]), self.lines[~rows])
            self.take(rows)

    def take(self, rows: Mask | Integers) -> None:
        self.lines = self.lines[rows]
        self.columns = {name: column.take(rows) for name, column in self.columns.items()}

    def put(self, name: str, rows: Mask, values: Floats | float) -> None:
        """Sets some cells of a column, which is otherwise empty if it is new."""
        if rows.any():
            new = Column.of(np.where(rows, values, np.nan))
            old = self.columns.get(name, new)
            codes = np.where(rows, new.codes + len(old.spellings), old.codes)
            spellings = np.append(old.spellings, new.spellings)
            self.columns[name] = Column(np.where(rows, values, old.values), old.text & ~rows, spellings, codes)

    def fault(self, rows: Mask, code: str, message: str | Callable[[int], str], hint: str | None = None) -> None:
        """An error at each of the first few rows; the last one lists the rest."""
        found = np.flatnonzero(rows)
        for place, row in enumerate(found[:SHOWN], 1):
            text = message if isinstance(message, str) else message(row)
            if place == SHOWN < len(found):
                rest = np.sort(self.lines[found[SHOWN:]]).tolist()
                text += f" (and {count(len(rest), 'more row')} like it: {ranges(rest, 50)})"
            self.diagnostics.append(Diagnostic(code, text, self.span(row), hint if place == 1 else None))

    def warn(self, rows: Mask, code: str, message: str | Callable[[int], str], hint: str | None = None) -> None:
        """One warning, at the first row, that counts them all."""
        if total := int(np.count_nonzero(rows)):
            row = int(rows.argmax())
            text = message if isinstance(message, str) else message(row)
            text += f" ({total} rows, the first here)" if total > 1 else ""
            self.diagnostics.append(Diagnostic(code, text, self.span(row), hint, "warning"))

    def report(
        self, code: str, message: str, hint: str | None = None, severity: Literal["error", "warning"] = "error"
    ) -> None:
        """A finding about the dataset as a whole."""
        self.diagnostics.append(Diagnostic(code, message, Span(self.source, self.header), hint, severity))

    def stop_on_errors(self) -> None:
        if errors := [d for d in self.diagnostics if d.severity == "error"]:
            raise MflError(sorted(dict.fromkeys(errors), key=lambda d: d.span.line if d.span else 0))

    def span(self, row: int) -> Span:
        return Span(self.source, int(self.lines[row]))


def check_size(source: str, rows: int, columns: int) -> None:
    for size, limit, what in ((rows, MAX_ROWS, "rows"), (rows * columns, MAX_CELLS, "cells")):
        if size > limit:
            refuse("data-limit", f"{source} is too large: the limit is {limit:,} {what}", None)


def column_name(heading: str) -> str:
    """The name by which a spec knows a column: `#id` is ID, `Time (h)` is TIME and `body wt` is BODY_WT."""
    return word(_UNIT.sub("", heading.strip()))


def word(text: str) -> str:
    return re.sub(r"\W+", "_", text).strip("_").upper()


def spell(cell: object) -> str:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, timedelta):  # as a clock time, which is in hours whatever the other columns' unit
        return f"{'-' * (cell.days < 0)}0:00:{abs(cell.total_seconds()):09.6f}"
    return "" if isinstance(cell, float) and cell != cell else str(cell).removesuffix(".0")
