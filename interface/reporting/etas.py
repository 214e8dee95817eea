"""The random effects in a report: their distributions, and their relations to each other and to covariates."""

import re
from collections.abc import Iterator
from itertools import combinations
from math import nan, sqrt, tanh
from typing import NamedTuple

import numpy as np
import pandas as pd

from mflc.compiler.statistics import eta_name, random_effects, variance_name
from mflc.grammar.formula import Name
from mflc.reporting import charts
from mflc.reporting.answer import MOST_SHRINKAGE
from mflc.reporting.charts import BLUE, axis, layer, line
from mflc.reporting.parts import Block, Plot, Spec, Table, Text, number
from mflc.reporting.source import Source
from mflc.results.wording import listed
from mflc.runtime.arrays import Floats, Integers

_MOST_SUBJECTS, _MOST_PAIRS, _MOST_RELATIONS, _MOST_LEVELS = 400, 8, 16, 12
_FEWEST_SMOOTHED = 60
_CLEAR = 3.5  # standard errors


def distributions(s: Source) -> Iterator[Block]:
    yield Table("individuals", table := s.fit.individuals)
    panels, shrunk = [], []
    for level, effects in random_effects(s.fit.model).items():
        rows = table.drop_duplicates("ID") if level == "IIV" else table
        for eta in effects.etas:
            name, variance = eta_name(level, eta.parameter), variance_name(level, eta.parameter, eta.parameter)
            share, values = s.fit.shrinkage.get(variance, nan), rows[name].dropna().to_numpy()
            shrunk += [name] * (share > MOST_SHRINKAGE)
            title = f"Shrinkage {number(share, '.0%')}" if share == share else ""
            panels.append(charts.histogram(values, sqrt(s.fit.parameters[variance]), name, title))
    if not panels:
        yield Text("The model has no random effects.")
        return
    caption = "The conditional modes, and the normal distribution that the model gives them."
    if shrunk:
        caption += f" With shrinkage above {MOST_SHRINKAGE:.0%} ({', '.join(shrunk)}), plots of an eta can mislead."
    yield Plot("etas", "Distributions of the etas", caption, charts.figure(panels, 4))


def pairs(s: Source) -> Iterator[Block]:
    etas = _etas(s)
    shown, remark = _sampled(len(s.population.subjects))
    found = sorted(((_correlation(etas[a], etas[b]), a, b) for a, b in combinations(etas, 2)), key=lambda r: -abs(r[0]))
    panels = [_scatter(etas[a], etas[b], shown, a, b, r) for r, a, b in found[:_MOST_PAIRS]]
    caption = "A clear slope between two etas that the model keeps independent suggests a covariance."
    caption += f" These are the {_MOST_PAIRS} strongest of {len(found)} pairs." * (len(found) > _MOST_PAIRS)
    if panels:
        yield Plot("eta-pairs", "Etas against each other", caption + remark, charts.figure(panels, 4))


def covariates(s: Source) -> Iterator[Block]:
    etas, (columns, relations) = _etas(s), s.once(_relations, s)
    if not relations:
        yield from [Text("The dataset has no column that mflc takes for a covariate.", "note")] * bool(etas)
        return
    rows = sorted(relations, key=lambda row: -abs(row.r))
    yield Table("eta-covariates", pd.DataFrame(rows))
    shown, remark = _sampled(len(s.population.subjects))
    panels = []
    for eta, name, categories, r, known in (row for row in relations if row in rows[:_MOST_RELATIONS]):
        x, y = columns[name], etas[eta]
        panel = _boxes(s, x, y, name, eta, r) if categories else _scatter(x, y, shown, name, eta, r)
        panels.append(panel | {"title": panel["title"] + ", in the model" * known})
    across = 3 if len(columns) == 3 and len(rows) <= _MOST_RELATIONS else 4
    caption = (
        "A trend suggests an effect that the model lacks. A subject has its median, or its first category. "
        "Boxes span the quartiles and whiskers the range; for them, r is the correlation ratio."
    )
    caption += f" These are the {_MOST_RELATIONS} strongest of {len(rows)} relations." * (len(rows) > _MOST_RELATIONS)
    yield Plot(
        "eta-covariates",
        "Etas against covariates",
        caption + remark,
        charts.figure(panels, across, 0.8 if across == 4 else 0.6),
    )


