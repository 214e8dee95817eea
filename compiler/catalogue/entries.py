"""What an entry of the catalogue says, and what its rules for starting values are told about the data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar

from mflc.compiler.model import Flow, Input
from mflc.grammar.formula import Formula

_Start = TypeVar("_Start")


@dataclass(frozen=True)
class Builtin(Generic[_Start]):
    """A parameter that needs no declaration."""

    name: str
    meaning: str
    unit: Literal["time", "rate", "volume", "clearance", "concentration", "number", "other"]
    start: _Start
    bounds: tuple[float, float] = (0.0, inf)
    eta: str | None = None  # its form in the start model
    scattered: bool = False  # local optima differ in it, so restarts try multiples of it
    vanishes: bool = False  # near zero, its feature has no effect


class Kinetics(NamedTuple):
    """A first guess at the drug's kinetics."""

    clearance: float
    volume: float
    absorption: float  # a mean time
    first_sample: float  # the earliest time after a dose
    lowest: float  # of the concentrations, as amount per volume
    median: float
    highest: float
    known: Mapping[str, float]  # the values that are stated or lent


class Exposure(NamedTuple):
    """What the data suggest for a response, a metabolite or a target."""

    clearance: float
    volume: float
    low: float  # the drug's concentrations, in DV's unit
    middle: float
    high: float
    delays: Sequence[float]  # mean times that the sampling could show
    span: float  # how long a subject is followed
    baseline: float  # of the response


class Samples(NamedTuple):
    """The size of one output's observations."""

    low: float  # the 20th percentile
    median: float


DrugParameter = Builtin[Callable[[Kinetics], float]]
FamilyParameter = Builtin[Callable[[Exposure], Sequence[float]]]  # values to try, the likeliest first
ErrorParameter = Builtin[Callable[[Samples], float]]  # a population parameter, which each output has its own of


@dataclass(frozen=True)
class Entry:
    help: str  # for editors and the report
    wildcard: bool = field(default=True, kw_only=True)  # whether `*` includes it


@dataclass(frozen=True)
class Absorption(Entry):
    parameters: tuple[DrugParameter, ...]
    inputs: tuple[Input, ...]  # several split the dose by their bioavailabilities
    flows: tuple[Flow, ...] = ()
    takes_lag: bool = False

    @property
    def splits(self) -> bool:
        """Whether its inputs are parts of the dose, which DOSE(ORAL) can delay and scale but not shape."""
        return len(self.inputs) > 1 or any(part.bioavailability or part.lag for part in self.inputs)


@dataclass(frozen=True)
class Elimination(Entry):
    parameters: tuple[DrugParameter, ...]
    rate: Formula  # the amount that leaves CENTRAL per unit time
    linear: bool = False  # only then can it stand beside TMDD, and steady states add up
    held: tuple[str, ...] = ()  # the parameters that stay at their starting values


@dataclass(frozen=True)
class ErrorForm(Entry):
    parameters: tuple[ErrorParameter, ...]
    variance: Formula  # in the prediction F


@dataclass(frozen=True)
class Response(Entry):
    parameters: tuple[FamilyParameter, ...]
    effect: Formula  # E in R = B (1 + E), of the concentration X
    written: Formula | None = None  # what `show` prints, if `effect` guards against rounding errors
    whole: bool = False  # the formula is R itself
    indirect: bool = False  # E may act on a turnover
    linear: bool = False  # in X, so that steady states of its production add up


class Column(NamedTuple):
    """A covariate in a dataset."""

    x: Formula
    centre: Formula
    slopes: tuple[float, float]  # those that keep 1 + θ (x - centre) positive over the data
    scale: float  # a slope that matters
    levels: Sequence[tuple[str, Formula]]  # of a category: each but the reference, with what is 1 at that level


class NewTheta(Protocol):
    """Gives the effect a theta, which starts at `neutral`, where it has no effect."""

    def __call__(
        self, suffix: str = "", lower: float = -inf, upper: float = inf, neutral: float = 0.0, scale: float = 1.0
    ) -> Formula: ...


@dataclass(frozen=True)
class CovariateForm(Entry):
    factor: Callable[[Column, NewTheta], Formula]
    categorical: bool = False
    positive: bool = False  # it needs positive values
