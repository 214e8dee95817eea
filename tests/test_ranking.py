import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2

import mflc
from mflc.compiler.statistics import variance_names
from mflc.grammar.diagnostic import MflError
from mflc.runtime.fitting.result import Estimate
from mflc.runtime.ranking import AS_WELL, likelihood_ratio, mbic_penalty, score, standing
from mflc.runtime.soundness import is_sound

ERRORS = {"proportional": "PROP", "combined": "COMBINED", "power": "POWER", "time_varying": "TIME_VARYING"}
PAPER = "ABSORPTION([FO,ZO,SEQ-ZO-FO]);LAGTIME([OFF,ON]);TRANSITS([0,1,3,10],*);PERIPHERALS(0..1)"


def small_study():
    random, rows = np.random.default_rng(1), []
    for subject in range(1, 4):
        for occasion in (1, 2):
            rows.append((subject, 24 * occasion, 100, 0, occasion))
            rows += [
                (subject, 24 * occasion + t, 0, 3 * math.exp(random.normal(-t / 9, 0.2)), occasion) for t in (1, 8)
            ]
    return pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "DV", "OCC"])


def spec_of(case):
    lines = [case["structure"], "ROUTE(IV)" if "INST" in case["structure"] else "ROUTE(ORAL)"]
    lines += [f"ERROR({ERRORS[part]})" for part in case["error_model"]]
    for level in ("IIV", "IOV"):
        for block in case[f"{level.lower()}_blocks"]:
            lines += ["ERROR(IIV)" if name == "RUV" else f"{level}({name},EXP)" for name in block]
            lines += [f"COVARIANCE({level},[{','.join(block)}])"] * (len(block) > 1)
    return ";".join(lines)


def test_criteria_are_pharmpys(reference):
    for case in json.loads((reference / "pharmpy/criteria.json").read_text())["cases"]:
        fit = mflc.fit(spec_of(case), small_study(), evaluate=True).estimate
        fit = replace(fit, ofv=case["minus2ll"], n_subjects=case["subjects"], n_observations=case["observations"])
        assert len(fit.random_class) == len(case["random_class"]), case["id"]
        for criterion in ("aic", "bic_mixed", "bic_fixed", "bic_random", "bic_iiv"):
            assert score(fit, criterion.removesuffix("_mixed")) == pytest.approx(case[criterion], abs=1e-8), case["id"]
        if mbic := case.get("mbic"):
            penalty = mbic_penalty(fit.model, mflc.compile(mbic["search_space"]).features, e_p=mbic["E_p"])
            # Pharmpy lets transits without a depot go free.
            expected = 2 * math.log(6) if "NODEPOT" in case["structure"] else mbic["penalty"]
            assert penalty == pytest.approx(expected, abs=1e-8), case["id"]
            assert score(fit, "MBIC", penalty) == pytest.approx(case["bic_mixed"] + expected, abs=1e-8)


def model_of(spec):
    return mflc.compile(spec, route="ORAL").model()


def made(spec="", ofv=-200.0, fixed=(), **values):
    """An estimate with 30 subjects and 200 observations, which are about 2."""
    model = model_of(spec)
    usual = {"POP_CL": 3.0, "POP_VC": 30.0, "POP_MAT": 1.0, "SIGMA_PROP": 0.04}
    usual |= {name: 0.1 if name.count("V_") == 1 else 0.0 for name in variance_names(model)}
    return Estimate(model, ofv, True, None, usual | values, frozenset(fixed), frozenset(), 30, 200, levels={1: 2.0})


def test_every_criterion_includes_the_jacobian():
    for criterion in ("OFV", "AIC", "BIC", "BIC_FIXED", "BIC_RANDOM", "BIC_IIV", "MBIC"):
        assert score(replace(made(), jacobian=7.0), criterion) == pytest.approx(score(made(), criterion) + 7)
        assert score(made(ofv=math.inf), criterion) == math.inf
    with pytest.raises(ValueError, match="DIC"):
        score(made(), "DIC")


def test_mbic_of_random_effects_counts_what_is_optional():
    features = mflc.compile("IIV(CL,EXP);IIV?(@PK,EXP);COVARIANCE?(IIV,@IIV);IOV?(@IIV,EXP)").features
    model = model_of("PERIPHERALS(1);IIV([CL,VC,MAT],EXP);COVARIANCE(IIV,[CL,VC]);IOV(CL,EXP)")
    assert mbic_penalty(model, features, "IIV", 1, "20%") == pytest.approx(2 * 2 * math.log(4) + 2 * math.log(5))
    assert mbic_penalty(model, features, "IOV") == pytest.approx(2 * math.log(3))
    assert mbic_penalty(model_of("IIV(CL,EXP)"), features, "IIV") == 0


def test_mbic_refuses_to_expect_more_than_is_offered():
    with pytest.raises(MflError, match="7 of the 6"):
        mbic_penalty(model_of(""), mflc.compile(PAPER).features, e_p=7)


@pytest.mark.parametrize("df", [1, 2, 3, 4, 7, 49])
def test_p_values_are_scipys_far_into_the_tail(df):
    added = {f"POP_CLRACE_{k}": 0.1 for k in range(df)}
    for drop in (1e-6, 0.5, 3.84, 60, 900, 1e6):
        ratio = likelihood_ratio(made(), made(ofv=-200 - drop, **added))
        assert ratio.p == pytest.approx(chi2.sf(ratio.drop, df), rel=1e-11, abs=0)


