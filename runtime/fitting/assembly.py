"""Lays out the machine for a bound model: its variables, kernels, records and working memory."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from mflc.compiler.catalogue import SIGNED
from mflc.compiler.kernels import abi
from mflc.compiler.kernels.requests import LikelihoodRequest, StructureRequest, kernels_for
from mflc.compiler.model import Theta
from mflc.compiler.outputs import OUTPUT, of_output
from mflc.compiler.shifts import Shift, extract_shifts
from mflc.compiler.statistics import CORRELATION_HALF_LIFE, OCCASION, PREDICTION, VARIANCES, eta_name
from mflc.compiler.system import builtin_parameters, shape_names
from mflc.grammar.formula import Formula, Name
from mflc.grammar.statements import DISCRETE
from mflc.runtime.arrays import Floats, Integers
from mflc.runtime.data.study import Delivery, SteadyState
from mflc.runtime.engine import machine as at
from mflc.runtime.engine.machine import Machine
from mflc.runtime.fitting.binding import Binding
from mflc.runtime.fitting.coordinates import Coordinates, fixed_names, link_of
from mflc.runtime.fitting.covariates import calculate
from mflc.runtime.fitting.observations import observation_columns
from mflc.runtime.fitting.outputs import output_designs
from mflc.runtime.fitting.wiring import Wiring, dose_formulas


@dataclass(frozen=True, eq=False)
class Assembly:
    machine: Machine
    coordinates: Coordinates
    shifts: list[Shift]
    shift_weights: Floats  # by subject and shift, for a coordinate of unit scale
    registers: dict[str, int]
    subjects: Integers  # those with observations, by their place in the study
    occasions: Floats  # by subject: the values of OCC in order of appearance, then NaN


def assemble(binding: Binding, *, integrate: bool = False) -> Assembly:
    return _Assembler(binding).assemble(integrate)


class _Assembler:
    def __init__(self, binding: Binding) -> None:
        self.binding, self.model, self.system = binding, binding.model, binding.system
        study, design = binding.study, binding.study.design
        self.records, self.first = study.records.compress(design.needed), design.first[design.needed]
        self.subjects = design.subject[design.needed][self.first]
        self.starts = np.append(np.flatnonzero(self.first), len(self.records))
        columns = {**binding.columns, **observation_columns(self.model, study)}
        self.columns = {name: column[design.needed] for name, column in columns.items()}
        self.columns |= {name: self.records[name] for name in ("time", "amount", "rate", "interval")}
        self.inputs = binding.inputs[design.needed]
        self.constant = self.records["delivery"] == Delivery.CONSTANT_INFUSION
        self.columns["interval"] = np.where(self.constant, 10 * design.sampling_times[-1], self.columns["interval"])
        self.wiring = Wiring(self.columns.keys())
        self.machine = Machine(subjects=len(self.subjects), starts=self.starts, inputs=len(self.system.inputs))

    def assemble(self, integrate: bool) -> Assembly:
        model, statistics, wiring, m = self.model, self.binding.statistics, self.wiring, self.machine
        variance = statistics.inline(statistics.variance)
        discrete = any(error.form in DISCRETE for error in model.errors.values())
        m.laplace = model.estimation == "LAPLACE" or discrete or bool(self.records["censored"].any())
        m.interaction = model.estimation != "FOCE" or PREDICTION not in variance.names()
        occasion, occasions = self._occasions()

        fixed = fixed_names(model, statistics)
        links = {name: link_of(theta, model) for name, theta in statistics.thetas.items() if name not in fixed}
        positive, signed = (
            {n for n, link in links.items() if link == kind and m.interaction} for kind in (at.LOG, at.LINEAR)
        )
        others = (*self.system.formulas(), statistics.variance)
        parameters, shifts = extract_shifts(statistics.parameters, others, positive, signed, self._is_constant)
        shifted = replace(statistics, parameters=parameters)
        variances = {dvid: shifted.inline(formula) for dvid, formula in statistics.variances.items()}
        shifting = [shift.theta for shift in shifts]
        directed = [name for name in links if name not in shifting]
        coordinates = Coordinates(model, statistics, [*directed, *shifting], occasions.shape[1])

        self._allocate_variables(coordinates, directed)
        for name in (*(name for name in statistics.thetas if name in fixed), *parameters):
            wiring.allocate(name)
        m.calls = at.FIRST_INPUT + m.inputs * at.PER_INPUT
        for name, formula in parameters.items():
            wiring.connect_formulas(m.calls, [formula], name)
            m.calls += 1
        builtin = builtin_parameters(model.route, model.structure)
        m.positive = np.array([wiring.registers[name] for name in builtin if name in parameters and name not in SIGNED])
        m.n_positive = len(m.positive)
        changes = self._changes(parameters, occasion)
        self._connect_structure(self._connect_doses(), bool((changes & ~self.first).any()), integrate)
        variances[1] = self._without_unit(variances[1], coordinates)
        self._load_records(changes, occasion, self._connect_likelihood(variances, coordinates))
        self._allocate_memory(coordinates)

        etas = [eta.parameter for eta in coordinates.etas]
        m.n_shifts = len(shifts)
        m.shifts = np.array([(etas.index(s.parameter), coordinates.names.index(s.theta)) for s in shifts]).reshape(
            -1, 2
        )
        weights = np.zeros((m.subjects, len(shifts)))
        for k, shift in enumerate(shifts):
            weights[:, k] = calculate(shift.weight, {n: self.columns[n][self.first] for n in shift.weight.names()})
        return Assembly(m, coordinates, shifts, weights, wiring.registers, self.subjects, occasions)

    def _occasions(self) -> tuple[Integers, Floats]:
        """Each record's occasion, counted within its subject, so that a subject has only the kappas that it needs."""
        counted: list[dict[float, int]] = [{} for _ in self.subjects]
        occasion = np.zeros(len(self.records), np.int64)
        if self.model.iov.etas:
            owners = zip(np.cumsum(self.first).tolist(), self.columns[OCCASION].tolist(), strict=True)
            occasion[:] = [counted[i - 1].setdefault(value, len(counted[i - 1])) for i, value in owners]
        labels = np.full((len(counted), occasion.max() + 1), np.nan)
        for row, seen in zip(labels, counted if self.model.iov.etas else (), strict=False):
            row[: len(seen)] = list(seen)
        return occasion, labels

    def _varies(self, column: Floats | Integers) -> Integers:
        varies: Integers = (np.diff(column, prepend=0) != 0) & ~self.first
        return varies

    def _is_constant(self, formula: Formula) -> bool:
        return all(
            name in self.binding.columns and not self._varies(self.columns[name]).any() for name in formula.names()
        )

    def _changes(self, parameters: dict[str, Formula], occasion: Integers) -> Integers:
        """The records at which individual parameters or rates must be computed anew."""
        formulas = (*parameters.values(), *(flow.rate for flow in self.system.flows))
        changes = self.first | self._varies(occasion)
        for name in {name for formula in formulas for name in formula.names()} & self.binding.columns.keys():
            changes |= self._varies(self.columns[name])
        return changes

    def _allocate_variables(self, coordinates: Coordinates, directed: list[str]) -> None:
        """Directions go a, then a + b. Those of the etas come first, as the search for a mode needs no others."""
        m, wiring = self.machine, self.wiring
        m.etas, m.variables = size, count = len(coordinates.etas), len(coordinates.etas) + len(directed)
        for k, eta in enumerate(coordinates.etas):
            wiring.allocate(eta_name("IIV", eta.parameter) if eta.level == "IIV" else f"kappa {k}")
        for name in directed:
            wiring.allocate(name)
        m.kappas, m.iiv_etas = wiring.size, sum(eta.level == "IIV" for eta in coordinates.etas)
        for eta in (eta for eta in coordinates.etas if eta.level == "IOV" and not eta.occasion):
            wiring.allocate(eta_name("IOV", eta.parameter))
        m.iov_etas = wiring.size - m.kappas
        inner = [*((a, a) for a in range(size)), *combinations(range(size), 2)]
        self.directions = inner + [(a, k) for k in range(size, count) for a in (k, *range(size))]
        m.eta_directions, m.all_directions = len(inner), len(self.directions)

    def _connect_doses(self) -> bool:
        """Returns whether any dose is infused."""
        m, infused = self.machine, False
        for k, entry in enumerate(self.system.inputs):
            found = set(self.records["delivery"][self.inputs >> k & 1 > 0].tolist())
            # Unless the records say which doses take the model's duration or rate, all plain ones do.
            modelled = Delivery.MODELLED_DURATION if entry.duration else Delivery.MODELLED_RATE if entry.rate else None
            plain = (
                modelled
                if modelled and found.isdisjoint((Delivery.MODELLED_DURATION, Delivery.MODELLED_RATE))
                else Delivery.BOLUS
            )
            for delivery in found:
                meant = plain if delivery == Delivery.BOLUS else Delivery(delivery)
                infused |= meant != Delivery.BOLUS
                self.wiring.connect_formulas(
                    at.FIRST_INPUT + k * at.PER_INPUT + at.DOSE + delivery, dose_formulas(entry, meant)
                )
        m.timed = np.array([bool(e.lag or e.duration or e.rate or e.bioavailability) for e in self.system.inputs])
        m.dose_size = abi.SHAPE + max((len(shape_names(entry)) for entry in self.system.inputs), default=0)
        return infused

    def _connect_structure(self, infused: bool, varying: bool, integrate: bool) -> None:
        m, wiring = self.machine, self.wiring
        neutral, columns, meanings = wiring.anonymous(n for n in self.system.names() if n in self.binding.columns)
        curves = [entry.density or entry.cumulative for entry in self.system.inputs]
        system = (
            self.system.rewritten(lambda f: f if f in curves else f.substitute(neutral)) if neutral else self.system
        )
        steady = bool(self.records["steady"].any() and m.inputs)
        kernels, sizes = kernels_for(StructureRequest(system, columns, infused, steady, varying, integrate))
        m.states, m.chained = sizes["states"], sizes["chained"]
        wiring.allocate("constants", sizes["constants"])
        m.state, m.saved = wiring.allocate("state", m.states), wiring.allocate("saved", 2 * m.states)
        m.rates = wiring.allocate("rates", m.inputs)
        m.forcing = wiring.allocate("forcing", m.inputs * abi.FORCING_NODES) if any(curves) else 0
        calls = {name: call for call, name in enumerate(at.CALLS)}
        for k in range(m.inputs):
            calls |= {f"{name}{k}": at.FIRST_INPUT + k * at.PER_INPUT + j for j, name in enumerate(at.INPUT_CALLS)}
        for name, kernel in kernels.items():
            wiring.connect(calls[name], kernel, meanings)

    def _without_unit(self, variance: Formula, coordinates: Coordinates) -> Formula:
        """The unit of a power error's SIGMA_PROP depends on the power, so the optimiser moves a CV in its place."""
        sigma, predicted, level = Name("SIGMA_PROP"), Name(PREDICTION), Name("level")
        nodes, free = list(variance.walk()), Theta(sigma.name, 0.0) in coordinates.thetas
        if not (free and VARIANCES["POWER"] in nodes and nodes.count(sigma) == nodes.count(predicted) == 1):
            return variance
        coordinates.level = output_designs(self.model, self.binding.study)[1].level
        self.columns[level.name] = np.full(len(self.records), coordinates.level)
        return variance.substitute({sigma.name: sigma * level * level, predicted.name: predicted / level})

    def _connect_likelihood(self, variances: dict[int, Formula], coordinates: Coordinates) -> Integers:
        """Each output has a call for measured samples and one for censored ones. Returns each record's, or 0."""
        m, errors, records = self.machine, self.model.errors, self.records
        etas = {eta_name(eta.level, eta.parameter) for eta in coordinates.etas}
        m.channels = 1 + any(errors[k].autocorrelated or not etas.isdisjoint(v.names()) for k, v in variances.items())
        m.observation_size = 2 * m.channels if m.interaction else abi.TYPICAL + 1
        calls = np.zeros(len(records), np.int64)
        for k, (dvid, variance) in enumerate(variances.items()):
            error, call = errors[dvid], m.calls + 2 * k
            rows = records["scored"] & (len(errors) == 1 or self.columns[OUTPUT] == dvid)
            calls[rows] = call + records["censored"][rows]
            neutral, columns, meanings = self.wiring.anonymous(name for name in variance.names() if name != PREDICTION)
            request = LikelihoodRequest(
                variance.substitute(neutral),
                columns,
                error.form == "LTBS",
                bool(m.interaction),
                error.autocorrelated,
                self.model.data.blq if records["censored"][rows].any() else None,
                m.channels,
                error.form if error.form in DISCRETE else None,
            )
            meanings |= {"half_life": of_output(CORRELATION_HALF_LIFE, dvid), "carry": of_output("carry", dvid)}
            if error.autocorrelated and dvid != 1:
                self.wiring.allocate(meanings["carry"])
            for name, kernel in kernels_for(request).by_name.items():
                self.wiring.connect(call + (name == "censored"), kernel, meanings)
        return calls

    def _load_records(self, changes: Integers, occasion: Integers, likelihood: Integers) -> None:
        m, records, begins = self.machine, self.records, self.starts[:-1]
        m.wiring = self.wiring.table(m.calls + 2 * len(self.model.errors))
        m.rows = np.column_stack([self.columns[name] for name in self.wiring.columns])
        delivery = records["delivery"] * (self.inputs > 0)
        repeats = np.where(self.constant, -1, records["repeats"])
        steady = np.where(self.constant & (records["steady"] == SteadyState.NO), SteadyState.REPLACE, records["steady"])
        m.events = np.column_stack(
            [delivery, self.inputs, repeats, steady, records["reset"], likelihood, changes, occasion]
        )
        amounts = np.maximum.reduceat(
            np.maximum(records["amount"], self.constant * records["rate"] * self.columns["interval"] / 100), begins
        )
        m.dose_scales = np.where(amounts > 0, amounts, amounts.max() or 1.0)
        series = int(np.add.reduceat(np.bitwise_count(self.inputs), begins, dtype=int).max()) + 1
        m.series, m.live = np.zeros((series, at.OLDEST + 1), np.int64), np.zeros(series, np.int64)
        m.doses = self.wiring.allocate("doses", series * m.dose_size)
        most = int(np.add.reduceat(records["scored"], begins, dtype=int).max())
        m.observations = self.wiring.allocate("observations", most * m.observation_size)
        m.predictions = np.zeros(np.count_nonzero(records["scored"]))

    def _allocate_memory(self, coordinates: Coordinates) -> None:
        m, registers = self.machine, self.wiring.size | 1  # an odd stride spreads the chunks over the cache
        subjects, n, count, p = m.subjects, m.etas, m.variables, len(coordinates.names)
        m.stride, m.size, m.first_cell = abi.WIDTH * registers, p, len(coordinates.thetas)
        memory = np.zeros((m.all_directions // abi.LANES + 1) * m.stride + 8)
        m.taylor = memory[-memory.ctypes.data % 64 // 8 :]
        m.places = np.zeros((count, count), np.int64)
        for index, (a, b) in enumerate(self.directions):
            place = m.places[a, b] = m.places[b, a] = index // abi.LANES * m.stride + index % abi.LANES
            for eta in (eta for eta in (a, b) if eta < n):
                m.taylor[place + (at.VARIABLES + eta) * abi.WIDTH] = 1.0
        for shape, names in (
            ((registers,), "values"),
            ((m.states + 1, m.states), "monodromy"),
            ((2 * subjects, n, count + 2), "modes"),
            ((subjects + 1, n, n), "moments"),
            ((count,), "reach point origin slope newton pull traces"),
            ((n, n), "curvature information inverse factor factor_inverse precision"),
            ((subjects,), "objectives"),
            ((subjects, n), "mean familiar"),
            ((subjects + 1, p), "scores"),
            ((p,), "x previous gradient direction product first_curvature"),
            ((p, p), "hessian reduced"),
            ((p, n, n), "factor_slopes"),
        ):
            for name in names.split():
                setattr(m, name, np.zeros(shape))
        m.links = np.array(coordinates.links)
        for name in ("scales", "lower", "upper", "cells", "given", "eta_scales"):
            setattr(m, name, getattr(coordinates, name))
