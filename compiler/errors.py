"""The ERROR statements of a spec, output by output."""

from collections.abc import Sequence
from dataclasses import replace

from mflc.compiler.features import Feature
from mflc.compiler.model import ErrorModel
from mflc.compiler.outputs import OUTPUT
from mflc.grammar.statements import DISCRETE, ERROR_EXTRAS, Clause


def error_features(features: Sequence[Feature], clauses: Sequence[Clause], dvid: int) -> list[Feature]:
    """An output takes the statements that name its DVID or, if there are none, those that name no DVID."""
    suffix = (str(dvid),) * is_named(clauses, dvid)
    stated = (f for f in features if f.category == "ERROR" and f.arguments[1:] == suffix)
    return [replace(f, arguments=f.arguments[:1]) for f in stated]


def inherited(own: ErrorModel, stated: Sequence[Feature], given: ErrorModel) -> ErrorModel:
    """The error of the user's start model, where the text does not replace it."""
    forms = [f.arguments[0] for f in stated if not f.optional and f.arguments[0] not in ERROR_EXTRAS]
    shape = own if own.variance or (forms and (given.variance or given.form not in forms)) else given
    if shape.form in DISCRETE:
        return shape
    return replace(
        shape,
        iiv=own.iiv or given.iiv,
        time_varying=own.time_varying or given.time_varying,
        autocorrelated=own.autocorrelated or given.autocorrelated,
        by=own.by or given.by,
    )


def is_named(clauses: Sequence[Clause], dvid: int) -> bool:
    return any(clause.keyword == "ERROR" and clause.option(OUTPUT) == dvid for clause in clauses)
