"""The run folder: what it keeps, what it reuses and what it leaves alone."""

import json
import os
import shutil
import threading
from dataclasses import fields, replace
from hashlib import sha256
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import command

import mflc
from mflc.runtime import storage
from mflc.runtime.data.study import Reading
from mflc.runtime.engine import driver
from mflc.runtime.fitting import estimation
from mflc.runtime.search import Progress
from mflc.runtime.work import workers
from mflc.runtime.work.jobs import Fitting

EXAMPLES = Path(__file__).parents[1] / "examples"
STORED = Path(__file__).parent / "stored"
DATA = EXAMPLES / "theophylline.csv"
ONE = "ROUTE(ORAL); ERROR(COMBINED)\n"
TWO = ONE + "TRANSITS(0..1)\n"


@pytest.fixture
def fitted(monkeypatch):
    """The models that reach the estimator."""
    models, real = [], estimation.estimate
    monkeypatch.setattr(estimation, "estimate", lambda model, *rest: models.append(model) or real(model, *rest))
    return models


class Stop(Progress):
    def __init__(self, after):
        self.left = after

    def fitted(self, trial):
        self.left -= 1
        if not self.left:
            raise KeyboardInterrupt


def plain(value):
    if isinstance(value, Reading):
        return plain(vars(value))
    if isinstance(value, np.ndarray):
        return str(value.tolist())
    return {key: plain(x) for key, x in value.items()} if isinstance(value, dict) else value


def assert_same(first, second):
    for field in fields(first):
        assert plain(getattr(first, field.name)) == plain(getattr(second, field.name)), field.name


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def assert_moved(earlier, before):
    """Only the dataset's path differs, and it leads to the same file."""
    after = contents(earlier)
    assert after.keys() == before.keys() - {".mflc-lock"}
    assert {name for name in after if after[name] != before[name]} == {"final.mfl", "run.json"}
    assert after["final.mfl"] == before["final.mfl"].replace(b'DATA("', b'DATA("../../')
    manifest = json.loads(after["run.json"])
    assert (earlier / manifest["data"]["path"]).is_file()
    assert manifest["files"]["final.mfl"] == [sha256(after["final.mfl"]).hexdigest()]


def test_a_linked_dataset_keeps_its_name_and_description(tmp_path):
    (tmp_path / "blob").write_text(DATA.read_text().replace("DV", "CONC"))
    (tmp_path / "data.csv").symlink_to("blob")
    columns = [{"name": name, "type": "dv" if name == "CONC" else "unknown"} for name in ("ID", "TIME", "AMT", "CONC")]
    (tmp_path / "data.datainfo").write_text(json.dumps({"columns": columns}))
    for name in ("data.csv", "data.datainfo"):
        fit = mflc.fit(ONE, tmp_path / name, out=tmp_path / "run")
        assert mflc.fit(tmp_path / "run/final.mfl", evaluate=True).ofv == pytest.approx(fit.ofv, abs=1e-3)
        stored = json.loads((tmp_path / "run/run.json").read_text())["data"]
        assert stored["sha256"] == sha256((tmp_path / "blob").read_bytes()).hexdigest()


