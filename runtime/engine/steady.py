"""The steady state of the dose on one record, as if it had been given at its interval for ever."""

import math

from mflc.compiler.kernels import abi
from mflc.runtime.engine import machine as at
from mflc.runtime.engine.advance import set_step
from mflc.runtime.engine.algebra import invert_unpivoted
from mflc.runtime.engine.dosing import is_forced, registers, run_until, slack, update_rates
from mflc.runtime.engine.extension import compiled, run
from mflc.runtime.engine.jets import combine, copy
from mflc.runtime.engine.machine import CONTROL, ZERO, Machine

_ABSORBING = 100  # the most earlier doses whose input is summed


@compiled
def steady_state(m: Machine, record: int, first_live: int, adds: bool) -> None:
    """The record's series are the live ones from `first_live` on. Those before take no part."""
    copy(m, m.saved, m.state, m.states)
    m.first_live = first_live
    run(m, at.RESET, record, 0)
    for k in range(m.states):  # a baseline must not be added twice
        combine(m, m.saved + k, 1.0, m.saved + k, -1.0, m.state + k)
    if m.wiring[at.STEADY, 0]:
        _cycle(m, record)
        set_step(m, m.rows[record, at.INTERVAL], ZERO, ZERO)
        run(m, at.STEADY, record, 0)
    else:
        _shoot(m, record)
    for k in range(m.states if adds else 0):
        combine(m, m.state + k, 1.0, m.state + k, 1.0, m.saved + k)
    m.first_live = 0
    m.chain_is_filled = m.chained > 0
    update_rates(m)


@compiled
def _cycle(m: Machine, record: int) -> None:
    """Runs the interval that ends at the record. With a lag or a long infusion, earlier repeats act in it."""
    end, interval = m.rows[record, at.TIME], m.rows[record, at.INTERVAL]
    margin = slack(abs(end) + interval)
    m.now, m.clock, m.step_size, m.chain_is_filled = end - interval, ZERO, interval, m.chained > 0
    for k in range(m.first_live, m.n_live):
        series = m.live[k]
        for stops in range(2):
            time = m.values[registers(m, series) + stops]
            m.series[series, at.STARTED + stops] = math.ceil((m.now - margin - time) / interval)
        m.series[series, at.OLDEST] = m.series[series, at.STARTED] - _ABSORBING * is_forced(m, series)
    update_rates(m)
    run_until(m, end, end - margin, record)


@compiled
def _shoot(m: Machine, record: int) -> None:
    """Newton's method on x = G(x), where G is one cycle. The same steps then settle the derivatives."""
    directions, size, begin = m.directions, m.states, m.saved + m.states
    values, matrix = m.values, m.monodromy
    tolerance, floor = 10 * values[CONTROL + abi.TOLERANCE], 1e-6 * values[CONTROL + abi.DOSE_SCALE]
    m.directions = 0
    _cycle(m, record)
    settled = 0
    for _ in range(60):
        copy(m, begin, m.state, size)
        if not settled:
            _linearise(m, record, floor)
        copy(m, m.state, begin, size)
        _cycle(m, record)
        change = leverage = 0.0
        for i in range(size):
            combine(m, m.state + i, 1.0, m.state + i, -1.0, begin + i)
        for i in range(size):
            old = values[begin + i]
            reached = old + values[m.state + i]
            for j in range(size):
                combine(m, begin + i, 1.0, begin + i, matrix[i, j], m.state + j)
            if reached > 0:  # neither below zero nor, while elimination is saturated, beyond all bounds
                values[begin + i] = min(max(values[begin + i], 0.1 * reached), 10 * reached)
            leverage = max(leverage, abs(matrix[i, i]))
            change += abs(values[begin + i] - old) / (abs(old) + floor)
        copy(m, m.state, begin, size)
        if m.broken or not change < math.inf or leverage * tolerance > 1:  # a cycle's change is lost in its error
            break
        if settled or change < min(tolerance * (1 + leverage), 0.01):
            settled += 1
            m.directions = directions
            if not directions or settled > 4:
                return
    m.directions, m.broken = directions, True  # the input exceeds what can be eliminated


@compiled
def _linearise(m: Machine, record: int, floor: float) -> None:
    """Leaves the inverse of I - dG/dx in `monodromy`."""
    size, begin, values, matrix = m.states, m.saved + m.states, m.values, m.monodromy
    for j in range(size, -1, -1):  # first the cycle from x itself
        copy(m, m.state, begin, size)
        nudge = 1e-4 * (abs(values[begin + j]) + 1e3 * floor) if j < size else 0.0
        values[m.state + j % size] += nudge
        _cycle(m, record)
        for i in range(size):
            if j == size:
                matrix[size, i] = values[m.state + i]
            else:
                matrix[i, j] = (i == j) - (values[m.state + i] - matrix[size, i]) / nudge
    invert_unpivoted(matrix, size)
