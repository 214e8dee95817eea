"""A model bound to a dataset: formulas with the data's centres and levels, and each dose assigned to its inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches

import numpy as np
import pandas as pd

from mflc.compiler.catalogue import EFFECTS, RESPONSES, is_saturable
from mflc.compiler.covariates import CATEGORICAL, Covariate, level_label
from mflc.compiler.families import METABOLITE, RESPONSE
from mflc.compiler.model import Model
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
    statistics_of,
    variance_names,
)
from mflc.compiler.system import AGE, ORAL_CMT, System, system_of
from mflc.grammar.diagnostic import Diagnostic, MflError, Span
from mflc.grammar.formula import Name
from mflc.runtime.arrays import Floats, Integers, Mask
from mflc.runtime.data.study import BY_DURATION, Delivery, Design, SteadyState, Study
from mflc.runtime.fitting.covariates import Columns
from mflc.runtime.fitting.outputs import check_outcomes, check_outputs, output_column, output_designs

_MAX_INPUTS = 32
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
            covariates[cut] = Covariate(
                stated.get(cut, float(np.median(output_designs(model, study)[dvid].sampling_times)))
            )
    learnt = {*(e.covariate for e in effects), *error_cuts(model).values()}
    model = replace(model, references=tuple(sorted((stated | {n: covariates[n].reference for n in learnt}).items())))

    _check_covariates(model, covariates, columns, scoring=scoring)
    _check_clock(system, bare, columns)
    columns.diagnostics += (doubt for name, doubt in study.reading.doubts.items() if name in names)
    _stop_on_errors(columns.diagnostics)

    statistics = statistics_of(model, covariates) if covariates else bare
    parameters = {name: columns.resolve(formula) for name, formula in statistics.parameters.items()}
    variances = {dvid: columns.resolve(formula) for dvid, formula in statistics.variances.items()}
    statistics = replace(statistics, parameters=parameters, variances=variances)
    curves = [entry.density or entry.cumulative for entry in system.inputs]
    system = system.rewritten(lambda f: f if f in curves and AGE in f.names() else columns.resolve(f))

    _check_settings(model, statistics, columns)
    inputs = _assign_doses(model, system, columns)
    _check_superposition(model, columns)
    _check_kappas(model, columns)
    if scoring:
        _check_occasions(model, columns)
        _check_routes(model, system, inputs, columns)
        check_outcomes(model, columns)
        peaks = _at_peaks(study, system, inputs)
        for dvid, design in output_designs(model, study).items():
            _check_observations(model, dvid, design, statistics, columns, peaks)
    _stop_on_errors(columns.diagnostics)
    return Binding(model, study, statistics, system, columns.values, inputs, tuple(dict.fromkeys(columns.diagnostics)))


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


def _assign_doses(model: Model, system: System, columns: Columns) -> Integers:
    records, design = columns.study.records, columns.study.design
    dosed, delivery = design.dosed, records["delivery"]

    def refuse(rows: Mask, code: str, message: str, hint: str) -> None:
        if rows.any():
            columns.fault(code, message, hint, int(rows.argmax()))

    if not system.inputs:
        if dosed.any():
            columns.warn(
                "dose-route", "the model has no drug, so doses act only through TAD", None, int(dosed.argmax())
            )
        return np.zeros(len(records), np.int64)
    if len(system.inputs) > _MAX_INPUTS:
        columns.fault("dose-inputs", f"a model may have {_MAX_INPUTS} inputs")
    cmt, inputs, shares = records["cmt"], np.zeros(len(records), np.int64), np.zeros(len(records), np.int64)
    if all(entry.cmt is None for entry in system.inputs):
        coded = dosed & (cmt > 0)
        hint = "ROUTE(IVORAL) reads 1 as oral and 2 as intravenous; DOSE(compartment, cmt = n) routes any number"
        refuse(coded & (cmt != cmt[coded.argmax()]), "dose-route", "the doses go to more than one compartment", hint)
    elif model.route == "IVORAL" and not model.definitions.inputs and not cmt[dosed].any():
        refuse(dosed, "dose-route", "nothing tells oral from intravenous doses", "add ADMID or CMT: 1 oral, 2 IV")
    for k, entry in enumerate(system.inputs[:_MAX_INPUTS]):
        taken = dosed if entry.cmt is None else dosed & (np.maximum(cmt, ORAL_CMT) == entry.cmt)
        inputs |= taken.astype(np.int64) << k
        shares += taken
        doubt = columns.study.reading.doubts.get(BY_DURATION)
        if doubt and entry.bioavailability and (taken & (delivery == Delivery.INFUSION)).any():
            columns.diagnostics.append(doubt)
        own = any(i.duration or i.rate for i in model.definitions.inputs)
        if entry.density or entry.cumulative or (entry.duration and not own):
            infused = taken & np.isin(delivery, (Delivery.INFUSION, Delivery.CONSTANT_INFUSION))
            message = f"ABSORPTION({model.structure.absorption}) shapes the input itself, but this dose has a RATE"
            refuse(infused, "dose-rate", message, "for infusions use ROUTE(IV), or ROUTE(IVORAL)")
        route = "IV" if model.route == "IV" or entry.cmt not in (None, ORAL_CMT) else "ORAL"
        for kind, option, code in ((Delivery.MODELLED_RATE, "rate", -1), (Delivery.MODELLED_DURATION, "duration", -2)):
            if not getattr(entry, option):
                hint = f"PARAMETER(D1); INIT(POP_D1, 1); DOSE({route}, {option} = D1)".replace(
                    "D1", f"{option[0].upper()}1"
                )
                refuse(taken & (delivery == kind), "dose-rate", f"RATE = {code} asks the model for a {option}", hint)
    numbers = ", ".join(str(n) for n in sorted({entry.cmt or 0 for entry in system.inputs}))
    refuse(
        dosed & (shares == 0),
        "dose-route",
        "no input of the model takes this dose",
        f"its CMT must be one of {numbers}",
    )
    refuse(
        (shares > 1) & (records["rate"] > 0), "dose-rate", "a dose with a RATE cannot be split", "give it its own CMT"
    )
    return inputs


def _check_superposition(model: Model, columns: Columns) -> None:
    """Steady states add up only in a linear model. Two inhibitions of 60% would leave a negative response."""
    if not (added := columns.study.records["steady"] == SteadyState.ADD).any():
        return
    structure, extension = model.structure, model.structure.extension
    message, hint = "SS = 2 adds up steady states, which is wrong under ", "give the doses with ADDL and II"
    turnover = extension.response[2:]
    if extension.tmdd or (turnover and not (turnover == ("PRODUCTION",) and RESPONSES[extension.response[1]].linear)):
        cause = "TMDD" if extension.tmdd else "an indirect response"
        columns.fault("dose-steady", message + cause, hint, int(added.argmax()))
    elif is_saturable(structure):
        columns.warn("dose-steady", message + "saturable elimination, as in NONMEM", hint, int(added.argmax()))


def _check_routes(model: Model, system: System, inputs: Integers, columns: Columns) -> None:
    fixed = any(s.name == "POP_BIO" and s.fixed for s in model.settings)
    if model.route == "IVORAL" and len(system.inputs) == 2 and "BIO" in system.names() and not fixed:
        for bit, absent, route in ((1, "oral", "IV"), (2, "intravenous", "ORAL")):
            if not (inputs & bit).any():
                columns.fault("dose-route", f"no dose is {absent}, so the data cannot give BIO", f"use ROUTE({route})")


def _check_kappas(model: Model, columns: Columns) -> None:
    if model.iov.etas and (most := _most_occasions(columns)) * len(model.iov.etas) > _MAX_ETAS:
        columns.fault("data-occasions", f"{most} occasions give a subject more than {_MAX_ETAS} random effects")


def _check_occasions(model: Model, columns: Columns) -> None:
    if model.iov.etas and _most_occasions(columns) < 2:
        columns.fault("data-occasions", "IOV needs subjects with two or more occasions, and OCC gives each one")


def _most_occasions(columns: Columns) -> int:
    pairs = pd.DataFrame({"subject": columns.study.design.subject, "occasion": columns.values[OCCASION]})
    return int(pairs.drop_duplicates()["subject"].value_counts().max())


def _check_observations(
    model: Model, dvid: int, design: Design, statistics: Statistics, columns: Columns, peaks: Mask
) -> None:
    """Of one output."""
    records, error = columns.study.records, model.errors[dvid]
    prediction = predictions_of(model.structure.extension, model.definitions).get(dvid, Name(OUTPUT))
    measured = design.scored & ~records["censored"]
    relative = error.form == "LTBS" or (error.variance is None and error.form in ("PROP", "POWER"))
    peaks = peaks & (prediction is None)
    if (misplaced := measured & peaks & (records["dv"] == 0)).any():
        message = f"{np.count_nonzero(misplaced)} samples of 0 are scored as the peak of the bolus just above them"
        columns.warn("data-order", message, "a pre-dose sample belongs above its dose", int(misplaced.argmax()))
    vanishes = prediction in (None, Name(METABOLITE))  # before any drug
    drugged = ~design.undosed | peaks | (not model.data.dosed or prediction == Name(RESPONSE))
    impossible = measured & ((records["dv"] <= 0) & drugged if error.form == "LTBS" else records["dv"] < 0)
    if relative and impossible.any():
        message = f"DV is {records['dv'][impossible.argmax()]:g}, which ERROR({error.form}) cannot give"
        hint = "COLUMN(LOG_DV = DV) declares logarithms; otherwise use ERROR(COMBINED), BLQ or FILTER"
        columns.fault("data-sign", message, hint, int(impossible.argmax()))
    early = design.scored & design.undosed & ((model.route == "ORAL") | _before_doses(columns.study))
    if relative and early.any() and vanishes:
        message = f"{early.sum()} samples precede any drug; under ERROR({error.form}) they add a constant to the OFV"
        columns.warn(
            "data-predose", message, "ERROR(COMBINED) lets them inform the additive error", int(early.argmax())
        )
    zero = {s.name for s in model.settings if s.fixed and s.value == 0}
    if (
        sigmas := {name for name in statistics.variances[dvid].names() if name.startswith("SIGMA_")}
    ) and sigmas <= zero:
        columns.fault("error-none", "the residual variance is fixed at zero, so no sample has a likelihood")
    if error.autocorrelated and records["censored"][design.scored].any():
        columns.fault("error-censored", f"autocorrelated errors cannot be combined with BLQ({model.data.blq})")
    if PREDICTION in columns.values and PREDICTION in statistics.variance.names():
        columns.fault("data-name", "the column F hides the prediction in the error model", "rename it with DERIVE")


def _before_doses(study: Study) -> Mask:
    design = study.design
    before: Mask = np.maximum.accumulate(np.where(design.dosed, design.period, 0)) != design.period
    return before


def _at_peaks(study: Study, system: System, inputs: Integers) -> Mask:
    """The records that follow a bolus into the central compartment at the same time."""
    design, records = study.design, study.records
    direct = sum(
        1 << k
        for k, i in enumerate(system.inputs[:_MAX_INPUTS])
        if i.compartment == "CENTRAL" and not (i.lag or i.duration or i.rate or i.density or i.cumulative)
    )
    boluses = (records["delivery"] == Delivery.BOLUS) & (inputs & direct > 0)
    latest = np.maximum.accumulate(np.where(boluses, np.arange(len(records)), 0))
    peaks: Mask = boluses[latest] & (design.period[latest] == design.period)
    peaks &= records["time"][latest] == records["time"]
    return peaks
