"""Each step's candidates and rules, with an estimator whose answers are known."""

import inspect
import json
import re
from dataclasses import replace
from math import log
from pathlib import Path
from pkgutil import resolve_name
from random import Random

import pytest

import mflc
from mflc.compiler import options
from mflc.compiler.choices import Choices
from mflc.compiler.options import ALGORITHMS
from mflc.compiler.summary import block_text, summary
from mflc.editor.assistance import complete
from mflc.grammar.sources import Source
from mflc.runtime.steps import iiv
from mflc.runtime.steps.iiv import number_step

ALL_IIV = "IIV?(@PK,EXP);COVARIANCE?(IIV,@IIV);"
ERRORS = "ERROR([PROP,COMBINED,POWER]);ERROR?([IIV,TIME_VARYING]);"
LEVELS = ("POP_CLRACE_2", "POP_CLRACE_3", "POP_CLRACE_4")


def search(text, ofv, workers=1):
    def estimator(model, parents):
        names = [*mflc.population_parameters(model), *(LEVELS if "RACE" in columns(model) else ())]
        values = {n: 0.01 if n.count("IIV_") + n.count("IOV_") == 2 else 0.5 for n in names}
        return mflc.Estimates(ofv(model), values, 50, 400)

    return mflc.search(text, estimator, workers=workers)


def columns(model):
    return {effect.covariate for effect in model.covariates}


def fitted(run, step=None):
    return [fit.model for fit in run.ranking if step in (None, fit.step)]


def distance_from(blocks):
    """Each eta or covariance that is lacking costs 30."""

    def ofv(model):
        etas, pairs = {eta.parameter for eta in model.iiv.etas}, set(model.iiv.covariances)
        wanted = {(a, b) for block in blocks for a in block for b in block if a < b}
        return 30.0 * (len(set().union(*blocks) - etas) + len(wanted - pairs))

    return ofv


def test_candidates_are_pharmpys_and_all_partitions(reference):
    for case in json.loads((reference / "pharmpy" / "iiv.json").read_text())["cases"]:
        blocks = [block.strip("[]") for block in case["base"].split("+")]
        structure = (
            "ROUTE(ORAL);" + "LAGTIME(ON);" * ("MDT" in case["base"]) + "PERIPHERALS(1);" * ("QP1" in case["base"])
        )
        stated = f"IIV([{','.join(blocks)}],EXP);" + "".join(f"COVARIANCE(IIV,[{b}]);" for b in blocks if "," in b)
        base, choices = (
            mflc.compile(structure + stated).model(),
            Choices(mflc.compile(structure + case["search_space"])),
        )
        if case["step"] == "number":
            models = number_step(choices, base, choices.eta_options("IIV", base), fullblock=case["as_fullblock"])
            assert sorted(block_text(model.iiv) for model in models) == sorted(case["candidates"])
        else:
            found = [block_text(model.iiv) for model in choices.block_structures(base, "IIV")]
            assert len(set(found)) == len(found) == case["n_all_partitions_minus_base"]
            assert set(case.get("intended", case["candidates"])) <= set(found)


@pytest.mark.parametrize("algorithm", ["STEPWISE", "TOP_DOWN", "BOTTOM_UP", "TOP_DOWN, fullblock = ON"])
def test_iiv_search_reaches_two_blocks(algorithm):
    text = f"LAGTIME(ON);PERIPHERALS(1);{ALL_IIV}SEARCH(IIV, {algorithm})"
    run = search(text, distance_from([{"CL", "VC"}, {"MAT", "MDT"}, {"QP1"}]))
    assert block_text(run.final.model.iiv) == "[CL,VC]+[MAT,MDT]+[QP1]"


def test_many_etas_are_searched_stepwise():
    text = f"TRANSITS(N);PERIPHERALS(3);{ALL_IIV}SEARCH(IIV, TOP_DOWN)"
    blocks = [{"CL", "VC", "QP1"}, {"MAT"}, {"MDT"}, {"VP1", "VP2"}]
    run = search(text, distance_from(blocks))
    assert block_text(run.final.model.iiv) == "[CL,QP1,VC]+[MAT]+[MDT]+[VP1,VP2]"
    assert len(run.ranking) < 300  # of 2^11 subsets and 877 partitions


def test_only_what_is_open_is_searched():
    run = search("ROUTE(ORAL);IIV?(MAT,[EXP,ADD]);EXCLUDE(IIV(MAT,ADD),ERROR(PROP))", lambda model: 0.0)
    assert sorted(block_text(model.iiv) for model in fitted(run)) == ["[CL,VC]", "[CL,VC]+[MAT]"]
    run = search(f"ROUTE(ORAL);IIV(CL,EXP);{ALL_IIV}", lambda model: 0.0)
    assert block_text(run.final.model.iiv) == "[CL]"


