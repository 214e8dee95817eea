"""What a dataset's other columns are: covariates, the size, the occasion, or a restatement of outcome or design."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mflc.compiler.catalogue import PK_PARAMETERS
from mflc.compiler.statistics import OCCASION
from mflc.grammar.statements import ROLES
from mflc.runtime.arrays import Floats
from mflc.runtime.data.columns import BLQ_FLAGS
from mflc.runtime.data.study import Study

_WEIGHTS = ("WT", "WGT", "BW", "WEIGHT", "BWT", "BODY_WT", "BODY_WEIGHT", "WTKG")
_OCCASIONS = (OCCASION, "OCCASION", "PERIOD", "VISIT", "VISI")
_MOST_OCCASIONS = 12
_FEWEST_SUBJECTS = 3
_FEWEST_RANKS = 8  # fewer values can fall in one order by chance
_MAX_LEVELS = 12
_MAX_CODES = 6  # whole numbers with no more values than this are categories
# Outcomes, model output and design, by their usual names.
_NO_COVARIATE = re.compile(
    r"(LN|LOG|L|O)?_?(DV|CONC\w*|CP|Y|OBS)|[CEI]?(PRED|W?RES)I?|NPDE?|ETA?\d+|AUC\w*|C(MAX|MIN|TROUGH)|TMAX"
    r"|\w*(DOSE|TIME|AMT)\w*|DOS|TA[FL]?D|TS[FL]D|DAT[E123]|DAY|WEEK|VISIT|PERIOD|CYCLE|SD|TAU"
    r"|DUR\w*|TINF|INF\w*DUR\w*|ADM|ROUTE"
    r"|(U?SUBJ|SUBJECT|PAT|PATIENT)_?(ID)?|ROW|REC|NUM|LINE|C|FLAG|STUDY\w*|ARM|COHORT|SEQ(UENCE)?|OCC\w*|VISI|\w*(BLQ|BQL|LOQ)\w*|[UL]?LOQ|LIMIT"
)
# Often another fit's individual estimates. A covariate could not share a parameter's name in any case.
_PARAMETERS = re.compile(rf"(I|TV)?(CL(MM)?|V[CP]?\d?|QP?\d?|K[AEM]|M[AD]T|BIO)|F|RUV|{PK_PARAMETERS}")
_CODED = re.compile(
    r"(SITE|CENT(ER|RE)|COUNTRY|REGION|RACE|ETHN(IC\w*)?|FORM(ULATION)?|GENO(TYPE)?|PHENO(TYPE)?)(_?ID|N)?"
)


@dataclass(frozen=True)
class Covariates:
    forms: Mapping[str, str]  # each column's usual effect: CAT, POW, or EXP where it is not positive
    left_out: Mapping[str, str]  # with the reason
    rare: Mapping[str, Mapping[float, float]]  # by column: each code of few subjects, and the nearest of many
    weight: str | None


def covariate_columns(study: Study, taken: Collection[str] = ()) -> Covariates:
    """`taken` are the columns that have been given a role."""
    forms, left_out, rare = dict[str, str](), dict[str, str](), dict[str, dict[float, float]]()
    subject, declared = study.design.subject, study.reading.covariates
    taken = {*taken, *study.reading.roles.values()}
    weights = (*(name for name in declared if declared[name] == "weight"), *_WEIGHTS)
    names = [name for name in study.columns if name not in (*ROLES, *taken) and name.isprintable()]
    known = {name: len(np.unique(subject[~np.isnan(study.columns[name])])) for name in names}
    # Of two columns that restate each other, the first stays.
    for name in sorted(names, key=lambda name: (name not in weights, -known[name])):
        column = study.columns[name]
        values = np.unique(column[~np.isnan(column)])
        labelled = name in study.levels or bool(_CODED.fullmatch(name))
        categorical = labelled or len(values) == 2 or (len(values) <= _MAX_CODES and _are_codes(values))
        categorical &= name not in weights
        if name in declared:
            categorical = declared[name] == "categorical" or name in study.levels
        common = _common_levels(study, column) if categorical else values
        grouped = categorical or (name not in weights and len(values) <= min(_MAX_LEVELS, known[name] / 3))
        if declared and name not in declared:
            left_out[name] = "no covariate in the .datainfo"
        elif name not in declared and (name in BLQ_FLAGS or _NO_COVARIATE.fullmatch(name)):
            left_out[name] = "named like an outcome or the design"
        elif _PARAMETERS.fullmatch(name):
            left_out[name] = "named like a parameter"
        elif len(values) < 2:
            left_out[name] = "constant"
        elif 2 * known[name] < len(study.ids):
            left_out[name] = "missing in most subjects"
        elif labelled and len(values) > _MAX_LEVELS:
            left_out[name] = "too many categories"
        elif len(common) < 2:
            left_out[name] = "nearly constant"
        elif name not in declared and (_restates(study, column) or (grouped and _labels_doses(study, column))):
            left_out[name] = "follows the outcome or the design"
        elif twin := next((other for other in forms if _in_step(study.columns[other], column)), None):
            left_out[name] = f"restates {twin}"
        else:
            positive = values[0] > 0 or (name in weights and values[0] == 0)  # a weight of 0 is a fault to report
            forms[name] = "CAT" if categorical else "POW" if positive else "EXP"
            if len(common) < len(values) and name not in study.levels:
                rare[name] = {float(x): float(common[np.abs(common - x).argmin()]) for x in values if x not in common}
    forms, left_out = ({name: found[name] for name in names if name in found} for found in (forms, left_out))
    return Covariates(forms, left_out, rare, next((name for name in weights if forms.get(name) == "POW"), None))


def _common_levels(study: Study, column: Floats) -> Floats:
    """The effect of a level that only one or two subjects have is their etas under another name."""
    subjects = pd.Series(study.design.subject).groupby(column).nunique()
    return np.asarray(subjects.index[subjects >= _FEWEST_SUBJECTS], float)


def occasion_column(study: Study) -> tuple[str | None, dict[str, str]]:
    """The first column with an occasion's name that suits IOV, and why those before it do not."""
    design, left_out = study.design, dict[str, str]()
    for name in (name for name in _OCCASIONS if name in study.columns):
        column = pd.Series(study.columns[name])
        sampled = column[design.scored].groupby(design.subject[design.scored]).nunique()
        if (sampled > 1).sum() < 3:
            left_out[name] = "under three subjects are sampled on several"
        elif sampled.sum() == design.scored.sum():
            left_out[name] = "with one sample on each, IOV would be the residual error"
        elif (most := column.groupby(design.subject).nunique().max()) > _MOST_OCCASIONS:
            left_out[name] = f"a subject has {most}, which makes IOV slow"
        else:
            return name, left_out
    return None, left_out


