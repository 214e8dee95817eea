"""The responses, metabolites and binding models that a spec offers, and those that cannot stand together."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from mflc.compiler.candidates import Grid, Option
from mflc.compiler.catalogue import ENTRIES, family_parameters, is_saturable
from mflc.compiler.families import BASELINE, METABOLITE, RESPONSE
from mflc.compiler.features import Feature
from mflc.compiler.model import Definitions, Extension, Route, Structure
from mflc.compiler.outputs import predictions_of
from mflc.grammar.diagnostic import Diagnostic
from mflc.grammar.statements import BINDINGS, RESPONSES

_PERIPHERALS = 2  # among the categories of extension_options


def extension_options(features: Sequence[Feature], start: Extension) -> list[list[Option]]:
    """The responses, metabolites, their peripherals and the binding models, each with the base's option first."""

    def offered(*categories: str) -> set[Option]:
        return {f.arguments for f in features if f.category in categories}

    responses = {(f.category, *f.arguments) for f in features if f.category in RESPONSES}
    responses |= {BASELINE} if len(responses) > 1 else set()  # a choice of effects is ranked against none
    counts = {(count,) for count, of in offered("PERIPHERALS") if of == "MET"}
    found: tuple[list[Option], ...] = (
        sorted(responses, key=lambda r: (RESPONSES.index(r[0]), r[2:], ("NONE", *ENTRIES["DIRECTEFFECT"]).index(r[1]))),
        sorted(offered(METABOLITE)),
        sorted(counts, key=lambda option: int(option[0])),
        sorted(offered("TMDD"), key=lambda option: (option != ("QSS",), BINDINGS.index(option[0]))),
    )
    defaults = start.response, (start.metabolite,), (str(start.peripherals),), (start.tmdd,)
    return [
        sorted(x, key=lambda option: option != default) or [default] for x, default in zip(found, defaults, strict=True)
    ]


def extension_of(options: Sequence[Option]) -> Extension:
    response, (metabolite,), (peripherals,), (tmdd,) = options
    return Extension(response, metabolite, int(peripherals), tmdd)


def extension_grid(options: list[list[Option]], drug: Structure, objection: Callable[[Structure], str | None]) -> Grid:
    return Grid(options, lambda chosen: replace(drug, extension=extension_of(chosen)), objection, _PERIPHERALS)


def extension_features(extension: Extension) -> Iterator[Feature]:
    if extension.tmdd:
        yield Feature("TMDD", (extension.tmdd,))
    if extension.metabolite:
        yield Feature(METABOLITE, (extension.metabolite,))
        yield Feature("PERIPHERALS", (str(extension.peripherals), "MET"))
    if extension.response:
        yield Feature(extension.response[0], extension.response[1:])


def extension_objection(structure: Structure, route: Route, own: Definitions) -> str | None:
    extension = structure.extension
    if extension.tmdd and is_saturable(structure):
        return f"TMDD takes the place of ELIMINATION({structure.elimination})"
    if extension.metabolite == "PSC" and route == "IV":
        return "METABOLITE(PSC) needs an oral dose, and the route is IV"
    if extension.metabolite == "PSC" and any(i.compartment not in ("ORAL", "IV") for i in own.inputs):
        return "METABOLITE(PSC) needs the built-in oral input, or a DEFINE(ABSORPTION)"
    if structure.transits == "N" and "N" in family_parameters(extension):
        return f"TRANSITS(N) and a {extension.response[1]} effect both have a parameter N"
    return None


def check_extension(features: Sequence[Feature], base: Extension, own: Definitions) -> Iterator[Diagnostic]:
    named = {name for formula in predictions_of(base, own).values() if formula for name in formula.names()}
    named.update(name for flow in own.flows for name in flow.rate.names())
    for feature in features:
        quantity = RESPONSE if feature.category in RESPONSES else feature.category
        if quantity in (RESPONSE, METABOLITE) and quantity not in named:
            hint = f"give it a DVID of its own, as in PREDICTION({quantity}, dvid = 3)"
            yield Diagnostic("conflict", f"a PREDICTION takes the DVID of the {quantity.lower()}", feature.span, hint)
        elif feature.category == "TMDD" and base.metabolite:
            yield Diagnostic("conflict", "TMDD cannot be combined with METABOLITE", feature.span)
