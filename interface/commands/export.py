"""The commands that write one candidate in other forms: show, compile and export."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import mflc
from mflc.commands.shared import PATH, data_option, print_diagnostics, spec_command
from mflc.folders.files import store
from mflc.inputs.defaults import TARGETS
from mflc.inputs.loading import Spec
from mflc.results.tables import to_json

if TYPE_CHECKING:
    from mflc.results.descriptions import Description, Written

_out = click.option("--out", type=PATH, metavar="DIR", required=True, help="The folder. No file in it is replaced.")


def _command(function: Callable[..., tuple[Description | Written, str]]) -> click.Command:
    """The function gives its result, and what to print without --json."""

    @spec_command
    @click.option("--candidate", metavar="C", help="Its number in mflc expand, or its structure. Default: the base.")
    @wraps(function)
    def command(spec: Spec, as_json: bool, **options: Any) -> None:
        result, printed = function(spec, **options)
        print_diagnostics(result.warnings)
        if result.choice:
            click.echo(result.choice + " --candidate picks another." * result.choice.startswith("The base"), err=True)
        click.echo((to_json(result.to_dict()) if as_json else printed).rstrip("\n"))

    return command


def _listed(written: Written) -> tuple[Written, str]:
    return written, "\n".join(str((written.folder or Path()) / name) for name in written.files)


@_command
@click.option("--format", "form", type=click.Choice(("text", "latex", "svg"), case_sensitive=False), default="text")
@click.option("--out", type=PATH, metavar="DIR", help="Also write model.txt, model.tex and model.svg here.")
def show(spec: Spec, form: str, out: Path | None, **options: Any) -> tuple[Description, str]:
    """Print one model's equations and parameters, or its diagram."""
    shown = mflc.show(spec, **options)
    if out:
        store({"model.txt": f"{shown}\n", "model.tex": shown.latex, "model.svg": shown.svg}, out)
    return shown, str(shown) if form == "text" else getattr(shown, form)


@_command
@_out
def compile(spec: Spec, **options: Any) -> tuple[Written, str]:
    """Write a candidate as C and as CasADi functions. --candidate all writes each."""
    return _listed(mflc.compile_code(spec, **options))


@_command
@click.option("--to", type=click.Choice(TARGETS, case_sensitive=False), required=True)
@data_option
@_out
def export(spec: Spec, **options: Any) -> tuple[Written, str]:
    """Write a model and its dataset for another tool."""
    return _listed(mflc.export(spec, **options))
