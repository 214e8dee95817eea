"""The bootstrap, case deletion and repeated searches, against closed forms and separate fits of each sample."""

import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import command

import mflc
from mflc.runtime.evaluation import resampling
from mflc.runtime.search import Progress

THEOPHYLLINE = Path(__file__).parents[1] / "examples" / "theophylline.csv"
# With a known decay, log DV is a balanced one-way layout about log(100 / VC).
LAYOUT = "ROUTE(IV); PARAMETER(CL = 0.1 * VC); IIV(VC, EXP); ERROR(LTBS);"
SEARCH = LAYOUT + "COVARIATE?(VC, [WT, AGE], POW)"
TIMES = np.array([1.0, 2, 4, 8])


def study(n=20, seed=3, shift=0.0, power=0.0):
    """`shift` moves the first subject."""
    random = np.random.default_rng(seed)
    weight, age = random.uniform(40, 120, n), random.uniform(20, 80, n)
    levels = random.normal(0, 0.3, n) + shift * (np.arange(n) == 0) - power * np.log(weight / 70)
    y = np.log(10) + levels[:, None] + random.normal(0, 0.1, (n, len(TIMES)))
    rows = [
        (str(i + 1), t, 100.0 * (t == 0), dv, weight[i], age[i], "AB"[i < 2], float(i < 2))
        for i in range(n)
        for t, dv in [(0.0, np.nan), *zip(TIMES, np.exp(y[i] - 0.1 * TIMES), strict=True)]
    ]
    return pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "DV", "WT", "AGE", "ARM", "FLAG"]), y


def closed_form(y):
    means, m = y.mean(axis=1), y.shape[1]
    within = y.var(axis=1, ddof=1).mean()
    return {"POP_VC": 100 / np.exp(means.mean()), "IIV_VC": means.var() - within / m, "SIGMA_ADD": within}


def covariance(values, m=4):
    return values["IIV_VC"] + values["SIGMA_ADD"] * np.eye(m)


def deviance(y, values):
    """The OFV, and the sum of squares in it."""
    residuals = y - np.log(100 / values["POP_VC"])
    squares = (residuals @ np.linalg.inv(covariance(values)) * residuals).sum()
    return len(y) * np.linalg.slogdet(covariance(values))[1] + squares, squares


def inverse_information(y):
    values, n, m = closed_form(y), *y.shape
    within = 2 * values["SIGMA_ADD"] ** 2 / (n * (m - 1))
    means = values["IIV_VC"] + values["SIGMA_ADD"] / m
    between = 2 * means**2 / n + within / m**2
    return np.array([[values["POP_VC"] ** 2 * means / n, 0, 0], [0, between, -within / m], [0, -within / m, within]])


def as_file(data, ids):
    return pd.concat([data[i == data.ID].assign(ID=k) for k, i in enumerate(ids, 1)], ignore_index=True)


@pytest.fixture
def refits(monkeypatch):
    done, real = [], resampling.Refit.run
    monkeypatch.setattr(resampling.Refit, "run", lambda job, study: done.append(job.sample) or real(job, study))
    return done


def test_each_sample_and_the_summary_match_the_closed_form():
    data, y = study()
    result = mflc.bootstrap(LAYOUT, data, samples=200, level=0.9)
    drawn = np.array([result.ids(k) for k in range(1, 201)], int) - 1
    truth, own = pd.DataFrame([closed_form(y[subjects]) for subjects in drawn]), pd.Series(closed_form(y))
    assert result.counts == {"converged": 200, "boundary": 0, "not converged": 0, "failed": 0}
    assert not result.options["restarts"] and not result.warnings
    assert ((result.samples[truth.columns] - truth).abs() / truth.std()).max(axis=None) < 0.03
    table = result.table.set_index("parameter").loc[truth.columns]
    expected = {"lower": np.percentile(truth, 5, axis=0), "upper": np.percentile(truth, 95, axis=0)}
    for name, values in (expected | {"se": truth.std(), "bias": truth.mean() - own}).items():
        assert ((table[name] - values).abs() / truth.std()).max() < 0.02, name
    assert result.correlations.loc[truth.columns, truth.columns].values == pytest.approx(truth.corr().values, abs=0.01)
    band = result.predict(pd.DataFrame({"ID": 1, "TIME": [0, 3], "AMT": [50, 0]})).iloc[-1]
    ends = np.percentile(50 / truth.POP_VC * np.exp(-0.3), [5, 95])
    assert (band.TIME, band.n, [band.lower, band.upper]) == (3, 200, pytest.approx(ends, rel=1e-3))
    assert len(result.predict()) == y.size
    # Every subject is as likely, and a mean's bootstrap SE is the SD over the root of n.
    assert np.abs(np.bincount(drawn.ravel()) - 200).max() < 4 * np.sqrt(200)
    assert np.log(result.samples.POP_VC).std() == pytest.approx(y.mean(axis=1).std() / np.sqrt(20), rel=0.15)


