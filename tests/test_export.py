"""Exports, as far as they can be checked without their targets. benchmarks/exports.py runs them there."""

import csv
import io
import json
import math
import re
import shutil
import subprocess
from statistics import NormalDist

import numpy as np
import pandas as pd
import pytest
from command_line import command

import mflc

TARGETS = ("nonmem", "nlmixr2", "mrgsolve")
VALUES = {"POP_CL": 2, "POP_VC": 20, "POP_MAT": 0.8, "POP_MDT": 0.6, "POP_CLMM": 3, "POP_KM": 2, "POP_BIO": 0.7}
VALUES |= {"POP_QP1": 3, "POP_VP1": 35, "POP_QP2": 1, "POP_VP2": 50, "POP_QP3": 0.5, "POP_VP3": 9}
VALUES |= {"POP_N": 3.5, "POP_LAMBDA": 1.2, "POP_K": 2.5, "SIGMA_ADD": 0.25, "SIGMA_PROP": 0.04}
DATA = pd.DataFrame(
    {
        "ID": [7] * 4 + [3] * 4,
        "TIME": [0, 1, 4, 12] * 2,
        "AMT": [100, 0, 0, 0] * 2,
        "DV": [0, 3, 2.5, 1, 0, 2, 2, 0.5],
        "WT": [60, None, 64, 64, 90, 90, 90, 90],
        "OCC": [5, 5, 9, 9, 2, 2, 2, 2],
        "SEX": ["F"] * 4 + ["M"] * 4,
    }
)


def valued(spec):
    """With a starting value for each structural parameter, so that none comes from a scan of the data."""
    names = [row["name"] for row in mflc.show(spec).parameters if row["value"] is None]
    return spec + "".join(f"\nINIT({name}, {VALUES[name]})" for name in names if name in VALUES)


def files(spec, target="nonmem", data=DATA):
    return mflc.export(valued(spec), target, data).files


def rows(spec, target="nonmem", data=DATA):
    return pd.read_csv(io.StringIO(files(spec, target, data)["data.csv"]))


def abbreviated(stream, record, **given):
    """Runs a control stream's code as Python, at its starting values. Returns the variables."""
    thetas = [float(x) for x in re.findall(r"^\$THETA (?:\([^,]+, )?([^,) ]+)", stream, re.M)]
    scope = {"EXP": math.exp, "LOG": math.log, "SQRT": math.sqrt, "GAMLN": math.lgamma, "F": 2.0, "T": 1.5}
    scope |= {"THETA": lambda k: thetas[k - 1], "ETA": lambda k: 0, "EPS": lambda k: 0, "A": lambda k: k + 1.0}
    code = "".join(re.findall(r"^\$(?:PK|DES|ERROR)\n([^$]*)", stream, re.M)).replace("&\n", "").replace("/=", "!=")
    for old, new in (("IF (.*) THEN", r"if \1:"), ("ELSE", "else:"), ("ENDIF", ""), (r"DADT\((\d+)\)", r"DADT\1")):
        code = re.sub(f"^{old}", new, code, flags=re.M)
    exec(code, scope := scope | dict(record) | given)
    return scope


