"""Residuals, shrinkage and predictive checks, on studies simulated here without mflc."""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats

import mflc
from mflc.runtime.evaluation.bins import edges
from mflc.runtime.evaluation.whitening import whiten

TIMES = np.array([0.5, 1, 2, 4, 8, 12])
BASE = "ROUTE(IV); INIT(POP_CL, 4); INIT(POP_VC, 30); IIV([CL, VC], EXP); INIT(IIV_CL, 0.09); INIT(IIV_VC, 0.04)\n"
TRUE = BASE + "INIT(SIGMA_PROP, 0.01)\n"


def study(subjects=200, error=lambda f, z: f * (1 + 0.1 * z), doses=(100,), seed=0, deep=0.0):
    generator, dose = np.random.default_rng(seed), np.resize(doses, subjects)[:, None]
    cl, vc = (typical * np.exp(sd * generator.standard_normal((subjects, 1))) for typical, sd in ((4, 0.3), (30, 0.2)))
    curve = dose / vc * ((1 - deep) * np.exp(-cl / vc * TIMES) + deep)
    observed = error(curve, generator.standard_normal(curve.shape))
    return pd.DataFrame(
        {
            "ID": np.repeat(np.arange(subjects), 7),
            "TIME": np.tile([0, *TIMES], subjects),
            "AMT": np.hstack([dose, 0 * curve]).ravel(),
            "DV": np.hstack([0 * dose, observed]).ravel(),
        }
    )


def at(text, data):
    return mflc.fit(text, data, evaluate=True)


def autocorrelation():
    return 0.5 ** (np.abs(TIMES - TIMES[:, None]) / 3)


CORRELATED = TRUE + "ERROR(AUTOCORRELATED); INIT(POP_AUTOCORRELATION, 3)"
ERRORS = {
    TRUE: lambda f, z: f * (1 + 0.1 * z),
    BASE + "ERROR(LTBS); INIT(SIGMA_ADD, 0.16)": lambda f, z: f * np.exp(0.4 * z),
    CORRELATED: lambda f, z: f * (1 + 0.1 * z @ np.linalg.cholesky(autocorrelation()).T),
    TRUE + "BLQ(M3, 1.2)": lambda f, z: f * (1 + 0.1 * z),
    TRUE + "BLQ(M5, 1.2)": lambda f, z: f * (1 + 0.1 * z),
}


@pytest.mark.parametrize("text", ERRORS)
def test_npde_are_standard_normal_and_the_checks_pass_under_the_true_model(text):
    fit = at(text, study(500, ERRORS[text]))
    npde = fit.residuals()["NPDE"].to_numpy()
    assert stats.kstest(npde, "norm").pvalue > 0.01
    assert npde.std() == pytest.approx(1, abs=0.04)
    assert np.abs(np.corrcoef(npde.reshape(-1, 6).T) - np.eye(6)).max() < 0.15
    assert fit.vpc(level=0.99).table["outside"].sum() <= 2
    assert fit.npc(level=0.99)["outside"].sum() <= 2


def test_a_wrong_model_fails_the_checks_even_when_fitted():
    fit = mflc.fit("ROUTE(IV); ERROR(ADD)", study(deep=0.3, error=lambda f, z: f * np.exp(0.3 * z)))
    assert fit.vpc().table["outside"].mean() > 0.4
    assert fit.npc()["outside"].sum() >= 3
    assert stats.shapiro(fit.residuals()["NPDE"]).pvalue < 1e-4


