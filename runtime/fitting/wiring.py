"""Asks for a bound model's kernels, and connects their slots to registers and data columns."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from mflc.compiler.kernels import abi
from mflc.compiler.kernels.requests import FormulaRequest, Kernel, kernels_for
from mflc.compiler.model import Input
from mflc.compiler.system import shape_names
from mflc.grammar.formula import Formula, Name, Number
from mflc.runtime.arrays import Integers
from mflc.runtime.data.study import Delivery
from mflc.runtime.engine import machine as at

_FIXED_REGISTERS = {
    abi.MOVING: 0,
    "step": at.STEP,
    "clock": at.CLOCK,
    "total": at.TOTAL,
    "carry": at.CARRY,
    "spread": at.SPREAD,
    "gap": at.GAP,
    "corner": at.CORNER,
    "control": at.CONTROL,
    "report": at.REPORT,
}


@dataclass
class Wiring:
    available: Collection[str]  # the names that are data columns
    registers: dict[str, int] = field(default_factory=_FIXED_REGISTERS.copy)
    size: int = at.VARIABLES
    columns: list[str] = field(default_factory=lambda: ["time", "interval"])  # those in use, in the order of a row
    calls: dict[int, list[int]] = field(default_factory=dict)

    def allocate(self, name: str, size: int = 1) -> int:
        self.registers[name] = self.size
        self.size += size
        return self.registers[name]

    def connect(self, call: int, kernel: Kernel, meanings: Mapping[str, str]) -> None:
        self.calls[call] = [kernel.address, *[self._place(meanings.get(slot, slot)) for slot in kernel.slots]]

    def connect_formulas(self, call: int, formulas: tuple[Formula, ...], target: str = abi.MOVING) -> None:
        neutral, meanings = anonymous(formulas)
        request = FormulaRequest(neutral, self.columns_among(meanings))
        self.connect(call, kernels_for(request).by_name["formulas"], {**meanings, abi.MOVING: target})

    def columns_among(self, meanings: Mapping[str, str]) -> tuple[str, ...]:
        return tuple([slot for slot, name in meanings.items() if name not in self.registers and name in self.available])

    def table(self, rows: int) -> Integers:
        table = np.zeros((rows, max(map(len, self.calls.values()))), np.int64)
        for call, places in self.calls.items():
            table[call, : len(places)] = places
        return table

    def _place(self, name: str) -> int:
        if name in self.registers:
            return self.registers[name]
        if name not in self.columns:
            self.columns.append(name)
        return self.columns.index(name)


def neutral_names(names: Iterable[str]) -> tuple[dict[str, Formula], dict[str, str]]:
    """Names to substitute, so that formulas of one shape share a kernel, and the way back."""
    meanings = {f"x{k}": name for k, name in enumerate(dict.fromkeys(names))}
    return {name: Name(neutral) for neutral, name in meanings.items()}, meanings


@lru_cache(maxsize=4096)
def anonymous(formulas: tuple[Formula, ...], kept: str = "") -> tuple[tuple[Formula, ...], Mapping[str, str]]:
    """The formulas in neutral names, and the way back."""
    neutral, meanings = neutral_names(name for formula in formulas for name in formula.names() if name != kept)
    return tuple(formula.substitute(neutral) for formula in formulas), meanings


@lru_cache(maxsize=1024)
def dose_formulas(entry: Input, delivery: Delivery) -> tuple[Formula, ...]:
    """A dose's registers. Bioavailability changes an infusion's duration, unless the duration is what is modelled."""
    columns: tuple[Formula, ...] = tuple(map(Name, ("time", "amount", "rate", "interval")))
    time, amount, rate, interval = columns
    if delivery == Delivery.CONSTANT_INFUSION:  # one infusion after another, with neither lag nor bioavailability
        return time, time + interval, rate * interval, rate
    start = time + entry.lag if entry.lag else time
    amount = entry.bioavailability * amount if entry.bioavailability else amount
    if delivery == Delivery.BOLUS:
        return start, start, amount, Number(0), *map(Name, shape_names(entry))
    if delivery == Delivery.MODELLED_DURATION:
        assert entry.duration
        return start, start + entry.duration, amount, amount / entry.duration
    rate = entry.rate if entry.rate and delivery == Delivery.MODELLED_RATE else rate
    return start, start + amount / rate, amount, rate
