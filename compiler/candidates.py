"""Structural candidates: which structures a space holds, and in which layers each algorithm fits them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from math import prod
from typing import Literal

from mflc.compiler.catalogue import ABSORPTIONS, ENTRIES
from mflc.compiler.features import Feature
from mflc.compiler.model import NO_DRUG, Extension, Route, Structure
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Span
from mflc.grammar.statements import STRUCTURAL, Clause

MAX_COMBINATIONS = 35_000

Option = tuple[str, ...]  # a structural feature's arguments
Choice = tuple[int, ...]  # an index into the options of each category
PERIPHERALS = STRUCTURAL.index("PERIPHERALS")
_NO_TRANSITS = ("0", "DEPOT")


@dataclass(frozen=True, slots=True)
class Candidate:
    structure: Structure
    layer: int  # from 1
    parents: tuple[Structure, ...]
    replicates: int  # how many paths of the algorithm end here


@dataclass(frozen=True, slots=True)
class Excluded:
    structure: Structure
    reason: str


@dataclass(frozen=True)
class Plan:
    """A structural search. It does not depend on what the fits find."""

    algorithm: str
    base: Structure
    layers: tuple[tuple[Candidate, ...], ...]
    excluded: tuple[Excluded, ...]

    def __iter__(self) -> Iterator[Candidate]:
        return (candidate for layer in self.layers for candidate in layer)

    @property
    def n_candidates(self) -> int:
        return sum(candidate.replicates for candidate in self)

    @property
    def n_distinct(self) -> int:
        return sum(map(len, self.layers))

    def followed_by(self, other: "Plan") -> "Plan":
        later = (tuple(replace(c, layer=c.layer + len(self.layers)) for c in layer) for layer in other.layers)
        return replace(self, layers=(*self.layers, *later), excluded=self.excluded + other.excluded)


def start_structure(route: Route) -> Structure:
    return NO_DRUG if route == "NONE" else Structure("INST" if route == "IV" else "FO")


def options_of(structure: Structure) -> tuple[Option, ...]:
    """In the order of STRUCTURAL."""
    return (
        (structure.absorption,),
        (str(structure.transits), "DEPOT" if structure.depot else "NODEPOT"),
        ("ON" if structure.lag else "OFF",),
        (str(structure.peripherals), "DRUG"),
        (structure.elimination,),
    )


def structure_of(options: Sequence[Option], extension: Extension) -> Structure:
    (absorption,), (count, depot), (lag,), (peripherals, _), (elimination,) = options
    transits: int | Literal["N"] = "N" if count == "N" else int(count)
    return Structure(absorption, transits, depot == "DEPOT", lag == "ON", int(peripherals), elimination, extension)


def option_of(feature: Feature) -> Option:
    """Without transits there is nothing to take the depot's place, so NODEPOT means nothing there."""
    return _NO_TRANSITS if feature.category == "TRANSITS" and feature.arguments[0] == "0" else feature.arguments


def incompatibility(structure: Structure, route: Route) -> str | None:
    absorption = f"ABSORPTION({structure.absorption})"
    if route == "NONE":
        return None if structure == NO_DRUG else "this feature needs a drug, and the route is NONE"
    if route == "IV" and structure.absorption != "INST":
        return f"{absorption} needs an oral dose, and the route is IV"
    if structure.transits and structure.absorption != "FO":
        return f"{absorption} cannot be combined with transits"
    if structure.lag and structure.absorption in ABSORPTIONS and not ABSORPTIONS[structure.absorption].takes_lag:
        return f"{absorption} cannot be combined with LAGTIME(ON)"
    if structure.lag and structure.transits:
        return "LAGTIME(ON) cannot be combined with transits"
    return None


def drug_options(features: Iterable[Feature], clauses: Sequence[Clause], start: Structure) -> list[list[Option]]:
    """The options of each category of STRUCTURAL, the base's first."""
    stated, options = [f for f in features if f.category in STRUCTURAL and f.arguments[-1] != "MET"], []
    for category, default in zip(STRUCTURAL, options_of(start), strict=True):
        offered = {option_of(f) for f in stated if f.category == category} or {default}
        leading = {c.values[0][:1] for c in clauses if c.keyword == category}
        options.append(sorted(offered, key=_preference(category, default, leading)))
    return options


