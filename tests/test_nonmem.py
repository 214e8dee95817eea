"""mflc against the stored output of 38 published NONMEM runs."""

import json

import numpy as np
import pandas as pd
import pytest
from nonmem_cases import NOT_ESTIMATED, TEXTS, random_effect, spec

import mflc
from mflc.runtime.data.dataset import read_study
from mflc.runtime.evaluation.residuals import residuals
from mflc.runtime.fitting.estimation import predict
from mflc.runtime.fitting.observations import observation_columns

# Their OFVs differ for known reasons, which docs/validation.md gives.
OTHER_FLOOR, OTHER_MODES = "midazolam_transit_oral_iv", "rifampicin_transit_iov"


def load(reference, name):
    case = json.loads((reference / "nonmem" / f"{name}.json").read_text("utf-8"))
    return case, reference / case["dataset"]


def test_every_run_has_a_text(reference):
    assert {path.stem for path in (reference / "nonmem").glob("*.json")} == set(TEXTS)
    assert {name for name in TEXTS if not load(reference, name)[0]["method"]["estimated"]} == set(NOT_ESTIMATED)


@pytest.mark.parametrize("name", [name for name in TEXTS if name not in (OTHER_FLOOR, OTHER_MODES)])
def test_at_nonmems_estimates(reference, name):
    case, data = load(reference, name)
    fit = mflc.fit(spec(case, "final"), data, evaluate=True)
    assert fit.n_observations == case["n_observations"]
    assert fit.ofv == pytest.approx(case["ofv"], abs=0.05)

    model = fit.model
    study = read_study(data, model.data)
    etas = fit.estimate.etas
    # NONMEM's own integration error shows in how far an independent calculation was from it.
    noise = 2 * case["verification"].get("max_abs_eta_difference", 0)
    if file := case["files"]["individuals"]:
        subjects = pd.read_csv(reference / "nonmem" / file, index_col="ID").loc[[int(float(i)) for i in study.ids]]
        for column in subjects.filter(regex="^eta_"):
            _, parameter, sign = random_effect(column)
            np.testing.assert_allclose(sign * etas[f"ETA_{parameter}"], subjects[column], atol=1e-3 + noise, rtol=0)
    if file := case["files"]["records"]:
        rows = study.lines[study.records["scored"]] - 1
        records = pd.read_csv(reference / "nonmem" / file, index_col="ROW").loc[rows]
        floor = 1e-7 * records["PRED"].max()
        np.testing.assert_allclose(predict(model, study), records["PRED"], rtol=1e-4, atol=floor)
        np.testing.assert_allclose(predict(model, study, etas), records["IPRED"], rtol=1e-3, atol=floor)


@pytest.mark.parametrize("name", [name for name in TEXTS if name not in (*NOT_ESTIMATED, OTHER_MODES)])
def test_a_refit_from_nonmems_initial_values_is_no_worse(reference, name):
    case, data = load(reference, name)
    assert mflc.fit(spec(case, "initial"), data).ofv <= case["ofv"] + 0.1


def test_without_the_floor_under_its_zeros_midazolam_has_nonmems_ofv(reference, monkeypatch):
    def without_floor(model, study):
        return observation_columns(model, study) | {"floor": np.zeros(len(study.records))}

    monkeypatch.setattr("mflc.runtime.fitting.assembly.observation_columns", without_floor)
    case, data = load(reference, OTHER_FLOOR)
    assert mflc.fit(spec(case, "final"), data, evaluate=True).ofv == pytest.approx(case["ofv"], abs=0.05)


def test_rifampicins_typical_predictions_are_nonmems(reference):
    """Its fit takes minutes, so benchmarks/nonmem.py makes that."""
    case, data = load(reference, OTHER_MODES)
    records = pd.read_csv(reference / "nonmem" / case["files"]["records"])
    np.testing.assert_allclose(mflc.predict(spec(case, "final"), data)["PRED"], records["PRED"], rtol=2e-4)


@pytest.mark.parametrize("name", ["bbr_oral", "expo_2cpt_covariates", "moxonidine_first_dose", "theo_focei"])
def test_weighted_residuals_are_nonmems(reference, name):
    case, data = load(reference, name)
    fit = mflc.fit(spec(case, "final"), data, evaluate=True)
    records = pd.read_csv(reference / "nonmem" / case["files"]["records"])
    table = residuals(fit.estimate, read_study(data, fit.model.data))
    np.testing.assert_allclose(table["CWRES"], records["CWRES"], atol=1e-3)
