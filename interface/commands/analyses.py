"""The commands that refit a result: bootstrap, influence, stability and identify."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

import mflc
from mflc.commands import shared
from mflc.commands.shared import PATH, Decorator, print_json, spec_command, terminal_progress, together
from mflc.grammar.diagnostic import count
from mflc.inputs.defaults import FEWEST, GENERATIONS, MOST, MOST_SAMPLES, PARTICLES, SAMPLES, SEARCHES
from mflc.inputs.loading import Spec

if TYPE_CHECKING:
    from mflc.results.resampling import Resampled

R = TypeVar("R", bound="Resampled")
_SHOWN = 10


def _options(*own: Decorator) -> Decorator:
    out = click.option("--out", type=PATH, metavar="DIR", help="With a spec: its run folder. Repeating resumes.")
    return together(shared.data_option, *own, out, shared.workers_option, shared.scheduler_option)


def _drawing(samples: int) -> tuple[Decorator, ...]:
    number = click.IntRange(1, MOST_SAMPLES)
    return (
        click.option("--samples", type=number, metavar="N", help=f"Default: {samples}. Raising it keeps those stored."),
        shared.seed_option,
        click.option("--stratify", metavar="COLUMNS", help="Draw within their groups. With commas between them."),
    )


def _perform(function: Callable[..., R], spec: Spec, as_json: bool, options: Mapping[str, Any]) -> R | None:
    """The result, if it is still to be shown."""
    with terminal_progress() as progress:
        result = function(spec, progress=progress, **options)
    progress.warn_all((*result.source.warnings, *result.warnings))
    if result.path:
        progress.note(f"Saved as {result.path}, with its tables as CSV. mflc report {result.path.parent} shows it.")
    if as_json:
        print_json(result.to_dict())
    return None if as_json else result


def _show(title: str, rows: Sequence[Mapping[str, Any]], columns: Mapping[str, tuple[str, str]]) -> None:
    from mflc.commands.display import show_rows

    show_rows(title, rows, columns)


def _interval(level: float) -> dict[str, tuple[str, str]]:
    return {"lower": (f"{50 * (1 - level):.4g}%", ".4g"), "upper": (f"{50 * (1 + level):.4g}%", ".4g")}


@spec_command
@_options(
    *_drawing(SAMPLES),
    shared.level_option,
    click.option(
        "--restarts/--no-restarts", default=None, help="In each fit. Default: if the first samples need them."
    ),
)
def bootstrap(spec: Spec, as_json: bool, **options: Any) -> None:
    """Refit a run folder's model, or a spec's, to resampled subjects: intervals, bias and standard errors."""
    if result := _perform(mflc.bootstrap, spec, as_json, options):
        columns = {"parameter": ("Parameter", ""), "estimate": ("Estimate", ".4g"), "median": ("Median", ".4g")}
        columns |= _interval(result.options["level"])
        columns |= {"se": ("SE", ".3g"), "rse": ("RSE", ".1%"), "bias": ("Bias", "+.2g"), "n": ("Samples", "d")}
        _show(f"{result.fit.description}\nBootstrap of {result.summary}", result.rows()["parameters"], columns)


@spec_command
@_options(click.option("--ids", metavar="LIST", help="Leave out only these in turn. With commas between them."))
def influence(spec: Spec, as_json: bool, **options: Any) -> None:
    """Refit a run folder's model, or a spec's, without each subject: who is influential, and who outlying."""
    if result := _perform(mflc.influence, spec, as_json, options):
        every = result.rows()["subjects"]
        rows = [row for k, row in enumerate(every) if k < _SHOWN or row["influential"] or row["outlying"]]
        columns = {"ID": ("ID", ""), "dofv": ("dOFV", "z.2f"), "cook": ("Cook", ".2f")}
        columns |= {"covariance_ratio": ("Cov. ratio", ".2f"), "parameter": ("Moves most", ""), "shift": ("By", "+.1%")}
        columns |= {"rms_cwres": ("RMS CWRES", ".2f"), "p": ("p", ".2g")}
        _show(f"{result.fit.description}\n{result.summary}", rows, columns)
        for word, ids in (("Influential", result.influential), ("Outlying", result.outlying)):
            click.echo(f"{word}: {'ID ' + ', '.join(ids) if ids else 'none'}")
        if len(rows) < len(every):
            click.echo("The other subjects have less influence; a run folder or --json lists them all.")


@spec_command
@_options(*_drawing(SEARCHES))
def stability(spec: Spec, as_json: bool, **options: Any) -> None:
    """Repeat a run folder's search, or a spec's, on resampled subjects: how often each feature is chosen."""
    if result := _perform(mflc.stability, spec, as_json, options):
        tables, shares = result.rows(), {"chosen": ("In the winner", ""), "frequency": ("Chosen", ".0%")}
        features = [row for row in tables["features"] if row["count"] or row["chosen"]]
        columns = {"feature": ("Feature", ""), **shares, "bic_weight": ("BIC weight", ".0%")}
        _show(f"The search on {result.summary}", features, columns)
        models = [row for k, row in enumerate(tables["models"]) if k < _SHOWN // 2 or row["chosen"]]
        columns = {"description": ("Model", ""), **shares, "chosen": ("The winner", "")}
        _show(f"The commonest of {len(tables['models'])} models", models, columns)


@spec_command
@_options(
    shared.level_option,
    click.option("--particles", type=click.IntRange(FEWEST, MOST), metavar="N", help=f"Default: {PARTICLES}."),
    click.option("--generations", type=click.IntRange(1, MOST), metavar="N", help=f"At most. Default: {GENERATIONS}."),
    shared.seed_option,
)
def identify(spec: Spec, as_json: bool, **options: Any) -> None:
    """Say which parameters of a run folder's model, or a spec's, the data cannot determine, and which combinations."""
    if result := _perform(mflc.identify, spec, as_json, options):
        tables, swarm = result.rows(), result.convergence
        if tables["generations"]:
            columns = {"generation": ("Generation", "d"), "best": ("Best OFV", ".2f")}
            columns |= {"median_gap": ("Median gap", ".2f"), "spread": ("Spread", ".2f")}
            title = f"{swarm['agreeing']} of {count(swarm['particles'], 'particle')} ended at the best OFV"
            _show(f"{title}, {swarm['ofv']:.2f}", tables["generations"], columns)
        columns = {"parameter": ("Parameter", ""), "estimate": ("Estimate", ".4g")}
        columns |= _interval(result.options["level"])
        _show(f"{result.fit.description}\nProfile likelihoods", tables["parameters"], columns | {"status": ("", "")})
        click.echo(result.verdict)
