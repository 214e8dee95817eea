"""Joins a model to its data and starting values, and has them written for another tool."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from mflc.compiler.export.coding import Coder
from mflc.compiler.export.mrgsolve import Mrgsolve
from mflc.compiler.export.nlmixr2 import Nlmixr2
from mflc.compiler.export.nonmem import Nonmem
from mflc.compiler.export.outline import outline_of
from mflc.compiler.export.program import (
    DATA,
    INPUT,
    MODEL,
    OCCASION,
    Program,
    blocks_of,
    cannot,
    stated_values,
    with_plain_inputs,
)
from mflc.compiler.export.rewriting import compares_text, rewrite, rewrite_statistics
from mflc.compiler.model import Model, Setting
from mflc.compiler.outputs import OUTPUT
from mflc.compiler.statistics import (
    CATEGORICAL,
    PREDICTION,
    TIME_AFTER_DOSE,
    Covariate,
    Statistics,
    columns_used,
    covariate_effects,
    error_cuts,
    statistics_of,
)
from mflc.compiler.statistics import OCCASION as OCCASION_COLUMN
from mflc.compiler.system import System, shape_names, system_of
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic
from mflc.grammar.formula import Formula, Name
from mflc.grammar.statements import DISCRETE
from mflc.runtime.arrays import Floats, Mask
from mflc.runtime.data.columns import BLQ_FLAGS, EVENT_COLUMNS
from mflc.runtime.data.study import Study
from mflc.runtime.export_data import Events, is_shaped
from mflc.runtime.fitting.binding import Binding, bind
from mflc.runtime.fitting.coordinates import fixed_names
from mflc.runtime.fitting.covariates import Columns, calculate
from mflc.runtime.fitting.observations import observation_columns

CODERS: Mapping[str, tuple[type[Coder], str]] = {
    "nonmem": (Nonmem, "ctl"),
    "nlmixr2": (Nlmixr2, "R"),
    "mrgsolve": (Mrgsolve, "cpp"),
}
_EVENTS = ("ID", "TIME", "DV", "AMT", "RATE", "EVID", "MDV", "CMT")
_FILE_TIME = "file_time"
_WITH_DATA = "pass the dataset"


@dataclass(frozen=True)
class Translation:
    files: dict[str, str]
    key: list[tuple[str, str, str]]  # an exported name, a code in that column or nothing, and what it stands for
    warnings: list[Diagnostic]


def translate(model: Model, study: Study | None, target: str) -> Translation:
    kind, suffix = CODERS[target]
    if model.route == "NONE":
        cannot(kind.TARGET, "a model without a drug")
    for error in model.errors.values():
        if error.autocorrelated or error.form in DISCRETE:
            cannot(kind.TARGET, f"ERROR({'AUTOCORRELATED' if error.autocorrelated else error.form})")
        if (error.form == "LTBS") != (model.error.form == "LTBS"):
            cannot(kind.TARGET, "ERROR(LTBS) for some outputs and not for others")
    if model.estimation == "SAEM" and kind is not Mrgsolve:
        cannot(kind.TARGET, "ESTIMATION(SAEM)", "export with FOCEI, and change the method there")
    if study is None:
        coder = kind(_without_data(model, kind.TARGET))
        files = {f"{MODEL}.{suffix}": coder.write()}
        notes = _method_notes(coder)
        return Translation(files, _renamed(coder), [*notes, _dosing_note(coder.program)])

    binding = bind(model, study, scoring=kind is not Mrgsolve)
    system, statistics, known = _formulas(binding)
    events = Events(binding, system, kind.TARGET)
    values, warnings = _values(binding, statistics), list(binding.diagnostics)
    ignored = np.zeros(len(study.records), bool)
    if kind is not Mrgsolve:
        ignored = _blank_samples(binding, values, warnings, kind.TARGET)
    table = events.table(ignored)
    if kind is not Nonmem:
        table["TIME"] = events.rising_times(apart=kind is Nlmixr2)

    added, doses = events.input_columns(table["TIME"].to_numpy())
    columns = {name: column[events.record] for name, column in known.items()} | added
    plain = with_plain_inputs(system, doses, kind.TARGET)
    _check_pending_doses(events, plain, statistics, columns)
    formulas = (*plain.formulas(), *statistics.parameters.values(), statistics.variance)
    read = {name for formula in formulas for name in formula.names()}.union([OCCASION] * bool(model.iov.etas))
    columns = {name: column for name, column in columns.items() if name in read}
    typical = {name: float(np.median(column)) for name, column in columns.items()}
    consumed = {*columns, *EVENT_COLUMNS, *BLQ_FLAGS, "DV", "LLOQ"}
    columns |= {name: x[events.record] for name, x in study.columns.items() if name not in consumed}
    if (table["TIME"] != events.records["time"]).any():
        columns[_FILE_TIME] = events.records["time"]
    censored = "BLQ" in table
    if kind is Nlmixr2:
        table = _for_nlmixr2(table, events)
    elif kind is Mrgsolve:
        table = table.drop(columns=["DV", "MDV", "BLQ", "LLOQ"], errors="ignore")

    # A column that the model does not read may have the name of one of its parameters.
    unread = {name: f"{name} " for name in columns if name not in typical}
    program = Program(
        binding.model,
        plain,
        statistics,
        values,
        fixed_names(model, statistics),
        tuple(table.columns),
        tuple(unread.get(name, name) for name in columns),
        typical,
        int(known[OCCASION].max()) if model.iov.etas else 0,
        float(observation_columns(model, study)["lowest"].min()),
        censored,
    )
    coder = kind(program)
    warnings += _method_notes(coder)
    text, labels = coder.write(), dict(zip(columns, map(coder.name, program.columns), strict=True))
    table = pd.concat([table, pd.DataFrame({labels[name]: x for name, x in columns.items()})], axis=1)
    key = _renamed(coder)
    key += [(labels[n], str(k), level) for n in columns for k, level in enumerate(study.levels.get(n, ()))]
    key += [("ID", str(code), name) for code, name in zip(events.ids(), study.ids, strict=True) if str(code) != name]
    missing = "-99" if kind is Nonmem else "NA"
    rows = table.to_csv(index=False, float_format="%.15G", na_rep=missing, lineterminator="\n")
    return Translation({f"{MODEL}.{suffix}": text, DATA: rows}, key, warnings)


def _formulas(binding: Binding) -> tuple[System, Statistics, dict[str, Floats]]:
    """With the data's centres and levels, and a column of 0 and 1 for each comparison with text."""
    model, columns = binding.model, Columns(binding.study)
    categorical = {e.covariate for e in covariate_effects(model) if e.form in CATEGORICAL}
    names = [*columns_used(model), *[TIME_AFTER_DOSE] * (TIME_AFTER_DOSE in binding.columns)]
    references = dict(model.references)
    covariates = {name: columns.add(name, references.get(name), categorical=name in categorical) for name in names}
    if model.other_errors:
        columns.values[OUTPUT] = binding.columns[OUTPUT]
        covariates |= {cut: Covariate(references[cut]) for cut in error_cuts(model).values()}

    def rule(node: Formula) -> Formula:
        return columns.resolve(node) if compares_text(node) else node

    system = system_of(model).rewritten(lambda formula: rewrite(formula, rule))
    statistics = rewrite_statistics(statistics_of(model, covariates), rule)
    if model.iov.etas:  # counted within each subject, as the estimator does
        occasions = pd.Series(columns.values[OCCASION_COLUMN]).groupby(binding.study.design.subject)
        columns.values[OCCASION] = occasions.transform(lambda own: pd.factorize(own)[0] + 1).to_numpy(float)
    return system, statistics, columns.values


