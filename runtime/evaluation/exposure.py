"""AUC, Cmax, Tmax and trough of each dosing interval, by adaptive quadrature of the model's own curve.

Every round moves the probes to the panels that hold the peak or the largest error, for all subjects in one call.
"""

import numpy as np
import pandas as pd

from mflc.grammar.arguments import refuse
from mflc.runtime.arrays import Floats, Integers
from mflc.runtime.evaluation.curves import Pieces, cut, dosing_intervals, probe, skeleton, with_probes
from mflc.runtime.evaluation.population import Population
from mflc.runtime.work import sharing

MAX_INTERVALS = 1_000_000
_FIRST_EDGES = np.array([0, 1 / 256, 1 / 32, 1 / 8, 1 / 3, 2 / 3, 1])
_CHOSEN, _PARTS = len(_FIRST_EDGES) - 1, 4  # each round splits this many panels into this many, of five nodes each
_NODES = np.linspace(0, 1, 4 * _PARTS + 1)
_BOOLE, _FOURTH = np.array([7, 32, 12, 32, 7]) / 90, np.array([1, -4, 6, -4, 1]) / 12
_FEWEST_ROUNDS, _MOST_ROUNDS, _TOLERANCE = 9, 30, 1e-5
_BLOCK = 250  # pieces at a time


def exposure(p: Population, etas: Floats, *, every_interval: bool) -> pd.DataFrame:
    """By replicate, subject and interval; without `every_interval`, of each subject's last one."""
    parts = (_exposure(own, etas, every_interval).assign(**output) for output, own in p.by_output())
    return pd.concat(parts, ignore_index=True)


def _exposure(p: Population, etas: Floats, every_interval: bool) -> pd.DataFrame:
    kept, course = skeleton(p)
    dose, start, end = dosing_intervals(p, course)
    subject = np.searchsorted(p.subjects, p.design.subject[dose])
    number = np.arange(len(dose)) - np.searchsorted(subject, subject) + 1
    if not every_interval:
        last = np.diff(subject, append=-1) != 0
        dose, start, end, subject, number = (column[last] for column in (dose, start, end, subject, number))
    if not len(dose):
        refuse("exposure", "no dose is followed by a sample, so there is no dosing interval", None)
    if len(dose) * len(etas) > MAX_INTERVALS:
        refuse("exposure", f"{len(dose) * len(etas):,} dosing intervals exceed the limit of {MAX_INTERVALS:,}", None)
    pieces = cut(p, kept, course, dose, start, end)
    area, top, when, final = _in_blocks(p, kept, pieces, etas)
    firsts = np.flatnonzero(np.diff(pieces.interval, prepend=-1))
    peak = np.maximum.reduceat(top, firsts, axis=1)
    when = np.minimum.reduceat(np.where(top < peak[:, pieces.interval], np.inf, when), firsts, axis=1)
    places = {
        "ID": p.ids[subject],
        "DVID": p.output[p.firsts[subject]],
        "INTERVAL": number,
        "START": _tidy(start),
        "END": _tidy(end),
    }
    measures = {"AUC": np.add.reduceat(area, firsts, axis=1), "CMAX": peak, "TMAX": when - start}
    measures["TROUGH"] = final[:, np.append(firsts[1:], len(pieces.start)) - 1]
    return pd.DataFrame(
        {"REP": np.repeat(np.arange(1, len(etas) + 1), len(dose))}
        | {name: np.tile(column, len(etas)) for name, column in places.items()}
        | {name: values.ravel() for name, values in measures.items()}
    )


