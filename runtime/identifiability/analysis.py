"""The whole analysis: the swarm, each parameter's profile, then those of the combinations that seem to hold still."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist

from mflc.compiler.model import Model
from mflc.compiler.statistics import is_variance
from mflc.runtime.data.study import Study
from mflc.runtime.engine.machine import LINEAR
from mflc.runtime.fitting.coordinates import Values
from mflc.runtime.fitting.restarts import FLIP_FLOP_MARGIN
from mflc.runtime.identifiability.lpso import Box, Finish, Runner, fly
from mflc.runtime.identifiability.profiles import Profile
from mflc.runtime.identifiability.quantities import Quantity, steady_combinations
from mflc.runtime.identifiability.surface import SAME, OnSurface, estimates_of
from mflc.runtime.storage import Record

VMAX = Quantity((("POP_CLMM", 1), ("POP_KM", 1)))
_LEAP, _REACH, _FARTHER = math.log(2), math.log(1e3), math.log(1e6)
_WIDE = 10.0  # an interval whose ends differ by more than this factor determines little; squared for a variance
_ROUNDS, _MOST_EDGES = 3, 8


@dataclass(frozen=True)
class Parameters(OnSurface):
    """The estimated thetas and variances, each with what a `Quantity` needs."""

    def run(self, study: Study) -> Record:
        coordinates = self.problem(study).coordinates
        found: Record = {}
        for theta, link, scale in zip(coordinates.thetas, coordinates.links, coordinates.scales, strict=False):
            found[theta.name] = [float(scale) if link == LINEAR else None, str(theta.lower), str(theta.upper)]
        variances = (name for (a, b), name in coordinates.elements.items() if a == b and name in coordinates.names)
        return found | {name: [None, "0", "inf"] for name in variances}


def analyse(model: Model, run: Runner, level: float, particles: int, generations: int, seed: int) -> list[Record]:
    """The first record is about the swarm and the optimum. Each of the others is one quantity's profile."""
    threshold = NormalDist().inv_cdf((1 + level) / 2) ** 2
    estimates = estimates_of(model)
    described, fitted, limits = run([Parameters(model), Finish(model, estimates), Box(model, particles, seed)])
    if fitted["ofv"] is None:
        return [{"status": "failed", "reason": "the OFV has no gradient at the estimates"}]
    singles = [
        Quantity(((name, 1),), False, described[name][0], float(described[name][1]), float(described[name][2]))
        for name in estimates
        if name in described
    ]
    history, ends = fly(model, run, limits, generations, seed)
    ends = [end for end in ends if end["ofv"] is not None]
    twins = [twin for twin in run(_twins(model, fitted["values"], described)) if twin["ofv"] is not None]
    best = _better(fitted, ends + twins)
    for remaining in reversed(range(_ROUNDS)):  # a profile can come upon a better optimum
        walks = _Walks(model, run, best, threshold, ends, limits["derived"])
        walks.add(singles)
        lowest = min(walks.points(), key=lambda point: point["ofv"])
        if not remaining or lowest["ofv"] > best["ofv"] - SAME:
            break
        if (better := _better(best, run([Finish(model, lowest["values"])]))) is best:
            break
        best = better
    loose = [q for q in singles if walks.record(q)["status"] != "determined"]
    combined = steady_combinations(loose, [point["values"] for point in walks.points()], model.structure)
    if all(name in described for name in VMAX.members) and not any({*q.terms} == {*VMAX.terms} for q in combined):
        combined.append(VMAX)
    walks.add(combined)
    about = {"status": "done", "threshold": threshold, "fitted": fitted, "best": best, "generations": history}
    return [about | {"particles": ends, "twins": twins}, *map(walks.record, walks.sides)]


def _twins(model: Model, values: Values, estimated: Record) -> list[Finish]:
    """Absorption and elimination swapped. That swaps their variances too, which the swarm holds."""
    if model.route != "ORAL" or "POP_CL" not in values or not {"POP_VC", "POP_MAT"} <= estimated.keys():
        return []
    swapped = {"POP_MAT": values["POP_VC"] / values["POP_CL"], "POP_VC": values["POP_CL"] * values["POP_MAT"]}
    inside = all(float(estimated[name][1]) < x < float(estimated[name][2]) for name, x in swapped.items())
    wider: Values = {name: 2 * values[name] + 0.1 for name in ("IIV_VC", "IIV_MAT") if name in estimated}
    return [Finish(model, {**values, **swapped, **wider})] * inside


def _better(best: Record, rivals: Sequence[Record]) -> Record:
    def score(point: Record) -> float:
        swapped = point["flip_flop"] > best["flip_flop"]
        return float(point["ofv"] + SAME * (point is not best) + FLIP_FLOP_MARGIN * swapped)

    return min((best, *(rival for rival in rivals if rival["ofv"] is not None)), key=score)


