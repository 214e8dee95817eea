"""A fitted model's OFV as a surface to walk on, and what the jobs that do so share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

from mflc.compiler.model import Model, Setting
from mflc.compiler.writer import write
from mflc.runtime.arrays import Floats
from mflc.runtime.data.study import Study
from mflc.runtime.fitting.binding import bind
from mflc.runtime.fitting.coordinates import Values
from mflc.runtime.fitting.problem import Problem
from mflc.runtime.fitting.restarts import Search, is_flip_flop
from mflc.runtime.storage import Record
from mflc.runtime.work.jobs import RecordJob

SAME = 0.1  # OFVs that count as one


@dataclass(frozen=True)
class OnSurface(RecordJob):
    """A job whose other fields, and whose result, are fit for JSON. A *point* is a record with `ofv` and `values`."""

    model: Model  # with its estimates

    def problem(self, study: Study, values: Values | None = None, held: str | None = None) -> Problem:
        values = {s.name: s.value for s in self.model.settings if s.value is not None} | dict(values or {})
        settings = tuple(Setting(s.name, values[s.name], s.fixed or s.name == held) for s in self.model.settings)
        problem = Problem(bind(replace(self.model, settings=settings), study))
        problem.anchor(values)
        return problem

    def identity(self) -> Sequence[object]:
        return write(self.model), *(repr(getattr(self, field.name)) for field in fields(self)[1:])

    def describe(self) -> Record:
        return {"task": type(self).__name__.lower()}


def estimates_of(model: Model) -> dict[str, float]:
    return {s.name: s.value or 0.0 for s in model.settings}


def descend(problem: Problem, x: Floats, modes: Floats | None) -> tuple[float, dict[str, float], dict[str, Floats]]:
    """The OFV, values and etas at the nearest optimum, with each subject in its best mode."""
    (search := Search(problem, flip_flop=False)).descend(x, modes)
    best = search.polish()
    return float(best.ofv), problem.values(best.x), problem.etas_of(best.x, best.modes)


def point(problem: Problem, ofv: float, values: Values) -> Record:
    if not math.isfinite(ofv):
        return {"ofv": None, "values": {}}
    return {"ofv": ofv, "values": dict(values), "flip_flop": is_flip_flop(problem, values)}
