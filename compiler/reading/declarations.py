"""The statements that hold for every candidate, gathered into values that do not depend on their order."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from graphlib import CycleError, TopologicalSorter
from math import inf
from typing import Any

from mflc.compiler import units
from mflc.compiler.model import (
    Compartment,
    DataRules,
    Definitions,
    ErrorModel,
    Flow,
    Input,
    Parameter,
    Sampling,
    Setting,
    Swarm,
    Theta,
)
from mflc.compiler.options import ALGORITHMS, EVERY_STEP, STEP_OPTIONS, Options, algorithm_of, option_kinds
from mflc.grammar.diagnostic import Diagnostic, MflError, Span, suggest
from mflc.grammar.formula import Apply, Formula, Name
from mflc.grammar.statements import Clause

BUILTIN_INPUTS = ("ORAL", "IV")
MAX_FORMULA_SIZE = 5_000  # of a parameter's formula, with the parameters that it uses written out
MAX_FORMULA_DEPTH = 200


class Declarations:
    """A fact may be stated twice, but not in two ways. Faults are added to the list given."""

    def __init__(self, clauses: Sequence[Clause], faults: list[Diagnostic]) -> None:
        self.clauses, self.faults = clauses, faults
        self.facts: dict[str, dict[Any, Any]] = {}
        self.places: dict[tuple[str, Any], Span | None] = {}
        for clause in clauses:
            try:
                self._record(clause)
            except MflError as error:
                faults += error.diagnostics

    def sampling(self) -> Sampling:
        stated = {option.name: self.single(f"{option.name}=") for option in fields(Sampling)}
        return Sampling(**{name: value for name, value in stated.items() if value is not None})

    def swarm(self) -> Swarm | None:
        stated = {option.name: value for option in fields(Swarm) if (value := self.single(f"{option.name}="))}
        return Swarm(**stated) if self.single("search=") == "GLOBAL" else None

    def single(self, topic: str, key: Any = "") -> Any:
        return self.facts.get(topic, {}).get(key)

    def every(self, topic: str) -> list[tuple[Any, Any]]:
        return sorted(self.facts.get(topic, {}).items(), key=lambda item: str(item[0]))

    def _fault(self, code: str, message: str, span: Span | None, hint: str | None = None) -> None:
        self.faults.append(Diagnostic(code, message, span, hint))

    def _state(self, topic: str, key: Any, value: Any, span: Span | None) -> None:
        first = self.places.setdefault((topic, key), span)
        if self.facts.setdefault(topic, {}).setdefault(key, value) != value:
            subject = f"{topic} {' '.join(map(str, key)) if isinstance(key, tuple) else key}".strip()
            where = f"{first.line}" if first else "0"
            where += f" of {first.source}" if first and span and first.source != span.source else ""
            self._fault("conflict", f"{subject} is stated otherwise on line {where}", span, "keep one")

    def _record(self, clause: Clause) -> None:
        keyword, values, span = clause.keyword, clause.values, clause.span
        match keyword:
            case "ESTIMATION":
                self._state(keyword, "", values[0], span)
                for key, value in clause.options.items():
                    self._state(f"{key.name.lower()}=", "", value, key.span)
                    if key.name in ("PARTICLES", "GENERATIONS") or (key.name == "SEED" and values[0] != "SAEM"):
                        if clause.option("SEARCH") != "GLOBAL":
                            self._fault("bad-argument", f"{key.name.lower()} needs search = GLOBAL", key.span)
                    elif key.name not in ("RESPONSE", "SEARCH") and (key.name == "MODES") == (values[0] == "SAEM"):
                        self._fault("bad-argument", f"{values[0]} has no option {key.name.lower()}", key.span)
            case "PREDICTION":
                self._state(keyword, _of_dvid(clause.option("DVID") or 1), values[0], span)
            case "ERROR":
                for key, value in (item for item in clause.options.items() if item[0].name != "DVID"):
                    name, stated = ("VARIANCE", value**2) if key.name == "SD" else (key.name, value)
                    self._state(_error_topic(clause.option("DVID")), name, stated, key.span)
            case "DATA" | "ROUTE" | "STRATEGY" | "EFFECT":
                self._state(keyword, "", values[0], span)
            case "BLQ":
                self._state(keyword, "", values, span)
            case "FILTER":
                self._state(keyword, values[0], None, span)
            case "REFERENCE":
                self._state(keyword, values[0].name, values[1], values[0].span)
            case "TRANSFORM":
                for name in values[0]:
                    self._state(keyword, name.name, values[1], name.span)
            case "INIT" | "FIX" | "THETA":
                self._record_value(clause)
            case "COMPARTMENT":
                self._state(keyword, values[0].name, clause.option("INITIAL"), values[0].span)
            case "FLOW":
                self._state(keyword, (values[0].source.name, values[0].target.name), values[1], span)
            case "DOSE":
                self._record_dose(clause)
            case "SEARCH":
                self._record_search(clause)
            case "DERIVE" | "PARAMETER" | "COLUMN" | "UNITS" | "READ":
                for name in (values[0] or ()) if keyword == "PARAMETER" else ():
                    self._state(keyword, name.name, None, name.span)
                for key, value in clause.options.items():
                    if keyword == "UNITS":
                        units.dimension(key.name, value, key.span)
                    self._state(keyword, key.name, value, key.span)

    def _record_value(self, clause: Clause) -> None:
        name, value = clause.values
        self.places.setdefault(("setting", name.name), name.span)
        if value is not None:
            self._state("the value of", name.name, value, clause.span)
        if clause.keyword == "FIX":
            self._state("FIX", name.name, True, clause.span)
        if clause.keyword == "THETA":
            lower, upper = clause.options.get(Name("LOWER"), -inf), clause.options.get(Name("UPPER"), inf)
            self._state("THETA", name.name, Theta(name.name, lower, upper), name.span)
            if not lower <= value <= upper or lower == upper:
                self._fault("bad-value", f"{name} = {value:g} is not between {lower:g} and {upper:g}", clause.span)

    def _record_dose(self, clause: Clause) -> None:
        target = clause.values[0]
        options = {key.name.lower(): value for key, value in clause.options.items()}
        if len(shapes := [k for k in ("duration", "rate", "density", "cumulative") if k in options]) > 1:
            self._fault("conflict", f"a dose cannot have both {shapes[0]} and {shapes[1]}", clause.span)
        if target.name not in BUILTIN_INPUTS:
            self._state("DOSE", Input(target.name, **options), None, target.span)
            return
        self._state("DOSE", Input(target.name), None, target.span)
        for key, value in options.items():
            self._state(f"DOSE({target})", key, value, clause.span)

    def _record_search(self, clause: Clause) -> None:
        step, algorithm = clause.values
        if algorithm:
            self._state(f"SEARCH({step})", "ALGORITHM", algorithm_of(step, algorithm), algorithm.span)
        kinds = option_kinds(step)
        for key, value in clause.options.items():
            if read := kinds.get(key.name):
                self._state(f"SEARCH({step})", key.name, read(value), key.span)
            else:
                hint = suggest(key.name, kinds, f"it has {', '.join(kinds).lower()}")
                self._fault("unknown-option", f"this step has no option {key}", key.span, hint)

    def searches(self, structural: str | None) -> tuple[tuple[str, Options], ...]:
        """Each step's options. `structural` overrides the algorithm of STRUCTURE."""
        return tuple((step, self._search(step, structural if step == "STRUCTURE" else None)) for step in STEP_OPTIONS)

    def _search(self, step: str, algorithm: str | None) -> Options:
        """What the step does not state is as for all steps."""
        topic, offered = f"SEARCH({step})", ALGORITHMS.get(step, {})
        stated = dict(self.every(f"SEARCH({EVERY_STEP})") + self.every(topic))
        name = algorithm or stated.get("ALGORITHM") or next(iter(offered), "")
        own = []
        for key in (key for key in stated if key not in ("ALGORITHM", *STEP_OPTIONS[step])):
            if key in offered[name].options:
                own.append((key.lower(), stated[key]))
            else:
                message = f"{name} has no option {key.lower()}, so this has no effect"
                hint = "it is for " + " and ".join(other for other in offered if key in offered[other].options)
                self.faults.append(Diagnostic("unused", message, self.places[topic, key], hint, "warning"))
        shared = {key.lower(): value for key, value in stated.items() if key in STEP_OPTIONS[step] and key != "IIV"}
        options = Options(name, tuple(own), **shared)
        if options.criterion == "LRT" and options.cutoff is not None and not 0 < options.cutoff < 1:
            span = self.places.get((topic, "CUTOFF")) or self.places["SEARCH(ALL)", "CUTOFF"]
            self._fault("bad-argument", "under LRT, the cutoff is a probability between 0 and 1", span)
        if step != "IIV" and self.single(topic, "CRITERION") == "BIC_IIV":
            message = "BIC_IIV charges nothing for a theta, so it can rank only the IIV step"
            self._fault("bad-argument", message, self.places[topic, "CRITERION"], "use BIC")
        for key in ("CRITERION", "CUTOFF") if offered and offered[name].by_p_values else ():
            if span := self.places.get((topic, key)):
                message = f"{name} goes by p values, and has no {key.lower()}"
                self._fault("unknown-option", message, span, "set p_forward and p_backward")
        return options

    def settings(self) -> tuple[Setting, ...]:
        names = sorted(name for topic, name in self.places if topic == "setting")
        return tuple(
            Setting(n, self.single("the value of", n), bool(self.single("FIX", n)), self.places["setting", n])
            for n in names
        )

    def error(self, forms: Sequence[str], extras: Sequence[str], dvid: int | None) -> ErrorModel:
        topic = _error_topic(dvid)
        variance, by = self.single(topic, "VARIANCE"), self.single(topic, "BY")
        if variance and (others := set(forms) - {"LTBS"}):
            message = f"a formula replaces the error's form, so it cannot stand beside {min(others)}"
            self._fault("conflict", message, self.places[topic, "VARIANCE"], "keep one; only LTBS takes a formula")
        default = "LTBS" if self.single("COLUMN", "LOG_DV") and not variance else "PROP"
        flags = ("IIV" in extras, "TIME_VARYING" in extras, "AUTOCORRELATED" in extras)
        return ErrorModel(forms[0] if forms else default, variance, *flags, by.name if by else None)

    def data_rules(self) -> DataRules:
        roles = {role: column.name for role, column in self.every("COLUMN")}
        if log_dv := "LOG_DV" in roles:
            if "DV" in roles:
                self._fault("conflict", "both DV and LOG_DV are given", self.places["COLUMN", "LOG_DV"], "keep one")
            roles["DV"] = roles.pop("LOG_DV")
        stated, scale = dict(self.every("UNITS")), 1.0
        try:
            if "AMT" in stated and "DV" in stated:
                scale = units.scale(stated["AMT"], stated["DV"], self.places["UNITS", "DV"])
        except MflError as error:
            self.faults += error.diagnostics
        derived = dict(self.every("DERIVE"))
        # In its own formula, a derived column's name is the file's column.
        order = self._ordered("DERIVE", {n: sorted(set(f.names()) & derived.keys() - {n}) for n, f in derived.items()})
        method, limit = self.single("BLQ") or (None, None)
        filters = tuple(formula for formula, _ in self.every("FILTER"))
        columns = tuple((name, derived[name]) for name in order)
        named, read = tuple(sorted(roles.items())), (self.single("READ", key) for key in ("DIALECT", "SAMPLE", "SHEET"))
        return DataRules(filters, columns, named, tuple(stated.items()), scale, log_dv, method, limit, *read)

    def definitions(self) -> Definitions:
        flows = [
            Flow(None if source == "IN" else source, None if target == "OUT" else target, rate)
            for (source, target), rate in self.every("FLOW")
        ]
        inputs = [replace(i, **dict(self.every(f"DOSE({i.compartment})"))) for i, _ in self.every("DOSE")]
        others = ((int(key.split()[-1]), formula) for key, formula in self.every("PREDICTION") if key)
        return Definitions(
            tuple(theta for _, theta in self.every("THETA")),
            self._parameters(),
            tuple(Compartment(*item) for item in self.every("COMPARTMENT")),
            tuple(flows),
            tuple(inputs),
            self.single("PREDICTION"),
            tuple(sorted(others)),
        )

    def _parameters(self) -> tuple[Parameter, ...]:
        """None at all where they cannot be written out, so that no later check walks them."""
        stated = dict(self.every("PARAMETER"))
        uses = {
            name: [n for n in formula.names() if n in stated] if formula else [] for name, formula in stated.items()
        }
        extents: dict[str, tuple[int, int]] = {}
        for name in self._ordered("PARAMETER", uses):
            size, depth = extents[name] = _extent(stated[name] or Name(f"POP_{name}"), extents)
            if size > MAX_FORMULA_SIZE or depth > MAX_FORMULA_DEPTH:
                self._fault(
                    "too-large", f"written out, the formula of {name} is too large", self.places["PARAMETER", name]
                )
                return ()
        return tuple(Parameter(name, stated[name]) for name in sorted(extents))

    def _ordered(self, topic: str, uses: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
        try:
            return tuple(TopologicalSorter(uses).static_order())
        except CycleError as error:
            cycle = error.args[1][::-1]
            hint = f"the population value of {cycle[0]} is POP_{cycle[0]}" if topic == "PARAMETER" else None
            message = f"{cycle[0]} is defined by itself: {' uses '.join(cycle[:12])}"
            self._fault("cycle", message, self.places[topic, cycle[0]], hint)
            return ()


def _of_dvid(dvid: int) -> str:
    return f"of DVID {dvid}" * (dvid != 1)


def _error_topic(dvid: int | None) -> str:
    return f"ERROR(dvid = {dvid})" if dvid else "ERROR"


def _extent(formula: Formula, known: Mapping[str, tuple[int, int]]) -> tuple[int, int]:
    """The number of nodes and the depth."""
    if isinstance(formula, Apply):
        sizes, depths = zip(*(_extent(argument, known) for argument in formula.arguments), strict=True)
        return 1 + sum(sizes), 1 + max(depths)
    size, depth = known.get(formula.name, (0, 0)) if isinstance(formula, Name) else (0, 0)
    return size + 1, depth + 1
