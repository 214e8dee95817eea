"""Tables for the terminal. Nothing is read as markup, so a user's text stays text."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from mflc.compiler.outputs import of_output
from mflc.results.fits import SHOWN, Fit, Run
from mflc.results.wording import readings, sentence
from mflc.runtime.soundness import is_sound


def console(stderr: bool = False) -> Console:
    terminal = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not terminal.is_terminal:
        terminal.width = 200
    return terminal


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[int]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 1))
    for index, header in enumerate(headers):
        table.add_column(
            header, justify="right" if index in numeric else "left", no_wrap=index in numeric, overflow="fold"
        )
    for row in rows:
        table.add_row(*row)
    return table


def show_fit(fit: Fit, title: str = "") -> None:
    terminal = console()
    terminal.print(title + fit.summary, style="bold")
    terminal.print(
        f"{fit.n_subjects} subjects, {fit.n_observations} observations, {fit.n_estimated} estimated parameters"
    )
    if fit.parameters:
        notes = readings(fit)
        uncertainty = fit.uncertainty if fit.has_evidence and not fit.evaluated else None
        errors, shrunk = uncertainty.relative_errors() if uncertainty else {}, fit.shrinkage if fit.has_evidence else {}
        rows = (
            (name, f"{value:.4g}", _percent(errors.get(name), 1), _percent(shrunk.get(name), 0), notes[name])
            for name, value in fit.parameters.items()
        )
        terminal.print()
        terminal.print(_table(("Parameter", "Value", "RSE", "Shrinkage", ""), rows, numeric=[1, 2, 3]), "")
        remarks = [
            f"Epsilon shrinkage {share}{f' for DVID {dvid}' * bool(fit.model.other_errors)}."
            for dvid in fit.model.errors
            if (share := _percent(shrunk.get(of_output("EPSILON", dvid)), 0))
        ]
        if uncertainty and (shortfall := uncertainty.shortfall):
            remarks.append(sentence(shortfall))
        elif uncertainty and uncertainty.names:
            kind = "Sandwich" if uncertainty.method == "sandwich" else "Inverse-Hessian"
            remarks.append(f"{kind} standard errors, condition number {uncertainty.condition_number():.4g}.")
        terminal.print(" ".join(remarks))


def show_table(title: str, table: pd.DataFrame, form: str = ".4g") -> None:
    numeric = [k for k, kind in enumerate(table.dtypes) if kind.kind in "if"]
    rows = ([format(x, form) if isinstance(x, float) else str(x) for x in row] for row in table.itertuples(index=False))
    console().print(title, style="bold")
    console().print(_table(list(table.columns), rows, numeric))


def show_rows(title: str, rows: Sequence[Mapping[str, Any]], columns: Mapping[str, tuple[str, str]]) -> None:
    """`columns` gives each key's heading and format."""

    def cell(value: object, form: str) -> str:
        return "yes" * value if isinstance(value, bool) else "" if value is None else format(value, form)

    cells = ([cell(row[key], form) for key, (_, form) in columns.items()] for row in rows)
    numeric = [k for k, (_, form) in enumerate(columns.values()) if form]
    console().print(title, style="bold")
    console().print(_table([heading for heading, _ in columns.values()], cells, numeric), "")


def _percent(share: float | None, digits: int) -> str:
    return f"{share:z.{digits}%}" if share is not None and math.isfinite(share) else ""


def show_run(run: Run) -> None:
    def cell(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    steps = (
        (d.step + f" ({d.path})" * bool(d.path), f"{d.fit.bic:.2f}", f"{d.action}: {d.reason}") for d in run.decisions
    )
    console().print(_table(("Step", "BIC", "Decision"), steps, numeric=[1]), "")
    # Models that differ in more than their structure take a long line each.
    plain = len({fit.structure for fit in run.ranking}) == len(run.ranking)
    shown = [fit for k, fit in enumerate(run.ranking) if k < (SHOWN if plain else 8) or fit is run.start]
    rows = (
        (
            cell(row["rank"], "d"),
            row["model" if plain else "description"] + " (start)" * (fit is run.start),
            *(cell(row[key], ".2f") for key in ("ofv", "bic", "dbic")),
            cell(row["weight"], ".0%"),
            cell(row["n_estimated"], "d"),
            row["status"] + (f": {fit.failure}" if fit.failure else "" if is_sound(fit.estimate) else ", unsound"),
        )
        for fit, row in zip(shown, run.rows(shown), strict=True)
    )
    headers = ("#", "Model", "OFV", "BIC", "dBIC", "Weight", "Params", "Status")
    table = _table(headers, rows, numeric=[0, 2, 3, 4, 5, 6])
    table.rows[0].style = "bold"
    console().print(table, "")
    if len(shown) < len(run.ranking):
        console().print(f"{len(run.ranking)} models were fitted; --out or --json lists them all.\n")
    if any(decision.step == "JOINT" for decision in run.decisions):
        front = (
            (str(f.n_estimated), f"{f.ofv:.2f}", f"{f.bic:.2f}", f.description + " (chosen)" * (f is run.final))
            for f in run.front
        )
        console().print(_table(("Params", "OFV", "BIC", "The best fit for its size"), front, numeric=[0, 1, 2]), "")
    console().print(f"{run.certainty}\n")
    show_fit(run.final, "Best model: ")
