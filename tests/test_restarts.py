"""Fits end at the best known optimum, whatever the start, and their texts give the same OFV again."""

import pytest

import mflc

SPACE = "ABSORPTION([FO, ZO, SEQ-ZO-FO]); LAGTIME([OFF, ON]); TRANSITS([0, 1, 3, 10], DEPOT); PERIPHERALS(0..1)"
HARD = "ROUTE(ORAL); TRANSITS(3); PERIPHERALS(1)"


@pytest.fixture
def warfarin(reference):
    return reference / "datasets/warfarin_pk.csv"


def test_the_papers_search_on_warfarin(warfarin):
    run = mflc.run(SPACE + "; SEARCH(STRUCTURE, REDUCED_STEPWISE, iiv = NO_ADD)", warfarin)
    assert [sum(fit.layer == layer for fit in run.candidates) for layer in (1, 2, 3)] == [7, 14, 3]
    assert run.start.ofv == pytest.approx(352.93, abs=0.01)
    ofvs = {fit.model.structure: fit.ofv for fit in run.ranking}
    assert ofvs[mflc.compile(HARD).model().structure] == pytest.approx(287.81, abs=0.01)
    for structure, ofv in ofvs.items():  # a peripheral or a lag can vanish, so it cannot make a fit worse
        simpler = [s for s in ofvs if (s.absorption, s.transits) == (structure.absorption, structure.transits)]
        assert all(
            ofv <= ofvs[s] + 0.02 for s in simpler if s.peripherals <= structure.peripherals and s.lag <= structure.lag
        )
    for fit in run.ranking:
        assert mflc.fit(fit.mfl, warfarin, evaluate=True).ofv == pytest.approx(fit.ofv, abs=0.01)


@pytest.mark.parametrize(
    "values",
    [
        "",
        "INIT(POP_QP1, 5); INIT(POP_VP1, 0.01)",
        "INIT(POP_CL, 13); INIT(POP_VC, 0.08); INIT(POP_MAT, 0.001)",
        "INIT(POP_CL, 0.001); INIT(POP_VC, 800); INIT(POP_MDT, 50)",
    ],
)
def test_restarts_undo_a_poor_start(warfarin, values):
    fit = mflc.fit(f"{HARD}; {values}", warfarin)
    assert fit.converged
    assert fit.ofv == pytest.approx(287.81, abs=0.01)


def test_a_model_with_corners_ends_at_one_optimum_from_any_start(reference):
    data = reference / "datasets/moxonidine_first_dose.csv"
    spec = "ROUTE(ORAL); ABSORPTION(ZO); LAGTIME(ON); IIV([CL, VC, MAT, MDT], EXP); COVARIANCE(IIV, [CL, VC])"
    fits = [mflc.fit(f"{spec}; INIT(POP_MAT, {a}); INIT(POP_MDT, {b})", data) for a, b in ((0.4, 0.6), (0.14, 0.1))]
    assert fits[0].ofv == pytest.approx(fits[1].ofv, abs=0.1)
    assert mflc.fit(fits[0].mfl, data, evaluate=True).ofv == pytest.approx(fits[0].ofv, abs=0.01)


def test_absorption_is_the_faster_process_unless_the_spec_says_otherwise(warfarin):
    usual = mflc.fit("ROUTE(ORAL); IIV(NONE)", warfarin).parameters
    assert usual["POP_MAT"] < usual["POP_VC"] / usual["POP_CL"]
    swapped = mflc.fit(
        "ROUTE(ORAL); IIV(NONE); INIT(POP_MAT, 60); INIT(POP_CL, 0.13); INIT(POP_VC, 0.2)", warfarin
    ).parameters
    assert swapped["POP_MAT"] == pytest.approx(usual["POP_VC"] / usual["POP_CL"], rel=0.01)


def test_slow_absorption_that_a_known_volume_calls_for_is_found_and_pointed_out(warfarin):
    spec = "ROUTE(ORAL); IIV(NONE); FIX(POP_VC, 0.2)"
    found, told = mflc.fit(spec, warfarin), mflc.fit(f"{spec}; INIT(POP_MAT, 60)", warfarin)
    assert found.ofv == pytest.approx(told.ofv, abs=0.01)
    assert ([warning.code for warning in found.warnings], told.warnings) == (["flip-flop"], ())


def test_a_model_that_cannot_reach_a_sample_has_not_converged(warfarin):
    fit = mflc.fit("ROUTE(ORAL); LAGTIME(ON); FIX(POP_MDT, 30); FIX(SIGMA_PROP, 0.04)", warfarin)
    assert not fit.converged
    assert "warfarin_pk.csv:" in fit.failure
