"""`design`: its options, its workers and its place in a folder. Importing this loads no numerical library."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from mflc.api.loading import Data, Spec
from mflc.api.pipeline import check_workers
from mflc.api.simulation import origin
from mflc.folders.folder import Folder, locked
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic, in_order
from mflc.results.design import Design
from mflc.results.evidence import SEED
from mflc.results.fits import Fit, Run
from mflc.results.tables import table_csv, to_json

if TYPE_CHECKING:
    from mflc.compiler.model import Model
    from mflc.runtime.data.study import Study
    from mflc.runtime.evaluation.population import Population
    from mflc.runtime.planning.criterion import Setup
    from mflc.runtime.planning.freedom import Constraints
    from mflc.runtime.planning.plan import Plan
    from mflc.runtime.search import Progress

FREE = ("times", "doses", "subjects", "samples")
OPTIMISERS, INTEGRATORS = ("PSO", "QPSO", "GA", "DE"), ("quadrature", "sparse")
GENERATIONS, DRAWS, LEVEL = 100, 1024, 3
_JOURNAL, _MOST_ROWS = "design.jsonl", 2_000_000


def design(
    source: Spec | Fit | Run,
    data: Data | None = None,
    *,
    route: str | None = None,
    design: Data | None = None,
    dose: float | None = None,
    interval: float | None = None,
    doses: int | None = None,
    steady_state: bool = False,
    infusion: float | None = None,
    per: str | None = None,
    cmt: int | None = None,
    times: Sequence[float] | None = None,
    subjects: int | None = None,
    covariates: Mapping[str, float | str] | None = None,
    limit: float | None = None,
    optimise: str | Sequence[str] = (),
    window: Sequence[float] | None = None,
    gap: float | None = None,
    allowed_times: Sequence[float] | None = None,
    dose_range: Sequence[float] | None = None,
    allowed_doses: Sequence[float] | None = None,
    dose_column: str | None = None,
    fewest: int | None = None,
    optimiser: str | None = None,
    population: int | None = None,
    generations: int | None = None,
    integrator: str | None = None,
    level: int | None = None,
    draws: int | None = None,
    seed: int = SEED,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Design:
    """The expected information and standard errors of a design, for a spec with values, a fit, a run or a run folder.

    The design is the study's own, the dataset `design`, or the regimen of `dose` and the options after it.
    `optimise` names what a search for the best D-criterion may change: times, doses, subjects and samples.
    """
    asked = optimise.split(",") if isinstance(optimise, str) else optimise
    free = sorted({name.strip().lower() for name in asked} - {""})
    limits = {"window": window, "gap": gap, "allowed_times": allowed_times, "dose_range": dose_range}
    limits |= {"allowed_doses": allowed_doses}
    searching = {"fewest": fewest, "optimiser": optimiser, "population": population, "generations": generations}
    _check(free, limits | searching | {"subjects": subjects, "limit": limit, "seed": seed})
    check_workers(workers, scheduler)
    regimen = {"interval": interval, "doses": doses, "steady_state": steady_state, "infusion": infusion}
    regimen |= {"per": per, "cmt": cmt, "times": times}  # type: ignore[dict-item]
    if dose is None and (covariates or any(x is not None and x is not False for x in regimen.values())):
        _refuse("a new regimen needs its dose", "without one, leave out the regimen's other options")
    if dose is not None and (design is not None or times is None or subjects is None):
        _refuse("a regimen needs its dose, times and number of subjects, and no design beside it")
    model, study, warnings = origin(source, data, route)

    from mflc.runtime.optimisers import Optimiser
    from mflc.runtime.planning import criterion
    from mflc.runtime.planning.freedom import Freedom
    from mflc.runtime.search import Progress
    from mflc.runtime.work.workers import working

    p, plan = _given(model, study, design, dose, regimen, subjects, covariates or {}, limit, seed)
    plan, column = _sized(p, plan, subjects, dose_column, "doses" in free)
    setup, etas = _setup(p, plan, integrator, level, draws, seed), len(p.factor)
    warnings = in_order((*warnings, *p.study.warnings, *p.binding.diagnostics))
    progress, freedom = progress or Progress(), None
    if free:
        constraints = _constraints(free, limits, column, fewest)
        freedom = Freedom(p.binding, plan if limit is not None else criterion.with_floor(setup, plan), constraints)
    home = source.folder if isinstance(source, Fit | Run) else None
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):
        home = Path(source)
    place = out if out is not None else home if free else None
    with ExitStack() as stack:
        folder = None if place is None else stack.enter_context(locked(Path(place)))
        if folder and not folder.manifest:
            folder.begin({"id": {"data": None, "code": None}, "data": {"path": ""}}, [_JOURNAL], ())
        journal = folder.journal(_JOURNAL) if folder else None
        if journal and journal.keys:
            progress.note(f"Resuming: {journal.path} holds {len(journal.keys):,} results, used where they apply.")
        pool = stack.enter_context(working(plan.study, progress, workers=workers, scheduler=scheduler, journal=journal))

        def assessed(plan: Plan) -> Design:
            precision, rule = criterion.assessed(setup, plan, etas, pool)
            return Design(replace(setup, rule=rule), plan, precision, column)

        result = assessed(plan)
        if freedom:
            size, length = len(freedom.start), generations or GENERATIONS
            box = [-criterion.MARGIN] * size, [1 + criterion.MARGIN] * size
            swarm = Optimiser(
                optimiser or "PSO", *box, seed=seed, size=population, generations=length, first=freedom.start
            )
            rule = result.setup.rule  # the level below it was just as good
            quicker = replace(setup, rule=replace(rule, level=rule.level - 1)) if rule and not level else setup
            best = criterion.searched(quicker, freedom, swarm, pool, progress)
            if best is None:
                lost = ", ".join(result.undetermined) or "every parameter"
                hint = "add samples or groups, loosen the constraints, or FIX what the study need not estimate"
                refuse(
                    "design-singular",
                    f"no design was found that keeps the constraints and determines {lost}",
                    None,
                    hint,
                )
            search = {"optimiser": swarm.method, "population": swarm.size, "generations": length, "seed": seed}
            search |= asdict(freedom.limits) | {"limit": float(best.study.records["limit"].max())}
            result = replace(assessed(best), given=result, search=search)
        result = replace(result, warnings=(*warnings, *_doubts(result)))
        return replace(result, path=_store(result, folder)) if folder else result


def _refuse(message: str, hint: str | None = None) -> NoReturn:
    refuse("design", message, None, hint)


def _check(free: Sequence[str], options: Mapping[str, Any]) -> None:
    for name in (name for name in free if name not in FREE):
        _refuse(f"{name} cannot be optimised", f"choose from {', '.join(FREE)}")
    given = {name: value for name, value in options.items() if value is not None}
    for names, needs in (
        (("window", "gap", "allowed_times"), ("times",)),
        (("dose_range", "allowed_doses"), ("doses",)),
        (("fewest",), ("subjects", "samples")),
        (("optimiser", "population", "generations"), FREE),
    ):
        for name in (name for name in names if name in given and not {*needs} & {*free}):
            _refuse(f"{name} is for a search", f"add --optimise {' or '.join(needs)}")
    if "doses" in free and ("dose_range" in given) == ("allowed_doses" in given):
        _refuse("doses are optimised within --dose-range or among --allowed-doses", "give one of them")
    for name in ("window", "dose_range"):
        if name in given and not (len(ends := given[name]) == 2 and -math.inf < ends[0] < ends[1] < math.inf):
            _refuse(f"{name} takes two numbers, the lower one first")
    for name in ("allowed_times", "allowed_doses"):
        if name in given and not (len(given[name]) and all(map(math.isfinite, given[name]))):
            _refuse(f"{name} takes one or more numbers")
    for name in (name for name in ("gap", "limit") if not 0 <= given.get(name, 0) < math.inf):
        _refuse(f"the {name} must be 0 or more")
    whole = {"subjects": (1, 10**6), "fewest": (1, 10**6), "population": (5, 10**4), "generations": (1, 10**5)}
    for name, (low, high) in (whole | {"seed": (0, 2**32), "level": (2, 11), "draws": (64, 2**20)}).items():
        if name in given and not (low <= given[name] <= high and given[name] % 1 == 0):
            _refuse(f"{name} must be a whole number from {low} to {high:,}")
    if given.get("optimiser", "PSO").upper() not in OPTIMISERS:
        _refuse(f"the optimiser must be one of {', '.join(OPTIMISERS)}")


def _constraints(free: Sequence[str], limits: Mapping[str, Any], column: str | None, fewest: int | None) -> Constraints:
    from mflc.runtime.planning.freedom import Constraints

    lists: dict[str, Any] = {k: [*map(float, x)] for k, x in limits.items() if x is not None and k != "gap"}
    if not column and min(lists.get("dose_range") or lists.get("allowed_doses") or [1]) <= 0:
        _refuse("doses must be above 0", "a group without doses in a --design is a placebo, and stays one")
    return Constraints(free, gap=float(limits["gap"] or 0), dose_column=column, fewest=int(fewest or 1), **lists)


def _given(
    model: Model,
    study: Study | None,
    design: Data | None,
    dose: float | None,
    options: Mapping[str, Any],
    subjects: int | None,
    covariates: Mapping[str, float | str],
    limit: float | None,
    seed: int,
) -> tuple[Population, Plan]:
    import numpy as np

    from mflc.runtime.evaluation import regimen, simulation
    from mflc.runtime.planning.plan import plan_of, taken

    new = None
    if dose is not None:
        doses = options["doses"]
        if doses is None:
            doses = regimen.usual_doses(options["interval"], options["steady_state"], options["times"])
        given = regimen.Regimen(dose, **{**options, "doses": doses})
        new = regimen.study_of(given, model, study, min(int(subjects or 1), 1000), covariates, seed)
        times, counts = np.unique(options["times"], return_counts=True)  # a time given twice is two samples
        repeats = np.where(new.records["scored"], counts[np.searchsorted(times, new.records["time"])], 1)
        new = taken(new, np.repeat(np.arange(len(repeats)), repeats), np.add.reduceat(repeats, new.starts[:-1]))
    elif design is not None:
        new = regimen.read_design(design, model.data)
    elif study is None:
        refuse("no-data", "there is no design", None, "pass --design, --dose or --data")
    p = simulation.population(model, study, new)
    counted = design is not None or not p.study.records["dv"].any()  # a study with results has each row once
    return p, plan_of(p.binding, counted=counted, dose=dose, limit=limit)


def _sized(
    p: Population, plan: Plan, subjects: int | None, column: str | None, needed: bool
) -> tuple[Plan, str | None]:
    """With its groups and their sizes, and the column that holds the dose if AMT does not."""
    from mflc.runtime.data.columns import EVENT_COLUMNS
    from mflc.runtime.planning.plan import apportioned, by_column

    numeric = [name for name in plan.study.columns if name not in (*plan.study.levels, *EVENT_COLUMNS)]
    column = column.upper() if column else "DOSE" if "DOSE" in numeric and not p.model.data.dosed else None
    column = None if column == "AMT" else column
    if column not in numeric and (column or (needed and not p.model.data.dosed)):
        hint = f"--dose-column takes a numeric column that the model uses: {', '.join(numeric) or 'there is none'}"
        _refuse(f"the model has no dose in {column or 'AMT'}", hint)
    plan = by_column(plan, column) if column else plan
    if subjects is not None:
        plan = replace(plan, sizes=apportioned(plan.sizes.astype(float), int(subjects)))
        if not plan.sizes.all():
            _refuse(f"{subjects} subjects leave some of the design's {len(plan.sizes)} groups empty")
    return plan, column


def _setup(p: Population, plan: Plan, integrator: str | None, level: int | None, draws: int | None, seed: int) -> Setup:
    from mflc.runtime.planning.criterion import Setup
    from mflc.runtime.planning.integrated import Integration
    from mflc.runtime.planning.unknowns import Unknowns

    unknowns, rule = Unknowns(p), None
    if not unknowns.names:
        _refuse("the model has no parameter to estimate")
    if not unknowns.linearised:
        _check((), {"level": level, "draws": draws})
        integrator = integrator.lower() if integrator else INTEGRATORS[len(p.factor) > 6]
        if integrator not in INTEGRATORS:
            _refuse(f"the integrator must be {' or '.join(INTEGRATORS)}")
        if any(error.autocorrelated for error in p.model.errors.values()):
            refuse("unsupported", "a design cannot have autocorrelated errors beside a count or a binary outcome", None)
        share = max(64, int(draws or DRAWS) >> (len(plan.study.ids).bit_length() - 1))
        rule = Integration(integrator, int(level or LEVEL), share, int(seed))
    elif (integrator, level, draws) != (None, None, None):
        _refuse("an integrator, its level and draws are for counts and binary outcomes, and this model has none")
    return Setup(p.model, {name: float(value) for name, value in p.values.items()}, unknowns, rule)


def _doubts(result: Design) -> Iterator[Diagnostic]:
    from mflc.runtime.data.columns import EVENT_COLUMNS

    def warning(code: str, message: str, hint: str | None = None) -> Diagnostic:
        return Diagnostic(code, message, None, hint, "warning")

    for own, which in ((result.given, "the given"), (result, "this")):
        if own and own.undetermined:
            message = f"the information is singular: {which} design does not determine {', '.join(own.undetermined)}"
            yield warning("design-singular", message, "add samples or groups, or FIX some of them")
    unseen = result.setup.unknowns.unseen
    for reason in dict.fromkeys(unseen.values()):
        names = ", ".join(name for name in unseen if unseen[name] == reason)
        yield warning("design-unseen", f"{reason}, so there is no standard error for {names}")
    if result.efficiency and result.efficiency < 0.999:
        message = "the design that was found is worse than the given one, which may not keep the constraints"
        yield warning("design-worse", message, "if it does, keep it")
    rules = result.setup.model.data
    rewritten = [name for name, formula in rules.derived if name in EVENT_COLUMNS or name in formula.names()]
    if result.given and (rewritten := [name for name in rewritten if name != "DV"]):
        message = f"the new design holds {', '.join(rewritten)} as the spec's DERIVE leaves them"
        yield warning("design-derived", message, "read its dataset with a spec that does not derive them again")


def _store(result: Design, folder: Folder) -> Path:
    texts = {".json": to_json(result.to_dict())}
    if result.plan.samples.sum() / len(result.plan.study.ids) * result.plan.sizes.sum() <= _MOST_ROWS:
        texts[".csv"] = table_csv(result.dataset)
    return folder.publish_numbered("design", texts)
