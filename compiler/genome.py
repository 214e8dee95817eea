"""A space as genes: each is one open choice, and any choice of them all is a model that obeys the forced statements."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mflc.compiler.choices import Choices, forms_at
from mflc.compiler.model import CovariateEffect, Extension, Model, Structure
from mflc.compiler.outputs import of_output
from mflc.compiler.statistics import TIME_AFTER_DOSE, cut_of

Gene = tuple[Any, ...]  # its kind, then what it acts on: ("IIV", "CL"), ("BLOCK", "IIV", "CL"), ("ERROR", 1, "form")
Alleles = Mapping[Gene, Hashable]
LEVELS = ("IIV", "IOV")


class Genome:
    """A gene for a parameter that a model lacks is silent in that model. What no gene covers is as in `start`.

    `cuts` are, by DVID, the times after dose to offer for TIME_VARYING.
    """

    def __init__(self, choices: Choices, start: Model, cuts: Mapping[int, Sequence[float | None]]) -> None:
        self.choices, self.start = choices, start
        self._moved: dict[Structure, Model] = {}
        self._models: dict[tuple[Hashable, ...], Model | None] = {}
        found: dict[Gene, dict[Hashable, None]] = {}

        def offer(alleles: Iterable[tuple[Gene, Hashable]]) -> bool:
            """Whether any is new."""
            new = [(gene, allele) for gene, allele in alleles if allele not in found.get(gene, ())]
            for gene, allele in new:
                found.setdefault(gene, {})[allele] = None
            return bool(new)

        # Between them, these have every parameter.
        examples = [self._on(s) for s in choices.space.structures if offer(_of_structure(s).items())]
        for dvid in start.errors:
            examples += (m for m in choices.errors(start, cuts[dvid], dvid) if offer(_of_errors(m).items()))
        scalings = [f.arguments for f in choices.space.features if f.category == "ALLOMETRY" and f.optional]
        offer((("ALLOMETRY",), s) for s in (None, *((name, float(size)) for name, size in scalings)))
        for model in examples:
            for level in LEVELS:
                options = choices.eta_options(level, model)
                offer(((level, name), form) for name, forms in options.items() for form in reversed(forms))
                fullest = forms_at(model, level) | {name: forms[0] for name, forms in options.items() if forms[0]}
                model = choices.with_etas(model, level, fullest)
                # 0 is on its own. No partition has more blocks of two than half the etas.
                names = choices.joinable(model, level)
                offer((("BLOCK", level, name), k) for name in names for k in range(len(names) // 2 + 1))
            for effect in choices.effects(model, optional=True):
                offer((_gene_of(effect), allele) for allele in (None, effect))
        self.genes = {gene: list(alleles) for gene, alleles in found.items() if len(alleles) > 1}
        self._settled = {gene: next(iter(alleles)) for gene, alleles in found.items() if len(alleles) == 1}

    def alleles(self, model: Model) -> dict[Gene, Hashable]:
        """Of the genes that are not silent. A cut may lie between those on offer."""
        found: dict[Gene, Hashable] = {**_of_structure(model.structure), **_of_errors(model)}
        found["ALLOMETRY",] = model.allometry
        for level in LEVELS:
            forms = forms_at(model, level)
            found |= {(level, name): forms.get(name) for name in self.choices.eta_options(level, model)}
            joined = model.levels[level].joined
            found |= {("BLOCK", level, name): 0 for name in forms}
            found |= {("BLOCK", level, name): k for k, block in enumerate(joined, 1) for name in block}
        found |= {_gene_of(effect): None for effect in self.choices.effects(model, optional=True)}
        found |= {_gene_of(effect): effect for effect in model.covariates}
        return {gene: allele for gene, allele in found.items() if gene in self.genes}

    def model(self, alleles: Alleles) -> Model | None:
        """A gene that is left out has its first allele. An excluded model gives way to one nearby, or else to None."""
        key = tuple(alleles.get(gene, offered[0]) for gene, offered in self.genes.items())
        if key not in self._models:
            self._models[key] = self._built(self._settled | dict(zip(self.genes, key, strict=True)))
        return self._models[key]

    def changed(self, model: Model, kinds: Sequence[str]) -> Iterator[Model]:
        """Each model with one other allele, in a gene of these kinds."""
        now = self.alleles(model)
        for gene in (gene for gene in now if gene[0] in kinds):
            for allele in (allele for allele in self.genes[gene] if allele != now[gene]):
                if gene[0] != "STRUCTURE":
                    other = self.model(now | {gene: allele})
                elif self.choices.space.objection(structure := _structure(self._settled | now | {gene: allele})):
                    continue
                else:
                    other = self.restructured(model, structure)
                yield from [other] if other else []

    def restructured(self, model: Model, structure: Structure) -> Model | None:
        """The model's other choices on this structure, whose own parameters are as the text would have them."""
        moved = self.choices.restructured(model, structure)
        return self.model(self.alleles(moved))

    def _on(self, structure: Structure) -> Model:
        if structure not in self._moved:
            self._moved[structure] = self.choices.restructured(self.start, structure)
        return self._moved[structure]

    def _built(self, alleles: Mapping[Gene, Any]) -> Model | None:
        choices = self.choices
        if choices.space.objection(structure := _structure(alleles)):
            structural = (gene for gene in reversed(self.genes) if gene[0] == "STRUCTURE")
            near = (_structure({**alleles, gene: allele}) for gene in structural for allele in self.genes[gene])
            structure = next((s for s in near if not choices.space.objection(s)), self.start.structure)
        model = self._on(structure)
        references = dict(model.references)
        for dvid, error in model.errors.items():
            form, iiv, (timed, cut), correlated = (alleles["ERROR", dvid, part] for part in _ERROR_PARTS)
            error = replace(error, form=form, iiv=iiv, time_varying=timed, autocorrelated=correlated)
            model = model.with_errors({dvid: error})
            references[of_output(TIME_AFTER_DOSE, dvid)] = cut
        kept = tuple(sorted(item for item in references.items() if item[1] is not None))
        scaling = alleles["ALLOMETRY",] if ("ALLOMETRY",) in self.genes else model.allometry
        model = choices.space.finished(replace(model, references=kept, allometry=scaling))
        for level in LEVELS:
            forms: dict[str, str | None] = dict(forms_at(model, level))
            for name, offered in choices.eta_options(level, model).items():
                forms[name] = form if (form := alleles.get((level, name))) in offered else offered[0]
            if forms or level == "IIV":
                model = choices.with_etas(model, level, {name: form for name, form in forms.items() if form})
            groups: dict[int, list[str]] = {}
            for name in choices.joinable(model, level):
                groups.setdefault(alleles.get(("BLOCK", level, name), 0), []).append(name)
            if groups:
                model = choices.with_blocks(model, level, (group for k, group in groups.items() if k))
        if ever := choices.effects(model, optional=True, varying=choices.present(model)):
            chosen = (e for e in choices.effects(model, optional=True) if alleles.get(_gene_of(e)) == e)
            model = choices.with_effects(model, (*(e for e in model.covariates if e not in ever), *chosen))
        return choices.space.allowed(model)


