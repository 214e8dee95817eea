"""Checks of a space against its own candidates. They need no data."""

import re
from collections.abc import Collection, Iterable, Iterator

from mflc.compiler.catalogue import OF_ERROR, PK_PARAMETERS
from mflc.compiler.errors import is_named
from mflc.compiler.model import Extension, Model
from mflc.compiler.outputs import of_output
from mflc.compiler.reading.declarations import BUILTIN_INPUTS
from mflc.compiler.reading.idle import idle_statements
from mflc.compiler.reading.names import COMPARTMENTS, CUSTOMARY, check_flow, check_names, free_names
from mflc.compiler.reading.sample import Sample
from mflc.compiler.space import Space
from mflc.compiler.statistics import ERROR_SCALE, TIME_AFTER_DOSE
from mflc.compiler.system import system_of
from mflc.grammar.diagnostic import Diagnostic, MflError, Span, suggest
from mflc.grammar.formula import Name
from mflc.grammar.statements import SIGNATURES, Clause

MAX_PERIPHERALS = 3
# A text without a route may be part of a spec, so these are faults only once there is a model to build.
MISMATCH = "not-in-model"

_DEFINING = ("THETA", "PARAMETER", "COMPARTMENT", "FLOW", "DOSE", "PREDICTION", "DEFINE", "INCLUDE")


def check_space(space: Space, broken: Collection[str] = ()) -> list[Diagnostic]:
    """`broken` names the statements that could not be read; what may follow from their absence is not reported."""
    found = list(check_names(space.clauses))
    if found or any(keyword in _DEFINING for keyword in broken):
        return found
    try:
        sample = Sample(space)
    except MflError as error:
        return [] if broken else list(error.diagnostics)
    rules = _parameters, _random_effects, _compartments, idle_statements, _settings, _starting_values, _families
    found = [fault for rule in rules for fault in rule(sample)]
    return [d for d in found if not broken or (d.code != MISMATCH and d.severity == "error")]


def parameters_of(space: Space) -> tuple[list[str], list[str]]:
    """The individual and the population parameters that any candidate has."""
    sample = Sample(space)
    return sorted(sample.individual), sorted(sample.population)


def unsupported(space: Space) -> Iterator[Diagnostic]:
    """What is valid MFL but cannot be fitted."""

    def refusal(what: str, span: Span | None, hint: str | None = None) -> Diagnostic:
        return Diagnostic("unsupported", f"mflc cannot run {what}", span, hint)

    metabolite = any(f.category == "METABOLITE" for f in space.features) or (
        space.start and space.start.extension.metabolite
    )
    for feature in space.features:
        if feature.category == "PERIPHERALS" and feature.arguments[1] == "MET" and not metabolite:
            yield refusal("peripherals of a metabolite without one", feature.span, "add METABOLITE(BASIC)")
        elif feature.category == "PERIPHERALS" and int(feature.arguments[0]) > MAX_PERIPHERALS:
            yield refusal(f"more than {MAX_PERIPHERALS} peripherals", feature.span)
        elif feature.category == "COVARIATE" and not feature.optional and (symbol := feature.arguments[1])[0] == "@":
            yield refusal(f"{symbol} without its columns", feature.place(1), f"add LET({symbol[1:]}, [...])")


def check_columns(space: Space, columns: Collection[str], broken: Collection[str] = ()) -> Iterator[Diagnostic]:
    """Each name in the model that only a dataset can supply, against that dataset's columns."""
    named = [Name(f.arguments[1], span=f.place(1)) for f in space.features if f.category == "COVARIATE"]
    named += [Name(f.arguments[0], span=f.place(0)) for f in space.features if f.category == "ALLOMETRY"]
    named += [c.values[0] for c in space.clauses if c.keyword == "REFERENCE"]
    named += [c.option("BY") for c in space.clauses if c.keyword == "ERROR" and c.option("BY")]
    cuts = [of_output(TIME_AFTER_DOSE, dvid) for dvid in space.shared.errors]
    for name in named:
        if name.name not in (*columns, *cuts) and not name.name.startswith("@"):
            hint = suggest(name.name, columns, f"it has {', '.join(list(columns)[:30])}")
            yield Diagnostic("unknown-column", f"the dataset has no column {name}", name.span, hint)
    if any(keyword in _DEFINING for keyword in broken):
        return
    try:
        sample = Sample(space)
    except MflError:
        return  # check_space reports it
    for name in free_names(sample.everything):
        if name.name in sample.columns and name.name not in columns and not re.fullmatch(COMPARTMENTS, name.name):
            message = f"{name} is no parameter, theta or compartment{' of every candidate' * (len(sample.models) > 1)}"
            declare = f"declare it with PARAMETER({name}) or THETA({name}, value)"
            hint = suggest(name.name, {*columns, *sample.individual, *sample.population} - {name.name}, declare)
            yield Diagnostic("unknown-column", f"{message}, and the dataset has no such column", name.span, hint)


