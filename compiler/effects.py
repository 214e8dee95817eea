"""The random effects and covariate effects of one candidate, from its features alone."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import combinations

from mflc.compiler.catalogue import FRACTIONS, OF_ABSORPTION, OF_ELIMINATION, builtins_of, held_thetas
from mflc.compiler.features import Feature, settle
from mflc.compiler.model import CovariateEffect, Eta, Model, RandomEffects
from mflc.compiler.outputs import response_outputs
from mflc.compiler.statistics import ERROR_SCALE, declared_in, individual_parameters

Pair = tuple[str, str]

_GROUPS = {
    "@PK": r".*",
    "@PD": r".*",
    "@ABSORPTION": "|".join(OF_ABSORPTION),
    "@DISTRIBUTION": r"VC|[QV]P\d+",
    "@ELIMINATION": "|".join(OF_ELIMINATION),
    "@BIOAVAIL": r"BIO",
}


def with_effects(
    model: Model,
    features: Sequence[Feature],
    own_iiv: bool,
    strategy: str,
    transforms: Mapping[str, str],
    origin: Model | None = None,
) -> Model:
    """Apply the forced features where their parameters exist. With `own_iiv` the start model's etas go.

    `origin` is the user's own start model. Its effects stay where the text does not replace them.
    """
    present = individual_parameters(model)
    start = _start_etas(model, present)
    given = origin or Model(model.route, model.structure)
    if origin:
        old = individual_parameters(origin)
        start = {name: form for name, form in start.items() if name not in old}
        start |= {eta.parameter: eta.form for eta in origin.iiv.etas if eta.parameter in (*present, ERROR_SCALE)}

    def forced(category: str, varying: Collection[str]) -> Iterator[tuple[str, ...]]:
        return (f.arguments for f in resolved(features, category, model, present, varying) if not f.optional)

    def pairs(level: str, etas: Collection[str], varying: Collection[str]) -> set[Pair]:
        stated = (f for f in features if not f.optional)
        return pairs_in(set(etas) & group for group in covarying(stated, level, model, present, varying))

    forms = {a[0]: a[1] for a in forced("IIV", start)} if own_iiv else dict(start)
    forms = _added_etas(model, present, forms, strategy) | forms

    covariances = pairs("IIV", [*forms, *[ERROR_SCALE] * model.error.iiv], forms)
    if origin and not own_iiv:
        covariances.update(pair for pair in origin.iiv.covariances if start.keys() >= set(pair))
    elif not own_iiv:
        covariances |= pairs_in([start.keys() & {"CL", "CLMM", "VC"}])
    if strategy == "FULLBLOCK":
        covariances |= pairs_in([(forms.keys() - {ERROR_SCALE}).union(*covariances)])
    etas = tuple(Eta(name, form, transforms.get(name, "NONE")) for name, form in sorted(forms.items()))
    kappas = {eta.parameter: eta.form for eta in given.iov.etas if eta.parameter in present}
    kappas |= {a[0]: a[1] for a in forced("IOV", forms)}
    kappa_pairs = pairs("IOV", kappas, forms).union(p for p in given.iov.covariances if kappas.keys() >= set(p))
    effects = {(e.parameter, e.covariate): e for e in given.covariates if e.parameter in (*present, ERROR_SCALE)}
    for p, c, form, op in forced("COVARIATE", forms):
        effects[p, c] = CovariateEffect(p, c, form, "+" if op == "+" else "*")
    return replace(
        model,
        iiv=RandomEffects(etas, tuple(sorted(covariances))),
        iov=RandomEffects(tuple(Eta(*item) for item in sorted(kappas.items())), tuple(sorted(kappa_pairs))),
        covariates=tuple(sorted(effects.values())),
    )


def _added_etas(model: Model, present: Sequence[str], varying: Collection[str], strategy: str) -> dict[str, str]:
    """The form of each eta that the IIV strategy of a structural search adds."""
    if strategy not in ("ADD_DIAGONAL", "FULLBLOCK"):
        return {"MDT": "EXP"} if strategy == "ABSORPTION_DELAY" and "MDT" in present else {}
    adjustable = members_of("@PK", model, present, ())
    # An eta on a parameter that feeds one with an eta could not be told from it.
    fed = (p.formula for p in declared_in(model).parameters if p.name in (*varying, *adjustable))
    feeding = {name for formula in fed if formula for name in formula.names()}
    return {name: "LOG" if name in FRACTIONS else "EXP" for name in adjustable if name not in feeding}


def resolved(
    features: Iterable[Feature], category: str, model: Model, present: Sequence[str], varying: Collection[str]
) -> tuple[Feature, ...]:
    """The atoms of IIV, IOV or COVARIATE, with the model's parameters in place of symbols."""
    return settle(
        replace(f, arguments=(name, *f.arguments[1:]))
        for f in features
        if f.category == category
        for name in members_of(f.arguments[0], model, present, varying)
    )


