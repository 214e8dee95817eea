"""A run's best models, ranked again by their marginal likelihood in place of FOCE-I's approximation."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import TYPE_CHECKING, Any

import pandas as pd

from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic
from mflc.inputs.arguments import wrong
from mflc.inputs.defaults import METHODS
from mflc.results.tables import diagnostics_json, finite, frame, page
from mflc.runtime.engine import driver
from mflc.runtime.sampling.likelihood import Likelihood, likelihood, refitted
from mflc.runtime.search import Progress
from mflc.runtime.work.workers import working

if TYPE_CHECKING:
    from mflc.results.fits import Fit, Run


@dataclass(frozen=True, eq=False, repr=False)
class Finalists:
    fits: tuple[Fit, ...]  # in the run's order
    likelihoods: tuple[Likelihood, ...]

    @property
    def bics(self) -> list[float]:
        return [fit.bic - fit.ofv + found.ofv for fit, found in zip(self.fits, self.likelihoods, strict=True)]

    @property
    def swaps(self) -> list[tuple[int, int]]:
        """Pairs of places from 0, where the first had the lower BIC and now has the higher, beyond three errors."""
        bics, order = self.bics, sorted(range(len(self.fits)), key=lambda k: self.fits[k].bic)
        errors = [found.error for found in self.likelihoods]
        return [(a, b) for a, b in combinations(order, 2) if bics[a] - bics[b] > 3 * math.hypot(errors[a], errors[b])]

    @property
    def order_changed(self) -> bool:
        return bool(self.swaps)

    @property
    def summary(self) -> str:
        if not self.swaps:
            return "The order by BIC stands, within Monte Carlo error."
        bics = self.bics
        changes = (f"rank {b + 1} beats rank {a + 1} by {bics[a] - bics[b]:.2f}" for a, b in self.swaps)
        winner = " The winner is overtaken." * any(a == 0 for a, _ in self.swaps)
        return f"The order by BIC changes: {', '.join(changes)}.{winner}"

    @property
    def warnings(self) -> tuple[Diagnostic, ...]:
        found = enumerate(self.likelihoods, 1)
        own = [replace(d, message=f"rank {rank}: {d.message}") for rank, each in found for d in each.warnings]
        message = "the marginal likelihood orders the finalists otherwise"
        hint = "repeat the search with ESTIMATION(SAEM)"
        return (*own, *[Diagnostic("order-changed", message, None, hint, "warning")] * self.order_changed)

    def rows(self) -> list[dict[str, Any]]:
        bics = self.bics
        return [
            {"rank": k + 1, "description": fit.description, "ofv": fit.ofv, "bic": fit.bic}
            | {"marginal_ofv": finite(found.ofv), "error": finite(found.error), "marginal_bic": finite(bics[k])}
            | {"marginal_rank": sorted(bics).index(bics[k]) + 1}
            for k, (fit, found) in enumerate(zip(self.fits, self.likelihoods, strict=True))
        ]

    @property
    def table(self) -> pd.DataFrame:
        return frame(self.rows())

    def to_dict(self) -> dict[str, Any]:
        about = {"method": self.likelihoods[0].method, "order_changed": self.order_changed, "summary": self.summary}
        return about | {"finalists": self.rows(), "warnings": diagnostics_json(self.warnings)}

    def __repr__(self) -> str:
        return f"<{len(self.fits)} finalists. {self.summary}>"

    def _repr_html_(self) -> str:
        return page(self.summary, self.table, self.warnings)


def finalists_of(run: Run, count: int, method: str, workers: int | None) -> Finalists:
    if method not in METHODS:
        wrong("method", f"one of {', '.join(METHODS)}", method)
    if run.study is None:
        refuse("no-data", "a search by an outside estimator has no data", None)
    if not (fits := tuple(fit for fit in run.ranking if fit.has_evidence)[:count]):
        refuse("fit-failed", "no candidate could be fitted", None)
    work = refitted if method == "saem" else partial(likelihood, method=method)
    driver.load()  # once, if it has to be compiled
    with working(run.study, Progress(), workers=workers) as pool:
        futures = [pool.pool.submit(partial(work, fit.estimate)) for fit in fits]
        return Finalists(fits, tuple(future.result() for future in futures))
