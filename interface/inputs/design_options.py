"""The options of `design`: their defaults, their ranges, and which need which."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from mflc.grammar.arguments import refuse

FREE = ("times", "doses", "subjects", "samples")
OPTIMISERS, INTEGRATORS = ("PSO", "QPSO", "GA", "DE"), ("quadrature", "sparse")
GENERATIONS, DRAWS, LEVEL = 100, 1024, 3


def refuse_design(message: str, hint: str | None = None) -> NoReturn:
    refuse("design", message, None, hint)


def check_options(free: Sequence[str], options: Mapping[str, Any]) -> None:
    for name in (name for name in free if name not in FREE):
        refuse_design(f"{name} cannot be optimised", f"choose from {', '.join(FREE)}")
    given = {name: value for name, value in options.items() if value is not None}
    for names, needs in (
        (("window", "gap", "allowed_times"), ("times",)),
        (("dose_range", "allowed_doses"), ("doses",)),
        (("fewest",), ("subjects", "samples")),
        (("optimiser", "population", "generations"), FREE),
    ):
        for name in (name for name in names if name in given and not {*needs} & {*free}):
            refuse_design(f"{name} is for a search", f"add --optimise {' or '.join(needs)}")
    if "doses" in free and ("dose_range" in given) == ("allowed_doses" in given):
        refuse_design("doses are optimised within --dose-range or among --allowed-doses", "give one of them")
    for name in ("window", "dose_range"):
        if name in given and not (len(ends := given[name]) == 2 and -math.inf < ends[0] < ends[1] < math.inf):
            refuse_design(f"{name} takes two numbers, the lower one first")
    for name in ("allowed_times", "allowed_doses"):
        if name in given and not (len(given[name]) and all(map(math.isfinite, given[name]))):
            refuse_design(f"{name} takes one or more numbers")
    for name in (name for name in ("gap", "limit") if not 0 <= given.get(name, 0) < math.inf):
        refuse_design(f"the {name} must be 0 or more")
    whole = {"subjects": (1, 10**6), "fewest": (1, 10**6), "population": (5, 10**4), "generations": (1, 10**5)}
    for name, (low, high) in (whole | {"seed": (0, 2**32), "level": (2, 11), "draws": (64, 2**20)}).items():
        if name in given and not (low <= given[name] <= high and given[name] % 1 == 0):
            refuse_design(f"{name} must be a whole number from {low} to {high:,}")
    if given.get("optimiser", "PSO").upper() not in OPTIMISERS:
        refuse_design(f"the optimiser must be one of {', '.join(OPTIMISERS)}")
    if given.get("integrator", INTEGRATORS[0]).lower() not in INTEGRATORS:
        refuse_design(f"the integrator must be {' or '.join(INTEGRATORS)}")
