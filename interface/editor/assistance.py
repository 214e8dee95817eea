"""What an editor offers at a place in a spec. It reads tokens, so the statement there may be unfinished."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lark import Token

from mflc.compiler.catalogue import ENTRIES
from mflc.compiler.features import COLUMN_SYMBOLS, PARAMETER_SYMBOLS
from mflc.compiler.options import ALGORITHMS, STEP_OPTIONS, option_kinds
from mflc.compiler.reading.checks import parameters_of
from mflc.compiler.reading.spec import parse_spec, read_space
from mflc.grammar import arguments
from mflc.grammar.formula import FUNCTIONS
from mflc.grammar.glossary import SUMMARIES
from mflc.grammar.parser import lex
from mflc.grammar.sources import Parsed, Source
from mflc.grammar.statements import SIGNATURES, STRUCTURAL, Signature
from mflc.grammar.tokens import CLOSING, OPENING, split

_NAMES_PARAMETERS = {("IIV", 0), ("IOV", 0), ("COVARIATE", 0), ("TRANSFORM", 0), ("COVARIANCE", 1)}


@dataclass(frozen=True, slots=True)
class Suggestion:
    text: str
    kind: str  # Keyword, EnumMember, Property, Variable or Function, as editors call them
    detail: str | None = None


def word_start(text: str, offset: int) -> int:
    """Where the word that ends at `offset` begins. It takes in a symbol's @, and the hyphens of an option."""
    start = offset
    while start and (text[start - 1].isalnum() or text[start - 1] in "_@-"):
        start -= 1
    word = text[start:offset].upper()
    return start if word.startswith(("SEQ-", "MIX-")) else start + word.rfind("-") + 1


def complete(source: Source, offset: int) -> list[Suggestion]:
    """What may stand where the word that ends at `offset` does."""
    parsed = parse_spec(source)
    tokens = lex(source.text[: word_start(source.text, offset)] + "_")  # the last token holds the cursor
    if tokens[-1].type == "COMMENT":
        return []
    *_, statement = split(token for token in tokens if token.type != "COMMENT")
    if any(token.type == "STRAY" for token in statement):  # in unfinished quotes
        return []
    keyword, position, key = _place(statement[:-1])
    if keyword is None:
        return [Suggestion(name, "Keyword", signature.usage) for name, signature in SIGNATURES.items()]
    if keyword == "SEARCH" and position and (step := statement[2].upper()) in STEP_OPTIONS:
        return list(_searching(step, position, key))
    return list(dict.fromkeys(_arguments(parsed, keyword, position, key)))


def hover(source: Source, offset: int) -> str | None:
    """Markdown on the statement around `offset`, or on the user's feature that is named there."""
    parsed = parse_spec(source)
    for statement in split(token for token in lex(source.text) if token.type != "COMMENT"):
        for index, token in enumerate(statement):
            if token.type == "NAME" and (token.start_pos or 0) <= offset <= (token.end_pos or 0):
                for clause in parsed.clauses:
                    if clause.keyword == "DEFINE" and clause.values[1].name == token.upper():
                        return "\n".join(f"    {line}" for line in str(clause.statement).splitlines())
                keyword = _place(statement[:index])[0]
                keyword = token.upper() if keyword in (None, "EXCLUDE") else keyword
                return _described(keyword, parsed.signatures[keyword]) if keyword in SIGNATURES else None
    return None


def _described(keyword: str, signature: Signature) -> str:
    choices = [kind.options for kind in signature.positional if isinstance(kind, arguments.Choice)]
    lists = [*choices, *[[f"{key} =" for key in signature.options]] * bool(signature.options)]
    helps = {name: f" ({entry.help})" for name, entry in ENTRIES.get(keyword, {}).items()}
    offered = (", ".join(f"`{option}`{helps.get(option, '')}" for option in options) for options in lists)
    return "\n\n".join((f"```mfl\n{signature.usage}\n```", SUMMARIES[keyword], *offered))


def _place(tokens: Sequence[Token]) -> tuple[str | None, int, str | None]:
    """The innermost statement that is open after the tokens, the argument's position, and its key."""
    frames: list[tuple[str | None, int, str | None]] = []  # one for each open bracket
    for index, token in enumerate(tokens):
        if token.type in OPENING:
            before = next((t.upper() for t in reversed(tokens[max(index - 2, 0) : index]) if t.type != "QUERY"), "")
            frames.append((before if token.type == "LPAR" and before in SIGNATURES else None, 0, None))
        elif frames and token.type in CLOSING:
            frames.pop()
        elif frames and token.type == "_COMMA":
            keyword, position, key = frames[-1]
            frames[-1] = keyword, position + (key is None), None
        elif frames and token.type == "_ASSIGN":
            frames[-1] = *frames[-1][:2], tokens[index - 1].upper()
    return next((frame for frame in reversed(frames) if frame[0]), (None, 0, None))


def _searching(step: str, position: int, key: str | None) -> Iterator[Suggestion]:
    kinds = option_kinds(step)
    if key is None:
        algorithms = ALGORITHMS.get(step, {}) if position == 1 else {}
        yield from (Suggestion(name, "EnumMember", algorithm.summary) for name, algorithm in algorithms.items())
        yield from (Suggestion(f"{option} = ", "Property") for option in kinds)
    elif isinstance(kind := kinds.get(key), arguments.Choice):
        yield from (Suggestion(option, "EnumMember") for option in kind.options)


def _arguments(parsed: Parsed, keyword: str, position: int, key: str | None) -> Iterator[Suggestion]:
    signature = parsed.signatures[keyword]
    kind = signature.kind_of(position, key)
    if isinstance(kind, arguments.Choice):
        entries = ENTRIES.get(keyword, {})
        yield from (Suggestion(o, "EnumMember", entries[o].help if o in entries else None) for o in kind.options)
    elif keyword == "EXCLUDE":
        yield from (Suggestion(name, "Keyword", SIGNATURES[name].usage) for name in STRUCTURAL)
    elif kind is arguments.formula:
        yield from (Suggestion(name, "Function") for name in FUNCTIONS)
    if key is None and position >= signature.required:
        yield from (Suggestion(f"{option} = ", "Property") for option in signature.options)

    on_parameters, on_values = (keyword, position) in _NAMES_PARAMETERS, keyword in ("INIT", "FIX") and not position
    if on_parameters or on_values or kind is arguments.formula:
        space, faults = read_space(parsed, None, None)
        individual, population = parameters_of(space) if len(faults) == len(parsed.diagnostics) else ((), ())
        yield from (Suggestion(name, "Variable") for name in (population if on_values else individual))
    if (on_parameters and keyword != "TRANSFORM") or (keyword, position) == ("COVARIATE", 1):
        stated = (clause.values[0].name for clause in parsed.clauses if clause.keyword == "LET")
        symbols = (*stated, *(PARAMETER_SYMBOLS if on_parameters else COLUMN_SYMBOLS))
        yield from (Suggestion(f"@{name}", "Variable") for name in symbols)