def covarying(
    features: Iterable[Feature], level: str, model: Model, present: Sequence[str], varying: Collection[str]
) -> Iterator[set[str]]:
    """The parameters that each COVARIANCE of this level stands for."""
    for f in features:
        if f.category == "COVARIANCE" and f.arguments[0] == level:
            yield {p for name in f.arguments[1:] for p in members_of(name, model, present, varying)}


def pairs_in(groups: Iterable[Iterable[str]]) -> set[Pair]:
    return {pair for group in groups for pair in combinations(sorted(group), 2)}


def members_of(name: str, model: Model, present: Sequence[str], varying: Collection[str]) -> list[str]:
    """The parameters among those `present` that a name or an automatic symbol stands for."""
    if name == "@IIV":
        return sorted(set(varying) - {ERROR_SCALE})
    if name.startswith("@"):
        response = response_parameters(model)
        present, varying = (
            [p for p in names if (p in response) == name.startswith("@PD")] for names in (present, varying)
        )
    if name in ("@PK_IIV", "@PD_IIV"):
        return sorted(set(varying) - {ERROR_SCALE})
    if name in _GROUPS:
        own = {p.name for form in model.forms if name == f"@{form.category}" for p in form.definitions.parameters}
        return [p for p in _adjustable(model, present) if p in own or re.fullmatch(_GROUPS[name], p)]
    return [name] if name in present or name == ERROR_SCALE else []


def response_parameters(model: Model) -> frozenset[str]:
    """The individual parameters that only the response needs."""
    structure, own = model.structure, model.definitions
    if not structure.extension.response:
        return frozenset()
    return _response_parameters(Model(model.route, structure, definitions=own, forms=model.forms))


@lru_cache(maxsize=256)
def _response_parameters(model: Model) -> frozenset[str]:
    return frozenset(individual_parameters(model)) - set(individual_parameters(without_response(model)))


def without_response(model: Model) -> Model:
    """The system alone: with neither the response nor the predictions that name it."""
    structure, own = model.structure, model.definitions
    dropped = response_outputs(structure.extension, own)
    outputs = tuple(output for output in own.outputs if output[0] not in dropped)
    return Model(
        model.route,
        replace(structure, extension=replace(structure.extension, response=())),
        definitions=replace(own, prediction=None if 1 in dropped else own.prediction, outputs=outputs),
        forms=model.forms,
    )


def _start_etas(model: Model, present: Collection[str]) -> dict[str, str]:
    names = ("CL" if "CL" in present else "CLMM", "MAT" if model.structure.depot else "MDT")
    forms = dict.fromkeys(names, "EXP") | ({"BIO": "LOG"} if model.route == "IVORAL" else {})
    forms |= {name: parameter.eta for name, parameter in builtins_of(model.structure).items() if parameter.eta}
    forms |= {eta.parameter: eta.form for form in model.forms for eta in form.etas}
    return {name: form for name, form in forms.items() if name in present}


def _adjustable(model: Model, present: Sequence[str]) -> list[str]:
    """The parameters that a symbol can stand for: those with an estimate of their own."""
    thetas = {theta.name for theta in declared_in(model).thetas}
    derived = {
        p.name
        for p in declared_in(model).parameters
        if p.formula and not any(name in thetas or name.startswith("POP_") for name in p.formula.names())
    }
    return [name for name in present if name not in derived and f"POP_{name}" not in held_thetas(model.structure)]