def test_a_sample_ends_where_a_full_fit_of_its_file_does_with_the_same_references():
    spec, data = "ROUTE(ORAL); ERROR(COMBINED); COVARIATE(CL, WT, POW);", pd.read_csv(THEOPHYLLINE, dtype={"ID": str})
    result = mflc.bootstrap(spec, data, samples=4)
    spec += f"REFERENCE(WT, {dict(result.fit.model.references)['WT']})"
    for row in result.samples.itertuples():
        full = mflc.fit(spec, as_file(data, result.ids(row.sample)))
        assert (row.ofv, row.POP_CL) == (
            pytest.approx(full.ofv, abs=0.02),
            pytest.approx(full.parameters["POP_CL"], 0.01),
        )


def test_restarts_are_used_where_the_first_samples_need_them():
    fit = mflc.fit("ROUTE(ORAL); ABSORPTION(ZO); ERROR(COMBINED)", THEOPHYLLINE)
    chosen, quick = mflc.bootstrap(fit, samples=21), mflc.bootstrap(fit, samples=21, restarts=False)
    gains = quick.samples.ofv - chosen.samples.ofv
    assert chosen.options["restarts"] and gains.max() > 0.1 and gains.min() > -0.01


def test_a_variance_at_zero_can_leave_it():
    data, y = study()
    centred = y - 0.81 * (y.mean(axis=1, keepdims=True) - y.mean())
    data.loc[data.TIME > 0, "DV"] = np.exp(centred - 0.1 * TIMES).ravel()
    assert closed_form(centred)["IIV_VC"] < 0
    result = mflc.bootstrap(LAYOUT, data, samples=40, restarts=False)
    truth = np.array([closed_form(centred[np.array(result.ids(k), int) - 1])["IIV_VC"] for k in range(1, 41)])
    assert truth.max() > 5e-4
    assert result.samples.IIV_VC.values == pytest.approx(np.maximum(truth, 0), abs=5e-5)
    assert result.counts["boundary"] > 10 and set(result.table.n) == {40}
    assert "resample-boundary" in [w.code for w in result.warnings]


@pytest.mark.parametrize(
    ("effect", "name"),
    [
        ("COVARIATE(VC, ARM, CAT)", "POP_VCARM_B"),
        ("COVARIATE(VC, FLAG, EXP)", "POP_VCFLAG"),
        ("THETA(SHIFT, 0.1); PARAMETER(VC = POP_VC * EXP(SHIFT * FLAG))", "SHIFT"),
    ],
)
def test_a_sample_without_a_category_gives_no_estimate_of_its_effect(effect, name):
    fit = mflc.fit(LAYOUT + effect, study()[0])
    result = mflc.bootstrap(fit, samples=30, restarts=False)
    lacking = [not {"1", "2"} & set(result.ids(k)) for k in range(1, 31)]
    assert any(lacking) and list(result.samples[name].isna()) == lacking
    assert dict(zip(result.table.parameter, result.table.n, strict=True)) == {
        parameter: 30 - sum(lacking) * (parameter == name) for parameter in fit.parameters
    }
    assert f"{name} in {sum(lacking)}" in next(w.message for w in result.warnings if w.code == "resample-lacking")
    within = mflc.bootstrap(fit, samples=30, restarts=False, stratify="arm")
    assert {sum(i in ("1", "2") for i in within.ids(k)) for k in range(1, 31)} == {2}
    assert set(within.table.n) == {30}


def test_a_sample_without_the_reference_level_fails_and_is_counted():
    result = mflc.bootstrap(LAYOUT + 'COVARIATE(VC, ARM, CAT); REFERENCE(ARM, "B")', study()[0], samples=20)
    lacking = [not {"1", "2"} & set(result.ids(k)) for k in range(1, 21)]
    assert any(lacking) and list(result.samples.status == "failed") == lacking
    assert set(result.table.n) == {20 - sum(lacking)}
    assert "stratify" in next(w.hint for w in result.warnings if w.code == "resample-failed")


def test_an_effect_that_the_typical_value_absorbs_gives_neither():
    spec = LAYOUT + "THETA(SHIFT, 0.1); PARAMETER(VC = POP_VC * EXP(SHIFT * (1 - FLAG)))"
    result = mflc.bootstrap(spec, study()[0], samples=20, restarts=False)
    lacking = [not {"1", "2"} & set(result.ids(k)) for k in range(1, 21)]
    assert any(lacking) and list(result.samples.SHIFT.isna()) == list(result.samples.POP_VC.isna()) == lacking


