"""What `mflc identify` found, if the run folder holds it."""

from collections.abc import Iterator

from mflc.reporting import charts
from mflc.reporting.charts import BLUE, RED, axis, layer, line
from mflc.reporting.parts import Block, Plot, Table, Text
from mflc.reporting.source import Source
from mflc.results.identification import Identification

_MOST_PROFILES = 24


def profiles(s: Source) -> Iterator[Block]:
    if not (found := s.latest(Identification)):
        return
    yield Text("Identifiability", "heading")
    yield from map(Text, found.verdict.splitlines())
    columns = {"parameter": ("Parameter", ""), "estimate": ("Estimate", ".4g")}
    columns |= {"lower": (f"{100 * found.options['level']:g}% interval from", ".3g"), "upper": ("to", ".3g")}
    caption = "Intervals from profile likelihoods. A blank is a limit that the data do not set."
    yield Table("profiles", found.table, columns | {"status": ("Status", "")}, caption)
    threshold, panels = found.records[0]["threshold"], []
    for name, curve in found.profiles.groupby("parameter", sort=False):
        x, y = (curve[column].to_numpy(float) for column in ("value", "dofv"))
        layers = [charts.levels(threshold, dashed=True), layer(line(BLUE), x=x, y=y)]
        layers.append(layer(charts.dots(1, RED), x=x[y == 0], y=0.0))
        wide = x.min() > 0 and x.max() > 30 * x.min()
        panels.append(charts.panel(layers, axis(str(name), log=wide, ticks=3), axis("Rise in OFV", ticks=3)))
    caption = "Each was held at these values while all else was refitted. Those under the dashed line fit as well."
    caption += f" These are the first {_MOST_PROFILES}." * (len(panels) > _MOST_PROFILES)
    yield Plot("profiles", "Profile likelihoods", caption, charts.figure(panels[:_MOST_PROFILES], 4, 0.6))


def warnings(s: Source) -> Iterator[Block]:
    if found := s.latest(Identification):
        if not found.identifiable:
            yield Text("The data leave some estimates open: see the profiles under Precision.", "warning", found.kind)
        yield from (Text(f"{d.message}.", "warning", found.kind) for d in found.warnings)