def missed(s: Source) -> Iterator[Block]:
    """By Fisher's z, which needs one degree of freedom. In 50 relations, chance gives one such in 40 studies."""
    columns, relations = s.once(_relations, s)
    found = [
        f"{eta} with {name} (r = {number(r, '.2f')})"
        for eta, name, categories, r, known in relations
        if not known and categories <= 2 and abs(r) > tanh(_CLEAR / sqrt(max(np.isfinite(columns[name]).sum() - 3, 1)))
    ]
    if found:
        yield Text(
            f"The model may lack a covariate effect. These go together: {listed(found)}.", "warning", "covariates"
        )


class _Relation(NamedTuple):
    eta: str
    covariate: str
    categories: int  # 0 if it is continuous
    r: float
    in_model: bool


def _relations(s: Source) -> tuple[dict[str, Floats], list[_Relation]]:
    """Each covariate's value for each subject, and how it goes with each eta."""
    p, statistics = s.population, s.population.binding.statistics
    columns, relations = dict[str, Floats](), []
    for name, categorical in s.covariates.items():
        subjects = pd.Series(s.study.columns[name]).groupby(p.design.subject)
        columns[name] = np.array(subjects.first() if categorical else subjects.median(), np.float64)[p.subjects]
    for eta, y in _etas(s).items():
        formula = statistics.inline(Name(eta.partition("_")[2]))
        used = re.findall(r"\w+", " ".join(formula.names()))
        for name, x in columns.items():
            categories = len(np.unique(x[np.isfinite(x)])) * s.covariates[name]
            r = _correlation_ratio(x, y) if categories else _correlation(x, y)
            relations.append(_Relation(eta, name, categories, r, name in used))
    return columns, relations


def _etas(s: Source) -> dict[str, Floats]:
    names = (eta_name("IIV", eta.parameter) for eta in random_effects(s.fit.model)["IIV"].etas)
    etas = {name: s.fit.estimate.etas[name][s.population.subjects] for name in names if name in s.fit.estimate.etas}
    return {name: values for name, values in etas.items() if np.ptp(values) > 0}


def _sampled(count: int) -> tuple[Integers, str]:
    remark = f" The points are a random sample of {_MOST_SUBJECTS} of the {count:,} subjects."
    return charts.sample(count, _MOST_SUBJECTS), remark * (count > _MOST_SUBJECTS)


def _correlation(x: Floats, y: Floats) -> float:
    x, y = x[np.isfinite(x)], y[np.isfinite(x)]
    return float(np.corrcoef(x, y)[0, 1]) if len(x) > 2 and np.ptp(x) > 0 and np.ptp(y) > 0 else 0.0


def _correlation_ratio(x: Floats, y: Floats) -> float:
    """The correlation of the values with the means of their categories."""
    return _correlation(pd.Series(y).groupby(x).transform("mean").to_numpy(), y)


def _scatter(x: Floats, y: Floats, shown: Integers, across: str, up: str, r: float) -> Spec:
    points = layer(charts.dots(len(shown)), x=x[shown], y=y[shown])
    trend, known = charts.smooth(x, y, 0.9), np.isfinite(x)
    if known.sum() < _FEWEST_SMOOTHED and r:  # a smooth of few subjects would follow single ones
        ends = np.array(charts.extent(x))
        trend = {"x": ends, "y": np.polyval(np.polyfit(x[known], y[known], 1), ends)}
    layers = [charts.levels(0, dashed=True), points, layer(line(), None, **trend)]
    return charts.panel(layers, axis(across, ticks=4), axis(up, ticks=4), f"r = {number(r, '.2f')}")


def _boxes(s: Source, x: Floats, y: Floats, across: str, up: str, r: float) -> Spec:
    codes, counts = np.unique(x[np.isfinite(x)], return_counts=True)
    commonest = np.sort(np.argsort(-counts, kind="stable")[:_MOST_LEVELS])
    codes, counts = codes[commonest], counts[commonest]
    names = [f"{s.study.label(across, c)} (n={n})" for c, n in zip(codes.tolist(), counts, strict=True)]
    least, low, middle, high, most = np.array([np.quantile(y[x == c], (0, 0.25, 0.5, 0.75, 1)) for c in codes]).T
    width = min(26, 100 / len(names))
    layers = [
        charts.levels(0, dashed=True),
        layer(line(BLUE, 1, kind="rule"), x=names, y=least, y2=most),
        layer({"type": "bar", "size": width, "color": charts.PALE, "stroke": BLUE}, x=names, y=low, y2=high),
        layer({"type": "tick", "size": width, "thickness": 2, "color": charts.RED, "opacity": 1}, x=names, y=middle),
    ]
    level = charts.labels(across, names, 0 if len(names) * max(map(len, names)) <= 28 else -35)
    level["axis"] |= {"labelLimit": 85}
    return charts.panel(layers, level, axis(up, ticks=4), f"r = {number(r, '.2f')}")
