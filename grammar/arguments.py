"""The kinds of argument. Each turns a node into a plain value, or says what it expected."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from mflc.grammar.diagnostic import Diagnostic, MflError, Span, suggest
from mflc.grammar.formula import FUNCTIONS, Apply, Formula, Name, Number, Text
from mflc.grammar.tree import Arrow, Listing, Range, Sign, Symbol, Value

MAX_COUNT = 100

Kind = Callable[[Value], object]
Names = tuple[Name, ...] | Symbol


def refuse(code: str, message: str, span: Span | None, hint: str | None = None) -> NoReturn:
    raise MflError([Diagnostic(code, message, span, hint)])


def _expected(what: str, node: Value, hint: str | None = None) -> NoReturn:
    found = str(node)
    refuse(
        "bad-argument", f"expected {what}, found {found if len(found) < 40 else found[:37] + '...'}", node.span, hint
    )


def _items(node: Value) -> tuple[Value, ...]:
    if not isinstance(node, Listing):
        return (node,)
    if not node.items:
        refuse("empty-list", "this list is empty", node.span, "name at least one option, or remove the statement")
    return node.items


def _is_wildcard(node: Value) -> bool:
    return node == Sign("*")


@dataclass(frozen=True, slots=True)
class Choice:
    """One of `options`. With a `wildcard`, also a list of them, or `*` for those."""

    options: tuple[str, ...]
    wildcard: tuple[str, ...] | None = None
    repeats: bool = False  # the list is a sequence, not a set

    def __call__(self, node: Value) -> Any:
        if self.wildcard is None:
            return self._one(node)
        if _is_wildcard(node):
            return self.wildcard
        found, faults = [], list[Diagnostic]()
        for item in _items(node):
            try:
                found.append(self._one(item))
            except MflError as error:
                faults += error.diagnostics
        if faults:
            raise MflError(faults)
        return tuple(found if self.repeats else dict.fromkeys(found))

    def _one(self, node: Value) -> str:
        if isinstance(node, Name) and node.name in self.options:
            return node.name
        listed = ", ".join(self.options[:30])
        if not isinstance(node, Name):
            _expected(f"one of {listed}", node)
        refuse("unknown-option", f"{node.name} is not one of {listed}", node.span, suggest(node.name, self.options))


def one_of(*options: str) -> Choice:
    return Choice(options)


def any_of(*options: str) -> Choice:
    return Choice(options, options)


def count(node: Value) -> int:
    if not (isinstance(node, Number) and node.value >= 0 and node.value == int(node.value)):
        _expected(
            "a whole number from 0 up", node, f"write {node} without brackets" if isinstance(node, Range) else None
        )
    if node.value > MAX_COUNT:
        refuse("too-large", f"{node} is past the limit of {MAX_COUNT}", node.span)
    return int(node.value)


def ordinal(node: Value) -> int:
    return count(node) or _expected("a whole number from 1 up", node)


def whole(lowest: int, highest: int) -> Callable[[Value], int]:
    def read(node: Value) -> int:
        if not (isinstance(node, Number) and lowest <= node.value <= highest and node.value == int(node.value)):
            _expected(f"a whole number from {lowest} to {highest}", node)
        return int(node.value)

    return read


def counts(node: Value) -> tuple[int, ...]:
    if not isinstance(node, Range):
        return tuple(dict.fromkeys(map(count, _items(node))))
    first, last = count(node.first), count(node.last)
    if first > last:
        refuse("empty-list", f"the range {node} is empty", node.span, f"did you mean {last}..{first}?")
    return tuple(range(first, last + 1))


def transit_counts(node: Value) -> tuple[int | str, ...]:
    if isinstance(node, Listing) and Name("N") in node.items:
        _expected("whole numbers", node, "an estimated count has a statement of its own: TRANSITS(N)")
    return ("N",) if node == Name("N") else counts(node)


def name(node: Value) -> Name:
    return node if isinstance(node, Name) else _expected("a name", node)


def label(node: Value) -> Name:
    """A name that comes from a dataset, and so may need quotes."""
    return Name(node.value.strip().upper(), span=node.span) if isinstance(node, Text) and node.value else name(node)


def name_list(node: Value) -> tuple[Name, ...]:
    return tuple(dict.fromkeys(map(label, _items(node))))


def names(wildcard: str) -> Callable[[Value], Names]:
    """A name, a list of names, a symbol, or `*` for the symbol `wildcard`."""

    def read(node: Value) -> Names:
        if _is_wildcard(node):
            return Symbol(wildcard, span=node.span)
        return node if isinstance(node, Symbol) else name_list(node)

    return read


def symbol_name(node: Value) -> Name:
    if isinstance(node, Symbol):
        _expected("a name", node, f"define it as {node.name} and use it as {node}")
    if not name(node).name.replace("_", "a").isalpha():
        _expected("a symbol's name", node, "a symbol's name has letters and _ only")
    return name(node)


def number(node: Value) -> float:
    return node.value if isinstance(node, Number) else _expected("a number", node)


def positive(node: Value) -> float:
    return number(node) if number(node) > 0 else _expected("a number above 0", node)


def decimal(node: Value) -> float:
    span = node.span
    if isinstance(node, Number) and span and "E" in span.text[span.column - 1 : span.end_column - 1].upper():
        refuse("bad-argument", "this number takes no exponent", span, f"write {node}")
    return positive(node)


def text(node: Value) -> str:
    if isinstance(node, Text) and node.value and node.value.isprintable():
        return node.value
    _expected("text in quotes", node)


def level(node: Value) -> float | str:
    if isinstance(node, Number | Text):
        return node.value
    _expected("a number or a category in quotes", node)


def operator(node: Value) -> str:
    return node.sign if isinstance(node, Sign) else _expected("* or +", node)


def arrow(node: Value) -> Arrow:
    return node if isinstance(node, Arrow) else _expected("two compartments, as in GUT -> CENTRAL", node)


def formula(node: Value) -> Formula:
    if not isinstance(node, Formula):
        _expected("a formula", node)
    compared = [a for n in node.walk() if isinstance(n, Apply) and n.operator in ("==", "!=") for a in n.arguments]
    for part in node.walk():
        if isinstance(part, Text) and not any(part is argument for argument in compared):
            _expected("a number or a name", part, 'quoted text can only be compared with a column, as in SEX == "F"')
    return node


def check_call(function: Name, arguments: int) -> Diagnostic | None:
    if function.name not in FUNCTIONS:
        hint = suggest({"LN": "LOG"}.get(function.name, function.name), FUNCTIONS, f"there are {', '.join(FUNCTIONS)}")
        return Diagnostic("unknown-function", f"there is no function {function}", function.span, hint)
    if arguments != (wanted := FUNCTIONS[function.name]):
        message = f"{function} takes {wanted} argument{'s' * (wanted > 1)}, not {arguments}"
        return Diagnostic("bad-argument", message, function.span)
    return None
