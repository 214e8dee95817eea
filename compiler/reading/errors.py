"""The error that each output starts with."""

from collections.abc import Iterator, Sequence

from mflc.compiler.errors import error_features, is_named
from mflc.compiler.features import Feature
from mflc.compiler.model import Definitions, ErrorModel, Extension
from mflc.compiler.outputs import OUTPUT, predictions_of
from mflc.compiler.reading.declarations import Declarations
from mflc.grammar.diagnostic import Diagnostic
from mflc.grammar.statements import DISCRETE, ERROR_EXTRAS

_USUAL = ("PROP", "COMBINED", "ADD", "POWER", "LTBS")  # a search starts from the first that is offered


def read_errors(
    features: Sequence[Feature], declared: Declarations, extension: Extension, own: Definitions
) -> dict[int, ErrorModel]:
    """The error that each output starts with. Faults are added to those of the declarations."""
    clauses, outputs = declared.clauses, set(predictions_of(extension, own))
    for clause in (c for c in clauses if c.keyword == "ERROR" and (c.option(OUTPUT) or 1) not in outputs):
        dvid = clause.option(OUTPUT)
        if own.prediction and OUTPUT in own.prediction.names():  # that formula tells the outputs apart itself
            outputs.add(dvid)
        else:
            hint = f"add PREDICTION(formula, dvid = {dvid})"
            declared.faults.append(Diagnostic("conflict", f"nothing predicts DVID {dvid}", clause.span, hint))
    errors = {}
    for dvid in sorted(outputs):
        stated = error_features(features, clauses, dvid)
        forced = [f.arguments[0] for f in stated if not f.optional]
        forms = [form for form in (*_USUAL, *forced) if form in forced and form not in ERROR_EXTRAS]
        errors[dvid] = declared.error(forms, forced, dvid if is_named(clauses, dvid) else None)
        declared.faults += _check_discrete(stated, errors[dvid])
    return errors


def _check_discrete(stated: Sequence[Feature], error: ErrorModel) -> Iterator[Diagnostic]:
    """A probability and a density cannot be ranked against each other, and a count has no error to scale."""
    for feature in (f for f in stated if f.arguments[0] in DISCRETE):
        if len(stated) > 1 or feature.optional or error.by:
            message = f"ERROR({feature.arguments[0]}) is the whole distribution of its output, and stands alone"
            yield Diagnostic("conflict", message, feature.span, "give each output's ERROR statements its dvid")
