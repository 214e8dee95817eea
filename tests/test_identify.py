"""Global estimation and `identify`, against closed forms and studies whose answer is known by their design."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import command
from scipy.optimize import brentq
from scipy.special import wrightomega
from scipy.stats import chi2

import mflc
from mflc.runtime.fitting import restarts, swarm
from mflc.runtime.identifiability import profiles
from mflc.runtime.identifiability.quantities import Quantity, steady_combinations

THEOPHYLLINE = Path(__file__).parents[1] / "examples" / "theophylline.csv"
ORAL = "ROUTE(ORAL); IIV([CL, VC, MAT], EXP); ERROR(ADD);"
BUILT_IN = "ROUTE(IV); ELIMINATION(MM); IIV(VC, EXP);"
OWN = BUILT_IN + "PARAMETER(VMAX); PARAMETER(CLMM = VMAX / KM); INIT(POP_VMAX, 10); INIT(POP_KM, 1);"
BELOW, SPANNING, ABOVE = (0.5, 2.0), (40.0, 200.0, 1000.0), (2500.0, 4000.0)
TIMES = np.array([0.5, 2, 4, 8, 16, 24])


def saturable(doses, n=12):
    """Vmax is 50 and KM 10, and the decline has a closed form."""
    random, rows = np.random.default_rng(1), []
    for i in range(n):
        dose, volume = doses[i % len(doses)], 20 * math.exp(random.normal(0, 0.2))
        levels = 10 * wrightomega(np.log(dose / volume / 10) + (dose - 50 * TIMES) / volume / 10)
        observed = levels * (1 + random.normal(0, 0.1, len(TIMES)))
        rows += [(i + 1, 0.0, dose, np.nan), *((i + 1, t, 0.0, y) for t, y in zip(TIMES, observed, strict=True))]
    return pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "DV"])


def row(result, name):
    return result.table.set_index("parameter").loc[name]


def test_far_below_km_only_the_ratio_is_determined():
    built_in, own = (mflc.identify(spec, saturable(BELOW)) for spec in (BUILT_IN, OWN))
    assert "only Vmax/KM is determined" in built_in.verdict
    assert "only Vmax/KM is determined" in own.verdict
    assert (built_in.undetermined, own.undetermined) == (["POP_KM"], ["POP_KM", "POP_VMAX"])
    assert (own.combinations, own.identifiable) == (["POP_VMAX/POP_KM"], False)
    # A combination's profile is that of the parameter that stands for it in the other form of the model.
    ratio, clearance = row(own, "POP_VMAX/POP_KM"), row(built_in, "POP_CLMM")
    assert (ratio.lower, ratio.upper) == pytest.approx((clearance.lower, clearance.upper), rel=2e-3)
    assert ratio.lower < 5 < ratio.upper


def test_data_that_span_km_determine_both():
    result = mflc.identify(BUILT_IN, saturable(SPANNING))
    assert result.identifiable
    assert "Both Vmax and KM are determined" in result.verdict
    assert (result.convergence["converged"], result.warnings) == (True, ())
    for name, truth in (("POP_CLMM*POP_KM", 50), ("POP_KM", 10)):
        assert row(result, name).lower < truth < row(result, name).upper


def test_far_above_km_only_vmax_is_determined():
    assert "only Vmax is determined" in mflc.identify(BUILT_IN, saturable(ABOVE)).verdict


def test_intervals_are_those_of_the_exact_likelihood():
    data = saturable(BELOW)
    result = mflc.identify("ROUTE(IV); PARAMETER(CL = 0.25 * VC); IIV(NONE); ERROR(LTBS)", data, level=0.9)
    doses, samples = data[data.AMT > 0].set_index("ID").AMT, data[data.AMT == 0]
    y = np.log(samples.ID.map(doses) / samples.DV) - 0.25 * samples.TIME  # log VC and an error
    n, variance, rise = len(y), y.var(ddof=0), chi2.ppf(0.9, 1)
    half = math.sqrt(variance * math.expm1(rise / n))
    ratios = [brentq(lambda r: n * (math.log(r) + 1 / r - 1) - rise, *ends) for ends in ((0.1, 1), (1, 10))]
    for name, limits in (
        ("POP_VC", np.exp(y.mean() + np.array([-half, half]))),
        ("SIGMA_ADD", variance * np.array(ratios)),
    ):
        assert [row(result, name).lower, row(result, name).upper] == pytest.approx(limits, rel=1e-3)


def test_a_bioavailability_leaves_only_apparent_parameters():
    result = mflc.identify(ORAL + "DOSE(DEPOT, bioavailability = BIO)", THEOPHYLLINE)
    assert set(result.undetermined) == {"POP_BIO", "POP_CL", "POP_VC"}
    assert result.combinations == ["POP_CL/POP_BIO", "POP_VC/POP_BIO"]
    assert row(result, "POP_VC/POP_BIO").estimate == pytest.approx(31.8, rel=0.02)


def linear(n=24):
    """One compartment, with CL 2 and V 20."""
    random, rows = np.random.default_rng(1), []
    for i in range(n):
        weight, clearance, volume = random.uniform(50, 100), *np.exp(random.normal(0, [0.3, 0.2])) * [2, 20]
        rows.append((i + 1, 0, 100, np.nan, weight))
        for t in (0.5, 1, 2, 4, 8, 12, 24):
            level = 100 / volume * math.exp(-clearance / volume * t)
            rows.append((i + 1, t, 0, level * (1 + random.normal(0, 0.1)), weight))
    return pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "DV", "WT"])


def test_a_peripheral_that_is_not_there_can_have_any_volume():
    result = mflc.identify(spec := "ROUTE(IV); PERIPHERALS(1);", linear())
    assert mflc.fit(spec + "FIX(POP_VP1, 1000)", linear()).ofv < result.fit.ofv + 3
    assert result.undetermined == ["POP_QP1", "POP_VP1"]
    assert "POP_VP1 fits as well at every value tried" in result.verdict


@pytest.mark.parametrize("sign", [1, -1])
def test_thetas_without_bounds_have_products_too(sign):
    spec = "ROUTE(IV); IIV([CL, VC], EXP);"
    result = mflc.identify(f"{spec} THETA(A, {sign}); THETA(B, 1); PARAMETER(CL = {sign} * A * B)", linear())
    assert result.combinations == ["A*B"]
    product, clearance = row(result, "A*B"), row(mflc.identify(spec, linear()), "POP_CL")
    limits = sorted([sign * product.lower, sign * product.upper])
    assert limits == pytest.approx([clearance.lower, clearance.upper], rel=2e-3)


def test_the_report_shows_the_verdict_and_the_profiles(tmp_path):
    result = mflc.identify(BUILT_IN, saturable(BELOW), out=tmp_path)
    report = mflc.report(tmp_path, replicates=50)
    assert not report.warnings and b"<path" in report.plots["profiles"].render()
    assert "only Vmax/KM is determined" in report.html and "leave some estimates open" in report.html
    pd.testing.assert_frame_equal(report.tables["profiles"], result.table)


def test_flip_flop_is_a_rival_solution():
    result = mflc.identify("ROUTE(ORAL); IIV(NONE); ERROR(ADD)", THEOPHYLLINE)
    (rival,), best = result.rivals, result.fit.parameters
    assert rival["dofv"] == pytest.approx(0, abs=0.01)
    assert rival["values"]["POP_MAT"] == pytest.approx(best["POP_VC"] / best["POP_CL"], rel=0.01)
    assert (result.undetermined, result.identifiable, "flip-flop" in result.verdict) == ([], False, True)


@pytest.mark.parametrize("target", ["ORAL", "DEPOT"])
def test_a_bioavailability_keeps_the_rule_for_flip_flop(target):
    spec = f"ROUTE(ORAL); DOSE({target}, bioavailability = BIO); PERIPHERALS(1); IIV([CL, VC, MAT], EXP); IIV(BIO, LOG)"
    assert mflc.fit(spec, THEOPHYLLINE).parameters["POP_MAT"] < 1  # the swapped optimum is better by only 1


def test_a_variance_at_zero_has_an_upper_limit():
    result = mflc.identify("ROUTE(IV); IIV([CL, VC], EXP)", saturable(BELOW))
    assert result.undetermined == ["IIV_CL"]
    assert "cannot be told from zero" in result.verdict
    held = mflc.fit(f"ROUTE(IV); IIV([CL, VC], EXP); FIX(IIV_CL, {row(result, 'IIV_CL').upper})", saturable(BELOW))
    assert held.ofv - result.fit.ofv == pytest.approx(3.84, abs=0.05)


def test_limits_in_a_block_are_where_a_fit_loses_the_threshold():
    result = mflc.identify(spec := "ROUTE(ORAL); ERROR(POWER);", THEOPHYLLINE)
    assert not result.counts["unknown"]
    for name in ("IIV_CL", "IIV_VC", "POP_CL"):
        held = mflc.fit(f"{spec} FIX({name}, {row(result, name).upper})", THEOPHYLLINE)
        assert held.ofv - result.fit.ofv == pytest.approx(3.84, abs=0.05)


def test_combinations_are_the_simplest_that_hold_still():
    a, b, c, share = *np.exp(np.random.default_rng(1).uniform(-5, 5, (3, 200))), np.linspace(0.001, 0.999, 200)
    columns = {"A": a, "B": b, "C": 3 / (a * b), "D": c, "E": 7 * share, "F": 7 - 7 * share}
    cloud = pd.DataFrame(columns).to_dict("records")
    found = steady_combinations([Quantity(((n, 1),)) for n in columns], cloud, mflc.Structure())
    assert [q.name for q in found] == ["A*B*C", "E + F"]


@pytest.mark.parametrize(("other", "sums"), [("POP_CLM", 1), ("POP_VM", 0)])
def test_a_sum_has_one_unit(other, sums):
    cloud = [{"POP_CL": x, other: 1 - x} for x in np.linspace(0.001, 0.999, 200)]
    structure = mflc.compile("ROUTE(IV); METABOLITE(BASIC)").model().structure
    assert len(steady_combinations([Quantity(((n, 1),)) for n in cloud[0]], cloud, structure)) == sums


def test_the_command_stores_resumes_and_does_not_depend_on_workers(tmp_path, monkeypatch):
    spec = "-e", ORAL, "--data", THEOPHYLLINE
    alone = json.loads(command("identify", *spec, "--json", "--workers", 1).stdout)
    assert json.loads(command("identify", *spec, "--json", "--workers", 3, "--out", tmp_path).stdout) == alone
    monkeypatch.setattr(profiles.Profile, "run", None)
    assert alone["verdict"] in command("identify", tmp_path).stdout
    assert mflc.load(tmp_path).identification.to_dict() == alone
    assert (tmp_path / "identify-1-profiles.csv").read_text().startswith("parameter,value,dofv\n")


@pytest.mark.parametrize("options", [{"particles": 4}, {"generations": 0}, {"seed": -1}, {"level": 95}])
def test_senseless_options_are_refused(options):
    with pytest.raises(mflc.MflError):
        mflc.identify(ORAL, THEOPHYLLINE, **options)


def test_the_swarm_finds_what_a_descent_misses(monkeypatch):
    monkeypatch.setattr(restarts, "restart", lambda *_, **__: None)
    wrong = ORAL + "INIT(POP_CL, 250); INIT(POP_VC, 0.4); INIT(POP_MAT, 0.0015);"
    assert mflc.fit(wrong, THEOPHYLLINE).ofv > 200
    fits = [mflc.fit(wrong + "ESTIMATION(FOCEI, search = GLOBAL)", THEOPHYLLINE, workers=n) for n in (1, 3)]
    assert fits[0].ofv == pytest.approx(116.80, abs=0.02)
    assert fits[0].parameters == fits[1].parameters


@pytest.mark.parametrize(
    ("start", "swarms"),
    [("INIT(POP_VC, 5)", 0), ("INIT(POP_VC, 1)", 1), ("INIT(POP_VC, 900)", 1), ("INIT(IIV_CL, 9); FIX(POP_VC, 30)", 0)],
)
def test_only_a_fixed_effect_that_is_wrong_tenfold_brings_the_swarm(start, swarms, monkeypatch):
    calls = []
    monkeypatch.setattr(swarm, "explore", lambda *arguments: calls.append(arguments))
    assert mflc.fit(ORAL + start, THEOPHYLLINE).parameters["POP_VC"] == pytest.approx(31, rel=0.05)
    assert len(calls) == swarms


def test_a_run_folder_keeps_the_option(tmp_path):
    option = "ESTIMATION(FOCEI, search = GLOBAL, generations = 2, particles = 6, seed = 7)"
    run = mflc.run(f"{ORAL} ELIMINATION(FO); PERIPHERALS(0..1); {option}", THEOPHYLLINE, out=tmp_path, report=False)
    stored = mflc.compile(tmp_path / "final.mfl").model()
    assert stored.swarm == mflc.load(tmp_path).final.model.swarm == run.final.model.swarm
    assert (stored.swarm.particles, stored.swarm.generations, stored.sampling.seed) == (6, 2, 7)


@pytest.mark.parametrize("options", ["particles = 9", "search = LOCAL, seed = 2", "search = GLOBAL, particles = 4"])
def test_swarm_options_need_a_swarm(options):
    assert [d.code for d in mflc.check(f"ESTIMATION(FOCEI, {options})").diagnostics] == ["bad-argument"]