def _stated(model: Model, statistics: Statistics) -> tuple[dict[str, float], list[str]]:
    """The values that need no data, and the parameters that are left."""
    values = stated_values(model, statistics)
    needed = (*statistics.thetas, *(name for block in blocks_of(model) for name in block.elements))
    return values, [name for name in needed if name not in values]


def _values(binding: Binding, statistics: Statistics) -> dict[str, float]:
    values, missing = _stated(binding.model, statistics)
    if not missing:
        return values
    from mflc.runtime.fitting.initial import starting_values
    from mflc.runtime.fitting.problem import Problem

    return {name: float(f"{value:.6g}") for name, value in starting_values(Problem(binding)).items()} | values


def _blank_samples(binding: Binding, values: Mapping[str, float], warnings: list[Diagnostic], target: str) -> Mask:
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


def _check_pending_doses(events: Events, plain: System, statistics: Statistics, columns: Mapping[str, Floats]) -> None:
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


def _method_notes(coder: Coder) -> Iterator[Diagnostic]:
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


def _for_nlmixr2(table: pd.DataFrame, events: Events) -> pd.DataFrame:
    if (events.copy & (events.records["steady"] > 0)).any():
        cannot(events.target, "the steady state of a split dose", "use ADDL in place of SS")
    model = events.binding.model
    table = table.assign(CMT=table["CMT"].where(table["EVID"].isin((1, 4))), DV=table["DV"].where(table["MDV"] == 0))
    if "BLQ" in table and model.data.blq == "M4" and model.error.form != "LTBS":
        table["LIMIT"] = np.where(table["BLQ"] == 1, 0, np.nan)
    return table.drop(columns="LLOQ", errors="ignore").rename(columns={"BLQ": "CENS"})


