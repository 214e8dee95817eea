"""Lays out the machine for a bound model: its variables, kernels, records and working memory."""

from dataclasses import dataclass, replace
from functools import reduce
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
from mflc.runtime.arrays import Floats, Integers, Mask, aligned_zeros
from mflc.runtime.data.study import Delivery
from mflc.runtime.engine import machine as at
from mflc.runtime.engine.machine import Machine
from mflc.runtime.fitting.binding import Binding
from mflc.runtime.fitting.coordinates import Coordinates, links_of
from mflc.runtime.fitting.covariates import calculate
from mflc.runtime.fitting.observations import observation_columns
from mflc.runtime.fitting.outputs import output_designs
from mflc.runtime.fitting.records import records_of
from mflc.runtime.fitting.wiring import Wiring, anonymous, dose_formulas, neutral_names


@dataclass(frozen=True, eq=False)
class Assembly:
    machine: Machine
    coordinates: Coordinates
    shifts: list[Shift]
    shift_weights: Floats  # by subject and shift, for a coordinate of unit scale
    registers: dict[str, int]
    subjects: Integers  # those with observations, by their place in the study
    samples: Integers  # how many each has
    occasions: Floats  # by subject: the values of OCC in order of appearance, then NaN


def assemble(binding: Binding, *, integrate: bool = False) -> Assembly:
    return _Assembler(binding).assemble(integrate)


