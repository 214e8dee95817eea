"""Samples below the limit of quantification, by Beal's methods (J Pharmacokinet Pharmacodyn 2001;28:481)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mflc.compiler.model import DataRules
from mflc.grammar.diagnostic import count
from mflc.runtime.arrays import Floats, Integers, Mask
from mflc.runtime.data.columns import BLQ_FLAGS, TYPED_BLQ, is_typed_blq, zero_filled
from mflc.runtime.data.table import Table

_EFFECTS = {
    "M1": "dropped",
    "M3": "scored by the probability of lying below it",
    "M4": "scored by the probability of lying between zero and it",
    "M5": "set to half the limit",
    "M6": "set to half the limit where first in a run, otherwise dropped",
    "M7": "set to zero",
}


def marked_blq(table: Table) -> Mask:
    """Rows that the data themselves mark, by a flag or by text in DV."""
    marked = np.zeros(len(table.lines), bool)
    for name in BLQ_FLAGS:
        marked |= zero_filled(table, name) != 0
    return marked | ("DV" in table.columns and table.columns["DV"].map_text(is_typed_blq, bool))


def apply_blq(table: Table, records: NDArray[Any], rules: DataRules, marked: Mask, segment: Integers) -> Mask:
    """Changes the scored records, whose DV is NaN where it is not a number, and returns those to drop."""
    scored, dv = records["scored"], records["dv"]
    flags = [name for name in BLQ_FLAGS if name in table.columns]
    for name in flags:
        table.fault(
            scored & ~np.isin(zero_filled(table, name), (0, 1)),
            "data-blq",
            f"{name} must be 0, or 1 for a sample below the limit; other kinds of censoring are not supported",
            f"FILTER({name} == 0 OR {name} == 1) drops such rows",
        )
    _check_scale(table, rules)
    limit = _limits(table, dv, rules)
    below: Mask = scored & marked
    if "LLOQ" not in table.columns and (limit[below] > 0).all() and rules.lloq is None:
        table.put("LLOQ", below, limit)  # the data state it, in DV
    if rules.blq and (not flags or (rules.lloq is not None and "LLOQ" in table.columns)):
        below |= scored & (dv < limit)
    table.warn(
        scored & ~below & (dv < limit),
        "data-blq",
        "DV is below the limit of quantification, but is scored as measured because "
        + (f"{flags[0]} is 0" if flags else "the spec has no BLQ statement"),
    )
    method = rules.blq or "M1"
    if method != "M1":
        table.warn(
            marked & ~scored & (records["delivery"] == 0) & (zero_filled(table, "MDV") == 1),
            "data-blq",
            f"this BLQ sample has MDV = 1, so BLQ({method}) leaves it out",
            "give it MDV = 0 to have it scored",
        )
    if not below.any():
        if rules.blq and not flags and np.isnan(limit).all() and not marked.any():
            hint = f"give the limit, as in BLQ({method}, 0.1), or add a BLQ or LLOQ column"
            table.report("data-blq", f"BLQ({method}) has no way to tell which samples are below the limit", hint)
        elif rules.blq:
            table.report("data-blq", f"BLQ({method}) changes nothing: no sample is below the limit", None, "warning")
        return below

    table.warn(
        below & (np.cumsum(below) == 1),
        "data-blq",
        f"{count(int(below.sum()), 'sample')} below the limit of quantification: {_EFFECTS[method]} ({method})",
        None if rules.blq else "BLQ(M3) uses them; BLQ(M1) states that they are to be dropped",
    )
    if method == "M1":
        return below
    if method != "M7":
        hint = f"give it, as in BLQ({method}, 0.1), or add an LLOQ column"
        table.fault(below & ~(limit > 0), "data-blq", f"BLQ({method}) needs a positive limit for this sample", hint)
    if method in ("M3", "M4"):
        if "CENS" in flags and "LIMIT" in table.columns:
            end = table.columns["LIMIT"].values
            table.fault(
                below & np.isfinite(end) & ((end != 0) | (method == "M3")),
                "data-blq",
                "LIMIT asks for censoring in an interval, which is not supported",
                "BLQ(M4) puts the interval's lower end at zero",
            )
        records["censored"] = below
        records["limit"][below] = limit[below]
    dv[below] = 0 if method == "M7" else limit[below] / (2 if method in ("M5", "M6") else 1)
    dropped = np.zeros(len(below), bool)
    if method == "M6":
        rows = np.flatnonzero(scored)
        series = zero_filled(table, "DVID")
        rows = rows[np.lexsort((series[rows], segment[rows]))]
        now, before = rows[1:], rows[:-1]
        dropped[now] = below[now] & below[before] & (segment[now] == segment[before]) & (series[now] == series[before])
    return dropped


def restore_blq(table: Table, records: NDArray[Any], rules: DataRules, lost: Mask) -> NDArray[Any]:
    """The records with these samples as censored ones. Their limit is 0 where the data do not state it."""
    whole, limit = records.copy(), _limits(table, records["dv"], rules)
    whole["scored"][lost] = whole["censored"][lost] = True
    whole["dv"][lost] = whole["limit"][lost] = np.where(limit > 0, limit, 0)[lost]
    return whole


def _check_scale(table: Table, rules: DataRules) -> None:
    """A limit in the file is on the scale of the file's DV, which a formula may have changed."""
    roles, derived = dict(rules.roles), dict(rules.derived)
    dv, lloq = ({name, roles.get(name)} & derived.keys() for name in ("DV", "LLOQ"))
    if dv and not lloq and "LLOQ" in table.columns and rules.blq and rules.lloq is None and not rules.log_dv:
        hint = "convert it likewise, as in DERIVE(LLOQ = LLOQ / 1000); DERIVE(LLOQ = LLOQ) says that it is right"
        table.report("data-blq", "DV is derived but LLOQ is not, so the two may be in different units", hint)


def _limits(table: Table, dv: Floats, rules: DataRules) -> Floats:
    """Each row's limit on the natural scale, from the most explicit source that gives one."""
    limit = np.where(zero_filled(table, "CENS") == 1, dv, np.nan)
    if "DV" in table.columns and not rules.log_dv:
        limit = np.where(table.columns["DV"].text, table.columns["DV"].map_text(_typed_limit), limit)
    if "LLOQ" in table.columns:
        stated = table.columns["LLOQ"].values
        limit = np.where(np.isnan(stated), limit, stated)
    several = rules.several_outputs and "DVID" in table.columns
    output = zero_filled(table, "DVID") if several else np.ones(len(table.lines))
    if rules.several_outputs:  # a 0 fills the rows of a response, which may be negative
        limit = np.where((output != 1) & (limit == 0), np.nan, limit)
    limit = limit if rules.lloq is None else np.where(output == 1, rules.lloq, limit)
    return np.where(np.isin(output, rules.discrete), np.nan, limit)


def _typed_limit(cell: str) -> float:
    match = TYPED_BLQ.fullmatch(cell)
    try:
        return float((match[1] or "").replace(",", ".")) if match else np.nan
    except ValueError:
        return np.nan
