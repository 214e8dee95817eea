"""A few candidates that stand for a whole space, and the names that they have."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations

from mflc.compiler.catalogue import FAMILY_PARAMETERS, PK_PARAMETERS
from mflc.compiler.model import Model, Route, Structure
from mflc.compiler.reading.blocks import definition_of
from mflc.compiler.space import Space
from mflc.compiler.statistics import ERROR_SCALE, columns_used, individual_parameters, statistics_of, variance_names
from mflc.compiler.system import ORAL_CMT, builtin_parameters
from mflc.grammar.diagnostic import MflError
from mflc.grammar.statements import Clause


def _representatives(structures: Sequence[Structure]) -> list[Structure]:
    """Few structures that bring every name, and every pair of names, that all of them do.

    They cover each pair of input, distribution and elimination. A count between the extremes brings no name of its own.
    """
    transits = [s.transits for s in structures if isinstance(s.transits, int) and s.transits] or [0]
    peripherals = [s.peripherals for s in structures]
    extremes = (0, "N", min(transits), max(transits)), (min(peripherals), max(peripherals))
    covered: set[object] = set()
    most_transits, most_peripherals = max(transits), max(peripherals)
    chosen = []
    for s in sorted(structures, key=lambda s: (s.transits not in extremes[0], s.peripherals not in extremes[1])):
        count = s.transits if s.transits in extremes[0] else most_transits
        distribution = s.peripherals if s.peripherals in extremes[1] else most_peripherals
        pairs: set[object] = set(combinations([(s.absorption, count, s.depot, s.lag), distribution, s.elimination], 2))
        pairs.add(s.extension)
        if not pairs <= covered:
            covered |= pairs
            chosen.append(s)
    return chosen


class Sample:
    """Without a route, it covers all three."""

    def __init__(self, space: Space) -> None:
        self.space = space
        routes: Sequence[Route] = ("ORAL", "IV", "IVORAL")
        spaces = [space] if space.route else [replace(space, route=route) for route in routes]
        self.structures: list[tuple[Space, Structure]] = []
        faults: list[MflError] = []
        for variant in spaces:
            try:
                self.structures += [(variant, structure) for structure in _representatives(variant.structures)]
            except MflError as error:
                faults.append(error)
        if not self.structures:
            raise faults[0]
        self.own = space.shared.definitions
        # A covariate form is checked on its own, as its names are not the model's.
        self.blocks = {f: definition_of(f, space.clauses).body for f in space.forms if f.category != "COVARIATE"}
        self.everything = [*space.clauses, *(clause for body in self.blocks.values() for clause in body)]

    # Models are built only if a statement has a name to look up in them.
    @cached_property
    def models(self) -> list[Model]:
        return [space.model(structure) for space, structure in self.structures]

    @cached_property
    def each(self) -> list[set[str]]:
        return [set(individual_parameters(model)) for model in self.models]

    @cached_property
    def individual(self) -> set[str]:
        return set[str]().union(*self.each)

    @cached_property
    def builtin(self) -> set[str]:
        return {
            name for space, structure in self.structures for name in builtin_parameters(space.route or "IV", structure)
        }

    @cached_property
    def population(self) -> set[str]:
        return {name for m in self.models for name in (*statistics_of(m, {}).thetas, *variance_names(m))}

    @cached_property
    def unvalued(self) -> set[str]:
        """The thetas that some candidate has no value for, other than from the data."""
        found = set()
        for model in self.models:
            statistics, valued = statistics_of(model, {}), {s.name for s in model.settings if s.value is not None}
            found |= statistics.thetas.keys() - statistics.coefficients.keys() - valued
        return found

    @cached_property
    def columns(self) -> set[str]:
        return {name for model in self.models for name in columns_used(model)}

    @cached_property
    def bypassed(self) -> bool:
        targets = {entry.compartment for entry in self.own.inputs}
        taken = any(entry.cmt in (None, ORAL_CMT) and entry.compartment != "IV" for entry in self.own.inputs)
        shared = self.space.route != "IVORAL" and all(entry.cmt is not None for entry in self.own.inputs)
        return taken and not shared and targets.isdisjoint(("ORAL", "TRANSIT1"))

    def stated(self, *keywords: str) -> Iterator[Clause]:
        return (clause for clause in self.space.clauses if clause.keyword in keywords)

    def is_parameter(self, name: str) -> bool:
        declared = (p.name for own in (self.own, *(form.definitions for form in self.blocks)) for p in own.parameters)
        return bool(re.fullmatch(f"{PK_PARAMETERS}|{FAMILY_PARAMETERS}|{ERROR_SCALE}_\\d+", name)) or name in declared
