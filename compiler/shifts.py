"""Finds the thetas that only shift an eta, as POP_CL does in POP_CL exp(η). Their derivatives come with the eta's."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from mflc.compiler.statistics import eta_name
from mflc.grammar.formula import Apply, Formula, Name, Number, apply


class Shift(NamedTuple):
    """The eta of this parameter is shifted by weight * theta, or by weight * log(theta) for a positive theta."""

    parameter: str
    theta: str
    weight: Formula


def extract_shifts(
    parameters: Mapping[str, Formula],
    others: Iterable[Formula],
    positive: Collection[str],
    signed: Collection[str],
    constant: Collection[str],
) -> tuple[dict[str, Formula], list[Shift]]:
    """The parameters without the factors that became shifts. The `constant` columns hold for a whole subject."""
    uses = Counter([leaf.name for f in (*parameters.values(), *others) for leaf in f.leaves if isinstance(leaf, Name)])
    remainders, shifts = {}, list[Shift]()
    for name, formula in parameters.items():
        alone = frozenset([n for n in formula.names() if uses[n] == 1])
        known = (
            alone.intersection(positive),
            alone.intersection(signed),
            frozenset(formula.names()).intersection(constant),
        )
        remainders[name], own = _split(name, formula, *known)
        shifts += own
    return remainders, shifts


@lru_cache(maxsize=4096)
def _split(
    name: str, formula: Formula, positive: frozenset[str], signed: frozenset[str], constant: frozenset[str]
) -> tuple[Formula, tuple[Shift, ...]]:
    factors, eta = list(_factors(formula, 1)), Name(eta_name("IIV", name))
    exponentials = (apply("EXP", eta), apply("EXP", eta + Name(eta_name("IOV", name))))
    if not any((exponential, 1) in factors for exponential in exponentials):
        return formula, ()
    rest: Formula = Number(1)
    shifts = []
    for factor, power in factors:
        theta, weight = _logarithm(factor, positive, signed)
        if theta and constant.issuperset(weight.names()):
            shifts.append(Shift(name, theta, weight if power > 0 else -weight))
        else:
            rest = rest * factor if power > 0 else rest / factor
    return rest, tuple(shifts)


def _factors(formula: Formula, power: int) -> Iterator[tuple[Formula, int]]:
    if isinstance(formula, Apply) and formula.operator in ("*", "/"):
        yield from _factors(formula.arguments[0], power)
        yield from _factors(formula.arguments[1], power if formula.operator == "*" else -power)
    else:
        yield formula, power


def _logarithm(factor: Formula, positive: Collection[str], signed: Collection[str]) -> tuple[str, Formula]:
    """The theta, if any, in whose coordinate the factor's logarithm is linear, and the slope."""
    match factor:
        case Name(theta) if theta in positive:
            return theta, Number(1)
        case Apply("^", (Name(theta), weight)) if theta in positive:
            return theta, weight
        case Apply("^", (base, Name(theta))) if theta in signed:
            return theta, apply("LOG", base)
        case Apply("EXP", (Name(theta),)) if theta in signed:
            return theta, Number(1)
        case Apply("EXP", (Apply("*", (Name(theta), weight)),)) if theta in signed:
            return theta, weight
    return "", factor