def test_a_run_opens_whole_without_its_inputs(tmp_path, fitted):
    inputs = shutil.copytree(EXAMPLES, tmp_path / "inputs")
    (inputs / "more.mfl").write_text("IIV?(MAT, EXP); ERROR?(TIME_VARYING); COVARIATE?(VC, WT, POW)")
    (inputs / "start.mfl").write_text(ONE + "INIT(POP_CL, 3)")
    (spec := inputs / "spec.mfl").write_text('DATA("theophylline.csv"); TRANSITS(0..1); INCLUDE("more.mfl")')
    run = mflc.run(spec, start=inputs / "start.mfl", out=tmp_path / "run")
    space = run.space
    shutil.rmtree(inputs)
    fitted.clear()
    again = mflc.load((tmp_path / "run").rename(tmp_path / "moved"))
    assert (again.complete, fitted, again.space) == (True, [], space)
    assert space.steps == ("STRUCTURE", "IIV", "ERROR", "COVARIATE")
    assert sorted(Path(name).name for name in again.inputs.sources) == ["more.mfl", "spec.mfl", "start.mfl"]
    assert again.to_dict() == run.to_dict() == json.loads((again.folder / "result.json").read_text())
    pd.testing.assert_frame_equal(again.table, run.table)
    for old, new in zip(run.ranking, again.ranking, strict=True):
        assert_same(old.estimate, new.estimate)
    assert_same(run.final.study, again.final.study)
    assert again.final.etas.shape[0] == 12
    assert estimation.evaluate(again.final.model, again.study).ofv == pytest.approx(run.final.ofv, abs=1e-3)


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.iterdir() if path.is_dir()))
def test_folders_of_every_format_open_whole(name):
    """These were stored by the release that brought in their format. Never write them again."""
    run, stored = mflc.load(STORED / name), json.loads((STORED / name / "result.json").read_text())

    # These are computed anew, by finite differences and perhaps on another CPU.
    derived = ("shrinkage", "standard_errors", "rse", "intervals", "condition_number")

    def holds(new, old, share=1e-6):
        if isinstance(old, dict):
            keys = old.keys() - {"format", "mfl"}
            return all(holds(new[key], old[key], 0.01 if key in derived else share) for key in keys)
        if isinstance(old, list):
            return len(new) == len(old) and all(holds(*pair, share) for pair in zip(new, old, strict=True))
        return new == (pytest.approx(old, rel=share) if isinstance(old, float) else old)

    assert holds(run.to_dict(), stored)
    for fit in run.ranking if isinstance(run, mflc.Run) else [run]:
        assert fit.estimate.subject_ofvs.sum() == pytest.approx(fit.ofv)
        assert list(fit.etas.index) == [str(i) for i in range(1, 13)]
    final = run.final if isinstance(run, mflc.Run) else run
    assert estimation.evaluate(final.model, final.study).ofv == pytest.approx(final.ofv, abs=0.01)
    assert not isinstance(run, mflc.Run) or final.model.structure in run.space.structures


def test_a_fit_is_stored_as_a_run_is(tmp_path, fitted):
    arguments = ["fit", "-e", ONE, "--data", str(DATA), "--out", str(tmp_path), "--json"]
    first, second = (command(*arguments) for _ in range(2))
    fit = mflc.load(tmp_path)
    assert (len(fitted), fit.study.n_subjects) == (1, 12)
    assert json.loads(first.stdout) == json.loads(second.stdout) == fit.to_dict()
    assert mflc.fit(tmp_path / "final.mfl", evaluate=True).ofv == pytest.approx(fit.ofv, abs=1e-3)
    assert mflc.fit(ONE, DATA, evaluate=True, out=tmp_path).ofv == mflc.load(tmp_path).ofv > fit.ofv
    assert mflc.load(tmp_path).status == "evaluated"


def test_a_search_stopped_after_its_third_fit_opens_and_goes_on(tmp_path, fitted):
    spec = ONE + "PERIPHERALS(0..2); LAGTIME([OFF,ON])"
    unbroken, total = mflc.run(spec, DATA), len(fitted)
    with pytest.raises(KeyboardInterrupt):
        mflc.run(spec, DATA, out=tmp_path, workers=1, progress=Stop(3))
    partial = mflc.load(tmp_path)
    assert (partial.complete, [w.code for w in partial.warnings]) == (False, ["partial-run"])
    assert 3 <= len(partial.table) < total
    assert {fit.ofv for fit in partial.ranking} < {fit.ofv for fit in unbroken.ranking}
    assert partial.start.ofv == unbroken.start.ofv
    assert "has not finished" in partial._repr_html_()
    fitted.clear()
    assert mflc.run(spec, DATA, out=tmp_path).to_dict() == unbroken.to_dict()
    assert len(fitted) == total - len(partial.ranking)


