"""Extreme input gives a result or a clear refusal, in a process whose memory and time are capped."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mflc
from mflc.runtime.data import table

CLEAN = pd.read_csv(Path(__file__).parents[1] / "examples/theophylline.csv", na_values=".")
DOSE, ROW = CLEAN["AMT"].notna(), CLEAN.index == 5
MODELS = {"fit": "ERROR(COMBINED); ", "run": "ERROR(COMBINED); LAGTIME([OFF, ON]); "}

# For each: the data, more of the spec, and the words of the refusal if there is to be one.
CASES = {
    "a billion doses": (CLEAN.assign(ADDL=DOSE * 10**9, II=DOSE * 12), "", "10,000,000 doses"),
    "a billion doses for one": (CLEAN.assign(ADDL=(CLEAN.index == 0) * 10**9, II=DOSE * 1e-8), "", "10,000,000 doses"),
    "doses far past the samples": (CLEAN.assign(ADDL=DOSE * 500_000, II=DOSE * 48), "", None),
    "infusion rates a billion apart": (CLEAN.assign(RATE=DOSE * np.where(CLEAN["ID"] % 2, 1e2, 1e11)), "", None),
    "absorption a billion times elimination": (CLEAN, "FIX(POP_MAT, 1e-8)", None),
    "the same in an ODE": (CLEAN[CLEAN["ID"] < 3], "FIX(POP_MAT, 1e-8); ELIMINATION(MM)", None),
    "NaN as a sample": (CLEAN.assign(DV=CLEAN["DV"].mask(ROW)), "", None),
    "NaN as a time": (CLEAN.assign(TIME=CLEAN["TIME"].mask(ROW)), "", "TIME is missing"),
    "an infinite sample": (CLEAN.assign(DV=CLEAN["DV"].mask(ROW, np.inf)), "", "DV is infinite"),
    "an infinite dose": (CLEAN.assign(AMT=CLEAN["AMT"] * np.inf), "", "AMT is infinite"),
    "an infinite weight": (CLEAN.assign(WT=CLEAN["WT"].mask(ROW, -np.inf)), "ALLOMETRY(WT, 70)", None),
    "a huge sample": (CLEAN.assign(DV=CLEAN["DV"].mask(ROW, 1e300)), "", "past the limit"),
    "one subject": (CLEAN[CLEAN["ID"] == 1], "", None),
    "only zeros": (CLEAN.assign(DV=CLEAN["DV"] * 0), "", "every observation is zero"),
}
CAPPED = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
from click.testing import CliRunner
from mflc.cli import main
for arguments in json.loads(sys.argv[1]):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    print(json.dumps([result.exit_code, json.loads(result.stdout), result.stderr]))
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, commands = tmp_path_factory.mktemp("extremes"), {}
    for number, (name, (frame, spec, _)) in enumerate(CASES.items()):
        frame.to_csv(folder / f"{number}.csv", index=False, na_rep="NaN")
        for verb, model in MODELS.items():
            data = ["--data", str(folder / f"{number}.csv"), "--route", "ORAL", "--json"]
            commands[name, verb] = [verb, "-e", model + spec, *data, *["--workers", "2"] * (verb == "run")]
    printed = subprocess.check_output([sys.executable, "-c", CAPPED, json.dumps(list(commands.values()))], text=True)
    return dict(zip(commands, map(json.loads, printed.splitlines()), strict=True))


@pytest.mark.parametrize("verb", MODELS)
@pytest.mark.parametrize("name", CASES)
def test_a_result_or_a_clear_refusal(outcomes, name, verb):
    (status, result, messages), words = outcomes[name, verb], CASES[name][2]
    if words is None:
        assert (status, np.isfinite(result.get("final", result)["ofv"])) == (0, True)
    else:
        assert status == 1
        assert words in messages


@pytest.mark.parametrize(("limit", "size"), [("MAX_ROWS", "100 rows"), ("MAX_CELLS", "100 cells")])
@pytest.mark.parametrize("writer", [None, "csv", "parquet"])
def test_every_reader_has_the_limits(tmp_path, monkeypatch, writer, limit, size):
    if writer:
        getattr(CLEAN, f"to_{writer}")(tmp_path / f"data.{writer}")
    monkeypatch.setattr(table, limit, 100)
    (fault,) = mflc.check(data=tmp_path / f"data.{writer}" if writer else CLEAN).diagnostics
    assert f"the limit is {size}" in fault.message


def test_a_pipe_is_not_waited_for_twice(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(mflc.MflError, match="is a pipe"):
        mflc.run(data=tmp_path / "pipe", route="ORAL")


def test_too_many_candidates_are_refused_before_any_fit():
    spec = "ABSORPTION([FO, ZO, SEQ-ZO-FO]); ELIMINATION(*); LAGTIME(*); PERIPHERALS(0..3); TRANSITS(0..100, *)"
    with pytest.raises(mflc.MflError, match="past the limit of 10,000"):
        mflc.run(spec, CLEAN, algorithm="EXHAUSTIVE_STEPWISE")
