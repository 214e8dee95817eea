"""The language server. It reads no dataset, so it answers within a keystroke."""

from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path
from pygls.workspace import TextDocument

from mflc.api import specs as api
from mflc.compiler.reading.spec import parse_spec
from mflc.editor import assistance
from mflc.grammar.diagnostic import Diagnostic, MflError, Span
from mflc.grammar.sources import Source
from mflc.inputs.loading import Request, check_spec

server = LanguageServer("mflc", version("mflc"), text_document_sync_kind=types.TextDocumentSyncKind.Full)


def _source(document: TextDocument) -> Source:
    """The editor's text, with the line ends that the parser counts."""
    path = to_fs_path(document.uri)
    return Source("\n".join(document.source.splitlines()) + "\n", path or document.uri, Path(path) if path else None)


def _offset(document: TextDocument, position: types.Position) -> int:
    at = document.position_from_client_units(position)
    return sum(len(line) + 1 for line in document.source.splitlines()[: at.line]) + at.character


def _position(document: TextDocument, text: str, line: int, column: int) -> types.Position:
    """From a line's text and a column in characters, counted from 0, to the client's units."""
    return types.Position(line, document.position_codec.client_num_units(text[:column]))


def _range(document: TextDocument, lines: list[str], span: Span | None) -> types.Range:
    span = span or Span("", 1)
    ends = (span.line, span.column or 1), (span.end_line or span.line, span.end_column or len(lines[0]) + 1)
    start, end = (_position(document, lines[min(line, len(lines)) - 1], line - 1, column - 1) for line, column in ends)
    return types.Range(start, end)


def _diagnostics(source: Source) -> list[Diagnostic]:
    """A fault in an included file is shown at the INCLUDE that leads to it."""
    try:
        parsed = parse_spec(source)
        checked = check_spec(parsed, Request(source))
    except MflError as error:
        return list(error.diagnostics)
    return [
        replace(d, message=f"{d.span.source}:{d.span.line}: {d.message}", span=parsed.includes[d.span.source])
        if d.span and d.span.source in parsed.includes
        else d
        for d in checked.diagnostics
    ]


def _publish(document: TextDocument) -> None:
    source = _source(document)
    lines = source.text.split("\n")
    found = [
        types.Diagnostic(
            _range(document, lines, d.span),
            d.message + (f"\nhint: {d.hint}" if d.hint else ""),
            types.DiagnosticSeverity[d.severity.title()],
            d.code,
            source="mflc",
        )
        for d in _diagnostics(source)
    ]
    server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(document.uri, found, document.version))


@server.feature(types.TEXT_DOCUMENT_DID_OPEN)
@server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
def changed(params: types.DidOpenTextDocumentParams | types.DidChangeTextDocumentParams) -> None:
    _publish(server.workspace.get_text_document(params.text_document.uri))


@server.feature(types.TEXT_DOCUMENT_DID_SAVE)
def saved(params: types.DidSaveTextDocumentParams) -> None:
    for document in server.workspace.text_documents.values():  # any of them may include this one
        _publish(document)


@server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
def closed(params: types.DidCloseTextDocumentParams) -> None:
    server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(params.text_document.uri, []))


@server.feature(types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(trigger_characters=list("([,@")))
def completion(params: types.CompletionParams) -> list[types.CompletionItem]:
    document = server.workspace.get_text_document(params.text_document.uri)
    source, offset, end = _source(document), _offset(document, params.position), params.position
    typed = source.text[assistance.word_start(source.text, offset) : offset]
    start = types.Position(end.line, max(end.character - document.position_codec.client_num_units(typed), 0))
    with suppress(MflError):
        return [
            types.CompletionItem(
                s.text,
                kind=types.CompletionItemKind[s.kind],
                detail=s.detail,
                text_edit=types.TextEdit(types.Range(start, end), s.text),
            )
            for s in assistance.complete(source, offset)
        ]
    return []


@server.feature(types.TEXT_DOCUMENT_HOVER)
def hover(params: types.HoverParams) -> types.Hover | None:
    document = server.workspace.get_text_document(params.text_document.uri)
    with suppress(MflError):
        if text := assistance.hover(_source(document), _offset(document, params.position)):
            return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, text))
    return None


@server.feature(types.TEXT_DOCUMENT_FORMATTING)
def formatting(params: types.DocumentFormattingParams) -> list[types.TextEdit]:
    """No edit for a text with syntax errors; the diagnostics say what they are."""
    document = server.workspace.get_text_document(params.text_document.uri)
    with suppress(MflError):
        if (text := api.fmt(Source(document.source))) != document.source:
            whole = types.Range(types.Position(0, 0), types.Position(len(document.lines), 0))
            return [types.TextEdit(whole, text)]
    return []
