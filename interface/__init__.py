"""A compiler and runtime for the Model Feature Language. A spec is MFL text or a `pathlib.Path`."""

from importlib import import_module
from typing import TYPE_CHECKING

from mflc.api.specs import check, compile, expand, fmt, fmt_file, init, parse, write
from mflc.compiler.model import Model, Structure
from mflc.compiler.space import Space
from mflc.grammar.diagnostic import Diagnostic, MflError
from mflc.grammar.tree import Tree
from mflc.results.expansion import Expansion
from mflc.results.findings import Findings

# These need numerical libraries, so each is imported at its first use.
if TYPE_CHECKING:
    from mflc.api.design import design
    from mflc.api.export import compile_code, equations, export, functions, show
    from mflc.api.fitting import fit, load, predict, run
    from mflc.api.identification import identify
    from mflc.api.outside import Estimates, population_parameters, search
    from mflc.api.report import report
    from mflc.api.resampling import bootstrap, influence, stability
    from mflc.api.simulation import simulate
    from mflc.results.design import Design
    from mflc.results.fits import Fit, Run
    from mflc.results.identification import Identification
    from mflc.results.resampling import Bootstrap, Influence, Stability
    from mflc.results.simulation import Simulation
    from mflc.runtime.search import Progress
else:
    _LATE = {
        "api.design": ["design"],
        "api.export": ["compile_code", "equations", "export", "functions", "show"],
        "api.fitting": ["fit", "load", "predict", "run"],
        "api.identification": ["identify"],
        "api.outside": ["Estimates", "population_parameters", "search"],
        "api.report": ["report"],
        "api.resampling": ["bootstrap", "influence", "stability"],
        "api.simulation": ["simulate"],
        "results.design": ["Design"],
        "results.fits": ["Fit", "Run"],
        "results.identification": ["Identification"],
        "results.resampling": ["Bootstrap", "Influence", "Stability"],
        "results.simulation": ["Simulation"],
        "runtime.search": ["Progress"],
    }

    def __getattr__(name: str) -> object:
        for module, names in _LATE.items():
            if name in names:
                return getattr(import_module(f"mflc.{module}"), name)
        raise AttributeError(f"module 'mflc' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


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
