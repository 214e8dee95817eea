"""Visual and numerical predictive checks. Each statistic is taken of the study and of every replicate alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic
from mflc.grammar.statements import DISCRETE
from mflc.runtime.arrays import Floats, Integers
from mflc.runtime.evaluation.bins import Bins, edges, strata
from mflc.runtime.evaluation.precision import check_level
from mflc.runtime.evaluation.replicates import Replicates

_PLACE = ("DVID", "stratum", "start", "end", "time", "n")
_VERDICT = ("observed", "simulated", "lower", "upper", "outside")
_INTERVALS = (50, 80, 90, 95)


@dataclass(frozen=True, eq=False, repr=False)
class Vpc:
    table: pd.DataFrame  # a row for each bin and percentile; of a binary outcome, for the share of events (NaN)
    blq: pd.DataFrame  # a row for each bin, with the fraction below the limit; empty if the study does not hold it
    observations: pd.DataFrame  # the points to draw: DVID, stratum, ID, time, DV (corrected if the check is), BLQ, LLOQ
    against: str
    corrected: bool
    replicates: int
    n_subjects: int
    warnings: tuple[Diagnostic, ...]

    @property
    def summary(self) -> str:
        return (
            f"{'Prediction-corrected ' * self.corrected}VPC against {self.against}, {self.replicates} replicates of "
            f"{self.n_subjects} subjects: {self.table['outside'].sum()} of {len(self.table)} percentiles lie outside"
        )

    def __repr__(self) -> str:
        return f"<{self.summary}>"

    def _repr_html_(self) -> str:
        return f"<p><b>{self.summary}</b></p>{self.table.to_html(index=False, na_rep='')}"


def vpc(
    replicates: Replicates,
    against: str,
    corrected: bool,
    stratify: Sequence[str],
    bins: Bins,
    percentiles: Sequence[float],
    level: float,
) -> Vpc:
    p, against = replicates.population, against.upper()
    if against not in ("TIME", "TAD"):
        refuse("vpc", f"a VPC is against TIME or TAD, not {against}", None)
    if not (len(percentiles) and all(0 < share < 100 for share in percentiles)):
        refuse("vpc", "percentiles lie between 0 and 100", None)
    places, typical = p.places(), p.predict() if corrected else np.ones(len(p.samples))
    typical, binary = np.where(p.with_error(*DISCRETE), 1.0, typical), p.with_error("BINARY")
    times, shown = places[against], np.where(replicates.below, replicates.limit, replicates.observed)
    labels, table, blq, binned = np.full(len(times), "", object), [], [], np.zeros(len(times), bool)
    for output, stratum, members in _groups(replicates, stratify):
        bounds, own = edges(times[members], bins), times[members]
        index = np.searchsorted(bounds, own, "right") - 1 - (own == bounds[-1])
        for k in np.unique(index[(index >= 0) & (index < len(bounds) - 1)]):
            rows = members[index == k]
            labels[rows], binned[rows] = stratum, True
            place = output, stratum, bounds[k], bounds[k + 1], np.median(times[rows]), len(rows)
            # Bergstrand's correction. A sample that is predicted to hold no drug is left as it is.
            positive, factor = typical[rows] > 0, np.ones(len(rows))
            if positive.any():
                factor[positive] = np.median(typical[rows][positive]) / typical[rows][positive]
            shown[rows] *= factor
            values, shares = replicates.as_reported(rows) * factor, (np.nan,) if binary[rows[0]] else percentiles
            found = values.mean(axis=1)[:, None] if binary[rows[0]] else _quantiles(values, np.array(shares) / 100)
            table += [(*place, *row) for row in zip(shares, *_verdicts(found, level), strict=True)]
            if replicates.censoring == "kept" and np.isfinite(replicates.limit[p.output == output]).any():
                below = np.vstack([replicates.below[rows], replicates.simulated[:, rows] < replicates.limit[rows]])
                blq.append((*place, *(column[0] for column in _verdicts(below.mean(axis=1)[:, None], level))))
    if not table:
        refuse("vpc", "no sample lies within the bins", None)
    limit = np.where(np.isinf(replicates.limit), np.nan, replicates.limit)
    points = {"DVID": p.output, "stratum": labels, "ID": places["ID"], "time": times, "DV": shown}
    message = "the study has no samples below the limit, so simulated ones are left out, and there is no BLQ fraction"
    dropped = Diagnostic("vpc-blq", message, None, "if there were some, keep their rows, marked as BLQ", "warning")
    return Vpc(
        pd.DataFrame(table, columns=[*_PLACE, "percentile", *_VERDICT]),
        pd.DataFrame(blq, columns=[*_PLACE, *_VERDICT]),
        pd.DataFrame(points | {"BLQ": replicates.below, "LLOQ": limit})[binned].reset_index(drop=True),
        against,
        corrected,
        len(replicates.simulated),
        len(p.subjects),
        replicates.warnings + (dropped,) * (replicates.censoring == "dropped"),
    )


def npc(replicates: Replicates, stratify: Sequence[str], level: float) -> pd.DataFrame:
    """The shares of samples beyond their own prediction intervals, and the median subject's peak and trough."""
    p, table = replicates.population, []
    tails = (1 - np.array(_INTERVALS) / 100) / 2
    names = [f"{side} the {width}% interval" for side in ("below", "above") for width in _INTERVALS]
    for output, stratum, members in _groups(replicates, stratify):
        counts, known, extremes = np.zeros((len(replicates.simulated) + 1, len(names))), 0, []
        starts = np.flatnonzero(np.diff(p.subject[members], prepend=-1))
        for rows in np.split(members, starts[1:][np.diff(starts // 1000) > 0]):  # whole subjects, few at a time
            values = replicates.as_reported(rows)
            low, high = np.split(_quantiles(values.T, np.append(tails, 1 - tails)).T, 2)
            counts += np.column_stack([np.count_nonzero(b, axis=1) for b in _beyond(values, low, high)])
            known += np.count_nonzero(~np.isnan(values), axis=1)
            dosed = ~p.design.undosed[p.samples[rows]]
            if dosed.any():
                firsts = np.flatnonzero(np.diff(p.subject[rows[dosed]], prepend=-1))
                extremes.append([pick.reduceat(values[:, dosed], firsts, axis=1) for pick in (np.fmax, np.fmin)])
        medians = [_quantiles(np.hstack(blocks), np.array([0.5])) for blocks in zip(*extremes, strict=True)]
        found = np.hstack([counts / np.maximum(known, 1)[:, None], *medians])
        verdicts = zip(
            [*names, *("median peak", "median trough")[: len(medians)]], *_verdicts(found, level), strict=True
        )
        table += [(output, stratum, len(members), *row) for row in verdicts]
    result = pd.DataFrame(table, columns=["DVID", "stratum", "n", "statistic", *_VERDICT])
    result.attrs["warnings"] = replicates.warnings
    return result


def _beyond(values: Floats, low: Floats, high: Floats) -> Iterator[Any]:
    yield from (values < bound for bound in low)
    yield from (values > bound for bound in high)


def _groups(replicates: Replicates, stratify: Sequence[str]) -> Iterator[tuple[Any, str, Integers]]:
    output, (codes, labels) = replicates.population.output, strata(replicates.population, stratify)
    for name in np.unique(output).tolist():
        for code in np.unique(codes[output == name]):
            yield name, labels[code], np.flatnonzero((output == name) & (codes == code))


def _quantiles(values: Floats, shares: Floats) -> Floats:
    """Of each row, without its NaNs, by linear interpolation. NumPy's own would take such rows one by one."""
    ordered = np.sort(np.ascontiguousarray(values), axis=1)
    places = np.maximum(np.count_nonzero(~np.isnan(ordered), axis=1) - 1, 0)[:, None] * shares
    low, high = (np.take_along_axis(ordered, side(places).astype(np.int64), 1) for side in (np.floor, np.ceil))
    quantiles: Floats = low + (high - low) * (places % 1)
    return quantiles


def _verdicts(statistics: Floats, level: float) -> tuple[Any, ...]:
    """From the study's row and the replicates' rows, the columns of _VERDICT."""
    check_level(level)
    observed = statistics[0]
    middle, lower, upper = _quantiles(statistics[1:].T, np.array([0.5, (1 - level) / 2, (1 + level) / 2])).T
    return observed, middle, lower, upper, (observed < lower) | (observed > upper)
