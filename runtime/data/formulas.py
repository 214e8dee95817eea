"""The formulas of DERIVE and FILTER, worked out on a table's columns."""

import math
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

import numpy as np

from mflc.grammar.formula import COMPARISONS, Apply, Formula, Name, Number, Text
from mflc.runtime.arrays import Floats, Mask
from mflc.runtime.data.columns import (
    ZERO_IF_EMPTY,
    category_key,
    event_ids,
    is_typed_blq,
)
from mflc.runtime.data.table import MISSING, Column, Table

OPERATIONS: dict[str, Callable[..., Any]] = {
    **dict(zip("+-*/^", (np.add, np.subtract, np.multiply, np.divide, np.power), strict=True)),
    **dict(
        zip(COMPARISONS, (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal), strict=True)
    ),
    "NEG": np.negative,
    "NOT": np.logical_not,
    "AND": np.logical_and,
    "OR": np.logical_or,
    "EXP": np.exp,
    "LOG": np.log,
    "SQRT": np.sqrt,
    "ABS": np.abs,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "EXPIT": lambda x: 1 / (1 + np.exp(-x)),
    "LOGIT": lambda x: np.log(x / (1 - x)),
    "EXPREL": lambda x: np.where(x == 0, 1.0, np.expm1(x) / x),
    "LGAMMA": np.vectorize(lambda x: math.lgamma(x) if 0 < x < 1e300 else np.nan, otypes=[float]),
}


def derive(table: Table, formula: Formula) -> tuple[Column, Mask]:
    """The new column, and the rows in which it has no value because text was used as a number."""
    unread = np.zeros(len(table.lines), bool)
    if isinstance(formula, Name) and formula.name in table.columns:
        return table.columns[formula.name], unread
    labels = sorted(_labels(formula))
    column = Column.of(evaluate(formula, table, labels))
    if labels:
        codes = np.nan_to_num(column.values, nan=len(labels)).astype(np.int64)
        column = Column(np.full(len(codes), np.nan), codes < len(labels), np.array([*labels, ""], object), codes)
    below = unread.copy()
    for source in (table.columns[name] for name in formula.names() if name in table.columns):
        typed = source.map_text(is_typed_blq, bool)
        below |= typed & column.missing
        unread |= source.text & ~typed & column.missing
    if below.any():  # a rescaled concentration is still below the limit
        spellings = np.append(column.spellings, np.array(["BLQ"], object))
        column = Column(
            column.values, column.text | below, spellings, np.where(below, len(spellings) - 1, column.codes)
        )
    return column, unread


def _labels(formula: Formula) -> set[str]:
    """The categories that a formula such as IF(AGE < 18, "child", "adult") gives; none if it can give a number."""
    if isinstance(formula, Apply) and formula.operator == "IF":
        yes, no = map(_labels, formula.arguments[1:])
        return yes | no if yes and no else set()
    return {formula.value} if isinstance(formula, Text) else set()


def evaluate(formula: Formula, table: Table, labels: list[str] | None = None) -> Floats:
    """NaN where the result depends on a cell that is missing or text."""
    match formula:
        case Number(value):
            return np.full(len(table.lines), float(value))
        case Text(value) if labels:
            return np.full(len(table.lines), float(labels.index(value)))
        case Name("EVID"):
            return event_ids(table)
        case Name("MDV") if "MDV" not in table.columns:
            return np.where((event_ids(table) != 0) | ("DV" in table.columns and table.columns["DV"].missing), 1.0, 0.0)
        case Name(name):
            column = table.columns[name]
            return np.where(column.missing, 0.0, column.values) if name in ZERO_IF_EMPTY else column.values
        case Apply("==" | "!=" as operator, (Name(name), Text(value)) | (Text(value), Name(name))) if (
            name in table.columns
        ):
            return np.where(_matches(table, name, value) == (operator == "=="), 1.0, 0.0)
        case Apply("IF", (condition, yes, no)):
            test = evaluate(condition, table)
            chosen = np.where(test != 0, evaluate(yes, table, labels), evaluate(no, table, labels))
            return np.where(np.isnan(test), np.nan, chosen)
        case Apply(operator, arguments):
            values = np.array([evaluate(argument, table) for argument in arguments])
            unknown = np.isnan(values).any(axis=0)
            if operator in ("AND", "OR"):  # one side can settle it
                unknown &= ~((values == 0) if operator == "AND" else (np.abs(values) > 0)).any(axis=0)
            with np.errstate(all="ignore"):
                return np.where(unknown, np.nan, OPERATIONS[operator](*values))
    table.report("data-text", f"the text {formula} can only be compared with a column, by == or !=")
    return np.ones(len(table.lines))


def _matches(table: Table, name: str, category: str) -> Mask:
    column = table.columns[name]
    if category.upper() in MISSING:
        return column.missing
    found: Mask = column.map(lambda cell: category_key(cell) == category_key(category), bool)
    if not found.any():
        close = get_close_matches(category, [str(cell) for cell in column.spellings[:1000]], 1)
        hint = f'did you mean "{close[0]}"?' if close else None
        table.report("data-category", f'{name} is never "{category}"', hint, "warning")
    return found


def report_undecided(table: Table, rows: Mask, formula: Formula, statement: str) -> None:
    for name in (name for name in formula.names() if name in table.columns):
        column, use = table.columns[name], f"{formula} in {statement}"
        hint = f'compare text in quotation marks, as in {name} == "..."'
        table.fault(rows & column.text, "data-text", f"{name} is text in this row, but {use} needs a number", hint)
        rows = rows & ~column.text
        if statement == "FILTER" and name not in ZERO_IF_EMPTY:
            hint = f'{name} == "." OR ... keeps such rows, and {name} != "." AND ... drops them'
            table.fault(rows & column.missing, "data-filter", f"{name} is missing, so {use} is undecided", hint)
            rows = rows & ~column.missing
    table.fault(rows, "data-filter", f"{formula} in {statement} has no value in this row")
