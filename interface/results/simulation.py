"""What `simulate` returns. Each table is computed on request."""

from dataclasses import dataclass, field
from functools import cached_property

import pandas as pd

from mflc.grammar.diagnostic import Diagnostic
from mflc.results.tables import page
from mflc.runtime.evaluation.exposure import exposure
from mflc.runtime.evaluation.population import Population
from mflc.runtime.evaluation.simulation import Draws, samples, subjects

MEASURES = ("AUC", "CMAX", "TMAX", "TROUGH", "LENGTH")


@dataclass(frozen=True, eq=False, repr=False)
class Simulation:
    population: Population = field(repr=False)
    draws: Draws
    every_interval: bool
    warnings: tuple[Diagnostic, ...]

    @cached_property
    def table(self) -> pd.DataFrame:
        """PRED, IPRED and DV of each sample in each replicate."""
        return samples(self.population, self.draws)

    @cached_property
    def individuals(self) -> pd.DataFrame:
        """Each simulated subject's covariates, parameters and etas."""
        return subjects(self.population, self.draws)

    @cached_property
    def exposure(self) -> pd.DataFrame:
        """AUC, CMAX, TMAX and TROUGH of each subject's curve, without residual error."""
        return exposure(self.population, self.draws.etas, every_interval=self.every_interval)

    @property
    def summary(self) -> pd.DataFrame:
        """The distribution of the exposure over subjects and replicates, and of the LENGTH of time that it is of."""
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