@pytest.mark.parametrize("named", [False, True])
def test_the_error_joins_a_block_only_if_named(named):
    text = f"ROUTE(ORAL);PERIPHERALS(0..1);{ALL_IIV}ERROR?(IIV);STRATEGY(RSI);" + "COVARIANCE?(IIV,[CL,RUV])" * named
    run = search(text, lambda model: -50.0 * model.error.iiv - 20 * len(model.iiv.covariances))
    assert run.final.model.error.iiv
    assert any("RUV" in pair for model in fitted(run) for pair in model.iiv.covariances) == named


@pytest.mark.parametrize("algorithm", ["STEPWISE", "EXHAUSTIVE"])
@pytest.mark.parametrize(
    ("block", "expected"),
    [
        ("EXPLICIT", "[CL,MAT]+[VC]"),
        ("DISJOINT", "[CL]+[MAT]+[VC]"),
        ("JOINT", "[CL,MAT,VC]"),
        ("SAME_AS_IIV", "[CL,VC]+[MAT]"),
    ],
)
def test_iov_in_two_steps(algorithm, block, expected):
    text = f"ROUTE(ORAL);IOV?(@IIV,EXP);SEARCH(IOV,{algorithm},block={block});"
    keep = distance_from([{"CL", "VC"}])
    run = search(text + "COVARIANCE(IOV,[CL,MAT])" * (block == "EXPLICIT"), lambda m: keep(m) - 40 * len(m.iov.etas))
    assert (block_text(run.final.model.iiv), block_text(run.final.model.iov)) == ("[CL,VC]", expected)
    assert algorithm == "STEPWISE" or len(run.ranking) == 1 + 7 + 7


@pytest.mark.parametrize(("drop", "enters"), [(5.0, False), (7.7, False), (7.9, True)])
def test_four_levels_are_tested_on_three_degrees_of_freedom(drop, enters):
    text = "ROUTE(IV);COVARIATE?(CL,RACE,CAT);SEARCH(COVARIATE,SCM_FORWARD,p_forward=0.05)"
    run = search(text, lambda model: -drop * len(model.covariates))
    assert bool(run.final.model.covariates) == enters
    assert "3 df" in run.decisions[1].reason


@pytest.mark.parametrize("adaptive", ["ON", "OFF"])
def test_scm_goes_forward_then_backward(adaptive):
    """C shows only beside A. B passes 0.05 and fails 0.01."""

    def ofv(model):
        has = columns(model)
        return -(40.0 * ("A" in has) + 5 * ("B" in has) + 20 * (has >= {"A", "C"}) + ("D" in has))

    run = search(f"ROUTE(IV);COVARIATE?(CL,[A,B,C,D],EXP);SEARCH(COVARIATE,SCM,adaptive={adaptive})", ofv)
    assert columns(run.final.model) == {"A", "C"}
    order = [sorted(columns(d.fit.model)) for d in run.decisions if d.action.startswith("chose")]
    assert order == [["A"], ["A", "B" if adaptive == "ON" else "C"], ["A", "B", "C"], ["A", "C"]]


@pytest.mark.parametrize(("drop", "count"), [(9.0, 0), (9.4, 2)])
def test_a_covariate_enters_on_two_correlated_parameters_at_once(drop, count):
    run = search("ROUTE(IV);COVARIATE?([CL,VC],WT,POW)", lambda model: -drop * (len(model.covariates) == 2))
    assert len(run.final.model.covariates) == count


def test_a_revisit_gives_a_covariate_no_second_chance():
    def ofv(model):  # the effect of A brings a peripheral compartment, beside which B would pass
        has, two = columns(model), model.structure.peripherals
        return -(30.0 * ("A" in has) + 40 * ("A" in has) * two + 15 * ("B" in has) * two)

    run = search("ROUTE(IV);PERIPHERALS(0..1);COVARIATE?(CL,[A,B],EXP)", ofv)
    assert (run.final.model.structure.peripherals, columns(run.final.model)) == (1, {"A"})


@pytest.mark.parametrize(
    ("options", "peripherals"),
    [
        ("criterion=OFV", 2),
        ("criterion=AIC", 1),
        ("criterion=BIC", 0),
        ("criterion=OFV,cutoff=11", 0),
        ("criterion=LRT", 1),
        ("criterion=LRT,cutoff=0.01", 0),
        ('criterion=OFV,strictness="rse < 0.5"', 2),
    ],
)
def test_criteria(options, peripherals):
    run = search(
        f"ROUTE(IV);PERIPHERALS(0..2);SEARCH(STRUCTURE,{options})", lambda m: (0.0, -8, -10)[m.structure.peripherals]
    )
    assert run.final.model.structure.peripherals == peripherals
    assert ("strictness" in options) == any(warning.code == "strictness" for warning in run.warnings)


def test_mbic_charges_for_the_size_of_the_space():
    def winner(gain):
        text = "ROUTE(IV);PERIPHERALS(0..2);SEARCH(STRUCTURE,criterion=MBIC,e_p=1)"
        return search(text, lambda model: -gain * bool(model.structure.peripherals)).final.model.structure.peripherals

    price = 2 * log(400) + 2 * log(2)
    assert (winner(price - 0.1), winner(price + 0.1)) == (0, 1)


