"""A system's compartments, flows and inputs as an SVG picture."""

import textwrap
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby, pairwise

from mflc.compiler.export.layout import Node, arrange
from mflc.compiler.export.outline import Outline
from mflc.compiler.export.textbook import textbook_of
from mflc.compiler.export.typesetting import plain
from mflc.compiler.graph import Graph
from mflc.compiler.system import System

_CHARACTER, _LINE, _MARGIN = 7.3, 15, 16  # of 12 px monospace
_LONGEST_CHAIN = 4  # of compartments that empty alike; a longer one shows its ends
_INK, _DOSE, _OBSERVED = "#28323c", "#1f6f43", "#d8e8f8"

Link = tuple[str | None, str, str | None]  # source, label, target


def diagram(outline: Outline) -> str:
    system, book = outline.system, textbook_of(outline)
    links, captions = _shortened(system, list(_links(Graph(book.system))))
    boxes = {name: _sized(_lines(caption), 14) for name, caption in captions.items()}
    for box in boxes.values():
        box.left = box.right = max(box.left, 48)
    texts = {boxes[name]: _lines(caption) for name, caption in captions.items()}
    edges, labels, doses = [], {}, {}

    def connect(source: Node, text: str, target: Node) -> None:
        size = _sized(_lines(text), 0)
        label = Node(0, 2 * size.right + 6, size.height)
        labels[label] = _lines(text)
        edges.append((source, label, target))

    for k, entry in enumerate(system.inputs, 1):
        title = [f"dose u{k}" + f" (CMT {entry.cmt})" * (entry.cmt is not None)]
        doses[dose := _sized(title, 3)] = title
        options = (f"{option} {formula}" for option, formula in entry.formulas().items())
        connect(dose, "\n".join(options), boxes[entry.compartment])
    for source, text, target in links:
        connect(boxes[source] if source else Node(), text, boxes[target] if target else Node())
    nodes = list(dict.fromkeys([*(n for a, _, b in edges for n in (a, b)), *boxes.values()]))
    ways = arrange(nodes, edges)

    shapes = [_arrow(way, _DOSE if way[0] in doses else _INK) for way in ways]
    for name, box in boxes.items():
        fill = _OBSERVED if name in system.prediction.names() else "#ffffff"
        shapes.append(
            f'<rect x="{box.x - box.left:.1f}" y="{box.y - box.height / 2:.1f}" width="{2 * box.left:.1f}" '
            f'height="{box.height:.1f}" rx="8" fill="{fill}" stroke="{_INK}" stroke-width="1.4"'
            + ' stroke-dasharray="5 4"' * (captions[name] != name)
            + "/>"
        )
    shapes += [_text(lines, n.x, n.y, 'text-anchor="middle" font-weight="bold"') for n, lines in texts.items()]
    shapes += [_text(lines, n.x, n.y, f'text-anchor="middle" fill="{_DOSE}"') for n, lines in doses.items()]
    shapes += [_text(lines, n.x + 6, n.y, 'text-anchor="start"') for n, lines in labels.items()]

    placed = [*nodes, *(n for way in ways for n in way)] or [Node()]
    left, right = min(n.x - n.left for n in placed), max(n.x + n.right for n in placed)
    legend = {**book.quantities, **{f"prediction {name}": f for name, f in book.predictions.items()}}
    footer = _lines("\n".join(f"{name} = {formula}" for name, formula in legend.items()), 70)
    size, bottom = _sized(footer, 0), max(n.y + n.height / 2 for n in placed) + _MARGIN
    shapes.append(_text(footer, left, bottom + size.height / 2, 'text-anchor="start"'))
    width, height = max(right - left, 2 * size.right) + 2 * _MARGIN, bottom + size.height + 2 * _MARGIN
    frame = f'width="{width:.0f}" height="{height:.0f}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {frame} viewBox="0 0 {width:.0f} {height:.0f}" role="img" '
        f'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="12" fill="{_INK}">\n'
        f'<title>Compartment diagram</title>\n<rect {frame} fill="#ffffff"/>\n'
        f'<g transform="translate({_MARGIN - left:.1f} {_MARGIN})">\n' + "\n".join(shapes) + "\n</g>\n</svg>\n"
    )


