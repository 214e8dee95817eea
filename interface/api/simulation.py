"""`simulate`, and what it returns. Importing this loads no numerical library."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from mflc.api.loading import Data, Spec, load, not_one_model
from mflc.api.pipeline import open_run
from mflc.compiler.model import Model
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic, in_order, raise_errors
from mflc.results.evidence import SEED
from mflc.results.fits import Fit, Run
from mflc.results.tables import page

if TYPE_CHECKING:
    import pandas as pd

    from mflc.runtime.data.study import Study
    from mflc.runtime.evaluation.population import Population
    from mflc.runtime.evaluation.simulation import Draws

SUBJECTS = 1000
MEASURES = ("AUC", "CMAX", "TMAX", "TROUGH", "LENGTH")
_MAX_ROWS, _ACCURACY = 20_000_000, 1e-7


@dataclass(frozen=True, eq=False, repr=False)
class Simulation:
    population: Population = field(repr=False)
    draws: Draws
    every_interval: bool
    warnings: tuple[Diagnostic, ...]

    @cached_property
    def table(self) -> pd.DataFrame:
        """PRED, IPRED and DV of each sample in each replicate."""
        from mflc.runtime.evaluation.simulation import samples

        return samples(self.population, self.draws)

    @cached_property
    def individuals(self) -> pd.DataFrame:
        """Each simulated subject's covariates, parameters and etas."""
        from mflc.runtime.evaluation.simulation import subjects

        return subjects(self.population, self.draws)

    @cached_property
    def exposure(self) -> pd.DataFrame:
        """AUC, CMAX, TMAX and TROUGH of each subject's curve, without residual error."""
        from mflc.runtime.evaluation.exposure import exposure

        return exposure(self.population, self.draws.etas, every_interval=self.every_interval)

    @property
    def summary(self) -> pd.DataFrame:
        """The distribution of the exposure over subjects and replicates, and of the LENGTH of time that it is of."""
        import pandas as pd

        table, rows = self.exposure.assign(LENGTH=lambda rows: rows["END"] - rows["START"]), []
        keys = ["DVID"] * ("DVID" in table) + ["interval"]
        for place, part in table.assign(interval=table["INTERVAL"] if self.every_interval else "last").groupby(keys):
            for name in MEASURES:
                low, median, high = part[name].quantile([0.05, 0.5, 0.95])
                rows.append((*place, name, part[name].count(), part[name].mean(), low, median, high))
        return pd.DataFrame(rows, columns=[*keys, "measure", "n", "mean", "p5", "median", "p95"])

    @property
    def title(self) -> str:
        count, subjects = len(self.draws.etas), len(self.population.subjects)
        return f"{subjects} simulated subject{'s' * (subjects != 1)}" + f" in {count} replicates" * (count > 1)

    def __repr__(self) -> str:
        return f"<Simulation: {self.title}>"

    def _repr_html_(self) -> str:
        return page(self.title, self.table.head(10), self.warnings)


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
    times: Sequence[float] | None = None,
    subjects: int | None = None,
    covariates: Mapping[str, float | str] | None = None,
    replicates: int = 1,
    seed: int = SEED,
    every_interval: bool = False,
) -> Simulation:
    """Draw new subjects from a spec with values, a fit, a run or a run folder.

    They follow the study's own design, the dataset `design`, or the regimen of `dose` and the options after it.
    """
    options = interval, doses, steady_state or None, infusion, per, cmt, times, subjects, covariates or None
    if dose is None and any(option is not None for option in options):
        refuse("regimen", "a new regimen needs its dose", None, "without one, leave out the regimen's other options")
    if dose is not None and design is not None:
        refuse("regimen", "give a regimen by its dose or as a design, not both", None)
    if seed < 0:
        refuse("simulation", "the seed must be 0 or more", None)
    model, study, warnings = origin(source, data, route)
    from mflc.runtime.evaluation import regimen, simulation

    new = None
    if dose is not None:
        doses = regimen.usual_doses(interval, steady_state, times) if doses is None else doses
        given = regimen.Regimen(dose, interval, doses, steady_state, infusion, per, cmt, times)
        new = regimen.study_of(given, model, study, SUBJECTS if subjects is None else subjects, covariates or {}, seed)
    elif design is not None:
        new = regimen.read_design(design, model.data)
    elif study is None:
        refuse("no-data", "there is nothing to simulate", None, "pass --data, --design or --dose")
    population = simulation.population(model, study, new)
    if replicates * len(population.samples) > _MAX_ROWS:
        refuse("simulation", f"{replicates:,} replicates of this design exceed {_MAX_ROWS:,} rows", None)
    draws = simulation.draw(population, replicates, seed, _ACCURACY, with_ipred=True)
    found = (d for d in population.binding.diagnostics if dose is None or d.code != "covariate-level")
    beyond = simulation.extrapolations(population, study) if new and study else ()
    warnings = in_order((*warnings, *(new.warnings if new else ()), *found, *beyond, *draws.warnings))
    return Simulation(population, draws, every_interval, warnings)


def origin(
    source: Spec | Fit | Run, data: Data | None, route: str | None
) -> tuple[Model, Study | None, tuple[Diagnostic, ...]]:
    if isinstance(source, str | os.PathLike) and source and os.path.isdir(source):
        source = open_run(source)
    if isinstance(source, Fit | Run):
        if data is not None or route is not None:
            refuse("bad-argument", "a fit has its own data and route", None, "a dataset to simulate is the design")
        fit = source.final
        if fit.status == "failed":
            refuse("fit-failed", f"the model could not be fitted: {fit.failure}", None)
        doubts = [d for d in source.warnings if d.code in ("partial-run", "unsound-fit")]
        if fit.status not in ("converged", "evaluated"):
            doubts.append(Diagnostic("not-converged", f"these estimates are {fit.status}", severity="warning"))
        return fit.model, fit.study, tuple(doubts)
    loaded = load(source, data, route=route, read_data=True, need_data=False, need_dv=False, fitting=True)
    warnings = raise_errors(loaded.diagnostics)
    not_one_model(loaded.space)
    return loaded.space.model(), loaded.study, warnings
