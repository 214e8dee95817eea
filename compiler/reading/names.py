"""The names that statements declare and use, and those that are taken."""

import re
from collections.abc import Iterable, Iterator

from mflc.compiler.catalogue import ABSORPTIONS, PK_PARAMETERS
from mflc.compiler.statistics import ERROR_SCALE, PREDICTION, TIME_AFTER_DOSE
from mflc.grammar.diagnostic import Diagnostic
from mflc.grammar.formula import Formula, Name
from mflc.grammar.statements import Clause

_PLACES = sorted({flow.source for entry in ABSORPTIONS.values() for flow in entry.flows if flow.source})
COMPARTMENTS = "|".join((*_PLACES, r"CENTRAL|(TRANSIT|PERIPHERAL)[1-9]\d*"))
# What other tools call things, and what to say to one who writes it.
CUSTOMARY = {
    **dict.fromkeys(("V", "V1"), "the central volume is VC"),
    **dict.fromkeys(("Q", "VP", "V2"), "the first peripheral compartment has QP1 and VP1"),
    **dict.fromkeys(("TLAG", "ALAG", "ALAG1"), "the lag time is MDT"),
    **dict.fromkeys(("F", "F1"), "bioavailability is BIO"),
    "KA": "absorption has the mean time MAT; for a rate write PARAMETER(KA); PARAMETER(MAT = 1/KA)",
}


def free_names(clauses: Iterable[Clause]) -> Iterator[Name]:
    """The names in the model's formulas, with their places."""
    for clause in clauses:
        if clause.keyword in ("PARAMETER", "COMPARTMENT", "FLOW", "DOSE", "PREDICTION", "ERROR", "EFFECT"):
            values = clause.values if clause.keyword in ("FLOW", "PREDICTION", "EFFECT") else ()
            for formula in (v for v in (*values, *clause.options.values()) if isinstance(v, Formula)):
                if formula is not clause.option("BY"):
                    yield from (node for node in formula.walk() if isinstance(node, Name))


def check_names(clauses: Iterable[Clause]) -> Iterator[Diagnostic]:
    """Names that are declared in two roles, or that are reserved."""
    roles: dict[str, str] = {}
    for clause in clauses:
        role = clause.keyword
        names = [clause.values[0]] if role in ("THETA", "COMPARTMENT") else []
        names += [*(clause.values[0] or ()), *clause.options] if role in ("PARAMETER",) else []
        names += list(clause.options) if role == "DERIVE" else []
        for name in names:
            taken = roles.setdefault(name.name, role)
            reserved = {
                "THETA": rf"{PK_PARAMETERS}|{COMPARTMENTS}|{ERROR_SCALE}|(IIV|IOV|ETA|KAPPA)_.*",
                "PARAMETER": rf"{COMPARTMENTS}|(POP|IIV|IOV|ETA|KAPPA|SIGMA|ALLO)_.*",
                "COMPARTMENT": rf"{PK_PARAMETERS}|{ERROR_SCALE}|IN|OUT|ORAL|IV|(POP|IIV|IOV|ETA|KAPPA|SIGMA|ALLO)_.*",
            }.get(role)
            if taken != role:
                yield Diagnostic("conflict", f"{name} is already declared by {taken}", name.span, "rename one")
            elif reserved and re.fullmatch(rf"{reserved}|{PREDICTION}|{TIME_AFTER_DOSE}|TIME", name.name):
                builtin = re.fullmatch(PK_PARAMETERS, name.name)
                hint = f"its population value is POP_{name}" if builtin else "choose another name"
                yield Diagnostic("conflict", f"the name {name} has a meaning of its own", name.span, hint)
            elif not name.name.isidentifier():
                yield Diagnostic(
                    "bad-argument", f"{name} could not be used in a formula", name.span, "use letters, digits and _"
                )


def check_flow(clause: Clause) -> Iterator[Diagnostic]:
    source, target = clause.values[0].source.name, clause.values[0].target.name
    if source in (target, "OUT") or target == "IN" or (source, target) == ("IN", "OUT"):
        hint = "a flow goes from IN or a compartment to another compartment or OUT"
        yield Diagnostic("bad-argument", f"there can be no flow from {source} to {target}", clause.span, hint)
