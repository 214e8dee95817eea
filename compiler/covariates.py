"""Covariate effects and allometry, as factors on a parameter."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import inf

from mflc.compiler.catalogue import EFFECTS, unit_of
from mflc.compiler.catalogue.entries import Column
from mflc.compiler.model import CovariateEffect, Form, Model, Theta
from mflc.grammar.formula import Formula, Name, Number, Text, apply

CATEGORICAL = tuple(name for name, entry in EFFECTS.items() if entry.categorical)
COVARIATE_VALUE, REFERENCE_VALUE = "X", "M"  # in the formula of a covariate form

Level = float | str


@dataclass(frozen=True, slots=True)
class Covariate:
    """What a model takes from the data about one column."""

    reference: Level = 1.0  # the centre, or the reference level
    low: float = -inf
    high: float = inf
    levels: tuple[Level, ...] = ()


@dataclass(frozen=True, slots=True)
class Coefficient:
    """A theta that a built-in feature brings, with the value at which that feature has no effect."""

    theta: Theta
    neutral: float
    scale: float = 1.0  # a change that matters


def allometric_exponent(
    name: str, model: Model, values: Mapping[str, Formula], effects: list[CovariateEffect]
) -> float | None:
    assert model.allometry
    column, typical = model.allometry[0], values[name]
    inherited = any(_size_exponent(other, model) for other in typical.names() if other in values)
    if inherited or column in typical.names() or any(e.covariate == column for e in effects):
        return None
    return _size_exponent(name, model)


def _size_exponent(name: str, model: Model) -> float | None:
    return {"clearance": 0.75, "volume": 1.0}.get(unit_of(name, model.structure))


def effect_theta(effect: CovariateEffect, name: str) -> str:
    """What a covariate form's theta is called in one effect, such as POP_CLPMA_HILL."""
    return f"{stem_of(effect)}_{name}"


def stem_of(effect: CovariateEffect) -> str:
    return f"POP_{effect.parameter}{effect.covariate}"


def factor_of(
    effect: CovariateEffect, model: Model, covariate: Covariate, coefficients: dict[str, Coefficient]
) -> Formula:
    """Its thetas are added to `coefficients`."""
    form = model.form("COVARIATE", effect.form)
    return _own_effect(effect, form, covariate, coefficients) if form else _effect(effect, covariate, coefficients)


def _own_effect(
    effect: CovariateEffect, form: Form, covariate: Covariate, coefficients: dict[str, Coefficient]
) -> Formula:
    assert form.formula
    starts = {setting.name: setting.value or 0.0 for setting in form.settings}
    meanings = {COVARIATE_VALUE: Name(effect.covariate), REFERENCE_VALUE: Number(float(covariate.reference))}
    for theta in form.definitions.thetas:
        name, start = effect_theta(effect, theta.name), starts.get(theta.name, 0.0)
        coefficients[name] = Coefficient(Theta(name, theta.lower, theta.upper), start, abs(start) or 1.0)
        meanings[theta.name] = Name(name)
    return form.formula.substitute(meanings)


def _effect(effect: CovariateEffect, covariate: Covariate, coefficients: dict[str, Coefficient]) -> Formula:
    def theta(
        suffix: str = "", lower: float = -inf, upper: float = inf, neutral: float = 0.0, scale: float = 1.0
    ) -> Formula:
        name = stem_of(effect) + suffix
        coefficients[name] = Coefficient(Theta(name, lower, upper), neutral, scale)
        return Name(name)

    entry, x = EFFECTS[effect.form], Name(effect.covariate)
    centre = 0.0 if entry.categorical else float(covariate.reference)
    below, above = centre - covariate.low, covariate.high - centre
    slopes = -1 / above if 0 < above < inf else -inf, 1 / below if 0 < below < inf else inf
    scale = 1 / max(below, above) if 0 < max(below, above) < inf else 1.0
    others = (level for level in covariate.levels if level != covariate.reference)
    levels = [
        (level_label(level), apply("==", x, Text(level) if isinstance(level, str) else level)) for level in others
    ]
    return entry.factor(Column(x, Number(centre), slopes, scale, levels), theta)


def level_label(level: Level) -> str:
    """A category as part of a parameter's name."""
    text = level if isinstance(level, str) else str(Number(level)).replace("-", "M")
    return re.sub(r"[^A-Z0-9]", "_", text.upper())
