"""Prints the tables of docs/search.md on the joint search: against enumeration, and in the paper's space.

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

from benchmarks.shared import DEVELOPMENT, dataset, fall_in_bic, header, reference_option, row, searched
from mflc.compiler.choices import Choices
from mflc.compiler.summary import summary
from mflc.inputs.loading import read_data, read_spec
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


def search_with(loaded, fit):
    """The winner and the number of fits."""
    proposals = []

    def submit(proposal):
        proposals.append(proposal)
        future = Future()
        future.set_result(fit(proposal))
        return future

    return interpret(develop(loaded.space, loaded.study, Progress()), submit, Progress()).winner, len(proposals)


main = click.Group(help=__doc__)


@main.command("enumerate")
@click.argument("name", type=click.Choice(list(SPACES)))
@click.option("--table", type=click.Path(path_type=Path), help="A pickle of the fits. It runs as code: use your own.")
@click.option("--replay", is_flag=True)
@reference_option
@click.option("--seeds", default=10, show_default=True)
def against_enumeration(name, table, replay, reference, seeds):
    """Each optimiser against the best of every model of a small space."""
    text, effort = SPACES[name]

    def loaded(statement=""):
        return read_data(read_spec(f"{text}\n{statement}", dataset(reference, name)))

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

    header("Algorithm", "Seeds that find it:", "Fits: median:", "Most:", "CPU (s) a search:")
    for method in METHODS if seeds else ():
        began = time.process_time()
        runs = [search_with(loaded(f"SEARCH(JOINT, {method}, seed = {seed})"), fit) for seed in range(1, seeds + 1)]
        missed, counts = [winner for winner, _ in runs if winner.proposal.model != ranked[0]], [n for _, n in runs]
        found, cpu = f"{len(runs) - len(missed)} of {len(runs)}", (time.process_time() - began) / len(runs)
        row(method, found, f"{median(counts):.0f}", max(counts), f"{cpu:.1f}")
        for winner in missed:
            click.echo(f"missed: {mixed_bic(winner.estimate):.2f} {summary(winner.proposal.model)}", err=True)


@main.command()
@reference_option
@click.option("--seeds", default=2, show_default=True)
def paper(reference, seeds):
    """Whole commands on warfarin, in the paper's space."""
    header("Algorithm", "Seed:", "Fall in BIC:", "Models:", "Wall (s):", "CPU (s):", "Winner")
    for method, seed in product(METHODS, range(1, seeds + 1)):
        run = searched(f"{DEVELOPMENT}; SEARCH(JOINT, {method}, seed = {seed})", dataset(reference, "warfarin_pk"))
        figures = f"{fall_in_bic(run):.1f}", 1 + len(run.json["candidates"]), f"{run.wall:.1f}", f"{run.cpu:.1f}"
        row(method, seed, *figures, run.json["final"]["description"])


if __name__ == "__main__":
    main()
