"""Times each command and its API call on a small, a usual and a ten-times input, cold and warm. Needs an idle Linux.

\b
first-run  the demo with an empty cache, as after installing
cold       a new process, whose cache holds what all models share (driver, sampler, Vega) but no kernel
warm       the same command again, or the same call again in that process
kernels    the compile time of each kernel

A command's memory is its process's peak, and a call's is what it adds to that. The exit status is 1 if something fails,
is stopped, or takes over 12 times the time or memory on the ten-times input.
"""

import contextlib
import json
import os
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import click

import mflc
from benchmarks import inputs, probe, tables
from benchmarks.inputs import KINDS, SIZES
from benchmarks.operations import DATA, MODEL, OPERATIONS, SEARCH, TRUTH
from benchmarks.shared import MFLC, ROOT, Process, timed
from benchmarks.tables import STATES, WAYS, Measurement
from mflc.cli import main as commands

SHARED_CACHE = ROOT / "build/benchmark-cache"  # kept, so that a run with filters need not compile the driver


def probed(*arguments: object, cache: Path | None, **settings) -> tuple[Process, list[dict]]:
    env = using(cache) | {"PYTHONPATH": str(ROOT)}
    process = timed(sys.executable, "-m", "benchmarks.probe", *arguments, env=env, **settings)
    return process, list(map(json.loads, process.output.splitlines()))


def using(cache: Path | None) -> dict[str, str]:
    return {"MFLC_CACHE_DIR": str(cache)} if cache else {}


def copy_of(folder: Path, work: Path) -> Path:
    return shutil.copytree(folder, tempfile.mkdtemp(dir=work), dirs_exist_ok=True)


def fill_shared_cache(work: Path) -> tuple[Process, list[dict]]:
    """Runs the demo and a SAEM fit, and keeps what all models share. Gives the demo and the programs built."""
    demo, built = probed(
        "command", "run", ROOT / "examples/theophylline.mfl", "--out", work / "demo", cache=SHARED_CACHE
    )
    spec, data = "ROUTE(ORAL); ERROR(ADD); ESTIMATION(SAEM)", ROOT / "examples/theophylline.csv"
    _, later = probed("command", "fit", "-e", spec, "--data", data, cache=SHARED_CACHE)
    for entry in filter(probe.is_of_a_model, list(SHARED_CACHE.glob("*.kernel"))):
        entry.unlink()
    builds = [*({"model": "The driver"} | b for b in built), *({"model": "The sampler"} | b for b in later)]
    return demo, [build for build in builds if build["kind"] == "Program"]


def time_kernels(work: Path, seed: int) -> list[dict]:
    for kind in {kind for _, kind in probe.MODELS.values()}:
        inputs.study(kind, KINDS[kind].small, seed).to_csv(work / f"{kind}.csv", index=False)
    return probed("kernels", cache=copy_of(SHARED_CACHE, work), cwd=work)[1]


def write_input(name: str, kind: str, size: str, seed: int) -> None:
    count = KINDS[kind].count(size)
    MODEL.write_text(spec := KINDS[kind].spec(count))
    if KINDS[kind].records:
        TRUTH.write_text(inputs.truth(spec, seed))
        inputs.study(kind, count, seed).to_csv(DATA, index=False, float_format="%.7g", na_rep=".")
    if OPERATIONS[name].arguments.startswith("run "):
        mflc.run(SEARCH, DATA, out="run", report=False)


def fault_of(process: Process, cap: float) -> dict:
    return {"fault": f"stopped after {cap:g} s" if process.wall >= cap else f"failed: {process.errors.strip()[-300:]}"}


