"""A space or one model as Pharmpy's MFL. Pharmpy's tools take different statements, so each has a file."""

import re
from collections.abc import Iterable, Iterator, Sequence

from mflc.compiler.candidates import options_of
from mflc.compiler.export.program import cannot
from mflc.compiler.extensions import extension_features
from mflc.compiler.features import Feature
from mflc.compiler.model import Definitions, Model, Structure
from mflc.compiler.space import Space, effects_of
from mflc.compiler.writer import write
from mflc.grammar.diagnostic import Diagnostic
from mflc.grammar.statements import FAMILIES, RESPONSES, STRUCTURAL
from mflc.grammar.tree import positional

_TARGET = "Pharmpy's MFL"
_FILES = {
    "modelsearch.mfl": STRUCTURAL,
    "structsearch.mfl": (*FAMILIES, "MET"),
    "iivsearch.mfl": ("IIV", "IOV", "COVARIANCE"),
    "covsearch.mfl": ("COVARIATE",),
    "allometry.mfl": ("ALLOMETRY",),
}
# By category, the place of the option and those that mean the same in Pharmpy.
_OPTIONS = {
    "ABSORPTION": (0, ("FO", "ZO", "SEQ-ZO-FO", "WEIBULL", "INST")),
    "ELIMINATION": (0, ("FO", "MM", "ZO", "MIX-FO-MM")),
    **dict.fromkeys(RESPONSES, (0, ("LINEAR", "EMAX", "SIGMOID", "STEP", "LOGLIN"))),
    "TMDD": (0, ()),
    "COVARIATE": (2, ("LIN", "PIECE_LIN", "EXP", "POW", "CAT", "CAT2")),
    "IIV": (1, ("EXP", "ADD", "PROP")),
    "IOV": (1, ("EXP", "ADD", "PROP")),
}
_OWN = ("THETA", "PARAMETER", "COMPARTMENT", "FLOW", "DOSE", "PREDICTION")

Files = tuple[dict[str, str], list[Diagnostic]]


def space_files(space: Space) -> Files:
    if space.exclusions:
        cannot(_TARGET, "EXCLUDE", "remove it, or export one candidate")
    keywords = [clause.keyword for clause in space.clauses]
    _refuse_definitions(space.shared, keywords)
    others = [f for f in space.features if _kind(f) not in STRUCTURAL]
    return _files([*_structural(space.structures), *others], keywords)


def model_files(model: Model) -> Files:
    keywords = re.findall(r"^\w+", write(model), re.MULTILINE)
    _refuse_definitions(model, keywords)
    features = [*_structural([model.structure]), *extension_features(model.structure.extension), *effects_of(model)]
    if model.allometry:
        features.append(Feature("ALLOMETRY", (model.allometry[0], positional(model.allometry[1]))))
    return _files(features, keywords)


def _refuse_definitions(model: Model, keywords: Sequence[str]) -> None:
    if "TRANSFORM" in keywords:
        cannot(_TARGET, "TRANSFORM")
    if own := [keyword for keyword in _OWN if keyword in keywords and model.definitions != Definitions()]:
        cannot(_TARGET, ", ".join(own), "export to NONMEM, whose control streams Pharmpy reads")


def _structural(structures: Iterable[Structure]) -> Iterator[Feature]:
    """Every category is stated, as Pharmpy reads an absent ABSORPTION as INST."""
    pairs = (pair for structure in structures for pair in zip(STRUCTURAL, options_of(structure), strict=True))
    return (Feature(*pair) for pair in dict.fromkeys(pairs))


def _files(features: Sequence[Feature], keywords: Sequence[str]) -> Files:
    files = {}
    for file, categories in _FILES.items():
        chosen = [_checked(f) for category in categories for f in features if _kind(f) == category]
        if chosen:  # without a line end, after which Pharmpy expects a statement
            files[file] = ";".join(_statements(chosen))
    warnings = []
    expressed = {"LET", *(category for categories in _FILES.values() for category in categories)}
    if left := sorted(set(keywords) - expressed):
        message = f"{_TARGET} has no {', '.join(left)}: Pharmpy takes these from its start model and its tools' options"
        warnings.append(Diagnostic("export-omitted", message, None, "export to NONMEM for a start model", "warning"))
    for feature in (f for f in features if f.category in STRUCTURAL and f.arguments[0] in ("WEIBULL", "N")):
        message = f"Pharmpy's {feature} differs from mflc's for a subject with several doses"
        warnings.append(Diagnostic("export-differs", message, severity="warning"))
    return files, warnings


def _kind(feature: Feature) -> str:
    return "MET" if feature.category == "PERIPHERALS" and feature.arguments[-1] == "MET" else feature.category


def _checked(feature: Feature) -> Feature:
    place, known = _OPTIONS.get(feature.category, (0, feature.arguments))
    if feature.arguments[place] not in known or feature.arguments[-1] == "+":
        cannot(_TARGET, str(feature), "Pharmpy lacks this option, or gives it another meaning")
    if feature.category not in STRUCTURAL:
        for name in feature.arguments[:2]:
            if name == "RUV" or not re.fullmatch(r"@[A-Z_]+|[A-Z0-9.-]+", name):
                cannot(_TARGET, f"the name {name} in {feature}", "its names have letters, digits and -, and no RUV")
    return feature


def _statements(features: Sequence[Feature]) -> Iterator[str]:
    """A structural category is one list with the base's option first, which is where Pharmpy starts."""
    lists: dict[tuple[str, ...], list[str]] = {}
    for feature in features:
        if feature.category not in STRUCTURAL:
            yield str(feature)
        elif feature.arguments[0] == "N":
            lists["TRANSITS", "N"] = []
        else:
            rest = [x for x in feature.arguments[1:] if x != "DRUG"]
            lists.setdefault((feature.category, *rest), []).append(feature.arguments[0])
    for (category, *rest), options in lists.items():
        listed = [f"[{','.join(options)}]"] if len(options) > 1 else options
        yield f"{category}({','.join((*listed, *rest))})"
