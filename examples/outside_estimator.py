"""mflc's search with another estimator: pooled least squares by SciPy, on mflc's predictions."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import mflc
from mflc.compiler.model import DataRules, Setting
from mflc.runtime.data.dataset import read_study
from mflc.runtime.fitting.estimation import predict

SPEC = "ABSORPTION([FO, ZO]); LAGTIME([OFF, ON]); IIV(NONE); ERROR(ADD)"
STARTS = {"POP_CL": 3.0, "POP_VC": 30.0, "POP_MAT": 0.7, "POP_MDT": 0.1}

study = read_study(Path(__file__).with_name("theophylline.csv"), DataRules())
observed = study.records["dv"][study.records["scored"]]


def pooled(model, parents):
    names = [name for name in mflc.population_parameters(model) if name != "SIGMA_ADD"]
    starts = STARTS | (min(parents, key=lambda fit: fit.ofv).parameters if parents else {})

    def residuals(logarithms):
        settings = tuple(map(Setting, names, np.exp(logarithms)))
        return predict(replace(model, settings=settings), study) - observed

    solution = least_squares(residuals, np.log([starts[name] for name in names]))
    variance = np.mean(solution.fun**2)
    return mflc.Estimates(
        ofv=len(observed) * (np.log(variance) + 1),
        parameters=dict(zip(names, np.exp(solution.x), strict=True)) | {"SIGMA_ADD": variance},
        n_subjects=study.n_subjects,
        n_observations=study.n_observations,
        converged=solution.success,
    )


run = mflc.search(SPEC, pooled)
print(run.table[["rank", "model", "ofv", "bic"]].to_string(index=False))
print(run.final.mfl)
