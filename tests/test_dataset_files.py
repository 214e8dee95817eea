"""A file as people save it gives the clean file's records, or a message that names the cause."""

import random
import re
from pathlib import Path

import pytest

import mflc
from mflc.compiler.model import DataRules
from mflc.grammar.diagnostic import MflError
from mflc.runtime.data import table
from mflc.runtime.data.dataset import read_study

EXAMPLES = Path(__file__).parents[1] / "examples"
CLEAN = (EXAMPLES / "theophylline.csv").read_text()
HEADER, *ROWS = CLEAN.splitlines()


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", **rules):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_study(tmp_path / name, DataRules(**rules))

    return read


def each_line(change):
    return "\n".join(map(change, CLEAN.splitlines()))


SAVED = {
    "semicolons and decimal commas": re.sub(r"(\d)\.(\d)", r"\1,\2", CLEAN.replace(",", ";")),
    "semicolons and decimal points": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and empty cells": CLEAN.replace(",.,", ",,").replace(",", "\t"),
    "aligned": each_line(lambda line: "".join(f"{cell:>10}" for cell in line.split(","))),
    "aligned under a comment": "# " + CLEAN.replace(",", "  "),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "Latin-1 title": ("Théophylline, µg\n" + CLEAN).encode("latin-1"),
    "#ID": "#" + CLEAN,
    "title": "Theophylline, 12 subjects,,,\nThe columns are ID TIME AMT DV and WT\n\n" + CLEAN,
    "comments": CLEAN.replace("\n2,0,", '\n# the 5" tube\nC checked by the lab\n#2,0,1,.,70\n2,0,'),
    "C column": "\n".join([f"C,{HEADER}", "C,1,0,999,.,70", *(f".,{row}" for row in ROWS)]),
    "blank rows": CLEAN.replace("\n3,", "\n\n,,,,\n  \n3,"),
    "lower case": CLEAN.lower(),
    "units in the header": CLEAN.replace(HEADER, "Id,Time (h),Amt [mg],DV (mg/L),WT"),
    "padding": CLEAN.replace(",", " , "),
    "quotes": each_line(lambda line: ",".join(f'"{cell}"' for cell in line.split(","))),
    "-99": CLEAN.replace(",.,", ",-99,"),
    "NA": CLEAN.replace(",.,", ",NA,"),
    "trailing commas": each_line(lambda line: line + ",,"),
    "row names": "\n".join([f'"",{HEADER}', *(f'"{i}",{row}' for i, row in enumerate(ROWS))]),
    "repeated header": CLEAN.replace("\n2,0,318", f"\n{HEADER}\n2,0,318"),
    "text IDs": "\n".join([HEADER, *(f"S-{row}" for row in ROWS)]),
    "a row of units": CLEAN.replace(HEADER, HEADER + "\n,(h),mg,mg/L,kg"),
    "full-width digits": CLEAN.replace("79.6", "７９.６"),
    "one column with decimal commas": re.sub(r"(?m)\.(\d+)$", r",\1", CLEAN.replace(",", ";")),
    "Fortran exponent": CLEAN.replace("319.992", "3.19992D2"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_resaved_file_gives_the_same_records(read, form):
    assert SAVED[form] != CLEAN
    clean, saved = read(CLEAN), read(SAVED[form])
    assert saved.records.tolist() == clean.records.tolist()
    assert saved.starts.tolist() == clean.starts.tolist()
    assert saved.columns["WT"].tolist() == clean.columns["WT"].tolist()


@pytest.mark.parametrize(
    "cells", [("1,234.5", "2,000"), ("1.234,5", "2.000"), ("1\xa0234,5", "2 000"), ("1'234.5", "2000")]
)
def test_thousands_are_read_where_they_can_be_nothing_else(read, cells):
    study = read('ID,TIME,AMT,DV\n1,0,"{}",.\n1,1,"{}",.\n1,2,.,5\n'.format(*cells))
    assert study.records["amount"].tolist() == [1234.5, 2000, 0]


def resaved(rng, rows):
    """Several ordinary changes at once."""
    separator, decimal = rng.choice([(",", "."), (";", ","), (";", "."), ("\t", "."), ("\t", ","), ("  ", ".")])
    missing = rng.choice([".", "NA", "-99", *[""] * (separator != "  ")])
    order, case = rng.sample(range(len(rows[0])), len(rows[0])), rng.choice([str.lower, str.title, str])
    quoted, number = rng.choice(["{}", '"{}"', " {}"]), rng.choice(["{}", "{:.8f}", "{:.8E}"])
    cells = [[case(name) for name in rows[0]]]
    for row in rows[1:]:
        cells.append(
            [row[0], *(missing if x == "." else number.format(float(x)).replace(".", decimal) for x in row[1:])]
        )
    lines = [separator.join(quoted.format(row[k]) for k in order) for row in cells]
    for _ in range(rng.randrange(3)):
        lines.insert(rng.randint(1, len(lines)), rng.choice(["", "# checked, 2024", lines[0]]))
    lines = rng.choice([[], ["Study 12, final data", ""]]) + lines + [""] * rng.randrange(3)
    return rng.choice(["\n", "\r\n", "\r"]).join(lines).encode(rng.choice(["utf-8", "utf-8-sig", "cp1252"]))


@pytest.mark.parametrize("name", ["theophylline", "dual_absorption"])
def test_random_resavings_of_an_example_give_its_ofv(tmp_path, name):
    rng, spec = random.Random(name), ["# At the starting values", 'DATA("data.csv")', "ROUTE(ORAL)", "ERROR(COMBINED)"]
    rows = [line.split(",") for line in (EXAMPLES / f"{name}.csv").read_text().splitlines()]
    clean = mflc.fit("\n".join(spec), EXAMPLES / f"{name}.csv", evaluate=True).ofv
    for _ in range(40):
        text = rng.choice(["\n", "\r\n", "\r", " \t\n\n"]).join(spec).replace("(", rng.choice(["(", " ( ", "\xa0("]))
        (tmp_path / "spec.mfl").write_bytes(rng.choice([text, text.lower()]).encode(rng.choice(["utf-8", "utf-8-sig"])))
        (tmp_path / "data.csv").write_bytes(resaved(rng, rows))
        assert mflc.fit(tmp_path / "spec.mfl", evaluate=True).ofv == clean


def test_a_long_file_keeps_every_cell(read):
    rng = random.Random(2)
    values = [rng.randrange(1, 3000) / 8 for _ in range(5999)]
    study = read("ID,TIME,AMT,DV\n1,0,1,.\n" + "".join(f"1,{t},.,{x}\n" for t, x in enumerate(values, 1)))
    assert study.records[["time", "dv"]].tolist() == list(enumerate([0, *values]))


def test_lines_are_the_files_own(read):
    study = read('A title\n\nID,TIME,AMT,DV,NOTE\n# dose\n1,0,1,.,"two\nlines"\n\n1,1,.,5,.\n')
    assert study.lines.tolist() == [5, 8]


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        ("", 1, "empty"),
        ("1,0,100,0\n1,1,0,5\n", 1, "no header"),
        ("ID,TIME,AMT,DV,dv\n1,0,1,.,.\n1,1,.,5,6\n", 1, "two columns are named DV"),
        ("ID,TIME,,AMT,DV\n1,0,3,1,.\n1,1,3,.,5\n", 1, "no name"),
        ("ID,TIME,AMT,DV\n1,0,1,.\n1,1,.,5,25\n1,2,.,4\n", 3, "5 cells"),
        ("ID TIME AMT DV\n1 0 1 .\n1 1 5\n1 2 . 4\n", 3, "3 cells"),
        ('ID,TIME,AMT,DV\n1,0,"1,000",.\n1,1,.,5.5\n', 2, "thousands"),
        ("ID\tTIME\tAMT\tDV\n1\t0\t1,000\t.\n1\t1\t.\t5\n", 2, "thousands"),
        ("ID;TIME;AMT;DV\n1;0;1.000;.\n1;1;.;5,5\n", 2, "thousands"),
        ('ID,TIME,AMT,DV,NOTE\n1,0,1,.,.\n1,1,.,5,"late\n1,2,.,4,.\n', 3, "quotation mark"),
        ("ID,TIME,AMT,DV\n.,time,mg,mg/L\n1,0,1,.\n1,1,.,5\n", 2, "row of units"),
        ("C,ID,TIME,AMT,DV\n.,1,0,1,.\nX,1,1,.,5\n", 3, "C column"),
        ("ID,TIME,AMT,DV\n1,23:00,1,.\n1,01:00,.,5\n", 3, "midnight"),
        ("ID,DATE,TIME,AMT,DV\n1,1/2/24,8:00,1,.\n1,1/3/24,8:00,.,5\n", 3, "month or the day"),
        ("ID,DATE,TIME,AMT,DV\n1,2024-02-28,8:00,1,.\n1,2024-02-30,9:00,.,5\n", 3, "not a date"),
        ("ID,DATE,TIME,AMT,DV\n1,2024-02-28,0,1,.\n1,2024-02-29,20,.,5\n", 1, "time of day"),
        ("ID,DATE,TIME,EVID,AMT,DV\n1,1,0,1,1,.\n1,2,24,0,.,5\n1,15,0,4,1,.\n1,15,2,0,.,5\n", 1, "time of day"),
        ("ID,DATE,TIME,AMT,DV\n1,2024-02-01,0:00,1,.\n1,2024-02-03,48:00,.,5\n", 3, "no time of day"),
        ("ID,DATE,TIME,AMT,DV\n1,2024-02-01,0:00,1,.\n1,2024-02-02,24:00,.,5\n", 3, "no time of day"),
        ("ID,DATE,TIME,AMT,DV\n1,2024-02-01,0800,1,.\n1,2024-02-01,0930,.,5\n", 1, "without its colon"),
        ("ID,DATE,TIME,AMT,DV\n1,45000,0.5,1,.\n1,45001,0.25,.,5\n", 1, "part of the day"),
        ("ID,DATE,TIME,AMT,DV\n1,2024-01-31,8:00,1,.\n1,240201,9:00,.,5\n", 3, "not a date"),
        ("ID,DAY,TIME,AMT,DV\n1,1,8:00,1,.\n1,2,9:00,.,5\n", 3, "DAY changes"),
        ("ID,Sample date,TIME,AMT,DV\n1,2024-02-01,8:00,1,.\n1,2024-02-02,9:00,.,5\n", 3, "SAMPLE_DATE changes"),
        ("ID,TIME,AMT,DV\n1,1/2/2024 8:00,1,.\n1,1/3/2024 8:00,.,5\n", 3, "month or the day"),
        ("ID,TIME,AMT,DV,WT\n1,0,1,.,70\n1,1,.,5\n", 3, "has 4 cells"),
    ],
)
def test_a_doubtful_file_is_refused(read, content, line, words):
    with pytest.raises(MflError, match=words) as caught:
        read(content)
    assert {d.span.line for d in caught.value.diagnostics} == {line}


