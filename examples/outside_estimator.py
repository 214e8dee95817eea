"""mflc's search with another estimator: pooled least squares by SciPy, on mflc's predictions."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

import mflc

SPEC = "ABSORPTION([FO, ZO]); LAGTIME([OFF, ON]); IIV(NONE); ERROR(ADD)"
STARTS = {"POP_CL": 3.0, "POP_VC": 30.0, "POP_MAT": 0.7, "POP_MDT": 0.1}

data = pd.read_csv(Path(__file__).with_name("theophylline.csv"), na_values=".")
observed = data["DV"].dropna().to_numpy()


def pooled(model, parents):
    names = [name for name in mflc.population_parameters(model) if name != "SIGMA_ADD"]
    starts = STARTS | (min(parents, key=lambda fit: fit.ofv).parameters if parents else {})

    def residuals(logarithms):
        values = "".join(f"INIT({name}, {x})\n" for name, x in zip(names, np.exp(logarithms), strict=True))
        return mflc.predict(mflc.write(model) + values, data)["PRED"].to_numpy() - observed

    solution = least_squares(residuals, np.log([starts[name] for name in names]), ftol=1e-5)
    variance = np.mean(solution.fun**2)
    return mflc.Estimates(
        ofv=len(observed) * (np.log(variance) + 1),
        parameters=dict(zip(names, np.exp(solution.x), strict=True)) | {"SIGMA_ADD": variance},
        n_subjects=data["ID"].nunique(),
        n_observations=len(observed),
        converged=solution.success,
    )


run = mflc.search(SPEC, pooled)
print(run.table[["rank", "model", "ofv", "bic"]].to_string(index=False))
print(run.final.mfl)
