"""One run of one step: screening candidates, confirming the leaders, and choosing with a reason."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from math import inf, isfinite, log

from mflc.compiler.model import Model, Setting
from mflc.compiler.space import effects_of
from mflc.compiler.statistics import random_class
from mflc.compiler.summary import change
from mflc.runtime import ranking, strictness
from mflc.runtime.fitting.result import Effort, Estimate
from mflc.runtime.search import Proposal, Routine
from mflc.runtime.soundness import flaws, is_sound
from mflc.runtime.steps.path import SAME_OFV, Path, depth

_SCREENING_ERROR = 1.0  # a screened fit this close to the leader is confirmed too
_MOST_CONFIRMED = 12
_NEAR_TIE = 2.0  # a climb makes its detours from models this close to its best
_HOPELESS = 25.0  # a climb does not repeat a move that has cost this much
_NEW_OPTIMUM = 1.0
_DEFAULT_ALPHA = 0.05


class Visit:
    def __init__(self, path: Path, step: str, incumbent: Model) -> None:
        self.path, self.step, self.incumbent, self.choices = path, step, incumbent, path.choices
        self.options = path.choices.space.options(step)
        self.is_first = (step, incumbent.structure) not in path.searched
        self.layer = 0
        self.tried = {incumbent}
        self._distrusts = incumbent in path.moved
        self._keys: dict[tuple[Estimate, Estimate | None], tuple[bool, bool, float]] = {}

    def key(self, model: Model) -> tuple[bool, bool, float]:
        """Best first: fits that converged, then the others, then failures."""
        fit, criterion = self.path[model], self.options.criterion
        reference = self.path[self.incumbent] if criterion == "LRT" else None
        if (fit, reference) not in self._keys:
            named, penalty = "OFV" if reference else criterion, self._penalty(model, reference)
            penalty += _unearned(fit) if criterion in ("BIC", "MBIC") and self.options.strictness is None else 0.0
            self._keys[fit, reference] = (
                ranking.standing(fit, named, penalty)
                if self.options.strictness is None
                else (not isfinite(fit.ofv), False, ranking.score(fit, named, penalty))
            )
        return self._keys[fit, reference]

    def score(self, model: Model) -> float:
        return self.key(model)[2]

    def objection(self, model: Model) -> str | None:
        """Why it may not win. Standard errors are costly, so this is asked only down the ranking."""
        fit, text = self.path[model], self.options.strictness
        if text is None:
            return None if fit.converged else fit.failure or "it did not converge"
        if (text, fit) not in self.path.verdicts:
            self.path.verdicts[text, fit] = strictness.parse(text)(fit, self.path.study).reason
        return self.path.verdicts[text, fit]

    def passes(self, model: Model) -> bool:
        return self.objection(model) is None

    def screen(self, models: Iterable[Model], parent: Model, *, again: bool = False) -> Routine[list[Model]]:
        """Gives each model that is not excluded a fit, and returns those. With `again`, known ones are refitted."""
        allowed = [m for m in dict.fromkeys(models) if m != parent and not self.choices.space.excludes(m)]
        lender, known = self.path[parent], self.path.known
        wanted = (
            m
            for m in allowed
            if m not in known or again or (m not in self.tried and (self._distrusts or _lags(self.path[m], lender)))
        )
        self.layer += 1
        yield from self.path.fit(
            [self.proposal(m, [parent], "local" if m in known and self.path.is_final(m) else "screen") for m in wanted]
        )
        self.tried.update(allowed)
        return allowed

    def proposal(self, model: Model, parents: Iterable[Model], effort: Effort) -> Proposal:
        usable = (self.path[parent] for parent in parents)
        return Proposal(model, self.step, self.layer, tuple(fit for fit in usable if isfinite(fit.ofv)), effort)

    def deepen(self, models: Iterable[Model], effort: Effort = "local") -> Routine[None]:
        shallow = (m for m in models if depth(self.path.known[m].proposal.effort) < depth(effort))
        yield from self.path.fit([self.proposal(m, [m], effort) for m in shallow])

    def leader(self, models: Sequence[Model]) -> Model | None:
        final = sorted((m for m in models if self.path.is_final(m)), key=self.key)
        return next((m for m in final if self.passes(m)), final[0] if final else None)

    def best(self, models: Sequence[Model], slack: float = _SCREENING_ERROR) -> Routine[Model]:
        """Screened fits are refitted, the most promising first, until none could beat the leader."""
        confirmed = 0
        while True:
            leader = self.leader(models)
            bar = self.score(leader) + slack if leader and self.passes(leader) else inf
            hopeful = sorted((m for m in models if not self.path.is_final(m) and self.score(m) <= bar), key=self.score)
            if leader and (not hopeful or (confirmed >= _MOST_CONFIRMED and self.options.strictness is None)):
                return leader
            close = [m for m in hopeful[:2] if self.score(m) <= self.score(hopeful[0]) + 2 * slack]
            confirmed += len(close)
            yield from self.deepen(close)

    def choose(self, models: Sequence[Model], subject: str) -> Routine[Model]:
        """The best of these fitted models and the incumbent becomes the incumbent."""
        before, options = self.incumbent, self.options
        field = list(dict.fromkeys((before, *models)))
        if len(field) == 1:
            return before
        winner = leader = yield from self.best(field)
        name = f"OFV with the LRT's threshold at {self.alpha:g}" if options.criterion == "LRT" else options.criterion
        gain, reason = self._value(before) - self._value(leader), f"of {len(field)} {subject}, "
        if leader != before and options.criterion != "LRT" and gain < (options.cutoff or -inf) and self.passes(before):
            winner = before
            reason += f"the best ({change(before, leader)}) gains {gain:.2f} in {name}, short of {options.cutoff:g}"
        else:
            gained = f", {gain:.2f} below the model before" if leader != before and 0 < gain < inf else ""
            reason += f"the best by {name}{gained}{self._rivals(winner, field)}"
        self.adopt(winner, reason)
        return winner

    def compare(self, models: Iterable[Model], subject: str, parent: Model | None = None) -> Routine[Model]:
        fitted = yield from self.screen(models, parent or self.incumbent)
        return (yield from self.choose([*fitted, *([parent] if parent else [])], subject))

    def climb(
        self, starts: Sequence[Model], neighbours: Callable[[Model], Iterable[Model]], detours: int = 1
    ) -> Routine[list[Model]]:
        """From each start to its best neighbour, while that is better. Returns all that it fitted."""
        field: dict[Model, None] = dict.fromkeys(starts)
        expanded, hopeless = set[Model](), set[object]()

        def ascend(model: Model) -> Routine[None]:
            while model not in expanded:
                expanded.add(model)
                moves = {other: move_between(model, other) for other in neighbours(model)}
                around = yield from self.screen((other for other in moves if moves[other] not in hopeless), model)
                hopeless.update(moves[other] for other in around if self.score(other) > self.score(model) + _HOPELESS)
                field.update(dict.fromkeys(around))
                model = yield from self.best([model, *around], slack=0)

        for start in starts:
            yield from ascend(start)
        for _ in range(detours):
            top = yield from self.best(list(field), slack=0)
            near = (m for m in field if m not in expanded and self.score(m) < self.score(top) + _NEAR_TIE)
            if detour := min(near, key=self.key, default=None):
                yield from self.deepen([detour])
                yield from ascend(detour)
        return list(field)

    def adopt(self, model: Model, reason: str) -> None:
        action = "kept the model" if model == self.incumbent else f"chose {change(self.incumbent, model)}"
        self.path.decide(self.step, model, action, reason)
        self.incumbent = model

    def retry(self) -> Routine[None]:
        """The incumbent is refitted from scattered starts."""
        path, winner = self.path, self.incumbent
        before = path[winner].ofv
        yield from self.deepen([winner], "global")
        if (gain := before - path[winner].ofv) > _NEW_OPTIMUM:
            path.moved.add(winner)
            path.decide(self.step, winner, "took the fit of a retry", f"its OFV is {gain:.2f} lower")
            path.kept -= {(step, model) for step, model in path.kept if model == winner}

    @property
    def alpha(self) -> float:
        return self.options.cutoff or _DEFAULT_ALPHA

    def _penalty(self, model: Model, reference: Estimate | None) -> float:
        if reference:
            from scipy.special import chdtri

            df = ranking.likelihood_ratio(reference, self.path[model]).df
            return float(chdtri(abs(df), self.alpha)) * (1 if df > 0 else -1) if df else 0.0
        if self.options.criterion != "MBIC":
            return 0.0
        steps = [self.step] if self.step in ("STRUCTURE", "IIV", "IOV") else ["STRUCTURE", "IIV", "IOV"]
        expected = ((step, self.choices.space.options(step)) for step in steps)
        return sum(ranking.mbic_penalty(model, self.choices.space.features, s, o.e_p, o.e_q) for s, o in expected)

    def _value(self, model: Model) -> float:
        """The criterion itself, without the handicaps of an unsound fit."""
        lrt = self.options.criterion == "LRT"
        penalty = self._penalty(model, self.path[self.incumbent] if lrt else None)
        return ranking.score(self.path[model], "OFV" if lrt else self.options.criterion, penalty)

    def _rivals(self, winner: Model, field: Sequence[Model]) -> str:
        """The runner-up, and why a model that scores lower did not win."""
        if not self.passes(winner):
            return "; no candidate " + ("converged" if self.options.strictness is None else "passes the strictness")
        others = sorted((m for m in field if m != winner and isfinite(self.score(m))), key=self.score)
        text = ""
        for model in others[:3]:
            gap, fit = self._value(model) - self._value(winner), self.path[model]
            if gap >= 0:
                return f"{text}; next, {gap:.2f} higher: {change(winner, model)}"
            cause = (self.path.is_final(model) and self.objection(model)) or is_sound(fit).reason
            cause = cause or "it was only screened"
            text += f"; passed over {change(winner, model)}, {-gap:.2f} lower, as {cause}"
        return text


def move_between(before: Model, after: Model) -> object:
    """What a move does, whichever model it starts from. The loss of an eta covers that of its covariances."""
    old, new = set(effects_of(before)), set(effects_of(after))
    lost = frozenset(f for f in old - new if f.category != "COVARIANCE")
    return (lost, frozenset(new - old), after.references) if lost else (frozenset(old ^ new), after.references)


def _unearned(fit: Estimate) -> float:
    """An eta lowers the mixed BIC's price of its parameter's thetas, which one of zero variance has not earned."""
    flawed = flaws(fit) if isfinite(fit.ofv) else ()
    idle = tuple(Setting(name, 0.0, True) for name, why in flawed if why.endswith("at zero") and name[0] == "I")
    if not idle:
        return 0.0
    honest = random_class(replace(fit.model, settings=idle), fit.random_class)
    return len(fit.random_class - honest) * log(fit.n_observations / fit.n_subjects)


def _lags(child: Estimate, parent: Estimate) -> bool:
    """Whether a model that holds its parent has ended worse, and so has missed its optimum."""
    nested = parent.parameters.keys() < child.parameters.keys() and child.model.structure == parent.model.structure
    return nested and ranking.score(child, "OFV") > ranking.score(parent, "OFV") + SAME_OFV
