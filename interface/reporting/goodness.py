"""Goodness of fit in a report: predictions and residuals. Outputs are drawn apart."""

from collections.abc import Iterator
from statistics import NormalDist

import numpy as np
import pandas as pd

from mflc.grammar.diagnostic import MflError
from mflc.reporting import charts
from mflc.reporting.charts import INK, axis, layer, line
from mflc.reporting.parts import Block, Plot, Spec, Table, Text, number
from mflc.reporting.source import Source
from mflc.runtime.arrays import Floats, Integers

_MOST_POINTS = 1500  # in a panel, shared among the outputs


def predictions(s: Source) -> Iterator[Block]:
    for output, name, title, rows in s.by_output(s.residuals[~s.residuals["BLQ"]]):
        shown, remark = _sampled(s, rows)
        observed, panels = rows["DV"].to_numpy(), []
        floor = 0.0 if s.is_discrete(output) else charts.log_floor(observed)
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


def residuals(s: Source) -> Iterator[Block]:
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
        if not kinds:
            continue
        shown, remark = _sampled(s, rows)
        against = {"TIME": s.label("Time", "TIME")}
        against |= {} if _has_one_clock(s, rows) else {"TAD": s.label("Time after dose", "TIME")}
        against["PRED"] = "Population prediction"
        panels = [_scatter(rows, shown, column, label, kind) for kind in kinds for column, label in against.items()]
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


def _scatter(rows: pd.DataFrame, shown: Integers, column: str, label: str, kind: str) -> Spec:
    """Only the far points are named, which keeps the page small."""
    x, y, mark = rows[column].to_numpy(), rows[kind].to_numpy(), charts.dots(len(shown))
    far, reach = np.abs(y[shown]) > 2.5, max(3.0, float(np.nanmax(np.abs(y))))
    tips = [f"ID {i}, time {t:g}" for i, t in rows[["ID", "TIME"]].iloc[shown[far]].itertuples(index=False)]
    layers = [
        layer(mark, x=x[shown][~far], y=y[shown][~far]),
        layer(mark, x=x[shown][far], y=y[shown][far], tip=np.array(tips, object)),
        *(charts.levels(0), charts.levels(-2, 2, dashed=True), layer(line(), None, **charts.smooth(x, y))),
    ]
    return charts.panel(layers, axis(label), axis(kind, domain=(-reach, reach)))


def _has_one_clock(s: Source, rows: pd.DataFrame) -> bool:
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


def _sampled(s: Source, rows: pd.DataFrame) -> tuple[Integers, str]:
    shown = charts.sample(len(rows), _MOST_POINTS // len(s.outputs))
    remark = f" The points are a random sample of {len(shown):,} of the {len(rows):,} observations."
    return shown, remark * (len(shown) < len(rows))
