"""A study's standard form: its subjects in an order, and its values in units, that the data themselves choose.

Fits work on it, since being equal in exact arithmetic is not enough. Where the OFV has many optima, rounding error
decides between them. In this form, another file order or a power of ten in a unit leaves every bit of the work alike.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from mflc.compiler.catalogue import unit_of
from mflc.compiler.model import Definitions, Model, Setting
from mflc.compiler.statistics import CORRELATION_HALF_LIFE
from mflc.compiler.system import system_of
from mflc.runtime.arrays import Floats, Integers
from mflc.runtime.data.study import Study, per_study
from mflc.runtime.fitting.binding import Binding
from mflc.runtime.fitting.result import Estimate

_OFV_GRID = 2.0**-30  # sums of its multiples are exact, so that equal OFVs stay equal in any unit


@dataclass(frozen=True, eq=False)
class StandardForm:
    study: Study
    rows: Integers  # where its records and its subjects are in the original
    subjects: Integers
    powers: tuple[int, int, int] | None  # of ten, in its units of time, dose and DV; None keeps the data's

    def binding(self, binding: Binding) -> Binding:
        """Columns keep their units, since built-in formulas make pure numbers of them."""
        binding, model = rebound(binding, self.study, self.rows), binding.model
        if self.powers is None:
            return binding
        values = self._inward(model, {s.name: s.value for s in model.settings if s.value is not None})
        settings = tuple(Setting(s.name, values.get(s.name), s.fixed, s.span) for s in model.settings)
        if model.data.scale == 1:
            return replace(binding, model=replace(model, settings=settings))
        model = replace(model, settings=settings, data=replace(model.data, scale=1.0))
        return replace(binding, model=model, system=system_of(model))

    def parent(self, fit: Estimate) -> Estimate:
        """What a child needs of it."""
        parameters, ofv = self._inward(fit.model, fit.parameters), fit.ofv + fit.jacobian - self._shifts()[1]
        etas = {name: eta[self.subjects] for name, eta in fit.etas.items()}
        return replace(fit, parameters=parameters, ofv=ofv, jacobian=0.0, etas=etas)

    def outward(self, fit: Estimate, stated: Model) -> Estimate:
        rounded = {name: self._rounded(value) for name, value in fit.parameters.items()}
        values = {name: self._rounded(x * self._unit(name, stated, rounded), 15) for name, x in rounded.items()}
        values |= {s.name: s.value for s in stated.settings if s.fixed and s.value is not None and s.name in values}
        settings = tuple(Setting(name, value, name in fit.fixed) for name, value in values.items())
        (shifts, shift), logarithmic, back = self._shifts(), stated.error.form == "LTBS", self.subjects.argsort()
        return replace(
            fit,
            model=replace(fit.model, settings=settings, data=stated.data),
            parameters=values,
            ofv=_on_grid(fit.ofv) + shift * (not logarithmic),
            jacobian=_on_grid(fit.jacobian) + shift * logarithmic,
            etas={name: eta[back] for name, eta in fit.etas.items()},
            subject_ofvs=(fit.subject_ofvs + shifts * (not logarithmic))[back],
            levels={k: x * 10.0 ** (self.powers[2] if self.powers else 0) for k, x in fit.levels.items()},
        )

    def _inward(self, model: Model, values: Mapping[str, float]) -> dict[str, float]:
        return {name: self._rounded(value / self._unit(name, model, values)) for name, value in values.items()}

    def _rounded(self, value: float, digits: int = 13) -> float:
        """So that an estimate comes back from the data's units unchanged."""
        return float(f"{value:.{digits}g}") if self.powers else value

    def _unit(self, name: str, model: Model, values: Mapping[str, float]) -> float:
        if self.powers is None:
            return 1.0
        time, dose, level = self.powers
        if unit := _dimension(name, model):
            km = level - round(math.log10(model.data.scale))
            powers = {"time": time, "rate": -time, "volume": dose - km, "clearance": dose - km - time}
            return 10.0 ** (km if unit == "concentration" else powers[unit])
        power = 2.0 * (name == "SIGMA_ADD" and model.error.form != "LTBS")
        if name == "SIGMA_PROP" and model.error.form == "POWER":
            power = 2 - 2 * values.get("POP_POWER", 1.0)
        return math.pow(10, min(max(power * level, -250), 250))

    def _shifts(self) -> tuple[Floats, float]:
        """What DV's unit adds to each subject's OFV, and to the whole."""
        each, counts = 2 * math.log(10) * (self.powers[2] if self.powers else 0), self.study.design.measured_counts
        return each * counts.astype(float), _on_grid(each * int(counts.sum()))


