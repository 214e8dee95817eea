"""The command line. Each command is a thin call of the API, and imports only what it needs."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from mflc.api import pipeline as running
from mflc.api import specs
from mflc.api.loading import Spec
from mflc.commands import analyses, design, evaluation, export, identify, report
from mflc.commands.shared import (
    PATH,
    ROUTE,
    check_scheduler,
    data_option,
    json_option,
    main,
    refused,
    report_all,
    spec_command,
    text_option,
    workers_option,
)
from mflc.compiler.options import ALGORITHMS
from mflc.grammar.diagnostic import Diagnostic, MflError, in_order
from mflc.grammar.statements import SIGNATURES
from mflc.results.finalists import METHODS
from mflc.results.fits import Run
from mflc.results.tables import diagnostics_json, to_csv, to_json

# Importing a module of commands adds them to the group.
__all__ = [
    "analyses",
    "design",
    "evaluation",
    "export",
    "identify",
    "main",
    "report",
]

_algorithm = click.option(
    "--algorithm",
    type=click.Choice(ALGORITHMS["STRUCTURE"], case_sensitive=False),
    help="Overrides SEARCH(STRUCTURE, ...).",
)
_out = click.option("--out", type=PATH, metavar="DIR", help="The run folder. Repeating the command resumes.")
_report = click.option("--report/--no-report", default=True, help="Whether --out gets report.html. Default: it does.")


@spec_command
@data_option
def check(spec: Spec | None, as_json: bool, **options: Any) -> None:
    """Report every fault of a spec, its dataset or both, and say how the data are read."""
    report = specs.check(spec, **options)
    report_all(report.diagnostics)
    click.echo(to_json(report.to_dict()).rstrip() if as_json else str(report))
    sys.exit(0 if report.ok else 1)


@spec_command
@_algorithm
@click.option(
    "--format",
    "form",
    type=click.Choice(("table", "json", "csv", "svg"), case_sensitive=False),
    help="svg is a picture of the search tree. Default: table.",
)
def expand(spec: Spec, as_json: bool, form: str | None, **options: Any) -> None:
    """Count each step's models, and list the candidates and each exclusion with its reason."""
    if as_json and form not in (None, "json"):
        raise click.UsageError("Give --json or --format, not both.")
    expansion = specs.expand(spec, **options)
    report_all(expansion.warnings)
    writers: dict[str, Callable[[], str]] = {
        "table": lambda: f"{expansion}\n",
        "json": lambda: to_json(expansion.to_dict()),
        "csv": expansion.to_csv,
        "svg": expansion.to_svg,
    }
    click.echo(writers["json" if as_json else form or "table"](), nl=False)


@spec_command
@data_option
def predict(spec: Spec, as_json: bool, **options: Any) -> None:
    """Print ID,TIME,PRED for each scored observation, at the INIT values."""
    from mflc.commands.progress import TerminalProgress

    table = specs.predict(spec, progress=TerminalProgress(), **options)
    if as_json:
        rows = table.replace([float("inf"), float("-inf"), float("nan")], None).to_dict("records")
        click.echo(to_json({"predictions": rows}), nl=False)
    else:
        click.echo(to_csv([table.columns, *table.itertuples(index=False)]), nl=False)


@spec_command
@data_option
@click.option("--evaluate", is_flag=True, help="Give the OFV at the INIT values, without fitting.")
@click.option(
    "--likelihood",
    type=click.Choice(METHODS[1:], case_sensitive=False),
    help="Also give the OFV without FOCE-I's approximation, with its error.",
)
@_out
@_report
@workers_option
def fit(spec: Spec, as_json: bool, likelihood: str | None, **options: Any) -> None:
    """Fit the one model that a spec describes."""
    from mflc.commands.display import show_fit
    from mflc.commands.progress import TerminalProgress

    progress = TerminalProgress()
    result = running.fit(spec, progress=progress, **options)
    marginal = result.likelihood(likelihood) if likelihood and result.has_evidence else None
    warnings = in_order((*result.warnings, *(marginal.warnings if marginal else ())))
    progress.warn_all(warnings)
    if as_json:
        more = {"likelihood": marginal.to_dict(), "warnings": diagnostics_json(warnings)} if marginal else {}
        click.echo(to_json(result.to_dict() | more), nl=False)
    elif result.status != "failed":
        show_fit(result)
        click.echo(f"{marginal.summary}\n" if marginal else "", nl=False)
    if result.status == "failed":
        report_all([Diagnostic("fit-failed", f"the model could not be fitted: {result.failure}")])
        sys.exit(1)
    if result.status == "not converged":
        progress.warn(Diagnostic("not-converged", result.failure or "the fit did not converge", severity="warning"))