def test_it_resumes_grows_and_overwrites_nothing(tmp_path, refits):
    class Stop(Progress):
        def advanced(self):
            raise KeyboardInterrupt

    data, options = study()[0], {"out": tmp_path, "restarts": False}
    with pytest.raises(KeyboardInterrupt):
        mflc.bootstrap(LAYOUT, data, samples=12, progress=Stop(), workers=1, **options)
    kept = len((tmp_path / "bootstrap.jsonl").read_text().splitlines())
    assert kept and mflc.load(tmp_path).bootstrap is None
    refits.clear()
    first = mflc.bootstrap(LAYOUT, data, samples=12, **options)
    assert len(refits) == 12 - kept
    before = {path: path.read_bytes() for path in tmp_path.glob("bootstrap-*")}
    refits.clear()
    assert mflc.bootstrap(tmp_path, samples=12, restarts=False).path == first.path and not refits
    more = mflc.bootstrap(tmp_path, samples=16, restarts=False, workers=3)
    assert sorted(refits) == [13, 14, 15, 16]
    assert more.to_dict() == mflc.bootstrap(LAYOUT, data, samples=16, restarts=False, workers=1).to_dict()
    other = mflc.bootstrap(tmp_path, samples=12, restarts=False, seed=2)
    assert other.records != first.records
    assert all(path.read_bytes() == content for path, content in before.items())
    opened = mflc.load(tmp_path)
    assert [x.to_dict() for x in opened.resampled] == [x.to_dict() for x in (first, more, other)]
    assert opened.bootstrap.table.equals(other.table) and opened.influence is None

    (edited := tmp_path / "bootstrap-1-parameters.csv").write_text("mine")
    assert mflc.bootstrap(tmp_path, samples=12, restarts=False).path.name == "bootstrap-4.json"
    assert edited.read_text() == "mine"


def test_results_go_with_their_run_and_serve_no_other(tmp_path):
    old = mflc.bootstrap(LAYOUT, study()[0], samples=3, out=tmp_path)
    mflc.fit(LAYOUT, study(seed=4)[0], out=tmp_path)
    assert mflc.load(tmp_path).resampled == ()
    assert mflc.load(tmp_path / "earlier" / "1").bootstrap.records == old.records
    assert mflc.bootstrap(tmp_path, samples=3).records != old.records
    assert old.fit.bootstrap is None
    with pytest.raises(mflc.MflError, match="no longer holds"):
        mflc.bootstrap(old.fit, samples=3)


def test_case_deletion_matches_the_closed_form_and_finds_a_planted_outlier():
    data, y = study(shift=2.0)
    result, whole, spread = mflc.influence(LAYOUT, data), closed_form(y), inverse_information(y)
    assert (result.influential, result.outlying, result.table.ID[0]) == (["1"], ["1"], "1")
    for row in result.table.itertuples():
        rest, alone = np.delete(y, int(row.ID) - 1, axis=0), y[[int(row.ID) - 1]]
        values = closed_form(rest)
        change = np.array([values[name] - whole[name] for name in whole])
        scaled = dict(zip(whole, change / np.sqrt(spread.diagonal()), strict=True))
        expected = {
            "dofv": deviance(rest, whole)[0] - deviance(rest, values)[0],
            "cook": np.sqrt(change @ np.linalg.solve(spread, change)),
            "covariance_ratio": np.sqrt(np.linalg.det(inverse_information(rest)) / np.linalg.det(spread)),
            "shift_se": max(scaled.values(), key=abs) if row.ID == "1" else scaled[row.parameter],
            "held_out_dofv": deviance(alone, values)[0] - deviance(alone, whole)[0],
            "rms_cwres": np.sqrt(deviance(alone, values)[1] / 4),
        }
        assert {name: getattr(row, name) for name in expected} == pytest.approx(expected, rel=0.01, abs=0.015)
    assert mflc.influence(LAYOUT, study()[0]).outlying == []


def test_a_subject_who_alone_gives_an_effect_is_influential():
    data = study()[0].query("ID != '2'")
    result = mflc.influence(LAYOUT + "COVARIATE(VC, ARM, CAT)", data, ids=[1, 3])
    assert (len(result.table), result.influential, result.outlying) == (2, ["1"], [])
    assert "POP_VCARM_B cannot be estimated without ID 1" in [w.message for w in result.warnings]


