"""Responses, metabolites and target-mediated disposition, written as flows, inputs and observable quantities."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add

from mflc.compiler.catalogue import RESPONSES
from mflc.compiler.model import Compartment, Extension, Flow, Input
from mflc.grammar.formula import Formula, Name, apply

RESPONSE, METABOLITE = "RESPONSE", "METABOLITE"
BASELINE = ("DIRECTEFFECT", "NONE")

_CENTRAL, _VC = Name("CENTRAL"), Name("VC")
_B, _MET = Name("B"), Name("MET")
_R_0, _KON, _KOFF, _KINT, _KDEG = map(Name, ("R_0", "KON", "KOFF", "KINT", "KDEG"))


@dataclass
class Extended:
    """A drug's flows with those of its extension. Quantities are in DV's unit."""

    flows: list[Flow]
    quantities: dict[str, Formula]
    compartments: list[Compartment] = field(default_factory=list)
    inputs: list[Input] = field(default_factory=list)
    written: dict[Formula, Formula] = field(default_factory=dict)  # the usual form of what guards against rounding


def extend(
    extension: Extension, flows: Iterable[Flow], absorbing: Sequence[Flow], oral: Iterable[Input], scale: float
) -> Extended:
    """`absorbing` are the flows by which an oral dose reaches CENTRAL, and `oral` that dose's inputs."""
    drug = _concentration(_CENTRAL, _VC, scale)
    parts = Extended(list(flows), {"DRUG": drug} if extension != Extension() else {})
    if extension.tmdd:
        _bind_target(parts, extension.tmdd, _VC if scale == 1 else _VC / scale)
    if extension.metabolite:
        _metabolise(parts, extension, absorbing, oral, scale)
    if extension.response:
        _respond(parts, *extension.response)
    return parts


def _concentration(amount: Formula, volume: Formula, scale: float) -> Formula:
    return amount / volume if scale == 1 else scale * (amount / volume)


def _respond(parts: Extended, category: str, form: str, turnover: str = "") -> None:
    driver = parts.quantities["DRUG"]
    if category == "EFFECTCOMP":
        parts.flows += [Flow(None, "EFFECT", driver / _MET), Flow("EFFECT", None, Name("EFFECT") / _MET)]
        driver = Name("EFFECT")
    if form == "NONE":
        parts.quantities[RESPONSE] = _B
        return
    entry = RESPONSES[form]
    effect = entry.effect.substitute({"X": driver})
    if entry.written:
        parts.written[effect] = entry.written.substitute({"X": driver})
    factor = 1 + effect
    if turnover:
        response = Name(RESPONSE)
        gain, loss = (_B * factor, response) if turnover == "PRODUCTION" else (_B, factor * response)
        parts.flows += [Flow(None, RESPONSE, gain / _MET), Flow(RESPONSE, None, loss / _MET)]
        parts.compartments.append(Compartment(RESPONSE, _B))
        parts.quantities[RESPONSE] = response
    else:
        parts.quantities[RESPONSE] = effect if entry.whole else _B * factor


def _metabolise(
    parts: Extended, extension: Extension, absorbing: Sequence[Flow], oral: Iterable[Input], scale: float
) -> None:
    centre = "MET_CENTRAL"
    level = Name(centre) / Name("VM")
    parts.flows = [replace(f, target=centre) if (f.source, f.target) == ("CENTRAL", None) else f for f in parts.flows]
    parts.flows.append(Flow(centre, None, Name("CLM") * level))
    for j in range(1, extension.peripherals + 1):
        name, clearance, volume = f"MET_PERIPHERAL{j}", Name(f"QPM{j}"), Name(f"VPM{j}")
        parts.flows += [Flow(centre, name, clearance * level), Flow(name, centre, clearance * Name(name) / volume)]
    observed = _concentration(Name(centre), Name("VM"), scale)
    if extension.metabolite == "PSC":
        # The drug's own amounts stay those of a whole dose, and the metabolite's are scaled to match.
        share = Name("FPRE")
        odds = share / (1 - share)
        if absorbing:
            parts.flows.append(Flow(None, centre, odds * reduce(add, (flow.rate for flow in absorbing))))
        for entry in (entry for entry in oral if entry.compartment == "CENTRAL"):
            arriving = entry.bioavailability * odds if entry.bioavailability else odds
            parts.inputs.append(replace(entry, compartment=centre, bioavailability=arriving))
        observed = (1 - share) * observed
    parts.quantities[METABOLITE] = observed


def _bind_target(parts: Extended, kind: str, volume: Formula) -> None:
    """Compartments hold amounts, so that mass is kept where the volume changes."""
    drug, receptor, bound = _CENTRAL / volume, Name("RECEPTOR") / volume, Name("BOUND") / volume
    constant = kind in ("CR", "CRIB", "WAGNER")
    if kind in ("FULL", "IB", "CR", "CRIB"):
        target = _R_0 - bound if constant else receptor
        total_target, total_drug = _R_0 if constant else target + bound, drug + bound
        binding = _KON * _CENTRAL * target
        flows = [Flow("CENTRAL", "BOUND", binding), Flow("BOUND", None, _KINT * Name("BOUND"))]
        gain, loss = _KDEG * _R_0 * volume, _KDEG * Name("RECEPTOR") + binding
        if kind in ("FULL", "CR"):
            flows.append(Flow("BOUND", "CENTRAL", release := _KOFF * Name("BOUND")))
            gain += release
    else:
        total_target, affinity = _R_0 if constant else receptor, Name("KDC" if kind == "QSS" else "KM")
        total_drug = drug
        if kind != "MMAPP":  # CENTRAL holds the bound drug too, and only the free drug leaves it
            drug, written = _free(total_drug, total_target, affinity)
            parts.written[drug] = written
            free = {"CENTRAL": drug * volume}
            parts.flows = [replace(flow, rate=flow.rate.substitute(free)) for flow in parts.flows]
        bound, target = total_target * drug / (affinity + drug), total_target * affinity / (affinity + drug)
        total_drug = drug + bound if kind == "MMAPP" else total_drug
        internalised = _KINT * bound * volume
        flows = [Flow("CENTRAL", None, internalised)]
        gain, loss = _KDEG * _R_0 * volume, _KDEG * target * volume + internalised
    parts.flows += flows
    if not constant:
        parts.flows += [Flow(None, "RECEPTOR", gain), Flow("RECEPTOR", None, loss)]
        parts.compartments.append(Compartment("RECEPTOR", _R_0 * volume))
    parts.quantities = {
        "DRUG": drug,
        "DRUG_TOT": total_drug,
        "TARGET": target,
        "TARGET_TOT": total_target,
        "COMPLEX": bound,
    }


def _free(drug: Formula, target: Formula, affinity: Formula) -> tuple[Formula, Formula]:
    """The positive root of C² - b C - K Ct = 0: in whichever form has no cancellation, and in the usual one."""
    b = drug - target - affinity
    root = apply("SQRT", b**2 + 4 * affinity * drug)
    usual = (b + root) / 2
    return apply("IF", apply(">", b, 0), usual, 2 * affinity * drug / (root - b)), usual
