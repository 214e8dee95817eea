"""A design without its repeats: each kind of subject once, and each run of like samples as one record."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mflc.compiler.model import Model
from mflc.compiler.outputs import OUTPUT
from mflc.compiler.statistics import TIME_AFTER_DOSE, columns_used
from mflc.compiler.system import system_of
from mflc.grammar.arguments import refuse
from mflc.runtime.arrays import Floats, Integers, Mask
from mflc.runtime.data.columns import EVENT_COLUMNS
from mflc.runtime.data.study import Delivery, Study
from mflc.runtime.fitting.binding import Binding
from mflc.runtime.fitting.outputs import output_column

SUBJECTS, SAMPLES = "SUBJECTS", "SAMPLES"  # columns of a design: how many an ID or a row stands for
MOST_SUBJECTS, MOST_SAMPLES = 1_000_000, 10_000
_EVENTS = ("time", "rate", "interval", "repeats", "cmt", "delivery", "steady", "reset", "scored", "amount")


@dataclass(frozen=True, eq=False)
class Plan:
    """The subjects of a group share their doses and times, and differ at most in their covariates."""

    study: Study  # a subject for each kind; a sample's `limit` is the least prediction at which it informs
    samples: Integers  # by record: how many it stands for
    members: tuple[Integers, ...]  # by group: the kinds that its subjects take in turn
    sizes: Integers  # by group: its subjects
    doses: Floats  # by group: its largest dose, before any scaling by a covariate

    @property
    def weights(self) -> Floats:
        """By kind: its subjects."""
        weights = np.zeros(len(self.study.ids))
        for kinds, size in zip(self.members, self.sizes.tolist(), strict=True):
            np.add.at(weights, kinds, size // len(kinds) + (np.arange(len(kinds)) < size % len(kinds)))
        return weights

    def rows(self, group: int) -> Integers:
        """The group's records, as an array of its kinds by places. The first row is its first subject's."""
        kinds, starts = pd.unique(self.members[group]), self.study.starts
        rows: Integers = starts[kinds, None] + np.arange(starts[kinds[0] + 1] - starts[kinds[0]])
        return rows

    def table(self, model: Model, dose_column: str | None) -> pd.DataFrame:
        """A row for each sampling time of each group."""
        parts, records, outputs = [], self.study.records, output_column(model, self.study).astype(np.int64)
        for group, size in enumerate(self.sizes.tolist()):
            rows = self.rows(group)[0]
            rows = rows[records["scored"][rows]]
            part: dict[str, Any] = {"GROUP": group + 1, SUBJECTS: size}
            part |= {"AMT": self.doses[group]} if model.data.dosed else {}
            part |= {dose_column: self.study.columns[dose_column][rows]} if dose_column else {}
            part |= {"TIME": records["time"][rows]} | ({OUTPUT: outputs[rows]} if model.other_errors else {})
            parts.append(pd.DataFrame(part | {SAMPLES: self.samples[rows]}))
        return pd.concat(parts, ignore_index=True)

    def dataset(self) -> pd.DataFrame:
        """Event records, with an ID for each subject and a row for each sample."""
        study, places = self.study, np.arange(len(self.samples))
        kinds = np.concatenate([np.resize(own, size) for own, size in zip(self.members, self.sizes, strict=True)])
        each = [np.repeat(rows, self.samples[rows]) for rows in np.split(places, study.starts[1:-1])]
        rows = np.concatenate([each[kind] for kind in kinds])
        records = study.records[rows]
        delivery, dosed = records["delivery"], records["delivery"] != Delivery.NONE
        modelled = [delivery == Delivery.MODELLED_RATE, delivery == Delivery.MODELLED_DURATION]
        optional = {
            "AMT": records["amount"],
            "RATE": np.select(modelled, [-1, -2], records["rate"]),
            "II": records["interval"],
            "ADDL": records["repeats"],
            "SS": records["steady"],
            "CMT": records["cmt"],
            "EVID": np.where(records["reset"], 3 + dosed, np.where(dosed, 1, 2 * ~records["scored"])),
        }
        table: dict[str, Any] = {"ID": np.repeat(np.arange(len(kinds)) + 1, [len(each[kind]) for kind in kinds])}
        table |= {"TIME": records["time"]} | {name: column for name, column in optional.items() if column.any()}
        for name in (name for name in study.columns if name not in EVENT_COLUMNS):
            table[name] = values = study.columns[name][rows]
            if labels := study.levels.get(name):
                table[name] = np.array([*labels, "."], object)[np.nan_to_num(values, nan=-1).astype(np.int64)]
        return pd.DataFrame(table)


def columns_read(binding: Binding) -> set[str]:
    """Those that the model reads, with TAD if it does."""
    statistics, model = binding.statistics, binding.model
    timed = TIME_AFTER_DOSE in binding.columns or any(
        TIME_AFTER_DOSE in f.names() for f in statistics.variances.values()
    )
    return {*columns_used(model), *[TIME_AFTER_DOSE] * timed, *[OUTPUT] * bool(model.other_errors)}


def with_sources(model: Model, names: Iterable[str]) -> set[str]:
    """And the columns from which they are derived."""
    needed = set(names)
    for name, formula in reversed(model.data.derived):
        needed.update(formula.names() if name in needed and name not in EVENT_COLUMNS else ())
    return needed


def plan_of(binding: Binding, *, counted: bool, dose: float | None, limit: float | None) -> Plan:
    """`counted` admits the columns SUBJECTS and SAMPLES. `dose` is that of a regimen, which is one group."""
    model, study, design = binding.model, binding.study, binding.study.design
    read = columns_read(binding)
    columns = {name: study.columns[name] for name in sorted(with_sources(model, read) & study.columns.keys())}
    records = study.records.copy()
    limit = model.data.lloq if limit is None else limit
    if limit is not None:
        records["limit"][output_column(model, study) == 1] = limit
    records["dv"], records["censored"] = 0.0, False
    counting = {SUBJECTS, SAMPLES} & study.columns.keys() - columns.keys() if counted else set()
    samples = np.where(design.scored, _counts(study, SAMPLES, MOST_SAMPLES, counting, design.scored), 1)
    sizes = _counts(study, SUBJECTS, MOST_SUBJECTS, counting, design.first)[design.first]

    events = np.column_stack([*(records[name] for name in _EVENTS), output_column(model, study)])
    cells = np.nan_to_num(np.column_stack([events, records["limit"], *columns.values()]), nan=-1e300)
    timeless = not (uses_time(binding) or any(error.autocorrelated for error in model.errors.values()))
    same = np.append(False, ~np.diff(cells[:, int(timeless) :], axis=0).any(axis=1)) & design.scored & ~design.first
    kept = np.flatnonzero(~same)
    sampled = design.needed[study.starts[design.subject[kept]]]
    samples, kept = np.add.reduceat(samples, kept)[sampled], kept[sampled]

    groups: dict[object, list[int]] = {}
    kinds: dict[object, int] = {}
    chosen: list[Integers] = []
    for own in np.split(np.arange(len(kept)), np.flatnonzero(np.diff(design.subject[kept])) + 1):
        rows, subject = kept[own], int(design.subject[kept[own[0]]])
        shared = events[rows].tobytes(), samples[own].tobytes()
        group = subject if SUBJECTS in counting else None if dose is not None else shared
        kind = kinds.setdefault((group, cells[rows].tobytes(), shared[1]), len(kinds))
        groups.setdefault(group, []).append(kind)
        chosen += [own] * (kind == len(chosen))
    own = np.concatenate(chosen)
    study = taken(replace(study, records=records, columns=columns), kept[own], [len(rows) for rows in chosen])
    members = tuple(np.array(kinds) for kinds in groups.values())
    largest = np.maximum.reduceat(study.records["amount"], study.starts[:-1])[[kinds[0] for kinds in members]]
    counts = np.array([sizes[g] if isinstance(g, int) else len(kinds) for g, kinds in groups.items()])
    return Plan(study, samples[own], members, counts, largest if dose is None else np.array([float(dose)]))


def by_column(plan: Plan, name: str) -> Plan:
    """With the groups split, so that the subjects of each share this column."""
    column, starts = np.nan_to_num(plan.study.columns[name]), plan.study.starts
    members, sizes, doses = [], [], []
    for kinds, size, dose in zip(plan.members, plan.sizes, plan.doses, strict=True):
        codes = pd.factorize(np.array([column[starts[k] : starts[k + 1]].tobytes() for k in kinds], object))[0]
        for code in range(codes.max() + 1):
            members.append(kinds[codes == code])
            sizes.append(size * len(members[-1]) // len(kinds))
            doses.append(dose)
    return replace(plan, members=tuple(members), sizes=np.array(sizes), doses=np.array(doses))


def uses_time(binding: Binding) -> bool:
    model = binding.model
    return bool(system_of(model).compartments or {"TIME", TIME_AFTER_DOSE} & with_sources(model, columns_read(binding)))


def apportioned(shares: Floats, total: int, fewest: int = 0) -> Integers:
    """Whole numbers with this sum, by largest remainders."""
    shares = shares if shares.any() else np.ones(len(shares))
    exact = fewest + shares / shares.sum() * (total - fewest * len(shares))
    counts: Integers = np.floor(exact + 1e-9).astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts


def taken(study: Study, rows: Integers, lengths: Sequence[int] | Integers) -> Study:
    """These records, as subjects of these lengths."""
    columns = {name: column[rows] for name, column in study.columns.items()}
    starts, ids = np.append(0, np.cumsum(lengths)), tuple(map(str, range(1, len(lengths) + 1)))
    return Study(study.source, study.records.take(rows), starts, ids, study.lines[rows], columns, study.levels)


def joined(studies: Sequence[Study]) -> Study:
    """Of variants of one study."""
    first, count = studies[0], len(studies)
    whole = taken(first, np.tile(np.arange(len(first.records)), count), np.tile(np.diff(first.starts), count))
    whole.records[:] = np.concatenate([study.records for study in studies])
    return replace(whole, columns={name: np.concatenate([s.columns[name] for s in studies]) for name in first.columns})


def _counts(study: Study, name: str, most: int, counting: set[str], rows: Mask) -> Integers:
    if name not in counting:
        return np.ones(len(study.records), np.int64)
    column, design = study.columns[name], study.design
    wrong = rows & ~((column >= 1) & (column <= most) & (column == np.round(column)) & (name not in study.levels))
    if wrong.any():
        refuse("design", f"{name} must be a whole number from 1 to {most:,}", study.span(int(wrong.argmax())))
    if name == SUBJECTS and (other := np.abs(column - column[design.first][design.subject]) > 0).any():
        refuse("design", f"{name} must be the same on all rows of an ID", study.span(int(other.argmax())))
    return np.where(rows, column, 1).astype(np.int64)
