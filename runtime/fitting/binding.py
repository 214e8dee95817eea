"""A model bound to a dataset: formulas with the data's centres and levels, and each dose assigned to its inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches

import numpy as np

from mflc.compiler.catalogue import EFFECTS
from mflc.compiler.covariates import CATEGORICAL, Covariate, level_label
from mflc.compiler.families import METABOLITE, RESPONSE
from mflc.compiler.model import ErrorModel, Model
from mflc.compiler.outputs import OUTPUT, predictions_of
from mflc.compiler.statistics import (
    OCCASION,
    PREDICTION,
    TIME_AFTER_DOSE,
    Statistics,
    bare_statistics,
    columns_used,
    covariate_effects,
    error_cuts,
    shared_statistics,
    variance_names,
)
from mflc.compiler.system import AGE, System, system_of
from mflc.grammar.diagnostic import Diagnostic, MflError, Span
from mflc.grammar.formula import Formula, Name
from mflc.runtime.arrays import Floats, Integers, Mask, median
from mflc.runtime.data.study import Design, Study
from mflc.runtime.fitting.covariates import Columns
from mflc.runtime.fitting.doses import assign_doses, at_peaks, before_doses, check_routes, check_superposition
from mflc.runtime.fitting.outputs import check_outcomes, check_outputs, output_column, output_designs

_MAX_ETAS = 100


@dataclass(frozen=True, eq=False)
class Binding:
    model: Model  # with the references that the data gave
    study: Study
    statistics: Statistics
    system: System
    columns: Mapping[str, Floats]  # every name in the formulas that the data settle
    inputs: Integers  # by record, one bit for each input that takes its dose
    diagnostics: tuple[Diagnostic, ...]


def check_model(model: Model, study: Study, *, scoring: bool = True) -> list[Diagnostic]:
    """Every way in which the model and the data do not suit each other."""
    try:
        return list(bind(model, study, scoring=scoring).diagnostics)
    except MflError as error:
        return list(error.diagnostics)


def bind(model: Model, study: Study, *, scoring: bool = True) -> Binding:
    """With `scoring`, the observed values must suit the error model too."""
    names = columns_used(model)
    _require(names, study)
    columns, stated, effects = Columns(study), dict(model.references), covariate_effects(model)
    for name in sorted({e.covariate for e in effects} - {*names, TIME_AFTER_DOSE}):
        message = f"{name} names a parameter of the model, so it cannot also name a covariate"
        columns.fault("data-name", message, f"give the column another name, as in DERIVE({name}_DATA = {name})")
    _stop_on_errors(columns.diagnostics)
    categorical = {e.covariate for e in effects if e.form in CATEGORICAL}
    system, bare = system_of(model), bare_statistics(model)
    in_formulas = (*system.names(), *(n for f in (*bare.parameters.values(), bare.variance) for n in f.names()))
    timed = [TIME_AFTER_DOSE] * (TIME_AFTER_DOSE in in_formulas or TIME_AFTER_DOSE in categorical)
    covariates = {
        name: columns.add(name, stated.get(name), categorical=name in categorical) for name in (*names, *timed)
    }
    check_outputs(model, columns, scoring=scoring)
    if model.other_errors:
        columns.values[OUTPUT] = output_column(model, study)
        for dvid, cut in error_cuts(model).items():
            covariates[cut] = Covariate(stated.get(cut, median(output_designs(model, study)[dvid].sampling_times)))
    learnt = {*(e.covariate for e in effects), *error_cuts(model).values()}
    references = tuple(sorted((stated | {name: covariates[name].reference for name in learnt}).items()))
    model = model if references == model.references else replace(model, references=references)

    _check_covariates(model, covariates, columns, scoring=scoring)
    _check_clock(system, bare, columns)
    columns.diagnostics += (doubt for name, doubt in study.reading.doubts.items() if name in names)
    _stop_on_errors(columns.diagnostics)

    statistics, system = _resolved(shared_statistics(model, covariates) if learnt else bare, system, columns)
    _check_settings(model, statistics, columns)
    inputs = assign_doses(model, system, columns)
    check_superposition(model, columns)
    if model.iov.etas:
        _check_occasions(model, columns, scoring=scoring)
    if scoring:
        check_routes(model, system, inputs, columns)
        check_outcomes(model, columns)
        for dvid, design in output_designs(model, study).items():
            if (study.records["dv"][design.scored] <= 0).any():
                _check_signs(model, dvid, design, columns, at_peaks(study, system, inputs))
            _check_error(model, dvid, design, statistics, columns)
    _stop_on_errors(columns.diagnostics)
    return Binding(model, study, statistics, system, columns.values, inputs, tuple(dict.fromkeys(columns.diagnostics)))


def _resolved(statistics: Statistics, system: System, columns: Columns) -> tuple[Statistics, System]:
    """Each stays the same object if nothing in it changes, and so keeps what it has worked out."""
    parameters = {name: columns.resolve(formula) for name, formula in statistics.parameters.items()}
    variances = {dvid: columns.resolve(formula) for dvid, formula in statistics.variances.items()}
    if (parameters, variances) != (statistics.parameters, statistics.variances):
        statistics = replace(statistics, parameters=parameters, variances=variances)
    curves = [entry.density or entry.cumulative for entry in system.inputs]
    resolved = {f: f if f in curves and AGE in f.names() else columns.resolve(f) for f in system.formulas()}
    return statistics, system if list(resolved) == list(resolved.values()) else system.rewritten(resolved.__getitem__)


def _stop_on_errors(diagnostics: list[Diagnostic]) -> None:
    if any(d.severity == "error" for d in diagnostics):
        raise MflError(dict.fromkeys(diagnostics))


def _require(names: tuple[str, ...], study: Study) -> None:
    faults = []
    for name in (name for name in names if name not in study.columns):
        close = get_close_matches(name, list(study.columns), 1)
        hint = "".join(f"did you mean {other}? " for other in close) + f"the columns are {', '.join(study.columns)}"
        if name == OCCASION:
            hint = "COLUMN(OCC = name) says which column holds the occasion; " + hint
        message = f"the model uses {name}, which is neither a parameter nor a column"
        faults.append(Diagnostic("data-missing-column", message, Span(study.source, 1), hint))
    _stop_on_errors(faults)


def _check_covariates(model: Model, covariates: Mapping[str, Covariate], columns: Columns, *, scoring: bool) -> None:
    study, effects = columns.study, covariate_effects(model)
    categorical = {e.covariate for e in effects if e.form in CATEGORICAL}
    uses = [(e.covariate, e.form) for e in effects] + [(name, "POW") for name, _ in filter(None, [model.allometry])]
    for name, form in uses:
        facts, values, continuous = covariates[name], columns.values[name], form not in CATEGORICAL
        if continuous and name in categorical:
            columns.fault("covariate-kind", f"{name} is used both as a category and as a continuous covariate")
        if continuous and name in study.levels:
            code = next((k for k, label in enumerate(study.levels[name]) if not label.replace(".", "").isdigit()), 0)
            message = f"{name} holds the text '{study.levels[name][code]}', so its effect cannot be {form}"
            columns.fault(
                "covariate-text", message, "write . if it is missing, or use CAT", int((values == code).argmax())
            )
        elif form in EFFECTS and EFFECTS[form].positive and min(facts.low, float(facts.reference)) <= 0:
            hint = "write . for a missing value, or use EXP or LIN"
            columns.fault("covariate-sign", f"a power of {name} needs positive values", hint, int(values.argmin()))
        elif not scoring:
            continue
        elif not continuous and facts.reference not in facts.levels:
            held = ", ".join(map(level_label, facts.levels[:10]))
            columns.fault("covariate-level", f"{name} never has its reference level", f"it holds {held}")
        elif values.any() and not values[study.records["scored"]].any():
            message, hint = f"{name} is 0 on every sample, and those rows govern", "write . for a missing value"
            columns.fault("covariate-zero", message, hint, int(study.records["scored"].argmax()))
        elif facts.low == facts.high and any(e.covariate == name for e in effects):
            columns.warn("covariate-constant", f"{name} has one value only, so the data cannot show its effect")


def _check_clock(system: System, statistics: Statistics, columns: Columns) -> None:
    """A column holds for a whole interval between records, so it is no clock."""
    hint = "COMPARTMENT(CLOCK); FLOW(IN -> CLOCK, 1) gives flows the running time since the first record or reset"
    formulas = (*statistics.parameters.values(), *(flow.rate for flow in system.flows))
    for name in sorted({"TIME", TIME_AFTER_DOSE} & {name for formula in formulas for name in formula.names()}):
        message = f"{name} is a column and changes in steps, so a flow in it depends on when samples were taken"
        if any(name in flow.rate.names() for flow in system.flows):
            columns.fault("flow-time", message, hint)
        elif any(name in statistics.inline(flow.rate).names() for flow in system.flows):
            columns.warn("flow-time", message + ", as in NONMEM's $PK", hint)


def _check_settings(model: Model, statistics: Statistics, columns: Columns) -> None:
    stems = tuple(f"POP_{e.parameter}{e.covariate}_" for e in covariate_effects(model) if e.form in CATEGORICAL)
    for setting in model.settings:
        theta, name, value = statistics.thetas.get(setting.name), setting.name, setting.value
        if theta is None and name.startswith(stems) and name not in variance_names(model):
            message = f"{name} is not used: the data lack that level, or it is the reference"
            columns.diagnostics.append(Diagnostic("covariate-level", message, setting.span, severity="warning"))
        elif theta and value is not None and not setting.fixed and not theta.lower <= value <= theta.upper:
            message = f"{name} starts at {value:g}, outside its bounds {theta.lower:g} and {theta.upper:g}"
            columns.diagnostics.append(Diagnostic("value-bounds", message, setting.span))


def _check_occasions(model: Model, columns: Columns, *, scoring: bool) -> None:
    visits = np.unique(columns.study.design.subject + 1j * columns.values[OCCASION])
    most = int(np.bincount(visits.real.astype(int)).max())
    if most * len(model.iov.etas) > _MAX_ETAS:
        columns.fault("data-occasions", f"{most} occasions give a subject more than {_MAX_ETAS} random effects")
    if scoring and most < 2:
        columns.fault("data-occasions", "IOV needs subjects with two or more occasions, and OCC gives each one")


def _prediction(model: Model, dvid: int) -> Formula | None:
    """None is the drug's concentration."""
    return predictions_of(model.structure.extension, model.definitions).get(dvid, Name(OUTPUT))


