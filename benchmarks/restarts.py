"""Compares each fit of the default structural search with the best of many fits from random starting values."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import click
import numpy as np

import mflc
from benchmarks.shared import STRUCTURES, dataset, reference_option
from mflc.compiler.model import Setting
from mflc.runtime.data.dataset import read_study
from mflc.runtime.fitting.estimation import at_stated_values, estimate


def from_random_start(model, study, centre, seed):
    """One descent, with each subject's best mode. The start is up to 7 times off, and CL and VC up to 3 times."""
    generator = np.random.default_rng(seed)
    reach = {name: 1 if name in ("POP_CL", "POP_VC") else 2 if name.startswith("POP_") else 1.5 for name in centre}
    values = {name: value * np.exp(generator.uniform(-1, 1) * reach[name]) for name, value in centre.items()}
    settings = tuple(Setting(name, 0.0 if name.count("IIV") == 2 else float(v)) for name, v in values.items())
    return estimate(replace(model, settings=settings), study, effort="local").ofv


@click.command(help=__doc__)
@click.argument("names", nargs=-1, metavar="[DATASET]...")
@reference_option
@click.option("--starts", default=50, show_default=True)
@click.option("--iiv", default="ABSORPTION_DELAY", show_default=True)
def main(names, reference, starts, iiv):
    spec = f"{STRUCTURES}; SEARCH(STRUCTURE, REDUCED_STEPWISE, iiv = {iiv})"
    space = mflc.compile(spec)
    for name in names or ("warfarin_pk", "moxonidine"):
        path = dataset(reference, name)
        click.echo(f"\n{name}, iiv = {iiv}: OFV, its excess over the best random start, and the starts that reach that")
        for fit in mflc.run(spec, path).ranking:
            model = space.model(fit.model.structure)
            study = read_study(path, model.data)
            task = partial(from_random_start, model, study, at_stated_values(model, study)[1])
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                ofvs = np.array(list(pool.map(task, range(starts))))
            hits = np.count_nonzero(ofvs < ofvs.min() + 0.1)
            click.echo(f"{fit.ofv:10.2f} {fit.ofv - ofvs.min():+6.2f} {hits:3}  {model.structure}")


if __name__ == "__main__":
    main()
