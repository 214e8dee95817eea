"""A DataFrame as a table, and as a text file that reads back as the same table."""

import numpy as np
import pandas as pd

from mflc.runtime.data.table import Column, Table, check_size, column_name, spell
from mflc.runtime.formats.cells import FORMULA, name_columns, read_numbers, typed


def read_frame(frame: pd.DataFrame, source: str = "<DataFrame>") -> Table:
    check_size(source, *frame.shape)
    taken = {column_name(str(name)) for name in frame.columns}
    if indexed := [n for n in frame.index.names if n is not None and column_name(str(n)) not in taken]:
        frame = frame.reset_index(indexed)
    table = Table(source, 0, np.arange(1, len(frame) + 1))
    columns = [_column(series) for _, series in frame.items()]
    name_columns(table, [str(name) for name in frame.columns], read_numbers(columns, ","))
    return table


def frame_text(frame: pd.DataFrame) -> str:
    """Row numbers come first, so that no cell can start a comment."""
    table, cells = read_frame(frame), {}
    for name, column in table.columns.items():
        cells[name] = column.map(str, object)
        commas = column.map(lambda cell: "," in cell, bool) & ~column.text
        cells[name][commas] = [spell(value) for value in column.values[commas].tolist()]
        formulas = column.map_text(lambda cell: cell.startswith(FORMULA), bool)
        cells[name][formulas] = "'" + cells[name][formulas]
    return pd.DataFrame(cells, table.lines).to_csv(lineterminator="\n")


def _column(series: "pd.Series[float]") -> Column:
    kind = series.dtype.kind
    if kind == "f" and series.to_numpy().dtype == np.float32:  # 0.1 stays 0.1, as in a text file
        return Column.of(np.fromiter(map(str, series.to_numpy()), np.float64))
    if kind in "fb":
        return Column.of(np.asarray(series.to_numpy(float, na_value=np.nan), np.float64))
    codes, distinct = pd.factorize(series.map(_text) if series.dtype == object else series, use_na_sentinel=False)
    return typed(codes, map(_text, distinct.astype(object)))


def _text(cell: object) -> str:
    if isinstance(cell, str):
        return cell
    if cell is None or cell is pd.NA or cell is pd.NaT:
        return ""
    return cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else spell(cell)
