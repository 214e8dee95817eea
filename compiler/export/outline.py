"""A model's formulas without a dataset. What only the data could settle is left as a symbol."""

from collections.abc import Mapping
from dataclasses import dataclass

from mflc.compiler.covariates import CATEGORICAL, Covariate, level_label, stem_of
from mflc.compiler.export.rewriting import compares_text, rewrite, rewrite_statistics, without_ones
from mflc.compiler.model import Model
from mflc.compiler.statistics import Statistics, covariate_effects, error_cuts, eta_names, statistics_of
from mflc.compiler.system import System, system_of
from mflc.grammar.formula import Formula, Name, Number

ANY_LEVEL = "level"
_PLACEHOLDER = 1.234567e200  # stands for a centre while the formulas are built


@dataclass(frozen=True)
class Outline:
    model: Model
    system: System
    statistics: Statistics
    unknown_centres: tuple[str, ...]  # columns whose reference is the symbol median(column)
    categories: tuple[str, ...]  # columns whose levels only the data can list

    @property
    def etas(self) -> tuple[str, ...]:
        return eta_names(self.model)

    @property
    def covariates(self) -> tuple[str, ...]:
        """All that the data supply: columns, unknown centres, and comparisons of a column with text."""
        return tuple(sorted(self.statistics.supplied(self.model, self.system)))


def outline_of(model: Model) -> Outline:
    stated, effects = dict(model.references), covariate_effects(model)
    categories = sorted({e.covariate for e in effects if e.form in CATEGORICAL})
    centred = {e.covariate for e in effects}.union(error_cuts(model).values()) - set(categories)
    placeholders = {name: _PLACEHOLDER * k for k, name in enumerate(sorted(centred - stated.keys()), 1)}
    covariates = {name: Covariate((stated | placeholders)[name]) for name in centred}
    covariates |= {name: Covariate("", levels=_named_levels(model, name)) for name in categories}
    centres: Mapping[Formula, Formula] = {Number(x): Name(f"median({name})") for name, x in placeholders.items()}

    def rule(node: Formula) -> Formula:
        return Name(f"[{node}]") if compares_text(node) else without_ones(centres.get(node, node))

    statistics = statistics_of(model, covariates)
    system = system_of(model).rewritten(lambda formula: rewrite(formula, rule))
    return Outline(model, system, rewrite_statistics(statistics, rule), tuple(placeholders), tuple(categories))


def _named_levels(model: Model, column: str) -> tuple[str, ...]:
    """The levels that INIT and FIX name, or one that stands for any."""
    stems = [f"{stem_of(e)}_" for e in covariate_effects(model) if e.covariate == column]
    labels = {s.name.removeprefix(stem) for s in model.settings for stem in stems if s.name.startswith(stem)}
    reference = dict(model.references).get(column, "")
    return tuple(sorted(labels - {level_label(reference)})) or (ANY_LEVEL,)
