"""The command line and the API, end to end."""

import csv
import math
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from command_line import command, strict_json

import mflc

THEOPHYLLINE = Path(__file__).parents[1] / "examples" / "theophylline.csv"
SEARCH = "ABSORPTION([FO,ZO]);LAGTIME([OFF,ON])"
BOLUS = "ROUTE(IV);INIT(POP_CL,1);INIT(POP_VC,10)"


def test_check_json():
    report = strict_json(command("check", "-e", "TRANSITS(1..2)", "--json").stdout)
    assert report["features"] == ["TRANSITS(1,DEPOT)", "TRANSITS(2,DEPOT)"]
    result = command("check", "-e", "\nTRANSITS(x)", "--json", status=1)
    (fault,) = strict_json(result.stdout)["diagnostics"]
    assert (fault["line"], fault["column"]) == (2, 10)
    assert "<text>:2:10" in result.stderr


def test_expand_options_override_the_spec():
    text = "ROUTE(ORAL);PERIPHERALS(0..2);SEARCH(STRUCTURE,REDUCED_STEPWISE)"
    found = strict_json(command("expand", "-e", text, "--route", "iv", "--algorithm", "exhaustive", "--json").stdout)
    assert found["base"] == "ABSORPTION(INST);TRANSITS(0,DEPOT);LAGTIME(OFF);PERIPHERALS(0);ELIMINATION(FO)"
    assert [len(layer) for layer in found["layers"]] == [2]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["check"], 2, "SPEC"),
        (["check", "a.mfl", "-e", ""], 2, "not both"),
        (["expand", "-e", "", "--route", "nasal"], 2, "nasal"),
        (["run", "-e", "", "--workers", "0"], 2, "--workers"),
        (["check", "absent.mfl"], 1, "absent.mfl"),
        (["fit", "-e", "ROUTE(IV)"], 1, "--data"),
        (["fit", "-e", "", "--data", THEOPHYLLINE], 1, "--route"),
        (["fit", "-e", "ROUTE(IV)", "--data", "absent.csv"], 1, "absent.csv"),
        (["fit", "-e", SEARCH, "--data", THEOPHYLLINE], 1, "mflc run"),
        (["run", "--route", "oral"], 1, "neither a spec nor a dataset"),
        (["fit", "-e", "ROUTE(ORAL);IIV?(CL,EXP)", "--data", THEOPHYLLINE], 1, "leaves IIV open"),
        (["run", "-e", SEARCH, "--data", THEOPHYLLINE, "--strategy", "SRR"], 1, "SRR"),
    ],
)
def test_refusal(arguments, status, words):
    result = command(*arguments, status=status)
    assert words in result.stderr


@pytest.mark.parametrize("name", ["check", "expand"])
def test_inspection_loads_no_numerical_library(name):
    arguments = [sys.executable, "-X", "importtime", "-c", "from mflc.cli import main; main()", name, "-e", SEARCH]
    log = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    loaded = {line.split("|")[-1].strip() for line in log.splitlines()}
    assert "lark" in loaded
    assert not loaded & {"numpy", "pandas", "scipy", "sympy", "casadi", "numba", "rich"}


def test_notebook_display_escapes_text():
    page = mflc.check("<script>(1)")._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


def test_predict_reads_data_beside_the_spec(tmp_path):
    (tmp_path / "d.csv").write_text("ID,TIME,AMT,DV\n=A,0,100,.\n=A,1,.,9\n7,0,50,.\n7,2,.,4\n")
    (spec := tmp_path / "m.mfl").write_text(f'DATA("d.csv");{BOLUS}')
    header, first, second = csv.reader(command("predict", spec).stdout.splitlines())
    assert (header, first[0], second[0]) == (["ID", "TIME", "PRED"], "'=A", "7")
    assert [float(first[2]), float(second[2])] == pytest.approx([10 * math.exp(-0.1), 5 * math.exp(-0.2)])


def test_fit_text_is_the_fitted_model():
    fit = strict_json(command("fit", "-e", "ABSORPTION(FO)", "--data", THEOPHYLLINE, "--json").stdout)
    assert (fit["converged"], fit["n_subjects"]) == (True, 12)
    assert fit["bic"] == pytest.approx(fit["ofv"] + 7 * math.log(12) + math.log(fit["n_observations"]))
    again = mflc.fit(fit["mfl"], pd.read_csv(THEOPHYLLINE), evaluate=True)
    assert again.ofv == pytest.approx(fit["ofv"], abs=1e-3)
    assert again.parameters == pytest.approx(fit["parameters"])
    assert "POP_MAT" in command("fit", "-e", fit["mfl"], "--data", THEOPHYLLINE, "--evaluate").stdout


def test_run_folder(tmp_path):
    arguments = ("run", "-e", SEARCH, "--data", THEOPHYLLINE, "--out", tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert "Best model" in command(*arguments, "--workers", 1).stdout
    result = strict_json((tmp_path / "result.json").read_text())
    assert strict_json(command(*arguments, "--workers", 3, "--json").stdout) == result
    assert [(c["step"], c["layer"]) for c in result["candidates"]] == [("STRUCTURE", n) for n in (1, 1, 2, 2)]
    converged = [fit["bic"] for fit in (result["start"], *result["candidates"]) if fit["converged"]]
    assert (result["format"], result["final"]["bic"]) == (1, min(converged))
    assert len(pd.read_csv(tmp_path / "candidates.csv")) == 5
    assert mflc.fit(tmp_path / "final.mfl", evaluate=True).ofv == pytest.approx(result["final"]["ofv"], abs=1e-3)

    (tmp_path / "final.mfl").write_text("# edited")
    assert "final.mfl" in command(*arguments, status=1).stderr
    assert [(tmp_path / name).read_text() for name in ("final.mfl", "notes.txt")] == ["# edited", "mine"]


def test_run_from_a_dataframe_survives_a_candidate_that_raises(tmp_path, monkeypatch):
    from mflc.runtime.fitting import estimation

    real = estimation.estimate
    monkeypatch.setattr(estimation, "estimate", lambda m, *rest: 1 / 0 if m.structure.lag else real(m, *rest))
    run = mflc.run("LAGTIME(*)", pd.read_csv(THEOPHYLLINE), out=tmp_path)
    assert run.final is run.start
    assert list(run.table["status"]) == ["converged", "failed"]
    assert "ZeroDivisionError" in run._repr_html_()
    assert strict_json((tmp_path / "result.json").read_text())["candidates"][0]["ofv"] is None
    assert mflc.fit(tmp_path / "final.mfl", evaluate=True).ofv == pytest.approx(run.final.ofv, abs=1e-3)
