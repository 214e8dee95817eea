"""Arguments of the wrong kind, over the whole API."""

import inspect
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mflc

EXAMPLES = Path(__file__).parents[1] / "examples"
VALUED, DATA = EXAMPLES / "warfarin_design.mfl", EXAMPLES / "theophylline.csv"
# check reports a fault and does not raise it.
FUNCTIONS = [f for name in mflc.__all__ if name != "check" and inspect.isfunction(f := getattr(mflc, name))]
SOUND = {"spec": "ROUTE(ORAL)", "source": "ROUTE(ORAL)", "to": "nonmem", "estimator": print, "data": DATA}
SOUND |= {"path": VALUED, "folder": EXAMPLES, "model": mflc.compile("ROUTE(IV)").model()}
# Anything names a column, an ID or a candidate, and is refused if there is no such one.
NAMES = {"stratify", "ids", "optimise", "strategy", "candidate"}


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_each_argument_refuses_a_stray_object(function):
    parameters = inspect.signature(function).parameters
    given = {name: SOUND[name] for name in parameters if name in SOUND}
    for name in parameters.keys() - NAMES:
        with pytest.raises(mflc.MflError, match="must be"):
            function(**given | {name: object()})


def test_a_number_an_array_and_a_range_stand_for_a_list():
    def samples(times):
        return mflc.simulate(VALUED, dose=70, subjects=2.0, times=times, seed=None).table

    for times in (24, np.float32(24), np.array(24), np.array([24]), range(24, 25), pd.Series([24.0]), iter([24])):
        pd.testing.assert_frame_equal(samples(times), samples([24]))


@pytest.mark.parametrize(
    "options",
    [{"times": "24"}, {"steady_state": "no"}, {"seed": 1.5}, {"subjects": True}, {"covariates": {"WT": [70]}}],
    ids=str,
)
def test_nothing_is_read_as_what_it_is_not(options):
    with pytest.raises(mflc.MflError, match=f"{min(options)} must be"):
        mflc.simulate(VALUED, **{"dose": 70, "interval": 24, "times": 24} | options)


def test_a_fits_methods_check_theirs():
    fit = mflc.fit(VALUED, DATA, evaluate=True)
    assert set(fit.vpc(percentiles=50, replicates=50).table["percentile"]) == {50}
    with pytest.raises(mflc.MflError, match="level must be a number"):
        fit.parameter_table(level="95%")
