"""What another tool cannot run, or would run otherwise than mflc."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from mflc.compiler.export.coding import Coder
from mflc.compiler.export.mrgsolve import Mrgsolve
from mflc.compiler.export.nlmixr2 import Nlmixr2
from mflc.compiler.export.program import (
    INPUT,
    OCCASION,
    Program,
    cannot,
)
from mflc.compiler.model import Model, Setting
from mflc.compiler.statistics import (
    PREDICTION,
    Statistics,
)
from mflc.compiler.system import System, shape_names, system_of
from mflc.grammar.diagnostic import Diagnostic
from mflc.grammar.formula import Formula, Name
from mflc.grammar.statements import DISCRETE
from mflc.runtime.arrays import Floats, Mask
from mflc.runtime.export.events import Events, is_shaped
from mflc.runtime.fitting.binding import Binding
from mflc.runtime.fitting.covariates import calculate
from mflc.runtime.fitting.observations import observation_columns


def check_supported(model: Model, kind: type[Coder]) -> None:
    if model.route == "NONE":
        cannot(kind.TARGET, "a model without a drug")
    for error in model.errors.values():
        if error.autocorrelated or error.form in DISCRETE:
            cannot(kind.TARGET, f"ERROR({'AUTOCORRELATED' if error.autocorrelated else error.form})")
        if (error.form == "LTBS") != (model.error.form == "LTBS"):
            cannot(kind.TARGET, "ERROR(LTBS) for some outputs and not for others")
    if model.estimation == "SAEM" and kind is not Mrgsolve:
        cannot(kind.TARGET, "ESTIMATION(SAEM)", "export with FOCEI, and change the method there")


def blank_samples(binding: Binding, values: Mapping[str, float], warnings: list[Diagnostic], target: str) -> Mask:
    """Samples before any drug, where the error vanishes: a constant in mflc's OFV, and a division by zero elsewhere."""
    model, study, statistics = binding.model, binding.study, binding.statistics
    design = study.design
    blank: Mask = np.zeros(len(study.records), bool)
    variance, logarithmic = statistics.inline(statistics.variance), model.error.form == "LTBS"

    def variances(predictions: Floats | float) -> Floats:
        known = dict.fromkeys(variance.names(), 0.0) | dict(values) | dict(binding.columns)
        return calculate(variance, known | {PREDICTION: predictions})

    if not logarithmic and (variances(0.0) > 0).all():
        return blank
    from mflc.runtime.fitting.estimation import predict

    predictions = np.zeros(len(blank))
    predictions[design.scored] = predict(replace(model, settings=tuple(map(Setting, values, values.values()))), study)
    blank[design.scored & design.undosed & (predictions == 0) & (logarithmic | (variances(predictions) == 0))] = True
    floors = observation_columns(model, study)
    if blank.any():
        message = (
            f"{blank.sum()} samples before any drug have no error under this model, and are exported unscored: "
            f"the OFV in {target} is mflc's minus {floors['blank'][blank].sum():.4f}"
        )
        warnings.append(Diagnostic("export-differs", message, study.span(int(blank.argmax())), None, "warning"))
    floored = design.scored & ~blank & (variances(predictions) < floors["floor"])
    if floored.any() and not logarithmic:
        message = f"the typical prediction of {floored.sum()} samples is near zero, where only mflc floors the variance"
        hint = "ERROR(COMBINED) needs no floor"
        warnings.append(Diagnostic("export-differs", message, study.span(int(floored.argmax())), hint, "warning"))
    return blank


def check_pending_doses(events: Events, plain: System, statistics: Statistics, columns: Mapping[str, Floats]) -> None:
    """mflc settles a dose on its record. Other tools read its bioavailability and duration when it is given."""

    def sources(formula: Formula | None) -> Iterator[str]:
        names = statistics.inline(formula).names() if formula else ()
        return (OCCASION if name.startswith("KAPPA_") else name for name in names)

    for k, entry in enumerate(events.system.inputs):
        merged = next(other for other in plain.inputs if other.compartment == entry.compartment)
        given = [merged.bioavailability, merged.duration, merged.rate]
        if is_shaped(entry):
            given = [entry.bioavailability, entry.lag, *map(Name, shape_names(entry))]
        checks = [(name, bool(entry.lag)) for formula in given for name in sources(formula)]
        for name, lagged in (*checks, *((name, False) for name in sources(merged.lag))):
            if name in columns and events.outlasts(k, columns[name], lagged=lagged):
                cause = {INPUT: "another input to it", OCCASION: "IOV"}.get(name, f"a change in {name}")
                dose = events.shape(entry) if is_shaped(entry) else f"a lagged or repeated dose to {entry.compartment}"
                cannot(events.target, f"{dose} with {cause} before the dose has arrived")


def method_notes(coder: Coder) -> Iterator[Diagnostic]:
    """Where the target has the same model, and another way to estimate it."""
    program = coder.program
    method, statistics = program.model.estimation, program.statistics
    if program.model.sequential and not isinstance(coder, Mrgsolve):
        message = f"mflc fits the drug first, and {coder.TARGET} will fit it together with the response"
        yield Diagnostic("export-differs", message, None, "FIX the drug's parameters to hold them", "warning")
    if not isinstance(coder, Nlmixr2):
        return
    if program.censored or method == "LAPLACE":
        cause = "mflc fits this model by Laplace's method and nlmixr2 by FOCE-I"
    elif method == "FOCE" and {PREDICTION, *program.etas} & set(statistics.inline(statistics.variance).names()):
        cause = "nlmixr2's FOCE treats a residual variance that depends on the etas unlike mflc's and NONMEM's"
    else:
        return
    yield Diagnostic("export-differs", f"{cause}, so their OFVs differ", severity="warning")


def dosing_note(program: Program) -> Diagnostic:
    rows = []
    for k, entry in enumerate(system_of(program.model).inputs, 1):
        rate = ", RATE -2" if entry.duration else ", RATE -1" if entry.rate else ""
        selector = f", {INPUT.upper()} {k}" * (INPUT in program.columns)
        rows.append(f"CMT {program.states.index(entry.compartment) + 1}{rate}{selector}")
    message = f"there is no dataset; in yours, each input needs its own dose records: {'; '.join(rows)}"
    message += f"; it needs the columns {', '.join(program.columns)}" * bool(program.columns)
    message += "; and DV must hold logarithms" * (program.model.error.form == "LTBS")
    return Diagnostic("export-no-data", message, None, "pass the dataset to have it converted", "warning")
