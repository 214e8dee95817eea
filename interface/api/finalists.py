"""Computes the marginal likelihoods of a run's best models."""

from functools import partial

from mflc.api.arguments import wrong
from mflc.api.session import Resources
from mflc.grammar.arguments import refuse
from mflc.results.finalists import METHODS, Finalists
from mflc.results.fits import Run
from mflc.runtime.sampling.likelihood import likelihood, refitted


def check_finalists(run: Run, count: int, method: str, workers: int | None) -> Finalists:
    if method not in METHODS:
        wrong("method", f"one of {', '.join(METHODS)}", method)
    if run.study is None:
        refuse("no-data", "a search by an outside estimator has no data", None)
    if not (fits := tuple(fit for fit in run.ranking if fit.has_evidence)[:count]):
        refuse("fit-failed", "no candidate could be fitted", None)
    work = refitted if method == "saem" else partial(likelihood, method=method)
    with Resources.of(workers).working(run.study) as pool:
        futures = [pool.pool.submit(partial(work, fit.estimate)) for fit in fits]
        return Finalists(fits, tuple(future.result() for future in futures))