@pytest.mark.parametrize(
    ("spec", "routine", "expected"),
    [
        ("ROUTE(IV)", "ADVAN1 TRANS2", {"CL": 2, "V": 20, "S1": 20}),
        ('LAGTIME(ON); UNITS(AMT = "mg", DV = "ng/mL")', "ADVAN2 TRANS2", {"KA": 1.25, "ALAG1": 0.6, "S2": 0.02}),
        ("ABSORPTION(ZO); PERIPHERALS(1)", "ADVAN3 TRANS4", {"V1": 20, "Q": 3, "V2": 35, "D1": 1.6}),
        ("ABSORPTION(SEQ-ZO-FO); PERIPHERALS(1)", "ADVAN4 TRANS4", {"V2": 20, "Q": 3, "V3": 35, "D1": 1.2}),
        ("ROUTE(IV); PERIPHERALS(2)", "ADVAN11 TRANS4", {"V1": 20, "Q2": 3, "V2": 35, "Q3": 1, "V3": 50}),
        ("ROUTE(ORAL); PERIPHERALS(2)", "ADVAN12 TRANS4", {"V2": 20, "Q3": 3, "V3": 35, "Q4": 1, "V4": 50}),
        ("TRANSITS(10)", "ADVAN5", {"K10T11": 10 / 0.6, "K11T12": 1.25, "K12T0": 0.1, "S12": 20}),
        ("ROUTE(IV); PERIPHERALS(3)", "ADVAN5", {"K1T4": 0.5 / 20, "K4T1": 0.5 / 9}),
        ("ROUTE(IV); ELIMINATION(MM)", "ADVAN13", {"DADT1": -3 * 2 * 0.1 / 2.1}),
        ("ABSORPTION(WEIBULL)", "ADVAN13", {"F1": 0, "DADT1": 250 / 1.2 * 1.25**1.5 * math.exp(-(1.25**2.5)) - 0.2}),
    ],
)
def test_nonmem_gets_the_routine_that_fits(spec, routine, expected):
    stream = files(spec)["model.ctl"]
    assert f"$SUBROUTINES {routine}" in stream
    found = abbreviated(stream, rows(spec).iloc[0])
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    "formula",
    [
        "WT - (WT - 3) - -2 * -WT + 2^-1 + (-2)^2 - -(WT / 70)^2 + 1 / 2 / (1 / 4) + 2^(1 / 2)^3 + 200",
        "1 + (WT > 62 AND NOT WT > 80 OR OCC == 2) + 2 * (WT != 60) + IF(OCC - 5, 3, IF(WT <= 60, 4, 5))",
        'MIN(WT, 70) + MAX(WT, 62) + ABS(65 - WT) + EXPIT(WT / 99) + LOGIT(WT / 99) + LGAMMA(OCC) + (SEX == "f")',
        " + ".join(f"SQRT(WT + {k})" for k in range(30)),
    ],
)
def test_formulas_keep_their_values(formula):
    spec = f"ROUTE(IV); IIV(NONE); ERROR(ADD); PARAMETER(OWN = {formula}); PREDICTION(OWN)"
    stream, table = files(spec)["model.ctl"], rows(spec)
    found = [abbreviated(stream, row)["IPRED"] for _, row in table[table["EVID"] == 0].iterrows()]
    assert found == pytest.approx(list(mflc.predict(valued(spec), DATA)["PRED"]))
    assert max(map(len, stream.splitlines())) <= 160


@pytest.mark.parametrize(
    ("error", "variance"),
    [
        ("ERROR(PROP)", 0.16),
        ("ERROR(COMBINED)", 0.41),
        ("ERROR(POWER); INIT(POP_POWER, 1.5)", 0.32),
        ("ERROR(COMBINED); ERROR(TIME_VARYING); INIT(POP_TIME_VARYING, 3)", 9 * 0.41),
        ("THETA(B, 0.3); ERROR(sd = 1 + B * F)", 1.6**2),
    ],
)
def test_the_error_has_its_variance(error, variance):
    spec = f"ROUTE(IV); {error}"
    stream, record = files(spec)["model.ctl"], rows(spec).iloc[1]
    sigmas = [float(x) for x in re.findall(r"^\$SIGMA (\S+)", stream, re.M)]
    factors = [abbreviated(stream, record, EPS=lambda j, k=k: j == k + 1)["Y"] - 2 for k in range(len(sigmas))]
    assert np.square(factors) @ sigmas == pytest.approx(variance)


def test_estimates_are_the_starting_values():
    fit = mflc.fit("ROUTE(IV); IIV([CL, VC], EXP); COVARIANCE(IIV, [CL, VC]); FIX(POP_VC, 31.5)", DATA, evaluate=True)
    stream = mflc.export(fit.model, "nonmem", DATA).files["model.ctl"]
    found = {name: float(x) for x, name in re.findall(r"([^ ]+?)\)?(?: FIX)? ; (\w+)", stream)}
    assert found == fit.parameters
    assert "31.5 FIX ; POP_VC" in stream


