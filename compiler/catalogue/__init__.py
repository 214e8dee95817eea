"""The built-in options, each one entry that every stage reads. docs/extending.md shows how to add one."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from mflc.compiler.catalogue import absorption, disposition, responses
from mflc.compiler.catalogue.absorption import ABSORPTIONS as ABSORPTIONS
from mflc.compiler.catalogue.covariates import EFFECTS as EFFECTS
from mflc.compiler.catalogue.elimination import ELIMINATIONS as ELIMINATIONS
from mflc.compiler.catalogue.entries import Builtin, DrugParameter, Entry, ErrorParameter, FamilyParameter
from mflc.compiler.catalogue.errors import ERRORS as ERRORS
from mflc.compiler.catalogue.responses import RESPONSES as RESPONSES
from mflc.compiler.model import NO_DRUG, Extension, Structure
from mflc.grammar.arguments import Choice
from mflc.grammar.statements import DISCRETE, ERROR_EXTRAS

_Start = TypeVar("_Start")

ENTRIES: Mapping[str, Mapping[str, Entry]] = {
    "ABSORPTION": ABSORPTIONS,
    "ELIMINATION": ELIMINATIONS,
    "COVARIATE": EFFECTS,
    "ERROR": ERRORS,
    "DIRECTEFFECT": RESPONSES,
    "EFFECTCOMP": RESPONSES,
    "INDIRECTEFFECT": {name: entry for name, entry in RESPONSES.items() if entry.indirect},
}
_BESIDE = {"ERROR": (*DISCRETE, *ERROR_EXTRAS), "DIRECTEFFECT": ("NONE",)}  # options that are more than a formula
OPTIONS = {
    keyword: Choice((*entries, *_BESIDE.get(keyword, ())), tuple(n for n, entry in entries.items() if entry.wildcard))
    for keyword, entries in ENTRIES.items()
}


def _usual(*groups: Iterable[Builtin[_Start]]) -> dict[str, Builtin[_Start]]:
    """Each name as it is first defined, which is how the user's own forms and formulas get it."""
    found: dict[str, Builtin[_Start]] = {}
    for parameter in (parameter for group in groups for parameter in group):
        found.setdefault(parameter.name, parameter)
    return found


OF_ABSORPTION = _usual([absorption.DELAY, absorption.TRANSITS], *(e.parameters for e in ABSORPTIONS.values()))
OF_ELIMINATION = _usual(*(e.parameters for e in ELIMINATIONS.values()))
OF_DRUG = OF_ABSORPTION | OF_ELIMINATION | _usual([disposition.VOLUME, disposition.BIOAVAILABILITY])
OF_RESPONSE = _usual([responses.BASELINE, responses.EQUILIBRATION], *(e.parameters for e in RESPONSES.values()))
OF_ERROR = _usual(*(e.parameters for e in ERRORS.values()))
_INDIVIDUAL: Sequence[Builtin[Any]] = (
    *OF_DRUG.values(),
    *OF_RESPONSE.values(),
    *disposition.METABOLITE,
    *disposition.TARGET,
)


def names_where(holds: Callable[[Builtin[Any]], bool]) -> tuple[str, ...]:
    """Of the individual parameters. Those of peripherals are numbered, and not among them."""
    return tuple(dict.fromkeys(parameter.name for parameter in _INDIVIDUAL if holds(parameter)))


# Patterns for names
PK_PARAMETERS = "|".join((*OF_DRUG, r"[QV]P\d+"))
FAMILY_PARAMETERS = "|".join((*names_where(lambda p: p.name not in OF_DRUG), r"[QV]PM\d+"))
SCATTERED = "|".join((*names_where(lambda p: p.scattered), r"[QV]PM?\d"))
VANISHING = "|".join((*names_where(lambda p: p.vanishes), r"QPM?\d"))

SIGNED = names_where(lambda p: p.bounds[0] < 0)
THROUGH_DEPOT = tuple(n for n, e in ABSORPTIONS.items() if e.flows == (absorption.DEPOT_EMPTIES,) and not e.splits)
FRACTIONS = names_where(lambda p: p.bounds == (0, 1))


@lru_cache(maxsize=4096)
def drug_parameters(structure: Structure) -> Mapping[str, DrugParameter]:
    """All that the drug may have, each as this structure's options define it."""
    if structure == NO_DRUG:
        return {}
    entries = ABSORPTIONS.get(structure.absorption), ELIMINATIONS.get(structure.elimination)
    delays = [absorption.LAG] * structure.lag + [absorption.DELAY_WITHOUT_DEPOT] * (not structure.depot)
    return _usual(delays, *(entry.parameters for entry in entries if entry), OF_DRUG.values())


def family_parameters(extension: Extension) -> dict[str, FamilyParameter]:
    """Likewise. One that has the name of a parameter of the drug takes its place."""
    groups = [disposition.METABOLITE] * bool(extension.metabolite) + [disposition.TARGET] * bool(extension.tmdd)
    if extension.response:
        entry = RESPONSES.get(extension.response[1])
        groups += [entry.parameters if entry else (), tuple(p for p in OF_RESPONSE.values() if p.name not in OF_DRUG)]
    return _usual(*groups)


@lru_cache(maxsize=4096)
def builtins_of(structure: Structure) -> Mapping[str, Builtin[Any]]:
    return {**drug_parameters(structure), **family_parameters(structure.extension)}


@lru_cache(maxsize=4096)
def unit_of(name: str, structure: Structure) -> str:
    """Of an individual parameter."""
    if peripheral := re.fullmatch(r"([QV])PM?\d+" if structure.extension.metabolite else r"([QV])P\d+", name):
        return "clearance" if peripheral[1] == "Q" else "volume"
    return builtins_of(structure)[name].unit if name in builtins_of(structure) else "other"


@lru_cache(maxsize=256)
def error_parameters(form: str) -> Mapping[str, ErrorParameter]:
    return _usual(ERRORS[form].parameters if form in ERRORS else (), OF_ERROR.values())


def held_thetas(structure: Structure) -> set[str]:
    """Those that are not estimated although the spec has no FIX."""
    entry = ELIMINATIONS.get(structure.elimination)
    return {f"POP_{name}" for name in entry.held} if entry else set()


def is_saturable(structure: Structure) -> bool:
    """Whether a built-in elimination is not linear."""
    return structure.elimination in ELIMINATIONS and not ELIMINATIONS[structure.elimination].linear
