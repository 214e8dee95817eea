"""The statistical half of a model, as formulas: individual parameters, random effects and the residual variance."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain
from math import inf

from mflc.compiler.catalogue import ERRORS, OF_DRUG, OF_ERROR, builtins_of, error_parameters
from mflc.compiler.catalogue.errors import F
from mflc.compiler.covariates import CATEGORICAL, Coefficient, Covariate, Level, allometric_exponent, factor_of, stem_of
from mflc.compiler.model import CovariateEffect, Definitions, ErrorModel, Eta, Model, RandomEffects, Theta
from mflc.compiler.outputs import OUTPUT, by_output, of_output, without_output
from mflc.compiler.system import System, builtin_parameters, system_of
from mflc.grammar.formula import Formula, Name, Number, apply

PREDICTION = "F"
ERROR_SCALE = "RUV"  # the individual parameter that multiplies the residual SD
TIME_AFTER_DOSE = "TAD"
OCCASION = "OCC"
CORRELATION_HALF_LIFE = "POP_AUTOCORRELATION"

VARIANCES = {name: entry.variance for name, entry in ERRORS.items()} | {"POISSON": F, "BINARY": F * (1 - F)}
ERROR_THETAS = tuple(OF_ERROR)  # each output has its own


@dataclass(frozen=True)
class Statistics:
    parameters: Mapping[str, Formula]  # each in thetas, etas, columns and the parameters before it
    variances: Mapping[int, Formula]  # by DVID, in the same and F
    thetas: Mapping[str, Theta]  # every population parameter outside the random effects' covariance matrices
    coefficients: Mapping[str, Coefficient]

    @property
    def variance(self) -> Formula:
        """Of any sample. With several outputs, it chooses among them by the column DVID."""
        return by_output(self.variances)

    def supplied(self, model: Model, system: System) -> set[str]:
        """The names in these formulas and the system's that only data can give values."""
        names = {*system.names(), *(set(self.variance.names()) - {PREDICTION})}
        names.update(*(formula.names() for formula in self.parameters.values()))
        return names - {*self.parameters, *self.thetas, *eta_names(model)}

    def inline(self, formula: Formula) -> Formula:
        """The formula with no individual parameter left in it."""
        used = {name: self.inlined[name] for name in formula.names() if name in self.parameters}
        return formula.substitute(used) if used else formula

    @cached_property
    def inlined(self) -> Mapping[str, Formula]:
        """Each parameter in thetas, etas and columns alone."""
        found: dict[str, Formula] = {}
        for name, formula in self.parameters.items():
            found[name] = formula if found.keys().isdisjoint(formula.names()) else formula.substitute(found)
        return found


def eta_name(level: str, parameter: str) -> str:
    return ("ETA_" if level == "IIV" else "KAPPA_") + parameter


def eta_names(model: Model) -> tuple[str, ...]:
    return tuple(eta_name(level, e.parameter) for level, effects in random_effects(model).items() for e in effects.etas)


def error_scales(model: Model) -> dict[str, ErrorModel]:
    """The name of the factor on each output's residual SD, with that output's error."""
    return {of_output(ERROR_SCALE, dvid): error for dvid, error in model.errors.items()}


def is_variance(name: str) -> bool:
    """Or a covariance, of the etas or the residual error."""
    return name.startswith(("IIV_", "IOV_", "SIGMA_"))


def variance_name(level: str, first: str, second: str) -> str:
    return "_".join(f"{level}_{name}" for name in sorted({first, second}))


def declared_in(model: Model) -> Definitions:
    """The thetas and parameters of the spec and of the model's forms. Those of a covariate form are each effect's."""
    if not model.forms:
        return model.definitions
    layers = (*(form.definitions for form in model.forms if form.category != "COVARIATE"), model.definitions)
    stated = sorted((p for layer in layers for p in layer.parameters), key=lambda p: p.formula is not None)
    thetas = {theta.name: theta for layer in layers for theta in layer.thetas}
    for dvid, error in model.other_errors:
        for theta in form.definitions.thetas if (form := model.form("ERROR", error.form)) else ():
            thetas[of_output(theta.name, dvid)] = replace(theta, name=of_output(theta.name, dvid))
    return Definitions(tuple(thetas.values()), tuple({p.name: p for p in stated}.values()))


