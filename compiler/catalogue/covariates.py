"""The effects of COVARIATE, each as a factor on the parameter."""

from collections.abc import Iterable
from functools import reduce
from operator import mul

from mflc.compiler.catalogue.entries import CovariateForm
from mflc.grammar.formula import Formula, Number, apply


def _product(factors: Iterable[Formula]) -> Formula:
    return reduce(mul, factors, Number(1))


EFFECTS = {
    "LIN": CovariateForm("linear", lambda c, theta: 1 + theta("", *c.slopes, scale=c.scale) * (c.x - c.centre)),
    "PIECE_LIN": CovariateForm(
        "piecewise linear",
        lambda c, theta: (
            1
            + theta("_1", upper=c.slopes[1], scale=c.scale) * apply("MIN", c.x - c.centre, 0)
            + theta("_2", lower=c.slopes[0], scale=c.scale) * apply("MAX", c.x - c.centre, 0)
        ),
    ),
    "EXP": CovariateForm("exponential", lambda c, theta: apply("EXP", theta(scale=c.scale) * (c.x - c.centre))),
    "POW": CovariateForm("power", lambda c, theta: (c.x / c.centre) ** theta(), positive=True),
    "CAT": CovariateForm(
        "by category",
        lambda c, theta: _product(1 + theta(f"_{level}", lower=-1.0) * present for level, present in c.levels),
        categorical=True,
        wildcard=False,
    ),
    "CAT2": CovariateForm(
        "by category",
        lambda c, theta: _product(theta(f"_{level}", lower=0.0, neutral=1.0) ** present for level, present in c.levels),
        categorical=True,
        wildcard=False,
    ),
}
