"""Evaluates a design, or searches for a better one."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from mflc.api.origins import Origin, new_study, origin_of
from mflc.api.session import Resources
from mflc.folders.folder import Folder, locked_if_any
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic, in_order
from mflc.inputs.arguments import checking, names_in
from mflc.inputs.defaults import SEED, SUBJECTS
from mflc.inputs.design_options import DRAWS, GENERATIONS, INTEGRATORS, LEVEL, check_options, refuse_design
from mflc.inputs.loading import Data, Spec
from mflc.results.design import Design
from mflc.results.fits import Fit, Run
from mflc.results.tables import table_csv, to_json
from mflc.runtime.data.columns import EVENT_COLUMNS
from mflc.runtime.data.study import Study
from mflc.runtime.evaluation import simulation
from mflc.runtime.evaluation.population import Population
from mflc.runtime.optimisers import Optimiser
from mflc.runtime.planning import criterion
from mflc.runtime.planning.criterion import Setup
from mflc.runtime.planning.freedom import Constraints, Freedom
from mflc.runtime.planning.integrated import Integration
from mflc.runtime.planning.plan import Plan, apportioned, by_column, plan_of, taken
from mflc.runtime.planning.unknowns import Unknowns
from mflc.runtime.search import Progress
from mflc.runtime.work.workers import Workers

_JOURNAL, _MOST_ROWS = "design.jsonl", 2_000_000


@checking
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
    times: float | Sequence[float] | None = None,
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
    options = dict(locals())  # every argument, by name
    free = sorted({name.lower() for name in names_in(optimise)})
    check_options(free, options)
    if dose is not None and (times is None or subjects is None):
        refuse_design("a regimen needs its dose, times and number of subjects")
    resources, origin = Resources.of(workers, scheduler, progress, out), origin_of(source, data, route)
    drawn = None if dose is None else min(subjects or 1, SUBJECTS)  # for their covariates
    new = new_study(origin, options, drawn)
    p, plan = _given(origin, new, dose, times, limit)
    plan, column = _sized(p, plan, subjects, dose_column, "doses" in free)
    setup, freedom = _setup(p, plan, integrator, level, draws, seed), None
    if free:
        constraints = _constraints(free, options, column)
        freedom = Freedom(p.binding, plan if limit is not None else criterion.with_floor(setup, plan), constraints)
    with locked_if_any(resources.out or (origin.folder if free else None)) as folder:
        if folder and not folder.manifest:
            folder.begin({"id": {"data": None, "code": None}, "data": {"path": ""}}, [_JOURNAL], ())
        with resources.working(plan.study, folder, _JOURNAL) as pool:

            def assessed(plan: Plan) -> Design:
                precision, rule = criterion.assessed(setup, plan, len(p.factor), pool)
                return Design(replace(setup, rule=rule), plan, precision, column)

            result = assessed(plan)
            if freedom:
                rule = result.setup.rule  # the level below it was just as good
                quick = replace(setup, rule=replace(rule, level=int(level or rule.level - 1))) if rule else setup
                best, search = _searched(result, quick, freedom, options, pool, resources.progress)
                result = replace(assessed(best), given=result, search=search)
        warnings = in_order((*origin.warnings, *p.study.warnings, *p.binding.diagnostics))
        result = replace(result, warnings=(*warnings, *_doubts(result)))
        return replace(result, path=_store(result, folder)) if folder else result


def _constraints(free: Sequence[str], options: Mapping[str, Any], column: str | None) -> Constraints:
    names = ("window", "allowed_times", "dose_range", "allowed_doses")
    lists: dict[str, Any] = {name: [*map(float, options[name])] for name in names if options[name]}
    if not column and min(lists.get("dose_range") or lists.get("allowed_doses") or [1]) <= 0:
        refuse_design("doses must be above 0", "a group without doses in a --design is a placebo, and stays one")
    return Constraints(free, gap=float(options["gap"] or 0), dose_column=column, fewest=options["fewest"] or 1, **lists)


def _searched(
    given: Design, setup: Setup, freedom: Freedom, options: Mapping[str, Any], pool: Workers, progress: Progress
) -> tuple[Plan, dict[str, Any]]:
    """The best plan and the search's settings."""
    size, length, seed = len(freedom.start), options["generations"] or GENERATIONS, options["seed"]
    box = [-criterion.MARGIN] * size, [1 + criterion.MARGIN] * size
    method, population = options["optimiser"] or "PSO", options["population"]
    swarm = Optimiser(method, *box, seed=seed, size=population, generations=length, first=freedom.start)
    if (best := criterion.searched(setup, freedom, swarm, pool, progress)) is None:
        lost = ", ".join(given.undetermined) or "every parameter"
        hint = "add samples or groups, loosen the constraints, or FIX what the study need not estimate"
        refuse("design-singular", f"no design was found that keeps the constraints and determines {lost}", None, hint)
    search = {"optimiser": swarm.method, "population": swarm.size, "generations": length, "seed": seed}
    return best, search | asdict(freedom.limits) | {"limit": float(best.study.records["limit"].max())}