@dataclass
class _Walks:
    model: Model
    run: Runner
    best: Record
    threshold: float
    ends: Sequence[Record]  # of the swarm's particles
    derived: Values
    sides: dict[Quantity, dict[int, Record]] = field(default_factory=dict)

    def points(self, more: Sequence[Record] = (), margin: float = 0.0) -> list[Record]:
        """All that fit as well as the best, with absorption and elimination in its order."""
        walked = (point for sides in self.sides.values() for side in sides.values() for point in side["points"])
        limit, order = self.best["ofv"] + self.threshold - margin, self.best["flip_flop"]
        return [self.best, *(p for p in (*walked, *more) if p["ofv"] < limit and p["flip_flop"] == order)]

    def add(self, quantities: Sequence[Quantity]) -> None:
        self.sides |= {q: {side: {"points": []} for side in (-1, 1)} for q in quantities}
        both = [(q, side) for q in quantities for side in (-1, 1)]
        self._walk([(q, side, self.best, _REACH) for q, side in both])
        self._walk([(q, s, self.sides[q][s]["points"][-1], far) for q, s in both if (far := self._farther(q, s)) > 0])
        # A walk is local. Where another has found a good fit beyond its end, it goes on from there.
        again = []
        for q, side in both:
            points = self.points(self.ends if self.record(q)["status"] != "determined" else (), SAME)
            beyond = [side * (q.of(point["values"]) - self.sides[q][side]["limit"]) for point in points]
            if self.sides[q][side]["end"] in ("limit", "failed") and max(beyond) > 0:
                again.append((q, side, points[beyond.index(max(beyond))], _REACH))
        self._walk(again)
        self._from_the_edges([q for q in quantities if self.record(q)["status"] != "determined"])

    def _from_the_edges(self, loose: Sequence[Quantity]) -> None:
        """Where one parameter has run out, another may not matter: a peripheral without flow can have any volume."""
        walks = [(q, walk) for q in loose if not is_variance(q.name) for walk in self.sides[q].values()]
        edges = [(q, walk["points"][-1]) for q, walk in walks if walk["end"] in ("open", "bound") and walk["points"]]
        for other, edge in edges[:_MOST_EDGES]:
            limited = [(q, s) for q in loose for s in (-1, 1) if q != other and self.sides[q][s]["end"] == "limit"]
            # In one leap, as small steps would slide back into the valley that gave the limit.
            gaps = (q.position(self.sides[q][s]["limit"]) - q.position(q.of(edge["values"])) for q, s in limited)
            self._walk([(q, side, edge, _REACH) for q, side in limited], [abs(gap) + _LEAP for gap in gaps])

    def _farther(self, quantity: Quantity, side: int) -> float:
        """An estimate that has run away, or a variance at zero, is far from its one limit: towards the usual values."""
        ends = {side: walk["end"] for side, walk in self.sides[quantity].items()}
        if ends[side] != "open" or ends[-side] == "limit" or quantity.scale:
            return 0.0
        estimates = estimates_of(self.model)
        if any(math.isclose(self.derived[name], estimates[name], rel_tol=1e-6) for name in quantity.members):
            return _FARTHER  # the data suggest no value for a spec's own parameter
        usual, best = (quantity.position(quantity.of(values)) for values in (self.derived, self.best["values"]))
        return side * (usual - best)

    def _walk(self, starts: Sequence[tuple[Quantity, int, Record, float]], leaps: Sequence[float] = ()) -> None:
        least = self.best["ofv"]
        jobs = [Profile(self.model, q, side, start, least, self.threshold, reach) for q, side, start, reach in starts]
        for k, leap in enumerate(leaps):
            jobs[k] = replace(jobs[k], leap=leap, reach=jobs[k].reach + leap)
        for (q, side, *_), walk in zip(starts, self.run(jobs), strict=True):
            if side * (walk["limit"] - self.sides[q][side].get("limit", walk["limit"])) < 0:
                continue
            if leaps and not (walk["points"] and walk["points"][0]["flip_flop"] == self.best["flip_flop"]):
                continue  # it fits worse, or has landed in a rival solution
            kept = [p for p in self.sides[q][side]["points"] if p["ofv"] < least + self.threshold]
            self.sides[q][side] = walk | {"points": kept + walk["points"]}

    def record(self, quantity: Quantity) -> Record:
        below, above = self.sides[quantity].values()
        lower, upper = (walk["limit"] if walk["end"] == "limit" else None for walk in (below, above))
        if "failed" in (below["end"], above["end"]) and not {below["end"], above["end"]} & {"open", "bound"}:
            status = "unknown"
        elif lower is None or upper is None:
            status = "undetermined"
        else:
            wide = not quantity.scale and upper > lower * _WIDE ** (1 + is_variance(quantity.name))
            status = "weak" if wide else "determined"
        estimate = quantity.of(self.best["values"])
        curve = [(p["value"], p["ofv"] - self.best["ofv"]) for walk in (below, above) for p in walk["points"]]
        return {
            "name": quantity.name,
            "members": quantity.members,
            "status": status,
            "estimate": estimate,
            "lower": lower,
            "upper": upper,
            "ends": [below["end"], above["end"]],
            "reached": [below["limit"], above["limit"]],
            "curve": [list(pair) for pair in sorted([(estimate, 0.0), *curve])],
        }
