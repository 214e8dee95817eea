"""Fits, evaluates and predicts one model. All three are thread-safe and spend their time outside the GIL."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from mflc.compiler.families import BASELINE
from mflc.compiler.model import Model, Setting, Swarm
from mflc.compiler.stages import drug_estimates, precursor
from mflc.compiler.statistics import bare_statistics, random_class, variance_names
from mflc.compiler.system import system_of
from mflc.grammar.diagnostic import Diagnostic, MflError
from mflc.grammar.formula import Name
from mflc.runtime.arrays import Floats
from mflc.runtime.data.study import Study
from mflc.runtime.engine import machine as at
from mflc.runtime.fitting import restarts, swarm
from mflc.runtime.fitting.binding import bind
from mflc.runtime.fitting.coordinates import Values
from mflc.runtime.fitting.initial import lent_values, nested_values, starting_values, stated_values
from mflc.runtime.fitting.modes import DECISIVE, search_modes
from mflc.runtime.fitting.observations import log_jacobian
from mflc.runtime.fitting.outputs import output_designs, with_error
from mflc.runtime.fitting.problem import REPORTING, Modes, Problem
from mflc.runtime.fitting.result import Effort, Estimate
from mflc.runtime.fitting.seeding import extension_thetas, lent_etas, seeded
from mflc.runtime.fitting.standard import standard_form
from mflc.runtime.sampling.importance import Integral, integrate
from mflc.runtime.sampling.saem import saem
from mflc.runtime.sampling.sampler import Sampler

_NO_SOLUTION = "look for a negative or zero parameter, or a steady state that saturable elimination cannot reach"
_FLIP_FLOP = Diagnostic(
    "flip-flop",
    "absorption came out slower than elimination (flip-flop), so MAT sets the terminal half-life",
    hint="see whether the volume is plausible; intravenous data would settle it",
    severity="warning",
)
_CAUSES = {
    at.STALLED: "the optimiser stopped on a slope that it could not follow",
    at.EXHAUSTED: "the fit used up its budget of iterations",
}


def cancel() -> None:
    """Makes the fits that are running return soon."""
    Problem.cancelled[0] = 1
    Problem.cancelled = np.zeros(1, np.int64)


def estimate(model: Model, study: Study, parents: Sequence[Estimate] = (), effort: Effort = "global") -> Estimate:
    """Starts from each parent's estimates, or else from the spec's values and the data.

    "screen" descends once, and keeps the subjects in their parent's modes. "local" also looks for each subject's best
    mode, which makes the OFV final. "global" adds restarts, and the swarm if the model asks for one.
    """
    if model.sequential and model.structure.extension.response not in ((), BASELINE):
        return _after_the_drug(model, study, parents, effort)
    binding, form = bind(model, study), standard_form(model, study)
    unknown = extension_thetas(binding) - {setting.name for setting in model.settings if setting.value is not None}
    if unknown and not parents and (simpler := precursor(model)):
        parents = [estimate(simpler, study, (), effort)]
    parents = sorted((p for p in parents if math.isfinite(p.ofv)), key=lambda parent: parent.ofv + parent.jacobian)
    return form.outward(_estimate(Problem(form.binding(binding)), list(map(form.parent, parents)), effort), model)


def _estimate(problem: Problem, parents: Sequence[Estimate], effort: Effort) -> Estimate:
    model, study = problem.binding.model, problem.binding.study
    coordinates, stated = problem.coordinates, stated_values(problem)
    starts = [starting_values(problem, parent) for parent in parents] or [starting_values(problem)]
    origins = list(zip_longest(starts, parents))
    # A large study restarts on a sample of its subjects, so only the best parent's start runs on all of them.
    seeds = [*_seeds(problem, *origins[0]), *origins[1 : None if problem.is_small else 1]]
    first = seeds[0][0]
    problem.anchor(first, starts[0])
    flip_flop = "POP_MAT" in stated and restarts.is_flip_flop(problem, first)
    search = restarts.Search(problem, flip_flop, settles=effort != "screen" or not parents)
    jacobian = log_jacobian(model, study)
    if problem.is_large and search.settles and parents and parents[0].parameters.keys() < starts[0].keys():
        nested = coordinates.encode(nested_values(problem, starts[0], parents[0].parameters))
        search.nested = parents[0].ofv + parents[0].jacobian - jacobian, nested

    def descend(values: Values, parent: Estimate | None) -> None:
        x = coordinates.encode(values)
        if parent and parent.model.structure.drug == model.structure.drug:
            search.descend(x, problem.points_of(x, lent_etas(model, parent)))
        else:
            search.approach(x)

    for seed in seeds:
        descend(*seed)
    if effort == "global" or search.is_stranded():
        informed = not parents and all(name in stated for name in coordinates.names if name.startswith("POP_"))
        restarts.restart(search, first, informed=informed)
        if effort == "global" and (model.swarm or (not parents and swarm.was_misled(search, first, stated))):
            swarm.explore(search, first, model.swarm or Swarm(), model.sampling.seed)
    for start, parent in zip(starts, parents, strict=False):  # a child that holds its parent must not end worse
        worse = parent.ofv + parent.jacobian < search.best.ofv + jacobian - 0.01
        if worse and parent.parameters.keys() <= start.keys():
            descend(nested_values(problem, start, parent.parameters), parent)
    if not parents and (model.best_modes or (problem.has_corners and stated.keys() >= set(coordinates.names))):
        search.keep(coordinates.encode(starts[0]))
    solution = search.polish()
    doubts = [_FLIP_FLOP] * (not flip_flop and search.settles and search.score(solution) > solution.ofv)
    if is_sampled(problem) and math.isfinite(solution.ofv):
        held = [p.parameters for p in parents[:1] if p.parameters.keys() <= starts[0].keys()]
        known = [nested_values(problem, starts[0], values) for values in held] if parents else starts[:1]
        outcome = saem(problem, solution.x, [coordinates.encode(values) for values in known], model.sampling)
        result = _sampled(problem, problem.values(outcome.integral.x), outcome.integral, outcome.failure)
        return replace(result, starts=search.starts, warnings=(*result.warnings, *outcome.warnings, *doubts))
    modes = _reported(problem, solution.x, solution.modes)
    result = _result(problem, solution.x, problem.values(solution.x), modes, _CAUSES.get(solution.status))
    fitted = replace(result.model, best_modes=solution.ambiguous > 0)
    return replace(result, model=fitted, starts=search.starts, warnings=(*result.warnings, *doubts))


def _seeds(problem: Problem, start: Values, parent: Estimate | None) -> Sequence[tuple[Values, Estimate | None]]:
    """The starts that take the place of this one, each with the fit that lends it etas."""
    if not extension_thetas(problem.binding):
        return [(start, parent)]
    structure, stated = problem.binding.model.structure, stated_values(problem)
    lent = lent_values(problem, parent) if parent else {}
    seeds = [(seed, parent) for seed in seeded(problem, start, stated, lent, parent)]
    if parent and (structure.extension.metabolite or structure.extension.tmdd):
        before = parent.model.structure
        if replace(before, extension=replace(before.extension, response=structure.extension.response)) != structure:
            # The wrong kinetics can drive a parent to a limit from which no slope leads back, so the data go first.
            return [*((s, None) for s in seeded(problem, starting_values(problem), stated, (), None)), seeds[0]]
    return seeds


def _after_the_drug(model: Model, study: Study, parents: Sequence[Estimate], effort: Effort) -> Estimate:
    """Holds the drug's population parameters at the estimates from its own samples. They still count as estimated."""
    if (simpler := precursor(model)) is None:
        message = "the drug cannot be fitted first, as a formula of the spec names a part of the effect"
        raise MflError([Diagnostic("unsupported", message, hint="fit them together, or FIX the drug's parameters")])
    first = estimate(simpler, study, parents, effort)
    if not math.isfinite(first.ofv):
        return replace(first, model=model, parameters={})
    held = (drug_estimates(first.model, bind(first.model, study).statistics) & first.parameters.keys()) - first.fixed
    settings = (
        *(s for s in model.settings if s.name not in held),
        *(Setting(n, first.parameters[n], True) for n in sorted(held)),
    )
    second = estimate(replace(model, settings=settings, sequential=False), study, parents or [first], effort)
    fixed = second.fixed - held
    settings = tuple(Setting(name, value, name in fixed) for name, value in second.parameters.items())
    return replace(
        second,
        model=replace(second.model, settings=settings, sequential=True),
        converged=first.converged and second.converged,
        failure=first.failure or second.failure,
        fixed=fixed,
        random_class=random_class(model, second.parameters.keys() - fixed),
    )


