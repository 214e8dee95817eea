"""A study in the few figures by which a modeller sees whether it was read as meant."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from mflc.compiler.model import DataRules
from mflc.grammar.diagnostic import MflError
from mflc.inputs.scaffold import route_of
from mflc.results.findings import Covariate, DataSummary, Rows
from mflc.runtime.arrays import Floats
from mflc.runtime.automatic import covariate_columns
from mflc.runtime.data.study import Delivery, Study
from mflc.runtime.data.table import spell

RULES = {
    "next": "between two rows, the later row's value holds (NONMEM's rule)",
    "previous": "between two rows, the earlier row's value holds (Monolix's and nlmixr2's rule)",
}
_KINDS = {
    Delivery.BOLUS: "bolus",
    Delivery.INFUSION: "infusion",
    Delivery.MODELLED_RATE: "modelled rate",
    Delivery.MODELLED_DURATION: "modelled duration",
    Delivery.CONSTANT_INFUSION: "constant infusion",
}


def overview(study: Study, rules: DataRules, route: str | None, used: Collection[str] = ()) -> DataSummary:
    """`used` are the columns that the spec names."""
    design, reading = study.design, study.reading
    doses, samples = study.records[design.dosed], study.records[design.scored]
    kinds = {name: doses["delivery"] == kind for kind, name in _KINDS.items()}
    kinds |= {"with ADDL": doses["repeats"] > 0, "with SS": doses["steady"] > 0, "after a reset": doses["reset"]}
    unscored, hidden = (study.columns["EVID"] == 0) & ~design.scored, study.columns["MDV"] == 1
    hidden &= ~np.isnan(study.columns["DV"])
    reasons = {"MDV is 1": unscored & hidden, "DV is missing": unscored & ~hidden}
    found = covariate_columns(study, set(reading.roles.values()))
    rule = "previous" if rules.sorted else "next"
    changing = [name for name in reading.changing if name in used or name not in found.left_out]
    route, reason = (route, "as the spec or --route has it") if route else _route(study)
    return DataSummary(
        source=study.source,
        n_rows=len(pd.unique(study.lines)),
        n_subjects=study.n_subjects,
        n_unobserved=len(study.ids) - study.n_subjects,
        n_doses=int((doses["repeats"] + 1).sum()),
        dose_records={name: int(rows.sum()) for name, rows in kinds.items() if rows.any()},
        amounts=_extent(doses["amount"]),
        n_observations=study.n_observations,
        n_censored=int(samples["censored"].sum()),
        dv=_extent(samples["dv"]),
        time=_extent(samples["time"]),
        dropped=tuple(Rows(why, tuple(lines.tolist())) for why, lines in reading.dropped.items()),
        unscored=tuple(Rows(why, tuple(study.lines[rows].tolist())) for why, rows in reasons.items() if rows.any()),
        route=route,
        route_reason=reason,
        roles=dict(reading.roles),
        covariates=tuple(_covariate(study, name, form == "CAT") for name, form in found.forms.items()),
        covariate_rule=rule,
        other_columns=dict(found.left_out),
        notes=(
            *_outputs(study),
            *reading.notes,
            *[f"{', '.join(changing)}: {RULES[rule]}"] * bool(changing),
        ),
    )


def _outputs(study: Study) -> list[str]:
    """The samples of each DVID, if there are several."""
    scored = study.records["scored"]
    groups = pd.Series(study.records["dv"][scored]).groupby(study.columns.get("DVID", scored)[scored])
    return [
        f"DVID {study.label('DVID', code)}: {len(dv):,} of the observations, DV {dv.min():g} to {dv.max():g}"
        for code, dv in groups
        if groups.ngroups > 1
    ]


def _route(study: Study) -> tuple[str | None, str]:
    try:
        return route_of(study)
    except MflError as error:
        return None, error.diagnostics[0].message


def _extent(values: Floats) -> tuple[float, float]:
    return (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)


def _covariate(study: Study, name: str, categorical: bool) -> Covariate:
    column = pd.Series(study.columns[name])
    subjects = column.groupby(study.design.subject)
    changes, gaps = bool((subjects.max() > subjects.min()).any()), int((subjects.count() == 0).sum())
    if categorical:
        levels = study.levels.get(name) or tuple(map(spell, sorted(column.dropna().unique().tolist())))
        return Covariate(name, levels, None, None, None, changes, gaps)
    return Covariate(name, None, float(column.min()), study.median(name), float(column.max()), changes, gaps)