@pytest.mark.parametrize("text", list(ERRORS)[:3])
def test_weighted_residuals_by_their_definitions(text):
    fit = at(text, study(3, ERRORS[text]))
    table, logarithmic = fit.residuals(replicates=0), "LTBS" in text
    for own in fit.individuals.itertuples():
        rows, k = table[table["ID"] == own.ID], own.CL / own.VC
        f, slopes = 100 / own.VC * np.exp(-k * TIMES), np.column_stack([-k * TIMES, k * TIMES - 1])
        residual, slopes = (np.log(rows["DV"] / f), slopes) if logarithmic else (rows["DV"] - f, slopes * f[:, None])
        errors = 0.16 * np.eye(6) if logarithmic else 0.01 * np.outer(f, f)
        errors *= autocorrelation() if text == CORRELATED else np.eye(6)
        root = linalg.sqrtm(slopes @ np.diag([0.09, 0.04]) @ slopes.T + errors)
        np.testing.assert_allclose(rows["IPRED"], f)
        np.testing.assert_allclose(rows["IWRES"], np.linalg.solve(np.linalg.cholesky(errors), residual), atol=1e-8)
        expected = np.linalg.solve(root, residual + slopes @ [own.ETA_CL, own.ETA_VC])
        np.testing.assert_allclose(rows["CWRES"], expected, atol=1e-6)
    assert fit.shrinkage["EPSILON"] == pytest.approx(1 - table["IWRES"].std())
    assert fit.shrinkage["IIV_CL"] == pytest.approx(1 - fit.individuals["ETA_CL"].std() / 0.3)


def test_occasions_reach_the_parameters_the_error_and_the_shrinkage():
    data = study(12).assign(OCC=lambda d: np.where((d["TIME"] > 2) & (d["ID"] > 0), 5, 9 - d["ID"] % 2))
    text = "IOV([CL, RUV], EXP); INIT(IOV_CL, 0.04); INIT(IOV_RUV, 0.25); IIV(VC, EXP); TRANSFORM(VC, BOXCOX)\n"
    fit = at(TRUE + text + "INIT(POP_VC_BOXCOX, 2)", data)
    own, table = fit.individuals, fit.residuals(replicates=0)
    assert len(own) == 23
    np.testing.assert_allclose(own["CL"], 4 * np.exp(own["ETA_CL"] + own["KAPPA_CL"]))
    np.testing.assert_allclose(own["VC"], 30 * np.exp(np.expm1(2 * own["ETA_VC"]) / 2))
    np.testing.assert_allclose(own.query("OCC == 5")["KAPPA_CL"], fit.estimate.etas["KAPPA_CL_5"][1:], atol=1e-12)
    table = table.merge(data[["ID", "TIME", "OCC"]]).merge(own)
    np.testing.assert_allclose(table["IWRES"], (table["DV"] / table["IPRED"] - 1) / 0.1 / np.exp(table["KAPPA_RUV"]))
    assert fit.shrinkage["IOV_CL"] == pytest.approx(1 - own["KAPPA_CL"].std() / 0.2)


def test_a_sample_before_any_drug_has_no_residuals_under_a_proportional_error():
    data = study(20)
    early = pd.concat([data.query("TIME == 0").assign(TIME=-1, AMT=0), data]).sort_values(["ID", "TIME"])
    plain, table = (at(TRUE, frame).residuals() for frame in (data, early))
    assert table.query("TIME < 0")[["IWRES", "CWRES", "NPDE"]].isna().all(axis=None)
    np.testing.assert_allclose(table.query("TIME > 0")["CWRES"], plain["CWRES"], atol=1e-6)


def test_intervals_stay_within_a_parameters_range():
    text = (
        "THETA(A, 0.5, lower = 0, upper = 1); PARAMETER(CL = 4.3 * A); THETA(B, -1, upper = 0); PARAMETER(VC = -30 * B)"
    )
    fit = mflc.fit(f"ROUTE(IV); IIV([CL, VC], EXP); {text}", study(12, seed=3))
    table = fit.parameter_table(level=0.99).set_index("parameter")
    a, b, variance, z = table.loc["A"], table.loc["B"], table.loc["IIV_VC"], stats.norm.ppf(0.995) * np.array([-1, 1])
    assert a.estimate + z[1] * a.se > 1
    logits = np.log(a.estimate / (1 - a.estimate)) + z * a.se / a.estimate / (1 - a.estimate)
    assert [a.lower, a.upper] == pytest.approx(1 / (1 + np.exp(-logits)))
    assert [b.upper, b.lower] == pytest.approx(b.estimate * np.exp(z * b.rse))
    assert [variance.lower, variance.upper] == pytest.approx(variance.estimate * np.exp(z * variance.rse))
    assert np.linalg.cond(fit.correlations()) == pytest.approx(fit.uncertainty.condition_number())