def test_repeated_searches_are_those_of_each_samples_file(tmp_path, monkeypatch):
    data = study(power=1.5)[0]
    result = mflc.stability(SEARCH, data, samples=8, out=tmp_path, workers=2)
    winners = [mflc.run(SEARCH, as_file(data, result.ids(k))).final for k in range(1, 9)]
    assert list(result.samples.description) == [fit.description for fit in winners]
    shares = dict(zip(result.table.feature, result.table.frequency, strict=True))
    age = np.mean(["AGE" in fit.description for fit in winners])
    assert shares == {"COVARIATE(VC,WT,POW,*)": 1, "COVARIATE(VC,AGE,POW,*)": age}
    assert result.frequency == np.mean([fit.description == result.fit.description for fit in winners])
    assert result.to_dict() == mflc.stability(SEARCH, data, samples=8, workers=1).to_dict()
    done, real = [], resampling.Research.run
    monkeypatch.setattr(resampling.Research, "run", lambda job, study: done.append(job.sample) or real(job, study))
    assert mflc.stability(tmp_path, samples=9).records[:8] == result.records and done == [9]
    assert len(mflc.load(tmp_path).stability.samples) == 9


def test_bic_weights_count_each_model_once(tmp_path):
    spec = "ROUTE(ORAL); ERROR(COMBINED); TRANSITS([0, 3]); PERIPHERALS(0..1)"
    options = ("run", "-e", spec, "--data", THEOPHYLLINE, "--algorithm", "EXHAUSTIVE_STEPWISE", "--out", tmp_path)
    shown, run = command(*options).stdout, mflc.load(tmp_path)
    odds = np.exp(-run.table.dbic / 2)
    assert run.table.weight.values == pytest.approx(odds / odds.sum())
    assert list(run.table.near_tie) == [False, *(run.table.dbic[1:] < 2)]
    listed, stored = pd.read_csv(tmp_path / "candidates.csv"), json.loads((tmp_path / "result.json").read_text())
    assert (len(listed), listed.weight.count(), listed.weight.sum()) == (5, 4, pytest.approx(1))
    assert sum(fit["weight"] or 0 for fit in (stored["start"], *stored["candidates"])) == pytest.approx(1)
    two = run.table.weight[run.table.structure.str.contains("PERIPHERALS(1)", regex=False)].sum()
    assert stored["certainty"]["features"]["PERIPHERALS(1)"] == pytest.approx(two)
    assert "of the BIC weight of the 4 models" in shown


def test_near_ties_include_screened_fits():
    run = mflc.run(SEARCH, study(seed=5, power=0.6)[0])
    close = [fit for fit in run.ranking[1:] if fit.bic - run.final.bic < 2]
    assert close and set(run.certainty.near_ties) == set(close) and "Near ties" in str(run.certainty)
    assert any(fit.screened and weight > 0.01 for fit, weight in run.certainty.weights.items())


def test_commands_keep_formulas_as_text(tmp_path):
    data = study(n=8, shift=3.0)[0].replace({"ID": {"1": "=1+1", "2": "@SUM(A1)"}, "ARM": {"B": "=cmd"}})
    data.to_csv(file := tmp_path / "data.csv", index=False)
    out = tmp_path / "run"
    command("stability", "-e", SEARCH, "--data", file, "--out", out, "--samples", 2)
    assert "Outlying: ID =1+1" in command("influence", out).stdout
    assert "97.5%" in command("bootstrap", out, "--samples", 3, "--stratify", "ARM").stdout
    printed = json.loads(command("bootstrap", out, "--samples", 3, "--stratify", "ARM", "--json").stdout)
    assert printed == mflc.load(out).bootstrap.to_dict()
    cells = {
        cell for path in out.glob("*-1-*.csv") for row in csv.reader(path.read_text().splitlines()) for cell in row
    }
    assert {"'=1+1", "'@SUM(A1)"} <= cells and not any(cell.startswith(("=", "@", "+")) for cell in cells)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (mflc.bootstrap, {"stratify": "TIME"}, "TIME changes within ID 1"),
        (mflc.bootstrap, {"stratify": "ARMS"}, "did you mean ARM"),
        (mflc.bootstrap, {"stratify": "WT"}, "each stratum of WT has one subject"),
        (mflc.bootstrap, {"samples": 0}, "1 or more"),
        (mflc.bootstrap, {"samples": 10**6}, "from 1 to"),
        (mflc.bootstrap, {"level": 95}, "between 0 and 1"),
        (mflc.bootstrap, {"route": "IV"}, "has its own data"),
        (mflc.influence, {"ids": "1,99"}, "the ID '99'"),
        (mflc.stability, {}, "no choice to repeat"),
    ],
)
def test_refusals(function, options, message):
    with pytest.raises(mflc.MflError, match=message):
        function(mflc.fit(LAYOUT, study(n=5)[0]), **options)


def test_values_that_were_not_fitted_are_refused():
    with pytest.raises(mflc.MflError, match="only evaluated"):
        mflc.bootstrap(mflc.fit(LAYOUT, study(n=5)[0], evaluate=True))
