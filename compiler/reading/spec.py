"""A spec's statements as a search space."""

import re
from collections.abc import Sequence
from dataclasses import replace

from mflc.compiler.catalogue import OPTIONS
from mflc.compiler.extensions import check_extension, extension_of, extension_options
from mflc.compiler.features import Feature, FeatureReader
from mflc.compiler.model import Definitions, Extension, Form, Model, Route, Structure
from mflc.compiler.options import ORDERS
from mflc.compiler.reading.blocks import check_together, definition_of, read_forms
from mflc.compiler.reading.declarations import Declarations
from mflc.compiler.reading.errors import read_errors
from mflc.compiler.reading.names import COMPARTMENTS, free_names
from mflc.compiler.space import Space
from mflc.grammar.diagnostic import Diagnostic
from mflc.grammar.sources import Parsed, Source, parse_leniently
from mflc.grammar.statements import FAMILIES, STRUCTURAL, Clause


def parse_spec(source: Source) -> Parsed:
    """What can be read of a spec and of the files that it includes."""
    return parse_leniently(source, OPTIONS)


def read_space(
    parsed: Parsed, route: Route | None, algorithm: str | None, start: Extension | None = None
) -> tuple[Space, list[Diagnostic]]:
    """The space of the statements that could be read, and the faults so far. `start` is the start model's."""
    clauses, faults = parsed.clauses, list(parsed.diagnostics)
    features, exclusions = FeatureReader(clauses, faults).read()
    declared = Declarations(clauses, faults)
    forms = _forms_in_use(parsed, features, faults)
    definitions = declared.definitions()
    extension = extension_of([options[0] for options in extension_options(features, start or Extension())])
    faults += check_extension(features, extension, definitions)
    errors = read_errors(features, declared, extension, definitions)
    route = route or declared.single("ROUTE") or _implied_route(features, definitions, clauses)
    allometry = next((f.arguments for f in features if f.category == "ALLOMETRY" and not f.optional), None)
    shared = Model(
        "ORAL",
        Structure(),
        allometry=(allometry[0], float(allometry[1])) if allometry else None,
        references=tuple(declared.every("REFERENCE")),
        definitions=definitions,
        data=replace(declared.data_rules(), dosed=route != "NONE" or bool(definitions.inputs)),
        estimation=declared.single("ESTIMATION") or "FOCEI",
        sampling=declared.sampling(),
        swarm=declared.swarm(),
        best_modes=declared.single("modes=") == "BEST",
        settings=declared.settings(),
        sequential=declared.single("response=") == "SEQUENTIAL",
    ).with_errors(errors)
    stated = [c for c in clauses if c.keyword == "IIV"]
    if (none := next((c for c in stated if not c.values[0]), None)) and any(c.values[0] for c in stated):
        faults.append(Diagnostic("conflict", "IIV(NONE) cannot stand beside other IIV statements", none.span))
    own_iiv = bool(stated) and not any(c.statement.optional for c in stated)
    joint = ("JOINT",) * any(c.keyword == "SEARCH" and c.values[0] == "JOINT" for c in clauses)
    space = Space(
        features,
        exclusions,
        route,
        declared.single("SEARCH(STRUCTURE)", "IIV") or ("NO_ADD" if own_iiv else "ABSORPTION_DELAY"),
        own_iiv,
        tuple(declared.every("TRANSFORM")),
        shared,
        parsed.source.folder / path if (path := declared.single("DATA")) else None,
        clauses,
        forms,
        searches=declared.searches(algorithm),
        strategy=tuple(step for name in declared.single("STRATEGY") or joint for step in ORDERS.get(name, (name,))),
    )
    return space, faults


def _forms_in_use(parsed: Parsed, features: Sequence[Feature], faults: list[Diagnostic]) -> tuple[Form, ...]:
    named = {(f.category, f.arguments[2 if f.category == "COVARIATE" else 0]) for f in features}
    library = read_forms(parsed.clauses, faults)
    forms = tuple(form for form in library if (form.category, form.name) in named)
    faults += check_together(forms, parsed.clauses)
    # A file of definitions is a library, and need not use them.
    for form in set(library) - set(forms) if features and not parsed.broken else ():
        if (span := definition_of(form, parsed.clauses).values[1].span).source == parsed.source.name:
            hint = f"name it in a {form.category} statement"
            faults.append(Diagnostic("unused", f"{form.name} is never used", span, hint, "warning"))
    return forms


def _implied_route(features: Sequence[Feature], own: Definitions, clauses: Sequence[Clause]) -> Route | None:
    inputs, ends = own.inputs, [end for flow in own.flows for end in (flow.source, flow.target) if end]
    if own.prediction and not inputs and not any(f.category in (*STRUCTURAL, *FAMILIES) for f in features):
        names = (*ends, *(name.name for name in free_names(clauses)))
        return None if any(re.fullmatch(COMPARTMENTS, name) for name in names) else "NONE"
    absorptions = {f.arguments[0] for f in features if f.category == "ABSORPTION"}
    delayed = any(f.category in ("LAGTIME", "TRANSITS") and f.arguments[0] not in ("OFF", "0") for f in features)
    oral = bool(absorptions - {"INST"}) or delayed or any(i.compartment == "ORAL" for i in inputs)
    intravenous = any(i.compartment == "IV" for i in inputs)
    if oral:
        return "IVORAL" if intravenous else "ORAL"
    # An input of the user's that takes every dose leaves the route nothing to decide.
    return "IV" if intravenous or absorptions or any(i.cmt is None for i in inputs) else None
