"""A new regimen as a study, for subjects whose covariates are drawn from another."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mflc.compiler.model import DataRules, Model
from mflc.compiler.statistics import OCCASION, columns_used
from mflc.compiler.system import system_of
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic
from mflc.grammar.formula import Formula
from mflc.runtime.arrays import Floats
from mflc.runtime.data.columns import EVENT_COLUMNS, category_key
from mflc.runtime.data.dataset import read_study
from mflc.runtime.data.study import BY_DURATION, Delivery, Study
from mflc.runtime.data.table import MAX_ROWS

_POINTS = 49


@dataclass(frozen=True)
class Regimen:
    dose: float
    interval: float | None = None
    doses: int = 1
    steady_state: bool = False  # the first dose has been given at this interval for ever
    infusion: float | None = None  # its duration; 0 asks for a bolus
    per: str | None = None  # the dose is for each unit of this column
    cmt: int | None = None
    times: Sequence[float] | None = None  # of the samples, from the first dose

    def __post_init__(self) -> None:
        for name, value in (("dose", self.dose), ("interval", self.interval), ("infusion", self.infusion or None)):
            if value is not None and not 0 < value < math.inf:
                refuse("regimen", f"the {name} must be a positive number", None)
        if not 1 <= self.doses <= 10_000 or self.doses % 1:
            refuse("regimen", "the number of doses must be from 1 to 10,000", None, "steady_state gives the limit")
        if self.interval is None and (self.doses > 1 or self.steady_state):
            refuse("regimen", "repeated doses and a steady state need an interval", None)
        if self.times is not None and not (len(self.times) and all(0 <= t < math.inf for t in self.times)):
            refuse("regimen", "the times must be numbers from 0 on, counted from the first dose", None)


def usual_doses(interval: float | None, steady_state: bool, times: Sequence[float] | None) -> int:
    """Unless their number is given, doses go on for as long as there are samples."""
    if interval is not None and times is None and not steady_state:
        refuse("regimen", "an interval needs the number of doses, a steady state, or times", None)
    span = max(times, default=0) / interval if interval and times is not None else 0
    return math.ceil(min(span, 1e9) - 1e-9) if span > 1 else 1


def read_design(data: str | os.PathLike[str] | pd.DataFrame, rules: DataRules) -> Study:
    """A new design, with the study's roles and derived columns, without its filters or anything of DV."""
    observed = {"DV", "LOG_DV", *(column for role, column in rules.roles if role in ("DV", "LOG_DV"))}
    roles = tuple(role for role in rules.roles if role[0] not in observed)
    derived = tuple(column for column in rules.derived if column[0] not in observed)
    rules = DataRules(derived=derived, roles=roles, units=rules.units, scale=rules.scale, dosed=rules.dosed)
    return read_study(data if isinstance(data, pd.DataFrame) else Path(data), rules, need_dv=False)


