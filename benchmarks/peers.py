"""Six fits that nlmixr2 and mflc both make, and their times on one thread. targets.py runs them."""

import json
import math
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
import pandas as pd

import mflc
from benchmarks.shared import dataset, header, row, rscript, with_values
from mflc.runtime.data.dataset import read_study
from mflc.runtime.fitting.estimation import estimate

# nlmixr2 was stopped after 375 s on case e, on a machine that took 16.4 s for the fit of case c.
STOP_E = 375 / 16.4


@dataclass(frozen=True)
class Case:
    title: str
    dataset: str
    rows: str
    model: str
    values: dict[str, float]
    best: float  # the lowest OFV known
    target: int  # times faster than nlmixr2's fit

    def data(self, reference: Path) -> pd.DataFrame:
        frame = pd.read_csv(dataset(reference, self.dataset)).query(self.rows)
        return frame[["ID", "TIME", "AMT", "DV", "EVID", "MDV"]]

    def spec(self) -> str:
        return with_values(self.model, self.values)


def _etas(variance: float, *parameters: str) -> dict[str, float]:
    return {f"IIV_{name}": variance for name in parameters}


_WARFARIN = {"POP_CL": 0.13, "POP_VC": 8, "POP_MAT": 1, "IIV_CL_IIV_VC": 0.01, "SIGMA_PROP": 0.09}
_WARFARIN |= _etas(0.1, "CL", "VC", "MAT")
_ACOP = {"POP_VC": math.exp(4.5), "POP_MAT": math.exp(-0.2), "SIGMA_PROP": 0.09} | _etas(0.15, "VC", "MAT")
_ALL, _NO_ZEROS = "MDV >= 0", "MDV == 1 or DV > 0"
CASES = {
    "a": Case(
        "Theophylline, 1 compartment",
        "theophylline",
        _ALL,
        "ROUTE(ORAL); IIV([CL, VC, MAT], EXP); ERROR(ADD)",
        {"POP_CL": 2.7, "POP_VC": 31, "POP_MAT": 1 / 1.5, "SIGMA_ADD": 0.49}
        | {"IIV_CL": 0.3, "IIV_VC": 0.1, "IIV_MAT": 0.6},
        116.80,
        100,
    ),
    "b": Case(
        "Phenobarbital, repeated boluses",
        "phenobarbital",
        _ALL,
        "ROUTE(IV); IIV([CL, VC], EXP)",
        {"POP_CL": 0.008, "POP_VC": 0.6, "SIGMA_PROP": 0.09} | _etas(0.1, "CL", "VC"),
        730.89,
        100,
    ),
    "c": Case("Warfarin, 1 compartment", "warfarin_pk_all", _NO_ZEROS, "ROUTE(ORAL)", _WARFARIN, 370.20, 1000),
    "d": Case(
        "Warfarin, 2 compartments and 3 transits",
        "warfarin_pk_all",
        _NO_ZEROS,
        "ROUTE(ORAL); PERIPHERALS(1); TRANSITS(3, DEPOT); ERROR(COMBINED); "
        "IIV([CL, VC, MAT, MDT], EXP); COVARIANCE(IIV, [CL, VC])",
        _WARFARIN | {"POP_QP1": 0.1, "POP_VP1": 2, "POP_MDT": 0.5, "IIV_MDT": 0.1, "SIGMA_ADD": 0.09},
        218.66,
        1000,
    ),
    "e": Case(
        "6,960 simulated samples, 2 compartments",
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
        "Michaelis-Menten, 120 simulated subjects",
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
        result, seconds = Path(folder, "result.json"), "Inf" if math.isinf(limit) else limit
        run = rscript(home, "peers.R", name, "data.csv", result, seconds, cwd=folder, check=False)
        stopped = math.isfinite(limit) and -run.status in (signal.SIGKILL, signal.SIGXCPU)
        if (run.status and not stopped) or not result.exists():
            raise click.ClickException(f"nlmixr2 failed on case {name}:\n{run.errors[-2000:]}")
        return json.loads(result.read_text())


def kept(timings: Path | None, name: str, home: Path | None, measure: Callable[[], dict]) -> dict:
    """nlmixr2's result for a case: from the file if it is there, and otherwise measured and added to it."""
    results = json.loads(timings.read_text()) if timings and timings.exists() else {}
    if name not in results:
        if home is None:
            raise click.UsageError(f"case {name} has no saved timing, so --nlmixr2 is needed")
        results[name] = measure()
        if timings:
            timings.write_text(json.dumps(results, indent=1))
    return results[name]


def time_mflc(case: Case, data: pd.DataFrame, repeats: int = 7) -> tuple[float, float]:
    """The OFV and the median CPU seconds of a fit, with the data read and the model compiled."""
    model = mflc.compile(case.spec()).model()
    study = read_study(data, model.data)
    ofv, seconds = estimate(model, study).ofv, []
    for _ in range(repeats):
        begun = time.process_time()
        estimate(model, study)
        seconds.append(time.process_time() - begun)
    return ofv, statistics.median(seconds)


def compare(names: str, reference: Path, home: Path | None, timings: Path | None) -> tuple[float, bool]:
    """Prints the table. Gives the unit, which is nlmixr2's set-up and fit of case c, and whether each case is met."""
    peer, met = {}, True
    for name in dict.fromkeys("c" + names):
        limit = STOP_E * peer["c"]["fit"] if name == "e" else math.inf
        peer[name] = kept(timings, name, home, partial(time_nlmixr2, name, CASES[name].data(reference), home, limit))
    unit = peer["c"]["setup"] + peer["c"]["fit"]
    print(f"One unit is {unit:.1f} s: the set-up and fit of case c by nlmixr2 {peer['c']['version']}.")
    print("Releases of nlmixr2 after 5.0.0 have an analytic gradient, which that one lacks.")
    if names:
        header(
            "Case", "Data and model", "nlmixr2's OFV:", "mflc's OFV:", "nlmixr2 (s):", "mflc (s):", "Ratio:", "Target"
        )
    for name in names:
        case, theirs = CASES[name], peer[name]
        ofv, seconds = time_mflc(case, case.data(reference))
        ratio, over = theirs["fit"] / seconds, "over " * theirs["stopped"]
        met &= (own := ratio >= case.target and ofv <= case.best + 0.05)
        ofvs = "stopped" if over else f"{theirs['ofv']:.2f}", f"{ofv:.2f}"
        times = f"{over}{theirs['fit']:.3g}", f"{seconds:.2g}", f"{over}{ratio:,.0f}"
        row(name, case.title, *ofvs, *times, f"{case.target:,}: {'met' if own else 'MISSED'}")
    return unit, met
