"""Checks each speed target in one run: six fits beside nlmixr2, then whole commands. Needs an idle Linux machine.

A unit is nlmixr2's set-up and fit of case c. Unless a target empties it, the cache is the user's, warmed by one search.
The exit status is 1 if a target or its condition is missed.
"""

import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from benchmarks import design, families, inputs, peers, shared
from benchmarks.shared import DEVELOPMENT, LARGE_SPACE, MFLC, ROOT, STRUCTURES, Process, fall_in_bic, searched, timed

EXTREME = {
    "`TRANSITS(0..1000000)`": "TRANSITS(0..1000000)",
    "10,000 nested brackets": "FILTER(" + "(" * 10_000 + "1" + ")" * 10_000 + ")",
    "an include cycle": 'INCLUDE("spec.mfl")',
    "3.8 x 10^12 models": "ROUTE(ORAL); COVARIATE?(@PK, [A, B, C, D, E, F], *)",
    "32,320 structures": "ABSORPTION(*); TRANSITS(0..100); LAGTIME(*); PERIPHERALS(0..9); ELIMINATION(*)",
}
POOLED_HOURS = (0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 12, 16, 24, 36, 48, 60, 72)


class Setting(NamedTuple):
    reference: Path
    unit: float
    work: Path

    def data(self, name: str) -> Path:
        return shared.dataset(self.reference, name)

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.work))

    def empty_cache(self) -> dict[str, str]:
        return {"MFLC_CACHE_DIR": str(self.folder())}

    def pooled(self, subjects: int) -> Path:
        """A study with 20 samples from each subject."""
        records = inputs.records(np.random.default_rng(1), subjects, POOLED_HOURS, len(POOLED_HOURS))
        study = inputs.observed(inputs.truth(inputs.KINDS["rich"].spec(subjects), 1), records, 1)
        study.to_csv(path := self.folder() / "pooled.csv", index=False, float_format="%.7g", na_rep=".")
        return path


class Result(NamedTuple):
    title: str
    seconds: float
    limit: float  # in seconds
    megabytes: float
    conditions: dict[str, bool]


def result(title: str, run: Process, limit: float, conditions: dict[str, bool], most: float | None = None) -> Result:
    memory = {f"under {most:,} MB": run.megabytes < most} if most else {}
    return Result(title, run.wall, limit, run.megabytes, conditions | memory)


