"""What `design` returns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from mflc.grammar.diagnostic import Diagnostic
from mflc.results.tables import diagnostics_json, page, table_records
from mflc.runtime.planning.criterion import Setup
from mflc.runtime.planning.plan import Plan
from mflc.runtime.planning.unknowns import Precision


@dataclass(frozen=True, eq=False, repr=False)
class Design:
    setup: Setup
    plan: Plan
    precision: Precision
    dose_column: str | None
    warnings: tuple[Diagnostic, ...] = ()
    given: Design | None = None  # the one that the search started from
    search: Mapping[str, Any] | None = None  # its settings
    path: Path | None = None

    @property
    def criterion(self) -> float | None:
        """The D-criterion, det(information)^(1/p). None if the matrix is singular."""
        return self.precision.criterion or None

    @property
    def efficiency(self) -> float | None:
        """The D-efficiency against the given design."""
        before = self.given.criterion if self.given else None
        return self.criterion / before if self.criterion and before else None

    @property
    def undetermined(self) -> tuple[str, ...]:
        return self.precision.undetermined

    @property
    def method(self) -> str:
        if rule := self.setup.rule:
            grid = "quadrature" if rule.integrator == "quadrature" else "sparse grid"
            return f"quasi-Monte Carlo, adaptive {grid} of level {rule.level}"
        return "first order, block-diagonal"

    @property
    def information(self) -> pd.DataFrame:
        """The expected Fisher information of the whole study."""
        return pd.DataFrame(self.precision.matrix, self.setup.unknowns.names, self.setup.unknowns.names)

    @property
    def table(self) -> pd.DataFrame:
        """Each estimated parameter's predicted standard error. The RSE is a fraction."""
        unknowns, rows = self.setup.unknowns, []
        errors = dict(zip(unknowns.names, self.precision.errors.tolist(), strict=True))
        reasons = dict.fromkeys(self.undetermined, "not determined by this design") | unknowns.unseen
        for name in dict.fromkeys((*unknowns.structural, *unknowns.cells, *unknowns.residual, *reasons)):
            value, error = float(self.setup.values[name]), math.nan if name in reasons else errors[name]
            rows.append((name, value, error, error / abs(value) if value else math.nan, reasons.get(name, "")))
        return pd.DataFrame(rows, columns=["parameter", "value", "se", "rse", "note"])

    @property
    def schedule(self) -> pd.DataFrame:
        """Each group's subjects, dose, times and samples."""
        return self.plan.table(self.setup.model, self.dose_column)

    @property
    def dataset(self) -> pd.DataFrame:
        """The design as event records, for `simulate` or `design`, under the spec's names of the roles."""
        table = self.plan.dataset()
        roles = {role: column for role, column in self.setup.model.data.roles if role in table and role != column}
        return table.drop(columns=[*roles.values()], errors="ignore").rename(columns=roles)

    @property
    def summary(self) -> str:
        subjects = int(self.plan.sizes.sum())
        words = f"D-criterion {self.criterion:.5g}" if self.criterion else "singular information"
        words += f", D-efficiency {self.efficiency:.1%} of the given design's" if self.efficiency else ""
        return f"{subjects:,} subject{'s' * (subjects > 1)}: {words} ({self.method})"

    def to_dict(self) -> dict[str, Any]:
        return {
            "method": self.method,
            "criterion": self.criterion,
            "efficiency": self.efficiency,
            "undetermined": list(self.undetermined),
            "parameters": table_records(self.table),
            "information": {"names": self.setup.unknowns.names, "matrix": self.precision.matrix.tolist()},
            "schedule": table_records(self.schedule),
            "search": self.search,
            "given": self.given.to_dict() if self.given else None,
            "warnings": diagnostics_json(self.warnings),
        }

    def __repr__(self) -> str:
        return f"<Design of {self.summary}>"

    def _repr_html_(self) -> str:
        return page(self.summary, self.table, self.warnings) + page("Schedule", self.schedule.head(50), ())
