"""Several outputs, counts and binary outcomes: likelihoods against SciPy, and that nothing mixes two outputs."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import mflc
from mflc.runtime.soundness import flaws

EXAMPLES = Path(__file__).parents[1] / "examples"
DRUG = "ROUTE(ORAL); INIT(POP_CL, 5); INIT(POP_VC, 40); INIT(POP_MAT, 0.8); IIV(CL, EXP); INIT(IIV_CL, 0.1)\n"
LEVEL = "PARAMETER(LEVEL); INIT(POP_LEVEL, 50); IIV(LEVEL, EXP); INIT(IIV_LEVEL, 0.05)\n"
TWO = DRUG + LEVEL + "PREDICTION(LEVEL, dvid = 2)\n"
# Each with a value for every parameter. $ is where an output's number goes.
ERRORS = (
    "ERROR(PROP@); INIT(SIGMA_PROP$, 0.05)",
    "ERROR([LTBS, IIV]@); INIT(SIGMA_ADD$, 0.1); INIT(IIV_RUV$, 0.2)",
    "ERROR([COMBINED, AUTOCORRELATED]@); INIT(SIGMA_PROP$, 0.05); INIT(SIGMA_ADD$, 0.3); INIT(POP_AUTOCORRELATION$, 3)",
    "ERROR([PROP, TIME_VARYING]@); INIT(SIGMA_PROP$, 0.05); INIT(POP_TIME_VARYING$, 2)",
)


@pytest.fixture(scope="module")
def data():
    return pd.read_csv(EXAMPLES / "response.csv", na_values=".")


def error(text, dvid=None):
    return text.replace("@", f", dvid = {dvid}" * bool(dvid)).replace("$", "_2" * (dvid == 2)) + "\n"


@pytest.mark.parametrize(("first", "second"), [(0, 1), (1, 2), (2, 2), (3, 3)])
def test_outputs_that_share_no_parameter_are_judged_as_if_apart(data, first, second):
    both = mflc.fit(TWO + error(ERRORS[first], 1) + error(ERRORS[second], 2), data, evaluate=True)
    drug = mflc.fit(DRUG + error(ERRORS[first]) + "FILTER(DVID == 1)", data, evaluate=True)
    only = "PREDICTION(LEVEL); FILTER(DVID == 2 OR AMT > 0)"
    level = mflc.fit(LEVEL + error(ERRORS[second]) + only, data, evaluate=True)
    assert both.ofv == pytest.approx(drug.ofv + level.ofv, abs=1e-3)
    assert both.estimate.jacobian == pytest.approx(drug.estimate.jacobian + level.estimate.jacobian)
    table, columns = both.residuals(replicates=0), ["IPRED", "IWRES", "CWRES"]
    for dvid, name, alone in ((1, "EPSILON", drug), (2, "EPSILON_2", level)):
        own = table.loc[table["DVID"] == dvid, columns]
        np.testing.assert_allclose(own, alone.residuals(replicates=0)[columns], rtol=2e-3, atol=2e-3)
        assert both.shrinkage[name] == pytest.approx(alone.shrinkage["EPSILON"], abs=1e-3)


def test_each_output_is_simulated_with_its_own_error(data):
    text = TWO + error(ERRORS[2], 2) + "ERROR(LTBS, dvid = 1); INIT(SIGMA_ADD, 0.5)"
    table = mflc.simulate(text, data, replicates=100).table
    drug, level = (table[table["DVID"] == dvid] for dvid in (1, 2))
    assert np.log(drug["DV"] / drug["IPRED"]).var() == pytest.approx(0.5, rel=0.05)
    z = (level["DV"] - level["IPRED"]) / np.sqrt(0.3 + 0.05 * level["IPRED"] ** 2)
    assert z.var() == pytest.approx(1, rel=0.05)
    assert np.corrcoef(z[level["TIME"] == 2], z[level["TIME"] == 4])[0, 1] == pytest.approx(2 ** (-2 / 3), abs=0.05)
    assert set(mflc.simulate(text, dose=100, times=[1, 24], subjects=3).summary["DVID"]) == {1, 2}


def test_each_output_has_its_own_error_search(data):
    text = "ROUTE(ORAL); EFFECTCOMP(EMAX); IIV([CL, VC, B, EC_50], EXP); ERROR([PROP, ADD])"
    assert mflc.expand(text).n_models == 4
    run = mflc.run(text, data)
    assert {k: e.form for k, e in run.final.model.errors.items()} == {1: "PROP", 2: "ADD"}
    assert set(run.certainty.features) == {f"ERROR({form},dvid={k})" for form in ("ADD", "PROP") for k in (1, 2)}


def test_a_stated_limit_is_the_drugs_alone(data):
    fit = mflc.fit(TWO + "BLQ(M1, 1)", data.assign(DV=data["DV"] / np.where(data["DVID"] == 2, 1000, 1)), evaluate=True)
    assert fit.n_observations == ((data["DVID"] == 2) | (data["DV"] >= 1)).sum()


@pytest.mark.parametrize(
    ("text", "change", "words"),
    [
        (TWO, lambda d: d.drop(columns="DVID"), "has no DVID"),
        (TWO, lambda d: d.replace({"DVID": {2: 3}}), "has DVID 3"),
        (TWO, lambda d: d.replace({"DVID": {2: np.nan}}), "has no DVID"),
        (TWO, lambda d: d.assign(DVID=d["DVID"].map({1: "cp", 2: "pca"})), "holds text"),
        (TWO, lambda d: d[d["DVID"] == 1], "no sample has DVID 2"),
        (DRUG + "DIRECTEFFECT(EMAX); PREDICTION(RESPONSE)", lambda d: d, "more than one DVID"),
        (LEVEL + "PREDICTION(LEVEL)", lambda d: d, "more than one DVID"),
        (DRUG + "PREDICTION(CENTRAL / VC)", lambda d: d, "more than one DVID"),
        (DRUG + "PREDICTION(CENTRAL / VC)", lambda d: d.rename(columns={"DVID": "CMT"}), "more than one"),
        (DRUG, lambda d: d.assign(DVID=d["DVID"] - 1), "more than one DVID"),
        (DRUG, lambda d: d.replace({"DVID": {1: np.nan}}), "more than one DVID"),
        (TWO + "ERROR(POISSON, dvid = 2)", lambda d: d, "whole number"),
        (TWO + "ERROR(BINARY, dvid = 2)", lambda d: d.round(), "0 or 1"),
    ],
)
def test_no_sample_is_scored_as_another_kind(data, text, change, words):
    with pytest.raises(mflc.MflError, match=words):
        mflc.fit(text, change(data))


def test_a_first_spec_keeps_the_lowest_dvid_even_if_it_is_zero(data, tmp_path):
    data.assign(DVID=data["DVID"] - 1).to_csv(tmp_path / "data.csv", index=False)
    assert "DVID == 0)" in mflc.init(tmp_path / "data.csv", route="ORAL")


def test_a_prediction_may_tell_outputs_apart_by_any_column(data):
    text = DRUG + "PREDICTION(IF(KIND == 7, 50, CENTRAL / VC))"
    found = mflc.predict(text, data.assign(KIND=data["DVID"] + 5))
    assert (found["PRED"] == 50).sum() == (data["DVID"] == 2).sum()


def test_a_limit_on_every_row_drops_no_binary_zero_and_a_limit_of_zero_no_negative_response(data):
    events = pd.read_csv(EXAMPLES / "binary.csv", na_values=".").assign(LLOQ=1e-3)
    text = DRUG + "DIRECTEFFECT(LINEAR); BLQ(M1)\n"
    assert mflc.fit(text + "ERROR(BINARY, dvid = 2)", events, evaluate=True).n_observations == events["DV"].count()
    signed = data.assign(DV=data["DV"] - 30 * (data["DVID"] == 2), LLOQ=1e-3 * (data["DVID"] == 1))
    assert mflc.fit(text + "ERROR(ADD, dvid = 2)", signed, evaluate=True).n_observations == data["DV"].count()


def test_each_outputs_additive_error_is_judged_by_its_own_samples(data):
    """The same variance is nothing beside the response, and counts beside the drug."""
    text = TWO + "ERROR(COMBINED); INIT(SIGMA_ADD, 1e-4); INIT(SIGMA_ADD_2, 1e-4)"
    assert list(dict(flaws(mflc.fit(text, data, evaluate=True).estimate))) == ["SIGMA_ADD_2"]


OUTCOMES = {
    "POISSON": ("EXP", lambda y, x: stats.poisson.logpmf(y, np.exp(x)), np.exp),
    "BINARY": ("EXPIT", lambda y, x: stats.bernoulli.logpmf(y, special.expit(x)), stats.logistic.pdf),
}


@pytest.mark.parametrize("form", OUTCOMES)
def test_a_formula_alone_has_laplaces_likelihood(form):
    link, density, curvature = OUTCOMES[form]
    data = pd.read_csv(EXAMPLES / "counts.csv")
    data["DV"] = data["DV"] if form == "POISSON" else 1 * (data["DV"] > 4)
    text = f"""THETA(A, 0.5); THETA(S, 0); PARAMETER(X = A); IIV(X, ADD); ERROR({form})
    PREDICTION({link}(X + S * TIME))"""

    def laplace(a, s, variance):
        total = 0.0
        for _, own in data.groupby("ID"):
            y, x = own["DV"].to_numpy(), a + s * own["TIME"].to_numpy()
            mode = optimize.minimize_scalar(lambda eta, y=y, x=x: eta**2 / variance - 2 * density(y, x + eta).sum())
            total += mode.fun + np.log1p(variance * curvature(x + mode.x).sum())
        return total

    fit = mflc.fit(text, data)
    best = np.array([fit.parameters[name] for name in ("A", "S", "IIV_X")])
    assert fit.converged
    assert fit.ofv == pytest.approx(laplace(*best), abs=1e-3)
    assert all(laplace(*(best + sign * step)) > fit.ofv for step in 0.03 * np.eye(3) for sign in (-1, 1))
    drawn = mflc.simulate(fit, replicates=50).table
    assert (drawn["DV"] % 1 == 0).all()
    assert drawn["DV"].mean() == pytest.approx(drawn["IPRED"].mean(), rel=0.03)
    assert "~" in str(mflc.show(text))
    assert "prediction" in mflc.show(text).svg


def test_the_searches_find_a_counts_eta_and_covariate():
    model = mflc.run(EXAMPLES / "counts.mfl").final.model
    assert [eta.parameter for eta in model.iiv.etas] == ["BASE"]
    assert [(effect.parameter, effect.covariate) for effect in model.covariates] == [("BASE", "AGE")]


def test_a_binary_response_is_the_odds_and_its_vpc_the_share_of_events():
    fit = mflc.run(EXAMPLES / "binary.mfl").final
    rows, table = fit.residuals(replicates=0), fit.vpc(replicates=50).table
    before = rows[(rows["DVID"] == 2) & (rows["TIME"] == 0)]
    np.testing.assert_allclose(before["PRED"], fit.parameters["POP_B"] / (1 + fit.parameters["POP_B"]))
    events = table[table["DVID"] == 2]
    assert np.average(events["observed"], weights=events["n"]) == pytest.approx(rows["DV"][rows["DVID"] == 2].mean())


def test_a_probability_out_of_range_is_named():
    data = pd.read_csv(EXAMPLES / "counts.csv").assign(DV=lambda d: 1 * (d["DV"] > 5) * (d["ARM"] < 50))
    fit = mflc.fit("THETA(A, 0.5); THETA(S, -0.01); PREDICTION(A + S * ARM); ERROR(BINARY)", data, evaluate=True)
    assert [w.code for w in fit.warnings] == ["outcome-range"]


def test_the_data_check_needs_no_doses_and_tells_outputs_apart():
    assert mflc.check(EXAMPLES / "counts.mfl").data.n_doses == 0
    assert mflc.check(EXAMPLES / "response.mfl").data.notes[1].startswith("DVID 2: 144 of the observations")