def _is_relative(error: ErrorModel) -> bool:
    return error.form == "LTBS" or (error.variance is None and error.form in ("PROP", "POWER"))


def _check_signs(model: Model, dvid: int, design: Design, columns: Columns, peaks: Mask) -> None:
    """One output's samples of zero or less."""
    dv, error, prediction = design.records["dv"], model.errors[dvid], _prediction(model, dvid)
    measured, peaks = design.scored & ~design.records["censored"], peaks & (prediction is None)
    if (misplaced := measured & peaks & (dv == 0)).any():
        message = f"{np.count_nonzero(misplaced)} samples of 0 are scored as the peak of the bolus just above them"
        columns.warn("data-order", message, "a pre-dose sample belongs above its dose", int(misplaced.argmax()))
    if _is_relative(error):
        drugged = ~design.undosed | peaks | (not model.data.dosed or prediction == Name(RESPONSE))
        impossible = measured & ((dv <= 0) & drugged if error.form == "LTBS" else dv < 0)
        message = f"DV is {dv[impossible.argmax()]:g}, which ERROR({error.form}) cannot give"
        hint = "COLUMN(LOG_DV = DV) declares logarithms; otherwise use ERROR(COMBINED), BLQ or FILTER"
        columns.refuse(impossible, "data-sign", message, hint)


