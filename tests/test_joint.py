"""The joint search: its genes against independent enumeration, and its rules with an estimator of known answers."""

import csv
import json
from itertools import product
from pathlib import Path
from random import Random

import pytest
from command_line import command

import mflc
from mflc.compiler.choices import Choices
from mflc.compiler.genome import Genome
from mflc.compiler.summary import features_of, summary
from mflc.compiler.writer import write
from mflc.runtime.steps.strategy import start_model

THEOPHYLLINE = Path(__file__).parents[1] / "examples" / "theophylline.csv"
WIDE = """ABSORPTION([FO,ZO]);LAGTIME([OFF,ON]);PERIPHERALS(0..1);IIV?(@PK,EXP);COVARIANCE?(IIV,@IIV)
ERROR([PROP,COMBINED]);ERROR?(IIV);COVARIATE?([CL,VC],[WT,AGE],[POW,LIN]);"""
TRUTH = """ABSORPTION(ZO);LAGTIME(ON);PERIPHERALS(1);IIV([CL,MDT,VP1],EXP);COVARIANCE(IIV,[CL,VP1])
ERROR(COMBINED);COVARIATE(VC,WT,LIN)"""


def search(text, workers=1, fails=lambda model: False):
    """Each feature of TRUTH that a model lacks costs 20. Returns the run, and each call's model and parents."""
    wanted, calls = set(features_of(mflc.compile(TRUTH).model())), []

    def estimator(model, parents):
        calls.append((model, parents))
        if fails(model):
            raise RuntimeError("no fit")
        values = {n: 0.01 if n.count("IIV_") + n.count("IOV_") == 2 else 0.5 for n in mflc.population_parameters(model)}
        return mflc.Estimates(20.0 * len(wanted - set(features_of(model))), values, 50, 60)

    return mflc.search(text, estimator, workers=workers), calls


def genome_of(text):
    choices = Choices(mflc.compile(text))
    start = start_model(choices)
    return Genome(choices, start, dict.fromkeys(start.errors, (2.0, 8.0)))


@pytest.mark.parametrize(
    ("text", "count"),
    [
        # Subsets of n etas with their partitions number Bell(n + 1).
        ("LAGTIME([OFF,ON]);IIV?(@PK,EXP);COVARIANCE?(IIV,@IIV)", 15 + 52),
        ("ROUTE(IV);ERROR([PROP,ADD]);ERROR?([IIV,TIME_VARYING]);ALLOMETRY?(WT,70)", 2 * 2 * 3 * 2),
        ("ROUTE(IV);IIV(CL,EXP);IIV?(VC,[EXP,ADD]);COVARIATE?(@IIV,WT,[POW,LIN])", 3 + 2 * 9),
        ("ROUTE(IV);IOV?([CL,VC],EXP);COVARIANCE?(IOV,[CL,VC]);COVARIATE(CL,WT,POW)", 5),
        ("ROUTE(IV);PERIPHERALS(0..1);ERROR([PROP,ADD]);EXCLUDE(PERIPHERALS(1),ERROR(ADD))", 3),
        (
            "ROUTE(IV);PERIPHERALS(0..1);DIRECTEFFECT([LINEAR,EMAX]);EXCLUDE(PERIPHERALS(1),DIRECTEFFECT(EMAX))",
            2 * 3 - 1,
        ),
    ],
)
def test_the_genes_spell_every_model_and_no_other(text, count):
    genome = genome_of(text)
    models = {genome.model(dict(zip(genome.genes, row, strict=True))) for row in product(*genome.genes.values())}
    assert len(models) == len(set(map(summary, models))) == count
    assert all(genome.model(genome.alleles(model)) == model for model in models)


def test_random_genes_give_models_that_their_own_text_gives_back():
    genome, random = genome_of(WIDE + "ELIMINATION([FO,MM]);IOV?(@IIV,EXP);INIT(POP_QP1,2)"), Random(1)
    for _ in range(40):
        model = genome.model({gene: random.choice(alleles) for gene, alleles in genome.genes.items()})
        assert mflc.compile(write(model)).model() == model


@pytest.mark.parametrize("method", ["GA", "PSO"])
def test_it_finds_the_truth_and_fits_no_model_twice(method):
    run, calls = search(f"{WIDE}SEARCH(JOINT,{method},population=10,generations=3)")
    assert run.final.description == summary(mflc.compile(TRUTH).model())
    assert len(calls) == len({model for model, _ in calls}) == len(run.ranking) < 600
    assert {fit.step for fit in run.candidates} == {"JOINT"}
    seen = {calls[0][0].structure}
    for model, parents in calls[1:]:
        assert {parent.model.structure == model.structure for parent in parents} == {model.structure in seen}
        seen.add(model.structure)