def _parameters(sample: Sample) -> Iterator[Diagnostic]:
    named: dict[tuple[str, Span | None], bool] = {}
    for feature in sample.space.features:
        if feature.category in ("IIV", "IOV", "COVARIATE", "COVARIANCE"):
            for i in range(1, len(feature.arguments)) if feature.category == "COVARIANCE" else [0]:
                named[feature.arguments[i], feature.place(i)] = feature.category != "COVARIANCE"
    named |= {(name.name, name.span): False for c in sample.stated("TRANSFORM") for name in c.values[0]}
    for (name, span), acts in named.items():
        if name.startswith("@") or name == ERROR_SCALE:
            continue
        if name not in sample.individual:
            known, offer = sample.is_parameter(name), f"they have {', '.join(sorted(sample.individual))}"
            hint = offer if known else CUSTOMARY.get(name) or suggest(name, sample.individual, offer)
            yield Diagnostic(MISMATCH if known else "unknown-name", f"no candidate has a parameter {name}", span, hint)
        elif acts and sample.space.route and not all(name in present for present in sample.each):
            hint = "saturable elimination has CLMM instead" if name == "CL" else None
            yield Diagnostic(
                "partial", f"only some candidates have {name}; this applies to those", span, hint, "warning"
            )


def _random_effects(sample: Sample) -> Iterator[Diagnostic]:
    still_open = sample.space.open_steps
    for level in ("IIV", "IOV"):
        if level in still_open or not any(sample.stated("COVARIANCE", "TRANSFORM")):
            continue
        each = [m.levels[level] for m in sample.models]
        varying = {eta.parameter for effects in each for eta in effects.etas}
        if level == "IIV" and (sample.space.shared.error.iiv or "ERROR" in still_open):
            varying.add(ERROR_SCALE)
        stated = [f for f in sample.space.features if f.category == "COVARIANCE" and f.arguments[0] == level]
        named = [(f.arguments[i], f.place(i)) for f in stated for i in range(1, len(f.arguments))]
        named += [(n.name, n.span) for c in sample.stated("TRANSFORM") for n in c.values[0] if level == "IIV"]
        for name, span in named:
            if name not in varying and name in (*sample.individual, ERROR_SCALE):
                hint = "add ERROR(IIV)" if name == ERROR_SCALE else f"give it one with {level}({name}, EXP)"
                yield Diagnostic(MISMATCH, f"{name} has no {level} in any candidate", span, hint)
    for clause in sample.stated("TRANSFORM"):
        if Name(ERROR_SCALE) in clause.values[0] and all(
            e.parameter != ERROR_SCALE for m in sample.models for e in m.iiv.etas
        ):
            yield Diagnostic(MISMATCH, "to transform the error's eta, state it as IIV(RUV, EXP)", clause.span)


def _compartments(sample: Sample) -> Iterator[Diagnostic]:
    declared = {c.name for c in sample.own.compartments}
    ends = [end for c in sample.stated("FLOW") for end in (c.values[0].source, c.values[0].target)]
    ends += [c.values[0] for c in sample.stated("DOSE") if c.values[0].name not in BUILTIN_INPUTS]
    hint: str | None
    for clause in sample.stated("FLOW"):
        yield from check_flow(clause)
    for clause in sample.stated("DOSE"):
        name, route = clause.values[0], sample.space.route
        if name.name in BUILTIN_INPUTS and route not in (name.name, "IVORAL"):
            yield Diagnostic("conflict", f"the route is {route}, so there is no {name} dose", name.span)
        if name.name in ("IN", "OUT"):
            yield Diagnostic("bad-argument", "a dose goes into a compartment", name.span, SIGNATURES["DOSE"].usage)
    builtin = [_builtin_compartments(model) | declared for model in sample.models] if ends else []
    for end in (end for end in ends if end.name not in ("IN", "OUT")):
        if not all(end.name in present for present in builtin):
            anywhere = set[str]().union(*builtin)
            message = f"{'some candidates have' if end.name in anywhere else 'there is'} no compartment {end}"
            hint = suggest(end.name, anywhere - {end.name}, f"declare it with COMPARTMENT({end})")
            yield Diagnostic("unknown-name", message, end.span, hint)
    yield from _amounts(sample, sample.space.clauses, declared)
    for form, body in sample.blocks.items():
        yield from _amounts(sample, body, declared | {c.name for c in form.definitions.compartments})


