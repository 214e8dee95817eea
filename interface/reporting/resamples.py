"""How sure the choice and the estimates are: BIC weights, and whatever resampling the run folder holds."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from mflc.compiler.summary import features_of
from mflc.reporting import charts
from mflc.reporting.charts import BLUE, GREY, INK, RED, axis, layer, line
from mflc.reporting.parts import Block, Plot, Spec, Table, Text
from mflc.reporting.source import Source
from mflc.results.certainty import share
from mflc.results.resampling import INFLUENTIAL, Bootstrap, Influence, Stability
from mflc.results.wording import listed

_MOST_FEATURES, _MOST_ROWS, _MOST_HISTOGRAMS, _MOST_POINTS = 24, 10, 24, 1000
_CHOSEN, _OTHER = "In the chosen model", "Not in it"


def weights(s: Source) -> Iterator[Block]:
    if not (s.run and len((certainty := s.run.certainty).weights) > 1 and certainty.weight is not None):
        return
    yield Text(
        f"The {'chosen' if s.run.complete else 'leading'} model has {share(certainty.weight)} of the BIC weight of the "
        f"{len(certainty.weights):,} models with a fit. A weight is exp(−BIC/2), scaled to add up to 1: roughly the "
        "probability that a model is the best of those tried."
    )
    if ties := certainty.to_dict()["near_ties"]:
        columns = {"change": ("Near tie, by how it differs", ""), "dbic": ("ΔBIC", "+.2f")}
        columns |= {"weight": ("Weight", ".1%"), "status": ("Status", "")}
        caption = "Models less than 2 above the chosen one in BIC. The data hardly tell them apart from it."
        caption += f" These are the first {_MOST_ROWS} of {len(ties):,}." * (len(ties) > _MOST_ROWS)
        yield Table("near-ties", pd.DataFrame(ties), columns, caption, _MOST_ROWS)
    own = features_of(s.fit.model)
    rows = [(feature, feature in own, weight) for feature, weight in certainty.features.items()]
    table = pd.DataFrame(rows, columns=["feature", "chosen", "weight"])
    yield Table("feature-weights", table)
    if len(sure := table["feature"][table["weight"] > 0.99]):
        yield Text(f"Features with over 99% of the weight: {listed(sure)}.")
    if len(doubtful := table[(table["weight"] <= 0.99) & (table["chosen"] | (table["weight"] >= 0.01))]):
        caption = "The summed weight of the models that have each feature. Those under 1% are left out."
        caption += f" These are the heaviest {_MOST_FEATURES} of {len(doubtful)}." * (len(doubtful) > _MOST_FEATURES)
        spec = _bars(doubtful[:_MOST_FEATURES], "weight", "BIC weight")
        yield Plot("feature-weights", "Features that are in doubt", caption, spec)


def stability(s: Source) -> Iterator[Block]:
    if not (found := s.latest(Stability)):
        if s.run and s.run.complete and len(s.run.ranking) > 1:
            yield Text(
                "“mflc stability DIR” repeats the whole search on resampled subjects, for a firmer answer.", "note"
            )
        return
    yield Text("The search repeated on resampled subjects", "heading")
    yield Text(f"{found.summary}. The chosen model won in {found.frequency or 0:.0%} of those that ended with a model.")
    table = found.table
    yield Table("feature-frequencies", table)
    if len(table):
        caption = "How often the repeated searches chose each feature."
        caption += f" These are the commonest {_MOST_FEATURES} of {len(table)}." * (len(table) > _MOST_FEATURES)
        spec = _bars(table[:_MOST_FEATURES], "frequency", "Share of the searches")
        yield Plot("feature-frequencies", "Selection frequencies", caption, spec)
    models = found.models
    columns = {"description": ("Model", ""), "count": ("Wins", ".0f"), "frequency": ("Share", ".0%")}
    caption = f"The commonest {min(len(models), _MOST_ROWS)} of {len(models):,} winners. The run's own is shaded."
    yield Table("winners", models, columns, caption, _MOST_ROWS, marked=np.flatnonzero(models["chosen"]).tolist())


def _bars(table: pd.DataFrame, column: str, title: str) -> Spec:
    names, values = table["feature"].to_numpy(object), table[column].to_numpy(float)
    scale = {"domain": [_CHOSEN, _OTHER], "range": [BLUE, "#b4bec8"]}
    colour = {"color": {"field": "kind", "type": "nominal", "scale": scale}}
    texts = np.array([f"{x:.0%}" for x in values], object)
    layers = [
        layer({"type": "bar"}, colour, x=values, y=names, kind=np.where(table["chosen"], _CHOSEN, _OTHER)),
        layer(
            {"type": "text", "align": "left", "dx": 4, "color": INK},
            {"text": {"field": "t"}},
            x=values,
            y=names,
            t=texts,
        ),
    ]
    x, y = axis(title, domain=(0, 1)), charts.labels(None, names.tolist())
    x["scale"]["padding"], x["axis"]["format"], y["axis"]["labelLimit"] = 0, "%", 280
    return charts.whole(charts.panel(layers, x, y) | {"width": 520, "height": {"step": 19}, "view": {"stroke": None}})


def bootstrap(s: Source) -> Iterator[Block]:
    if not (found := s.latest(Bootstrap)):
        if not s.fit.evaluated:
            yield Text("“mflc bootstrap DIR” adds intervals that assume no distribution.", "note")
        return
    options, table = found.options, found.table
    columns = {"parameter": ("Parameter", ""), "estimate": ("Estimate", ".4g"), "median": ("Median", ".4g")}
    columns |= {"lower": (f"{100 * options['level']:g}% interval from", ".3g"), "upper": ("to", ".3g")}
    columns |= {"se": ("SE", ".3g"), "rse": ("RSE", ".1%"), "bias": ("Bias", ".2g"), "n": ("Samples", ",.0f")}
    strata = f", stratified by {listed(options['stratify'])}" * bool(options["stratify"])
    yield Text("Bootstrap", "heading")
    yield Table("bootstrap", table, columns, f"{found.summary}. Percentile intervals, seed {options['seed']}{strata}.")
    samples, panels = found.samples, []
    for row in table[table["n"] > 1][:_MOST_HISTOGRAMS].to_dict("records"):
        values = samples[row["parameter"]].dropna().to_numpy(float)
        ends = charts.extent(np.quantile(values, (0.002, 0.998), method="inverted_cdf"))
        counts, edges = np.histogram(values, min(30, max(5, len(values) // 8)), ends)
        layers = [
            layer(charts.BARS, x=edges[:-1], x2=edges[1:], y=counts, y2=0),
            layer(line(RED, kind="rule"), x=row["estimate"]),
            layer(line(INK, 1, True, "rule"), x=[row["lower"], row["upper"]]),
        ]
        panels.append(charts.panel(layers, axis(row["parameter"], ticks=3), axis("Samples", ticks=3)))
    caption = "The red line is the estimate, and the dashed ones bound its interval."
    caption += " The bars leave out 0.2% of the samples at each end." * (int(table["n"].max()) >= 500)
    caption += f" These are the first {_MOST_HISTOGRAMS} parameters." * (len(table) > _MOST_HISTOGRAMS)
    if panels:
        yield Plot("bootstrap", "Bootstrap distributions", caption, charts.figure(panels, 4, 0.6))


def influence(s: Source) -> Iterator[Block]:
    if not (found := s.latest(Influence)):
        if not s.fit.evaluated:
            yield Text(
                "“mflc influence DIR” adds influential and outlying subjects, by refitting without each.", "note"
            )
        return
    table = found.table
    marks = (listed(name for name in ("influential", "outlying") if row[name]) for row in table.to_dict("records"))
    table["verdict"] = list(marks)
    table = table.sort_values("verdict", key=lambda verdicts: verdicts == "", kind="stable")
    yield Text("Case deletion", "heading")
    yield Text(f"{found.summary}. Influential: {len(found.influential):,}. Outlying: {len(found.outlying):,}.")
    shown = table[:_MOST_POINTS]
    x, y = (shown[name].to_numpy(float) for name in ("rms_cwres", "dofv"))
    tips, named = ("ID " + shown["ID"].astype(str)).to_numpy(object), (shown["verdict"] != "").to_numpy()
    label = {"type": "text", "align": "right", "dx": -6, "color": RED, "limit": 90}
    layers = [
        charts.levels(INFLUENTIAL, dashed=True),
        layer(charts.dots(len(x), GREY), x=x[~named], y=y[~named], tip=tips[~named]),
        layer(charts.dots(1, RED), x=x[named], y=y[named], tip=tips[named]),
        layer(label, {"text": {"field": "tip"}}, x=x[named][:20], y=y[named][:20], tip=tips[named][:20]),
    ]
    panel = charts.panel(layers, axis("Its RMS CWRES under the others' estimates"), axis("Fall in the others' OFV"))
    caption = "Each subject was left out in turn. One above the dashed line is influential; one far right fits badly."
    caption += f" These are the {_MOST_POINTS:,} most influential." * (len(table) > _MOST_POINTS)
    yield Plot("influence", "Influence of each subject", caption, charts.figure([panel], 1, 0.3))
    columns = {"ID": ("ID", ""), "dofv": ("ΔOFV", ".2f"), "cook": ("Cook", ".2f")}
    columns |= {"covariance_ratio": ("Covariance ratio", ".2f"), "parameter": ("Moves most", "")}
    columns |= {"shift": ("By", "+.1%"), "rms_cwres": ("RMS CWRES", ".2f"), "verdict": ("", "")}
    most = min(100, max(_MOST_ROWS, int((table["verdict"] != "").sum())))
    caption = f"The first {min(most, len(table))} of {len(table):,}: those that are marked, then by influence."
    yield Table("influence", table, columns, caption, most)


def warnings(s: Source) -> Iterator[Block]:
    for found in filter(None, (s.latest(Bootstrap), s.latest(Influence), s.latest(Stability))):
        yield from (Text(f"{d.message}.", "warning", found.kind) for d in found.warnings)
    if deletions := s.latest(Influence):
        for kind, ids in (("Influential", deletions.influential), ("Outlying", deletions.outlying)):
            if ids:
                more = [f"{len(ids) - _MOST_ROWS:,} more"] * (len(ids) > _MOST_ROWS)
                yield Text(f"{kind} subjects: {listed([*ids[:_MOST_ROWS], *more])}.", "warning", "influence")
