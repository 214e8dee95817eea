"""Warnings about statements that change nothing."""

from collections.abc import Iterator

from mflc.compiler.outputs import of_output
from mflc.compiler.reading.names import CUSTOMARY
from mflc.compiler.reading.sample import Sample
from mflc.compiler.space import Space
from mflc.compiler.statistics import ERROR_SCALE, TIME_AFTER_DOSE
from mflc.grammar.diagnostic import Diagnostic, Span, suggest
from mflc.grammar.statements import STEPS, Clause


def idle_statements(sample: Sample) -> Iterator[Diagnostic]:
    yield from _declarations(sample)
    yield from _references(sample)
    yield from _absorption(sample)
    yield from _searches(sample.space)


def _unused(message: str, span: Span | None, hint: str | None = None) -> Diagnostic:
    return Diagnostic("unused", message, span, hint, "warning")


def _declarations(sample: Sample) -> Iterator[Diagnostic]:
    built = [body for form, body in sample.blocks.items() if any(form in model.forms for model in sample.models)]
    for clause in (c for body in (sample.space.clauses, *built) for c in body if c.keyword in ("PARAMETER", "THETA")):
        names = [clause.values[0]] if clause.keyword == "THETA" else [*(clause.values[0] or ()), *clause.options]
        for name in names:
            if name.name not in (*sample.individual, *sample.population, ERROR_SCALE):
                hint = CUSTOMARY.get(name.name) or suggest(name.name, sample.individual)
                yield _unused(f"no candidate uses {name}", name.span, hint)


def _references(sample: Sample) -> Iterator[Diagnostic]:
    centred = {f.arguments[1] for f in sample.space.features if f.category == "COVARIATE"}
    for dvid, error in sample.space.shared.errors.items():
        timed = any(f.arguments == ("TIME_VARYING",) for f in sample.space.error_features(dvid))
        centred.update(filter(None, (error.by, of_output(TIME_AFTER_DOSE, dvid) * timed)))
    for name in (clause.values[0] for clause in sample.stated("REFERENCE")):
        if name.name not in centred and not any(c[0] == "@" for c in centred):
            yield _unused(f"no COVARIATE or ERROR uses {name}", name.span)


def _absorption(sample: Sample) -> Iterator[Diagnostic]:
    for feature in sample.space.features:
        absorbs = feature.category in ("ABSORPTION", "TRANSITS", "LAGTIME")
        if absorbs and feature.arguments[0] not in ("FO", "INST", "0", "OFF") and sample.bypassed:
            message, hint = "no dose takes the built-in absorption", "add DOSE(ORAL) to keep it beside your own"
            yield _unused(message, feature.span, hint)


def _searches(space: Space) -> Iterator[Diagnostic]:
    for clause in (c for c in space.clauses if c.keyword == "SEARCH"):
        if clause.values[0] == "STRUCTURE" and space.route and len(space) == 1:
            message = "there is one structure, so this has no effect"
            yield _unused(message, clause.span, "state random effects with IIV(...)")
        elif clause.values[0] in STEPS[1:] and clause.values[0] not in space.open_steps:
            message = f"the spec leaves nothing open for {clause.values[0]}, so this has no effect"
            yield _unused(message, clause.span, "a feature with ? is searched")
        elif reason := _unused_beside_joint(space, clause):
            yield _unused(reason, clause.span, "STRATEGY([SIR, JOINT]) runs both kinds")
    strategies = (c for c in space.clauses if c.keyword == "STRATEGY")
    for clause in strategies if space.route and "JOINT" not in space.strategy else ():
        for step in (step for step in space.steps if step not in space.strategy):
            message = f"the spec leaves {step} open, but this STRATEGY does not search it"
            yield _unused(message, clause.span, f"list it, as in STRATEGY([SIR, {step}])")


def _unused_beside_joint(space: Space, search: Clause) -> str | None:
    step, strategy = search.values[0], space.strategy
    if step == "JOINT" and step not in strategy:
        return "the STRATEGY does not list JOINT, so this has no effect"
    lent = ("IIV", "GROUPS", "BLOCK", "E_P", "E_Q")  # these shape the space or the criterion
    ignored = search.values[1] or any(key.name not in lent for key in search.options)
    if "JOINT" in strategy and step in STEPS and step not in strategy and ignored:
        return f"JOINT takes the place of the {step} step, and follows neither its algorithm nor its tests"
    return None
