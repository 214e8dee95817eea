"""Measures from inside a new process, and prints a line of JSON for each result. Its folders are prepared for it.

    call OPERATION FOLDER...   the API call, once in each folder
    command ARGUMENT...        a command, with what it compiles
    share ARGUMENT...          a command as it is; standard error ends with its seconds in compiled code
    kernels                    what is compiled for a range of models

This is the only part of `python -m benchmarks` that knows mflc's internals: the driver's entry and the cache's.
"""

import ctypes
import gc
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from pathlib import Path

import mflc
from benchmarks.operations import OPERATIONS

DRIVER = "mflc.runtime.engine.driver"
MODELS = {  # a spec, and the kind of study that it is evaluated on
    "1 compartment": ("", "pilot"),
    "2 compartments": ("PERIPHERALS(1)", "pilot"),
    "3 compartments": ("PERIPHERALS(2)", "pilot"),
    "Sequential absorption": ("ABSORPTION(SEQ-ZO-FO)", "pilot"),
    "2 compartments, 3 transits": ("PERIPHERALS(1); TRANSITS(3)", "pilot"),
    "2 compartments, 10 transits": ("PERIPHERALS(1); TRANSITS(10)", "pilot"),
    "A covariate that changes": ("COVARIATE(CL, CRCL, POW)", "varying"),
    "IOV": ("IOV(CL, EXP)", "iov"),
    "Combined error with an eta": ("ERROR(COMBINED); ERROR(IIV)", "pilot"),
    "Weibull absorption": ("ABSORPTION(WEIBULL)", "pilot"),
    "Saturable": ("ELIMINATION(MM)", "pilot"),
    "Saturable, 2 compartments, 10 transits": ("ELIMINATION(MM); PERIPHERALS(1); TRANSITS(10)", "pilot"),
    "Full TMDD": ("TMDD(FULL)", "pilot"),
}


def say(**figures: object) -> None:
    print(json.dumps(figures), flush=True)


@contextmanager
def in_driver() -> Iterator[list[float]]:
    """The thread's CPU seconds of each call of compiled code, if the driver has been imported."""
    seconds: list[float] = []
    if (driver := sys.modules.get(DRIVER)) is None:
        yield seconds
        return
    perform = driver.perform

    def counted(*arguments, **options):
        began = time.thread_time()
        result = perform(*arguments, **options)
        seconds.append(time.thread_time() - began)
        return result

    driver.perform = counted
    try:
        yield seconds
    finally:
        driver.perform = perform


def note_builds() -> list[dict]:
    """From now on, the list gains each piece of machine code that is built."""
    from mflc.compiler.kernels import native

    load, builds = native.load, []

    def noting(key, build):
        def noted():
            began, code = time.perf_counter(), build()
            kind = re.search(r"([A-Z][a-z]+)Request|$", key)[1] or "Program"
            builds.append({"kind": kind, "wall": time.perf_counter() - began, "bytes": len(code.machine_code)})
            return code

        return load(key, noted)

    native.load = noting
    return builds


def is_of_a_model(entry: Path) -> bool:
    """Whether an entry of the cache is a kernel or a diagram, and not what all models share."""
    _, facts, content = entry.read_bytes().split(b"\n", 2)
    return b'"slots"' in facts or content.startswith(b"<svg")


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def call(name: str, *folders: str) -> None:
    for folder in folders:
        os.chdir(folder)
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed memory unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, known, wall, cpu = megabytes("VmRSS"), DRIVER in sys.modules, time.perf_counter(), time.process_time()
        with in_driver() as compiled:
            OPERATIONS[name].call()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        say(wall=wall, cpu=cpu, megabytes=megabytes("VmHWM") - before, compiled=sum(compiled) / cpu if known else None)


def command(*arguments: str) -> None:
    from mflc.cli import main

    builds = note_builds()
    with redirect_stdout(sys.stderr):
        main(arguments, standalone_mode=False)
    for build in builds:
        say(**build)


def share(*arguments: str) -> None:
    from mflc.cli import main

    import_module(DRIVER)
    with in_driver() as compiled:
        status = main(arguments, standalone_mode=False)
    print(f"\n{sum(compiled)}", file=sys.stderr)
    sys.exit(status)


def kernels() -> None:
    """The folder holds a study of each kind. A kernel that an earlier model has built is not built again."""
    began = time.perf_counter()
    import_module("mflc.compiler.kernels.generate")
    say(model="Importing SymPy and CasADi, once in a cold process", kind="", wall=time.perf_counter() - began, bytes=0)
    builds = note_builds()
    for model, (spec, kind) in MODELS.items():
        mflc.fit(f"ROUTE(ORAL); {spec}", f"{kind}.csv", evaluate=True)
        while builds:
            say(model=model, **builds.pop(0))


if __name__ == "__main__":
    {"call": call, "command": command, "share": share, "kernels": kernels}[sys.argv[1]](*sys.argv[2:])
