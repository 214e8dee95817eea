"""A model as MFL text. Compiling the text gives the same model back, to the last digit."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields
from itertools import groupby
from math import isfinite

from mflc.compiler.model import (
    NO_DRUG,
    DataRules,
    Definitions,
    Form,
    Input,
    Model,
    Sampling,
    Setting,
    Structure,
    Swarm,
    Theta,
)
from mflc.grammar.formula import Number, Text
from mflc.grammar.tree import block, positional


def write(model: Model, data: str | None = None) -> str:
    parts = (
        [*[f"DATA({Text(data or '')})"] * bool(data), f"ROUTE({model.route})", *_data(model.data)],
        *([f"DEFINE({form.category}, {form.name}){block(_form(form))}"] for form in model.forms),
        [*_structure(model.structure), *_definitions(model.definitions)],
        [*_effects(model), *_error(model), *_estimation(model)],
        list(_values(model.settings, model.definitions.thetas)),
    )
    return "\n\n".join("\n".join(lines) for lines in parts if lines) + "\n"


def label(name: str) -> str:
    return name if re.fullmatch(r"[^\W\d]\w*", name) else str(Text(name))


def _listed(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"[{', '.join(names)}]"


def _data(rules: DataRules) -> Iterator[str]:
    read = {"dialect": rules.dialect, "sample": rules.sample, "sheet": rules.sheet and Text(rules.sheet)}
    if any(read.values()):
        yield f"READ({', '.join(f'{key} = {value}' for key, value in read.items() if value)})"
    if rules.roles:
        roles = (("LOG_DV" if role == "DV" and rules.log_dv else role, column) for role, column in rules.roles)
        yield f"COLUMN({', '.join(f'{role} = {label(column)}' for role, column in roles)})"
    if rules.units:
        yield f"UNITS({', '.join(f'{role} = {Text(unit)}' for role, unit in rules.units)})"
    yield from (f"DERIVE({name} = {formula})" for name, formula in rules.derived)
    yield from (f"FILTER({formula})" for formula in rules.filters)
    if rules.blq:
        yield f"BLQ({rules.blq}{'' if rules.lloq is None else f', {Number(rules.lloq)}'})"


def _structure(structure: Structure) -> Iterator[str]:
    if structure == NO_DRUG:
        return
    yield f"ABSORPTION({structure.absorption})"
    if structure.transits == "N":
        yield "TRANSITS(N)"
    elif structure.transits:
        yield f"TRANSITS({structure.transits}, {'DEPOT' if structure.depot else 'NODEPOT'})"
    if structure.lag:
        yield "LAGTIME(ON)"
    yield f"PERIPHERALS({structure.peripherals})"
    yield f"ELIMINATION({structure.elimination})"
    yield from (statement.replace(",", ", ") for statement in structure.extension.statements())


def _definitions(own: Definitions) -> Iterator[str]:
    yield from (f"PARAMETER({p.name}{f' = {p.formula}' if p.formula else ''})" for p in own.parameters)
    yield from (f"COMPARTMENT({c.name}{f', initial = {c.initial}' if c.initial else ''})" for c in own.compartments)
    yield from (f"FLOW({f.source or 'IN'} -> {f.target or 'OUT'}, {f.rate})" for f in own.flows)
    for entry in own.inputs:
        options = (f", {f.name} = {v}" for f in fields(Input)[1:] if (v := getattr(entry, f.name)) is not None)
        yield f"DOSE({entry.compartment}{''.join(options)})"
    if own.prediction:
        yield f"PREDICTION({own.prediction})"
    yield from (f"PREDICTION({formula}, dvid = {dvid})" for dvid, formula in own.outputs)


def _form(form: Form) -> Iterator[str]:
    yield from _definitions(form.definitions)
    if form.formula:
        yield f"EFFECT({form.formula})" if form.category == "COVARIATE" else f"ERROR(variance = {form.formula})"
    yield from (f"IIV({eta.parameter}, {eta.form})" for eta in form.etas)
    yield from _values(form.settings, form.definitions.thetas)


def _effects(model: Model) -> Iterator[str]:
    if not model.iiv.etas:
        yield "IIV(NONE)"
    for level, effects in model.levels.items():
        for form, etas in groupby(sorted(effects.etas, key=lambda eta: eta.form), lambda eta: eta.form):
            yield f"{level}({_listed([eta.parameter for eta in etas])}, {form})"
        for group in effects.joined:
            pairs = [list(pair) for pair in effects.covariances if pair[0] in group]
            complete = 2 * len(pairs) == len(group) * (len(group) - 1)
            yield from (f"COVARIANCE({level}, {_listed(names)})" for names in ([group] if complete else pairs))
    yield from (f"TRANSFORM({eta.parameter}, {eta.transform})" for eta in model.iiv.etas if eta.transform != "NONE")
    if model.allometry:
        yield f"ALLOMETRY({label(model.allometry[0])}, {positional(model.allometry[1])})"
    for effect in model.covariates:
        operator = ", +" if effect.operator == "+" else ""
        yield f"COVARIATE({effect.parameter}, {label(effect.covariate)}, {effect.form}{operator})"
    for column, value in model.references:
        yield f"REFERENCE({label(column)}, {Text(value) if isinstance(value, str) else Number(value)})"


def _estimation(model: Model) -> list[str]:
    options = ", modes = BEST" * model.best_modes + ", response = SEQUENTIAL" * model.sequential
    changed = asdict(model.sampling).items() - asdict(Sampling()).items()
    if model.swarm:
        options += ", search = GLOBAL"
        changed |= asdict(model.swarm).items() - asdict(Swarm()).items()
    options += "".join(f", {name} = {value}" for name, value in sorted(changed))
    return [f"ESTIMATION({model.estimation}{options})"] * (model.estimation != "FOCEI" or bool(options))


def _error(model: Model) -> Iterator[str]:
    for dvid, error in model.errors.items():
        arguments = [
            f"{'LTBS, ' * (error.form == 'LTBS')}variance = {error.variance}" if error.variance else error.form,
            *error.extras,
            *(f"by = {label(column)}" for column in filter(None, [error.by])),
        ]
        yield from (f"ERROR({text}{f', dvid = {dvid}' * bool(model.other_errors)})" for text in arguments)


def _values(settings: tuple[Setting, ...], declared: Iterable[Theta]) -> Iterator[str]:
    thetas = {theta.name: theta for theta in declared}
    if unvalued := thetas.keys() - {setting.name for setting in settings if setting.value is not None}:
        raise ValueError(f"the theta {min(unvalued)} needs a Setting with a value")
    for setting in settings:
        name, value = label(setting.name), "" if setting.value is None else f", {Number(setting.value)}"
        if theta := thetas.get(setting.name):
            bounds = (
                f", {key} = {Number(x)}" for key, x in (("lower", theta.lower), ("upper", theta.upper)) if isfinite(x)
            )
            yield f"THETA({name}{value}{''.join(bounds)})" + f"; FIX({name})" * setting.fixed
        else:
            yield f"{'FIX' if setting.fixed else 'INIT'}({name}{value})"