_ERROR_PARTS = "form", "iiv", "time", "correlation"
_STRUCTURE_PARTS = "input", "peripherals", "elimination", "response", "metabolite", "binding"


def _gene_of(effect: CovariateEffect) -> Gene:
    return "COVARIATE", effect.parameter, effect.covariate


def _of_errors(model: Model) -> dict[Gene, Hashable]:
    found: dict[Gene, Hashable] = {}
    for dvid, error in model.errors.items():
        timing = error.time_varying, cut_of(model, dvid)
        alleles = error.form, error.iiv, timing, error.autocorrelated
        found |= {("ERROR", dvid, part): allele for part, allele in zip(_ERROR_PARTS, alleles, strict=True)}
    return found


def _of_structure(s: Structure) -> dict[Gene, Hashable]:
    """Absorption, transits and lag are one gene, as few of their combinations can be built."""
    e = s.extension
    entry, metabolite = (s.absorption, s.transits, s.depot, s.lag), (e.metabolite, e.peripherals)
    alleles = entry, s.peripherals, s.elimination, e.response, metabolite, e.tmdd
    return {("STRUCTURE", part): allele for part, allele in zip(_STRUCTURE_PARTS, alleles, strict=True)}


def _structure(alleles: Mapping[Gene, Any]) -> Structure:
    entry, peripherals, elimination, response, metabolite, tmdd = (alleles["STRUCTURE", p] for p in _STRUCTURE_PARTS)
    absorption, transits, depot, lag = entry
    extension = Extension(response, metabolite[0], metabolite[1], tmdd)
    return Structure(absorption, transits, depot, lag, peripherals, elimination, extension)
