"""What `show`, `compile_code` and `export` return."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from html import escape
from math import inf, isfinite
from pathlib import Path
from typing import Any

from mflc.compiler.candidates import describe
from mflc.compiler.export.diagram import diagram
from mflc.compiler.export.equations import Equations
from mflc.compiler.export.program import stated_values
from mflc.compiler.export.typesetting import TITLES, Line, latex, sections
from mflc.compiler.model import Model
from mflc.compiler.outputs import of_output
from mflc.compiler.statistics import CORRELATION_HALF_LIFE, variance_names
from mflc.grammar.diagnostic import Diagnostic
from mflc.grammar.formula import Number
from mflc.results.tables import diagnostics_json
from mflc.runtime.fitting.coordinates import fixed_names


@dataclass(frozen=True)
class Written:
    """The files of an export or of compiled code."""

    files: Mapping[str, str]  # name to text
    folder: Path | None  # None if nothing was stored
    choice: str | None = None  # which of several candidates this is
    warnings: tuple[Diagnostic, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return {
            "folder": self.folder and str(self.folder),
            "files": list(self.files),
            "choice": self.choice,
            "warnings": diagnostics_json(self.warnings),
        }

    def __repr__(self) -> str:
        return f"<Written {', '.join(self.files)}>"


@dataclass(frozen=True)
class Description:
    """One model, for a reader. `str` gives it as text."""

    equations: Equations
    choice: str | None = None  # which of several candidates this is
    warnings: tuple[Diagnostic, ...] = ()

    @property
    def model(self) -> Model:
        return self.equations.outline.model

    @property
    def summary(self) -> str:
        return f"{describe(self.model.structure)} ({self.model.route})"

    @cached_property
    def svg(self) -> str:
        return diagram(self.equations.outline)

    @property
    def latex(self) -> str:
        return latex(self._sections)

    @property
    def parameters(self) -> list[dict[str, Any]]:
        """A value of None comes from the data. A bound of None is infinite."""
        statistics = self.equations.outline.statistics
        values, fixed = stated_values(self.model, statistics), fixed_names(self.model, statistics)
        bounds = {name: (theta.lower, theta.upper) for name, theta in statistics.thetas.items()}
        for name in variance_names(self.model):
            bounds[name] = (-inf if f"_{name[:4]}" in name else 0.0, inf)
        return [
            {"name": name, "value": values.get(name), "fixed": name in fixed}
            | {key: x if isfinite(x) else None for key, x in zip(("lower", "upper"), limits, strict=True)}
            for name, limits in bounds.items()
        ]

    @property
    def notes(self) -> list[str]:
        outline, errors = self.equations.outline, self.model.errors
        notes = ["A bolus adds bioavailability * AMT to its compartment at once. Any other dose is the rate u."]
        notes += ["s[X,P] is the derivative of X by P. It jumps at a dose whose time or size depends on P."]
        notes += [f"median({name}) comes from the data, unless REFERENCE gives it." for name in outline.unknown_centres]
        notes += [f"Each level of {name} in the data but its reference has a factor." for name in outline.categories]
        half_lives = (of_output(CORRELATION_HALF_LIFE, dvid) for dvid, error in errors.items() if error.autocorrelated)
        return notes + [f"Residuals correlate, with the half-life {name}." for name in half_lives]

    @cached_property
    def _sections(self) -> dict[str, tuple[Line, ...]]:
        return sections(self.equations)

    def to_dict(self) -> dict[str, Any]:
        parts = self._sections.items()
        return {
            "structure": str(self.model.structure),
            "route": self.model.route,
            "choice": self.choice,
            "compartments": list(self.equations.states),
            "parameters": self.parameters,
            "equations": {key: [{"text": text, "latex": latex} for text, latex in lines] for key, lines in parts},
            "notes": self.notes,
            "svg": self.svg,
            "warnings": diagnostics_json(self.warnings),
        }

    def __str__(self) -> str:
        rows = self.parameters
        width = max((len(row["name"]) for row in rows), default=0)
        parts = {TITLES[key]: [text for text, _ in lines] for key, lines in self._sections.items()}
        last = {TITLES["sensitivities"]: parts.pop(TITLES["sensitivities"]), "Notes": self.notes}
        parts["Population parameters"] = [f"{row['name']:{width}}  {_value(row)}" for row in rows]
        blocks = ("\n  ".join((title, *lines)) for title, lines in (parts | last).items() if lines)
        return "\n\n".join((f"{self.summary}\n{self.model.structure}", *blocks))

    def __repr__(self) -> str:
        return f"<Description of {self.summary}>"

    def _repr_html_(self) -> str:
        return f"{self.svg}<pre>{escape(str(self))}</pre>"


def _value(row: Mapping[str, Any]) -> str:
    value = "from the data" if row["value"] is None else f"{row['value']:.6g}"
    bounds = (f"{sign} {Number(row[key])}" for sign, key in ((">", "lower"), ("<", "upper")) if row[key] is not None)
    return f"{value:13}  {'fixed' if row['fixed'] else ', '.join(bounds)}".rstrip()
