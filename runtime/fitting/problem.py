"""One model on one dataset, as a function that can be evaluated and minimised. Not to be shared between threads."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mflc.compiler.covariates import level_label
from mflc.compiler.kernels import abi
from mflc.compiler.statistics import OCCASION, eta_name
from mflc.runtime.arrays import Floats, Integers
from mflc.runtime.engine import driver
from mflc.runtime.engine import machine as at
from mflc.runtime.fitting.assembly import assemble
from mflc.runtime.fitting.binding import Binding
from mflc.runtime.fitting.coordinates import Values
from mflc.runtime.fitting.standard import of_subjects, rebound

CORNER_WIDTH = 1e-4
_ABSURD = 1000.0  # OFV for each observation, in units of a typical concentration
_SAMPLE_SUBJECTS, _SAMPLE_OBSERVATIONS = 20, 500
LARGE = 5  # a large study has room for a sample this many times the usual size
# Relative tolerances of the ODE solver
SEARCHING, REPORTING, PREDICTING = 1e-4, 1e-7, 1e-9


@dataclass(frozen=True, eq=False)
class Solution:
    x: Floats
    ofv: float
    modes: Floats  # by subject: each eta plus its shift
    status: int = at.CONVERGED
    hurried: bool = False  # the tolerance had widened by the end
    ambiguous: int = 0  # subjects that have more than one mode
    others: Sequence[Floats] = ()  # each subject's second best mode, the third and so on; NaN where there is none


@dataclass(frozen=True, eq=False)
class Modes:
    """Each subject's local mode, with its share of the OFV."""

    points: Floats
    objectives: Floats

    def best_with(self, other: "Modes", margin: float) -> "Modes":
        better = other.objectives < self.objectives - margin
        return Modes(
            np.where(better[:, None], other.points, self.points),
            np.where(better, other.objectives, self.objectives),
        )


