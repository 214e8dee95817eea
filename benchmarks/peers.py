"""Times nlmixr2 and mflc on the same six fits, and a whole structural search. Run it on an idle Linux machine.

micromamba create -y -p DIR -c conda-forge r-nlmixr2 c-compiler cxx-compiler fortran-compiler make r-jsonlite
python benchmarks/peers.py --nlmixr2 DIR --reference FOLDER --timings nlmixr2.json
"""

import json
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import click
import pandas as pd
from rich.console import Console
from rich.table import Table

import mflc
from mflc.runtime.data.dataset import read_study

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# nlmixr2 was stopped after 375 s on case e, on a machine that took 16.4 s for the fit of case c.
STOP_E = 375 / 16.4
SEARCH = "ABSORPTION([FO, ZO, SEQ-ZO-FO]); LAGTIME([OFF, ON]); TRANSITS([0, 1, 3, 10], DEPOT); PERIPHERALS(0..1)"
SEARCH_UNITS = {"cold": 2, "warm": 0.25}
SEARCH_MEGABYTES = 1000


@dataclass(frozen=True)
class Case:
    dataset: str
    rows: str
    model: str
    values: dict[str, float]
    best: float  # the lowest OFV known
    target: int  # times faster than nlmixr2's fit

    def data(self, reference: Path) -> pd.DataFrame:
        frame = pd.read_csv(reference / "datasets" / f"{self.dataset}.csv").query(self.rows)
        return frame[["ID", "TIME", "AMT", "DV", "EVID", "MDV"]]

    def spec(self) -> str:
        return self.model + "".join(f"; INIT({name}, {value})" for name, value in self.values.items())


def _etas(variance: float, *parameters: str) -> dict[str, float]:
    return {f"IIV_{name}": variance for name in parameters}


_WARFARIN = {"POP_CL": 0.13, "POP_VC": 8, "POP_MAT": 1, "IIV_CL_IIV_VC": 0.01, "SIGMA_PROP": 0.09}
_WARFARIN |= _etas(0.1, "CL", "VC", "MAT")
_ACOP = {"POP_VC": math.exp(4.5), "POP_MAT": math.exp(-0.2), "SIGMA_PROP": 0.09} | _etas(0.15, "VC", "MAT")
_ALL, _NO_ZEROS = "MDV >= 0", "MDV == 1 or DV > 0"
CASES = {
    "a": Case(
        "theophylline",
        _ALL,
        "ROUTE(ORAL); IIV([CL, VC, MAT], EXP); ERROR(ADD)",
        {"POP_CL": 2.7, "POP_VC": 31, "POP_MAT": 1 / 1.5, "SIGMA_ADD": 0.49}
        | {"IIV_CL": 0.3, "IIV_VC": 0.1, "IIV_MAT": 0.6},
        116.80,
        100,
    ),
    "b": Case(
        "phenobarbital",
        _ALL,
        "ROUTE(IV); IIV([CL, VC], EXP)",
        {"POP_CL": 0.008, "POP_VC": 0.6, "SIGMA_PROP": 0.09} | _etas(0.1, "CL", "VC"),
        730.89,
        100,
    ),
    "c": Case("warfarin_pk_all", _NO_ZEROS, "ROUTE(ORAL)", _WARFARIN, 370.20, 1000),
    "d": Case(
        "warfarin_pk_all",
        _NO_ZEROS,
        "ROUTE(ORAL); PERIPHERALS(1); TRANSITS(3, DEPOT); ERROR(COMBINED); "
        "IIV([CL, VC, MAT, MDT], EXP); COVARIANCE(IIV, [CL, VC])",
        _WARFARIN | {"POP_QP1": 0.1, "POP_VP1": 2, "POP_MDT": 0.5, "IIV_MDT": 0.1, "SIGMA_ADD": 0.09},
        218.66,
        1000,
    ),
    "e": Case(
        "acop_oral_2cpt",
        _ALL,
        "ROUTE(ORAL); PERIPHERALS(1); IIV([CL, VC, QP1, VP1, MAT], EXP)",
        _ACOP
        | {"POP_CL": math.exp(1.6), "POP_QP1": math.exp(1.6), "POP_VP1": math.exp(4)}
        | _etas(0.15, "CL", "QP1", "VP1"),
        64206.22,
        1000,
    ),
    "f": Case(
        "acop_oral_1cpt_mm",
        "SD == 1",
        "ROUTE(ORAL); ELIMINATION(MM); PARAMETER(VMAX); PARAMETER(CLMM = VMAX / KM); IIV([VMAX, KM, VC, MAT], EXP)",
        _ACOP | {"POP_VMAX": math.exp(7), "POP_KM": math.exp(5.7)} | _etas(0.15, "VMAX", "KM"),
        19889.78,
        100,
    ),
}


def time_nlmixr2(name: str, data: pd.DataFrame, home: Path, limit: float) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(Path(folder, "data.csv"), index=False)
        script, result = Path(__file__).resolve().with_suffix(".R"), Path(folder, "result.json")
        run = subprocess.run(
            [home / "bin/Rscript", script, name, "data.csv", result, "Inf" if math.isinf(limit) else str(limit)],
            cwd=folder,
            env=os.environ | ONE_THREAD | {"PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}"},
            capture_output=True,
            text=True,
        )
        stopped = math.isfinite(limit) and -run.returncode in (signal.SIGKILL, signal.SIGXCPU)
        if (run.returncode and not stopped) or not result.exists():
            raise click.ClickException(f"nlmixr2 failed on case {name}:\n{run.stderr[-2000:]}")
        return json.loads(result.read_text())