def evaluate(model: Model, study: Study) -> Estimate:
    """At the spec's values. Each subject has the mode that NONMEM would find, unless another is ten times as likely."""
    problem, values, x = at_stated_values(model, study)
    nearest, best, *_ = search_modes(problem, x)
    chosen = best if model.best_modes or is_sampled(problem) else nearest.best_with(best, DECISIVE)
    result = _result(problem, x, values, _reported(problem, x, chosen.points), None)
    if is_sampled(problem) and math.isfinite(result.ofv):
        result = _sampled_again(result, study)
    warnings = [*result.warnings, *unstated(model, study, result.parameters.keys() - result.fixed)]
    if (better := np.flatnonzero(best.objectives < chosen.objectives - 0.01)).size:
        ids = ", ".join(study.ids[i] for i in problem.assembly.subjects[better[:8]]) + ", ..." * (better.size > 8)
        gain = (chosen.objectives[better] - best.objectives[better]).sum()
        message = f"other modes of ID {ids} give an OFV that is lower by {gain:.2f}, and a fit would use those"
        warnings.append(
            Diagnostic("other-modes", message, None, f"so does ESTIMATION({model.estimation}, modes = BEST)", "warning")
        )
    if result.failure and math.isfinite(result.ofv):  # that is the OFV at these values, however poor
        warnings.append(Diagnostic("poor-values", result.failure, severity="warning"))
        result = replace(result, failure=None, converged=True)
    return replace(result, warnings=tuple(warnings))