class Problem:
    cancelled = np.zeros(1, np.int64)  # read by every running fit

    def __init__(self, binding: Binding, *, integrate: bool = False) -> None:
        self.binding, self.assembly = binding, assemble(binding, integrate=integrate)
        self.machine, self.coordinates = self.assembly.machine, self.assembly.coordinates
        m = self.machine
        m.cancelled = self.cancelled
        addresses = m.wiring[at.FIRST_INPUT :, 0][: m.inputs * at.PER_INPUT].reshape(m.inputs, at.PER_INPUT)
        self.has_corners = bool(addresses[:, [at.BOLUS_CORNER, at.INFUSION_CORNER]].any())
        self.integrates = not m.wiring[at.DECAY, 0]
        self.accuracy = SEARCHING
        room = min(m.subjects / (2 * _SAMPLE_SUBJECTS), len(m.predictions) / (3 * _SAMPLE_OBSERVATIONS))
        self.is_small, self.is_large = room < 1, room >= LARGE

    @property
    def work(self) -> int:
        return self.machine.work * (math.ceil(self.machine.eta_directions / 4) + 2)

    def sample(self, start: Values, rival: Values | None = None, times: int = 1) -> "Problem":
        """The same model on evenly spaced subjects. The study must not be small."""
        subjects = self.assembly.subjects
        count = times * max(_SAMPLE_SUBJECTS, len(subjects) * _SAMPLE_OBSERVATIONS // len(self.machine.predictions))
        chosen = subjects[(2 * np.arange(count) + 1) * len(subjects) // (2 * count)]
        sample = Problem(rebound(self.binding, *of_subjects(self.binding.study, chosen)))
        sample.anchor(start, rival)
        return sample

    def anchor(self, start: Values, rival: Values | None = None) -> None:
        coordinates, m = self.coordinates, self.machine
        coordinates.anchor(start, rival)
        m.shift_weights = self.assembly.shift_weights * coordinates.scales[m.shifts[:, 1]]
        m.reach[: m.etas] = 15 * coordinates.eta_scales
        for name in coordinates.held.keys() & self.binding.statistics.thetas.keys():
            m.values[self.assembly.registers[name]] = start[name]

    def evaluate(
        self, x: Floats, points: Floats | None = None, *, gradient: bool = False, roughly: bool = False
    ) -> Modes:
        """From these points, or from zero etas. The gradient is left in the last row of the machine's scores."""
        m = self._prepare(x, points, self.accuracy, gradient=gradient)
        m.mode_tolerance *= 100 if roughly else 1
        driver.perform(m, at.EVALUATE)
        if math.isinf(m.ofv) and (gradient or not math.isfinite(m.log_determinant)):
            m.objectives[:] = math.inf
        return Modes(self._points(), m.objectives.copy())

    def probe(self, x: Floats, points: Floats, known: Modes) -> Modes:
        """Roughly, the modes reached from these points. The known one counts as none, and a NaN is not tried."""
        m = self.machine
        # On the two sides of a corner, modes can be close together and yet far apart in their share of the OFV.
        smooth = np.isfinite(known.objectives) & (not self.has_corners)
        m.familiar[:] = np.where(smooth[:, None], known.points, math.nan)
        m.probing = True
        modes = self.evaluate(x, points, roughly=True)
        m.probing = False
        return modes

    def minimise(
        self,
        x: Floats,
        points: Floats | None,
        tolerance: float,
        to_beat: float = math.inf,
        known: Sequence[Solution] = (),
        *,
        patient: bool = False,
    ) -> Solution:
        """Gives up when it can no longer get below `to_beat`, or nears a known optimum."""
        m = self._prepare(
            np.clip(x, self.coordinates.lower, self.coordinates.upper), points, self.accuracy, gradient=True
        )
        m.tolerance, m.to_beat, m.budget = tolerance, to_beat, m.evaluations + 150 + 15 * m.size
        m.patience = (20 + 2 * m.size) * (10 if patient else 1)
        m.n_known, m.known = len(known), np.array([[*solution.x, solution.ofv] for solution in known])
        status = driver.perform(m, at.MINIMISE)
        ofv = math.inf if status == at.FAILED else m.ofv
        return Solution(m.x.copy(), ofv, self._points(), status, hurried=m.tolerance > 5 * tolerance)

    def predict(self, x: Floats, points: Floats | None = None, accuracy: float = PREDICTING) -> Floats:
        m = self._prepare(x, points, accuracy, gradient=False)
        m.corner_width = 0.0
        driver.perform(m, at.PREDICT)
        return m.predictions.copy()

    def stranded(self, modes: Modes) -> Integers:
        """The subjects with no finite likelihood, or with drug in a sample for which next to none is predicted."""
        unit = 2 * math.log(self.binding.study.design.level) * (self.binding.model.error.form != "LTBS")
        return np.flatnonzero(~(modes.objectives < (_ABSURD + unit) * self.assembly.samples))

    def largest_error(self, solution: Solution) -> float:
        """The largest standard error of a coordinate, by the scatter of the subjects' gradients."""
        m = self._prepare(solution.x, solution.modes, self.accuracy, gradient=True)
        m.budget = 0  # a descent of no steps leaves its first Hessian, which has the identity added
        if driver.perform(m, at.MINIMISE) == at.FAILED:
            return math.inf
        return math.sqrt(2 * np.linalg.inv(m.hessian).diagonal().max(initial=0))

    def prior(self, x: Floats) -> tuple[Floats, Floats]:
        """Each subject's shifts, and the Cholesky factor of Ω."""
        m = self._prepare(x, None, self.accuracy, gradient=False)
        driver.perform(m, at.SET_POPULATION)
        return m.mean.copy(), m.factor.copy()

    def values(self, x: Floats) -> dict[str, float]:
        return self.coordinates.decode(x, self.prior(x)[1])

    def points_of(self, x: Floats, etas: Mapping[str, Floats]) -> Floats:
        """From etas by name, with one value for each of the study's IDs. Those not given are zero."""
        points = self.prior(x)[0]
        for name, column, rows in self._eta_places():
            if name in etas:
                points[rows, column] += etas[name][self.assembly.subjects[rows]]
        return points

    def etas_of(self, x: Floats, points: Floats) -> dict[str, Floats]:
        etas: dict[str, Floats] = {}
        centred, count = points - self.prior(x)[0], len(self.binding.study.ids)
        for name, column, rows in self._eta_places():
            etas.setdefault(name, np.zeros(count))[self.assembly.subjects[rows]] = centred[rows, column]
        return etas

    def _eta_places(self) -> Iterator[tuple[str, int, Integers]]:
        """Each eta's name, a column of the points, and the rows that have it there."""
        labels = self.binding.study.levels.get(OCCASION)
        for column, eta in enumerate(self.coordinates.etas):
            name, held = eta_name(eta.level, eta.parameter), self.assembly.occasions[:, eta.occasion]
            if eta.level == "IIV":
                yield name, column, np.arange(len(held))
            for value in np.unique(held[~np.isnan(held)]) if eta.level == "IOV" else ():
                label = level_label(labels[int(value)] if labels else value)
                yield f"{name}_{label}", column, np.flatnonzero(held == value)

    def _prepare(self, x: Floats, points: Floats | None, accuracy: float, *, gradient: bool) -> at.Machine:
        m = self.machine
        m.x[:] = x
        m.accepted, m.warm, m.eager, m.with_gradient = 0, False, False, gradient
        m.modes[: m.subjects, :, -1] = math.nan if points is None else points
        m.values[at.CONTROL + abi.TOLERANCE] = accuracy
        m.corner_width = CORNER_WIDTH * self.has_corners
        m.noise = 10 * accuracy * self.integrates
        m.mode_tolerance = 1e-8 if self.has_corners else 1e-6
        return m

    def _points(self) -> Floats:
        m = self.machine
        return m.modes[m.accepted : m.accepted + m.subjects, :, -1].copy()
