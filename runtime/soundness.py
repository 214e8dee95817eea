"""Whether a fit's estimates lie inside its model, and which of them have reached an edge."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import inf, isfinite, sqrt
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from mflc.compiler.catalogue import ELIMINATIONS, OF_DRUG, OF_RESPONSE, names_where
from mflc.compiler.catalogue.entries import Builtin
from mflc.compiler.covariates import CATEGORICAL, stem_of
from mflc.compiler.model import RandomEffects, Theta
from mflc.compiler.outputs import of_output, response_outputs, without_output
from mflc.compiler.statistics import (
    ERROR_THETAS,
    bare_statistics,
    covariate_effects,
    declared_in,
    random_effects,
    variance_name,
)
from mflc.compiler.system import builtin_parameters
from mflc.runtime.fitting.result import Estimate, estimated

_FAR = 1e3  # a ratio of like quantities beyond this has run away
_NO_VARIANCE, _ENDLESS_VARIANCE = 1e-4, 25.0  # of an eta without units: a CV of 1%, and a factor of 150 for one SD
_NO_ERROR = 1e-5  # as a share of the squared prediction, or of the proportional variance at a typical sample
_SINGULAR = 0.005  # the least eigenvalue of a correlation matrix; of a pair it is 1 - |r|
_POSITIVE_NUMBERS = names_where(lambda p: p.unit == "number" and p.bounds[0] >= 0 and p.bounds[1] == inf)

_flaws: WeakKeyDictionary[Estimate, tuple[tuple[str, str], ...]] = WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class Verdict:
    """True unless there is a reason against."""

    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None


def is_sound(estimate: Estimate) -> Verdict:
    """Whether the estimates lie inside the model, away from where it turns into a smaller one or none."""
    if not isfinite(estimate.ofv):
        return Verdict(estimate.failure or "the fit failed")
    return Verdict(next((reason for _, reason in flaws(estimate)), None))


def flaws(estimate: Estimate) -> tuple[tuple[str, str], ...]:
    """Each estimated parameter at a boundary, with the reason. Only ratios without units are judged."""
    if estimate not in _flaws:
        free, levels = estimated(estimate), random_effects(estimate.model).items()
        found = [_of_random_effects(estimate, level, effects) for level, effects in levels]
        found += _of_error(estimate), _of_bounds(estimate), _of_proportions(estimate)
        _flaws[estimate] = tuple(flaw for kind in found for flaw in kind if flaw[0] in free)
    return _flaws[estimate]


def _of_random_effects(estimate: Estimate, level: str, effects: RandomEffects) -> Iterator[tuple[str, str]]:
    values, spreads = estimate.parameters, {}
    for eta in (eta for eta in effects.etas if f"{level}_{eta.parameter}" in values):
        name = f"{level}_{eta.parameter}"
        unit = values.get(f"POP_{eta.parameter}", 0.0) ** 2 if eta.form == "ADD" else 1.0
        if values[name] <= _NO_VARIANCE * unit:
            yield name, f"{name} is at zero"
            continue
        if eta.form != "ADD" and values[name] > _ENDLESS_VARIANCE:
            yield name, f"{name} has run away"
        spreads[eta.parameter] = sqrt(values[name])
    order, correlations, names = list(spreads), np.eye(len(spreads)), []
    for a, b in (pair for pair in effects.covariances if set(pair) <= spreads.keys()):
        i, j, name = order.index(a), order.index(b), variance_name(level, a, b)
        correlations[i, j] = correlations[j, i] = r = values.get(name, 0.0) / (spreads[a] * spreads[b])
        if 1 - abs(r) < _SINGULAR:
            yield name, f"the {level} of {a} and {b} has a correlation of {r:.3f}"
        elif name not in estimate.fixed:
            names.append((name, i, j))
    if len(names) > 1:
        eigenvalues, vectors = np.linalg.eigh(correlations)
        weights = np.abs(vectors[:, 0])
        name, i, j = max(names, key=lambda item: weights[item[1]] * weights[item[2]])
        if eigenvalues[0] < _SINGULAR and weights[i] * weights[j] > 1e-6:
            involved = ", ".join(p for p, weight in zip(order, weights, strict=True) if weight > 0.01)
            yield name, f"the {level} block of {involved} is singular"


def _of_error(estimate: Estimate) -> Iterator[tuple[str, str]]:
    values = estimate.parameters
    for dvid in estimate.model.errors:
        additive, proportional, power = (of_output(name, dvid) for name in ERROR_THETAS)
        if {additive, proportional} <= values.keys() and power not in values:
            if values[proportional] < _NO_ERROR:
                yield proportional, f"{proportional} is at zero"
            elif values[additive] < _NO_ERROR * values[proportional] * estimate.levels.get(dvid, 0.0) ** 2:
                yield additive, f"{additive} is at zero"


def _of_bounds(estimate: Estimate) -> Iterator[tuple[str, str]]:
    model, values = estimate.model, estimate.parameters
    thetas = bare_statistics(model).thetas
    # A K of the user's own is more likely a rate than Weibull's shape.
    builtin = set(_POSITIVE_NUMBERS).intersection(builtin_parameters(model.route, model.structure, model.forms))
    numbers = ("POP_POWER", "POP_TIME_VARYING", *(f"POP_{name}" for name in builtin))
    factors = {name: x for name, x in values.items() if without_output(name) in numbers}
    for effect in (effect for effect in covariate_effects(model) if effect.form in CATEGORICAL):
        stem = f"{stem_of(effect)}_"
        factors |= {name: x + (effect.form == "CAT") for name, x in values.items() if name.startswith(stem)}
    for name, factor in factors.items():
        if not 1 / _FAR < factor < _FAR:
            yield name, f"{name} has {'vanished' if factor < 1 else 'run away'}"
    for name in sorted(thetas.keys() & values.keys()):
        if (bound := bound_reached(thetas[name], values[name])) is not None:
            yield name, f"{name} is at its bound of {bound:g}"


def bound_reached(theta: Theta, value: float) -> float | None:
    """The bound within a thousandth of the range, or of its own size where the range has no end."""
    width = theta.upper - theta.lower
    for bound in filter(isfinite, (theta.lower, theta.upper)):
        # A bound of 0 beside a generous upper one says nothing of the parameter's size.
        size = min(abs(bound), width) if bound else width if width <= 1 else 0.0
        if abs(value - bound) <= size / _FAR:
            return bound
    return None


def _named(unit: str, parameters: Mapping[str, Builtin[Any]] = OF_DRUG) -> str:
    """A pattern for those of the catalogue's parameters that have this unit."""
    return "|".join(name for name, parameter in parameters.items() if parameter.unit == unit)


