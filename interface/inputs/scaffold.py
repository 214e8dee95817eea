"""A first spec for a dataset. It states what the data make plain, and leaves the rest to the user in comments."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from mflc.compiler.writer import label
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import MflError
from mflc.grammar.formula import Formula, Name, Number, Text, apply
from mflc.grammar.tree import positional
from mflc.inputs.loading import read_spec
from mflc.runtime.automatic import covariate_columns, occasion_column
from mflc.runtime.data.dataset import read_study
from mflc.runtime.data.study import Delivery, Study

_NEEDS_ADDITIVE = "# Some samples precede any drug or are not positive, which needs an additive part."
_UNITS = '# UNITS(TIME = "h", AMT = "mg", DV = "ng/mL")  # state yours, and volumes come out in litres'


def scaffold(data: Path, written_as: str, route: str | None, roles: Mapping[str, str]) -> str:
    """`written_as` is the dataset's path from where the spec will be."""
    study, reading = _study(data, roles)
    route, reason = (route.upper(), "") if route else route_of(study)
    if censoring := _censoring(study):
        reading += censoring
        study = _read(data, reading)
    parts = (
        [f"# {study.n_subjects} subjects and {study.n_observations} samples. Search with: mflc run THIS_FILE"],
        [f"DATA({Text(written_as)})", *reading, f"ROUTE({route})" + f"  # {reason}" * bool(reason)],
        [_UNITS] * (not study.reading.units),
        list(_structure(study, route)),
        list(_error(study, "LOG_DV" in map(str.upper, roles))),
        list(_covariates(study, set(map(str.upper, roles.values())))),
    )
    return "\n\n".join("\n".join(lines) for lines in parts if lines) + "\n"


def default_spec(data: Path | pd.DataFrame, route: str | None) -> str:
    """The whole default search. It has no DATA statement."""
    study, reading = _study(data, {}, asked="write a spec with COLUMN(LOG_DV = DV) if they are; mflc init helps")
    route, reason = (route.upper(), "") if route else route_of(study)
    design, records = study.design, study.records
    early = design.scored & (records["time"] <= 0)
    if early.any() and design.undosed[early].all() and not records["dv"][early].any():
        reading += ["# Samples of 0 before any drug say nothing of the model.", "FILTER(EVID != 0 OR TIME > 0)"]
    reading += _censoring(study)
    study = _read(data, reading)
    additive = _needs_additive(study)
    parts = (
        [f"ROUTE({route})" + f"  # {reason}" * bool(reason), *reading],
        list(_structure(study, route, always_rich=True))[1:],
        ["IIV(CL, EXP)", "IIV?(@PK, EXP)", "COVARIANCE?(IIV, @IIV)"],
        [
            *[_NEEDS_ADDITIVE] * additive,
            f"ERROR([{'COMBINED, ADD' if additive else 'PROP, COMBINED, ADD, POWER'}])",
            "ERROR?([IIV, TIME_VARYING])",
        ],
        list(_occasions(study, route)),
        list(_searched_covariates(study)),
    )
    return "\n\n".join("\n".join(lines) for lines in parts if lines) + "\n"


def _study(data: Path | pd.DataFrame, roles: Mapping[str, str], asked: str | None = None) -> tuple[Study, list[str]]:
    """The drug's records, and the statements that select them."""
    if isinstance(data, Path) and data.is_fifo():
        refuse(
            "data-file", f"{data} is a pipe, but writing a spec reads the data several times", None, "save them first"
        )
    reading = [f"COLUMN({role.upper()} = {label(column.strip().upper())})" for role, column in roles.items()]
    study = _read(data, reading)
    if selection := _selection(study):
        reading += selection
        study = _read(data, reading)
    values = study.records["dv"][study.records["scored"]]
    if (values < 0).mean() > 0.1 and not {"DV", "LOG_DV"} & set(map(str.upper, roles)):
        hint = asked or "pass --column LOG_DV=DV if they are, and --column DV=DV if they are not"
        refuse(
            "data-sign", f"{(values < 0).mean():.0%} of the samples are negative, as logarithms would be", None, hint
        )
    return study, reading


