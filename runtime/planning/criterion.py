"""The information of designs as jobs, its accuracy, and the search for the best D-criterion."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from hashlib import sha256

import numpy as np

from mflc.compiler.model import Model
from mflc.compiler.writer import write
from mflc.grammar.arguments import refuse
from mflc.grammar.statements import DISCRETE
from mflc.runtime.arrays import Floats
from mflc.runtime.data.study import Study
from mflc.runtime.evaluation.population import Population
from mflc.runtime.fitting.outputs import with_error
from mflc.runtime.optimisers import Optimiser
from mflc.runtime.planning.freedom import Freedom
from mflc.runtime.planning.integrated import Integration, integrated
from mflc.runtime.planning.linearised import informative, linearised, relative
from mflc.runtime.planning.plan import Plan, joined, taken
from mflc.runtime.planning.unknowns import Precision, Unknowns
from mflc.runtime.sampling.grids import node_count
from mflc.runtime.search import Progress
from mflc.runtime.storage import Record
from mflc.runtime.work.workers import Workers

MOST_NODES, MOST_ROWS = 20_000, 1000
MARGIN = 0.05  # the box reaches past the constraints, so that a swarm can land on them
_SETTLED, _HIGHEST_LEVEL, _MORE_SAMPLES = 0.01, 12, 16


@dataclass(frozen=True, eq=False)
class Setup:
    model: Model
    values: Mapping[str, float]
    unknowns: Unknowns
    rule: Integration | None  # None for linearisation

    def matrices(self, plans: Sequence[Plan]) -> Floats:
        """Of variants of one design, all in one machine."""
        study, samples = joined([plan.study for plan in plans]), np.concatenate([plan.samples for plan in plans])
        repeats = np.where(with_error(self.model, study, *DISCRETE), 1, samples)
        rows = np.repeat(np.arange(len(repeats)), repeats)
        study = taken(study, rows, np.add.reduceat(repeats, study.starts[:-1]))
        if (most := np.add.reduceat(study.records["scored"], study.starts[:-1], dtype=int).max()) > MOST_ROWS:
            refuse("too-large", f"a subject has {most:,} samples, and the limit for a design is {MOST_ROWS:,}", None)
        p, kinds = Population.on(self.model, study, self.values), len(plans[0].study.ids)
        if self.rule:
            each = integrated(p, self.unknowns, (samples // repeats)[rows][p.samples], self.rule, kinds)
        else:
            with np.errstate(all="ignore"):
                each = linearised(p, self.unknowns)
        weights = np.array([plan.weights for plan in plans])
        return np.asarray(np.einsum("dk,dkab->dab", weights, each.reshape(len(plans), kinds, *each.shape[1:])))

    def criterion(self, matrix: Floats) -> float:
        return self.unknowns.precision(matrix).criterion if np.isfinite(matrix).all() else 0.0


@dataclass(frozen=True, eq=False)
class Scoring:
    setup: Setup
    plans: Sequence[Plan]
    whole: bool = False  # the matrices, and not only their criteria

    def run(self, study: Study) -> Floats:
        matrices = self.setup.matrices(self.plans)
        return matrices if self.whole else np.array([self.setup.criterion(matrix) for matrix in matrices])

    def identity(self) -> Sequence[object]:
        setup, plans = self.setup, [_key(plan) for plan in self.plans]
        return write(setup.model), dict(setup.values), setup.rule and astuple(setup.rule), plans, self.whole

    def describe(self) -> Record:
        return {"designs": len(self.plans), "whole": self.whole}

    def encode(self, result: Floats) -> Record:
        return {"values": np.where(np.isfinite(result), result, np.array(None)).tolist()}

    def decode(self, record: Record) -> Floats:
        return np.array(record["values"], float)


def _key(plan: Plan) -> str:
    records = plan.study.records
    arrays = *(records[name] for name in ("time", "amount", "rate", "limit")), *plan.study.columns.values()
    return sha256(np.concatenate([*arrays, plan.samples, plan.weights]).tobytes()).hexdigest()


def _settled(setup: Setup, rule: Integration, plan: Plan, size: int, workers: Workers) -> Integration:
    """The first level above the given one that changes the criterion by under 1%, and no standard error by 5%."""
    unsettled = np.ones(len(setup.unknowns.names), bool)
    while rule.level < _HIGHEST_LEVEL and node_count(rule.integrator, rule.level + 1, size) <= MOST_NODES:
        coarse, rule = rule, replace(rule, level=rule.level + 1)
        jobs = [Scoring(replace(setup, rule=own), [plan], whole=True) for own in (coarse, rule)]
        first, second = (matrices[0] for matrices in workers.map(jobs))
        if np.isfinite(first + second).all():
            before, after = setup.unknowns.precision(first), setup.unknowns.precision(second)
            unsettled = np.abs(before.errors / after.errors - 1) > 5 * _SETTLED
            if abs(before.criterion - after.criterion) <= _SETTLED * after.criterion and not unsettled.any():
                return rule
    names = ", ".join(np.array(setup.unknowns.names)[unsettled]) or "the D-criterion"
    message = f"the integral over {size} etas does not settle by level {rule.level} for {names}"
    other = "sparse" if rule.integrator == "quadrature" else "quadrature"
    hint = f"the design may not determine them, or the model may have no solution; or try --integrator {other}"
    refuse("design-accuracy", message, None, hint)


def assessed(setup: Setup, plan: Plan, size: int, workers: Workers) -> tuple[Precision, Integration | None]:
    """On fresh points, and more of them, since a search favours designs that its own points flatter."""
    rule, setups = setup.rule and _settled(setup, setup.rule, plan, size, workers), [setup]
    if rule:
        setups = [replace(setup, rule=replace(rule, seed=rule.seed + 1 + k)) for k in range(_MORE_SAMPLES)]
    matrix = np.mean([own[0] for own in workers.map(Scoring(own, [plan], whole=True) for own in setups)], axis=0)
    if not np.isfinite(matrix).all():
        hint = "an eta may make a parameter or a variance negative, or a steady state may not exist"
        refuse("no-solution", "the model has no solution on this design", None, hint)
    return setup.unknowns.precision((matrix + matrix.T) / 2), rule


def with_floor(setup: Setup, plan: Plan) -> Plan:
    """An error that vanishes with the prediction would draw samples to where no assay can follow.

    Without a limit, such an output gets a tenth of the lowest prediction that the given design relies on.
    """
    p, records = Population.on(setup.model, plan.study, setup.values), plan.study.records.copy()
    typical = p.predict()
    for own in (relative(p) & (p.dvids == dvid) for dvid in p.model.errors):
        if (heard := own & informative(p, typical) & (typical > 0)).any():
            stated = records["limit"][p.samples[own]].max()
            records["limit"][p.samples[own]] = stated or typical[heard].min() / 10
    return replace(plan, study=replace(plan.study, records=records))


def searched(setup: Setup, freedom: Freedom, optimiser: Optimiser, workers: Workers, progress: Progress) -> Plan | None:
    """None if every design that it tried is singular or breaks a constraint."""
    known: dict[str, float] = {"": 0.0}
    batch = 10 if setup.rule else 40  # whatever the number of workers

    def objective(positions: Floats) -> Floats:
        plans = [freedom(position) for position in positions]
        keys = [_key(plan) if plan else "" for plan in plans]
        new = {key: plan for key, plan in zip(keys, plans, strict=True) if plan and key not in known}
        fresh = list(new.values())
        jobs = (Scoring(setup, fresh[k : k + batch]) for k in range(0, len(fresh), batch))
        known.update(zip(new, (value for part in workers.map(jobs) for value in part), strict=True))
        progress.advanced()
        return -np.array([known[key] for key in keys])

    progress.expect(optimiser.generations)
    best = optimiser.minimise(objective)
    return freedom(best) if optimiser.value < 0 else None
