"""What may change in a design, as a map from the unit box onto designs that keep the constraints."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

import numpy as np

from mflc.compiler.covariates import CATEGORICAL
from mflc.compiler.statistics import TIME_AFTER_DOSE, covariate_effects
from mflc.grammar.arguments import refuse
from mflc.runtime.arrays import Floats, Integers
from mflc.runtime.data.columns import EVENT_COLUMNS
from mflc.runtime.data.study import Delivery
from mflc.runtime.fitting.binding import Binding
from mflc.runtime.fitting.covariates import Columns, calculate
from mflc.runtime.fitting.outputs import output_column
from mflc.runtime.planning.plan import Plan, apportioned, columns_read, uses_time

MOST_VARIABLES = 200


@dataclass(frozen=True)
class Constraints:
    optimise: Sequence[str]  # of times, doses, subjects and samples
    window: Sequence[float] | None = None
    gap: float = 0.0
    allowed_times: Sequence[float] | None = None
    dose_range: Sequence[float] | None = None
    allowed_doses: Sequence[float] | None = None
    dose_column: str | None = None  # None for AMT
    fewest: int = 1


def _refuse(message: str, hint: str | None = None) -> NoReturn:
    refuse("design", message, None, hint)


class Freedom:
    """Each part reads its own coordinates and writes them into a copy of the plan."""

    def __init__(self, binding: Binding, plan: Plan, limits: Constraints) -> None:
        self.model, self.plan, self.limits = binding.model, plan, limits
        self.parts: list[tuple[slice, Callable[[Plan, Floats], None]]] = []
        self.start: list[float] = []  # the given design, or one near it
        moves, doses = "times" in limits.optimise, "doses" in limits.optimise
        self.changed = {"TIME", TIME_AFTER_DOSE} if moves else set()
        self.changed |= ({limits.dose_column} if limits.dose_column else {"AMT", "RATE"}) if doses else set()
        self.stale = []
        for name, formula in self.model.data.derived:
            follows = self.changed.intersection(formula.names()) and name not in (*EVENT_COLUMNS, limits.dose_column)
            if follows and name in plan.study.columns:
                if name in formula.names() or TIME_AFTER_DOSE in (name, *formula.names()):
                    _refuse(f"{name} is derived from itself or from TAD, so it cannot follow a new design")
                self.changed.add(name)
                self.stale.append((name, formula))
        read = columns_read(binding)
        for effect in covariate_effects(self.model):
            if effect.form in CATEGORICAL and effect.covariate in self.changed:
                _refuse(f"{effect.covariate} is a category in the model, so it cannot take new values")
        if moves and not uses_time(binding):
            _refuse("the model does not depend on time, so there are no times to optimise")
        if doses and not limits.dose_column:
            dose_like = (n for n in read - self.changed if "DOSE" in n or n == binding.study.reading.roles.get("AMT"))
            for name in sorted(dose_like):
                _refuse(f"the model uses {name}, which would not follow a new AMT")
        for group in range(len(plan.members)):
            rows = plan.rows(group)
            if moves:
                self._free_times(rows, sorted(read & plan.study.columns.keys() - self.changed - {"DVID", "CMT"}))
            if doses:
                self._free_doses(group, rows)
            if "samples" in limits.optimise:
                scored, outputs = plan.study.records["scored"][rows[0]], output_column(self.model, plan.study)[rows[0]]
                for own in (rows[:, scored & (outputs == dvid)] for dvid in self.model.errors):
                    self._free_shares("samples", own, plan.samples[own[0]])
        if "subjects" in limits.optimise:
            self._free_shares("sizes", np.arange(len(plan.sizes))[None], plan.sizes)
        if not self.start or ("subjects" in limits.optimise and len(plan.sizes) < 2):
            hint = "subjects are shared among two or more groups, and samples among a subject's rows"
            _refuse(f"this design leaves no choice of {' and '.join(limits.optimise)}", hint)

    def __call__(self, position: Floats) -> Plan | None:
        """None if two samples come too close."""
        given, study = self.plan, self.plan.study
        columns = {name: column.copy() for name, column in study.columns.items()}
        study = replace(study, records=study.records.copy(), columns=columns)
        plan = Plan(study, given.samples.copy(), given.members, given.sizes.copy(), given.doses.copy())
        for own, write in self.parts:
            write(plan, np.clip(position[own], 0, 1))
        for name, field in (("TIME", "time"), ("AMT", "amount"), ("RATE", "rate")):
            if name in columns and name in self.changed:
                columns[name] = study.records[field].copy()
        if "TIME" in self.changed:
            columns.pop(TIME_AFTER_DOSE, None)  # binding derives it anew
            scored, period = study.records["scored"], given.study.design.period
            visits = (np.diff(given.study.records["time"][scored]) > 0) & (np.diff(period[scored]) == 0)
            gaps = np.diff(study.records["time"][scored])[visits]
            if (gaps < self.limits.gap * (1 - 1e-9)).any():
                return None
        for name, formula in self.stale:
            known = Columns(study, dict(columns))
            columns[name] = calculate(known.resolve(formula), known.values)
        return plan

    def _add(self, start: Floats, write: Callable[[Plan, Floats], None]) -> None:
        self.parts.append((slice(len(self.start), len(self.start) + len(start)), write))
        self.start += np.clip(np.nan_to_num(start), 0, 1).tolist()
        if len(self.start) > MOST_VARIABLES:
            hint = "subjects whose records differ are each a group: give a regimen by --dose, or a --design"
            _refuse(f"the search would have over {MOST_VARIABLES} variables", hint)

    def _free_times(self, rows: Integers, covariates: Sequence[str]) -> None:
        """A sample stays between the other records around it. Those of one time move together."""
        study, limits = self.plan.study, self.limits
        records, times = study.records[rows[0]], study.records["time"]
        allowed = None if limits.allowed_times is None else np.unique(limits.allowed_times)
        span = times if allowed is None else allowed
        first, last = limits.window or (span.min(), span.max())
        free = records["scored"] & ~records["reset"] & (records["delivery"] == Delivery.NONE)
        free &= (np.cumsum(records["delivery"]) > 0) | (not self.model.data.dosed)
        for run in np.split(np.arange(len(free)), np.flatnonzero(np.diff(free)) + 1):
            if not free[run[0]]:
                continue
            own, after = rows[:, run], run[-1] + 1
            for name in covariates:
                if (np.abs(np.diff(study.columns[name][own])) > 0).any():
                    _refuse(f"{name} changes between samples, so its value at other times is not known")
            low = max(first, records["time"][run[0] - 1]) if run[0] else first
            high = min(last, records["time"][after]) if after < len(free) and not records["reset"][after] else last
            visits, visit = np.unique(records["time"][run], return_inverse=True)
            spacing = limits.gap * np.arange(len(visits))
            choices = None if allowed is None else allowed[(low <= allowed) & (allowed <= high)]
            if high - low < spacing[-1] - 1e-9 or (choices is not None and not len(choices)):
                _refuse(f"the constraints leave no room for the samples now at {visits[0]:g} to {visits[-1]:g}")
            if choices is None:
                room = max(high - low - spacing[-1], 0.0)
                start = np.sqrt(np.maximum(visits - spacing - low, 0) / (room or 1))
                self._add(start, partial(_times_between, own, visit, low + spacing, high))
            else:
                self._add(_places(choices, visits), partial(_times_among, own, visit, choices))

    def _free_doses(self, group: int, rows: Integers) -> None:
        plan, limits, name = self.plan, self.limits, self.limits.dose_column
        if name:
            column = plan.study.columns[name]
            if np.isnan(column).any():
                _refuse(f"{name} is missing on some rows, so it cannot be optimised", "give it on every row")
            levels, level = np.unique(column[rows[0]], return_inverse=True)
            write = partial(_set_column, name, rows, level)
        elif plan.doses[group] > 0:
            levels, write = plan.doses[group : group + 1], partial(_scale_doses, group, rows)
        else:
            return
        if limits.allowed_doses is not None:
            choices = np.unique(limits.allowed_doses)
            self._add(_places(choices, levels), partial(_doses_among, write, choices))
        else:
            assert limits.dose_range
            low, high = limits.dose_range
            self._add((levels - low) / (high - low), partial(_doses_between, write, low, high))

    def _free_shares(self, field: str, places: Integers, counts: Integers) -> None:
        total, fewest = int(counts.sum()), self.limits.fewest
        if total < fewest * len(counts):
            what = "samples on {} rows" if field == "samples" else "subjects in {} groups"
            _refuse(f"{total} {what.format(len(counts))} cannot give each {fewest}")
        if len(counts) > 1 and (total > fewest * len(counts) or counts.min() < fewest):
            spare = np.maximum(counts - fewest, 0)
            self._add(spare / (1.5 * spare.max() or 1), partial(_share, field, places, total, fewest))


def _places(choices: Floats, values: Floats) -> Floats:
    places: Floats = (np.abs(choices - values[:, None]).argmin(axis=1) + 0.5) / len(choices)
    return places


def _among(choices: Floats, position: Floats) -> Floats:
    return choices[np.minimum(position * len(choices), len(choices) - 1).astype(np.int64)]


def _rounded(share: Floats, room: float, digits: int) -> Floats:
    """So many digits of the range are enough for a protocol, and let a search meet designs that it has seen."""
    rounded = np.round(share * room, digits - math.floor(math.log10(room or 1)))
    return np.where(share == 1, room, np.minimum(rounded, room))


def _tidy(values: Floats, low: float, high: float) -> Floats:
    """Without the rounding error of a sum, which could put a sample after the next dose."""
    return np.clip([float(f"{x:.13g}") for x in values], low, high)


def _times_between(rows: Integers, visit: Integers, earliest: Floats, high: float, plan: Plan, at: Floats) -> None:
    """Squared, since curves change fastest soon after a dose."""
    times = earliest + _rounded(np.sort(at) ** 2, max(high - earliest[-1], 0.0), 4)
    plan.study.records["time"][rows] = _tidy(times, earliest[0], high)[visit]


def _times_among(rows: Integers, visit: Integers, choices: Floats, plan: Plan, at: Floats) -> None:
    plan.study.records["time"][rows] = _among(choices, np.sort(at))[visit]


def _doses_between(write: Callable[[Plan, Floats], None], low: float, high: float, plan: Plan, at: Floats) -> None:
    write(plan, _tidy(low + _rounded(at, high - low, 3), low, high))


def _doses_among(write: Callable[[Plan, Floats], None], choices: Floats, plan: Plan, at: Floats) -> None:
    write(plan, _among(choices, at))


def _set_column(name: str, rows: Integers, level: Integers, plan: Plan, doses: Floats) -> None:
    plan.study.columns[name][rows] = doses[level]


def _scale_doses(group: int, rows: Integers, plan: Plan, doses: Floats) -> None:
    """Infusions keep their durations."""
    for field in ("amount", "rate"):
        plan.study.records[field][rows] = plan.study.records[field][rows] / plan.doses[group] * doses[0]
    plan.doses[group] = doses[0]


def _share(field: str, places: Integers, total: int, fewest: int, plan: Plan, at: Floats) -> None:
    getattr(plan, field)[places] = apportioned(at, total, fewest)
