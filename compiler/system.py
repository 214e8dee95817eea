"""The compartments, flows and inputs of a model. They are put together from its options, as formulas."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from typing import Any, TypeVar

from mflc.compiler.catalogue import ABSORPTIONS, ELIMINATIONS, OF_ABSORPTION, OF_ELIMINATION
from mflc.compiler.catalogue.absorption import DEPOT_EMPTIES, MDT, TAD
from mflc.compiler.catalogue.elimination import C
from mflc.compiler.families import RESPONSE, extend
from mflc.compiler.model import Compartment, Definitions, Flow, Form, Input, Model, Route, Structure
from mflc.compiler.outputs import OUTPUT, by_output, predictions_of
from mflc.grammar.formula import Formula, Name, apply

AGE = TAD.name  # in an input's density or cumulative fraction: the time since that dose
ORAL_CMT, IV_CMT = 1, 2
_Part = TypeVar("_Part", Compartment, Flow, Input)

_N = Name("N")
# A form may use these without declaring them. The data suggest their starting values.
SHARED_PARAMETERS = {"ABSORPTION": tuple(OF_ABSORPTION), "ELIMINATION": tuple(OF_ELIMINATION)}


@dataclass(frozen=True)
class System:
    compartments: tuple[Compartment, ...]
    flows: tuple[Flow, ...]
    inputs: tuple[Input, ...]
    prediction: Formula  # with several outputs, it chooses among them by the column DVID

    def formulas(self) -> Iterator[Formula]:
        yield from _formulas(self.compartments, self.flows, self.inputs)
        yield self.prediction

    def rewritten(self, rewrite: Callable[[Formula], Formula]) -> "System":
        def part(old: _Part) -> _Part:
            changes: dict[str, Any] = {
                f.name: rewrite(v) for f in fields(old) if isinstance(v := getattr(old, f.name), Formula)
            }
            return replace(old, **changes)

        parts = tuple(map(part, self.compartments)), tuple(map(part, self.flows)), tuple(map(part, self.inputs))
        return System(*parts, rewrite(self.prediction))

    def names(self) -> tuple[str, ...]:
        """What the system needs from outside: individual parameters, thetas and columns."""
        return self._names

    @cached_property
    def _names(self) -> tuple[str, ...]:
        own = {c.name for c in self.compartments}
        if any(i.density or i.cumulative for i in self.inputs):
            own.add(AGE)
        return tuple(sorted({name for formula in self.formulas() for name in formula.names()} - own))


def _formulas(compartments: Iterable[Compartment], flows: Iterable[Flow], inputs: Iterable[Input]) -> Iterator[Formula]:
    yield from (flow.rate for flow in flows)
    yield from (formula for entry in inputs for formula in entry.formulas().values())
    yield from (c.initial for c in compartments if c.initial)


@lru_cache(maxsize=1024)
def form_names(form: Form) -> frozenset[str]:
    """Each name in a form's formulas, and the compartments that it connects."""
    own = form.definitions
    formulas = (*_formulas(own.compartments, own.flows, own.inputs), *(p.formula for p in own.parameters), form.formula)
    ends = (*(end for flow in own.flows for end in (flow.source, flow.target)), *(i.compartment for i in own.inputs))
    return frozenset(filter(None, ends)).union(*(formula.names() for formula in formulas if formula))


def system_of(model: Model) -> System:
    binary = tuple(dvid for dvid, error in model.errors.items() if error.form == "BINARY")
    return _system(model.route, model.structure, model.definitions, model.data.scale, model.forms, binary)


def shape_names(entry: Input) -> tuple[str, ...]:
    """What an input's density or cumulative fraction depends on, beside the time since the dose."""
    curve = entry.density or entry.cumulative
    return tuple(name for name in curve.names() if name != AGE) if curve else ()


def builtin_parameters(route: Route, structure: Structure, forms: tuple[Form, ...] = ()) -> tuple[str, ...]:
    """The individual parameters that need no declaration."""
    shared = (name for form in forms for name in SHARED_PARAMETERS.get(form.category, ()) if name in form_names(form))
    return (*(name for name in _system(route, structure, _NOTHING, 1.0, ()).names() if name != OUTPUT), *shared)


_NOTHING = Definitions()


