"""What `check` found, and what it understood of the dataset."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from html import escape
from typing import Any

from mflc.grammar.diagnostic import Diagnostic, count, ranges
from mflc.results.tables import diagnostics_json, page


@dataclass(frozen=True)
class Rows:
    reason: str
    lines: tuple[int, ...]

    def __str__(self) -> str:
        return f"{count(len(self.lines), 'row')}, {self.reason} ({ranges(self.lines)})"


@dataclass(frozen=True)
class Covariate:
    name: str
    levels: tuple[str, ...] | None  # if it is categorical
    min: float | None
    median: float | None  # of the subjects' medians
    max: float | None
    time_varying: bool
    n_missing: int  # subjects without any value

    def __str__(self) -> str:
        if self.levels:
            values = ", ".join(self.levels[:12]) + ", ..." * (len(self.levels) > 12)
        else:
            values = f"{self.min:g} to {self.max:g}, median {self.median:g}"
        gaps = f"; missing for {count(self.n_missing, 'subject')}" * bool(self.n_missing)
        return f"{self.name}: {values}" + "; changes within subjects" * self.time_varying + gaps


@dataclass(frozen=True)
class DataSummary:
    source: str
    n_rows: int  # that are used
    n_subjects: int  # with an observation
    n_unobserved: int  # the other subjects
    n_doses: int  # with the repeats of ADDL
    dose_records: Mapping[str, int]  # by kind
    amounts: tuple[float, float]
    n_observations: int
    n_censored: int
    dv: tuple[float, float]
    time: tuple[float, float]
    dropped: tuple[Rows, ...]
    unscored: tuple[Rows, ...]
    route: str | None
    route_reason: str
    roles: Mapping[str, str]
    covariates: tuple[Covariate, ...]
    covariate_rule: str  # next or previous
    other_columns: Mapping[str, str]  # with the reason why each is not taken for a covariate
    notes: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join(
            f"{'' if place else title:<14}{line}" for title, lines in self.parts() for place, line in enumerate(lines)
        )

    def parts(self) -> Iterator[tuple[str, list[str]]]:
        def extent(pair: tuple[float, float]) -> str:
            return f"{pair[0]:g}" + f" to {pair[1]:g}" * (pair[0] != pair[1])

        kinds = ", ".join(f"{number:,} {kind}" for kind, number in self.dose_records.items())
        censored = f" ({self.n_censored:,} below the limit)" * bool(self.n_censored)
        yield "Dataset", [f"{self.source}: {count(self.n_rows, 'row')} used"]
        yield "Subjects", [f"{self.n_subjects:,}" + f", and {self.n_unobserved:,} unobserved" * bool(self.n_unobserved)]
        yield "Doses", [f"{self.n_doses:,} of {extent(self.amounts)} (records: {kinds})" if self.n_doses else "none"]
        yield "Observations", [f"{self.n_observations:,}{censored}: DV {extent(self.dv)}, TIME {extent(self.time)}"]
        yield "Dropped", list(map(str, self.dropped)) or ["no rows"]
        yield "Not scored", list(map(str, self.unscored))
        yield "Route", [f"{self.route or 'unknown'}: {self.route_reason}"]
        yield "Roles", [", ".join(f"{role} = {name}" for role, name in self.roles.items())] * bool(self.roles)
        yield "Covariates", list(map(str, self.covariates)) or ["none"]
        yield "Other columns", [f"{name}: {reason}" for name, reason in self.other_columns.items()]
        yield "Notes", list(self.notes)


@dataclass(frozen=True)
class Findings:
    features: tuple[str, ...]
    diagnostics: tuple[Diagnostic, ...]
    data: DataSummary | None = None  # if there is a dataset, and it could be read

    @property
    def ok(self) -> bool:
        return all(d.severity != "error" for d in self.diagnostics)

    @property
    def summary(self) -> str:
        errors = sum(d.severity == "error" for d in self.diagnostics)
        counts = [count(errors, "error")] if errors else [count(len(self.features), "feature")]
        counts *= bool(errors or self.features or not self.data)
        counts += [count(warnings, "warning")] if (warnings := len(self.diagnostics) - errors) else []
        return ": ".join(["ok"] * self.ok + [", ".join(counts)] * bool(counts))

    def to_dict(self) -> dict[str, Any]:
        found = {"ok": self.ok, "features": list(self.features), "diagnostics": diagnostics_json(self.diagnostics)}
        return found | {"data": self.data and asdict(self.data)}

    def __str__(self) -> str:
        return f"{self.data}\n" * bool(self.data) + self.summary

    def _repr_html_(self) -> str:
        return f"<pre>{escape(str(self.data))}</pre>" * bool(self.data) + page(self.summary, None, self.diagnostics)
