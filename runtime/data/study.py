"""A dataset as typed events. No later stage sees EVID, MDV or a negative RATE."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property, wraps
from typing import Concatenate, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from mflc.grammar.diagnostic import Diagnostic, Span
from mflc.runtime.arrays import Floats, Integers, Mask, median

BY_DURATION = "(duration)"  # the key of the doubt about infusions that state a duration
_MOST_RESULTS = 256
P = ParamSpec("P")
T = TypeVar("T")


def per_study(function: Callable[Concatenate["Study", P], T]) -> Callable[Concatenate["Study", P], T]:
    """Keeps each result while its study lives, so none may refer to the study, and no caller may change one."""
    known: WeakKeyDictionary[Study, dict[object, T]] = WeakKeyDictionary()

    @wraps(function)
    def remembering(study: "Study", /, *arguments: P.args, **options: P.kwargs) -> T:
        results, key = known.setdefault(study, {}), (*arguments, *options.items())
        if key not in results:
            if len(results) >= _MOST_RESULTS:
                results = known[study] = {}
            results[key] = function(study, *arguments, **options)
        return results[key]

    return remembering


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
    dropped: Mapping[str, Integers] = field(default_factory=dict)  # lines, by the reason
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
    starts: Integers  # subject i has records[starts[i]:starts[i + 1]]
    ids: tuple[str, ...]  # as the file spells them
    lines: Integers  # each record's line in the file (for a DataFrame, its position from 1)
    columns: Mapping[str, Floats]  # every column by upper-case name and by role; NaN where missing
    levels: Mapping[str, tuple[str, ...]]  # for a text column: its sorted categories, which `columns` indexes
    warnings: tuple[Diagnostic, ...] = ()
    reading: Reading = field(default_factory=Reading)
    whole: "Study | None" = None  # with the samples that M1 or M6 left out, as censored ones; for predictive checks

    @cached_property
    def design(self) -> "Design":
        return Design(self.records, self.starts)

    @cached_property
    def n_subjects(self) -> int:
        """Subjects with a scored observation; the others do not enter the likelihood."""
        return int(np.count_nonzero(np.add.reduceat(self.records["scored"], self.starts[:-1], dtype=int)))

    @property
    def n_observations(self) -> int:
        return int(np.count_nonzero(self.records["scored"]))

    @per_study
    def median(self, column: str) -> float:
        """Of the subjects' medians, so that one with many records counts once. Missing values do not count."""
        known = ~np.isnan(values := self.columns[column])
        values, subject = values[known], self.design.subject[known]
        values, counts = values[np.lexsort((values, subject))], np.bincount(subject)
        ends, counts = np.cumsum(counts)[counts > 0], counts[counts > 0]
        return median((values[ends - 1 - counts // 2] + values[ends - (counts + 1) // 2]) / 2)

    def label(self, column: str, value: float) -> str:
        """A value of a column as the user would write it: its category, or else the number."""
        return self.levels[column][int(value)] if column in self.levels else f"{value:.15g}"

    def span(self, record: int) -> Span:
        return Span(self.source, int(self.lines[record]))


class Design:
    """What a study's records say of its dosing and sampling, whatever the model."""

    def __init__(self, records: NDArray[np.void], starts: Integers) -> None:
        self.records, self.starts = records, starts
        self.subject: Integers = np.arange(len(starts) - 1).repeat(starts[1:] - starts[:-1])
        self.scored: Mask = records["scored"]
        self.dosed: Mask = records["delivery"] != Delivery.NONE
        self.first: Mask = starts[self.subject] == np.arange(len(records))
        self.period: Integers = np.cumsum(self.first | records["reset"])  # between two emptyings
        self._outputs: dict[int, Design] = {}

    def of_output(self, dvid: int, rows: Mask) -> "Design":
        """The design in which only the samples among these rows are scored. It is made once for each DVID."""
        if dvid not in self._outputs:
            part = Design(self.records, self.starts)
            part.scored = self.scored & rows
            self._outputs[dvid] = part
        return self._outputs[dvid]

    @cached_property
    def needed(self) -> Mask:
        """The records up to each subject's last scored one."""
        index = np.arange(len(self.records))
        last = np.maximum.reduceat(np.where(self.scored, index, -1), self.starts[:-1])
        needed: Mask = index <= last[self.subject]
        return needed

    @cached_property
    def order(self) -> Integers:
        """The subjects by their number of samples, dose and level, and so alike in any file order and unit."""
        dose, dv, time = (np.unique(self.records[name], return_inverse=True)[1] for name in ("amount", "dv", "time"))
        place = np.arange(len(dv)) - self.starts[self.subject]
        keys = time, dv * place, dv, dose, self.scored
        order: Integers = np.lexsort([np.add.reduceat(key, self.starts[:-1], dtype=int) for key in keys])
        return order

    @cached_property
    def deliveries(self) -> frozenset[int]:
        """How the doses are given."""
        return frozenset(self.records["delivery"][self.dosed].tolist())

    @cached_property
    def measured_counts(self) -> Integers:
        """By subject, the scored records that are not censored."""
        counts: Integers = np.add.reduceat(self.scored & ~self.records["censored"], self.starts[:-1], dtype=int)
        return counts

    @cached_property
    def time_after_dose(self) -> Floats:
        """Since the latest dose, repeats included; 0 before the first."""
        time = self.records["time"]
        given = np.where(self.dosed, time, -np.inf)
        # A reset cancels the repeats that are still due, and so does a steady state that replaces the amounts.
        course = self.period + np.cumsum(self.records["steady"] == SteadyState.REPLACE)
        for dose in np.flatnonzero(self.records["repeats"] > 0):
            interval, repeats = self.records["interval"][dose], self.records["repeats"][dose]
            end = int(np.searchsorted(course, course[dose], "right"))
            count = np.searchsorted(time[dose:end], time[dose] + repeats * interval)
            later = slice(dose + 1, min(dose + count + 1, end))  # up to the first record after the last repeat
            due = np.minimum(np.floor((time[later] - time[dose]) / interval + 1e-12), repeats)
            given[later] = np.maximum(given[later], time[dose] + due * interval)
        # Complex numbers are ordered by their real part first, so one running maximum serves all periods.
        keys = self.period.astype(complex)
        keys.imag = given
        latest = np.maximum.accumulate(keys).imag
        elapsed: Floats = np.where(latest > -np.inf, np.maximum(time - latest, 0), 0.0)
        return elapsed

    @cached_property
    def undosed(self) -> Mask:
        """Records at or before a period's first dose, unless that dose is at steady state."""
        time, earliest = self.records["time"], np.full(self.period[-1] + 1, np.inf)
        np.minimum.at(earliest, self.period[self.dosed], time[self.dosed])
        steady = np.maximum.accumulate(np.where(self.records["steady"] > 0, self.period, 0)) == self.period
        undosed: Mask = (time <= earliest[self.period]) & ~steady
        return undosed

    @cached_property
    def concentrations(self) -> Floats:
        """The positive scored values in ascending order; 1 if there is none."""
        values = self.records["dv"][self.scored]
        return np.sort(values[values > 0]) if (values > 0).any() else np.ones(1)

    @cached_property
    def level(self) -> float:
        """A typical concentration."""
        return float(self.concentrations[len(self.concentrations) // 2])

    @cached_property
    def geometric_mean(self) -> float:
        return math.exp(np.log(self.concentrations).mean())

    @cached_property
    def sampling_times(self) -> Floats:
        """The positive times after dose of the scored records, in ascending order; 1 if there is none."""
        times = self.time_after_dose[self.scored]
        return np.sort(times[times > 0]) if (times > 0).any() else np.ones(1)

    @cached_property
    def peak_time(self) -> float:
        """The median over subjects of the time after dose of the highest value."""
        rows = np.flatnonzero(self.scored & (self.time_after_dose > 0))
        rows = rows[np.lexsort((self.records["dv"][rows], self.subject[rows]))]
        peaks = rows[np.diff(self.subject[rows], append=-1) != 0]
        return median(self.time_after_dose[peaks]) if len(peaks) else 1.0
