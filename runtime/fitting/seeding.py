"""Starting values for a response, a metabolite or a binding model: a grid from the data, then least squares."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import product

import numpy as np

from mflc.compiler.catalogue import FAMILY_PARAMETERS, family_parameters
from mflc.compiler.catalogue.entries import Exposure
from mflc.compiler.effects import response_parameters
from mflc.compiler.model import Model
from mflc.compiler.outputs import response_outputs
from mflc.compiler.statistics import eta_name
from mflc.runtime.arrays import Floats
from mflc.runtime.data.study import Design, Study
from mflc.runtime.fitting.binding import Binding
from mflc.runtime.fitting.coordinates import Values
from mflc.runtime.fitting.outputs import output_designs
from mflc.runtime.fitting.problem import Problem
from mflc.runtime.fitting.result import Estimate

_IN_REACH = 40.0  # in n log(sum of squares)
_ACCURACY, _NUDGE = 1e-5, 3e-3


def plausible_values(model: Model, study: Study, clearance: float, volume: float) -> dict[str, Sequence[float]]:
    """Plausible values for each parameter of the model's extension, the likeliest first. It may lack some."""
    if not (extension := model.structure.extension).statements():
        return {}
    designs = output_designs(model, study)
    records, responses = study.records, response_outputs(extension, model.definitions)
    peak = float(model.data.scale * (records["amount"].max() or 1.0) / volume)
    low, middle, high = np.quantile(designs[1].concentrations, (0.1, 0.5, 0.98)).tolist()
    if 1 in responses:
        low, middle, high = peak / 30, peak / 4, peak
    first = float(designs[(*responses, 1)[0]].sampling_times[0])
    span = max(
        float(np.median(np.maximum.reduceat(records["time"], study.starts[:-1]) - records["time"][study.starts[:-1]])),
        4 * first,
    )
    baseline = _baseline(designs[responses[0]], model.errors[responses[0]].form) if responses else 1.0
    delays = np.geomspace(first / 2, span, 4)[[1, 0, 2, 3]].tolist()
    exposure = Exposure(clearance, volume, low, middle, high, delays, span, baseline)
    grid = {name: parameter.start(exposure) for name, parameter in family_parameters(extension).items()}
    for j in range(1, extension.peripherals + 1):
        grid[f"QPM{j}"] = [clearance * x / j for x in (1, 0.1, 10)]
        grid[f"VPM{j}"] = [volume * x * j for x in (1, 0.1, 10)]
    return grid


def _baseline(design: Design, error: str) -> float:
    """The response without the drug. Of a binary outcome, the odds."""
    untreated = design.scored & design.undosed
    values = design.records["dv"][untreated if untreated.sum() > 2 else design.scored]
    level = float(np.mean(values)) if len(values) and np.mean(values) > 0 else float(design.concentrations[0]) / 20
    return min(level, 0.95) / (1 - min(level, 0.95)) if error == "BINARY" else level


def extension_thetas(binding: Binding) -> set[str]:
    if not (extension := binding.model.structure.extension).statements():
        return set()
    pattern = "|".join((FAMILY_PARAMETERS, *family_parameters(extension)))
    return {name for name in binding.statistics.thetas if re.fullmatch(f"POP_({pattern})", name)}


def lent_etas(model: Model, parent: Estimate | None) -> Mapping[str, Floats]:
    """The parent's etas that mean the same in this model."""
    if parent is None or parent.model.structure.drug != model.structure.drug:
        return {}
    if parent.model.structure.extension.response == model.structure.extension.response:
        return parent.etas
    own = {eta_name(level, name) for name in response_parameters(parent.model) for level in ("IIV", "IOV")}
    return {name: etas for name, etas in parent.etas.items() if own.isdisjoint((name, name.rpartition("_")[0]))}


def seeded(
    problem: Problem, start: Values, stated: Collection[str], lent: Collection[str], parent: Estimate | None
) -> list[dict[str, float]]:
    """The starts that predict the samples best, in order. What the spec states stays as it is."""
    model, coordinates = problem.binding.model, problem.coordinates
    tmdd, own = model.structure.extension.tmdd, extension_thetas(problem.binding)
    free = [name for name in coordinates.names if name.startswith("POP_") and (name not in stated or name in lent)]
    changed = parent and tmdd != parent.model.structure.extension.tmdd
    if not (new := [name for name in free if name in own and name not in lent]) and not changed:
        return [dict(start)]
    alone = tmdd or (parent is None and model.structure.extension.metabolite)
    moving = [name for name in free if name in own or (alone and re.fullmatch(r"POP_(CL|VC|[QV]P\d|MAT)", name))]
    volume = start.get("POP_VC", 1.0)
    grid = plausible_values(model, problem.binding.study, start.get("POP_CL", start.get("POP_CLMM", 1.0)), volume)
    axes = {name: grid[name[4:]] for name in new if name[4:] in grid}
    seeds = [{**start, **dict(zip(axes, values, strict=True))} for values in product(*axes.values())][:400]
    seeds += [{**start, **{n: x for n, x in rebound.items() if n in new}} for rebound in _rebound(parent, start)]
    problem.anchor(start)
    fit = _Squares(problem, coordinates.encode(start), lent_etas(model, parent), moving)
    points = sorted((coordinates.encode(seed) for seed in (start, *seeds)), key=fit.loss)
    ends = sorted((fit.descend(x) for x in points[: 8 if alone and not parent else 3]), key=lambda end: end[0])
    kept = [x for k, (loss, x) in enumerate(ends) if not k or ends[k - 1][0] + 1 < loss < ends[0][0] + _IN_REACH]
    return [{**start, **{name: problem.values(x)[name] for name in moving}} for x in kept[: 3 if tmdd else 2]]


