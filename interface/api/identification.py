"""Which parameters, and which combinations of them, the data determine."""

from __future__ import annotations

import os

from mflc.api.refitting import refitting
from mflc.api.session import Resources
from mflc.compiler.families import BASELINE
from mflc.grammar.arguments import refuse
from mflc.inputs.arguments import checking
from mflc.inputs.defaults import FEWEST, GENERATIONS, MOST, PARTICLES, SEED
from mflc.inputs.loading import Data, Spec
from mflc.results.fits import Fit, Run
from mflc.results.identification import Identification
from mflc.runtime.evaluation.precision import check_level
from mflc.runtime.identifiability.analysis import analyse
from mflc.runtime.search import Progress


@checking
def identify(
    source: Spec | Fit | Run,
    data: Data | None = None,
    *,
    route: str | None = None,
    level: float = 0.95,
    particles: int = PARTICLES,
    generations: int = GENERATIONS,
    seed: int = SEED,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Identification:
    """Look for rival optima with a swarm, and profile each parameter. `source` is a spec, a fit, a run or a folder."""
    check_level(level)
    if not (FEWEST <= particles <= MOST and generations <= MOST):
        refuse("bad-argument", f"the swarm needs {FEWEST} to {MOST:,} particles and 1 to {MOST:,} generations", None)
    swarm = {"particles": particles, "generations": generations, "seed": seed}
    with refitting(Identification, source, data, route, Resources.of(workers, scheduler, progress, out)) as session:
        model = session.fit.estimate.model
        if model.sequential and model.structure.extension.response != BASELINE:
            refuse("unsupported", "a sequential fit is no optimum of one likelihood", None, "fit the response jointly")
        if model.estimation == "SAEM":
            session.warn("approximate-profiles", "the profiles are of the conditional approximation, and not sampled")
        records = analyse(model, session.map, level, **swarm)
        if records[0]["status"] == "failed":
            refuse("fit-failed", records[0]["reason"], None)
        return session.finish(Identification, {"level": float(level), **swarm}, records)
