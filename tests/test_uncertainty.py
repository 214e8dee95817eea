import json
from dataclasses import replace
from itertools import combinations_with_replacement
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from nonmem_cases import spec, standard_errors

import mflc
from mflc.runtime.data.dataset import read_study
from mflc.runtime.evaluation.uncertainty import uncertainty_of
from mflc.runtime.fitting.estimation import evaluate
from mflc.runtime.soundness import flaws, is_sound
from mflc.runtime.work import sharing

THEOPHYLLINE = pd.read_csv(Path(__file__).parents[1] / "examples/theophylline.csv", na_values=".")
MODEL = "ROUTE(ORAL); ERROR(ADD); IIV([CL, VC, MAT], EXP)\n"


def fitted(text, data=THEOPHYLLINE, **options):
    estimate = mflc.fit(text, data, **options).estimate
    return estimate, read_study(data, estimate.model.data)


def published(reference, name):
    case = json.loads((reference / "nonmem" / f"{name}.json").read_text("utf-8"))
    return case, *fitted(spec(case, "final"), reference / case["dataset"], evaluate=True)


# The other four that ended without a warning are compared with a third calculation by benchmarks/standard_errors.py.
@pytest.mark.parametrize(
    "name",
    [
        *("acop_bolus_2cpt_single", "acop_oral_2cpt", "bauer_infusion_covariates_full", "bbr_oral", "ferx_blq_m3"),
        *("bauer_infusion_covariates_reduced", "expo_2cpt_allometry", "expo_2cpt_covariates", "pheno_block"),
        *("pheno_block_exp_weight", "pheno_covariates", "theo_focei", "warfarin_1cpt"),
    ],
)
def test_standard_errors_are_nonmems(reference, name):
    case, estimate, study = published(reference, name)
    method = "sandwich" if case["covariance_estimator"] == "sandwich" else "hessian"
    errors = uncertainty_of(estimate, study).standard_errors(method)
    assert errors == pytest.approx(standard_errors(case), rel=0.05 if name == "theo_focei" else 0.01)


def test_a_fit_that_nonmem_finds_near_a_boundary_is_unsound_and_has_no_error_there(reference):
    case, estimate, study = published(reference, "pheno_iov_block")
    assert "boundary" in case["minimization"]
    found = uncertainty_of(estimate, study)
    assert "correlation of 1.000" in found.failure == is_sound(estimate).reason
    errors = found.standard_errors()
    assert np.isnan(found.condition_number()) and errors["POP_CL"] > 0
    assert all(np.isnan(errors[name]) for name, _ in flaws(estimate))


def bolus_study(loading):
    """The eta of VC is this multiple of CL's. The errors are the same for all, so nothing else varies."""
    eta, time = np.linspace(-0.6, 0.6, 20).repeat(6), np.tile([0, 0.5, 1, 3, 6, 12], 20)
    cl, vc = 4 * np.exp(eta), 30 * np.exp(loading * eta)
    noise = 0.1 * np.tile([0, 1, -1, 1, -1, 1], 20) * np.resize([1, -1], 20).repeat(6)
    dv = 100 / vc * np.exp(-cl / vc * time) * (1 + noise) * (time > 0)
    return pd.DataFrame({"ID": np.arange(20).repeat(6), "TIME": time, "AMT": 100 * (time == 0), "DV": dv})


@pytest.mark.parametrize(
    ("loading", "text", "smaller", "lost"),
    [
        (0, "IIV([CL, VC], EXP)", "IIV(CL, EXP)", "IIV_VC"),
        (0, "IIV(CL, EXP); THETA(A, 20, upper = 28); PARAMETER(VC = A)", "IIV(CL, EXP); FIX(POP_VC, 28)", "A"),
        (0.7, "", "IIV(CL, EXP); THETA(B, 1); PARAMETER(VC = POP_VC * (CL / POP_CL)^B)", "IIV_CL_IIV_VC"),
    ],
)
def test_errors_at_a_boundary_are_those_of_the_smaller_model(loading, text, smaller, lost):
    found, truth = (uncertainty_of(*fitted(f"ROUTE(IV); {t}", bolus_study(loading))) for t in (text, smaller))
    assert truth.shortfall is None and f"no standard error for {lost}, and" in found.shortfall
    for method in ("sandwich", "hessian"):
        errors, expected = found.standard_errors(method), truth.standard_errors(method)
        for name in errors.keys() & expected.keys():
            assert errors[name] == pytest.approx(expected[name], rel=0.02), name