def _without_data(model: Model, target: str) -> Program:
    outline = outline_of(model)
    lacking = [f"the levels of {name}" for name in outline.categories]
    lacking += [f"the reference value of {name}" for name in outline.unknown_centres]
    lacking += ["the number of occasions"] * bool(model.iov.etas) + ["the censored samples"] * bool(model.data.blq)
    lacking += [f"the codes in {name}" for name in outline.covariates if name.startswith("[")]
    lacking += ["the doses, for an input with a density"] * any(map(is_shaped, outline.system.inputs))
    values, missing = _stated(model, outline.statistics)
    if lacking := lacking + [f"a value for {', '.join(missing)}"] * bool(missing):
        hint = _WITH_DATA + ", or state them with INIT" * bool(missing)
        refuse("no-data", f"without data, the export lacks {' and '.join(lacking)}", None, hint)
    system = with_plain_inputs(outline.system, [], target)
    columns = (*outline.covariates, *({INPUT} & set(system.names())))
    references = dict(filter(None, (*model.references, model.allometry)))
    typical = {name: x if isinstance(x := references.get(name, 1.0), int | float) else 1.0 for name in columns}
    fixed = fixed_names(model, outline.statistics)
    return Program(model, system, outline.statistics, values, fixed, _EVENTS, columns, typical)


def _dosing_note(program: Program) -> Diagnostic:
    rows = []
    for k, entry in enumerate(system_of(program.model).inputs, 1):
        rate = ", RATE -2" if entry.duration else ", RATE -1" if entry.rate else ""
        selector = f", {INPUT.upper()} {k}" * (INPUT in program.columns)
        rows.append(f"CMT {program.states.index(entry.compartment) + 1}{rate}{selector}")
    message = f"there is no dataset; in yours, each input needs its own dose records: {'; '.join(rows)}"
    message += f"; it needs the columns {', '.join(program.columns)}" * bool(program.columns)
    message += "; and DV must hold logarithms" * (program.model.error.form == "LTBS")
    return Diagnostic("export-no-data", message, None, _WITH_DATA + " to have it converted", "warning")


def _renamed(coder: Coder) -> list[tuple[str, str, str]]:
    """What the spec or the data call otherwise. Names that the export adds are in lower case."""
    names = ((theirs, ours.strip()) for ours, theirs in coder.names.items() if ours not in coder.references)
    return [(theirs, "", ours) for theirs, ours in names if theirs != ours and not ours.islower()]
