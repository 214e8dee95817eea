"""Prints the tables of docs/search.md on the joint search: against enumeration, and in the paper's space.

    python benchmarks/joint.py --reference FOLDER [--seeds N] enumerate theophylline|warfarin_pk [--table F] [--replay]
    python benchmarks/joint.py --reference FOLDER [--seeds N] paper

`--table` keeps the enumeration's fits in a pickle, which runs as code when it is read: name only a file of your own.
With `--replay` the searches look their fits up in it, which is quick but tests the optimisers alone, without the warm
starts.
"""

import pickle
import time
from concurrent.futures import Future
from itertools import product
from pathlib import Path
from statistics import median

import click
from strategies import measure

from mflc.api.loading import read_data, read_spec
from mflc.compiler.choices import Choices
from mflc.compiler.summary import summary
from mflc.runtime.fitting.estimation import estimate
from mflc.runtime.ranking import mixed_bic, standing
from mflc.runtime.search import Progress, interpret
from mflc.runtime.steps.strategy import develop, start_model

SPACES = {  # the spec, and the effort of each model's fit in the enumeration
    "theophylline": (
        """ABSORPTION([FO, ZO, SEQ-ZO-FO]); LAGTIME([OFF, ON]); TRANSITS([0, 1, 3, 10], DEPOT); PERIPHERALS(0..1)
        IIV?([CL, VC, MAT], EXP); COVARIANCE?(IIV, [CL, VC, MAT]); SEARCH(STRUCTURE, iiv = NO_ADD)
        ERROR([ADD, COMBINED]); COVARIATE?([VC, MAT], WT, POW)""",
        "global",
    ),
    "warfarin_pk": (
        """ABSORPTION([FO, ZO]); LAGTIME([OFF, ON]); TRANSITS([0, 10], DEPOT); PERIPHERALS(0..1)
        IIV?([CL, VC, MAT, MDT, VP1], EXP); COVARIANCE?(IIV, @IIV)
        ERROR(COMBINED); ERROR?(TIME_VARYING); REFERENCE(TAD, 12)""",
        "local",
    ),
}
METHODS = "GA", "PSO"


def variants(choices, base):
    """Every model of one structure, listed without the joint search's genes."""
    for errors in choices.errors(base, [None]):
        for etas in choices.subsets(errors, "IIV", choices.eta_options("IIV", errors)):
            for model in (etas, *choices.block_structures(etas, "IIV")):
                effects = choices.effects(model, optional=True)
                for taken in product((False, True), repeat=len(effects)):
                    yield choices.with_effects(model, (e for e, on in zip(effects, taken, strict=True) if on))


def enumerated(space, study, effort):
    """Each model from its structure's fit. The best 40 at least are also fitted from scattered starts."""
    choices, fits = Choices(space), {}
    for structure in space.structures:
        base = choices.restructured(start_model(choices), structure)
        parent = estimate(base, study)
        fits |= {model: estimate(model, study, [parent], effort) for model in dict.fromkeys(variants(choices, base))}
    for model in sorted(fits, key=lambda model: mixed_bic(fits[model]))[:40] if effort != "global" else ():
        fits[model] = min(fits[model], estimate(model, study, [fits[model]]), key=standing)
    return fits


def searched(loaded, fit):
    """The winner and the number of fits."""
    proposals = []

    def submit(proposal):
        proposals.append(proposal)
        future = Future()
        future.set_result(fit(proposal))
        return future

    return interpret(develop(loaded.space, loaded.study, Progress()), submit, Progress()).winner, len(proposals)


@click.group()
@click.option("--reference", type=click.Path(exists=True, path_type=Path), envvar="MFLC_REFERENCE_DIR", required=True)
@click.option("--seeds", default=10)
@click.pass_context
def main(context, reference, seeds):
    context.obj = reference / "datasets", range(1, seeds + 1)


@main.command("enumerate")
@click.argument("name", type=click.Choice(list(SPACES)))
@click.option("--table", type=click.Path(path_type=Path), help="A pickle of the fits. It runs as code: use your own.")
@click.option("--replay", is_flag=True)
@click.pass_obj
def against_enumeration(given, name, table, replay):
    (folder, seeds), (text, effort) = given, SPACES[name]

    def loaded(statement=""):
        return read_data(read_spec(f"{text}\n{statement}", folder / f"{name}.csv"))

    study = loaded().study
    if table and table.exists():
        fits = pickle.loads(table.read_bytes())
    else:
        began, fits = time.process_time(), enumerated(loaded().space, study, effort)
        print(f"The enumeration took {time.process_time() - began:.0f} s of CPU.")
        if table:
            table.write_bytes(pickle.dumps(fits))
    ranked = sorted(fits, key=lambda model: standing(fits[model]))
    print(f"The best of {len(fits)} models:", *(f"{mixed_bic(fits[m]):.2f} {summary(m)}" for m in ranked[:5]), sep="\n")

    def fit(p):
        return fits[p.model] if replay else estimate(p.model, study, p.parents, p.effort)

    print("\n| Algorithm | Seeds that find it | Fits: median | Most | CPU (s) a search |\n|---|--:|--:|--:|--:|")
    for method in METHODS if seeds else ():
        began = time.process_time()
        runs = [searched(loaded(f"SEARCH(JOINT, {method}, seed = {seed})"), fit) for seed in seeds]
        missed, counts = [winner for winner, _ in runs if winner.proposal.model != ranked[0]], [n for _, n in runs]
        found, cpu = f"{len(runs) - len(missed)} of {len(runs)}", (time.process_time() - began) / len(runs)
        print(f"| {method} | {found} | {median(counts):.0f} | {max(counts)} | {cpu:.1f} |", flush=True)
        for winner in missed:
            click.echo(f"missed: {mixed_bic(winner.estimate):.2f} {summary(winner.proposal.model)}", err=True)


@main.command()
@click.pass_obj
def paper(given):
    folder, seeds = given
    print("| Algorithm | Seed | Fall in BIC | Models | Wall (s) | CPU (s) | Winner |\n|---|--:|--:|--:|--:|--:|---|")
    for method, seed in product(METHODS, seeds):
        result, wall, cpu, _ = measure(folder / "warfarin_pk.csv", f"SEARCH(JOINT, {method}, seed = {seed})")
        fall, final = result["start"]["bic"] - result["final"]["bic"], result["final"]["description"]
        models = 1 + len(result["candidates"])
        print(f"| {method} | {seed} | {fall:.1f} | {models} | {wall:.1f} | {cpu:.1f} | {final} |", flush=True)


if __name__ == "__main__":
    main()
