"""The columns that likelihood kernels read, and with them the floors that keep every likelihood finite."""

from collections.abc import Mapping

import numpy as np

from mflc.compiler.model import Model
from mflc.runtime.arrays import Floats
from mflc.runtime.data.formulas import OPERATIONS
from mflc.runtime.data.study import Design, Study, per_study
from mflc.runtime.fitting.outputs import output_designs, with_error

_OWN_COLUMNS = ("LTBS", "POISSON", "BINARY")


def observation_columns(model: Model, study: Study) -> Mapping[str, Floats]:
    """The floors depend on the data alone, so no parameter can move them. Each output has its own."""
    columns: dict[str, Floats] = {}
    for dvid, design in output_designs(model, study).items():
        error = model.errors[dvid]
        own = _of_output(study, design, error.form * (error.form in _OWN_COLUMNS), error.autocorrelated)
        columns |= {
            n: np.where(design.scored, column, columns[n]) if n in columns else column for n, column in own.items()
        }
    return columns


@per_study
def _of_output(study: Study, design: Design, form: str, autocorrelated: bool) -> Mapping[str, Floats]:
    dv, smallest, logarithmic = study.records["dv"], design.concentrations[0], form == "LTBS"
    early = design.scored & design.undosed
    # A DV of zero is known no better than the smallest measured value with a CV of 10%.
    floor = np.where(dv > 0, smallest / 1000, smallest / 10) ** 2
    censored = study.records["censored"]
    squares = dv[early & ~censored] ** 2
    background = max(squares.mean(), (smallest / 10) ** 2) if squares.size else 1.0
    observed = np.log(np.where(dv > 0, dv, smallest)) if logarithmic else dv
    columns = {
        "observed": observed,
        "floor": np.full_like(floor, 1e-12) if form in _OWN_COLUMNS else floor,
        "lowest": np.full_like(floor, smallest / 1000),
        "undosed": early.astype(float),
        "blank": np.where(censored, 0, np.log(background) + dv**2 / background - 2 * observed * logarithmic),
    }
    if form == "POISSON":
        columns["blank"] = 2 * OPERATIONS["LGAMMA"](np.abs(dv) + 1)
    if autocorrelated:
        rows = np.flatnonzero(design.scored)
        gaps = np.diff(study.records["time"][rows], prepend=0)
        output = study.columns.get("DVID", np.zeros(len(dv)))[rows]
        apart = (np.diff(design.period[rows], prepend=0) != 0) | (gaps == 0) | (np.abs(np.diff(output, prepend=0)) > 0)
        columns["elapsed"] = np.zeros_like(floor)
        columns["elapsed"][rows] = np.where(apart, 1e100, gaps)  # replicates and new periods are independent
    return columns


def log_jacobian(model: Model, study: Study) -> float:
    """What makes the OFV of log-transformed values that of the values themselves."""
    if all(error.form != "LTBS" for error in model.errors.values()):
        return 0.0
    measured = study.records["scored"] & ~study.records["censored"] & with_error(model, study, "LTBS")
    return float(2 * observation_columns(model, study)["observed"][measured].sum())
