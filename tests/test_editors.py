"""The language server, driven over standard input and output, and the TextMate grammar."""

import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from command_line import command

from mflc.editor import assistance
from mflc.grammar.arguments import Choice
from mflc.grammar.formula import FUNCTIONS
from mflc.grammar.glossary import SUMMARIES
from mflc.grammar.sources import Source
from mflc.grammar.statements import IIV_STRATEGIES, SIGNATURES

ROOT = Path(__file__).parents[1]


class Client:
    def __init__(self, process, uri):
        self.process, self.document, self.calls = process, {"uri": uri}, 0

    def notify(self, method, params, **more):
        body = json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **more}).encode()
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.process.stdin.flush()

    def receive(self):
        headers = dict(line.split(b": ") for line in iter(lambda: self.process.stdout.readline().strip(), b""))
        return json.loads(self.process.stdout.read(int(headers[b"Content-Length"])))

    def request(self, method, params):
        self.calls += 1
        self.notify(method, params, id=self.calls)
        return self.receive()["result"]

    def ask(self, what, **params):
        return self.request(f"textDocument/{what}", {"textDocument": self.document, **params})

    def type(self, text):
        changes = {"textDocument": self.document | {"version": 2}, "contentChanges": [{"text": text}]}
        self.notify("textDocument/didChange", changes)
        return self.receive()["params"]["diagnostics"]


@pytest.fixture
def client(tmp_path):
    arguments = [sys.executable, "-c", "from mflc.cli import main; main()", "lsp"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        watchdog = threading.Timer(60, process.kill)
        watchdog.start()
        try:
            yield Client(process, (tmp_path / "a b.mfl").as_uri())
        finally:
            watchdog.cancel()
            process.kill()


def at(line, character):
    return {"line": line, "character": character}


def test_session(client, tmp_path):
    (tmp_path / "forms.mfl").write_text((ROOT / "examples" / "forms.mfl").read_text())
    (tmp_path / "bad.mfl").write_text("\nLAGTIME(ONN)")
    offered = client.request("initialize", {"processId": None, "rootUri": None, "capabilities": {}})["capabilities"]
    assert {"completionProvider", "hoverProvider", "documentFormattingProvider"} <= offered.keys()
    client.notify("initialized", {})

    text = '# one\r\nDATA("😀"); ABSORPTION(Z0)'  # the emoji is two UTF-16 units
    opened = client.document | {"languageId": "mfl", "version": 1, "text": text}
    client.notify("textDocument/didOpen", {"textDocument": opened})
    (fault,) = client.receive()["params"]["diagnostics"]
    assert (fault["code"], fault["range"]) == ("unknown-option", {"start": at(1, 23), "end": at(1, 25)})

    (fault,) = client.type('\n\nINCLUDE("bad.mfl")')
    assert (fault["range"]["start"], "bad.mfl:2" in fault["message"]) == (at(2, 0), True)

    assert [d["code"] for d in client.type('INCLUDE("forms.mfl")\nABSORPTION([FO, DU')] == ["unclosed"]
    items = {item["label"]: item for item in client.ask("completion", position=at(1, 18))}
    assert items["DUAL"]["textEdit"]["range"] == {"start": at(1, 16), "end": at(1, 18)}
    assert client.ask("formatting", options={"tabSize": 4, "insertSpaces": True}) == []

    assert client.type('include("forms.mfl")\nabsorption([fo,dual]) #why') == []
    assert SUMMARIES["ABSORPTION"] in client.ask("hover", position=at(1, 3))["contents"]["value"]
    assert "THETA(FAST" in client.ask("hover", position=at(1, 17))["contents"]["value"]
    (edit,) = client.ask("formatting", options={"tabSize": 4, "insertSpaces": True})
    assert edit["newText"] == 'INCLUDE("forms.mfl")\nABSORPTION([FO, DUAL])  #why\n'

    assert client.request("shutdown", None) is None
    client.notify("exit", None)
    client.process.stdin.close()
    assert client.process.wait(30) == 0


@pytest.mark.parametrize(
    ("marked", "present", "absent"),
    [
        ("|", "ABSORPTION", "FO"),
        ("LAGTIME(ON)\nPERI|", "PERIPHERALS", "ON"),
        ("DEFINE(ERROR, E) {\n  |\n}", "THETA", "ADD"),
        ("ABSORPTION(SEQ-Z|)", "SEQ-ZO-FO", "MM"),
        ("TRANSITS([1, 2], |", "NODEPOT", "ABSORPTION"),
        ("EXCLUDE(LAGTIME(ON), ELIMINATION(|))", "MM", "ON"),
        ("ROUTE(IV); PERIPHERALS(1); IIV([CL, |", "QP1", "MAT"),
        ("LET(SIZE, WT); COVARIATE?(CL, @|", "@SIZE", "@PK"),
        ("LAGTIME(ON); INIT(|", "POP_MDT", "MDT"),
        ("DOSE(ORAL, |", "LAG = ", "LOWER = "),
        ("PARAMETER(CL = 2 * (1 -|", "EXP", "FO"),
        ("SEARCH(IIV, |", "TOP_DOWN", "SCM"),
        ("SEARCH(ERROR, CWRES, |", "P_VALUE = ", "DIRECT"),
        ("SEARCH(IOV, block = |", "DISJOINT", "BIC"),
        ("# a remark|", None, "ABSORPTION"),
    ],
)
def test_completion(marked, present, absent):
    found = [s.text for s in assistance.complete(Source(marked.replace("|", "")), marked.index("|"))]
    assert present in found if present else not found
    assert absent not in found


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygls", None)
    result = command("lsp", status=1)
    assert 'pip install "pygls>=' in result.stderr


def test_glossary_and_highlighting_follow_the_statement_table():
    grammar = json.loads((ROOT / "editors" / "mfl.tmLanguage.json").read_text())
    patterns = {p["name"].removesuffix(".mfl"): p["match"] for p in grammar["patterns"]}
    choices = [kind for s in SIGNATURES.values() for kind in s.positional if isinstance(kind, Choice)]
    options = {*IIV_STRATEGIES, "NONE"}.union(*(choice.options for choice in choices))
    assert SUMMARIES.keys() == SIGNATURES.keys()
    assert re.findall(patterns["meta.search"], "search(IIV, top_down); SEARCH(IIV, cutoff = 1)") == [
        ("IIV", "top_down")
    ]
    for scope, words in (
        ("keyword.control", SIGNATURES),
        ("support.function", FUNCTIONS),
        ("constant.language", options),
    ):
        assert set(re.search(r"\\b\((.*?)\)", patterns[scope])[1].split("|")) == set(words)
        assert all(re.match(patterns[scope], f"{word.lower()}(")[0] == word.lower() for word in words)


@pytest.mark.parametrize(
    ("text", "option"),
    [
        ("absorption([FO, SEQ-ZO-FO])", "[FO, SEQ-ZO-FO]"),
        ("ERROR?(MY_OWN, dvid = 2)", "MY_OWN"),
        ("COVARIATE?([CL, VC], @SIZE, POW, +)", "POW"),
        ("ERROR(variance = F)", None),
    ],
)
def test_options_of_the_catalogue_and_of_the_user_are_highlighted_by_their_place(text, option):
    grammar = json.loads((ROOT / "editors" / "mfl.tmLanguage.json").read_text())
    matches = (re.match(p["match"], text) for p in grammar["patterns"] if "captures" in p)
    assert next((match[3] for match in matches if match), None) == option
