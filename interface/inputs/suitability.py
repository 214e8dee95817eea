"""Whether a space's models suit the study. Every fault is raised before the first fit."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from mflc.compiler.model import Model
from mflc.compiler.space import Space
from mflc.grammar.diagnostic import Diagnostic, in_order, raise_errors
from mflc.inputs.loading import Checked, only_model

if TYPE_CHECKING:
    import pandas as pd

    from mflc.runtime.data.study import Study


@dataclass(frozen=True)
class Ready:
    space: Space
    data: Path | pd.DataFrame
    study: Study
    warnings: tuple[Diagnostic, ...]


def ready_to_fit(checked: Checked, *, scoring: bool = True) -> Ready:
    warnings, space, study = checked.warnings(), checked.space, checked.study
    assert study and checked.data is not None
    return Ready(space, checked.data, study, in_order((*warnings, *_doubts([only_model(space)], study, scoring))))


def ready_to_search(checked: Checked) -> Ready:
    """An option that the data cannot bear is a warning, unless no structure suits them, or no IOV where it is open."""
    from mflc.runtime.steps.strategy import examples

    warnings, space, study = checked.warnings(), checked.space, checked.study
    assert study and checked.data is not None
    warnings += _doubts(space, study)
    for step, models in examples(space).items():
        if step == "IOV" and models:
            _doubts(models, study)
        warnings += tuple(_softened(d) for found in _faults(models, study) for d in found if d.severity == "error")
    return Ready(space, checked.data, study, in_order(warnings))


def _faults(models: Iterable[Model], study: Study, scoring: bool = True) -> list[tuple[Diagnostic, ...]]:
    from mflc.runtime.fitting.binding import check_model

    return [tuple(check_model(model, study, scoring=scoring)) for model in models]


def _doubts(models: Iterable[Model], study: Study, scoring: bool = True) -> tuple[Diagnostic, ...]:
    """Raises if none of the models suits the data."""
    faults = _faults(models, study, scoring)
    everything = in_order(d for found in faults for d in found)
    if all(any(d.severity == "error" for d in found) for found in faults):
        raise_errors(everything)
    return tuple(_softened(d) if d.severity == "error" else d for d in everything)


def _softened(error: Diagnostic) -> Diagnostic:
    return replace(error, message=f"some candidates cannot be fitted: {error.message}", severity="warning")
