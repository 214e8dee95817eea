"""The options of ELIMINATION."""

from collections.abc import Callable
from dataclasses import replace

from mflc.compiler.catalogue.entries import Builtin, DrugParameter, Elimination, Kinetics
from mflc.grammar.formula import Name

CL, CLMM, KM = map(Name, ("CL", "CLMM", "KM"))
C = Name("CENTRAL") / Name("VC")
SATURABLE = CLMM * KM * C / (KM + C)

CLEARANCE: DrugParameter = Builtin("CL", "clearance", "clearance", lambda k: k.clearance)


def _saturable(share: float, km: Callable[[Kinetics], float] = lambda k: k.highest / 2) -> tuple[DrugParameter, ...]:
    """They start so as to give this share of the clearance at the median concentration."""

    def clmm(k: Kinetics) -> float:
        return share * k.clearance * (1 + k.median / k.known.get("POP_KM", km(k)))

    return (
        Builtin("CLMM", "saturable clearance", "clearance", clmm, scattered=True, vanishes=True),
        Builtin("KM", "Michaelis constant", "concentration", km, scattered=True),
    )


ELIMINATIONS = {
    "FO": Elimination("linear elimination", (CLEARANCE,), CL * C, linear=True),
    "MM": Elimination("saturable (Michaelis–Menten) elimination", _saturable(1.0), SATURABLE),
    "ZO": Elimination("zero-order elimination", _saturable(1.0, lambda k: k.lowest / 100), SATURABLE, held=("KM",)),
    "MIX-FO-MM": Elimination(
        "parallel linear and saturable elimination",
        (replace(CLEARANCE, start=lambda k: k.clearance / 2), *_saturable(0.5)),
        CL * C + SATURABLE,
    ),
}
