"""The short cuts for large studies end where the fits on all subjects do."""

import numpy as np
import pandas as pd
import pytest

import mflc

SUBJECTS, HOURS = 400, np.array([0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 30, 36, 48])
TRUTH = """ROUTE(ORAL); IIV(NONE); PARAMETER(CL = POP_CL * A); PARAMETER(VC = POP_VC * B); PARAMETER(MAT = POP_MAT * D)
INIT(POP_CL, 4); INIT(POP_VC, 40); INIT(POP_MAT, 1)"""


def simulated(truth):
    generator = np.random.default_rng(0)
    people = pd.DataFrame(np.exp(generator.normal(0, 0.3, (SUBJECTS, 3))), columns=["A", "B", "D"])
    data = people.assign(ID=np.arange(SUBJECTS)).merge(pd.DataFrame({"TIME": [0, *HOURS]}), how="cross")
    data["AMT"] = 100 * (data["TIME"] == 0)
    predicted = mflc.predict(f"{TRUTH}; {truth}", data)["PRED"].to_numpy()
    data.loc[data["AMT"] == 0, "DV"] = predicted * generator.normal(1, 0.15, len(predicted))
    return data


@pytest.mark.parametrize(
    ("truth", "space", "winner"),
    [
        ("", "LAGTIME([OFF, ON])", "LAGTIME(OFF)"),
        ("LAGTIME(ON); INIT(POP_MDT, 0.15)", "LAGTIME([OFF, ON])", "LAGTIME(ON)"),
        ("PERIPHERALS(1); INIT(POP_QP1, 0.003); INIT(POP_VP1, 0.04)", "PERIPHERALS(0..1)", "PERIPHERALS(1)"),  # faint
    ],
)
def test_a_search_finds_the_same_with_and_without_them(monkeypatch, truth, space, winner):
    data = simulated(truth)
    quick = mflc.run(f"ROUTE(ORAL); {space}", data, workers=1).ranking
    monkeypatch.setattr("mflc.runtime.fitting.problem.LARGE", SUBJECTS)
    plain = mflc.run(f"ROUTE(ORAL); {space}", data, workers=1).ranking
    assert winner in quick[0].structure
    assert [fit.ofv for fit in quick] == pytest.approx([fit.ofv for fit in plain], abs=0.05)
