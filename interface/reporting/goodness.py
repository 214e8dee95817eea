"""Goodness of fit in a report: predictions, residuals and each subject's curve. Outputs are drawn apart."""

from collections.abc import Iterator
from statistics import NormalDist

import numpy as np
import pandas as pd

from mflc.grammar.diagnostic import MflError
from mflc.reporting import charts
from mflc.reporting.charts import BLUE, GREY, INK, axis, layer, line
from mflc.reporting.parts import Block, Plot, Spec, Table, Text, number
from mflc.reporting.subject import Subject
from mflc.runtime.arrays import Floats, Integers
from mflc.runtime.evaluation.curves import course_numbers

_MOST_POINTS = 1500  # in a panel, shared among the outputs
_ALL_SUBJECTS, _SAMPLED_SUBJECTS, _MOST_ON_CURVE, _MOST_OF_SUBJECT = 40, 20, 200, 200


def predictions(s: Subject) -> Iterator[Block]:
    for output, name, title, rows in s.by_output(s.residuals[~s.residuals["BLQ"]]):
        shown, remark = _sampled(s, rows)
        observed, panels = rows["DV"].to_numpy(), []
        floor = 0.0 if s.is_discrete(output) else _log_floor(observed)
        for log in (False, True) if floor else (False,):
            for column, kind in (("PRED", "Population"), ("IPRED", "Individual")):
                x, y = rows[column].to_numpy(), observed
                if log:
                    x, y = (np.log(np.where(v >= floor, v, np.nan)) for v in (x, y))
                back = np.exp if log else np.asarray
                ends, trend = back(charts.extent(x, y)), {k: back(v) for k, v in charts.smooth(x, y).items()}
                layers = [
                    layer(charts.dots(len(shown)), x=back(x[shown]), y=back(y[shown])),
                    layer(line(INK, 1), x=ends, y=ends),
                    layer(line(), None, **trend),
                ]
                across = axis(f"{kind} prediction", log=log, domain=ends.tolist(), ticks=4)
                up = axis(s.label("Observed", "DV"), log=log, domain=ends.tolist(), ticks=4)
                panels.append(charts.panel(layers, across, up, f"{column}{', log scale' * log}"))
        caption = "The red line, a loess smooth, should follow the black line of identity."
        caption += f" The log scales leave out values below {number(floor, '.2g')}." * bool(
            floor and (rows[["DV", "PRED", "IPRED"]].to_numpy() < floor).any()
        )
        caption += " Samples below the limit of quantification are left out." * bool(
            s.residuals["BLQ"].any() or s.study.whole
        )
        yield Plot(
            f"predictions{name}",
            f"Observed and predicted{title}",
            caption + remark,
            charts.figure(panels, len(panels), 0.25 * len(panels) + 0.15 * (len(panels) < 4)),
        )


def residuals(s: Subject) -> Iterator[Block]:
    table, remarks = s.residuals, ""
    try:
        table = s.fit.residuals(**s.draws)
        remarks = "".join(f" For NPDE, {warning.message}." for warning in table.attrs["warnings"])
    except MflError as error:
        yield Text(f"There are no NPDE: {error.diagnostics[0].message}.", "note")
    yield Table("residuals", table)
    for output, name, title, rows in s.by_output(table):
        wanted = ("IWRES",) if s.is_discrete(output) else ("CWRES", "NPDE")
        kinds = [kind for kind in wanted if kind in rows and rows[kind].notna().any()]
        shown, remark = _sampled(s, rows)
        against = {"TIME": s.label("Time", "TIME"), "TAD": s.label("Time after dose", "TIME")}
        against = {"TIME": against["TIME"]} if _has_one_clock(s, rows) else against
        against["PRED"] = "Population prediction"
        tips = np.array(
            [f"ID {i}, time {t:g}" for i, t in zip(*(rows[c].iloc[shown] for c in ("ID", "TIME")), strict=True)]
        )
        panels = []
        for kind in kinds:
            y = rows[kind].to_numpy()
            reach = max(3.0, float(np.nanmax(np.abs(y))))
            far = np.abs(y[shown]) > 2.5  # only these are named, which keeps the page small
            for column, label in against.items():
                x, mark = rows[column].to_numpy(), charts.dots(len(shown))
                layers = [
                    layer(mark, x=x[shown][~far], y=y[shown][~far]),
                    layer(mark, x=x[shown][far], y=y[shown][far], tip=tips[far]),
                    *(charts.levels(0), charts.levels(-2, 2, dashed=True), layer(line(), None, **charts.smooth(x, y))),
                ]
                panels.append(charts.panel(layers, axis(label), axis(kind, domain=(-reach, reach))))
        if not panels:
            continue
        caption = (
            "Residuals should centre on zero, with about 95% between −2 and 2. A trend over time points to the "
            "structure, and one over the prediction to the error model. The red line is a loess smooth."
        )
        if rows["BLQ"].any() or s.study.whole:
            whose = "CWRES" if rows["BLQ"].any() else "Both"
            caption += f" {whose} leave out samples below the limit, which biases them upward."
        spec = charts.figure(panels, len(against), 0.25 * len(against) - 0.03)
        if s.is_discrete(output):
            caption = "Those of counts and events are not normal, but their smooth (red) should stay near zero."
            yield Plot(f"residuals{name}", f"Pearson residuals{title}", caption + remark, spec)
            continue
        yield Plot(f"residuals{name}", f"Weighted residuals{title}", caption + remark + remarks, spec)
        panels = [panel for kind in kinds for panel in _distribution(rows[kind].dropna().to_numpy(), kind)]
        caption = "Each should follow the standard normal distribution, which is the black line."
        yield Plot(
            f"distributions{name}", f"Distribution of the residuals{title}", caption, charts.figure(panels, 4, 1)
        )
        if (size := rows["IWRES"].abs()).notna().any():
            x, y = rows["IPRED"].to_numpy(), size.to_numpy()
            layers = [layer(charts.dots(len(shown)), x=x[shown], y=y[shown]), charts.levels(0.798, dashed=True)]
            layers.append(layer(line(), None, **charts.smooth(x, y)))
            spec = charts.figure([charts.panel(layers, axis("Individual prediction"), axis("|IWRES|"))], 1, 0.2)
            caption = "Under the right error model the smooth is level, at 0.8 (dashed) or lower by the shrinkage."
            yield Plot(f"error-size{name}", f"Size of the individual residuals{title}", caption + remark, spec)