@pytest.mark.parametrize(
    ("columns", "dose", "sample", "hours"),
    [
        ("TIME", "08:15", "14:45", 6.5),
        ("TIME", "8:15:00 AM", "14.75", 6.5),
        ("TIME", "12:30 AM", "12:45 PM", 12.25),
        ("TIME", "2024-02-28 08:00", "2024-03-01T09:30", 49.5),
        ("DATE,TIME", "2024-02-28,8:00", "2024-03-01,9:30", 49.5),
        ("DATE,TIME", "12/31/99,23:00", "1/1/00,1:00", 2),
        ("DATE,TIME", "28.02.2024,8:00", "01.03.2024,9:30", 49.5),
        ("DATE,TIME", "28FEB2024,8:00", "1-Mar-24,9:30", 49.5),
        ("DAT1,TIME", "1/2/24,8:00", "1/3/24,8:00", 29 * 24),
        ("DATE,TIME", "1,20", "2,8.5", 12.5),
        ("DATE,TIME", "1,8:00", "1,24:00", 16),
        ("DAY,TIME", "1,0:00", "2,26:30", 26.5),
        ("TIME", "-0:30", "1:00", 1.5),
        ("TIME", "2/28/2024 8:00", "3/1/2024 9:30 AM", 49.5),
        ("TIME", "28.02.2024 08:00", "01.03.2024 09:30", 49.5),
        ("TIME", "28FEB2024:08:00:00", "01MAR2024:09:30:00", 49.5),
        ("TIME", "2024-02-28 8:00", "2024-03-01 10:30", 50.5),
        ("DATE,TIME", "2024-02-28,0", "2024-03-01,48", 48),
    ],
)
def test_clock_times_become_hours(read, columns, dose, sample, hours):
    study = read(f"ID,{columns},AMT,DV\n" + "".join(f"{i},{dose},1,.\n{i},{sample},.,5\n" for i in (1, 2)))
    assert study.records["time"].tolist() == study.columns["TIME"].tolist() == [0, hours, 0, hours]


