"""One model as SymPy expressions, with its forward sensitivity equations."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType

import sympy as sp

from mflc.compiler.export.outline import Outline
from mflc.compiler.export.rewriting import density_of, differentiable, elementary, rewrite
from mflc.compiler.graph import Edge, Expr, Graph
from mflc.compiler.model import Input
from mflc.compiler.system import AGE


@dataclass(frozen=True)
class DoseInput:
    """One way in. What the model leaves to the dose's record is None."""

    symbol: Expr  # its rate, in the ODEs
    compartment: str
    cmt: int | None
    bioavailability: Expr
    lag: Expr
    duration: Expr | None
    rate: Expr | None
    density: Expr | None  # per unit dose, in TAD, the time since the input began

    @property
    def names(self) -> frozenset[str]:
        parts = (self.bioavailability, self.lag, self.duration, self.rate, self.density)
        return frozenset(s.name for part in parts if part is not None for s in part.free_symbols) - {AGE}


def sensitivity(of: object, to: str) -> Expr:
    """The symbol for a derivative. No name of a spec has brackets or lower case, so none is taken."""
    return sp.Symbol(f"s[{of},{to}]")


@dataclass(frozen=True, repr=False)
class Equations:
    """Every name is `sympy.Symbol(name)`, and a compartment's name is its amount."""

    outline: Outline

    def __repr__(self) -> str:
        return f"<Equations of {', '.join(self.states)} in {', '.join(self.parameters)}>"

    def __hash__(self) -> int:
        return hash(self.outline.model)

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.outline.system.rewritten(lambda formula: rewrite(formula, elementary)))

    @property
    def states(self) -> tuple[str, ...]:
        return self.graph.compartments

    @property
    def parameters(self) -> tuple[str, ...]:
        """What the ODEs, the inputs and the prediction depend on."""
        return self.outline.system.names()

    @property
    def flows(self) -> Mapping[Edge, Expr]:
        return MappingProxyType(dict(self.graph.flows))

    @cached_property
    def inputs(self) -> tuple[DoseInput, ...]:
        return tuple(_input(k, entry) for k, entry in enumerate(self.outline.system.inputs, 1))

    @cached_property
    def odes(self) -> Mapping[str, Expr]:
        """With each input's rate. A bolus is no rate: it adds to the amount at once."""
        rates = {name: sum(i.symbol for i in self.inputs if i.compartment == name) for name in self.states}
        return MappingProxyType({name: ode + rates[name] for name, ode in self.graph.odes.items()})

    @cached_property
    def initial(self) -> Mapping[str, Expr]:
        parts = self.outline.system.compartments
        return MappingProxyType({c.name: differentiable(c.initial) if c.initial else sp.S.Zero for c in parts})

    @property
    def prediction(self) -> Expr:
        return self.graph.prediction

    @cached_property
    def sensitivities(self) -> Mapping[tuple[str, str], Expr]:
        """The rate of change of s[state,parameter]. Pairs for which it is zero at all times are left out."""
        found = {(state, p): rate for p in self.parameters for state, rate in self.derivatives(p, {}).items()}
        return MappingProxyType(found)

    @cached_property
    def prediction_sensitivities(self) -> Mapping[str, Expr]:
        found = {p: self.derivatives(p, {"f": self.prediction}, rates=False) for p in self.parameters}
        return MappingProxyType({p: totals.get("f", sp.S.Zero) for p, totals in found.items()})

    @cached_property
    def individual(self) -> Mapping[str, Expr]:
        """Each individual parameter, in thetas, etas, columns and the parameters before it."""
        return MappingProxyType({n: differentiable(f) for n, f in self.outline.statistics.parameters.items()})

    @cached_property
    def variance(self) -> Expr:
        """Of the residual error, in the prediction F."""
        return differentiable(self.outline.statistics.variance)

    def derivatives(self, parameter: str, quantities: Mapping[str, Expr], *, rates: bool = True) -> dict[str, Expr]:
        """By the parameter, of each of these quantities that it moves and, with `rates`, of each such state's ODE."""
        expressions = {**self.odes, **quantities}
        reads = {name: {s.name for s in value.free_symbols} for name, value in expressions.items()}
        inputs = [i for i in self.inputs if parameter in i.names]
        moved = {parameter, *(i.compartment for i in inputs)}
        moved.update(state for state, amount in self.initial.items() if amount.has(sp.Symbol(parameter)))
        while reached := {name for name in expressions if reads[name] & moved} - moved:
            moved |= reached
        through = {*map(sp.Symbol, moved - {parameter}), *(i.symbol for i in inputs)}

        def total(value: Expr) -> Expr:
            chain = (value.diff(x) * sensitivity(x, parameter) for x in through & value.free_symbols)
            return sp.Add(value.diff(sp.Symbol(parameter)), *chain)

        return {name: total(value) for name, value in (expressions if rates else quantities).items() if name in moved}


def _input(number: int, entry: Input) -> DoseInput:
    share, lag, duration, rate = (
        differentiable(f) if f else None for f in (entry.bioavailability, entry.lag, entry.duration, entry.rate)
    )
    share, lag = sp.S.One if share is None else share, sp.S.Zero if lag is None else lag
    return DoseInput(
        sp.Symbol(f"u{number}"), entry.compartment, entry.cmt, share, lag, duration, rate, density_of(entry)
    )
