"""A system as a modeller would write it: named concentrations, a prediction for each output, no numerical guards."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from mflc.compiler.export.outline import Outline
from mflc.compiler.export.rewriting import rewrite
from mflc.compiler.families import METABOLITE, RESPONSE, extend
from mflc.compiler.outputs import OUTPUT
from mflc.compiler.statistics import PREDICTION
from mflc.compiler.system import System
from mflc.grammar.formula import Apply, Formula, Name, apply


@dataclass(frozen=True)
class Textbook:
    system: System
    quantities: Mapping[str, Formula]  # each in amounts, parameters and the quantities before it
    predictions: Mapping[str, Formula]


def textbook_of(outline: Outline) -> Textbook:
    system, extension = outline.system, outline.model.structure.extension
    parts = extend(extension, (), (), (), outline.model.data.scale)
    taken = {RESPONSE, METABOLITE, *system.names(), *(c.name for c in system.compartments)}
    offered = {name: f for name, f in parts.quantities.items() if name not in taken and isinstance(f, Apply)}
    # The shortest come first, as the others are made of them.
    named = sorted(offered, key=lambda name: len(str(offered[name]))) if extension.tmdd or extension.response else []
    names = {offered[name]: Name(name) for name in named}

    def plain(formula: Formula, defining: str = "") -> Formula:
        if formula in names and names[formula] != Name(defining):
            return names[formula]
        node = parts.written.get(formula, formula)
        return Apply(node.operator, tuple(map(plain, node.arguments))) if isinstance(node, Apply) else node

    # The drug's own flows keep their rate constants, unless binding has made them nonlinear.
    flows = (
        replace(f, rate=rewrite(plain(f.rate), _cancelled)) if extension.tmdd or f.source in (None, RESPONSE) else f
        for f in system.flows
    )
    system = replace(system, flows=tuple(flows), prediction=plain(system.prediction))
    used, quantities = {name for formula in system.formulas() for name in formula.names()}, {}
    for name in (name for name in reversed(named) if name in used):
        quantities[name] = plain(offered[name], name)
        used.update(quantities[name].names())
    return Textbook(
        system, dict(reversed(quantities.items())), _by_output(system.prediction, list(outline.model.errors))
    )


def _cancelled(node: Formula) -> Formula:
    match node:
        case Apply("/", (Apply("*", (kept, factor)), divisor)) if factor == divisor:
            return kept
    return node


def _by_output(prediction: Formula, dvids: list[int]) -> dict[str, Formula]:
    """The way back from `outputs.by_output`."""
    found = {}
    for dvid in reversed(dvids[1:]):
        match prediction:
            case Apply("IF", (test, own, rest)) if test == apply("==", Name(OUTPUT), dvid):
                found[dvid], prediction = own, rest
    if not found:
        return {PREDICTION: prediction}
    return {f"{PREDICTION}({OUTPUT} {dvid})": found.get(dvid, prediction) for dvid in dvids}
