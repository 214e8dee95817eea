"""Panels in Vega-Lite. Fields are always x, y and the like, so a user's text is only ever a value or a title."""

from collections.abc import Sequence
from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mflc.reporting.parts import Spec
from mflc.runtime.arrays import Floats, Integers

INK, GREY, BLUE, RED, PALE = "#28323c", "#7b8794", "#2166ac", "#c8431f", "#a9c7e4"
PALETTE = [BLUE, RED, "#1b8a5a", "#8e5aa8", "#b8860b", "#17919e", "#c2558f", GREY]
BARS = {"type": "rect", "color": PALE, "stroke": "white", "strokeWidth": 0.5}
_WIDTH, _SEED, _MOST_SMOOTHED = 960, 1, 5000
_CONFIG = {
    "aria": False,  # its descriptions would paste titles into expressions
    "font": "Helvetica, Arial, Liberation Sans, sans-serif",
    "view": {"stroke": "#c9d1d9"},
    "axis": {
        **{"gridColor": "#edf0f3", "domain": False, "tickColor": "#c9d1d9", "tickSize": 4, "labelColor": "#4a5561"},
        **{"labelFontSize": 11, "titleFontSize": 12, "titleFontWeight": "normal", "titleColor": INK, "titleLimit": 260},
    },
    "title": {"fontSize": 12, "color": INK, "anchor": "start", "frame": "group", "offset": 5, "limit": 420},
    "legend": {"orient": "top", "title": None, "labelFontSize": 12, "labelLimit": 300, "symbolStrokeWidth": 2},
    "header": {"labelFontSize": 11, "labelColor": INK, "labelFontWeight": "bold", "labelPadding": 3, "labelLimit": 150},
    "range": {"category": PALETTE},
}


def figure(panels: Sequence[Spec], columns: int, aspect: float = 0.8) -> Spec:
    """Panels in rows that fill the page's width."""
    width = _WIDTH // columns - 64
    sized = [{"width": width, "height": round(width * aspect)} | panel for panel in panels]
    return whole({"concat": sized, "columns": columns, "spacing": 18})


def whole(spec: Spec) -> Spec:
    return {"$schema": "https://vega.github.io/schema/vega-lite/v6.json", "config": _CONFIG} | spec


def panel(layers: Sequence[Spec], x: Spec, y: Spec, title: str = "") -> Spec:
    """`x` and `y` come from `axis`. A layer has each of them that its data have."""
    placed = []
    for own in (own for own in layers if own["data"]["values"]):
        shared = {name: {"field": name} | a for name, a in (("x", x), ("y", y)) if name in own["data"]["values"][0]}
        placed.append(own | {"encoding": shared | own["encoding"]})
    return {"layer": placed} | ({"title": title} if title else {})


def axis(title: str | None, *, log: bool = False, domain: Sequence[float] | None = None, ticks: int = 5) -> Spec:
    scale: Spec = {"type": "log", "nice": False} if log else {"zero": False, "nice": False}
    scale |= {"padding": 6} | ({"domain": [float(x) for x in domain]} if domain is not None else {})
    marks: Spec = {"tickCount": ticks, "format": ".7~g", "labelOverlap": True, "labelFlush": False}
    if log and domain is not None:
        decades = np.arange(np.floor(np.log10(domain[0])), np.ceil(np.log10(domain[1])) + 1)
        steps = (1,) if domain[1] > 300 * domain[0] else (1, 3) if domain[1] > 20 * domain[0] else (1, 2, 3, 5, 7)
        values = [float(f"{k}e{power:.0f}") for power in decades for k in steps]
        marks = {"values": values, "labelExpr": "format(datum.value, '~g')", "labelOverlap": True}
    return {"type": "quantitative", "title": title, "scale": scale, "axis": marks}


def labels(title: str | None, order: Sequence[str], angle: int = 0) -> Spec:
    marks = {"labelAngle": angle, "labelLimit": 150, "labelOverlap": False}
    return {"type": "nominal", "title": title, "scale": {"domain": list(order)}, "axis": marks}


def layer(mark: Spec, encoding: Spec | None = None, **columns: ArrayLike) -> Spec:
    """The columns x2 and y2 are the far ends, and `tip` is shown under the pointer."""
    ends = {name: {"field": name} for name in ("x2", "y2") if name in columns}
    tip = {"tooltip": {"field": "tip", "type": "nominal"}} if "tip" in columns else {}
    return {"data": data(**columns), "mark": mark, "encoding": ends | tip | (encoding or {})}


