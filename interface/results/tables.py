"""Results as DataFrames, JSON, CSV and HTML. pandas is loaded only when a table is asked for."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from math import isfinite
from typing import TYPE_CHECKING, Any

from mflc.grammar.diagnostic import Diagnostic

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1  # of the run folder and its JSON
_FORMULA = tuple("=+-@\t\r")


def finite(value: float) -> float | None:
    return float(value) if isfinite(value) else None


def frame(rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(list(rows))


def diagnostics_json(diagnostics: Sequence[Diagnostic]) -> list[dict[str, Any]]:
    places = ("source", "line", "column", "end_line", "end_column")
    return [
        {"severity": d.severity, "code": d.code, "message": d.message, "hint": d.hint}
        | {key: getattr(d.span, key, None) or None for key in places}
        for d in diagnostics
    ]


def page(title: str, table: pd.DataFrame | None, diagnostics: Sequence[Diagnostic]) -> str:
    body = "" if table is None else table.to_html(index=False, na_rep="")
    return f"<p><b>{escape(title)}</b></p>{body}" + "".join(f"<pre>{escape(str(d))}</pre>" for d in diagnostics)


def to_json(value: object) -> str:
    return json.dumps(value, indent=2, allow_nan=False) + "\n"


def to_csv(rows: Iterable[Iterable[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    output = io.StringIO()
    guarded = (["'" + x if isinstance(x, str) and x.startswith(_FORMULA) else x for x in row] for row in rows)
    csv.writer(output, lineterminator="\n").writerows(guarded)
    return output.getvalue()


def table_rows(table: pd.DataFrame) -> list[tuple[Any, ...]]:
    """Plain values, with None for a number that is not finite."""
    columns = (table.iloc[:, k].tolist() for k in range(table.shape[1]))
    plain = ([None if isinstance(x, float) and not isfinite(x) else x for x in column] for column in columns)
    return list(zip(*plain, strict=True))


def table_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    return [dict(zip(table.columns, row, strict=True)) for row in table_rows(table)]


def table_csv(table: pd.DataFrame) -> str:
    return to_csv([table.columns, *table_rows(table)])