def unstated(model: Model, study: Study, needed: Iterable[str]) -> list[Diagnostic]:
    """Says which of these parameters are guesses, since a prediction or an OFV at a guess looks like any other."""
    stated = {setting.name for setting in model.settings if setting.value is not None}
    if not (names := sorted(set(needed) - stated)):
        return []
    message, hint = f"the spec gives no value for {', '.join(names)}", f"add INIT({names[0]}, value)"
    if not study.records["dv"].any():
        raise MflError([Diagnostic("value-missing", message, None, hint)])
    return [Diagnostic("value-guessed", f"{message}, so a rough guess from the data is used", None, hint, "warning")]


def prediction_thetas(model: Model) -> set[str]:
    """Those that a typical prediction needs a value for."""
    statistics = bare_statistics(model)
    used = {name for outer in system_of(model).names() for name in statistics.inline(Name(outer)).names()}
    return (used & statistics.thetas.keys()) - {name for name in statistics.coefficients if name.startswith("ALLO_")}


def predict(model: Model, study: Study, etas: Mapping[str, Floats] | None = None) -> Floats:
    """One value for each scored record, at the given etas or at none."""
    problem, _, x = at_stated_values(model, study, scoring=False)
    predictions = problem.predict(x, problem.points_of(x, etas or {}))
    if not np.isfinite(predictions).all():
        record = int(np.flatnonzero(study.records["scored"])[np.isfinite(predictions).argmin()])
        message = f"the model has no solution for ID {study.ids[study.design.subject[record]]} at these values"
        raise MflError([Diagnostic("no-solution", message, study.span(record), _NO_SOLUTION)])
    return predictions


def at_stated_values(model: Model, study: Study, *, scoring: bool = True) -> tuple[Problem, dict[str, float], Floats]:
    """The problem, and the spec's values by name and as coordinates."""
    problem = Problem(bind(model, study, scoring=scoring))
    values = starting_values(problem)
    problem.anchor(values)
    return problem, values, problem.coordinates.encode(values)


