"""The search for the residual error by direct fits of every option."""

from collections.abc import Sequence

import numpy as np

from mflc.compiler.choices import Choices
from mflc.compiler.model import Model
from mflc.compiler.statistics import TIME_AFTER_DOSE, cut_of
from mflc.runtime.fitting.outputs import output_designs
from mflc.runtime.search import Routine
from mflc.runtime.steps.visit import Visit

_GROUPS, _FINE_GROUPS = 4, 32


def direct(visit: Visit) -> Routine[None]:
    """One output after another, as each error informs the others only through the etas."""
    for dvid in visit.incumbent.errors:
        yield from _search(visit, dvid)


def _search(visit: Visit, dvid: int) -> Routine[None]:
    choices, given, cuts = visit.choices, visit.incumbent, cuts_of(visit, dvid)
    models, finer = list(choices.errors(given, cuts, dvid)), [*cuts, *cuts_of(visit, dvid, fine=True)]

    def neighbours(model: Model) -> list[Model]:
        """The cut is refined only once it has earned its place, so that the many cuts do not let it in by chance."""
        refined = (
            choices.errors(given, _close_cuts(model, finer, dvid), dvid) if model.errors[dvid].time_varying else ()
        )
        return [other for other in dict.fromkeys((*models, *refined)) if len(differences(model, other, dvid)) == 1]

    field = [given]
    if not visit.path.has_run(visit.step):
        field += yield from visit.screen(models, given)
    field += yield from visit.climb([(yield from visit.best(field))], neighbours, detours=0)
    yield from visit.choose(field, "error models" + f" of DVID {dvid}" * bool(visit.incumbent.other_errors))


def _close_cuts(model: Model, offered: Sequence[float | None], dvid: int) -> list[float]:
    """The model's own, and two on either side."""
    cuts = sorted({cut for cut in (cut_of(model, dvid), *offered) if isinstance(cut, float)})
    at = cuts.index(cut) if isinstance(cut := cut_of(model, dvid), float) else 0
    return cuts[max(at - 2, 0) : at + 3]


def recut(choices: Choices, model: Model, cuts: Sequence[float | None], dvid: int) -> list[Model]:
    """With the time at which its error changes moved a little."""
    others = choices.errors(model, _close_cuts(model, cuts, dvid), dvid) if model.errors[dvid].time_varying else ()
    return [other for other in others if differences(model, other, dvid) == ["time"]]


def cuts_of(visit: Visit, dvid: int, *, fine: bool = False) -> Sequence[float | None]:
    """The quantiles of the time after dose that leave samples on both sides."""
    if (study := visit.path.study) is None:
        return [None]
    groups = visit.options.groups or (_FINE_GROUPS if fine else _GROUPS)
    design = output_designs(visit.incumbent, study)[dvid]
    times = study.columns.get(TIME_AFTER_DOSE, design.time_after_dose)[design.scored]
    times = times[~np.isnan(times)]
    quantiles = np.quantile(times, np.arange(1, groups) / groups) if len(times) else times
    cuts = set()
    for quantile in (q for q in quantiles if (times < q - 1e-9 * abs(q)).any()):
        # Samples at the cut are late ones, also where subtraction has left their time a trifle short of it.
        cut = float(f"{quantile:.6g}")
        cuts.add(float(f"{cut * (1 - 1e-5):.6g}") if (np.isclose(times, cut, 1e-9, 0) & (times < cut)).any() else cut)
    return sorted(cuts)


def differences(first: Model, second: Model, dvid: int) -> list[str]:
    def facets(model: Model) -> dict[str, object]:
        error = model.errors[dvid]
        timing = error.time_varying, cut_of(model, dvid)
        return {"form": error.form, "iiv": error.iiv, "time": timing, "correlation": error.autocorrelated}

    other = facets(second)
    return [name for name, value in facets(first).items() if value != other[name]]
