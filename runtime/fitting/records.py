"""The records that a machine runs through, with all that no model changes about them."""

import numpy as np

from mflc.runtime.arrays import Floats, Integers, Mask
from mflc.runtime.data.study import Delivery, SteadyState, Study, per_study


class Records:
    """Those up to each subject's last sample."""

    def __init__(self, study: Study) -> None:
        design = study.design
        self.needed = slice(None) if design.needed.all() else np.flatnonzero(design.needed)  # a slice copies nothing
        self.table = table = study.records.compress(design.needed)
        self.first = design.first[self.needed]
        self.subjects = design.subject[self.needed][self.first]  # by their place in the study
        begins = np.flatnonzero(self.first)
        self.starts = np.append(begins, len(table))
        self.samples: Integers = np.add.reduceat(table["scored"], begins, dtype=int)  # by subject
        self.are_censored, self.are_steady = bool(table["censored"].any()), bool(table["steady"].any())

        self.columns = {name: study.records[name] for name in ("time", "amount", "rate", "interval")}  # of all records
        self.repeats, self.steady, amounts = table["repeats"], table["steady"], table["amount"]
        if (constant := table["delivery"] == Delivery.CONSTANT_INFUSION).any():  # as endless repeats of a long one
            interval = 10 * design.sampling_times[-1]
            everywhere = study.records["delivery"] == Delivery.CONSTANT_INFUSION
            self.columns["interval"] = np.where(everywhere, interval, self.columns["interval"])
            self.repeats = np.where(constant, -1, self.repeats)
            self.steady = np.where(constant & (self.steady == SteadyState.NO), SteadyState.REPLACE, self.steady)
            amounts = np.maximum(amounts, constant * table["rate"] * interval / 100)
        largest = np.maximum.reduceat(amounts, begins)
        self.dose_scales = np.where(largest > 0, largest, largest.max() or 1.0)

    def changes(self, column: Floats | Integers) -> Mask:
        """Where a column of these records differs from the subject's record before."""
        changes = ~self.first
        changes[1:] &= column[1:] != column[:-1]
        return changes

    def occasions(self, column: Floats | None) -> tuple[Integers, Floats]:
        """Each record's occasion, counted within its subject so that a subject has only the kappas that it needs.

        Also, by subject, the column's values in order of appearance, then NaN.
        """
        if column is None:
            return np.zeros(len(self.table), np.int64), np.full((len(self.subjects), 1), np.nan)
        counted: list[dict[float, int]] = [{} for _ in self.subjects]
        owners = zip(np.cumsum(self.first).tolist(), column[self.needed].tolist(), strict=True)
        occasion = np.array([counted[i - 1].setdefault(value, len(counted[i - 1])) for i, value in owners])
        labels = np.full((len(counted), occasion.max() + 1), np.nan)
        for row, seen in zip(labels, counted, strict=True):
            row[: len(seen)] = list(seen)
        return occasion, labels


records_of = per_study(Records)
