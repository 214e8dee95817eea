"""The benchmarks still run. Nothing here is timed."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_benchmark_command_measures_a_command_and_its_call(tmp_path):
    options = "fit", "--kind", "sparse", "--size", "small", "--state", "warm", "--cap", "300"
    command = [sys.executable, "-m", "benchmarks", *options, "--json", tmp_path / "figures.json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    whole, call = json.loads((tmp_path / "figures.json").read_text())["measurements"]
    assert (whole["way"], call["way"]) == ("command", "api")
    assert whole["megabytes"] > call["megabytes"]
    assert call["compiled"], "the probe no longer sees the driver's calls"
    assert done.stdout.count("| fit | sparse") == 2


def test_each_benchmark_imports():
    # The others run in Pharmpy's environment.
    names = [path.stem for path in ROOT.glob("benchmarks/*.py") if not path.stem.endswith("_pharmpy")]
    script = "; ".join(f"import benchmarks.{name}" for name in names)
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert "targets" in names
    assert done.returncode == 0, done.stderr
