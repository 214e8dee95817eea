"""What `mflc check` says of a dataset."""

import json

import pytest
from command_line import command

import mflc

ROWS = """A study
ID,TIME,AMT,RATE,II,ADDL,MDV,CONC,WT,SEX,PART
#1,0,9,9,.,.,.,.,60,F,1
"""
ROWS += "".join(
    f"{i},0,100,50,12,2,1,.,{wt},{sex},1\n{i},1,.,.,.,.,0,{4 + i % 2},{wt},{sex},1\n{i},5,.,.,.,.,0,2,{wt},{sex},1\n"
    for i, (wt, sex) in enumerate(zip((60, 95, 70, 55, 80, "."), "FFMFMM", strict=True), 1)
)
ROWS += "6,7,.,.,.,.,0,BLQ,.,M,1\n6,8,.,.,.,.,0,.,.,M,1\n6,9,.,.,.,.,1,3,.,M,1\n"
ROWS += "6,9,.,.,.,.,100,3,.,M,1\n7,x,.,.,.,.,0,1,70,M,2\n"


@pytest.fixture
def data(tmp_path):
    (tmp_path / "study.csv").write_text(ROWS)
    return tmp_path / "study.csv"


def test_the_summary_accounts_for_every_row(data):
    arguments = ["check", "-e", "COLUMN(DV = CONC); FILTER(PART == 1)", "--data", str(data)]
    found = json.loads(command(*arguments, "--json").stdout)["data"]
    counts = [found[f"n_{name}"] for name in ("rows", "subjects", "doses", "observations")]
    assert (counts, found["dose_records"], found["route"]) == ([20, 6, 18, 12], {"infusion": 6, "with ADDL": 6}, "IV")
    assert {rows["reason"]: rows["lines"] for rows in found["dropped"] + found["unscored"]} == {
        "commented out": [3],
        "below the limit of quantification (M1)": [22],
        "DV is missing": [23],
        "MDV is 1": [24],
        "MDV is 100 or 101": [25],
        "left out by FILTER(PART == 1)": [26],
    }
    text = command(*arguments).stdout
    for words in ("WT: 55 to 95, median 70; missing for 1 subject", "SEX: F, M", "DV = CONC", "PART: constant"):
        assert words in text


def test_a_dataset_needs_no_spec(data):
    data.write_text(ROWS.replace("CONC", "DV").replace("7,x", "7,1"))
    result = command("check", "--data", data)
    assert (result.exit_code, result.stdout) == (0, f"{mflc.check(data=data)}\n")
    assert "IV: every dose is an infusion" in result.stdout
    command("check", status=2)
    assert not mflc.check().ok


def test_faults_of_every_kind_come_at_once(data):
    data.write_text("ID,TIME,AMT,DV\n1,0,-1,.\n1,1,.,x\n1,2\n1,3,.,inf\n1,2,.,1\n1,4,5,5\n,5,.,1\n")
    report = mflc.check("LAGTIME(YES)", data)
    assert [d.span.line for d in report.diagnostics] == [1, 2, 3, 4, 5, 6, 7, 8]
    assert report.data is None


def test_an_empty_column_is_no_covariate(data):
    data.write_text("ID,TIME,AMT,DV,WT\n1,0,1,.,.\n1,1,.,5,.\n")
    assert list(mflc.check(data=data).data.other_columns) == ["WT"]


def test_a_page_shows_labels_as_text(data):
    data.write_text(ROWS.replace("CONC", "DV").replace("7,x", "7,1").replace(",F,", ",<script>,"))
    assert "&lt;script&gt;" in mflc.check(data=data)._repr_html_()


def test_the_rule_between_rows_is_noted_only_where_it_can_matter(csv):
    data = csv("ID,TIME,AMT,DV,LNDV,DOSE / 1,0,10,.,0,10 / 1,1,.,2,0.69,10 / 1,2,.,1,0,20")
    assert mflc.check(data=data).data.notes == ()
    for statement in ("COVARIATE?(CL, DOSE, EXP)", "PARAMETER(CL = 2 * DOSE)"):
        (note,) = mflc.check(f"ROUTE(IV); {statement}", data).data.notes
        assert note.startswith("DOSE: between two rows")
