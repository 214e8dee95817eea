"""Words that the terminal, the results and the report share."""

import math
from collections.abc import Iterable

from mflc.compiler.statistics import is_variance, random_effects, variance_name
from mflc.results.fits import Fit


def listed(items: Iterable[str]) -> str:
    *first, last = list(items) or [""]
    return f"{', '.join(first)} and {last}" if first else last


def sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def readings(fit: Fit) -> dict[str, str]:
    """Variances as a modeller reads them."""
    values = fit.parameters
    notes = {name: f"SD {math.sqrt(x):.3g}" for name, x in values.items() if is_variance(name) and x >= 0}
    for level, effects in random_effects(fit.model).items():
        for eta in effects.etas:
            name = variance_name(level, eta.parameter, eta.parameter)
            if eta.form == "EXP" and eta.transform == "NONE" and 0 <= values.get(name, -1) < 50:
                notes[name] = f"CV {100 * math.sqrt(math.expm1(values[name])):.1f}%"
        for first, second in effects.covariances:
            product = math.prod(values.get(variance_name(level, p, p), 0) for p in (first, second))
            if (name := variance_name(level, first, second)) in values:
                notes[name] = f"correlation {values[name] / math.sqrt(product):.2f}" if product > 0 else ""
    return {name: ", ".join(filter(None, (notes.get(name), "fixed" * (name in fit.estimate.fixed)))) for name in values}
