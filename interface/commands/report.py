"""The command that writes the report of a run folder."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import mflc
from mflc.commands.shared import PATH, Command, json_option, print_diagnostics, print_json
from mflc.folders.folder import REPORT, Folder, locked, read_manifest
from mflc.grammar.diagnostic import MflError
from mflc.inputs.defaults import REPLICATES, REPORT_SAMPLES, SEED
from mflc.results.tables import diagnostics_json

_FORMS = click.Choice(("svg", "png", "pdf", "json"), case_sensitive=False)


@click.command(cls=Command)
@click.argument("path", metavar="DIR", type=PATH)
@click.option("--out", type=PATH, metavar="FILE", help=f"A new file for the page. Default: DIR/{REPORT}.")
@click.option("--files", type=PATH, metavar="FOLDER", help="Write each plot and table here, and not the page.")
@click.option("--format", "forms", type=_FORMS, multiple=True, help="Of the plots of --files. Default: svg.")
@click.option("--stratify", default="", metavar="COLUMNS", help="A VPC by each of these, with commas between them.")
@click.option("--replicates", type=int, default=REPLICATES, metavar="N", help=f"Default: {REPLICATES}.")
@click.option("--seed", type=int, default=SEED, metavar="N", help=f"Default: {SEED}.")
@click.option("--max-samples", type=int, default=REPORT_SAMPLES, metavar="N", show_default=True, help="To simulate.")
@json_option
def report(
    path: Path, out: Path | None, files: Path | None, forms: tuple[str, ...], as_json: bool, **options: Any
) -> None:
    """Write the report of a run folder, finished or not. No file of yours is replaced."""
    if forms and not files:
        raise click.UsageError("--format goes with --files.")
    with ExitStack() as stack:
        folder = None if out or files or not read_manifest(path) else _claimed(path, stack)
        made = mflc.report(path, **options)
        if folder:
            folder.publish({REPORT: made.html.encode()})
    page = made.save(out) if out else folder and path / REPORT
    written = made.save_files(files, forms or ("svg",)) if files else []
    print_diagnostics(made.warnings)
    if as_json:
        found = {"ok": True, "report": page and str(page), "files": list(map(str, written))}
        print_json(found | {"warnings": diagnostics_json(made.warnings)})
    else:
        names = [str(page)] * bool(page) + [f"{len(written)} files in {files}"] * bool(files)
        click.echo(f"Wrote {' and '.join(names)}", err=True)


def _claimed(path: Path, stack: ExitStack) -> Folder:
    """A run under way holds its folder, and one that is read-only or has the user's own page cannot take this one."""
    try:
        folder = stack.enter_context(locked(path))
        folder.claim([REPORT])
    except MflError as error:
        raise MflError(replace(d, hint="--out FILE writes the report elsewhere") for d in error.diagnostics) from None
    return folder
