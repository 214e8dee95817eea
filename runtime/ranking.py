"""How fits are compared: criteria, the likelihood ratio test, and the order that they give."""

from collections.abc import Sequence
from math import erfc, exp, inf, isfinite, lgamma, log, sqrt
from typing import NamedTuple

from mflc.compiler.effects import covarying, pairs_in, resolved
from mflc.compiler.features import Feature
from mflc.compiler.model import Model
from mflc.compiler.statistics import individual_parameters, random_effects
from mflc.grammar.arguments import refuse
from mflc.runtime.fitting.result import Estimate, estimated
from mflc.runtime.soundness import is_sound

CRITERIA = ("OFV", "AIC", "BIC", "BIC_FIXED", "BIC_RANDOM", "BIC_IIV", "MBIC")
AS_WELL = 1.0  # a sound fit that scores no more than this above an unsound one fits as well, and comes first


Expected = float | str  # a count, or a share of the options such as "50%"


class LikelihoodRatio(NamedTuple):
    drop: float
    df: int
    p: float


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
    before, after = score(parent, "OFV"), score(child, "OFV")
    drop = 0.0 if before == after else before - after
    df = len(estimated(child)) - len(estimated(parent)) if isfinite(before + after) else 0
    if df == 0:
        return LikelihoodRatio(drop, 0, float(drop <= 0))
    return LikelihoodRatio(drop, df, _chi_squared_tail(abs(df), drop if df > 0 else -drop))


def _chi_squared_tail(df: int, x: float) -> float:
    """The finite series for whole degrees of freedom. Importing SciPy's would add a seventh to a small search."""
    if (half := x / 2) <= 0:
        return 1.0
    powers = (df / 2 - k for k in range(1, df // 2 + 1))
    return min(df % 2 * erfc(sqrt(half)) + sum(exp(a * log(half) - half - lgamma(a + 1)) for a in powers), 1.0)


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
    varying = {eta.parameter for eta in model.iiv.etas}
    etas = resolved(features, level, model, present, varying)
    optional = {f.arguments for f in etas if f.optional}
    possible = {f.arguments[0] for f in etas} | {eta.parameter for eta in effects.etas}

    def pairs(optional: bool) -> set[tuple[str, str]]:
        stated = (f for f in features if f.optional == optional)
        return pairs_in(possible & group for group in covarying(stated, level, model, present, varying | possible))

    open_pairs = pairs(optional=True) - pairs(optional=False)
    return (
        (sum((eta.parameter, eta.form) in optional for eta in effects.etas), len(optional)),
        (len(open_pairs.intersection(effects.covariances)), len(open_pairs)),
    )
