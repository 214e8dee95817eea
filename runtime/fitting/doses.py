"""Which of a model's inputs takes each dose, and the doses that it cannot take."""

import numpy as np

from mflc.compiler.catalogue import RESPONSES, is_saturable
from mflc.compiler.model import Input, Model
from mflc.compiler.system import ORAL_CMT, System
from mflc.runtime.arrays import Integers, Mask
from mflc.runtime.data.study import BY_DURATION, Delivery, SteadyState, Study
from mflc.runtime.fitting.covariates import Columns

_MAX_INPUTS = 32
_WITH_RATE = (Delivery.INFUSION, Delivery.CONSTANT_INFUSION)


def assign_doses(model: Model, system: System, columns: Columns) -> Integers:
    """By record, one bit for each input that takes its dose."""
    records, design = columns.study.records, columns.study.design
    dosed, cmt, inputs = design.dosed, records["cmt"], np.zeros(len(records), np.int64)
    if not system.inputs:
        if dosed.any():
            message = "the model has no drug, so doses act only through TAD"
            columns.warn("dose-route", message, None, int(dosed.argmax()))
        return inputs
    if len(system.inputs) > _MAX_INPUTS:
        columns.fault("dose-inputs", f"a model may have {_MAX_INPUTS} inputs")
    routed = any(entry.cmt is not None for entry in system.inputs)
    if not routed and cmt.any():
        coded, message = dosed & (cmt > 0), "the doses go to more than one compartment"
        hint = "ROUTE(IVORAL) reads 1 as oral and 2 as intravenous; DOSE(compartment, cmt = n) routes any number"
        columns.refuse(coded & (cmt != cmt[coded.argmax()]), "dose-route", message, hint)
    elif routed and model.route == "IVORAL" and not model.definitions.inputs and not cmt[dosed].any():
        message = "nothing tells oral from intravenous doses"
        columns.refuse(dosed, "dose-route", message, "add ADMID or CMT: 1 oral, 2 IV")
    for k, entry in enumerate(system.inputs[:_MAX_INPUTS]):
        taken = dosed if entry.cmt is None else dosed & (np.maximum(cmt, ORAL_CMT) == entry.cmt)
        inputs[taken] |= 1 << k
        if design.deliveries != {Delivery.BOLUS}:
            _check_rates(model, entry, taken, columns)
    if routed:
        hint = f"its CMT must be one of {', '.join(map(str, sorted({entry.cmt or 0 for entry in system.inputs})))}"
        columns.refuse(dosed & (inputs == 0), "dose-route", "no input of the model takes this dose", hint)
    if len(system.inputs) > 1:
        split = (np.bitwise_count(inputs) > 1) & (records["rate"] > 0)
        columns.refuse(split, "dose-rate", "a dose with a RATE cannot be split", "give it its own CMT")
    return inputs


def _check_rates(model: Model, entry: Input, taken: Mask, columns: Columns) -> None:
    delivery = columns.study.records["delivery"]
    doubt = columns.study.reading.doubts.get(BY_DURATION)
    if doubt and entry.bioavailability and (taken & (delivery == Delivery.INFUSION)).any():
        columns.diagnostics.append(doubt)
    own = any(i.duration or i.rate for i in model.definitions.inputs)
    if entry.density or entry.cumulative or (entry.duration and not own):
        message = f"ABSORPTION({model.structure.absorption}) shapes the input itself, but this dose has a RATE"
        hint = "for infusions use ROUTE(IV), or ROUTE(IVORAL)"
        columns.refuse(taken & np.isin(delivery, _WITH_RATE), "dose-rate", message, hint)
    route = "IV" if model.route == "IV" or entry.cmt not in (None, ORAL_CMT) else "ORAL"
    for kind, option, code in ((Delivery.MODELLED_RATE, "rate", -1), (Delivery.MODELLED_DURATION, "duration", -2)):
        if kind in columns.study.design.deliveries and not getattr(entry, option):
            name, message = f"{option[0].upper()}1", f"RATE = {code} asks the model for a {option}"
            hint = f"PARAMETER({name}); INIT(POP_{name}, 1); DOSE({route}, {option} = {name})"
            columns.refuse(taken & (delivery == kind), "dose-rate", message, hint)


def check_superposition(model: Model, columns: Columns) -> None:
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


def check_routes(model: Model, system: System, inputs: Integers, columns: Columns) -> None:
    fixed = any(s.name == "POP_BIO" and s.fixed for s in model.settings)
    if model.route == "IVORAL" and len(system.inputs) == 2 and "BIO" in system.names() and not fixed:
        for bit, absent, route in ((1, "oral", "IV"), (2, "intravenous", "ORAL")):
            if not (inputs & bit).any():
                columns.fault("dose-route", f"no dose is {absent}, so the data cannot give BIO", f"use ROUTE({route})")


def before_doses(study: Study) -> Mask:
    design = study.design
    before: Mask = np.maximum.accumulate(np.where(design.dosed, design.period, 0)) != design.period
    return before


def at_peaks(study: Study, system: System, inputs: Integers) -> Mask:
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
