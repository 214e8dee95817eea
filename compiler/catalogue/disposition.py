"""The parameters of the central compartment, a metabolite and a target. `families.py` has the flows of the last two."""

from math import sqrt

from mflc.compiler.catalogue.entries import Builtin, DrugParameter, Exposure, FamilyParameter

VOLUME: DrugParameter = Builtin("VC", "central volume", "volume", lambda k: k.volume, eta="EXP")
BIOAVAILABILITY: DrugParameter = Builtin("BIO", "bioavailability", "number", lambda k: 0.5, (0.0, 1.0))

METABOLITE: tuple[FamilyParameter, ...] = (
    Builtin("CLM", "metabolite's clearance", "clearance", lambda e: [e.clearance * x for x in (2, 0.2, 20)]),
    Builtin("VM", "metabolite's volume", "volume", lambda e: [e.volume * x for x in (0.5, 0.05, 5)]),
    Builtin("FPRE", "presystemic fraction", "number", lambda e: (0.1, 0.5), (0.0, 1.0), vanishes=True),
)


def _affinities(e: Exposure) -> tuple[float, ...]:
    return sqrt(e.low * e.middle), e.low / 10, e.middle


TARGET: tuple[FamilyParameter, ...] = (
    Builtin(
        "R_0",
        "baseline of the target",
        "concentration",
        lambda e: [e.high / x for x in (100, 1000, 10, 2)],
        eta="EXP",
        scattered=True,
    ),
    Builtin("KINT", "internalisation rate", "rate", lambda e: [x / e.span for x in (30, 3, 300)], scattered=True),
    Builtin("KDEG", "degradation rate of the target", "rate", lambda e: (10 / e.span, 100 / e.span), scattered=True),
    Builtin("KDC", "binding constant", "concentration", _affinities, scattered=True),
    Builtin("KM", "Michaelis constant", "concentration", _affinities, scattered=True),
    Builtin("KON", "binding rate", "other", lambda e: [100 / e.span / x for x in _affinities(e)], scattered=True),
    Builtin("KOFF", "dissociation rate", "rate", lambda e: (3 / e.span, 100 / e.span), scattered=True),
)
