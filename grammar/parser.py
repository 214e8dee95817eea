"""Text to syntax tree, with every fault found in one pass."""

import math
import re
from collections import deque
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedToken, v_args
from lark.lexer import BasicLexer, LexerThread

from mflc.grammar.arguments import check_call, refuse
from mflc.grammar.diagnostic import Diagnostic, MflError, Span
from mflc.grammar.formula import Apply, Formula, Name, Number, Text
from mflc.grammar.statements import SIGNATURES, unknown_statement
from mflc.grammar.tokens import CLOSING, OPENING, read_words, split
from mflc.grammar.tree import Argument, Arrow, Comment, Listing, Range, Sign, Statement, Symbol, Tree, Value

MAX_CHARACTERS = 100_000
MAX_NESTING = 40
MAX_OPERATORS = 150  # in one statement; later stages recurse over formulas
MAX_FAULTS = 100

_OPERATORS = ("OR", "AND", "NOT", "COMPARE", "PLUS", "MINUS", "STAR", "SLASH", "POWER")
_STRAY_HINTS = {
    **dict.fromkeys("\"'“”„‘’", "this quotation mark has no partner on its line"),
    **dict.fromkeys("−–—‐‑", "write a plain -"),
    **dict.fromkeys("{}", "lists take square brackets"),
    "&": "write AND",
    "|": "write OR",
    "!": "write NOT, or != to compare",
    "×": "write *",
    "…": "a range has two dots, as in 0..2",
    ":": "a range has two dots, as in 0..2",
    ".": "put a path, or a column name with a dot, in quotes",
    "@": "a symbol is @ and a name, as in @PK",
    "\0": "save the file as UTF-8",
}


@dataclass(frozen=True, slots=True)
class Syntax:
    """What could be read of one text, whatever its statements mean."""

    tree: Tree
    tokens: tuple[Token, ...]  # of the statements that could be read, with the braces and comments
    diagnostics: tuple[Diagnostic, ...]
    broken: frozenset[str]  # the first words of the statements that were left out


def lex(text: str) -> list[Token]:
    tokens = LexerThread.from_text(_lexer(), text).lex(None)  # type: ignore[no-untyped-call]
    return [t for t in tokens if t.type not in ("SPACE", "NEWLINE")]


def scan(text: str, source: str) -> Syntax:
    if len(text) > MAX_CHARACTERS:
        refuse("too-large", f"a spec may have {MAX_CHARACTERS:,} characters at most", Span(source, 1, 1))
    text = re.sub("\r\n?|[\x85\u2028\u2029]", "\n", text.removeprefix("\ufeff"))
    builder, tokens = _Builder(source, text.split("\n")), lex(text)
    remarks = [t for t in tokens if t.type == "COMMENT"]
    statements = _statements(deque(split(t for t in tokens if t.type != "COMMENT")), builder)
    tree = Tree(statements, tuple(Comment(t.rstrip(), span=builder.span(t)) for t in remarks))
    words = sorted((*builder.words, *remarks), key=lambda token: token.start_pos or 0)
    return Syntax(tree, tuple(words), tuple(builder.faults), frozenset(builder.broken))


def _statements(groups: deque[list[Token]], builder: "_Builder", opening: Token | None = None) -> tuple[Statement, ...]:
    """Up to the end of the text, or of the block that `opening` begins."""
    statements: list[Statement] = []
    while groups:
        head, before = groups[0][0], len(builder.faults)
        if before >= MAX_FAULTS:
            builder.faults.append(Diagnostic("too-large", "too many faults; stopped here", builder.span(head)))
            groups.clear()
            return tuple(statements)
        if opening and head.upper() == "DEFINE":  # blocks do not nest
            break
        group = groups.popleft()
        if opening and head == "}":
            builder.words += [opening, head]
            return tuple(statements)
        has_block = not opening and head.type == "NAME" and bool(groups) and groups[0] == ["{"]
        try:
            statement = builder.read(group)
            if has_block != (head.upper() == "DEFINE"):
                message = "only DEFINE takes a block" if has_block else "DEFINE lacks its block"
                refuse("syntax", message, statement.span, f"for example: {SIGNATURES['DEFINE'].usage}")
        except MflError as error:
            builder.faults += error.diagnostics[:MAX_FAULTS]
        body = _statements(groups, builder, groups.popleft()[0]) if has_block else ()
        if len(builder.faults) == before:
            statements.append(replace(statement, body=body) if body else statement)
        else:
            builder.broken.add("DEFINE" if has_block else head.upper())
    if opening:
        builder.faults.append(Diagnostic("unclosed", "this { is never closed", builder.span(opening), "add a }"))
    return tuple(statements)


@cache
def _lark() -> Lark:
    grammar = Path(__file__).with_name("mfl.lark").read_text(encoding="utf-8")
    return Lark(grammar, start="statement", parser="lalr", lexer="basic")


@cache
def _lexer() -> BasicLexer:
    """It ignores nothing. `Lark.lex` would build one for every text."""
    settings = copy(_lark().lexer_conf)
    settings.ignore = ()
    return BasicLexer(settings)


