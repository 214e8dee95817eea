"""Models of the conditional weighted residuals: CWRES = θ + η + ε, where an extension shapes the variance of ε."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import chdtrc, logsumexp

from mflc.runtime.arrays import Floats
from mflc.runtime.data.study import Study
from mflc.runtime.evaluation.residuals import residuals
from mflc.runtime.fitting.outputs import output_column
from mflc.runtime.fitting.result import Estimate

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(31)


class Residuals:
    def __init__(self, estimate: Estimate, study: Study, dvid: int = 1) -> None:
        table, design = residuals(estimate, study), study.design
        usable = (np.isfinite(table["CWRES"]) & (table["IPRED"] > 0)).to_numpy()
        usable = usable & (output_column(estimate.model, study)[design.scored] == dvid)
        self.values, self.times = table["CWRES"].to_numpy()[usable], table["TAD"].to_numpy()[usable]
        predictions = table["IPRED"].to_numpy()[usable]
        self.levels = np.log(predictions / np.median(predictions))
        self.subject = np.unique(design.subject[design.scored][usable], return_inverse=True)[1]
        self.base = self._fit(None)

    def test(self, extension: str | float) -> tuple[float, float]:
        """The drop in OFV and its p value. The extension is POWER, COMBINED, IIV, or the time of a change."""
        drop = max(self.base - self._fit(extension), 0.0)
        return drop, float(chdtrc(1, drop))

    def _fit(self, extension: str | float | None) -> float:
        start = [0.0, 0.1, 0.0, {"COMBINED": -3.0, "IIV": 0.3}.get(str(extension), 0.0)]
        bounds = [(-5, 5), (0, 5), (-15, 5), (-40, 15) if extension == "COMBINED" else (-5, 5)]
        return float(minimize(self._ofv, start, (extension,), "L-BFGS-B", bounds=bounds).fun)

    def _ofv(self, x: Floats, extension: str | float | None) -> float:
        """Exact in η, and by quadrature in the eta on the error."""
        mean, spread, log_variance, size = x
        shape = np.zeros(len(self.values))
        if extension == "POWER":
            shape = 2 * size * self.levels
        elif extension == "COMBINED":
            shape = np.logaddexp(0, size - 2 * self.levels)
        elif isinstance(extension, float):
            shape = 2 * size * (self.times < extension)
        logs, errors = np.clip(log_variance + shape, -200, 200), self.values - mean
        weights = np.exp(-logs)
        count, total, w, we, wee = (
            np.bincount(self.subject, terms)[:, None]
            for terms in (None, logs, weights, weights * errors, weights * errors**2)
        )
        nodes, masses = (_NODES, _WEIGHTS / _WEIGHTS.sum()) if extension == "IIV" else (np.zeros(1), np.ones(1))
        precision = np.exp(-2 * size * nodes)
        inflation = 1 + spread**2 * w * precision
        ofvs = (
            total
            + count * 2 * size * nodes
            + np.log(inflation)
            + wee * precision
            - (spread * we * precision) ** 2 / inflation
        )
        return float(-2 * np.sum(logsumexp(-ofvs / 2, axis=1, b=masses)))
