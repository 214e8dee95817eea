"""Whole searches with the real estimator, on data simulated from closed forms."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import command
from scipy.special import lambertw

import mflc
from mflc.inputs.scaffold import default_spec

TIMES = np.array([0.25, 1, 2, 4, 8, 12, 18, 24])
ERRORS = "ROUTE(IV);ERROR([PROP,COMBINED,POWER]);ERROR?([IIV,TIME_VARYING]);"


def bolus(seed=1, subjects=40, *, allometric=False, renal=0.0, iov=0.0, early=1.0, additive=0.0, saturable=False):
    generator, rows = np.random.default_rng(seed), []
    for subject in range(1, subjects + 1):
        weight, crcl = np.round(np.exp(generator.normal(np.log([70, 90]), 0.35)), 1)
        covariates = {"WT": weight, "CRCL": crcl, "NOISE": generator.normal(), "SEX": subject % 2}
        size = weight / 70 if allometric else 1
        clearance = 4 * size**0.75 * (crcl / 90) ** renal * np.exp(generator.normal(0, 0.25))
        volume = 30 * size * np.exp(generator.normal(0, 0.2))
        for occasion in (1, 2) if iov else (1,):
            rate, start = clearance * np.exp(generator.normal(0, iov)) / volume, 100 / volume
            levels = start * np.exp(-rate * TIMES)
            if saturable:  # KM = 1
                levels = lambertw(start * np.exp(start - 2 * rate * TIMES)).real
            noise = levels * generator.normal(0, 0.08, len(TIMES)) * np.where(TIMES < 2, early, 1)
            values = levels + noise + generator.normal(0, additive, len(TIMES))
            shared = {"ID": subject, "OCC": occasion, **covariates}
            rows.append({"TIME": 0, "AMT": 100, "DV": 0, "EVID": 4, **shared})
            rows += [{"TIME": t, "AMT": 0, "DV": y, "EVID": 0, **shared} for t, y in zip(TIMES, values, strict=True)]
    return pd.DataFrame(rows)


def effects(fit):
    return {(effect.parameter, effect.covariate) for effect in fit.model.covariates}


def test_the_start_model_is_ranked_and_wins(tmp_path):
    run = mflc.run(
        "ROUTE(IV);PERIPHERALS(0..2);COVARIATE?(CL,NOISE,EXP);STRATEGY([STRUCTURE,COVARIATE])", bolus(), out=tmp_path
    )
    assert run.final is run.start is run.ranking[0]
    assert all(decision.fit is run.final for decision in run.decisions)
    assert [fit.structure for fit in run.candidates if fit.step == "COVARIATE"] == [run.final.structure]
    assert run.table["description"][0] == json.loads((tmp_path / "result.json").read_text())["final"]["description"]
    again = mflc.fit(tmp_path / "final.mfl", evaluate=True)
    assert (again.description, again.ofv) == (run.final.description, pytest.approx(run.final.ofv, abs=1e-3))


@pytest.mark.parametrize("seed", range(3))
def test_a_nested_child_fits_no_worse_than_its_parent(seed):
    run = mflc.run("ROUTE(IV);COVARIATE?([CL,VC],NOISE,[EXP,LIN])", bolus(seed))
    assert len(run.candidates) >= 4
    assert max(fit.ofv for fit in run.candidates) <= run.start.ofv + 0.01
    assert run.final is run.start


def test_later_steps_use_the_parameters_of_a_saturable_winner():
    text = "ROUTE(IV);ELIMINATION([FO,MM]);ALLOMETRY(WT,70);COVARIATE?(@ELIMINATION,CRCL,POW);"
    data = bolus(subjects=24, saturable=True, allometric=True, renal=1.0)
    run = mflc.run(text + "STRATEGY([STRUCTURE,COVARIATE])", data)
    assert run.final.model.structure.elimination == "MM"
    assert "ALLO_CLMM" in run.final.parameters
    assert effects(run.final) == {("CLMM", "CRCL")}
    assert {pair for fit in run.candidates for pair in effects(fit)} == {("CLMM", "CRCL"), ("KM", "CRCL")}
    assert "partial" in [d.code for d in mflc.check(text + "COVARIATE?(KM,NOISE,EXP)", data).diagnostics]


@pytest.mark.parametrize("algorithm", ["DIRECT", "CWRES"])
@pytest.mark.parametrize(
    ("truth", "expected"),
    [({}, "error PROP"), ({"early": 3.0}, "error PROP, time-varying at"), ({"additive": 0.02}, "error COMBINED")],
)
def test_error_search(algorithm, truth, expected):
    data = bolus(subjects=60, **truth).query("EVID > 0 or DV > 0")
    found = mflc.run(f"{ERRORS}SEARCH(ERROR,{algorithm})", data).final.description.split("; ")[-1]
    assert found.rstrip("0123456789. ") == expected


@pytest.mark.parametrize("algorithm", ["SCM", "SCM,adaptive=ON", "SAMBA"])
def test_covariate_search(algorithm):
    text = f"ROUTE(IV);COVARIATE?(@IIV,@CONTINUOUS,POW);COVARIATE?(@IIV,@CATEGORICAL,CAT);SEARCH(COVARIATE,{algorithm})"
    run = mflc.run(text, bolus(subjects=60, allometric=True, renal=0.8))
    assert effects(run.final) == {("CL", "WT"), ("CL", "CRCL"), ("VC", "WT")}
    assert run.final.parameters["POP_CLCRCL"] == pytest.approx(0.8, abs=0.2)


def test_a_step_from_the_users_own_start_model(tmp_path):
    data = bolus(renal=0.8, iov=0.3)
    own = "ROUTE(IV);IIV([CL,VC],EXP);COVARIATE(CL,CRCL,POW);PARAMETER(VC=10*POP_V);INIT(POP_V,3);"
    own += "ERROR(POWER);FIX(POP_POWER,1)"
    given = mflc.fit(own, data)
    run = mflc.run("IOV?(CL,EXP)", data, start=given.mfl)
    assert (run.start.description, run.start.ofv) == (given.description, pytest.approx(given.ofv, abs=0.01))
    assert run.final.description == given.description.replace("; error", "; IOV [CL]; error")
    assert run.final.parameters["POP_POWER"] == 1
    assert run.final.parameters["POP_V"] == pytest.approx(3, rel=0.15)


def test_a_start_models_effect_meets_the_forms_that_are_offered():
    data = bolus(subjects=60, renal=1.5)
    run = mflc.run("COVARIATE?(CL,CRCL,POW)", data, start="ROUTE(IV);COVARIATE(CL,CRCL,EXP)")
    assert [effect.form for effect in run.final.model.covariates] == ["POW"]


def test_samba_tests_a_parameter_without_an_eta_and_keeps_to_exclusions():
    text = "ROUTE(IV);COVARIATE?([CL,VC],[WT,CRCL],POW);SEARCH(COVARIATE,SAMBA);"
    data = bolus(subjects=60, allometric=True, renal=0.8)
    assert ("VC", "WT") in effects(mflc.run(text + "IIV(CL,EXP)", data).final)
    found = effects(mflc.run(text + "EXCLUDE(COVARIATE(CL,WT,POW),COVARIATE(CL,CRCL,POW))", data).final)
    assert found in ({("VC", "WT"), ("CL", "WT")}, {("VC", "WT"), ("CL", "CRCL")})


def test_a_covariate_named_like_a_parameter_is_refused():
    report = mflc.check("ROUTE(IV);COVARIATE(VC,CL,POW)", bolus().rename(columns={"CRCL": "CL"}))
    assert "names a parameter" in "".join(d.message for d in report.diagnostics if d.severity == "error")


def test_iov_without_occasions_is_refused_before_any_fit():
    with pytest.raises(mflc.MflError, match="occasions"):
        mflc.run("ROUTE(IV);IOV?(CL,EXP)", bolus())


def test_an_occasion_that_is_left_out_is_named():
    rows = [(i, t, 100 * (t % 3 == 0), 1.0 + t % 3, t // 3) for i in range(4) for t in range(39)]
    data = pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "DV", "OCC"])
    text = default_spec(data.assign(DV=data["DV"].mask(data["AMT"] > 0)), "IV")
    assert "# OCC is not taken as the occasion: a subject has 13" in text and "IOV?" not in text


def test_without_a_spec(tmp_path):
    data = bolus(allometric=True, renal=0.8, iov=0.25)
    data.to_csv(path := tmp_path / "data.csv", index=False)
    out = tmp_path / "run"
    done = command("run", "--data", str(path), "--route", "iv", "--out", str(out), "--workers", "1")
    assert "Taken as covariates: WT, CRCL, NOISE, SEX" in done.stderr
    assert "The occasion is OCC" in done.stderr
    assert "CRCL on CL (OFV -" in done.stdout
    result = json.loads((out / "result.json").read_text())
    assert result["final"]["description"] == (
        "1 cpt; IIV [CL]+[VC]; IOV [CL]; error PROP; allometry on WT; CRCL on CL (POW)"
    )
    assert all(decision["reason"] for decision in result["decisions"])
    again = mflc.run(out / "spec.mfl", workers=3).to_dict()
    assert [again[key] for key in ("final", "candidates", "decisions")] == [
        result[key] for key in ("final", "candidates", "decisions")
    ]


def test_the_default_spec_takes_no_outcome_or_design_as_a_covariate():
    data = bolus(iov=0.2).rename(columns={"OCC": "VISIT"})
    dose = np.where(data["ID"] % 3 == 0, 200, 100)
    data["AMT"] = np.where(data["AMT"] > 0, dose, 0)
    data = data.assign(
        LNDV=np.log(data["DV"].clip(1e-9)),
        TAD=data["TIME"],
        DOSE=dose,
        X1=dose,
        HIGH=dose // 200,
        X2=1000 * data["DV"],
        X3=(data["DV"] < 0.3).astype(int),
        X4=np.log(data["WT"]),
        BLQFL=data["ID"] % 7 == 0,
        X5=data["ID"] + 1000,
        X6=data.groupby("ID")["DV"].transform("max"),
        CL=data["CRCL"] / 20 + data["SEX"],
    )
    data.insert(0, "BILI", data["WT"].where(data["ID"] <= 3))
    text = default_spec(data, "IV")
    space = mflc.compile(text)
    assert {f.arguments[1] for f in space.features if f.category == "COVARIATE"} == {"WT", "CRCL", "NOISE", "SEX"}
    assert "COLUMN(OCC = VISIT)" in text
    assert mflc.check(text, data).diagnostics == ()


def test_the_default_spec_reads_codes_and_dose_groups_and_refuses_a_weight_of_zero():
    data = bolus()
    data = data.assign(
        AMT=data["AMT"] * (1 + data["ID"] % 4), GRP=25 * 2 ** (data["ID"] % 4), SITE=101 + data["ID"] % 7
    )
    text = default_spec(data, "IV")
    assert "COVARIATE?(@IIV, [SEX, SITE], CAT)" in text
    assert "the design): GRP." in text
    with pytest.raises(mflc.MflError, match="WT is 0"):
        default_spec(data.assign(WT=data["WT"] * (data["ID"] != 5)), "IV")


def test_the_default_spec_suits_zeros_and_censored_samples():
    data = bolus(subjects=6)
    early = data[data["EVID"] == 4].assign(EVID=0, AMT=0, TIME=-1)
    with_zeros = pd.concat([early, data.assign(EVID=data["EVID"] // 4)]).sort_values(["ID", "TIME"])
    assert "FILTER(EVID != 0 OR TIME > 0)" in default_spec(with_zeros, "IV")
    assert "ERROR([COMBINED, ADD])" in default_spec(data.assign(DV=data["DV"] * (data["DV"] > 0.3)), "IV")
    censored = data.assign(BLQ=((data["DV"] < 0.3) & (data["EVID"] == 0)).astype(int), LLOQ=0.3)
    assert "BLQ(M3)" in default_spec(censored, "IV")


def test_a_fixed_variance_in_a_block_leaves_the_other_parameters_free():
    data, model = bolus(subjects=12, iov=0.2), "ROUTE(IV);IOV([CL,VC],EXP);COVARIANCE(IOV,[CL,VC]);"
    free = mflc.fit(model, data)
    held = free.mfl + "FIX(IIV_VC);FIX(IOV_VC)"
    assert mflc.fit(held, data, evaluate=True).ofv == pytest.approx(free.ofv, abs=1e-3)
    # The correlation goes to 1, and a fit with a covariance must not end above one without.
    theophylline = Path(__file__).parents[1] / "examples/theophylline.csv"
    text = "ROUTE(ORAL);ERROR(COMBINED);FIX(IIV_VC,0.0031);"
    assert mflc.fit(text, theophylline).ofv < mflc.fit(text + "IIV([CL,VC,MAT],EXP)", theophylline).ofv
