"""Simulates dual_absorption.csv: python examples/simulate_dual_absorption.py > examples/dual_absorption.csv"""

from pathlib import Path

import pandas as pd

import mflc

FORMS = Path(__file__).with_name("forms.mfl").read_text(encoding="utf-8")
TRUTH = """
ROUTE(ORAL); ABSORPTION(DUAL); IIV([CL, VC, MAT], EXP)
INIT(POP_CL, 6); INIT(POP_VC, 40); INIT(POP_MAT, 0.7); INIT(FAST, 0.6); INIT(POP_TLAG, 3.5); INIT(POP_TK0, 2)
INIT(IIV_CL, 0.0625); INIT(IIV_VC, 0.0625); INIT(IIV_MAT, 0.0625); INIT(SIGMA_PROP, 0.01)
"""
TIMES = (0.25, 0.5, 1, 1.5, 2, 3, 4, 5, 6, 8, 12, 24)
SUBJECTS, DOSE = 24, 100


def simulate(seed: int) -> pd.DataFrame:
    rows = [(i + 1, time, DOSE * (time == 0)) for i in range(SUBJECTS) for time in (0, *TIMES)]
    data = pd.DataFrame(rows, columns=["ID", "TIME", "AMT"])
    data.loc[data["AMT"] == 0, "DV"] = mflc.simulate(FORMS + TRUTH, design=data, seed=seed).table["DV"].to_numpy()
    return data


if __name__ == "__main__":
    print(simulate(seed=1).to_csv(index=False, na_rep=".", float_format="%.4g"), end="")
