"""A dataset's file, by the ending of its name: a workbook, a SAS or Parquet file, or else delimited text."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import MflError, suggest
from mflc.runtime.data.table import MAX_ROWS, Table, check_size, spell
from mflc.runtime.extras import import_extra
from mflc.runtime.formats.delimited import HEADER_WITHIN, find_header, read_lines
from mflc.runtime.formats.frames import read_frame

MAX_BYTES = 250_000_000

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_SAS = {".xpt": "read_xport", ".xport": "read_xport", ".sas7bdat": "read_sas7bdat"}
_PARQUET = (".parquet", ".pq")
# No value at all, or an empty one that is not a text
_UNCALCULATED = re.compile(rb'</f></c>|<c (?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f><v ?(/>|></v>)')
_SAVE = "save it as CSV (UTF-8), or read it with pandas and pass the DataFrame"


def read_file(path: Path, expected: Collection[str], names: Sequence[str], sheet: str | None) -> Table:
    suffix, source = path.suffix.lower(), str(path)
    with _opening(path):
        _check_bytes(path, path.stat().st_size)
        if suffix in _SAS:
            read = getattr(import_extra("pyreadstat", "sas", f"reading {path}"), _SAS[suffix])
            frame = read(source, row_limit=MAX_ROWS + 1)[0]
        elif suffix in _PARQUET:
            with import_extra("pyarrow.parquet", "parquet", f"reading {path}").ParquetFile(path) as file:
                check_size(source, file.metadata.num_rows, file.metadata.num_columns)
                frame = file.read().to_pandas()
        elif suffix in _WORKBOOKS:
            sheet, lines = _sheet(path, expected, sheet)
            if suffix in (".xlsx", ".xlsm"):
                _check_calculated(path)
        else:
            # Escapes keep labels apart that differ only in a byte of some other encoding.
            with path.open(encoding="utf-8-sig", errors="backslashreplace") as stream:
                _check_bytes(path, len(text := stream.read(MAX_BYTES + 1)))  # a pipe has no size beforehand
            if "\0" in text:
                refuse("data-format", f"{path} is not UTF-8 text; it may be UTF-16 or a binary file", None, _SAVE)
            check_size(source, text.count("\n") - HEADER_WITHIN, 1)
            lines = text.rstrip("\x1a").split("\n")
    if suffix in (*_SAS, *_PARQUET):
        return read_frame(frame, source)
    table = read_lines(lines, source, expected, names)
    table.notes += [f"the records are on the sheet {sheet}"] * (suffix in _WORKBOOKS)
    return table


def _check_bytes(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        refuse("data-limit", f"{path} is too large: the limit is {MAX_BYTES:,} bytes", None)


@contextmanager
def _opening(path: Path) -> Iterator[None]:
    try:
        yield
    except MflError:
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        refuse("data-file", f"cannot read the dataset {path}: {getattr(error, 'strerror', None) or error}", None)


def _sheet(path: Path, expected: Collection[str], wanted: str | None) -> tuple[str, list[str]]:
    """The sheet with the records, as lines of text that keep its row numbers."""
    with import_extra("python_calamine", "excel", f"reading {path}").CalamineWorkbook.from_path(str(path)) as book:
        names = [sheet.name for sheet in book.sheets_metadata if "WorkSheet" in str(sheet.typ)]
        if wanted is not None and wanted not in names:
            hint = suggest(wanted, names, f"it has {', '.join(names)}")
            refuse("data-sheet", f'{path} has no sheet "{wanted}"', None, hint)
        names = names if wanted is None else [wanted]
        sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names}
        for sheet in sheets.values():
            check_size(str(path), *(sheet.end or (0, 0)))
        headers = {name: find_header(_lines(sheet, HEADER_WITHIN), expected) for name, sheet in sheets.items()}
        known = {name: header[2] if header else 0 for name, header in headers.items()}
        likely = [name for name in known if known[name] >= min(3, max(known.values()))]
        if len(likely) > 1:
            message = f"in {path}, the records may be on any of the sheets {', '.join(likely)}"
            refuse("data-sheet", message, None, f'name one, as in READ(sheet = "{likely[0]}")')
        return likely[0], _lines(sheets[likely[0]], None)


def _check_calculated(path: Path) -> None:
    """A script can write a formula without its value. That reads as an empty cell, and could lose a dose."""
    with ZipFile(path) as book:
        for name in (name for name in book.namelist() if name.startswith("xl/worksheets/")):
            if b"</f>" in (cells := book.read(name)) and _UNCALCULATED.search(cells):
                hint = "open it in a spreadsheet program and save it"
                refuse("data-format", f"{path} has formulas that were never calculated", None, hint)


def _lines(sheet: Any, most: int | None) -> list[str]:
    rows = sheet.to_python(False, most, preserve_errors=True)
    return ["\t".join([str(x).removesuffix(".0") if type(x) is float else _cell(x) for x in row]) for row in rows]


def _cell(cell: Any) -> str:
    text = " ".join(spell(getattr(cell, "value", cell)).split())  # a formula's error has a value, such as #DIV/0!
    return '"' + text.replace('"', '""') + '"' if '"' in text else text
