"""What each statement takes. A new statement is one row of SIGNATURES."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from mflc.grammar import arguments as kind
from mflc.grammar.arguments import Choice, Kind, any_of, one_of, refuse
from mflc.grammar.diagnostic import Diagnostic, MflError, Span, suggest
from mflc.grammar.formula import Name, Number
from mflc.grammar.tree import Argument, Statement, Value

ROUTES = ("ORAL", "IV", "IVORAL", "NONE")
IIV_STRATEGIES = ("NO_ADD", "ABSORPTION_DELAY", "ADD_DIAGONAL", "FULLBLOCK")
STEPS = ("STRUCTURE", "IIV", "ERROR", "IOV", "ALLOMETRY", "COVARIATE")
DISCRETE = ("POISSON", "BINARY")
ERROR_EXTRAS = ("IIV", "TIME_VARYING", "AUTOCORRELATED")
ROLES = (
    "ID",
    "TIME",
    "DATE",
    "DV",
    "AMT",
    "RATE",
    "EVID",
    "MDV",
    "SS",
    "II",
    "ADDL",
    "CMT",
    "ADMID",
    "DVID",
    "OCC",
    "BLQ",
    "LLOQ",
)
DOSE_FORMULAS = ("BIOAVAILABILITY", "LAG", "DURATION", "RATE", "DENSITY", "CUMULATIVE")

DEFINABLE = ("ABSORPTION", "ELIMINATION", "COVARIATE", "ERROR")  # the categories that a DEFINE can join
BINDINGS = ("FULL", "IB", "CR", "CRIB", "QSS", "WAGNER", "MMAPP")
_OPEN = Choice((), ())  # the compiler knows these options, and `with_options` puts them here
_ETA_FORMS = any_of("EXP", "ADD", "PROP", "LOG", "RE_LOG")
_PARAMETERS = kind.names("PK")


@dataclass(frozen=True, slots=True)
class Signature:
    usage: str
    positional: tuple[Kind, ...] = ()
    required: int = 1  # how many of the positional arguments
    options: Mapping[str, Kind] = field(default_factory=dict)
    defines: Kind | None = None  # takes any `name = value`, of this kind
    repeats: bool = False  # the last positional argument
    searchable: bool = False  # takes a `?`

    def kind_of(self, position: int, key: str | None) -> Kind | None:
        if key:
            return self.options.get(key, self.defines)
        if position < len(self.positional):
            return self.positional[position]
        return self.positional[-1] if self.repeats else None


@dataclass(frozen=True, slots=True)
class Clause:
    """A statement whose arguments suit its signature. An omitted positional argument is None."""

    statement: Statement
    values: tuple[Any, ...]
    options: Mapping[Name, Any]
    body: tuple["Clause", ...] = ()  # of a DEFINE

    @property
    def keyword(self) -> str:
        return self.statement.keyword.name

    @property
    def span(self) -> Span | None:
        return self.statement.span

    def option(self, key: str) -> Any:
        return self.options.get(Name(key))


def _feature(node: Value, signatures: Mapping[str, Signature] | None = None) -> Clause:
    if not (isinstance(node, Statement) and node.keyword.name in _EXCLUDABLE):
        refuse("bad-argument", "expected a feature, such as ABSORPTION(ZO)", node.span)
    return bind(node, signatures or SIGNATURES)


SIGNATURES: Mapping[str, Signature] = {
    "ABSORPTION": Signature("ABSORPTION([FO, ZO])", (_OPEN,)),
    "ELIMINATION": Signature("ELIMINATION([FO, MM])", (_OPEN,)),
    "LAGTIME": Signature("LAGTIME([OFF, ON])", (any_of("OFF", "ON"),)),
    "TRANSITS": Signature("TRANSITS([0, 3], DEPOT)", (kind.transit_counts, any_of("DEPOT", "NODEPOT"))),
    "PERIPHERALS": Signature("PERIPHERALS(0..2)", (kind.counts, any_of("DRUG", "MET"))),
    "COVARIATE": Signature(
        "COVARIATE(CL, WT, POW)",
        (_PARAMETERS, kind.names("COVARIATES"), _OPEN, kind.operator),
        required=3,
        searchable=True,
    ),
    "ALLOMETRY": Signature("ALLOMETRY(WT, 70)", (kind.label, kind.decimal), searchable=True),
    "DIRECTEFFECT": Signature("DIRECTEFFECT(EMAX)", (_OPEN,)),
    "EFFECTCOMP": Signature("EFFECTCOMP(EMAX)", (_OPEN,)),
    "INDIRECTEFFECT": Signature(
        "INDIRECTEFFECT(EMAX, PRODUCTION)", (_OPEN, any_of("PRODUCTION", "DEGRADATION")), required=2
    ),
    "METABOLITE": Signature("METABOLITE(BASIC)", (any_of("BASIC", "PSC"),)),
    "TMDD": Signature("TMDD([QSS, FULL])", (any_of(*BINDINGS),)),
    "IIV": Signature("IIV([CL, VC], EXP)", (_PARAMETERS, _ETA_FORMS), required=2, searchable=True),
    "IOV": Signature("IOV(CL, EXP)", (_PARAMETERS, _ETA_FORMS), required=2, searchable=True),
    "COVARIANCE": Signature(
        "COVARIANCE(IIV, [CL, VC])", (any_of("IIV", "IOV"), kind.names("IIV")), required=2, searchable=True
    ),
    "ERROR": Signature(
        "ERROR(COMBINED)",
        (_OPEN,),
        required=0,
        options={"BY": kind.label, "VARIANCE": kind.formula, "SD": kind.formula, "DVID": kind.ordinal},
        searchable=True,
    ),
    "LET": Signature("LET(SIZE, [WT, BMI])", (kind.symbol_name, kind.name_list), required=2),
    "EXCLUDE": Signature("EXCLUDE(ABSORPTION(ZO), LAGTIME(ON))", (_feature,), repeats=True),
    "TRANSFORM": Signature("TRANSFORM(CL, BOXCOX)", (kind.name_list, one_of("BOXCOX", "MANLY")), required=2),
    "REFERENCE": Signature("REFERENCE(WT, 70)", (kind.label, kind.level), required=2),
    "INIT": Signature("INIT(POP_CL, 0.1)", (kind.label, kind.number), required=2),
    "FIX": Signature("FIX(POP_MAT, 1.5)", (kind.label, kind.number)),
    "ESTIMATION": Signature(
        "ESTIMATION(FOCEI)",
        (one_of("FOCEI", "FOCE", "LAPLACE", "SAEM"),),
        options={
            "MODES": one_of("NEAREST", "BEST"),
            "RESPONSE": one_of("JOINT", "SEQUENTIAL"),
            "SEARCH": one_of("LOCAL", "GLOBAL"),
            "PARTICLES": kind.whole(5, 1000),
            "GENERATIONS": kind.whole(1, 1000),
            "BURN_IN": kind.whole(0, 100_000),
            "ITERATIONS": kind.whole(1, 100_000),
            "CHAINS": kind.whole(1, 1000),
            "SEED": kind.whole(0, 2**32 - 1),
        },
    ),
    "SEARCH": Signature(
        "SEARCH(STRUCTURE, REDUCED_STEPWISE, iiv = NO_ADD)",
        (one_of(*STEPS, "JOINT", "ALL"), kind.name),
        defines=lambda node: node,
    ),
    "STRATEGY": Signature(
        "STRATEGY(SIR)", (Choice(("SIR", "SRI", "RSI", "REEVALUATION", *STEPS, "JOINT"), STEPS, repeats=True),)
    ),
    "DATA": Signature('DATA("study.csv")', (kind.text,)),
    "ROUTE": Signature("ROUTE(ORAL)", (one_of(*ROUTES),)),
    "BLQ": Signature("BLQ(M3, 0.05)", (one_of("M1", "M3", "M4", "M5", "M6", "M7"), kind.positive)),
    "FILTER": Signature("FILTER(DVID == 1)", (kind.formula,)),
    "DERIVE": Signature("DERIVE(BMI = WT / HT^2)", required=0, defines=kind.formula),
    "COLUMN": Signature("COLUMN(DV = CONC)", required=0, options=dict.fromkeys((*ROLES, "LOG_DV"), kind.label)),
    "READ": Signature(
        "READ(dialect = MONOLIX)",
        required=0,
        options={
            "DIALECT": one_of("NONMEM", "MONOLIX", "NLMIXR2"),
            "SAMPLE": one_of("BEFORE", "AFTER"),
            "SHEET": kind.text,
        },
    ),
    "UNITS": Signature(
        'UNITS(TIME = "h", AMT = "mg", DV = "ng/mL")',
        required=0,
        options=dict.fromkeys(("TIME", "AMT", "DV"), kind.text),
    ),
    "THETA": Signature(
        "THETA(CL_WT, 0.75, lower = 0)",
        (kind.name, kind.number),
        required=2,
        options={"LOWER": kind.number, "UPPER": kind.number},
    ),
    "PARAMETER": Signature("PARAMETER(MAT = 1 / KA)", (kind.name_list,), required=0, defines=kind.formula),
    "PREDICTION": Signature("PREDICTION(CENTRAL / VC)", (kind.formula,), options={"DVID": kind.ordinal}),
    "COMPARTMENT": Signature("COMPARTMENT(RESPONSE, initial = BASE)", (kind.name,), options={"INITIAL": kind.formula}),
    "FLOW": Signature("FLOW(GUT -> CENTRAL, KA * GUT)", (kind.arrow, kind.formula), required=2),
    "DOSE": Signature(
        "DOSE(GUT, cmt = 1, lag = TLAG)",
        (kind.name,),
        options={"CMT": kind.count, **dict.fromkeys(DOSE_FORMULAS, kind.formula)},
    ),
    "DEFINE": Signature("DEFINE(ABSORPTION, MY_DUAL) { ... }", (one_of(*DEFINABLE), kind.name), required=2),
    "EFFECT": Signature("EFFECT(X / (X + X50))", (kind.formula,)),
    "INCLUDE": Signature('INCLUDE("forms.mfl")', (kind.text,)),
}
STRUCTURAL = ("ABSORPTION", "TRANSITS", "LAGTIME", "PERIPHERALS", "ELIMINATION")
RESPONSES = ("DIRECTEFFECT", "EFFECTCOMP", "INDIRECTEFFECT")
FAMILIES = (*RESPONSES, "METABOLITE", "TMDD")
_EXCLUDABLE = (*STRUCTURAL, *FAMILIES, "COVARIATE", "IIV", "IOV", "COVARIANCE", "ERROR")
FEATURES = (*_EXCLUDABLE, "ALLOMETRY")
NO_IIV = Statement(Name("IIV"), False, (Argument(None, Name("NONE")),))

_ELSEWHERE = {"DISTRIBUTION": "PERIPHERALS", "COMPARTMENTS": "PERIPHERALS", "LAG": "LAGTIME", "IGNORE": "FILTER"}


def unknown_statement(keyword: Name) -> Diagnostic:
    hint = suggest(_ELSEWHERE.get(keyword.name, keyword.name), SIGNATURES)
    return Diagnostic("unknown-statement", f"there is no statement {keyword}", keyword.span, hint)


def with_options(options: Mapping[str, Choice]) -> Mapping[str, Signature]:
    """The table with these statements' options in their open places."""
    table = dict(SIGNATURES)
    for keyword, choice in options.items():
        kinds = (choice if k is _OPEN else k for k in table[keyword].positional)
        table[keyword] = replace(table[keyword], positional=tuple(kinds))
    table["EXCLUDE"] = replace(table["EXCLUDE"], positional=(partial(_feature, signatures=table),))
    return table


