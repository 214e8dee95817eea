"""What the benchmarks share: the paper's spaces, options, timed processes and Markdown tables."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import click

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
MFLC = Path(sys.executable).with_name("mflc")

# The oral spaces of the paper on automatic model development
STRUCTURES = (
    "ROUTE(ORAL); ABSORPTION([FO, ZO, SEQ-ZO-FO]); LAGTIME([OFF, ON]); TRANSITS([0, 1, 3, 10], DEPOT); "
    "PERIPHERALS(0..1)"
)
DEVELOPMENT = (
    f"{STRUCTURES}; IIV?(@PK, EXP); COVARIANCE?(IIV, @IIV); ERROR([PROP, COMBINED, POWER]); ERROR?([IIV, TIME_VARYING])"
)
LARGE_SPACE = (  # 336 structures, or 840 candidates with replicates
    "ABSORPTION([FO, ZO, SEQ-ZO-FO]); LAGTIME([OFF, ON]); TRANSITS([0, 1, 2, 3, 4, 5, 6, 8, 10], *); "
    "PERIPHERALS(0..3); ELIMINATION([FO, MM, ZO, MIX-FO-MM])"
)

FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
reference_option = click.option(
    "--reference", type=FOLDER, envvar="MFLC_REFERENCE_DIR", required=True, help="Holds datasets/ and nonmem/."
)
nlmixr2_option = click.option("--nlmixr2", type=FOLDER, help="An environment with bin/Rscript and nlmixr2.")
timings_option = click.option(
    "--timings", type=click.Path(dir_okay=False, path_type=Path), help="JSON that keeps nlmixr2's results for reuse."
)
pharmpy_option = click.option("--pharmpy", type=FOLDER, help="An environment with bin/python and pharmpy-core.")


def dataset(reference: Path, name: str) -> Path:
    return reference / "datasets" / f"{name}.csv"


def with_values(spec: str, values: Mapping[str, float]) -> str:
    return spec + "".join(f"; INIT({name}, {value})" for name, value in values.items())


@dataclass(frozen=True)
class Process:
    wall: float
    cpu: float
    megabytes: float  # the peak of the largest process
    status: int
    output: str
    errors: str

    @property
    def json(self):
        return json.loads(self.output)


def timed(*command: object, cwd=None, env=None, given: str = "", cap: float = 0, check: bool = True) -> Process:
    """`env` adds to the environment, `given` is standard input, and after `cap` seconds the process is killed."""
    with tempfile.NamedTemporaryFile("r") as result:
        watched = list(map(str, [sys.executable, "-I", "-S", HERE / "watch.py", result.name, cap, *command]))
        done = subprocess.run(
            watched, cwd=cwd, env=os.environ | (env or {}), input=given, capture_output=True, text=True
        )
        if done.returncode:
            raise click.ClickException(f"{command[0]} did not start:\n{done.stderr[-2000:]}")
        process = Process(*json.load(result), done.stdout, done.stderr)
    if check and process.status:
        said = process.errors[-2000:] + process.output[-2000:]
        raise click.ClickException(f"{' '.join(map(str, command))} failed:\n{said}")
    return process


def searched(spec: str, data: Path, *options: object, **settings) -> Process:
    return timed(MFLC, "run", "-e", spec, "--data", data, "--json", *options, **settings)


def fall_in_bic(run: Process) -> float:
    return run.json["start"]["bic"] - run.json["final"]["bic"]


def rscript(home: Path, script: str, *arguments: object, **settings) -> Process:
    """On one thread. nlmixr2 compiles its models with the environment's compilers, so they are put on the PATH."""
    env = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    env["PATH"] = f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}"
    return timed(home / "bin/Rscript", HERE / script, *arguments, env=env, **settings)


def header(*titles: str) -> None:
    """Begins a Markdown table. A title that ends with a colon has its column set to the right."""
    print()
    row(*(title.removesuffix(":") for title in titles))
    print("|" + "".join("--:|" if title.endswith(":") else "---|" for title in titles))


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def table(titles: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    header(*titles)
    for cells in rows:
        row(*cells)