def study_of(
    regimen: Regimen, model: Model, source: Study | None, count: int, covariates: Mapping[str, float | str], seed: int
) -> Study:
    """Each subject takes the first values of one of the source's subjects, and keeps them. There is one occasion."""
    given, per = {name.upper(): value for name, value in covariates.items()}, regimen.per and regimen.per.upper()
    if not model.data.dosed:
        refuse("regimen", "the model has no drug, so it takes no regimen", None, "simulate a design")
    times, cmt = np.repeat(_times(regimen, source), len(model.errors)), _route(regimen, model, source)
    if source and regimen.infusion is None:
        _check_bolus(model, source, cmt)
    if not 1 <= count <= MAX_ROWS // (len(times) + 1):
        refuse("regimen", f"with {len(times)} times, there may be 1 to {MAX_ROWS // (len(times) + 1):,} subjects", None)
    derived, needed = _derivation(model, {*columns_used(model), *filter(None, [per])}, given, source)
    if idle := sorted(given.keys() - needed):
        refuse("regimen", f"the model does not use {idle[0]}", None, f"it uses {', '.join(sorted(needed)) or 'none'}")
    if events := sorted(given.keys() & {*EVENT_COLUMNS} - {"CMT"}):
        refuse("regimen", f"{events[0]} is part of the regimen, and no covariate", None)
    columns = _covariates(needed - {*EVENT_COLUMNS, "TAD"} | (needed & {"CMT"}), given, source, count, seed)
    size = len(times) + 1
    frame = pd.DataFrame({name: np.repeat(column, size) for name, column in columns.items()}, range(count * size))
    dose = np.arange(count * size) % size == 0
    if per and not (per in frame and frame[per].dtype.kind == "f" and (frame[per] > 0).all()):
        refuse("regimen", f"a dose per {per} needs a positive {per} for every subject", None, f"give {per} a value")
    amount = regimen.dose * (frame[per].to_numpy() if per else 1.0) * dose
    # A sample at the time of a repeat is the trough, so the repeats come a hair later.
    spacing = regimen.interval or 0.0
    repeat = dose * spacing * (1 + 1e-12)
    latest = np.clip(np.ceil(times / (spacing or math.inf) - 1e-12) - 1, 0, regimen.doses - 1) * spacing
    records: dict[str, Any] = {
        "ID": np.repeat(np.arange(1, count + 1), size),
        "TIME": np.tile(np.append(0.0, times), count),
        "TAD": np.tile(np.append(0.0, np.round(times - latest, 10)), count),
        "AMT": amount,
        "RATE": amount / (regimen.infusion or math.inf),
        "II": repeat * (regimen.doses > 1 or regimen.steady_state),
        "ADDL": dose * (regimen.doses - 1),
        "SS": dose * int(regimen.steady_state),
        "CMT": np.where(dose, cmt, frame.get("CMT", 0)),
        "ADMID": dose * cmt,
    }
    if model.other_errors:  # every output at every time
        records["DVID"] = np.tile(np.append(1, np.resize(list(model.errors), len(times))), count)
    rules = DataRules(derived=derived, units=model.data.units, scale=model.data.scale)
    study = read_study(frame.assign(**records), rules, need_dv=False)
    study.records["interval"] = repeat  # it ends the exposure of a single dose too
    message = "the model's bioavailability would shorten this infusion, which is given at a fixed rate"
    doubt = Diagnostic("regimen", message, None, "DOSE(..., duration = 2) in the spec fixes the duration")
    reading = replace(study.reading, doubts={BY_DURATION: doubt})
    return replace(study, source="<regimen>", warnings=_overlap(regimen), reading=reading)


def _overlap(regimen: Regimen) -> tuple[Diagnostic, ...]:
    """Most often minutes that were typed for hours."""
    length, interval = regimen.infusion or 0, regimen.interval or math.inf
    message = f"an infusion of {length:g} outlasts the interval of {interval:g}, so the infusions overlap"
    return (Diagnostic("regimen", message, None, "both are in the unit of TIME", "warning"),) * (length > interval)


def _check_bolus(model: Model, source: Study, cmt: int) -> None:
    """A bolus peaks higher than an infusion, so it is no default for an input that the study only infused."""
    inputs = [entry for entry in system_of(model).inputs if entry.cmt in (None, cmt)]
    doses = source.records[source.design.dosed]
    doses = doses[doses["cmt"] == cmt] if any(entry.cmt for entry in inputs) else doses
    timed = doses[doses["delivery"] == Delivery.INFUSION]
    infused = len(doses) and np.isin(doses["delivery"], (Delivery.INFUSION, Delivery.CONSTANT_INFUSION)).all()
    if infused and not all(entry.duration or entry.rate for entry in inputs):
        hint = "--infusion 0 gives a bolus"
        if len(timed):
            hint = f"--infusion {np.median(timed['amount'] / timed['rate']):.3g} is the study's median, and {hint}"
        refuse("regimen", "the study's doses were infused, so the regimen needs an infusion time", None, hint)


def _times(regimen: Regimen, source: Study | None) -> Floats:
    """By default the last interval, or after a single dose as long as the source was sampled."""
    if regimen.times is not None:
        times: Floats = np.unique(np.array(regimen.times, float))
        if times[-1] <= (regimen.doses - 1) * (regimen.interval or 0):
            refuse("regimen", "the times end before the last dose can act", None, "give a later time, or fewer doses")
        return times
    if regimen.interval:
        steps = np.linspace(regimen.doses - 1, regimen.doses, _POINTS)
        return np.round(regimen.interval * steps, 13 - math.ceil(math.log10(regimen.interval * regimen.doses)))
    if source is None:
        refuse("regimen", "a single dose needs times, since there is no study to take them from", None)
    return np.linspace(0, source.design.sampling_times[-1], _POINTS)


