"""Lines of delimited text as a table: the header among titles, the separator, comments and ragged rows."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Span, count
from mflc.runtime.data.table import COMMENTED, MISSING, Column, Table, check_size, column_name
from mflc.runtime.formats.cells import NUMBER, name_columns, read_numbers, typed

_Coded = tuple[NDArray[Any], NDArray[Any]]  # each cell's code, and the distinct spellings

HEADER_WITHIN = 200
_BLOCK = 2000  # rows whose text is held at a time, so that it stays in the processor's cache
_SEPARATORS = ",;\t| "
_REMARK = re.compile(r"C\s+[^\W\d]")  # NONMEM's IGNORE=C comment


def read_lines(lines: list[str], source: str, expected: Collection[str], names: Sequence[str] = ()) -> Table:
    """The header is told from a title by the `expected` names. `names` are the columns of a file without one."""
    at, separator, headings = _header(lines, expected, names, source)
    width, body = len(headings), lines[at + 1 :]
    check_size(source, len(body) - (body[-1:] == [""]), width)
    # A comment is taken out before the CSV parser sees it, because it may hold a lone quotation mark.
    marks = ("#", '"#', "C", "c", '"C', '"c') if column_name(headings[0]) == "C" else ("#", '"#')
    comments = [i for i, line in enumerate(body) if line.lstrip(" ").startswith(marks)]
    struck = [i for i in comments if len(row := _split(body[i], separator)) >= width and sum(map(bool, row)) > 1]
    for i in comments:
        body[i] = ""
    cells, blocks, numbers, ragged, end = list[str](), [], [], {}, 0
    reader = csv.reader(_plain(body, separator), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            first, end = end, reader.line_num
            if end - first > 1 and any(_is_record(_split(line, separator)) for line in body[first + 1 : end]):
                raise csv.Error("a quotation mark opens here and takes in the rows below")
            if len(row) != width:
                if len(row) < width or "".join(row[width:]).strip():
                    if "".join(row).strip() and not _REMARK.match(body[first]):
                        ragged[at + 2 + first] = len(row)
                    continue
                del row[width:]
            cells += row
            numbers.append(first)
            if len(numbers) % _BLOCK == 0:
                blocks.append(_coded(cells, width))
                cells = []
    except csv.Error as error:
        first = end if reader.line_num > end else first
        refuse("data-quote", f"this row cannot be read: {error}", Span(source, at + 2 + first))

    table = Table(source, max(at + 1, 1), at + 2 + np.array(struck, np.int64))
    table.warn(np.ones(len(struck), bool), "data-commented", "a record that is commented out is not used")
    table.keep(np.zeros(len(struck), bool), COMMENTED)
    table.lines = np.array(list(ragged), np.int64)
    table.fault(
        np.ones(len(ragged), bool),
        "data-ragged",
        lambda row: f"this row has {count(ragged[table.lines[row]], 'cell')}, but the header names {width} columns",
        "write . in an empty cell, start a comment with #, and keep the separator out of numbers and names",
    )
    columns = [_joined(parts) for parts in zip(*blocks, _coded(cells, width), strict=True)]
    blank = np.logical_and.reduce([(column.spellings == "")[column.codes] for column in columns])
    # Files that were joined end to end repeat the header, with its byte-order mark.
    again = [(c.spellings == heading.strip())[c.codes] for c, heading in zip(columns[1:], headings[1:], strict=True)]
    table.lines = at + 2 + np.array(numbers, np.int64)
    if not (used := ~(blank | np.logical_and.reduce(again))).all():
        table.lines, columns = table.lines[used], [column.take(used) for column in columns]
    name_columns(table, headings, read_numbers(columns, separator))
    return table


def _coded(cells: list[str], width: int) -> list[_Coded]:
    return [pd.factorize(np.fromiter(cells[place::width], object)) for place in range(width)]


def _joined(blocks: Sequence[_Coded]) -> Column:
    codes, distinct = pd.factorize(np.concatenate([spellings for _, spellings in blocks]))
    offsets = accumulate((len(spellings) for _, spellings in blocks), initial=0)
    return typed(np.concatenate([codes[own + at] for (own, _), at in zip(blocks, offsets, strict=False)]), distinct)


def find_header(lines: Sequence[str], expected: Collection[str]) -> tuple[int, str, int] | None:
    """Of the lines above the first record, the one with most expected names; its separator; and how many it has."""
    best, found = (0, 0.0), None
    for at, line in enumerate(lines[:HEADER_WITHIN]):
        splits = {separator: _split(line, separator) for separator in _SEPARATORS}
        if found and not line.lstrip().startswith("#") and any(map(_is_record, splits.values())):
            break
        for separator, cells in splits.items():
            if separator == " " and cells[:1] == ["#"]:
                cells = cells[1:]
            names = [column_name(cell) for cell in cells]
            known = len(set(names) & set(expected))
            # A sentence about the columns is not the header: it has the same names among other words.
            score = (known, known / len(names) - (separator == " ")) if len(names) > 1 and known else (0, 0.0)
            if score > best and not any(map(_is_record, (_split(above, separator) for above in _bare(lines[:at])))):
                best, found = score, (at, separator, known)
    return found


def _header(
    lines: Sequence[str], expected: Collection[str], names: Sequence[str], source: str
) -> tuple[int, str, list[str]]:
    if found := find_header(lines, expected):
        at, separator, _ = found
        headings = _split(lines[at].lstrip("# \t") if separator == " " else lines[at], separator)
        while not headings[-1].strip():
            headings.pop()
        return at, separator, headings
    first = next(filter(str.strip, _bare(lines[:HEADER_WITHIN])), "")
    for separator in _SEPARATORS if names else "":
        if len(_split(first, separator)) == len(names):
            return -1, separator, list(names)
    hint = "name the columns (ID, TIME, AMT, DV...) above the first record; COLUMN(TIME = HOURS) maps other names"
    message = "found no header" if any(map(str.strip, lines)) else "the file is empty"
    refuse("data-header", message, Span(source, 1), hint)


def _plain(lines: Sequence[str], separator: str) -> Iterator[str]:
    return (" ".join(line.split()) for line in lines) if separator == " " else iter(lines)


def _split(line: str, separator: str) -> list[str]:
    lines = _plain([line[: csv.field_size_limit()]], separator)
    return next(csv.reader(lines, delimiter=separator, skipinitialspace=True))


def _is_record(cells: Sequence[str]) -> bool:
    filled = [cell.strip() for cell in cells if cell.strip().upper() not in MISSING]
    numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in filled)
    return numbers >= 3 and 2 * numbers > len(filled)


def _bare(lines: Sequence[str]) -> list[str]:
    return [line for line in lines if not line.lstrip().startswith("#")]