def bind(statement: Statement, signatures: Mapping[str, Signature] = SIGNATURES) -> Clause:
    """Read a statement's arguments by its signature. Raises every fault in them."""
    if statement == NO_IIV:
        return Clause(statement, ((), ()), {})
    keyword, signature = statement.keyword, signatures[statement.keyword.name]
    example = f"for example: {signature.usage}"
    _refuse_slips(statement, signature)
    values: list[Any] = []
    options: dict[Name, Any] = {}
    faults: list[Diagnostic] = []
    for argument in statement.arguments:
        key, value = argument.key, None
        read = signature.kind_of(len(values), key.name if key else None)
        try:
            if key in options:
                refuse("duplicate", f"{key} is given twice", argument.span)
            if read is None and key:
                hint = (
                    "write == to compare" if keyword.name == "FILTER" else suggest(key.name, signature.options, example)
                )
                refuse("unknown-option", f"{keyword} has no option {key}", key.span, hint)
            if read is None:
                refuse("bad-argument", f"{keyword} does not take this argument", argument.span, example)
            value = read(argument.value)
        except MflError as error:
            faults += error.diagnostics
        if key:
            options[key] = value
        else:
            values.append(value)
    if not faults and (len(values) < signature.required or not statement.arguments):
        faults.append(Diagnostic("missing-argument", f"{keyword} lacks an argument", statement.span, example))
    if faults:
        raise MflError(faults)
    return Clause(statement, (*values, *[None] * (len(signature.positional) - len(values))), options)


