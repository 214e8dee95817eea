"""CPU seconds to read and check a made-up dataset of 10 columns, in each format. Usage: reading.py [ROWS...]"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat

import mflc
from mflc.compiler.model import DataRules
from mflc.runtime.data.dataset import read_study


def made_up(rows: int) -> pd.DataFrame:
    random, subjects = np.random.default_rng(0), rows // 20
    number = np.tile(np.arange(20), subjects)
    dose = number == 0
    own = {
        "ID": np.arange(subjects) + 1,
        "WT": random.normal(70, 9, subjects).round(1),
        "AGE": random.integers(18, 90, subjects),
        "SEX": random.choice(["M", "F"], subjects),
        "CRCL": random.normal(90, 15, subjects).round(2),
    }
    return pd.DataFrame({name: np.repeat(values, 20) for name, values in own.items()}).assign(
        TIME=(1.2 * number + random.random(len(dose)) * ~dose).round(3),
        AMT=np.where(dose, 100, np.nan),
        DV=np.where(dose, np.nan, random.lognormal(1, 1, len(dose)).round(5)),
        EVID=1 * dose,
        MDV=1 * dose,
    )


def seconds(work, *arguments, **options) -> str:
    began = time.process_time()
    work(*arguments, **options)
    return f"{time.process_time() - began:.2f}"


for rows in map(int, sys.argv[1:] or (100_000, 1_000_000)):
    with tempfile.TemporaryDirectory() as folder:
        frame, stem = made_up(rows), Path(folder) / "data"
        frame.to_csv(f"{stem}.csv", index=False, na_rep=".")
        frame.to_parquet(f"{stem}.parquet")
        pyreadstat.write_xport(frame, f"{stem}.xpt")
        if rows <= 100_000:  # writing a larger one takes minutes
            frame.to_excel(f"{stem}.xlsx", index=False)
        for name, data in {"DataFrame": frame, **{p.suffix: p for p in sorted(Path(folder).iterdir())}}.items():
            print(rows, name, seconds(read_study, data, DataRules()), flush=True)
        print(rows, "check of the CSV", seconds(mflc.check, data=f"{stem}.csv"))
        print(rows, "pandas.read_csv", seconds(pd.read_csv, f"{stem}.csv", na_values="."))