def _check_error(model: Model, dvid: int, design: Design, statistics: Statistics, columns: Columns) -> None:
    """One output's error model."""
    error = model.errors[dvid]
    if _is_relative(error) and _prediction(model, dvid) in (None, Name(METABOLITE)):  # zero before any drug
        early = design.scored & design.undosed & (model.route == "ORAL" or before_doses(columns.study))
        if count := np.count_nonzero(early):
            message = f"{count} samples precede any drug; under ERROR({error.form}) they add a constant to the OFV"
            hint = "ERROR(COMBINED) lets them inform the additive error"
            columns.warn("data-predose", message, hint, int(early.argmax()))
    sigmas = {name for name in statistics.variances[dvid].names() if name.startswith("SIGMA_")}
    if sigmas and sigmas <= {s.name for s in model.settings if s.fixed and s.value == 0}:
        columns.fault("error-none", "the residual variance is fixed at zero, so no sample has a likelihood")
    if error.autocorrelated and design.records["censored"][design.scored].any():
        columns.fault("error-censored", f"autocorrelated errors cannot be combined with BLQ({model.data.blq})")
    if PREDICTION in columns.values and PREDICTION in statistics.variance.names():
        columns.fault("data-name", "the column F hides the prediction in the error model", "rename it with DERIVE")
