"""How fits are compared: criteria, the likelihood ratio test, soundness, and the order that they give."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf, isfinite, log, sqrt
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from mflc.compiler.effects import members_of
from mflc.compiler.features import Feature, settle
from mflc.compiler.model import Model, RandomEffects, Theta
from mflc.compiler.outputs import of_output, response_outputs, without_output
from mflc.compiler.statistics import (
    CATEGORICAL,
    ERROR_THETAS,
    bare_statistics,
    covariate_effects,
    declared_in,
    individual_parameters,
    random_effects,
    variance_name,
)
from mflc.grammar.arguments import refuse
from mflc.runtime.fitting.result import Estimate

CRITERIA = ("OFV", "AIC", "BIC", "BIC_FIXED", "BIC_RANDOM", "BIC_IIV", "MBIC")
AS_WELL = 1.0  # a sound fit that scores no more than this above an unsound one fits as well, and comes first

_FAR = 1e3  # a ratio of like quantities beyond this has run away
_NO_VARIANCE, _ENDLESS_VARIANCE = 1e-4, 25.0  # of an eta without units: a CV of 1%, and a factor of 150 for one SD
_NO_ERROR = 1e-5  # as a share of the squared prediction, or of the proportional variance at a typical sample
_SINGULAR = 0.005  # the least eigenvalue of a correlation matrix; of a pair it is 1 - |r|

Expected = float | str  # a count, or a share of the options such as "50%"

_flaws: WeakKeyDictionary[Estimate, tuple[tuple[str, str], ...]] = WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class Verdict:
    """True unless there is a reason against."""

    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None


class LikelihoodRatio(NamedTuple):
    drop: float
    df: int
    p: float


def estimated(estimate: Estimate) -> frozenset[str]:
    return frozenset(estimate.parameters) - estimate.fixed


def score(estimate: Estimate, criterion: str, penalty: float = 0) -> float:
    """On the scale of the untransformed DV, plus `penalty`. MBIC is BIC with that of `mbic_penalty`."""
    if (criterion := criterion.upper()) not in CRITERIA:
        raise ValueError(f"the criterion must be one of {', '.join(CRITERIA)}, not {criterion}")
    if not isfinite(estimate.ofv):
        return inf
    free, subjects, observations = estimated(estimate), log(estimate.n_subjects), log(estimate.n_observations)
    mixed = len(free & estimate.random_class) * subjects + len(free - estimate.random_class) * observations
    costs = {
        "OFV": 0.0,
        "AIC": 2.0 * len(free),
        "BIC": mixed,
        "MBIC": mixed,
        "BIC_FIXED": len(free) * observations,
        "BIC_RANDOM": len(free) * subjects,
        "BIC_IIV": sum(name.startswith("IIV_") for name in free) * subjects,
    }
    return estimate.ofv + estimate.jacobian + costs[criterion] + penalty


def mixed_bic(estimate: Estimate) -> float:
    """OFV + k_random log(subjects) + k_fixed log(observations)."""
    return score(estimate, "BIC")


def standing(estimate: Estimate, criterion: str = "BIC", penalty: float = 0) -> tuple[bool, bool, float]:
    """A sort key, best first: converged fits, then the others, then failures. An unsound fit pays AS_WELL."""
    handicap = 0.0 if is_sound(estimate) else AS_WELL
    return not isfinite(estimate.ofv), not estimate.converged, score(estimate, criterion, penalty) + handicap


def likelihood_ratio(parent: Estimate, child: Estimate) -> LikelihoodRatio:
    """The drop and df are negative where the child is the smaller model; p always tests the larger against it.

    Between models of one size, and beside a failed fit, p is 0 if the child is the better and otherwise 1.
    """
    from scipy.special import chdtrc

    before, after = score(parent, "OFV"), score(child, "OFV")
    drop = 0.0 if before == after else before - after
    df = len(estimated(child)) - len(estimated(parent)) if isfinite(before + after) else 0
    if df == 0:
        return LikelihoodRatio(drop, 0, float(drop <= 0))
    return LikelihoodRatio(drop, df, float(chdtrc(abs(df), max(drop if df > 0 else -drop, 0.0))))


def mbic_penalty(
    model: Model, features: Sequence[Feature], step: str = "STRUCTURE", e_p: Expected = 1, e_q: Expected = 1
) -> float:
    """2 kp log(p/Ep) + 2 kq log(q/Eq) in the space of these features, for the step STRUCTURE, IIV or IOV.

    An automatic symbol stands for the same parameters in every candidate: @IIV for all that the space lets vary.
    """
    if step == "STRUCTURE":
        return _multiplicity(*_structural_counts(model, features), e_p)
    etas, pairs = _random_effect_counts(model, features, step)
    return _multiplicity(*etas, e_p) + _multiplicity(*pairs, e_q)


def _multiplicity(taken: int, offered: int, expected: Expected) -> float:
    count = float(expected[:-1]) / 100 * offered if isinstance(expected, str) else expected
    if offered and not 0 < count <= offered:
        message = f"mBIC expects {count:g} of the {offered} options that the space offers"
        refuse("bad-argument", message, None, f"expect more than 0 and at most {offered}")
    return 2 * taken * log(offered / count) if taken else 0.0


def _structural_counts(model: Model, features: Sequence[Feature]) -> tuple[int, int]:
    def options(category: str) -> set[str]:
        found = {f.arguments for f in features if f.category == category and f.arguments[-1] != "MET"}
        return {arguments[0] for arguments in found} if len(found) > 1 else set()

    structure, transits, peripherals = model.structure, options("TRANSITS") - {"0"}, options("PERIPHERALS")
    counts = [
        (int(own == larger), 1)
        for category, own, larger in (
            ("ABSORPTION", structure.absorption, "SEQ-ZO-FO"),
            ("ELIMINATION", structure.elimination, "MIX-FO-MM"),
            ("LAGTIME", "ON" if structure.lag else "OFF", "ON"),
        )
        if larger in options(category)
    ]
    counts += [(int(structure.transits != 0), len(transits))] if transits else []  # with or without a depot
    of_metabolite = [int(f.arguments[0]) for f in features if f.category == "PERIPHERALS" and "MET" in f.arguments]
    if len(of_metabolite) > 1:
        counts.append((structure.extension.peripherals, max(of_metabolite)))
    counts += [(structure.peripherals, max(map(int, peripherals)))] if peripherals else []
    return sum(taken for taken, _ in counts), sum(offered for _, offered in counts)


def _random_effect_counts(
    model: Model, features: Sequence[Feature], level: str
) -> tuple[tuple[int, int], tuple[int, int]]:
    """How many optional etas the model has and the space offers, and the same of covariances."""
    present, effects = individual_parameters(model), random_effects(model)[level]

    def atoms(category: str, varying: set[str]) -> tuple[Feature, ...]:
        return settle(
            replace(f, arguments=(name, *f.arguments[1:]))
            for f in features
            if f.category == category
            for name in members_of(f.arguments[0], model, present, varying)
        )

    varying = {eta.parameter for eta in model.iiv.etas}
    etas = atoms(level, varying)
    optional = {f.arguments for f in etas if f.optional}
    possible = {f.arguments[0] for f in etas} | {eta.parameter for eta in effects.etas}
    pairs: dict[bool, set[tuple[str, str]]] = {True: set(), False: set()}
    for f in (f for f in features if f.category == "COVARIANCE" and f.arguments[0] == level):
        names = possible & {p for name in f.arguments[1:] for p in members_of(name, model, present, varying | possible)}
        pairs[f.optional].update((a, b) for a in names for b in names if a < b)
    open_pairs = pairs[True] - pairs[False]
    return (
        (sum((eta.parameter, eta.form) in optional for eta in effects.etas), len(optional)),
        (len(open_pairs.intersection(effects.covariances)), len(open_pairs)),
    )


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
    factors = {
        n: x for n, x in values.items() if without_output(n) in ("POP_POWER", "POP_TIME_VARYING", "POP_N", "POP_K")
    }
    for effect in (effect for effect in covariate_effects(model) if effect.form in CATEGORICAL):
        stem = f"POP_{effect.parameter}{effect.covariate}_"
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


def _of_proportions(estimate: Estimate) -> Iterator[tuple[str, str]]:
    """The built-in parameters, each against one of the same unit."""
    model = estimate.model
    rewritten = {p.name for p in declared_in(model).parameters if p.formula}
    typical = {n[4:]: x for n, x in estimate.parameters.items() if n.startswith("POP_") and n[4:] not in rewritten}
    linear = model.structure.elimination in ("FO", "MIX-FO-MM")
    clearance = typical.get("CL", 0.0) + typical.get("CLMM", 0.0) if linear else 0.0
    extension = model.structure.extension
    level = None if 1 in response_outputs(extension, model.definitions) else estimate.levels.get(1)
    # What each is compared with, and how many times smaller or larger it may be
    rules = {
        r"VP\d": ("VC", typical.get("VC"), _FAR, _FAR),
        r"QP\d": ("the clearance", typical.get("CL") if "CLMM" not in typical else None, _FAR, _FAR),
        "CL|CLMM": ("the whole clearance", clearance, _FAR, inf),
        r"VPM\d": ("VM", typical.get("VM"), _FAR, _FAR),
        r"QPM\d": ("CLM", typical.get("CLM"), _FAR, _FAR),
        "MDT": ("MAT", typical.get("MAT"), _FAR, _FAR),
        "MAT|MDT|LAMBDA": ("VC/CL", clearance and typical.get("VC", 0.0) / clearance, 100 * _FAR, _FAR),
    }
    if extension.tmdd:  # a tight binding lies far below the drug's levels
        rules["KM|KDC"] = "the concentrations", level, _FAR**2, _FAR
    else:  # this KM is in AMT's unit per litre
        rules["KM"] = "the concentrations", level and level / model.data.scale, 10 * _FAR, _FAR
    if extension.response:
        rules["EC_50"] = "the concentrations", level, 10 * _FAR, _FAR
    for pattern, (other, size, smaller, larger) in rules.items():
        for name in (name for name in typical if re.fullmatch(pattern, name)):
            if size and not 1 / smaller < typical[name] / size < larger:
                yield (
                    f"POP_{name}",
                    f"POP_{name} has {'vanished' if typical[name] < size else 'run away'} beside {other}",
                )
