"""A spec's roles, derived columns and filters, applied to a table."""

import math
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import numpy as np

from mflc.compiler.model import DataRules
from mflc.grammar.formula import COMPARISONS, Apply, Formula, Name, Number, Text
from mflc.runtime.arrays import Floats, Mask
from mflc.runtime.data.clock import Clock
from mflc.runtime.data.table import MISSING, Column, Table, column_name

BLQ_FLAGS = ("BLQ", "CENS", "BQL", "BLOQ")
EVENT_COLUMNS = ("ID", "TIME", "AMT", "RATE", "II", "ADDL", "SS", "EVID", "MDV", "CMT", "ADMID")
TYPED_BLQ = re.compile(r"(?:(?:BLQ|BQL|BLOQ|BLLOQ)\s*\(?)?<=?\s*\(?(.*?)\)?|BLQ|BQL|BLOQ|BLLOQ", re.I)

_ZERO_IF_EMPTY = (*EVENT_COLUMNS[2:], *BLQ_FLAGS)
_MISSING_CODE = -99
_OTHER_CODES = (-999, -9999)  # missing only in a column without other negative numbers
_EXCLUSIONS = ("IGNORE", "IGNORED", "IGNORED_LINE", "EXCLUDE", "EXCLUDED", "EXCL")
_TIME_UNIT = re.compile(r"[(\[]?(s|sec|second|min|minute|h|hr|hour|d|day|wk|week|hh:mm)s?[)\]]?", re.I)
_USUAL_NAMES = {
    "ID": ("SUBJECT", "SUBJ", "SUBJID", "USUBJID", "PATIENT", "PAT"),
    "TIME": ("T", "HOURS", "HOUR", "HR", "TAFD", "TSFD"),
    "AMT": ("DOSE", "AMOUNT"),
    "DV": ("CONC", "CONCENTRATION", "Y", "OBS", "OBSERVATION", "CP", "LNDV"),
}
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


def expected_names(rules: DataRules) -> set[str]:
    usual = (name for names in _USUAL_NAMES.values() for name in names)
    return {*EVENT_COLUMNS, "DV", *usual, *(column_name(column) for _, column in rules.roles)}


def formula_names(rules: DataRules) -> set[str]:
    """The columns that a FILTER or a DERIVE reads."""
    return {name for formula in (*rules.filters, *dict(rules.derived).values()) for name in formula.names()}


def apply_rules(table: Table, rules: DataRules, required: tuple[str, ...]) -> None:
    """Leaves the rows that pass the filters, with each role and derived column under its name."""
    roles = {role: column_name(column) for role, column in rules.roles}
    _check_names(table, rules, roles, required)
    _blank_codes(table, {roles.get(name, name) for name in ("ID", "TIME")})
    table.columns |= {role: table.columns[name] for role, name in roles.items() if name in table.columns}
    clock = None
    if "ID" in table.columns and "TIME" in table.columns:
        if len(table.lines) and _TIME_UNIT.fullmatch(table.columns["TIME"].cell(0)):
            table.keep(np.arange(len(table.lines)) > 0, "units, which are not read")
        ids, resets = table.columns["ID"].codes, np.isin(zero_filled(table, "EVID"), (3, 4))
        clock = Clock(table, ids if rules.sorted else np.cumsum(np.diff(ids, prepend=-1) != 0), resets)
        clock.convert(dict(rules.units).get("TIME", "h"), derived="TIME" in dict(rules.derived))

    # Text in arithmetic is a fault only in a row that the filters keep.
    misused: list[tuple[Mask, Formula]] = []
    for name, formula in rules.derived:
        column, unread = _derive(table, formula)
        misused.append((unread, formula))
        table.columns |= dict.fromkeys([name, *(role for role in roles if roles[role] == name)], column)
    verdicts = [_evaluate(formula, table) for formula in rules.filters]
    kept = np.ones(len(table.lines), bool)
    for verdict in verdicts:
        kept &= verdict != 0
    if clock:
        clock.report(kept)
    for rows, formula in misused:
        _report_undecided(table, rows & kept, formula, "DERIVE")
    for verdict, formula in zip(verdicts, rules.filters, strict=True):
        _report_undecided(table, np.isnan(verdict) & kept, formula, "FILTER")
    if len(kept) and not kept.any():
        table.report("data-empty", "no row passes " + " and ".join(f"FILTER({f})" for f in rules.filters))
        table.stop_on_errors()
    for formula in rules.filters:
        table.keep(verdicts[0] != 0, f"left out by FILTER({formula})")
        verdicts = [verdict[verdicts[0] != 0] for verdict in verdicts[1:]]
    _check_exclusions(table, rules)
    if "TIME" not in dict(rules.derived):
        time = table.columns["TIME"].values
        table.fault(
            (time == _MISSING_CODE) & (time[time < 0] == _MISSING_CODE).all(),
            "data-missing-value",
            "TIME is -99, which may be a time or the code for a missing one",
            "every row needs its TIME; DERIVE(TIME = TIME) says that -99 is one",
        )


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


