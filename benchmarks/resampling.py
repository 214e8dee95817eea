"""Times the resampling commands, and checks a bootstrap's fits against full fits of the same samples.

python benchmarks/resampling.py time DATASETS
python benchmarks/resampling.py optima DATASETS
python benchmarks/resampling.py alarms DATASETS
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd

import mflc
from mflc.runtime.fitting import estimation
from mflc.runtime.fitting.standard import of_subjects

START = "ROUTE(ORAL)"
SEARCH = "ROUTE(ORAL); LAGTIME([OFF, ON]); TRANSITS([0, 1, 3]); PERIPHERALS(0..1)"
MODELS = (
    ("warfarin_pk", START, 1000),
    ("warfarin_pk", "ROUTE(ORAL); LAGTIME(ON); IIV([CL, VC, MAT, MDT], EXP)", 100),
    ("phenobarbital", "ROUTE(IV); COVARIATE([CL, VC], WT, POW)", 100),
    ("theophylline", "ROUTE(ORAL); PERIPHERALS(1); ERROR(COMBINED)", 100),
)


def seconds(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        begun = time.perf_counter()
        command = [Path(sys.executable).with_name("mflc"), *arguments, "--out", folder]
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - begun


def timings(datasets):
    data = ("--data", datasets / "warfarin_pk.csv")
    for repeats, *arguments in (
        (3, "bootstrap", "-e", START),
        (3, "influence", "-e", START),
        (1, "stability", "-e", SEARCH, "--samples", "20"),
    ):
        times = [seconds(*arguments, *data) for _ in range(repeats)]
        print(f"{arguments[0]}: {median(times):.2f} s, of {' '.join(f'{t:.2f}' for t in times)}", flush=True)


def optima(datasets):
    """The full fit starts from the data alone, with restarts, as `mflc fit` would on a file of that sample."""
    for name, spec, samples in MODELS:
        fit = mflc.fit(spec, datasets / f"{name}.csv")
        result, study = mflc.bootstrap(fit, samples=samples), fit.study
        model = mflc.compile(spec).model()
        drawn = (np.array([study.ids.index(i) for i in result.ids(k + 1)]) for k in range(samples))
        full = [estimation.estimate(model, of_subjects(study, subjects)[0]).ofv for subjects in drawn]
        gaps = result.samples["ofv"] - full
        print(
            f"{name}, {spec}: restarts {result.options['restarts']}; of {samples}, {(gaps > 0.1).sum()} end higher and "
            f"{(gaps < -0.1).sum()} lower by over 0.1; from {gaps.min():+.3f} to {gaps.max():+.3f}",
            flush=True,
        )


def alarms(datasets, studies=40):
    """How often a subject is marked in a study that follows the model, and if one whose dose is misrecorded is."""
    data = pd.read_csv(datasets / "warfarin_pk.csv")
    fit, marks = mflc.fit(START, data), []
    for _, drawn in mflc.simulate(fit, replicates=studies).table.groupby("REP"):
        data.loc[fit.study.lines[fit.study.records["scored"]] - 1, "DV"] = drawn.DV.to_numpy()
        clean = mflc.influence(START, data)
        planted = mflc.influence(START, data.assign(AMT=data.AMT / (1 + 4 * (data.ID == 20))), ids=[20])
        marks.append([bool(ids) for r in (clean, planted) for ids in (r.influential, r.outlying)])
    print(f"of {studies} studies, influential and outlying; then the same of the planted one: {np.sum(marks, axis=0)}")


if __name__ == "__main__":
    {"time": timings, "optima": optima, "alarms": alarms}[sys.argv[1]](Path(sys.argv[2]))