@lru_cache(maxsize=4096)
def _system(
    route: Route,
    structure: Structure,
    own: Definitions,
    scale: float,
    forms: tuple[Form, ...],
    binary: tuple[int, ...] = (),
) -> System:
    """`binary` are the outputs whose prediction is a probability."""
    absorption, entry, shares = _absorption(structure)
    flows = _replaced(
        absorption, (f for form in forms if form.category == "ABSORPTION" for f in form.definitions.flows)
    )
    absorbing = [f for f in flows if f.target == "CENTRAL" and not (f.source or "").startswith("PERIPHERAL")]
    flows = _replaced(absorption + _disposition(structure), (f for form in forms for f in form.definitions.flows))
    inputs = _inputs(route, entry, own.inputs, shares + [i for form in forms for i in form.definitions.inputs])
    declared = {c.name: c for layer in (*(form.definitions for form in forms), own) for c in layer.compartments}
    fed = _reached({*(i.compartment for i in inputs), *declared}, [*flows, *own.flows])
    absorbing = [next((o for o in own.flows if (o.source, o.target) == (f.source, f.target)), f) for f in absorbing]
    absorbing = [flow for flow in absorbing if flow.source in fed]
    oral = [i for i in inputs if route == "ORAL" or i.cmt == ORAL_CMT]
    # Under TMDD, the user's flows out of CENTRAL act on the free drug as the built-in ones do, and leave binding alone.
    early = [f for f in own.flows if structure.extension.tmdd and f.source == "CENTRAL" and f.target != "BOUND"]
    parts = extend(structure.extension, _replaced(flows, early), absorbing, oral, scale)
    flows = _replaced(parts.flows, (f for f in own.flows if f not in early))
    flows = [replace(f, rate=f.rate.substitute(parts.quantities)) for f in flows] if parts.quantities else flows
    inputs, declared = (*inputs, *parts.inputs), {c.name: c for c in parts.compartments} | declared
    # Absorption compartments that the user's inputs bypass are left out, and their parameters with them.
    live = _reached({*["CENTRAL"] * (route != "NONE"), *(i.compartment for i in inputs), *declared}, flows)
    flows = [f for f in flows if f.source in live or f.source is None]
    order = dict.fromkeys([*(n for f in flows for n in (f.source, f.target) if n), *sorted(live)])
    drug = parts.quantities.get("DRUG") or (C if scale == 1 else scale * C)
    predictions = {}
    for dvid, formula in predictions_of(structure.extension, own).items():
        if dvid in binary and formula == Name(RESPONSE) and structure.extension.response:
            formula = Name(RESPONSE) / (1 + Name(RESPONSE))  # a built-in response is the odds
        predictions[dvid] = formula.substitute(parts.quantities) if formula else drug
    return System(tuple(declared.get(n, Compartment(n)) for n in order), tuple(flows), inputs, by_output(predictions))


def _replaced(flows: Iterable[Flow], stated: Iterable[Flow]) -> list[Flow]:
    """A stated flow takes the place of those with the same ends."""
    last = {(flow.source, flow.target): flow for flow in stated}
    return [*(flow for flow in flows if (flow.source, flow.target) not in last), *last.values()]


def _reached(live: set[str], flows: list[Flow]) -> set[str]:
    while reached := {f.target for f in flows if f.target and (f.source in live or f.source is None)} - live:
        live |= reached
    return live


def _absorption(structure: Structure) -> tuple[list[Flow], Input, list[Input]]:
    """The flows, the oral dose, and the inputs that it is split among, if it is."""
    lag = MDT if structure.lag else None
    if structure.transits == "N":
        rate = _N / MDT
        exponent = (_N - 1) * apply("LOG", rate * TAD) - rate * TAD - apply("LGAMMA", _N)
        return [DEPOT_EMPTIES], Input("DEPOT", density=rate * apply("EXP", exponent)), []
    if structure.transits:
        length = structure.transits + (not structure.depot)
        stops = [f"TRANSIT{i + 1}" for i in range(length)] + ["DEPOT" if structure.depot else "CENTRAL"]
        flows = [Flow(a, b, length / MDT * Name(a)) for a, b in pairwise(stops)]
        return flows + [DEPOT_EMPTIES] * structure.depot, Input(stops[0]), []
    # A form of the user's starts from the first-order depot.
    entry = ABSORPTIONS.get(structure.absorption) or ABSORPTIONS["INST" if structure.absorption == "NONE" else "FO"]
    if entry.splits:
        return list(entry.flows), Input("CENTRAL", lag=lag), list(entry.inputs)
    return list(entry.flows), replace(entry.inputs[0], lag=lag), []


def _disposition(structure: Structure) -> list[Flow]:
    flows = [Flow("CENTRAL", None, entry.rate)] if (entry := ELIMINATIONS.get(structure.elimination)) else []
    for j in range(1, structure.peripherals + 1):
        name, clearance, volume = f"PERIPHERAL{j}", Name(f"QP{j}"), Name(f"VP{j}")
        flows += [Flow("CENTRAL", name, clearance * C), Flow(name, "CENTRAL", clearance * Name(name) / volume)]
    return flows


def _inputs(route: Route, entry: Input, own: tuple[Input, ...], shares: list[Input]) -> tuple[Input, ...]:
    builtin: dict[str, Input] = {} if route == "NONE" else {route: entry}
    if route == "IVORAL":
        builtin = {"ORAL": replace(entry, cmt=ORAL_CMT, bioavailability=Name("BIO")), "IV": Input("CENTRAL", IV_CMT)}
    added = [i for i in own if i.compartment not in ("ORAL", "IV")]
    for amendment in own:
        if amendment.compartment in builtin:
            changes = {f.name: v for f in fields(Input)[1:] if (v := getattr(amendment, f.name)) is not None}
            builtin[amendment.compartment] = replace(builtin[amendment.compartment], **changes)
    # The user's own inputs take over the records that they name, unless the built-in input is named too.
    named = {i.compartment for i in own}
    taken = {i.cmt for i in added}
    kept = {key: [i] for key, i in builtin.items() if key in named or not (None in taken or i.cmt in taken)}
    if shares and "ORAL" in kept:
        kept["ORAL"] = [_share(builtin["ORAL"], share) for share in shares]
    return (*chain.from_iterable(kept.values()), *added)


def _share(oral: Input, share: Input) -> Input:
    """One input of a split dose, within the oral dose's own bioavailability and lag."""
    whole, part = oral.bioavailability, share.bioavailability
    lag = oral.lag + share.lag if oral.lag and share.lag else oral.lag or share.lag
    return replace(share, cmt=oral.cmt, bioavailability=whole * part if whole and part else whole or part, lag=lag)
