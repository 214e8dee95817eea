"""Global estimation, after Kim and Li's P-NONMEM: a swarm whose particles each move on to their local optimum."""

import math
from collections.abc import Collection
from functools import partial

import numpy as np

from mflc.compiler.model import Swarm
from mflc.runtime.arrays import Floats
from mflc.runtime.engine import machine as at
from mflc.runtime.fitting.coordinates import Values
from mflc.runtime.fitting.initial import default_values, values_from_data
from mflc.runtime.fitting.problem import Problem, Solution
from mflc.runtime.fitting.restarts import Search
from mflc.runtime.optimisers import Optimiser
from mflc.runtime.work import sharing

_STATED, _DERIVED = math.log(100), math.log(10)  # how wrong a starting value may be, and one that the data suggest
_DRAWS = 8  # for each particle of the first generation
_TOLERANCE, _SAME, _RIVAL = 0.01, 0.1, 10.0  # of the OFV
_PATIENCE, _RIVALS = 2, 3


def explore(search: Search, start: Values, options: Swarm, seed: int) -> None:
    """Adds the swarm's best optima to the search. A study that is not small is swarmed over on a sample."""
    whole = search.problem
    if not whole.coordinates.names:
        return
    derived = default_values(whole, values_from_data(whole, start))
    whole.anchor(start, derived)
    problem = whole if whole.is_small else whole.sample(start, derived)
    found = _fly(Search(problem, search.flip_flop), *box(problem, start, derived), options, seed)
    search.starts += len(found)
    rivals: list[tuple[float, Solution]] = []
    for score, solution in sorted(found, key=lambda pair: pair[0]):
        if not score < (rivals[0][0] + _RIVAL if rivals else math.inf) or len(rivals) == _RIVALS:
            break
        if not rivals or score > rivals[-1][0] + _SAME:
            rivals.append((score, solution))
    before = search.best.ofv
    for _, rival in rivals:
        if problem is whole:
            search.descend(rival.x, rival.modes)
        else:  # a variance that is zero in the sample need not be in the study, and no gradient leads away from zero
            values = problem.values(rival.x)
            values |= {name: (values[name] + derived[name]) / 2 for name in values if not is_fixed_effect(whole, name)}
            search.approach(whole.coordinates.encode(values))
    if problem is whole and search.best.ofv < before - _SAME:
        search.hop(informed=False)


def was_misled(search: Search, start: Values, stated: Collection[str]) -> bool:
    """Whether a stated value has proved wrong tenfold, so that others may have led the fit astray."""
    ended = search.problem.values(search.best.x)
    ratios = (ended[name] / start[name] for name in stated if is_fixed_effect(search.problem, name) and start[name] > 0)
    return any(ratio > 0 and abs(math.log(ratio)) > _DERIVED for ratio in ratios)


def is_fixed_effect(problem: Problem, name: str) -> bool:
    return name in problem.binding.statistics.thetas and not name.startswith("SIGMA_")


def box(problem: Problem, start: Values, derived: Values) -> tuple[Floats, Floats]:
    """Fixed effects range about both sets of values. Variances start wide, as a narrow one makes the OFV a cliff."""
    coordinates = problem.coordinates
    stated, usual = coordinates.encode(start), coordinates.encode(derived)
    lower, upper = usual.copy(), usual.copy()
    for k, name in enumerate(coordinates.names):
        if is_fixed_effect(problem, name):
            share = 1.0 if coordinates.links[k] == at.LOG else 0.5
            lower[k] = min(stated[k] - share * _STATED, usual[k] - share * _DERIVED)
            upper[k] = max(stated[k] + share * _STATED, usual[k] + share * _DERIVED)
        elif k < len(coordinates.thetas) or k in coordinates.cells.diagonal():
            lower[k], upper[k] = usual[k] - 0.5, usual[k] + 1
    return np.clip(lower, coordinates.lower, coordinates.upper), np.clip(upper, coordinates.lower, coordinates.upper)


def first_generation(problem: Problem, lower: Floats, upper: Floats, particles: int, seed: int) -> Floats:
    """The most plausible of many draws, since a descent from predictions of nothing is slow and leads nowhere."""
    draws = np.random.default_rng(seed).uniform(lower, upper, (_DRAWS * particles, len(lower)))
    return draws[np.argsort([_misfit(problem, x) for x in draws], kind="stable")[:particles]]


def _fly(judge: Search, lower: Floats, upper: Floats, options: Swarm, seed: int) -> list[tuple[float, Solution]]:
    """Each descent's score and end. It stops once all particles have found the best, or none improves on it."""
    problem = judge.problem
    first = first_generation(problem, lower, upper, options.particles, seed)
    swarm = Optimiser(
        "PSO", lower, upper, seed=seed, size=options.particles, generations=options.generations, first=first
    )
    found: list[tuple[float, Solution]] = []
    idle = 0
    while swarm.generation < options.generations and idle < _PATIENCE and not problem.cancelled[0]:
        before = swarm.value
        known = [end for score, end in found if end.status == at.CONVERGED and score < before + _RIVAL]
        refined = sharing.share(problem, partial(_refine, to_beat=before + _RIVAL, known=known), list(swarm.ask()))
        swarm.tell(scores := list(map(judge.score, refined)), [solution.x for solution in refined])
        found += zip(scores, refined, strict=True)
        idle = idle + 1 if math.isfinite(before) and swarm.value > before - _SAME else 0
        if swarm.members()[1].max() < swarm.value + _SAME:
            break
    return found


def _refine(problem: Problem, x: Floats, to_beat: float, known: list[Solution]) -> Solution:
    return problem.minimise(x, None, _TOLERANCE, to_beat, known)


def _misfit(problem: Problem, x: Floats) -> float:
    """Of the typical predictions, on the log scale. Far from the optimum, that is much cheaper than the OFV."""
    records = problem.binding.study.records
    observed, predicted = np.abs(records["dv"][records["scored"]]), np.abs(problem.predict(x, accuracy=1e-2))
    floor = 0.01 * observed.mean() + 1e-300
    return float(np.nan_to_num(np.abs(np.log((predicted + floor) / (observed + floor))), nan=50, posinf=50).mean())
