"""A spec and the files that it includes, as clauses. Options are bound last, once the user's features are known."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from mflc.grammar.arguments import Choice, refuse
from mflc.grammar.diagnostic import Diagnostic, MflError, Span
from mflc.grammar.formula import Name
from mflc.grammar.parser import MAX_CHARACTERS, MAX_FAULTS, scan
from mflc.grammar.statements import DEFINABLE, SIGNATURES, Clause, Signature, bind, with_options
from mflc.grammar.tree import Statement, Tree

MAX_FILES = 100
MAX_DEFINITIONS = 200


@dataclass(frozen=True, slots=True)
class Source:
    text: str
    name: str = "<text>"  # in messages
    path: Path | None = None

    @property
    def folder(self) -> Path:
        """What DATA and INCLUDE are relative to."""
        return self.path.parent if self.path else Path()


@dataclass(frozen=True, slots=True)
class Parsed:
    """What could be read of a spec."""

    source: Source
    tree: Tree  # of the spec's own text
    clauses: tuple[Clause, ...]  # those of included files too
    diagnostics: tuple[Diagnostic, ...]
    broken: frozenset[str]  # the first words of the statements that were left out
    signatures: Mapping[str, Signature]  # with the user's features among the options
    includes: Mapping[str, Span | None]  # for each included file, the spec's own statement that leads to it


def read_source(path: Path, span: Span | None = None) -> Source:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return Source(file.read(MAX_CHARACTERS + 1), os.fspath(path), path)
    except UnicodeDecodeError:
        refuse("unreadable", f"{path} is not UTF-8 text", span, "save it as UTF-8")
    except OSError as error:
        refuse("unreadable", f"cannot read {path}: {error.strerror}", span)


def parse_leniently(source: Source, builtin: Mapping[str, Choice]) -> Parsed:
    """`builtin` are the options of the statements whose signatures leave them open."""
    reader = _Reader(with_options(builtin))
    tree = reader.scan(source)
    statements = list(reader.gather(source, tree, {os.path.realpath(source.path): source.name} if source.path else {}))
    signatures = with_options(_joined(builtin, set(_defined(statements))))
    clauses = reader.bind(statements, signatures)
    faults, broken = tuple(reader.faults), frozenset(reader.broken)
    return Parsed(source, tree, clauses, faults, broken, signatures, reader.includes)


def _defined(statements: Iterable[Statement]) -> Iterator[tuple[str, str]]:
    for number, statement in enumerate(s for s in statements if s.keyword.name == "DEFINE"):
        if number == MAX_DEFINITIONS:
            refuse("too-large", f"a spec may define {MAX_DEFINITIONS} features at most", statement.span)
        match [argument.value for argument in statement.arguments]:
            case [Name(category), Name(name)] if category in DEFINABLE:
                yield category, name


def _joined(builtin: Mapping[str, Choice], defined: set[tuple[str, str]]) -> Mapping[str, Choice]:
    """With each (category, name) among the options of its category, and in its `*`."""
    joined = {}
    for category, choice in builtin.items():
        names = sorted(name for of, name in defined if of == category and name not in choice.options)
        joined[category] = Choice((*choice.options, *names), (*(choice.wildcard or ()), *names))
    return joined


class _Reader:
    def __init__(self, builtin: Mapping[str, Signature]) -> None:
        self.builtin = builtin
        self.faults: list[Diagnostic] = []
        self.broken: set[str] = set()
        self.includes: dict[str, Span | None] = {}
        self.seen: set[str] = set()
        self.characters = 0

    def scan(self, source: Source) -> Tree:
        syntax = scan(source.text, source.name)
        self.characters += len(source.text)
        self.faults += syntax.diagnostics
        self.broken |= syntax.broken
        return syntax.tree

    def gather(self, source: Source, tree: Tree, chain: Mapping[str, str]) -> Iterator[Statement]:
        """The statements, with those of each file where it is first included. `chain` holds the files being read."""
        origin = self.includes.get(source.name)
        for statement in tree.statements:
            try:
                if statement.keyword.name == "DATA" and origin:
                    refuse("misplaced", "an included file cannot name the dataset", statement.span, "move DATA out")
                if statement.keyword.name != "INCLUDE":
                    yield statement
                    continue
                path = source.folder / bind(statement).values[0].replace("\\", "/")
                if included := self._open(path, statement.arguments[0].span, chain):
                    self.includes[included.name] = origin or statement.span
                    longer = {**chain, os.path.realpath(path): included.name}
                    yield from self.gather(included, self.scan(included), longer)
            except MflError as error:
                self.faults += error.diagnostics
                self.broken.add(statement.keyword.name)

    def _open(self, path: Path, span: Span | None, chain: Mapping[str, str]) -> Source | None:
        real = os.path.realpath(path)
        if real in chain:
            loop = [*list(chain.values())[list(chain).index(real) :], chain[real]]
            refuse("cycle", f"a file includes itself: {' includes '.join(loop)}", span, "remove one INCLUDE")
        if real in self.seen:
            return None
        if not os.path.isfile(path):  # nor a pipe, which would never end
            refuse("unreadable", f"there is no file {path}", span, "the path is relative to the file that includes it")
        self.seen.add(real)
        if len(self.seen) > MAX_FILES:
            refuse("too-large", f"a spec may include {MAX_FILES} files at most", span)
        source = read_source(path, span)
        if self.characters + len(source.text) > MAX_CHARACTERS:
            refuse("too-large", f"a spec and its included files may have {MAX_CHARACTERS:,} characters at most", span)
        return source

    def bind(self, statements: Iterable[Statement], signatures: Mapping[str, Signature]) -> tuple[Clause, ...]:
        clauses = []
        unread = not self.broken.isdisjoint(("INCLUDE", "DEFINE"))
        for statement in statements:
            keyword = statement.keyword.name
            if len(self.faults) > MAX_FAULTS:
                self.faults.append(Diagnostic("too-large", "too many faults; stopped here", statement.span))
                self.broken.update(SIGNATURES)
                break
            body = self.bind(statement.body, self.builtin)
            try:
                clause = replace(bind(statement, signatures), body=body)
            except MflError as error:
                # What could not be read may have defined the option.
                excused = unread and keyword in (*DEFINABLE, "EXCLUDE")
                self.faults += [d for d in error.diagnostics[:MAX_FAULTS] if not excused or d.code != "unknown-option"]
                self.broken.add(keyword)
                continue
            if len(body) == len(statement.body):
                clauses.append(clause)
            else:
                self.broken.add(keyword)
        return tuple(clauses)
