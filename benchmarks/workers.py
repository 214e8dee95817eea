"""Prints the figures of docs/runs.md: what a second core gains, and what the run folder costs.

The exit status is 1 if the results differ, or if two cores are less than 1.7 times as fast as one on the long search.
"""

import sys
import tempfile
import time
from statistics import median

import click

import mflc
from benchmarks.shared import DEVELOPMENT, STRUCTURES, dataset, reference_option, searched


def structures(reference, spec=STRUCTURES, least=1.0):
    one, two = (searched(spec, dataset(reference, "moxonidine"), "--workers", count) for count in (1, 2))
    same, gain = one.output == two.output, one.wall / two.wall
    print(f"moxonidine on 1 worker: {one.wall:.1f} s; on 2: {two.wall:.1f} s ({two.cpu:.1f} s of CPU)")
    print(f"{gain:.2f} times as fast, with {'the same' if same else 'another'} result")
    return same and gain >= least


def whole(reference):
    mflc.run(DEVELOPMENT, dataset(reference, "moxonidine"))  # fills the cache
    return structures(reference, DEVELOPMENT, 1.7)


def folder(reference):
    data = dataset(reference, "warfarin_pk")
    times = {"without a folder": [], "with one": [], "repeated": [], "load": []}
    for _ in range(5):
        with tempfile.TemporaryDirectory() as out:
            runs = [searched(STRUCTURES, data, *options) for options in ((), ("--out", out), ("--out", out))]
            began = time.perf_counter()
            mflc.load(out)
            walls = [*(run.wall for run in runs), time.perf_counter() - began]
            for seconds, wall in zip(times.values(), walls, strict=True):
                seconds.append(wall)
    for name, seconds in times.items():
        print(f"warfarin, {name}: {median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")
    return len({run.output for run in runs}) == 1


@click.command(help=__doc__)
@reference_option
@click.argument("parts", type=click.Choice(["structures", "whole", "folder"]), nargs=-1)
def main(reference, parts):
    mflc.run(STRUCTURES, dataset(reference, "warfarin_pk"))  # fills the cache
    met = [part(reference) for part in (structures, whole, folder) if part.__name__ in parts or not parts]
    sys.exit(int(not all(met)))


if __name__ == "__main__":
    main()
