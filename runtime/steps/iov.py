"""The search for inter-occasion variability: which parameters have it, then which of those still need IIV."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from mflc.compiler.choices import EtaOptions, forms_at
from mflc.compiler.effects import pairs_in
from mflc.compiler.model import Model
from mflc.runtime.search import Routine
from mflc.runtime.steps.iiv import MOST_SUBSETS, choose_blocks
from mflc.runtime.steps.visit import Visit


def stepwise(visit: Visit) -> Routine[None]:
    return _search(visit, most_subsets=0)


def exhaustive(visit: Visit) -> Routine[None]:
    return _search(visit, MOST_SUBSETS)


def _search(visit: Visit, most_subsets: int) -> Routine[None]:
    choices = visit.choices
    yield from _choose(visit, "IOV", choices.eta_options("IOV", visit.incumbent), most_subsets, "choices of IOV")
    if visit.options.block == "EXPLICIT":
        yield from choose_blocks(visit, "IOV", most=4)
    model = visit.incumbent
    offered, kappas = choices.eta_options("IIV", model), forms_at(model, "IOV")
    # Without its eta, a parameter would lose the IOV that a forced @IIV gives it.
    held = {f.arguments[0] for f in choices.stated("IOV", model) if not f.optional and not f.named}
    removable = {
        name: (form, None)
        for name, form in forms_at(model, "IIV").items()
        if name in kappas and name not in held and None in offered.get(name, [None])
    }
    yield from _choose(visit, "IIV", removable, most_subsets, "choices of the IIV beside IOV")


def _choose(visit: Visit, level: str, options: EtaOptions, most_subsets: int, subject: str) -> Routine[None]:
    choices, model = visit.choices, visit.incumbent

    def neighbours(model: Model) -> Iterator[Model]:
        return (blocked(visit, other) for _, other in choices.switched(model, level, options))

    if prod(map(len, options.values())) <= most_subsets:
        field = yield from visit.screen((blocked(visit, m) for m in choices.subsets(model, level, options)), model)
    else:
        field = yield from visit.climb([model], neighbours, detours=0)
    yield from visit.choose(field, subject)


def blocked(visit: Visit, model: Model) -> Model:
    block = visit.options.block
    if block == "EXPLICIT":
        return model
    pairs = {
        "DISJOINT": (),
        "JOINT": tuple(pairs_in([forms_at(model, "IOV")])),
        "SAME_AS_IIV": visit.incumbent.iiv.covariances,
    }
    return visit.choices.complete(replace(model, iov=replace(model.iov, covariances=pairs[block])))
