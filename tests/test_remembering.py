"""What fits keep of a study or a formula must not change a result, outlive the study, or travel to another process."""

import gc
import pickle
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from simulation import model_and_study

from mflc.grammar.formula import Name
from mflc.runtime.data.study import per_study
from mflc.runtime.fitting.estimation import estimate

DATA = Path(__file__).parents[1] / "examples/theophylline.csv"
OPTIONS = (
    "COVARIATE(CL, WT, POW)",
    "COVARIATE(CL, WT, POW); REFERENCE(WT, 50)",
    "COVARIATE(CL, WT, POW); FIX(POP_CLWT, 0.75); ERROR(LTBS)",
    "ERROR(ADD); ERROR(AUTOCORRELATED)",
)


def test_a_fit_is_the_same_after_others_on_its_study_and_does_not_keep_that_alive():
    models = [model_and_study(f"ROUTE(ORAL); {option}", DATA)[0] for option in OPTIONS]
    table = pd.read_csv(DATA, na_values=".")
    study = model_and_study("ROUTE(ORAL)", table[(table.TIME > 0) | (table.AMT > 0)])[1]
    for model in models:
        shared, alone = estimate(model, study), estimate(model, replace(study))
        assert (shared.ofv, shared.parameters, shared.warnings) == (alone.ofv, alone.parameters, alone.warnings)
    alive = weakref.ref(study)
    del study
    gc.collect()
    assert alive() is None


def test_a_study_keeps_a_bounded_number_of_results():
    study, make = model_and_study("ROUTE(ORAL)", DATA)[1], per_study(lambda study, k: np.full(1, k))
    assert make(study, 0) is make(study, 0)
    made = [weakref.ref(make(study, k)) for k in range(1000)]
    assert 0 < sum(result() is not None for result in made) <= 256


def test_a_pickled_formula_leaves_its_hash_behind_since_another_process_hashes_names_otherwise():
    formula = Name("CL") * Name("WT")
    before = pickle.dumps(formula)
    assert formula in {formula} and formula.names() == ("CL", "WT")
    assert pickle.dumps(formula) == before


@pytest.mark.parametrize("seed", range(5))
def test_a_columns_median_is_that_of_the_subjects_medians(seed):
    study, random = model_and_study("ROUTE(ORAL)", DATA)[1], np.random.default_rng(seed)
    column = np.where(random.random(len(study.records)) < 0.2 * seed, np.nan, random.normal(size=len(study.records)))
    expected = pd.Series(column).groupby(study.design.subject).median().median()
    assert replace(study, columns={"X": column}).median("X") == expected
