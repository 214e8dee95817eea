"""Each subject's samples and curves in a report."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from mflc.grammar.diagnostic import MflError
from mflc.reporting import charts
from mflc.reporting.charts import BLUE, GREY, INK, axis, line
from mflc.reporting.parts import Block, Plot, Spec, number
from mflc.reporting.source import Source
from mflc.runtime.arrays import Floats
from mflc.runtime.evaluation.curves import course_numbers

_ALL_SUBJECTS, _SAMPLED_SUBJECTS, _MOST_ON_CURVE, _MOST_OF_SUBJECT = 40, 20, 200, 200


def curves(s: Source) -> Iterator[Block]:
    p, most = s.population, _ALL_SUBJECTS // len(s.outputs)
    ids = p.ids if len(p.ids) <= most else p.ids[charts.sample(len(p.ids), min(most, _SAMPLED_SUBJECTS))]
    samples = s.residuals.assign(COURSE=course_numbers(p)[p.samples])[s.residuals["ID"].isin(ids)]
    caption = (
        "Points are observations, the solid line is the individual prediction and the dashed one the population's."
    )
    try:
        lines = s.fit.curves(ids.tolist())
    except MflError:
        lines = samples
        caption += " The lines only join the predictions at the samples."
    lines = lines if "DVID" in lines else lines.assign(DVID=s.outputs[0])
    caption += " A triangle is a sample below the limit, drawn at that limit." * bool(samples["BLQ"].any())
    caption += f" These are a random sample of {len(ids)} of the {len(p.ids):,} subjects." * (len(ids) < len(p.ids))
    limits = s.study.records["limit"][p.samples][samples.index]
    samples = samples.assign(DV=samples["DV"].where(~samples["BLQ"], limits))
    for output, name, title, rows in s.by_output(samples):
        spec, remark = _profiles(s, rows, lines[lines["DVID"] == output])
        yield Plot(f"individuals{name}", f"Each subject over time{title}", caption + remark, spec)


def _profiles(s: Source, samples: pd.DataFrame, lines: pd.DataFrame) -> tuple[Spec, str]:
    """A panel for each subject. Its courses are laid over each other, since they may be weeks apart."""
    several = bool((samples.groupby("ID")["COURSE"].nunique() > 1).any())
    observed = samples["DV"].to_numpy()
    floor = charts.log_floor(observed) if _spans_decades(observed[observed > 0]) else 0.0
    values, names = list(_points(samples, lines, floor, several)), samples["ID"].unique().tolist()
    up = axis(s.label("DV", "DV"), log=bool(floor), domain=charts.extent([row["y"] for row in values]), ticks=4)
    spans = [float(np.ptp([row["x"] for row in values if row["s"] == k] or [0])) for k in range(len(names))]
    alike = max(spans) > 0 and np.ptp([row["x"] for row in values]) < 3 * np.median(spans)
    layers = [
        {"transform": [{"filter": {"field": "k", "equal": kind}}], "mark": mark, "encoding": {"color": ink}}
        for kind, (mark, ink) in _marks(several).items()
        if any(row["k"] == kind for row in values)
    ]
    encoding = {"x": axis(None, ticks=4) | {"field": "x"}, "y": up | {"field": "y"}}
    spec = {
        "params": [{"name": "names", "value": [f"ID {name}" for name in names]}],
        "data": {"values": values},
        "facet": {"field": "s", "type": "ordinal", "header": {"title": None, "labelExpr": "names[datum.value]"}},
        "spec": {"width": 168, "height": 100, "layer": layers, "encoding": encoding},
        "resolve": {"scale": {"x": "shared" if alike else "independent"}, "axis": {"x": "independent"}},
        "columns": 5,
        "spacing": 10,
    }
    courses = " within a course of doses, which a reset or a steady state begins. Each has a colour"
    remark = f" The horizontal axis is {s.label('time', 'TIME')}{courses * several}."
    remark += f" The log scale leaves out values below {number(floor, '.2g')}." * bool(floor)
    if samples["ID"].value_counts().max() > _MOST_OF_SUBJECT:
        remark += f" A subject shows a random sample of at most {_MOST_OF_SUBJECT} observations."
    return charts.whole(spec), remark


def _points(samples: pd.DataFrame, lines: pd.DataFrame, floor: float, from_zero: bool) -> Iterator[Spec]:
    """Each with its subject s, course c and kind k."""
    drawn, places = lines[["TIME", "PRED", "IPRED"]].to_numpy(), lines.groupby(["ID", "COURSE"]).indices
    for subject, (ident, own) in enumerate(samples.groupby("ID", sort=False)):
        courses = own.iloc[charts.sample(len(own), _MOST_OF_SUBJECT)].groupby("COURSE")
        for k, (course, rows) in enumerate(courses):
            times, curve = rows["TIME"].to_numpy(), drawn[places.get((ident, course), [])]
            origin = float(min(times[0], curve[0, 0] if len(curve) else times[0])) * from_zero
            # Of a long history of doses, only the end is shown.
            lead = max(float(np.ptp(times)) / 2, 1.5 * float(np.nan_to_num(rows["TAD"].iloc[0])))
            curve = curve[(curve[:, 0] >= times[0] - lead) & (curve[:, 0] <= times[-1])]
            curve = _thinned(curve, _MOST_ON_CURVE // len(courses))
            series = {"PRED": (curve[:, 0], curve[:, 1]), "IPRED": (curve[:, 0], curve[:, 2])}
            below, observed = rows["BLQ"].to_numpy(), rows["DV"].to_numpy()
            series |= {"DV": (times[~below], observed[~below]), "BLQ": (times[below], observed[below])}
            for kind, (x, y) in series.items():
                keep = y >= floor if floor else slice(None)
                yield from charts.data(s=subject, c=k, k=kind, x=x[keep] - origin, y=y[keep])["values"]


def _marks(by_course: bool) -> dict[str, tuple[Spec, Spec]]:
    def ink(plain: str) -> Spec:
        return {"field": "c", "type": "nominal", "legend": None} if by_course else {"value": plain}

    return {
        "PRED": (line(GREY, 1.1, dashed=True) | {"opacity": 0.7 if by_course else 1}, ink(GREY)),
        "IPRED": (line(BLUE, 1.4), ink(BLUE)),
        "DV": ({"type": "circle", "size": 20, "opacity": 0.9}, ink(INK)),
        "BLQ": ({"type": "point", "shape": "triangle-down", "size": 24, "strokeWidth": 1}, {"value": charts.RED}),
    }


def _spans_decades(values: Floats) -> bool:
    return bool(len(values) and np.quantile(values, 0.95) > 30 * np.quantile(values, 0.05))


def _thinned(curve: Floats, most: int) -> Floats:
    """Keeps the highest and lowest point of each stretch, so that no peak is lost."""
    if len(curve) <= (most := max(most, 16)):
        return curve
    parts = np.array_split(np.arange(len(curve)), most // 2)
    ends = [part[pick(curve[part, 2])] for part in parts for pick in (np.argmin, np.argmax)]
    kept: Floats = curve[np.unique([0, *ends, len(curve) - 1])]
    return kept
