"""What each writer of another tool's model is given: formulas, values, and the columns of the dataset to come."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import reduce
from operator import add, mul
from typing import Any, NoReturn

from mflc.compiler.export.rewriting import density_of, formula_of
from mflc.compiler.model import Flow, Input, Model
from mflc.compiler.statistics import VARIANCES, Statistics, eta_name, random_effects, variance_name
from mflc.compiler.system import AGE, System
from mflc.grammar.diagnostic import Diagnostic, MflError
from mflc.grammar.formula import Apply, Formula, Name, Number, apply

# Names that an export adds are in lower case, which no name of a spec is.
CLOCK, INPUT, OCCASION = "clock", "dose_input", "occasion"
MODEL, DATA = "model", "data.csv"


@dataclass(frozen=True)
class Block:
    """Etas that covary. One of IOV stands once for each occasion."""

    level: str
    parameters: tuple[str, ...]

    def etas(self, occasion: int = 0) -> list[str]:
        return [eta_name(self.level, p) + f"_o{occasion}" * (self.level == "IOV") for p in self.parameters]

    @property
    def rows(self) -> list[list[str]]:
        """The lower triangle, by name."""
        names = self.parameters
        return [[variance_name(self.level, a, b) for b in names[: i + 1]] for i, a in enumerate(names)]

    @property
    def elements(self) -> list[str]:
        return [name for row in self.rows for name in row]


@dataclass(frozen=True)
class Program:
    model: Model
    system: System  # with at most one input to a compartment, and no density
    statistics: Statistics
    values: Mapping[str, float]
    fixed: frozenset[str]
    events: tuple[str, ...]  # the dataset's first columns, with NONMEM's names
    columns: tuple[str, ...]  # the others: those that the formulas read, then the rest
    typical: Mapping[str, float]  # a value for each that the formulas read
    occasions: int = 0
    lowest: float = 1e-30  # under LTBS, the least prediction
    censored: bool = False

    @property
    def states(self) -> list[str]:
        return [c.name for c in self.system.compartments]

    @property
    def blocks(self) -> list[Block]:
        return blocks_of(self.model)

    def occasions_of(self, block: Block) -> Sequence[int]:
        return range(1, self.occasions + 1) if block.level == "IOV" else [0]

    @property
    def etas(self) -> list[str]:
        return [eta for block in self.blocks for k in self.occasions_of(block) for eta in block.etas(k)]

    def kappas(self) -> Iterator[tuple[str, Formula]]:
        """Each parameter with IOV, and its eta for the record's occasion."""
        for block in (block for block in self.blocks if block.level == "IOV"):
            for i, parameter in enumerate(block.parameters):
                terms = (apply("==", Name(OCCASION), k) * Name(block.etas(k)[i]) for k in self.occasions_of(block))
                yield parameter, reduce(add, terms)

    def odes(self) -> Iterator[tuple[str, Formula]]:
        for name in self.states:
            gains = [flow.rate for flow in self.system.flows if flow.target == name]
            losses = [flow.rate for flow in self.system.flows if flow.source == name]
            first = reduce(add, gains) if gains else -losses.pop(0) if losses else Number(0)
            yield name, reduce(Formula.__sub__, losses, first)

    def error_form(self) -> tuple[str | None, Formula | None]:
        """The form known to other tools that the variance is a multiple of, if any, and the factor on the SD."""
        forms = {VARIANCES[form]: form for form in ("ADD", "PROP", "COMBINED", "POWER")}
        variance, factors = self.statistics.variance, []
        while variance not in forms and isinstance(variance, Apply) and variance.operator == "*":
            variance, factor = variance.arguments
            factors.append(factor)
        others = (*factors, *self.statistics.parameters.values(), *self.system.formulas())
        if variance not in forms or any(name.startswith("SIGMA_") for other in others for name in other.names()):
            return None, None
        return forms[variance], reduce(mul, map(_root, factors)) if factors else None

    def is_fixed(self, block: Block, target: str) -> bool:
        held = [name for name in block.elements if name in self.fixed]
        if 0 < len(held) < len(block.elements):
            cannot(target, f"FIX({held[0]}) beside estimated elements of its block", "fix the whole block, or none")
        return bool(held)

    def start(self, name: str, *, nonzero: bool = False) -> float:
        """Estimators refuse a start on a bound, and NONMEM one at zero. Such a start moves by next to nothing."""
        value, theta = self.values[name], self.statistics.thetas.get(name)
        step = 1e-8 * (abs(value) or getattr(self.statistics.coefficients.get(name), "scale", 1.0))
        if name in self.fixed:
            return value
        if theta and value >= theta.upper:
            return theta.upper - step
        return value + step if (theta and value <= theta.lower) or (nonzero and value == 0) else value