class _Assembler:
    def __init__(self, binding: Binding) -> None:
        self.binding, self.model, self.system = binding, binding.model, binding.system
        self.records = records = records_of(binding.study)
        self.columns = {**binding.columns, **observation_columns(self.model, binding.study), **records.columns}
        self.inputs = binding.inputs[records.needed]
        self.wiring = Wiring(self.columns.keys())
        self.machine = m = Machine()
        m.subjects, m.starts, m.inputs = len(records.subjects), records.starts, len(self.system.inputs)

    def assemble(self, integrate: bool) -> Assembly:
        model, statistics, records, m = self.model, self.binding.statistics, self.records, self.machine
        discrete = any(error.form in DISCRETE for error in model.errors.values())
        m.laplace = model.estimation == "LAPLACE" or discrete or records.are_censored
        m.interaction = model.estimation != "FOCE" or PREDICTION not in statistics.inline(statistics.variance).names()
        occasion, occasions = records.occasions(self.columns[OCCASION] if model.iov.etas else None)
        changes = {name: records.changes(self._column(name)) for name in self.binding.columns}
        changes = {name: rows for name, rows in changes.items() if rows.any()}

        links = links_of(model, statistics)
        positive, signed = (
            {n for n, link in links.items() if link == kind and m.interaction} for kind in (at.LOG, at.LINEAR)
        )
        others, constant = (*self.system.formulas(), statistics.variance), self.binding.columns.keys() - changes.keys()
        parameters, shifts = extract_shifts(statistics.parameters, others, positive, signed, constant)
        shifting = {shift.theta: links[shift.theta] for shift in shifts}
        directed = {name: link for name, link in links.items() if name not in shifting}
        coordinates = Coordinates(model, statistics, directed | shifting, occasions.shape[1])

        self._allocate_variables(coordinates, list(directed))
        self._connect_parameters([name for name in statistics.thetas if name not in links], parameters)
        formulas = (*parameters.values(), *(flow.rate for flow in self.system.flows))
        moves = [rows for name, rows in changes.items() if any(name in formula.names() for formula in formulas)]
        moves += [records.changes(occasion)] if occasions.shape[1] > 1 else []
        self._connect_structure(self._connect_doses(), bool(moves), integrate)
        shifted = replace(statistics, parameters=parameters)
        variances = {dvid: shifted.inline(formula) for dvid, formula in statistics.variances.items()}
        variances[1] = self._without_unit(variances[1], coordinates)
        likelihood = self._connect_likelihood(variances, coordinates)
        self._load_records(reduce(np.logical_or, moves, records.first), occasion, likelihood)
        self._allocate_memory(coordinates)
        weights = self._connect_shifts(shifts, coordinates)
        registers = self.wiring.registers
        return Assembly(m, coordinates, shifts, weights, registers, records.subjects, records.samples, occasions)

    def _column(self, name: str) -> Floats:
        return self.columns[name][self.records.needed]

    def _connect_shifts(self, shifts: list[Shift], coordinates: Coordinates) -> Floats:
        """Returns their weights."""
        m, etas = self.machine, [eta.parameter for eta in coordinates.etas]
        places = [(etas.index(shift.parameter), coordinates.names.index(shift.theta)) for shift in shifts]
        m.n_shifts, m.shifts = len(shifts), np.array(places).reshape(-1, 2)
        weights = np.zeros((m.subjects, len(shifts)))
        for k, shift in enumerate(shifts):
            known = {name: self._column(name)[self.records.first] for name in shift.weight.names()}
            weights[:, k] = calculate(shift.weight, known)
        return weights

    def _connect_parameters(self, fixed: list[str], parameters: dict[str, Formula]) -> None:
        m, wiring = self.machine, self.wiring
        for name in (*fixed, *parameters):
            wiring.allocate(name)
        m.calls = at.FIRST_INPUT + m.inputs * at.PER_INPUT
        for name, formula in parameters.items():
            wiring.connect_formulas(m.calls, (formula,), name)
            m.calls += 1
        builtin = builtin_parameters(self.model.route, self.model.structure)
        m.positive = np.array([wiring.registers[name] for name in builtin if name in parameters and name not in SIGNED])
        m.n_positive = len(m.positive)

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
            found = set(self.records.table["delivery"][self.inputs >> k & 1 > 0].tolist())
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
        neutral, meanings = neutral_names(name for name in self.system.names() if name in self.binding.columns)
        curves = [entry.density or entry.cumulative for entry in self.system.inputs]
        system = (
            self.system.rewritten(lambda f: f if f in curves else f.substitute(neutral)) if neutral else self.system
        )
        columns, steady = wiring.columns_among(meanings), self.records.are_steady and m.inputs > 0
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
        once = variance.leaves.count(sigma) == variance.leaves.count(predicted) == 1
        if not (once and VARIANCES["POWER"] in variance.walk() and Theta(sigma.name, 0.0) in coordinates.thetas):
            return variance
        coordinates.level = output_designs(self.model, self.binding.study)[1].level
        self.columns[level.name] = np.full(len(self.binding.study.records), coordinates.level)
        return variance.substitute({sigma.name: sigma * level * level, predicted.name: predicted / level})

    def _connect_likelihood(self, variances: dict[int, Formula], coordinates: Coordinates) -> Integers:
        """Each output has a call for measured samples and one for censored ones. Returns each record's, or 0."""
        m, errors, records = self.machine, self.model.errors, self.records.table
        etas = {eta_name(eta.level, eta.parameter) for eta in coordinates.etas}
        m.channels = 1 + any(errors[k].autocorrelated or not etas.isdisjoint(v.names()) for k, v in variances.items())
        m.observation_size = 2 * m.channels if m.interaction else abi.TYPICAL + 1
        calls = np.zeros(len(records), np.int64)
        for k, (dvid, variance) in enumerate(variances.items()):
            error, call = errors[dvid], m.calls + 2 * k
            rows = records["scored"] if len(errors) == 1 else records["scored"] & (self._column(OUTPUT) == dvid)
            censored = records["censored"][rows]
            calls[rows] = call + censored
            (neutral,), meanings = anonymous((variance,), PREDICTION)
            request = LikelihoodRequest(
                neutral,
                self.wiring.columns_among(meanings),
                error.form == "LTBS",
                bool(m.interaction),
                error.autocorrelated,
                self.model.data.blq if censored.any() else None,
                m.channels,
                error.form if error.form in DISCRETE else None,
            )
            meanings = dict(meanings, half_life=of_output(CORRELATION_HALF_LIFE, dvid), carry=of_output("carry", dvid))
            if error.autocorrelated and dvid != 1:
                self.wiring.allocate(meanings["carry"])
            for name, kernel in kernels_for(request).by_name.items():
                self.wiring.connect(call + (name == "censored"), kernel, meanings)
        return calls

    def _load_records(self, changes: Mask, occasion: Integers, likelihood: Integers) -> None:
        """At `changes`, individual parameters and rates are computed anew."""
        m, records, table = self.machine, self.records, self.records.table
        m.wiring = self.wiring.table(m.calls + 2 * len(self.model.errors))
        m.rows = np.array([self._column(name) for name in self.wiring.columns]).T
        doses = table["delivery"] * (self.inputs > 0), self.inputs, records.repeats, records.steady
        m.events = np.array([*doses, table["reset"], likelihood, changes, occasion]).T
        m.dose_scales = records.dose_scales
        series = int(np.add.reduceat(np.bitwise_count(self.inputs), m.starts[:-1], dtype=int).max()) + 1
        m.series, m.live = np.zeros((series, at.OLDEST + 1), np.int64), np.zeros(series, np.int64)
        m.doses = self.wiring.allocate("doses", series * m.dose_size)
        m.observations = self.wiring.allocate("observations", int(records.samples.max()) * m.observation_size)
        m.predictions = np.zeros(np.count_nonzero(table["scored"]))

    def _allocate_memory(self, coordinates: Coordinates) -> None:
        m, registers = self.machine, self.wiring.size | 1  # an odd stride spreads the chunks over the cache
        subjects, n, count, p = m.subjects, m.etas, m.variables, len(coordinates.names)
        m.stride, m.size, m.first_cell = abi.WIDTH * registers, p, len(coordinates.thetas)
        m.taylor = taylor = aligned_zeros((m.all_directions // abi.LANES + 1) * m.stride)
        m.places = places = np.zeros((count, count), np.int64)
        for index, (a, b) in enumerate(self.directions):
            place = places[a, b] = places[b, a] = index // abi.LANES * m.stride + index % abi.LANES
            for eta in (a, b):
                if eta < n:
                    taylor[place + (at.VARIABLES + eta) * abi.WIDTH] = 1.0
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
