"""The run or fit that a report is of, and what several of its sections share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import Any, TypeVar, cast

import numpy as np
import pandas as pd

from mflc.compiler.covariates import CATEGORICAL
from mflc.compiler.statistics import covariate_effects
from mflc.folders.analyses import holds, stored
from mflc.folders.folder import read_manifest
from mflc.grammar.arguments import refuse
from mflc.grammar.statements import DISCRETE
from mflc.reporting import words
from mflc.results.fits import Fit, Run
from mflc.results.resampling import Resampled
from mflc.runtime.automatic import covariate_columns
from mflc.runtime.data.study import Study
from mflc.runtime.evaluation.bins import strata
from mflc.runtime.evaluation.population import Population
from mflc.runtime.evaluation.predictive import Vpc
from mflc.runtime.evaluation.replicates import FEWEST

R = TypeVar("R", bound=Resampled)
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Source:
    result: Run | Fit
    draws: Mapping[str, Any]  # replicates, seed and max_samples
    stratify: Sequence[str]
    _known: dict[object, Any] = field(default_factory=dict)

    def checked(self) -> "Source":
        """A wrong option is refused, where a part that fails is only shown."""
        if self.draws["replicates"] < FEWEST:
            refuse("simulation", f"a report needs {FEWEST} replicates or more", None)
        for name in self.stratify if self.fit.has_evidence else ():
            strata(self.population, [name])
        return self

    @property
    def run(self) -> Run | None:
        return self.result if isinstance(self.result, Run) else None

    @property
    def fit(self) -> Fit:
        return self.result.final

    @property
    def study(self) -> Study:
        if self.fit.study is None:
            refuse("no-data", "a search by an outside estimator has no data to report on", None)
        return self.fit.study

    @property
    def title(self) -> str:
        return "Data from a DataFrame" if self.study.source.startswith("<") else PurePath(self.study.source).name

    @cached_property
    def manifest(self) -> Mapping[str, Any]:
        """Empty for a result that was not stored, or whose folder another run has taken since."""
        path = self.result.folder
        manifest = (path and read_manifest(path)) or {}
        return (
            manifest if path and manifest and ("outcome" not in manifest or holds(manifest, path, self.result)) else {}
        )

    def once(self, work: Callable[..., T], *args: object, **options: Any) -> T:
        """For what several parts need."""
        if (key := (work, *args, *options.items())) not in self._known:
            self._known[key] = work(*args, **options)
        return cast(T, self._known[key])

    def latest(self, kind: type[R]) -> R | None:
        return next((found for found in reversed(self.once(stored, self.result)) if isinstance(found, kind)), None)

    @cached_property
    def population(self) -> Population:
        return Population.of(self.fit.estimate, self.study)

    @cached_property
    def residuals(self) -> pd.DataFrame:
        """Without NPDE, so that a model that cannot be simulated keeps its other plots."""
        return self.fit.residuals(replicates=0)

    @cached_property
    def covariates(self) -> dict[str, bool]:
        """Those of the dataset and of the model, and whether each is categorical."""
        found = {name: form == "CAT" for name, form in covariate_columns(self.study).forms.items()}
        effects = (e for e in covariate_effects(self.fit.model) if e.covariate in self.study.columns)
        return found | {e.covariate: e.form in CATEGORICAL for e in effects}

    @cached_property
    def outputs(self) -> list[Any]:
        return list(np.unique(self.population.output).tolist())

    def by_output(self, table: pd.DataFrame) -> Iterator[tuple[Any, str, str, pd.DataFrame]]:
        """Each output, what it adds to a plot's name and to its title, and its rows."""
        for k, output in enumerate(self.outputs, 1):
            name = f"-output{output if isinstance(output, int) else k}"
            title = words.output(self.fit.model, output) if self.fit.model.other_errors else f"output {output}"
            if len(rows := table[table["DVID"] == output]):
                yield output, name * (len(self.outputs) > 1), f", {title}" * (len(self.outputs) > 1), rows

    def vpc(self, against: str, *, corrected: bool = False, stratify: tuple[str, ...] = ()) -> Vpc:
        return self.once(self.fit.vpc, against=against, corrected=corrected, stratify=stratify, **self.draws)

    def error_of(self, output: Any) -> str:
        return self.fit.model.errors.get(output, self.fit.model.error).form

    def is_discrete(self, output: Any) -> bool:
        return self.error_of(output) in DISCRETE

    def label(self, text: str, role: str) -> str:
        """With the unit of TIME or DV, where it is known. That of DV may not hold for each of several outputs."""
        unit = (dict(self.study.reading.units) | dict(self.fit.model.data.units)).get(role)
        return f"{text} ({unit})" if unit and (role != "DV" or len(self.outputs) == 1) else text