def typical(run: Callable[[], Process], repeats: int = 3) -> Process:
    return sorted((run() for _ in range(repeats)), key=lambda process: process.wall)[repeats // 2]


def long_search(spec: str, data: Path) -> tuple[Process, dict[str, bool]]:
    """With the condition that 70% of its CPU time is in compiled code."""
    run = timed(
        sys.executable, "-m", "benchmarks.probe", "share", "run", "-e", spec, "--data", data, "--json", cwd=ROOT
    )
    share = float(run.errors.split()[-1]) / run.cpu
    return run, {f"{share:.0%} in compiled code": share >= 0.7}


def lowers_bic(run: Process, least: float) -> dict[str, bool]:
    return {f"BIC falls by {fall_in_bic(run):.1f} (at least {least})": fall_in_bic(run) >= least}


def picks(run: Process, pattern: str) -> dict[str, bool]:
    chosen = re.search(pattern, run.json["final"]["structure"])
    return {f"picks `{chosen[0] if chosen else run.json['final']['structure']}`": bool(chosen)}


def demo(at: Setting) -> Iterator[Result]:
    run = timed(MFLC, "run", ROOT / "examples/theophylline.mfl", "--out", out := at.folder(), env=at.empty_cache())
    yield result("The demo, as the first run", run, 2 * at.unit, {"has a report": (out / "report.html").is_file()})


def structures(at: Setting) -> Iterator[Result]:
    def search(env=None) -> Process:
        return searched(STRUCTURES, at.data("warfarin_pk"), "--out", at.folder(), env=env)

    for state, run, units in (("warm", typical(search), 0.25), ("as the first run", search(at.empty_cache()), 2)):
        start, count = run.json["start"]["ofv"], len(run.json["candidates"])
        conditions = {f"{count} candidates": count == 24, f"starts at OFV {start:.2f}": abs(start - 352.93) < 0.05}
        yield result(f"Warfarin's structures with the report, {state}", run, units * at.unit, conditions, 1000)


def warfarin(at: Setting) -> Iterator[Result]:
    run = typical(lambda: searched(DEVELOPMENT, at.data("warfarin_pk")))
    yield result("Warfarin's whole development", run, at.unit, lowers_bic(run, 157), 2000)


def moxonidine(at: Setting) -> Iterator[Result]:
    run, compiled = long_search(DEVELOPMENT, at.data("moxonidine"))
    yield result("Moxonidine's whole development", run, 4 * at.unit, lowers_bic(run, 342) | compiled, 2000)


def saturable(at: Setting) -> Iterator[Result]:
    spec = f"{STRUCTURES}; ELIMINATION([FO, MM, MIX-FO-MM]); FILTER(SD == 1)"
    run, compiled = long_search(spec, at.data("acop_oral_1cpt_mm"))
    chosen = picks(run, r"ELIMINATION\((MIX-FO-)?MM\)")
    yield result("48 structures with saturable elimination, on case f", run, 5 * at.unit, chosen | compiled)


def responses(at: Setting) -> Iterator[Result]:
    run = typical(lambda: searched(families.RESPONSES, at.data("warfarin_pkpd")))
    yield result("12 responses to warfarin", run, 3 * at.unit, picks(run, r"INDIRECTEFFECT\(.*?\)"))


def joint(at: Setting) -> Iterator[Result]:
    run, compiled = long_search(f"{DEVELOPMENT}; SEARCH(JOINT, GA)", at.data("warfarin_pk"))
    yield result("Warfarin's joint search", run, 5 * at.unit, lowers_bic(run, 157) | compiled)


def pooled(at: Setting) -> Iterator[Result]:
    tenth = searched(STRUCTURES, at.pooled(500))
    run, compiled = long_search(STRUCTURES, at.pooled(5000))
    conditions = {f"{run.wall / tenth.wall:.1f} times 500 subjects": True} | picks(run, r"PERIPHERALS\(1\)") | compiled
    yield result("16 structures on 5,000 subjects", run, 12 * tenth.wall, conditions, 4000)


def bootstrap(at: Setting) -> Iterator[Result]:
    command = MFLC, "bootstrap", "-e", "ROUTE(ORAL)", "--data", at.data("warfarin_pk"), "--samples", 1000, "--json"
    run = typical(lambda: timed(*command, "--out", at.folder()))
    ended = run.json["counts"]["converged"] + run.json["counts"]["boundary"]
    conditions = {f"{ended:,} converge, {run.json['counts']['boundary']} of them at a boundary": ended == 1000}
    yield result("1,000 bootstrap fits of warfarin", run, 0.5 * at.unit, conditions)


def report(at: Setting) -> Iterator[Result]:
    def added(title: str, command: str, spec: str, data: Path) -> Result:
        def run(option: str) -> Process:
            return timed(MFLC, command, "-e", spec, "--data", data, option, "--out", "run", cwd=folders.pop())

        folders = [at.folder() for _ in range(6)]
        page = folders[0] / "run/report.html"
        without, whole = typical(lambda: run("--no-report")), typical(lambda: run("--report"))
        size = page.stat().st_size / 1e6
        conditions = {f"{size:.1f} MB (under 5)": size < 5}
        return Result(
            f"The report, added to {title}", whole.wall - without.wall, at.unit / 4, whole.megabytes, conditions
        )

    yield added("warfarin's structures", "run", STRUCTURES, at.data("warfarin_pk"))
    yield added("a fit of 5,000 subjects", "fit", "ROUTE(ORAL); TRANSITS(3); PERIPHERALS(1)", at.pooled(5000))


def counts(at: Setting) -> Iterator[Result]:
    design.REFERENCE.to_csv(given := at.folder() / "design.csv", index=False)
    options = "--optimise doses,samples --dose-range 0,1 --integrator sparse --optimiser PSO --level 4 --draws 1000"
    run = timed(MFLC, "design", "-e", design.spec(4), "--design", given, *options.split(), "--json")
    gain = {f"D-efficiency {run.json['efficiency']:.0%} (at least 130%)": run.json["efficiency"] >= 1.3}
    yield result("The design for counts with four etas", run, 3 * at.unit, gain)


def front_end(at: Setting) -> Iterator[Result]:
    pandas = typical(lambda: timed(sys.executable, "-c", "import pandas"), 7)
    for name in ("check", "expand"):
        run = typical(lambda name=name: timed(MFLC, name, "-e", LARGE_SPACE), 7)
        imports = timed(MFLC, name, "-e", LARGE_SPACE, env={"PYTHONPROFILEIMPORTTIME": "1"}).errors
        light = {"loads no SymPy, CasADi or Numba": not re.search(r"\b(sympy|casadi|numba)\b", imports)}
        yield result(f"`{name}` of 336 structures, against importing pandas", run, pandas.wall, light)
    for title, text in EXTREME.items():
        (spec := at.folder() / "spec.mfl").write_text(text)
        run = timed(MFLC, "expand", spec, check=False, cap=10)
        clear = {"refuses" if run.status else "answers": run.status in (0, 1) and "Traceback" not in run.errors}
        yield result(f"`expand` of {title}", run, 1, clear, 200)


TARGETS = (
    front_end,
    demo,
    structures,
    warfarin,
    moxonidine,
    saturable,
    responses,
    joint,
    pooled,
    bootstrap,
    report,
    counts,
)
NAMES = {target.__name__.replace("_", "-"): target for target in TARGETS}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice([*peers.CASES, *NAMES]))
@shared.reference_option
@shared.nlmixr2_option
@shared.timings_option
def main(names: tuple[str, ...], reference: Path, nlmixr2: Path | None, timings: Path | None) -> None:
    names = names or (*peers.CASES, *NAMES)
    unit, met = peers.compare("".join(name for name in names if name in peers.CASES), reference, nlmixr2, timings)
    if targets := [NAMES[name] for name in names if name in NAMES]:
        shared.header("Whole command", "Wall (s):", "Units:", "Limit (s):", "Peak MB:", "Conditions", "Target")
    with tempfile.TemporaryDirectory() as work:
        at = Setting(reference, unit, Path(work))
        searched(STRUCTURES, at.data("warfarin_pk"), "--out", at.folder())
        for found in (found for target in targets for found in target(at)):
            met &= (own := found.seconds <= found.limit and all(found.conditions.values()))
            figures = (
                f"{found.seconds:.2f}",
                f"{found.seconds / unit:.2f}",
                f"{found.limit:.2f}",
                f"{found.megabytes:.0f}",
            )
            conditions = "; ".join(text if holds else f"**{text}**" for text, holds in found.conditions.items())
            shared.row(found.title, *figures, conditions, "met" if own else "MISSED")
    sys.exit(not met)


if __name__ == "__main__":
    main()