def _read(data: Path | pd.DataFrame, statements: list[str]) -> Study:
    checked = read_spec("\n".join(statements))
    checked.warnings()
    try:
        return read_study(data, checked.space.shared.data)
    except MflError as error:  # there is no spec yet to put the statement in
        as_option = r"COLUMN\((\w+) = ([^)]*)\)", r"--column \1=\2"
        raise MflError(replace(d, hint=d.hint and re.sub(*as_option, d.hint)) for d in error.diagnostics) from None


def _selection(study: Study) -> list[str]:
    """A model has one output. By convention the drug has the lowest DVID, or the CMT that is sampled most."""
    for name in (name for name in ("DVID", "CMT") if name in study.columns):
        codes, labels = study.columns[name][study.records["scored"]], study.levels.get(name)
        kinds, counts = np.unique(codes[codes >= (0 if labels or name == "DVID" else 1)], return_counts=True)
        if len(kinds) > 1:
            drug = kinds[counts.argmax() if labels or name == "CMT" else 0]
            value = Text(labels[int(drug)]) if labels else Number(drug)
            remark = f"# The samples have {len(kinds)} values of {name}. Check that this one is the drug."
            return [remark, f"FILTER(EVID != 0 OR {name} == {value})"]
    return []


def route_of(study: Study) -> tuple[str, str]:
    design, records = study.design, study.records
    doses = records[design.dosed]
    infused, targets = np.isin(doses["delivery"], (Delivery.INFUSION, Delivery.CONSTANT_INFUSION)), set(doses["cmt"])
    if targets == {1, 2} and not infused[doses["cmt"] == 1].any():
        if "ADMID" in study.columns or infused[doses["cmt"] == 2].all():
            return "IVORAL", "doses of kind 1 are oral, and those of kind 2 intravenous"
    elif len(targets) == 1 and infused.all():
        return "IV", "every dose is an infusion"
    elif len(targets) == 1 and (doses["delivery"] == Delivery.BOLUS).all() and _rises(study):
        return "ORAL", "concentrations rise after a dose"
    hint = "pass --route ORAL, --route IV or --route IVORAL"
    refuse("no-route", "the data do not show how the drug was given", None, hint)


def _rises(study: Study) -> bool:
    """After an IV bolus the concentration can only fall. Compares the first two samples after each dose."""
    design, records = study.design, study.records
    rows = np.flatnonzero(design.scored & (design.time_after_dose > 0))
    given = np.round(records["time"] - design.time_after_dose, 6)[rows]
    same = (np.diff(given) == 0) & (np.diff(design.period[rows]) == 0)
    pairs = np.flatnonzero(same & ~np.concatenate(([False], same[:-1])))
    if not len(pairs):
        return False
    times = design.time_after_dose[rows[pairs]]
    rises = np.diff(records["dv"][rows])[pairs] > 0
    earliest = rises[times <= np.quantile(times, 0.25)]  # later pairs may miss the peak
    return any(r.mean() > 0.5 + 1 / np.sqrt(len(r)) for r in (rises, earliest))  # two standard errors beyond chance


def _structure(study: Study, route: str, *, always_rich: bool = False) -> Iterator[str]:
    records, design = study.records, study.design
    oral = design.dosed & (route != "IV") & ((records["cmt"] <= 1) | (route == "ORAL"))
    rich = always_rich or study.n_observations >= 4 * study.n_subjects
    yield "# Each list is searched. `mflc expand` shows the candidates."
    if route != "IV":
        timed = (records["delivery"][oral] != Delivery.BOLUS).any()
        yield "ABSORPTION(FO)  # the data time the input" if timed else "ABSORPTION([FO, ZO, SEQ-ZO-FO])"
        yield "LAGTIME([OFF, ON])"
        yield "# " * (not rich) + "TRANSITS([0, 1, 3, 10], DEPOT)"
    yield f"PERIPHERALS(0..{1 + (rich and route != 'ORAL')})"
    yield "# ELIMINATION([FO, MM, MIX-FO-MM])  # if the doses span a wide range"
    for kind, option in ((Delivery.MODELLED_DURATION, "duration"), (Delivery.MODELLED_RATE, "rate")):
        for number, (entry, rows) in enumerate((("ORAL", oral), ("IV", design.dosed & ~oral)), 1):
            if (asking := rows & (records["delivery"] == kind)).any():
                name, time = f"{option[0].upper()}{number}", design.peak_time
                start = time if option == "duration" else np.median(records["amount"][asking]) / time
                yield from ("", f"# RATE asks the model for the {option} of these doses.", f"PARAMETER({name})")
                yield from (f"INIT(POP_{name}, {start:.3g})", f"DOSE({entry}, {option} = {name})")


