"""With an empty cache the driver takes most of a first run, on one core. Another builds what will be needed next."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from mflc.compiler.kernels.native import cache_folder
from mflc.compiler.model import Model
from mflc.inputs.suitability import Ready
from mflc.runtime.engine import driver
from mflc.runtime.fitting.binding import bind
from mflc.runtime.fitting.problem import Problem
from mflc.runtime.search import Progress

Task = Callable[[], object]


def compile_driver(progress: Progress, meanwhile: Iterable[Task] = ()) -> None:
    if driver.is_cached():
        return
    progress.note(_compiling())
    with ThreadPoolExecutor(1, "mflc") as thread:
        compiled = thread.submit(driver.load)
        for task in meanwhile:
            if compiled.done():
                break
            with suppress(Exception):  # whoever needs it meets the same fault, and reports it
                task()
        compiled.result()


def prepare(ready: Ready, progress: Progress, report: bool) -> None:
    """Compiles the driver, and meanwhile the report's assets and the candidates' kernels."""

    def kernels(model: Model) -> None:
        Problem(bind(model, ready.study))

    def tasks() -> Iterator[Task]:
        yield from [_report_assets] * report
        yield from (partial(kernels, model) for model in ready.space)

    compile_driver(progress, tasks())
    if ready.space.shared.estimation == "SAEM" and not driver.is_cached(driver.SAMPLER):
        progress.note("First use of SAEM: compiling the sampler, which takes about 10 seconds and is done once.")


def _report_assets() -> None:
    from mflc.reporting import document

    document.prepare()


def _compiling() -> str:
    folder = cache_folder().absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return "First run: compiling the estimator, which takes about 10 seconds and is done once."
    return f"Compiling the estimator, for about 10 seconds. {folder} cannot keep it: set MFLC_CACHE_DIR."
