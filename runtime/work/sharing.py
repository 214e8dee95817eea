"""Idle workers take a share of one thread's work: a fit's probes or particles, or the evidence for the last fit."""

import copy
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain
from typing import TypeVar

import numpy as np

from mflc.runtime.arrays import Floats, aligned_zeros
from mflc.runtime.engine.machine import LAYOUT, Machine
from mflc.runtime.fitting.problem import Modes, Problem

S = TypeVar("S")
T = TypeVar("T")
_MOST_PARTS = 16
_WORTH_SHARING = 40_000  # work of one evaluation; about a millisecond

thread = threading.local()  # on a pool's threads, `recruit(task, n)` gives the task to at most n idle ones


def probe(problem: Problem, x: Floats, starts: Sequence[Floats], known: Modes, work: int) -> list[Modes]:
    """A rough evaluation from each start. Costly ones run on copies, so that it does not matter who runs which."""
    if work < _WORTH_SHARING:
        return [problem.probe(x, start, known) for start in starts]
    return share(problem, lambda twin, start: twin.probe(x, start, known), starts)


def share(problem: Problem, task: Callable[[Problem, S], T], starts: Sequence[S]) -> list[T]:
    """The task from each start, each on a copy of the problem."""
    machine = problem.machine

    def on_a_copy(start: S) -> tuple[T, int, int]:
        twin = copy.copy(problem)
        twin.machine = own = _copy(machine)
        own.work = own.evaluations = 0
        return task(twin, start), own.work, own.evaluations

    results = spread(on_a_copy, starts)
    machine.work += sum(work for _, work, _ in results)
    machine.evaluations += sum(count for _, _, count in results)
    return [result for result, _, _ in results]


def repeat(problem: Problem, task: Callable[[Problem, int], T], count: int) -> list[T]:
    """The task for each number below `count`. The work of the first decides into how many parts the rest is cut."""
    before = problem.work
    first = [task(problem, k) for k in range(min(count, 1))]
    parts = min((problem.work - before) * count // (20 * _WORTH_SHARING), count - 1, _MOST_PARTS)
    if parts < 2:
        return first + [task(problem, k) for k in range(1, count)]
    rest = share(problem, lambda twin, part: [task(twin, k) for k in part], np.array_split(range(1, count), parts))
    return [*first, *chain(*rest)]


def spread(task: Callable[[S], T], items: Sequence[S]) -> list[T]:
    """The task for each item, on this thread and on idle ones."""
    found = [Future[T]() for _ in items]
    waiting = deque(zip(items, found, strict=True))

    def help_out() -> None:
        with suppress(IndexError):
            while True:
                item, future = waiting.popleft()
                try:
                    future.set_result(task(item))
                except Exception as error:
                    future.set_exception(error)

    try:
        if recruit := getattr(thread, "recruit", None):
            recruit(help_out, len(items) - 1)
        help_out()
    finally:
        waiting.clear()  # after an interrupt
    return [future.result() for future in found]


@contextmanager
def helped(workers: int | None = None) -> Iterator[None]:
    """Lets this thread share its work among so many, by default one for each core, unless it has a pool already."""
    if hasattr(thread, "recruit"):
        yield
        return
    others = (workers or usable_cores()) - 1
    with ThreadPoolExecutor(max(others, 1), "mflc") as helpers:
        thread.recruit = lambda task, most: [helpers.submit(task) for _ in range(min(most, others))]
        try:
            yield
        finally:
            del thread.recruit


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _copy(machine: Machine) -> Machine:
    twin = Machine()
    memoryview(twin.pointer()).cast("B")[:] = memoryview(machine.pointer()).cast("B")
    for name in (vars(machine).keys() & LAYOUT.keys()) - {"cancelled", "rows", "events", "taylor"}:
        setattr(twin, name, getattr(machine, name).copy())
    twin.taylor = aligned_zeros(len(machine.taylor))
    twin.taylor[:] = machine.taylor
    return twin
