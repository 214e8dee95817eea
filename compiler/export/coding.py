"""Writes formulas as statements of another language, under names that are safe in it."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from math import isfinite
from typing import ClassVar

from mflc.compiler.export.program import Program, cannot
from mflc.compiler.export.rewriting import elementary, rewrite
from mflc.compiler.statistics import PREDICTION, eta_name
from mflc.grammar.formula import COMPARISONS, Apply, Formula, Name, Number, apply

_BINDING = {"+": 1, "-": 1, "NEG": 1, "*": 2, "/": 2, "^": 3} | dict.fromkeys(COMPARISONS, 0)
_ATOM = 4


class Coder:
    """A subclass gives the syntax. A branch gets a variable of its own, so no condition is nested or compound."""

    TARGET: ClassVar[str]
    RESERVED: ClassVar[str]  # a pattern for the names that mean something in the target
    LONGEST: ClassVar[int] = 30
    SPELLING: ClassVar[Mapping[str, str]]  # of functions, and of the operators that differ from mflc's

    def __init__(self, program: Program) -> None:
        self.program = program
        self.names: dict[str, str] = {}  # ours to the target's
        self.references: dict[str, str] = {}  # what is written in another way, such as THETA(1)
        self.lines: list[str] = []
        self.branches: dict[Formula, Formula] = {}  # those of the current block
        self.cases = count(1)
        statistics = program.statistics
        for name in (*statistics.parameters, *program.states, *statistics.thetas, *program.etas, *program.columns):
            self.name(name)

    def write(self) -> str:
        raise NotImplementedError

    def assignment(self, variable: str, value: str) -> str:
        raise NotImplementedError

    def branch(self, variable: str, test: str, then: str, otherwise: str) -> list[str]:
        raise NotImplementedError

    def number(self, value: float) -> str:
        return str(Number(value))

    def name(self, ours: str) -> str:
        """ASCII in upper case, short enough, and neither reserved nor taken."""
        if ours not in self.names:
            letters = unicodedata.normalize("NFKD", ours).encode("ascii", "ignore").decode().upper()
            stem = "_".join(re.findall("[A-Z0-9]+", letters))
            stem = stem if stem[:1].isalpha() else "X" + stem
            taken = set(self.names.values())
            tried = (f"{'X' * (k > 1)}{k if k > 2 else ''}{'_' * (k > 1)}{stem}"[: self.LONGEST] for k in count(1))
            self.names[ours] = next(n for n in tried if n not in taken and not re.fullmatch(self.RESERVED, n))
        return self.names[ours]

    def assign(self, variable: str, formula: Formula) -> None:
        """The variable is in the target's spelling."""
        value = self.expression(formula)
        self.lines.append(self.assignment(variable, value))

    def expression(self, formula: Formula) -> str:
        """Adds the statements that the expression needs before it."""
        return self._printed(self._lowered(rewrite(formula, elementary)))

    def block(self, *heading: str) -> None:
        self.lines += ["", *heading]
        self.branches.clear()

    def individual_parameters(self, kappas: Iterable[tuple[str, Formula]]) -> None:
        for parameter, formula in kappas:
            self.assign(self.name(eta_name("IOV", parameter)), formula)
        for name, formula in self.program.statistics.parameters.items():
            self.assign(self.name(name), formula)

    def dose_options(self) -> Iterator[tuple[str, str, Formula]]:
        """Each compartment with an option of its input."""
        return ((i.compartment, *item) for i in self.program.system.inputs for item in i.formulas().items())

    def mean(self) -> Formula:
        """What DV is compared with, given the variable `ipred`. Under LTBS, F has mflc's floor from here on."""
        self.references[PREDICTION] = self.name("ipred")
        if self.program.model.error.form != "LTBS":
            return Name("ipred")
        self.references[PREDICTION] = self.expression(apply("MAX", Name("ipred"), self.program.lowest))
        self.assign(self.name("log_ipred"), apply("LOG", Name(PREDICTION)))
        return Name("log_ipred")

    def error_terms(self, named: Name | None = None) -> dict[str | None, Formula]:
        """The factor on each epsilon, by the name of its variance. None is a variance fixed at 1.

        `named` is a variable that holds what scales them all.
        """
        (form, scale), f = self.program.error_form(), Name(PREDICTION)
        if form is None:
            return {None: apply("SQRT", self.program.statistics.variance)}
        relative = apply("ABS", f) ** Name("POP_POWER") if form == "POWER" else f
        terms: dict[str | None, Formula] = {"SIGMA_PROP": relative} if form != "ADD" else {}
        terms |= {"SIGMA_ADD": Number(1)} if form in ("ADD", "COMBINED") else {}
        return {name: factor * (named or scale) if scale else factor for name, factor in terms.items()}

    def _lowered(self, node: Formula) -> Formula:
        match node:
            case Apply("IF", (test, then, otherwise)):
                if node not in self.branches:
                    parts = self._test(test), self._lowered(then), self._lowered(otherwise)
                    self.branches[node] = Name(variable := f"case{next(self.cases)}")
                    self.lines += self.branch(self.name(variable), *map(self._printed, parts))
                return self.branches[node]
            case Apply("AND", (a, b)):
                return self._lowered(apply("IF", a, apply("IF", b, 1, 0), 0))
            case Apply("OR", (a, b)):
                return self._lowered(apply("IF", a, 1, apply("IF", b, 1, 0)))
            case Apply("NOT", (a,)):
                return self._lowered(apply("IF", a, 0, 1))
            case Apply(operator) if operator in COMPARISONS:
                return self._lowered(apply("IF", node, 1, 0))
            case Apply(operator, arguments):
                return Apply(operator, tuple(map(self._lowered, arguments)))
        return node

    def _test(self, test: Formula) -> Formula:
        if isinstance(test, Apply) and test.operator in COMPARISONS:
            return Apply(test.operator, tuple(map(self._lowered, test.arguments)))
        return apply("!=", self._lowered(test), 0)

    def _printed(self, node: Formula, least: int = 0) -> str:
        """In brackets if it binds less than `least`. Fortran allows no sign after an operator."""
        match node:
            case Name(name):
                return self.references.get(name) or self.name(name)
            case Number(value) if isfinite(value):
                text, binding = self.number(value), 1 if str(value).startswith("-") else _ATOM
            case Apply("NEG", (x,)):
                text, binding = "-" + self._printed(x, 2), 1
            case Apply(operator, (a, b)) if not self.SPELLING.get(operator, operator).isalpha():
                binding, spelt = _BINDING[operator], self.SPELLING.get(operator, operator)
                left, right = self._printed(a, binding + (operator == "^")), self._printed(b, binding + 1)
                text = f"{left}{spelt}{right}" if operator == "^" else f"{left} {spelt} {right}"
            case Apply(operator, arguments) if operator in self.SPELLING:
                return f"{self.SPELLING[operator]}({', '.join(map(self._printed, arguments))})"
            case _:
                cannot(self.TARGET, str(node))
        return text if binding >= least else f"({text})"
