"""Compiles the driver and writes it to standard output. Runs in a process of its own, with Numba's optimiser off.

Numba would optimise each function again inside each of its callers. One pass over the linked program is faster.
"""

import sys
from importlib import import_module
from typing import Any

from mflc.compiler.kernels import native
from mflc.runtime.engine import machine as at
from mflc.runtime.engine.extension import compiled
from mflc.runtime.engine.machine import Machine
from mflc.runtime.engine.minimise import minimise
from mflc.runtime.engine.population import accept, objective, predict_all, set_population


def perform(m: Machine, task: int) -> int:
    if task == at.MINIMISE:
        return minimise(m)
    if task == at.EVALUATE:
        m.ofv = objective(m)
        accept(m)
    else:
        set_population(m)
        if task == at.PREDICT:
            predict_all(m)
    return at.CONVERGED


def build(program: str) -> native.Code:
    """`program` names a module that has a function `perform`."""
    dispatcher: Any = compiled(import_module(program).perform)
    dispatcher.compile()
    (result,) = dispatcher.overloads.values()
    return native.compile_ir(result.library.get_llvm_str(), (result.fndesc.llvm_func_name,), {})


if __name__ == "__main__":
    sys.stdout.buffer.write(native.encode(build(sys.argv[1])))
