"""Starting values: from the spec, else from a parent's estimates, else from the data."""

import math
import re
from collections.abc import Mapping

import numpy as np

from mflc.compiler.catalogue import OF_RESPONSE, VANISHING, builtins_of, drug_parameters, error_parameters
from mflc.compiler.catalogue.entries import Kinetics, Samples
from mflc.compiler.covariates import stem_of
from mflc.compiler.effects import response_parameters
from mflc.compiler.model import NO_DRUG
from mflc.compiler.outputs import of_output
from mflc.compiler.statistics import CORRELATION_HALF_LIFE, ERROR_THETAS, declared_in, eta_name
from mflc.grammar.diagnostic import Diagnostic, MflError
from mflc.grammar.formula import Name
from mflc.runtime.arrays import median
from mflc.runtime.fitting.coordinates import Values
from mflc.runtime.fitting.covariates import calculate
from mflc.runtime.fitting.outputs import output_designs
from mflc.runtime.fitting.problem import Problem
from mflc.runtime.fitting.result import Estimate
from mflc.runtime.fitting.seeding import extension_thetas, plausible_values

_VARIANCES = {"IIV": 0.1, "IOV": 0.03}
_CORRELATION = 0.1


def stated_values(problem: Problem) -> dict[str, float]:
    known = {*problem.binding.statistics.thetas, *problem.coordinates.elements.values()}
    return {s.name: s.value for s in problem.binding.model.settings if s.value is not None and s.name in known}


def typical_value(problem: Problem, name: str, thetas: Values) -> float:
    """An individual parameter at zero etas: its median over the records."""
    binding = problem.binding
    etas = {eta_name(eta.level, eta.parameter): 0.0 for eta in problem.coordinates.etas}
    values = calculate(binding.statistics.inline(Name(name)), {**binding.columns, **thetas, **etas})
    return median(values) if values.ndim else float(values)


def default_values(problem: Problem, fitted: Values) -> dict[str, float]:
    """The values to scatter restarts about: those of the usual proportions, at the scale that `fitted` has."""
    statistics = problem.binding.statistics
    usual = _builtin(problem) - {"POP_CL", "POP_VC"} - extension_thetas(problem.binding)
    usual.update(problem.coordinates.elements.values())
    for dvid in problem.binding.model.errors:
        additive, proportional, power = (of_output(name, dvid) for name in ERROR_THETAS[:3])
        usual |= {additive} if power in fitted else {additive, proportional}
    defined = {f"POP_{p.name}" for p in declared_in(problem.binding.model).parameters}
    kept = {n: v for n, v in fitted.items() if n not in usual or n in problem.coordinates.fixed or n in defined}
    if not {"POP_CL", "POP_VC"} <= statistics.thetas.keys():
        kept |= {name: fitted[name] for name in ("POP_CLMM", "POP_KM") if name in fitted}
    return _complete(problem, kept)


def starting_values(problem: Problem, parent: Estimate | None = None) -> dict[str, float]:
    """Estimates that a parent lends take the place of the spec's values, unless those are fixed."""
    stated = stated_values(problem)
    if parent is None:
        return _complete(problem, stated)
    lent, fixed = lent_values(problem, parent), problem.coordinates.fixed
    kept = {n: v for n, v in stated.items() if n in fixed or not re.fullmatch("I[IO]V_.*_I[IO]V_.*", n)}
    values = _complete(problem, kept | lent)
    for (a, b), name in problem.coordinates.elements.items():  # away from a singular matrix, which is a saddle
        if name not in fixed and a != b:
            both = values[problem.coordinates.elements[a, a]] * values[problem.coordinates.elements[b, b]]
            values[name] *= 0.95 * (values[name] ** 2 <= both)
    return values


def lent_values(problem: Problem, parent: Estimate) -> dict[str, float]:
    stated, fixed, lent = stated_values(problem), problem.coordinates.fixed, _lendable(problem, parent)
    return {n: v for n, v in lent.items() if (n in fixed) == (n in parent.fixed) and not (n in fixed and n in stated)}


