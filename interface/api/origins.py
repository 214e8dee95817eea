"""What a simulation, a design or a refit starts from: a model with values, and the study to run it on."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from mflc.api.fitting import load
from mflc.compiler.model import Model
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic
from mflc.inputs.defaults import SUBJECTS
from mflc.inputs.loading import Data, Spec, only_model, read_data, read_spec
from mflc.results.fits import Fit, Run
from mflc.runtime.data.study import Study
from mflc.runtime.evaluation import regimen


@dataclass(frozen=True)
class Origin:
    model: Model
    study: Study | None
    warnings: tuple[Diagnostic, ...]
    folder: Path | None = None


def opened(source: Spec | Fit | Run) -> Spec | Fit | Run:
    """A run folder stands for the result that it holds."""
    return load(source) if isinstance(source, str | os.PathLike) and source and os.path.isdir(source) else source


def origin_of(source: Spec | Fit | Run, data: Data | None, route: str | None) -> Origin:
    if not isinstance(source := opened(source), Fit | Run):
        checked = read_data(read_spec(source, data, route=route, fitting=True), need_dv=False, required=False)
        warnings = checked.warnings()
        return Origin(only_model(checked.space), checked.study, warnings)
    if data is not None or route is not None:
        refuse("bad-argument", "a fit has its own data and route", None, "a dataset to simulate is the design")
    fit = source.final
    if fit.status == "failed":
        refuse("fit-failed", f"the model could not be fitted: {fit.failure}", None)
    doubts = [d for d in source.warnings if d.code in ("partial-run", "unsound-fit")]
    if fit.status not in ("converged", "evaluated"):
        doubts.append(Diagnostic("not-converged", f"these estimates are {fit.status}", severity="warning"))
    return Origin(fit.model, fit.study, tuple(doubts), source.folder)


def new_study(origin: Origin, options: Mapping[str, Any], subjects: int | None) -> Study | None:
    """Of the dataset `design` or the regimen among the options of `simulate` or `design`. None for the origin's own."""
    design, covariates = options["design"], options["covariates"] or {}
    stated = {field.name: options[field.name] for field in fields(regimen.Regimen)}
    if stated["dose"] is None:
        if subjects or covariates or any(x is not None and x is not False for x in stated.values()):
            hint = "without one, leave out the regimen's other options"
            refuse("regimen", "a new regimen needs its dose", None, hint)
        if design is None and origin.study is None:
            refuse("no-data", "there is nothing to simulate or evaluate", None, "pass --data, --design or --dose")
        return None if design is None else regimen.read_design(design, origin.model.data)
    if design is not None:
        refuse("regimen", "give a regimen by its dose or as a design, not both", None)
    if not stated["doses"]:
        stated["doses"] = regimen.usual_doses(stated["interval"], stated["steady_state"], stated["times"])
    given = regimen.Regimen(**stated)
    return regimen.study_of(given, origin.model, origin.study, subjects or SUBJECTS, covariates, options["seed"])
