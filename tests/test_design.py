"""Information matrices against PopED, closed forms and exact sums; searches against enumeration."""

import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import command
from scipy import stats

import mflc
from mflc.runtime.planning.criterion import Scoring
from mflc.runtime.sampling.grids import grid

EXAMPLES = Path(__file__).parents[1] / "examples"
WARFARIN = (EXAMPLES / "warfarin_design.mfl").read_text()
POPED = {"dose": 70, "times": [0.5, 1, 2, 6, 24, 36, 72, 120], "subjects": 32}
COUNTS, REFERENCE = EXAMPLES / "count_design.mfl", EXAMPLES / "count_design.csv"
BOLUS = "ROUTE(IV); IIV([CL, VC], EXP); INIT(POP_CL, 2); INIT(POP_VC, 10); INIT(IIV_CL, 0.1); INIT(IIV_VC, 0.05);"
LINE = "THETA(A, 1); THETA(B, 2); PREDICTION(A + B * DOSE); ERROR(ADD); INIT(SIGMA_ADD, 1); IIV(NONE)"


def differences(function, values):
    return np.array([(function(values + h) - function(values - h)) / 2e-6 for h in 1e-6 * np.eye(len(values))])


def information(design, names):
    return design.information.loc[names, names].to_numpy()


def test_warfarin_has_popeds_standard_errors():
    table = mflc.design(WARFARIN, **POPED).table.set_index("parameter")
    names = ["POP_CL", "POP_VC", "POP_MAT", "IIV_CL", "IIV_VC", "IIV_MAT", "SIGMA_PROP"]
    assert (100 * table.rse[names]).tolist() == pytest.approx([4.7, 2.8, 13.9, 25.6, 30.3, 25.8, 11.2], abs=0.05)


def test_linearisation_with_a_block_occasions_a_covariate_and_a_combined_error():
    spec = BOLUS + (
        "COVARIANCE(IIV, [CL, VC]); INIT(IIV_CL_IIV_VC, 0.03); IOV(CL, EXP); INIT(IOV_CL, 0.04); ERROR(COMBINED);"
        "INIT(SIGMA_ADD, 0.1); INIT(SIGMA_PROP, 0.02); COVARIATE(CL, WT, POW); REFERENCE(WT, 70); INIT(POP_CLWT, 0.7)"
    )
    times, sizes, occasion = np.tile([1.0, 1.0, 4.0, 9.0], 2), {50: 7, 90: 11}, np.repeat([0, 1], 4)
    rows = [
        (wt, n, wt, k, 100 * k + t, 100 * (t == 0), 4 * (t == 0))
        for wt, n in sizes.items()
        for k in (1, 2)
        for t in (0, *times[:4])
    ]
    design = mflc.design(
        spec, design=pd.DataFrame(rows, columns=["ID", "SUBJECTS", "WT", "OCC", "TIME", "AMT", "EVID"])
    )
    expected = np.zeros((9, 9))
    for wt, n in sizes.items():

        def curve(x, wt=wt):
            volume = x[1] * np.exp(x[4])
            clearance = x[0] * (wt / 70) ** x[2] * np.exp(x[3] + x[5 + occasion])
            return 100 / volume * np.exp(-clearance / volume * times)

        at = np.array([2, 10, 0.7, 0, 0, 0, 0])
        by_theta, (cl, vc, first, second) = np.split(differences(curve, at), [3])
        parts = [np.outer(cl, cl), np.outer(vc, vc), np.outer(cl, vc) + np.outer(vc, cl)]
        parts += [np.outer(first, first) + np.outer(second, second), np.eye(8), np.diag(curve(at) ** 2)]
        inverse = np.linalg.inv(np.tensordot([0.1, 0.05, 0.03, 0.04, 0.1, 0.02], parts, 1))
        expected[:3, :3] += n * by_theta @ inverse @ by_theta.T
        expected[3:, 3:] += n * np.array([[np.trace(inverse @ a @ inverse @ b) / 2 for a in parts] for b in parts])
    names = ["POP_CL", "POP_VC", "POP_CLWT", "IIV_CL", "IIV_VC", "IIV_CL_IIV_VC", "IOV_CL", "SIGMA_ADD", "SIGMA_PROP"]
    assert information(design, names) == pytest.approx(expected, rel=1e-5)
    assert mflc.design(spec, design=design.dataset).criterion == pytest.approx(design.criterion)


