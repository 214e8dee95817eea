"""The search for inter-individual variability: which parameters have an eta, and which etas covary."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from math import log, prod

import numpy as np

from mflc.compiler.choices import Choices, EtaOptions, forms_at
from mflc.compiler.model import Model
from mflc.runtime.fitting.result import Estimate
from mflc.runtime.search import Routine
from mflc.runtime.steps.visit import Visit

MOST_SUBSETS = 256
_MOST_PARTITIONED = 6  # etas, which have 203 partitions
_MOST_REGROUPED = 4
_SPARE_COVARIANCE = 4.0  # about what the BIC gains when an idle covariance goes
_FEW = 3  # so few etas have 15 models in all


def number_step(choices: Choices, base: Model, options: EtaOptions, *, fullblock: bool) -> list[Model]:
    """Every other choice of etas. The covariances that survive stay."""
    found = (_joined(choices, model) if fullblock else model for model in choices.subsets(base, "IIV", options))
    return [model for model in dict.fromkeys(found) if model != base]


def _joined(choices: Choices, model: Model) -> Model:
    return choices.with_blocks(model, "IIV", [choices.joinable(model, "IIV")])


def _fullest(choices: Choices, model: Model, options: EtaOptions) -> Model:
    offered = {name: forms[0] for name, forms in options.items() if forms[0]}
    return choices.with_etas(model, "IIV", offered | forms_at(model, "IIV"))


def _fitted(visit: Visit, model: Model) -> Routine[Model]:
    """The base of a search; the incumbent if that is excluded."""
    if not (yield from visit.screen([model], visit.incumbent)):
        return visit.incumbent
    yield from visit.deepen([model])
    return model


def top_down(visit: Visit, *, fullblock: bool = False) -> Routine[None]:
    choices, given = visit.choices, visit.incumbent
    options = choices.eta_options("IIV", given)
    full = _fullest(choices, given, options)
    base = yield from _fitted(visit, _joined(choices, full) if fullblock else full)
    if prod(map(len, options.values())) <= MOST_SUBSETS:
        field = yield from visit.screen(number_step(choices, base, options, fullblock=fullblock), base)
    else:
        field = yield from visit.climb([base], lambda model: _switched(choices, model, options, fullblock))
    yield from _then_blocks(visit, [base, *field])


def bottom_up(visit: Visit, *, fullblock: bool = False) -> Routine[None]:
    options = visit.choices.eta_options("IIV", visit.incumbent)
    forms = {name: form for name, form in forms_at(visit.incumbent, "IIV").items() if None not in options.get(name, ())}
    base = yield from _fitted(visit, visit.choices.with_etas(visit.incumbent, "IIV", forms))

    def larger(model: Model) -> Iterator[Model]:
        others = _switched(visit.choices, model, options, fullblock)
        return (other for other in others if len(other.iiv.etas) >= len(model.iiv.etas))

    yield from _then_blocks(visit, (yield from visit.climb([base], larger)))


def _then_blocks(visit: Visit, field: Sequence[Model]) -> Routine[None]:
    """The model that the step was given competes only at the end, as its blocks may have been chosen already."""
    given = visit.incumbent
    if field[0] != given:
        visit.adopt(field[0], f"{visit.options.algorithm} starts from it")
    yield from visit.choose(field, "choices of etas")
    yield from choose_blocks(visit, "IIV")
    if given not in field:
        found, visit.incumbent = visit.incumbent, given
        yield from visit.choose([found], "models, the step's input and its result")


def choose_blocks(visit: Visit, level: str, most: int = _MOST_PARTITIONED) -> Routine[None]:
    choices, model = visit.choices, visit.incumbent
    if len(choices.joinable(model, level)) <= most:
        field = yield from visit.screen(choices.block_structures(model, level), model)
    else:
        field = yield from visit.climb([model], lambda other: regrouped(choices, other, level))
    yield from visit.choose(field, f"{level} block structures")


def stepwise(visit: Visit) -> Routine[None]:
    """Etas and blocks together, since an eta may be worth having only for its correlation with another."""
    choices, given = visit.choices, visit.incumbent
    options = choices.eta_options("IIV", given)
    full = _joined(choices, _fullest(choices, given, options))
    if len(choices.joinable(full, "IIV")) <= _FEW and prod(map(len, options.values())) <= 2**_FEW:
        subsets = choices.subsets(given, "IIV", options)
        models = (model for subset in subsets for model in (subset, *choices.block_structures(subset, "IIV")))
        yield from visit.compare(models, "choices of etas and blocks")
        return
    starts, field = [given], list[Model]()
    if visit.is_first:
        # From the other end too: no single move leads from small blocks to a large one.
        reduced, field = None, (yield from visit.screen([full], given)) or [given]
        while reduced != (reduced := min(field, key=visit.score)):
            field += yield from visit.screen(_smaller(choices, reduced, options), reduced)
        if visit.score(reduced) < visit.score(given) + len(reduced.iiv.covariances) * _SPARE_COVARIANCE:
            starts.insert(0, reduced)
    field += yield from visit.climb(starts, lambda model: neighbours(visit, model, options))
    yield from visit.choose(field, "choices of etas and blocks")


def _switched(choices: Choices, model: Model, options: EtaOptions, fullblock: bool) -> Iterator[Model]:
    for _, other in choices.switched(model, "IIV", options):
        yield _joined(choices, other) if fullblock else other


def _smaller(choices: Choices, model: Model, options: EtaOptions) -> Iterator[Model]:
    return (other for _, other in choices.switched(model, "IIV", options) if len(other.iiv.etas) < len(model.iiv.etas))


def _placed(choices: Choices, model: Model, level: str, name: str) -> Iterator[Model]:
    """The eta on its own, and in each block."""
    rest = [[p for p in block if p != name] for block in model.levels[level].blocks]
    for target in ([], *filter(None, rest)):
        yield choices.with_blocks(model, level, [*rest, [*target, name]])


def regrouped(choices: Choices, model: Model, level: str) -> Iterator[Model]:
    for name in choices.joinable(model, level):
        yield from _placed(choices, model, level, name)
    blocks = model.levels[level].blocks
    for first, second in combinations(blocks, 2):
        yield choices.with_blocks(model, level, [*blocks, first + second])


def enlarged(choices: Choices, model: Model, options: EtaOptions) -> Iterator[Model]:
    """Each model with one more eta, on its own or in a block."""
    now = forms_at(model, "IIV")
    for name, other in choices.switched(model, "IIV", options):
        yield from () if name in now else _placed(choices, other, "IIV", name)


def _likeliest(models: Iterable[Model], fit: Estimate) -> list[Model]:
    """The block structures that the fit's own etas favour, were they observed."""
    models = list(dict.fromkeys(models))
    etas = {name.removeprefix("ETA_"): values for name, values in fit.etas.items() if values.std() > 0}

    def bic(model: Model) -> float:
        blocks = ([etas[name] for name in block if name in etas] for block in model.iiv.blocks)
        shared = sum(np.linalg.slogdet(np.corrcoef(block))[1] for block in blocks if len(block) > 1)
        return float(fit.n_subjects * shared + len(model.iiv.covariances) * log(fit.n_subjects))

    if not etas:
        return models
    # Shrinkage can inflate or hide a correlation, so both fewer and more covariances get their turn.
    fewer = [model for model in models if len(model.iiv.covariances) < len(fit.model.iiv.covariances)]
    return sorted(fewer, key=bic)[:2] + sorted((m for m in models if m not in fewer), key=bic)[:_MOST_REGROUPED]


def neighbours(visit: Visit, model: Model, options: EtaOptions) -> Iterator[Model]:
    choices, now = visit.choices, forms_at(model, "IIV")
    yield from (other for name, other in choices.switched(model, "IIV", options) if name in now)
    yield from enlarged(choices, model, options)
    yield from _likeliest((other for other in regrouped(choices, model, "IIV") if other != model), visit.path[model])
    # Parameters such as MAT and MDT can stand in for each other, so an eta may also move to another.
    for old in (name for name in now if None in options.get(name, ())):
        for new, form in ((name, forms[0]) for name, forms in options.items() if name not in now):
            if form and _are_akin(old, new):
                moved = choices.with_etas(model, "IIV", {p: f for p, f in now.items() if p != old} | {new: form})
                blocks = ([new if p == old else p for p in block] for block in model.iiv.blocks)
                yield choices.with_blocks(moved, "IIV", blocks)


def _are_akin(first: str, second: str) -> bool:
    """Both of the input, or both of the disposition."""
    return first.startswith(("CL", "KM", "V", "Q")) == second.startswith(("CL", "KM", "V", "Q"))
