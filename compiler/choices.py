"""A space's open choices, resolved against the model that a search has reached."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING

from mflc.compiler.effects import Pair, covarying, pairs_in, resolved
from mflc.compiler.features import Feature
from mflc.compiler.model import CovariateEffect, ErrorModel, Eta, Model, RandomEffects, Structure
from mflc.compiler.outputs import of_output
from mflc.compiler.statistics import ERROR_SCALE, TIME_AFTER_DOSE, cut_of, individual_parameters
from mflc.grammar.statements import DISCRETE, ERROR_EXTRAS

if TYPE_CHECKING:
    from mflc.compiler.space import Space

Forms = Mapping[str, str]  # of the eta on each parameter
EtaOptions = Mapping[str, Sequence[str | None]]
_MOST_COMPLETED = 4096


def forms_at(model: Model, level: str) -> dict[str, str]:
    return {eta.parameter: eta.form for eta in model.levels[level].etas}


def partitions(names: Sequence[str]) -> Iterator[list[list[str]]]:
    if not names:
        yield []
        return
    for rest in partitions(names[1:]):
        yield [[names[0]], *rest]
        yield from ([*rest[:k], [names[0], *rest[k]], *rest[k + 1 :]] for k in range(len(rest)))


def _error_forms(model: Model) -> tuple[str, ...]:
    return tuple(error.form for error in model.errors.values())


class Choices:
    """Every model that it returns obeys the forced statements. `space.excludes` says whether one may be fitted."""

    def __init__(self, space: "Space") -> None:
        self.space = space
        self._bases: dict[Structure, Model] = {}
        self._present: dict[tuple[Structure, tuple[str, ...]], tuple[str, ...]] = {}
        self._completed: dict[tuple[Model, bool], Model] = {}
        self._stated: dict[tuple[object, ...], tuple[Feature, ...]] = {}

    def base(self, structure: Structure) -> Model:
        if structure not in self._bases:
            self._bases[structure] = self.space.model(structure)
        return self._bases[structure]

    def present(self, model: Model) -> tuple[str, ...]:
        if (key := (model.structure, _error_forms(model))) not in self._present:
            self._present[key] = individual_parameters(self.space.finished(model))
        return self._present[key]

    def stated(self, category: str, model: Model, varying: Collection[str] | None = None) -> tuple[Feature, ...]:
        """The atoms of IIV, IOV or COVARIATE, with the model's parameters in place of symbols."""
        varying = frozenset(forms_at(model, "IIV") if varying is None else varying)
        if (key := (category, model.structure, _error_forms(model), varying)) not in self._stated:
            self._stated[key] = resolved(self.space.features, category, model, self.present(model), varying)
        return self._stated[key]

    def eta_options(self, level: str, model: Model) -> dict[str, list[str | None]]:
        """The forms that each parameter may take, the usual one first. None, the last, is no eta."""
        options: dict[str, list[str | None]] = {}
        stated = self.stated(level, model)
        for name, form in (f.arguments for f in sorted(stated, key=lambda f: (f.optional, f.arguments[1] != "EXP"))):
            options.setdefault(name, []).append(form)
        forced = {f.arguments[0] for f in stated if not f.optional}
        return {name: options[name] + [None] * (name not in forced) for name in sorted(options)}

    def pairs(self, level: str, model: Model, *, optional: bool) -> set[Pair]:
        """The covariances that the text forces, or leaves open, among the model's etas. No symbol includes RUV."""
        etas, present = self._etas(level, model), self.present(model)
        varying = {*forms_at(model, "IIV"), *forms_at(model, level)}
        stated = (f for f in self.space.features if f.optional == optional)
        return pairs_in(etas & group for group in covarying(stated, level, model, present, varying))

    def with_etas(self, model: Model, level: str, forms: Forms, covariances: Iterable[Pair] | None = None) -> Model:
        """The covariances that survive stay, unless others are given."""
        transforms = dict(self.space.transforms) if level == "IIV" else {}
        kept = {(eta.parameter, eta.form): eta for eta in model.levels[level].etas}
        etas = tuple(kept.get(item) or Eta(*item, transforms.get(item[0], "NONE")) for item in sorted(forms.items()))
        effects = RandomEffects(etas, tuple(model.levels[level].covariances if covariances is None else covariances))
        return self.complete(model.with_level(level, effects))

    def with_blocks(self, model: Model, level: str, groups: Iterable[Iterable[str]]) -> Model:
        """Only the covariances that the text leaves open follow the groups."""
        free = self.pairs(level, model, optional=True)
        pairs = (set(model.levels[level].covariances) - free) | (pairs_in(groups) & free)
        return self.with_etas(model, level, forms_at(model, level), pairs)

    def subsets(self, model: Model, level: str, options: EtaOptions) -> Iterator[Model]:
        """Every choice of a form, or of none, for each parameter."""
        for choice in product(*options.values()):
            forms = {**forms_at(model, level), **dict(zip(options, choice, strict=True))}
            yield self.with_etas(model, level, {name: form for name, form in forms.items() if form})

    def joinable(self, model: Model, level: str) -> list[str]:
        return sorted({name for pair in self.pairs(level, model, optional=True) for name in pair})

    def block_structures(self, model: Model, level: str) -> list[Model]:
        """Every other partition of the etas that may covary."""
        found = (self.with_blocks(model, level, groups) for groups in partitions(self.joinable(model, level)))
        return [other for other in dict.fromkeys(found) if other != model]

    def errors(self, model: Model, cuts: Sequence[float | None], dvid: int = 1) -> Iterator[Model]:
        """Every error model of one output. `cuts` are the times after dose to try for TIME_VARYING."""
        stated, now = self.space.error_features(dvid), model.errors[dvid]
        if now.form in DISCRETE:
            yield model
            return
        optional = {f.arguments[0] for f in stated if f.optional}
        named = [f.arguments[0] for f in stated if f.arguments[0] not in ERROR_EXTRAS]
        forms = dict.fromkeys([self.space.shared.errors[dvid].form, *named * (now.variance is None)])
        extras = [(False, True) if extra in optional else (extra in now.extras,) for extra in ERROR_EXTRAS]
        time = of_output(TIME_AFTER_DOSE, dvid)
        settled = dict(self.space.shared.references).get(time)
        others = tuple(item for item in model.references if item[0] != time)
        for form, iiv, timed, correlated in product(forms, *extras):
            for cut in cuts if timed and settled is None and "TIME_VARYING" in optional else [settled]:
                references = others if cut is None else tuple(sorted((*others, (time, cut))))
                error = ErrorModel(form, now.variance, iiv, timed, correlated, now.by)
                yield self.complete(replace(model.with_errors({dvid: error}), references=references))

    def effects(self, model: Model, *, optional: bool, varying: Collection[str] | None = None) -> list[CovariateEffect]:
        """The covariate effects that the text forces, or leaves open."""
        stated = self.stated("COVARIATE", model, varying)
        forced = {f.subject() for f in stated if not f.optional}
        atoms = (f.arguments for f in stated if f.optional == optional and (f.subject() in forced) != optional)
        return [CovariateEffect(p, column, form, "+" if sign == "+" else "*") for p, column, form, sign in atoms]

    def with_effects(self, model: Model, effects: Iterable[CovariateEffect]) -> Model:
        return self.complete(replace(model, covariates=tuple(effects)))

    def switched(self, model: Model, level: str, options: EtaOptions) -> Iterator[tuple[str, Model]]:
        """Each model with one eta added, removed or in another form, and that eta's parameter."""
        now = forms_at(model, level)
        for name, forms in options.items():
            for form in (form for form in forms if form != now.get(name)):
                changed = {**now, name: form}
                yield name, self.with_etas(model, level, {p: f for p, f in changed.items() if f})

    def variations(self, model: Model) -> Iterator[Model]:
        """With one open choice changed, other than the structure. No covariate effect is added."""
        for dvid in model.errors:
            cut = cut_of(model, dvid)
            yield from self.errors(model, [cut if isinstance(cut, float) else None], dvid)
        for level in ("IIV", "IOV"):
            yield self.with_blocks(model, level, [])
            yield from (other for _, other in self.switched(model, level, self.eta_options(level, model)))
        for effect in sorted(set(self.effects(model, optional=True)).intersection(model.covariates)):
            yield self.with_effects(model, (other for other in model.covariates if other != effect))

    def restructured(self, model: Model, structure: Structure) -> Model:
        """What has been chosen so far, on another structure. A new parameter is as the text would have it."""
        if structure == model.structure:
            return model
        old, new = self.complete(self.base(model.structure)), self.base(structure)
        moved = replace(model, structure=structure, forms=new.forms)
        before, after = self.present(model), self.present(moved)
        if model.iiv == old.iiv and self.space.origin is None:
            return self.complete(replace(moved, iiv=new.iiv))
        # Saturable elimination takes the place of the linear one, and the reverse.
        heirs = {a: b for a, b in (("CL", "CLMM"), ("CLMM", "CL")) if a not in after and b not in before}

        def renamed(effects: RandomEffects) -> RandomEffects:
            etas = (replace(eta, parameter=heirs.get(eta.parameter, eta.parameter)) for eta in effects.etas)
            pairs = pairs_in([heirs.get(name, name) for name in pair] for pair in effects.covariances)
            return RandomEffects(tuple(etas), tuple(pairs))

        iiv = renamed(model.iiv)
        added = (eta for eta in new.iiv.etas if eta.parameter not in (*before, *heirs.values(), ERROR_SCALE))
        return self.complete(replace(moved, iiv=replace(iiv, etas=(*iiv.etas, *added)), iov=renamed(model.iov)))

    def complete(self, model: Model) -> Model:
        """With what the text forces, and without what acts on a parameter that the model lacks."""
        if (known := self._completed.get(key := (model, model.best_modes))) is None:
            if len(self._completed) >= _MOST_COMPLETED:
                self._completed.clear()
            known = self._completed[key] = self._complete(model)
        return known

    def _complete(self, model: Model) -> Model:
        present = {*self.present(model), ERROR_SCALE}
        for level in ("IIV", "IOV"):
            etas = {eta.parameter: eta for eta in model.levels[level].etas if eta.parameter in present}
            for name, forms in self.eta_options(level, model).items():
                # A forced @IIV stands for the start model's etas, and those have been given their forms.
                if forms[0] and None not in forms and (name not in etas or etas[name].form not in forms):
                    transform = dict(self.space.transforms).get(name, "NONE") if level == "IIV" else "NONE"
                    etas[name] = Eta(name, forms[0], transform)
            effects = RandomEffects(tuple(sorted(etas.values())), model.levels[level].covariances)
            model = model.with_level(level, effects)
            varying = self._etas(level, model)
            usual = set(self.base(model.structure).levels[level].covariances)
            pairs = {*effects.covariances, *(usual and usual - self.pairs(level, model, optional=True))}
            pairs |= self.pairs(level, model, optional=False)
            effects = replace(effects, covariances=tuple(sorted(pair for pair in pairs if varying.issuperset(pair))))
            model = model.with_level(level, effects)
        forced = {(e.parameter, e.covariate): e for e in self.effects(model, optional=False)}
        lapsed = self.effects(model, optional=False, varying=present)
        chosen = {(e.parameter, e.covariate): e for e in model.covariates if e.parameter in present and e not in lapsed}
        return self.space.finished(replace(model, covariates=tuple(sorted((chosen | forced).values()))))

    def _etas(self, level: str, model: Model) -> set[str]:
        return {*forms_at(model, level), *[ERROR_SCALE] * (level == "IIV" and model.error.iiv)}
