"""Whether a fit meets a strictness condition, and why not. Derivatives are taken only if they decide it."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import isfinite, isnan, nan
from typing import NamedTuple

from mflc.compiler.strictness import LOGICAL, QUANTITIES, read
from mflc.grammar.formula import Apply, Formula, Name, Number
from mflc.runtime.data.formulas import OPERATIONS
from mflc.runtime.data.study import Study
from mflc.runtime.fitting.binding import bind
from mflc.runtime.fitting.result import Estimate, estimated
from mflc.runtime.soundness import Verdict, bound_reached, flaws

_COSTLY = (*QUANTITIES, "FINAL_ZERO_GRADIENT")
_CLASSES = {"IIV": "OMEGA", "IOV": "OMEGA", "SIGMA": "SIGMA"}  # by a name's prefix; the rest are thetas


class _Finding(NamedTuple):
    value: float  # a truth is 0 or 1; NaN is unknown, and stays so under NOT
    fact: str


@dataclass(frozen=True, slots=True)
class Strictness:
    condition: Formula | None  # one that passed compiler.strictness.check; None admits every fit that has an OFV

    def __call__(self, estimate: Estimate, study: Study | None) -> Verdict:
        """Without a study, as under an outside estimator, the terms that need derivatives are unknown."""
        if not isfinite(estimate.ofv):
            return Verdict(estimate.failure or "the fit failed")
        if self.condition is None:
            return Verdict()
        found = _evaluate(self.condition, estimate, study)
        return Verdict(None if found.value == 1 else found.fact)


def parse(text: str) -> Strictness:
    return Strictness(read(text))


def _evaluate(node: Formula, estimate: Estimate, study: Study | None) -> _Finding:
    if isinstance(node, Number):
        return _Finding(node.value, "")
    if isinstance(node, Name):
        value, detail = _measure(node.name, estimate, study)
        shown = "unknown" if isnan(value) else f"{value:.3g}" if node.name in QUANTITIES else str(bool(value)).lower()
        return _Finding(value, f"{node.name.lower()} is {shown}" + f" ({detail})" * bool(detail))
    assert isinstance(node, Apply)
    if node.operator not in LOGICAL:
        sides = [_evaluate(side, estimate, study) for side in node.arguments]
        fact = _joined(sides) or str(node)
        if any(isnan(side.value) for side in sides):
            return _Finding(nan, fact)
        holds = float(OPERATIONS[node.operator](*(side.value for side in sides)))
        return _Finding(holds, f"{fact}, so {str(node).lower()} {'holds' if holds else 'fails'}")
    parts = []
    for part in sorted(node.arguments, key=lambda part: any(name.startswith(_COSTLY) for name in part.names())):
        found = _evaluate(part, estimate, study)
        if node.operator == "NOT":
            return _Finding(1 - found.value, found.fact)
        if found.value == (node.operator == "OR"):
            return found
        parts.append(found)
    unknown = [part for part in parts if isnan(part.value)]
    return _Finding(nan if unknown else float(node.operator == "AND"), _joined(unknown or parts))


def _joined(findings: Iterable[_Finding]) -> str:
    return "; ".join(dict.fromkeys(finding.fact for finding in findings if finding.fact))


def _measure(term: str, estimate: Estimate, study: Study | None) -> tuple[float, str | None]:
    """A term's value, with the parameter or the cause behind it."""
    exhausted = not estimate.converged and "budget" in (estimate.failure or "")
    match term:
        case "MINIMIZATION_SUCCESSFUL":
            return float(estimate.converged), estimate.failure
        case "MAXEVALS_EXCEEDED":
            return float(exhausted), None
        case "ROUNDING_ERRORS":
            return float(not (estimate.converged or exhausted)), None
    wanted = [kind for kind in ("THETA", "OMEGA", "SIGMA") if term.endswith(kind)]
    names = sorted(n for n in estimated(estimate) if not wanted or _CLASSES.get(n.split("_")[0], "THETA") in wanted)
    if term.startswith("ESTIMATE_NEAR_BOUNDARY"):
        reason = _near_boundary(names, estimate, study)
        return float(reason is not None), reason
    if study is None:
        return nan, "mflc has no data to work it out from"
    from mflc.runtime.evaluation.uncertainty import uncertainty_of

    found = uncertainty_of(estimate, study)
    if term.startswith("FINAL_ZERO_GRADIENT"):
        idle = [name for name in names if name in found.idle]
        return float(bool(idle)), ", ".join(idle)
    if found.failure:
        return nan, found.failure
    if term == "CONDITION_NUMBER":
        return found.condition_number(), None
    if term == "SIGDIGS":
        return found.significant_digits, None
    errors = found.relative_errors()
    return max(((errors[name], name) for name in names), default=(0.0, None))


def _near_boundary(names: list[str], estimate: Estimate, study: Study | None) -> str | None:
    reasons = dict(flaws(estimate))
    thetas = bind(estimate.model, study).statistics.thetas if study else {}  # the data bound a linear effect's slope
    for name in names:
        if name in reasons:
            return reasons[name]
        if name in thetas and (bound := bound_reached(thetas[name], estimate.parameters[name])) is not None:
            return f"{name} is at its bound of {bound:g}"
    return None