def _in_step(first: Floats, second: Floats) -> bool:
    """Whether one is a monotone function of the other, as a weight and its logarithm are."""
    pairs = pd.DataFrame({"a": first, "b": second}).dropna().drop_duplicates()
    by_chance = len(pairs) < _FEWEST_RANKS and (np.isnan(first) != np.isnan(second)).any()
    return not by_chance and bool(abs(pairs.corr("spearman")["a"]["b"]) > 0.9999)


def _labels_doses(study: Study, column: Floats) -> bool:
    """Whether the categories are the dose levels under other names."""
    dosed = study.design.dosed
    pairs = pd.DataFrame({"level": column[dosed], "dose": study.records["amount"][dosed]}).dropna().drop_duplicates()
    return 1 < len(pairs) == pairs["level"].nunique() == pairs["dose"].nunique()


def _are_codes(values: Floats) -> bool:
    return bool((values == np.round(values)).all() and (values < 10).all())


def _restates(study: Study, column: Floats) -> bool:
    """Whether a column is the subject's number, the dose, or follows the samples or the clock."""
    design, records = study.design, study.records
    given = pd.Series(np.where(design.dosed, records["amount"], np.nan)).groupby(design.subject).ffill().to_numpy()
    known = ~np.isnan(column + given)
    if known.any() and np.allclose(column[known], given[known]):
        return True
    if any(np.nanstd(column - number) < 1e-9 for number in (study.columns["ID"], design.subject)):
        return True
    # A covariate tells subjects apart. A column that varies mostly within them is an outcome or the design.
    series = pd.Series(column)
    if (series - series.groupby(design.subject).transform("mean")).var() > 0.5 * series.var():
        return True
    samples = pd.DataFrame({"column": column, "dv": records["dv"], "time": records["time"]})[design.scored]
    if (samples.corr("spearman")["column"].drop("column").abs() > 0.98).any():
        return True
    by_subject = samples.groupby(design.subject[design.scored])
    level, outcomes = by_subject["column"].mean(), by_subject["dv"].agg(["max", "min", "mean", "first", "last"])
    ratios = outcomes.div(level.where(level != 0), axis=0)
    return level.nunique() >= _FEWEST_RANKS and bool((ratios.std() < 0.005 * ratios.mean().abs()).any())
