"""The search for the residual error: by direct fits of every option, or by screening the CWRES."""

from collections.abc import Sequence

import numpy as np

from mflc.compiler.choices import Choices
from mflc.compiler.model import Model
from mflc.compiler.statistics import TIME_AFTER_DOSE, cut_of
from mflc.compiler.summary import change
from mflc.runtime.fitting.outputs import output_designs
from mflc.runtime.ranking import likelihood_ratio
from mflc.runtime.search import Routine
from mflc.runtime.steps.visit import Visit

_GROUPS, _FINE_GROUPS = 4, 32


def search(visit: Visit) -> Routine[None]:
    """One output after another, as each error informs the others only through the etas."""
    for dvid in visit.incumbent.errors:
        yield from _search(visit, dvid)


def _search(visit: Visit, dvid: int) -> Routine[None]:
    choices = visit.choices
    models = list(choices.errors(visit.incumbent, cuts_of(visit, dvid), dvid))
    if visit.options.algorithm == "CWRES":
        yield from _by_residuals(visit, models, dvid)
        return
    finer = list(choices.errors(visit.incumbent, cuts_of(visit, dvid, fine=True), dvid))

    def neighbours(model: Model) -> list[Model]:
        """The cut is refined only once it has earned its place, so that the many cuts do not let it in by chance."""
        near = [other for other in dict.fromkeys(models + finer) if len(_differences(model, other, dvid)) == 1]
        if not model.errors[dvid].time_varying:
            return [other for other in near if other in models]
        close = _close_cuts(model, [cut_of(other, dvid) for other in near], dvid)
        return [other for other in near if other in models or cut_of(other, dvid) in close]

    field = [visit.incumbent]
    if not any(step == visit.step for step, _ in visit.path.searched):
        field += yield from visit.screen(models, visit.incumbent)
    field += yield from visit.climb([(yield from visit.best(field))], neighbours, detours=0)
    yield from visit.choose(field, "error models" + f" of DVID {dvid}" * bool(visit.incumbent.other_errors))


def _close_cuts(model: Model, offered: Sequence[float | str | None], dvid: int) -> list[float]:
    """The model's own, and two on either side."""
    cuts = sorted({cut for cut in (cut_of(model, dvid), *offered) if isinstance(cut, float)})
    at = cuts.index(cut) if isinstance(cut := cut_of(model, dvid), float) else 0
    return cuts[max(at - 2, 0) : at + 3]


def recut(choices: Choices, model: Model, cuts: Sequence[float | None], dvid: int) -> list[Model]:
    """With the time at which its error changes moved a little."""
    others = choices.errors(model, _close_cuts(model, cuts, dvid), dvid) if model.errors[dvid].time_varying else ()
    return [other for other in others if _differences(model, other, dvid) == ["time"]]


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


def _differences(first: Model, second: Model, dvid: int) -> list[str]:
    def facets(model: Model) -> dict[str, object]:
        error = model.errors[dvid]
        timing = error.time_varying, cut_of(model, dvid)
        return {"form": error.form, "iiv": error.iiv, "time": timing, "correlation": error.autocorrelated}

    other = facets(second)
    return [name for name, value in facets(first).items() if value != other[name]]


def _extension(model: Model, other: Model, dvid: int) -> str | float | None:
    """What `other` adds, if CWRES can show it: a form, IIV, or the time at which the error changes."""
    before, after = model.errors[dvid], other.errors[dvid]
    match _differences(model, other, dvid):
        case ["form"] if before.form == "PROP" and after.form in ("POWER", "COMBINED"):
            return after.form
        case ["iiv"] if after.iiv:
            return "IIV"
        case ["time"] if not before.time_varying:
            return cut_of(other, dvid)
    return None


def _by_residuals(visit: Visit, models: Sequence[Model], dvid: int) -> Routine[None]:
    from mflc.runtime.steps.cwres import Residuals

    path, alpha = visit.path, visit.options.p_value
    assert path.study
    models = [model for model in models if not visit.choices.space.excludes(model)]
    barred: set[str] = set()
    while np.isfinite(path[current := visit.incumbent].ofv):
        offered = {
            m: kind
            for m in models
            if (kind := _extension(current, m, dvid)) and barred.isdisjoint(_differences(current, m, dvid))
        }
        if not offered:
            break
        residuals = Residuals(path[current], path.study, dvid)
        tests = {model: residuals.test(kind) for model, kind in offered.items()}
        best = max(tests, key=lambda model: tests[model][0])
        found = (
            f"{change(current, best)} lowers the OFV of the CWRES by {tests[best][0]:.2f} (p = {tests[best][1]:.2g})"
        )
        if tests[best][1] >= alpha:
            visit.adopt(current, f"the best of {len(tests)} extensions is not significant at {alpha:g}: {found}")
            break
        yield from visit.screen([best], current)
        yield from visit.deepen([best])
        drop, _, p = likelihood_ratio(path[current], path[best])
        verdict = "confirm" if p < alpha and visit.passes(best) else "do not confirm"
        visit.adopt(
            best if verdict == "confirm" else current, f"{found}; the data {verdict} it ({drop:.2f}, p = {p:.2g})"
        )
        barred.update(_differences(current, best, dvid))
    # CWRES have no model for these options.
    current = visit.incumbent
    others = (
        m
        for m in models
        if _differences(current, m, dvid) == ["correlation"]
        or (
            _differences(current, m, dvid) == ["form"]
            and not {current.errors[dvid].form, m.errors[dvid].form} <= {"PROP", "POWER", "COMBINED"}
        )
    )
    yield from visit.compare(others, "error models that CWRES cannot screen")
