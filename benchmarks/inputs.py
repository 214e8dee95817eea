"""The inputs of `python -m benchmarks`: studies simulated from a seed, and specs of three sizes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd

import mflc
from benchmarks.shared import with_values

SIZES = ("small", "usual", "ten-times")
HOURS = (0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 22)
VALUES = {"POP_CL": 4, "POP_VC": 40, "POP_MAT": 1, "POP_MDT": 0.7, "POP_QP1": 8, "POP_VP1": 60, "POP_CLMM": 6}
VALUES |= {"POP_KM": 3, "POP_CLWT": 0.75, "POP_CLCRCL": 0.6, "SIGMA_PROP": 0.015}
VALUES |= {"IIV_CL_IIV_VC": 0.02, "IIV_CLMM_IIV_VC": 0.02, "IOV_CL": 0.04, "IOV_MAT": 0.06}
VARIANCE = 0.09  # of any other eta


@dataclass(frozen=True)
class Kind:
    counted: str
    small: int
    usual: int
    spec: Callable[[int], str]
    records: Callable[[np.random.Generator, int], pd.DataFrame] | None = None

    def count(self, size: str) -> int:
        return (self.small, self.usual, 10 * self.usual)[SIZES.index(size)]


def records(random, subjects: int, hours=HOURS, samples: int = 12, visits=(0,), days=(0,)) -> pd.DataFrame:
    """A dose on each of `days`. At a visit, one sample from each of `samples` parts of `hours`, up to 8% off time."""
    rows = []
    for subject in range(1, subjects + 1):
        weight, clearance = random.lognormal(np.log([70, 90]), 0.25).round(1)
        renal = (clearance * random.lognormal(0, 0.2, len(days))).round(1)
        for day, crcl in zip(days, renal, strict=True):
            own = subject, weight, crcl, max(1, sum(visit <= day for visit in visits))
            rows.append((*own, 24 * day, 100 * 2 ** (subject % 3)))
            for part in np.array_split(hours, samples) if day in visits else ():
                rows.append((*own, round(24 * day + random.choice(part) * random.uniform(0.92, 1.08), 3), 0))
    return pd.DataFrame(rows, columns=["ID", "WT", "CRCL", "OCC", "TIME", "AMT"])


def _oral(features: str = "") -> Callable[[int], str]:
    return lambda _: f"ROUTE(ORAL); {features}"


def _space(count: int) -> str:
    """About 34 structures and one line for each of `count`."""
    structures = f"ABSORPTION([FO, ZO, SEQ-ZO-FO]); LAGTIME(*); TRANSITS(0..{count - 1}, *); PERIPHERALS(0..2)"
    lines = (f"derive(SIZE_{k}=(WT/70)^{k / count})" for k in range(count))
    return "\n".join(["ROUTE(ORAL); ELIMINATION([FO, MM, ZO, MIX-FO-MM])", structures, *lines])


_WEIGHT = "COVARIATE(CL, WT, POW); REFERENCE(WT, 70)"
_IOV = _oral("IOV([CL, MAT], EXP)")
KINDS = {
    "sparse": Kind("subjects", 30, 200, _oral(_WEIGHT), lambda r, n: records(r, n, samples=3)),
    "rich": Kind("subjects", 12, 50, _oral("TRANSITS(3); PERIPHERALS(1)"), records),
    "pilot": Kind("subjects", 8, 16, _oral(), lambda r, n: records(r, n, samples=6)),
    "long": Kind("daily doses", 7, 60, _oral(), lambda r, n: records(r, 40, HOURS, 6, (0, n - 1), range(n))),
    "iov": Kind("subjects", 10, 40, _IOV, lambda r, n: records(r, n, HOURS, 6, (0, 7, 14), (0, 7, 14))),
    "occasions": Kind("occasions", 2, 3, _IOV, lambda r, n: records(r, 12, HOURS, 4, *[range(0, 7 * n, 7)] * 2)),
    "varying": Kind(
        "subjects",
        10,
        50,
        _oral("COVARIATE(CL, CRCL, POW); REFERENCE(CRCL, 90)"),
        lambda r, n: records(r, n, HOURS, 4, (0, 6, 13), range(14)),
    ),
    "saturable": Kind("subjects", 10, 40, _oral("ELIMINATION(MM)"), records),
    "space": Kind("counts of transits", 2, 10, _space),
    "chain": Kind("transits", 1, 5, lambda n: f"ROUTE(ORAL); TRANSITS({n}); PERIPHERALS(1)"),
}


def truth(spec: str, seed: int) -> str:
    """The spec with values, each within a fifth of the table's."""
    random, names = np.random.default_rng(seed), [row["name"] for row in mflc.show(spec).parameters]
    return with_values(spec, {name: round(VALUES.get(name, VARIANCE) * random.uniform(0.8, 1.2), 4) for name in names})


def observed(spec: str, design: pd.DataFrame, seed: int) -> pd.DataFrame:
    """The design with samples drawn from a spec that has every value."""
    data = design.copy()
    data.loc[data["AMT"] == 0, "DV"] = mflc.simulate(spec, design=design, seed=seed).table["DV"].to_numpy()
    return data


@cache
def study(name: str, count: int, seed: int) -> pd.DataFrame:
    spec = KINDS[name].spec(count)
    design = KINDS[name].records(np.random.default_rng(seed), count)
    unused = [column for column, word in (("OCC", "IOV"), ("CRCL", "CRCL")) if word not in spec]
    return observed(truth(spec, seed), design.drop(columns=unused), seed)
