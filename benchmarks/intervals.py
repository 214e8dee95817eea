"""How often 95% intervals cover the truth, and how NPDE are distributed, in studies simulated from a known model."""

import click
import numpy as np
import pandas as pd
from scipy import stats

import mflc
from benchmarks.shared import with_values

MODEL = "ROUTE(ORAL); ERROR(COMBINED); COVARIATE(CL, WT, POW); REFERENCE(WT, 70)"
TRUTH = {"POP_CL": 4, "POP_VC": 40, "POP_MAT": 1, "POP_CLWT": 0.75, "IIV_CL": 0.09, "IIV_VC": 0.06, "IIV_MAT": 0.12}
TRUTH |= {"IIV_CL_IIV_VC": 0.03, "SIGMA_PROP": 0.01, "SIGMA_ADD": 0.0004}
SUBJECTS, TIMES = 100, (0.25, 0.5, 1, 2, 3, 4, 6, 8, 12, 24, 36, 48)


@click.command(help=__doc__)
@click.option("--studies", "count", default=500, show_default=True)
def main(count: int) -> None:
    weights = np.random.default_rng(0).lognormal(np.log(70), 0.25, SUBJECTS)
    events = [(0, 100), *((time, 0) for time in TIMES)]
    rows = [(i, *event, weight) for i, weight in enumerate(weights, 1) for event in events]
    design = pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "WT"])
    truth = with_values(MODEL, TRUTH)
    studies = mflc.simulate(truth, design, replicates=count, seed=1).table["DV"].to_numpy().reshape(count, -1)
    covered, npde, values = {"sandwich": [], "hessian": []}, [], pd.Series(TRUTH)
    for k, observed in enumerate(studies):
        design.loc[design["AMT"] == 0, "DV"] = observed
        fit = mflc.fit(MODEL, design)  # from the data's own starting values
        for method, hits in covered.items():  # a fit without intervals counts as a miss
            table = fit.parameter_table(method).set_index("parameter").loc[values.index]
            hits.append((table["lower"] <= values) & (values <= table["upper"]))
        if k < 100:
            npde.append(mflc.fit(truth, design, evaluate=True).residuals(seed=k + 2)["NPDE"])
    print(pd.DataFrame({method: 100 * pd.DataFrame(hits).mean() for method, hits in covered.items()}).round(1))
    pooled, rejected = np.concatenate(npde), np.mean([stats.kstest(own, "norm").pvalue < 0.05 for own in npde])
    print(f"{len(pooled)} NPDE: mean {pooled.mean():.4f}, SD {pooled.std():.4f}, skew {stats.skew(pooled):.3f},")
    print(f"{np.mean(np.abs(pooled) > 1.96):.2%} beyond 1.96; Kolmogorov-Smirnov rejects {rejected:.0%} of the studies")


if __name__ == "__main__":
    main()