def _has_blq(study: Study) -> bool:
    return any(warning.code == "data-blq" and "(M1)" in warning.message for warning in study.warnings)


def _censoring(study: Study) -> list[str]:
    known = "LLOQ" in study.columns and _has_blq(study)
    return ["BLQ(M3)  # dropping the samples below the limit would bias the fit"] * known


def _needs_additive(study: Study) -> bool:
    design, records = study.design, study.records
    return bool((design.scored & ~records["censored"] & (design.undosed | (records["dv"] <= 0))).any())


def _error(study: Study, logarithms: bool) -> Iterator[str]:
    if logarithms:
        yield "ERROR(LTBS)"
    elif _needs_additive(study):
        yield from (_NEEDS_ADDITIVE, "ERROR(COMBINED)")
    else:
        yield "ERROR(PROP)  # or ADD, COMBINED, POWER, LTBS"
    if _has_blq(study):
        yield "# BLQ(M3, limit)  # scores the samples below the limit, which are otherwise dropped"


def _covariates(study: Study, taken: set[str]) -> Iterator[str]:
    found = covariate_columns(study, taken)
    if found.forms:
        yield "# Columns that may be covariates. Remove a # to force that effect; COVARIATE?(...) tests it."
    for name, form in found.forms.items():
        yield (
            f"# ALLOMETRY({name}, 70)  # if in kg"
            if name == found.weight
            else f"# COVARIATE(CL, {label(name)}, {form})"
        )


def _occasions(study: Study, route: str) -> Iterator[str]:
    name, left_out = occasion_column(study)
    yield from (f"# {column} is not taken as the occasion: {why}." for column, why in left_out.items())
    if not name:
        yield "# No column is taken as the occasion, so IOV is not tried."
        return
    yield f"# The occasion is {name}."
    yield from [f"COLUMN(OCC = {name})"] * (name != "OCC")
    yield "IOV?([CL, VC], EXP)"
    yield from ["IOV?(@ABSORPTION, EXP)"] * (route != "IV")
    yield "COVARIANCE?(IOV, @PK)"


def _searched_covariates(study: Study) -> Iterator[str]:
    found = covariate_columns(study)
    yield f"# Taken as covariates: {', '.join(found.forms) or 'no column'}."
    for reason in dict.fromkeys(found.left_out.values()):
        yield f"# Not taken ({reason}): {', '.join(name for name, why in found.left_out.items() if why == reason)}."
    for name, codes in found.rare.items():
        if name.isidentifier():
            column = Name(name)
            pooled: Formula = column
            for code, nearest in codes.items():
                pooled = apply("IF", apply("==", column, code), nearest, pooled)
            yield f"DERIVE({name} = {pooled})  # too few subjects have these levels"
    if found.weight:
        if (zero := study.columns[found.weight] == 0).any():
            message, place = f"{found.weight} is 0, which no body weight is", study.span(int(zero.argmax()))
            refuse("covariate-sign", message, place, "write . for a missing value")
        typical = study.median(found.weight)
        yield f"ALLOMETRY?({found.weight}, {positional(70 if 50 <= typical <= 100 else float(f'{typical:.2g}'))})"
    for form in ("POW", "EXP", "CAT"):
        if names := [label(name) for name in found.forms if found.forms[name] == form]:
            yield f"COVARIATE?(@IIV, [{', '.join(names)}], {form})"
    if found.forms:
        yield "# Every column is tried, whether plausible or not, so the tests are strict."
        yield "SEARCH(COVARIATE, SCM, adaptive = ON, p_forward = 0.01, p_backward = 0.001)"
