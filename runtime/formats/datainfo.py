"""Pharmpy's description of a dataset, in the flat layout and in that of Pharmpy 2."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic, Span
from mflc.runtime.data.table import Table, column_name

SUFFIX = ".datainfo"

_MAX_BYTES = 10_000_000
_DATA_SUFFIXES = (".csv", ".dta", ".dat", ".txt", ".tsv", ".prn")
_DATES = ("DATE", "DAT1", "DAT2", "DAT3")  # these act even when dropped, as in NONMEM
_SYMBOLS = {"milli": "m", "micro": "u", "nano": "n", "pico": "p", "gram": "g", "liter": "L", "mole": "mol"}
_ROLES = {
    **{kind: kind.upper() for kind in ("id", "dv", "dvid", "rate", "ii", "ss", "mdv", "admid", "lloq", "blq")},
    **{"idv": "TIME", "dose": "AMT", "additional": "ADDL", "event": "EVID", "compartment": "CMT"},
}


@dataclass(frozen=True)
class Entry:
    name: str
    kind: str
    drop: bool
    unit: str
    categorical: bool
    descriptor: str | None


@dataclass(frozen=True)
class DataInfo:
    path: Path
    data: Path
    entries: tuple[Entry, ...]
    missing: str | None
    filtered: bool  # Pharmpy's model ignored some rows of the file

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    @property
    def roles(self) -> dict[str, str]:
        roles: dict[str, str] = {}
        for entry in (e for e in self.entries if e.kind in _ROLES and not e.drop):
            role = "MDV" if entry.name == "MDV" else _ROLES[entry.kind]  # without EVID, Pharmpy calls MDV the event
            if roles.setdefault(role, entry.name) != entry.name:
                message = f"both {roles[role]} and {entry.name} have the type {entry.kind}"
                refuse("data-info", message, Span(str(self.path), 1), "give that type to one column")
        return roles

    @property
    def covariates(self) -> dict[str, str]:
        return {
            e.name: "categorical" if e.categorical else "weight" if e.descriptor == "body weight" else "continuous"
            for e in self.entries
            if e.kind == "covariate" and not e.drop
        }


def find_datainfo(path: Path) -> DataInfo | None:
    """The one that is named, or else the one beside the dataset."""
    named = path.suffix.lower() == SUFFIX
    own = path if named else path.parent / f"{path.stem}{SUFFIX}"
    try:
        if not (named or own.is_file()):
            return None
        with own.open(encoding="utf-8-sig") as file:
            info = json.loads(file.read(_MAX_BYTES))
        if (version := info.get("__version__", 1)) != 1:
            raise ValueError(f"it has version {version}, and mflc reads version 1")
        selectors = {column.get("variable_id") for column in info["columns"]}
        entries = tuple(_entry(column, selectors) for column in info["columns"])
        data = _dataset(own, info.get("path")) if named else path
        filtered = any(step["class"] == "Ignore" for step in (info.get("provenance") or {}).get("operations", ()))
        token = info.get("missing_data_token")
        return DataInfo(own, data, entries, None if token is None else str(token), filtered)
    except json.JSONDecodeError as error:
        refuse("data-info", f"this is not JSON: {error.msg}", Span(str(own), error.lineno, error.colno))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else getattr(error, "strerror", error)
        refuse("data-info", f"cannot read {own} as Pharmpy's description of a dataset: {cause}", None)


def describe(table: Table, info: DataInfo, wanted: Collection[str]) -> None:
    """Gives the columns their names and missing values, and removes the dropped ones that are not `wanted`."""
    names, own = info.names, list(table.columns)
    if absent := [e.name for e in info.entries if e.name not in own and not e.drop]:
        if len(names) != len(own) or any(a != b and a in own for a, b in zip(names, own, strict=False)):
            message = f"{info.path} describes other columns than this file has: there is no {', '.join(absent)}"
            table.report("data-info", message, "bring it up to date, or remove it")
            table.stop_on_errors()
        table.columns = dict(zip(names, table.columns.values(), strict=True))  # by position, as in $INPUT
        table.notes += [f"the column {b} is named {a}" for a, b in zip(names, own, strict=True) if a != b]
    table.notes.append(f"{info.path.name} describes the columns")
    dropped = [e.name for e in info.entries if e.drop and e.name in table.columns and e.name not in (*_DATES, *wanted)]
    table.columns = {name: column for name, column in table.columns.items() if name not in dropped}
    table.notes += [f"it drops {', '.join(dropped)}"] * bool(dropped)
    number = np.nan
    with suppress(ValueError):
        number = float(info.missing or "nan")
    for name, column in table.columns.items():
        gap = (column.values == number) | column.map_text(lambda cell: cell == info.missing, bool)
        table.columns[name] = replace(column, values=np.where(gap, np.nan, column.values), text=column.text & ~gap)
    if info.filtered:
        message, hint = "Pharmpy's model ignored some rows, and mflc reads them all", "FILTER(...) leaves rows out"
        table.diagnostics.append(Diagnostic("data-info", message, Span(str(info.path), 1), hint, "warning"))


def _entry(column: dict[str, Any], selectors: Collection[str | None]) -> Entry:
    variable = column.get("variable_mapping", column)
    if column.get("variable_id") is not None:  # one variable for each DVID, of which the first is the drug
        variable = variable[min(variable, key=int)]
    facts = variable.get("properties", variable)
    kind = "dvid" if column["name"] in selectors else str(variable.get("type", "unknown"))
    categorical = variable.get("scale") in ("nominal", "ordinal") or variable.get("continuous") is False
    unit = re.sub("|".join(_SYMBOLS), lambda name: _SYMBOLS[name[0]], str(facts.get("unit") or "1"))
    unit = "" if unit == "1" else unit
    return Entry(
        column_name(column["name"]), kind, bool(column.get("drop")), unit, categorical, facts.get("descriptor")
    )


def _dataset(own: Path, stated: str | None) -> Path:
    if stated:
        return own.parent / stated.replace("\\", "/")
    beside = [path for suffix in _DATA_SUFFIXES if (path := own.with_suffix(suffix)).is_file()]
    if len(beside) != 1:
        found = " and ".join(path.name for path in beside) or "no file of its name"
        refuse("data-info", f"{own} has no path, and beside it lies {found}", None, "name the dataset itself")
    return beside[0]