def data(**columns: ArrayLike) -> Spec:
    """Six digits are more than a plot can show. A row with a number that is not finite is left out."""
    arrays = np.broadcast_arrays(*map(np.atleast_1d, columns.values()))
    known = np.logical_and.reduce([np.ones(len(arrays[0]), bool), *(np.isfinite(a) for a in arrays if _is_real(a))])
    plain = ([float(f"{x:.6g}") for x in a[known].tolist()] if _is_real(a) else a[known].tolist() for a in arrays)
    return {"values": [dict(zip(columns, row, strict=True)) for row in zip(*plain, strict=True)]}


def _is_real(values: Any) -> bool:
    return bool(values.dtype.kind == "f")


def dots(count: int, colour: str = BLUE) -> Spec:
    size, opacity = (26, 0.65) if count < 100 else (18, 0.5) if count < 500 else (12, 0.35)
    return {"type": "circle", "size": size, "opacity": opacity, "color": colour, "clip": True}


def line(colour: str = RED, width: float = 1.8, dashed: bool = False, kind: str = "line") -> Spec:
    return {"type": kind, "color": colour, "strokeWidth": width, "clip": True, "strokeDash": [5, 3] if dashed else []}


def levels(*values: float, dashed: bool = False) -> Spec:
    return layer(line(GREY if dashed else INK, 1, dashed, "rule"), y=np.array(values, float))


def sample(count: int, most: int) -> Integers:
    """The positions of at most so many, the same at every call."""
    return np.sort(np.random.default_rng(_SEED).permutation(count)[:most])


def extent(*arrays: ArrayLike) -> tuple[float, float]:
    values = np.concatenate([np.ravel(a) for a in arrays]).astype(float)
    values = values[np.isfinite(values)]
    return (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)


def log_floor(observed: Floats) -> float:
    """The least value that a log scale shows, or 0 if such a scale is of no use."""
    positive = observed[observed > 0]
    useful = len(positive) > 0.8 * len(observed) and positive.max() > 10 * positive.min()
    return float(positive.min() / 3) if useful else 0.0


def smooth(x: Floats, y: Floats, span: float = 0.67) -> dict[str, Floats]:
    """Loess: at each of some points, a line through the nearest share of the data with tricube weights."""
    known = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    known = known[sample(len(known), _MOST_SMOOTHED)]
    x, y = x[known], y[known]
    if len(x) < 10 or len(np.unique(x)) < 4:
        return {"x": x[:0], "y": y[:0]}
    grid = np.unique(np.quantile(x, np.linspace(0, 1, 31), method="nearest"))
    apart = x - grid[:, None]
    reach = np.partition(np.abs(apart), int(span * len(x)), axis=1)[:, int(span * len(x))]
    near = np.abs(apart) / np.maximum(1.001 * reach, 1e-9 * np.ptp(x))[:, None]
    weights = np.maximum(1 - near * near * near, 0)
    weights *= weights * weights
    weights /= weights.sum(axis=1, keepdims=True)
    shift, level = (weights * apart).sum(axis=1), weights @ y
    centred = apart - shift[:, None]
    slope = (weights * centred) @ y / np.maximum((weights * centred * centred).sum(axis=1), 1e-12 * np.ptp(x) ** 2)
    return {"x": grid, "y": level - slope * shift}


def histogram(values: Floats, spread: float, name: str, title: str = "") -> Spec:
    """With the density of a normal distribution about zero."""
    reach = max(float(np.abs(values).max()), 3 * spread) or 1.0
    bins = int(np.clip(2 * np.sqrt(len(values)), 9, 41)) | 1
    density, edges = np.histogram(values, bins, (-reach, reach), density=True)
    layers = [layer(BARS, x=edges[:-1], x2=edges[1:], y=density, y2=0)]
    if spread > 0 and isfinite(spread):
        z = np.linspace(-reach, reach, 61) / spread
        layers.append(layer(line(INK, 1.3), x=z * spread, y=np.exp(-z * z / 2) / spread / np.sqrt(2 * np.pi)))
    return panel(layers, axis(name), axis("Density", ticks=4), title)
