"""A dataset as typed events. No later stage sees EVID, MDV or a negative RATE."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from mflc.grammar.diagnostic import Diagnostic, Span

BY_DURATION = "(duration)"  # the key of the doubt about infusions that state a duration


class Delivery(IntEnum):
    NONE = 0  # not a dose
    BOLUS = 1
    INFUSION = 2  # at the record's rate
    MODELLED_RATE = 3
    MODELLED_DURATION = 4
    CONSTANT_INFUSION = 5  # has reached steady state, and stops at this record


class SteadyState(IntEnum):
    NO = 0
    REPLACE = 1
    ADD = 2


RECORD = np.dtype(
    [
        ("time", "f8"),
        ("amount", "f8"),
        ("rate", "f8"),  # 0 unless the record states a positive one
        ("interval", "f8"),
        ("repeats", "i8"),  # ADDL
        ("dv", "f8"),  # on the natural scale, also where the file holds logarithms; 0 unless scored
        ("limit", "f8"),  # the limit of quantification where M3 or M4 needs it, otherwise 0
        ("cmt", "i4"),  # on doses ADMID, or else CMT; on other rows CMT; 0 if not given
        ("delivery", "i1"),
        ("steady", "i1"),
        ("reset", "?"),  # the compartments are emptied before this record
        ("scored", "?"),
        ("censored", "?"),  # scored as lying below the limit (M3, M4)
    ],
    align=True,
)


@dataclass(frozen=True, eq=False)
class Reading:
    """How the file became the records."""

    roles: Mapping[str, str] = field(default_factory=dict)  # from the spec, a .datainfo or the columns' names
    dropped: Mapping[str, NDArray[np.int64]] = field(default_factory=dict)  # lines, by the reason
    notes: tuple[str, ...] = ()
    changing: tuple[str, ...] = ()  # the columns whose value between two rows depends on the rule
    doubts: Mapping[str, Diagnostic] = field(default_factory=dict)  # by column: a fault if the model uses it
    covariates: Mapping[str, str] = field(default_factory=dict)  # a .datainfo's: categorical, continuous or weight
    units: Mapping[str, str] = field(default_factory=dict)  # a .datainfo's, by role


@dataclass(frozen=True, eq=False)
class Study:
    """Records in file order, after the spec's filters and its BLQ method."""

    source: str
    records: NDArray[np.void]
    starts: NDArray[np.int64]  # subject i has records[starts[i]:starts[i + 1]]
    ids: tuple[str, ...]  # as the file spells them
    lines: NDArray[np.int64]  # each record's line in the file (for a DataFrame, its position from 1)
    columns: Mapping[str, NDArray[np.float64]]  # every column by upper-case name and by role; NaN where missing
    levels: Mapping[str, tuple[str, ...]]  # for a text column: its sorted categories, which `columns` indexes
    warnings: tuple[Diagnostic, ...] = ()
    reading: Reading = field(default_factory=Reading)
    whole: "Study | None" = None  # with the samples that M1 or M6 left out, as censored ones; for predictive checks

    @property
    def n_subjects(self) -> int:
        """Subjects with a scored observation; the others do not enter the likelihood."""
        return int(np.count_nonzero(np.add.reduceat(self.records["scored"], self.starts[:-1], dtype=int)))

    @property
    def n_observations(self) -> int:
        return int(np.count_nonzero(self.records["scored"]))

    def span(self, record: int) -> Span:
        return Span(self.source, int(self.lines[record]))
