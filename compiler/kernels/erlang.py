"""Closed forms for a chain of compartments that all empty at one rate k. Below, u = k t."""

from functools import reduce
from itertools import accumulate, count

import casadi as ca

from mflc.compiler.kernels.builder import SX, Builder


def poisson(u: SX, size: int) -> list[SX]:
    """p_m = exp(-u) u^m / m!, the share of drug that has moved m compartments on."""
    return list(accumulate(range(1, size), lambda p, m: p * (u * (1 / m)), initial=ca.exp(-u)))


def shifted(builder: Builder, amounts: SX, u: SX) -> SX:
    """The chain's amounts after the time t."""
    shares = ca.vertcat(*poisson(u, amounts.numel()))

    def rule(result: SX, change: SX) -> SX:
        return _convolved(shares, change[:-1]) + _net_inflow(result) * change[-1]

    def second_rule(result: SX, change: SX, second: SX) -> SX:
        crossed = _net_inflow(_convolved(shares, change[:-1])) * (2 * change[-1])
        return rule(result, second) + crossed + _net_inflow(_net_inflow(result)) * change[-1] ** 2

    return builder.primitive(ca.vertcat(amounts, u), _convolved(shares, amounts), rule, second_rule)


def delivered(builder: Builder, amounts: SX, u: SX, v: SX) -> SX:
    """What the chain's amounts have brought to a mode of rate μ after it, and is still there; v = μ t.

    The partial derivatives by u and v are the same in all directions, so they are summed over the chain first.
    """
    size, x = amounts.numel(), amounts[::-1]
    t, w = ca.SX.sym("t", size + 2), ca.SX.sym("w")  # each derivative needs one more T; w is 1/u
    order = ca.DM(range(1, size + 2)) * w
    by_u, by_v = (ca.vertcat(part, 0) for part in (order * (t[:-1] - t[1:]), order * t[1:] - t[:-1]))
    by_uu = ca.jtimes(by_u, ca.vertcat(t, w), ca.vertcat(by_u, -(w**2)))
    table = ca.horzcat(t, by_u, by_v, by_uu, ca.jtimes(by_u, t, by_v), ca.jtimes(by_v, t, by_v))[:size, :].T
    table = ca.substitute(table, ca.vertcat(t, w), ca.vertcat(_transfers(u, v, size + 2), 1 / u))
    y, y_u, y_v, y_uu, y_uv, y_vv = ca.vertsplit(table @ x)

    def rule(_: SX, change: SX) -> SX:
        return table[0, :] @ change[:size] + y_u * change[size] + y_v * change[size + 1]

    def second_rule(result: SX, change: SX, second: SX) -> SX:
        (x_u, x_v), (du, dv) = ca.vertsplit(table[1:3, :] @ change[:size]), ca.vertsplit(change[size:])
        return rule(result, second) + du * (2 * (x_u + y_uv * dv) + y_uu * du) + dv * (2 * x_v + y_vv * dv)

    return builder.primitive(ca.vertcat(x, u, v), y, rule, second_rule)


def _transfers(u: SX, v: SX, top: int) -> SX:
    """T_1..T_top: of a unit amount m compartments before the mode, what is in that mode.

    T_m = u^m exp(-u) φ_m(u - v), where φ_m(z) = Σ z^j/(j + m)!. The recurrence T_m = p_m + T_(m+1) z/u is stable
    upwards while m ≤ |z| and downwards beyond, so that equal rates are no special case.
    """
    z, p = u - v, poisson(u, top + 1)
    upwards = list(accumulate(p[:top], lambda t, share: (t - share) * (u / z), initial=ca.exp(-v)))[1:]
    downwards = list(accumulate(range(top, 1, -1), lambda s, m: 1 + (z * (1 / m)) * s, initial=_series(z, top)))[::-1]
    return ca.vertcat(*(ca.if_else(ca.fabs(z) < m + 1, p[m + 1] * downwards[m], upwards[m]) for m in range(top)))


def _series(z: SX, m: int) -> SX:
    """m! φ_m(z), to rounding error for |z| ≤ m. Four interleaved Horner sums keep the processor busy."""
    coefficients = [1.0]
    for j in count(1):
        if coefficients[-1] < 1e-17:
            break
        coefficients.append(coefficients[-1] * m / (m + j))
    x = z * (1 / m)
    sums = [reduce(lambda tail, c: c + x**4 * tail, reversed(coefficients[r::4])) for r in range(4)]
    return (sums[0] + x * sums[1]) + x**2 * (sums[2] + x * sums[3])


def _convolved(shares: SX, amounts: SX) -> SX:
    size = amounts.numel()
    return ca.vertcat(*(sum(shares[j - i] * amounts[i] for i in range(j + 1)) for j in range(size)))


def _net_inflow(amounts: SX) -> SX:
    return ca.vertcat(0, amounts)[:-1] - amounts