@spec_command
@data_option
@_algorithm
@click.option("--strategy", metavar="STEPS", help="Overrides STRATEGY: SIR, SRI, RSI, REEVALUATION, JOINT or IIV,ERROR")
@click.option("--start", type=PATH, metavar="FILE", help="A spec of one model, such as a final.mfl, to start from.")
@_out
@_report
@workers_option
@click.option("--scheduler", metavar="ADDRESS", help="Fit on the workers of this Dask scheduler.")
def run(spec: Spec | None, as_json: bool, out: Path | None, **options: Any) -> None:
    """Search what a spec leaves open. Without a spec, develop a whole model for --data."""
    from mflc.commands.display import show_run
    from mflc.commands.progress import TerminalProgress

    check_scheduler(options)
    with TerminalProgress() as progress:
        result = running.run(spec, out=out, progress=progress, **options)
    progress.warn_all(result.warnings)
    if as_json:
        click.echo(to_json(result.to_dict()), nl=False)
    else:
        show_run(result)
    if out:
        progress.note(f"Saved in {out}")


@main.command()
@click.argument("folder", metavar="DIR", type=PATH)
@click.option("--count", type=click.IntRange(min=1), default=5, show_default=True, help="Of the best models.")
@click.option(
    "--method",
    type=click.Choice(METHODS, case_sensitive=False),
    default="saem",
    show_default=True,
    help="saem refits each model; the others keep its estimates.",
)
@workers_option
@json_option
def finalists(folder: Path, as_json: bool, **options: Any) -> None:
    """Rank a run's best models again without FOCE-I's approximation, and say if their order changes."""
    from mflc.commands.display import show_table

    try:
        if not isinstance(stored := running.open_run(folder), Run):
            raise MflError([Diagnostic("not-a-run", f"{folder} holds one fit", None, "use mflc fit --likelihood")])
        checked = stored.finalists(**options)
    except MflError as error:
        refused(error, as_json)
    report_all((*(d for d in stored.warnings if d.code == "partial-run"), *checked.warnings))
    if as_json:
        click.echo(to_json(checked.to_dict()), nl=False)
    else:
        show_table(checked.summary, checked.table, ".2f")


@main.command()
@click.argument("paths", metavar="[SPEC]...", type=PATH, nargs=-1)
@text_option
@click.option("--check", is_flag=True, help="Change nothing, and exit with 1 if a layout differs.")
@json_option
def fmt(paths: tuple[Path, ...], text: str | None, check: bool, as_json: bool) -> None:
    """Format spec files in place, or print the text of -e formatted. Comments are kept."""
    if bool(paths) == (text is not None):
        raise click.UsageError("Give SPEC files, or the text with -e.")
    changed, faults, formatted = [], list[Diagnostic](), None
    for spec in paths if text is None else [text]:
        try:
            if isinstance(spec, str):
                formatted = specs.fmt(spec)
                changed += ["<text>"] * (formatted.rstrip("\n") != spec.rstrip("\n"))
            elif specs.fmt_file(spec, check=check):
                changed.append(str(spec))
        except MflError as error:
            faults += error.diagnostics
    report_all(faults)
    ok = not faults and not (check and changed)
    for name in changed if check or paths else ():
        click.echo(f"{'Would format' if check else 'Formatted'} {name}", err=True)
    if as_json:
        result = {"ok": ok, "changed": changed, "text": formatted, "diagnostics": diagnostics_json(faults)}
        click.echo(to_json(result), nl=False)
    elif formatted and not check:
        click.echo(formatted, nl=False, color=True)  # click would otherwise strip escape codes from comments
    sys.exit(0 if ok else 1)


@main.command()
@click.argument("data", type=PATH)
@click.option(
    "--out", type=PATH, metavar="FILE", help="The new spec, or - to print it. Default: DATA's name with .mfl."
)
@click.option("--route", type=ROUTE, help="Needed unless the data make it plain.")
@click.option("--column", "roles", metavar="ROLE=NAME", multiple=True, help="A column's role, such as DV=CONC.")
@json_option
def init(data: Path, out: Path | None, route: str | None, roles: tuple[str, ...], as_json: bool) -> None:
    """Write a commented spec that suits a dataset. Never overwrites a file."""
    columns = {role.strip().upper(): name for role, _, name in (given.partition("=") for given in roles)}
    if not all(columns.values()) or not columns.keys() <= SIGNATURES["COLUMN"].options.keys():
        raise click.UsageError(f"--column takes ROLE=NAME. The roles are {', '.join(SIGNATURES['COLUMN'].options)}.")
    path = None if out == Path("-") else out or Path(f"{data.stem}.mfl")
    try:
        text = specs.init(data, path, route=route, columns=columns)
    except MflError as error:
        refused(error, as_json)
    if as_json:
        click.echo(to_json({"ok": True, "path": path and str(path), "text": text}), nl=False)
    elif path:
        click.echo(f"Wrote {path}. Read it, then search it with mflc run.", err=True)
    else:
        click.echo(text, nl=False)


@main.command()
@click.option("--stdio", is_flag=True, hidden=True, expose_value=False)  # some editors always pass it
def lsp() -> None:
    """Serve diagnostics, completion, hover and formatting to an editor, over standard input and output."""
    from mflc.runtime.extras import import_extra

    try:
        import_extra("pygls", "lsp", "the language server")
    except MflError as error:
        refused(error, False)
    from mflc.editor.lsp import server

    server.start_io()
