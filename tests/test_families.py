"""Responses, metabolites and binding models: their equations against SciPy, their fits against NONMEM."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from nonmem_cases import TEXTS, spec
from scipy.integrate import solve_ivp
from simulation import dose, in_time, inits, samples, table, typical

import mflc
from mflc.compiler.writer import write

EXAMPLES = Path(__file__).parents[1] / "examples"
TIMES = np.array([0.01, 0.4, 1.5, 3, 8, 20, 60])
PK = {"CL": 4.0, "VC": 30.0}
RESPONSE = """
ROUTE(ORAL); IIV([CL, VC, B], EXP); ERROR(ADD, dvid = 2)
"""


def predicted(text, values, outputs=(1, 2), given=None):
    rows = in_time(given or dose(0), *(row for dvid in outputs for row in samples(*TIMES, DVID=dvid)))
    found = mflc.predict(typical(text, values), table(rows))
    return [found["PRED"][found["DVID"] == dvid].to_numpy() for dvid in outputs]


def solved(slope, start, step=np.inf):
    options = {"rtol": 1e-10, "atol": 1e-14, "max_step": step}
    return solve_ivp(slope, (0, TIMES[-1]), start, "LSODA", TIMES, **options).y


@pytest.mark.parametrize("absorption", ["ABSORPTION(FO)", "ABSORPTION(ZO)", "TRANSITS(1, NODEPOT)"])
def test_a_presystemic_metabolite_is_pharmpys_split_of_a_larger_dose(absorption):
    share, whole = 0.3, 100 / 0.7
    arriving = {
        "ABSORPTION(FO)": lambda t: np.exp(-t),
        "ABSORPTION(ZO)": lambda t: (t < 2) / 2,
        "TRANSITS(1, NODEPOT)": lambda t: 4 * t * np.exp(-2 * t),
    }[absorption]

    def slope(t, x):
        inflow, exchange = whole * arriving(t), 5 * (x[1] / 12 - x[2] / 50)
        formed = share * inflow + 4 * x[0] / 30
        return [(1 - share) * inflow - 4 * x[0] / 30, formed - 9 * x[1] / 12 - exchange, exchange]

    values = PK | {"MDT" if "TRANSITS" in absorption else "MAT": 1, "FPRE": share}
    values |= {"CLM": 9, "VM": 12, "QPM1": 5, "VPM1": 50}
    drug, metabolite = predicted(f"{absorption}; METABOLITE(PSC); PERIPHERALS(1, MET)", values)
    amounts = solved(slope, [0, 0, 0])
    np.testing.assert_allclose(drug, amounts[0] / 30, 1e-6)
    np.testing.assert_allclose(metabolite, amounts[1] / 12 * (1 - share), 1e-6)


def test_an_effect_compartment_at_steady_state_in_the_units_of_dv():
    k, rate = 4 / 30, 1 / 2.5
    carried = [np.exp(-x * TIMES) / -np.expm1(-x * 70) for x in (k, rate)]
    level = 1000 * 100 / 30 * rate / (rate - k) * (carried[0] - carried[1])
    text = 'ROUTE(IV); UNITS(AMT = "mg", DV = "ng/mL"); EFFECTCOMP(LOGLIN)'
    _, response = predicted(text, PK | {"MET": 2.5, "B": 8, "SLOPE": 3}, given=dose(0, SS=1, II=70))
    np.testing.assert_allclose(response, 3 * np.log(level + np.exp(8 / 3)), 1e-9)


def test_a_sigmoid_effect_on_degradation_beside_a_metabolite():
    def slope(t, x):
        level = 100 / 30 * np.exp(-4 / 30 * t)
        return [(8 - (1 + 2 * level**0.7 / (1.5**0.7 + level**0.7)) * x[0]) / 3]

    values = PK | {"B": 8, "E_MAX": 2, "EC_50": 1.5, "N": 0.7, "MET": 3, "CLM": 9, "VM": 12}
    (response,) = predicted("ROUTE(IV); METABOLITE(BASIC); INDIRECTEFFECT(SIGMOID, DEGRADATION)", values, [3])
    np.testing.assert_allclose(response, solved(slope, [8])[0], 1e-6)


def test_a_turnover_reaches_its_steady_state_and_returns_to_its_baseline_at_a_reset():
    def slope(t, x, interval):
        level = 100 / 30 * np.exp(-4 / 30 * t) / -np.expm1(-4 / 30 * interval)
        return [(8 * (1 - 0.8 * level / (1.5 + level)) - x[0]) / 40]

    start = 8
    for _ in range(12):
        start = solved(lambda t, x: slope(t, x, 60), [start])[0, -1]
    rows = samples(*TIMES, DVID=2)
    data = table([dose(0, SS=1, II=60), *rows, dose(0, EVID=4), *rows])
    values = PK | {"B": 8, "E_MAX": -0.8, "EC_50": 1.5, "MET": 40}
    found = mflc.predict(typical("ROUTE(IV); INDIRECTEFFECT(EMAX, PRODUCTION)", values), data)["PRED"]
    expected = solved(lambda t, x: slope(t, x, 60), [start]), solved(lambda t, x: slope(t, x, np.inf), [8])
    np.testing.assert_allclose(found, np.ravel(expected), 1e-6)


def test_steady_states_add_up_only_where_the_model_is_linear():
    def response(text, *doses):
        values = PK | {"B": 8, "SLOPE": 0.5, "MET": 3}
        return mflc.predict(typical(f"ROUTE(IV); {text}", values), table([*doses, *samples(13, 20, DVID=2)]))["PRED"]

    linear, both = "INDIRECTEFFECT(LINEAR, PRODUCTION)", (dose(0, SS=1, II=24), dose(12, SS=2, II=24))
    np.testing.assert_allclose(response(linear, *both), response(linear, dose(12, SS=1, II=12)), 1e-7)
    for text in ("INDIRECTEFFECT(LINEAR, DEGRADATION)", "TMDD(QSS); EFFECTCOMP(LINEAR)"):
        with pytest.raises(mflc.MflError, match="SS = 2 adds up"):
            response(text, *both)


QUANTITIES = "".join(
    f"PREDICTION({name}, dvid = {k});" for k, name in enumerate(("DRUG_TOT", "TARGET", "TARGET_TOT", "COMPLEX"), 2)
)
BINDING = PK | {"R_0": 0.9, "KINT": 0.3, "KDEG": 0.15}


def bound(kon, koff):
    def slope(_, x):
        binding = kon * x[0] * x[1] - koff * x[2]
        return [-4 / 30 * x[0] - binding, 0.15 * (0.9 - x[1]) - binding, binding - 0.3 * x[2]]

    drug, target, complexed = solved(slope, [100 / 30, 0.9, 0])
    return drug, drug + complexed, target, target + complexed, complexed


@pytest.mark.parametrize(("kon", "koff"), [(1.0, 0.2), (4 / 30 * 1e6, 4 / 30 * 1e5), (4 / 30 * 1e6, 1.0)])
def test_full_binding_however_fast(kon, koff):
    found = predicted(f"ROUTE(IV); TMDD(FULL); {QUANTITIES}", BINDING | {"KON": kon, "KOFF": koff}, range(1, 6))
    np.testing.assert_allclose(found, bound(kon, koff), 1e-5, 1e-12)


def test_quasi_steady_state_is_the_limit_of_fast_binding():
    found = predicted(f"ROUTE(IV); TMDD(QSS); {QUANTITIES}", BINDING | {"KDC": 0.1}, range(1, 6))
    np.testing.assert_allclose(found, bound(1e8, 1e7), 1e-5)


BUILT_IN = {
    "warfarin_pkpd_turnover": lambda text: (
        """
        TRANSITS(1); INIT(POP_MDT, {one_transit}); INIT(POP_MAT, {mat}); INIT(POP_CL, {cl}); INIT(POP_VC, {v})
        INDIRECTEFFECT(EMAX, PRODUCTION); PARAMETER([BASE, IC50, KOUT]); THETA(IMAX, {imax}, lower = 0, upper = 1)
        PARAMETER(B = BASE, EC_50 = IC50, MET = 1 / KOUT, E_MAX = -IMAX); IIV([CL, VC, IC50, KOUT, BASE], EXP)
        INIT(POP_BASE, {base}); INIT(POP_IC50, {ic50}); INIT(POP_KOUT, {kout})
        ERROR(COMBINED, dvid = 1); INIT(SIGMA_PROP, {var_prop}); INIT(SIGMA_ADD, {var_add})
        ERROR(ADD, dvid = 2); INIT(SIGMA_ADD_2, {var_pd})"""
    ),
    "morphine_parent_metabolite": lambda text: (
        text[: text.index("COMPARTMENT(M3G)")]
        + """METABOLITE(BASIC); FLOW(CENTRAL -> MET_CENTRAL, CLF * DRUG); FLOW(CENTRAL -> OUT, CL * DRUG)
        DOSE(IV, bioavailability = IF(POP == 3, 0.88, 1)); IIV([CL, VC, VP1, CLF, CLM, VM], EXP)
        INIT(SIGMA_ADD, {var_log_parent}); INIT(SIGMA_ADD_2, {var_log_metabolite})"""
    ),
}


@pytest.mark.parametrize("name", BUILT_IN)
def test_nonmems_runs_with_built_in_features(reference, name, monkeypatch):
    case = json.loads((reference / "nonmem" / f"{name}.json").read_text("utf-8"))
    monkeypatch.setitem(TEXTS, name, BUILT_IN[name](TEXTS[name]))
    data = reference / case["dataset"]
    assert mflc.fit(spec(case, "final"), data, evaluate=True).ofv == pytest.approx(case["ofv"], abs=0.05)
    assert mflc.fit(spec(case, "initial"), data).ofv < case["ofv"] + 0.05


def test_the_metabolite_search_finds_the_true_model_and_its_folder_reopens(tmp_path):
    run = mflc.run(EXAMPLES / "metabolite.mfl", out=tmp_path / "run")
    assert run.final.structure.endswith("METABOLITE(PSC);PERIPHERALS(1,MET)")
    assert run.final.parameters["POP_FPRE"] == pytest.approx(0.3, abs=0.05)
    assert mflc.fit(tmp_path / "run" / "final.mfl", evaluate=True).ofv == pytest.approx(run.final.ofv, abs=1e-3)
    assert mflc.load(tmp_path / "run").final.model == run.final.model


def test_a_sequential_fit_keeps_the_drugs_own_estimates():
    data, text = EXAMPLES / "response.csv", RESPONSE + "EFFECTCOMP(EMAX)"
    alone = mflc.fit("ROUTE(ORAL); IIV([CL, VC], EXP); FILTER(DVID == 1)", data).parameters
    joint, staged = mflc.fit(text, data), mflc.fit(text + "; ESTIMATION(FOCEI, response = SEQUENTIAL)", data)
    assert {name: staged.parameters[name] for name in alone} == pytest.approx(alone, rel=5e-3)
    assert joint.ofv < staged.ofv - 0.05
    assert staged.bic - staged.ofv == pytest.approx(joint.bic - joint.ofv)


def test_a_sequential_fit_carries_the_drugs_errors_into_the_response():
    data, text = EXAMPLES / "response.csv", RESPONSE + "EFFECTCOMP(EMAX)"
    alone = mflc.fit("ROUTE(ORAL); IIV([CL, VC], EXP); FILTER(DVID == 1)", data)
    staged = mflc.fit(text + "; ESTIMATION(FOCEI, response = SEQUENTIAL)", data).uncertainty
    for method in ("sandwich", "hessian"):
        errors, expected = staged.standard_errors(method), alone.uncertainty.standard_errors(method)
        assert {name: errors[name] for name in expected} == pytest.approx(expected, rel=0.01)

    def held(factor):
        values = alone.parameters | {"POP_MAT": alone.parameters["POP_MAT"] * factor}
        return mflc.fit(text + "".join(f"; FIX({name}, {value})" for name, value in values.items()), data)

    covariance, drug = pd.DataFrame(staged.hessian, staged.names, staged.names), list(alone.parameters)
    slopes = pd.Series(np.linalg.solve(covariance.loc[drug, drug], covariance.loc[drug, "POP_MET"]), drug)
    change = held(1.2).parameters["POP_MET"] - held(0.8).parameters["POP_MET"]
    assert slopes["POP_MAT"] == pytest.approx(change / 0.4 / alone.parameters["POP_MAT"], rel=0.1)
    conditional = covariance.loc["POP_MET", "POP_MET"] - slopes @ covariance.loc[drug, "POP_MET"]
    assert conditional**0.5 == pytest.approx(held(1).uncertainty.standard_errors("hessian")["POP_MET"], rel=0.01)


def test_the_drugs_structure_is_chosen_before_the_effect():
    text = RESPONSE + "PERIPHERALS(0..1); DIRECTEFFECT(EMAX); EFFECTCOMP(EMAX)"
    plan = mflc.expand(text)
    assert plan.base.endswith("DIRECTEFFECT(NONE)")
    assert [len(layer) for layer in plan.layers] == [1, 2]
    final = mflc.run(text, EXAMPLES / "response.csv").final
    assert (final.model.structure.peripherals, final.model.structure.extension.response[0]) == (0, "EFFECTCOMP")


def test_every_candidate_is_written_back():
    texts = (
        "ROUTE(IVORAL); METABOLITE(*); PERIPHERALS(0..1, MET); EFFECTCOMP(*); ERROR([LTBS, TIME_VARYING], dvid = 3)",
        "ROUTE(IV); TMDD(*); PREDICTION(COMPLEX, dvid = 4); ERROR(sd = SIGMA_ADD * F, by = SEX, dvid = 4)",
        "ROUTE(IV); INDIRECTEFFECT(*, *); ERROR(POISSON, dvid = 2); ESTIMATION(LAPLACE, response = SEQUENTIAL)",
        "THETA(A, 1); PREDICTION(EXPIT(A * AGE)); ERROR(BINARY)",
    )
    for model in (model for text in texts for model in mflc.compile(text)):
        assert mflc.compile(write(model)).model() == model


def test_symbols_tell_the_drug_from_the_response():
    model = mflc.compile("ROUTE(ORAL); EFFECTCOMP(SIGMOID); IIV(@PD, ADD); IIV(@ABSORPTION, EXP)").model()
    assert {eta.parameter: eta.form for eta in model.iiv.etas} == {"MAT": "EXP"} | dict.fromkeys(
        ("B", "E_MAX", "EC_50", "N", "MET"), "ADD"
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("ROUTE(IV); METABOLITE(PSC)", "needs an oral dose"),
        ("ROUTE(IV); TMDD(QSS); ELIMINATION(MM)", "takes the place of"),
        ("ROUTE(IV); TMDD(QSS); METABOLITE(BASIC)", "cannot be combined"),
        ("TRANSITS(N); DIRECTEFFECT(SIGMOID)", "a parameter N"),
        ("ROUTE(IV); DIRECTEFFECT(EMAX); PREDICTION(CENTRAL, dvid = 2)", "takes the DVID"),
        ("ROUTE(IV); DIRECTEFFECT(EMAX); THETA(B, 1)", "meaning of its own"),
        ("ROUTE(IV); ERROR(ADD, dvid = 2)", "nothing predicts"),
        ("ROUTE(IV); ERROR([POISSON, ADD])", "stands alone"),
        ("ROUTE(IV); ESTIMATION(FOCEI, response = SEQUENTIAL)", "no built-in response"),
    ],
)
def test_what_cannot_stand_together(text, words):
    with pytest.raises(mflc.MflError, match=words):
        mflc.expand(text)


@pytest.mark.parametrize("target", ["nonmem", "nlmixr2", "mrgsolve"])
def test_exports_write_each_output_or_refuse_by_name(target):
    data = pd.read_csv(EXAMPLES / "response.csv", na_values=".")
    files = mflc.export(RESPONSE + "EFFECTCOMP(EMAX)", target, data).files
    assert any("SIGMA_ADD_2" in text.upper() for text in files.values())
    assert "DVID" in files["data.csv"].splitlines()[0].upper()
    staged = mflc.export(RESPONSE + "EFFECTCOMP(EMAX); ESTIMATION(FOCEI, response = SEQUENTIAL)", target, data)
    assert any("together with the response" in w.message for w in staged.warnings) == (target != "mrgsolve")
    for error, words in (("LTBS", "some outputs"), ("POISSON", "POISSON")):
        with pytest.raises(mflc.MflError, match=words):
            mflc.export(f"ROUTE(ORAL); DIRECTEFFECT(EMAX); ERROR({error}, dvid = 2)", target, data)
    with pytest.raises(mflc.MflError, match="TMDD"):
        mflc.export("ROUTE(IV); TMDD(QSS)", "pharmpy")


def test_a_parent_that_ends_at_a_limit_does_not_hold_its_children_there():
    """The basic metabolite can explain so early a rise only with a volume of zero."""
    values = {"CL": 5, "VC": 70, "MAT": 0.5, "CLM": 15, "VM": 11, "FPRE": 0.24, "QPM1": 10, "VPM1": 84}
    truth = "ROUTE(ORAL); METABOLITE(PSC); PERIPHERALS(1, MET); IIV(CL, EXP)" + inits(values, "POP_")
    truth += inits({"IIV_CL": 0.05, "SIGMA_PROP": 0.02, "SIGMA_PROP_2": 0.02})
    rows = in_time(dose(0), *(row for k in (1, 2) for row in samples(0.25, 0.5, 1, 2, 4, 8, 24, 48, DVID=k)))
    data = table(*[rows] * 10)
    data.loc[data["EVID"] == 0, "DV"] = mflc.simulate(truth, design=data).table["DV"].to_numpy()
    run = mflc.run("ROUTE(ORAL); METABOLITE(*); PERIPHERALS(0..1, MET); IIV(CL, EXP)", data)
    assert run.start.parameters["POP_VM"] < 0.1
    assert run.final.bic < mflc.fit(truth, data).bic + 0.01
