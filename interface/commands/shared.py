"""What the commands share: their group, their usual options, and faults without a traceback."""

import io
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn

import click

from mflc.grammar.diagnostic import Diagnostic, MflError
from mflc.grammar.statements import ROUTES
from mflc.results.evidence import SEED
from mflc.results.tables import diagnostics_json, to_json

PATH = click.Path(path_type=Path, readable=False)  # the API words what is wrong with a file, with exit status 1
ROUTE = click.Choice(ROUTES, case_sensitive=False)
text_option = click.option("-e", "text", metavar="TEXT", help="The spec itself, in place of a file.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
data_option = click.option("--data", type=PATH, metavar="FILE", help="The dataset. Overrides DATA.")
seed_option = click.option("--seed", type=click.IntRange(min=0), metavar="N", help=f"Default: {SEED}.")
workers_option = click.option("--workers", type=click.IntRange(min=1), metavar="N", help="Threads. Default: all cores.")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="mflc")
def main() -> None:
    """Compile a Model Feature Language spec, fit its models and pick the best."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def spec_command(function: Callable[..., None]) -> click.Command:
    """A command that takes SPEC or -e, --route and --json."""

    @main.command()
    @click.argument("path", metavar="[SPEC]", type=PATH, required=False)
    @text_option
    @click.option("--route", type=ROUTE, help="Overrides ROUTE.")
    @json_option
    @wraps(function)
    def command(path: Path | None, text: str | None, as_json: bool, **options: Any) -> None:
        if path is not None and text is not None:
            raise click.UsageError("Give a SPEC file or -e TEXT, not both.")
        optional = function.__name__ == "run" or (function.__name__ == "check" and options["data"])
        if path is None and text is None and not optional:
            raise click.UsageError("Give a SPEC file, or the text with -e.")
        try:
            function(text if path is None else path, as_json, **options)
        except MflError as error:
            refused(error, as_json)

    return command


def check_scheduler(options: Mapping[str, Any]) -> None:
    if options["scheduler"] is not None and (options["workers"] or not options["scheduler"]):
        raise click.UsageError("--scheduler takes an address, and the cluster then sets the number of workers.")


def refused(error: MflError, as_json: bool) -> NoReturn:
    report_all(error.diagnostics)
    if as_json:
        click.echo(to_json({"ok": False, "diagnostics": diagnostics_json(error.diagnostics)}), nl=False)
    sys.exit(1)


def report_all(diagnostics: Iterable[Diagnostic]) -> None:
    for diagnostic in diagnostics:
        click.echo(str(diagnostic), err=True)
