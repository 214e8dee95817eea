"""Prints the table of docs/search.md: each strategy in the space of the paper on automatic model development.

Each run is a whole command in a process of its own. The exit status is 1 if the default falls short of the paper's
best order, or of one of mflc's.
"""

import sys

import click

from benchmarks.shared import DEVELOPMENT, dataset, fall_in_bic, header, reference_option, row, searched

PAPER = {  # the fall in BIC, from its Table 2
    "warfarin_pk": {"SIR": 144, "SRI": 157, "RSI": 136},
    "moxonidine": {"SIR": 342, "SRI": 313, "RSI": 331},
}
STRATEGIES = {
    **{name: f"STRATEGY({name})" for name in ("SIR", "SRI", "RSI")},
    "default": "",
    "SIR-CWRES": "STRATEGY(SIR); SEARCH(ERROR, CWRES)",
}


@click.command(help=__doc__)
@reference_option
@click.option("--strategy", "strategies", type=click.Choice(list(STRATEGIES)), multiple=True)
@click.argument("datasets", type=click.Choice(list(PAPER)), nargs=-1)
def main(reference, strategies, datasets):
    header("Data", "Strategy", "Paper:", "mflc:", "Models:", "Wall (s):", "CPU (s):", "MB:", "Final model")
    short = False
    for name in datasets or PAPER:
        falls = {}
        for strategy in strategies or STRATEGIES:
            run = searched(f"{DEVELOPMENT}; {STRATEGIES[strategy]}", dataset(reference, name))
            falls[strategy], models = fall_in_bic(run), 1 + len({fit["description"] for fit in run.json["candidates"]})
            cells = name, strategy, PAPER[name].get(strategy, ""), f"{falls[strategy]:.1f}", models
            row(*cells, f"{run.wall:.1f}", f"{run.cpu:.1f}", f"{run.megabytes:.0f}", run.json["final"]["description"])
        bar = max(*PAPER[name].values(), *(falls.get(order, 0) for order in PAPER[name]))
        short |= falls.get("default", bar) < bar
    sys.exit(int(short))


if __name__ == "__main__":
    main()
