"""SAMBA: covariates are chosen by regression on draws of the etas, and only the whole choice is fitted."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import log

import numpy as np
import pandas as pd

from mflc.compiler.choices import forms_at
from mflc.compiler.covariates import CATEGORICAL
from mflc.compiler.model import CovariateEffect
from mflc.compiler.statistics import eta_name
from mflc.runtime.arrays import Floats
from mflc.runtime.data.study import Study
from mflc.runtime.evaluation.residuals import conditional_draws
from mflc.runtime.search import Routine
from mflc.runtime.steps import covariates
from mflc.runtime.steps.visit import Visit

_DRAWS, _MOST_EFFECTS = 10, 3


def search(visit: Visit) -> Routine[None]:
    varying = forms_at(visit.incumbent, "IIV")
    offered = yield from covariates.offer(visit)
    yield from _by_regression(visit, [effect for effect in offered if effect.parameter in varying])
    # Without an eta there is nothing to regress.
    yield from covariates.forward(visit, [e for e in offered if e.parameter not in varying], adaptive=False)
    yield from covariates.backward(visit)


def _by_regression(visit: Visit, effects: Sequence[CovariateEffect]) -> Routine[None]:
    study = visit.path.study
    assert study
    design = study.design
    observed = np.unique(design.subject[design.scored])
    while effects:
        model = visit.incumbent
        draws, chosen = conditional_draws(visit.path[model], study, _DRAWS, visit.layer), list[CovariateEffect]()
        for parameter in dict.fromkeys(effect.parameter for effect in effects):
            if (etas := draws.get(eta_name("IIV", parameter))) is not None:
                regressors = {e: _regressors(e, study)[observed] for e in effects if e.parameter == parameter}
                chosen += _regress(etas[:, observed], regressors, partial(_is_allowed, visit, chosen))
        if not chosen:
            visit.adopt(model, f"regression on {_DRAWS} draws of each eta suggests none of {len(effects)} effects")
            return
        larger = visit.choices.with_effects(model, (*model.covariates, *chosen))
        if (
            yield from visit.compare([larger], "models, without and with what regression on the etas suggests")
        ) == model:
            return
        effects = [
            e for e in effects if not any((e.parameter, e.covariate) == (c.parameter, c.covariate) for c in chosen)
        ]


def _is_allowed(visit: Visit, chosen: Sequence[CovariateEffect], more: Sequence[CovariateEffect]) -> bool:
    model = visit.incumbent
    return not visit.choices.space.excludes(replace(model, covariates=(*model.covariates, *chosen, *more)))


def _regressors(effect: CovariateEffect, study: Study) -> Floats:
    """By subject, a column for each coefficient. A missing value counts as the average."""
    design = study.design
    x = study.columns.get(effect.covariate, design.time_after_dose)
    if effect.form in CATEGORICAL:
        terms = np.where(np.isnan(x)[:, None], np.nan, x[:, None] == np.unique(x[~np.isnan(x)])[1:])
    elif effect.form == "PIECE_LIN":
        terms = np.column_stack([np.minimum(x, np.nanmedian(x)), np.maximum(x, np.nanmedian(x))])
    else:
        terms = (np.log(np.where(x > 0, x, np.nan)) if effect.form == "POW" else x)[:, None]
    means = pd.DataFrame(terms).groupby(design.subject).mean()
    return (means - means.mean()).fillna(0.0).to_numpy()


def _regress(
    etas: Floats, regressors: dict[CovariateEffect, Floats], allowed: Callable[[list[CovariateEffect]], bool]
) -> list[CovariateEffect]:
    """Forward selection by -2 log L / draws + coefficients log(subjects)."""
    subjects, means = etas.shape[1], etas.mean(axis=0)
    within = float(etas.var(axis=0).mean())

    def score(effects: Sequence[CovariateEffect]) -> float:
        x = np.column_stack([np.ones(subjects), *(regressors[effect] for effect in effects)])
        between = float(np.mean((means - x @ np.linalg.lstsq(x, means)[0]) ** 2))
        return float(subjects * log(max(between + within, 1e-300)) + x.shape[1] * log(subjects))

    chosen: list[CovariateEffect] = []
    while len(chosen) < _MOST_EFFECTS:
        larger = ([*chosen, e] for e in regressors if all(e.covariate != other.covariate for other in chosen))
        if (best := min([chosen, *filter(allowed, larger)], key=score)) is chosen:
            break
        chosen = best
    return chosen