def _links(graph: Graph) -> Iterator[Link]:
    """A first-order flow is labelled with its rate constant, and any other with its rate."""
    for source, target in graph.flows:
        constant = graph.rate_constant(source, target)
        written = " + ".join(str(f.rate) for f in graph.system.flows if (f.source, f.target) == (source, target))
        if source != target:
            yield source, f"rate {written}" if constant is None else plain(constant), target


def _shortened(system: System, links: list[Link]) -> tuple[list[Link], dict[str, str]]:
    """The links and each box's caption, with one box for the middle of a long chain."""
    captions = {c.name: c.name for c in system.compartments}
    notable = {*(i.compartment for i in system.inputs), *system.prediction.names()}

    def passage(pair: tuple[str, str]) -> str | None:
        name, following = pair
        into, out = ([link for link in links if link[end] == name] for end in (2, 0))
        plain = len(into) == len(out) == 1 and name not in notable and out[0][1:] == (into[0][1], following)
        return into[0][1] if plain else None

    runs = [[name for name, _ in run] for label, run in groupby(pairwise(captions), passage) if label]
    for first, *rest, _ in (run for run in runs if len(run) >= _LONGEST_CHAIN):
        captions[first] = f"{first} … {rest[-1]}"
        links = [(first if a == rest[-1] else a, text, b) for a, text, b in links if b not in rest]
        captions = {name: caption for name, caption in captions.items() if name not in rest}
    return links, captions


def _lines(text: str, width: int = 36) -> list[str]:
    """XML cannot hold control characters, even escaped."""
    shown = "".join(c if c.isprintable() or c == "\n" else " " for c in text)
    return [line for part in shown.splitlines() for line in textwrap.wrap(part, width, subsequent_indent="\xa0" * 2)]


def _sized(lines: Sequence[str], padding: float) -> Node:
    half = _CHARACTER * max(map(len, lines), default=0) / 2 + padding
    return Node(half, half, _LINE * len(lines) + 1.6 * padding)


def _text(lines: Sequence[str], x: float, y: float, style: str) -> str:
    top = y + 4 - _LINE * (len(lines) - 1) / 2
    return "".join(
        f'<text x="{x:.1f}" y="{top + k * _LINE:.1f}" {style}>{escape(line)}</text>' for k, line in enumerate(lines)
    )


def _port(node: Node, toward: Node) -> tuple[float, float]:
    """Edges on one side of a box are spread along it, in the order of where they lead."""
    side = sorted(node.below if toward.y > node.y else node.above, key=lambda other: other.x)
    x = node.x + 1.7 * node.left * ((side.index(toward) + 0.5) / len(side) - 0.5)
    return x, node.y + node.height / 2 * (1 if toward.y > node.y else -1)


def _arrow(way: Sequence[Node], colour: str) -> str:
    down = 1 if way[-1].y > way[0].y else -1
    tip_x, tip_y = _port(way[-1], way[-2])
    passed = ((n.x, n.y + down * side * n.height / 2) for n in way[1:-1] for side in (-1, 1))
    points = [_port(way[0], way[1]), *passed, (tip_x, tip_y - 8 * down)]
    curves = (
        f"C{x0:.1f} {(y0 + y1) / 2:.1f} {x1:.1f} {(y0 + y1) / 2:.1f} {x1:.1f} {y1:.1f}"
        for (x0, y0), (x1, y1) in pairwise(points)
    )
    return (
        f'<path d="M{points[0][0]:.1f} {points[0][1]:.1f}{"".join(curves)}" fill="none" stroke="{colour}" '
        f'stroke-width="1.3"/><path d="M{tip_x:.1f} {tip_y:.1f}l-4 {-9 * down}h8z" fill="{colour}"/>'
    )
