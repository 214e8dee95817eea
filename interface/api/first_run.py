"""With an empty cache the driver takes most of a first run, on one core. Another builds what will be needed next."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from threading import Event

from mflc.api.session import Resources
from mflc.api.suitability import Ready
from mflc.runtime.engine import driver
from mflc.runtime.fitting.binding import bind
from mflc.runtime.fitting.problem import Problem


@contextmanager
def preparing(ready: Ready, resources: Resources) -> Iterator[None]:
    here = resources.scheduler is None
    if here and ready.space.shared.estimation == "SAEM" and not driver.is_cached(driver.SAMPLER):
        resources.progress.note("First use of SAEM: compiling the sampler, once, for about 10 seconds.")
    if not here or driver.is_cached():
        yield
        return

    def prepare() -> None:
        for task in _tasks(ready, resources):
            if compiled.done() or ended.is_set():
                return
            with suppress(Exception):  # whoever needs it meets the same fault, and reports it
                task()

    threads, ended = ThreadPoolExecutor(2, "mflc"), Event()
    compiled = threads.submit(driver.load)
    threads.submit(prepare)
    try:
        yield
    finally:
        ended.set()
        threads.shutdown(wait=False)


def _tasks(ready: Ready, resources: Resources) -> Iterator[Callable[[], object]]:
    if resources.out and resources.report:
        yield _report_assets
    for model in ready.space:
        yield lambda: Problem(bind(model, ready.study))  # noqa: B023


def _report_assets() -> None:
    from mflc.reporting.document import prepare

    prepare()