def test_too_few_subjects_for_a_sandwich_get_the_hessian():
    fit = mflc.fit("ROUTE(IV); IIV(NONE)", study(1))
    assert fit.to_dict()["covariance_method"] == "hessian"
    assert fit.to_dict()["rse"]["SIGMA_PROP"] == pytest.approx((2 / 6) ** 0.5, rel=0.03)
    assert np.isfinite(fit.residuals()[["CWRES", "NPDE"]]).all(axis=None)


def test_one_sided_differences_suffice_for_many_subjects(monkeypatch):
    data = study(1000)
    fit = mflc.fit("ROUTE(IV)", data)
    errors = fit.uncertainty.standard_errors()
    monkeypatch.setattr("mflc.runtime.evaluation.curvature._MANY", 10_000)
    assert errors == pytest.approx(at(fit.mfl, data).uncertainty.standard_errors(), rel=0.01)


def test_the_vpc_has_the_studys_percentiles_and_the_models():
    data = study(300, doses=(100, 400))
    fit = at(TRUE, data)
    truth = study(40_000, seed=1).query("AMT == 0").groupby("TIME")["DV"].quantile([0.05, 0.5, 0.95]).to_numpy()
    table = fit.vpc(stratify="amt").table
    assert table["stratum"].unique().tolist() == ["AMT = 100", "AMT = 400"]
    low = data.query("AMT == 0 and ID % 2 == 0").groupby("TIME")["DV"].quantile([0.05, 0.5, 0.95])
    np.testing.assert_allclose(table["observed"][:18], low)
    np.testing.assert_allclose(table["simulated"], [*truth, *4 * truth], rtol=0.03)
    # The correction brings both doses to their median, 250.
    np.testing.assert_allclose(fit.vpc(corrected=True).table["simulated"], 2.5 * truth, rtol=0.03)
    assert fit.vpc(bins=[0, 3, 9], against="tad", percentiles=[50]).table["n"].tolist() == [900, 600]


def test_the_fraction_below_the_limit():
    data, truth = study(300), study(40_000, seed=1)
    observed, expected = ((d["DV"] < 1.2)[d["AMT"] == 0].groupby(d["TIME"]).mean() for d in (data, truth))
    check = at(TRUE + "BLQ(M3, 1.2)", data).vpc()
    np.testing.assert_allclose(check.blq["observed"], observed)
    np.testing.assert_allclose(check.blq["simulated"], expected, atol=0.01)
    assert check.table[["observed", "lower"]].min().tolist() == [1.2, 1.2]
    assert at(TRUE.replace("POP_CL, 4", "POP_CL, 3") + "BLQ(M3, 1.2)", data).vpc().blq["outside"].iloc[-1]
    removed = at(TRUE + "BLQ(M1, 1.2)", data.query("AMT > 0 or DV >= 1.2")).vpc(level=0.99)
    assert removed.blq.empty and removed.table["lower"].min() > 1.2 and removed.table["outside"].sum() <= 2


@pytest.mark.parametrize("marking", ["M1", "M6", "flag", "flag and MDV", "text", "no limit"])
def test_checks_take_in_the_samples_that_the_fit_dropped(marking, tmp_path):
    data = study(100)
    data.loc[(data["ID"] == 3) & (data["AMT"] == 0), "DV"] = 0.5  # the fit has none of this subject's samples
    low = (data["DV"] < 1.2) & (data["AMT"] == 0)
    flagged = data.assign(BLQ=1 * low, DV=data["DV"].mask(low))
    marked = {
        "flag": flagged.assign(LLOQ=1.2),
        "flag and MDV": flagged.assign(LLOQ=1.2, MDV=1 * (low | (data["AMT"] > 0))),
        "text": data.assign(DV=data["DV"].astype(str).mask(low, "<1.2")),
        "no limit": flagged,
    }.get(marking, data)
    text = TRUE + f"BLQ({marking}, 1.2)" * (marked is data)
    mflc.fit(text, marked, evaluate=True, out=tmp_path / "fit", report=False)
    limit = data["DV"][data["DV"] >= 1.2].min() if marking == "no limit" else 1.2
    fit, kept = mflc.load(tmp_path / "fit"), at(TRUE + f"BLQ(M3, {limit})", data)
    check, expected = fit.vpc(), kept.vpc()
    np.testing.assert_allclose(check.blq["observed"], low[data["AMT"] == 0].groupby(data["TIME"]).mean())
    pd.testing.assert_frame_equal(check.blq, expected.blq)
    pd.testing.assert_frame_equal(check.table, expected.table)
    assert len(check.warnings) == (marking == "no limit")
    assert len(mflc.simulate(fit).table) == 600 > fit.n_observations
    for size in (None, 300)[: 1 + (marking != "no limit")]:
        both = fit.residuals(max_samples=size).merge(kept.residuals(max_samples=size), on=["ID", "TIME"])
        assert len(both) == fit.n_observations
        np.testing.assert_allclose(both["NPDE_x"], both["NPDE_y"])