def test_the_seed_decides_and_the_workers_do_not():
    def models(seed, workers):
        text = f"LAGTIME([OFF,ON]);IIV?(@PK,EXP);COVARIANCE?(IIV,@IIV);SEARCH(JOINT,PSO,generations=2,seed={seed})"
        return [fit.description for fit in search(text, workers)[0].candidates]

    assert models(1, 1) == models(1, 3) != models(2, 1)


def test_forced_statements_and_exclusions_hold_and_failures_are_passed_over():
    rules = (
        "IIV(VC,EXP);COVARIATE(CL,AGE,POW);EXCLUDE(ABSORPTION(ZO),ERROR(COMBINED));EXCLUDE(IIV(MDT,EXP),IIV(CL,EXP))"
    )
    text = f"{WIDE}{rules};SEARCH(JOINT,population=10,generations=3)"
    run, calls = search(text, fails=lambda model: model.error.iiv)
    for model, parents in calls:
        etas = {eta.parameter for eta in model.iiv.etas}
        assert "VC" in etas and not {"MDT", "CL"} <= etas and "AGE on CL (POW)" in summary(model)
        assert (model.structure.absorption, model.error.form) != ("ZO", "COMBINED")
        assert all(parent.converged for parent in parents)
    assert any(fit.status == "failed" for fit in run.ranking) and all(fit.converged for fit in run.front)


def test_it_is_a_step_of_a_strategy():
    run, calls = search("LAGTIME([OFF,ON]);ERROR([PROP,COMBINED]);IIV?(@PK,EXP);STRATEGY([STRUCTURE,JOINT])")
    assert list(dict.fromkeys(d.step for d in run.decisions)) == ["START", "STRUCTURE", "JOINT"] and not run.warnings
    assert run.final.model.error.form == "COMBINED" and len(calls) == len({model for model, _ in calls})


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("SEARCH(JOINT, GENETIC)", "unknown-option", "GENETIC"),
        ("SEARCH(JOINT, GA, population = 2)", "bad-argument", "5 to 1000"),
        ("SEARCH(JOINT, GA, size = 30)", "unknown-option", "size"),
        ("SEARCH(JOINT, GA); STRATEGY(SIR)", "unused", "does not list JOINT"),
        (
            "SEARCH(JOINT, GA); COVARIATE?(CL, WT, POW); SEARCH(COVARIATE, p_forward = 0.01)",
            "unused",
            "takes the place",
        ),
    ],
)
def test_faults_are_named(text, code, words):
    (found,) = mflc.check(f"ROUTE(IV); PERIPHERALS(0..1); {text}").diagnostics
    assert found.code == code and words.lower() in found.message.lower()


def test_the_front_is_in_the_terminal_the_folder_and_the_result(tmp_path):
    text = "ABSORPTION([FO,ZO]);IIV?(@PK,EXP);ERROR([ADD,COMBINED]);SEARCH(JOINT,GA,population=6,generations=2)"
    shown = command("run", "-e", text, "--data", str(THEOPHYLLINE), "--out", str(tmp_path / "run"))
    assert "The best fit for its size" in shown.stdout
    run = mflc.load(tmp_path / "run")
    fits = [fit for fit in run.ranking if fit.converged]
    unbeaten = [
        fit
        for fit in fits
        if not any(
            o.ofv < fit.ofv + 0.01 * (o.n_estimated < fit.n_estimated) and o.n_estimated <= fit.n_estimated
            for o in fits
        )
    ]
    assert list(run.front) == sorted(unbeaten, key=lambda fit: fit.n_estimated) and len(unbeaten) > 2
    names = [fit.description for fit in run.front]
    assert [fit["description"] for fit in json.loads((tmp_path / "run/result.json").read_text())["front"]] == names
    with (tmp_path / "run/candidates.csv").open(encoding="utf-8-sig") as file:
        assert {row["description"] for row in csv.DictReader(file) if row["on_front"].lower() == "true"} == set(names)
    journal = (tmp_path / "run/fits.jsonl").read_text()
    assert len(journal.splitlines()) <= len(run.ranking) + 1  # the winner's restarts
    # Cut short, it resumes to the same result.
    (tmp_path / "run/fits.jsonl").write_text("".join(journal.splitlines(keepends=True)[:9]))
    again = mflc.run(text, THEOPHYLLINE, out=tmp_path / "run", report=False, workers=1)
    assert [(fit.description, fit.ofv) for fit in again.ranking] == [(fit.description, fit.ofv) for fit in run.ranking]


def test_models_beside_a_forced_covariance_have_descriptions_of_their_own():
    run, _ = search("ROUTE(ORAL);IIV([CL,VC,MAT],EXP);COVARIANCE(IIV,[CL,VC]);COVARIANCE?(IIV,@IIV);SEARCH(JOINT)")
    assert run.table.description.is_unique
    assert any("[CL,MAT,VC without MAT-VC]" in text for text in run.table.description)
