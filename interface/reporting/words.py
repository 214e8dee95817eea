"""A model and its parameters in plain words."""

import re
from collections.abc import Iterable, Iterator

from mflc.compiler.catalogue import ENTRIES, OF_ERROR, builtins_of, unit_of
from mflc.compiler.covariates import stem_of
from mflc.compiler.families import BASELINE
from mflc.compiler.model import Extension, Model, RandomEffects
from mflc.compiler.outputs import of_output, predictions_of
from mflc.compiler.statistics import covariate_effects, error_cuts, individual_parameters, random_effects
from mflc.compiler.statistics import variance_name as named
from mflc.grammar.formula import Name
from mflc.grammar.statements import DISCRETE
from mflc.results.wording import listed

_NUMBERS = ("no", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_OF_ERRORS = {name: parameter.meaning.capitalize() for name, parameter in OF_ERROR.items()} | {
    "POP_TIME_VARYING": "Factor on the early error",
    "POP_AUTOCORRELATION": "Half-life of the errors' correlation",
}


def _option(keyword: str, name: str, own: str = "") -> str:
    return ENTRIES[keyword][name].help if name in ENTRIES[keyword] else own + name


def structure(model: Model) -> str:
    s, own = model.structure, model.definitions
    if own.compartments or own.flows or own.inputs or model.route == "NONE":
        names = listed(c.name for c in own.compartments)
        text = "a model that the spec writes out" + f" (compartments {names})" * bool(names)
    else:
        parts = [] if s.absorption == "INST" else [_option("ABSORPTION", s.absorption, "absorption by ")]
        if s.transits:
            many = "an estimated number of" if s.transits == "N" else _spelt(s.transits)
            parts[-1] += f" through {many} transit compartment{'s' * (s.transits != 1)}" + " (no depot)" * (not s.depot)
        parts += ["a lag time"] * s.lag + [_option("ELIMINATION", s.elimination, "elimination by ")]
        text = f"a {_spelt(s.peripherals + 1)}-compartment model with {listed(parts)}"
    return text + "".join(f", and {part}" for part in _extensions(s.extension))


def _extensions(extension: Extension) -> Iterator[str]:
    if extension.tmdd:
        yield f"target-mediated disposition ({extension.tmdd})"
    if extension.metabolite:
        presystemic = ", formed in part before absorption" * (extension.metabolite == "PSC")
        yield f"a {_spelt(extension.peripherals + 1)}-compartment metabolite{presystemic}"
    if extension.response == BASELINE:
        yield "a response on which the drug has no effect"
    elif extension.response:
        category, form, *turnover = extension.response
        way = {"DIRECTEFFECT": "directly on the response", "EFFECTCOMP": "through an effect compartment"}.get(category)
        yield f"{_option(category, form)} {way or f'on the {turnover[0].lower()} of the response'}"


def output(model: Model, dvid: int) -> str:
    """Such as `output 2 (response)`."""
    formula = predictions_of(model.structure.extension, model.definitions).get(dvid)
    kind = "drug" if dvid == 1 and formula is None else formula.name.lower() if isinstance(formula, Name) else ""
    return f"output {dvid}" + f" ({kind})" * bool(kind)


def _error(model: Model, dvid: int) -> str:
    error, cut = model.errors[dvid], dict(model.references).get(error_cuts(model).get(dvid, ""))
    whose = f" of {output(model, dvid)}" * bool(model.other_errors)
    if error.form in DISCRETE:
        return f"The observations{whose} are {'Poisson counts' if error.form == 'POISSON' else 'binary events'}."
    early = f"{cut:.4g} {dict(model.data.units).get('TIME', 'time units')}" if isinstance(cut, float) else "a while"
    extras = ["differs between subjects"] * error.iiv + ["is autocorrelated"] * error.autocorrelated
    extras += [f"has another size for {early} after a dose"] * error.time_varying
    extras += [f"differs by {error.by}"] * bool(error.by)
    form = "as the spec writes it" if error.variance else _option("ERROR", error.form)
    return f"The residual error{whose} {listed([f'is {form}', *extras])}."


def statistics(model: Model) -> str:
    sentences = [_variability(model.iiv, "subjects") or "No parameter varies between subjects."]
    sentences += [_variability(model.iov, "occasions"), *(_error(model, dvid) for dvid in model.errors)]
    if model.allometry:
        sentences.append(
            "Clearances and volumes scale allometrically with {} (reference {:g}).".format(*model.allometry)
        )
    effects = [f"{e.covariate} on {e.parameter} ({_option('COVARIATE', e.form)})" for e in model.covariates]
    sentences.append(f"Covariate effects: {listed(effects)}." if effects else "")
    return " ".join(filter(None, sentences))


def _variability(effects: RandomEffects, between: str) -> str:
    if not effects.etas:
        return ""
    pairs = effects.covariances
    tied = " with ".join(pairs[0]) + " correlated" if len(pairs) == 1 else f"with {_spelt(len(pairs))} correlations"
    verb = "vary" if len(effects.etas) > 1 else "varies"
    return f"{listed(eta.parameter for eta in effects.etas)} {verb} between {between}" + f", {tied}" * bool(pairs) + "."


def meanings(model: Model, names: Iterable[str]) -> dict[str, str]:
    """Empty for a parameter that the user defined."""
    known = {
        of_output(name, dvid): text + f", output {dvid}" * bool(model.other_errors)
        for dvid in model.errors
        for name, text in _OF_ERRORS.items()
    }
    texts = {name: parameter.meaning for name, parameter in builtins_of(model.structure).items()}
    own = {p.name for p in model.definitions.parameters} | {t.name for t in model.definitions.thetas}
    for name in set(individual_parameters(model)) - own:
        peripheral = re.fullmatch(r"([QV])P(\d+)", name)
        kinds = {"Q": "clearance to peripheral", "V": "volume of peripheral"}
        text = f"{kinds[peripheral[1]]} {peripheral[2]}" if peripheral else texts.get(name, "")
        known[f"POP_{name}"] = text.capitalize()
        known[f"POP_{name}"] += f" ({unit})" if text and (unit := _unit(model, name)) else ""
        known[f"ALLO_{name}"] = f"Allometric exponent of {name}"
    for level, effects in random_effects(model).items():
        between = "subjects" if level == "IIV" else "occasions"
        known |= {named(level, e.parameter, e.parameter): f"Variance between {between}" for e in effects.etas}
        known |= {named(level, *pair): f"Covariance between {between}" for pair in effects.covariances}
    stems = {stem_of(e): f"{e.covariate} on {e.parameter}" for e in covariate_effects(model)}

    def effect(name: str) -> str:
        return next((f"Effect of {text}" for stem, text in stems.items() if f"{name}_".startswith(f"{stem}_")), "")

    return {name: known.get(name) or effect(name) for name in names}


def is_apparent(model: Model) -> bool:
    """Whether an unknown bioavailability divides the clearances and volumes."""
    return model.route == "ORAL" and not any(entry.bioavailability for entry in model.definitions.inputs)


def _unit(model: Model, name: str) -> str | None:
    """Volumes are litres only where UNITS has scaled the built-in prediction."""
    units = dict(model.data.units)
    time, litres = units.get("TIME"), {"AMT", "DV"} <= units.keys() and model.definitions.prediction is None
    known = {"time": time} | ({"volume": "L", "clearance": time and f"L/{time}"} if litres else {})
    return known.get(unit_of(name, model.structure))


def _spelt(count: int) -> str:
    return _NUMBERS[count] if count < len(_NUMBERS) else str(count)
