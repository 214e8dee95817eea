"""Real processes are killed, interrupted and starved, and the search still ends as an unbroken one does."""

import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest

import mflc
from mflc.compiler.kernels import native
from mflc.runtime.engine import driver
from mflc.runtime.fitting import estimation
from mflc.runtime.search import Progress

DATA = Path(__file__).parents[1] / "examples" / "theophylline.csv"
SMALL = "ROUTE(ORAL); ERROR(COMBINED); TRANSITS(0..1)"
SPEC = """ROUTE(ORAL); TRANSITS(0..1); IIV?(@PK, EXP); COVARIANCE?(IIV, @IIV)
ERROR([ADD, COMBINED]); ERROR?([IIV, TIME_VARYING]); COVARIATE?([CL, VC], WT, POW)"""

# A fork of one interpreter that has done its imports starts in milliseconds.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["pytest", "filelock", "scipy.special", "mflc.api.fitting", "mflc.api.report"])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    mflc.run(SPEC, DATA, out=(out := tmp_path_factory.mktemp("unbroken")))
    return outputs(out), (out / "fits.jsonl").read_text().count("\n")


def outputs(out):
    files = {name: (out / name).read_text() for name in ("result.json", "candidates.csv", "final.mfl")}
    return files | {"loaded": mflc.load(out).to_dict()}


def search(out, log, wait, most_bytes):
    """Logs each fit as it reaches the estimator, and as the search is given its result."""
    real = estimation.estimate

    def tell(event, model, parents, effort):
        name = f"{mflc.write(model)} {effort} {[(p.ofv, p.parameters) for p in parents]}"
        os.write(log.fileno(), json.dumps([event, native._digest(name.encode())]).encode() + b"\n")

    def logged(model, study, parents, effort):
        tell("begun", model, parents, effort)
        return real(model, study, parents, effort)

    class Told(Progress):
        def fitted(self, trial):
            tell("finished", trial.proposal.model, trial.proposal.parents, trial.proposal.effort)

    estimation.estimate = logged
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if most_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
    try:
        mflc.run(SPEC, DATA, out=out, workers=2, progress=Told())
        time.sleep(60 * wait)  # for a signal that comes late
    except KeyboardInterrupt:
        os._exit(130)
    except mflc.MflError as error:
        os._exit(3 if "cannot write" in str(error) else 4)


class Searches:
    """One search after another into one folder. None may begin a fit that an earlier one has finished."""

    def __init__(self, out):
        self.out, self.finished = out, set()

    def attempt(self, stop=None, finished=0, delay=0.0, most_bytes=None):
        """The signal `stop` comes `delay` after the search has been given that many results."""
        reader, writer = processes.Pipe(duplex=False)
        process = processes.Process(target=search, args=(self.out, writer, bool(stop), most_bytes))
        process.start()
        writer.close()
        earlier = set(self.finished)
        with open(reader.fileno(), closefd=False) as log:

            def read(results):
                while results and (line := log.readline()):
                    event, name = json.loads(line)
                    assert event == "finished" or name not in earlier
                    self.finished |= {name} if event == "finished" else set()
                    results -= event == "finished"

            if stop:
                read(finished)
                time.sleep(delay)
                os.kill(process.pid, stop)
            read(-1)
        process.join()
        return process.exitcode


def test_killed_at_twenty_random_moments(tmp_path_factory, unbroken):
    searches, chance, fits = Searches(tmp_path_factory.mktemp("killed")), random.Random(1), unbroken[1]
    for finished in sorted([0, 0, *(chance.randrange(fits) for _ in range(16)), fits, fits]):
        assert searches.attempt(signal.SIGKILL, finished, chance.uniform(0, 0.01 if finished else 0.1)) == -9
    assert len(searches.finished) > 40
    assert searches.attempt() == 0
    assert outputs(searches.out) == unbroken[0]


def test_a_full_disk_and_ctrl_c(tmp_path_factory, unbroken):
    searches = Searches(out := tmp_path_factory.mktemp("interrupted"))
    for most_bytes in (100, 6_000, 12_000, 20_000):
        assert searches.attempt(most_bytes=most_bytes) == 3
    assert not mflc.load(out).complete
    for share in (0.3, 0.5, 0.7):
        assert searches.attempt(signal.SIGINT, int(share * unbroken[1]), 0.002) == 130
    assert searches.attempt() == 0
    assert outputs(out) == unbroken[0]


def test_two_runs_cannot_share_a_folder(tmp_path):
    class Intruder(Progress):
        def fitted(self, trial):
            with pytest.raises(mflc.MflError, match="another run is using"):
                mflc.run(SPEC, DATA, out=tmp_path)

    assert mflc.run(SMALL, DATA, out=tmp_path, progress=Intruder()).to_dict() == mflc.load(tmp_path).to_dict()


def elsewhere(environment):
    driver._entry(driver.ESTIMATOR)  # from the usual cache, to spare its compilation
    for name in ("MFLC_CACHE_DIR", "XDG_CACHE_HOME"):
        os.environ.pop(name, None)
    os.environ.update(environment)
    return mflc.run(SMALL, DATA).to_dict()


def test_a_damaged_cache_and_a_home_that_cannot_be_written(tmp_path):
    def run(**environment):
        with processes.Pool(1) as pool:
            return pool.apply(elsewhere, [{name: str(path) for name, path in environment.items()}])

    expected, cache = mflc.run(SMALL, DATA).to_dict(), tmp_path / "cache"
    assert run(MFLC_CACHE_DIR=cache) == expected
    truncated, empty, foreign, *_, sound = sorted(cache.iterdir(), key=lambda path: -path.stat().st_size)
    truncated.write_bytes(truncated.read_bytes()[:-100])
    empty.write_bytes(b"")
    shutil.copy(sound, foreign)
    assert run(MFLC_CACHE_DIR=cache) == expected
    assert empty.stat().st_size and foreign.read_bytes() != sound.read_bytes()
    assert run(HOME=sound / "home") == expected  # not even root can write below a file
