"""The commands on a spec's text: check, expand, fmt, init and lsp."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import mflc
from mflc.commands import shared
from mflc.commands.shared import PATH, ROUTE, Command, print_diagnostics, print_json, spec_command
from mflc.grammar.diagnostic import Diagnostic, MflError
from mflc.grammar.statements import SIGNATURES
from mflc.inputs.loading import Spec
from mflc.results.tables import diagnostics_json, to_json


@spec_command
@shared.data_option
def check(spec: Spec | None, as_json: bool, **options: Any) -> None:
    """Report every fault of a spec, its dataset or both, and say how the data are read."""
    report = mflc.check(spec, **options)
    print_diagnostics(report.diagnostics)
    click.echo(to_json(report.to_dict()) if as_json else f"{report}\n", nl=False)
    sys.exit(0 if report.ok else 1)


@spec_command
@shared.algorithm_option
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
    expansion = mflc.expand(spec, **options)
    print_diagnostics(expansion.warnings)
    writers: dict[str, Callable[[], str]] = {
        "table": lambda: f"{expansion}\n",
        "json": lambda: to_json(expansion.to_dict()),
        "csv": expansion.to_csv,
        "svg": expansion.to_svg,
    }
    click.echo(writers["json" if as_json else form or "table"](), nl=False)


@click.command(cls=Command)
@click.argument("paths", metavar="[SPEC]...", type=PATH, nargs=-1)
@shared.text_option
@click.option("--check", is_flag=True, help="Change nothing, and exit with 1 if a layout differs.")
@shared.json_option
def fmt(paths: tuple[Path, ...], text: str | None, check: bool, as_json: bool) -> None:
    """Format spec files in place, or print the text of -e formatted. Comments are kept."""
    if bool(paths) == (text is not None):
        raise click.UsageError("Give SPEC files, or the text with -e.")
    changed, faults, formatted = [], list[Diagnostic](), None
    for spec in paths if text is None else [text]:
        try:
            if isinstance(spec, str):
                formatted = mflc.fmt(spec)
                changed += ["<text>"] * (formatted.rstrip("\n") != spec.rstrip("\n"))
            elif mflc.fmt_file(spec, check=check):
                changed.append(str(spec))
        except MflError as error:
            faults += error.diagnostics
    print_diagnostics(faults)
    ok = not faults and not (check and changed)
    for name in changed if check or paths else ():
        click.echo(f"{'Would format' if check else 'Formatted'} {name}", err=True)
    if as_json:
        result = {"ok": ok, "changed": changed, "text": formatted, "diagnostics": diagnostics_json(faults)}
        print_json(result)
    elif formatted and not check:
        click.echo(formatted, nl=False, color=True)  # click would otherwise strip escape codes from comments
    sys.exit(0 if ok else 1)


@click.command(cls=Command)
@click.argument("data", type=PATH)
@click.option(
    "--out", type=PATH, metavar="FILE", help="The new spec, or - to print it. Default: DATA's name with .mfl."
)
@click.option("--route", type=ROUTE, help="Needed unless the data make it plain.")
@click.option("--column", "roles", metavar="ROLE=NAME", multiple=True, help="A column's role, such as DV=CONC.")
@shared.json_option
def init(data: Path, out: Path | None, route: str | None, roles: tuple[str, ...], as_json: bool) -> None:
    """Write a commented spec that suits a dataset. Never overwrites a file."""
    columns = {role.strip().upper(): name for role, _, name in (given.partition("=") for given in roles)}
    if not all(columns.values()) or not columns.keys() <= SIGNATURES["COLUMN"].options.keys():
        raise click.UsageError(f"--column takes ROLE=NAME. The roles are {', '.join(SIGNATURES['COLUMN'].options)}.")
    path = None if out == Path("-") else out or Path(f"{data.stem}.mfl")
    text = mflc.init(data, path, route=route, columns=columns)
    if as_json:
        print_json({"ok": True, "path": path and str(path), "text": text})
    elif path:
        click.echo(f"Wrote {path}. Read it, then search it with mflc run.", err=True)
    else:
        click.echo(text, nl=False)


@click.command(cls=Command)
@click.option("--stdio", is_flag=True, hidden=True, expose_value=False)  # some editors always pass it
def lsp() -> None:
    """Serve diagnostics, completion, hover and formatting to an editor, over standard input and output."""
    from mflc.runtime.extras import import_extra

    import_extra("pygls", "lsp", "the language server")
    from mflc.editor.lsp import server

    server.start_io()
