"""What the commands share: their usual options, their output, and faults without a traceback."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mflc.compiler.options import ALGORITHMS
from mflc.grammar.diagnostic import Diagnostic, MflError
from mflc.grammar.statements import ROUTES
from mflc.inputs.defaults import SEED
from mflc.results.tables import diagnostics_json, to_json

if TYPE_CHECKING:
    from mflc.commands.progress import TerminalProgress

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

PATH = click.Path(path_type=Path, readable=False)  # the API words what is wrong with a file, with exit status 1
ROUTE = click.Choice(ROUTES, case_sensitive=False)
text_option = click.option("-e", "text", metavar="TEXT", help="The spec itself, in place of a file.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
data_option = click.option("--data", type=PATH, metavar="FILE", help="The dataset. Overrides DATA.")
seed_option = click.option("--seed", type=click.IntRange(min=0), metavar="N", help=f"Default: {SEED}.")
workers_option = click.option("--workers", type=click.IntRange(min=1), metavar="N", help="Threads. Default: all cores.")
scheduler_option = click.option("--scheduler", metavar="ADDRESS", help="Use the workers of this Dask scheduler.")
level_option = click.option("--level", type=float, help="Of the intervals. Default: 0.95.")
algorithm_option = click.option(
    "--algorithm",
    type=click.Choice(ALGORITHMS["STRUCTURE"], case_sensitive=False),
    help="Overrides SEARCH(STRUCTURE, ...).",
)


class Command(click.Command):
    """A fault of the user's is printed, and gives the exit status 1."""

    def invoke(self, context: click.Context) -> None:
        scheduler = context.params.get("scheduler")
        if scheduler is not None and (context.params["workers"] or not scheduler):
            context.fail("--scheduler takes an address, and the cluster then sets the number of workers.")
        try:
            super().invoke(context)
        except MflError as error:
            print_diagnostics(error.diagnostics)
            if context.params.get("as_json"):
                print_json({"ok": False, "diagnostics": diagnostics_json(error.diagnostics)})
            sys.exit(1)


def spec_command(function: Callable[..., None]) -> click.Command:
    """A command that takes SPEC or -e, --route and --json."""

    @click.command(cls=Command)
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
        function(text if path is None else path, as_json, **options)

    return command


def together(*options: Decorator) -> Decorator:
    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def terminal_progress(doing: str = "Fitting") -> TerminalProgress:
    """Imported late, as it loads NumPy."""
    from mflc.commands.progress import TerminalProgress

    return TerminalProgress(doing)


def print_json(value: Mapping[str, Any]) -> None:
    click.echo(to_json(value), nl=False)


def print_diagnostics(diagnostics: Iterable[Diagnostic]) -> None:
    for diagnostic in diagnostics:
        click.echo(str(diagnostic), err=True)
