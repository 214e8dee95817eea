"""Prints the table of docs/families.md: searches on studies simulated from metabolite, binding and response models."""

import time

import click
import numpy as np
import pandas as pd

import mflc
from benchmarks.inputs import observed
from benchmarks.shared import header, row, with_values

RESPONSES = (
    "ROUTE(ORAL); DIRECTEFFECT([LINEAR, EMAX, SIGMOID]); EFFECTCOMP([LINEAR, EMAX, SIGMOID]); INDIRECTEFFECT(*, *)"
)
HOURS, DAYS = (0.25, 0.5, 1, 2, 4, 8, 12, 24, 48), (0.05, 0.25, 1, 2, 4, 7, 14, 21, 28, 42)
SMALL = {"CL": 5, "VC": 40, "MAT": 0.8, "CLM": 8, "VM": 15, "FPRE": 0.25, "QPM1": 6, "VPM1": 90, "QP1": 8, "VP1": 70}
SMALL |= {"B": 60, "E_MAX": 2, "EC_50": 1.5, "N": 2, "MET": 5, "SLOPE": 0.3}
LARGE = {"CL": 0.25, "VC": 3.5, "QP1": 0.7, "VP1": 3, "MAT": 2, "R_0": 5, "KINT": 0.8, "KDEG": 0.3}
LARGE |= {"KON": 1, "KOFF": 0.2, "KDC": 0.8, "KM": 0.8}
METABOLITES = "METABOLITE(*); PERIPHERALS(0..1, MET)"
TOTAL = "; PREDICTION(TARGET_TOT, dvid = 2)"
# The true structure, the searched one, and what they share
CASES = {
    "basic": ("METABOLITE(BASIC)", METABOLITES, "ROUTE(ORAL)"),
    "presystemic": ("METABOLITE(PSC); PERIPHERALS(1, MET)", METABOLITES, "ROUTE(ORAL)"),
    "both-peripherals": (
        "METABOLITE(BASIC); PERIPHERALS(1); PERIPHERALS(1, MET)",
        "METABOLITE(BASIC); PERIPHERALS(0..1); PERIPHERALS(0..1, MET)",
        "ROUTE(IV)",
    ),
    **{
        kind: (f"TMDD({kind})", "TMDD(*)", "ROUTE(IV)")
        for kind in ("FULL", "IB", "CR", "CRIB", "QSS", "WAGNER", "MMAPP")
    },
    "FULL-target": ("TMDD(FULL)", "TMDD(*)", "ROUTE(IV)" + TOTAL),
    "QSS-2cpt": ("TMDD(QSS); PERIPHERALS(1)", "TMDD(*); PERIPHERALS(0..1)", "ROUTE(IV)"),
    "QSS-subcutaneous": ("TMDD(QSS)", "TMDD(*)", "ROUTE(ORAL)" + TOTAL),
    "direct": ("DIRECTEFFECT(SIGMOID)", RESPONSES, "ROUTE(ORAL)"),
    "effect": ("EFFECTCOMP(EMAX)", RESPONSES, "ROUTE(ORAL)"),
    "degradation": ("INDIRECTEFFECT(EMAX, DEGRADATION)", RESPONSES, "ROUTE(ORAL)"),
}


def study(text: str, seed: int) -> tuple[str, pd.DataFrame]:
    """24 subjects at four doses. Each typical value is drawn within a factor of two of the table's."""
    model, random, binding = mflc.compile(text).model(), np.random.default_rng(seed), "TMDD" in text
    names = [parameter["name"] for parameter in mflc.show(text).parameters]
    values = {f"POP_{name}": x * 2 ** random.uniform(-1, 1) for name, x in (LARGE if binding else SMALL).items()}
    values |= {name: 0.02 if "SIGMA" in name or "_IIV_" in name else 0.07 for name in names if name[:3] != "POP"}
    truth = with_values(text, {name: values[name] for name in names})
    doses, times = ((10, 40, 150, 600), DAYS) if binding else ((30, 100, 300, 900), HOURS)
    events = [(time, 0, dvid) for time in times for dvid in model.errors]
    rows = [(i + 1, *event) for i in range(24) for event in [(0, doses[i % 4], 1), *events]]
    data = observed(truth, pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "DVID"]), seed)
    return truth, data[~(data["DV"] < 1e-3)]


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--seeds", default=3, show_default=True)
def main(names: tuple[str, ...], seeds: int) -> None:
    header("Truth", "BIC less the refitted truth's, by seed", "CPU (s):")
    for name in names or CASES:
        true, searched, shared = CASES[name]
        gaps, seconds = [], []
        for seed in range(1, seeds + 1):
            truth, data = study(f"{shared}; {true}", seed)
            start = time.process_time()
            final = mflc.run(f"{shared}; {searched}", data, workers=1).final
            seconds.append(time.process_time() - start)
            gaps.append(f"{final.bic - mflc.fit(truth, data).bic:.2f}")
        row(name, ", ".join(gaps), f"{np.median(seconds):.1f}")


if __name__ == "__main__":
    main()
