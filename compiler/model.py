"""A model: an immutable value made of its features alone. Names are in upper case."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Literal

from mflc.grammar.diagnostic import Span
from mflc.grammar.formula import Formula
from mflc.grammar.statements import DISCRETE, DOSE_FORMULAS, ERROR_EXTRAS

Route = Literal["ORAL", "IV", "IVORAL", "NONE"]  # NONE: the model has no drug


@dataclass(frozen=True, slots=True)
class Extension:
    """What a structure has beyond the drug's own kinetics."""

    response: tuple[str, ...] = ()  # the statement and its options, such as ("EFFECTCOMP", "EMAX")
    metabolite: str = ""  # BASIC, PSC
    peripherals: int = 0  # of the metabolite
    tmdd: str = ""  # FULL, IB, CR, CRIB, QSS, WAGNER, MMAPP

    def statements(self) -> list[str]:
        return [
            *[f"TMDD({self.tmdd})"] * bool(self.tmdd),
            *[f"METABOLITE({self.metabolite})", f"PERIPHERALS({self.peripherals},MET)"] * bool(self.metabolite),
            *(f"{keyword}({','.join(self.response[1:])})" for keyword in self.response[:1]),
        ]


@dataclass(frozen=True, slots=True)
class Structure:
    absorption: str = "FO"
    transits: int | Literal["N"] = 0
    depot: bool = True
    lag: bool = False
    peripherals: int = 0
    elimination: str = "FO"
    extension: Extension = Extension()

    @property
    def drug(self) -> "Structure":
        return replace(self, extension=Extension())

    def __str__(self) -> str:
        return (
            f"ABSORPTION({self.absorption});TRANSITS({self.transits},{'DEPOT' if self.depot else 'NODEPOT'});"
            f"LAGTIME({'ON' if self.lag else 'OFF'});PERIPHERALS({self.peripherals});ELIMINATION({self.elimination})"
        ) + "".join(f";{statement}" for statement in self.extension.statements())


NO_DRUG = Structure("NONE", elimination="NONE")


@dataclass(frozen=True, slots=True, order=True)
class Eta:
    parameter: str
    form: str = "EXP"  # EXP, ADD, PROP, LOG, RE_LOG
    transform: str = "NONE"  # NONE, BOXCOX, MANLY


@dataclass(frozen=True, slots=True)
class RandomEffects:
    """One level of variability. Etas are sorted; so is each pair of parameters that covary."""

    etas: tuple[Eta, ...] = ()
    covariances: tuple[tuple[str, str], ...] = ()

    @property
    def joined(self) -> list[list[str]]:
        """The groups of parameters that covariances connect."""
        groups: list[set[str]] = []
        for pair in self.covariances:
            touched = [group for group in groups if not group.isdisjoint(pair)]
            groups = [group for group in groups if group.isdisjoint(pair)] + [set(pair).union(*touched)]
        return sorted(map(sorted, groups))

    @property
    def alone(self) -> list[list[str]]:
        return [[eta.parameter] for eta in self.etas if not any(eta.parameter in pair for pair in self.covariances)]

    @property
    def blocks(self) -> list[list[str]]:
        return sorted(self.joined + self.alone)


@dataclass(frozen=True, slots=True, order=True)
class CovariateEffect:
    parameter: str
    covariate: str
    form: str  # of the catalogue, or a Form's name
    operator: Literal["*", "+"] = "*"


@dataclass(frozen=True, slots=True)
class ErrorModel:
    form: str = "PROP"  # of the catalogue, POISSON, BINARY, or a Form's name
    variance: Formula | None = None  # the user's own, in F; it replaces the form's, on the log scale under LTBS
    iiv: bool = False
    time_varying: bool = False
    autocorrelated: bool = False
    by: str | None = None  # a column: each of its levels but the commonest gets a factor on the error

    @property
    def extras(self) -> tuple[str, ...]:
        """Those of ERROR_EXTRAS that it has."""
        return tuple(compress(ERROR_EXTRAS, (self.iiv, self.time_varying, self.autocorrelated)))


@dataclass(frozen=True, slots=True)
class Theta:
    """A population parameter that the user declares."""

    name: str
    lower: float = float("-inf")
    upper: float = float("inf")


@dataclass(frozen=True, slots=True)
class Parameter:
    """An individual parameter's typical value, before covariate effects and etas. No formula means POP_<name>."""

    name: str
    formula: Formula | None = None


@dataclass(frozen=True, slots=True)
class Compartment:
    name: str
    initial: Formula | None = None


@dataclass(frozen=True, slots=True)
class Flow:
    """Amount per unit time. In `rate`, a compartment's name is its amount. None is the outside."""

    source: str | None
    target: str | None
    rate: Formula


@dataclass(frozen=True, slots=True)
class Input:
    """Where doses go. Inputs that take the same records split each dose by their bioavailabilities."""

    compartment: str  # in Definitions also ORAL or IV, to amend that built-in input
    cmt: int | None = None  # the records' CMT (or ADMID); None takes every dose
    bioavailability: Formula | None = None
    lag: Formula | None = None
    duration: Formula | None = None
    rate: Formula | None = None
    density: Formula | None = None  # the dose arrives at this rate per unit amount, a formula in TAD
    cumulative: Formula | None = None  # or this fraction of it has arrived by TAD

    def formulas(self) -> dict[str, Formula]:
        """The options that it has."""
        return {name: x for name in map(str.lower, DOSE_FORMULAS) if (x := getattr(self, name))}


