"""The equations, CasADi functions and C of a candidate, against SciPy, finite differences and each other."""

import ctypes
import dataclasses
import json
import re
import runpy
import shutil
import subprocess
import xml.etree.ElementTree as ET
from itertools import combinations
from pathlib import Path

import casadi as ca
import numpy as np
import pandas as pd
import pytest
import sympy as sp
from command_line import command
from scipy.integrate import solve_ivp

import mflc

EXAMPLES = Path(__file__).parents[1] / "examples"
VALUES = {"CL": 2, "VC": 20, "MAT": 0.8, "MDT": 0.6, "QP1": 3, "VP1": 35, "CLMM": 3, "KM": 2, "N": 3.5}
VALUES |= {"LAMBDA": 1.2, "K": 2.5, "BIO": 0.7, "TK0": 2.2}
SPLIT = """DEFINE(ABSORPTION, DUAL) {
PARAMETER(TK0); INIT(POP_TK0, 1)
DOSE(DEPOT, bioavailability = 0.4); DOSE(CENTRAL, bioavailability = 0.6, lag = 0.7, duration = TK0)
}
ABSORPTION(DUAL)"""
SPECS = [
    "ROUTE(IV); PERIPHERALS(1)",
    "LAGTIME(ON); ELIMINATION(MIX-FO-MM)",
    "ABSORPTION(SEQ-ZO-FO); DOSE(ORAL, bioavailability = BIO)",
    "TRANSITS(3); ELIMINATION(MM); PERIPHERALS(1)",
    "TRANSITS(N)",
    "ABSORPTION(WEIBULL)",
    "ROUTE(ORAL); COMPARTMENT(E, initial = CL); FLOW(IN -> E, MIN(CENTRAL, 99)); FLOW(E -> OUT, E); PREDICTION(ABS(E))",
    SPLIT,
]
TIMES, DOSE = np.array([0.3, 0.9, 1.5, 4, 12]), 100


def simulate(model, p):
    """Predictions after one dose and their sensitivities, with the jumps that docs/embedding.md gives."""
    x, x_p = (m.full() for m in model.initial(p))
    share, lag, span, _, share_p, lag_p, span_p, _ = (m.full() for m in model.dosing(p))
    share, lag, span, n = share.ravel(), lag.ravel(), span.ravel(), len(model.states)
    shaped = np.array([bool(i.density or i.cumulative) for i in model.inputs])

    def rates(t, middle):
        running = (span > 0) & (lag < middle) & (middle < lag + span)
        height = running / np.where(running, span, 1)
        density, density_p = (m.full() for m in model.density(t, p))
        unit, unit_p = height + density.ravel(), density_p - (height**2)[:, None] * span_p
        return DOSE * share * unit, DOSE * (share_p * unit[:, None] + share[:, None] * unit_p)

    def slope(t, y, middle):
        (u, u_p), x_p = rates(t, middle), y[n:].reshape(n, -1)
        parts = model.rhs(y[:n], u, p), model.rhs_sensitivities(y[:n], x_p, u, u_p, p)
        return np.concatenate([part.full() for part in parts], axis=None)

    stops, found = sorted({0, *lag, *(lag + span), *TIMES}), []
    for now, following in zip(stops, [*stops[1:], None], strict=True):
        for k, entry in enumerate(model.inputs):
            place = model.states.index(entry.compartment)
            if span[k]:
                for time, time_p in ((lag[k], -lag_p[k]), (lag[k] + span[k], lag_p[k] + span_p[k])):
                    x_p[place] += (time == now) * DOSE * share[k] / span[k] * time_p
            elif now == lag[k] and not shaped[k]:
                before = model.rhs(x, 0, p)
                x[place] += DOSE * share[k]
                x_p[place] += DOSE * share_p[k]
                x_p += (before - model.rhs(x, 0, p)).full() * lag_p[k]
        if now in TIMES:
            found.append([float(model.prediction(x, p)), *model.prediction_sensitivities(x, x_p, p).elements()])
        if following:
            start, middle = np.concatenate([x, x_p], axis=None), (now + following) / 2
            y = solve_ivp(slope, (now, following), start, "DOP853", args=(middle,), rtol=1e-9, atol=1e-11).y[:, -1]
            x, x_p = y[:n, None].copy(), y[n:].reshape(n, -1).copy()
    return np.array(found)


