"""Which samples belong to which of a model's outputs."""

import numpy as np

from mflc.compiler.model import Model
from mflc.compiler.outputs import OUTPUT
from mflc.compiler.statistics import columns_used
from mflc.grammar.statements import DISCRETE
from mflc.runtime.arrays import Floats, Mask
from mflc.runtime.data.study import Design, Study, per_study
from mflc.runtime.fitting.covariates import Columns


def output_column(model: Model, study: Study) -> Floats:
    """Each record's output, a key of `model.errors`. It is 1 on another record than a sample that names none."""
    column = study.columns.get(OUTPUT) if model.other_errors else None
    if column is None:
        return np.ones(len(study.records))
    return np.where(study.records["scored"] | np.isin(column, list(model.errors)), column, 1.0)


def output_designs(model: Model, study: Study) -> dict[int, Design]:
    """By DVID, the design in which only that output's samples count."""
    design = study.design
    if not model.other_errors:
        return {1: design}
    outputs = output_column(model, study)
    return {dvid: design.of_output(dvid, outputs == dvid) for dvid in model.errors}


def with_error(model: Model, study: Study, *forms: str) -> Mask:
    """The records whose output has one of these error forms."""
    outputs = [dvid for dvid, error in model.errors.items() if error.form in forms]
    if not model.other_errors:
        return np.full(len(study.records), bool(outputs))
    return np.isin(output_column(model, study), outputs)


def check_outputs(model: Model, columns: Columns, *, scoring: bool) -> None:
    """No sample may be scored against another output's prediction."""
    study, own = columns.study, model.definitions
    scored, several = study.records["scored"], bool(model.other_errors)
    listed = ", ".join(map(str, model.errors))
    if several and OUTPUT in study.levels:
        label = study.levels[OUTPUT][0]
        hint = f'number them, as in DERIVE(DVID = IF(DVID == "{label}", 1, 2))'
        columns.fault("data-outputs", f"DVID holds text, and the model's outputs are {listed}", hint)
    elif several and OUTPUT in study.columns:
        codes = output_column(model, study)
        if (stray := ~np.isin(codes, list(model.errors))).any():
            code = codes[stray.argmax()]
            message = f"this sample has {'no DVID' if np.isnan(code) else f'DVID {code:g}'}"
            hint = "drop it with FILTER, renumber it with DERIVE, or add PREDICTION(formula, dvid = n)"
            columns.fault("data-outputs", f"{message}, and the model's outputs are {listed}", hint, int(stray.argmax()))
        for dvid in (dvid for dvid in model.errors if scoring and not (scored & (codes == dvid)).any()):
            hint = "to fit a response alone, write PREDICTION(RESPONSE) and FIX the drug's parameters"
            columns.fault(
                "data-outputs", f"no sample has DVID {dvid}", hint if model.structure.extension.response else None
            )
    elif several and scoring:
        hint = "COLUMN(DVID = name) says which column tells them apart"
        columns.fault("data-outputs", f"the model has the outputs {listed}, and the dataset has no DVID", hint)
    else:
        read = columns_used(model) if own.prediction else ()
        for name in (OUTPUT, "CMT"):
            if name in study.columns and (found := _mixed_codes(study, name)):
                codes, coded, other = found
                if not any(_tells_apart(columns.values[column][coded], codes) for column in read):
                    lack = "no DVID" if several else "the model one output"
                    hint = f"keep one with FILTER({name} == ...), or add PREDICTION(formula, dvid = 2)"
                    columns.refuse(other, "data-outputs", f"the samples have more than one {name}, and {lack}", hint)
                break


@per_study
def _mixed_codes(study: Study, name: str) -> tuple[Floats, Mask, Mask] | None:
    """If the samples have more than one: their codes, their records, and those whose code is not the first."""
    codes = np.nan_to_num(study.columns[name], nan=float(name == OUTPUT and name not in study.levels))
    coded = study.design.scored & ((codes > 0) | (name == OUTPUT or name in study.levels))  # a CMT of 0 is the default
    other = coded & (codes != codes[coded.argmax()])
    return (codes[coded], coded, other) if other.any() else None


def _tells_apart(values: Floats, codes: Floats) -> bool:
    return len(np.unique(values + 1j * codes)) == len(np.unique(values))


def check_outcomes(model: Model, columns: Columns) -> None:
    """Counts are whole numbers, and binary outcomes 0 or 1."""
    if all(error.form not in DISCRETE for error in model.errors.values()):
        return
    records = columns.study.records
    dv = records["dv"]
    for form, wrong, rule in (
        ("POISSON", (dv < 0) | (dv % 1 != 0), "a whole number from 0 up"),
        ("BINARY", (dv != 0) & (dv != 1), "0 or 1"),
    ):
        rows = records["scored"] & with_error(model, columns.study, form)
        if (wrong := rows & wrong).any():
            message = f"DV is {dv[wrong.argmax()]:g}, and ERROR({form}) needs {rule}"
            hint = f"name the output that it is meant for, as in ERROR({form}, dvid = 2)"
            columns.refuse(wrong, "data-outcome", message, hint if model.other_errors else None)
        else:
            columns.refuse(rows & records["censored"], "error-censored", f"ERROR({form}) takes no censored sample")
