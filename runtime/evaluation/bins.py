"""Groups of samples for a predictive check: strata by a column, and bins in time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import suggest
from mflc.runtime.arrays import Floats, Integers
from mflc.runtime.evaluation.population import Population

Bins = int | Sequence[float] | None

_MOST_LEVELS, _MOST_STRATA = 8, 50
_FEWEST, _MOST_BINS, _MOST_NOMINAL, _CUTS = 8, 15, 25, 200


def strata(p: Population, names: Sequence[str]) -> tuple[Integers, list[str]]:
    """Each sample's stratum, and their labels. A column with many numbers is cut into thirds."""
    codes, labels = np.zeros(len(p.samples), np.int64), [""]
    for name in (name.strip().upper() for name in names):
        own, levels = _levels(p, name)
        present, codes = np.unique(codes * len(levels) + own, return_inverse=True)
        if len(present) > _MOST_STRATA:
            refuse("vpc", f"{name} makes {len(present)} strata, and a check may have {_MOST_STRATA}", None)
        labels = [", ".join(filter(None, (labels[k // len(levels)], levels[k % len(levels)]))) for k in present]
    return codes, labels


def _levels(p: Population, name: str) -> tuple[Integers, list[str]]:
    study = p.study
    if name not in study.columns:
        hint = suggest(name, study.columns, f"the columns are {', '.join(study.columns)}")
        refuse("vpc", f"there is no column {name}", None, hint)
    column = study.columns[name]
    if name in ("AMT", "RATE", "II", "SS", "ADMID"):  # a sample has that of its latest dose, or else of its first
        column = np.where(p.design.dosed, column, np.nan)
    subject = p.design.subject
    values = pd.Series(column).groupby(subject).ffill().groupby(subject).bfill().to_numpy()[p.samples]
    known = ~np.isnan(values)
    distinct = np.unique(values[known])
    if name in study.levels or len(distinct) <= _MOST_LEVELS:
        codes, labels = np.searchsorted(distinct, values), [f"{name} = {study.label(name, x)}" for x in distinct]
    else:
        cuts = np.unique(np.quantile(values[known], (1 / 3, 2 / 3), method="lower"))
        codes = np.searchsorted(cuts, values)
        middle = [f"{cuts[0]:g} < {name} ≤ {cuts[-1]:g}"] * (len(cuts) - 1)
        labels = [f"{name} ≤ {cuts[0]:g}", *middle, f"{name} > {cuts[-1]:g}"]
    return np.where(known, codes, len(labels)), [*labels, f"{name} missing"]


def edges(times: Floats, bins: Bins) -> Floats:
    """A bin holds its left edge, and the last one its right edge too. Equal times are never parted."""
    if bins is not None and not isinstance(bins, int | np.integer):
        given = np.array(bins, float, ndmin=1)
        if len(given) < 2 or not (np.diff(given) > 0).all():
            refuse("vpc", "the edges of the bins must be two or more rising numbers", None)
        return given
    if bins is not None and not 1 <= bins <= _CUTS // 2:
        refuse("vpc", f"the number of bins must be from 1 to {_CUTS // 2}", None)
    distinct, counts = np.unique(times, return_counts=True)
    if bins is None and len(distinct) <= _MOST_NOMINAL and counts.min() >= _FEWEST:
        cuts = np.arange(1, len(distinct))
    else:
        wanted = int(bins or 0) or min(round(len(times) ** 0.5), _MOST_BINS)
        fewest = 1 if bins else min(len(times), max(_FEWEST, len(times) // (8 * wanted)))
        cuts = _clusters(distinct, counts, wanted, fewest)
    return np.concatenate([distinct[:1], (distinct[cuts - 1] + distinct[cuts]) / 2, distinct[-1:]])


def _clusters(times: Floats, counts: Integers, wanted: int, fewest: int) -> Integers:
    """Where to cut for the least scatter within bins, by dynamic programming.

    The scale is half the root of time, since curves change fastest early, and half the rank, which evens the counts.
    """
    root, rank = np.sqrt(times - times[0]), (np.cumsum(counts) - counts / 2) / counts.sum()
    scale = root / (root[-1] or 1) + rank
    places: NDArray[Any] = np.arange(len(times) + 1)
    if len(times) > _CUTS:  # the widest gaps, and even steps
        even = np.searchsorted(scale, np.linspace(scale[0], scale[-1], _CUTS // 2))
        places = np.unique([0, len(times), *even, *np.argsort(np.diff(times))[-_CUTS // 2 :] + 1])
    sums = (np.append(0, np.cumsum(counts * scale**power))[places] for power in range(3))
    size, total, squares = (s - s[:, None] for s in sums)  # of the bin from one place to another
    cost = np.where(size >= fewest, squares - total**2 / np.maximum(size, 1), np.inf)
    best, choices = cost[0], []
    for _ in range(wanted - 1):
        options = best[:, None] + cost
        choices.append(np.where(options.min(axis=0) < best, options.argmin(axis=0), np.arange(len(places))))
        best = np.minimum(best, options.min(axis=0))
    ends = [len(places) - 1]
    for choice in reversed(choices):
        ends.append(choice[ends[-1]])
    cuts: Integers = places[np.unique(ends)[:-1]]
    return cuts
