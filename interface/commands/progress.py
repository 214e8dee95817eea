"""Progress and warnings on standard error: a bar on a terminal, and a line for each decision."""

from collections.abc import Iterable
from typing import Self

from rich import progress

from mflc.commands.display import console
from mflc.grammar.diagnostic import Diagnostic
from mflc.runtime.ranking import mixed_bic
from mflc.runtime.search import Decision, Progress, Trial


class TerminalProgress(Progress):
    def __init__(self, doing: str = "Fitting") -> None:
        self.terminal = console(stderr=True)
        self.warned: set[Diagnostic] = set()
        self.done = self.total = 0
        columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
        self.bar = progress.Progress(doing, *columns, console=self.terminal, transient=True, redirect_stdout=False)
        self.task = self.bar.add_task("", total=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar.live.is_started:
            self.bar.stop()

    def note(self, message: str) -> None:
        self.terminal.print(message, soft_wrap=True)

    def warn(self, warning: Diagnostic) -> None:
        if warning not in self.warned:
            self.warned.add(warning)
            self.note(str(warning))

    def warn_all(self, warnings: Iterable[Diagnostic]) -> None:
        for warning in warnings:
            self.warn(warning)

    def expect(self, fits: int) -> None:
        self.total += fits
        self.bar.update(self.task, total=self.total)
        if self.terminal.is_terminal:
            self.bar.start()

    def fitted(self, trial: Trial) -> None:
        self.advanced()

    def advanced(self) -> None:
        self.done += 1
        self.bar.advance(self.task)

    def decided(self, decision: Decision) -> None:
        where = f"{decision.step} ({decision.path})" if decision.path else decision.step
        self.note(f"[{self.done} fits] {where}: {decision.action}, BIC {mixed_bic(decision.trial.estimate):.2f}")
