"""Counts, the forms of `expand`, an outside estimator, and the examples of both."""

import csv
import math
import runpy
from pathlib import Path
from xml.etree import ElementTree

import pytest
from command_line import command, strict_json
from test_commands import THEOPHYLLINE
from test_space import PAPER

import mflc

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("text", "step", "models", "note"),
    [
        ("IIV?(@PK,EXP)", "IIV", 2**3, None),
        ("IIV(CL,EXP);IIV?(@PK,[EXP,ADD])", "IIV", 3**2, None),
        ("IIV(CL,[EXP,ADD]);IIV(QP1,[EXP,ADD]);PERIPHERALS(0..1)", "IIV", 2, None),
        ("COVARIANCE?(IIV,@IIV)", "COVARIANCE", 5, None),
        ("PERIPHERALS(1);IIV(@PK,EXP);COVARIANCE?(IIV,*)", "COVARIANCE", 52, None),
        ("COVARIANCE?(IIV,[CL,VC]);COVARIANCE?(IIV,[CL,MAT])", "COVARIANCE", 5, "at most"),
        ("IOV?([CL,VC],EXP)", "IOV", 4, None),
        ("ERROR([PROP,COMBINED,POWER]);ERROR?([IIV,TIME_VARYING])", "ERROR", 12, None),
        ("ERROR?(ADD)", "ERROR", 2, None),
        ("COVARIATE?(@IIV,[WT,AGE],[POW,EXP]);COVARIATE(CL,WT,POW)", "COVARIATE", 3**5, None),
        ("COVARIATE?(CL,[A,B],EXP);EXCLUDE(COVARIATE(CL,A,EXP))", "COVARIATE", 4, "before EXCLUDE"),
        ("COVARIATE?(CL,@CONTINUOUS,*)", "COVARIATE", 5, "with one column for @CONTINUOUS"),
        ("COVARIATE?(@PK,[A,B,C,D,E,F],*)", "COVARIATE", 5**18, None),
    ],
)
def test_counts(text, step, models, note):
    assert [(c.step, c.models, c.note) for c in mflc.compile(text, route="ORAL").counts[1:]] == [(step, models, note)]


@pytest.mark.parametrize("form", ["table", "json", "csv", "svg"])
def test_count_past_what_an_integer_prints(form):
    text = f"PERIPHERALS(3);COVARIATE?(@PK,[{','.join(f'X{i}' for i in range(1000))}],*)"
    output = command("expand", "-e", text, "--route", "oral", "--format", form).stdout
    assert form == "svg" or "6290.7" in output  # 9000 log10(5)
    assert len(output) < 5000


def test_forms_agree():
    def printed(form):
        return command("expand", "-e", PAPER + ";IIV?(@PK,EXP)", "--format", form).stdout

    found, rows = strict_json(printed("json")), list(csv.DictReader(printed("csv").splitlines()))
    assert ([step["models"] for step in found["steps"]], found["total"]["models"]) == ([16, 8], 128)
    candidates = {row["structure"]: int(row["count"]) for row in rows if row["kind"] == "candidate"}
    assert candidates == {structure: n for layer in found["layers"] for structure, n in layer.items()}
    assert [row["note"] for row in rows if row["kind"] == "excluded"] == [e["reason"] for e in found["excluded"]]
    assert [row["number"] for row in rows if row["kind"] in ("base", "candidate")] == list(map(str, range(16)))
    picture = ElementTree.fromstring(printed("svg"))
    assert {title.text for title in picture.findall(".//{*}title")} == {found["base"], *candidates}
    assert len(picture.findall(".//{*}path")) == 24
    assert all(e["reason"] in printed("table") for e in found["excluded"][:3])


def test_outside_estimator_is_ranked_as_mflcs_own():
    def own(model, parents):
        fit = mflc.fit(mflc.write(model), THEOPHYLLINE)
        expected[fit.structure] = fit.bic, [parent.structure for parent in parents]
        return mflc.Estimates(fit.ofv, fit.parameters, fit.n_subjects, fit.n_observations, fit.converged)

    expected = {}
    run = mflc.search("LAGTIME(*);ERROR(COMBINED);FIX(SIGMA_PROP,0.02);COVARIATE(VC,WT,POW)", own)
    assert {fit.structure: fit.bic for fit in run.ranking} == pytest.approx(
        {s: bic for s, (bic, _) in expected.items()}
    )
    assert [parents for _, parents in expected.values()] == [[], [run.start.structure]]


@pytest.mark.parametrize(
    ("ofv", "change", "words"), [(1, {"POP_MDT": None}, "POP_MDT"), (1, {"KA": 1}, "KA"), (math.nan, {}, "finite")]
)
def test_faulty_answer_fails_that_candidate(ofv, change, words):
    def estimator(model, parents):
        values = dict.fromkeys(mflc.population_parameters(model), 1.0) | (change if parents else {})
        return mflc.Estimates(ofv if parents else 100, {n: x for n, x in values.items() if x}, 10, 50)

    run = mflc.search("LAGTIME(*)", estimator)
    assert (run.final is run.start, words in run.candidates[0].failure) == (True, True)


def test_outside_estimator_example():
    run = runpy.run_path(str(EXAMPLES / "outside_estimator.py"))["run"]
    assert run.start.ofv == pytest.approx(mflc.fit(run.start.mfl, THEOPHYLLINE).ofv, abs=1e-2)


def test_inspection_example(capsys):
    runpy.run_path(str(EXAMPLES / "inspect_space.py"))
    assert f"COVARIATE: {5**9:,} models" in capsys.readouterr().out
