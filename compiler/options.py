"""How each step searches: the algorithms and options of SEARCH, and the orders of STRATEGY."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from mflc.grammar import arguments as kind
from mflc.grammar.arguments import Kind, one_of, refuse
from mflc.grammar.formula import Name, Text
from mflc.grammar.statements import IIV_STRATEGIES, STEPS
from mflc.grammar.tree import Value

EVERY_STEP = "ALL"
ORDERS: Mapping[str, tuple[str, ...]] = {
    "SIR": ("STRUCTURE", "IIV", "ERROR"),
    "SRI": ("STRUCTURE", "ERROR", "IIV"),
    "RSI": ("ERROR", "STRUCTURE", "IIV"),
    "REEVALUATION": (*STEPS, "IIV", "ERROR"),
}


@dataclass(frozen=True, slots=True)
class Algorithm:
    """One way to search a step. Its generator is only named, since checking a spec loads no numerical library."""

    routine: str  # as module:function; it takes a `Visit`, and those of `options` that are stated as keywords
    summary: str  # for editors
    options: Mapping[str, Kind] = field(default_factory=dict)  # beside the step's
    needs_data: bool = False  # it cannot work with an outside estimator
    by_p_values: bool = False  # it has no criterion and no cutoff


@dataclass(frozen=True, slots=True)
class Options:
    """A step's. Other steps read them too, as the joint search does."""

    algorithm: str = ""
    own: tuple[tuple[str, object], ...] = ()  # the stated options of the algorithm
    criterion: str = "BIC"
    cutoff: float | None = None  # what a candidate must gain; under LRT, the level of the test
    strictness: str | None = None
    retries: bool | None = None  # None: where they matter most, which is between structures and at the end
    e_p: float | str = 1.0  # the numbers, or percentages, of options and of covariances that mBIC expects
    e_q: float | str = 1.0
    block: str = "EXPLICIT"
    groups: int | None = None  # None: quartiles, and then finer cuts
    p_forward: float = 0.05
    p_backward: float = 0.01


def _switch(node: Value) -> bool:
    return bool(one_of("ON", "OFF")(node) == "ON")


def _probability(node: Value) -> float:
    if not 0 < kind.number(node) < 1:
        refuse("bad-argument", f"expected a probability between 0 and 1, found {node}", node.span)
    return kind.number(node)


def _margin(node: Value) -> float:
    return 0.0 if kind.number(node) == 0 else kind.positive(node)


def _groups(node: Value) -> int:
    if not 2 <= kind.count(node) <= 20:
        refuse("bad-argument", f"expected 2 to 20 groups, found {node}", node.span)
    return kind.count(node)


def _expected(node: Value) -> float | str:
    if isinstance(node, Text) and re.fullmatch(r"(100|[1-9][0-9]?(\.[0-9]+)?)%", node.value):
        return node.value
    return kind.positive(node)


def _expression(node: Value) -> str:
    return "" if node == Text("") else kind.text(node)


_SHARED: Mapping[str, Kind] = {
    "CRITERION": one_of("BIC", "OFV", "AIC", "BIC_FIXED", "BIC_RANDOM", "BIC_IIV", "MBIC", "LRT"),
    "CUTOFF": _margin,
    "STRICTNESS": _expression,
    "RETRIES": _switch,
}
_EXPECTED = {"E_P": _expected, "E_Q": _expected}
STEP_OPTIONS: Mapping[str, Mapping[str, Kind]] = {
    EVERY_STEP: _SHARED,
    "STRUCTURE": {**_SHARED, "E_P": _expected, "IIV": one_of(*IIV_STRATEGIES)},
    "IIV": {**_SHARED, **_EXPECTED},
    "ERROR": {**_SHARED, "GROUPS": _groups},
    "IOV": {**_SHARED, **_EXPECTED, "BLOCK": one_of("EXPLICIT", "DISJOINT", "JOINT", "SAME_AS_IIV")},
    "ALLOMETRY": _SHARED,
    "COVARIATE": {**_SHARED, "P_FORWARD": _probability, "P_BACKWARD": _probability},
    "JOINT": _SHARED,
}

_IN = "mflc.runtime.steps."
_FULLBLOCK, _ADAPTIVE = {"FULLBLOCK": _switch}, {"ADAPTIVE": _switch}
_EVOLUTION = {"POPULATION": kind.whole(5, 1000), "GENERATIONS": kind.whole(1, 1000), "SEED": kind.whole(0, 2**32 - 1)}
# The checks, the editor's help and the search all read this table. A step's first algorithm is its default.
ALGORITHMS: Mapping[str, dict[str, Algorithm]] = {
    "STRUCTURE": {
        "REDUCED_STEPWISE": Algorithm(_IN + "structure:search", "One feature at a time; paths that meet are merged."),
        "EXHAUSTIVE_STEPWISE": Algorithm(_IN + "structure:search", "One feature at a time, in every order."),
        "EXHAUSTIVE": Algorithm(_IN + "structure:search", "Every structure, each from the base."),
    },
    "IIV": {
        "STEPWISE": Algorithm(_IN + "iiv:stepwise", "Etas and blocks together, one move at a time."),
        "TOP_DOWN": Algorithm(_IN + "iiv:top_down", "Every subset of the etas, then their blocks.", _FULLBLOCK),
        "BOTTOM_UP": Algorithm(_IN + "iiv:bottom_up", "Adds etas while that gains, then their blocks.", _FULLBLOCK),
    },
    "ERROR": {
        "DIRECT": Algorithm(_IN + "error:direct", "Fits every error model."),
        "CWRES": Algorithm(
            _IN + "cwres:search", "Fits what the residuals suggest.", {"P_VALUE": _probability}, needs_data=True
        ),
    },
    "IOV": {
        "STEPWISE": Algorithm(_IN + "iov:stepwise", "Adds or removes one IOV at a time."),
        "EXHAUSTIVE": Algorithm(_IN + "iov:exhaustive", "Every subset of the IOVs."),
    },
    "ALLOMETRY": {"EXHAUSTIVE": Algorithm(_IN + "allometry:search", "Every size scaling, and none.")},
    "COVARIATE": {
        "SCM": Algorithm(_IN + "covariates:scm", "Forward and backward tests.", _ADAPTIVE, by_p_values=True),
        "SCM_FORWARD": Algorithm(_IN + "covariates:scm_forward", "Forward tests only.", _ADAPTIVE, by_p_values=True),
        "SAMBA": Algorithm(_IN + "samba:search", "Fits what regression on the etas suggests.", needs_data=True),
    },
    "JOINT": {
        "GA": Algorithm(_IN + "joint:search", "A genetic algorithm over every choice.", _EVOLUTION),
        "PSO": Algorithm(_IN + "joint:search", "A particle swarm over every choice.", _EVOLUTION),
    },
}


def algorithm_of(step: str, name: Name) -> str:
    if step not in ALGORITHMS:
        refuse("bad-argument", f"SEARCH({step}) takes options only", name.span)
    return str(one_of(*ALGORITHMS[step])(name))


def option_kinds(step: str) -> dict[str, Kind]:
    """The step's options, and those of all its algorithms."""
    own = (algorithm.options for algorithm in ALGORITHMS.get(step, {}).values())
    return {name: read for options in (STEP_OPTIONS[step], *own) for name, read in options.items()}
