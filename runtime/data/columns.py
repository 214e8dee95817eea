"""What a table's columns mean: NONMEM's event columns, marks of BLQ, and categories."""

import re
import unicodedata

import numpy as np

from mflc.runtime.arrays import Floats
from mflc.runtime.data.table import Table

BLQ_FLAGS = ("BLQ", "CENS", "BQL", "BLOQ")
EVENT_COLUMNS = ("ID", "TIME", "AMT", "RATE", "II", "ADDL", "SS", "EVID", "MDV", "CMT", "ADMID")
ZERO_IF_EMPTY = (*EVENT_COLUMNS[2:], *BLQ_FLAGS)
TYPED_BLQ = re.compile(r"(?:(?:BLQ|BQL|BLOQ|BLLOQ)\s*\(?)?<=?\s*\(?(.*?)\)?|BLQ|BQL|BLOQ|BLLOQ", re.I)


def export_columns(table: Table) -> tuple[dict[str, Floats], dict[str, tuple[str, ...]]]:
    """Every column as numbers, and the categories of those that hold text."""
    columns, levels = {}, {}
    for name, column in table.columns.items():
        columns[name] = np.where(np.isinf(column.values), np.nan, column.values)
        if name == "DV" or not column.text.any() or column.map_text(is_typed_blq, bool)[column.text].all():
            continue
        columns[name], levels[name] = _categories(table, name)
    return columns, levels


def is_typed_blq(cell: str) -> bool:
    return bool(TYPED_BLQ.fullmatch(cell))


def event_ids(table: Table) -> Floats:
    """EVID; where it is not given, 1 on a row with a dose and 0 on the others."""
    dosed = (zero_filled(table, "AMT") != 0) | ((zero_filled(table, "RATE") != 0) & (zero_filled(table, "SS") != 0))
    given = table.columns["EVID"].values if "EVID" in table.columns else np.nan
    return np.where(np.isnan(given), dosed, given)


def zero_filled(table: Table, name: str) -> Floats:
    """An event column, in which an empty cell or no column at all means 0."""
    if name not in table.columns:
        return np.zeros(len(table.lines))
    return np.nan_to_num(table.columns[name].values, posinf=0, neginf=0)


def category_key(cell: str) -> str:
    """What two spellings of one category share. Case tells genotypes apart (AA, Aa, AaBb), but not words."""
    word = " ".join(unicodedata.normalize("NFKC", cell).split()).removesuffix(".")
    return word.upper() if len(word) != 2 and (word[1:].islower() or len(word) == 1) else word


def _categories(table: Table, name: str) -> tuple[Floats, tuple[str, ...]]:
    column, present = table.columns[name], ~table.columns[name].missing
    used, counts = np.unique(column.codes[present], return_counts=True)
    cells = [str(cell) for cell in column.spellings[used]]
    keys = cells if name == "ID" else [category_key(cell) for cell in cells]
    commonest = {key: cell for _, cell, key in sorted(zip(counts.tolist(), cells, keys, strict=True))}
    index = {level: i for i, level in enumerate(sorted(commonest.values()))}
    coded, respelt = np.full(len(column.spellings), np.nan), np.zeros(len(column.spellings), bool)
    coded[used] = [index[commonest[key]] for key in keys]
    respelt[used] = [commonest[key] != cell for key, cell in zip(keys, cells, strict=True)]
    table.warn(
        respelt[column.codes],
        "data-category",
        lambda row: f"in {name}, '{column.cell(row)}' is read as '{commonest[category_key(column.cell(row))]}'",
    )
    if name != "ID" and np.count_nonzero(np.isfinite(column.values)) > np.count_nonzero(column.text):
        table.warn(
            column.text,
            "data-mixed-column",
            lambda row: f"{name} is read as categories, because '{column.cell(row)}' is not a number",
            "write . for a missing value, and numbers without units or thousands separators",
        )
    return coded[column.codes], tuple(index)