def time_mflc(case: Case, data: pd.DataFrame, repeats: int) -> tuple[float, float, float]:
    """The OFV, the set-up and the median fit. Set-up is reading, and what the first fit takes beyond the others."""
    from mflc.runtime.fitting.estimation import estimate

    begun = time.process_time()
    model = mflc.compile(case.spec()).model()
    study = read_study(data, model.data)
    ofv = estimate(model, study).ofv
    first = time.process_time() - begun
    seconds = []
    for _ in range(repeats):
        begun = time.process_time()
        estimate(model, study)
        seconds.append(time.process_time() - begun)
    fit = statistics.median(seconds)
    return ofv, max(first - fit, 0), fit


def time_search(data: Path) -> dict[str, tuple[float, float]]:
    """Wall seconds and the largest process's peak megabytes, with an empty cache and again with that cache."""
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"MFLC_CACHE_DIR": f"{folder}/cache", "NUMBA_CACHE_DIR": f"{folder}/numba"}
        for state in SEARCH_UNITS:
            command = [
                Path(sys.executable).with_name("mflc"),
                "run",
                "-e",
                SEARCH,
                "--route",
                "ORAL",
                "--data",
                data,
                "--out",
                state,
            ]
            with open(Path(folder, "log"), "w+") as log:
                begun = time.perf_counter()
                process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
                _, status, usage = os.wait4(process.pid, 0)
                results[state] = time.perf_counter() - begun, usage.ru_maxrss / 1000
                process.returncode = os.waitstatus_to_exitcode(status)
                if process.returncode:
                    log.seek(0)
                    raise click.ClickException(f"the search failed:\n{log.read()[-2000:]}")
    return results


def _met(condition: bool) -> str:
    return "met" if condition else "MISSED"


_FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


@click.command(help=__doc__)
@click.option("--reference", type=_FOLDER, envvar="MFLC_REFERENCE_DIR", required=True, help="Holds datasets/.")
@click.option("--nlmixr2", "home", type=_FOLDER, help="The environment with bin/Rscript and nlmixr2.")
@click.option("--cases", default="abcdef", show_default=True, help="Letters. nlmixr2 always runs c, for the unit.")
@click.option("--timings", type=click.Path(path_type=Path), help="JSON in which nlmixr2's results are kept and reused.")
@click.option("--repeats", type=click.IntRange(1), default=7, show_default=True, help="Of each fit by mflc.")
@click.option("--search/--no-search", default=True, help="Also time the whole warfarin search.")
@click.option("--peer-only", is_flag=True, help="Stop after nlmixr2.")
def main(
    reference: Path, home: Path | None, cases: str, timings: Path | None, repeats: int, search: bool, peer_only: bool
) -> None:
    if set(cases) - set(CASES):
        raise click.UsageError(f"--cases takes letters from {''.join(CASES)}")
    peer = json.loads(timings.read_text()) if timings and timings.exists() else {}
    for name in (name for name in dict.fromkeys("c" + cases) if name not in peer):
        if home is None:
            raise click.UsageError(f"case {name} has no saved timing, so --nlmixr2 is needed")
        limit = STOP_E * peer["c"]["fit"] if name == "e" else math.inf
        peer[name] = time_nlmixr2(name, CASES[name].data(reference), home, limit)
        click.echo(f"nlmixr2, case {name}: {peer[name]}", err=True)
        if timings:
            timings.write_text(json.dumps(peer, indent=1))
    console, unit = Console(width=140), peer["c"]["setup"] + peer["c"]["fit"]
    console.print(f"One unit is {unit:.1f} s: the set-up and fit of case c by nlmixr2 {peer['c']['version']}.")
    console.print("Releases of nlmixr2 after 5.0.0 have an analytic gradient, which that one lacks.")
    if peer_only:
        return

    columns = ("Best OFV", "nlmixr2 OFV", "Set-up", "Fit", "mflc OFV", "Set-up", "Fit", "Ratio", "Target")
    fits = Table("Case", *columns, title="CPU seconds")
    for name in cases:
        case, theirs = CASES[name], peer[name]
        ofv, setup, fit = time_mflc(case, case.data(reference), repeats)
        ratio = theirs["fit"] / fit
        fits.add_row(
            name,
            f"{case.best:.2f}",
            "stopped" if theirs["stopped"] else f"{theirs['ofv']:.2f}",
            f"{theirs['setup']:.1f}",
            f"{theirs['fit']:.2f}",
            f"{ofv:.2f}",
            f"{setup:.2f}",
            f"{fit:.4f}",
            f"{'>' * theirs['stopped']}{ratio:,.0f}",
            f"{case.target:,}: {_met(ratio >= case.target and ofv <= case.best + 0.05)}",
        )
    console.print(fits)
    if search:
        runs = Table("Cache", "Wall seconds", "Units", "Target", "Peak MB", "Target", title="The warfarin search")
        for state, (seconds, megabytes) in time_search(reference / "datasets/warfarin_pk.csv").items():
            speed = f"{SEARCH_UNITS[state]}: {_met(seconds / unit <= SEARCH_UNITS[state])}"
            memory = f"{SEARCH_MEGABYTES}: {_met(megabytes < SEARCH_MEGABYTES)}"
            runs.add_row(state, f"{seconds:.1f}", f"{seconds / unit:.2f}", speed, f"{megabytes:.0f}", memory)
        console.print(runs)


if __name__ == "__main__":
    main()
