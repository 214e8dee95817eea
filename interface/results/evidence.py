"""What a fit can say of itself: precision, shrinkage, residuals and predictive checks. Each is computed on request."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from math import isfinite
from typing import Any, TypeVar

import pandas as pd

from mflc.grammar.arguments import refuse
from mflc.inputs.arguments import checking, names_in
from mflc.inputs.defaults import MAX_SAMPLES, REPLICATES, SEED
from mflc.results.tables import finite
from mflc.runtime.data.study import Study
from mflc.runtime.evaluation.bins import Bins
from mflc.runtime.evaluation.curves import curves
from mflc.runtime.evaluation.precision import correlations, parameter_table
from mflc.runtime.evaluation.predictive import Vpc, npc, vpc
from mflc.runtime.evaluation.replicates import Replicates, replicate
from mflc.runtime.evaluation.residuals import individuals, residuals, shrinkage
from mflc.runtime.evaluation.uncertainty import Method, Uncertainty, uncertainty_of
from mflc.runtime.fitting.result import Estimate
from mflc.runtime.sampling.likelihood import Likelihood, likelihood
from mflc.runtime.work.sharing import helped

T = TypeVar("T")


@lru_cache(maxsize=1)  # NPDE and each check of one fit read the same draws
def _replicates(estimate: Estimate, study: Study, count: int, seed: int, max_samples: int | None) -> Replicates:
    return replicate(estimate, study, count, seed, max_samples)


class Evidence:
    """The part of `Fit` that needs the data."""

    estimate: Estimate
    study: Study | None
    workers: int | None

    def _shared(self, work: Callable[..., T], *arguments: object) -> T:
        """Work on the estimate and the study, among no more threads than the fit was given."""
        with helped(self.workers):
            return work(*self._fitted, *arguments)

    @property
    def has_evidence(self) -> bool:
        """False for a failed fit, and for that of an outside estimator."""
        return self.study is not None and isfinite(self.estimate.ofv)

    @property
    def _fitted(self) -> tuple[Estimate, Study]:
        if self.study is None:
            refuse("no-data", "a fit by an outside estimator has no data", None, "evaluate its mfl with mflc.fit")
        if not self.has_evidence:
            refuse("fit-failed", f"the model could not be fitted: {self.estimate.failure}", None)
        return self.estimate, self.study

    @property
    def uncertainty(self) -> Uncertainty:
        """The covariance matrices, `standard_errors()`, `condition_number()`, and the `failure` if any is missing."""
        return self._shared(uncertainty_of)

    @checking
    def parameter_table(self, method: Method | None = None, level: float = 0.95) -> pd.DataFrame:
        """Each estimate with its standard error, RSE, confidence interval and eta shrinkage."""
        return parameter_table(self.estimate, self.uncertainty, self.shrinkage, method, level)

    @checking
    def correlations(self, method: Method | None = None) -> pd.DataFrame:
        """Of the estimates."""
        return correlations(self.uncertainty, method)

    @cached_property
    def shrinkage(self) -> dict[str, float]:
        """On the SD scale, as fractions: each eta's under the name of its variance, and EPSILON."""
        return shrinkage(*self._fitted)

    @property
    def individuals(self) -> pd.DataFrame:
        """Each subject's parameters, etas and OFV. Under IOV there is a row for each occasion."""
        return individuals(*self._fitted)

    def curves(self, ids: Sequence[object] | None = None) -> pd.DataFrame:
        """PRED and IPRED between the samples too, for drawing individual fits."""
        return curves(*self._fitted, None if ids is None else names_in(ids))

    @cached_property
    def _residuals(self) -> pd.DataFrame:
        return self._shared(residuals)

    @checking
    def residuals(
        self, *, replicates: int = REPLICATES, seed: int = SEED, max_samples: int | None = MAX_SAMPLES
    ) -> pd.DataFrame:
        """PRED, IPRED, IWRES, CWRES and NPDE of each scored observation. `replicates=0` leaves NPDE out."""
        table = self._residuals.copy()
        table.attrs["warnings"] = ()
        if replicates:
            drawn = self._shared(_replicates, replicates, seed, max_samples)
            table["NPDE"] = pd.Series(drawn.npde, drawn.rows)[drawn.rows >= 0]
            table.attrs["warnings"] = drawn.warnings
        return table

    @checking
    def vpc(
        self,
        *,
        against: str = "TIME",
        corrected: bool = False,
        stratify: str | Sequence[str] = (),
        bins: Bins = None,
        percentiles: Sequence[float] = (5, 50, 95),
        level: float = 0.95,
        replicates: int = REPLICATES,
        seed: int = SEED,
        max_samples: int | None = MAX_SAMPLES,
    ) -> Vpc:
        """The tables of a visual predictive check, against TIME or TAD. `bins` is a number, or the edges."""
        drawn = self._shared(_replicates, replicates, seed, max_samples)
        return vpc(drawn, against, corrected, names_in(stratify), bins, percentiles, level)

    @checking
    def npc(
        self,
        *,
        stratify: str | Sequence[str] = (),
        level: float = 0.95,
        replicates: int = REPLICATES,
        seed: int = SEED,
        max_samples: int | None = MAX_SAMPLES,
    ) -> pd.DataFrame:
        """A numerical predictive check: the coverage of prediction intervals, and the median peak and trough."""
        return npc(self._shared(_replicates, replicates, seed, max_samples), names_in(stratify), level)

    @checking
    def likelihood(
        self, method: str = "importance", *, precision: float = 0.05, nodes: int | None = None, seed: int = SEED
    ) -> Likelihood:
        """The OFV at the estimates without FOCE-I's approximation, by "importance" sampling or "quadrature"."""
        return likelihood(*self._fitted, method, precision, nodes, seed)

    def evidence_json(self, *, with_errors: bool) -> dict[str, Any]:
        if not self.has_evidence:
            return {}
        result: dict[str, Any] = {"shrinkage": {name: finite(value) for name, value in self.shrinkage.items()}}
        if with_errors:
            rows = [row for row in self.parameter_table().to_dict("records") if isfinite(row["se"])]
            result |= {
                "standard_errors": {row["parameter"]: row["se"] for row in rows},
                "rse": {row["parameter"]: finite(row["rse"]) for row in rows},
                "intervals": {row["parameter"]: [finite(row["lower"]), finite(row["upper"])] for row in rows},
                "condition_number": finite(self.uncertainty.condition_number()),
                "covariance_method": self.uncertainty.method,
                "covariance_failure": self.uncertainty.failure,
                "covariance_rough": self.uncertainty.rough,
            }
        return result
