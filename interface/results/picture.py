"""A search tree as SVG: a column for each layer, and a line from each parent."""

from collections import Counter
from collections.abc import Iterator, Mapping
from html import escape
from statistics import fmean

from mflc.compiler.candidates import Plan, describe
from mflc.compiler.model import Structure

_MARGIN, _GAP, _ROW, _BOX, _LETTER = 20, 70, 32, 24, 7.3  # in pixels; a letter of the 12 px monospace font


def search_tree(plan: Plan, title: str, marks: Mapping[Structure, tuple[str, str]] | None = None) -> str:
    """`marks` gives each structure a label of two lines and a colour, in place of its number."""
    row, box, gap, head = (_ROW + 12, _BOX + 14, _GAP - 30, 0) if marks else (_ROW, _BOX, _GAP, 40)
    rows = max(map(len, plan.layers), default=1)
    columns, middle = _arranged(plan, head + 32 + box / 2 + (rows - 1) * row / 2, row)

    numbers = {plan.base: 0} | {c.structure: number for number, c in enumerate(plan, 1)}
    boxes, sides, left = [], dict[Structure, tuple[float, float]](), float(_MARGIN)
    for index, column in enumerate(columns):
        labels = {s: f"{numbers[s]}: {describe(s)}" + f" (x{n})" * (n > 1) for s, n in column}
        labels = {s: marks[s][0] for s in labels} if marks else labels
        width = max(len(line) for label in labels.values() for line in label.splitlines()) * _LETTER + 16
        boxes.append(_text(left, head + 18, f"Layer {index}" if index else "Base", bold=True))
        for structure, label in labels.items():
            y, fill = middle[structure], marks[structure][1] if marks else "#eef3f8" if index else "#ffe9b8"
            texts = enumerate(label.splitlines())
            boxes.append(
                f'<rect x="{left:.0f}" y="{y - box / 2:.0f}" width="{width:.0f}" height="{box}" rx="5" '
                f'fill="{fill}" stroke="#51657a"><title>{escape(str(structure))}</title></rect>'
                + "".join(_text(left + 8, y - box / 2 + 16 + 14 * k, line) for k, line in texts)
            )
            sides[structure] = left, left + width
        left += width + gap

    reasons = sorted(Counter(excluded.reason for excluded in plan.excluded).items())
    notes, top = [f"Excluded {n}: {reason}" for reason, n in reasons], head + 42 + box / 2 + rows * row
    width = max(left - gap, _MARGIN + max(map(len, (title, *notes))) * _LETTER) + _MARGIN
    height = top + 18 * len(notes)
    return "\n".join(
        (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
            f'viewBox="0 0 {width:.0f} {height:.0f}" font-family="monospace" font-size="12">',
            '<rect width="100%" height="100%" fill="white"/>',
            _text(_MARGIN, 28, title, bold=True),
            '<g fill="none" stroke="#8fa1b3">',
            *_edges(plan, sides, middle),
            "</g>",
            *boxes,
            *(_text(_MARGIN, top + 18 * i, note) for i, note in enumerate(notes)),
            "</svg>\n",
        )
    )


def _arranged(
    plan: Plan, centre: float, row: float
) -> tuple[list[list[tuple[Structure, int]]], dict[Structure, float]]:
    """Each layer's structures and replicates, and each one's height. In their parents' order, few lines cross."""
    columns, middle = [[(plan.base, 1)]], {plan.base: centre}
    for layer in plan.layers:
        ordered = sorted(layer, key=lambda c: fmean(middle[parent] for parent in c.parents))
        middle |= {c.structure: centre + (i - (len(layer) - 1) / 2) * row for i, c in enumerate(ordered)}
        columns.append([(c.structure, c.replicates) for c in ordered])
    return columns, middle


def _edges(
    plan: Plan, sides: Mapping[Structure, tuple[float, float]], middle: Mapping[Structure, float]
) -> Iterator[str]:
    for candidate in plan:
        x2, y2 = sides[candidate.structure][0], middle[candidate.structure]
        for x1, y1 in ((sides[parent][1], middle[parent]) for parent in candidate.parents):
            bend = (x1 + x2) / 2
            yield f'<path d="M{x1:.0f} {y1:.0f}C{bend:.0f} {y1:.0f} {bend:.0f} {y2:.0f} {x2:.0f} {y2:.0f}"/>'


def _text(x: float, y: float, text: str, bold: bool = False) -> str:
    weight = ' font-weight="bold"' * bold
    return f'<text x="{x:.0f}" y="{y:.0f}"{weight}>{escape(text)}</text>'