def _refuse_slips(statement: Statement, signature: Signature) -> None:
    """Faults of the statement as a whole, where what was meant is plain."""
    keyword, given = statement.keyword.name, [a.value for a in statement.arguments]
    listed = f"did you mean {keyword}([{', '.join(map(str, given[:12]))}])?"
    if statement.optional and not signature.searchable:
        hint = f"list the options to search, as in {signature.usage}" if keyword in STRUCTURAL else None
        refuse("bad-argument", f"{keyword} takes no ?", statement.keyword.span, hint)
    if keyword == "ERROR" and [a.key for a in statement.arguments] == [Name("DVID")]:
        refuse("missing-argument", "ERROR lacks its form", statement.span, "for example: ERROR(ADD, dvid = 2)")
    if len(given) < 2 or any(a.key for a in statement.arguments):
        return
    span = statement.arguments[1].span
    numbers = [v.value for v in given if isinstance(v, Number)]
    if keyword in ("PERIPHERALS", "TRANSITS") and len(numbers) == len(given):
        if numbers == [numbers[0] + i for i in range(len(numbers))]:
            listed = f"did you mean {keyword}({given[0]}..{given[-1]})?"
        refuse("bad-argument", "several counts need a range or a list", span, listed)
    if keyword in ("ABSORPTION", "ELIMINATION", "LAGTIME", "ERROR") and all(isinstance(v, Name) for v in given):
        refuse("bad-argument", "several options need a list", span, listed)
    if keyword == "TRANSITS" and given[0] == Name("N"):
        refuse("bad-argument", "TRANSITS(N) stands alone", span, "it always has a depot")