def test_logarithmic_autocorrelated_errors():
    spec = BOLUS + "ERROR(LTBS); ERROR(AUTOCORRELATED); INIT(SIGMA_ADD, 0.04); INIT(POP_AUTOCORRELATION, 2)"
    t = np.array([1.0, 2.0, 5.0, 9.0])
    cl, vc, lags = -0.2 * t, 0.2 * t - 1, np.abs(t - t[:, None])
    parts = [np.outer(cl, cl), np.outer(vc, vc), 2 ** (-lags / 2)]
    inverse = np.linalg.inv(np.tensordot([0.1, 0.05, 0.04], parts, 1))
    parts.append(0.04 * parts[2] * lags * np.log(2) / 4)
    expected = [[np.trace(inverse @ a @ inverse @ b) / 2 for a in parts] for b in parts]
    design = mflc.design(spec, dose=1, times=t, subjects=1)
    assert information(design, ["IIV_CL", "IIV_VC", "SIGMA_ADD", "POP_AUTOCORRELATION"]) == pytest.approx(
        np.array(expected), rel=1e-5
    )
    assert design.information.loc["POP_CL", "POP_CL"] == pytest.approx(cl @ inverse @ cl / 4, rel=1e-6)


def test_a_singular_design_names_what_it_misses_and_keeps_the_rest():
    spec = WARFARIN + "COVARIATE(CL, WT, POW); REFERENCE(WT, 70); INIT(POP_CLWT, 0.75)"
    design = mflc.design(spec, **POPED, covariates={"WT": 90})
    assert design.criterion is None and design.undetermined == ("POP_CL", "POP_CLWT")
    assert design.table.rse.isna().sum() == 2 and "POP_CL, POP_CLWT" in design.warnings[-1].message
    assert mflc.design(spec, **POPED, covariates={"WT": 70}).undetermined == ("POP_CLWT",)
    with pytest.raises(mflc.MflError, match="determines POP_CL, POP_CLWT"):
        mflc.design(spec, **POPED, covariates={"WT": 90}, optimise="times", generations=2)
    product = "PARAMETER([A, B]); PREDICTION(A * B); ERROR(POISSON); IIV([A, B], EXP); INIT(POP_A, 2); INIT(POP_B, 1);"
    assert len(mflc.design(product + "INIT(IIV_A, 0.1); INIT(IIV_B, 0.2)", design=REFERENCE).undetermined) == 4


def test_a_variance_that_a_fit_left_at_zero_leaves_a_criterion():
    tiny, small = (mflc.design(WARFARIN.replace("IIV_VC, 0.02", f"IIV_VC, {x}"), **POPED) for x in (1e-10, 1e-6))
    assert not tiny.undetermined and tiny.criterion == pytest.approx(small.criterion, rel=1e-3)


def test_optimised_times_and_doses_carry_no_rounding_error():
    limits = {"window": (0.1, 23.7), "gap": 0.7, "dose_range": (0.3, 0.9)}
    found = mflc.design(WARFARIN, **POPED, **limits, optimise="times,doses", generations=3).schedule
    assert [*found.TIME, *found.AMT] == [round(x, 4) for x in (*found.TIME, *found.AMT)]


def test_a_folder_of_designs_is_no_run(tmp_path):
    mflc.design(WARFARIN, **POPED, out=tmp_path)
    with pytest.raises(mflc.MflError, match="holds designs, and no fit"):
        mflc.load(tmp_path)


def test_what_linearisation_cannot_see_gets_no_number():
    design = mflc.design(WARFARIN + "ERROR(IIV); INIT(IIV_RUV, 0.1)", **POPED)
    assert set(design.table.parameter[design.table.se.isna()]) == {"IIV_RUV", "SIGMA_PROP"}
    assert design.warnings[-1].code == "design-unseen"


def test_samples_before_the_drug_or_below_the_limit_add_nothing():
    plain = mflc.design(WARFARIN, **POPED).criterion
    more = POPED | {"times": [0, *POPED["times"], 500]}
    assert mflc.design(WARFARIN, **more, limit=0.1).criterion == pytest.approx(plain)
    assert mflc.design(WARFARIN, **more).criterion > 1.01 * plain
    assert mflc.design(WARFARIN, **POPED | {"times": [*POPED["times"], 5000]}).criterion == pytest.approx(plain)


@pytest.mark.parametrize("integrator", ["quadrature", "sparse"])
def test_grids_integrate_polynomials_exactly(integrator):
    (a, b, c, d), weights = grid(integrator, 4, 4)
    assert [weights @ x for x in (a**0, a**6, b**2 * c**4, a**2 * b**2 * d**2, a * b**3)] == pytest.approx(
        [1, 15, 3, 1, 0]
    )
    assert len(weights) == {"quadrature": 256, "sparse": 137}[integrator]


