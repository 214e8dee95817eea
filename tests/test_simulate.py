"""Simulation against closed forms and the moments that a model states."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from command_line import command
from scipy import stats

import mflc

DISPOSITION = "INIT(POP_CL, 4); INIT(POP_VC, 30); IIV([CL, VC], EXP); INIT(IIV_CL, 0.2); INIT(IIV_VC, 0.1)\n"
PROP = "INIT(SIGMA_PROP, 0.01)\n"
IV = f"ROUTE(IV); {DISPOSITION}"
ORAL = f"ROUTE(ORAL); {DISPOSITION}{PROP}INIT(POP_MAT, 1.2); IIV(MAT, EXP); INIT(IIV_MAT, 0.5)\n"


def design(subjects, times, **columns):
    rows = [(i, time, amount) for i in range(1, subjects + 1) for time, amount in [(0, 100), *((t, 0) for t in times)]]
    frame = pd.DataFrame(rows, columns=["ID", "TIME", "AMT"])
    return frame.assign(**columns)


def exposed(text, **options):
    result = mflc.simulate(text, subjects=60, **options)
    own = result.individuals
    return result.exposure, own, own["CL"] / own["VC"]


def check(exposure, rtol=1e-6, **expected):
    for name, values in expected.items():
        np.testing.assert_allclose(exposure[name], values, rtol=rtol, atol=2e-4 * (name == "TMAX"), err_msg=name)


def test_a_lagged_oral_dose_sampled_once():
    text = ORAL + "LAGTIME(ON); INIT(POP_MDT, 0.7); IIV(MDT, EXP); INIT(IIV_MDT, 0.3)"
    exposure, own, k = exposed(text, dose=100, times=[48])
    ka, end = 1 / own["MAT"], 48 - own["MDT"]
    scale, peak = 100 / own["VC"] * ka / (ka - k), np.log(ka / k) / (ka - k)
    check(
        exposure,
        AUC=scale * (np.expm1(-ka * end) / ka - np.expm1(-k * end) / k),
        CMAX=scale * (np.exp(-k * peak) - np.exp(-ka * peak)),
        TMAX=own["MDT"] + peak,
        TROUGH=scale * (np.exp(-k * end) - np.exp(-ka * end)),
    )


def test_a_single_dose_is_measured_over_its_interval_and_the_summary_says_how_long():
    for times in ([1, 2], [1, 72]):
        exposure, own, k = exposed(IV + PROP, dose=100, interval=24, doses=1, times=times)
        check(exposure, AUC=-100 / own["CL"] * np.expm1(-24 * k), TROUGH=100 / own["VC"] * np.exp(-24 * k))
    summary = mflc.simulate(IV + PROP, dose=100, times=[1, 6], subjects=5).summary.set_index("measure")
    assert summary.loc["LENGTH", ["p5", "p95"]].tolist() == [6, 6]


def test_a_covariate_beyond_the_studys_range_gets_a_warning():
    text, study = IV + PROP + "ALLOMETRY(WT, 70)", design(2, [1], WT=[50, 50, 90, 90])
    for weight, expected in ((90, []), (3, ["WT = 3 lies outside the study's 50 to 90, so this extrapolates"])):
        result = mflc.simulate(text, study, dose=1, subjects=1, covariates={"WT": weight})
        assert [warning.message for warning in result.warnings] == expected


def test_an_infusion_is_never_shortened_or_swallowed():
    with pytest.raises(mflc.MflError, match="only an oral input"):
        exposed(ORAL, dose=100, infusion=2, times=[24])
    with pytest.raises(mflc.MflError, match="would shorten this infusion"):
        exposed(IV + PROP + "DOSE(IV, bioavailability = 0.5)", dose=100, infusion=2, times=[24])
    exposure, own, k = exposed(IV + PROP + "DOSE(IV, bioavailability = 0.5, duration = 2)", dose=100, times=[24])
    check(exposure, CMAX=-25 / own["CL"] * np.expm1(-2 * k), TMAX=2)


def test_a_drug_that_was_only_infused_gets_no_bolus_unasked():
    def simulated(rate, **options):
        study = design(3, [1, 4]).assign(RATE=lambda rows: rate * (rows["AMT"] > 0))
        return mflc.simulate(IV + PROP, study, dose=100, subjects=5, times=[1, 4], **options).table["IPRED"].tolist()

    for options in ({}, {"cmt": 1}):
        with pytest.raises(mflc.MflError, match="--infusion 2 is the study's median"):
            simulated(50, **options)
    assert simulated(50, infusion=0) == simulated(0) != simulated(50, infusion=2)


@pytest.mark.parametrize(("infusion", "warned"), [(8, False), (30, True)])
def test_infusions_that_overlap_get_a_warning(infusion, warned):
    result = mflc.simulate(IV + PROP, dose=1, interval=8, steady_state=True, infusion=infusion, subjects=1)
    assert ["overlap" in warning.message for warning in result.warnings] == [True] * warned


def test_a_short_infusion_at_steady_state():
    exposure, own, k = exposed(IV + PROP, dose=100, interval=12, steady_state=True, infusion=0.1)
    peak = 1000 / own["CL"] * np.expm1(-0.1 * k) / np.expm1(-12 * k)
    check(exposure, AUC=100 / own["CL"], CMAX=peak, TMAX=0.1, TROUGH=peak * np.exp(-11.9 * k))


def test_each_of_repeated_boluses_and_the_samples_between():
    result = mflc.simulate(IV + PROP, dose=100, interval=0.7, doses=9, subjects=5, every_interval=True)
    table = result.exposure.merge(result.individuals)
    k = table["CL"] / table["VC"]
    peak = 100 / table["VC"] * np.expm1(-0.7 * k * table["INTERVAL"]) / np.expm1(-0.7 * k)
    check(table, CMAX=peak, TMAX=0, TROUGH=peak * np.exp(-0.7 * k), AUC=-peak * np.expm1(-0.7 * k) / k)
    assert table["START"].tolist()[:9] == [0, 0.7, 1.4, 2.1, 2.8, 3.5, 4.2, 4.9, 5.6]
    # A sample at the time of a repeat is the trough before it.
    samples = result.table.groupby("ID")["IPRED"]
    np.testing.assert_allclose(samples.first(), table.query("INTERVAL == 8")["TROUGH"], rtol=1e-8)
    np.testing.assert_allclose(samples.last(), table.query("INTERVAL == 9")["TROUGH"], rtol=1e-8)
    assert result.table["TAD"][0] == 0.7


def test_doses_go_on_while_there_are_samples():
    options = {"dose": 100, "interval": 12, "steady_state": True, "times": [12, 24, 48], "subjects": 1}
    going, stopped = (mflc.simulate(IV + PROP, doses=doses, **options).table["PRED"] for doses in (None, 1))
    np.testing.assert_allclose(going, 100 / 30 / np.expm1(1.6))
    np.testing.assert_allclose(stopped, going * np.exp([0, -1.6, -4.8]))


def test_a_delayed_bolus_is_a_jump():
    text = IV + PROP + "PARAMETER(WAIT); INIT(POP_WAIT, 2); IIV(WAIT, EXP); INIT(IIV_WAIT, 0.2); DOSE(IV, lag = WAIT)"
    exposure, own, k = exposed(text, dose=100, times=[24])
    area = -100 / own["CL"] * np.expm1(-k * (24 - own["WAIT"]))
    check(exposure, 2e-5, AUC=area, CMAX=100 / own["VC"], TMAX=own["WAIT"])


def test_saturable_elimination():
    text = "ROUTE(IV); ELIMINATION(MM); INIT(POP_CLMM, 6); INIT(POP_KM, 1); INIT(POP_VC, 30); IIV(VC, EXP)\n"
    result = mflc.simulate(text + PROP + "INIT(IIV_VC, 0.1)", dose=100, times=[20], subjects=10)
    volume, last = result.individuals["VC"], result.table["IPRED"]
    first = 100 / volume
    check(result.exposure, AUC=volume / 6 * (first - last + (first**2 - last**2) / 2), CMAX=first, TROUGH=last)
    with pytest.raises(mflc.MflError, match="no solution"):
        mflc.simulate(text + PROP + "INIT(IIV_VC, 0.1)", dose=100, interval=1, steady_state=True, subjects=10)


def test_exposure_follows_covariates_occasions_and_resets():
    """Mass balance: between two records, CL times the area is the amount that was lost."""
    rows = [(0, 1, 100, 50, 1), (2, 0, 0, 50, 1), (5, 0, 0, 90, 1), (9, 0, 0, 60, 1), (0, 4, 50, 70, 2)]
    one = pd.DataFrame([*rows, (6, 0, 0, 70, 2)], columns=["TIME", "EVID", "AMT", "WT", "OCC"])
    data = pd.concat([one.assign(ID=1), one[4:].assign(ID=2)])
    text = IV + PROP + "PARAMETER(CL = POP_CL * WT / 70); IOV(CL, EXP); INIT(IOV_CL, 0.1)"
    result = mflc.simulate(text, data, replicates=3, every_interval=True)
    for replicate in (1, 2, 3):
        own, samples, found = (
            t.query(f"REP == {replicate}") for t in (result.individuals, result.table, result.exposure)
        )
        volume, clearance, level = own["VC"].to_numpy(), own["CL"].to_numpy(), samples["IPRED"].to_numpy()
        lost = -np.diff([100, *level[:3] * volume[0]])
        areas = [
            (lost / (clearance[0] * np.array([50, 90, 60]) / 50)).sum(),
            *(50 - level[3:] * volume[1:]) / clearance[1:],
        ]
        check(found, AUC=areas, TROUGH=level[2:], CMAX=[100, 50, 50] / volume)


def test_a_regimen_has_the_first_output_or_the_chosen_one():
    text = IV + PROP + "PREDICTION(IF(DVID == 1, CENTRAL / VC, CENTRAL))"
    data = design(2, [1, 2], DVID=[0, 1, 2] * 2)
    for options, output in (({}, 1), ({"covariates": {"DVID": 2}}, 2)):
        exposure, own, _ = exposed(text, data=data, dose=100, **options)
        check(exposure, DVID=output, CMAX=100 / own["VC"] if output == 1 else 100)


def test_etas_have_the_stated_covariance_and_transform():
    text = IV + PROP + "COVARIANCE(IIV, [CL, VC]); INIT(IIV_CL_IIV_VC, -0.08); IOV(VC, EXP); INIT(IOV_VC, 0.05)"
    own = mflc.simulate(text, dose=1, times=[1], subjects=20_000).individuals
    expected = [[0.2, -0.08, 0], [-0.08, 0.1, 0], [0, 0, 0.05]]
    np.testing.assert_allclose(own[["ETA_CL", "ETA_VC", "KAPPA_VC"]].cov(), expected, atol=0.006)
    np.testing.assert_allclose(own["VC"], 30 * np.exp(own["ETA_VC"] + own["KAPPA_VC"]))


@pytest.mark.parametrize(
    ("text", "deviation"),
    [
        ("ERROR(ADD); INIT(SIGMA_ADD, 0.04)", lambda t: 0.2),
        (PROP + "ESTIMATION(FOCE)", lambda t: 0.1 * t.IPRED),
        (PROP + "ERROR(COMBINED); INIT(SIGMA_ADD, 0.04)", lambda t: np.hypot(0.2, 0.1 * t.IPRED)),
        (PROP + "ERROR(POWER); INIT(POP_POWER, 0.4)", lambda t: 0.1 * t.IPRED**0.4),
        (PROP + "ERROR(IIV); INIT(IIV_RUV, 0.3)", lambda t: 0.1 * t.IPRED * np.exp(t.ETA_RUV)),
        (
            PROP + "ERROR(TIME_VARYING); REFERENCE(TAD, 3); INIT(POP_TIME_VARYING, 2)",
            lambda t: 0.1 * t.IPRED * (1 + (t.TIME < 3)),
        ),
        ("THETA(S, 0.05); ERROR(variance = (S * CL + F / 9)^2)", lambda t: 0.05 * t.CL + t.IPRED / 9),
        ("ERROR(LTBS); INIT(SIGMA_ADD, 0.25)", lambda t: 0.5),
    ],
)
def test_residual_errors_are_as_stated(text, deviation):
    result = mflc.simulate(IV + text, dose=100, times=[1, 2, 8, 20], subjects=2000)
    table = result.table.merge(result.individuals)
    errors = np.log(table["DV"] / table["IPRED"]) if "LTBS" in text else table["DV"] - table["IPRED"]
    assert stats.kstest(errors / deviation(table), "norm").pvalue > 0.01


def test_autocorrelation_halves_with_time_and_m4_truncates():
    text = IV + "ERROR(ADD); INIT(SIGMA_ADD, 1)\n"
    options = {"dose": 10, "times": [1, 2, 4], "subjects": 10_000}
    table = mflc.simulate(text + "ERROR(AUTOCORRELATED); INIT(POP_AUTOCORRELATION, 2)", **options).table
    errors, times = (table["DV"] - table["IPRED"]).to_numpy().reshape(-1, 3), np.array([1, 2, 4])
    np.testing.assert_allclose(np.cov(errors.T), 0.5 ** (np.abs(times - times[:, None]) / 2), atol=0.04)
    table = mflc.simulate(text + "BLQ(M4, 0.1)", **options).table
    assert (
        stats.kstest(stats.truncnorm.cdf(table["DV"], -table["IPRED"], np.inf, table["IPRED"]), "uniform").pvalue > 0.01
    )


def test_a_seed_gives_the_same_subjects_on_another_regimen():
    first, again, other = (mflc.simulate(ORAL, dose=1, times=[1], subjects=9, seed=seed) for seed in (4, 4, 5))
    pd.testing.assert_frame_equal(first.table, again.table)
    assert not np.isin(first.table["DV"], other.table["DV"]).any()
    longer = mflc.simulate(ORAL, dose=5, interval=8, doses=3, subjects=9, seed=4)
    pd.testing.assert_frame_equal(first.individuals, longer.individuals)


COVARIATES = "DERIVE(SIZE = WT / 70); COVARIATE(CL, SIZE, POW); INIT(POP_CLSIZE, 1); COVARIATE(VC, SEX, CAT2)\n"
COVARIATES = IV + PROP + COVARIATES + "INIT(POP_VCSEX_MALE, 2); FILTER(ID != 4)"
STUDY = design(4, [1, 6], WT=np.repeat([35, 70, 140, 999], 3), SEX=np.repeat(["female", "female", "male", "x"], 3))


def test_new_subjects_take_the_studys_covariates_and_references():
    own = mflc.simulate(COVARIATES, STUDY, dose=1, subjects=50).individuals
    assert set(zip(own["SIZE"], own["SEX"], strict=True)) == {(0.5, "female"), (1, "female"), (2, "male")}
    table = mflc.simulate(COVARIATES, STUDY, dose=2, per="wt", covariates={"wt": 210, "sex": "MALE"}, times=[3]).table
    np.testing.assert_allclose(table["PRED"], 420 / 60 * np.exp(-3 * 12 / 60))
    table = mflc.simulate(COVARIATES, STUDY, design=design(4, [3], WT=210, SEX="male")).table
    np.testing.assert_allclose(table["PRED"], [100 / 60 * np.exp(-3 * 12 / 60)] * 4)


@pytest.mark.parametrize(
    ("text", "data", "options", "message"),
    [
        (IV, STUDY, {}, "no value for SIGMA_PROP"),
        (ORAL, None, {}, "nothing to simulate"),
        (ORAL, None, {"dose": 1}, "needs times"),
        (ORAL, None, {"interval": 1}, "needs its dose"),
        (ORAL, None, {"dose": 1, "interval": 3}, "number of doses"),
        (ORAL, None, {"dose": 1, "doses": 3}, "need an interval"),
        (ORAL, None, {"dose": 1, "times": [1], "cmt": 2}, "one input"),
        (ORAL, None, {"dose": 1, "times": [1], "subjects": 10**9}, "subjects"),
        (ORAL, STUDY, {"replicates": 10**9}, "exceed"),
        (ORAL.replace("ORAL", "IVORAL") + "INIT(POP_BIO, 0.5)", None, {"dose": 1, "times": [1]}, "give cmt"),
        (COVARIATES, STUDY, {"dose": 1, "covariates": {"AGE": 3}}, "does not use AGE"),
        (COVARIATES, STUDY, {"dose": 1, "covariates": {"SEX": "mael"}}, "never"),
        (COVARIATES, STUDY, {"design": design(1, [1], WT=1, SEX="other")}, "no value for POP_VCSEX_OTHER"),
        (COVARIATES, None, {"design": design(1, [1], WT=1, SEX="female")}, "no reference value for SEX, SIZE"),
        (IV + PROP + "PARAMETER(CL = POP_CL * DOSE)", STUDY.assign(DOSE=100), {"dose": 1}, "not the regimen's"),
        (IV + PROP + "PARAMETER(CL = POP_CL * (1 + TIME / 9))", STUDY, {}, "uses TIME"),
        (IV + PROP + "PREDICTION(IF(DVID == 1, CENTRAL, 1))", STUDY.assign(DVID=[0, 1, 2] * 4), {}, "uses DVID"),
    ],
)
def test_refusals(text, data, options, message):
    with pytest.raises(mflc.MflError, match=message):
        mflc.simulate(text, data, **options).exposure  # noqa: B018


def test_the_commands_on_a_stored_fit(tmp_path):
    data = design(30, [0.5, 1, 2, 6, 12])
    data.loc[data["AMT"] == 0, "DV"] = mflc.simulate(ORAL, data).table["DV"].to_numpy()
    data.assign(ID="=" + data["ID"].astype(str), ARM="@x").to_csv(tmp_path / "data.csv", index=False)
    stored = json.loads(
        command("fit", "-e", ORAL, "--data", tmp_path / "data.csv", "--out", tmp_path / "fit", "--json").stdout
    )
    fit = mflc.load(tmp_path / "fit")
    assert stored["rse"] == pytest.approx(fit.uncertainty.relative_errors(), rel=1e-3)
    assert stored["shrinkage"] == pytest.approx(fit.shrinkage)
    assert f"{stored['rse']['POP_CL']:.1%}" in command("fit", "-e", ORAL, "--data", tmp_path / "data.csv").stdout

    samples = pd.read_csv(io.StringIO(command("simulate", tmp_path / "fit", "--replicates", 2, "--seed", 7).stdout))
    np.testing.assert_allclose(samples["DV"], mflc.simulate(fit, replicates=2, seed=7).table["DV"])
    assert samples["ID"][0] == "'=1"
    regimen = "--dose 50 --interval 12 --steady-state --subjects 20 --times 1,4:12:4".split()  # noqa: SIM905
    assert "TROUGH" in command("simulate", tmp_path / "fit/final.mfl", *regimen, "--out", tmp_path / "new").stdout
    exposure, own, samples = (
        pd.read_csv(tmp_path / f"new/{name}.csv") for name in ("exposure", "individuals", "samples")
    )
    check(exposure, AUC=50 / own["CL"])
    assert samples["TIME"].unique().tolist() == [1, 4, 8, 12]

    for table in ("parameters", "correlations", "individuals", "residuals", "vpc", "npc"):
        text = command("diagnose", tmp_path / "fit", "--table", table).stdout
        rows = json.loads(command("diagnose", tmp_path / "fit/final.mfl", "--table", table, "--json").stdout)[table]
        assert len(rows) == text.count("\n") - 1 > 0
        assert "\n=" not in text
