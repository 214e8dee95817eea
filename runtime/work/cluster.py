"""Jobs on the workers of a Dask scheduler, which share neither a disk nor a CPU model with this process."""

import io
import logging
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import lru_cache
from typing import Any, NoReturn, TypeVar
from uuid import uuid4

from mflc.grammar.arguments import refuse
from mflc.runtime.data.study import Study
from mflc.runtime.extras import import_extra
from mflc.runtime.search import Progress
from mflc.runtime.storage import code_digest, decode_study, encode_study

T = TypeVar("T")
_RESUME = "with --out, the same command goes on from the fits so far"
_fetching = threading.Lock()


def _dask() -> Any:
    return import_extra("distributed", "dask", "a scheduler")


class Cluster:
    """The scheduler keeps the study, and each worker fetches it once.

    Scattered data would die with its worker, and a task that depends on data is drawn to the worker that has it.
    """

    def __init__(self, study: Study, address: str, progress: Progress) -> None:
        self._address, self._name = address, f"mflc-{uuid4().hex}"
        try:
            _dask().comm.resolve_address(address)  # a client with a malformed one cannot even be closed
            self._client = client = _dask().Client(address, set_as_default=False)
        except (OSError, ValueError, RuntimeError) as error:
            refuse("cluster", f"cannot reach a Dask scheduler at {address}: {error}", None)
        try:
            self._check()
            client.set_metadata(self._name, encode_study(study))
            threads = client.nthreads()
        except BaseException:
            client.close()
            raise
        self._executor = client.get_executor(pure=False)
        count = f"workers: {len(threads)}, threads: {sum(threads.values())}" if threads else "waiting for workers"
        progress.note(f"Connected to the scheduler at {address} ({count})")

    def _check(self) -> None:
        try:
            self._client.run_on_scheduler(code_digest)  # it unpacks each task
        except ImportError:
            _mismatch("the scheduler")
        for worker, code in self._client.run(code_digest, on_error="return").items():
            if code != code_digest() and not isinstance(code, OSError):  # one that has just died does no harm
                _mismatch(f"the worker at {worker}")

    def submit(self, work: Callable[[Study], T]) -> Future[T]:
        # Packed, so that a worker that joins later compares its code before it unpacks anything.
        try:
            future: Future[T] = self._executor.submit(_fit, code_digest(), self._name, pickle.dumps(work))
        except (OSError, RuntimeError):
            self._lost()
        return future

    def result(self, future: Future[T]) -> T:
        try:
            return future.result()
        except CancelledError:
            self._lost()
        except _dask().KilledWorker:
            refuse("cluster", "several workers died on one fit, perhaps for want of memory", None, _RESUME)

    def _lost(self) -> NoReturn:
        refuse("cluster", f"lost the scheduler at {self._address}", None, _RESUME)

    def close(self) -> None:
        with suppress(OSError):
            if self._client.status == "running":
                self._client.set_metadata(self._name, None)
        with _dask().utils.silence_logging_cmgr(logging.CRITICAL):  # it logs a traceback if it was reconnecting
            self._client.close()


def _mismatch(who: str) -> NoReturn:
    hint = "install the same mflc everywhere, and start the cluster again"
    refuse("cluster-version", f"{who} does not have this version of mflc", None, hint)


def _fit(code: str, name: str, work: bytes) -> object:
    if code != code_digest():
        _mismatch(f"the worker at {_dask().get_worker().address}")
    with _fetching:
        study = _study(name)
    return pickle.loads(work)(study)


@lru_cache(maxsize=4)
def _study(name: str) -> Study:
    return decode_study(io.BytesIO(_dask().get_client().get_metadata(name)))
