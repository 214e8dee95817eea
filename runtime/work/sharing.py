"""Idle workers take a share of a running fit's probes or particles, since a search often ends on one long fit."""

import copy
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

import numpy as np

from mflc.runtime.arrays import Floats
from mflc.runtime.engine.machine import LAYOUT, Machine
from mflc.runtime.fitting.problem import Modes, Problem

T = TypeVar("T")
_WORTH_SHARING = 40_000  # work of one evaluation; about a millisecond

thread = threading.local()  # on a pool's threads, `recruit(task, n)` gives the task to at most n idle ones


def probe(problem: Problem, x: Floats, starts: Sequence[Floats], work: int) -> list[Modes]:
    """A rough evaluation from each start. Costly ones run on copies, so that it does not matter who runs which."""
    if work < _WORTH_SHARING:
        return [problem.evaluate(x, start, roughly=True) for start in starts]
    return share(problem, lambda twin, start: twin.evaluate(x, start, roughly=True), starts)


def share(problem: Problem, task: Callable[[Problem, Floats], T], starts: Sequence[Floats]) -> list[T]:
    """The task from each start, each on a copy of the problem."""
    machine = problem.machine
    found = [Future[tuple[T, int, int]]() for _ in starts]
    waiting = deque(zip(starts, found, strict=True))

    def help_out() -> None:
        with suppress(IndexError):
            while True:
                start, future = waiting.popleft()
                try:
                    twin = copy.copy(problem)
                    twin.machine = own = _copy(machine)
                    own.work = own.evaluations = 0
                    future.set_result((task(twin, start), own.work, own.evaluations))
                except Exception as error:
                    future.set_exception(error)

    recruit: Callable[[Callable[[], None], int], None] | None = getattr(thread, "recruit", None)
    if recruit:
        recruit(help_out, len(starts) - 1)
    help_out()
    results = [future.result() for future in found]
    machine.work += sum(work for _, work, _ in results)
    machine.evaluations += sum(count for _, _, count in results)
    return [result for result, _, _ in results]


def _copy(machine: Machine) -> Machine:
    twin = Machine()
    memoryview(twin.pointer()).cast("B")[:] = memoryview(machine.pointer()).cast("B")
    for name in (vars(machine).keys() & LAYOUT.keys()) - {"cancelled", "rows", "events", "taylor"}:
        setattr(twin, name, getattr(machine, name).copy())
    memory = np.empty(len(machine.taylor) + 8)
    twin.taylor = memory[-memory.ctypes.data % 64 // 8 :][: len(machine.taylor)]  # kernels load whole vectors
    twin.taylor[:] = machine.taylor
    return twin
