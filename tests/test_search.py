"""The interpreter and the ranking, with an estimator whose answers are known."""

import json
from concurrent.futures import Future, ThreadPoolExecutor
from math import inf, log

import pytest

import mflc
from mflc.runtime.fitting.result import Estimate
from mflc.runtime.ranking import mixed_bic
from mflc.runtime.search import Progress, Proposal, failed, interpret
from mflc.runtime.steps.strategy import develop


def estimate(model, ofv, converged=True, **changes):
    values = {
        "parameters": {},
        "fixed": frozenset(),
        "random_class": frozenset(),
        "n_subjects": 10,
        "n_observations": 80,
    }
    return Estimate(model, ofv, converged, None if converged else "gave up", **values | changes)


def run(text, estimator, workers=1):
    with ThreadPoolExecutor(workers) as pool:
        routine = develop(mflc.compile(text), None, Progress())
        return interpret(routine, lambda p: pool.submit(estimator, p.model, p.parents), Progress())


def test_mixed_bic():
    parameters = dict.fromkeys("ABCD", 1.0)
    found = estimate(None, 100, parameters=parameters, fixed={"A"}, random_class={"A", "B"}, jacobian=7)
    assert mixed_bic(found) == pytest.approx(107 + log(10) + 2 * log(80))


def test_mixed_bic_is_pharmpys(reference):
    for case in json.loads((reference / "pharmpy" / "criteria.json").read_text())["cases"]:
        found = estimate(
            None,
            case["minus2ll"],
            parameters=dict.fromkeys(case["random_class"] + case["fixed_class"] + case["held_fixed"], 1.0),
            fixed=frozenset(case["held_fixed"]),
            random_class=frozenset(case["random_class"]),
            n_subjects=case["subjects"],
            n_observations=case["observations"],
        )
        assert mixed_bic(found) == pytest.approx(case["bic_mixed"], abs=1e-8)


@pytest.mark.parametrize(
    ("outcomes", "winner"),
    [
        ([(5, True), (6, True), (7, True)], 0),
        ([(5, True), (5, True), (5, True)], 0),
        ([(inf, False), (6, True), (1, False)], 1),
        ([(inf, False), (6, False), (1, False)], 2),
    ],
)
def test_winner(outcomes, winner):
    outcome = run("ROUTE(IV);PERIPHERALS(0..2)", lambda m, _: estimate(m, *outcomes[m.structure.peripherals]))
    assert len(outcome.trials) == 3
    assert outcome.winner is outcome.trials[winner]


@pytest.mark.parametrize("workers", [1, 4])
def test_replicates_are_one_fit_from_every_usable_parent(workers):
    calls = []

    def estimator(model, parents):
        calls.append(len(parents))
        return estimate(model, inf if model.structure.lag and model.structure.peripherals else 1)

    outcome = run("ABSORPTION([FO,ZO]);LAGTIME(*);PERIPHERALS(0..1)", estimator, workers)
    assert calls == [0, 1, 1, 1, 2, 2, 2, 2]
    assert [t.proposal.replicates for t in outcome.trials] == [1, 1, 1, 1, 2, 2, 2, 3]


def test_routines_that_ask_for_the_same_fit_share_it():
    model, asked = mflc.compile("ROUTE(IV)").model(), []

    def submit(proposal):
        asked.append(proposal.effort)
        (future := Future()).set_result(failed(model, ValueError(), 1, 1))
        return future

    def branch(step, effort):
        return (yield [Proposal(model, step, 1, (), effort)])[0]

    def both():
        return (yield [branch("IIV", "screen"), branch("ERROR", "screen"), branch("IIV", "local")])

    trials = interpret(both(), submit, Progress())
    assert (asked, [trial.step for trial in trials]) == (["screen", "local"], ["IIV", "ERROR", "IIV"])
