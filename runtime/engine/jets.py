"""Arithmetic on registers, and derivatives read from them."""

from mflc.compiler.kernels.abi import LANES, WIDTH
from mflc.runtime.engine.extension import blend, compiled
from mflc.runtime.engine.machine import VARIABLES, ZERO, Machine


@compiled
def combine(m: Machine, target: int, a: float, x: int, b: float, y: int) -> None:
    """target = a x + b y."""
    m.values[target] = a * m.values[x] + b * m.values[y]
    for chunk in range((m.directions + LANES - 1) // LANES):
        at = chunk * m.stride
        blend(m.taylor, at + target * WIDTH, a, at + x * WIDTH, b, at + y * WIDTH)


@compiled
def copy(m: Machine, target: int, source: int, count: int) -> None:
    for k in range(count):
        combine(m, target + k, 1.0, source + k, 0.0, ZERO)


@compiled
def clear(m: Machine, target: int, count: int) -> None:
    for k in range(count):
        combine(m, target + k, 0.0, ZERO, 0.0, ZERO)


@compiled
def seed(m: Machine, variable: int, slope: float, curvature: float) -> None:
    """Sets a variable's derivatives in every direction that moves it."""
    for other in range(m.variables):
        if other == variable or min(other, variable) < m.etas:
            at = m.places[variable, other] + (VARIABLES + variable) * WIDTH
            m.taylor[at] = slope
            m.taylor[at + LANES] = curvature


@compiled
def first(m: Machine, register: int, a: int) -> float:
    slope: float = m.taylor[m.places[a, a] + register * WIDTH]
    return slope


@compiled
def along(m: Machine, register: int, a: int, b: int) -> float:
    """The second derivative along a + b, or along a where the two are one."""
    curvature: float = m.taylor[m.places[a, b] + register * WIDTH + LANES]
    return curvature


@compiled
def second(m: Machine, register: int, a: int, b: int) -> float:
    if a == b:
        return along(m, register, a, a)
    return (along(m, register, a, b) - along(m, register, a, a) - along(m, register, b, b)) / 2
