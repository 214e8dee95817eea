"""A fit's parameters as tables: standard errors, confidence intervals and correlations."""

import math
from collections.abc import Mapping
from statistics import NormalDist

import numpy as np
import pandas as pd

from mflc.grammar.arguments import refuse
from mflc.runtime.evaluation.uncertainty import Method, Uncertainty
from mflc.runtime.fitting.result import Estimate

_COLUMNS = ("parameter", "estimate", "fixed", "se", "rse", "lower", "upper", "shrinkage")


def parameter_table(
    estimate: Estimate, uncertainty: Uncertainty, shrinkage: Mapping[str, float], method: Method | None, level: float
) -> pd.DataFrame:
    """RSE and shrinkage are fractions. `attrs["failure"]` says why standard errors are missing, or is None."""
    check_level(level)
    errors, relative, rows = uncertainty.standard_errors(method), uncertainty.relative_errors(method), []
    for name, value in estimate.parameters.items():
        error = errors.get(name, math.nan)
        reach = NormalDist().inv_cdf((1 + level) / 2) * error
        ends = _interval(value, reach, *uncertainty.ranges.get(name, (-math.inf, math.inf)))
        rse, shrunk = relative.get(name, math.nan), shrinkage.get(name, math.nan)
        rows.append((name, float(value), name in estimate.fixed, error, rse, *ends, shrunk))
    table = pd.DataFrame(rows, columns=_COLUMNS)
    table.attrs |= {"failure": uncertainty.failure, "method": method or uncertainty.method}
    return table


def correlations(uncertainty: Uncertainty, method: Method | None) -> pd.DataFrame:
    return pd.DataFrame(uncertainty.correlation(method), list(uncertainty.names), list(uncertainty.names))


def check_level(level: float) -> None:
    if not 0 < level < 1:
        refuse("level", "the level of an interval lies between 0 and 1, such as 0.95", None)


def _interval(value: float, reach: float, low: float, high: float) -> tuple[float, float]:
    """Symmetric on the scale where the range has no ends: the logit between two bounds, or the log from one."""
    below, above, signs = value - low, high - value, np.array([-1, 1])
    with np.errstate(all="ignore"):
        if math.isfinite(below) and math.isfinite(above):
            odds = np.exp(-signs * reach * (high - low) / below / above) * above / below
            ends = low + (high - low) / (1 + odds)
        elif math.isfinite(below):
            ends = low + below * np.exp(signs * reach / below)
        elif math.isfinite(above):
            ends = high - above * np.exp(-signs * reach / above)
        else:
            ends = value + signs * reach
    return float(ends[0]), float(ends[1])