def test_the_dataset_is_the_one_that_mflc_read():
    spec = "ABSORPTION(SEQ-ZO-FO); FILTER(TIME < 12); DERIVE(AMT = 2 * AMT); COVARIATE(CL, WT, POW); IOV(CL, EXP)"
    table = rows(spec + "; ERROR(LTBS)")
    assert list(table["ID"]) == [7, 7, 7, 3, 3, 3]
    assert list(table["WT"]) == [60, 60, 64, 90, 90, 90]
    assert list(table["OCCASION"]) == [1, 1, 2, 1, 1, 1]
    assert table[["AMT", "RATE", "CMT", "EVID"]][:2].to_numpy().tolist() == [[200, -2, 1, 1], [0, 0, 2, 0]]
    assert table["DV"][1] == pytest.approx(math.log(3))
    assert "$OMEGA BLOCK(1) SAME" in files(spec)["model.ctl"]


def test_a_split_dose_gets_a_record_for_each_input():
    spec = "DOSE(ORAL, bioavailability = 0.4); DOSE(CENTRAL, bioavailability = 0.6, duration = 2)"
    doses = rows(spec, data=DATA.assign(SS=[1, 0, 0, 0] * 2, II=[24, 0, 0, 0] * 2, EVID=[4, 0, 0, 0] * 2))[:2]
    assert doses[["CMT", "RATE", "SS", "EVID", "AMT"]].to_numpy().tolist() == [[1, 0, 1, 4, 100], [2, -2, 2, 1, 100]]


def test_order_and_resets_survive_tools_that_sort_by_time():
    data = pd.DataFrame({"ID": 1, "TIME": [0, 12, 12, 30, 0, 5], "EVID": [1, 0, 1, 0, 4, 0], "DV": [0, 1] * 3})
    data = data.assign(AMT=[100, 0] * 3, ADDL=[0, 0, 9, 0, 0, 0], II=[0, 0, 12, 0, 0, 0])
    table = rows("ROUTE(IV)", "nlmixr2", data)
    assert (np.diff(table["TIME"]) > 0).all()
    assert list(table["TIME"]) == pytest.approx([0, 12, 12, 30, 31, 36])
    assert (table["ADDL"][2], list(table["FILE_TIME"])) == (1, list(data["TIME"]))


def test_samples_before_any_drug_are_unscored_and_the_ofv_is_accounted_for():
    early = pd.concat([DATA[:1].assign(AMT=0, DV=0.2), DATA], ignore_index=True)
    spec = valued("ROUTE(ORAL)")
    written = mflc.export(spec, "nonmem", early)
    constant = next(float(w.message.split()[-1]) for w in written.warnings if w.code == "export-differs")
    ofvs = [mflc.fit(spec, data, evaluate=True).ofv for data in (early, DATA)]
    assert ofvs[0] - constant == pytest.approx(ofvs[1], abs=1e-3)
    assert pd.read_csv(io.StringIO(written.files["data.csv"]))["MDV"][0] == 1


