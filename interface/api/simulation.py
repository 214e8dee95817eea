"""New subjects from a model with values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mflc.api.origins import new_study, origin_of
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import in_order
from mflc.inputs.arguments import checking
from mflc.inputs.defaults import SEED
from mflc.inputs.loading import Data, Spec
from mflc.results.fits import Fit, Run
from mflc.results.simulation import Simulation
from mflc.runtime.evaluation import simulation

_MAX_ROWS, _ACCURACY = 20_000_000, 1e-7


@checking
def simulate(
    source: Spec | Fit | Run,
    data: Data | None = None,
    *,
    route: str | None = None,
    design: Data | None = None,
    dose: float | None = None,
    interval: float | None = None,
    doses: int | None = None,
    steady_state: bool = False,
    infusion: float | None = None,
    per: str | None = None,
    cmt: int | None = None,
    times: float | Sequence[float] | None = None,
    subjects: int | None = None,
    covariates: Mapping[str, float | str] | None = None,
    replicates: int = 1,
    seed: int = SEED,
    every_interval: bool = False,
) -> Simulation:
    """Draw new subjects from a spec with values, a fit, a run or a run folder.

    They follow the study's own design, the dataset `design`, or the regimen of `dose` and the options after it.
    """
    options = dict(locals())  # every argument, by name
    origin = origin_of(source, data, route)
    new = new_study(origin, options, subjects)
    model, study = origin.model, origin.study
    population = simulation.population(model, study, new)
    if replicates * len(population.samples) > _MAX_ROWS:
        refuse("simulation", f"{replicates:,} replicates of this design exceed {_MAX_ROWS:,} rows", None)
    draws = simulation.draw(population, replicates, seed, _ACCURACY, with_ipred=True)
    found = (d for d in population.binding.diagnostics if dose is None or d.code != "covariate-level")
    beyond = simulation.extrapolations(population, study) if new and study else ()
    warnings = in_order((*origin.warnings, *(new.warnings if new else ()), *found, *beyond, *draws.warnings))
    return Simulation(population, draws, every_interval, warnings)
