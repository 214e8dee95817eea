"""What `expand` returns: a spec's candidates as text, a table, JSON, CSV or a picture."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from math import log10, prod
from typing import TYPE_CHECKING, Any

from mflc.compiler.candidates import Plan, describe
from mflc.compiler.counting import Count
from mflc.grammar.diagnostic import Diagnostic
from mflc.results.picture import search_tree
from mflc.results.tables import diagnostics_json, frame, page, to_csv

if TYPE_CHECKING:
    import pandas as pd

_EXACT = 2**53  # JSON's readers keep no larger integer


def _size(models: int) -> str:
    return f"{models:,}" if models <= _EXACT else f"10^{log10(models):.1f}"


def _size_json(models: int) -> dict[str, Any]:
    return {"models": models if models <= _EXACT else None, "log10": log10(models)}


@dataclass(frozen=True)
class Expansion:
    """The candidates of the structural search, and the size of each other step."""

    route: str
    plan: Plan
    steps: tuple[Count, ...]
    warnings: tuple[Diagnostic, ...] = ()

    @property
    def base(self) -> str:
        return str(self.plan.base)

    @property
    def layers(self) -> list[dict[str, int]]:
        """For each layer, how often each structure is a candidate in it."""
        return [{str(c.structure): c.replicates for c in layer} for layer in self.plan.layers]

    @property
    def excluded(self) -> list[dict[str, str]]:
        return [{"structure": str(e.structure), "reason": e.reason} for e in self.plan.excluded]

    @property
    def n_models(self) -> int:
        """The product of the steps' counts."""
        return prod(count.models for count in self.steps)

    @property
    def summary(self) -> str:
        plan = self.plan
        if not plan.layers:
            return f"One structure ({self.route})"
        sizes = " + ".join(str(sum(c.replicates for c in layer)) for layer in plan.layers)
        total = f"{sizes} = " * (len(plan.layers) > 1) + f"{plan.n_candidates} candidate{'s' * (plan.n_candidates > 1)}"
        return f"{plan.algorithm} ({self.route}): the base and {total}, {plan.n_distinct} distinct"

    def rows(self) -> list[dict[str, Any]]:
        listed = [(0, self.plan.base, 1), *((c.layer, c.structure, c.replicates) for c in self.plan)]
        return [
            {"number": number, "layer": layer, "model": describe(s), "replicates": n, "structure": str(s)}
            for number, (layer, s, n) in enumerate(listed)
        ]

    @property
    def table(self) -> pd.DataFrame:
        return frame(self.rows())

    def to_csv(self) -> str:
        """A row for each step, each structure and each exclusion."""
        rows: list[dict[str, Any]] = [
            {
                "kind": "step",
                "step": c.step,
                "count": c.models if c.models <= _EXACT else _size(c.models),
                "note": c.note,
            }
            for c in self.steps
        ]
        for row in self.rows():
            rows.append(row | {"kind": "candidate" if row["layer"] else "base", "count": row["replicates"]})
        rows += [
            {"kind": "excluded", "model": describe(e.structure), "structure": str(e.structure), "note": e.reason}
            for e in self.plan.excluded
        ]
        header = ("kind", "step", "number", "layer", "model", "count", "structure", "note")
        return to_csv([header, *(map(({"step": "STRUCTURE"} | row).get, header) for row in rows)])

    def to_svg(self) -> str:
        """The search tree."""
        return search_tree(self.plan, self.summary)

    def to_dict(self) -> dict[str, Any]:
        return {
            "route": self.route,
            "algorithm": self.plan.algorithm,
            "base": self.base,
            "layers": self.layers,
            "n_candidates": self.plan.n_candidates,
            "n_distinct": self.plan.n_distinct,
            "excluded": self.excluded,
            "steps": [{"step": c.step, **_size_json(c.models), "note": c.note} for c in self.steps],
            "total": _size_json(self.n_models),
            "warnings": diagnostics_json(self.warnings),
        }

    def __str__(self) -> str:
        lines = [self.summary, "", "Models in each step" + ", counted on the base" * (len(self.steps) > 1)]
        for count in (*self.steps, *[Count("Product", self.n_models)] * (len(self.steps) > 1)):
            lines.append(f"  {count.step:<11}{_size(count.models):>22}" + (f"  ({count.note})" if count.note else ""))
        for layer, rows in groupby(self.rows(), lambda row: row["layer"]):
            lines += ["", f"Layer {layer}" if layer else "Base"]
            for row in rows:
                lines.append(
                    f"{row['number']:>5}  {row['model']}" + f"  (x{row['replicates']})" * (row["replicates"] > 1)
                )
        for reason, group in groupby(sorted(self.plan.excluded, key=lambda e: e.reason), lambda e: e.reason):
            lines += ["", f"Excluded: {reason}", *(f"  {describe(e.structure)}" for e in group)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        excluded = page("Excluded", frame(self.excluded), ()) if self.plan.excluded else ""
        steps = frame([{"step": c.step, "models": _size(c.models), "note": c.note or ""} for c in self.steps])
        return page(self.summary, self.table, self.warnings) + page("Steps", steps, ()) + excluded