@pytest.mark.parametrize("seed", range(4))
def test_the_default_is_no_worse_than_a_fixed_order_on_a_rugged_surface(seed):
    def ofv(model):
        return Random(f"{seed}{summary(replace(model, settings=()))}").gauss(0, 12) - 4 * len(model.iiv.etas)

    text = f"LAGTIME(*);PERIPHERALS(0..1);{ALL_IIV}{ERRORS}"
    own = search(text, ofv)
    assert own.final.bic <= min(search(f"{text}STRATEGY({name})", ofv).final.bic for name in ("SIR", "SRI", "RSI"))
    assert search(text, ofv, workers=3).to_dict() == own.to_dict()


@pytest.mark.parametrize("strategy", ["", "STRATEGY(SIR)", "STRATEGY(RSI)"])
@pytest.mark.parametrize("barred", [0, 1])
def test_a_structure_that_only_the_start_models_error_excludes_is_searched(strategy, barred):
    text = f"ROUTE(IV);PERIPHERALS(0..1);ERROR([PROP,COMBINED]);EXCLUDE(PERIPHERALS({barred}),ERROR(PROP));{strategy}"
    run = search(text, lambda model: 50.0 * (model.structure.peripherals != barred))
    assert (run.final.model.structure.peripherals, run.final.model.error.form) == (barred, "COMBINED")
    assert (barred, "PROP") not in {(m.structure.peripherals, m.error.form) for m in fitted(run)}
    assert len(mflc.compile(text)) == 2
    assert len(mflc.compile(text.replace("ERROR(PROP)", "ERROR([PROP,COMBINED])"))) == 1


def test_a_list_of_steps_runs_in_its_order_and_warns_of_the_rest():
    run = search(f"ROUTE(IV);PERIPHERALS(0..1);{ALL_IIV}{ERRORS}STRATEGY([ERROR,IIV,ERROR])", lambda model: 0.0)
    assert [d.step for d in run.decisions] == ["START", "ERROR", "IIV", "ERROR"]
    assert ["STRUCTURE open" in warning.message for warning in run.warnings] == [True]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("SEARCH(IIV,SCM)", "TOP_DOWN"),
        ("SEARCH(IIV,p_forward=0.1)", "no option"),
        ("SEARCH(COVARIATE,p_forward=5)", "probability"),
        ("SEARCH(ALL,criterion=LRT,cutoff=3.84)", "probability"),
        ('SEARCH(ALL,strictness="rse <")', "<text>:1"),
        ("SEARCH(ALL,criterion=BIC_IIV)", "only the IIV step"),
        ("SEARCH(COVARIATE,cutoff=10)", "p_forward"),
        ('SEARCH(IIV,e_p="150%")', "<text>:1"),
        ("SEARCH(IIV,cutoff=1);SEARCH(IIV,cutoff=2)", "otherwise"),
    ],
)
def test_faulty_options(text, words):
    report = mflc.check(text)
    assert not report.ok
    assert words in "".join(map(str, report.diagnostics))


def test_another_algorithms_option_is_named():
    (warning,) = mflc.check(f"ROUTE(IV);{ALL_IIV}SEARCH(IIV, fullblock = ON)").diagnostics
    assert (warning.code, warning.hint) == ("unused", "it is for TOP_DOWN and BOTTOM_UP")


def test_each_algorithm_has_a_generator_that_takes_its_options():
    for algorithm in (algorithm for offered in ALGORITHMS.values() for algorithm in offered.values()):
        keywords = list(inspect.signature(resolve_name(algorithm.routine)).parameters)[1:]
        assert keywords == [option.lower() for option in algorithm.options]


def test_the_manuals_entry_adds_an_algorithm(monkeypatch):
    text = "ROUTE(IV);PERIPHERALS(1);IIV?(@PK,EXP);SEARCH(IIV, GREEDY%s)"
    assert not mflc.check(text % "").ok
    page = (Path(__file__).parents[1] / "docs/extending.md").read_text("utf-8").partition("## A search algorithm")[2]
    generator, entry = re.findall(r"(?s)```python\n(.*?)```", page)[:2]
    exec(generator, names := dict(vars(iiv)))
    monkeypatch.setattr(iiv, "greedy", names["greedy"], raising=False)
    monkeypatch.setitem(ALGORITHMS["IIV"], *eval(f"{{{entry}}}", vars(options)).popitem())

    assert not mflc.check(text % ", rounds = 0").ok
    offered = {suggestion.text: suggestion.detail for suggestion in complete(Source("SEARCH(IIV, "), 12)}
    assert (offered["GREEDY"], "ROUNDS = " in offered) == ("Adds or removes the best eta.", True)
    ofv = distance_from([["CL"], ["VC"], ["QP1"], ["VP1"]])
    assert [len(search(text % more, ofv).final.model.iiv.etas) for more in (", rounds = 1", "")] == [3, 4]