@pytest.mark.parametrize("spec", SPECS)
def test_integrating_the_functions_gives_mflcs_predictions_and_their_differences(spec):
    model = mflc.functions(spec)
    data = pd.DataFrame({"ID": 1, "TIME": [0, *TIMES], "AMT": [DOSE] + [0] * len(TIMES)})

    def predicted(name="", step=0):
        values = "".join(f"\nINIT(POP_{n}, {VALUES[n] + step * (n == name)})" for n in model.parameters)
        return mflc.predict(spec + values, data)["PRED"].to_numpy()

    found = simulate(model, [VALUES[name] for name in model.parameters])
    np.testing.assert_allclose(found[:, 0], predicted(), rtol=1e-6, atol=1e-9)
    for k, name in enumerate(model.parameters, 1):
        step = 1e-3 * VALUES[name]
        difference = (predicted(name, step) - predicted(name, -step)) / (2 * step)
        np.testing.assert_allclose(found[:, k], difference, atol=1e-4 * np.abs(difference).max(), err_msg=name)


@pytest.mark.parametrize("spec", SPECS)
def test_sympy_and_casadi_agree(spec):
    equations, model, random = mflc.equations(spec), mflc.functions(spec), np.random.default_rng(1)
    x, u, p = (random.uniform(1, 2, len(names)) for names in (model.states, model.inputs, model.parameters))
    x_p = random.normal(size=(len(x), len(p))) * [
        [(state, name) in equations.sensitivities for name in model.parameters] for state in model.states
    ]
    u_p = np.array([[name in i.names for name in model.parameters] for i in equations.inputs]) * 0.5
    names = [*model.states, *(i.symbol.name for i in equations.inputs)]
    point = dict(zip([*names, *model.parameters], [*x, *u, *p], strict=True)) | {"TAD": 0.7}
    for name, row in zip(names, [*x_p, *u_p], strict=True):
        point |= {f"s[{name},{parameter}]": value for parameter, value in zip(model.parameters, row, strict=True)}

    def values(expressions):
        return [float(sp.sympify(e or 0).subs({sp.Symbol(n): v for n, v in point.items()})) for e in expressions]

    slopes = [equations.sensitivities.get((state, name)) for name in model.parameters for state in model.states]
    for symbolic, numeric in (
        (equations.odes.values(), model.rhs(x, u, p)),
        (slopes, model.rhs_sensitivities(x, x_p, u, u_p, p)),
        (equations.prediction_sensitivities.values(), model.prediction_sensitivities(x, x_p, p)),
        ([i.density for i in equations.inputs], model.density(0.7, p)[0]),
    ):
        np.testing.assert_allclose(values(symbolic), numeric.elements(), rtol=1e-10, atol=1e-12)


def test_individual_parameters_follow_their_formulas():
    model = mflc.functions("ROUTE(IV); IIV(CL, EXP); COVARIATE(CL, WT, POW); REFERENCE(WT, 70); ERROR(COMBINED)")
    thetas = {"POP_CL": 2, "POP_VC": 9, "POP_CLWT": 0.5, "SIGMA_ADD": 0.25, "SIGMA_PROP": 0.01}
    theta = [thetas[name] for name in model.thetas]
    p, _, p_eta = model.individual(theta, 0.3, 280)
    assert (model.parameters, model.etas, model.covariates) == (("CL", "VC"), ("ETA_CL",), ("WT",))
    assert p.elements() == pytest.approx([4 * np.exp(0.3), 9])
    assert p_eta.elements() == pytest.approx([4 * np.exp(0.3), 0])
    assert float(model.variance(10, theta, 0.3, 280)) == pytest.approx(1.25)


