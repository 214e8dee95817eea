"""CPU seconds to build every model graph of a large space with its SymPy ODEs, beside Pharmpy. Imports apart."""

import json
import time
from dataclasses import asdict
from pathlib import Path

import click

import mflc
from benchmarks.shared import HERE, LARGE_SPACE, ROOT, header, pharmpy_option, row, timed
from mflc.compiler.graph import Graph
from mflc.compiler.system import system_of


@click.command(help=__doc__)
@pharmpy_option
def main(pharmpy: Path | None) -> None:
    began = time.process_time()
    space = mflc.compile(LARGE_SPACE)
    equations = sum(len(Graph(system_of(model)).odes) for model in space)
    seconds = time.process_time() - began
    header(f"{len(space)} structures", "Equations:", "CPU (s):")
    row("mflc", equations, f"{seconds:.2f}")
    if pharmpy:
        # Pharmpy gets the least work that gives each structure once: one edit of one parent, and no random effects.
        moves = [(asdict(candidate.parents[0]), asdict(candidate.structure)) for candidate in space.plan]
        plan = {"base": asdict(space.plan.base), "moves": moves, "data": str(ROOT / "examples/theophylline.csv")}
        theirs = timed(pharmpy / "bin/python", HERE / "graphs_pharmpy.py", given=json.dumps(plan)).json
        row("Pharmpy", theirs["equations"], f"{theirs['seconds']:.2f}")


if __name__ == "__main__":
    main()