@pytest.mark.parametrize(("form", "integrator"), [("POISSON", "quadrature"), ("POISSON", "sparse"), ("BINARY", None)])
def test_discrete_information_is_the_sum_over_all_outcomes(form, integrator):
    z, weights = grid("quadrature", 24, 2)
    counts = np.arange(70 if form == "POISSON" else 9)[:, None]

    def chances(x):
        odds = x[0] * np.exp(np.sqrt(x[2]) * z[0] - np.outer([0, 1], x[1] * np.exp(np.sqrt(x[3]) * z[1])) * x[4])
        first, second = (
            stats.poisson.pmf(counts, 8 * o) if form == "POISSON" else stats.binom.pmf(counts, 8, o / (1 + o))
            for o in odds
        )
        return ((first * weights) @ second.T).ravel()

    at = np.array([1.2, 1, 0.3, 0.2, 0.8])
    slopes = differences(chances, at)[[0, 2, 3, 4]]
    expected = 50 * slopes / chances(at) @ slopes.T
    odds = "A * EXP(-B * C * DOSE)"
    spec = (
        f"PARAMETER([A, B, C]); PREDICTION({odds if form == 'POISSON' else f'EXPIT(LOG({odds}))'}); ERROR({form});"
        "IIV([A, B], EXP); INIT(POP_A, 1.2); FIX(POP_B, 1); INIT(POP_C, 0.8); INIT(IIV_A, 0.3); INIT(IIV_B, 0.2)"
    )
    rows = pd.DataFrame({"ID": 1, "TIME": range(16), "DOSE": np.repeat([0, 1], 8)})
    design = mflc.design(spec, design=rows, subjects=50, integrator=integrator)
    assert design.schedule.SAMPLES.tolist() == [8, 8]
    errors = design.table.set_index("parameter").se[["POP_A", "IIV_A", "IIV_B", "POP_C"]]
    assert errors.tolist() == pytest.approx(np.sqrt(np.linalg.inv(expected).diagonal()), rel=0.03)
    assert design.criterion == pytest.approx(np.linalg.det(expected) ** 0.25, rel=0.02)


def test_concentrations_beside_counts_through_compartments():
    """The concentrations are linear in the eta and the counts are free of it, so both blocks have a closed form."""
    spec = (
        "ROUTE(IV); FIX(POP_CL, 2); FIX(POP_VC, 10); PARAMETER([S, R]); INIT(POP_S, 1); INIT(POP_R, 0.5); IIV(S, ADD);"
        "INIT(IIV_S, 0.04); PREDICTION(S * CENTRAL / VC); PREDICTION(R * CENTRAL / VC, dvid = 2); ERROR(ADD, dvid = 1);"
        "ERROR(POISSON, dvid = 2); INIT(SIGMA_ADD, 0.5)"
    )
    t = np.array([1.0, 3.0, 3.0, 6.0])
    design, curve = mflc.design(spec, dose=100, times=t, subjects=1, draws=512), 10 * np.exp(-0.2 * t)
    inverse = np.linalg.inv(0.04 * np.outer(curve, curve) + 0.5 * np.eye(4))
    expected = [curve @ inverse @ curve, curve.sum() / 0.5, (curve @ inverse @ curve) ** 2 / 2, (inverse**2).sum() / 2]
    found = information(design, ["POP_S", "POP_R", "IIV_S", "SIGMA_ADD"]).diagonal()
    assert found == pytest.approx(expected, rel=0.04)


@pytest.mark.parametrize("optimiser", ["PSO", "QPSO", "GA", "DE"])
def test_a_straight_line_gets_half_its_subjects_at_each_end(optimiser):
    rows = pd.DataFrame({"ID": [1, 2], "TIME": 0, "DOSE": [2, 3], "SUBJECTS": [3, 7]})
    search = {"optimise": "doses,subjects", "dose_range": (1, 5), "population": 20, "generations": 25}
    best = mflc.design(LINE, design=rows, optimiser=optimiser, **search)
    assert sorted(best.schedule.DOSE) == [1, 5] and best.schedule.SUBJECTS.tolist() == [5, 5]
    assert best.efficiency == pytest.approx((25 * 16 / 21) ** (1 / 3))


def test_counting_columns_and_renamed_roles():
    spec, rows = "COLUMN(TIME = WEEK);" + LINE, pd.DataFrame({"ID": 1, "WEEK": [1, 2], "DOSE": [0, 1], "SAMPLES": 3})
    design = mflc.design(spec, rows.assign(SUBJECTS=2))
    assert design.table.se[0] == pytest.approx(6**-0.5) and len(design.dataset) == 12
    assert mflc.design(spec, design=design.dataset).criterion == pytest.approx(design.criterion)
    for wrong in ({"SUBJECTS": [2, 3]}, {"SUBJECTS": "many"}, {"SAMPLES": [1.5, 2]}, {"SAMPLES": [0, 2]}):
        with pytest.raises(mflc.MflError, match=f"{min(wrong)} must be"):
            mflc.design(spec, design=rows.assign(**wrong))