def test_values_are_immutable_and_take_a_model():
    model = mflc.compile("ROUTE(IV)").model()
    equations = mflc.equations(model)
    assert {equations} == {mflc.equations("ROUTE(IV)")}
    with pytest.raises(TypeError):
        equations.odes["CENTRAL"] = 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        mflc.functions(model).rhs = None


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_the_c_of_all_candidates_links_together_and_matches(tmp_path):
    spec = 'ABSORPTION([FO, WEIBULL]); ELIMINATION([FO, MM]); PARAMETER(VC = POP_VC * IF(SEX == "*/ #x", 2, 1))'
    command("compile", "-e", spec, "--candidate", "all", "--out", str(tmp_path))
    (tmp_path / "user.c").write_text('#include "model0.h"\n#include "model3.h"\nint states = MODEL3_STATES;\n')
    flags = ["-std=c99", "-Wall", "-Werror", "-shared", "-fPIC", "-o", "all.so"]
    subprocess.run(["gcc", *flags, *map(str, tmp_path.glob("*.c")), "-lm"], cwd=tmp_path, check=True)
    library, random = str(tmp_path / "all.so"), np.random.default_rng(2)
    manifests = [json.loads((tmp_path / f"model{k}.json").read_text()) for k in range(4)]
    assert ctypes.c_int.in_dll(ctypes.CDLL(library), "states").value == len(manifests[3]["states"])
    assert [m["structure"] for m in manifests] == [row["structure"] for row in mflc.expand(spec).rows()]
    for k, manifest in enumerate(manifests):
        for name, function in zip(manifest["functions"], mflc.functions(spec, candidate=k), strict=True):
            arguments = [random.uniform(1, 2, shape) for shape in manifest["functions"][name]["arguments"].values()]
            for twin in (ca.external(name, library), ca.Function.load(str(tmp_path / f"{name}.casadi"))):
                for found, expected in zip(twin.call(arguments), function.call(arguments), strict=True):
                    np.testing.assert_allclose(found.full(), expected.full(), rtol=1e-12)


def test_show_says_which_candidate_it_shows():
    spec = "ROUTE(ORAL); PERIPHERALS(0..1); TRANSITS([0, 2])"
    base = command("show", "-e", spec)
    assert "The base (candidate 0) of 4" in base.stderr
    assert "d DEPOT/dt = -DEPOT/MAT + u1" in base.stdout
    for number, row in enumerate(mflc.expand(spec).rows()):
        for choice in (str(number), row["structure"].lower()):
            shown = json.loads(command("show", "-e", spec, "--candidate", choice, "--json").stdout)
            assert shown["structure"] == row["structure"]
    assert mflc.show(spec, candidate="transits(2)").model.structure.transits == 2
    for choice in ("4", "-1", "", "PERIPHERALS(2)", "all"):
        result = command("show", "-e", spec, "--candidate", choice, status=1)
        assert "no-candidate" in result.stderr
    assert "DIRECTEFFECT" in command("show", "-e", "ROUTE(IV); DIRECTEFFECT(EMAX)").stdout


def test_show_invents_nothing_that_the_data_decide():
    shown = mflc.show("ROUTE(IV); COVARIATE(CL, WT, POW); COVARIATE(VC, SEX, CAT); FIX(POP_VCSEX_F, 0.2)")
    assert "(WT / median(WT))^POP_CLWT" in str(shown)
    assert 'POP_VCSEX_F * [SEX == "F"]' in str(shown)
    values = {row["name"]: (row["value"], row["fixed"]) for row in shown.parameters}
    assert (values["POP_CL"], values["POP_VCSEX_F"]) == ((None, False), (0.2, True))


def test_a_users_text_stays_text():
    shown = mflc.show('ROUTE(IV); DOSE(IV, lag = IF(A == "</text>&\\input{x}%", 1, 2))')
    assert "</text>&\\input{x}%" in "".join(ET.fromstring(shown.svg).itertext())
    assert "\\input" not in shown.latex
    assert r"\textbackslash{}input\{x\}\%" in shown.latex
    assert "</text>&" not in shown._repr_html_()


@pytest.mark.parametrize("spec", [*SPECS, "ROUTE(IVORAL); TRANSITS(10); PERIPHERALS(3)", "TRANSITS(100)"])
def test_nothing_in_a_diagram_overlaps(spec):
    group = ET.fromstring(mflc.show(spec).svg).find("{*}g")
    areas = [[float(box.get(key)) for key in ("x", "y", "width", "height")] for box in group.findall("{*}rect")]
    assert 1 <= len(areas) <= 8
    for label in (text for text in group.findall("{*}text") if not text.get("font-weight")):
        width = 7.2 * len(label.text)
        left = float(label.get("x")) - width / 2 * (label.get("text-anchor") == "middle")
        areas.append([left, float(label.get("y")) - 10, width, 12])
    for a, b in combinations(areas, 2):
        assert any(a[i] + a[i + 2] <= b[i] or b[i] + b[i + 2] <= a[i] for i in (0, 1))