def is_sampled(problem: Problem) -> bool:
    """Without etas there is nothing to sample, and every method gives the exact likelihood."""
    return problem.binding.model.estimation == "SAEM" and problem.machine.etas > 0


def _sampled(problem: Problem, values: Values, integral: Integral, failure: str | None) -> Estimate:
    result = _result(problem, integral.x, values, Modes(integral.modes.points, integral.objectives), failure)
    return replace(result, ofv_error=integral.error, warnings=(*result.warnings, *integral.warnings))


def _sampled_again(stated: Estimate, study: Study) -> Estimate:
    """In the standard form, so that a fit's estimates meet the same draws as they did in the fit."""
    form = standard_form(stated.model, study)
    problem = Problem(form.binding(bind(stated.model, study)))
    problem.anchor(values := starting_values(problem))
    integral = integrate(Sampler(problem), problem.coordinates.encode(values), stated.model.sampling.seed)
    sampled = form.outward(_sampled(problem, values, integral, None), stated.model)
    return replace(
        sampled, model=stated.model, parameters=stated.parameters, warnings=(*stated.warnings, *integral.warnings)
    )


def _reported(problem: Problem, x: Floats, points: Floats) -> Modes:
    problem.accuracy = REPORTING
    return problem.evaluate(x, points)


def _result(problem: Problem, x: Floats, values: Values, modes: Modes, failure: str | None) -> Estimate:
    binding, coordinates = problem.binding, problem.coordinates
    model, study, statistics = binding.model, binding.study, binding.statistics
    ofv = float(modes.objectives.sum())
    if problem.stranded(modes).size:
        subject = problem.assembly.subjects[modes.objectives.argmax()]
        place = study.span(int(study.starts[subject]))
        who = f"ID {study.ids[subject]} ({place.source}:{place.line})"
        failure = (
            f"a sample of {who} lies hundreds of SDs from its prediction; if that is near zero, try ERROR(COMBINED)"
        )
        if not math.isfinite(ofv):
            failure = f"no start gives {who} a finite likelihood; {_NO_SOLUTION}"

    subject_ofvs = np.zeros(len(study.ids))
    subject_ofvs[problem.assembly.subjects] = modes.objectives

    order = sorted(statistics.thetas, key=lambda name: name.startswith("SIGMA_"))
    names = [*(n for n in order if not n.startswith("SIGMA_")), *variance_names(model), *order]
    parameters = {name: values.get(name, 0.0) for name in names}  # a variance that is fixed at zero has no eta
    fixed = frozenset(parameters) - set(coordinates.names)
    return Estimate(
        replace(model, settings=tuple(Setting(name, value, name in fixed) for name, value in parameters.items())),
        ofv if math.isfinite(ofv) else math.inf,
        failure is None,
        failure,
        parameters,
        fixed,
        random_class(model, coordinates.names),
        study.n_subjects,
        study.n_observations,
        log_jacobian(model, study),
        problem.etas_of(x, modes.points),
        subject_ofvs,
        0,
        problem.machine.evaluations,
        (*binding.diagnostics, *_out_of_range(problem, x, modes)),
        levels={dvid: design.geometric_mean for dvid, design in output_designs(model, study).items()},
    )


def _out_of_range(problem: Problem, x: Floats, modes: Modes) -> Iterator[Diagnostic]:
    model, study = problem.binding.model, problem.binding.study
    for form, most, what in (("POISSON", math.inf, "a mean below 0"), ("BINARY", 1.0, "a probability outside 0 to 1")):
        if any(error.form == form for error in model.errors.values()):
            rows = with_error(model, study, form)[study.records["scored"]]
            predicted = problem.predict(x, modes.points, REPORTING)[rows]
            if count := np.count_nonzero((predicted < 0) | (predicted > most)):
                message = f"the model predicts {what} for {count} of {len(predicted)} samples"
                message += ", and is held at the limit there"
                yield Diagnostic("outcome-range", message, None, "EXP gives a mean, and EXPIT a probability", "warning")