def _amounts(sample: Sample, clauses: Iterable[Clause], declared: Collection[str]) -> Iterator[Diagnostic]:
    for clause in clauses:
        for name in free_names([clause]):
            if name.name in declared or re.fullmatch(COMPARTMENTS, name.name):
                if clause.keyword not in ("FLOW", "PREDICTION"):
                    yield Diagnostic(
                        "bad-argument", f"only FLOW and PREDICTION can use the amount in {name}", name.span
                    )
                elif name.name in sample.columns:
                    yield Diagnostic("unknown-name", f"not every candidate has a compartment {name}", name.span)


def _settings(sample: Sample) -> Iterator[Diagnostic]:
    thetas = {theta.name for theta in sample.own.thetas}
    applied = {s.name for model in sample.models for s in model.settings} if sample.space.shared.settings else ()
    undecided = bool(sample.space.open_steps)
    for setting in sample.space.shared.settings:
        name, value = setting.name, setting.value
        stems = re.split(r"(?:^|_)(?:POP|IIV|IOV|ALLO)_", name)[1:]
        sigmas = [of_output(s, dvid) for s in OF_ERROR if s.startswith("SIGMA_") for dvid in sample.space.shared.errors]
        plausible = (bool(stems) and all(map(sample.is_parameter, stems))) or name in sigmas
        if name not in applied and not (undecided and (plausible or name.startswith(("POP_", "IIV_RUV")))):
            turned = "_".join(f"{name[:3]}_{stem}" for stem in sorted(stems))
            meant = next((n for n in (f"POP_{name}", turned) if n in sample.population), None)
            hint = f"did you mean {meant}?" if meant else CUSTOMARY.get(name.removeprefix("POP_"))
            offer = f"they have {', '.join(sorted(sample.population)[:30])}"
            hint = hint or (offer if plausible else suggest(name, sample.population, offer))
            code = "unknown-name" if meant or not plausible else MISMATCH
            yield Diagnostic(code, f"no candidate has a population parameter {name}", setting.span, hint)
        elif value is not None and name not in thetas:
            variance = name.startswith("SIGMA_") or (name.startswith(("IIV_", "IOV_")) and len(stems) == 1)
            if variance and (value < 0 or (value == 0 and not setting.fixed)):
                hint = f"to leave it out write FIX({name}, 0)" if value == 0 else None
                yield Diagnostic("bad-value", f"{name} is a variance, so it must be above 0", setting.span, hint)


def _families(sample: Sample) -> Iterator[Diagnostic]:
    space, extensions = sample.space, [structure.extension for _, structure in sample.structures]
    for clause in sample.stated("THETA", "COMPARTMENT") if any(e != Extension() for e in extensions) else ():
        if (name := clause.values[0]).name in sample.builtin:
            hint = f"its population value is POP_{name}"
            yield Diagnostic("conflict", f"the name {name} has a meaning of its own", name.span, hint)
    for clause in sample.stated("ESTIMATION"):
        if space.shared.sequential and not any(extension.response for extension in extensions):
            yield Diagnostic(MISMATCH, "there is no built-in response to fit after the PK", clause.span)
    for clause in sample.stated("ROUTE") if space.route == "NONE" and not sample.own.prediction else ():
        yield Diagnostic("missing-argument", "without a drug, the model needs a PREDICTION", clause.span)
    for clause in sample.stated("ERROR") if all(is_named(space.clauses, k) for k in space.shared.errors) else ():
        if not clause.option("DVID"):
            message = "each output has ERROR statements of its own, so this one applies to none"
            yield Diagnostic("conflict", message, clause.span, "give it a dvid")


def _starting_values(sample: Sample) -> Iterator[Diagnostic]:
    declaring = (c for c in sample.everything if c.keyword == "PARAMETER")
    wanted = [Name(f"POP_{n}", span=n.span) for c in declaring for n in c.values[0] or ()]
    for node in dict.fromkeys((*wanted, *free_names(sample.everything))):
        new = node.name.startswith("POP_") and not (re.fullmatch(PK_PARAMETERS, node.name[4:]) or node.name in OF_ERROR)
        if new and node.name in sample.unvalued and node.name[4:] not in sample.builtin:
            hint = f"add INIT({node}, value); the data suggest starting values for built-in parameters only"
            yield Diagnostic("missing-value", f"{node} has no starting value", node.span, hint)


def _builtin_compartments(model: Model) -> set[str]:
    return {c.name for c in system_of(Model(model.route, model.structure, forms=model.forms)).compartments}
