import subprocess
import sys
from dataclasses import replace
from math import inf

import pytest
from test_uncertainty import MODEL, fitted

from mflc.compiler.strictness import FLAGS, QUANTITIES
from mflc.grammar.diagnostic import MflError
from mflc.runtime.engine import machine
from mflc.runtime.evaluation import uncertainty
from mflc.runtime.fitting import estimation
from mflc.runtime.strictness import parse

DEFAULT = "minimization_successful or (rounding_errors and sigdigs >= 0.1)"  # Pharmpy's


@pytest.fixture(scope="module")
def fit():
    return fitted(MODEL)


@pytest.mark.parametrize(
    ("text", "passes"),
    [
        ("", True),
        (" \n", True),
        (DEFAULT, True),
        ("Minimization_Successful AND sigdigs >= 2", True),
        ("minimization_successful and sigdigs >= 30", False),
        ("(rounding_errors)and(minimization_successful)", False),
        ("minimization_successful or rounding_errors and maxevals_exceeded", True),
        ("(minimization_successful or rounding_errors) and maxevals_exceeded", False),
        ("not rounding_errors and\r\nnot rse > 5", True),
        ("0.25 > rse_theta", True),
        ("rse_omega < 0.25", False),
        ("condition_number < 1e3 and not final_zero_gradient and not estimate_near_boundary", True),
    ],
)
def test_conditions(fit, text, passes):
    assert bool(parse(text)(*fit)) == passes


def test_every_term_has_a_value(fit):
    for text in (*(f"{term} or not {term}" for term in FLAGS), *(f"{term} > 0" for term in QUANTITIES)):
        assert parse(text)(*fit), text


def test_the_reason_names_the_parameter(fit):
    errors = uncertainty.uncertainty_of(*fit).relative_errors()
    worst = max(errors, key=errors.get)
    reason = parse("minimization_successful and rse < 0.1")(*fit).reason
    assert reason == f"rse is {errors[worst]:.3g} ({worst}), so rse < 0.1 fails"


def test_how_the_optimiser_stopped(fit):
    estimate, study = fit
    stalled, exhausted = (
        replace(estimate, converged=False, failure=estimation._CAUSES[status])
        for status in (machine.STALLED, machine.EXHAUSTED)
    )
    assert parse(DEFAULT)(stalled, study)
    assert "budget" in parse(DEFAULT)(exhausted, study).reason
    assert parse("maxevals_exceeded and not rounding_errors")(exhausted, study)
    assert parse("")(replace(estimate, ofv=inf, failure="no start"), study).reason == "no start"


def test_derivatives_are_taken_only_if_they_decide(fit):
    estimate, study = replace(fit[0]), fit[1]
    assert parse("rse < 0.01 or minimization_successful")(estimate, study)
    assert estimate not in uncertainty._known


def test_what_is_unknown_fails_either_way():
    fit = fitted(MODEL + "THETA(A, 1); PARAMETER(CL = POP_CL * IF(WT > 500, A, 1))")
    for text in ("rse < 0.4", "not rse >= 0.4", "rse != 1"):
        assert parse(text)(*fit).reason == "rse is unknown (the data say nothing about A)"
    assert parse("final_zero_gradient_theta and not final_zero_gradient_omega")(*fit)
    assert "unknown" in parse("rse < 9")(fit[0], None).reason


def test_boundaries_by_class():
    estimate, study = fitted(MODEL + "COVARIATE(CL, WT, LIN); REFERENCE(WT, 70)")
    steepest = 1 / (70 - study.columns["WT"].min())
    for kind, values in (("theta", {"POP_CLWT": steepest}), ("omega", {"IIV_VC": 1e-8})):
        at_bound = replace(estimate, parameters=estimate.parameters | values)
        for other in ("theta", "omega", "sigma"):
            assert bool(parse(f"estimate_near_boundary_{other}")(at_bound, study)) == (other == kind)


@pytest.mark.parametrize(
    ("text", "place", "words"),
    [
        ("rse < 1 and minimisation_successful", (1, 13), "did you mean minimization_successful?"),
        ("rse < 1 and\n  sigdig > 3", (2, 3), "did you mean sigdigs?"),
        ("not rse", (1, 5), "expected a condition"),
        ("rounding_errors < 3", (1, 1), "expected a number"),
        ("rse < 1 & sigdigs > 3", (1, 9), "write AND"),
        ("rse < 40%", (1, 9), "unexpected character"),
        ("0 < rse < 1", (1, 9), "join two comparisons"),
        ("rse = 1", (1, 1), "write =="),
        ("(rse < 1", (1, 1), "brackets"),
        ("rse < 1 and", (1, 1), "not one whole condition"),
        ("rse < 1, sigdigs > 3", (1, 1), "not one whole condition"),
        ("(" * 99 + "rse < 1" + ")" * 99, (1, 40), "nest"),
    ],
)
def test_faults_are_located(text, place, words):
    with pytest.raises(MflError) as caught:
        parse(text)
    (fault,) = caught.value.diagnostics
    assert (fault.span.line, fault.span.column) == place
    assert words in str(fault)
    assert "FILTER" not in str(fault)


def test_reading_loads_no_numerical_library():
    code = "import sys; from mflc.compiler.strictness import read; read('sigdigs > 1'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "scipy", "sympy", "casadi", "numba", "pandas"} & set(loaded)
