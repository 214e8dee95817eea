"""The structural step: the space's plan, layer by layer, with what the steps before have chosen."""

import re
from collections.abc import Mapping
from dataclasses import replace

from mflc.compiler.candidates import Plan
from mflc.compiler.model import Model, Structure
from mflc.runtime.fitting.result import Effort, Estimate
from mflc.runtime.search import Routine
from mflc.runtime.steps.visit import Visit

_CLOSE, _MOST_RETRIED = 8.0, 3  # retries could change the order of structures this close to the best
_NO_GAIN, _MOST_COLLAPSED = 1.0, 2
_IN_REACH, _FEWEST_REVISITED, _MOST_REVISITED = 20.0, 2, 12


def search(visit: Visit) -> Routine[None]:
    path, space = visit.path, visit.choices.space
    if path.has_run(visit.step):
        yield from _revisit(visit)
        return
    retries = visit.options.retries
    effort: Effort = "global" if retries or (retries is None and len(space.steps) == 1) else "local"
    drugs = yield from _follow(visit, space.drug_plan, effort, "structures")
    # Each extension is seeded from a scan of its own, so only the leading ones are retried.
    plan = space.extension_plan(visit.incumbent.structure)
    yield from _follow(visit, plan, "global" if retries else "local", "extensions of that structure")
    if len(drugs) > 1 and visit.incumbent.structure.extension != plan.base.extension:
        yield from _extend_rivals(visit, drugs)


def _extend_rivals(visit: Visit, drugs: list[Model]) -> Routine[None]:
    """The drug's structure was chosen under another extension, for which a peripheral may have stood in."""
    space, incumbent = visit.choices.space, visit.incumbent
    chosen, ranked = incumbent.structure, sorted(drugs, key=visit.score)
    smaller = replace(chosen.drug, peripherals=chosen.peripherals - 1)
    rivals = _close(visit, ranked) + [
        m for m in ranked if m.structure.drug == smaller and not chosen.extension.response
    ]
    lenders = {
        model: rival
        for rival in rivals
        if (structure := replace(rival.structure, extension=chosen.extension)) != chosen
        and not space.objection(structure)
        and (model := _moved(visit, structure))
    }
    yield from _fit_crossed(visit, lenders)
    yield from visit.choose(list(lenders), "leading structures with that extension")


def _follow(visit: Visit, plan: Plan, effort: Effort, subject: str) -> Routine[list[Model]]:
    """Fits the plan's candidates, chooses among them, and returns them."""
    path, incumbent, retries = visit.path, visit.incumbent, visit.options.retries
    structures = (plan.base, *(candidate.structure for candidate in plan)) if plan.layers else ()
    models = {s: m for s in structures if (m := _moved(visit, s))}
    if (first := models.get(plan.base)) and first not in path.known:
        yield from path.fit([visit.proposal(first, [incumbent], effort)])
    for layer in plan.layers:
        visit.layer += 1
        yield from path.fit(
            [
                replace(
                    visit.proposal(models[c.structure], (models.get(p, incumbent) for p in c.parents), effort),
                    replicates=c.replicates,
                )
                for c in layer
                if c.structure in models
            ]
        )
    ranked = sorted(models.values(), key=visit.score)
    close = _close(visit, ranked)
    doubtful = [model for model in ranked if not path[model].converged][:_MOST_RETRIED]
    collapsed = [model for model in ranked if _has_collapsed(visit, model, models)][:_MOST_COLLAPSED]
    if retries is None:
        yield from visit.deepen(dict.fromkeys(close * (len(close) > 1) + doubtful + collapsed), "global")
    yield from visit.choose(list(models.values()), subject)
    return list(models.values())


def _close(visit: Visit, ranked: list[Model]) -> list[Model]:
    return [model for model in ranked[:_MOST_RETRIED] if visit.score(model) < visit.score(ranked[0]) + _CLOSE]


def _moved(visit: Visit, structure: Structure) -> Model | None:
    """The incumbent's choices on this structure, or the nearest that no EXCLUDE bars."""
    return visit.choices.space.allowed(visit.choices.restructured(visit.incumbent, structure))


def _has_collapsed(visit: Visit, model: Model, models: Mapping[Structure, Model]) -> bool:
    """A peripheral that adds nothing is at a stationary point, which every model that holds a smaller one has."""
    own, extension = model.structure, model.structure.extension
    fewer = (
        replace(own, peripherals=own.peripherals - 1),
        replace(own, extension=replace(extension, peripherals=extension.peripherals - 1)),
    )
    return any(visit.path[model].ofv > visit.path[models[s]].ofv - _NO_GAIN for s in fewer if s in models)


def _revisit(visit: Visit) -> Routine[None]:
    """The structures that came closest under any statistical model, each from its own best fit too."""
    path, incumbent = visit.path, visit.incumbent
    groups: dict[tuple[object, ...], list[Model]] = {}
    for model in (model for model, trial in path.known.items() if trial.step == visit.step):
        groups.setdefault((model.error, model.other_errors, model.covariates, model.allometry), []).append(model)
    closest: dict[Structure, tuple[float, Model]] = {}
    for group in groups.values():
        least = min(map(visit.score, group))
        for model in group:
            if (gap := visit.score(model) - least) < closest.get(model.structure, (float("inf"),))[0]:
                closest[model.structure] = gap, model
    closest.pop(incumbent.structure, None)
    ranked = sorted(closest.values(), key=lambda item: item[0])[:_MOST_REVISITED]
    rivals = [model for k, (gap, model) in enumerate(ranked) if k < _FEWEST_REVISITED or gap < _IN_REACH]
    lenders = {
        moved: min((m for m in path.known if m.structure == rival.structure and path.is_final(m)), key=visit.key)
        for rival in rivals
        if (moved := _moved(visit, rival.structure))
    }
    yield from _fit_crossed(visit, {model: lender for model, lender in lenders.items() if model not in path.known})
    yield from visit.choose(list(lenders), "leading structures")


def _fit_crossed(visit: Visit, lenders: Mapping[Model, Model]) -> Routine[None]:
    """Each model from the incumbent, and from a fit of its own structure."""
    visit.layer += 1
    proposals = (visit.proposal(model, (visit.incumbent, lender), "local") for model, lender in lenders.items())
    yield from visit.path.fit([replace(p, parents=_crossed(*p.parents)) for p in proposals])


def _crossed(*parents: Estimate) -> tuple[Estimate, ...]:
    """The incumbent lends its estimates but for those of the input, which mean something else in each structure."""
    if len(parents) < 2:
        return parents
    incumbent, lender = parents
    own = {name: x for name, x in lender.parameters.items() if re.fullmatch("(POP|IIV)_(MAT|MDT)", name)}
    if any(name in own for pair in incumbent.model.iiv.covariances for name in (f"IIV_{p}" for p in pair)):
        own = {name: x for name, x in own.items() if name.startswith("POP_")}
    return replace(incumbent, parameters={**incumbent.parameters, **own}), lender