def _in_blocks(p: Population, kept: Integers, pieces: Pieces, etas: Floats) -> Floats:
    """The measures of each piece, from a few whole subjects at a time."""
    owner, keeper = p.design.subject[pieces.after], p.design.subject[kept]

    def measured(block: Integers) -> Floats:
        members, own = np.unique(owner[block]), pieces.only(block)
        near = slice(*np.searchsorted(keeper, [members[0], members[-1] + 1]))
        probed = with_probes(p, kept[near][np.isin(keeper[near], members)], own, _CHOSEN * len(_NODES))
        drawn = etas[:, np.searchsorted(p.subjects, members), : len(probed.factor)]
        step = max(1, _BLOCK // len(block))
        return np.hstack([_measure(probed, drawn[k : k + step], own) for k in range(0, len(etas), step)])

    firsts = np.flatnonzero(np.diff(owner, prepend=-1))
    blocks = np.split(np.arange(len(owner)), firsts[1:][np.diff(firsts // _BLOCK) > 0])
    with sharing.helped():
        return np.concatenate(sharing.spread(measured, blocks), axis=2)


def _tidy(times: Floats) -> Floats:
    """Without the error that a sum of intervals carries."""
    return np.round(times, 10 - len(f"{np.abs(times).max():.0f}"))


def _measure(probed: Population, etas: Floats, pieces: Pieces) -> Floats:
    """The area, peak, time of the peak and last value, by replicate and piece. Panels are fractions of their piece."""
    start, end, length = pieces.start, pieces.end, pieces.length
    shape, each = (len(etas), len(start)), np.arange(len(etas) * len(start))[:, None]
    lefts, widths = (np.tile(row, (len(each), 1)) for row in (_FIRST_EDGES[:-1], np.diff(_FIRST_EDGES)))
    # By panel. One that has been split has no area, and can no longer be chosen.
    left, width, area, error, top, when, bound = np.zeros((7, len(each), _MOST_ROUNDS * _CHOSEN * _PARTS))
    for done in range(1, _MOST_ROUNDS + 1):
        fractions = (lefts[..., None] + widths[..., None] * _NODES).reshape(*shape, -1)
        times = start[:, None] + length[:, None] * np.maximum.accumulate(fractions, axis=2)
        curve = np.array([probe(probed, *own) for own in zip(times, etas, strict=True)])
        if done == 1:
            final = curve[..., -1]
        curve = curve.reshape(len(each), _CHOSEN, -1)
        nodes = np.stack([curve[..., j : j + 4 * _PARTS : 4].reshape(len(each), -1) for j in range(5)])
        count = done * _CHOSEN * _PARTS
        new = np.s_[:, count - _CHOSEN * _PARTS : count]
        left[new] = (lefts[..., None] + widths[..., None] * _NODES[:-1:4]).reshape(len(each), -1)
        width[new] = np.repeat(widths / _PARTS, _PARTS, axis=1)
        area[new] = width[new] * np.tensordot(_BOOLE, nodes, 1)
        error[new] = width[new] * np.abs(np.tensordot(_FOURTH, nodes, 1))  # Simpson's rule on halves and on the whole
        top[new], when[new] = nodes.max(axis=0), left[new] + width[new] * nodes.argmax(axis=0) / 4
        bound[new] = top[new] + np.abs(np.diff(nodes, 2, axis=0)).max(axis=0)
        total = area[:, :count].sum(axis=1)
        settled = not (np.maximum(error[:, :count], 0).sum(axis=1) > _TOLERANCE * np.abs(total)).any()
        if done == _MOST_ROUNDS or (settled and done >= _FEWEST_ROUNDS):
            break
        chosen = np.empty((len(each), _CHOSEN), np.int64)
        for j, priority in enumerate((top, top, bound, error, error, error)):  # `bound` looks for a second peak
            chosen[:, j] = priority[:, :count].argmax(axis=1)
            split = each, chosen[:, j : j + 1]
            area[split], error[split], top[split], bound[split] = 0.0, -np.inf, -np.inf, -np.inf
        chosen = np.take_along_axis(chosen, left[each, chosen].argsort(axis=1), 1)
        lefts, widths = left[each, chosen], width[each, chosen]
    best = each, top[:, :count].argmax(axis=1)[:, None]
    moment = start + length * when[best].reshape(shape)
    return np.stack([total.reshape(shape) * (end - start), top[best].reshape(shape), moment, final])
