"""Every open choice at once: a genetic algorithm or a swarm over the space's genes, and then downhill."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain
from math import inf, isfinite
from typing import NamedTuple

import numpy as np

from mflc.compiler.genome import LEVELS, Genome
from mflc.compiler.model import Model, Structure
from mflc.compiler.space import effects_of
from mflc.runtime.arrays import Floats
from mflc.runtime.fitting.result import Effort
from mflc.runtime.optimisers import Optimiser
from mflc.runtime.search import Routine
from mflc.runtime.steps import error, iiv, iov
from mflc.runtime.steps.visit import Visit, move_between

_STALL = 3  # generations without a better model
_UNCONVERGED = 10.0  # what such a fit loses in breeding; it cannot win
_IN_REACH, _MOST_NICHES = 15.0, 4  # other structures this close get a descent of their own
_NEAR_TIE, _MOST_DETOURS = 6.0, 6
_HOPELESS = 25.0  # a descent does not repeat a move that has cost this much
_PER_CHANGE = 10.0  # a parent that scores this much worse counts as one change further away
_FIRST_EFFECTS = 2.0  # covariate effects in an average member of the first generation


def search(visit: Visit, *, population: int = 0, generations: int = 0, seed: int = 1) -> Routine[None]:
    """The algorithm's name is that of an `Optimiser`. The sizes that are not stated go by the number of genes."""
    joint = _Joint(visit, seed)
    yield from joint.evolve(population, generations)
    yield from joint.finish()
    yield from visit.choose(list(joint.field), "models, after the downhill finish")


class _Lender(NamedTuple):
    model: Model
    traits: frozenset[Hashable]
    fitness: float


