"""The model's curve between samples. Dosing intervals are cut into pieces wherever a column changes, and each piece
gets records of its own, the probes, whose times can be moved without building anything anew."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from mflc.compiler.statistics import OCCASION, TIME_AFTER_DOSE
from mflc.grammar.arguments import refuse
from mflc.grammar.formula import Formula
from mflc.runtime.arrays import Floats, Integers
from mflc.runtime.data.study import SteadyState, Study
from mflc.runtime.engine.machine import TIME
from mflc.runtime.evaluation.population import OUTPUTS, Population
from mflc.runtime.fitting.result import Estimate

_POINTS, _FEWEST = 120, 8  # for a subject, and for a piece


class Pieces(NamedTuple):
    interval: Integers
    start: Floats
    end: Floats
    after: Integers  # the record before it
    source: Integers  # the record whose columns govern it

    def only(self, rows: Integers) -> "Pieces":
        return Pieces(self.interval[rows], self.start[rows], self.end[rows], self.after[rows], self.source[rows])

    @property
    def length(self) -> Floats:
        """A hair short, so that the last value comes before a dose that is due at the end."""
        length: Floats = np.maximum(self.end - self.start - 1e-11 * (np.abs(self.end) + 1), 0)
        return length


def curves(estimate: Estimate, study: Study, ids: Sequence[str] | None) -> pd.DataFrame:
    """PRED and IPRED from each subject's first dose to its last sample. A line breaks where COURSE changes."""
    parts = Population.of(estimate, study).by_output()
    return pd.concat([_curves(p, estimate, ids).assign(**output) for output, p in parts], ignore_index=True)