def time_command(name: str, work: Path, cache: Path | None, cap: float) -> Iterator[dict]:
    """Twice, unless the first run shows that the command keeps nothing in the cache."""
    operation, entries = OPERATIONS[name], cache and os.listdir(cache)
    command = MFLC, name.split("-")[0], *shlex.split(operation.arguments)
    for state in STATES:
        if state == "cold" or not cache or os.listdir(cache) != entries:
            settings = {"cwd": copy_of(Path.cwd(), work), "env": using(cache), "given": operation.given()}
            process = timed(*command, cap=cap, check=False, **settings)
        if process.status:
            yield from [fault_of(process, cap)] * 2
            return
        yield {"wall": process.wall, "cpu": process.cpu, "megabytes": process.megabytes}


def time_call(name: str, work: Path, cache: Path | None, cap: float) -> Iterator[dict]:
    if OPERATIONS[name].call:
        folders = [copy_of(Path.cwd(), work) for _ in STATES]
        process, results = probed("call", name, *folders, cache=cache, cap=len(STATES) * cap, check=False)
        yield from results + [fault_of(process, len(STATES) * cap)] * 2


def measure(name: str, kind: str, size: str, ways, states, seed: int, cap: float) -> Iterator[Measurement]:
    """Without a cold measurement the user's cache serves, and the first run only warms it."""
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(tempfile.mkdtemp(dir=work)):
        write_input(name, kind, size, seed)
        for way in ways:
            cache = copy_of(SHARED_CACHE, Path(work)) if "cold" in states else None
            results = (time_command if way == "command" else time_call)(name, Path(work), cache, cap)
            for state, figures in zip(STATES, results, strict=False):
                if state in states:
                    yield Measurement(name, kind, size, way, state, **figures)


def some_of(option: str, choices):
    plural = {"type": click.Choice(list(choices)), "multiple": True, "default": list(choices)}
    return click.option(f"--{option}", f"{option}s", help="May be repeated.", **plural)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(["first-run", "kernels", *OPERATIONS]))
@some_of("kind", KINDS)
@some_of("size", SIZES)
@some_of("state", STATES)
@some_of("way", WAYS)
@click.option("--seed", default=1, show_default=True, help="Of the simulated studies.")
@click.option("--cap", default=30.0, show_default=True, help="Seconds after which a measurement is stopped.")
@click.option("--json", "path", type=click.Path(dir_okay=False, path_type=Path), help="Write every figure here.")
def main(names, kinds, sizes, states, ways, seed: int, cap: float, path: Path | None) -> None:
    if missing := set(commands.list_commands(click.Context(commands))) - OPERATIONS.keys():
        raise click.ClickException(f"benchmarks/operations.py has no entry for {', '.join(sorted(missing))}")
    if not names:
        names = [*OPERATIONS, *["first-run", "kernels"] * ("cold" in states and len(kinds) == len(KINDS))]
    chosen = [(name, kind) for name, one in OPERATIONS.items() for kind in one.kinds if name in names and kind in kinds]
    began, first, builds, measurements = time.perf_counter(), None, [], []
    with tempfile.TemporaryDirectory() as work:
        if "first-run" in names:
            shutil.rmtree(SHARED_CACHE, ignore_errors=True)
        if "cold" in states or {"first-run", "kernels"} & set(names):
            demo, builds = fill_shared_cache(Path(work))
            if "first-run" in names:
                first = {"wall": demo.wall, "cpu": demo.cpu, "megabytes": demo.megabytes}
        if "cold" in states:  # for simulating the studies
            os.environ.update(using(copy_of(SHARED_CACHE, Path(work))))
        if "kernels" in names:
            builds += time_kernels(Path(work), seed)
        for (name, kind), size in product(chosen, sizes):
            for measurement in measure(name, kind, size, ways, states, seed, cap):
                click.echo(measurement, err=True)
                measurements.append(measurement)
    flags = tables.show(first, builds, measurements)
    print(f"\nSeed {seed}. The run took {time.perf_counter() - began:.0f} s.")
    if path:
        figures = {"seed": seed, "first_run": first, "builds": builds, "measurements": list(map(vars, measurements))}
        path.write_text(json.dumps(figures | {"flags": flags}, indent=1))
    sys.exit(bool(flags))


if __name__ == "__main__":
    main()