@dataclass(frozen=True, slots=True)
class Definitions:
    """What a spec writes out for itself, beside the built-in features."""

    thetas: tuple[Theta, ...] = ()
    parameters: tuple[Parameter, ...] = ()
    compartments: tuple[Compartment, ...] = ()
    flows: tuple[Flow, ...] = ()
    inputs: tuple[Input, ...] = ()
    prediction: Formula | None = None  # of DVID 1, or of every sample in a model with one output
    outputs: tuple[tuple[int, Formula], ...] = ()  # the predictions of other DVIDs


@dataclass(frozen=True, slots=True)
class DataRules:
    """How a spec reads its dataset."""

    filters: tuple[Formula, ...] = ()  # a row stays if all hold
    derived: tuple[tuple[str, Formula], ...] = ()
    roles: tuple[tuple[str, str], ...] = ()  # (role, column), such as ("DV", "CONC") or ("OCC", "VISIT")
    units: tuple[tuple[str, str], ...] = ()  # of TIME, AMT and DV
    scale: float = 1.0  # AMT's unit per litre, in DV's unit
    log_dv: bool = False  # DV holds natural logarithms
    blq: str | None = None  # M1, M3 to M7
    lloq: float | None = None
    dialect: str | None = None  # NONMEM, MONOLIX or NLMIXR2
    sample: str | None = None  # BEFORE or AFTER a dose of the same time
    sheet: str | None = None
    several_outputs: bool = False  # then `lloq` is that of DVID 1
    discrete: tuple[int, ...] = ()  # the DVIDs of counts and binary outcomes, which have no limit
    dosed: bool = True  # whether the model needs doses

    @property
    def sorted(self) -> bool:
        """Whether an ID is one subject wherever its rows are, and covariates are carried forward."""
        return self.dialect in ("MONOLIX", "NLMIXR2")


@dataclass(frozen=True, slots=True)
class Setting:
    """An INIT or a FIX. A model that lacks the parameter ignores it."""

    name: str
    value: float | None
    fixed: bool = False
    span: Span | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Form:
    """A user-defined feature: one more option of its category."""

    category: str  # ABSORPTION, ELIMINATION, COVARIATE, ERROR
    name: str
    definitions: Definitions = Definitions()
    formula: Formula | None = None  # a covariate's factor, in X and M; an error's variance, in F
    etas: tuple[Eta, ...] = ()  # they join those of the start model
    settings: tuple[Setting, ...] = ()  # as defined; a candidate's own settings begin as these

    def __str__(self) -> str:
        return f"{self.category}({self.name})"


@dataclass(frozen=True, slots=True)
class Sampling:
    """The options of ESTIMATION(SAEM)."""

    burn_in: int = 100
    iterations: int = 300  # after the burn-in
    chains: int | None = None  # for each subject; None makes at least 100 in all
    seed: int = 1


@dataclass(frozen=True, slots=True)
class Swarm:
    """The options of ESTIMATION(..., search = GLOBAL). Its seed is that of `Sampling`."""

    particles: int = 12
    generations: int = 10  # at most


@dataclass(frozen=True, slots=True)
class Model:
    route: Route
    structure: Structure
    iiv: RandomEffects = RandomEffects()
    iov: RandomEffects = RandomEffects()
    covariates: tuple[CovariateEffect, ...] = ()
    allometry: tuple[str, float] | None = None  # covariate and reference value
    references: tuple[tuple[str, float | str], ...] = ()  # a covariate's centre or reference level; else from the data
    error: ErrorModel = ErrorModel()
    definitions: Definitions = Definitions()
    data: DataRules = DataRules()
    estimation: str = "FOCEI"  # FOCEI, FOCE, LAPLACE, SAEM
    sampling: Sampling = Sampling()
    best_modes: bool = field(default=False, compare=False)  # evaluate as a fit does, where subjects have several modes
    settings: tuple[Setting, ...] = ()
    forms: tuple[Form, ...] = ()  # those that the structure, covariates and error name, by category and name
    other_errors: tuple[tuple[int, ErrorModel], ...] = ()  # of each DVID after 1, whose error is `error`
    sequential: bool = False  # the response is fitted after the PK, whose population parameters are then held
    swarm: Swarm | None = None

    @property
    def errors(self) -> dict[int, ErrorModel]:
        """Each output's error, by DVID. A model with one output takes every sample, whatever its DVID."""
        return {1: self.error, **dict(self.other_errors)}

    @property
    def levels(self) -> dict[str, RandomEffects]:
        return {"IIV": self.iiv, "IOV": self.iov}

    def with_level(self, level: str, effects: RandomEffects) -> "Model":
        if effects == self.levels[level]:
            return self
        return replace(self, iiv=effects) if level == "IIV" else replace(self, iov=effects)

    def with_errors(self, changed: Mapping[int, ErrorModel]) -> "Model":
        errors = self.errors | dict(changed)
        discrete = tuple(sorted(dvid for dvid, error in errors.items() if error.form in DISCRETE))
        data = replace(self.data, several_outputs=len(errors) > 1, discrete=discrete)
        return replace(self, data=data, error=errors.pop(1), other_errors=tuple(sorted(errors.items())))

    def form(self, category: str, name: str) -> Form | None:
        """None where the option is built in."""
        return next((form for form in self.forms if (form.category, form.name) == (category, name)), None)