def _rebound(parent: Estimate | None, start: Values) -> list[dict[str, float]]:
    """Binding constants that keep the parent's K = (KOFF + KINT)/KON, from slow to fast release."""
    old = parent.parameters if parent and parent.model.structure.extension.tmdd else {}
    if "POP_KINT" not in old:
        return []
    loss = old["POP_KINT"]
    affinity = old.get("POP_KDC") or old.get("POP_KM") or (old.get("POP_KOFF", 0.0) + loss) / old.get("POP_KON", 1.0)
    releases = [loss * x for x in (0.1, 1, 10, 100)] if "POP_KOFF" in start else [0.0]
    return [
        {"POP_KDC": affinity, "POP_KM": affinity, "POP_KOFF": x, "POP_KON": (x + loss) / affinity} for x in releases
    ]


class _Squares:
    """Residuals at given etas: of concentrations on the log scale, and of a response in its standard deviations."""

    def __init__(self, problem: Problem, x: Floats, etas: Mapping[str, Floats], moving: Sequence[str]) -> None:
        model, study = problem.binding.model, problem.binding.study
        self.problem, self.moving = problem, [problem.coordinates.names.index(name) for name in moving]
        self.etas = problem.points_of(x, etas) - problem.prior(x)[0]
        scored, responses = study.records["scored"], response_outputs(model.structure.extension, model.definitions)
        self.linear, self.sizes = np.zeros(scored.sum(), bool), np.ones(scored.sum())
        for dvid, design in output_designs(model, study).items():
            rows = design.scored[scored]
            self.linear[rows] = dvid in responses
            self.sizes[rows] = (
                (study.records["dv"][design.scored].std() or 1.0) if dvid in responses else design.concentrations[0] / 2
            )
        self.observed = self._scaled(study.records["dv"][scored])

    def _scaled(self, values: Floats) -> Floats:
        return np.where(self.linear, values / self.sizes, np.log(np.maximum(values, 0) + self.sizes))

    def residuals(self, x: Floats) -> Floats:
        predicted = self.problem.predict(x, self.problem.prior(x)[0] + self.etas, _ACCURACY)
        with np.errstate(all="ignore"):
            return np.clip(np.nan_to_num(self._scaled(predicted) - self.observed, nan=30.0), -30, 30)

    def loss(self, x: Floats) -> float:
        return float(np.sum(self.residuals(x) ** 2))

    def descend(self, seed: Floats) -> tuple[float, Floats]:
        """Levenberg and Marquardt's method, with a weak pull to the seed so that no parameter runs away."""
        coordinates, moving, x, errors = self.problem.coordinates, self.moving, seed, self.residuals(seed)
        count, unit, damping = len(errors), np.eye(len(seed))[moving], 1.0

        def score(x: Floats, errors: Floats) -> float:
            return float(count * math.log(errors @ errors + 1e-300) + np.sum((x - seed) ** 2) / 9)

        for _ in range(25):
            if self.problem.cancelled[0]:
                break
            slopes = np.array([self.residuals(x + _NUDGE * step) - errors for step in unit]) / _NUDGE
            weight = count / (errors @ errors + 1e-300)
            gradient = weight * slopes @ errors + (x - seed)[moving] / 9
            for _ in range(6):
                step = np.linalg.solve(weight * slopes @ slopes.T + (damping + 1 / 9) * np.eye(len(unit)), -gradient)
                step /= max(1.0, np.abs(step).max(initial=0) / 2)
                trial = np.clip(x + step @ unit, coordinates.lower, coordinates.upper)
                if (gain := score(x, errors) - score(trial, reached := self.residuals(trial))) > 0:
                    x, errors, damping = trial, reached, damping / 5
                    break
                damping = 8 * damping + 1
            if not gain > 0.2:
                break
        return count * math.log(errors @ errors + 1e-300), x
