"""The user's own features that a model carries."""

import re
from collections.abc import Iterable
from dataclasses import replace

from mflc.compiler.catalogue import ABSORPTIONS
from mflc.compiler.covariates import effect_theta
from mflc.compiler.model import Definitions, Form, Model, Setting, Structure
from mflc.compiler.outputs import of_output
from mflc.compiler.statistics import ERROR_THETAS
from mflc.compiler.system import form_names


def with_forms(model: Model, library: Iterable[Form]) -> Model:
    """The model with exactly the forms that it names."""
    named = {("ABSORPTION", model.structure.absorption), ("ELIMINATION", model.structure.elimination)}
    named |= {("ERROR", error.form) for error in model.errors.values()}
    named |= {("COVARIATE", effect.form) for effect in model.covariates}
    return replace(model, forms=tuple(form for form in library if (form.category, form.name) in named))


def settings_with_forms(model: Model) -> tuple[Setting, ...]:
    """The model's settings, and those of its forms. A value in the spec overrides a form's, but frees nothing."""
    brought = [s for form in model.forms if form.category != "COVARIATE" for s in form.settings]
    for effect in model.covariates:
        if form := model.form("COVARIATE", effect.form):
            brought += [replace(s, name=effect_theta(effect, s.name)) for s in form.settings]
    for dvid, error in model.other_errors:
        if form := model.form("ERROR", error.form):
            own = (*ERROR_THETAS, *(theta.name for theta in form.definitions.thetas))
            brought += [replace(s, name=of_output(s.name, dvid)) for s in form.settings if s.name in own]
    merged: dict[str, Setting] = {}
    for setting in (*brought, *model.settings):
        before = merged.get(setting.name, setting)
        value = before.value if setting.value is None else setting.value
        merged[setting.name] = replace(setting, value=value, fixed=setting.fixed or before.fixed)
    return tuple(merged[name] for name in sorted(merged))


def form_objection(structure: Structure, forms: Iterable[Form], own: Definitions) -> str | None:
    """Why a structure cannot be built with the forms that it names, or with the spec's own doses."""
    shaped = any(i.compartment == "ORAL" and (i.duration or i.rate or i.density or i.cumulative) for i in own.inputs)
    if shaped and structure.absorption in ABSORPTIONS and ABSORPTIONS[structure.absorption].splits:
        return f"ABSORPTION({structure.absorption}) shapes the input itself, and so does DOSE(ORAL)"
    for form in forms:
        if (form.category, form.name) not in (
            ("ABSORPTION", structure.absorption),
            ("ELIMINATION", structure.elimination),
        ):
            continue
        names = form_names(form)
        counts = [int(name[10:]) for name in names if re.fullmatch(r"PERIPHERAL[1-9]\d{0,3}", name)]
        if structure.peripherals < max(counts, default=0):
            return f"{form} needs the compartment PERIPHERAL{max(counts)}"
        if form.category == "ELIMINATION":
            continue
        if structure.lag and "MDT" in names:
            return f"{form} uses MDT itself, so it cannot be combined with LAGTIME(ON)"
        if shaped:
            return f"{form} shapes the input itself, and so does DOSE(ORAL)"
    return None