def test_an_error_in_the_summary_loses_no_fit(tmp_path, fitted, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(mflc.Run, "rows", lambda *_: 1 / 0)
        mflc.run(TWO, DATA, out=tmp_path)
    assert mflc.load(tmp_path).to_dict() == mflc.run(TWO, DATA, out=tmp_path).to_dict()
    assert len(fitted) == 2


def test_a_fit_that_cannot_end_is_cut_off_and_the_search_ends(tmp_path, monkeypatch):
    data = pd.read_csv(DATA, na_values=".").query("ID <= 4")
    data = pd.concat([rows.iloc[[0, 3, 9]] for _, rows in data.groupby("ID")])
    spec = "ROUTE(ORAL); PERIPHERALS(2); IIV?(@PK, EXP)"
    run = mflc.run(spec, data)
    assert run.final.n_observations == 8
    assert max(fit.estimate.evaluations for fit in run.ranking) < 100_000

    real = driver.perform

    def starved(machine, task):
        machine.budget = machine.evaluations + 2
        return real(machine, task)

    monkeypatch.setattr(driver, "perform", starved)
    mflc.run(spec, data, out=tmp_path)
    assert any("budget" in (fit.failure or "") for fit in mflc.load(tmp_path).ranking)


@pytest.mark.parametrize("change", ["data", "spec", "include", "start", "options", "code"])
def test_changed_input_reuses_nothing_stale_and_destroys_nothing(tmp_path, fitted, monkeypatch, change):
    out, data, include = tmp_path / "run", Path(shutil.copy(DATA, tmp_path)), tmp_path / "more.mfl"
    include.write_text("")
    call = {"spec": f'TRANSITS(0..1); INCLUDE("{include.as_posix()}")', "data": data, "start": ONE}
    first, before = mflc.run(**call, out=out), contents(out)
    if change == "data":
        table = pd.read_csv(data, na_values=".")
        table.loc[5, "DV"] += 0.01
        table.to_csv(data, index=False)
    elif change == "include":
        include.write_text("FIX(POP_VC, 30)")
    elif change == "code":
        for module in (storage, workers):
            monkeypatch.setattr(module, "code_digest", lambda: "another")
    else:
        call |= {
            "spec": {"spec": call["spec"] + "; ESTIMATION(FOCE)"},
            "start": {"start": ONE + "FIX(POP_CL, 2)"},
            "options": {"algorithm": "EXHAUSTIVE"},
        }[change]
    fitted.clear()
    notes = []
    second = mflc.run(**call, out=out, progress=type("Notes", (Progress,), {"note": notes.append})())
    assert len(fitted) == (0 if change == "options" else 2)  # the other algorithm asks for the very same fits
    assert second.to_dict() == mflc.run(**call).to_dict() == mflc.load(out).to_dict()
    assert str(out / "earlier" / "1") in notes[0]
    assert_moved(out / "earlier" / "1", before)
    assert mflc.load(out / "earlier" / "1").to_dict() == first.to_dict()


def test_a_comment_or_a_moved_dataset_is_no_change(tmp_path, fitted):
    mflc.run(TWO, DATA, out=tmp_path / "run")
    mflc.run("# again\n" + TWO.lower(), shutil.copy(DATA, tmp_path / "moved.csv"), out=tmp_path / "run")
    assert (len(fitted), (tmp_path / "run" / "earlier").exists()) == (2, False)
    assert 'DATA("../moved.csv")' in (tmp_path / "run" / "final.mfl").read_text()


def test_a_crash_at_any_rename_loses_neither_run(tmp_path, monkeypatch):
    first, real = mflc.fit(ONE, shutil.copy(DATA, tmp_path), out=tmp_path / "first"), os.replace
    changed = ONE + "FIX(POP_CL, 2)"
    expected = mflc.fit(changed, DATA).to_dict()
    for moment in count():
        out, calls = shutil.copytree(tmp_path / "first", tmp_path / str(moment)), count()

        def crashing(*paths, calls=calls, moment=moment):
            real(*paths)
            if next(calls) == moment:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", crashing)
            try:
                mflc.fit(changed, DATA, out=out)
                break
            except KeyboardInterrupt:
                pass
        assert mflc.fit(changed, DATA, out=out).to_dict() == mflc.load(out).to_dict() == expected
        (earlier,) = (out / "earlier").iterdir()
        assert_moved(earlier, contents(tmp_path / "first"))
        assert mflc.load(earlier).to_dict() == first.to_dict()
    assert moment > 10


@pytest.mark.parametrize("name", ["run.json", "fits.jsonl", "study.npz", "result.json", "final.mfl", "data.csv"])
def test_a_users_file_is_left_alone(tmp_path, fitted, name):
    (tmp_path / name).write_text('{"format": 1}')
    with pytest.raises(mflc.MflError, match=name):
        mflc.run(TWO, pd.read_csv(DATA), out=tmp_path)
    assert (fitted, (tmp_path / name).read_text()) == ([], '{"format": 1}')


def test_inputs_inside_the_folder_stay(tmp_path):
    mflc.run(TWO, pd.read_csv(DATA), out=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(mflc.MflError, match="is an input"):
        mflc.fit(tmp_path / "final.mfl", out=tmp_path)
    assert contents(tmp_path) == before
    fit = mflc.fit(ONE, tmp_path / "data.csv", out=tmp_path)
    assert mflc.fit(tmp_path / "final.mfl", evaluate=True).ofv == pytest.approx(fit.ofv, abs=1e-3)
    assert (tmp_path / "earlier/1/data.csv").read_bytes() == before["data.csv"]


def test_damaged_lines_are_fitted_again(tmp_path, fitted):
    spec = ONE + "TRANSITS([0, 1, 3]); SEARCH(STRUCTURE, EXHAUSTIVE)"
    run, journal = mflc.run(spec, DATA, out=tmp_path), tmp_path / "fits.jsonl"
    first, second, third = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(first + second.replace(b'"ofv": ', b'"ofv": -') + third[:-40])
    with pytest.raises(mflc.MflError, match="damaged"):
        mflc.load(tmp_path)
    fitted.clear()
    assert mflc.run(spec, DATA, out=tmp_path).to_dict() == mflc.load(tmp_path).to_dict() == run.to_dict()
    assert len(fitted) == 2


def test_what_cannot_be_opened_is_named(tmp_path):
    with pytest.raises(mflc.MflError, match="not a run folder"):
        mflc.load(tmp_path / "absent")
    (tmp_path / "run.json").write_text('{"program": "mflc", "format": 99}')
    for action in (lambda: mflc.load(tmp_path), lambda: mflc.fit(ONE, DATA, out=tmp_path)):
        with pytest.raises(mflc.MflError, match="format 99"):
            action()


def test_want_of_memory_stops_the_search_and_is_not_remembered(tmp_path, monkeypatch):
    real = estimation.estimate
    with monkeypatch.context() as patch, pytest.raises(mflc.MflError, match="MemoryError"):
        patch.setattr(estimation, "estimate", lambda m, *rest: bytes(2**62) if m.structure.transits else real(m, *rest))
        mflc.run(TWO, DATA, out=tmp_path)
    assert list(mflc.run(TWO, DATA, out=tmp_path).table["status"]) == ["converged"] * 2


def test_a_fit_that_another_search_cuts_short_is_done_again(monkeypatch):
    fit, real, once = mflc.fit(ONE, DATA), estimation.estimate, threading.Lock()

    def disturbed(*arguments):
        if once.acquire(blocking=False):
            estimation.cancel()
            return replace(fit.estimate, ofv=0.0)
        return real(*arguments)

    monkeypatch.setattr(estimation, "estimate", disturbed)
    with workers.working(fit.study, Progress()) as pool:
        assert [found.ofv for found in pool.map([Fitting(mflc.compile(ONE).model())])] == [fit.ofv]
