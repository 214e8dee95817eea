"""Simulates dual_absorption.csv: python examples/simulate_dual_absorption.py > examples/dual_absorption.csv"""

from pathlib import Path

import numpy as np
import pandas as pd

import mflc
from mflc.grammar.sources import Source
from mflc.runtime.data.dataset import read_study
from mflc.runtime.fitting.estimation import predict

TRUTH = """
INCLUDE("forms.mfl"); ABSORPTION(DUAL); IIV([CL, VC, MAT], EXP)
INIT(POP_CL, 6); INIT(POP_VC, 40); INIT(POP_MAT, 0.7); INIT(FAST, 0.6); INIT(POP_TLAG, 3.5); INIT(POP_TK0, 2)
"""
TIMES = (0.25, 0.5, 1, 1.5, 2, 3, 4, 5, 6, 8, 12, 24)
SUBJECTS, DOSE, ETA_SD, ERROR_SD = 24, 100, 0.25, 0.1


def simulate(seed: int) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    rows = [(i + 1, time, DOSE * (time == 0), 1.0) for i in range(SUBJECTS) for time in (0, *TIMES)]
    data = pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "DV"])
    data.loc[data["AMT"] > 0, "DV"] = np.nan
    model = mflc.compile(Source(TRUTH, path=Path(__file__))).model()
    etas = {f"ETA_{eta.parameter}": random.normal(0, ETA_SD, SUBJECTS) for eta in model.iiv.etas}
    exact = predict(model, read_study(data, model.data), etas)
    data.loc[data["AMT"] == 0, "DV"] = exact * (1 + random.normal(0, ERROR_SD, len(exact)))
    return data


if __name__ == "__main__":
    print(simulate(seed=1).to_csv(index=False, na_rep=".", float_format="%.4g"), end="")