def _lendable(problem: Problem, parent: Estimate) -> dict[str, float]:
    """The estimates that mean the same in this model, and have not run to a bound."""
    model, values = problem.binding.model, dict(parent.parameters)
    dropped: set[str] = set()
    designs = output_designs(model, problem.binding.study)
    for dvid, error in model.errors.items():
        before, (additive, proportional) = parent.model.errors[dvid], (of_output(n, dvid) for n in ERROR_THETAS[:2])
        if before.form not in (error.form, "PROP") or before.variance != error.variance:
            dropped |= {additive, proportional}
        elif error.form == "COMBINED":
            square = designs[dvid].level ** 2
            parts = {additive: values.get(additive, 0), proportional: values.get(proportional, 0) * square}
            dropped |= {name for name, part in parts.items() if part < 1e-6 * max(parts.values())}
    if parent.model.structure.extension.response != model.structure.extension.response:
        own = "|".join(response_parameters(parent.model).intersection(OF_RESPONSE))
        dropped |= {name for name in values if re.fullmatch(f"POP_({own})|(.*_)?I[IO]V_({own})(_I[IO]V_.*)?", name)}
    for level, effects in parent.model.levels.items():
        forms = {eta.parameter: eta.form for eta in model.levels[level].etas}
        for eta in effects.etas:
            own = f"{level}_{eta.parameter}"
            if forms.get(eta.parameter) != eta.form or (eta.form != "ADD" and not 1e-4 < values[own] < 10):
                dropped |= {n for n in values if n == own or n.startswith(f"{own}_{level}_") or n.endswith(f"_{own}")}
    for j in range(1, parent.model.structure.peripherals + 1):
        pairs = (f"POP_QP{j}", "POP_CL"), (f"POP_VP{j}", "POP_VC")
        if any(a in values and b in values and not 1e-3 < values[a] / values[b] < 1e3 for a, b in pairs):
            dropped |= {a for a, _ in pairs}
    if not 0.01 < values.get("POP_BIO", 0.5) < 0.99:
        dropped.add("POP_BIO")
    if values.get("POP_KM", 0) * model.data.scale > 100 * designs[1].concentrations[-1]:
        dropped.add("POP_KM")
    if parent.model.structure.elimination == "ZO" != model.structure.elimination:
        dropped.add("POP_CLMM")
    effects_before = {stem_of(effect): effect for effect in parent.model.covariates}
    changed = tuple(stem_of(e) for e in model.covariates if effects_before.get(stem_of(e), e) != e)
    return {name: value for name, value in values.items() if name not in dropped and not name.startswith(changed)}


def values_from_data(problem: Problem, start: Values) -> dict[str, float]:
    """A start that owes nothing to the spec's structural values, in case those were far off."""
    derived = {*_builtin(problem), *problem.coordinates.elements.values(), *_neutral(problem)}
    derived -= extension_thetas(problem.binding)
    kept = {name: value for name, value in start.items() if name not in derived or name in problem.coordinates.fixed}
    return _complete(problem, kept)


def _builtin(problem: Problem) -> set[str]:
    """The typical values that the data can suggest."""
    if (structure := problem.binding.model.structure) == NO_DRUG:
        return set()
    counts = {"P": structure.peripherals, "PM": structure.extension.peripherals}
    peripheral = (f"{kind}{of}{j + 1}" for of, count in counts.items() for j in range(count) for kind in "QV")
    return {f"POP_{name}" for name in (*builtins_of(structure), *peripheral)}


