"""The search for the global optimum. Its effort depends on the model and on what it finds, never on the clock."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from mflc.compiler.catalogue import SCATTERED, THROUGH_DEPOT
from mflc.compiler.model import Model
from mflc.compiler.statistics import is_variance
from mflc.runtime.arrays import Floats
from mflc.runtime.engine import machine as at
from mflc.runtime.fitting.coordinates import Values
from mflc.runtime.fitting.initial import default_values, typical_value, values_from_data
from mflc.runtime.fitting.modes import Found, follow_modes, rough_modes, search_modes
from mflc.runtime.fitting.problem import LARGE, Problem, Solution

_ROUGH, _FINE = 3e-3, 1e-4  # the fall in OFV that is still expected when a fit stops
_SAME, _STILL = 0.03, 0.01
# The parameters in which local optima differ
_SHAPE = re.compile(f"POP_({SCATTERED})")
_MOST_STARTS = 60
_WORTH_SETTLING = 25.0  # one subject in a wrong mode may cost this much
_DETERMINED = 0.5  # a standard error in the optimiser's coordinates
FLIP_FLOP_MARGIN = 10.0  # what slow absorption must gain to be preferred


@dataclass
class Search:
    """The optima found so far, each with the OFV that its best modes give."""

    problem: Problem
    flip_flop: bool  # whether the spec's own start has absorption slower than elimination
    settles: bool = True  # whether to look for better modes
    most_work: float = 5e8  # no restart begins beyond this; about ten seconds
    nested: tuple[float, Floats] | None = None  # a parent's OFV, and where this model turns into that parent
    starts: int = 0
    reached: list[Solution] = field(default_factory=list)  # where starts have ended
    optima: list[tuple[float, Solution]] = field(default_factory=list)  # best first
    settled: list[float] = field(default_factory=list)

    @property
    def best(self) -> Solution:
        return self.optima[0][1]

    def is_stranded(self) -> bool:
        """Whether the best fit so far cannot explain some subject at all."""
        best, problem = self.best, self.problem
        return math.isinf(best.ofv) or problem.stranded(problem.evaluate(best.x, best.modes, roughly=True)).size > 0

    def keep(self, x: Floats) -> None:
        """Admits the estimates of an earlier fit as they are, since a descent over a jump of the OFV can end higher."""
        kept = _in_modes(Solution(x, math.inf, x, at.STALLED), search_modes(self.problem, x))
        self.optima.append((kept.ofv, kept))
        self.optima.sort(key=lambda optimum: optimum[0])

    def descend(self, x: Floats, points: Floats | None = None, *, nearby: bool = False) -> None:
        self.starts += 1
        problem, limit = self.problem, self.optima[0][0] + _WORTH_SETTLING if self.optima else math.inf
        solution = problem.minimise(x, points, _ROUGH if self.optima else _FINE, limit, self.reached)
        if not self.optima and math.isinf(solution.ofv):
            solution = problem.minimise(x, search_modes(problem, x).best.points, _FINE)
        if self.nested and not self.optima and solution.ofv > self.nested[0] - _SAME:
            # The parent's optimum is soon reached, and spares the settling of a start that led somewhere worse.
            x, self.nested = self.nested[1], None
            self.descend(x)
        known = any(abs(solution.ofv - other.ofv) < _SAME for other in self.reached)
        if self.optima and (known or solution.status == at.OUTCLASSED or not solution.ofv < limit):
            return
        self.reached.append(solution)
        if settled := self._settle(solution, nearby) if self.settles and math.isfinite(solution.ofv) else solution:
            self.optima = sorted([*self.optima, (self.score(settled), settled)], key=lambda optimum: optimum[0])

    def score(self, solution: Solution) -> float:
        swapped = is_flip_flop(self.problem, self.problem.values(solution.x)) != self.flip_flop
        return solution.ofv + FLIP_FLOP_MARGIN * swapped

    def approach(self, x: Floats, *, only_if_determined: bool = False) -> bool:
        """Descends from afar. A large study goes most of the way on a sample, if that determines every parameter."""
        problem, points, determined = self.problem, None, True
        if problem.is_large:
            sample = problem.sample(values := problem.values(x), times=LARGE)
            (pilot := Search(sample, self.flip_flop)).descend(sample.coordinates.encode(values))
            if determined := sample.largest_error(pilot.best) < _DETERMINED:
                x = problem.coordinates.encode(sample.values(pilot.best.x))
            elif only_if_determined:
                return False
            points = rough_modes(problem, x) if problem.has_corners else None
        self.descend(x, points)
        return determined

    def explore(self, default: Values, informed: float = math.inf) -> None:
        """Stops when new starts are unlikely to end at a new optimum (Boender and Rinnooy Kan's estimate).

        `informed` is the OFV that the modeller's own values led to. Fewer starts suffice while none of them beats it.
        """
        problem, fewest = self.problem, _fewest_starts(self.problem)
        for shares in _evenly_spread(len(problem.coordinates.names), _MOST_STARTS):
            rivals = sum(
                b[0] - a[0] > _SAME
                for a, b in zip(self.optima, self.optima[1:], strict=False)
                if b[0] < self.optima[0][0] + 10
            )
            sure = self.starts >= fewest and (not rivals or (rivals + 1) * (rivals + 2) < 0.04 * self.starts**2)
            confirmed = self.starts >= max(fewest / 2, 2) and informed - _SAME < self.best.ofv < math.inf
            if sure or confirmed or self._is_spent():
                return
            found = math.isfinite(self.best.ofv)
            centre = self.best.x if found else problem.coordinates.encode(default)
            x = _scattered(problem, problem.values(centre), default, shares)
            for _ in range(3):  # a start that predicts nothing at some sample leads nowhere
                modes = problem.evaluate(x, roughly=True)
                if not found or modes.objectives.sum() < self.best.ofv + 30 * len(problem.machine.predictions):
                    break
                x = (x + centre) / 2
            if found and problem.has_corners:  # from zero etas alone, many subjects would stay in a poor mode
                modes = follow_modes(problem, x, [modes.points, self.best.modes, *self.best.others]).best
            self.descend(x, modes.points)

    def hop(self, *, informed: bool) -> None:
        """Subjects with several modes break the OFV into patches, each with its own optimum. Try those next door."""
        problem, ambiguous = self.problem, self.best.ambiguous
        names = [name.replace("IIV_", "POP_") for name in problem.coordinates.names]
        shape = np.array([bool(_SHAPE.fullmatch(name)) for name in names])
        hops = ambiguous if informed else max(4 * ambiguous, problem.machine.subjects // 4 * (ambiguous > 0))
        for count, shares in enumerate(_evenly_spread(len(shape), min(hops, _MOST_STARTS))):
            if self._is_spent():
                return
            steps = np.empty(len(shape))
            steps[np.argsort(~shape, kind="stable")] = shares
            x = self.best.x + steps * np.where(shape, 0.6, 0.1) / (1 + count % 2)
            x = np.clip(x, problem.coordinates.lower, problem.coordinates.upper)
            # From zero etas, subjects fall into the modes that are near; with corners, they start in the best known.
            modes = [self.best.modes, *self.best.others]
            self.descend(x, follow_modes(problem, x, modes).best.points if problem.has_corners else None, nearby=True)

    def _is_spent(self) -> bool:
        return self.problem.work > self.most_work or bool(self.problem.cancelled[0])

    def _settle(self, solution: Solution, nearby: bool) -> Solution | None:
        """The optimum with each subject in their best mode, or None if that leads onto the path of an earlier start.

        A rival mostly follows the modes that are known. A claim to be the best must hold under a fresh search.
        """
        problem, earlier = self.problem, list(self.settled)
        if self.optima:
            known = [solution.modes, self.best.modes, *self.best.others]
            found = follow_modes(problem, solution.x, known) if nearby else search_modes(problem, solution.x)
            rival = self._follow(solution, found, earlier)
            if rival is None or self.score(rival) >= self.optima[0][0]:
                return rival
            solution = rival
        checked: list[Solution] = []
        while len(checked) < 4:
            step = _in_modes(solution, found := search_modes(problem, solution.x))
            if abs(step.ofv - solution.ofv) < _STILL:
                self.settled.append(step.ofv)
                return step
            if any(abs(step.ofv - other.ofv) < _ROUGH for other in checked):
                break
            checked.append(step)
            if (followed := self._follow(solution, found, earlier)) is None:
                return None
            if problem.is_large and abs(step.ofv - followed.ofv) < _SAME:  # a few subjects' modes hardly move the rest
                return replace(step, status=followed.status)
            solution = followed
        return min(checked[-2:], key=lambda step: step.ofv)

    def _follow(self, solution: Solution, found: Found, earlier: Sequence[float]) -> Solution | None:
        """Descends in the best of these modes and chooses among them again, until nothing changes or it circles."""
        path: list[Solution] = []
        while True:
            step = _in_modes(solution, found)
            if any(abs(step.ofv - other) < _ROUGH for other in earlier):
                return None
            self.settled.append(step.ofv)
            circle = next((path[k:] for k, other in enumerate(path) if abs(step.ofv - other.ofv) < _ROUGH), None)
            path.append(step)
            if circle or abs(step.ofv - solution.ofv) < _STILL:
                return min(circle or [step], key=lambda step: step.ofv)
            if len(path) == 8 or math.isinf(step.ofv):
                break
            if math.isinf((solution := self.problem.minimise(step.x, step.modes, _FINE)).ofv):
                break
            found = follow_modes(self.problem, solution.x, [solution.modes, *found.others])
        return min(path[-3:], key=lambda step: step.ofv)

    def polish(self) -> Solution:
        """A fit that a fresh descent cannot improve has converged, also if it lies where the OFV has a corner."""
        best = self.best
        doubtful = best.status != at.CONVERGED or (self.settles and (best.hurried or len(self.reached) > 1))
        for _ in range(4 if math.isfinite(best.ofv) and doubtful else 0):
            again = self.problem.minimise(best.x, best.modes, _FINE, patient=self.settles)
            if self.settles and again.ofv < best.ofv - 1e-3:
                again = _in_modes(again, search_modes(self.problem, again.x))
            gain, best = best.ofv - again.ofv, again if again.ofv < best.ofv - 1e-3 else best
            if gain < 0.005:
                return replace(best, status=at.CONVERGED)
        return best


def _in_modes(solution: Solution, found: Found) -> Solution:
    ofv = float(found.best.objectives.sum())
    return replace(solution, ofv=ofv, modes=found.best.points, ambiguous=found.ambiguous, others=found.others)


def restart(search: Search, start: Values, *, informed: bool) -> None:
    """On a large study, the scattered starts run on a sample of its subjects, and only their rivals on all."""
    problem, coordinates, base = search.problem, search.problem.coordinates, start
    scale = [k for k, name in enumerate(coordinates.names) if name in ("POP_CL", "POP_VC")]
    failed = search.best.status != at.CONVERGED or search.is_stranded()
    own = search.best.ofv if informed and not failed else math.inf
    if failed or np.abs(search.best.x - coordinates.encode(start))[scale].max(initial=0) > 1:
        base = values_from_data(problem, start)
        problem.anchor(start, base)
        search.descend(coordinates.encode(base))
    default = default_values(problem, base)
    problem.anchor(start, base)
    if "POP_VC" in coordinates.held and {"POP_CL", "POP_MAT"} <= {*coordinates.names}:
        # A known volume may leave absorption as the slow process, so it also starts with the terminal half-life.
        free = values_from_data(problem, {name: value for name, value in start.items() if name != "POP_VC"})
        problem.anchor(start, base)
        slow = {"POP_CL": free["POP_CL"], "POP_MAT": free["POP_VC"] / free["POP_CL"]}
        search.approach(coordinates.encode(default | slow))
    if problem.is_small or math.isinf(search.best.ofv):
        search.explore(default, own)
        search.hop(informed=own < search.best.ofv + _SAME and not problem.has_corners)
        return
    sample = problem.sample(start, base)
    if problem.work * len(sample.assembly.subjects) > search.most_work * len(problem.assembly.subjects):
        return
    pilot = Search(sample, search.flip_flop, most_work=1e8)
    pilot.descend(sample.coordinates.encode(problem.values(search.best.x)))
    familiar = pilot.optima[0][0]
    pilot.explore(default, pilot.best.ofv if search.best.ofv > own - _SAME else math.inf)
    rivals = [s for score, s in pilot.optima if abs(score - familiar) > _SAME and score < pilot.optima[0][0] + 4]
    vague = False  # optima that a sample leaves undetermined are mostly its noise, so one of them will do
    for rival in rivals[: 2 if problem.integrates else 4]:
        x = coordinates.encode(_revived(sample.values(rival.x), default))
        vague |= not search.approach(x, only_if_determined=vague)
    search.starts += pilot.starts


def is_flip_flop(problem: Problem, values: Values) -> bool:
    """Whether absorption is slower than elimination, in a model where the two could swap."""
    model, parameters = problem.binding.model, problem.binding.statistics.parameters
    if model.route != "ORAL" or not {"CL", "VC", "MAT"} <= parameters.keys() or "KM" in parameters:
        return False
    ends = {own.compartment for own in model.definitions.inputs}
    if model.structure.absorption not in THROUGH_DEPOT or not ends <= {"ORAL", "DEPOT"}:
        return False
    volume = sum(typical_value(problem, name, values) for name in parameters if re.fullmatch(r"VC|VP\d", name))
    return typical_value(problem, "MAT", values) * typical_value(problem, "CL", values) > volume


def _has_own_input(model: Model) -> bool:
    return bool(model.definitions.inputs or model.form("ABSORPTION", model.structure.absorption))


def _fewest_starts(problem: Problem) -> int:
    names = problem.coordinates.names
    peripherals = sum(bool(re.fullmatch(r"POP_QPM?\d", name)) for name in names)
    delayed = "POP_MDT" in names or problem.has_corners or _has_own_input(problem.binding.model)
    return 2 + 2 * problem.integrates + 4 * delayed + 4 * problem.has_corners + 4 * min(peripherals, 2) if names else 0


@lru_cache(maxsize=256)
def _evenly_spread(size: int, count: int) -> Floats:
    """Points of the cube from -1 to 1 that cover it more evenly than random ones (Roberts' additive sequence)."""
    ratio = 2.0
    for _ in range(30):
        ratio = (1 + ratio) ** (1 / (min(size, 6) + 1))
    steps = np.concatenate([ratio ** -np.arange(1.0, 7), np.sqrt(2 + 4.0 * np.arange(size))])[:size]
    points: Floats = 2 * ((0.5 + np.arange(1.0, count + 1)[:, None] * steps) % 1) - 1
    return points


def _scattered(problem: Problem, best: Values, default: Values, shares: Floats) -> Floats:
    """A start near the best in what the data determine well, and anywhere plausible in the rest."""
    coordinates, values = problem.coordinates, _revived(best, default)
    shape = [name for name in coordinates.names if _SHAPE.fullmatch(name)]
    draws = dict(zip([*shape, *(name for name in coordinates.names if name not in shape)], shares, strict=True))
    for name in shape:
        values[name] = default[name] * (12 if name[4] in "QV" else 7) ** draws[name]
    for name in {"POP_CL", "POP_VC"} & draws.keys():
        values[name] = math.sqrt(best[name] * default[name]) if 0.2 < best[name] / default[name] < 5 else default[name]
    x, usual = coordinates.encode(values), coordinates.encode(default)
    x = np.where(np.abs(x - usual) > 5, usual, x)  # a parameter that has run away finds no slope to lead it back
    for k, name in enumerate(coordinates.names):
        diagonal = name not in coordinates.elements.values() or k in coordinates.cells.diagonal()
        x[k] += (
            draws[name] * (name not in shape) * diagonal * (0.3 if name in ("POP_CL", "POP_VC", "SIGMA_PROP") else 0.7)
        )
    return np.clip(x, coordinates.lower, coordinates.upper)


def _revived(values: Values, default: Values) -> dict[str, float]:
    """Halfway to the default variances, since no gradient leads away from a variance of zero."""
    variances = {name: (values[name] + default[name]) / 2 for name in values if is_variance(name)}
    return dict(values) | variances
