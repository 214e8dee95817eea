"""Typed cells as numbers, and headings as names."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from mflc.runtime.arrays import Integers
from mflc.runtime.data.table import MISSING, Column, Table, column_name, word

NUMBER = re.compile(r"[+-]?(?:(?:\d+[.,]?\d*|[.,]\d+)(?:[EDed][+-]?\d+)?|(?i:INF(?:INITY)?))", re.A)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 or 1.234: a fraction, or a thousand and more
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([,.' ])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?", re.A)
_PLAIN = str.maketrans("０１２３４５６７８９．，＋－−’\xa0\u202f", "0123456789.,+--'  ")
FORMULA = tuple("=+-@")  # text that starts so is written after an apostrophe, which keeps a spreadsheet from running it
_GUARDED = frozenset(f"'{sign}" for sign in FORMULA)
_TRUTH = {"TRUE": 1.0, "FALSE": 0.0}


def typed(codes: Integers, distinct: Iterable[str]) -> Column:
    """Every cell as text; `read_numbers` finds the numbers among them."""
    cells = map(str.strip, distinct)
    spellings = np.array([cell[1:] if cell[:2] in _GUARDED else cell for cell in cells], object)
    return Column(np.full(len(codes), np.nan), np.ones(len(codes), bool), spellings, np.asarray(codes, np.int64))


def read_numbers(columns: list[Column], separator: str) -> list[Column]:
    """A column's other numbers tell its decimal mark, or else the file's. A doubtful 1,234 stays text."""
    numerals = [_numerals(column.spellings.tolist()) if column.text.any() else [] for column in columns]
    marks = [{m for m in ".," if any(m in c and not _GROUPED.fullmatch(c) for c in cells)} for cells in numerals]
    result, everywhere = [], set[str]().union(*marks)
    for column, cells, own in zip(columns, numerals, marks, strict=True):
        if cells:
            proven = own or everywhere or {"," if separator == ";" else "."}
            doubtful = {".", ","} - proven if len(proven) == 1 else {",", "."} if separator == ";" else {","}
            plain = ("nan" if not c or (c[-4:-3] in doubtful and _GROUPED.fullmatch(c)) else c for c in cells)
            values = np.array(" ".join(plain).lower().replace(",", ".").replace("d", "e").split(), float)
            words = np.flatnonzero(np.isnan(values))
            values[words] = [_TRUTH.get(cell.upper(), np.nan) for cell in column.spellings[words]]
            text = np.isnan(values)
            text[text] = [cell.upper() not in MISSING for cell in column.spellings[text]]
            column = replace(column, values=values[column.codes], text=text[column.codes])
        result.append(column)
    return result


def _numerals(cells: list[str]) -> list[str]:
    """Each cell that is a number, without the separators of thousands that can be nothing else."""
    cells = [cell if cell.isascii() else cell.translate(_PLAIN) for cell in cells]
    numerals = [cell if NUMBER.fullmatch(cell) else "" for cell in cells]
    others = (_THOUSANDS.fullmatch(cell) for cell, numeral in zip(cells, numerals, strict=True) if not numeral)
    if len(marks := {match[1] for match in others if match}) == 1:
        for place, match in enumerate(map(_THOUSANDS.fullmatch, cells)):
            if match and match[1] in marks:
                numerals[place] = match[0].replace(match[1], "")
    return numerals


def name_columns(table: Table, headings: list[str], columns: list[Column]) -> None:
    uses = Counter(map(column_name, headings))
    for place, (heading, column) in enumerate(zip(headings, columns, strict=True)):
        name = column_name(heading) if uses[column_name(heading)] == 1 else word(heading)
        if name in table.columns:
            table.report("data-duplicate-column", f"two columns are named {name}", "rename or remove one of them")
        elif name:
            table.columns[name] = column
        elif place and not column.missing.all():  # R and pandas write row numbers in a nameless first column
            table.report("data-header", f"column {place + 1} holds values but has no name")
