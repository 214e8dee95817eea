"""What a caller may pass. An argument's name means the same in every function, so one table checks them all."""

import os
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from inspect import signature
from numbers import Real
from typing import Any, NamedTuple, NoReturn, ParamSpec, TypeVar

from mflc.compiler.model import Model
from mflc.grammar.arguments import refuse

P = ParamSpec("P")
T = TypeVar("T")


class _Kind(NamedTuple):
    words: str
    holds: Callable[[Any], bool]
    plain: Callable[[Any], Any] = lambda value: value


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_data(value: Any) -> bool:
    return _is_path(value) or ("pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame))


def _are_numbers(value: Any) -> bool:
    return _is_number(value) or (isinstance(value, list) and all(map(_is_number, value)))


def _whole(least: int) -> _Kind:
    return _Kind(f"a whole number, {least} or more", lambda x: _is_number(x) and x >= least and x % 1 == 0, int)


def _by_name(words: str, *kinds: type) -> _Kind:
    def holds(value: Any) -> bool:
        return isinstance(value, Mapping) and all(isinstance(k, str) and isinstance(x, kinds) for k, x in value.items())

    return _Kind(f"a dict of {words} by name", holds)


def _listed(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) else value


_NUMBERS = _Kind("one or more numbers", _are_numbers, lambda x: x if isinstance(x, list) else [x])
_BINS = _Kind("a number of bins, or their edges", lambda x: _are_numbers(x) and not isinstance(x, float))
_KINDS = {
    name: kind
    for names, kind in {
        "route algorithm scheduler per dose_column optimiser integrator to method against": _Kind(
            "a text", lambda x: isinstance(x, str)
        ),
        "evaluate report steady_state every_interval restarts check corrected": _Kind(
            "True or False", lambda x: str(x) in ("True", "False", "1", "0") and not isinstance(x, str), bool
        ),
        "seed replicates": _whole(0),
        "workers doses cmt subjects samples particles generations fewest population draws": _whole(1),
        "max_samples count nodes sample": _whole(1),
        "dose interval infusion limit gap level precision": _Kind("a number", _is_number),
        "times window allowed_times dose_range allowed_doses percentiles": _NUMBERS,
        "bins": _BINS,
        "covariates": _by_name("numbers or texts", Real, str),
        "columns": _by_name("texts", str),
        "model": _Kind("a Model, such as fit.model", lambda x: isinstance(x, Model)),
        "out folder path": _Kind("a path", _is_path),
        "data design": _Kind("a DataFrame or a path", _is_data),
        "estimator": _Kind("a function", callable),
        "progress": _Kind("an mflc.Progress", lambda x: hasattr(x, "expect") and not isinstance(x, type)),
    }.items()
    for name in names.split()
}


def checking(function: Callable[P, T]) -> Callable[P, T]:
    """Refuses an argument of the wrong kind, and takes one number for a list of them.

    None stands for the default, unless the annotation gives it a meaning.
    """

    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        call = signature(function).bind(*args, **kwargs)
        for name, value in call.arguments.items():
            parameter = call.signature.parameters[name]
            if value is None and parameter.default is not parameter.empty:
                call.arguments[name] = None if "None" in str(parameter.annotation) else parameter.default
            elif kind := _KINDS.get(name):
                value = _listed(value) if kind in (_NUMBERS, _BINS) else value
                call.arguments[name] = kind.plain(value) if kind.holds(value) else wrong(name, kind.words, value)
        return function(*call.args, **call.kwargs)

    return checked


def wrong(name: str, expected: str, value: object) -> NoReturn:
    found = reprlib.repr(value) if isinstance(value, str | Real | list | dict | None) else f"a {type(value).__name__}"
    refuse("bad-argument", f"{name} must be {expected}, not {found}", None)


def names_in(names: object) -> list[str]:
    """Columns or IDs: one, several, or a text with commas between them."""
    items = names.split(",") if isinstance(names, str) else names if isinstance(names, Iterable) else [names]
    return [text for item in items if (text := str(item).strip())]
