"""Runs jobs on threads or on a cluster, and remembers each result in a journal."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol, TypeVar

from mflc.runtime.data.study import Study
from mflc.runtime.fitting import estimation
from mflc.runtime.fitting.problem import Problem
from mflc.runtime.search import Progress
from mflc.runtime.storage import code_digest, digest, study_digest
from mflc.runtime.work import sharing
from mflc.runtime.work.jobs import Job
from mflc.runtime.work.journal import Journal

T = TypeVar("T")


class Pool(Protocol):
    def submit(self, work: Callable[[Study], T]) -> Future[T]: ...

    def result(self, future: Future[T]) -> T:
        """Of a finished job. Raises what stopped it, in the user's words."""

    def close(self) -> None:
        """Calls off what has not finished. No such job gives a result."""


class Threads:
    """Machine code takes no interrupt, so it runs on other threads while the caller waits and can call it off."""

    def __init__(self, study: Study, count: int | None) -> None:
        self._study, self._count, self._closed = study, count or sharing.usable_cores(), False
        self._executor = ThreadPoolExecutor(self._count, "mflc", setattr, (sharing.thread, "recruit", self._recruit))
        self._unfinished: set[object] = set()

    def submit(self, work: Callable[[Study], T]) -> Future[T]:
        self._unfinished.add(token := object())
        return self._executor.submit(self._perform, work, token)

    def _recruit(self, task: Callable[[], None], most: int) -> None:
        with suppress(RuntimeError):  # the pool has been closed
            for _ in range(min(most, self._count - len(self._unfinished))):
                self._executor.submit(task)

    def _perform(self, work: Callable[[Study], T], token: object) -> T:
        try:
            while not self._closed:
                # A cancellation cuts short every fit of this process, also those of another search.
                cancelled, result = Problem.cancelled, work(self._study)
                if not cancelled[0]:
                    return result
            raise InterruptedError
        finally:
            self._unfinished.remove(token)

    def result(self, future: Future[T]) -> T:
        return future.result()

    def close(self) -> None:
        self._closed = True
        if self._unfinished:
            estimation.cancel()
        self._executor.shutdown(cancel_futures=True)


class Workers:
    def __init__(self, study: Study, pool: Pool, journal: Journal | None) -> None:
        self.study, self.pool, self.journal = study, pool, journal
        self.futures: dict[str, Future[Any]] = {}  # by key, if there is a journal

    def submit(self, job: Job[T]) -> Future[T]:
        """The future is done once the result is in the journal. A job that is there already is not run."""
        future: Future[T] = Future()
        key = ""
        if journal := self.journal:
            key = digest([code_digest(), study_digest(self.study), type(job).__name__, *job.identity()])[:32]
            if key in self.futures:
                return self.futures[key]
            self.futures[key] = future
            if (record := journal.results.pop(key, journal.lent.pop(key, None))) is not None:
                journal.add(key, job.describe(), record)
                future.set_result(job.decode(record))
                return future
        self.pool.submit(job.run).add_done_callback(partial(self._finish, job, key, future))
        return future

    def map(self, jobs: Iterable[Job[T]]) -> Iterator[T]:
        """The results, in the order of the jobs."""
        futures = [self.submit(job) for job in jobs]
        return (future.result() for future in futures)

    def _finish(self, job: Job[T], key: str, future: Future[T], done: Future[T]) -> None:
        try:
            result = self.pool.result(done)
            if self.journal:
                self.journal.add(key, job.describe(), job.encode(result))
        except BaseException as error:  # it belongs to the thread that waits
            future.set_exception(error)
        else:
            future.set_result(result)


@contextmanager
def working(
    study: Study,
    progress: Progress,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    journal: Journal | None = None,
) -> Iterator[Workers]:
    """`workers` threads, by default one for each usable core; or else the workers of a Dask scheduler."""
    pool: Pool
    if scheduler is None:
        pool = Threads(study, workers)
    else:
        from mflc.runtime.work.cluster import Cluster

        pool = Cluster(study, scheduler, progress)
    try:
        with sharing.helped(workers):
            yield Workers(study, pool, journal)
    finally:
        pool.close()