def _route(regimen: Regimen, model: Model, source: Study | None) -> int:
    routes = {entry.cmt for entry in system_of(model).inputs} - {None}
    if regimen.cmt is None and len(routes) > 1:
        hint = "1 is oral and 2 intravenous" if model.route == "IVORAL" else None
        refuse(
            "regimen", f"the model has several inputs, so give cmt: {' or '.join(sorted(map(str, routes)))}", None, hint
        )
    usual = int(source.records["cmt"][source.design.dosed][0]) if source else 0
    if regimen.cmt is not None and not routes and regimen.cmt not in (usual, 1):
        refuse("regimen", f"the model has one input, ROUTE({model.route}), so cmt cannot choose another", None)
    if regimen.infusion and model.route == "ORAL" and not routes and not (source and source.records["rate"].any()):
        hint = "ROUTE(IVORAL) has both routes; a design with RATE feeds the depot at that rate"
        refuse("regimen", "the model has only an oral input, so it cannot give an intravenous infusion", None, hint)
    return regimen.cmt or next(iter(routes), None) or usual


def _derivation(
    model: Model, wanted: set[str], given: Mapping[str, object], source: Study | None
) -> tuple[tuple[tuple[str, Formula], ...], set[str]]:
    """The derived columns that must follow from new values, and the columns to supply."""
    changed, stale = {*given, *EVENT_COLUMNS, "TAD"} - {"ID"}, []
    for name, formula in model.data.derived:
        if name not in (*given, *EVENT_COLUMNS, "TAD") and (source is None or changed.intersection(formula.names())):
            changed.add(name)
            stale.append((name, formula))
    derived, needed = [], set(wanted)
    for name, formula in reversed(stale):
        if name in needed:
            if name in formula.names():
                refuse("regimen", f"{name} is derived from itself, so give it a value", None)
            derived.append((name, formula))
            needed = needed - {name} | set(formula.names())
    return tuple(reversed(derived)), needed


def _covariates(
    names: set[str], given: Mapping[str, float | str], source: Study | None, count: int, seed: int
) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for name in sorted(names):
        levels = source.levels.get(name) if source else None
        if name in given:
            columns[name] = np.repeat(np.array([value := _value(name, given[name], levels, source)]), count)
            if isinstance(value, float) and not math.isfinite(value):
                refuse("regimen", f"{name} must be a number", None)
        elif source is None and name == OCCASION:
            columns[name] = np.ones(count)
        elif source is None or name not in source.columns or "DOSE" in name:
            why = "would be the study's, not the regimen's" if source and name in source.columns else "has no value"
            refuse("regimen", f"the model uses {name}, which {why}", None, f"give it one, as in {name}=1")
        else:
            design = source.design
            rows = design.scored if name in ("CMT", "DVID") else np.ones(len(design.scored), bool)
            first = pd.Series(source.columns[name][rows]).groupby(design.subject[rows]).first()
            observed = np.unique(design.subject[design.scored])
            values = first.loc[np.random.default_rng([seed, 3]).choice(observed, count)].to_numpy()
            codes = np.nan_to_num(values, nan=-1).astype(np.int64) if levels else None
            columns[name] = np.array([*levels, "."], object)[codes] if levels else values
            if name in ("CMT", "DVID"):  # one output for all
                columns[name] = np.repeat(np.sort(columns[name])[:1], count)
    return columns


def _value(name: str, value: float | str, levels: Sequence[str] | None, source: Study | None) -> float | str:
    if levels:
        spelt = {category_key(level): level for level in levels}.get(category_key(str(value).removesuffix(".0")))
        return spelt or refuse("regimen", f'{name} is never "{value}"', None, f"it holds {', '.join(levels[:10])}")
    try:
        return float(value)
    except ValueError:
        return value if source is None else refuse("regimen", f'{name} must be a number, not "{value}"', None)
