"""Kernels that add one observation's -2 log likelihood to a subject's total, and give its share of the information."""

import math

import casadi as ca

from mflc.compiler.graph import symbolic
from mflc.compiler.kernels import abi
from mflc.compiler.kernels.builder import SX, Builder, SymbolicKernel
from mflc.compiler.kernels.requests import LikelihoodRequest
from mflc.compiler.kernels.translate import log_normal_cdf, translate
from mflc.compiler.statistics import PREDICTION

# The gradient of log|H| needs no second derivative of a weight.
_WEIGHT_ORDERS: dict[str | tuple[str, int], int] = {(abi.MOVING, abi.WEIGHT + k): 1 for k in (0, 2)}


def likelihood_kernels(request: LikelihoodRequest) -> dict[str, SymbolicKernel]:
    builder = Builder(request.columns)
    column = builder.column
    predicted = builder.jet(abi.MOVING, abi.PREDICTED)
    if request.discrete:
        return {"measured": _discrete(builder, request, predicted)}
    scaling = predicted if request.interaction else builder.jet(abi.MOVING, abi.TYPICAL)
    if request.logarithmic:
        scaling = _at_least(scaling, column("lowest"))
    mean = ca.log(_at_least(predicted, column("lowest"))) if request.logarithmic else predicted
    stated = translate(symbolic(request.variance), lambda name: scaling if name == PREDICTION else builder.named(name))
    variance = _at_least(stated, column("floor"))
    # Before any dose, an error that vanishes with the prediction says nothing. Such a row adds a constant.
    blank = ca.logic_and(ca.logic_and(column("undosed"), predicted == 0), request.logarithmic or stated == 0)

    outputs = {}
    if request.autocorrelated:  # AR(1) in continuous time: condition on the standardised residual before
        correlation = ca.exp(-math.log(2) * column("elapsed") / builder.jet("half_life"))
        deviation = ca.sqrt(variance)
        outputs["carry"] = ca.if_else(blank, 0, (column("observed") - mean) / deviation)
        before = ca.if_else(correlation > 0, builder.jet("carry"), 0)  # at first, another subject's is left there
        mean, variance = mean + correlation * deviation * before, variance * (1 - correlation**2)

    precision = 1 / variance
    if request.channels == 1:
        slopes = ca.jacobian(ca.vertcat(mean, variance), predicted)
        information = ca.vertcat(
            predicted, ca.if_else(blank, 0, precision * (slopes[0] ** 2 + precision * slopes[1] ** 2 / 2))
        )
    else:
        information = ca.vertcat(mean, ca.if_else(blank, 0, precision), ca.log(variance), ca.if_else(blank, 0, 0.5))

    informations = {"measured": information}
    terms = {"measured": ca.log(variance) + (column("observed") - mean) ** 2 * precision}
    if request.censoring:
        below = log_normal_cdf(builder, (column("observed") - mean) * ca.sqrt(precision))
        if request.censoring == "M4" and not request.logarithmic:
            zero = mean * ca.sqrt(precision)
            below += ca.log(-ca.expm1(log_normal_cdf(builder, -zero) - below)) - log_normal_cdf(builder, zero)
        terms["censored"] = -2 * below
        # A censored sample informs as far as the limit binds: the curvature of -log Φ(z) is λ (λ + z), with λ = φ/Φ.
        z = (column("observed") - mean) * ca.sqrt(precision)
        ratio = ca.exp(-(z**2) / 2 - log_normal_cdf(builder, z)) / math.sqrt(2 * math.pi)
        share = ca.vertcat(*[1, ratio * (ratio + z)] * request.channels)
        informations["censored"] = information * share
    return {
        kind: builder.kernel(
            {
                "total": builder.jet("total") + ca.if_else(blank, column("blank"), term),
                abi.MOVING: informations[kind],
                **outputs,
            },
            _WEIGHT_ORDERS,
        )
        for kind, term in terms.items()
    }


def _discrete(builder: Builder, request: LikelihoodRequest, predicted: SX) -> SymbolicKernel:
    """The column `blank` holds 2 log(count!). The information is 1/variance, as in any exponential family."""
    observed, mean = builder.column("observed"), _at_least(predicted, abi.LEAST_MEAN)
    if request.discrete == "POISSON":
        term, variance = 2 * (mean - observed * ca.log(mean)) + builder.column("blank"), mean
    else:
        other = _at_least(1 - predicted, abi.LEAST_MEAN)
        chance = ca.if_else(observed > 0, mean, other)
        term, variance = ca.if_else(chance < 1, -2 * ca.log(chance), 0), mean * other
    inside = ca.logic_and(predicted > abi.LEAST_MEAN, request.discrete == "POISSON" or predicted < 1 - abi.LEAST_MEAN)
    information = ca.vertcat(predicted, ca.if_else(inside, 1 / variance, 0), *[0, 0] * (request.channels - 1))
    return builder.kernel({"total": builder.jet("total") + term, abi.MOVING: information}, _WEIGHT_ORDERS)


def _at_least(value: SX, floor: SX) -> SX:
    return ca.if_else(value < floor, floor, value)