@pytest.mark.parametrize("target", TARGETS)
def test_names_and_text_are_safe(target):
    odd = '=cmd|"x"\n$THETA */ `a`'
    long = "A_COLUMN_WITH_A_NAME_THAT_GOES_ON_AND_ON"
    data = DATA.assign(ID=["=A1"] * 4 + ["B"] * 4, SEX=["F"] * 4 + [odd] * 4, T=DATA["OCC"], CL=1, DUR=0, LIMIT=1)
    data = data.assign(**{"GRÖSSE": 2, "体重": 3, long + "1": 4, long + "2": 5})
    spec = f"""ROUTE(ORAL); COVARIATE(CL, SEX, CAT); REFERENCE(SEX, "F")
    PARAMETER(KA = 2); PARAMETER(S2 = 2); PARAMETER(Y = 2); PARAMETER(NA = 2)
    PARAMETER(MAT = T * GRÖSSE * 体重 * {long}1 * {long}2 / KA / S2 * Y * NA * TIME + 1)"""
    written = files(spec, target, data)
    code = next(text for name, text in written.items() if name.startswith("model"))
    header, *lines = written["data.csv"].splitlines()
    labels = header.split(",")
    assert code.isascii() and "=cmd" not in code.lower() and "`" not in code
    assert all(re.fullmatch(r"[A-Z][A-Z0-9_]{0,29}", label) for label in labels)
    assert len(set(labels)) == len(labels) and not {"T", "CL"} & set(labels)
    assert all(re.fullmatch(r"[-0-9.,ENA]+", line) for line in lines)
    key = list(csv.reader(io.StringIO(written["names.csv"])))
    assert ["ID", "1", "'=A1"] in key
    assert not any(cell.startswith("=") for row in key for cell in row)
    if target == "nonmem":
        found = abbreviated(code, rows(spec, target, data).iloc[1])
        assert max(map(len, labels)) <= 20
        assert (found["KA"], found["S2"]) == pytest.approx((1 / (5 * 2 * 3 * 4 * 5 + 1), 20))
    if target == "nlmixr2":
        assert not {"DUR", "LIMIT"} & set(labels)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_mrgsolves_blocks_are_cpp_that_gives_the_odes(tmp_path):
    spec = "TRANSITS(2); ELIMINATION(MIX-FO-MM); PARAMETER(VC = POP_VC * (MIN(WT, 70) / 60)^(1 / 2)); ERROR(POWER)"
    text, model = files(spec, "mrgsolve")["model.cpp"], mflc.functions(spec)
    blocks = re.findall(r"^\$(\w+)(.*)\n([^$]*)", text, re.M)
    given = [line for name, _, body in blocks if name == "PARAM" for line in body.split("\n") if line]
    given += [f"{x} = 0" for name, head, _ in blocks if name in ("OMEGA", "SIGMA") for x in re.findall(r" (\w+)", head)]
    given += [f"{name} = {k + 1}, dxdt_{name}" for k, name in enumerate(model.states)]
    code = "".join(body for name, _, body in blocks if name in ("MAIN", "ODE", "TABLE"))
    printed = "".join(f'printf("%.15g ", {x});' for x in (*(f"dxdt_{name}" for name in model.states), "IPRED"))
    source = f"#include <cmath>\n#include <cstdio>\nint main() {{ double {', '.join(given)}; {code} {printed} }}"
    subprocess.run(["g++", "-x", "c++", "-", "-o", tmp_path / "model"], input=source, text=True, check=True)
    found = subprocess.run([tmp_path / "model"], capture_output=True, check=True).stdout.split()
    p = model.individual([VALUES.get(name, 1) for name in model.thetas], 0, 77)[0]
    x = np.arange(len(model.states)) + 1.0
    assert list(map(float, found)) == pytest.approx([*model.rhs(x, 0, p).elements(), float(model.prediction(x, p))])


REPEATED = DATA.assign(ADDL=[2, 0, 0, 0] * 2, II=[5, 0, 0, 0] * 2)


@pytest.mark.parametrize(
    ("spec", "target", "data", "named"),
    [
        ("ROUTE(IV); ERROR(AUTOCORRELATED)", "nonmem", DATA, "ERROR(AUTOCORRELATED)"),
        ("ROUTE(IV); FIX(IIV_CL, 0.1)", "nonmem", DATA, "FIX(IIV_CL)"),
        ("ROUTE(IV); IOV([CL, VC], EXP); COVARIANCE(IOV, [CL, VC])", "nlmixr2", DATA, "COVARIANCE(IOV, [CL, VC])"),
        ("TRANSITS(N)", "mrgsolve", REPEATED.assign(SS=[1, 0, 0, 0] * 2), "TRANSITS(N) with SS"),
        ("ABSORPTION(WEIBULL); COVARIATE(K, WT, POW)", "nonmem", DATA, "ABSORPTION(WEIBULL) with a change in WT"),
        ("DOSE(ORAL, bioavailability = WT / 100)", "nlmixr2", REPEATED, "repeated dose to DEPOT with a change in WT"),
        (
            "DOSE(ORAL, lag = 1); DOSE(CENTRAL)",
            "nlmixr2",
            REPEATED.assign(SS=[1, 0, 0, 0] * 2),
            "state of a split dose",
        ),
        ("ROUTE(IV); COVARIATE(CL, WT, POW)", "nonmem", None, "the reference value of WT"),
        ("ROUTE(IV); PERIPHERALS(0..2); EXCLUDE(PERIPHERALS(1))", "pharmpy", None, "EXCLUDE"),
        ("ROUTE(IV); PARAMETER(CL = 2 * VC)", "pharmpy", None, "PARAMETER"),
        ("ROUTE(IV); COVARIATE(CL, WT, POW, +)", "pharmpy", None, "COVARIATE(CL,WT,POW,+)"),
        ("ROUTE(IV); COVARIATE(CL, BODY_WT, POW)", "pharmpy", None, "BODY_WT"),
        ("DEFINE(ABSORPTION, OWN) { DOSE(CENTRAL, lag = 1) }; ABSORPTION([FO, OWN])", "pharmpy", None, "OWN"),
    ],
)
def test_what_a_target_cannot_express_is_refused_by_name(spec, target, data, named, tmp_path):
    with pytest.raises(mflc.MflError, match=re.escape(named)):
        mflc.export(valued(spec), target, data, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("method", "warned"),
    [("ESTIMATION(FOCE)", True), ("ESTIMATION(FOCE); ERROR(ADD)", False), ("BLQ(M3, 0.7)", True), ("", False)],
)
def test_another_likelihood_in_nlmixr2_is_named(method, warned):
    written = mflc.export(valued(f"ROUTE(IV)\n{method}"), "nlmixr2", DATA)
    assert any("OFVs differ" in warning.message for warning in written.warnings) == warned


