"""The command `identify`."""

from typing import Any

import click

from mflc.api import identification as identifying
from mflc.api.identification import FEWEST, GENERATIONS, MOST, PARTICLES
from mflc.api.loading import Spec
from mflc.commands.analyses import _options, _perform, _show
from mflc.commands.shared import seed_option, spec_command
from mflc.grammar.diagnostic import count


@spec_command
@_options(
    click.option("--level", type=float, help="Of the intervals. Default: 0.95."),
    click.option("--particles", type=click.IntRange(FEWEST, MOST), metavar="N", help=f"Default: {PARTICLES}."),
    click.option("--generations", type=click.IntRange(1, MOST), metavar="N", help=f"At most. Default: {GENERATIONS}."),
    seed_option,
)
def identify(spec: Spec, as_json: bool, **options: Any) -> None:
    """Say which parameters of a run folder's model, or a spec's, the data cannot determine, and which combinations."""
    if result := _perform(identifying.identify, spec, as_json, options):
        tables, swarm, level = result.rows(), result.convergence, result.options["level"]
        if tables["generations"]:
            columns = {"generation": ("Generation", "d"), "best": ("Best OFV", ".2f")}
            columns |= {"median_gap": ("Median gap", ".2f"), "spread": ("Spread", ".2f")}
            title = f"{swarm['agreeing']} of {count(swarm['particles'], 'particle')} ended at the best OFV"
            _show(f"{title}, {swarm['ofv']:.2f}", tables["generations"], columns)
        columns = {"parameter": ("Parameter", ""), "estimate": ("Estimate", ".4g")}
        columns |= {"lower": (f"{50 * (1 - level):.4g}%", ".4g"), "upper": (f"{50 * (1 + level):.4g}%", ".4g")}
        _show(f"{result.fit.description}\nProfile likelihoods", tables["parameters"], columns | {"status": ("", "")})
        click.echo(result.verdict)
