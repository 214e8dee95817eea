"""The search interpreter: the one loop that fits. A step is a routine that only proposes, and is sent the fits."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from math import inf
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar, cast

from mflc.compiler.model import Model
from mflc.grammar.diagnostic import Diagnostic, MflError
from mflc.runtime.fitting.result import Effort, Estimate

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Proposal:
    model: Model
    step: str
    layer: int  # the round of its step; 0 is the start model
    parents: tuple[Estimate, ...] = ()
    effort: Effort = "global"
    replicates: int = 1  # one fit serves all the paths to a model, as it takes a start from each parent


@dataclass(frozen=True, slots=True)
class Trial:
    proposal: Proposal
    estimate: Estimate

    @property
    def step(self) -> str:
        return self.proposal.step


@dataclass(frozen=True, slots=True)
class Decision:
    path: str  # which of the default strategy's orders it belongs to; empty on the main line
    step: str
    trial: Trial  # the model that stands after it
    action: str
    reason: str


@dataclass(frozen=True, slots=True)
class Outcome:
    trials: tuple[Trial, ...]  # the best fit of each model, in the order proposed, the start model first
    winner: Trial
    decisions: tuple[Decision, ...]
    warnings: tuple[Diagnostic, ...] = ()


# Yields proposals and is sent their trials; or yields routines to run side by side, and is sent their results.
Routine: TypeAlias = Generator[Sequence[Any], list[Any], T]


class Progress:
    """Told what a search does, always on the thread that runs it. This one ignores it all."""

    def note(self, message: str) -> None:
        pass

    def warn(self, warning: Diagnostic) -> None:
        pass

    def expect(self, fits: int) -> None:
        """That many more fits have been proposed."""

    def fitted(self, trial: Trial) -> None:
        pass

    def advanced(self) -> None:
        """One more of the expected fits or searches on resampled subjects has ended."""

    def decided(self, decision: Decision) -> None:
        pass


@dataclass
class _Task:
    routine: Routine[Any]
    caller: "tuple[_Task, int] | None" = None
    answers: dict[int, Any] = field(default_factory=dict)
    awaited: int = 0


def interpret(routine: Routine[T], submit: Callable[[Proposal], Future[Estimate]], progress: Progress) -> T:
    """The result depends on neither the workers nor the order in which fits finish, as routines share nothing."""
    finished: SimpleQueue[tuple[_Task, int, Proposal, Future[Estimate]]] = SimpleQueue()
    results = []
    # Routines that run side by side often ask for the same fit.
    fits: dict[tuple[Model, Effort, tuple[Estimate, ...]], Future[Estimate]] = {}

    def arrive(task: _Task, index: int, proposal: Proposal, future: Future[Estimate]) -> None:
        finished.put((task, index, proposal, future))

    def answer(task: _Task, index: int, value: object) -> None:
        task.answers[index] = value
        if len(task.answers) == task.awaited:
            resume(task, [task.answers[k] for k in range(task.awaited)])

    def resume(task: _Task, answers: list[Any] | None) -> None:
        try:
            request = next(task.routine) if answers is None else task.routine.send(answers)
            while not request:
                request = task.routine.send([])
        except StopIteration as stop:
            return answer(*task.caller, stop.value) if task.caller else results.append(stop.value)
        task.answers, task.awaited = {}, len(request)
        progress.expect(sum(isinstance(item, Proposal) for item in request))
        for index, item in sorted(enumerate(request), key=lambda pair: -_likely_cost(pair[1])):
            if isinstance(item, Proposal):
                if (key := (item.model, item.effort, item.parents)) not in fits:
                    fits[key] = submit(item)
                fits[key].add_done_callback(partial(arrive, task, index, item))
            else:
                resume(_Task(item, (task, index)), None)

    resume(_Task(routine), None)
    while not results:
        task, index, proposal, future = finished.get()
        progress.fitted(trial := Trial(proposal, future.result()))
        answer(task, index, trial)
    return cast("T", results[0])


def _likely_cost(item: object) -> int:
    """The longest fits start first, so that workers end a layer together. Costly parents have costly children."""
    return sum(parent.evaluations for parent in item.parents) if isinstance(item, Proposal) else 0


def failed(model: Model, error: Exception, n_subjects: int, n_observations: int) -> Estimate:
    """The fit of a candidate whose estimator raised, so that the search can go on."""
    cause = f"internal error, {type(error).__name__}: {error}"
    if isinstance(error, MflError):
        cause = "; ".join(d.message for d in error.diagnostics if d.severity == "error")
    return Estimate(model, inf, False, cause, {}, frozenset(), frozenset(), n_subjects, n_observations)
