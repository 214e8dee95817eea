"""Sets mflc's SAEM beside nlmixr2's on cases a to c of peers.py, with 200 + 300 iterations and 3 chains."""

import json
import math
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import click
import pandas as pd

import mflc
from benchmarks.peers import CASES, kept
from benchmarks.shared import HERE, nlmixr2_option, reference_option, rscript, table, timings_option, with_values
from mflc.runtime.data.dataset import read_study
from mflc.runtime.fitting.estimation import estimate
from mflc.runtime.sampling import saem

TARGET = 20
_ETAS = {"ecl": "CL", "ev": "VC", "eka": "MAT", "emat": "MAT"}


def run_nlmixr2(name: str, data: pd.DataFrame, home: Path, seeds: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(Path(folder, "data.csv"), index=False)
        rscript(home, "saem.R", HERE / "peers.R", name, "data.csv", "result.json", seeds, cwd=folder)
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
@reference_option
@nlmixr2_option
@timings_option
@click.option("--seeds", type=click.IntRange(2), default=6, show_default=True)
def main(reference: Path, nlmixr2: Path | None, timings: Path | None, seeds: int) -> None:
    speeds, agreement = [], []
    for name in "abc":
        case = CASES[name]
        data = case.data(reference)
        theirs = kept(timings, name, nlmixr2, partial(run_nlmixr2, name, data, nlmixr2, seeds))["fits"]
        seconds = statistics.median(fit["fit"] for fit in theirs)
        ours, chains, whole = run_mflc(case.spec(), data, seeds)
        cells = (f"{chains:.3f}", f"{seconds / chains:.0f}", f"{whole:.3f}", f"{seconds / whole:.0f}")
        speeds.append([case.dataset, f"{seconds:.2f}", *cells, "met" if seconds / whole >= TARGET else "MISSED"])

        def judged(values: dict[str, float], case=case, data=data) -> dict[str, float]:
            spec = with_values(case.model, values)
            return values | {"OFV by quadrature": mflc.fit(spec, data, evaluate=True).likelihood("quadrature").ofv}

        a, b = (pd.DataFrame(map(judged, fits)) for fits in (map(in_our_names, theirs), ours))
        for key in b:
            gap = (b[key].mean() - a[key].mean()) / math.hypot(a[key].std(), b[key].std())
            cells = (f"{side[key].mean():.5g} ± {side[key].std():.2g}" for side in (a, b))
            agreement.append([case.dataset, key, *cells, f"{gap:+.1f}"])
    table(["Median CPU seconds", "nlmixr2:", "Chains:", "Ratio:", "Whole fit:", "Ratio:", "Target"], speeds)
    table(["Mean ± SD over seeds", "", "nlmixr2:", "mflc:", "Gap in SDs of one run:"], agreement)


if __name__ == "__main__":
    main()
