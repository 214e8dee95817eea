"""The command that evaluates and optimises a design."""

from typing import Any

import click

import mflc
from mflc.commands import shared
from mflc.commands.regimen import numbers_of, regimen_options
from mflc.commands.shared import PATH, print_json, spec_command, terminal_progress
from mflc.inputs.design_options import DRAWS, FREE, GENERATIONS, INTEGRATORS, LEVEL, OPTIMISERS
from mflc.inputs.loading import Spec

_SHOWN = 60


@spec_command
@shared.data_option
@click.option("--design", type=PATH, metavar="FILE", help="A dataset of doses and times. Default: the study's own.")
@regimen_options
@click.option("--times", callback=numbers_of, metavar="LIST", help="The regimen's samples, such as 0.5,1,2:24:2.")
@click.option("--subjects", type=int, metavar="N", help="In all.")
@click.option("--limit", type=float, help="A sample predicted below this gives no information. Default: BLQ's.")
@click.option("--optimise", "--optimize", metavar="WHAT", help=f"Any of {','.join(FREE)}.")
@click.option("--window", callback=numbers_of, metavar="FIRST,LAST", help="Of the times. Default: the design's span.")
@click.option("--gap", type=float, metavar="TIME", help="The least time between samples.")
@click.option("--allowed-times", callback=numbers_of, metavar="LIST", help="The times to choose from.")
@click.option("--dose-range", callback=numbers_of, metavar="LOW,HIGH", help="Of the doses.")
@click.option("--allowed-doses", callback=numbers_of, metavar="LIST", help="The doses to choose from.")
@click.option("--dose-column", metavar="COLUMN", help="Holds the dose. Default: AMT, or without a drug DOSE.")
@click.option("--fewest", type=int, metavar="N", help="Subjects in a group, and samples on a row. Default: 1.")
@click.option("--optimiser", type=click.Choice(OPTIMISERS, case_sensitive=False), help="Default: PSO.")
@click.option("--population", type=int, metavar="N", help="The optimiser's. Default: 40, GA 50, DE 80.")
@click.option("--generations", type=int, metavar="N", help=f"Default: {GENERATIONS}.")
@click.option("--integrator", type=click.Choice(INTEGRATORS), help="For counts. Default: by the etas.")
@click.option("--level", type=int, metavar="N", help=f"Of its grid in a search. Default: from {LEVEL}, as needed.")
@click.option("--draws", type=int, metavar="N", help=f"Simulated subjects, for counts. Default: {DRAWS}.")
@shared.seed_option
@click.option("--out", type=PATH, metavar="DIR", help="Keep the result here. Repeating the command resumes.")
@shared.workers_option
@shared.scheduler_option
def design(spec: Spec, as_json: bool, **options: Any) -> None:
    """Predict a design's standard errors, or find D-efficient times, doses and allocation."""
    with terminal_progress("Searching") as progress:
        result = mflc.design(spec, progress=progress, **options)
    progress.warn_all(result.warnings)
    if result.path:
        progress.note(f"Saved as {result.path}")
    if as_json:
        print_json(result.to_dict())
    else:
        _show(result)


def _show(result: "mflc.Design") -> None:
    from mflc.commands.display import show_table

    def spelt(values: Any, form: str) -> list[str]:
        return ["" if value != value else format(value, form) for value in values]

    table = result.table
    shown = table[["parameter", "value"]].assign(SE=spelt(table["se"], ".4g"), RSE=spelt(table["rse"], ".1%"))
    if result.given:
        shown["given RSE"] = spelt(result.given.table["rse"], ".1%")
    show_table(result.summary, shown.assign(note=table["note"]) if table["note"].any() else shown)
    if result.given or len(result.schedule) <= _SHOWN:
        show_table("Schedule", result.schedule, ".6g")
