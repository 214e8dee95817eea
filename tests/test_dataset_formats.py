"""Workbooks, SAS and Parquet files, DataFrames and Pharmpy's .datainfo give the records of the clean text file."""

import datetime as dt
import json
import sys
from pathlib import Path

import openpyxl
import pandas as pd
import pyreadstat
import pytest

import mflc
from mflc.compiler.model import DataRules
from mflc.runtime.data.dataset import read_study

CLEAN = Path(__file__).parents[1] / "examples/theophylline.csv"
FRAME = pd.read_csv(CLEAN, na_values=".")
MODEL = "ROUTE(ORAL); ERROR(COMBINED); ALLOMETRY(WT, 70)\n"
NAMES = {"ID": "SUBJ", "TIME": "HRS", "AMT": "MG", "DV": "CONC"}
TYPES = {"SUBJ": "id", "HRS": "idv", "MG": "dose", "CONC": "dv", "WT": "covariate", "RATE": "rate"}


def workbook(path, **sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append([None if cell != cell else cell for cell in row])
    book.save(path)
    return path


def excel(folder):
    rows = [["Theophylline"], [], list(FRAME), *FRAME.itertuples(index=False)]
    return workbook(folder / "data.xlsx", Notes=[["ID", "the subject"]], PK=rows)


def sas(folder, version=5):
    pyreadstat.write_xport(FRAME, folder / "data.xpt", file_format_version=version)
    return folder / "data.xpt"


def sas7bdat(folder):
    pyreadstat.write_sas7bdat(FRAME, folder / "data.sas7bdat")
    return folder / "data.sas7bdat"


def parquet(folder):
    FRAME.astype({"DV": "float32", "ID": "category"}).set_index("ID").to_parquet(folder / "data.parquet")
    return folder / "data.parquet"


def described(folder, flat=False, header=True, units=("mg", "mg/l"), **top):
    """With other names, its own code for a missing value, and a dropped column that would make infusions."""
    frame = FRAME.rename(columns=NAMES).assign(RATE=5)
    frame.to_csv(folder / "data.csv", index=False, na_rep="-999", header=header)
    columns = []
    for name in frame:
        facts = {"unit": dict(zip(("MG", "CONC"), units, strict=True)).get(name, "1")}
        variable = {"name": name, "type": TYPES[name], "scale": "ratio"}
        nested = {"name": name, "variable_id": None, "variable_mapping": variable | {"properties": facts}}
        columns.append((variable | facts if flat else nested) | {"drop": name == "RATE"})
    info = {"columns": columns, "separator": ",", "missing_data_token": "-999"} | ({} if flat else {"__version__": 1})
    (folder / "data.datainfo").write_text(json.dumps(info | top))
    return folder / "data.csv"


def monolix(folder):
    """All doses above all samples, under Monolix's names."""
    frame = FRAME.sort_values("AMT", kind="stable", key=pd.isna).rename(columns={"AMT": "AMOUNT", "DV": "Y"})
    frame.to_csv(folder / "data.txt", sep=";", index=False, na_rep=".")
    return folder / "data.txt"


def nlmixr2(folder):
    dose = FRAME["AMT"].notna()
    frame = FRAME.assign(EVID=101 * dose, CMT=dose.map({True: "depot", False: "cp"})).rename(columns=str.lower)
    frame.to_csv(folder / "data.csv", na_rep="NA")
    return folder / "data.csv"


def awkward_frame(_):
    frame = FRAME.assign(ID="#" + FRAME["ID"].astype(str), TIME=pd.to_timedelta(FRAME["TIME"], "h"), BLQ=False)
    return frame.astype({"DV": "float32", "AMT": "Float64"}).set_index("ID")


INPUTS = {
    "excel": excel,
    "sas": sas,
    "sas 8": lambda folder: sas(folder, 8),
    "sas7bdat": sas7bdat,
    "parquet": parquet,
    "datainfo": described,
    "flat datainfo": lambda folder: described(folder, flat=True, units=("milligram", "milligram/liter")),
    "datainfo and no header": lambda folder: described(folder, header=False),
    "datainfo itself": lambda folder: described(folder, path="data.csv").with_suffix(".datainfo"),
    "datainfo without a path": lambda folder: described(folder).with_suffix(".datainfo"),
    "datainfo with units": lambda folder: described(folder, units=("mg", "µg/l")),
    "monolix": monolix,
    "nlmixr2": nlmixr2,
    "frame": awkward_frame,
}


@pytest.fixture(scope="module")
def clean():
    return mflc.fit(MODEL, CLEAN)


@pytest.mark.parametrize("form", INPUTS)
def test_each_input_gives_the_clean_fit_and_a_final_spec_that_repeats_it(tmp_path, clean, form):
    spec = MODEL + "READ(dialect = MONOLIX, sample = AFTER)" * (form == "monolix")
    run = mflc.run(spec, INPUTS[form](tmp_path), out=tmp_path / "run", workers=1)
    assert run.final.ofv == pytest.approx(clean.ofv, abs=1e-3)
    litres = 1000 if "units" in form else 1
    assert run.final.parameters["POP_VC"] == pytest.approx(litres * clean.parameters["POP_VC"], rel=1e-2)
    assert mflc.load(tmp_path / "run").final.mfl == run.final.mfl
    assert mflc.fit(tmp_path / "run/final.mfl", evaluate=True).ofv == pytest.approx(run.final.ofv, abs=1e-5)


@pytest.mark.parametrize("write", [excel, sas, parquet, described, awkward_frame])
def test_numbers_arrive_to_the_last_bit(tmp_path, write):
    assert read_study(write(tmp_path), DataRules()).records.tolist() == read_study(CLEAN, DataRules()).records.tolist()


def messages(data, spec=None):
    return "\n".join(map(str, mflc.check(spec, data).diagnostics))


@pytest.mark.parametrize(
    ("write", "module", "package"),
    [
        (excel, "python_calamine", "python-calamine"),
        (sas, "pyreadstat", "pyreadstat"),
        (parquet, "pyarrow.parquet", "pyarrow"),
    ],
)
def test_a_missing_library_and_a_damaged_file_are_named(tmp_path, monkeypatch, write, module, package):
    path = write(tmp_path)
    path.write_bytes(path.read_bytes()[:300])
    assert "cannot read the dataset" in messages(path)
    monkeypatch.setitem(sys.modules, module, None)
    assert f'pip install "{package}>=' in messages(path)


@pytest.mark.parametrize("ending", ["xls", "ods"])
def test_other_kinds_of_workbook(ending):
    """Below a title, a dose at 8:00 on 28 February 2024 and a sample at 9:30 on 1 March, as date and time cells."""
    study = read_study(Path(__file__).parent / f"workbooks/dated.{ending}", DataRules())
    assert study.records[["time", "amount", "dv"]].tolist() == [(0, 100, 0), (49.5, 0, 9.5)]
    assert study.lines.tolist() == [4, 5]


def test_a_workbook_has_its_own_rows_dates_and_errors(tmp_path):
    header, day = ["ID", "DATE", "TIME", "AMT", "DV", "NOTE"], dt.date(2024, 2, 28)
    rows = [
        [],
        header,
        [1, day, dt.time(8), 5, None, '5" tube,\nlate'],
        [1, day.replace(day=29), dt.time(9, 30), None, 2],
    ]
    path = workbook(tmp_path / "data.xlsx", A=rows, B=[*rows, [1, day.replace(day=29), dt.time(11), None, "#DIV/0!"]])
    study = read_study(path, DataRules(sheet="A"))
    assert (study.records["time"].tolist(), study.lines.tolist()) == ([0, 25.5], [3, 4])
    assert "any of the sheets A, B" in messages(path)
    assert "data.xlsx:5: error [data-not-a-number]: DV '#DIV/0!'" in messages(path, 'READ(sheet = "B")')
    assert "it has A, B" in messages(path, 'READ(sheet = "PK")')


def test_a_datainfo_names_the_covariates_and_the_output(tmp_path):
    FRAME.assign(KG=FRAME["WT"], SCORE=FRAME["ID"] % 4 * 11, KIND=1).to_csv(tmp_path / "data.csv", index=False)
    variables = {name: {"name": name} for name in ("ID", "TIME", "AMT", "WT", "KIND")} | {
        "KG": {"type": "covariate", "properties": {"descriptor": "body weight"}},
        "SCORE": {"type": "covariate", "scale": "ordinal"},
    }
    columns = [{"name": name, "variable_mapping": variable} for name, variable in variables.items()]
    columns += [{"name": "DV", "variable_id": "KIND", "variable_mapping": {"2": {"type": "dv"}, "1": {"type": "dv"}}}]
    (tmp_path / "data.datainfo").write_text(json.dumps({"__version__": 1, "columns": columns}))
    data = mflc.check(data=tmp_path / "data.csv").data
    assert {c.name: c.levels for c in data.covariates} == {"KG": None, "SCORE": ("0", "11", "22", "33")}
    assert data.roles == {"DVID": "KIND"}
    assert "ALLOMETRY(KG, 70)" in mflc.init(tmp_path / "data.csv")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{\n"columns": [,]}', "datainfo:2:13"),
        ("{}", "it lacks 'columns'"),
        ("[]", "cannot read"),
        ('{"__version__": 2, "columns": []}', "version 2"),
        ('{"columns": [{"name": "ID"}, {"name": "AGE"}]}', "there is no AGE"),
        ('{"columns": [{"name": "ID", "type": "dv"}, {"name": "WT", "type": "dv"}]}', "both ID and WT"),
    ],
)
def test_a_datainfo_that_does_not_fit_is_refused(tmp_path, text, words):
    (tmp_path / "data.csv").write_text(CLEAN.read_text())
    (tmp_path / "data.datainfo").write_text(text)
    assert words in messages(tmp_path / "data.csv")


def test_a_dose_from_a_formula_that_was_never_calculated_is_refused(tmp_path):
    rows = [["ID", "TIME", "AMT", "DV"], [1, 0, 100, None], [1, 12, "=C2/2", None], [1, 13, None, 5]]
    assert "never calculated" in messages(workbook(tmp_path / "data.xlsx", PK=rows), "")


def test_a_weight_of_zero_is_refused_under_the_name_that_a_datainfo_gives(tmp_path):
    FRAME.assign(KG=FRAME["WT"].mask(FRAME["ID"] == 2, 0)).drop(columns="WT").to_csv(tmp_path / "data.csv", index=False)
    columns = [{"name": name} for name in ("ID", "TIME", "AMT", "DV")]
    columns.append({"name": "KG", "type": "covariate", "descriptor": "body weight"})
    (tmp_path / "data.datainfo").write_text(json.dumps({"columns": columns}))
    with pytest.raises(mflc.MflError, match="KG is 0"):
        mflc.run(data=tmp_path / "data.csv", route="ORAL")
