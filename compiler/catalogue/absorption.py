"""The options of ABSORPTION, and the parameters that a lag or transits add."""

from dataclasses import replace
from math import inf

from mflc.compiler.catalogue.entries import Absorption, Builtin, DrugParameter
from mflc.compiler.model import Flow, Input
from mflc.grammar.formula import Name, apply

MAT, MDT, TAD = map(Name, ("MAT", "MDT", "TAD"))
DEPOT_EMPTIES = Flow("DEPOT", "CENTRAL", Name("DEPOT") / MAT)

MEAN_TIME: DrugParameter = Builtin("MAT", "mean absorption time", "time", lambda k: k.absorption, scattered=True)
DELAY: DrugParameter = Builtin(
    "MDT", "mean delay time", "time", lambda k: k.absorption / 2, scattered=True, vanishes=True
)
# A lag beyond the first sample would predict nothing there.
SHORT_DELAY = replace(DELAY, start=lambda k: min(k.first_sample, k.absorption) / 2)
LAG = replace(SHORT_DELAY, meaning="lag time")
DELAY_WITHOUT_DEPOT = replace(DELAY, start=lambda k: k.absorption)
# Below 1, the input is infinite at the dose.
TRANSITS: DrugParameter = Builtin(
    "N", "number of transit compartments", "number", lambda k: 3.0, (1.0, inf), scattered=True
)

ABSORPTIONS = {
    "FO": Absorption("first-order absorption", (MEAN_TIME,), (Input("DEPOT"),), (DEPOT_EMPTIES,), takes_lag=True),
    "ZO": Absorption("zero-order absorption", (MEAN_TIME,), (Input("CENTRAL", duration=2 * MAT),), takes_lag=True),
    "SEQ-ZO-FO": Absorption(
        "zero-order then first-order absorption",
        (MEAN_TIME, SHORT_DELAY),
        (Input("DEPOT", duration=2 * MDT),),
        (DEPOT_EMPTIES,),
    ),
    "WEIBULL": Absorption(
        "Weibull absorption",
        (
            Builtin("LAMBDA", "time scale of absorption", "time", lambda k: 1.1 * k.absorption, scattered=True),
            Builtin("K", "shape of absorption", "number", lambda k: 1.5, scattered=True),
        ),
        (Input("CENTRAL", cumulative=1 - apply("EXP", -((TAD / Name("LAMBDA")) ** Name("K")))),),
    ),
    "INST": Absorption(
        "no absorption: the dose enters the central compartment", (), (Input("CENTRAL"),), wildcard=False
    ),
}