class _Joint:
    def __init__(self, visit: Visit, seed: int) -> None:
        start = visit.incumbent
        self.visit, self.path, self.options = visit, visit.path, visit.options
        self.errors, self.occasions = Visit(visit.path, "ERROR", start), Visit(visit.path, "IOV", start)
        cuts = {dvid: error.cuts_of(self.errors, dvid) for dvid in start.errors}
        self.finer = {dvid: error.cuts_of(self.errors, dvid, fine=True) for dvid in start.errors}
        self.genome = Genome(visit.choices, start, cuts)
        self.counts = np.array([len(alleles) for alleles in self.genome.genes.values()])
        self.seed, self.random = seed, np.random.default_rng(seed)
        self.field: dict[Model, float] = {}  # each model's fitness, the lower the better
        self.lenders: dict[Structure, list[_Lender]] = {}
        self._enter(start)
        self.expanded: dict[Model, bool] = {}  # whether every neighbour has been fitted
        self.hopeless = set[object]()

    def evolve(self, population: int, generations: int) -> Routine[None]:
        from pymoo.operators.crossover.ux import UniformCrossover

        seed, method, genes = self.seed, self.options.algorithm, len(self.counts)
        if not genes:
            return
        size = population or min(max(2 * genes, 10), 60)
        most = generations or max(genes // 2, 4)
        # Alleles have no order, so a child takes each from one parent and never a value between.
        breeding = {"crossover": UniformCrossover()} if method == "GA" else {}
        optimiser = Optimiser(
            method, np.zeros(genes), np.ones(genes), seed=seed, size=size, generations=most, **breeding
        )
        stalled = 0
        while optimiser.generation < most and (stalled < _STALL or generations):
            positions, best = optimiser.ask(), min(self.field.values())
            if not optimiser.generation:
                self._thin(positions)
            models: list[Model | None] = []
            for position in positions:
                models.append(self._novel(position, models))
            yield from self.fit(filter(None, models))
            optimiser.tell([self.field[model] if model else inf for model in models], positions)
            stalled = 0 if min(self.field.values()) < best else stalled + 1
        subject = f"models in {optimiser.generation} generations of {method} (population {size}, seed {seed})"
        leader = min(self.field, key=self.visit.key)
        self.path.decide(self.visit.step, leader, "ended the evolution", f"the best of {len(self.field)} {subject}")

    def finish(self) -> Routine[None]:
        """Downhill from the best model; then from other structures and from near ties, which may lead further down."""
        niches, detours = set[Structure](), 0
        while True:
            best = yield from self.visit.best(list(self.field))
            niches.add(best.structure)
            left = sorted((m for m in self.field if m not in self.expanded), key=self.field.__getitem__)
            near = [m for m in left if self.field[m] < self.field[best] + _IN_REACH]
            if not self.expanded.get(best):
                yield from self._step(best, everywhere=True)
            elif len(niches) <= _MOST_NICHES and (rival := next((m for m in near if m.structure not in niches), None)):
                niches.add(rival.structure)
                while rival not in self.expanded:
                    rival = yield from self._step(rival, everywhere=False)
            elif detours < _MOST_DETOURS and near and self.field[near[0]] < self.field[best] + _NEAR_TIE:
                detours += 1
                yield from self._step(near[0], everywhere=False)
            else:
                return

    def fit(self, models: Iterable[Model]) -> Routine[None]:
        """Those that have no final fit. A structure is first fitted with the start's other choices, from afar too."""
        visit, new = self.visit, [model for model in dict.fromkeys(models) if model not in self.field]
        fresh = dict.fromkeys(model.structure for model in new if model.structure not in self.lenders)
        pioneers = [m for s in fresh if (m := self._usable(self.genome.restructured(self.genome.start, s)))]
        visit.layer += 1
        effort: Effort
        for batch, effort in ((pioneers, "local" if self.options.retries is False else "global"), (new, "local")):
            batch = [model for model in dict.fromkeys(batch) if model not in self.field]
            unfitted = (m for m in batch if m not in self.path.known or not self.path.is_final(m))
            yield from self.path.fit([visit.proposal(m, self._parents(m), effort) for m in unfitted])
            for model in batch:
                self._enter(model)

    def _step(self, model: Model, *, everywhere: bool) -> Routine[Model]:
        """To the best of the model and its neighbours: all of them, or the hopeful ones of its own structure."""
        self.expanded[model] = everywhere
        usable = filter(None, map(self._usable, self._neighbours(model, everywhere=everywhere)))
        moves = {m: (m.structure, move_between(model, m)) for m in usable}
        around = [m for m, move in moves.items() if everywhere or move not in self.hopeless]
        yield from self.fit(around)
        self.hopeless.update(moves[m] for m in around if self.field[m] > self.field[model] + _HOPELESS)
        return min((model, *around), key=self.field.__getitem__)

    def _neighbours(self, model: Model, *, everywhere: bool) -> Iterator[Model]:
        choices = self.visit.choices
        yield from iiv.neighbours(self.visit, model, choices.eta_options("IIV", model))
        yield from self.genome.changed(model, ["ERROR", "IOV", "ALLOMETRY", "COVARIATE", *["STRUCTURE"] * everywhere])
        for level in LEVELS if everywhere else ["IOV"]:
            yield from iiv.regrouped(choices, model, level)
        for dvid, cuts in self.finer.items() if everywhere else ():
            yield from error.recut(choices, model, cuts, dvid)

    def _usable(self, model: Model | None) -> Model | None:
        model = model and iov.blocked(self.occasions, model)
        return None if not model or self.visit.choices.space.excludes(model) else model

    def _novel(self, position: Floats, taken: Sequence[Model | None]) -> Model | None:
        """The model at this position. If it is known, the position mutates: a converged population goes on looking."""
        for attempt in range(6):
            if attempt:
                position[self.random.integers(len(position))] = self.random.random()
            indices = np.minimum(position * self.counts, self.counts - 1).astype(int)
            alleles = {gene: offered[k] for (gene, offered), k in zip(self.genome.genes.items(), indices, strict=True)}
            if (model := self._usable(self.genome.model(alleles))) and model not in self.field and model not in taken:
                break
        return model

    def _thin(self, positions: Floats) -> None:
        """Few of many covariates matter, and a model with half of them is slow to fit and tells little."""
        effects = np.array([gene[0] == "COVARIATE" for gene in self.genome.genes])
        share = _FIRST_EFFECTS / max(np.sum(1 - 1 / self.counts[effects]), _FIRST_EFFECTS)
        positions /= np.where(effects & (self.random.random(positions.shape) > share), self.counts, 1)

    def _parents(self, model: Model) -> list[Model]:
        """The fitted model with the fewest changes, of the same structure if there is one, and not a poor one.

        And the structure's first fit, since a line of warm starts that has drifted to a poor optimum stays there.
        """
        own, kin = _traits(model), self.lenders.get(model.structure, [])
        offered = kin or chain(*self.lenders.values())
        nearest = min(offered, key=lambda lender: len(own ^ lender.traits) + lender.fitness / _PER_CHANGE, default=None)
        return list(dict.fromkeys(lender.model for lender in (nearest, *kin[:1]) if lender))

    def _enter(self, model: Model) -> None:
        self.field[model] = fitness = self.visit.score(model) + _UNCONVERGED * (not self.path[model].converged)
        kin = self.lenders.setdefault(model.structure, [])
        kin += [_Lender(model, _traits(model), fitness)] * isfinite(fitness)


def _traits(model: Model) -> frozenset[Hashable]:
    return frozenset(
        (*str(model.structure).split(";"), *map(str, effects_of(model)), *model.references, model.allometry)
    )