def random_class(model: Model, names: Iterable[str]) -> frozenset[str]:
    """Those of the population parameters that are variances or belong to a parameter with an eta."""
    statistics, levels, etas = bare_statistics(model), random_effects(model), set(eta_names(model))
    formulas = {name: formula.names() for name, formula in statistics.inlined.items()}
    for dvid, variance in statistics.variances.items():
        if any(e.parameter == of_output(ERROR_SCALE, dvid) for effects in levels.values() for e in effects.etas):
            formulas[of_output(PREDICTION, dvid)] = statistics.inline(variance).names()
    varying = {name for name, used in formulas.items() if not etas.isdisjoint(used)}
    random = set(variance_names(model)).union(*(formulas[name] for name in varying))
    stems = tuple(
        stem_of(e) + "_" for e in covariate_effects(model) if e.form in CATEGORICAL and e.parameter in varying
    )
    return frozenset(name for name in names if name in random or name.startswith(stems))


def random_effects(model: Model) -> dict[str, RandomEffects]:
    """Both levels, with the eta on the residual error, and without etas whose variance is fixed at zero."""
    zero = {s.name for s in model.settings if s.fixed and s.value == 0}
    stated = {eta.parameter for eta in model.iiv.etas}
    on_error = tuple(Eta(name) for name, error in error_scales(model).items() if error.iiv and name not in stated)
    levels = {}
    for level, effects in model.levels.items():
        etas = effects.etas + on_error * (level == "IIV")
        kept = {e.parameter: e for e in etas if f"{level}_{e.parameter}" not in zero}
        pairs = tuple(pair for pair in effects.covariances if set(pair) <= set(kept))
        levels[level] = RandomEffects(tuple(kept.values()), pairs)
    return levels


def individual_parameters(model: Model) -> tuple[str, ...]:
    """The individual parameters that the model uses, apart from RUV."""
    return tuple(sorted(_typical_values(model).keys() - error_scales(model).keys()))


def has_parameter(model: Model, name: str) -> bool:
    """Whether this can be a population parameter of the model. Only the data can say which levels a category has."""
    if name in bare_statistics(model).thetas or name in variance_names(model):
        return True
    return any(name.startswith(stem_of(e) + "_") for e in covariate_effects(model) if e.form in CATEGORICAL)


def variance_names(model: Model) -> tuple[str, ...]:
    names = [f"IIV_{name}" for name, error in error_scales(model).items() if error.iiv]
    for level, effects in model.levels.items():
        names += [variance_name(level, e.parameter, e.parameter) for e in effects.etas]
        names += [variance_name(level, *pair) for pair in effects.covariances]
    return tuple(dict.fromkeys(names))


@lru_cache(maxsize=256)
def columns_used(model: Model) -> tuple[str, ...]:
    """The columns that the dataset must have. TAD is derived from the doses, and DVID is 1, where it has none."""
    statistics = bare_statistics(model)
    names = statistics.supplied(model, system_of(model))
    names.update(effect.covariate for effect in covariate_effects(model))
    names.update([OCCASION] * bool(model.iov.etas))
    derived = {TIME_AFTER_DOSE, *[OUTPUT] * bool(model.other_errors)}
    return tuple(sorted(names - statistics.parameters.keys() - statistics.thetas.keys() - derived))


def covariate_effects(model: Model) -> tuple[CovariateEffect, ...]:
    """The stated effects, and the one that an error by a flag column stands for."""
    scales = error_scales(model).items()
    return model.covariates + tuple(CovariateEffect(name, error.by, "CAT2") for name, error in scales if error.by)


def cut_of(model: Model, dvid: int) -> Level | None:
    """The time after dose at which this output's error changes, if the model has one."""
    return dict(model.references).get(of_output(TIME_AFTER_DOSE, dvid))