def _neutral(problem: Problem) -> dict[str, float]:
    """Covariate effects start at none, and the errors as their forms say."""
    binding = problem.binding
    neutral = {name: c.neutral for name, c in binding.statistics.coefficients.items()}
    for dvid, design in output_designs(binding.model, binding.study).items():
        values, times = design.concentrations, design.sampling_times
        samples = Samples(low=values[len(values) // 5], median=values[len(values) // 2])
        own = {name: float(p.start(samples)) for name, p in error_parameters(binding.model.errors[dvid].form).items()}
        own[CORRELATION_HALF_LIFE] = float(times[len(times) // 10]) / 2
        neutral |= {of_output(name, dvid): value for name, value in own.items()}
    return neutral


def _with_omega(problem: Problem, thetas: Values, known: Values) -> dict[str, float]:
    """Adds the variances, then the covariances."""
    values, etas, elements = dict(thetas), problem.coordinates.etas, problem.coordinates.elements
    covariances = {cell: name for cell, name in elements.items() if cell[0] != cell[1]}
    stated = {cell: known[name] for cell, name in covariances.items() if name in known}
    for a, eta in enumerate(etas):
        if (name := elements[a, a]) in known:
            values[name] = known[name]
            continue
        unit = typical_value(problem, eta.parameter, values) ** 2 if eta.form == "ADD" else 1
        values[name] = _VARIANCES[eta.level] * (unit or 1)
        for (i, j), covariance in stated.items():
            if a in (i, j):  # large enough for it
                other = known.get(elements[i + j - a, i + j - a]) or abs(covariance) or 1
                values[name] = max(values[name], 2 * covariance**2 / other)
    correlation = 0.0 if stated else _CORRELATION  # beside stated ones, only zero is sure to be positive definite
    for (a, b), name in covariances.items():
        values[name] = known.get(name, correlation * math.sqrt(abs(values[elements[a, a]] * values[elements[b, b]])))
    return values


def _complete(problem: Problem, known: Values) -> dict[str, float]:
    guesses, clearance = _Guesses(problem, known), known.get("POP_CL", known.get("POP_CLMM"))
    if not set(guesses.open) - extension_thetas(problem.binding) or (clearance and "POP_VC" in known):
        volume = known.get("POP_VC", 1.0) * guesses.ratios.get("VC", 1.0)
        return guesses.at((clearance or 1.0) * guesses.ratios.get("CL", 1.0) / volume, volume)
    return _scan(problem, guesses)


class _Guesses:
    """Values for all population parameters, given an elimination rate and a volume."""

    def __init__(self, problem: Problem, known: Values) -> None:
        model, statistics, builtin = problem.binding.model, problem.binding.statistics, _builtin(problem)
        self.problem, self.known, self.given = problem, known, {**_neutral(problem), **known}
        self.design = output_designs(model, problem.binding.study)[1]
        if "POP_SLOPE" in builtin:
            problem.coordinates.least_scales["POP_SLOPE"] = self.structural(1.0, known.get("POP_VC", 1.0))["SLOPE"]
        self.open = [name for name in statistics.thetas if name not in self.given]
        if unknown := [name for name in self.open if name not in builtin]:
            hint = f"add INIT({unknown[0]}, value)"
            raise MflError(Diagnostic("value-missing", f"{name} needs a starting value", hint=hint) for name in unknown)
        # In PARAMETER(CL = POP_CL * WT), POP_CL is not the clearance.
        ones = dict.fromkeys(builtin & statistics.thetas.keys(), 1.0)
        defined = {p.name for p in declared_in(model).parameters if p.formula}
        scaled = (n for n in statistics.parameters if f"POP_{n}" in ones and (model.allometry or n in defined))
        ratios = {name: typical_value(problem, name, self.given | ones) for name in scaled}
        self.ratios = {name: ratio for name, ratio in ratios.items() if 0 < ratio < math.inf}

    def at(self, rate: float, volume: float, *, final: bool = True) -> dict[str, float]:
        thetas, structural = self.problem.binding.statistics.thetas, self.structural(rate, volume) if self.open else {}
        values = self.given | {name: structural[name[4:]] / self.ratios.get(name[4:], 1.0) for name in self.open}
        for name in self.open:
            if final and not values[name] < thetas[name].upper:
                message = f"{name} must lie below 1 for its logit eta, and the data suggest {values[name]:.3g}"
                raise MflError([Diagnostic("value-bounds", message, hint="use the form EXP, or give it an INIT")])
        return _with_omega(self.problem, {name: values[name] for name in thetas}, self.known)

    def structural(self, rate: float, volume: float) -> dict[str, float]:
        model = self.problem.binding.model
        structure, known, clearance = model.structure, self.known, rate * volume
        if structure == NO_DRUG:
            return {}
        first = float(self.design.sampling_times[0])
        levels = self.design.concentrations[[0, len(self.design.concentrations) // 2, -1]] / model.data.scale
        absorption = known.get("POP_MAT") or known.get("POP_MDT") or min(self.design.peak_time / 3, 0.3 / rate)
        lowest, middle, highest = levels.tolist()
        kinetics = Kinetics(clearance, volume, absorption, first, lowest, middle, highest, known)
        values = {name: parameter.start(kinetics) for name, parameter in drug_parameters(structure).items()}
        for j in range(1, structure.peripherals + 1):
            values |= {f"QP{j}": clearance * 0.3 ** (j - 1), f"VP{j}": volume * 0.5 * 2 ** (j - 1)}
        grid = plausible_values(model, self.problem.binding.study, clearance, volume)
        return values | {name: plausible[0] for name, plausible in grid.items()}


def _scan(problem: Problem, guesses: _Guesses) -> dict[str, float]:
    """The half-life and volume whose typical predictions miss the observations least, on the log scale."""
    design = guesses.design
    observed, times = design.records["dv"][design.scored], design.sampling_times
    own = design.scored[design.records["scored"]]
    span = max(float(np.ptp(design.records["time"])), times[-1])
    volume = float((design.records["amount"].max() or design.records["rate"].max() * span) / design.concentrations[-1])
    volume *= problem.binding.model.data.scale
    best, least = (1 / span, volume), math.inf
    for rate in np.exp(np.arange(math.log(0.1 / span), math.log(3 / times[len(times) // 2]) + 1, 0.5)):
        for _ in range(1 + problem.integrates):  # without saturation, the best volume follows in one step
            values = guesses.at(rate, volume, final=False)
            problem.anchor(values)
            predicted = problem.predict(problem.coordinates.encode(values), accuracy=1e-3)[own]
            usable = (observed > 0) & ~design.undosed[design.scored] & np.isfinite(predicted)
            if not usable.any():
                break
            misses = np.log(np.maximum(predicted[usable], 1e-300) / observed[usable])
            excess = float(min(max(median(misses), -20), 20)) * ("POP_VC" in guesses.open)
            volume *= math.exp(excess)
            if (loss := np.minimum(np.abs(misses - excess), 5).mean()) < least:
                best, least = (float(rate), volume), loss
    return guesses.at(*best)


def nested_values(problem: Problem, start: Values, parent: Mapping[str, float]) -> dict[str, float]:
    """The start at which what is new has next to no effect, so that the child begins where its parent ended."""
    values = dict(start)
    for name in start.keys() - parent.keys() - problem.coordinates.fixed:
        if re.fullmatch(rf"POP_({VANISHING})|SIGMA_.*|I[IO]V_.*|{CORRELATION_HALF_LIFE}.*", name):
            values[name] *= 1e-4 if name.startswith("POP_") else 1e-5
    return values | {name: parent[name] for name in problem.coordinates.names if name in parent}
