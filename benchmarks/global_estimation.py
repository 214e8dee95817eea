"""Counts how often a fit from wrong starting values reaches the best known OFV, by default and with search = GLOBAL."""

import statistics
import time
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

import mflc
from benchmarks.peers import CASES
from benchmarks.shared import reference_option


@click.command(help=__doc__)
@reference_option
@click.option("--cases", default="df", show_default=True, help="Letters of benchmarks/peers.py.")
@click.option("--tries", default=20, show_default=True)
@click.option("--first", default=1, show_default=True, help="The first try's seed.")
@click.option("--search", "searches", multiple=True, default=("LOCAL", "GLOBAL"), show_default=True)
def main(reference: Path, cases: str, tries: int, first: int, searches: tuple[str, ...]) -> None:
    for name in cases:
        case = CASES[name]
        data = case.data(reference)
        # Each estimate is multiplied by its own factor from 1/100 to 100. A covariance would not suit such variances.
        best = {p: x for p, x in mflc.fit(case.spec(), data).parameters.items() if p.count("IIV_") < 2}
        for search in searches:
            gaps, seconds = [], []
            for seed in range(first, first + tries):
                random = np.random.default_rng(seed)
                wrong = replace(case, values={p: x * 100 ** random.uniform(-1, 1) for p, x in best.items()})
                options = f"search = {search}" + f", seed = {seed}" * (search == "GLOBAL")
                begun = time.process_time()
                fit = mflc.fit(f"{wrong.spec()}; ESTIMATION(FOCEI, {options})", data, workers=1)
                seconds.append(time.process_time() - begun)
                gaps.append(fit.ofv - case.best)
                click.echo(f"  try {seed}: {gaps[-1]:+.2f} in {seconds[-1]:.1f} s, {fit.status}", err=True)
            click.echo(
                f"Case {name}, {search}: {sum(gap < 0.05 for gap in gaps)} of {tries} within 0.05 of {case.best}; "
                f"median {statistics.median(seconds):.1f} and at most {max(seconds):.1f} CPU seconds"
            )


if __name__ == "__main__":
    main()