def test_a_factor_with_four_levels_is_tested_on_three_degrees_of_freedom():
    levels = {f"POP_CLRACE_{k}": 0.1 for k in (2, 3, 4)}
    parent, child = made(), made(ofv=-205.0, fixed=["ALLO_CL"], ALLO_CL=0.75, **levels)
    assert likelihood_ratio(parent, child) == pytest.approx((5, 3, chi2.sf(5, 3)))
    assert likelihood_ratio(child, parent) == pytest.approx((-5, -3, chi2.sf(5, 3)))
    assert likelihood_ratio(parent, replace(child, ofv=-199.0)).p == 1
    assert likelihood_ratio(parent, replace(child, ofv=math.inf)) == (-math.inf, 0, 1)


BLOCK = "IIV([CL,VC,MAT],EXP);COVARIANCE(IIV,[CL,VC,MAT])"
CASES = [
    ("", {}, None),
    ("", {"IIV_MAT": 1e-7}, "IIV_MAT is at zero"),
    ("", {"IIV_MAT": 60.0}, "IIV_MAT has run away"),
    ("", {"IIV_CL_IIV_VC": -0.0999}, "correlation of -0.999"),
    ("", {"IIV_CL_IIV_VC": 0.095}, None),
    (BLOCK, {"IIV_CL_IIV_VC": 0.05, "IIV_CL_IIV_MAT": 0.05, "IIV_MAT_IIV_VC": -0.05}, "CL, MAT, VC is singular"),
    (BLOCK, {"IIV_CL_IIV_VC": 0.05, "IIV_CL_IIV_MAT": 0.05, "IIV_MAT_IIV_VC": 0.05}, None),
    ("ERROR(COMBINED)", {"SIGMA_ADD": 0.001}, None),
    ("ERROR(COMBINED)", {"SIGMA_ADD": 1e-9}, "SIGMA_ADD is at zero"),
    ("ERROR(COMBINED)", {"SIGMA_ADD": 0.1, "SIGMA_PROP": 1e-8}, "SIGMA_PROP is at zero"),
    ("PERIPHERALS(1)", {"POP_QP1": 5.0, "POP_VP1": 900.0}, None),
    ("PERIPHERALS(1)", {"POP_QP1": 5.0, "POP_VP1": 1e6}, "POP_VP1 has run away"),
    ("PERIPHERALS(1)", {"POP_QP1": 1e-5, "POP_VP1": 20.0}, "POP_QP1 has vanished"),
    ("LAGTIME(ON)", {"POP_MDT": 1e-5}, "POP_MDT has vanished"),
    ("ELIMINATION(MIX-FO-MM)", {"POP_CLMM": 3.0, "POP_KM": 2.0}, None),
    ("ELIMINATION(MIX-FO-MM)", {"POP_CLMM": 3.0, "POP_KM": 1e5}, "POP_KM has run away"),
    ("DIRECTEFFECT(EMAX)", {"POP_EC_50": 5.0}, None),
    ("DIRECTEFFECT(EMAX)", {"POP_EC_50": 1e5}, "POP_EC_50 has run away"),
    ("DIRECTEFFECT(EMAX); PREDICTION(RESPONSE)", {"POP_EC_50": 1e5}, None),
    ('TMDD(WAGNER); UNITS(AMT = "mmol", DV = "nM")', {"POP_KM": 1.0}, None),
    ("METABOLITE(BASIC); ELIMINATION(MIX-FO-MM)", {"POP_CLMM": 3.0, "POP_KM": 1e5}, "POP_KM has run away"),
    ("ABSORPTION(WEIBULL)", {"POP_K": 1e-4}, "POP_K has vanished"),
    ("PARAMETER(K); FLOW(CENTRAL -> OUT, K * CENTRAL)", {"POP_K": 1e-4}, None),
    ("TRANSITS(N)", {"POP_MDT": 1.0, "POP_N": 1.0001}, "POP_N is at its bound of 1"),
    ("COVARIATE(CL,SEX,CAT)", {"POP_CLSEX_1": -0.99999}, "POP_CLSEX_1 has vanished"),
]


@pytest.mark.parametrize(("spec", "values", "reason"), CASES)
@pytest.mark.parametrize(("dv", "time"), [(1, 1), (1e6, 60), (1e-6, 1 / 24)])
def test_soundness_in_any_units(spec, values, reason, dv, time):
    fit = made(spec, **values)
    units = {
        "POP_KM": dv,
        "POP_EC_50": dv,
        "SIGMA_ADD": dv**2,
        "POP_MAT": time,
        "POP_MDT": time,
        "POP_VC": 1 / dv,
        "POP_VP1": 1 / dv,
    }
    units |= dict.fromkeys(("POP_CL", "POP_CLMM", "POP_QP1"), 1 / dv / time)
    scaled = {name: value * units.get(name, 1) for name, value in fit.parameters.items()}
    verdict = is_sound(replace(fit, parameters=scaled, levels={1: 2 * dv}))
    assert bool(verdict) == (reason is None)
    assert reason is None or reason in verdict.reason


def test_a_fixed_value_is_no_flaw():
    assert is_sound(made(IIV_MAT=1e-7, fixed=["IIV_MAT"]))


def test_a_boundary_fit_wins_only_by_fitting_better():
    sound = made()
    close, better = (made(ofv=sound.ofv - gain, IIV_MAT=0.0) for gain in (0.9 * AS_WELL, 1.1 * AS_WELL))
    unfinished, failed = replace(made(ofv=-900.0), converged=False), made(ofv=math.inf)
    assert sorted([failed, unfinished, close, sound, better], key=standing) == [
        better,
        sound,
        close,
        unfinished,
        failed,
    ]
