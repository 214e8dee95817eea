"""The dataset as mflc read it, in the events and columns that an exported model expects."""

import re
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from mflc.compiler.export.program import INPUT, cannot, dose_columns
from mflc.compiler.graph import Graph
from mflc.compiler.model import Input
from mflc.compiler.system import System
from mflc.runtime.arrays import Floats, Integers, Mask
from mflc.runtime.data.study import Delivery, SteadyState
from mflc.runtime.fitting.binding import Binding
from mflc.runtime.fitting.observations import observation_columns

MAX_SHAPED_DOSES = 20  # for a subject; each is a term of the exported ODE
_MARGIN = 1e-9  # of an interval, in comparing times


@dataclass
class Events:
    """One row for each record, and for a split dose one for each of its inputs."""

    binding: Binding
    system: System
    target: str
    record: Integers = field(init=False)  # by row
    entry: Integers = field(init=False)  # by row: its input, or -1

    def __post_init__(self) -> None:
        self.design = self.binding.study.design
        taken = self.binding.inputs[:, None] >> np.arange(len(self.system.inputs)) & 1
        self.record, place = np.nonzero(np.column_stack([~taken.any(axis=1), taken]))
        self.entry = place - 1
        self.records = self.binding.study.records[self.record]
        self.dosed: Mask = self.entry >= 0
        self.copy: Mask = np.diff(self.record, prepend=-1) == 0
        self.subject, self.period = self.design.subject[self.record], self.design.period[self.record]
        self.repeats = self._repeats()

    def table(self, ignored: Mask) -> pd.DataFrame:
        """With NONMEM's names and meanings. `ignored` tells the records whose samples are not to be scored."""
        records, states = self.records, [c.name for c in self.system.compartments]
        scored, reset = records["scored"] & ~ignored[self.record], records["reset"] & ~self.copy
        observed = observation_columns(self.binding.model, self.binding.study)["observed"][self.record]
        steady = np.where(self.copy & (records["steady"] > 0), SteadyState.ADD, records["steady"])
        if (steady != records["steady"]).any() and Graph(self.system).rate_constants is None:
            cannot(self.target, "the steady state of a split dose in a nonlinear model", "use ADDL in place of SS")
        places = [states.index(name) + 1 for name in (*(i.compartment for i in self.system.inputs), "CENTRAL")]
        table = pd.DataFrame(
            {
                "ID": self.ids()[self.subject],
                "TIME": records["time"],
                "DV": np.where(scored, observed, 0),
                "AMT": records["amount"],
                "RATE": self._rates(),
                "EVID": np.select([self.dosed & reset, self.dosed, reset, scored], [4, 1, 3, 0], 2),
                "MDV": 1 - scored,
                "CMT": np.array(places)[self.entry],
                "SS": steady,
                "II": np.where((steady > 0) | (self.repeats > 0), records["interval"], 0),
                "ADDL": self.repeats,
                "BLQ": (records["censored"] & scored).astype(int),
                "LLOQ": np.where(records["censored"] & scored, observed, 0),
            }
        )
        unused = [name for name in ("RATE", "SS", "II", "ADDL") if not table[name].any()]
        unused = [name for name in unused if name != "II" or "SS" in unused]
        return table.drop(columns=unused + ["BLQ", "LLOQ"] * (not table["BLQ"].any()))

    def ids(self) -> Integers:
        """The file's own if they are distinct whole numbers, and otherwise a count."""
        ids = self.binding.study.ids
        if len(set(ids)) == len(ids) and all(re.fullmatch("[1-9][0-9]{0,8}", name) for name in ids):
            return np.array(ids, np.int64)
        return np.arange(1, len(ids) + 1)

    def input_columns(self, time: Floats) -> tuple[dict[str, Floats], list[int]]:
        """The columns that `with_plain_inputs` reads, and the most doses of a subject through each shaped input."""
        latest = pd.Series(np.where(self.dosed, self.entry + 1, np.nan)).groupby(self.subject).ffill()
        columns: dict[str, Floats] = {INPUT: np.asarray(latest.fillna(1), np.float64)}
        most = []
        for k, entry in enumerate(self.system.inputs):
            rows = np.flatnonzero((self.entry == k) & is_shaped(entry))
            counts = np.bincount(self.subject[rows], self.repeats[rows] + 1, self.subject[-1] + 1).astype(int)
            most.append(int(counts.max()))
            if len(rows) and (self.records["steady"].any() or (self.records["reset"] & self._later()).any()):
                cannot(self.target, f"{self.shape(entry)} with SS or a reset in the data")
            if most[k] > MAX_SHAPED_DOSES:
                cannot(self.target, f"{self.shape(entry)} with over {MAX_SHAPED_DOSES} doses for a subject")
            rows = np.repeat(rows, self.repeats[rows] + 1)
            repeat, slot = (pd.Series(rows).groupby(key).cumcount().to_numpy() for key in (rows, self.subject[rows]))
            doses = np.zeros((2, most[k], len(counts)))
            doses[0, slot, self.subject[rows]] = time[rows] + repeat * self.records["interval"][rows]
            doses[1, slot, self.subject[rows]] = self.records["amount"][rows]
            for dose in range(most[k]):
                columns |= dict(zip(dose_columns(k, dose), doses[:, dose, self.subject], strict=True))
        return columns, most

    def shape(self, entry: Input) -> str:
        if entry in self.binding.model.definitions.inputs:
            return f"the density of DOSE({entry.compartment})"
        structure = self.binding.model.structure
        return "TRANSITS(N)" if structure.transits == "N" else f"ABSORPTION({structure.absorption})"

    def outlasts(self, k: int, column: Floats, *, lagged: bool) -> bool:
        """Whether a column changes while a dose of this input is still to come, or still arriving through a shape."""
        rows = np.flatnonzero((self.entry == k) & ((self.repeats > 0) | lagged | is_shaped(self.system.inputs[k])))
        order = self.period + 1j * self.records["time"]  # complex numbers sort by the real part first
        reach = np.inf if is_shaped(self.system.inputs[k]) else self.repeats[rows] * self.records["interval"][rows]
        ends = self.period[rows] + 1j * np.minimum(self.records["time"][rows] + reach, 1e300)
        last = np.minimum(np.searchsorted(order, ends, "right"), np.searchsorted(self.period, ends.real, "right") - 1)
        changes = np.cumsum(np.diff(column, prepend=0) != 0)
        return bool((changes[last] != changes[rows]).any())

    def rising_times(self, *, apart: bool) -> Floats:
        """Times that do not fall at a reset. With `apart`, records of equal time keep their order when sorted."""
        time, later = self.records["time"], self._later()
        falls = np.where(later & (np.diff(time, prepend=0) < 0), -np.diff(time, prepend=0) + 1, 0)
        time = time + pd.Series(falls).groupby(self.subject).cumsum().to_numpy()
        if any(c.initial for c in self.system.compartments) or any(not f.source for f in self.system.flows):
            time = time - time[~later][self.subject]  # rxode2 would run from zero to the first record
        tie = np.cumsum(~later | (np.diff(time, prepend=0) != 0))
        event = self.dosed | self.records["reset"]
        turns = pd.Series(event & ~self.copy & (np.diff(tie, prepend=0) == 0))
        after = turns.groupby(tie).transform("sum") - turns.groupby(tie).cumsum()
        nudged: Floats = time - apart * after.to_numpy() * 1e-10 * np.maximum(np.abs(time), 1)
        return nudged

    def _later(self) -> Mask:
        later: Mask = np.diff(self.subject, prepend=-1) == 0
        return later

    def _repeats(self) -> Integers:
        """Without those that a reset or a steady state cancels, as other tools may give them still."""
        records, rows = self.records, np.flatnonzero(self.records["repeats"])
        stops = np.flatnonzero((records["reset"] | (records["steady"] == SteadyState.REPLACE)) & ~self.copy)
        repeats: Integers = records["repeats"].copy()
        for row, place in zip(rows, np.searchsorted(stops, rows, "right"), strict=True):
            if place < len(stops) and self.subject[stops[place]] == self.subject[row]:
                elapsed = records["time"][stops[place] - 1] - records["time"][row]
                repeats[row] = min(repeats[row], int(elapsed / records["interval"][row] + _MARGIN))
        return repeats

    def _rates(self) -> Floats:
        delivery = self.records["delivery"]
        asked = np.select([delivery == Delivery.MODELLED_RATE, delivery == Delivery.MODELLED_DURATION], [-1, -2], 0)
        rates: Floats = self.records["rate"] + asked
        for k, entry in enumerate(self.system.inputs):
            # Unless the records say which doses take the model's duration or rate, all plain ones do.
            if (entry.duration or entry.rate) and not asked[self.entry == k].any():
                rates[(self.entry == k) & (delivery == Delivery.BOLUS)] = -2 if entry.duration else -1
        return rates


def is_shaped(entry: Input) -> bool:
    return bool(entry.density or entry.cumulative)
