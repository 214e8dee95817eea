"""Counts the verdicts of `identify` on simulated Michaelis-Menten studies, far below KM and spanning it."""

import statistics
import time

import click
import numpy as np
import pandas as pd
from scipy.special import wrightomega

import mflc

VMAX, KM, VOLUME = 50.0, 10.0, 20.0
TIMES = np.array([0.5, 1, 2, 4, 8, 12, 18, 24])
DOSES = {"far below KM": (0.5, 1.0, 2.0), "spanning KM": (40.0, 200.0, 1000.0)}
BUILT_IN = "ROUTE(IV); ELIMINATION(MM); IIV([CLMM, VC], EXP)"
SPECS = {
    "CLMM, KM": BUILT_IN,
    "VMAX, KM": "ROUTE(IV); ELIMINATION(MM); PARAMETER(VMAX); PARAMETER(CLMM = VMAX / KM); IIV([VMAX, VC], EXP); "
    "INIT(POP_VMAX, 10); INIT(POP_KM, 1)",
}


def study(doses: tuple[float, ...], seed: int, subjects: int = 24, times: np.ndarray = TIMES) -> pd.DataFrame:
    """Boluses, by the closed form C = KM ω(log(C0/KM) + (C0 - Vmax t/V)/KM). Etas have an SD of 0.2, errors of 10%."""
    random, rows = np.random.default_rng(seed), []
    for i in range(subjects):
        dose, (vmax, volume) = doses[i % len(doses)], (VMAX, VOLUME) * np.exp(random.normal(0, 0.2, 2))
        levels = KM * wrightomega(np.log(dose / volume / KM) + (dose - vmax * times) / volume / KM)
        observed = levels * (1 + random.normal(0, 0.1, len(times)))
        rows += [(i + 1, 0.0, dose, np.nan), *((i + 1, t, 0.0, y) for t, y in zip(times, observed, strict=True))]
    return pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "DV"])


@click.command(help=__doc__)
@click.option("--studies", default=20, show_default=True)
def main(studies: int) -> None:
    for design, doses in DOSES.items():
        for name, spec in SPECS.items():
            ratio, both, covered, seconds = 0, 0, 0, []
            for seed in range(1, studies + 1):
                begun = time.process_time()
                found = mflc.identify(spec, study(doses, seed), workers=1)
                seconds.append(time.process_time() - begun)
                rows = found.table.set_index("parameter")
                vmax = "POP_CLMM*POP_KM" if spec == BUILT_IN else "POP_VMAX"
                only = "only Vmax/KM is determined" in found.verdict
                ratio += only
                both += (sure := (rows.loc[[vmax, "POP_KM"], "status"] == "determined").all())
                truth = {vmax: VMAX, "POP_KM": KM} if sure else {}
                truth |= {"POP_CLMM" if spec == BUILT_IN else "POP_VMAX/POP_KM": VMAX / KM} if only else {}
                covered += bool(truth) and all(rows.lower[p] < x < rows.upper[p] for p, x in truth.items())
                if not (only if design == "far below KM" else sure) or found.warnings:
                    click.echo(f"Study {seed}: {found.verdict} {[w.message for w in found.warnings]}", err=True)
            click.echo(
                f"{design}, as {name}: only Vmax/KM in {ratio}, both in {both} of {studies}; the intervals hold the "
                f"truth in {covered}; median {statistics.median(seconds):.1f} CPU seconds"
            )


if __name__ == "__main__":
    main()
