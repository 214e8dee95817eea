"""The forms of ERROR. Each starts at about 30%."""

from dataclasses import replace

from mflc.compiler.catalogue.entries import Builtin, ErrorForm, ErrorParameter
from mflc.grammar.formula import Name, apply

F, SIGMA_ADD, SIGMA_PROP = map(Name, ("F", "SIGMA_ADD", "SIGMA_PROP"))

ADDITIVE: ErrorParameter = Builtin("SIGMA_ADD", "additive error, variance", "other", lambda s: (0.3 * s.median) ** 2)
PROPORTIONAL: ErrorParameter = Builtin("SIGMA_PROP", "proportional error, variance", "number", lambda s: 0.09)

ERRORS = {
    "ADD": ErrorForm("additive", (ADDITIVE,), SIGMA_ADD),
    "PROP": ErrorForm("proportional", (PROPORTIONAL,), SIGMA_PROP * F**2),
    "COMBINED": ErrorForm(
        "additive plus proportional",
        (replace(ADDITIVE, start=lambda s: (0.2 * s.low) ** 2), PROPORTIONAL),
        SIGMA_ADD + SIGMA_PROP * F**2,
    ),
    "POWER": ErrorForm(
        "a power of the prediction",
        (PROPORTIONAL, Builtin("POP_POWER", "power of the prediction in the error", "number", lambda s: 1.0)),
        SIGMA_PROP * apply("ABS", F) ** (2 * Name("POP_POWER")),
    ),
    "LTBS": ErrorForm("additive on the log scale", (replace(ADDITIVE, start=lambda s: 0.3**2),), SIGMA_ADD),
}
