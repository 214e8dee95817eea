"""The search space of a spec: its features, its candidates, and the model of each."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path

from mflc.compiler.candidates import (
    MAX_COMBINATIONS,
    PERIPHERALS,
    Grid,
    Option,
    Plan,
    drug_options,
    incompatibility,
    option_of,
    options_of,
    start_structure,
    structure_of,
)
from mflc.compiler.choices import Choices
from mflc.compiler.counting import Count, count_steps
from mflc.compiler.effects import with_effects
from mflc.compiler.errors import error_features, inherited
from mflc.compiler.extensions import (
    extension_features,
    extension_grid,
    extension_objection,
    extension_of,
    extension_options,
)
from mflc.compiler.features import Exclusion, Feature
from mflc.compiler.forms import form_objection, settings_with_forms, with_forms
from mflc.compiler.model import Form, Model, Route, Structure
from mflc.compiler.options import Options
from mflc.compiler.statistics import declared_in, has_parameter, statistics_of, variance_names
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic
from mflc.grammar.statements import ERROR_EXTRAS, FAMILIES, STEPS, STRUCTURAL, Clause


@dataclass(frozen=True)
class Space:
    features: tuple[Feature, ...]
    exclusions: tuple[Exclusion, ...]
    route: Route | None
    iiv_strategy: str
    own_iiv: bool  # forced IIV statements replace the start model's random effects
    transforms: tuple[tuple[str, str], ...]
    shared: Model  # what every candidate has; its route and structure stand for nothing
    data: Path | None
    clauses: tuple[Clause, ...] = field(compare=False, repr=False)
    forms: tuple[Form, ...] = ()  # the user's own features that a statement names
    start: Structure | None = None  # in place of the route's start structure
    origin: Model | None = None  # the user's own start model
    searches: tuple[tuple[str, Options], ...] = ()
    strategy: tuple[str, ...] = ()  # the steps in their order; none is mflc's own strategy
    warnings: tuple[Diagnostic, ...] = field(default=(), compare=False, repr=False)

    @cached_property
    def plan(self) -> Plan:
        """The base, the layers and the exclusions of the structural search. Builds no model.

        The layers of extensions are shown on the base. A search builds them on the winner of the layers before.
        """
        return self.drug_plan.followed_by(self.extension_plan(self.structures[0]))

    @cached_property
    def drug_plan(self) -> Plan:
        """The search among the drug's own structures, each with the base's extension."""
        return self._grid.plan(self.algorithm)

    def extension_plan(self, structure: Structure) -> Plan:
        """The search among responses, metabolites and binding models, on one of `drug_plan`'s structures."""
        return extension_grid(self._extensions, structure, self.objection).plan(self.algorithm)

    @cached_property
    def structures(self) -> tuple[Structure, ...]:
        """Every structure of the plan, the base first."""
        drugs = list(self._grid.valid.values())
        extended = extension_grid(self._extensions, drugs[0], self.objection).valid.values()
        return tuple(dict.fromkeys((*drugs, *extended)))

    def error_features(self, dvid: int) -> list[Feature]:
        return error_features(self.features, self.clauses, dvid)

    def __len__(self) -> int:
        return len(self.structures)

    def __bool__(self) -> bool:
        return True  # without asking for a route, as __len__ would

    def __iter__(self) -> Iterator[Model]:
        return map(self.model, self.structures)

    def model(self, structure: Structure | None = None) -> Model:
        """The candidate with this structure; by default the base."""
        structure = structure or self.structures[0]
        model = self.finished(self._with_effects(structure, searched=len(self._grid.valid) > 1))
        return self.allowed(model) or model

    def finished(self, model: Model) -> Model:
        """With the forms that the model names, and the INIT and FIX values of the parameters that it has."""
        lent = {setting.name: setting for setting in self.origin.settings} if self.origin else {}
        if (stated := tuple((lent | {s.name: s for s in self.shared.settings}).values())) or model.settings:
            model = replace(model, settings=stated)
        if self.forms:
            model = with_forms(model, self.forms)
            model = replace(model, settings=settings_with_forms(model))
        if not model.settings:
            return model
        declared = (
            *statistics_of(model, {}).thetas,
            *variance_names(model),
            *(t.name for t in declared_in(model).thetas),
        )
        settings = (s for s in model.settings if s.name in declared or has_parameter(model, s.name))
        return replace(model, settings=tuple(settings))

    def options(self, step: str) -> Options:
        return dict(self.searches)[step]

    @property
    def algorithm(self) -> str:
        return self.options("STRUCTURE").algorithm

    def excludes(self, model: Model) -> str | None:
        """The EXCLUDE statement that rules the model out, if one does."""
        return self._broken_rule(model.structure, effects_of(model)) if self.exclusions else None

    def allowed(self, model: Model, moves: int = 2) -> Model | None:
        """The model; or if it is excluded, one of its structure that is not, a few open choices away."""
        if not (rule := self.excludes(model)):
            return model
        others = (m for m in self._unrestricted.variations(model) if self.excludes(m) != rule) if moves else ()
        return next(filter(None, (self.allowed(other, moves - 1) for other in others)), None)

    @cached_property
    def _unrestricted(self) -> Choices:
        return Choices(replace(self, exclusions=()))

    def starting_from(self, origin: Model) -> "Space":
        """The space in which what the text does not say is as in this model."""
        errors = {
            dvid: inherited(own, self.error_features(dvid), origin.errors.get(dvid, own))
            for dvid, own in (origin.errors | self.shared.errors).items()
        }
        shared = replace(
            self.shared.with_errors(errors),
            allometry=self.shared.allometry or origin.allometry,
            references=tuple(sorted(dict(origin.references + self.shared.references).items())),
        )
        library = tuple(sorted({*self.forms, *origin.forms}, key=str))
        return replace(self, shared=shared, forms=library, start=origin.structure, origin=origin)

    @cached_property
    def counts(self) -> tuple[Count, ...]:
        """How many models each step chooses among, those after STRUCTURE on the base. Enumerates none of them."""
        excluded = {f.category for rule in self.exclusions for part in rule for f in part}
        errors = {dvid: self.error_features(dvid) for dvid in self.shared.errors}
        return (Count("STRUCTURE", len(self)), *count_steps(self.model(), self.features, errors, excluded))

    @cached_property
    def steps(self) -> tuple[str, ...]:
        """The steps that have something to choose, in their usual order."""
        return tuple(step for step in STEPS if step in self.open_steps or (step == "STRUCTURE" and len(self) > 1))

    @property
    def open_steps(self) -> Mapping[str, Feature]:
        """The steps after STRUCTURE that the text leaves open, each with a feature that opens it."""
        found: dict[str, Feature] = {}
        forms: dict[tuple[str, ...], Feature] = {}
        for feature in self.features:
            several = False
            if feature.category in ("IIV", "IOV"):
                several = forms.setdefault(feature.subject(), feature) != feature
            elif feature.category == "ERROR" and feature.arguments[0] not in ERROR_EXTRAS:
                several = forms.setdefault(("ERROR", *feature.arguments[1:]), feature) != feature
            if feature.optional or several:
                found.setdefault(
                    feature.arguments[0] if feature.category == "COVARIANCE" else feature.category, feature
                )
        return found

    @cached_property
    def _grid(self) -> Grid:
        """With the first extension that leaves a structure."""
        options, grids = drug_options(self.features, self.clauses, self._start), []
        span = next((f.span for f in self.features[::-1] if f.category in (*STRUCTURAL, *FAMILIES)), None)
        for extension in map(extension_of, product(*self._extensions)):
            grids.append(Grid(options, partial(structure_of, extension=extension), self.objection, PERIPHERALS, span))
            if grids[-1].valid:
                return grids[-1]
            if len(grids) * len(grids[0].excluded) > MAX_COMBINATIONS:
                break
        hint = "for a delayed or timed IV input write DOSE(IV, lag = ...)" if self._start.absorption == "INST" else None
        reason = grids[0].excluded[0].reason
        refuse(
            "empty-space", f"no model is left: {reason}", span, None if "PSC" in reason or "TMDD" in reason else hint
        )

    @cached_property
    def _extensions(self) -> list[list[Option]]:
        return extension_options(self.features, self._start.extension)

    @property
    def _route(self) -> Route:
        if self.route is None:
            hint = "add ROUTE(ORAL), ROUTE(IV) or ROUTE(IVORAL), or pass --route"
            refuse("no-route", "the spec does not say how the drug is given", None, hint)
        return self.route

    @property
    def _start(self) -> Structure:
        return self.start or start_structure(self._route)

    def _with_effects(self, structure: Structure, searched: bool) -> Model:
        strategy = self.iiv_strategy if searched and structure.drug != self._start.drug else "NO_ADD"
        model = replace(self.shared, route=self._route, structure=structure)
        if self.forms:
            model = with_forms(model, self.forms)
        model = with_effects(model, self.features, self.own_iiv, strategy, dict(self.transforms), self.origin)
        return with_forms(model, self.forms) if self.forms else model  # now with those of its covariates

    def objection(self, structure: Structure) -> str | None:
        """Why no candidate may have this structure."""
        route, own = self._route, self.shared.definitions
        reason = incompatibility(structure, route) or form_objection(structure, self.forms, own)
        reason = reason or extension_objection(structure, route, own)
        if reason or not self.exclusions:
            return reason
        if (reason := self._broken_rule(structure, ())) or not self._excludes_effects:
            return reason
        model = self._with_effects(structure, searched=True)
        return None if self.open_steps and self.allowed(model) else self.excludes(model)

    def _broken_rule(self, structure: Structure, effects: Iterable[Feature]) -> str | None:
        effects = (*effects, *extension_features(structure.extension))
        held = {*zip(STRUCTURAL, options_of(structure), strict=True), *((f.category, f.arguments) for f in effects)}
        for rule in self._rules:
            if all(not held.isdisjoint(part) for part in rule):
                return f"EXCLUDE({', '.join(str(Feature(*min(held & part))) for part in rule)})"
        return None

    @cached_property
    def _rules(self) -> list[list[set[tuple[str, tuple[str, ...]]]]]:
        return [[{(f.category, option_of(f)) for f in part} for part in rule] for rule in self.exclusions]

    @cached_property
    def _excludes_effects(self) -> bool:
        return any(
            f.category not in (*STRUCTURAL, *FAMILIES) for rule in self.exclusions for part in rule for f in part
        )


def effects_of(model: Model) -> Iterator[Feature]:
    """A model's features other than its structure."""
    for level, effects in model.levels.items():
        yield from (Feature(level, (eta.parameter, eta.form)) for eta in effects.etas)
        yield from (Feature("COVARIANCE", (level, *pair)) for pair in effects.covariances)
    yield from (Feature("COVARIATE", (e.parameter, e.covariate, e.form, e.operator)) for e in model.covariates)
    for dvid, error in model.errors.items():
        for name in (*[error.form] * (not error.variance or error.form == "LTBS"), *error.extras):
            yield Feature("ERROR", (name,))
            yield from [Feature("ERROR", (name, str(dvid)))] * bool(model.other_errors)
