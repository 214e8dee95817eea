"""CPU seconds to read and check a made-up dataset of 10 columns, in each format."""

import tempfile
import time
from pathlib import Path

import click
import numpy as np
import pandas as pd
import pyreadstat

import mflc
from benchmarks.shared import header, row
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


@click.command(help=__doc__)
@click.option("--rows", "sizes", multiple=True, default=(100_000, 1_000_000), show_default=True)
def main(sizes: tuple[int, ...]) -> None:
    formats = "DataFrame:", "Parquet:", "SAS transport:", "CSV:", "Excel:"
    header("Rows", *formats, "`check` of the CSV:", "`pandas.read_csv` alone:")
    for rows in sizes:
        with tempfile.TemporaryDirectory() as folder:
            frame, stem = made_up(rows), Path(folder) / "data"
            frame.to_parquet(parquet := stem.with_suffix(".parquet"))
            pyreadstat.write_xport(frame, sas := stem.with_suffix(".xpt"))
            frame.to_csv(csv := stem.with_suffix(".csv"), index=False, na_rep=".")
            cells = [seconds(read_study, data, DataRules()) for data in (frame, parquet, sas, csv)] + ["Not measured"]
            if rows <= 100_000:  # writing a larger one takes minutes
                frame.to_excel(excel := stem.with_suffix(".xlsx"), index=False)
                cells[-1] = seconds(read_study, excel, DataRules())
            row(f"{rows:,}", *cells, seconds(mflc.check, data=csv), seconds(pd.read_csv, csv, na_values="."))


if __name__ == "__main__":
    main()
