"""SAEM, importance sampling and quadrature against exact likelihoods and dense grids in NumPy."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import command, strict_json
from scipy.optimize import minimize
from scipy.special import log_ndtr, logsumexp
from scipy.stats import multivariate_normal
from simulation import dose, problem_at, samples, table
from test_objective import CASES, DATA, LIMIT, SUBJECTS, concentrations, jacobian

import mflc
from mflc.compiler.model import Sampling
from mflc.results.finalists import Finalists
from mflc.runtime.fitting.estimation import at_stated_values
from mflc.runtime.sampling import saem
from mflc.runtime.sampling.importance import Integral, integrate
from mflc.runtime.sampling.likelihood import _quadrature
from mflc.runtime.sampling.sampler import Sampler

THEOPHYLLINE = Path(__file__).parents[1] / "examples" / "theophylline.csv"
ORAL = "ROUTE(ORAL); IIV([CL, VC, MAT], EXP); ERROR(ADD)\n"

TIMES = np.array([0.5, 2, 5, 11, 15, 26])
DESIGN = np.column_stack([np.ones(6), 100 / 30 * np.exp(-4 / 30 * TIMES)])
NAMES = ("POP_BASE", "POP_SLOPE", "IIV_BASE", "IIV_SLOPE", "IIV_BASE_IIV_SLOPE", "IOV_BASE", "SIGMA_ADD")
TRUTH = (0.5, 0.9, 0.1, 0.05, 0.03, 0.04, 0.02)
LINEAR = """ROUTE(IV); ERROR(ADD); FIX(POP_CL, 4); FIX(POP_VC, 30)
PARAMETER(BASE); PARAMETER(SLOPE); PREDICTION(BASE + SLOPE * CENTRAL / VC)
IIV([BASE, SLOPE], ADD); COVARIANCE(IIV, [BASE, SLOPE]); IOV(BASE, ADD)
""" + "".join(f"INIT({name}, {value})\n" for name, value in zip(NAMES, TRUTH, strict=True))


def linear_density(values):
    base, slope, first, second, both, between, error = values
    omega, together = np.array([[first, both], [both, second]]), np.equal.outer(TIMES > 6, TIMES > 6)
    covariance = DESIGN @ omega @ DESIGN.T + between * together + error * np.eye(6)
    return multivariate_normal(DESIGN @ [base, slope], covariance)


OBSERVED = linear_density(TRUTH).rvs(25, random_state=1)
LINEAR_DATA = table(
    *(
        [
            dose(0, OCC=1),
            *({"TIME": t, "EVID": 0, "DV": y, "OCC": 1 + (t > 6)} for t, y in zip(TIMES, row, strict=True)),
        ]
        for row in OBSERVED
    )
)


def exact(values):
    return -2 * linear_density(values).logpdf(OBSERVED).sum() - OBSERVED.size * np.log(2 * np.pi)


def test_every_method_gives_the_exact_likelihood_of_a_linear_model():
    for method in ("FOCEI", "LAPLACE"):
        fit = mflc.fit(f"{LINEAR}ESTIMATION({method})", LINEAR_DATA, evaluate=True)
        assert fit.ofv == pytest.approx(exact(TRUTH), abs=1e-6)
    for nodes in (None, 1, 4):
        assert fit.likelihood("quadrature", nodes=nodes).ofv == pytest.approx(exact(TRUTH), abs=1e-6)
    sampled = fit.likelihood(precision=0.01)
    assert sampled.error <= 0.01
    assert sampled.ofv == pytest.approx(exact(TRUTH), abs=0.03)
    assert mflc.fit(f"{LINEAR}ESTIMATION(SAEM)", LINEAR_DATA, evaluate=True).ofv == pytest.approx(
        exact(TRUTH), abs=0.15
    )


def test_saem_finds_the_exact_maximum_and_its_standard_errors():
    best = minimize(lambda x: exact(TRUTH * np.exp(x)), np.zeros(7))
    fit = mflc.fit(f"{LINEAR}ESTIMATION(SAEM)", LINEAR_DATA)
    values = np.array([fit.parameters[name] for name in NAMES])
    assert fit.converged
    assert exact(values) < best.fun + 0.1
    assert fit.ofv == pytest.approx(exact(values), abs=3 * 0.05)
    errors = np.sqrt(2 * np.linalg.inv(jacobian(lambda v: jacobian(exact, v, 1e-5), values, 1e-5)).diagonal())
    found = fit.uncertainty.standard_errors("hessian")
    np.testing.assert_allclose([found[name] for name in NAMES], errors, rtol=0.02)


@pytest.mark.parametrize(
    "more", ["", "COVARIANCE(IIV, [CL, VC]); FIX(IIV_CL, 0.1)", "COVARIATE(VC, WT, POW); COVARIATE(CL, WT, LIN)"]
)
def test_the_chains_alone_reach_the_maximum_from_afar(more):
    fit = mflc.fit(f"{ORAL}{more}\nESTIMATION(SAEM)", THEOPHYLLINE)
    problem, _, x = at_stated_values(fit.model, fit.study)
    sampler, start = Sampler(problem), x + 0.5 * (-1) ** np.arange(len(x))
    ends = [saem.run_chains(sampler, start, Sampling(300, 600, seed=seed)).mean(axis=0) for seed in (1, 2, 3)]
    assert integrate(sampler, start, 1).ofv > fit.ofv + 10
    assert np.mean([integrate(sampler, end, 1).ofv for end in ends]) == pytest.approx(fit.ofv, abs=0.4)


def on_grid(log_likelihood, deviations, count):
    """-2 log of the mean of the likelihood over two independent etas."""
    z = np.linspace(-6, 6, count)
    a, b = (axis.ravel() for axis in np.meshgrid(z, z))
    joint = log_likelihood(a * deviations[0], b * deviations[1]) - (a**2 + b**2) / 2
    return -2 * (logsumexp(joint) + np.log((z[1] - z[0]) ** 2 / (2 * np.pi)))


@pytest.mark.parametrize("name", ["proportional", "power", "foce", "m3"])
def test_a_nonlinear_likelihood_is_that_on_a_dense_grid(name):
    case = CASES[name]

    def of_subject(subject):
        def log_likelihood(*etas):
            pairs = zip(case.cl(etas, subject), case.vc(etas, subject), strict=True)
            f = np.array([concentrations(*pair) for pair in pairs])
            sd, below = case.variance(f, etas, subject) ** 0.5, (subject.DV < LIMIT) & (name == "m3")
            return np.where(below, log_ndtr((LIMIT - f) / sd), -np.log(sd) - ((subject.DV - f) / sd) ** 2 / 2).sum(1)

        return on_grid(log_likelihood, case.omega.diagonal() ** 0.5, 91)

    fit, expected = mflc.fit(case.spec, DATA, evaluate=True), [of_subject(subject) for subject in SUBJECTS[:2]]
    np.testing.assert_allclose(fit.likelihood("quadrature").subject_ofvs[:2], expected, atol=2e-3)
    np.testing.assert_allclose(fit.likelihood(precision=0.003).subject_ofvs[:2], expected, atol=8e-3)


def test_subjects_with_several_modes_are_integrated_over_all():
    times = np.array([0.5, 1, 2, 4, 8])
    spec = """ROUTE(ORAL); LAGTIME(ON); ERROR(ADD); IIV([MAT, MDT], EXP); INIT(SIGMA_ADD, 0.02)
    INIT(POP_CL, 4); INIT(POP_VC, 30); INIT(POP_MAT, 0.7); INIT(POP_MDT, 0.8); INIT(IIV_MAT, 1); INIT(IIV_MDT, 0.8)"""

    def predictions(mat, mdt):
        ka, age = np.exp(-mat[:, None]) / 0.7, np.maximum(times - 0.8 * np.exp(mdt[:, None]), 0)
        return 100 / 30 * ka / (ka - 4 / 30) * (np.exp(-4 / 30 * age) - np.exp(-ka * age))

    generator = np.random.default_rng(5)
    observed = predictions(*generator.normal(size=(2, 12))) + generator.normal(0, 0.02**0.5, (12, 5))
    data = table(*([dose(0), *(r | {"DV": y} for r, y in zip(samples(*times), ys, strict=True))] for ys in observed))
    expected = [
        on_grid(lambda *e, y=y: -((y - predictions(*e)) ** 2 / 0.02 + np.log(0.02)).sum(1) / 2, [1, 0.8**0.5], 601)
        for y in observed
    ]
    fit = mflc.fit(spec, data, evaluate=True)
    problem, x = problem_at(spec, data)
    assert Sampler(problem).modes(x)[1].counts.max() > 1
    assert np.abs(fit.estimate.subject_ofvs - expected).max() > 0.5
    for method in ("importance", "quadrature"):
        found = fit.likelihood(method, precision=0.02)
        np.testing.assert_allclose(found.subject_ofvs, expected, atol=0.05)
        assert abs(found.ofv - sum(expected)) < 3 * found.error + 0.01
    assert "too few" in fit.likelihood("quadrature", nodes=1).warnings[0].message


@pytest.mark.parametrize("name", ["zero in a block", "iov", "linear", "power of weight", "logit eta", "m4"])
def test_the_sampled_gradient_is_that_of_the_quadrature(name):
    problem, x = problem_at(CASES[name].spec, DATA)
    sampler = Sampler(problem)
    expected = jacobian(lambda at: _quadrature(sampler, at, 9, 0.05)[0].sum(), x, 1e-3)
    found = integrate(sampler, x, 1, 0.01).near([x])[1][0].sum(axis=0)
    np.testing.assert_allclose(found, expected, rtol=0.01, atol=0.06)


def test_the_gradient_stays_precise_beside_a_variance_of_nearly_zero():
    problem, x = problem_at(CASES["proportional"].spec.replace("INIT(IIV_VC, 0.05)", "INIT(IIV_VC, 1e-7)"), DATA)
    sampler = Sampler(problem)
    expected = jacobian(lambda at: _quadrature(sampler, at, 15, 0.05)[0].sum(), x, 1e-4)
    np.testing.assert_allclose(Integral(sampler, x, 1).sketch(gradient=True).scores.sum(axis=0), expected, 0.02, 0.1)


def test_the_stated_error_is_the_scatter_between_seeds():
    fit = mflc.fit(ORAL, THEOPHYLLINE)
    truth, found = fit.likelihood("quadrature").ofv, [fit.likelihood(seed=seed) for seed in range(40)]
    assert 0.6 < np.sqrt(np.mean([(f.ofv - truth) ** 2 for f in found]) / np.mean([f.error**2 for f in found])) < 1.5


def test_a_seed_fixes_a_fit_and_its_folder_gives_it_again(tmp_path):
    spec = f"{ORAL}ESTIMATION(SAEM, seed = 7, chains = 2, burn_in = 50, iterations = 150)"
    fit, again = mflc.fit(spec, THEOPHYLLINE, out=tmp_path), mflc.fit(spec, THEOPHYLLINE)
    other = mflc.fit(spec.replace("seed = 7", "seed = 8"), THEOPHYLLINE)
    assert (fit.ofv, fit.parameters) == (again.ofv, again.parameters) != (other.ofv, other.parameters)
    assert other.ofv == pytest.approx(fit.ofv, abs=0.3)
    stored = mflc.load(tmp_path)
    assert (stored.ofv, stored.ofv_error, stored.model.sampling) == (fit.ofv, fit.ofv_error, Sampling(50, 150, 2, 7))
    assert json.loads((tmp_path / "result.json").read_text())["ofv_error"] == fit.ofv_error
    assert mflc.fit(tmp_path / "final.mfl", evaluate=True).ofv == pytest.approx(fit.ofv, abs=1e-3)
    modes = mflc.fit(replace_method(fit.mfl), THEOPHYLLINE, evaluate=True)
    pd.testing.assert_frame_equal(fit.residuals(replicates=0), modes.residuals(replicates=0), atol=2e-3)


def replace_method(text):
    return "\n".join(line for line in text.splitlines() if not line.startswith("ESTIMATION"))


@pytest.mark.parametrize("structure", ["LAGTIME(ON)", "ELIMINATION(MM)"])
def test_structural_thetas_without_etas_end_no_worse_than_focei(structure):
    spec = f"ROUTE(ORAL); IIV([VC, MAT], EXP); ERROR(COMBINED); {structure}\n"
    fit = mflc.fit(f"{spec}ESTIMATION(SAEM, chains = 2)", THEOPHYLLINE)
    assert fit.converged
    assert fit.ofv == pytest.approx(fit.likelihood("quadrature").ofv, abs=0.2)
    assert fit.ofv < mflc.fit(spec, THEOPHYLLINE).likelihood("quadrature").ofv + 0.2


def test_chains_that_have_not_converged_are_reported(monkeypatch):
    spec = f"{ORAL}ESTIMATION(SAEM, burn_in = 0, iterations = 2, chains = 1)"
    run_chains = saem.run_chains
    monkeypatch.setattr(saem, "run_chains", lambda sampler, x, options: run_chains(sampler, x + 0.5, options))
    fit = mflc.fit(spec, THEOPHYLLINE)
    assert [d.code for d in fit.warnings if "chains" in d.code] == ["chains-short"]
    assert fit.ofv == pytest.approx(mflc.fit(f"{ORAL}ESTIMATION(SAEM)", THEOPHYLLINE).ofv, abs=0.3)
    monkeypatch.setattr(saem, "_finish", lambda best: (best, np.eye(len(best.x)), 10.0))
    assert "have not converged" in mflc.fit(spec, THEOPHYLLINE).failure


def test_a_model_without_etas_has_its_exact_likelihood():
    spec = "ROUTE(ORAL); IIV(NONE); ERROR(ADD)\n"
    plain, fit = mflc.fit(spec, THEOPHYLLINE), mflc.fit(f"{spec}ESTIMATION(SAEM)", THEOPHYLLINE)
    assert fit.ofv == plain.ofv == pytest.approx(plain.likelihood().ofv)


@pytest.mark.parametrize(
    "options", ["SAEM, chains = 0", "SAEM, iterations = 1.5", "SAEM, modes = BEST", "FOCE, seed = 1"]
)
def test_options_that_mean_nothing_are_refused(options):
    assert [d.code for d in mflc.check(f"ESTIMATION({options})").diagnostics] == ["bad-argument"]


def test_quadrature_over_many_etas_is_refused():
    data = table(*[[dose(0, OCC=0), *(samples(t, OCC=t)[0] | {"DV": 9 / t} for t in range(1, 12))]] * 2)
    with pytest.raises(mflc.MflError, match="quadrature over 14 etas"):
        mflc.fit("ROUTE(IV); IOV(CL, EXP)", data, evaluate=True).likelihood("quadrature")


def test_the_commands_check_a_fit_and_a_runs_finalists(tmp_path):
    fit = strict_json(command("fit", "-e", ORAL, "--data", THEOPHYLLINE, "--likelihood", "quadrature", "--json").stdout)
    assert fit["likelihood"]["ofv"] == pytest.approx(mflc.fit(fit["mfl"], THEOPHYLLINE).likelihood().ofv, abs=0.2)
    run = mflc.run(f"{ORAL}ABSORPTION([FO, ZO])", THEOPHYLLINE, out=tmp_path)
    checked = strict_json(command("finalists", tmp_path, "--json").stdout)
    by_saem = mflc.run(f"{ORAL}ABSORPTION([FO, ZO]); ESTIMATION(SAEM)", THEOPHYLLINE)
    assert not checked["order_changed"]
    assert [row["marginal_bic"] for row in checked["finalists"]] == pytest.approx(list(by_saem.table["bic"]), abs=0.4)
    assert "stands" in command("finalists", tmp_path, "--method", "importance").stdout

    first, second = run.finalists(method="importance").likelihoods
    overtaken = Finalists(run.ranking, (replace(first, ofv=second.ofv + 3), second))
    assert overtaken.summary == "The order by BIC changes: rank 2 beats rank 1 by 3.00. The winner is overtaken."
    assert overtaken.warnings[-1].code == "order-changed"
    assert not Finalists(run.ranking, (replace(first, ofv=second.ofv + 0.01), second)).order_changed