def _given(
    origin: Origin, new: Study | None, dose: float | None, times: float | Sequence[float] | None, limit: float | None
) -> tuple[Population, Plan]:
    if new and times is not None:
        distinct, counts = np.unique(times, return_counts=True)  # a time given twice is two samples
        repeats = np.where(new.records["scored"], counts[np.searchsorted(distinct, new.records["time"])], 1)
        new = taken(new, np.repeat(np.arange(len(repeats)), repeats), np.add.reduceat(repeats, new.starts[:-1]))
    p = simulation.population(origin.model, origin.study, new)
    # A study with results has each row once.
    counted = (new is not None and dose is None) or not p.study.records["dv"].any()
    return p, plan_of(p.binding, counted=counted, dose=dose, limit=limit)


def _sized(
    p: Population, plan: Plan, subjects: int | None, column: str | None, needed: bool
) -> tuple[Plan, str | None]:
    """With its groups and their sizes, and the column that holds the dose if AMT does not."""
    numeric = [name for name in plan.study.columns if name not in (*plan.study.levels, *EVENT_COLUMNS)]
    column = column.upper() if column else "DOSE" if "DOSE" in numeric and not p.model.data.dosed else None
    column = None if column == "AMT" else column
    if column not in numeric and (column or (needed and not p.model.data.dosed)):
        hint = f"--dose-column takes a numeric column that the model uses: {', '.join(numeric) or 'there is none'}"
        refuse_design(f"the model has no dose in {column or 'AMT'}", hint)
    plan = by_column(plan, column) if column else plan
    if subjects is not None:
        plan = replace(plan, sizes=apportioned(plan.sizes.astype(float), subjects))
        if not plan.sizes.all():
            refuse_design(f"{subjects} subjects leave some of the design's {len(plan.sizes)} groups empty")
    return plan, column


def _setup(p: Population, plan: Plan, integrator: str | None, level: int | None, draws: int | None, seed: int) -> Setup:
    unknowns, rule = Unknowns(p), None
    if not unknowns.names:
        refuse_design("the model has no parameter to estimate")
    if not unknowns.linearised:
        integrator = integrator.lower() if integrator else INTEGRATORS[len(p.factor) > 6]
        if any(error.autocorrelated for error in p.model.errors.values()):
            refuse("unsupported", "a design cannot have autocorrelated errors beside a count or a binary outcome", None)
        share = max(64, (draws or DRAWS) >> (len(plan.study.ids).bit_length() - 1))
        rule = Integration(integrator, int(level or LEVEL), share, seed)
    elif (integrator, level, draws) != (None, None, None):
        refuse_design("an integrator, its level and draws are for counts and binary outcomes, and this model has none")
    return Setup(p.model, {name: float(value) for name, value in p.values.items()}, unknowns, rule)


def _doubts(result: Design) -> Iterator[Diagnostic]:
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
