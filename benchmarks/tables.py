"""The results of `python -m benchmarks`, as the Markdown tables of docs/benchmarks.md."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from benchmarks.inputs import KINDS, SIZES
from benchmarks.shared import table

STATES, WAYS = ("cold", "warm"), ("command", "api")
LIMIT = 12
RESOLUTION = {"wall": 0.002, "cpu": 0.002, "megabytes": 2}  # in a ratio, a smaller figure counts as this much


@dataclass(frozen=True)
class Measurement:
    operation: str
    kind: str
    size: str
    way: str
    state: str
    wall: float | None = None
    cpu: float | None = None
    megabytes: float | None = None
    compiled: float | None = None  # the share of CPU time in compiled code
    fault: str = ""

    def __str__(self) -> str:
        figures = f"{shown(self, 'wall')} s, CPU {shown(self, 'cpu')} s, {shown(self, 'megabytes')} MB"
        figures += f", {shown(self, 'compiled')} compiled" if self.compiled else ""
        return f"{self.operation} on {self.size} {self.kind}, {self.state} {self.way}: {self.fault or figures}"


Grid = dict[tuple[str, str], Measurement]  # by state and size


def shown(measurement: Measurement | None, field: str) -> str:
    if measurement is None or (value := getattr(measurement, field)) is None:
        return measurement.fault.split()[0].rstrip(":") if measurement and measurement.fault else "-"
    if field == "compiled":
        return f"{value:.0%}"
    return f"{value:.{0 if field == 'megabytes' else 3 if value < 0.1 else 2 if value < 10 else 1}f}"


def ratio(grid: Grid, state: str, field: str) -> float | None:
    usual, large = (getattr(grid.get((state, size)), field, None) for size in SIZES[1:])
    return None if usual is None or large is None else max(large, RESOLUTION[field]) / max(usual, RESOLUTION[field])


def cells(grid: Grid, way: str) -> Iterator[str]:
    columns = [("cold", "wall"), ("warm", "wall"), ("warm", "cpu"), ("warm", "megabytes")]
    for state, field in columns + [("warm", "compiled")] * (way == "api"):
        yield ", ".join(shown(grid.get((state, size)), field) for size in SIZES)
    ratios = (ratio(grid, "warm", field) for field in RESOLUTION)
    yield ", ".join("-" if x is None else f"**{x:.1f}**" if x > LIMIT else f"{x:.1f}" for x in ratios)


def show(first: dict | None, builds: list[dict], measurements: list[Measurement]) -> list[str]:
    """Prints the tables, and gives what failed or grew too fast."""
    if first:
        figures = f"{first['wall']:.1f}", f"{first['cpu']:.1f}", f"{first['megabytes']:.0f}"
        table(["First run", "Wall (s):", "CPU (s):", "Peak MB:"], [["The demo, with an empty cache", *figures]])
    if builds:
        table(["Compiled for", "Kernel", "Machine code (kB):", "Wall (s):"], map(build_row, grouped(builds)))
    flags = [str(measurement) for measurement in measurements if measurement.fault]
    for way in WAYS:
        grids: dict[tuple[str, str], Grid] = {}
        for one in (one for one in measurements if one.way == way):
            grids.setdefault((one.operation, one.kind), {})[one.state, one.size] = one
        titles = ["Command", "Peak MB:"] if way == "command" else ["API call", "Added MB:", "In compiled code:"]
        titles[1:1] = "Input", "Cold wall (s):", "Warm wall (s):", "Warm CPU (s):"
        rows = [[name, described(kind), *cells(grid, way)] for (name, kind), grid in grids.items()]
        if rows:
            table([*titles, "Ten times: wall, CPU, MB:"], rows)
        for (name, kind), grid in grids.items():
            for state, field in ((state, field) for state in STATES for field in RESOLUTION):
                if (times := ratio(grid, state, field) or 0) > LIMIT:
                    flags.append(f"{name} on {kind}, {state} {way}: {times:.1f} times the {field}")
    if measurements:
        print("\nA cell has the small, the usual and the ten-times input.")
    print(*(f"\n- {flag}" for flag in flags), sep="", end="\n" * bool(flags))
    return flags


def described(kind: str) -> str:
    return f"{kind}: {', '.join(str(KINDS[kind].count(size)) for size in SIZES)} {KINDS[kind].counted}"


def grouped(builds: list[dict]) -> Iterator[list[dict]]:
    return (list(group) for _, group in groupby(builds, lambda build: (build["model"], build["kind"])))


def build_row(group: list[dict]) -> list[str]:
    sizes = ", ".join(f"{build['bytes'] / 1000:.1f}" for build in group if build["bytes"])
    return [group[0]["model"], group[0]["kind"], sizes, ", ".join(f"{build['wall']:.3f}" for build in group)]
