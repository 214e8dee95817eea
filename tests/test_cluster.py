"""Any workers give one result: threads, or a real Dask scheduler on the loopback interface."""

import math
import os
import signal
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
from command_line import command
from distributed import Client, LocalCluster

import mflc
from mflc.runtime import storage
from mflc.runtime.search import Progress
from mflc.runtime.work import cluster as remote
from mflc.runtime.work import sharing

DATA = Path(__file__).parents[1] / "examples" / "theophylline.csv"
SPEC = "ROUTE(ORAL); TRANSITS([0, 1, 3]); PERIPHERALS(0..1); IIV?(@PK, EXP); ERROR([ADD, COMBINED])"


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "scheduler_port": 0}
    quiet = {"dashboard_address": None, "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(**options, **quiet) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def test_results_are_identical_on_any_workers_even_if_one_is_killed(client, tmp_path):
    one, two = (mflc.run(SPEC, DATA, workers=n) for n in (1, 2))
    victim, survivor = client.run(os.getpid).items()

    class Killer(Progress):
        count = 0

        def fitted(self, trial):
            self.count += 1
            if self.count == 2:  # the rest of its layer is under way
                os.kill(victim[1], signal.SIGKILL)

    found = mflc.run(SPEC, DATA, scheduler=client.scheduler.address, out=tmp_path, progress=Killer())
    assert found.to_dict() == one.to_dict() == two.to_dict() == mflc.load(tmp_path).to_dict()
    assert found.final.etas.equals(one.final.etas)
    assert victim[0] not in client.nthreads()
    (uses,) = client.run(lambda: tuple(remote._study.cache_info()), workers=[survivor[0]]).values()
    assert uses[0] > 5 and uses[1] == 1  # it fetched the study once
    assert [x for name, x in client.cluster.scheduler.task_metadata.items() if "mflc" in name] == [None]


def test_resampling_gives_the_same_on_a_cluster(client):
    run = mflc.run("ROUTE(ORAL); ERROR(COMBINED); TRANSITS([0, 3])", DATA)
    for function, options in ((mflc.bootstrap, {"samples": 3}), (mflc.influence, {}), (mflc.stability, {"samples": 2})):
        remotely = function(run, scheduler=client.scheduler.address, **options)
        assert remotely.to_dict() == function(run, workers=1, **options).to_dict()


def test_probes_that_idle_workers_take_over_change_nothing(monkeypatch):
    spec, threads, real = "ABSORPTION(ZO); LAGTIME(ON); ERROR(COMBINED)", set(), sharing._copy
    monkeypatch.setattr(sharing, "_copy", lambda machine: threads.add(threading.get_ident()) or real(machine))
    monkeypatch.setattr(sharing, "_WORTH_SHARING", math.inf)
    unshared = mflc.fit(spec, DATA)
    monkeypatch.setattr(sharing, "_WORTH_SHARING", 0)
    shared = mflc.fit(spec, DATA, workers=3)
    assert len(threads) > 1
    alone = mflc.fit(spec, DATA, workers=1)
    assert storage.encode_estimate(shared.estimate) == storage.encode_estimate(alone.estimate)
    assert (shared.ofv, shared.estimate.evaluations) == (unshared.ofv, unshared.estimate.evaluations)


@pytest.mark.parametrize("late", [False, True])
def test_another_version_is_refused(client, monkeypatch, late):
    if late:  # as for a worker that joins after the search has begun
        monkeypatch.setattr(remote.Cluster, "_check", lambda self: None)
    monkeypatch.setattr(remote, "code_digest", Impostor())
    arguments = ["run", "-e", SPEC, "--data", str(DATA), "--scheduler", client.scheduler.address]
    result = command(*arguments, status=1)
    assert "does not have this version of mflc" in result.stderr


class Impostor:
    """Another digest in this process, and the real one wherever it is sent."""

    def __call__(self):
        return "another"

    def __reduce__(self):
        return partial, (storage.code_digest,)


def test_a_malformed_address_is_refused():
    with pytest.raises(mflc.MflError, match="cannot reach a Dask scheduler"):
        mflc.run(SPEC, DATA, scheduler="tcp://127.0.0.1:port")


def test_a_missing_extra_and_a_wrong_command_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    arguments = ["run", "-e", SPEC, "--data", str(DATA), "--scheduler"]
    result = command(*arguments, "unused", status=1)
    assert 'pip install "distributed>=' in result.stderr
    command(*arguments, "", status=2)
    command(*arguments, "unused", "--workers=2", status=2)