def test_a_large_study_is_checked_on_a_stated_sample():
    fit = at(TRUE, study(100))
    table = fit.residuals(max_samples=125)
    assert table["CWRES"].notna().all()
    assert table.groupby("ID")["NPDE"].count().value_counts().to_dict() == {0: 80, 6: 20}
    assert table[["CWRES", "NPDE"]].corr().iloc[0, 1] > 0.6
    assert "20 of the 100 subjects" in fit.vpc(max_samples=125).warnings[0].message


def test_curves_between_the_samples():
    fit = at(TRUE, study(5))
    table = fit.curves([1, "3"]).merge(fit.individuals)
    assert table.groupby("ID")["TIME"].max().to_dict() == pytest.approx({1: 12, 3: 12})
    np.testing.assert_allclose(table["IPRED"], 100 / table["VC"] * np.exp(-table["CL"] / table["VC"] * table["TIME"]))
    np.testing.assert_allclose(table["PRED"], 100 / 30 * np.exp(-4 / 30 * table["TIME"]))


def test_one_id_or_number_is_taken_as_it_is_typed():
    fit = at(TRUE, study(15))
    assert {*fit.curves("12")["ID"], *fit.curves(12)["ID"]} == {12}
    with pytest.raises(mflc.MflError, match="has the ID '99'"):
        fit.curves([1, 99])
    assert fit.vpc(bins=np.int64(2), stratify="").table["n"].sum() == 3 * 90


@pytest.mark.parametrize("seed", range(20))
def test_bins_find_nominal_times_and_are_never_thin(seed):
    generator = np.random.default_rng(seed)
    nominal = np.repeat([0.5, 1, 2, 4, 8, 12, 24, 48], 10)
    times = nominal * generator.uniform(0.93, 1.07, len(nominal))
    index = np.searchsorted(edges(times, None)[1:-1], times, "right")
    assert pd.Series(nominal).groupby(index).nunique().max() == 1
    scattered = generator.lognormal(0, 2, generator.integers(1, 3000)).round(seed % 4)
    counts = np.bincount(np.searchsorted(edges(scattered, None)[1:-1], scattered, "right"))
    assert counts.min() >= min(8, len(scattered)) and len(counts) <= 25


@pytest.mark.parametrize(("size", "etas", "rho"), [(1, 0, 0.0), (5, 8, 0.5), (200, 3, 0.0), (200, 3, 0.9)])
def test_whitening_is_by_the_symmetric_root(size, etas, rho):
    generator, places = np.random.default_rng(1), np.arange(size)
    deviations = np.exp(3 * generator.normal(size=(2, size)))
    spread = 5 * deviations[..., None] * generator.normal(size=(2, size, etas))
    residuals, correlation = deviations * generator.normal(size=(2, size)), np.tile(rho * (places > 0), (2, 1))
    errors = deviations[..., None] * np.linalg.cholesky(rho ** np.abs(places - places[:, None]))
    vectors, roots, _ = np.linalg.svd(np.concatenate([spread, errors], axis=2), full_matrices=False)
    expected = vectors @ (vectors.mT @ residuals[..., None] / roots[..., None])
    found = whiten(residuals, spread, deviations, correlation, correlation > 0)
    np.testing.assert_allclose(found, expected[..., 0], atol=2e-6)
