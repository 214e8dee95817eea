"""Each command with its API call. Both work in a folder that holds these files:

model.mfl  the kind's spec, without values      study.csv  its simulated study
truth.mfl  the same with the true values        run/       a finished search of that study, if the command names it
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mflc

MODEL, TRUTH, DATA = Path("model.mfl"), Path("truth.mfl"), "study.csv"
SEARCH = "ROUTE(ORAL); TRANSITS([0, 3]); PERIPHERALS(0..1)"
FEW = "ROUTE(ORAL); PERIPHERALS(0..1)"
WHOLE = f"{FEW}; IIV?(@PK, EXP); ERROR([PROP, COMBINED]); COVARIATE?([CL, VC], WT, POW)"
STUDIES = ("sparse", "rich", "long", "iov", "occasions", "varying", "saturable")


@dataclass(frozen=True)
class Operation:
    kinds: tuple[str, ...]
    arguments: str
    call: Callable[[], object] | None
    given: Callable[[], str] = str  # standard input


def editing() -> str:
    """An editor opens the spec, has it formatted, and leaves."""
    document = {"uri": "untitled:model.mfl", "languageId": "mfl", "version": 1, "text": MODEL.read_text()}
    layout = {"textDocument": {"uri": document["uri"]}, "options": {"tabSize": 4, "insertSpaces": True}}
    messages = (
        {"method": "initialize", "id": 1, "params": {"capabilities": {}}},
        {"method": "textDocument/didOpen", "params": {"textDocument": document}},
        {"method": "textDocument/formatting", "id": 2, "params": layout},
        {"method": "shutdown", "id": 3},
        {"method": "exit"},
    )
    bodies = (json.dumps({"jsonrpc": "2.0"} | message) for message in messages)
    return "".join(f"Content-Length: {len(body)}\r\n\r\n{body}" for body in bodies)


# A name begins with its command. Where a result is lazy, the call asks for what the command prints.
OPERATIONS = {
    "check": Operation(("space",), "model.mfl", lambda: mflc.check(MODEL)),
    "check-data": Operation(("long",), "model.mfl --data study.csv", lambda: mflc.check(MODEL, DATA)),
    "fmt": Operation(("space",), "model.mfl", lambda: mflc.fmt_file(MODEL)),
    "expand": Operation(("space",), "model.mfl", lambda: mflc.expand(MODEL).to_csv()),
    "lsp": Operation(("space",), "", None, editing),
    "show": Operation(("chain",), "model.mfl", lambda: str(mflc.show(MODEL))),
    "compile": Operation(("chain",), "model.mfl --out out", lambda: mflc.compile_code(MODEL, out="out")),
    "init": Operation(("sparse",), "study.csv --route ORAL --out -", lambda: mflc.init(DATA, route="ORAL")),
    "export": Operation(
        ("long",),
        "truth.mfl --to nonmem --data study.csv --out out",
        lambda: mflc.export(TRUTH, "nonmem", DATA, out="out"),
    ),
    "predict": Operation(("long",), "truth.mfl --data study.csv", lambda: mflc.predict(TRUTH, DATA)),
    "fit": Operation(STUDIES, "model.mfl --data study.csv", lambda: mflc.fit(MODEL, DATA).table),
    "run": Operation(
        ("rich",),
        f"-e '{SEARCH}' --data study.csv --out out",
        lambda: mflc.run(SEARCH, DATA, out="out"),
    ),
    "run-whole": Operation(("pilot",), f"-e '{WHOLE}' --data study.csv", lambda: mflc.run(WHOLE, DATA).final.table),
    "report": Operation(("sparse",), "run --out report.html", lambda: mflc.report(Path("run")).html),
    "finalists": Operation(("pilot",), "run --count 2", lambda: mflc.load("run").finalists(count=2)),
    "diagnose": Operation(
        ("iov",),
        "truth.mfl --data study.csv --table residuals",
        lambda: mflc.fit(TRUTH, DATA, evaluate=True).residuals(),
    ),
    "simulate": Operation(
        ("rich",),
        "truth.mfl --data study.csv --replicates 10 --table summary",
        lambda: mflc.simulate(TRUTH, DATA, replicates=10).summary,
    ),
    "bootstrap": Operation(
        ("pilot",), "model.mfl --data study.csv --samples 100", lambda: mflc.bootstrap(MODEL, DATA, samples=100).table
    ),
    "influence": Operation(("pilot",), "model.mfl --data study.csv", lambda: mflc.influence(MODEL, DATA).table),
    "stability": Operation(
        ("pilot",), f"-e '{FEW}' --data study.csv --samples 3", lambda: mflc.stability(FEW, DATA, samples=3).table
    ),
    "identify": Operation(("pilot",), "model.mfl --data study.csv", lambda: mflc.identify(MODEL, DATA).table),
    "design": Operation(("sparse",), "truth.mfl --data study.csv", lambda: mflc.design(TRUTH, DATA).table),
}