def _blank_codes(table: Table, spared: Collection[str]) -> None:
    for name in (name for name in table.columns if name not in spared):
        values = table.columns[name].values
        coded, other = values == _MISSING_CODE, np.isin(values, _OTHER_CODES)
        if other.any() and (coded | other)[values < 0].all():
            table.notes.append(f"{values[other.argmax()]:g} in {name} is a missing value")
            coded |= other
        if coded.any():
            table.columns[name] = replace(table.columns[name], values=np.where(coded, np.nan, values))


def _check_exclusions(table: Table, rules: DataRules) -> None:
    """A flag that a control stream or a Monolix project would act on."""
    used = {*formula_names(rules), *dict(rules.roles).values()}
    for name in (n for n in _EXCLUSIONS if n in table.columns and n not in used):
        message = f"{name} marks this row, which is used all the same"
        table.warn(
            zero_filled(table, name) != 0, "data-marked", message, f'FILTER({name} == "." OR {name} == 0) drops it'
        )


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


def _check_names(table: Table, rules: DataRules, roles: Mapping[str, str], required: tuple[str, ...]) -> None:
    known = {*table.columns, *(role for role, name in roles.items() if name in table.columns)}
    absent: dict[str, str] = {}
    for name, formula in rules.derived:
        absent |= {n: f"DERIVE({name} = {formula})" for n in formula.names() if n not in {*known, "EVID", "MDV"}}
        known |= {name, *(role for role in roles if roles[role] == name)}
    absent |= {n: f"COLUMN({r} = {n})" for r, n in roles.items() if n not in known and (r != "DV" or r in required)}
    known |= set(roles)
    for formula in rules.filters:
        absent |= {n: f"FILTER({formula})" for n in formula.names() if n not in {*known, "EVID", "MDV"}}
    absent |= {name: "" for name in required if name not in known}
    for name, use in absent.items():
        others = [n for n in table.columns if use or n not in (*EVENT_COLUMNS, "DV")]
        close = [n for n in _USUAL_NAMES.get(name, ()) if n in others] or get_close_matches(name, others, 1)
        hint = f"the columns are {', '.join(table.columns)}"
        if not use:
            hint = f"COLUMN({name} = {close[0] if close else 'name'}) gives another column this role; {hint}"
        hint = f"did you mean {close[0]}? {hint}" if close else hint
        table.report("data-missing-column", f"there is no column {name}" + (use and f", which {use} needs"), hint)
    if absent:
        table.stop_on_errors()


def _derive(table: Table, formula: Formula) -> tuple[Column, Mask]:
    """The new column, and the rows in which it has no value because text was used as a number."""
    unread = np.zeros(len(table.lines), bool)
    if isinstance(formula, Name) and formula.name in table.columns:
        return table.columns[formula.name], unread
    labels = sorted(_labels(formula))
    column = Column.of(_evaluate(formula, table, labels))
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


def _evaluate(formula: Formula, table: Table, labels: list[str] | None = None) -> Floats:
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
            return np.where(column.missing, 0.0, column.values) if name in _ZERO_IF_EMPTY else column.values
        case Apply("==" | "!=" as operator, (Name(name), Text(value)) | (Text(value), Name(name))) if (
            name in table.columns
        ):
            return np.where(_matches(table, name, value) == (operator == "=="), 1.0, 0.0)
        case Apply("IF", (condition, yes, no)):
            test = _evaluate(condition, table)
            chosen = np.where(test != 0, _evaluate(yes, table, labels), _evaluate(no, table, labels))
            return np.where(np.isnan(test), np.nan, chosen)
        case Apply(operator, arguments):
            values = np.array([_evaluate(argument, table) for argument in arguments])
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


def _report_undecided(table: Table, rows: Mask, formula: Formula, statement: str) -> None:
    for name in (name for name in formula.names() if name in table.columns):
        column, use = table.columns[name], f"{formula} in {statement}"
        hint = f'compare text in quotation marks, as in {name} == "..."'
        table.fault(rows & column.text, "data-text", f"{name} is text in this row, but {use} needs a number", hint)
        rows = rows & ~column.text
        if statement == "FILTER" and name not in _ZERO_IF_EMPTY:
            hint = f'{name} == "." OR ... keeps such rows, and {name} != "." AND ... drops them'
            table.fault(rows & column.missing, "data-filter", f"{name} is missing, so {use} is undecided", hint)
            rows = rows & ~column.missing
    table.fault(rows, "data-filter", f"{formula} in {statement} has no value in this row")