@v_args(inline=True)
class _Builder(Transformer[Token, Any]):
    """Reads one statement's tokens. The methods after `span` are the grammar's rules."""

    def __init__(self, source: str, lines: Sequence[str]) -> None:
        super().__init__(visit_tokens=False)
        self.source, self.lines = source, lines
        self.faults: list[Diagnostic] = []
        self.broken: set[str] = set()
        self.words: list[Token] = []

    def read(self, tokens: Sequence[Token]) -> Statement:
        head = tokens[0]
        if head.type == "NAME" and head.upper() not in SIGNATURES:
            raise MflError([unknown_statement(self.name(head))])
        if head.type not in ("NAME", "STRAY"):
            hint = {"/": "comments start with #", "}": "it closes no block"}.get(head)
            refuse("syntax", f"expected a statement, found {head[:20]}", self.span(head), hint)
        self._check_brackets(tokens)
        signature = SIGNATURES[head.upper()]
        example = f"for example: {signature.usage}"
        words = list(read_words(tokens, signature))
        if sum(token.type in _OPERATORS for token in words) > MAX_OPERATORS:
            message = f"a statement may have {MAX_OPERATORS} operators at most"
            refuse("too-large", message, self.span(head), "name parts of the formula with PARAMETER or DERIVE")
        parser = _lark().parse_interactive()
        for index, token in enumerate(words):
            try:
                parser.feed_token(token)
            except UnexpectedToken:
                refuse("syntax", f"unexpected {token[:20]}", self.span(token), _advice(words, index) or example)
        try:
            statement: Statement = self.transform(parser.feed_token(Token.new_borrow_pos("$END", "", words[-1])))
        except UnexpectedToken:
            refuse("syntax", f"{head.upper()} lacks its arguments", self.span(head), example)
        self.words += words
        return statement

    def _check_brackets(self, tokens: Sequence[Token]) -> None:
        opened: list[Token] = []
        for token in tokens:
            if token.type in ("STRAY", "BRACE"):
                refuse("syntax", f"unexpected character {token.value!r}", self.span(token), _STRAY_HINTS.get(token))
            if token.type in OPENING:
                opened.append(token)
                if len(opened) > MAX_NESTING:
                    refuse("too-large", f"brackets may nest {MAX_NESTING} deep at most", self.span(token))
            elif token.type in CLOSING:
                wanted = OPENING[CLOSING.index(token.type)]
                if all(t.type != wanted for t in opened):
                    refuse("syntax", f"this {token} closes nothing", self.span(token))
                if opened[-1].type != wanted:
                    break
                opened.pop()
        if opened:
            hint = f"add a {')' if opened[-1].type == 'LPAR' else ']'}"
            refuse("unclosed", f"this {opened[-1]} is never closed", self.span(opened[-1]), hint)

    def span(self, first: Any, last: Any = None) -> Span:
        """From the start of one token or node to the end of another."""
        a, b = (x if isinstance(x, Token) else x.span for x in (first, first if last is None else last))
        line = a.line or 1
        return Span(self.source, line, a.column or 1, b.end_line or 0, b.end_column or 0, self.lines[line - 1])

    def statement(self, head: Token, query: Token | None, _: Token, arguments: Any, close: Token) -> Statement:
        return Statement(self.name(head), query is not None, arguments or (), span=self.span(head, close))

    def arguments(self, *parts: Any) -> tuple[Any, ...]:
        return parts

    items = arguments

    def argument(self, key: Token | None, value: Value) -> Argument:
        return Argument(self.name(key) if key else None, value, span=self.span(key or value, value))

    def listing(self, opening: Token, items: tuple[Value, ...] | None, closing: Token) -> Listing:
        return Listing(items or (), span=self.span(opening, closing))

    def arrow(self, source: Token, target: Token) -> Arrow:
        return Arrow(self.name(source), self.name(target), span=self.span(source, target))

    def range(self, first: Token, last: Token) -> Range:
        return Range(self.number(first), self.number(last), span=self.span(first, last))

    def symbol(self, token: Token) -> Symbol:
        return Symbol(token[1:].upper(), span=self.span(token))

    def sign(self, token: Token) -> Sign:
        return Sign(token.value, span=self.span(token))

    def binary(self, left: Formula, operator: Token, right: Formula) -> Formula:
        return Apply(operator.upper().replace("**", "^"), (left, right), span=self.span(left, right))

    def unary(self, operator: Token, operand: Formula) -> Formula:
        span = self.span(operator, operand)
        if operator.type == "MINUS" and isinstance(operand, Number):
            return Number(0.0 - operand.value, span=span)
        return Apply("NEG" if operator.type == "MINUS" else "NOT", (operand,), span=span)

    def number(self, token: Token) -> Number:
        value = float(token)
        if math.isinf(value):
            self.faults.append(Diagnostic("too-large", "this number is too large", self.span(token)))
            value = 1.0
        return Number(value, span=self.span(token))

    def text(self, token: Token) -> Text:
        value = token[1:-1]
        return Text(value.replace('""', '"') if token[0] == '"' else value, span=self.span(token))

    def name(self, token: Token) -> Name:
        return Name(token.upper(), span=self.span(token))

    def call(self, function: Token, _: Token, *rest: Any) -> Formula:
        *arguments, close = rest
        if fault := check_call(self.name(function), len(arguments)):
            self.faults.append(fault)
            return self.name(function)
        return Apply(function.upper(), tuple(arguments), span=self.span(function, close))

    def group(self, opening: Token, inner: Formula, closing: Token) -> Formula:
        return replace(inner, span=self.span(opening, closing)) if isinstance(inner, Apply) else inner


def _advice(tokens: Sequence[Token], index: int) -> str | None:
    before, token = tokens[index - 1], tokens[index]
    if sum((t.type in OPENING) - (t.type in CLOSING) for t in tokens[:index]) == 0 and before.type == "RPAR":
        return "separate statements with ; or a line end"
    if before.type == "_COMMA" and token.type in CLOSING:
        return "remove the comma before it"
    if token.type == "_ASSIGN" and tokens[0].upper() in ("FILTER", "DERIVE", "PARAMETER"):
        return "write == to compare"
    if token.type == "COMPARE":
        return "join two comparisons with AND"
    return None
