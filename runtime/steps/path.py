"""What one line of a search remembers: the best fit of each model, and what it decided."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

from mflc.compiler.choices import Choices
from mflc.compiler.model import Model, Structure
from mflc.runtime.data.study import Study
from mflc.runtime.fitting.result import Effort, Estimate
from mflc.runtime.ranking import score
from mflc.runtime.search import Decision, Progress, Proposal, Routine, Trial

SAME_OFV = 0.01


def depth(effort: Effort) -> int:
    return get_args(Effort).index(effort)


@dataclass
class Path:
    choices: Choices
    study: Study | None  # None with an outside estimator, which fits each model once and in full
    progress: Progress
    name: str = ""
    known: dict[Model, Trial] = field(default_factory=dict)
    decisions: list[Decision] = field(default_factory=list)
    kept: set[tuple[str, Model]] = field(default_factory=set)  # each step's winners
    searched: set[tuple[str, Structure]] = field(default_factory=set)  # where a step has made its wide search
    tested: set[tuple[str, str]] = field(default_factory=set)  # parameters and covariates that have had their chance
    moved: set[Model] = field(default_factory=set)  # retries found a new optimum, which their neighbours have not seen
    verdicts: dict[tuple[str, Estimate], str | None] = field(default_factory=dict)  # of strictness; forks share them

    def __getitem__(self, model: Model) -> Estimate:
        return self.known[model].estimate

    def is_final(self, model: Model) -> bool:
        """Whether its OFV can be relied on. A screening fit's cannot."""
        return self.known[model].proposal.effort != "screen"

    def has_run(self, step: str) -> bool:
        return any(step == searched for searched, _ in self.searched)

    def fit(self, proposals: Sequence[Proposal]) -> Routine[None]:
        if self.study is None:
            proposals = [replace(p, effort="global") for p in proposals if p.model not in self.known]
        self._learn((yield proposals))

    def decide(self, step: str, model: Model, action: str, reason: str) -> None:
        self.decisions.append(Decision(self.name, step, self.known[model], action, reason))
        self.progress.decided(self.decisions[-1])

    def fork(self, name: str) -> "Path":
        """A copy, so that a path finds the same whether or not others run beside it."""
        fork = Path(self.choices, self.study, self.progress, name, dict(self.known), verdicts=self.verdicts)
        fork._remember(self)
        return fork

    def join(self, forks: Iterable["Path"]) -> None:
        for fork in forks:
            self._learn(fork.known.values())
            self.decisions += fork.decisions
            self._remember(fork)

    def _remember(self, other: "Path") -> None:
        self.kept |= other.kept
        self.searched |= other.searched
        self.tested |= other.tested
        self.moved |= other.moved

    def _learn(self, trials: Iterable[Trial]) -> None:
        for new in trials:
            if (old := self.known.setdefault(new.proposal.model, new)) is not new:
                effort = max(old.proposal.effort, new.proposal.effort, key=depth)
                self.known[new.proposal.model] = Trial(
                    replace(old.proposal, effort=effort), min(old, new, key=_merit).estimate
                )


def _merit(trial: Trial) -> tuple[bool, float]:
    """Between fits of one model. Convergence decides only between those at one optimum."""
    handicap = 0.0 if trial.estimate.converged else 10 * SAME_OFV
    return trial.proposal.effort == "screen", score(trial.estimate, "OFV") + handicap
