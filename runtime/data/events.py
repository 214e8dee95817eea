"""Doses and samples: from NONMEM's columns to the fields of the records."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mflc.compiler.model import DataRules
from mflc.runtime.arrays import Floats, Mask
from mflc.runtime.data.checks import MAX_CMT
from mflc.runtime.data.columns import (
    zero_filled,
)
from mflc.runtime.data.dialects import compartments
from mflc.runtime.data.study import Delivery, SteadyState
from mflc.runtime.data.table import Table

MAX_DOSES = 10_000_000  # with the repeats that ADDL asks for
_SPLIT_ROW = "put the sample on a row of its own: above the dose if it was taken before it, otherwise below"


def read_doses(table: Table, records: NDArray[Any], evid: Floats, sound: Mask) -> None:
    amount, rate, interval, repeats, steady = (zero_filled(table, n) for n in ("AMT", "RATE", "II", "ADDL", "SS"))
    dose = np.isin(evid, (1, 4)) & sound
    other = ~dose & sound
    table.fault(
        other & (amount != 0),
        "data-dose-on-other-row",
        lambda row: f"AMT is {amount[row]:g}, but EVID {evid[row]:g} is not a dose",
        "a dose has EVID 1 or 4 and a row of its own",
    )
    for name, values in (("RATE", rate), ("ADDL", repeats), ("SS", steady)):
        hint = f"if it is only carried down from the dose, write DERIVE({name} = IF(AMT > 0, {name}, 0))"
        table.fault(
            other & (amount == 0) & (values != 0),
            "data-dose-on-other-row",
            f"{name} is set on a row without a dose",
            hint,
        )

    constant = dose & (amount == 0) & (steady != 0) & (rate > 0) & (interval == 0) & (repeats == 0)
    empty = dose & (amount == 0) & ~constant
    placebo = empty & ("AMT" in table.columns and ~table.columns["AMT"].missing) & (rate == 0) & (steady == 0)
    hint = "only a constant infusion at steady state (SS 1, a positive RATE, II 0) has no amount"
    table.fault(empty & ~placebo, "data-dose", "this dose has no amount", hint)
    table.warn(placebo, "data-zero-dose", "this dose has AMT 0, and gives nothing")
    dose &= ~empty
    for name, values in (("ADDL", repeats), ("SS", steady)):
        message = f"{name} needs the dosing interval in II"
        table.fault(dose & ~constant & (values != 0) & (interval == 0), "data-dose", message)
    if "ADDL" not in table.columns:
        table.warn(dose & (interval > 0) & (steady == 0), "data-interval", "II without ADDL or SS repeats nothing")
    total = np.cumsum(np.where(dose, np.minimum(repeats, MAX_DOSES) + 1, 0))
    over = total > MAX_DOSES
    message = f"with this row's ADDL the dataset has over {MAX_DOSES:,} doses, which is the limit"
    table.fault(over & (np.cumsum(over) == 1), "data-limit", message, "SS = 1 gives the steady state directly")

    records["delivery"] = np.select(
        [~dose, constant, rate > 0, rate == -1, rate == -2],
        [
            Delivery.NONE,
            Delivery.CONSTANT_INFUSION,
            Delivery.INFUSION,
            Delivery.MODELLED_RATE,
            Delivery.MODELLED_DURATION,
        ],
        Delivery.BOLUS,
    )
    records["steady"] = np.select(
        [~dose | (steady == 0), steady == 2], [SteadyState.NO, SteadyState.ADD], SteadyState.REPLACE
    )
    records["amount"] = np.where(dose, amount, 0)
    records["rate"] = np.where(dose & (rate > 0), rate, 0)
    records["interval"] = np.where(dose & ((repeats > 0) | (steady > 0)), interval, 0)
    records["repeats"] = np.where(dose, np.minimum(repeats, MAX_DOSES), 0)
    route = zero_filled(table, "ADMID")
    records["cmt"] = np.where(dose & (route > 0), route, compartments(table)).clip(0, MAX_CMT)


def read_samples(
    table: Table, records: NDArray[Any], evid: Floats, sound: Mask, marked: Mask, rules: DataRules, need_dv: bool
) -> Mask:
    """Fills in DV and what is scored, and returns the rows that MDV hides."""
    mdv = zero_filled(table, "MDV")
    dv = table.columns["DV"].values if "DV" in table.columns else np.full(len(evid), np.nan)
    given = {n: ~table.columns[n].missing if n in table.columns else np.zeros(len(evid), bool) for n in ("EVID", "MDV")}

    stray = sound & (evid != 0) & (mdv == 0) & (np.abs(dv) > 0)
    unclear = stray & (given["MDV"] | ~given["EVID"])
    table.fault(
        unclear,
        "data-dose-and-sample",
        lambda row: f"this row is both {'a dose' if evid[row] in (1, 4) else 'an event'} and a sample (DV {dv[row]:g})",
        f"{_SPLIT_ROW}; or without EVID, state READ(sample = BEFORE) or AFTER; MDV = 1 says that DV means nothing here",
    )
    table.warn(stray & ~unclear, "data-dose-and-sample", "DV is not scored on a row whose EVID is not 0", _SPLIT_ROW)
    hidden: Mask = sound & (mdv >= 100)
    message = "MDV 100 and 101 hide a row from estimation, which would lose this dose or reset"
    table.fault(hidden & np.isin(evid, (1, 3, 4)), "data-bad-value", message, "give it MDV = 1, or remove the row")
    table.warn(hidden, "data-hidden", "a row with MDV 100 or 101 is not used")

    sample = sound & (evid == 0) & (mdv == 0)
    absent = sample & np.isnan(dv) & ~marked & need_dv
    table.warn(absent, "data-missing-dv", "DV is missing, so this sample is not scored")
    records["scored"] = sample & ~absent
    with np.errstate(over="ignore"):
        records["dv"] = np.exp(dv) if rules.log_dv else dv
    measured = records["scored"] & ~marked
    table.fault(measured & np.isinf(records["dv"]), "data-not-finite", "DV is too large to be a logarithm")
    return hidden
