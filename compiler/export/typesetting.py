"""A model's equations as plain text and as LaTeX."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import sympy as sp
from sympy.printing.str import StrPrinter

from mflc.compiler.export.equations import Equations, sensitivity
from mflc.compiler.export.outline import Outline
from mflc.compiler.export.rewriting import differentiable
from mflc.compiler.export.textbook import Textbook, textbook_of
from mflc.compiler.graph import Expr
from mflc.compiler.model import Input
from mflc.compiler.statistics import PREDICTION
from mflc.grammar.formula import Formula
from mflc.grammar.statements import DISCRETE

Line = tuple[str, str]  # one equation, as text and as LaTeX

TITLES = {
    "inputs": "Dose inputs",
    "quantities": "Concentrations",
    "odes": "Differential equations",
    "initial": "Initial amounts",
    "prediction": "Prediction",
    "individual": "Individual parameters",
    "error": "Residual error",
    "sensitivities": "Sensitivity equations",
}
_SPECIAL = {c: "\\" + c for c in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "\n": " ",
}
_GREEK = {"POP": r"\theta", "ETA": r"\eta", "KAPPA": r"\kappa", "SIGMA": r"\sigma^{2}"}


def sections(equations: Equations) -> dict[str, tuple[Line, ...]]:
    """The equations under each key of TITLES."""
    outline = equations.outline
    book, statistics = textbook_of(outline), outline.statistics
    parameters = [name for name in equations.parameters if name not in outline.covariates]
    system, written = book.system, Equations(replace(outline, system=book.system))
    return {
        "inputs": tuple(line for k, entry in enumerate(system.inputs, 1) for line in _input(k, entry)),
        "quantities": tuple(_equation(name, _name(name), f) for name, f in book.quantities.items()),
        "odes": tuple(_rate(name, ode) for name, ode in written.odes.items()),
        "initial": tuple(
            _equation(f"{c.name}(0)", f"{_name(c.name)}(0)", c.initial) for c in system.compartments if c.initial
        ),
        "prediction": tuple(_equation(name, _name(name), f) for name, f in book.predictions.items()),
        "individual": tuple(_equation(name, _name(name), f) for name, f in statistics.parameters.items()),
        "error": tuple(_error(outline, dvid) for dvid in outline.model.errors),
        "sensitivities": tuple(_sensitivities(written, book, parameters)),
    }


def latex(lines: dict[str, tuple[Line, ...]]) -> str:
    """A fragment for a document that loads amsmath."""
    blocks = (
        f"\\paragraph{{{TITLES[key]}}}\n\\begin{{align*}}\n"
        + " \\\\\n".join(typeset.replace(" = ", " &= ", 1) for _, typeset in part)
        + "\n\\end{align*}\n"
        for key, part in lines.items()
        if part
    )
    return "\n".join(("\\allowdisplaybreaks", *blocks))


class _Printer(StrPrinter):  # type: ignore[misc]
    """Branches as the language spells them."""

    def _print_Piecewise(self, branches: Expr) -> str:
        *tested, (otherwise, _) = branches.args
        opened = "".join(f"IF({self._print(test)}, {self._print(value)}, " for value, test in tested)
        return f"{opened}{self._print(otherwise)}{')' * len(tested)}"

    def _print_Relational(self, test: Expr) -> str:
        return f"{self._print(test.lhs)} {test.rel_op} {self._print(test.rhs)}"

    def _print_And(self, test: Expr) -> str:
        return f"({' AND '.join(map(self._print, test.args))})"

    def _print_Or(self, test: Expr) -> str:
        return f"({' OR '.join(map(self._print, test.args))})"

    def _print_Not(self, test: Expr) -> str:
        return f"(NOT {self._print(test.args[0])})"


def plain(expression: Expr) -> str:
    return str(_Printer({"full_prec": False}).doprint(expression)).replace("**", "^")


def _error(outline: Outline, dvid: int) -> Line:
    form, where = outline.model.errors[dvid].form, f" | DVID {dvid}" * bool(outline.model.other_errors)
    if form in DISCRETE:
        law = "Poisson" if form == "POISSON" else "Bernoulli"
        return f"DV{where} ~ {law}(F)", rf"{_upright('DV' + where)} \sim {_upright(law)}({_name(PREDICTION)})"
    observed = ("log(DV) - log(F)" if form == "LTBS" else "DV - F") + where
    return _equation(
        f"Var[{observed}]", rf"\operatorname{{Var}}[{_upright(observed)}]", outline.statistics.variances[dvid]
    )


def _input(number: int, entry: Input) -> Iterator[Line]:
    symbol = f"u{number}"
    doses = "doses" + f" with CMT {entry.cmt}" * (entry.cmt is not None) + f" into {entry.compartment}"
    yield f"{symbol} = {doses}", f"{_name(symbol)} = {_upright(doses)}"
    for option, formula in entry.formulas().items():
        yield _equation(f"{option}({symbol})", f"{_upright(option)}({_name(symbol)})", formula)


def _sensitivities(written: Equations, book: Textbook, parameters: Iterable[str]) -> Iterator[Line]:
    quantities = {name: differentiable(f) for name, f in {**book.quantities, **book.predictions}.items()}
    for parameter in parameters:
        for of, value in written.derivatives(parameter, quantities).items():
            name = sensitivity(of, parameter).name
            yield _equation(name, _name(name), value) if of in quantities else _rate(name, value)


def _rate(name: str, value: Expr) -> Line:
    return _equation(f"d {name}/dt", rf"\frac{{d}}{{dt}} {_name(name)}", value)


def _equation(text: str, typeset: str, value: Formula | Expr) -> Line:
    """What the spec wrote stays as it was written."""
    expression = differentiable(value) if isinstance(value, Formula) else value
    written = str(value) if isinstance(value, Formula) else plain(value)
    names = {symbol: _name(symbol.name) for symbol in expression.free_symbols}
    return f"{text} = {written}", f"{typeset} = {sp.latex(expression, symbol_names=names, mul_symbol='dot')}"


def _name(name: str) -> str:
    if match := re.fullmatch(r"s\[([^,]+),(.+)\]", name):
        return rf"\frac{{\partial {_name(match[1])}}}{{\partial {_name(match[2])}}}"
    if re.fullmatch(r"u\d+", name):
        return f"u_{{{name[1:]}}}"
    kind, _, rest = name.partition("_")
    return f"{{{_GREEK[kind]}_{{{_upright(rest)}}}}}" if rest and kind in _GREEK else _upright(name)


def _upright(text: str) -> str:
    return rf"\text{{{''.join(_SPECIAL.get(c, c) for c in text)}}}"