@pytest.mark.parametrize("statement", ["COLUMN(DATE = DAY)", "DERIVE(TIME = TIME + 24 * (DAY - 1))"])
def test_a_spec_says_where_the_days_are(tmp_path, statement):
    (tmp_path / "data.csv").write_text("ID,DAY,TIME,AMT,DV\n1,1,8:00,1,.\n1,.,9:00,.,.\n1,2,10:00,.,5\n")
    spec = f'ROUTE(IV); {statement}; FILTER(DAY != ".")'  # the row without a day is no fault
    assert mflc.check(spec, data=tmp_path / "data.csv").data.time == (26, 26)


def test_clock_times_contradict_another_unit(read):
    with pytest.raises(MflError, match="read as hours"):
        read("ID,TIME,AMT,DV\n1,8:00,1,.\n1,9:00,.,5\n", units=(("TIME", "min"),))


def test_files_that_are_not_delimited_text(read, tmp_path):
    with pytest.raises(MflError, match="cannot read the dataset"):
        read(b"PK\x03\x04", "data.xlsx")
    with pytest.raises(MflError, match="UTF-16"):
        read(CLEAN.encode("utf-16"))
    for path in (tmp_path / "absent.csv", tmp_path):
        with pytest.raises(MflError, match="cannot read the dataset"):
            read_study(path, DataRules())


