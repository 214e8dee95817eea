"""The commands that give tables of one model: simulate and diagnose."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import mflc
from mflc.commands import shared
from mflc.commands.regimen import numbers_of, regimen_options
from mflc.commands.shared import PATH, print_diagnostics, print_json, spec_command
from mflc.folders.files import store
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic, MflError, in_order
from mflc.inputs.defaults import MAX_SAMPLES, REPLICATES, SUBJECTS
from mflc.inputs.loading import Spec
from mflc.results.tables import diagnostics_json, table_csv, table_records

if TYPE_CHECKING:
    import pandas as pd

_SIMULATED = {"samples": "table", "individuals": "individuals", "exposure": "exposure", "summary": "summary"}
_DRAWN = ("replicates", "seed", "max_samples")
_VPC = ("against", "corrected", "stratify", "bins", "level", *_DRAWN)
_OPTIONS = {
    "parameters": ("method", "level"),
    "correlations": ("method",),
    "individuals": (),
    "residuals": _DRAWN,
    "vpc": _VPC,
    "blq": _VPC,
    "npc": ("stratify", "level", *_DRAWN),
}


def _print_json(tables: dict[str, pd.DataFrame], warnings: tuple[Diagnostic, ...]) -> None:
    print_json({name: table_records(t) for name, t in tables.items()} | {"warnings": diagnostics_json(warnings)})


def _bins(context: click.Context, option: click.Parameter, text: str | None) -> int | list[float] | None:
    return int(text) if text and text.isdecimal() and len(text) < 9 else numbers_of(context, option, text)


@spec_command
@shared.data_option
@click.option("--design", type=PATH, metavar="FILE", help="A dataset of doses and sampling times to simulate.")
@regimen_options
@click.option("--times", callback=numbers_of, metavar="LIST", help="Such as 0.5,1,2:24:2. Default: the last interval.")
@click.option("--subjects", type=int, metavar="N", help=f"On the regimen. Default: {SUBJECTS}.")
@click.option("--replicates", type=click.IntRange(min=1), metavar="N", help="Of the whole design. Default: 1.")
@shared.seed_option
@click.option("--every-interval", is_flag=True, help="The exposure in each dosing interval, not only the last.")
@click.option("--table", type=click.Choice(tuple(_SIMULATED)), help="What to print. Default: samples.")
@click.option("--out", type=PATH, metavar="DIR", help="Write all four tables here. No file in it is replaced.")
def simulate(spec: Spec, as_json: bool, table: str | None, out: Path | None, **options: Any) -> None:
    """Simulate a spec with values, or a run folder: samples, AUC, Cmax and trough."""
    result = mflc.simulate(spec, **options)
    tables, warnings = {}, result.warnings
    for name in _SIMULATED if out or (as_json and not table) else [table or "samples"]:
        try:
            tables[name] = getattr(result, _SIMULATED[name])
        except MflError as error:
            if name == table:
                raise
            warnings = in_order((*warnings, *(replace(d, severity="warning") for d in error.diagnostics)))
    print_diagnostics(warnings)
    if out:
        store({f"{name}.csv": table_csv(rows) for name, rows in tables.items()}, out)
        click.echo(f"Saved in {out}", err=True)
    if as_json:
        _print_json({table: tables[table]} if table else tables, warnings)
    elif table or not out:
        click.echo(table_csv(tables[table or "samples"]), nl=False)
    elif "summary" in tables:
        from mflc.commands.display import show_table

        show_table(f"Exposure of {result.title}", tables["summary"])


@spec_command
@shared.data_option
@click.option("--table", type=click.Choice(tuple(_OPTIONS)), default="parameters", show_default=True)
@click.option("--method", type=click.Choice(("sandwich", "hessian")), help="Of standard errors. Default: sandwich.")
@shared.level_option
@click.option("--against", type=click.Choice(("TIME", "TAD"), case_sensitive=False), help="Default: TIME.")
@click.option("--corrected", is_flag=True, default=None, help="Correct the VPC by the population prediction.")
@click.option("--stratify", metavar="COLUMNS", help="With commas between them.")
@click.option("--bins", callback=_bins, metavar="N|EDGES", help="Default: automatic.")
@click.option("--replicates", type=click.IntRange(min=0), metavar="N", help=f"Default: {REPLICATES}.")
@click.option("--max-samples", type=click.IntRange(min=1), metavar="N", help=f"To simulate. Default: {MAX_SAMPLES}.")
@shared.seed_option
def diagnose(spec: Spec, as_json: bool, table: str, data: Path | None, route: str | None, **options: Any) -> None:
    """Print standard errors, residuals or a predictive check of a run folder, or of a spec at its values."""
    given = {name: value for name, value in options.items() if value is not None}
    if idle := sorted(given.keys() - set(_OPTIONS[table])):
        raise click.UsageError(f"--{idle[0].replace('_', '-')} means nothing for --table {table}.")
    fit, warnings = _fit_of(spec, data, route)
    if table in ("vpc", "blq"):
        check = fit.vpc(**given)
        rows, warnings = check.table if table == "vpc" else check.blq, (*warnings, *check.warnings)
        if rows.empty:
            refuse("vpc-blq", "the study holds no samples below a limit", None, "keep their rows, and mark them as BLQ")
    elif table == "correlations":
        rows = fit.correlations(**given).reset_index(names="parameter")
    elif table == "individuals":
        rows = fit.individuals
    else:
        rows = getattr(fit, "parameter_table" if table == "parameters" else table)(**given)
    warnings += rows.attrs.get("warnings", ())
    if table in ("parameters", "correlations") and (shortfall := fit.uncertainty.shortfall):
        warnings += (Diagnostic("no-errors", shortfall, severity="warning"),)
    print_diagnostics(warnings)
    if as_json:
        _print_json({table: rows}, warnings)
    else:
        click.echo(table_csv(rows), nl=False)


def _fit_of(spec: Spec, data: Path | None, route: str | None) -> tuple[mflc.Fit, tuple[Diagnostic, ...]]:
    if isinstance(spec, Path) and spec.is_dir():
        if data or route:
            raise click.UsageError("A run folder has its own data and route.")
        stored = mflc.load(spec)
        return stored.final, stored.warnings
    fit = mflc.fit(spec, data, route=route, evaluate=True)
    for guess in (d for d in fit.warnings if d.code == "value-guessed"):
        hint = "fit it with mflc fit --out DIR, and diagnose DIR"
        refuse("value-missing", guess.message.partition(", so")[0], None, hint)
    return fit, fit.warnings
