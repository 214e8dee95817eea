"""Prints the table of docs/validation.md: mflc's OFV less NONMEM's, at its estimates and refitted from its start."""

import json
from pathlib import Path

import click

import mflc
from benchmarks.shared import header, reference_option, row
from tests import nonmem_cases


@click.command(help=__doc__)
@reference_option
def main(reference: Path) -> None:
    header("Case", "Method", "NONMEM's OFV:", "At its estimates:", "Refitted:")
    for name in nonmem_cases.TEXTS:
        case = json.loads((reference / "nonmem" / f"{name}.json").read_text("utf-8"))
        data, method = reference / case["dataset"], case["method"]
        evaluated = mflc.fit(nonmem_cases.spec(case, "final"), data, evaluate=True).ofv - case["ofv"]
        refitted = ""
        if method["estimated"]:
            refitted = f"{mflc.fit(nonmem_cases.spec(case, 'initial'), data).ofv - case['ofv']:+z.3f}"
        label = ("Laplace" if method["laplace"] else "FOCE") + "-I" * method["interaction"]
        row(name, label, f"{case['ofv']:.3f}", f"{evaluated:+z.3f}", refitted)


if __name__ == "__main__":
    main()