def _curves(p: Population, estimate: Estimate, ids: Sequence[str] | None) -> pd.DataFrame:
    wanted = np.ones(len(p.ids), bool) if ids is None else np.isin(p.ids.astype(str), ids)
    if unknown := set(ids or ()) - set(p.ids.astype(str).tolist()):
        refuse("exposure", f"no subject with an observation has the ID {min(unknown)!r}", None)
    kept, course = skeleton(p)
    dose, start, end = dosing_intervals(p, course, to_the_end=True)
    chosen = np.isin(p.design.subject[dose], p.subjects[wanted])
    if not chosen.any():
        refuse("exposure", "none of these subjects has a sample after a dose", None)
    pieces = cut(p, kept, course, dose[chosen], start[chosen], end[chosen])
    owner = p.design.subject[pieces.after]
    members, size = np.unique(owner), max(_FEWEST, _POINTS * len(np.unique(owner)) // len(owner))
    probed = with_probes(p, kept[np.isin(p.design.subject[kept], members)], pieces, size)
    times = pieces.start[:, None] + pieces.length[:, None] * np.linspace(0, 1, size) ** 2
    etas = p.modes(estimate)[np.searchsorted(p.subjects, members), : len(probed.factor)]
    number = np.repeat(course_numbers(p)[pieces.after], size)
    values = {"PRED": probe(probed, times, 0 * etas).ravel(), "IPRED": probe(probed, times, etas).ravel()}
    ident = p.ids[np.searchsorted(p.subjects, np.repeat(owner, size))]
    return pd.DataFrame({"ID": ident, "COURSE": number, "TIME": times.ravel()} | values)


def course_numbers(p: Population) -> Integers:
    """Of each record, counted from 1 within its subject."""
    course = _courses(p)
    numbers: Integers = course - course[p.study.starts[p.design.subject]] + 1
    return numbers


def _courses(p: Population) -> Integers:
    course: Integers = p.design.period + np.cumsum(p.study.records["steady"] == SteadyState.REPLACE)
    return course


def probe(probed: Population, times: Floats, etas: Floats) -> Floats:
    """`times` has a rising row for each piece."""
    probed.problem.machine.rows[probed.samples, TIME] = times.ravel()
    return probed.predict(etas, 1e-8).reshape(times.shape)


def skeleton(p: Population) -> tuple[Integers, Integers]:
    """The records that shape the curve, and each record's course: the doses since the amounts were last replaced."""
    binding, design = p.binding, p.design

    def columns(*formulas: Formula) -> set[str]:
        names = {name for f in formulas for name in binding.statistics.inline(f).names()}
        return names & binding.columns.keys()

    used = columns(*binding.system.formulas())
    # A subject's first record governs no time, so a regimen's one output passes.
    outputs = {
        n for n in columns(binding.system.prediction) if np.ptp(binding.columns[n][~design.first | design.scored])
    }
    for names, refused, why in (
        (used, ("TIME", TIME_AFTER_DOSE), "changes in steps from sample to sample"),
        (outputs, OUTPUTS[bool(p.model.other_errors) :], "chooses among several outputs"),
    ):
        if stated := set(re.findall(r"\w+", " ".join(names))).intersection(refused):
            refuse(
                "exposure", f"there is no curve, and so no exposure: the model uses {min(stated)}, which {why}", None
            )
    course = _courses(p)
    kept = design.dosed | (np.diff(course, prepend=0) != 0) | ~np.append(design.needed[1:], False)
    for column in (course, *(binding.columns[name] for name in (*used, *[OCCASION] * bool(p.model.iov.etas)))):
        kept |= np.diff(column, append=np.nan) != 0  # a record's values govern the time that leads up to it
    return np.flatnonzero(kept & design.needed), course


def dosing_intervals(p: Population, course: Integers, *, to_the_end: bool = False) -> tuple[Integers, Floats, Floats]:
    """Each one's dose record, start and end: the next dose or II later, and failing both the course's last record."""
    records, needed = p.study.records, np.flatnonzero(p.design.needed)
    latest = np.full(course[-1] + 1, -np.inf)
    np.maximum.at(latest, course[needed], records["time"][needed])
    dose = needed[p.design.dosed[needed]]
    spacing = np.where(records["interval"][dose] > 0, records["interval"][dose], np.inf)
    given = np.minimum(records["repeats"][dose], (latest[course[dose]] - records["time"][dose]) // spacing)
    given = given.astype(np.int64) + 1
    repeat = np.arange(given.sum()) - np.repeat(np.cumsum(given) - given, given)
    dose = np.repeat(dose, given)
    start = records["time"][dose] + repeat * records["interval"][dose]
    order = np.lexsort((start, course[dose]))
    dose, start = dose[order], start[order]
    following = np.where(np.diff(course[dose], append=-1) == 0, np.roll(start, -1), np.inf)
    interval = records["interval"][dose] * (not to_the_end)
    end = np.minimum(following, np.where(interval > 0, start + interval, latest[course[dose]]))
    real = (end - start > 1e-9 * np.abs(end)) & (start < latest[course[dose]])
    return dose[real], start[real], end[real]


def cut(p: Population, kept: Integers, course: Integers, dose: Integers, start: Floats, end: Floats) -> Pieces:
    # Complex numbers sort by course, then by time.
    times, margin = p.study.records["time"][kept], 1e-12 * np.maximum(np.abs(start), np.abs(end))
    keys, own = course[kept] + 1j * times, course[dose]
    first = np.searchsorted(keys, own + 1j * (start + margin), "right")
    counts = np.searchsorted(keys, own + 1j * (end - margin)) - first + 1
    interval = np.repeat(np.arange(len(dose)), counts)
    k = np.arange(len(interval)) - np.repeat(np.cumsum(counts) - counts, counts)
    ahead = first[interval] + k
    source = np.minimum(ahead, np.searchsorted(course[kept], own, "right")[interval] - 1)
    begins = np.where(k == 0, start[interval], times[ahead - 1])
    ends = np.where(k == counts[interval] - 1, end[interval], times[source])
    return Pieces(interval, begins, ends, kept[ahead - 1], kept[source]).only(np.flatnonzero(ends > begins))


def with_probes(p: Population, kept: Integers, pieces: Pieces, size: int) -> Population:
    """Every subject of `kept` must have a piece."""
    lasts = np.zeros(len(p.study.ids), np.int64)
    np.maximum.at(lasts, p.design.subject[pieces.after], pieces.after)
    kept = kept[kept <= lasts[p.design.subject[kept]]]
    order = np.argsort(np.concatenate([kept, np.repeat(pieces.after, size)]), kind="stable")
    rows = np.concatenate([kept, np.repeat(pieces.source, size)])[order]
    records = np.zeros(len(rows), p.study.records.dtype)
    records[: len(kept)] = p.study.records.take(kept)
    records["scored"], records["censored"] = np.arange(len(rows)) >= len(kept), False
    records["time"][len(kept) :] = np.repeat(pieces.end, size)
    return p.part(rows, records.take(order))
