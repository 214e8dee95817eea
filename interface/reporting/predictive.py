"""Predictive checks in a report."""

from collections.abc import Iterator
from math import isfinite

import numpy as np
import pandas as pd

from mflc.reporting import charts
from mflc.reporting.charts import BLUE, GREY, INK, RED, axis, layer, line
from mflc.reporting.parts import Block, Plot, Spec, Table, Text
from mflc.reporting.source import Source
from mflc.runtime.evaluation.predictive import Vpc

_MOST_POINTS, _MOST_STRATA = 1000, 12
_FEWEST_OUTSIDE, _MOST_OUTSIDE = 4, 0.25
_LEGEND = (
    "Lines are the observed median (solid) and 5th and 95th percentiles (dashed). Bands are the 95% intervals of the "
    "same percentiles in {:,} simulations of the study."
)
_EVENTS = "The line is the observed share of events, and the band its 95% interval in {:,} simulations of the study."
_CORRECTED = "Each value is scaled by its population prediction, which takes out differences in dose and covariates."


def checks(s: Source) -> Iterator[Block]:
    against = _against(s)
    plain = s.vpc(against)
    yield from (Text(f"In these checks, {warning.message}.", "note") for warning in plain.warnings)
    kinds = [("vpc", "VPC", plain, _LEGEND.format(plain.replicates))]
    for other in dict.fromkeys((against, "TIME")):
        name, title = ("", "") if other == against else ("-time", " over the whole study")
        corrected = s.vpc(other, corrected=True)
        kinds.append((f"vpc-corrected{name}", f"Prediction-corrected VPC{title}", corrected, _CORRECTED))
    yield from (Table(kind, check.table) for kind, _, check, _ in kinds)
    for output, name, title, _ in s.by_output(plain.table):
        for kind, heading, check, caption in kinds[: 1 if s.is_discrete(output) else None]:
            rows = check.table[check.table["DVID"] == output]
            shown, remark = _points(s, check, output)
            caption = _EVENTS.format(check.replicates) if rows["percentile"].isna().all() else caption
            logs = _suits_logs(rows) and not s.is_discrete(output)
            panels = [_panel(s, check, rows, shown, log) for log in (False, True)[: 1 + logs]]
            spec = charts.figure(panels, len(panels), 0.33 * len(panels))
            yield Plot(kind + name, heading + title, f"{caption} {_rings(rows)}{remark}", spec)
    if len(plain.blq):
        yield Table("vpc-blq", plain.blq)
    for _, name, title, rows in s.by_output(plain.blq):
        if rows[["observed", "upper"]].to_numpy().any():
            panel = charts.panel(_percentile(rows, True), _time(s, plain), axis("Fraction below the limit"))
            caption = "The observed fraction, and its 95% interval in the simulations."
            spec = charts.figure([panel], 2, 0.5)
            yield Plot(f"vpc-blq{name}", f"Samples below the limit of quantification{title}", caption, spec)


def strata(s: Source) -> Iterator[Block]:
    """By the columns that were asked for, or else by the route and the model's first covariate."""
    model = s.fit.model
    wanted = [*["ADMID"] * (model.route == "IVORAL"), *(e.covariate for e in model.covariates[:1])]
    for k, column in enumerate(s.stratify or [name for name in wanted if name in s.study.columns], 1):
        check = s.vpc(_against(s), corrected=True, stratify=(column,))
        yield Table(f"vpc-strata{k}", check.table)
        for output, name, title, rows in s.by_output(check.table):
            shown, remark = _points(s, check, output)
            groups = list(rows.groupby("stratum", sort=False))
            log, panels = _suits_logs(rows, 30) and not s.is_discrete(output), []
            for stratum, own in groups[:_MOST_STRATA]:
                panel = _panel(s, check, own, shown[shown["stratum"] == stratum], log, _range(rows, shown, log))
                panels.append(panel | {"title": str(stratum)})
            caption = _rings(rows) + remark
            caption += f" Shown are the first {_MOST_STRATA} of {len(groups)} strata." * (len(groups) > _MOST_STRATA)
            spec = charts.figure(panels, 2 if len(panels) in (1, 2, 4) else 3, 0.7)
            kind = "VPC" if s.is_discrete(output) else "Prediction-corrected VPC"
            yield Plot(f"vpc-strata{k}{name}", f"{kind} by {column}{title}", caption, spec)


def numerical(s: Source) -> Iterator[Block]:
    table = s.fit.npc(**s.draws)
    columns = {"DVID": ("Output", "")} if len(s.outputs) > 1 else {}
    columns |= {"statistic": ("Statistic", ""), "observed": ("Observed", ".3g"), "simulated": ("Simulated", ".3g")}
    columns |= {"lower": ("95% interval from", ".3g"), "upper": ("to", ".3g")}
    outside = {(k, "observed") for k in np.flatnonzero(table["outside"]).tolist()}
    caption = "The share of samples beyond their own prediction intervals, and the median subject's extremes."
    yield Text("Numerical predictive check", "heading")
    yield Table("npc", table, columns, caption + " Marked values lie outside." * bool(outside), flagged=outside)


