"""Formulas as immutable trees. Users write them in specs, and built-in features are made of the same nodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from mflc.grammar.diagnostic import Span

# Name to number of arguments. A comparison counts as 0 or 1; IF(a, b, c) is b where a holds, otherwise c.
FUNCTIONS = {"EXP": 1, "LOG": 1, "SQRT": 1, "ABS": 1, "EXPIT": 1, "LOGIT": 1, "LGAMMA": 1, "MIN": 2, "MAX": 2, "IF": 3}
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_BINDING = (
    {"OR": 1, "AND": 2, "NOT": 3} | dict.fromkeys(COMPARISONS, 4) | {"+": 5, "-": 5, "*": 6, "/": 6, "NEG": 7, "^": 8}
)
_ATOM = 9


@dataclass(frozen=True, slots=True)
class Formula:
    span: Span | None = field(default=None, compare=False, repr=False, kw_only=True)

    def __add__(self, other: Formula | float) -> Formula:
        return apply("+", self, other)

    def __radd__(self, other: float) -> Formula:
        return apply("+", other, self)

    def __sub__(self, other: Formula | float) -> Formula:
        return apply("-", self, other)

    def __rsub__(self, other: float) -> Formula:
        return apply("-", other, self)

    def __mul__(self, other: Formula | float) -> Formula:
        return apply("*", self, other)

    def __rmul__(self, other: float) -> Formula:
        return apply("*", other, self)

    def __truediv__(self, other: Formula | float) -> Formula:
        return apply("/", self, other)

    def __rtruediv__(self, other: float) -> Formula:
        return apply("/", other, self)

    def __pow__(self, other: Formula | float) -> Formula:
        return apply("^", self, other)

    def __neg__(self) -> Formula:
        return apply("NEG", self)

    def walk(self) -> Iterator[Formula]:
        yield self
        if isinstance(self, Apply):
            for argument in self.arguments:
                yield from argument.walk()

    @property
    def leaves(self) -> tuple[Formula, ...]:
        """The names, numbers and texts from left to right, each as often as it occurs."""
        return (self,)

    def names(self) -> tuple[str, ...]:
        """The names that occur, in order of first appearance."""
        return self._names if isinstance(self, Apply) else (self.name,) if isinstance(self, Name) else ()

    def substitute(self, values: Mapping[str, Formula]) -> Formula:
        if isinstance(self, Apply):
            return Apply(self.operator, tuple(a.substitute(values) for a in self.arguments), span=self.span)
        return values.get(self.name, self) if isinstance(self, Name) else self


@dataclass(frozen=True, slots=True)
class Number(Formula):
    value: float

    def __str__(self) -> str:
        return repr(float(self.value)).removesuffix(".0")


@dataclass(frozen=True, slots=True)
class Text(Formula):
    """A quoted category, to compare with a column."""

    value: str

    def __str__(self) -> str:
        return '"' + self.value.replace('"', '""') + '"'


@dataclass(frozen=True, slots=True)
class Name(Formula):
    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Apply(Formula):
    """An operator (NEG is the unary minus) or one of FUNCTIONS. It remembers what takes a walk to find."""

    operator: str
    arguments: tuple[Formula, ...]

    def __hash__(self) -> int:
        known: dict[str, int] = vars(self)  # a cached property would take more of the stack than deep formulas leave
        if "hash" not in known:
            known["hash"] = hash((self.operator, self.arguments))
        return known["hash"]

    @cached_property
    def leaves(self) -> tuple[Formula, ...]:
        found, stack = [], list(self.arguments[::-1])
        while stack:
            if isinstance(node := stack.pop(), Apply):
                stack += node.arguments[::-1]
            else:
                found.append(node)
        return tuple(found)

    @cached_property
    def _names(self) -> tuple[str, ...]:
        return tuple({leaf.name: None for leaf in self.leaves if isinstance(leaf, Name)})

    def __str__(self) -> str:
        if self.operator not in _BINDING:
            return f"{self.operator}({', '.join(map(str, self.arguments))})"
        level = _BINDING[self.operator]
        if len(self.arguments) == 1:
            return ("-" if self.operator == "NEG" else "NOT ") + _bracket(self.arguments[0], level + 1)
        left, right = self.arguments
        if self.operator == "^":
            return f"{_bracket(left, _ATOM)}^{_bracket(right, _ATOM)}"
        return f"{_bracket(left, level + (self.operator in COMPARISONS))} {self.operator} {_bracket(right, level + 1)}"


def apply(operator: str, *arguments: Formula | float) -> Formula:
    return Apply(operator, tuple(a if isinstance(a, Formula) else Number(a) for a in arguments))


def _bracket(node: Formula, level: int) -> str:
    binding = _BINDING.get(node.operator, _ATOM) if isinstance(node, Apply) else _ATOM
    if isinstance(node, Number) and node.value < 0:
        binding = _BINDING["NEG"]
    return str(node) if binding >= level else f"({node})"