def _of_proportions(estimate: Estimate) -> Iterator[tuple[str, str]]:
    """The built-in parameters, each against one of the same unit."""
    model = estimate.model
    rewritten = {p.name for p in declared_in(model).parameters if p.formula}
    typical = {n[4:]: x for n, x in estimate.parameters.items() if n.startswith("POP_") and n[4:] not in rewritten}
    entry = ELIMINATIONS.get(model.structure.elimination)
    linear = entry and any(parameter.name == "CL" for parameter in entry.parameters)
    clearance = typical.get("CL", 0.0) + typical.get("CLMM", 0.0) if linear else 0.0
    extension = model.structure.extension
    level = None if 1 in response_outputs(extension, model.definitions) else estimate.levels.get(1)
    # What each is compared with, and how many times smaller or larger it may be
    rules = {
        rf"VP\d|{_named('volume')}": ("VC", typical.get("VC"), _FAR, _FAR),
        r"QP\d": ("the clearance", typical.get("CL") if "CLMM" not in typical else None, _FAR, _FAR),
        _named("clearance"): ("the whole clearance", clearance, _FAR, inf),
        r"VPM\d": ("VM", typical.get("VM"), _FAR, _FAR),
        r"QPM\d": ("CLM", typical.get("CLM"), _FAR, _FAR),
        "MDT": ("MAT", typical.get("MAT"), _FAR, _FAR),
        _named("time"): ("VC/CL", clearance and typical.get("VC", 0.0) / clearance, 100 * _FAR, _FAR),
    }
    if extension.tmdd:  # a tight binding lies far below the drug's levels
        rules["KM|KDC"] = "the concentrations", level, _FAR**2, _FAR
    else:  # those of the drug are in AMT's unit per litre
        rules[_named("concentration")] = "the concentrations", level and level / model.data.scale, 10 * _FAR, _FAR
    if extension.response:
        rules[_named("concentration", OF_RESPONSE)] = "the concentrations", level, 10 * _FAR, _FAR
    for pattern, (other, size, smaller, larger) in rules.items():
        for name in typical:
            if size and not 1 / smaller < typical[name] / size < larger and re.fullmatch(pattern, name):
                fate = "vanished" if typical[name] < size else "run away"
                yield f"POP_{name}", f"POP_{name} has {fate} beside {other}"
