"""The forms of DIRECTEFFECT, EFFECTCOMP and INDIRECTEFFECT."""

from dataclasses import replace
from math import inf

from mflc.compiler.catalogue.entries import Builtin, FamilyParameter, Response
from mflc.grammar.formula import Name, apply

X, B, SLOPE, E_MAX, EC_50, N = map(Name, ("X", "B", "SLOPE", "E_MAX", "EC_50", "N"))
_RATIO = (X / EC_50) ** N

BASELINE: FamilyParameter = Builtin("B", "baseline response", "other", lambda e: [e.baseline], eta="EXP")
EQUILIBRATION: FamilyParameter = Builtin("MET", "mean equilibration time", "time", lambda e: e.delays, scattered=True)
STEEPNESS: FamilyParameter = Builtin(
    "SLOPE",
    "slope of the effect",
    "other",
    lambda e: (0.1 / e.high, -0.8 / e.high, -0.3 / e.high, 1 / e.middle, 5 / e.middle),
    (-inf, inf),
    eta="PROP",
    vanishes=True,
)
EFFICACY: FamilyParameter = Builtin(
    "E_MAX",
    "greatest relative effect",
    "number",
    lambda e: (0.1, -0.9, -0.5, 1.0, 5.0),
    (-1.0, inf),
    eta="PROP",
    vanishes=True,
)
POTENCY: FamilyParameter = Builtin(
    "EC_50",
    "concentration at half the effect",
    "concentration",
    lambda e: (e.middle, e.low / 2, 2 * e.high),
    scattered=True,
)

RESPONSES = {
    "LINEAR": Response("a linear effect", (STEEPNESS,), SLOPE * X, indirect=True, linear=True),
    "EMAX": Response("an Emax effect", (EFFICACY, POTENCY), E_MAX * X / (EC_50 + X), indirect=True),
    "SIGMOID": Response(
        "a sigmoid Emax effect",
        (EFFICACY, POTENCY, Builtin("N", "Hill coefficient", "number", lambda e: [1.0], scattered=True)),
        # The threshold keeps out rounding errors below zero, and derivatives that overflow just above it.
        apply("IF", apply(">", X, 1e-30 * EC_50), E_MAX * _RATIO / (1 + _RATIO), 0),
        written=E_MAX * X**N / (EC_50**N + X**N),
        indirect=True,
    ),
    "STEP": Response("an all-or-none effect", (EFFICACY,), apply("IF", apply(">", X, 0), E_MAX, 0)),
    "LOGLIN": Response(
        "a log-linear effect",
        (replace(STEEPNESS, start=lambda e: [e.baseline * x for x in (0.3, 0.1, 1, -0.3)]),),
        # This form does not overflow for a small slope.
        B + SLOPE * apply("LOG", 1 + X * apply("EXP", -(B / SLOPE))),
        written=SLOPE * apply("LOG", X + apply("EXP", B / SLOPE)),
        whole=True,
    ),
}
