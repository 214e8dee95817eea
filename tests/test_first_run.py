"""What is built while the driver compiles."""

from pathlib import Path
from threading import Event

import mflc
from mflc.api import first_run
from mflc.reporting import document
from mflc.runtime.engine import driver

DATA = Path(__file__).parents[1] / "examples/theophylline.csv"


def test_kernels_and_assets_are_built_while_the_driver_compiles(tmp_path, monkeypatch):
    built, all_built, compiled = [], Event(), []

    def kernels(binding):
        built.append(binding.model.structure.lag)
        if len(built) == 3:
            all_built.set()
        raise ValueError("a fault here costs only time")

    monkeypatch.setattr(driver, "is_cached", lambda: bool(compiled))
    monkeypatch.setattr(driver, "load", lambda: compiled.append(all_built.wait(30)))
    monkeypatch.setattr(document, "prepare", lambda: built.append("assets"))
    monkeypatch.setattr(first_run, "Problem", kernels)
    assert mflc.run("ROUTE(ORAL); ERROR(COMBINED); LAGTIME(*)", DATA, out=tmp_path).final.converged
    assert (built, compiled) == (["assets", False, True], [True])
