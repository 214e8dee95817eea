"""Which of a subject's local modes the OFV uses. The rule looks at the population parameters alone.

The best mode is the one that holds most of the subject's likelihood, that is, has the lowest share of the OFV. The
highest mode may be a spike with next to no mass, as where a lag ends just before a trough sample.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from mflc.runtime.arrays import Floats
from mflc.runtime.fitting.problem import Modes, Problem
from mflc.runtime.work import sharing

DECISIVE = 2 * float(np.log(10))  # a mode that is lower by this is ten times as likely
_WORK_PER_SUBJECT = 250_000  # limits the probes of costly ODE models
_SAME, _RIVAL, _REMEMBERED = 0.02, 12.0, 40.0  # how far above another a mode is that one, its rival, worth following
_MOST_OTHERS = 8
_DISPOSITION = ("CL", "CLMM", "VC", "RUV")  # these etas rarely give a second mode


class Found(NamedTuple):
    nearest: Modes  # those reached from the first start, which in a search is zero etas
    best: Modes
    ambiguous: int  # how many subjects have a second mode that could matter
    others: list[Floats]  # as in a Solution


def every_mode(problem: Problem, x: Floats, *, thorough: bool = False) -> list[Modes]:
    """Those reached from zero etas, then from each probe."""
    before = problem.work
    found = [problem.evaluate(x)]
    work = max(problem.work - before, 1)
    affordable = max(2, _WORK_PER_SUBJECT * max(len(found[0].points), 120) // work)
    mean, deviations = _centres_and_deviations(problem, x)
    probes = _probes(problem, thorough=thorough or problem.stranded(found[0]).size > 0)[:affordable]
    found += sharing.probe(problem, x, [mean + deviations * probe for probe in probes], found[0], work)
    return found + sharing.probe(problem, x, _nudged(problem, x, found)[: affordable - len(probes)], found[0], work)


def _nudged(problem: Problem, x: Floats, found: Sequence[Modes]) -> list[Floats]:
    """Where a delay ends near a sample, another mode often lies just across that corner."""
    if not problem.has_corners:
        return []
    best, axes, deviations = best_of(found).points, _axes(problem), _centres_and_deviations(problem, x)[1]
    return [best + side * deviations * axes[name] for name in _absorbing(problem) for side in (-0.3, 0.3)]


def best_of(found: Iterable[Modes]) -> Modes:
    """Each subject's best. Of two that are as good, the earlier stays."""
    return reduce(lambda a, b: a.best_with(b, 0.005), found)


def search_modes(problem: Problem, x: Floats) -> Found:
    return _sorted_out(every_mode(problem, x))


def follow_modes(problem: Problem, x: Floats, starts: Sequence[Floats]) -> Found:
    """Where the modes of a nearby point have moved to, and their neighbours, for a part of a search's work."""
    first = problem.evaluate(x, starts[0])
    found = [first, *(problem.probe(x, start, first) for start in starts[1:])]
    return _sorted_out([*found, *(problem.probe(x, start, first) for start in _nudged(problem, x, found))])


def _sorted_out(found: Sequence[Modes]) -> Found:
    best = best_of(found)
    shares, points = np.array([modes.objectives for modes in found]), np.array([modes.points for modes in found])
    ambiguous = ((shares > best.objectives + _SAME) & (shares < best.objectives + _RIVAL)).any(axis=0).sum()
    subjects, reached = np.arange(shares.shape[1]), best.objectives
    others: list[Floats] = []
    while len(others) < _MOST_OTHERS:
        shares[(shares <= reached + _SAME) | (shares >= best.objectives + _REMEMBERED)] = np.inf
        if np.isinf(reached := shares.min(axis=0)).all():
            break
        others.append(np.where(np.isfinite(reached)[:, None], points[shares.argmin(axis=0), subjects], np.nan))
    return Found(found[0], best, int(ambiguous), others)


def rough_modes(problem: Problem, x: Floats) -> Floats:
    """Points to descend from, by a few probes. Zero etas alone leave a sample before the typical lag unexplained."""
    mean, deviations = _centres_and_deviations(problem, x)
    starts = (mean, *(mean + deviations * probe for probe in _probes(problem, thorough=False)[-4:]))
    return best_of(problem.evaluate(x, start, roughly=True) for start in starts).points


def _centres_and_deviations(problem: Problem, x: Floats) -> tuple[Floats, Floats]:
    """Each subject's point at zero etas, and each eta's SD."""
    mean, factor = problem.prior(x)
    return mean, np.linalg.norm(factor, axis=1)


def _probes(problem: Problem, *, thorough: bool) -> list[Floats]:
    """Starts in standard deviations. Second modes come from absorption, and above all from delays."""
    axes = _axes(problem)
    absorption = [axes.pop(name) for name in _absorbing(problem)]
    sharp = problem.has_corners or len(absorption) > 1
    probes = [distance * a for a in absorption for distance in ((-2.5, -1, 1, 2.5) if sharp else (-2, 2))]
    probes += [s * a + t * b for a, b in combinations(absorption, 2) for s, t in product((-1.5, 1.5), repeat=2)]
    if thorough or (problem.binding.model.structure.peripherals and problem.is_small):
        probes += [far * axes[name] for name in axes for far in (-2, 2) if thorough or name not in _DISPOSITION]
    return probes


def _axes(problem: Problem) -> dict[str, Floats]:
    """By parameter, the direction of its eta, or else of all its kappas."""
    etas = problem.coordinates.etas
    with_iiv = {eta.parameter for eta in etas if eta.level == "IIV"}
    return {
        name: np.array([eta.parameter == name and (eta.level == "IIV" or name not in with_iiv) for eta in etas], float)
        for name in sorted({eta.parameter for eta in etas})
    }


def _absorbing(problem: Problem) -> list[str]:
    """Up to three parameters whose random effects act on absorption."""
    statistics, system = problem.binding.statistics, problem.binding.system
    dosed = {entry.compartment for entry in system.inputs} - {"CENTRAL"} | {"DEPOT"}
    formulas = [flow.rate for flow in system.flows if flow.source in dosed]
    formulas += [f for e in system.inputs for f in (e.lag, e.duration, e.rate, e.density, e.cumulative) if f]
    used = {name for formula in formulas for name in statistics.inline(formula).names()}
    names = sorted({eta.parameter for eta in problem.coordinates.etas})
    return [name for name in names if {f"ETA_{name}", f"KAPPA_{name}"} & used][:3]
