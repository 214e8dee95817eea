"""Sets mflc's SAEM beside nlmixr2's on cases a to c of peers.py, with 200 + 300 iterations and 3 chains.

python benchmarks/saem.py --nlmixr2 DIR --reference FOLDER --timings nlmixr2-saem.json
"""

import json
import math
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import click
import pandas as pd
from peers import CASES, ONE_THREAD
from rich.console import Console
from rich.table import Table

import mflc
from mflc.runtime.data.dataset import read_study
from mflc.runtime.fitting.estimation import estimate
from mflc.runtime.sampling import saem

TARGET = 20
_ETAS = {"ecl": "CL", "ev": "VC", "eka": "MAT", "emat": "MAT"}
_FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


def run_nlmixr2(name: str, data: pd.DataFrame, home: Path, seeds: int) -> dict:
    here = Path(__file__).resolve().parent
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(Path(folder, "data.csv"), index=False)
        run = subprocess.run(
            [home / "bin/Rscript", here / "saem.R", here / "peers.R", name, "data.csv", "result.json", str(seeds)],
            cwd=folder,
            env=os.environ | ONE_THREAD | {"PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}"},
            capture_output=True,
            text=True,
        )
        if run.returncode:
            raise click.ClickException(f"nlmixr2 failed on case {name}:\n{run.stderr[-2000:]}")
        return json.loads(Path(folder, "result.json").read_text())


def in_our_names(fit: dict) -> dict[str, float]:
    theta, etas = fit["theta"], [_ETAS[eta] for eta in fit["etas"]]
    values = {"POP_CL": math.exp(theta["lcl"]), "POP_VC": math.exp(theta["lv"])}
    values |= {"POP_MAT": math.exp(theta.get("lmat") or -theta["lka"])} if "MAT" in etas else {}
    values |= {f"SIGMA_{name[3:].upper()}": value**2 for name, value in theta.items() if name.startswith("sd.")}
    for i, row in enumerate(fit["omega"]):
        pairs = (("_".join(f"IIV_{eta}" for eta in sorted({etas[i], etas[j]})), row[j]) for j in range(i + 1))
        values |= {name: value for name, value in pairs if value}
    return values


def run_mflc(spec: str, data: pd.DataFrame, seeds: int) -> tuple[list[dict[str, float]], float, float]:
    """The estimates, and the median seconds of the chains and of the whole fit with its start and its OFV."""
    run_chains, fits, chains, whole = saem.run_chains, [], [], []

    def timed(*arguments):
        begun = time.process_time()
        trace = run_chains(*arguments)
        chains.append(time.process_time() - begun)
        return trace

    saem.run_chains = timed
    for seed in range(seeds + 1):  # the first compiles
        model = mflc.compile(f"{spec}; ESTIMATION(SAEM, burn_in=200, iterations=300, chains=3, seed={seed})").model()
        study = read_study(data, model.data)
        begun = time.process_time()
        fits.append(dict(estimate(model, study).parameters))
        whole.append(time.process_time() - begun)
    saem.run_chains = run_chains
    return fits[1:], statistics.median(chains[1:]), statistics.median(whole[1:])


@click.command(help=__doc__)
@click.option("--reference", type=_FOLDER, envvar="MFLC_REFERENCE_DIR", required=True, help="Holds datasets/.")
@click.option("--nlmixr2", "home", type=_FOLDER, help="The environment with bin/Rscript and nlmixr2.")
@click.option("--timings", type=click.Path(path_type=Path), help="JSON in which nlmixr2's results are kept and reused.")
@click.option("--seeds", type=click.IntRange(2), default=6, show_default=True)
def main(reference: Path, home: Path | None, timings: Path | None, seeds: int) -> None:
    peer = json.loads(timings.read_text()) if timings and timings.exists() else {}
    speeds = Table("Case", "nlmixr2", "Chains", "Ratio", "Whole fit", "Ratio", "Target", title="Median CPU seconds")
    agreement = Table("Case", "", "nlmixr2", "mflc", "Gap in SDs of one run", title="Mean ± SD over seeds")
    for name in "abc":
        case = CASES[name]
        data = case.data(reference)
        if name not in peer:
            if home is None:
                raise click.UsageError(f"case {name} has no saved timing, so --nlmixr2 is needed")
            peer[name] = run_nlmixr2(name, data, home, seeds)
            if timings:
                timings.write_text(json.dumps(peer, indent=1))
        theirs, seconds = peer[name]["fits"], statistics.median(fit["fit"] for fit in peer[name]["fits"])
        ours, chains, whole = run_mflc(case.spec(), data, seeds)
        cells = (f"{chains:.3f}", f"{seconds / chains:.0f}", f"{whole:.3f}", f"{seconds / whole:.0f}")
        speeds.add_row(case.dataset, f"{seconds:.2f}", *cells, "met" if seconds / whole >= TARGET else "MISSED")

        def judged(values: dict[str, float], case=case, data=data) -> dict[str, float]:
            spec = case.model + "".join(f"; INIT({key}, {value!r})" for key, value in values.items())
            return values | {"OFV by quadrature": mflc.fit(spec, data, evaluate=True).likelihood("quadrature").ofv}

        a, b = (pd.DataFrame(map(judged, fits)) for fits in (map(in_our_names, theirs), ours))
        for key in b:
            gap = (b[key].mean() - a[key].mean()) / math.hypot(a[key].std(), b[key].std())
            cells = (f"{side[key].mean():.5g} ± {side[key].std():.2g}" for side in (a, b))
            agreement.add_row(case.dataset, key, *cells, f"{gap:+.1f}")
    Console(width=140).print(speeds, agreement)


if __name__ == "__main__":
    main()
