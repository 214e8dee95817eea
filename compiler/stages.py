"""The simpler model that is fitted first, and what a sequential fit holds from it."""

from dataclasses import replace

from mflc.compiler.effects import response_parameters, without_response
from mflc.compiler.families import BASELINE
from mflc.compiler.model import Model, RandomEffects
from mflc.compiler.outputs import of_output, response_outputs
from mflc.compiler.statistics import (
    CORRELATION_HALF_LIFE,
    ERROR_SCALE,
    Statistics,
    columns_used,
    error_scales,
    individual_parameters,
    random_effects,
    variance_name,
)
from mflc.compiler.system import system_of


def precursor(model: Model) -> Model | None:
    """Without the drug's effect; or else with quasi-steady-state binding. None if there is no such model.

    A response that ignores the drug shares no parameter with it, so that model's PK estimates are the PK's own.
    """
    extension = model.structure.extension
    if extension.response not in ((), BASELINE):
        extension = replace(extension, response=BASELINE)
    elif extension.tmdd not in ("", "QSS"):
        extension = replace(extension, tmdd="QSS")
    else:
        return None
    simpler = replace(
        model, structure=replace(model.structure, extension=extension), best_modes=False, sequential=False
    )
    present, response = {*individual_parameters(simpler), *error_scales(model)}, response_parameters(simpler)

    def kept(effects: RandomEffects) -> RandomEffects:
        pairs = (p for p in effects.covariances if present.issuperset(p) and (p[0] in response) == (p[1] in response))
        return RandomEffects(tuple(eta for eta in effects.etas if eta.parameter in present), tuple(pairs))

    covariates = tuple(effect for effect in model.covariates if effect.parameter in present)
    simpler = replace(simpler, iiv=kept(model.iiv), iov=kept(model.iov), covariates=covariates)
    # A formula of the user's may name a compartment or a parameter that has gone.
    return simpler if set(columns_used(simpler)) <= set(columns_used(model)) else None


def drug_estimates(model: Model, statistics: Statistics) -> set[str]:
    """The population parameters of everything but the response."""
    outputs = model.errors.keys() - set(response_outputs(model.structure.extension, model.definitions))
    own = {*individual_parameters(model), *(of_output(ERROR_SCALE, dvid) for dvid in outputs)}
    own -= response_parameters(model)
    formulas = [*(statistics.parameters[name] for name in own & statistics.parameters.keys())]
    formulas += [statistics.variances[dvid] for dvid in outputs]
    names = {name for formula in formulas for name in formula.names()}
    names.update(of_output(CORRELATION_HALF_LIFE, dvid) for dvid in outputs)
    names.update(system_of(without_response(model)).names())
    variances = {variance_name(level, a, b) for level in random_effects(model) for a in own for b in own}
    return (names & statistics.thetas.keys()) | variances