def test_the_examples(capsys):
    runpy.run_path(str(EXAMPLES / "equations.py"))
    half_lives = np.log(2) / -np.roots([1, 0.2 + 0.4 + 0.1, 0.2 * 0.1])
    assert list(map(float, capsys.readouterr().out.split()[-2:])) == pytest.approx(half_lives, abs=1e-3)
    runpy.run_path(str(EXAMPLES / "functions.py"))
    printed = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()[1:]]
    spec = "ROUTE(ORAL); ELIMINATION(MM); INIT(POP_CLMM, 3); INIT(POP_KM, 4); INIT(POP_MAT, 0.8); INIT(POP_VC, 30)"
    data = pd.DataFrame({"ID": 1, "TIME": [0, 1, 4, 24], "AMT": [320, 0, 0, 0]})
    assert printed == pytest.approx(list(mflc.predict(spec, data)["PRED"]), rel=1e-6)


@pytest.mark.parametrize(
    "spec",
    [
        "TMDD(QSS); PERIPHERALS(1); PREDICTION(TARGET_TOT, dvid = 2); PREDICTION(COMPLEX, dvid = 3)",
        'TMDD(WAGNER); DIRECTEFFECT(LOGLIN); UNITS(AMT = "mg", DV = "ug/dL")',
        "METABOLITE(BASIC); INDIRECTEFFECT(SIGMOID, DEGRADATION)",
    ],
)
def test_shown_equations_are_short_and_mean_what_is_fitted(spec):
    shown = mflc.show(f"ROUTE(IV); {spec}")
    sections, exact, rng = shown.to_dict()["equations"], shown.equations, np.random.default_rng(1)
    assert "Piecewise" not in str(shown) and "IF(" not in str(shown)
    assert max(len(line["text"]) for key in ("quantities", "odes", "prediction") for line in sections[key]) < 130

    pairs = [f"s[{state},{name}]" for state, name in exact.sensitivities]
    point = {name: rng.uniform(0.5, 2) for name in (*exact.states, *exact.parameters, *pairs, "u1")}
    known = point | {"sqrt": np.sqrt, "exp": np.exp, "log": np.log, "SQRT": np.sqrt, "EXP": np.exp, "LOG": np.log}
    lines = [x["text"] for key in ("quantities", "odes", "prediction", "sensitivities") for x in sections[key]]
    for name, value in (line.split(" = ") for line in sorted(lines, key=lambda line: line.startswith("d "))):
        known[name] = eval(
            re.sub(r"s\[.*?\]|[A-Za-z]\w*", lambda m: f"k[{m[0]!r}]", value).replace("^", "**"), {"k": known}
        )

    def at(expression, dvid=1):
        return pytest.approx(float(expression.subs({sp.Symbol(k): x for k, x in (point | {"DVID": dvid}).items()})))

    assert all(known[f"d {state}/dt"] == at(ode) for state, ode in exact.odes.items())
    assert all(known[f"d s[{state},{name}]/dt"] == at(rate) for (state, name), rate in exact.sensitivities.items())
    for dvid in shown.model.errors:
        assert known[f"F(DVID {dvid})"] == at(exact.prediction, dvid)
        for name in set(exact.parameters) - {"DVID"}:
            assert known.get(f"s[F(DVID {dvid}),{name}]", 0) == at(exact.prediction_sensitivities[name], dvid)


def test_a_branch_is_shown_as_the_language_spells_it():
    shown = str(mflc.show("ROUTE(IV); FLOW(CENTRAL -> OUT, IF(SEX == 1 AND WT < 9, CL, 1) * CENTRAL)"))
    assert "d CENTRAL/dt = -CENTRAL*IF((SEX == 1 AND WT < 9), CL, 1) + u1" in shown