def error_cuts(model: Model) -> dict[int, str]:
    """For each output with a time-varying error, the reference that holds its time after dose."""
    return {dvid: of_output(TIME_AFTER_DOSE, dvid) for dvid, error in model.errors.items() if error.time_varying}


def bare_statistics(model: Model) -> Statistics:
    """Without the centres and levels that only a dataset can give."""
    return shared_statistics(model, {})


def shared_statistics(model: Model, covariates: Mapping[str, Covariate]) -> Statistics:
    """One object for a model, its fits and its block structures. Its formulas' spans may be another text's."""
    zeros = tuple(setting for setting in model.settings if setting.fixed and setting.value == 0)
    iiv, iov = RandomEffects(model.iiv.etas), RandomEffects(model.iov.etas)
    return _shared(replace(model, iiv=iiv, iov=iov, references=(), settings=zeros), tuple(covariates.items()))


@lru_cache(maxsize=1024)
def _shared(model: Model, covariates: tuple[tuple[str, Covariate], ...]) -> Statistics:
    return statistics_of(model, dict(covariates))


def statistics_of(model: Model, covariates: Mapping[str, Covariate]) -> Statistics:
    coefficients: dict[str, Coefficient] = {}  # the first two stages add theirs
    typical = _typical_values(model)
    parameters = _parameters(model, typical, covariates, coefficients)
    variances = _variances(model, parameters, covariates, coefficients)
    formulas = (*parameters.values(), *system_of(model).formulas(), *variances.values())
    return Statistics(parameters, variances, _thetas(model, typical, formulas, coefficients), coefficients)


def _parameters(
    model: Model,
    typical: Mapping[str, Formula],
    covariates: Mapping[str, Covariate],
    coefficients: dict[str, Coefficient],
) -> dict[str, Formula]:
    """With their etas and covariate effects, each after those that it uses."""
    parameters, levels = {}, random_effects(model)
    for name in sorted(typical, key=lambda name: _depth(name, typical)):
        value = _with_etas(name, typical[name], levels, coefficients)
        effects = [e for e in covariate_effects(model) if e.parameter == name]
        if model.allometry and (exponent := allometric_exponent(name, model, typical, effects)):
            column, reference = model.allometry
            coefficients[f"ALLO_{name}"] = Coefficient(Theta(f"ALLO_{name}"), exponent)
            value *= (Name(column) / reference) ** Name(f"ALLO_{name}")
        for effect in sorted(effects, key=lambda e: e.operator):  # factors first, so that order does not matter
            factor = factor_of(effect, model, covariates.get(effect.covariate, Covariate()), coefficients)
            value = value * factor if effect.operator == "*" else value + (factor - 1)
        parameters[name] = value
    return parameters


def _variances(
    model: Model, parameters: Collection[str], covariates: Mapping[str, Covariate], coefficients: dict[str, Coefficient]
) -> dict[int, Formula]:
    variances, cuts = {}, error_cuts(model)
    for dvid in model.errors:
        variance = _variance(model, dvid)
        if (scale := of_output(ERROR_SCALE, dvid)) in parameters:
            variance *= Name(scale) ** 2
        if dvid in cuts:
            name = of_output("POP_TIME_VARYING", dvid)
            coefficients[name] = Coefficient(Theta(name, 0.0), 1.0)
            early = apply("<", Name(TIME_AFTER_DOSE), float(covariates.get(cuts[dvid], Covariate()).reference))
            variance *= apply("IF", early, Name(name) ** 2, 1)
        variances[dvid] = variance
    return variances


