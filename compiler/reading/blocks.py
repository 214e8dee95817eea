"""Each DEFINE block as a Form, with its faults."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import prod

from mflc.compiler.catalogue import OPTIONS
from mflc.compiler.covariates import COVARIATE_VALUE, REFERENCE_VALUE
from mflc.compiler.model import Eta, Form
from mflc.compiler.reading.declarations import BUILTIN_INPUTS, Declarations
from mflc.compiler.reading.names import COMPARTMENTS, check_flow, check_names, free_names
from mflc.compiler.system import SHARED_PARAMETERS, form_names
from mflc.grammar.diagnostic import Diagnostic, suggest
from mflc.grammar.statements import SIGNATURES, Clause

MAX_COMBINATIONS = 500  # of the user's absorption, elimination and error forms

_VALUES = ("THETA", "INIT", "FIX")
_STRUCTURAL = (*_VALUES, "PARAMETER", "IIV", "COMPARTMENT", "FLOW")
_ALLOWED = {
    "ABSORPTION": (*_STRUCTURAL, "DOSE"),
    "ELIMINATION": _STRUCTURAL,
    "COVARIATE": (*_VALUES, "EFFECT"),
    "ERROR": (*_VALUES, "PARAMETER", "ERROR"),
}


def read_forms(clauses: Sequence[Clause], faults: list[Diagnostic]) -> tuple[Form, ...]:
    """The sound definitions, sorted. Faults are added to the list given."""
    forms: dict[tuple[str, str], Form] = {}
    for clause in clauses:
        if clause.keyword == "EFFECT":
            hint = "put it in DEFINE(COVARIATE, NAME) { ... }"
            faults.append(Diagnostic("misplaced", "EFFECT belongs to a covariate form", clause.span, hint))
        if clause.keyword != "DEFINE":
            continue
        found = list(_misplaced(clause))
        if not found:
            form = _form(clause, found)
            found = found or [*check_names(clause.body), *_incomplete(form, clause), *_unknown(form, clause)]
            if not found and forms.setdefault((form.category, form.name), form) != form:
                found.append(Diagnostic("conflict", f"{form} is defined twice", clause.values[1].span, "rename one"))
        faults += found
    return tuple(forms[key] for key in sorted(forms))


def definition_of(form: Form, clauses: Iterable[Clause]) -> Clause:
    key = form.category, form.name
    return next(c for c in clauses if c.keyword == "DEFINE" and (c.values[0], c.values[1].name) == key)


def check_together(forms: Sequence[Form], clauses: Sequence[Clause]) -> list[Diagnostic]:
    """Forms that can meet in a candidate share its names, with each other and with the spec."""
    groups = [
        [definition_of(form, clauses) for form in forms if form.category == category]
        for category in ("ABSORPTION", "ELIMINATION", "ERROR")
    ]
    if not (groups := [group for group in groups if group]):
        return []
    if prod(map(len, groups)) > MAX_COMBINATIONS:
        message = f"a spec's own features may combine in {MAX_COMBINATIONS} ways at most"
        return [Diagnostic("too-large", message, groups[0][0].span)]

    def declarations(among: Iterable[Clause]) -> list[Clause]:
        return [c for c in among if c.keyword in ("THETA", "PARAMETER", "COMPARTMENT", "DERIVE")]

    own = declarations(clauses)
    for blocks in product(*groups):
        inner = declarations(c for block in blocks for c in block.body)
        found = list(check_names([*own, *inner]))
        # The spec may give a formula to a parameter that a form only declares.
        inner = [replace(c, values=(None,)) if c.keyword == "PARAMETER" else c for c in inner]
        Declarations([*own, *inner], found).definitions()
        if found:
            return found
    return []


def _misplaced(block: Clause) -> Iterator[Diagnostic]:
    category, name = block.values
    if name.name in OPTIONS[category].options:
        yield Diagnostic("conflict", f"{category}({name}) is built in", name.span, "choose another name")
    for clause in block.body:
        if clause.keyword not in _ALLOWED[category]:
            hint = f"it takes {', '.join(_ALLOWED[category])}"
            yield Diagnostic("misplaced", f"DEFINE({category}) takes no {clause.keyword}", clause.span, hint)
        elif clause.keyword == "DOSE" and (clause.values[0].name in BUILTIN_INPUTS or clause.option("CMT") is not None):
            message, hint = "a form takes the oral doses, whatever their CMT", "name a compartment, without cmt"
            yield Diagnostic("misplaced", message, clause.span, hint)
        elif clause.keyword == "ERROR" and (
            clause.values[0] or clause.option("BY") or clause.option("DVID") or clause.statement.optional
        ):
            yield Diagnostic("misplaced", "in a form, ERROR takes only variance or sd", clause.span)
        elif clause.keyword == "IIV":
            names, shapes = clause.values
            if clause.statement.optional or not isinstance(names, tuple) or len(shapes) != 1:
                message = "in a form, IIV names parameters and one shape"
                yield Diagnostic("misplaced", message, clause.span, f"for example: {SIGNATURES['IIV'].usage}")
        elif clause.keyword == "FLOW":
            yield from check_flow(clause)
            if category == "ABSORPTION" and str(clause.values[0]) == "CENTRAL -> OUT":
                hint = "define it with DEFINE(ELIMINATION, NAME)"
                yield Diagnostic("misplaced", "this flow is the elimination", clause.span, hint)


def _form(block: Clause, faults: list[Diagnostic]) -> Form:
    declared = Declarations(block.body, faults)
    etas = {Eta(name.name, c.values[1][0]) for c in block.body if c.keyword == "IIV" for name in c.values[0]}
    if len({eta.parameter for eta in etas}) < len(etas):
        faults.append(Diagnostic("conflict", "this form gives one parameter two etas", block.span, "keep one"))
    formula = declared.single("EFFECT") or declared.single("ERROR", "VARIANCE")
    category, name = block.values
    return Form(category, name.name, declared.definitions(), formula, tuple(sorted(etas)), declared.settings())


def _incomplete(form: Form, block: Clause) -> Iterator[Diagnostic]:
    own = form.definitions
    lacking = {
        "ABSORPTION": not own.inputs and "DOSE(DEPOT)",
        "ELIMINATION": all(flow.target for flow in own.flows) and "FLOW(CENTRAL -> OUT, CL * CENTRAL / VC)",
        "COVARIATE": not form.formula and SIGNATURES["EFFECT"].usage,
        "ERROR": not form.formula and "ERROR(variance = SIGMA_ADD + SIGMA_PROP * F^2)",
    }[form.category]
    if lacking:
        message = f"{form} lacks its {lacking.split('(')[0]}" + " to OUT" * (form.category == "ELIMINATION")
        yield Diagnostic("missing-argument", message, block.span, f"for example: {lacking}")
    feeding = {"CENTRAL", "DEPOT"}
    while more := {flow.source for flow in own.flows if flow.source and flow.target in feeding} - feeding:
        feeding |= more
    for clause in (c for c in block.body if c.keyword == "DOSE"):
        target = clause.values[0]
        if len(own.inputs) > 1 and not clause.option("BIOAVAILABILITY"):
            hint = "give each its share, as in bioavailability = 1 - FRACTION"
            yield Diagnostic(
                "missing-argument", "this input would take the whole dose, beside the others", clause.span, hint
            )
        if target.name not in feeding and any(c.name == target.name for c in own.compartments):
            hint = f"add FLOW({target} -> CENTRAL, ...)"
            yield Diagnostic("missing-argument", f"no flow leads from {target} to CENTRAL", target.span, hint)


def _unknown(form: Form, block: Clause) -> Iterator[Diagnostic]:
    own, mentioned = form.definitions, form_names(form)
    thetas = {theta.name for theta in own.thetas}
    places = {"CENTRAL", *["DEPOT"] * (form.category == "ABSORPTION"), *(c.name for c in own.compartments)}
    parameters = {p.name for p in own.parameters} | (mentioned & set(SHARED_PARAMETERS.get(form.category, ())))
    parameters.update(["MAT"] * ("DEPOT" in mentioned))
    settable = thetas | {f"POP_{name}" for name in parameters} | {f"IIV_{name}" for name in parameters}
    if form.category != "COVARIATE":
        settable |= {name for name in mentioned if name.startswith(("POP_", "SIGMA_"))}
    for clause in block.body:
        names, known, kind = list(clause.values[:1]), settable, "population parameter"
        match clause.keyword:
            case "FLOW":
                names = [clause.values[0].source, clause.values[0].target]
                names += [n for n in free_names([clause]) if re.fullmatch(COMPARTMENTS, n.name)]
                names = [n for n in names if not re.fullmatch(r"IN|OUT|PERIPHERAL[1-9]\d{0,3}", n.name)]
                known, kind = places, "compartment"
            case "DOSE":
                known, kind = places, "compartment"
            case "IIV":
                names, known, kind = list(clause.values[0]), parameters, "parameter"
            case "EFFECT":
                names, known, kind = list(free_names([clause])), {*thetas, COVARIATE_VALUE, REFERENCE_VALUE}, "theta"
            case "THETA" if form.category == "COVARIATE" and names[0].name in (COVARIATE_VALUE, REFERENCE_VALUE):
                yield Diagnostic("conflict", f"the name {names[0]} has a meaning of its own", names[0].span, _IN_EFFECT)
            case "PARAMETER" | "COMPARTMENT" | "ERROR":
                continue
        for name in (name for name in names if name.name not in known):
            otherwise = {"compartment": f"declare it with COMPARTMENT({name})", "theta": _IN_EFFECT}.get(kind)
            hint = suggest(name.name, known, otherwise)
            yield Diagnostic("unknown-name", f"{form} has no {kind} {name}", name.span, hint)


_IN_EFFECT = f"in EFFECT, {COVARIATE_VALUE} is the covariate and {REFERENCE_VALUE} its reference value"
