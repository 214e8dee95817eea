"""A report: its sections in order, as one page and as files."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TypeAlias

import jinja2
import numpy as np
import pandas as pd

from mflc.compiler.kernels.native import cached_text
from mflc.folders.files import store
from mflc.grammar.diagnostic import Diagnostic, MflError
from mflc.inputs.arguments import names_in
from mflc.reporting import (
    answer,
    design,
    etas,
    goodness,
    identifiability,
    individuals,
    predictive,
    record,
    resamples,
    searching,
)
from mflc.reporting.parts import FORMS, Block, Plot, Section, Table, Text
from mflc.reporting.source import Source
from mflc.results.tables import table_csv

Part: TypeAlias = Callable[[Source], Iterator[Block]]

# These need no estimates, so a failed fit has them too.
_ANY_FIT = {answer.answer, answer.diagram, searching.candidates, record.warnings, record.data, record.reproduction}
_WARNINGS = "warnings", "Warnings"
# Each section's name and title, and its parts by what they are called if they fail.
_OUTLINE: dict[tuple[str, str], dict[str, Part]] = {
    ("answer", "The answer"): {
        "The summary": answer.answer,
        "The diagram": answer.diagram,
        "The formulas": answer.formulas,
        "The parameter table": answer.parameters,
    },
    ("search", "The search"): {
        "The search tree": searching.trees,
        "The decisions": searching.decisions,
        "The front": searching.front,
    },
    ("candidates", "Candidates"): {"The candidates": searching.candidates},
    ("certainty", "How sure is the choice?"): {
        "The BIC weights": resamples.weights,
        "The selection frequencies": resamples.stability,
    },
    ("fit", "Goodness of fit"): {"The predictions": goodness.predictions, "The residuals": goodness.residuals},
    ("individuals", "Individual fits"): {"The individual fits": individuals.curves},
    ("etas", "Random effects"): {
        "The etas' distributions": etas.distributions,
        "The pairs of etas": etas.pairs,
        "The etas against covariates": etas.covariates,
    },
    ("vpc", "Predictive checks"): {
        "The VPC": predictive.checks,
        "The stratified VPC": predictive.strata,
        "The numerical predictive check": predictive.numerical,
    },
    ("precision", "Precision"): {
        "The correlations": answer.correlations,
        "The bootstrap": resamples.bootstrap,
        "The case deletions": resamples.influence,
        "The profile likelihoods": identifiability.profiles,
    },
    ("design", "A further study"): {"The design": design.design},
    _WARNINGS: {
        "The warnings": record.warnings,
        "The rules of thumb": record.cautions,
        "The verdict of the VPC": predictive.misfit,
        "The check for missed covariates": etas.missed,
        "The warnings of resampling": resamples.warnings,
        "The warnings of identifiability": identifiability.warnings,
    },
    ("reproduce", "Reproducing it"): {"The account of the data": record.data, "The inputs": record.reproduction},
}


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    title: str
    sections: tuple[Section, ...]
    warnings: tuple[Diagnostic, ...]  # one for each part that could not be made

    @classmethod
    def of(cls, source: Source) -> "Report":
        """A part that fails keeps what it had made, and says why it stopped."""
        title, faults = source.title, list[Diagnostic]()
        made: dict[tuple[str, str], dict[Block, str]] = {section: {} for section in _OUTLINE}
        for section, parts in _OUTLINE.items():
            blocks = made[section]
            for what, part in parts.items():
                try:
                    with np.errstate(all="ignore"):
                        for block in part(source) if source.fit.has_evidence or part in _ANY_FIT else ():
                            blocks |= _rendered(block)
                except Exception as error:
                    faults.append(failure(what, error))
                    blocks |= _rendered(Text(f"{faults[-1].message}.", "failure"))
        made[_WARNINGS] |= _rendered(*(Text(f"{d.message}.", "warning", d.code) for d in faults))
        made[_WARNINGS] = made[_WARNINGS] or _rendered(Text("There are none."))
        return cls(title, tuple(Section(*names, blocks) for names, blocks in made.items() if blocks), tuple(faults))

    @property
    def plots(self) -> dict[str, Plot]:
        return {b.name: b for section in self.sections for b in section.blocks if isinstance(b, Plot)}

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """Whole, also where the page shows a sample or only a plot."""
        return {b.name: b.frame for section in self.sections for b in section.blocks if isinstance(b, Table)}

    @cached_property
    def html(self) -> str:
        cautions = sum(
            isinstance(b, Text) and b.kind == "warning" and bool(b.title) for s in self.sections for b in s.blocks
        )
        return (
            _templates()
            .get_template("page.html")
            .render(report=self, library=_library(), cautions=cautions, version=version("mflc"))
        )

    def save(self, path: str | os.PathLike[str]) -> Path:
        """The page. A file that is there is never replaced."""
        store({Path(path).name: self.html}, Path(path).parent)
        return Path(path)

    def save_files(self, folder: str | os.PathLike[str], forms: str | Sequence[str] = ("svg",)) -> list[Path]:
        """Each table as CSV, and each plot in these of svg, png, pdf and json. No file is replaced."""
        if unknown := set(forms := names_in(forms)) - set(FORMS):
            raise ValueError(f"plots are written as {', '.join(FORMS)}, not {min(unknown)}")
        files: dict[str, str | bytes] = {f"{name}.csv": table_csv(table) for name, table in self.tables.items()}
        for name, plot in self.plots.items():
            files |= {f"{name}.{form}": plot.render(form) for form in forms if plot.spec or form != "json"}
        store(files, folder)
        return [Path(folder, name) for name in files]

    def __repr__(self) -> str:
        return f"<Report on {self.title}: {len(self.plots)} plots, {len(self.tables)} tables>"


def failure(what: str, error: Exception) -> Diagnostic:
    cause = error.diagnostics[0].message if isinstance(error, MflError) else f"{type(error).__name__}: {error}"
    return Diagnostic("report", f"{what} could not be made: {cause}", severity="warning")


def _rendered(*blocks: Block) -> dict[Block, str]:
    return {block: _templates().get_template("block.html").render(b=block) for block in blocks}


def prepare() -> None:
    """Builds ahead of time what every page needs."""
    _library()
    _templates().get_template("page.html")


def _library() -> str:
    def bundle() -> str:
        import vl_convert

        return vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;")

    return cached_text(f"vega {version('vl-convert-python')}", bundle)


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters["kind"] = lambda block: type(block).__name__
    return environment
