"""The strictness language: a formula that says which fits may win. Reading one loads no numerical library."""

import re
from collections.abc import Iterator
from dataclasses import replace

from mflc.grammar.diagnostic import Diagnostic, MflError, Span, in_order, suggest
from mflc.grammar.formula import COMPARISONS, Apply, Formula, Name, Number
from mflc.grammar.parser import scan

LOGICAL = ("AND", "OR", "NOT")

_CLASSES = ("", "_THETA", "_OMEGA", "_SIGMA")
FLAGS = (
    "MINIMIZATION_SUCCESSFUL",
    "ROUNDING_ERRORS",
    "MAXEVALS_EXCEEDED",
    *(term + suffix for term in ("FINAL_ZERO_GRADIENT", "ESTIMATE_NEAR_BOUNDARY") for suffix in _CLASSES),
)
QUANTITIES = ("SIGDIGS", "CONDITION_NUMBER", *("RSE" + suffix for suffix in _CLASSES))
_EXAMPLE = "for example: minimization_successful and rse < 0.4"


def read(text: str, source: str = "<strictness>") -> Formula | None:
    """The checked condition of a text of its own. An empty text has none."""
    lines = re.split("\r\n?|[\n\x85\u2028\u2029]", text)
    whole = Span(source, 1, 1, len(lines), len(lines[-1]) + 1, lines[0])
    # The grammar reads formulas inside statements, so the text goes into one that takes a formula.
    syntax = scan(f"FILTER(\n{text}\n)", source)
    malformed = Diagnostic("syntax", "this is not one whole condition; are its brackets paired?", whole, _EXAMPLE)

    def relocated(fault: Diagnostic) -> Diagnostic:
        if not fault.span or not 1 < fault.span.line <= len(lines) + 1:
            return replace(fault, span=whole) if fault.code == "too-large" else malformed
        span = replace(fault.span, line=fault.span.line - 1, end_line=fault.span.end_line - 1)
        return replace(fault, span=span, hint=_EXAMPLE if "FILTER" in (fault.hint or "") else fault.hint)

    if syntax.diagnostics:
        raise MflError([relocated(syntax.diagnostics[0])])
    match [(argument.key, argument.value) for s in syntax.tree.statements for argument in s.arguments]:
        case []:
            return None
        case [(None, Formula() as condition)]:
            if faults := in_order(map(relocated, check(condition))):
                raise MflError(faults)
            return condition
        case [(Name(), _)]:
            raise MflError([Diagnostic("syntax", "unexpected =", whole, "write == to compare")])
    raise MflError([malformed])


def check(condition: Formula) -> Iterator[Diagnostic]:
    """Unknown terms, and numbers where a condition belongs or the reverse."""
    if isinstance(condition, Apply) and condition.operator in LOGICAL:
        for part in condition.arguments:
            yield from check(part)
    elif isinstance(condition, Apply) and condition.operator in COMPARISONS:
        for side in (side for side in condition.arguments if not isinstance(side, Number)):
            yield from _expect(side, QUANTITIES, "a number", f"the numeric terms are {', '.join(QUANTITIES).lower()}")
    else:
        yield from _expect(condition, FLAGS, "a condition", "compare a number with a limit, as in rse < 0.4")


def _expect(node: Formula, terms: tuple[str, ...], what: str, hint: str) -> Iterator[Diagnostic]:
    if isinstance(node, Name) and node.name not in (known := (*FLAGS, *QUANTITIES)):
        close = suggest(node.name.lower(), map(str.lower, known), f"the terms are {', '.join(known).lower()}")
        yield Diagnostic("unknown-term", f"strictness has no term {node.name.lower()}", node.span, close)
    elif not (isinstance(node, Name) and node.name in terms):
        yield Diagnostic("bad-argument", f"expected {what}, found {str(node).lower()}", node.span, hint)
