"""The commands that resample subjects: bootstrap, influence and stability."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import click

from mflc.api import resampling
from mflc.api.loading import Spec
from mflc.commands.shared import PATH, check_scheduler, data_option, seed_option, spec_command, workers_option
from mflc.results.resampling import Resampled
from mflc.results.tables import to_json

R = TypeVar("R", bound=Resampled)
_SHOWN = 10


def _options(*decorators: Callable[[Any], Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    shared = (
        click.option("--out", type=PATH, metavar="DIR", help="With a spec: its run folder. Repeating resumes."),
        workers_option,
        click.option("--scheduler", metavar="ADDRESS", help="Fit on the workers of this Dask scheduler."),
    )

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        for decorator in reversed((data_option, *decorators, *shared)):
            function = decorator(function)
        return function

    return decorate


def _drawing(samples: int) -> tuple[Callable[[Any], Any], ...]:
    number = click.IntRange(1, resampling.MOST_SAMPLES)
    return (
        click.option("--samples", type=number, metavar="N", help=f"Default: {samples}. Raising it keeps those stored."),
        seed_option,
        click.option("--stratify", metavar="COLUMNS", help="Draw within their groups. With commas between them."),
    )


def _perform(function: Callable[..., R], spec: Spec, as_json: bool, options: Mapping[str, Any]) -> R | None:
    """The result, if it is still to be shown."""
    from mflc.commands.progress import TerminalProgress

    check_scheduler(options)
    with TerminalProgress() as progress:
        result = function(spec, progress=progress, **{name: x for name, x in options.items() if x is not None})
    progress.warn_all((*result.source.warnings, *result.warnings))
    if result.path:
        progress.note(f"Saved as {result.path}, with its tables as CSV. mflc report {result.path.parent} shows it.")
    if as_json:
        click.echo(to_json(result.to_dict()), nl=False)
    return None if as_json else result


def _show(title: str, rows: Sequence[Mapping[str, Any]], columns: Mapping[str, tuple[str, str]]) -> None:
    """`columns` gives each key's heading and format."""
    from mflc.commands.display import _table, console

    def cell(value: object, form: str) -> str:
        return "yes" * value if isinstance(value, bool) else "" if value is None else format(value, form)

    cells = ([cell(row[key], form) for key, (_, form) in columns.items()] for row in rows)
    numeric = [k for k, (_, form) in enumerate(columns.values()) if form]
    console().print(title, style="bold")
    console().print(_table([heading for heading, _ in columns.values()], cells, numeric), "")


@spec_command
@_options(
    *_drawing(resampling.SAMPLES),
    click.option("--level", type=float, help="Of the intervals. Default: 0.95."),
    click.option(
        "--restarts/--no-restarts", default=None, help="In each fit. Default: if the first samples need them."
    ),
)
def bootstrap(spec: Spec, as_json: bool, **options: Any) -> None:
    """Refit a run folder's model, or a spec's, to resampled subjects: intervals, bias and standard errors."""
    if result := _perform(resampling.bootstrap, spec, as_json, options):
        level = result.options["level"]
        columns = {"parameter": ("Parameter", ""), "estimate": ("Estimate", ".4g"), "median": ("Median", ".4g")}
        columns |= {"lower": (f"{50 * (1 - level):.4g}%", ".4g"), "upper": (f"{50 * (1 + level):.4g}%", ".4g")}
        columns |= {"se": ("SE", ".3g"), "rse": ("RSE", ".1%"), "bias": ("Bias", "+.2g"), "n": ("Samples", "d")}
        _show(f"{result.fit.description}\nBootstrap of {result.summary}", result.rows()["parameters"], columns)


@spec_command
@_options(click.option("--ids", metavar="LIST", help="Leave out only these in turn. With commas between them."))
def influence(spec: Spec, as_json: bool, **options: Any) -> None:
    """Refit a run folder's model, or a spec's, without each subject: who is influential, and who outlying."""
    if result := _perform(resampling.influence, spec, as_json, options):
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
@_options(*_drawing(resampling.SEARCHES))
def stability(spec: Spec, as_json: bool, **options: Any) -> None:
    """Repeat a run folder's search, or a spec's, on resampled subjects: how often each feature is chosen."""
    if result := _perform(resampling.stability, spec, as_json, options):
        tables, shares = result.rows(), {"chosen": ("In the winner", ""), "frequency": ("Chosen", ".0%")}
        features = [row for row in tables["features"] if row["count"] or row["chosen"]]
        columns = {"feature": ("Feature", ""), **shares, "bic_weight": ("BIC weight", ".0%")}
        _show(f"The search on {result.summary}", features, columns)
        models = [row for k, row in enumerate(tables["models"]) if k < _SHOWN // 2 or row["chosen"]]
        columns = {"description": ("Model", ""), **shares, "chosen": ("The winner", "")}
        _show(f"The commonest of {len(tables['models'])} models", models, columns)
