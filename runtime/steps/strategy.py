"""The order of the steps: a fixed one, or mflc's own, which starts from the best of the fixed ones."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import isfinite
from pkgutil import resolve_name

from mflc.compiler.choices import Choices
from mflc.compiler.model import Model, Structure
from mflc.compiler.options import ALGORITHMS, EVERY_STEP, ORDERS
from mflc.compiler.space import Space
from mflc.compiler.summary import change, summary
from mflc.grammar.diagnostic import Diagnostic
from mflc.runtime.data.study import Study
from mflc.runtime.ranking import mixed_bic
from mflc.runtime.search import Outcome, Progress, Proposal, Routine
from mflc.runtime.soundness import is_sound
from mflc.runtime.steps import iiv
from mflc.runtime.steps.path import Path
from mflc.runtime.steps.visit import Visit

_IN_REACH = 15.0  # another structure this close may win with random effects of its own
_NEAR_TIE, _MOST_RIVALS = 6.0, 2
_MOST_ROUNDS = 6


def start_model(choices: Choices) -> Model:
    base = choices.space.structures[0]
    return choices.complete(choices.base(base))


def examples(space: Space) -> dict[str, list[Model]]:
    """By step, the start model with each option that could clash with a dataset."""
    choices = Choices(space)
    model, everywhere = start_model(choices), space.open_steps
    effects = {(e.covariate, e.form): e for e in choices.effects(model, optional=True, varying=choices.present(model))}
    errors = {
        (dvid, other.errors[dvid].form): other
        for dvid in model.errors
        for other in reversed(list(choices.errors(model, [None], dvid)))
    }
    scalings = (f.arguments for f in space.features if f.category == "ALLOMETRY")
    found = {
        "ERROR": list(errors.values()),
        "IOV": [choices.with_etas(model, "IOV", {name: "EXP"}) for name in choices.present(model)[:1]],
        "ALLOMETRY": [choices.complete(replace(model, allometry=(name, float(size)))) for name, size in scalings],
        "COVARIATE": [choices.with_effects(model, (*model.covariates, effect)) for effect in effects.values()],
    }
    return {step: models for step, models in found.items() if step in everywhere}


def develop(space: Space, study: Study | None, progress: Progress) -> Routine[Outcome]:
    path = Path(Choices(space), study, progress)
    model = start_model(path.choices)
    yield from path.fit([Proposal(model, "STRUCTURE", 0)])
    path.decide(
        "START", model, f"began with {summary(model)}", "the start model" if space.origin is None else "as given"
    )
    steps = space.steps + ("JOINT",) * bool(space.steps and "JOINT" in space.strategy)
    if space.strategy or len(steps) < 2:
        model = yield from _in_order(path, model, [step for step in space.strategy or steps if step in steps])
        yield from _retry(path, model)
    else:
        model = yield from _default_strategy(path, model, steps)
    warnings = []
    if isfinite(path[model].ofv):
        judge = Visit(path, next((d.step for d in path.decisions[::-1] if d.step in steps), EVERY_STEP), model)
        if objection := judge.objection(model):
            message = f"the final model stands for want of a better one: {objection}"
            warnings.append(Diagnostic("strictness", message, severity="warning"))
        if flaw := is_sound(path[model]).reason:
            warnings.append(Diagnostic("boundary", f"in the final model, {flaw}", severity="warning"))
    return Outcome(tuple(path.known.values()), path.known[model], tuple(path.decisions), tuple(warnings))


def _run(path: Path, step: str, model: Model) -> Routine[Model]:
    visit = Visit(path, step, model)
    search = resolve_name(ALGORITHMS[step][visit.options.algorithm].routine)
    yield from search(visit, **dict(visit.options.own))
    path.searched.add((step, visit.incumbent.structure))
    path.kept.add((step, visit.incumbent))
    if visit.options.retries:
        yield from visit.retry()
    return visit.incumbent


def _in_order(path: Path, model: Model, steps: Sequence[str]) -> Routine[Model]:
    for step in steps:
        model = yield from _run(path, step, model)
    return model


def _with_covariates(path: Path, best: Model) -> Routine[Model]:
    """At a singular solution the OFV is too rough for a test, so a sound near tie stands in for such a model."""
    judge, base = Visit(path, EVERY_STEP, best), best
    if flaw := is_sound(path[best]).reason:
        near = (m for m in _alike(judge) if judge.score(m) < judge.score(best) + _NEAR_TIE)
        base = next((m for m in near if is_sound(path[m]) and judge.passes(m)), best)
    if base != best:
        path.decide(EVERY_STEP, base, f"carried forward {change(best, base)}", f"in the best model, {flaw}")
    model = yield from _run(path, "COVARIATE", base)
    if base == best:
        return model
    return (yield from judge.choose([model], "models, before and after the covariate search"))


def _retry(path: Path, model: Model) -> Routine[None]:
    space = path.choices.space
    steps = ["JOINT"] if "JOINT" in space.strategy and space.steps else space.steps
    if any(space.options(step).retries is not False for step in steps):
        yield from Visit(path, EVERY_STEP, model).retry()


def _default_strategy(path: Path, start: Model, steps: Sequence[str]) -> Routine[Model]:
    """The fixed orders side by side; IOV and allometry; revisits; covariates; revisits again; a last retry."""
    orders: dict[tuple[str, ...], list[str]] = {}
    for name in ("SIR", "SRI", "RSI"):
        orders.setdefault(tuple(step for step in ORDERS[name] if step in steps), []).append(name)
    ends = yield from _follow(
        path, start, {"/".join(names) * (len(orders) > 1): order for order, names in orders.items()}
    )
    judge = Visit(path, EVERY_STEP, ends[0])
    model = yield from judge.choose(ends, "results of the fixed orders")
    ties = ends
    if later := [step for step in ("IOV", "ALLOMETRY") if step in steps]:
        # These steps can change the ranking by more than the orders differ, most of all after an unsound fit.
        others = (end for end in ends if end != model and judge.score(end) < judge.score(model) + _IN_REACH)
        second = sorted(others, key=lambda end: (not is_sound(path[end]), judge.key(end)))[:1]
        forks = {end: path.fork("runner-up" * (end != model)) for end in (model, *second)}
        ties = yield [_in_order(fork, end, later) for end, fork in forks.items()]
        path.join(forks.values())
        judge.incumbent = ties[0]
        model = yield from judge.choose(ties, f"results of {' and '.join(later)}")
    # Covariates are tested on the finished model, since a wrong one makes their tests wrong.
    model = yield from _settle(path, model, [step for step in steps if step != "COVARIATE"], ties)
    if "COVARIATE" in steps:
        model = yield from _with_covariates(path, model)
        model = yield from _settle(path, model, steps, [])
    for _ in range(_MOST_ROUNDS):
        yield from _retry(path, model)
        before, model = model, (yield from _revisit(path, model, steps))
        if model == before:
            break
    judge.incumbent = model
    # Steps may differ in their criteria, but the result must not be worse than where a fixed order ended.
    ahead = [end for end in ends if judge.passes(end) and mixed_bic(path[end]) < mixed_bic(path[model])]
    if ahead and judge.options.criterion == "BIC":
        judge.adopt(min(ahead, key=lambda end: mixed_bic(path[end])), "a fixed order ended with a lower BIC")
    return judge.incumbent


def _follow(path: Path, model: Model, orders: Mapping[str, Sequence[str]]) -> Routine[list[Model]]:
    """Where each order ends. Orders share their fits for as long as they agree, and then run side by side."""
    branches: dict[str, dict[str, Sequence[str]]] = {}
    for name, order in orders.items():
        if order:
            branches.setdefault(order[0], {})[name] = order[1:]

    def branch(fork: Path, step: str) -> Routine[list[Model]]:
        return (yield from _follow(fork, (yield from _run(fork, step, model)), branches[step]))

    if not branches:
        yield from _retry(path, model)
        return [model]
    forks = {step: path.fork("/".join(names)) for step, names in branches.items()}
    ends = yield [branch(fork, step) for step, fork in forks.items()]
    path.join(forks.values())
    return [end for group in ends for end in group]


def _settle(path: Path, model: Model, steps: Sequence[str], ties: Sequence[Model]) -> Routine[Model]:
    """Revisits the steps until none improves the model, and none improves a near tie beyond it."""
    statistical = [step for step in steps if step in ("IIV", "ERROR", "IOV")]
    probed = {model.structure}
    for _ in range(_MOST_ROUNDS):
        model = yield from _revisit(path, model, steps)
        judge = Visit(path, EVERY_STEP, model)
        if "IIV" in steps:
            unprobed = [rival for rival in _rivals(judge, _IN_REACH) if rival.structure not in probed]
            probed.update(rival.structure for rival in unprobed)
            yield from _probe(path, unprobed)
        near = (m for m in (*_rivals(judge, _NEAR_TIE), *ties) if judge.score(m) < judge.score(model) + _NEAR_TIE)
        # A near tie that no step can improve needs no more work, unless it has overtaken the best.
        hopeful = (
            m for m in near if judge.key(m) < judge.key(model) or any((s, m) not in path.kept for s in statistical)
        )
        rivals, ties = sorted(dict.fromkeys(hopeful), key=judge.key)[:_MOST_RIVALS], ()
        forks = {rival: path.fork(f"near tie {number}") for number, rival in enumerate(rivals, 1)}
        for rival, fork in forks.items():
            fork.searched.add(("IIV", rival.structure))
            gap = judge.score(rival) - judge.score(model)
            fork.decide(
                EVERY_STEP,
                rival,
                f"carried forward {change(model, rival)}",
                f"it scores {gap:+.2f} against the best",
            )
        ends = yield [_revisit(fork, rival, statistical) for rival, fork in forks.items()]
        path.join(forks.values())
        if (yield from judge.choose(ends, "models, the best and its near ties")) == model:
            break
        model = judge.incumbent
    return model


def _alike(judge: Visit) -> list[Model]:
    """The models with a final fit and the incumbent's covariates, best first."""
    path, model = judge.path, judge.incumbent
    alike = (m for m in path.known if (m.covariates, m.allometry) == (model.covariates, model.allometry))
    return sorted(filter(path.is_final, alike), key=judge.key)


def _rivals(judge: Visit, margin: float) -> list[Model]:
    """The best model of each other structure, if it is within the margin; best first."""
    model, best = judge.incumbent, dict[Structure, Model]()
    for rival in (m for m in _alike(judge) if m.structure != model.structure):
        best.setdefault(rival.structure, rival)
    return [rival for rival in best.values() if judge.score(rival) < judge.score(model) + margin]


def _probe(path: Path, rivals: Sequence[Model]) -> Routine[None]:
    """A larger structure may show its worth only with an eta on one of its own parameters."""

    def probe(fork: Path, rival: Model) -> Routine[None]:
        visit, choices = Visit(fork, "IIV", rival), fork.choices
        larger = yield from visit.screen(iiv.enlarged(choices, rival, choices.eta_options("IIV", rival)), rival)
        yield from visit.best([rival, *larger])

    forks = {rival: path.fork(path.name) for rival in rivals}
    yield [probe(fork, rival) for rival, fork in forks.items()]
    path.join(forks.values())


def _revisit(path: Path, model: Model, steps: Sequence[str]) -> Routine[Model]:
    for _ in range(_MOST_ROUNDS):
        for step in steps:
            if (step, model) not in path.kept:
                model = yield from _run(path, step, model)
    return model
