"""User-defined features and included files."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from test_diagnostics import PIECES
from test_diagnostics import test_message_points_at_the_cause as points_at_the_cause

import mflc
from mflc.compiler.candidates import describe
from mflc.compiler.model import Definitions, Eta, Form, Input, RandomEffects, Setting, Theta
from mflc.grammar.formula import Name

EXAMPLES = Path(__file__).parents[1] / "examples"
LIBRARY = f'INCLUDE("{(EXAMPLES / "forms.mfl").as_posix()}");'
TIMES = np.array([0.5, 1, 2.5, 4, 6, 12])
DATA = pd.DataFrame({"ID": 1, "TIME": [0, *TIMES], "AMT": [100] + [0] * 6, "DV": [None] + [3.0] * 6, "PMA": 30})
VALUES = "INIT(POP_VC, 10);IIV(NONE);"


def predicted(text, data=DATA):
    return mflc.predict(LIBRARY + VALUES + text, data)["PRED"].to_numpy()


def dual(t):
    """CL 1, VC 10, MAT 1; 30% at first order, and 70% from 2 h to 5 h."""
    t = np.maximum(t, 0)
    running, since = np.clip(t - 2, 0, 3), np.maximum(t - 5, 0)
    return 3 / 0.9 * (np.exp(-0.1 * t) - np.exp(-t)) + 70 / 3 * -np.expm1(-0.1 * running) * np.exp(-0.1 * since)


@pytest.mark.parametrize(
    ("extra", "lag", "share"),
    [
        ("", 0, 1),
        ("LAGTIME(ON);INIT(POP_MDT, 0.7)", 0.7, 1),
        ("ROUTE(IVORAL);INIT(POP_BIO, 0.4)", 0, 0.4),
        ("DOSE(ORAL, bioavailability = 0.5, lag = 0.2)", 0.2, 0.5),
    ],
)
def test_absorption_form_against_its_closed_form(extra, lag, share):
    found = predicted("ABSORPTION(DUAL);INIT(POP_CL,1);INIT(POP_MAT,1);INIT(FAST,0.3);" + extra, DATA.assign(CMT=1))
    assert found == pytest.approx(share * dual(TIMES - lag), rel=1e-8, abs=1e-12)


def test_elimination_form_against_scipy():
    text = "ROUTE(IV);ELIMINATION(HILL);INIT(POP_CLMM,2);INIT(POP_KM,4);INIT(GAMMA,2)"
    truth = solve_ivp(lambda t, c: -0.8 * c**2 / (16 + c**2), (0, 12), [10], t_eval=TIMES, rtol=1e-10, atol=1e-12)
    assert predicted(text) == pytest.approx(truth.y[0], rel=1e-5)


def test_covariate_form_has_thetas_for_each_effect():
    text = "ROUTE(IV);INIT(POP_CL,1);COVARIATE([CL,VC],PMA,MATURATION);INIT(POP_VCPMA_TM50,30)"
    clearance, volume = 1 / (1 + 1.5**3), 5
    assert predicted(text) == pytest.approx(100 / volume * np.exp(-clearance / volume * TIMES))


def test_error_form_against_the_likelihood():
    text = LIBRARY + VALUES + "ROUTE(IV);INIT(POP_CL,1);ERROR(SUM_OF_SDS)"
    mean = 10 * np.exp(-0.1 * TIMES)
    sd = 0.1 + 0.2 * mean
    assert mflc.fit(text, DATA, evaluate=True).ofv == pytest.approx(np.sum(2 * np.log(sd) + ((3 - mean) / sd) ** 2))


def test_dual_absorption_wins_on_data_simulated_from_it(tmp_path):
    spec, library = EXAMPLES / "dual_absorption.mfl", mflc.parse(EXAMPLES / "forms.mfl")
    assert len(str(library.statements[0]).splitlines()) <= 12
    simulate = runpy.run_path(str(EXAMPLES / "simulate_dual_absorption.py"))["simulate"]
    shipped = pd.read_csv(spec.with_suffix(".csv"), na_values=".")
    pd.testing.assert_frame_equal(shipped, simulate(seed=1), rtol=1e-3)

    run = mflc.run(spec, simulate(seed=2), out=tmp_path)
    assert (len(run.ranking), describe(run.final.model.structure)) == (4, "1 cpt, DUAL abs")
    truth = {"FAST": 0.6, "POP_TLAG": 3.5, "POP_TK0": 2, "POP_CL": 6}
    assert {name: run.final.parameters[name] for name in truth} == pytest.approx(truth, rel=0.2)
    assert "DUAL" not in run.start.mfl
    assert "INCLUDE" not in (tmp_path / "final.mfl").read_text()
    assert mflc.fit(tmp_path / "final.mfl", evaluate=True).ofv == pytest.approx(run.final.ofv, abs=1e-3)


def test_each_candidate_carries_its_own_forms_and_round_trips():
    text = "ABSORPTION(*);ELIMINATION([FO,HILL]);LAGTIME(*);COVARIATE(VC,PMA,MATURATION);ERROR(SUM_OF_SDS);FIX(FAST)"
    models = list(mflc.compile(LIBRARY + text))
    assert len(models) == 16
    for model in models:
        own = {model.structure.absorption, model.structure.elimination} & {"DUAL", "HILL"}
        assert {form.name for form in model.forms} == own | {"MATURATION", "SUM_OF_SDS"}
        assert (Setting("FAST", 0.5, True) in model.settings) == ("DUAL" in own)
        assert list(mflc.compile(mflc.write(model))) == [model]


def test_hand_written_model_round_trips():
    inputs = (Input("CENTRAL", duration=Name("D")),)
    form = Form("ABSORPTION", "MINE", Definitions((Theta("D", 0.0),), inputs=inputs), settings=(Setting("D", 1.0),))
    iiv = RandomEffects((Eta("CL"), Eta("QP1"), Eta("VC")), (("CL", "QP1"), ("CL", "VC")))  # not a whole block
    model = mflc.Model("ORAL", mflc.Structure("MINE", peripherals=1), iiv, settings=(Setting("D", 2.0),), forms=(form,))
    assert mflc.compile(mflc.write(model)).model() == model
    with pytest.raises(ValueError, match="theta D"):
        mflc.write(replace(model, forms=(replace(form, settings=()),)))


def test_etas_of_a_form_and_symbols():
    form = "DEFINE(ELIMINATION,E){PARAMETER(KE);INIT(POP_KE,1);IIV(KE,EXP);FLOW(CENTRAL->OUT,KE*CENTRAL)}\n"
    model = mflc.compile(form + "ROUTE(IV);ELIMINATION(E);COVARIATE(@ELIMINATION,WT,POW)").model()
    assert ([eta.parameter for eta in model.iiv.etas], model.covariates[0].parameter) == (["KE", "VC"], "KE")


def test_exclusions_have_reasons():
    text = """DEFINE(ABSORPTION,A){DOSE(DEPOT,lag=MDT)}
        DEFINE(ELIMINATION,E){FLOW(PERIPHERAL1->OUT,CL*PERIPHERAL1/VP1)}
        ABSORPTION([FO,A]);ELIMINATION([FO,E]);LAGTIME(*);TRANSITS([0,2]);PERIPHERALS(0..1)
        EXCLUDE(ABSORPTION(A),ELIMINATION(E))"""
    assert {e["reason"] for e in mflc.expand(text).excluded} == {
        "ABSORPTION(A) cannot be combined with transits",
        "ABSORPTION(A) uses MDT itself, so it cannot be combined with LAGTIME(ON)",
        "ELIMINATION(E) needs the compartment PERIPHERAL1",
        "EXCLUDE(ABSORPTION(A), ELIMINATION(E))",
        "LAGTIME(ON) cannot be combined with transits",
    }


USE = "\nABSORPTION(A)"
CASES = [
    ("DEFINE(ABSORPTION,A) «{»DOSE(DEPOT)", "unclosed", "add a }"),
    ("«DEFINE(ABSORPTION,A)»" + USE, "syntax", "lacks its block"),
    ("«ROUTE(IV)» {}", "syntax", "only DEFINE"),
    ("ROUTE(IV)\n«}»", "syntax", "closes no block"),
    ("ABSORPTION(«{»FO,ZO})", "syntax", "square brackets"),
    ("DEFINE(ABSORPTION,«FO»){DOSE(DEPOT)}", "conflict", "built in"),
    ("DEFINE(ABSORPTION,A){DOSE(DEPOT)};DEFINE(ABSORPTION,«A»){DOSE(CENTRAL)}" + USE, "conflict", "twice"),
    ("DEFINE(ABSORPTION,DUAL){DOSE(DEPOT)};ABSORPTION(«DUEL»)", "unknown-option", "did you mean DUAL?"),
    ("DEFINE(ABSORPTION,A){DOSE(DEPOT);«LAGTIME(ON)»}" + USE, "misplaced", "takes no LAGTIME"),
    ("«DEFINE(ABSORPTION,A)»{}" + USE, "missing-argument", "DOSE"),
    ("DEFINE(ABSORPTION,A){«DOSE(DEPOT)»;DOSE(CENTRAL,bioavailability=0.5)}" + USE, "missing-argument", "whole dose"),
    ("DEFINE(ABSORPTION,A){COMPARTMENT(G);DOSE(«G»)}" + USE, "missing-argument", "no flow"),
    ("DEFINE(ABSORPTION,A){DOSE(«GUT»)}" + USE, "unknown-name", "COMPARTMENT(GUT)"),
    ("DEFINE(ABSORPTION,A){DOSE(DEPOT);INIT(«POP_MATT»,1)}" + USE, "unknown-name", "POP_MAT?"),
    ("DEFINE(ABSORPTION,A){PARAMETER(«L»);DOSE(DEPOT,lag=L)}" + USE, "missing-value", "INIT(POP_L"),
    ("PARAMETER(«L»=MAT);DEFINE(ABSORPTION,A){PARAMETER(MAT=L);DOSE(DEPOT)}" + USE, "cycle", "itself"),
    ("THETA(L,1);DEFINE(ABSORPTION,A){PARAMETER(«L»=2);DOSE(DEPOT,lag=L)}" + USE, "conflict", "already declared"),
    ("DEFINE(COVARIATE,C){EFFECT(X/«WT»)};COVARIATE(CL,WT,C)", "unknown-name", "X is the covariate"),
    ("«EFFECT(X)»", "misplaced", "DEFINE(COVARIATE"),
    ('INCLUDE(«"absent.mfl"»)' + USE, "unreadable", "absent.mfl"),
]


@pytest.mark.parametrize(("marked", "code", "words"), CASES)
def test_message(marked, code, words):
    points_at_the_cause(marked, code, words)


def test_name_in_a_form_is_checked_against_the_columns():
    (found,) = mflc.check("DEFINE(ABSORPTION,A){DOSE(DEPOT,lag=PMAA)};ABSORPTION([FO,A])", DATA).diagnostics
    assert (found.code, found.hint) == ("unknown-column", "did you mean PMA?")


def test_includes(tmp_path):
    (tmp_path / "lib").mkdir()
    (spec := tmp_path / "a.mfl").write_text('INCLUDE("lib/b.mfl");INCLUDE("lib/c.mfl")')
    (tmp_path / "lib" / "b.mfl").write_text('INCLUDE("c.mfl")')
    (inner := tmp_path / "lib" / "c.mfl").write_text("LAGTIME(*)")
    assert len(mflc.compile(spec)) == 2

    inner.write_text('LAGTIME(ONN)\nINCLUDE("../a.mfl")\nDATA("d.csv")\nINCLUDE(".")')
    found = [(d.code, Path(d.span.source), d.span.line) for d in mflc.check(spec).diagnostics]
    assert found == [
        (code, inner, i) for i, code in enumerate(("unknown-option", "cycle", "misplaced", "unreadable"), 1)
    ]


SEEDS = [marked.replace("«", "").replace("»", "") for marked, *_ in CASES] + [
    (EXAMPLES / "forms.mfl").read_text() + "ABSORPTION(*);ELIMINATION(HILL);ERROR(*);COVARIATE(VC,A,MATURATION)"
] * 8


@settings(derandomize=True, deadline=None, max_examples=250)
@given(
    st.sampled_from(SEEDS),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 4), st.sampled_from(["", *"{}", *PIECES])), max_size=3),
)
def test_mutated_forms_give_a_report(text, edits):
    for where, length, piece in edits:
        at = int(where * len(text))
        text = text[:at] + piece + text[at + length :]
    report = mflc.check(text, route="ORAL")
    assert all(str(d) for d in report.diagnostics)
    if report.ok:
        assert mflc.expand(text, route="ORAL").n_models >= 1
        assert mflc.parse(mflc.fmt(text)) == mflc.parse(text)


def test_a_hill_coefficient_named_n_may_fall_below_one():
    def fitted(name):
        spec = f"ROUTE(IV); PARAMETER({name}); PREDICTION((CENTRAL / VC) ^ {name}); IIV(NONE); FIX(POP_CL, 1)"
        times = np.arange(1.0, 9)
        values = (10 * np.exp(-times / 10)) ** 0.5 * (1 + 0.01 * (-1) ** times)
        data = pd.DataFrame({"ID": 1, "TIME": [0, *times], "AMT": [100] + [0] * 8, "DV": [np.nan, *values]})
        return mflc.fit(f"{spec}; FIX(POP_VC, 10); INIT(POP_{name}, 1.5)", data).parameters[f"POP_{name}"]

    assert [fitted("N"), fitted("HILL")] == pytest.approx([0.5, 0.5], abs=0.005)
