"""Loads the compiled driver and runs it. Calls release the GIL."""

import ctypes
import os
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from typing import Any

from mflc.compiler.kernels import abi, native
from mflc.runtime.engine.machine import Machine

ESTIMATOR, SAMPLER = "engine.build", "sampling.program"  # each is compiled when it is first used


def perform(machine: Machine, task: int, program: str = ESTIMATOR) -> int:
    result, unused = ctypes.c_int64(), ctypes.c_void_p()
    _entry(program)(ctypes.byref(result), ctypes.byref(unused), machine.pointer(), task)  # as Numba calls
    return result.value


def is_cached(program: str = ESTIMATOR) -> bool:
    return native.is_cached(_key(program))


def load() -> None:
    """Ahead of the first call, so that compiling can overlap other work."""
    _entry(ESTIMATOR)


@cache
def _entry(program: str) -> Any:
    (address,) = native.load(_key(program), partial(_build, program)).addresses.values()
    return ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3, ctypes.c_int64)(address)


@cache
def _key(program: str) -> str:
    engine = Path(__file__).parent
    own = engine.parent.joinpath(*program.split(".")).with_suffix(".py")
    sources = (own, *sorted(engine.glob("*.py")), Path(abi.__file__), Path(native.__file__))
    return "driver " + native.fingerprint(*sources, packages=("numba",))


def _build(program: str) -> native.Code:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment = inherited | {"NUMBA_OPT": "0", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-m", f"{__package__}.build", f"mflc.runtime.{program}"]
    built = subprocess.run(command, env=environment, capture_output=True)
    if built.returncode:  # after Ctrl-C nobody waits for this, so Numba's long traceback stays unseen
        raise RuntimeError(f"the estimator could not be compiled:\n{built.stderr.decode(errors='replace')[-2000:]}")
    return native.decode(built.stdout)
