"""Symbolic kernels, and their sensitivities by CasADi.

A kernel works on jets: a value with its first and second derivative along one direction in the space of etas and
thetas. It thus knows nothing of how many there are. The driver runs it over several directions, and gets mixed
derivatives from 2 f_ab = D²(a + b) - D²(a) - D²(b).
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import casadi as ca

SX = Any  # CasADi's overloads are too loose to check
ROW = -1


class Port(NamedTuple):
    """One number that a kernel reads or writes."""

    slot: str  # a block of registers or a data column; the caller wires it
    offset: int
    order: int  # 0, 1 or 2 for a register's value and derivatives; ROW for a column


@dataclass(frozen=True)
class SymbolicKernel:
    function: Any  # from the vector of inputs to the vector of outputs
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


class _Primitive(NamedTuple):
    symbols: SX
    values: SX
    arguments: SX
    rule: Callable[[SX, SX], SX]
    second_rule: Callable[[SX, SX, SX], SX] | None


class Builder:
    """Hands out the symbols that a family of kernels shares."""

    def __init__(self, columns: Iterable[str] = ()) -> None:
        self._columns = frozenset(columns)
        self._symbols: dict[Port, SX] = {}
        self._primitives: list[_Primitive] = []
        self._constants: dict[int, tuple[SX, SX]] = {}

    def named(self, name: str) -> SX:
        return self.column(name) if name in self._columns else self.jet(name)

    def column(self, name: str) -> SX:
        return self._symbol(Port(name, 0, ROW))

    def plain(self, slot: str, offset: int = 0) -> SX:
        """A register that is read as a constant."""
        return self._symbol(Port(slot, offset, 0))

    def jet(self, slot: str, offset: int = 0) -> SX:
        return [self._symbol(Port(slot, offset, order)) for order in range(3)][0]  # noqa: RUF015

    def jets(self, slot: str, size: int) -> SX:
        return ca.vertcat(ca.SX(0, 1), *(self.jet(slot, offset) for offset in range(size)))

    def primitive(
        self,
        arguments: SX,
        values: SX,
        rule: Callable[[SX, SX], SX],
        second_rule: Callable[[SX, SX, SX], SX] | None = None,
    ) -> SX:
        """A function that is differentiated by `rule(result, change of arguments)`, not through its algorithm.

        `second_rule(result, change, second change)` stands in for the derivative of that rule, where it is cheaper.
        """
        symbols = ca.SX.sym("w", values.numel())
        self._primitives.append(_Primitive(symbols, values, arguments, rule, second_rule))
        return symbols

    def constant(self, matrix: SX) -> SX:
        """Stands in for expressions that hold until the parameters change. `constants` lists them."""
        result = ca.SX(matrix)
        for k in range(result.nnz()):
            entry = result.nz[k]
            if not entry.is_constant():
                key = entry.element_hash()
                if key not in self._constants:
                    self._constants[key] = (self.jet("constants", len(self._constants)), entry)
                result.nz[k] = self._constants[key][0]
        return result

    @property
    def constants(self) -> SX:
        return ca.vertcat(ca.SX(0, 1), *(expression for _, expression in self._constants.values()))

    def kernel(
        self, outputs: Mapping[str, SX], orders: Mapping[str | tuple[str, int], int] | None = None
    ) -> SymbolicKernel:
        """Outputs get two derivatives, unless `orders` has fewer for a slot or register. What stays gets no store."""
        orders = orders or {}
        written = [
            (Port(slot, offset, 0), value)
            for slot, block in outputs.items()
            for offset, value in enumerate(ca.vertsplit(ca.densify(ca.SX(block))))
            if not ((same := self._symbols.get(Port(slot, offset, 0))) is not None and ca.is_equal(same, value))
        ]
        taylor = self._differentiate(ca.vertcat(ca.SX(0, 1), *(value for _, value in written)))
        kept = {
            port._replace(order=order): taylor[i, order]
            for i, (port, _) in enumerate(written)
            for order in range(orders.get(port.slot, orders.get(port[:2], 2)) + 1)
        }
        result = ca.vertcat(ca.SX(0, 1), *kept.values())
        used = {symbol.element_hash() for symbol in ca.symvar(result)}
        inputs = {port: symbol for port, symbol in self._symbols.items() if symbol.element_hash() in used}
        function = ca.Function("kernel", [ca.vertcat(ca.SX(0, 1), *inputs.values())], [ca.densify(result)])
        return SymbolicKernel(function, tuple(inputs), tuple(kept))

    def _symbol(self, port: Port) -> SX:
        if port not in self._symbols:
            self._symbols[port] = ca.SX.sym(f"{port.slot}_{port.offset}_{port.order}")
        return self._symbols[port]

    def _differentiate(self, values: SX) -> SX:
        moving = [port for port in self._symbols if port.order > 0]
        variables = ca.vertcat(ca.SX(0, 1), *(self._symbols[p._replace(order=p.order - 1)] for p in moving))
        changes = ca.vertcat(ca.SX(0, 1), *(self._symbols[p] for p in moving))

        def change(expression: SX) -> SX:
            return ca.jtimes(expression, variables, changes) if variables.numel() else 0 * expression

        meanings = []  # of the symbols that stand for expressions, in the order of their making
        for symbols, results, arguments, rule, second_rule in self._primitives:
            meanings.append((symbols, results))
            slopes = rule(symbols, moved := change(arguments))
            if second_rule:
                meanings.append((stand_ins := ca.SX.sym("dw", symbols.numel()), slopes))
                slopes = ca.vertcat(stand_ins, second_rule(symbols, moved, change(moved)))
                symbols = ca.vertcat(symbols, stand_ins)
            variables, changes = ca.vertcat(variables, symbols), ca.vertcat(changes, slopes)
        first = change(values)
        taylor: SX = ca.horzcat(values, first, change(first))
        for symbols, meaning in reversed(meanings):
            if ca.depends_on(taylor, symbols):
                taylor = ca.substitute(taylor, symbols, meaning)
        return taylor