def standard_form(model: Model, study: Study) -> StandardForm:
    return _standard_form(study, _has_known_dimensions(model))


@per_study
def _standard_form(study: Study, converts: bool) -> StandardForm:
    converted, powers = _converted(study) if converts else (study, None)
    order = converted.design.order
    return StandardForm(*of_subjects(converted, order), order, powers)


def of_subjects(study: Study, subjects: Integers) -> tuple[Study, Integers]:
    """These subjects in this order, and where their records were."""
    counts = study.starts[subjects + 1] - study.starts[subjects]
    starts = np.append(0, np.cumsum(counts))
    rows = np.repeat(study.starts[subjects] - starts[:-1], counts) + np.arange(starts[-1])
    ids, columns = tuple(study.ids[i] for i in subjects.tolist()), {name: c[rows] for name, c in study.columns.items()}
    records = study.records.take(rows)  # many times faster than indexing
    lines = study.lines[rows]
    return replace(study, records=records, starts=starts, ids=ids, lines=lines, columns=columns, whole=None), rows


def rebound(binding: Binding, part: Study, rows: Integers) -> Binding:
    columns = {name: column[rows] for name, column in binding.columns.items()}
    return replace(binding, study=part, columns=columns, inputs=binding.inputs[rows])


def _dimension(theta: str, model: Model) -> str | None:
    unit = unit_of(theta[4:], model.structure) if theta.startswith("POP_") else "other"
    return "time" if theta == CORRELATION_HALF_LIFE else None if unit in ("number", "other") else unit


def _has_known_dimensions(model: Model) -> bool:
    etas = (eta for eta in (*model.iiv.etas, *model.iov.etas) if _dimension(f"POP_{eta.parameter}", model))
    return not (
        model.definitions != Definitions()
        or model.forms
        or model.structure.extension.statements()
        or any(unit_of(name, model.structure) == "other" for name in system_of(model).names())
        or model.error.form not in ("ADD", "PROP", "COMBINED", "POWER", "LTBS")
        or model.error.variance
        or any(eta.form not in ("EXP", "PROP") for eta in etas)
        or any(e.operator == "+" or _dimension(f"POP_{e.parameter}{e.covariate}", model) for e in model.covariates)
        or (model.error.form == "POWER" and any(s.name == "SIGMA_PROP" and s.fixed for s in model.settings))
    )


def _converted(study: Study) -> tuple[Study, tuple[int, int, int]]:
    design, records = study.design, study.records.copy()
    typical = design.sampling_times[len(design.sampling_times) // 2]
    sizes = typical, records["amount"].max() or records["rate"].max() * typical or 1.0, design.level
    time, dose, level = (min(max(round(math.log10(size)), -90), 90) for size in sizes)
    for name, power in (("time", time), ("interval", time), ("amount", dose), ("rate", dose - time)):
        if records[name].any():
            # Only the error of a conversion goes, since more could move a sample across a repeated dose.
            exact = records[name] / 10.0**power
            short = _to_digits(exact, 13)
            records[name] = np.where(np.abs(short - exact) <= 2e-15 * np.abs(exact), short, exact)
    for name in ("dv", "limit"):
        records[name] = _to_digits(records[name] / 10.0**level, 10)
    return replace(study, records=records), (time, dose, level)


def _to_digits(values: Floats, digits: int) -> Floats:
    scales = 10.0 ** (digits - 1 - np.floor(np.log10(np.maximum(np.abs(values), 1e-200))))
    rounded: Floats = np.round(values * scales) / scales
    return rounded


def _on_grid(ofv: float) -> float:
    return ofv - math.remainder(ofv, _OFV_GRID) if math.isfinite(ofv) else ofv