def test_a_derived_column_follows_the_dose():
    rows = pd.DataFrame({"ID": 1, "TIME": [0, 1], "DOSE": [2, 3]})
    spec = "DERIVE(X = (DOSE - 2)^2);" + LINE.replace("DOSE", "X")
    best = mflc.design(spec, design=rows, optimise="doses", allowed_doses=range(6), generations=5)
    assert sorted(best.schedule.DOSE) == [2, 5]


def test_the_best_allowed_times_are_those_of_an_enumeration():
    spec, allowed = BOLUS + "ERROR(ADD); INIT(SIGMA_ADD, 0.3)", [0.5, 1, 2, 4, 6, 8, 12]
    sets = [t for t in combinations(allowed, 3) if np.diff(t).min() >= 1.5]
    expected = max(sets, key=lambda t: mflc.design(spec, dose=100, times=t, subjects=9).criterion)
    search = {"optimise": "times", "allowed_times": allowed, "gap": 1.5, "generations": 10}
    assert tuple(mflc.design(spec, dose=100, times=[1, 2, 4], subjects=9, **search).schedule.TIME) == expected


def test_optimised_times_keep_the_constraints_and_their_dataset_gives_the_same_figures():
    best = mflc.design(WARFARIN, **POPED, optimise="times", window=(0.25, 100), gap=2, generations=15)
    times = best.schedule.TIME.to_numpy()
    assert times[0] >= 0.25 and times[-1] <= 100 + 1e-9 and np.diff(times).min() >= 2 - 1e-9
    assert mflc.design(WARFARIN, design=best.dataset).criterion == pytest.approx(best.criterion)


def test_a_search_keeps_to_a_stated_level(monkeypatch):
    levels, run = set(), Scoring.run

    def watched(job, study):
        levels.update([] if job.whole else [job.setup.rule.level])
        return run(job, study)

    monkeypatch.setattr(Scoring, "run", watched)
    mflc.design(COUNTS, design=REFERENCE, optimise="samples", level=2, draws=64, population=5, generations=1)
    assert levels == {2}


def test_a_search_does_not_depend_on_the_workers_and_resumes(tmp_path, monkeypatch):
    search = {"optimise": "doses,samples", "dose_range": (0, 1), "fewest": 5, "generations": 3, "draws": 128}
    first = mflc.design(COUNTS, design=REFERENCE, workers=1, out=tmp_path, **search)
    assert first.schedule.SAMPLES.sum() == 90 and first.schedule.SAMPLES.min() >= 5
    assert mflc.design(COUNTS, design=REFERENCE, workers=2, **search).to_dict() == first.to_dict()
    monkeypatch.setattr(Scoring, "run", None)
    again = mflc.design(COUNTS, design=REFERENCE, out=tmp_path, **search)
    assert again.path == first.path and json.loads(again.path.read_text()) == again.to_dict()


def test_the_command_plans_from_a_run_folder_and_leaves_it_whole(tmp_path):
    fit = mflc.run(EXAMPLES / "theophylline.mfl", out=tmp_path, report=False).final
    own = mflc.design(tmp_path).table.set_index("parameter")
    assert own.se["POP_CL"] == pytest.approx(fit.parameter_table().set_index("parameter").se["POP_CL"], rel=0.35)
    options = [
        "--dose",
        "320",
        "--times",
        "0.5,1,2,4,8,24",
        "--subjects",
        "20",
        "--optimise",
        "times",
        "--generations",
        "4",
    ]
    result = command("design", str(tmp_path), *options, "--json")
    assert json.loads(result.stdout)["efficiency"] >= 1
    assert len(pd.read_csv(tmp_path / "design-1.csv")) == 140 and mflc.load(tmp_path).final.ofv == fit.ofv
    assert "given RSE" in command("design", str(tmp_path), *options).stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimise": "everything"}, "cannot be optimised"),
        ({"gap": 1}, "gap is for a search"),
        ({"optimise": "doses"}, "within --dose-range"),
        ({"optimise": "times", "gap": 30}, "leave no room"),
        ({"optimise": "times", "window": (5, 1)}, "lower one first"),
        ({"optimise": "subjects"}, "no choice of subjects"),
        ({"level": 4}, "this model has none"),
        ({"subjects": 0}, "whole number"),
        ({"times": None}, "needs its dose, times"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(mflc.MflError, match=message):
        mflc.design(WARFARIN, **POPED | options)