def _thetas(
    model: Model, typical: Mapping[str, Formula], formulas: Iterable[Formula], coefficients: Mapping[str, Coefficient]
) -> dict[str, Theta]:
    """Those that the formulas use, in that order, with their bounds."""
    known = {c.theta.name: c.theta for c in coefficients.values()} | {t.name: t for t in declared_in(model).thetas}
    half_lives = (of_output(CORRELATION_HALF_LIFE, k) for k, error in model.errors.items() if error.autocorrelated)
    used = [*chain.from_iterable(f.names() for f in formulas), *half_lives]
    shares = (e.parameter for e in (*model.iiv.etas, *model.iov.etas) if e.form in ("LOG", "RE_LOG"))
    known = {f"POP_{p}": Theta(f"POP_{p}", 0.0, 1.0) for p in shares if typical.get(p) == Name(f"POP_{p}")} | known
    bounds = _bounds(model)
    return {
        name: known.get(name) or Theta(name, *bounds.get(name, (0.0, inf)))
        for name in used
        if name in known or name.startswith("POP_") or without_output(name) in ERROR_THETAS
    }


def _bounds(model: Model) -> dict[str, tuple[float, float]]:
    """Of the built-in population parameters. Without transits, a user's N is a parameter like any other."""
    absent = OF_DRUG.keys() - builtin_parameters(model.route, model.structure, model.forms)
    present = (p for p in builtins_of(model.structure).values() if p.name not in absent)
    bounds = {f"POP_{p.name}": p.bounds for p in (OF_DRUG["BIO"], *present)}
    for dvid, error in model.errors.items():
        bounds |= {of_output(name, dvid): p.bounds for name, p in error_parameters(error.form).items()}
    return bounds


def _variance(model: Model, dvid: int) -> Formula:
    """Before any factor. The sigmas, and the thetas of an error form, take the names of this output."""
    error = model.errors[dvid]
    form = model.form("ERROR", error.form)
    variance = (form.formula if form else error.variance) or VARIANCES[error.form]
    names = (*ERROR_THETAS, *(theta.name for theta in (form.definitions.thetas if form else ())))
    return variance if dvid == 1 else variance.substitute({name: Name(of_output(name, dvid)) for name in names})


def _typical_values(model: Model) -> dict[str, Formula]:
    own = {p.name: p.formula or Name(f"POP_{p.name}") for p in declared_in(model).parameters}
    builtin = {
        name: Name(f"POP_{name}") for name in (*builtin_parameters(model.route, model.structure, model.forms), "BIO")
    }
    scales = error_scales(model)
    known: dict[str, Formula] = {**builtin, **dict.fromkeys(scales, Number(1)), **own}
    wanted = [*system_of(model).names(), *(name for dvid in model.errors for name in _variance(model, dvid).names())]
    effects: Iterator[Eta | CovariateEffect] = chain(covariate_effects(model), model.iiv.etas, model.iov.etas)
    acted_on = {effect.parameter for effect in effects}
    wanted += (name for name, error in scales.items() if error.iiv or name in own or name in acted_on)
    found: dict[str, Formula] = {}
    while wanted:
        if (name := wanted.pop()) in known and name not in found:
            found[name] = known[name]
            wanted += known[name].names()
    return found


def _depth(name: str, typical: Mapping[str, Formula]) -> tuple[int, str]:
    return 1 + max((_depth(n, typical)[0] for n in typical[name].names() if n in typical), default=0), name


def _with_etas(
    name: str, typical: Formula, levels: Mapping[str, RandomEffects], coefficients: dict[str, Coefficient]
) -> Formula:
    by_form: dict[str, Formula] = {}  # an occasion's kappa adds to the eta of the same form
    for level, effects in levels.items():
        for effect in (e for e in effects.etas if e.parameter == name):
            eta: Formula = Name(eta_name(level, name))
            if effect.transform != "NONE":
                shape = f"POP_{name}_{effect.transform}"
                coefficients[shape] = Coefficient(Theta(shape, -10.0, 10.0), 0.0)
                # Box-Cox of exp(η) and Manly of η are one function, (exp(λη) - 1)/λ.
                eta *= apply("EXPREL", Name(shape) * eta)
            by_form[effect.form] = by_form[effect.form] + eta if effect.form in by_form else eta
    for form, eta in by_form.items():
        match form:
            case "EXP":
                typical *= apply("EXP", eta)
            case "ADD":
                typical += eta
            case "PROP":
                typical *= 1 + eta
            case "LOG" | "RE_LOG":
                typical = apply("EXPIT", apply("LOGIT", typical) + eta)
    return typical
