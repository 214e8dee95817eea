"""Stepwise covariate modelling: forward by the likelihood ratio test, then backward at a stricter level."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from math import isfinite

from mflc.compiler.model import CovariateEffect, Model
from mflc.runtime.ranking import AS_WELL, LikelihoodRatio, likelihood_ratio
from mflc.runtime.search import Routine
from mflc.runtime.soundness import is_sound
from mflc.runtime.steps.path import SAME_OFV
from mflc.runtime.steps.visit import Visit


def scm(visit: Visit, *, adaptive: bool = False) -> Routine[None]:
    yield from scm_forward(visit, adaptive=adaptive)
    yield from backward(visit)


def scm_forward(visit: Visit, *, adaptive: bool = False) -> Routine[None]:
    offered = yield from offer(visit)
    aside = yield from forward(visit, offered, adaptive=adaptive)
    yield from forward(visit, aside, adaptive=True)
    while (yield from _in_pairs(visit, offered)):
        yield from forward(visit, _lacking(visit.incumbent, offered), adaptive=adaptive)


def offer(visit: Visit) -> Routine[list[CovariateEffect]]:
    """The effects that may enter. A pair has one chance, so that revisits do not let more noise in."""
    model, tested = visit.incumbent, visit.path.tested
    if not isfinite(visit.path[model].ofv):
        return []
    held = set(map(_pair, model.covariates))
    untested = [effect for effect in visit.choices.effects(model, optional=True) if _pair(effect) not in tested]
    tested.update(held, map(_pair, untested))
    for pair in sorted(held):  # a user's start model may hold it in a form other than those offered
        given = visit.incumbent
        others = (visit.choices.with_effects(given, (*given.covariates, e)) for e in untested if _pair(e) == pair)
        yield from visit.compare(others, f"forms of {pair[1]} on {pair[0]}")
    return _lacking(model, untested)


def _pair(effect: CovariateEffect) -> tuple[str, str]:
    return effect.parameter, effect.covariate


def _said(effect: CovariateEffect, test: LikelihoodRatio) -> str:
    result = f"OFV {-test.drop:+.2f}, {abs(test.df)} df, p = {test.p:.2g}" if isfinite(test.drop) else "the fit failed"
    return f"{effect.covariate} on {effect.parameter} ({result})"


def forward(visit: Visit, effects: Sequence[CovariateEffect], *, adaptive: bool) -> Routine[list[CovariateEffect]]:
    """Returns what adaptive scope reduction has set aside."""
    path, alpha, aside = visit.path, visit.options.p_forward, list[CovariateEffect]()
    while effects:
        parent = visit.incumbent
        larger = {visit.choices.with_effects(parent, (*parent.covariates, effect)): effect for effect in effects}
        models = yield from visit.screen(larger, parent)
        if not models:
            break
        best, passed_over = yield from _most_significant(visit, models, alpha)
        tests = {model: likelihood_ratio(path[parent], path[model]) for model in models}
        notes = "".join(f"; passed over {_said(larger[m], tests[m])}, as {why}" for m, why in passed_over.items())
        if worse := sum(-float("inf") < t.drop < -10 * SAME_OFV and path.is_final(m) for m, t in tests.items()):
            notes += f"; the optimiser left {worse} above their parent"
        if best is None:
            nearest = min(models, key=lambda model: (model in passed_over, tests[model].p))
            said = _said(larger[nearest], tests[nearest])
            visit.adopt(parent, f"none of {len(models)} effects enters at {alpha:g}; the nearest is {said}{notes}")
            break
        visit.adopt(best, f"{_said(larger[best], tests[best])} is the most significant of {len(models)} effects{notes}")
        effects = [larger[model] for model in models if _pair(larger[model]) != _pair(larger[best])]
        if adaptive:
            hopeful = {_pair(larger[model]) for model in models if tests[model].p < alpha}
            aside += [effect for effect in effects if _pair(effect) not in hopeful]
            effects = [effect for effect in effects if _pair(effect) in hopeful]
    return aside


def _lacking(model: Model, effects: Sequence[CovariateEffect]) -> list[CovariateEffect]:
    held = set(map(_pair, model.covariates))
    return [effect for effect in effects if _pair(effect) not in held]


def _in_pairs(visit: Visit, effects: Sequence[CovariateEffect]) -> Routine[bool]:
    """A covariate that moves two parameters together looks like a covariance of their etas, and hides behind it."""
    parent, alpha = visit.incumbent, visit.options.p_backward
    larger = {
        visit.choices.with_effects(parent, (*parent.covariates, a, b)): (a, b)
        for a, b in combinations(sorted(_lacking(parent, effects)), 2)
        if (a.parameter, b.parameter) in parent.iiv.covariances and replace(a, parameter=b.parameter) == b
    }
    best, _ = yield from _most_significant(visit, (yield from visit.screen(larger, parent)), alpha)
    if best:
        (first, second), test = larger[best], likelihood_ratio(visit.path[parent], visit.path[best])
        both = replace(first, parameter=f"{first.parameter} and {second.parameter}")
        visit.adopt(best, f"{_said(both, test)} is significant at {alpha:g}, though neither effect is alone")
    return best is not None


def _most_significant(
    visit: Visit, models: Sequence[Model], alpha: float
) -> Routine[tuple[Model | None, Mapping[Model, str]]]:
    """Only a confirmed fit enters. Also returns the significant ones that may not, with the reason."""
    path, parent, refused = visit.path, visit.path[visit.incumbent], dict[Model, str]()

    def order(model: Model) -> tuple[float, float]:
        test = likelihood_ratio(parent, path[model])
        return (test.p if test.df > 0 else 1.0), -test.drop

    def is_worse(model: Model) -> bool:
        return order(model)[1] > 10 * SAME_OFV and isfinite(path[model].ofv)

    yield from visit.deepen(filter(is_worse, models))
    while left := sorted((model for model in models if model not in refused), key=order):
        best = left[0]
        if not path.is_final(best) and order(best)[0] < 3 * alpha:
            yield from visit.deepen(model for model in left[:2] if order(model)[0] < 3 * alpha)
        elif order(best)[0] >= alpha:
            break
        elif objection := visit.objection(best):
            refused[best] = objection
        elif (flaw := is_sound(path[best]).reason) and left[1:] and order(left[1])[1] < order(best)[1] + AS_WELL:
            if visit.options.strictness is not None or not is_sound(path[left[1]]) or order(left[1])[0] >= alpha:
                return best, refused
            refused[best] = flaw
        else:
            return best, refused
    return None, refused


def backward(visit: Visit) -> Routine[None]:
    path, choices, alpha = visit.path, visit.choices, visit.options.p_backward
    while isfinite(path[full := visit.incumbent].ofv):
        optional = choices.effects(full, optional=True, varying=choices.present(full))
        smaller = {
            choices.with_effects(full, (other for other in full.covariates if other != effect)): effect
            for effect in full.covariates
            if effect in optional
        }
        # Each is fitted from the full model, which may have found an optimum that makes any effect look real.
        models = yield from visit.screen(smaller, full, again=True)
        yield from visit.deepen(models)
        tests = {
            m: likelihood_ratio(path[m], path[full])
            for m in models
            if visit.passes(m) or (isfinite(path[m].ofv) and visit.options.strictness is None)
        }
        if not tests:
            return
        weakest = max(tests, key=lambda model: (tests[model].p, -tests[model].drop))
        said = _said(smaller[weakest], tests[weakest])
        if tests[weakest].p < alpha:
            visit.adopt(full, f"every effect stays at {alpha:g}; the weakest is {said}")
            return
        visit.adopt(weakest, f"{said} is not significant at {alpha:g}")