def cannot(target: str, what: str, hint: str | None = None) -> NoReturn:
    raise MflError([Diagnostic("export-unsupported", f"the export to {target} cannot express {what}", None, hint)])


def stated_values(model: Model, statistics: Statistics) -> dict[str, float]:
    """Those that need no data: each INIT and FIX, and the start of each covariate effect."""
    values = {name: coefficient.neutral for name, coefficient in statistics.coefficients.items()}
    return values | {s.name: s.value for s in model.settings if s.value is not None}


def blocks_of(model: Model) -> list[Block]:
    levels = random_effects(model).items()
    return [Block(level, tuple(names)) for level, effects in levels for names in effects.joined + effects.alone]


def dose_columns(entry: int, dose: int) -> tuple[str, str]:
    """The time and the amount of a subject's nth dose through an input with a density."""
    return f"time{entry + 1}_{dose + 1}", f"amount{entry + 1}_{dose + 1}"


def with_plain_inputs(system: System, doses: Sequence[int], target: str) -> System:
    """Other tools know one input to a compartment, without a shape. `doses` is the most that a subject has of each.

    A density becomes a flow that sums over those doses. Inputs that share a compartment are told apart by a column.
    """
    flows, inputs = list(system.flows), list(system.inputs)
    for k, entry in enumerate(system.inputs):
        if (density := density_of(entry)) is None:
            continue
        try:
            curve = formula_of(density)
        except KeyError:
            cannot(target, f"the derivative of cumulative = {entry.cumulative}", "give the density itself")
        for time, amount in (map(Name, dose_columns(k, dose)) for dose in range(doses[k])):
            age = Name(CLOCK) - (time + entry.lag if entry.lag else time)
            share = entry.bioavailability * amount if entry.bioavailability else amount
            begun = apply(">", age, 0)
            rate = begun * share * curve.substitute({AGE: apply("IF", begun, age, 1)})
            flows.append(Flow(None, entry.compartment, rate))
        inputs[k] = Input(entry.compartment, entry.cmt, Number(0), entry.lag)  # its records still stop the solver

    merged = []
    for compartment in dict.fromkeys(entry.compartment for entry in inputs):
        sharing = {k: entry for k, entry in enumerate(inputs, 1) if entry.compartment == compartment}
        options: dict[str, Any] = {}
        for option in (f.name for f in fields(Input)[2:]):
            absent = {"bioavailability": Number(1), "lag": Number(0)}.get(option)
            given = {k: x for k, entry in sharing.items() if (x := getattr(entry, option) or absent)}
            if any(getattr(entry, option) for entry in sharing.values()):
                chosen = given.popitem()[1]
                for k, formula in given.items():
                    chosen = chosen if formula == chosen else apply("IF", apply("==", Name(INPUT), k), formula, chosen)
                options[option] = chosen
        merged.append(Input(compartment, **options))
    return replace(system, flows=tuple(flows), inputs=tuple(merged))


def _root(square: Formula) -> Formula:
    """Up to its sign, which a normal error does not have."""
    match square:
        case Apply("^", (base, Number(2))):
            return base
        case Apply("IF", (test, Apply("^", (base, Number(2))), Number(1))):
            return apply("IF", test, base, 1)
    return apply("SQRT", square)