def _has_one_clock(s: Subject, rows: pd.DataFrame) -> bool:
    return s.fit.model.route == "NONE" or bool(np.allclose(rows["TIME"], rows["TAD"]))


def _distribution(values: Floats, kind: str) -> Iterator[Spec]:
    moments = f"Mean {number(values.mean(), '.2f')}, SD {values.std(ddof=len(values) > 1):.2f}"
    yield charts.histogram(values, 1, kind, moments)
    size = len(values)
    ranks = np.unique([*np.linspace(0, size - 1, 250).astype(int), *np.arange(size)[:40], *np.arange(size)[-40:]])
    normal = np.array([NormalDist().inv_cdf((rank + 0.5) / size) for rank in ranks.tolist()])
    ends = np.array(charts.extent(normal))
    layers = [layer(charts.dots(len(ranks)), x=normal, y=np.sort(values)[ranks]), layer(line(INK, 1), x=ends, y=ends)]
    yield charts.panel(layers, axis("Normal quantile"), axis(kind), "Q–Q plot")


def _sampled(s: Subject, rows: pd.DataFrame) -> tuple[Integers, str]:
    shown = charts.sample(len(rows), _MOST_POINTS // len(s.outputs))
    remark = f" The points are a random sample of {len(shown):,} of the {len(rows):,} observations."
    return shown, remark * (len(shown) < len(rows))


def _log_floor(observed: Floats) -> float:
    """The least value that a log scale shows, or 0 if such a scale is of no use."""
    positive = observed[observed > 0]
    useful = len(positive) > 0.8 * len(observed) and positive.max() > 10 * positive.min()
    return float(positive.min() / 3) if useful else 0.0


def individuals(s: Subject) -> Iterator[Block]:
    p, most = s.population, _ALL_SUBJECTS // len(s.outputs)
    ids = p.ids if len(p.ids) <= most else p.ids[charts.sample(len(p.ids), min(most, _SAMPLED_SUBJECTS))]
    samples = s.residuals.assign(COURSE=course_numbers(p)[p.samples])[s.residuals["ID"].isin(ids)]
    caption = (
        "Points are observations, the solid line is the individual prediction and the dashed one the population's."
    )
    try:
        curves = s.fit.curves(ids.tolist())
    except MflError:
        curves = samples
        caption += " The lines only join the predictions at the samples."
    curves = curves if "DVID" in curves else curves.assign(DVID=s.outputs[0])
    caption += " A triangle is a sample below the limit, drawn at that limit." * bool(samples["BLQ"].any())
    caption += f" These are a random sample of {len(ids)} of the {len(p.ids):,} subjects." * (len(ids) < len(p.ids))
    limits = s.study.records["limit"][p.samples][samples.index]
    samples = samples.assign(DV=samples["DV"].where(~samples["BLQ"], limits))
    for output, name, title, rows in s.by_output(samples):
        spec, remark = _profiles(s, rows, curves[curves["DVID"] == output])
        yield Plot(f"individuals{name}", f"Each subject over time{title}", caption + remark, spec)


def _profiles(s: Subject, samples: pd.DataFrame, curves: pd.DataFrame) -> tuple[Spec, str]:
    """A panel for each subject. Its courses are laid over each other, since they may be weeks apart."""
    several = bool((samples.groupby("ID")["COURSE"].nunique() > 1).any())
    positive = samples["DV"][samples["DV"] > 0]
    floor = _log_floor(samples["DV"].to_numpy()) if len(positive) and _spans_decades(positive.to_numpy()) else 0.0
    drawn = curves[["TIME", "PRED", "IPRED"]].to_numpy()
    places, values, thinned = curves.groupby(["ID", "COURSE"]).indices, [], False
    names = list(dict.fromkeys(samples["ID"].tolist()))
    for ident, own in samples.groupby("ID", sort=False):
        thinned |= len(own) > _MOST_OF_SUBJECT
        courses = own.iloc[charts.sample(len(own), _MOST_OF_SUBJECT)].groupby("COURSE")
        for k, (course, rows) in enumerate(courses):
            times, curve = rows["TIME"].to_numpy(), drawn[places.get((ident, course), [])]
            origin = float(min(times[0], curve[0, 0] if len(curve) else times[0])) * several
            # Of a long history of doses, only the end is shown.
            lead = max(float(np.ptp(times)) / 2, 1.5 * float(np.nan_to_num(rows["TAD"].iloc[0])))
            curve = curve[(curve[:, 0] >= times[0] - lead) & (curve[:, 0] <= times[-1])]
            curve = _thinned(curve, _MOST_ON_CURVE // len(courses))
            series = {"PRED": (curve[:, 0], curve[:, 1]), "IPRED": (curve[:, 0], curve[:, 2])}
            below, observed = rows["BLQ"].to_numpy(), rows["DV"].to_numpy()
            series |= {"DV": (times[~below], observed[~below]), "BLQ": (times[below], observed[below])}
            for kind, (x, y) in series.items():
                keep = y >= floor if floor else slice(None)
                values += charts.data(s=names.index(ident), c=k, k=kind, x=x[keep] - origin, y=y[keep])["values"]
    colour = {"field": "c", "type": "nominal", "legend": None} if several else {"value": BLUE}
    marks = {
        "PRED": (
            {**line(GREY, 1.1, dashed=True), "opacity": 0.7 if several else 1},
            colour if several else {"value": GREY},
        ),
        "IPRED": (line(BLUE, 1.4), colour),
        "DV": ({"type": "circle", "size": 20, "opacity": 0.9}, colour if several else {"value": INK}),
        "BLQ": ({"type": "point", "shape": "triangle-down", "size": 24, "strokeWidth": 1}, {"value": charts.RED}),
    }
    layers = [
        {"transform": [{"filter": {"field": "k", "equal": kind}}], "mark": mark, "encoding": {"color": ink}}
        for kind, (mark, ink) in marks.items()
        if any(row["k"] == kind for row in values)
    ]
    across = axis(None, ticks=4)
    up = axis(s.label("DV", "DV"), log=bool(floor), domain=charts.extent([row["y"] for row in values]), ticks=4)
    ends = [float(np.ptp([row["x"] for row in values if row["s"] == k] or [0])) for k in range(len(names))]
    alike = max(ends) > 0 and np.ptp([row["x"] for row in values]) < 3 * np.median(ends)
    header = {"title": None, "labelExpr": "names[datum.value]"}
    spec = {
        "params": [{"name": "names", "value": [f"ID {name}" for name in names]}],
        "data": {"values": values},
        "facet": {"field": "s", "type": "ordinal", "header": header},
        "spec": {
            "width": 168,
            "height": 100,
            "layer": layers,
            "encoding": {"x": across | {"field": "x"}, "y": up | {"field": "y"}},
        },
        "resolve": {"scale": {"x": "shared" if alike else "independent"}, "axis": {"x": "independent"}},
        "columns": 5,
        "spacing": 10,
    }
    remark = f" The horizontal axis is {s.label('time', 'TIME')}"
    remark += (
        " within a course of doses, which a reset or a steady state begins. Each has a colour." if several else "."
    )
    remark += f" The log scale leaves out values below {number(floor, '.2g')}." * bool(floor)
    remark += f" A subject shows a random sample of at most {_MOST_OF_SUBJECT} observations." * thinned
    return charts.whole(spec), remark


def _spans_decades(values: Floats) -> bool:
    low, high = np.quantile(values, (0.05, 0.95))
    return bool(high > 30 * low)


def _thinned(curve: Floats, most: int) -> Floats:
    """Keeps the highest and lowest point of each stretch, so that no peak is lost."""
    if len(curve) <= (most := max(most, 16)):
        return curve
    parts = np.array_split(np.arange(len(curve)), most // 2)
    ends = [part[pick(curve[part, 2])] for part in parts for pick in (np.argmin, np.argmax)]
    kept: Floats = curve[np.unique([0, *ends, len(curve) - 1])]
    return kept