class Grid:
    """The combinations of some categories' options that can be built. `counted` is the category of peripherals."""

    def __init__(
        self,
        options: Sequence[Sequence[Option]],
        build: Callable[[Sequence[Option]], Structure],
        objection: Callable[[Structure], str | None],
        counted: int,
        span: Span | None = None,
    ) -> None:
        self.counted = counted
        if (size := prod(map(len, options))) > MAX_COMBINATIONS:
            refuse("too-large", f"{size:,} structures are past the limit of {MAX_COMBINATIONS:,}", span)
        self.valid: dict[Choice, Structure] = {}
        excluded = []
        for choice in sorted(product(*(range(len(offered)) for offered in options)), key=_moves):
            structure = build([offered[i] for offered, i in zip(options, choice, strict=True)])
            if reason := objection(structure):
                excluded.append(Excluded(structure, reason))
            else:
                self.valid[choice] = structure
        self.excluded = tuple(excluded)

    def plan(self, algorithm: str) -> Plan:
        base = next(iter(self.valid))

        @cache
        def parents(choice: Choice) -> frozenset[Choice]:
            """One move back. An excluded structure is stepped over where it would cut a candidate off."""
            if algorithm == "EXHAUSTIVE":
                return frozenset([base])
            back = list(_undo(choice, base, self.counted))
            return frozenset(c for c in back if c in self.valid) or frozenset().union(*map(parents, back))

        @cache
        def layer(choice: Choice) -> int:
            return 0 if choice == base else 1 + max(map(layer, parents(choice)))

        @cache
        def paths(choice: Choice) -> int:
            if choice == base:
                return 1
            return sum(map(paths, parents(choice))) if algorithm == "EXHAUSTIVE_STEPWISE" else len(parents(choice))

        layers: dict[int, list[Candidate]] = {}
        for choice in list(self.valid)[1:]:
            before = tuple(self.valid[parent] for parent in sorted(parents(choice)))
            layers.setdefault(layer(choice), []).append(
                Candidate(self.valid[choice], layer(choice), before, paths(choice))
            )
        return Plan(algorithm, self.valid[base], tuple(tuple(layers[i]) for i in sorted(layers)), self.excluded)


def _preference(category: str, default: Option, leading: set[Option]) -> Callable[[Option], tuple[object, ...]]:
    """The start model's option, else the first one listed or the smallest count. Statement order plays no part."""

    def key(option: Option) -> tuple[object, ...]:
        if category in ENTRIES:
            order = (*ENTRIES[category], option[0]).index(option[0])  # the user's own come last, by name
            return option != default, option not in leading, order, option
        return option != default, option[-1], option[0] == "N", option[0].zfill(4)

    return key


def _moves(choice: Choice) -> tuple[int, Choice]:
    return sum(map(bool, choice)), choice


def _undo(choice: Choice, base: Choice, counted: int) -> Iterator[Choice]:
    """Peripherals move between adjacent counts; any other category moves once."""
    for index, (now, first) in enumerate(zip(choice, base, strict=True)):
        if now != first:
            before = now + (1 if first > now else -1) if index == counted else first
            yield (*choice[:index], before, *choice[index + 1 :])


def describe(structure: Structure) -> str:
    """A short name, for tables."""
    if structure == NO_DRUG:
        return "no drug"
    parts = [f"{structure.peripherals + 1} cpt"]
    if structure.absorption != "INST":
        parts.append(f"{structure.absorption} abs")
    if structure.transits:
        parts.append(f"{structure.transits} transit{'s' * (structure.transits != 1)}")
    parts += ["no depot"] * (not structure.depot) + ["lag"] * structure.lag
    parts += [f"{structure.elimination} elim"] * (structure.elimination != "FO")
    extension = structure.extension
    parts += [f"TMDD {extension.tmdd}"] * bool(extension.tmdd)
    parts += [f"{extension.peripherals + 1} cpt {extension.metabolite} metabolite"] * bool(extension.metabolite)
    match extension.response:
        case (_, "NONE"):
            parts.append("no effect")
        case (category, form):
            parts.append(f"{form} {'direct effect' if category == 'DIRECTEFFECT' else 'effect cpt'}")
        case (_, form, turnover):
            parts.append(f"{form} effect on {turnover.lower()}")
    return ", ".join(parts)
