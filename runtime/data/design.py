"""What a study's records say about its design, whatever the model."""

from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from mflc.runtime.data.study import Delivery, SteadyState, Study

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]


class Design:
    def __init__(self, records: NDArray[np.void], starts: Integers) -> None:
        self.records, self.starts = records, starts
        self.subject: Integers = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        self.scored: Mask = records["scored"]
        self.dosed: Mask = records["delivery"] != Delivery.NONE
        self.first: Mask = np.diff(self.subject, prepend=-1) != 0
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
        # Ranks are exact, and can be offset by the period, so that one running maximum serves all periods.
        times, ranks = np.unique(given, return_inverse=True)
        latest = times[np.maximum.accumulate(self.period * len(times) + ranks) % len(times)]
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
        return float(np.median(self.time_after_dose[peaks])) if len(peaks) else 1.0


_designs: WeakKeyDictionary[Study, Design] = WeakKeyDictionary()


def design_of(study: Study) -> Design:
    if study not in _designs:
        _designs[study] = Design(study.records, study.starts)
    return _designs[study]
