"""A compiler and runtime for the Model Feature Language. A spec is MFL text or a `pathlib.Path`."""

from typing import TYPE_CHECKING

from mflc.api.design import design
from mflc.api.export import compile_code, equations, export, functions, show
from mflc.api.fitting import fit, load, predict, run
from mflc.api.identification import identify
from mflc.api.outside import Estimates, population_parameters, search
from mflc.api.report import report
from mflc.api.resampling import bootstrap, influence, stability
from mflc.api.simulation import simulate
from mflc.api.specs import check, compile, expand, fmt, fmt_file, init, parse, write
from mflc.compiler.model import Model, Structure
from mflc.compiler.space import Space
from mflc.grammar.diagnostic import Diagnostic, MflError
from mflc.grammar.tree import Tree
from mflc.results.design import Design
from mflc.results.expansion import Expansion
from mflc.results.findings import Findings
from mflc.results.fits import Fit, Run
from mflc.results.identification import Identification
from mflc.results.resampling import Bootstrap, Influence, Stability
from mflc.results.simulation import Simulation

if TYPE_CHECKING:
    from mflc.runtime.search import Progress
else:

    def __getattr__(name: str) -> type:
        """Progress is imported when asked for, as that loads NumPy."""
        if name != "Progress":
            raise AttributeError(f"module 'mflc' has no attribute {name!r}")
        from mflc.runtime.search import Progress

        return Progress


__all__ = [
    "Bootstrap",
    "Design",
    "Diagnostic",
    "Estimates",
    "Expansion",
    "Findings",
    "Fit",
    "Identification",
    "Influence",
    "MflError",
    "Model",
    "Progress",
    "Run",
    "Simulation",
    "Space",
    "Stability",
    "Structure",
    "Tree",
    "bootstrap",
    "check",
    "compile",
    "compile_code",
    "design",
    "equations",
    "expand",
    "export",
    "fit",
    "fmt",
    "fmt_file",
    "functions",
    "identify",
    "influence",
    "init",
    "load",
    "parse",
    "population_parameters",
    "predict",
    "report",
    "run",
    "search",
    "show",
    "simulate",
    "stability",
    "write",
]