def test_nonmem_scores_a_censored_sample_by_its_probability():
    spec, normal = "ROUTE(IV); ERROR(COMBINED); BLQ(M4, 0.7)", NormalDist(2, math.sqrt(0.41))
    stream, record = files(spec)["model.ctl"], rows(spec).iloc[-1]
    found = abbreviated(stream, record, PHI=NormalDist().cdf, SIGMA=lambda k, _: (0.04, 0.25)[k - 1])
    assert (found["F_FLAG"], "LAPLACIAN" in stream) == (1, True)
    assert found["Y"] == pytest.approx((normal.cdf(0.7) - normal.cdf(0)) / (1 - normal.cdf(0)))


def test_pharmpys_mfl_is_the_same_space():
    spec = "ABSORPTION([ZO, SEQ-ZO-FO, FO]); TRANSITS([0, 3], *); TRANSITS(N); PERIPHERALS(0..2); ERROR(COMBINED)"
    written = mflc.export(spec + "; COVARIATE?(@IIV, WT, [POW, EXP])", "pharmpy")
    assert mflc.expand(written.files["modelsearch.mfl"]).layers == mflc.expand(spec).layers
    assert written.files["covsearch.mfl"] == "COVARIATE?(@IIV,WT,EXP,*);COVARIATE?(@IIV,WT,POW,*)"
    assert any("ERROR" in warning.message for warning in written.warnings)
    assert mflc.export("ROUTE(ORAL)", "pharmpy").files["modelsearch.mfl"].startswith("ABSORPTION(FO);")


def test_no_file_is_replaced(tmp_path):
    DATA.to_csv(tmp_path / "data.csv", index=False)
    before = (tmp_path / "data.csv").read_bytes()
    arguments = ("export", "-e", valued("ROUTE(IV)"), "--to", "nonmem", "--data", str(tmp_path / "data.csv"), "--out")
    result = command(*arguments, tmp_path, status=1)
    assert "data.csv exists" in result.stderr
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
    command(*arguments, tmp_path / "data.csv", status=1)
    for _ in range(2):
        assert "model.ctl" in json.loads(command(*arguments, str(tmp_path / "new"), "--json").stdout)["files"]


@pytest.mark.parametrize("target", TARGETS)
def test_a_model_with_all_its_values_needs_no_data(target):
    written = mflc.export(valued("ABSORPTION(ZO); IIV(CL, EXP); INIT(IIV_CL, 0.1); ALLOMETRY(WT)"), target)
    assert "data.csv" not in written.files
    assert "CMT 1, RATE -2" in written.warnings[-1].message


@pytest.mark.parametrize("target", ["nonmem", "nlmixr2", "mrgsolve"])
def test_a_variance_like_that_of_a_count_is_exported_as_a_formula(target):
    spec = "ROUTE(IV); IIV(NONE); INIT(POP_CL, 1); INIT(POP_VC, 9); THETA(SPREAD, 2); ERROR(variance = F * SPREAD)"
    assert re.search(r"(?i)sqrt\(\w+ \* (SPREAD|THETA\(3\))\)", "".join(mflc.export(spec, target).files.values()))