def misfit(s: Source) -> Iterator[Block]:
    """Neighbouring percentiles stray together, so a few beyond the 1 in 20 mean little."""
    for _, _, title, rows in s.by_output(s.vpc(_against(s), corrected=True).table):
        if (outside := rows["outside"].sum()) > max(_FEWEST_OUTSIDE, _MOST_OUTSIDE * len(rows)):
            text = (
                f"In the prediction-corrected VPC{title}, {outside} of {len(rows)} percentiles lie outside their bands"
            )
            yield Text(f"{text}, so the model does not reproduce these data well.", "warning", "vpc")
    for _, _, title, rows in s.by_output(s.vpc(_against(s)).blq):
        telling = np.count_nonzero((rows["upper"] > rows["lower"]) | rows["outside"])
        if (outside := rows["outside"].sum()) > max(1, _MOST_OUTSIDE * telling):
            text = f"The fraction below the limit{title} lies outside its band in {outside} bins."
            yield Text(text, "warning", "vpc")


def _against(s: Source) -> str:
    """The time after dose, if many samples follow a later dose than one at time zero."""
    places = s.population.places()
    if s.fit.model.route == "NONE":
        return "TIME"
    return "TAD" if np.mean(~np.isclose(places["TIME"], places["TAD"]) & (places["TAD"] > 0)) > 0.3 else "TIME"


def _points(s: Source, check: Vpc, output: object) -> tuple[pd.DataFrame, str]:
    points = check.observations[check.observations["DVID"] == output]
    if s.error_of(output) == "BINARY":
        return points[:0], ""
    shown = points.iloc[charts.sample(len(points), _MOST_POINTS // len(s.outputs))]
    remark = f" The points are a random sample of {len(shown):,} of the {len(points):,} observations in the check."
    return shown, remark * (len(shown) < len(points))


def _rings(rows: pd.DataFrame) -> str:
    found = f"{rows['outside'].sum()} of {len(rows)} here, where chance alone gives 1 in 20"
    return f"A ring marks a value outside its band: {found}."


def _suits_logs(rows: pd.DataFrame, ratio: float = 4) -> bool:
    observed = rows["observed"].dropna()
    positive = observed[observed > 0]
    return bool(len(positive) > 0.7 * len(observed) and positive.max() > ratio * positive.min())


def _range(rows: pd.DataFrame, points: pd.DataFrame, log: bool) -> tuple[float, float]:
    values = np.append(rows["observed"], points["DV"])
    low, high = charts.extent(values, rows["lower"], rows["upper"])
    return (max(low, float(values[values > 0].min()) / 2) if log else low), high


def _time(s: Source, check: Vpc) -> Spec:
    return axis(s.label("Time after dose" if check.against == "TAD" else "Time", "TIME"), ticks=7)


def _panel(
    s: Source,
    check: Vpc,
    rows: pd.DataFrame,
    points: pd.DataFrame,
    log: bool,
    ends: tuple[float, float] | None = None,
) -> Spec:
    ends = ends or _range(rows, points, log)
    seen = points[~points["BLQ"] & (points["DV"] >= ends[0])]
    parts = [_percentile(own, share == 50, ends[0]) for share, own in rows.groupby(rows["percentile"].fillna(50))]
    bands, lines, rings = zip(*parts, strict=True)
    layers = [*bands, layer(charts.dots(3 * len(seen), GREY), x=seen["time"], y=seen["DV"]), *lines, *rings]
    if not check.corrected and isfinite(limit := float(points["LLOQ"].median())) and limit >= ends[0]:
        layers.append(charts.levels(limit, dashed=True))
    corrected = check.corrected and not s.is_discrete(rows["DVID"].iloc[0])
    name = "Share of events" if rows["percentile"].isna().all() else "Corrected DV" if corrected else "DV"
    up = axis(s.label(name, "DV") + ", log scale" * log, log=log, domain=ends)
    return charts.panel(layers, _time(s, check), up)


def _percentile(rows: pd.DataFrame, middle: bool, floor: float = 0.0) -> list[Spec]:
    """The band, the observed line and the rings. What lies under the floor of a log scale is drawn on it."""
    x, outside = rows["time"].to_numpy(), rows["outside"].to_numpy()
    y, lower, upper = (np.maximum(rows[name].to_numpy(), floor) for name in ("observed", "lower", "upper"))
    band = {"type": "area", "color": RED if middle else BLUE, "opacity": 0.22}
    if len(rows) == 1:  # one bin has no width
        band |= {"type": "rule", "strokeWidth": 24}
    observed = line(INK, 1.8 if middle else 1.3, dashed=not middle) | ({"point": {"color": INK}} if len(x) == 1 else {})
    ring = {"type": "point", "size": 60, "color": RED, "strokeWidth": 1.6, "opacity": 1}
    return [layer(band, x=x, y=lower, y2=upper), layer(observed, x=x, y=y), layer(ring, x=x[outside], y=y[outside])]
