"""A model at given values on a design: predictions, individual parameters and residual errors at any etas."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mflc.compiler.model import Model
from mflc.compiler.outputs import OUTPUT, of_output
from mflc.compiler.statistics import CORRELATION_HALF_LIFE, OCCASION, PREDICTION, TIME_AFTER_DOSE, eta_name
from mflc.grammar.formula import Formula, Name
from mflc.runtime.arrays import Floats, Integers, Mask
from mflc.runtime.data.study import Study
from mflc.runtime.fitting.binding import Binding, bind
from mflc.runtime.fitting.covariates import calculate
from mflc.runtime.fitting.observations import observation_columns
from mflc.runtime.fitting.outputs import output_column, with_error
from mflc.runtime.fitting.problem import PREDICTING, Problem
from mflc.runtime.fitting.result import Estimate
from mflc.runtime.fitting.standard import rebound

OUTPUTS = ("DVID", "CMT")  # the columns by which a prediction may tell its outputs apart


class Population:
    """Subjects are those with a sample, and samples the scored records. Arrays may have replicates as a first axis.

    Etas are by subject: those of IIV, then each occasion's kappas in order of appearance. Not to be shared by threads.
    """

    def __init__(self, binding: Binding, values: Mapping[str, float]) -> None:
        self.binding, self.values, self.problem = binding, values, Problem(binding)
        self.model, self.study, self.design = binding.model, binding.study, binding.study.design
        self.problem.anchor(values)
        self.x = self.problem.coordinates.encode(values)
        self.shifts, self.factor = self.problem.prior(self.x)
        self.subjects, self.samples = self.problem.assembly.subjects, np.flatnonzero(self.design.scored)
        self.subject: Integers = np.searchsorted(self.subjects, self.design.subject[self.samples])  # of each sample
        self.firsts = np.flatnonzero(np.diff(self.subject, prepend=-1))
        self.dvids = output_column(self.model, self.study)[self.samples].astype(np.int64)  # whose error model applies
        self.logarithmic = self.with_error("LTBS")

    def with_error(self, *forms: str) -> Mask:
        """The samples whose output has one of these error forms."""
        return with_error(self.model, self.study, *forms)[self.samples]

    def by_output(self) -> Iterator[tuple[dict[str, int], "Population"]]:
        """For each output, the column that names it if there are several, and the population with it on every row."""
        if not self.model.other_errors:
            yield {}, self
            return
        for dvid in self.model.errors:
            columns = {**self.study.columns, OUTPUT: np.full(len(self.study.records), float(dvid))}
            yield {OUTPUT: dvid}, Population.on(self.model, replace(self.study, columns=columns), self.values)

    @classmethod
    def on(cls, model: Model, study: Study, values: Mapping[str, float]) -> "Population":
        return cls(bind(model, study, scoring=False), values)

    @classmethod
    def of(cls, estimate: Estimate, study: Study) -> "Population":
        return cls.on(estimate.model, study, estimate.parameters)

    def part(self, rows: Integers, records: NDArray[np.void] | None = None) -> "Population":
        """The same model on these records, in this order. `records` replaces their events."""
        study, subject = self.study, self.design.subject[rows]
        starts = np.flatnonzero(np.diff(subject, prepend=-1, append=-1))
        records = study.records.take(rows) if records is None else records
        ids = tuple(study.ids[i] for i in subject[starts[:-1]].tolist())
        own = {name: column[rows] for name, column in study.columns.items()}
        study = replace(study, records=records, starts=starts, ids=ids, lines=study.lines[rows], columns=own)
        binding = rebound(self.binding, study, rows)
        return Population(replace(binding, inputs=binding.inputs * (records["delivery"] != 0)), self.values)

    def modes(self, estimate: Estimate) -> Floats:
        return self.problem.points_of(self.x, estimate.etas) - self.shifts

    def predict(self, etas: Floats | float = 0.0, accuracy: float = PREDICTING) -> Floats:
        """NaN for a subject whose model has no solution."""
        return self.problem.predict(self.x, self.shifts + etas, accuracy)

    @cached_property
    def columns(self) -> dict[str, Floats]:
        columns = {**self.binding.columns, **observation_columns(self.model, self.study)}
        return {name: column[self.samples] for name, column in columns.items()}

    @cached_property
    def occasion(self) -> Integers:
        """Of each sample, counted within its subject."""
        if not self.model.iov.etas:
            return np.zeros(len(self.samples), np.int64)
        held = self.problem.assembly.occasions[self.subject] == self.columns[OCCASION][:, None]
        occasion: Integers = held.argmax(axis=1)
        return occasion

    @cached_property
    def occasion_firsts(self) -> Integers:
        """The first sample of each subject, or under IOV of each of its occasions."""
        return np.sort(np.unique(self.subject * (self.occasion.max() + 1) + self.occasion, return_index=True)[1])

    @cached_property
    def eta_columns(self) -> dict[str, Integers]:
        """Where each sample has its eta or kappa of each name."""
        etas = self.problem.coordinates.etas
        kappas = sum(eta.level == "IOV" and not eta.occasion for eta in etas)
        return {
            eta_name(eta.level, eta.parameter): a + self.occasion * kappas * (eta.level == "IOV")
            for a, eta in enumerate(etas)
            if not eta.occasion
        }

    def variance(self, etas: Floats, predicted: Floats) -> Floats:
        """Of each sample's error, as the model states it."""
        return self._value(self.binding.statistics.variance, etas, slice(None), {PREDICTION: predicted})

    def parameters(self, etas: Floats) -> dict[str, Floats]:
        """The individual parameters and the etas at `occasion_firsts`."""
        names = (*self.binding.statistics.parameters, *self.eta_columns)
        return {name: self._value(Name(name), etas, self.occasion_firsts, {}) for name in names}

    def _value(self, formula: Formula, etas: Floats, rows: Integers | slice, more: Mapping[str, Floats]) -> Floats:
        formula, subject = self.binding.statistics.inline(formula), self.subject[rows]
        known = {name: self.columns[name][rows] for name in formula.names() if name in self.binding.columns}
        known |= {n: etas[..., subject, at[rows]] for n, at in self.eta_columns.items() if n in formula.names()}
        return np.broadcast_to(calculate(formula, {**self.values, **known, **more}), (*etas.shape[:-2], len(subject)))

    def blank(self, predicted: Floats, variance: Floats) -> Mask:
        """Before any dose, an error that vanishes with the prediction says nothing."""
        blank: Mask = (self.columns["undosed"] > 0) & (predicted == 0) & ((variance == 0) | self.logarithmic)
        return blank

    @cached_property
    def correlation(self) -> Floats:
        """Of each sample's standardised error with that of its `previous`."""
        correlation = np.zeros(len(self.samples))
        for dvid in (dvid for dvid, error in self.model.errors.items() if error.autocorrelated):
            half_life, own = self.values[of_output(CORRELATION_HALF_LIFE, dvid)], self.dvids == dvid
            correlation[own] = np.exp2(-self.columns["elapsed"][own] / half_life)
        return correlation

    @cached_property
    def previous(self) -> Integers:
        """The sample before each one, among those of its output."""
        order = np.argsort(self.dvids, kind="stable")
        previous = np.empty_like(order)
        previous[order] = np.roll(order, 1)
        return previous

    def on_scale(self, values: Floats) -> Floats:
        """On the scale of the error model."""
        return np.where(self.logarithmic, np.log(np.maximum(values, self.columns["lowest"])), values)

    def alike(self, chosen: Mask, width: int) -> Iterator[Integers]:
        """The chosen samples in blocks of subjects that have equally many, as arrays of subjects by samples.

        A block stays small when each of its samples gets `width` numbers.
        """
        rows = np.flatnonzero(chosen)
        counts = np.bincount(self.subject[rows])[self.subject[rows]]
        for count in np.unique(counts).tolist():
            block = rows[counts == count].reshape(-1, count)
            step = max(1, 500_000 // (count * max(width, 1)))
            yield from (block[k : k + step] for k in range(0, len(block), step))

    @cached_property
    def output(self) -> NDArray[Any]:
        """Each sample's DVID or CMT where the prediction tells outputs apart by it, and otherwise 1."""
        if self.model.other_errors:
            return self.dvids
        prediction = self.model.definitions.prediction
        used = " ".join(self.binding.statistics.inline(prediction).names()) if prediction else ""
        name = next((name for name in OUTPUTS if name in self.binding.columns and name in used), None)
        return self.labels(name) if name else np.ones(len(self.samples), np.int64)

    def labels(self, name: str) -> NDArray[Any]:
        """A column at each sample, as the dataset spells it."""
        values = self.binding.columns.get(name, self.study.columns[name])[self.samples]
        if name in self.study.levels:
            return np.array([*self.study.levels[name], ""], object)[np.nan_to_num(values, nan=-1).astype(np.int64)]
        return values.astype(np.int64) if (np.abs(values) < 1e15).all() and (values % 1 == 0).all() else values

    @cached_property
    def ids(self) -> NDArray[Any]:
        """Of the subjects: integers if all are, and otherwise text."""
        ids = [self.study.ids[i] for i in self.subjects.tolist()]
        whole = all(i.isascii() and i.isdigit() and len(i) < 19 and str(int(i)) == i for i in ids)
        return np.array(ids, np.int64 if whole else object)

    def places(self) -> dict[str, NDArray[Any]]:
        """The columns that say which sample a row is."""
        after_dose = self.study.columns.get(TIME_AFTER_DOSE)
        if after_dose is None or TIME_AFTER_DOSE in self.study.levels or np.isnan(after_dose[self.samples]).any():
            after_dose = self.design.time_after_dose
        times = {"TIME": self.study.records["time"][self.samples], "TAD": after_dose[self.samples]}
        return {"ID": self.ids[self.subject], **times, "DVID": self.output}
