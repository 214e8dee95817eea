"""The commands predict, fit, run and finalists."""

import sys
from pathlib import Path
from typing import Any

import click

import mflc
from mflc.commands import shared
from mflc.commands.shared import PATH, Command, print_diagnostics, print_json, spec_command, terminal_progress
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic, in_order
from mflc.inputs.defaults import METHODS
from mflc.inputs.loading import Spec
from mflc.results.tables import diagnostics_json, table_records, to_csv

_out = click.option("--out", type=PATH, metavar="DIR", help="The run folder. Repeating the command resumes.")
_report = click.option("--report/--no-report", default=True, help="Whether --out gets report.html. Default: it does.")


@spec_command
@shared.data_option
def predict(spec: Spec, as_json: bool, **options: Any) -> None:
    """Print ID,TIME,PRED for each scored observation, at the INIT values."""
    table = mflc.predict(spec, progress=terminal_progress(), **options)
    if as_json:
        print_json({"predictions": table_records(table)})
    else:
        click.echo(to_csv([table.columns, *table.itertuples(index=False)]), nl=False)


@spec_command
@shared.data_option
@click.option("--evaluate", is_flag=True, help="Give the OFV at the INIT values, without fitting.")
@click.option(
    "--likelihood",
    type=click.Choice(METHODS[1:], case_sensitive=False),
    help="Also give the OFV without FOCE-I's approximation, with its error.",
)
@_out
@_report
@shared.workers_option
def fit(spec: Spec, as_json: bool, likelihood: str | None, **options: Any) -> None:
    """Fit the one model that a spec describes."""
    from mflc.commands.display import show_fit

    progress = terminal_progress()
    result = mflc.fit(spec, progress=progress, **options)
    marginal = result.likelihood(likelihood) if likelihood and result.has_evidence else None
    warnings = in_order((*result.warnings, *(marginal.warnings if marginal else ())))
    progress.warn_all(warnings)
    if as_json:
        more = {"likelihood": marginal.to_dict(), "warnings": diagnostics_json(warnings)} if marginal else {}
        print_json(result.to_dict() | more)
    elif result.status != "failed":
        show_fit(result)
        click.echo(f"{marginal.summary}\n" if marginal else "", nl=False)
    if result.status == "failed":
        print_diagnostics([Diagnostic("fit-failed", f"the model could not be fitted: {result.failure}")])
        sys.exit(1)
    if result.status == "not converged":
        progress.warn(Diagnostic("not-converged", result.failure or "the fit did not converge", severity="warning"))


@spec_command
@shared.data_option
@shared.algorithm_option
@click.option("--strategy", metavar="STEPS", help="Overrides STRATEGY: SIR, SRI, RSI, REEVALUATION, JOINT or IIV,ERROR")
@click.option("--start", type=PATH, metavar="FILE", help="A spec of one model, such as a final.mfl, to start from.")
@_out
@_report
@shared.workers_option
@shared.scheduler_option
def run(spec: Spec | None, as_json: bool, out: Path | None, **options: Any) -> None:
    """Search what a spec leaves open. Without a spec, develop a whole model for --data."""
    from mflc.commands.display import show_run

    with terminal_progress() as progress:
        result = mflc.run(spec, out=out, progress=progress, **options)
    progress.warn_all(result.warnings)
    if as_json:
        print_json(result.to_dict())
    else:
        show_run(result)
    if out:
        progress.note(f"Saved in {out}")


@click.command(cls=Command)
@click.argument("folder", metavar="DIR", type=PATH)
@click.option("--count", type=click.IntRange(min=1), default=5, show_default=True, help="Of the best models.")
@click.option(
    "--method",
    type=click.Choice(METHODS, case_sensitive=False),
    default="saem",
    show_default=True,
    help="saem refits each model; the others keep its estimates.",
)
@shared.workers_option
@shared.json_option
def finalists(folder: Path, as_json: bool, **options: Any) -> None:
    """Rank a run's best models again without FOCE-I's approximation, and say if their order changes."""
    from mflc.commands.display import show_table

    if not isinstance(stored := mflc.load(folder), mflc.Run):
        refuse("not-a-run", f"{folder} holds one fit", None, "use mflc fit --likelihood")
    checked = stored.finalists(**options)
    print_diagnostics((*(d for d in stored.warnings if d.code == "partial-run"), *checked.warnings))
    if as_json:
        print_json(checked.to_dict())
    else:
        show_table(checked.summary, checked.table, ".2f")
