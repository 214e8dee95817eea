"""Runs mflc without a spec on every real PK dataset, then SIR, SRI and RSI over the spec that it wrote."""

import math
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import click

import mflc
from benchmarks.shared import dataset, header, reference_option, row
from mflc.compiler.candidates import describe
from mflc.compiler.model import Model

ROUTES = {
    **dict.fromkeys(("phenobarbital", "tobramycin", "nimotuzumab", "mavoglurant"), "IV"),
    **dict.fromkeys(("theophylline", "warfarin_pk", "warfarin_pk_all"), "ORAL"),
    **dict.fromkeys(("moxonidine_first_dose", "moxonidine", "moxonidine_all"), "ORAL"),
}
ORDERS = ("SIR", "SRI", "RSI")
TIE = 0.01  # two fits of one model differ by this much


def acts_on(model: Model, parameters: set[str], columns: set[str]) -> bool:
    scaled = bool(model.allometry and model.allometry[0] in columns)
    return scaled or any(e.parameter in parameters and e.covariate in columns for e in model.covariates)


def missing(name: str, model: Model) -> Iterator[str]:
    """What is known of the drug, and the model lacks."""
    known = {
        "phenobarbital": {
            "weight on CL": acts_on(model, {"CL", "CLMM"}, {"WT"}),
            "weight on VC": acts_on(model, {"VC"}, {"WT"}),
        },
        "moxonidine": {
            "IOV": bool(model.iov.etas),
            "renal function on CL": acts_on(model, {"CL", "CLMM"}, {"CRCL", "SCR"}),
        },
    }
    return (f"no {what}" for what, found in known.get(name, {}).items() if not found)


def summary(model: Model) -> str:
    error = [model.error.form, *["IIV"] * model.error.iiv, *["TIME_VARYING"] * model.error.time_varying]
    parts = {
        "IIV": [eta.parameter for eta in model.iiv.etas],
        "IOV": [eta.parameter for eta in model.iov.etas],
        "error": error,
        "allometry": model.allometry[:1] if model.allometry else (),
        "covariates": [f"{e.covariate} on {e.parameter}" for e in model.covariates],
    }
    return "; ".join([describe(model.structure), *(f"{k} {', '.join(v)}" for k, v in parts.items() if v)])


def study(name: str, data: Path, folder: Path, workers: int | None) -> tuple[list[str], list[str]]:
    """A row of the table, and what falls short."""
    began = time.perf_counter()
    run = mflc.run(None, data, route=ROUTES[name], out=folder, workers=workers)
    seconds = time.perf_counter() - began
    (written,) = (path for path in folder.glob("*.mfl") if path.name != "final.mfl")
    space = re.sub(r"(?im)^\s*STRATEGY\([^)]*\)", "", written.read_text("utf-8"))
    faults, bics = list(missing(name, run.final.model)), []
    for order in ORDERS:
        try:
            bics.append(mflc.run(f"{space}\nSTRATEGY({order})", data, route=ROUTES[name], workers=workers).final.bic)
        except mflc.MflError as error:
            bics.append(math.nan)
            faults.append(f"{order} failed: {error.diagnostics[0].message}")
        faults += [f"{order} is lower by {run.final.bic - bics[-1]:.2f}"] * (bics[-1] < run.final.bic - TIE)
    figures = [f"{x:.1f}" for x in (run.start.bic, *bics, run.final.bic, seconds)]
    return [*figures, str(len(run.ranking)), summary(run.final.model)], faults


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(ROUTES)), metavar="[DATASET]...")
@reference_option
@click.option("--out", type=click.Path(path_type=Path), help="Keep the run folders here.")
@click.option("--workers", type=click.IntRange(1))
def main(names: tuple[str, ...], reference: Path, out: Path | None, workers: int | None) -> None:
    figures = "Start BIC", *ORDERS, "Default", "Default's seconds", "Models"
    header("Dataset", *(f"{title}:" for title in figures), "Final model", "Shortfall")
    short = False
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or ROUTES:
            try:
                cells, faults = study(name, dataset(reference, name), (out or Path(scratch)) / name, workers)
            except mflc.MflError as error:
                cells, faults = [""] * (len(figures) + 1), [error.diagnostics[0].message]
            short |= bool(faults)
            row(name, *cells, "; ".join(faults))
    sys.exit(int(short))


if __name__ == "__main__":
    main()
