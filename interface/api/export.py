"""One candidate in other forms. Each function takes a spec or a Model, and loads CasADi or pandas only if it must."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, TypeAlias

from mflc.compiler.candidates import describe
from mflc.compiler.export import pharmpy
from mflc.compiler.export.equations import Equations
from mflc.compiler.export.outline import outline_of
from mflc.compiler.model import Model, Structure
from mflc.compiler.space import Space
from mflc.folders.files import store
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic, in_order, suggest
from mflc.grammar.statements import RESPONSES
from mflc.inputs.arguments import checking
from mflc.inputs.defaults import TARGETS
from mflc.inputs.loading import Data, Spec, dataset_of, read_data, read_spec
from mflc.results.descriptions import Description, Written
from mflc.results.tables import to_csv

if TYPE_CHECKING:
    from mflc.compiler.export.functions import Functions
    from mflc.runtime.data.study import Study

Candidate: TypeAlias = int | str | Structure | None  # a number in `mflc expand`, or a structure; None is the base
Folder: TypeAlias = str | os.PathLike[str] | None

ALL = "all"
MAX_COMPILED = 2000
KEY = "names.csv"


@dataclass(frozen=True)
class _Chosen:
    model: Model
    choice: str | None = None
    warnings: tuple[Diagnostic, ...] = ()
    study: Study | None = None


def equations(spec: Spec | Model, *, route: str | None = None, candidate: Candidate = None) -> Equations:
    """The ODEs, their sensitivities, the inputs, the individual parameters and the error, in SymPy."""
    return show(spec, route=route, candidate=candidate).equations


@checking
def functions(spec: Spec | Model, *, route: str | None = None, candidate: Candidate = None) -> Functions:
    """The same as CasADi functions, with the order of each vector."""
    model = _choose(spec, route, candidate).model
    from mflc.compiler.export.functions import functions_of

    return functions_of(outline_of(model))


@checking
def show(spec: Spec | Model, *, route: str | None = None, candidate: Candidate = None) -> Description:
    """One model's diagram, equations and parameters. Needs no data."""
    chosen = _choose(spec, route, candidate)
    return Description(Equations(outline_of(chosen.model)), chosen.choice, chosen.warnings)


@checking
def compile_code(
    spec: Spec | Model, *, out: Folder = None, route: str | None = None, candidate: Candidate = None
) -> Written:
    """Standalone C and serialised CasADi functions. With `candidate="all"`, those of every candidate."""
    if str(candidate).lower() == ALL and not isinstance(spec, Model):
        space, warnings, _ = _load(spec, route)
        if len(space) > MAX_COMPILED:
            refuse("too-large", f"{len(space):,} candidates are past the limit of {MAX_COMPILED:,} to compile", None)
        models = {f"model{k}": space.model(structure) for k, structure in enumerate(_numbered(space))}
        choice: str | None = f"All {len(models)} candidates, numbered as in mflc expand." + _open(space)
    else:
        chosen = _choose(spec, route, candidate)
        models, choice, warnings = {"model": chosen.model}, chosen.choice, chosen.warnings
    from mflc.compiler.export.c_code import code_files

    files = {file: text for name, model in models.items() for file, text in code_files(model, name).items()}
    return Written(MappingProxyType(files), store(files, out), choice, warnings)


@checking
def export(
    spec: Spec | Model,
    to: str,
    data: Data | None = None,
    *,
    out: Folder = None,
    route: str | None = None,
    candidate: Candidate = None,
) -> Written:
    """The model, and its dataset if it has one, for one of TARGETS. Pharmpy gets a spec's whole space by default."""
    if (to := to.lower()) not in TARGETS:
        refuse("bad-argument", f"there is no export to {to}", None, suggest(to, TARGETS, ", ".join(TARGETS)))
    if to == "pharmpy":
        if candidate is None and not isinstance(spec, Model):
            space, warnings, _ = _load(spec, route)
            (files, more), choice = pharmpy.space_files(space), None
        else:
            chosen = _choose(spec, route, candidate)
            (files, more), choice, warnings = pharmpy.model_files(chosen.model), chosen.choice, chosen.warnings
    else:
        chosen = _choose(spec, route, candidate, data, need_dv=to != "mrgsolve")
        from mflc.runtime.export.translation import translate

        result = translate(chosen.model, chosen.study, to)
        files = result.files | ({KEY: to_csv([("name", "code", "meaning"), *result.key])} if result.key else {})
        choice, warnings, more = chosen.choice, chosen.warnings, result.warnings
    return Written(MappingProxyType(files), store(files, out), choice, in_order((*warnings, *more)))


def _load(
    spec: Spec, route: str | None, data: Data | None = None, need_dv: bool | None = None
) -> tuple[Space, tuple[Diagnostic, ...], Study | None]:
    """The data are read only if `need_dv` is given. What cannot be fitted may still be written."""
    checked = read_spec(spec, data, route=route)
    checked = checked if need_dv is None else read_data(checked, need_dv=need_dv, required=False)
    return checked.space, tuple(d for d in checked.warnings() if d.code != "unsupported"), checked.study


def _choose(
    spec: Spec | Model, route: str | None, candidate: Candidate, data: Data | None = None, need_dv: bool | None = None
) -> _Chosen:
    if isinstance(spec, Model):
        if route is not None or candidate is not None:
            refuse("bad-argument", "a Model takes neither a route nor a candidate", None)
        if data is None:
            return _Chosen(spec)
        from mflc.runtime.data.dataset import read_study

        study = read_study(dataset_of(data), spec.data, need_dv=bool(need_dv))
        return _Chosen(spec, None, study.warnings, study)
    space, warnings, read = _load(spec, route, data, need_dv)
    number = 0 if candidate is None else _number(space, candidate)
    structure = _numbered(space)[number] if number else space.structures[0]
    which = f"Candidate {number}" if number else "The base (candidate 0)"
    choice = f"{which} of {len(space)} models: {describe(structure)}." * (len(space) > 1) + _open(space)
    return _Chosen(space.model(structure), choice.strip() or None, warnings, read)


def _open(space: Space) -> str:
    steps = ", ".join(space.open_steps)
    return f" The spec leaves {steps} open, and this is the model from which that search starts." * bool(steps)


def _numbered(space: Space) -> list[Structure]:
    return [space.plan.base, *(candidate.structure for candidate in space.plan)]


def _category(atom: str) -> str:
    keyword = atom.partition("(")[0]
    return "RESPONSE" if keyword in RESPONSES else keyword + "MET" * atom.endswith(",MET)")


def _number(space: Space, candidate: int | str | Structure) -> int:
    """A structure may leave out the categories in which it is like the base."""
    structures, text = _numbered(space), re.sub(r"\s", "", str(candidate)).upper()
    if re.fullmatch(r"[0-9]{1,9}", text) and int(text) < len(structures):
        return int(text)
    stated = re.sub(r"(TRANSITS\(\w+)\)", r"\1,DEPOT)", text).split(";")
    wanted = {_category(atom): atom for atom in (*str(structures[0]).split(";"), *stated) if atom}
    for number, structure in enumerate(structures):
        if text and set(wanted.values()) == set(str(structure).split(";")):
            return number
    hint = f"give a number from 0 to {len(structures) - 1} in mflc expand, or a structure such as 'PERIPHERALS(1)'"
    refuse("no-candidate", f"the spec has no candidate {candidate}", None, hint)