@pytest.mark.parametrize("method", ["FOCEI", "FOCE", "LAPLACE"])
def test_against_second_differences_of_the_ofv(method):
    estimate, study = fitted(f"{MODEL}ESTIMATION({method})".replace("ADD", "COMBINED"))
    found = uncertainty_of(estimate, study)
    steps = np.diag(0.01 * found.values)

    def shares(step):
        values = dict(zip(found.names, found.values + step, strict=True))
        settings = tuple(replace(s, value=values[s.name]) for s in estimate.model.settings)
        return evaluate(replace(estimate.model, settings=settings), study).subject_ofvs

    scores = np.array([(shares(a) - shares(-a)) / (2 * a.sum()) for a in steps])
    hessian = np.zeros_like(steps)
    for (i, a), (j, b) in combinations_with_replacement(enumerate(steps), 2):
        change = shares(a + b) + shares(-a - b) - shares(a - b) - shares(b - a)
        hessian[i, j] = hessian[j, i] = change.sum() / (4 * a.sum() * b.sum())
    inverse = np.linalg.inv(hessian)
    sandwich = inverse @ scores @ scores.T @ inverse
    np.testing.assert_allclose(found.hessian.diagonal() ** 0.5, (2 * inverse.diagonal()) ** 0.5, rtol=0.02)
    np.testing.assert_allclose(found.sandwich.diagonal() ** 0.5, sandwich.diagonal() ** 0.5, rtol=0.02)
    spread = sandwich.diagonal() ** 0.5
    eigenvalues = np.linalg.eigvalsh(sandwich / np.outer(spread, spread))
    assert found.condition_number() == pytest.approx(eigenvalues[-1] / eigenvalues[0], rel=0.05)


def test_relative_errors_do_not_depend_on_units():
    rescaled = THEOPHYLLINE.assign(DV=THEOPHYLLINE["DV"] * 1e4, TIME=THEOPHYLLINE["TIME"] * 60)
    first, second = (uncertainty_of(*fitted(MODEL, data)).relative_errors() for data in (THEOPHYLLINE, rescaled))
    assert first == pytest.approx(second, rel=0.02)


def test_significant_digits_measure_the_way_to_the_optimum():
    estimate, study = fitted(MODEL)
    settings = [replace(s, value=s.value * 1.05) if s.name == "SIGMA_ADD" else s for s in estimate.model.settings]
    off = evaluate(replace(estimate.model, settings=tuple(settings)), study)
    assert uncertainty_of(off, study).significant_digits == pytest.approx(-np.log10(0.05), abs=0.1)
    assert uncertainty_of(estimate, study).significant_digits > 2


@pytest.mark.parametrize(
    ("text", "failure"),
    [
        ("THETA(A, 1, lower = 0); PARAMETER(CL = POP_CL * A)", "not positive definite"),
        ("THETA(A, 1); PARAMETER(CL = POP_CL * IF(WT > 500, A, 1))", "nothing about A"),
        ("THETA(A, 0.5, lower = 0, upper = 0.9); PARAMETER(CL = A)", "A is at its bound"),
    ],
)
def test_no_errors_for_what_the_data_cannot_settle(text, failure):
    assert failure in uncertainty_of(*fitted(MODEL + text)).failure


def test_errors_on_a_corner_of_laplaces_ofv_are_near_the_marginal_likelihoods(reference):
    values = {"POP_CL": 5.164913, "POP_QP1": 2.029461, "POP_VC": 4.908842, "POP_VP1": 10.76686, "IIV_CL": 0.1615647}
    values |= {"IIV_QP1": 0.0646274, "IIV_VC": 0.1238569, "IIV_VP1": 0.1390729, "SIGMA_PROP": 0.0692552}
    text = "ROUTE(IV); BLQ(M3); PERIPHERALS(1); IIV([CL, QP1, VC, VP1], EXP)"
    text += "".join(f"; INIT({name}, {value})" for name, value in values.items())
    laplace, sampled = (
        mflc.fit(text + more, reference / "datasets/bauer_blq.csv", evaluate=True).uncertainty
        for more in ("", "; ESTIMATION(SAEM)")
    )
    assert laplace.failure is None
    assert "rough" in laplace.shortfall and sampled.shortfall is None
    # The fixed effects. Two variances are so ill determined that their curvature differs between the two OFVs.
    np.testing.assert_allclose(laplace.hessian.diagonal()[:4] ** 0.5, sampled.hessian.diagonal()[:4] ** 0.5, rtol=0.15)


def test_no_errors_where_a_lag_ends_on_a_sample(reference):
    # Differences across that corner gave the lag a hundredth of the bootstrap's standard error.
    text = "ROUTE(IVORAL); LAGTIME(ON); ERROR(COMBINED); IIV([CL, VC], EXP)"
    found = mflc.fit(text, reference / "datasets/midazolam_oral_iv.csv").to_dict()
    assert found["standard_errors"] == {} and "corner" in found["covariance_failure"]


def test_evidence_keeps_to_the_workers_of_its_fit(monkeypatch):
    monkeypatch.setattr(sharing, "usable_cores", lambda: pytest.fail("asked for all cores"))
    for result in (mflc.fit(MODEL, THEOPHYLLINE, workers=1), mflc.run(MODEL, THEOPHYLLINE, workers=1)):
        assert result.final.table["se"].notna().all() and result.final.residuals()["NPDE"].notna().all()