def test_too_many_rows(read, monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 100)
    with pytest.raises(MflError, match="the limit is 100 rows"):
        read(CLEAN)


def test_a_damaged_file_gives_sound_records_or_a_diagnostic(read):
    rng = random.Random(1)
    rows = "ID,TIME,AMT,RATE,SS,II,ADDL,EVID,MDV,CMT,DV,BLQ,WT 1,0,9,3,1,8,2,1,1,1,.,0,70 1,1,0,0,0,0,0,0,0,2,5,0,70"
    junk = ["", ".", "-1", "0", "1", "4", "1e308", "inf", "x", '"', "8:00", "<1", "-99", "1,5", "\n", "#", "2024-01-01"]
    accepted = 0
    for _ in range(400):
        cells = [row.split(",") for row in [*rows.split(), rows.split()[-1]]]
        for _ in range(rng.randint(1, 3)):
            rng.choice(cells)[rng.randrange(13)] = rng.choice(junk)
        try:
            study = read("\n".join(map(",".join, cells)), blq=rng.choice([None, "M3", "M6"]), lloq=1.0)
        except MflError as error:
            assert all(d.span for d in error.diagnostics)
            continue
        accepted += 1
        assert all(abs(value) < float("inf") for record in study.records.tolist() for value in record)
        assert study.n_observations and study.records["delivery"].any()
    assert accepted > 20
