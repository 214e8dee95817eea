"""What the reader makes of event records."""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from mflc.compiler.model import DataRules
from mflc.grammar.diagnostic import MflError
from mflc.grammar.formula import Name, Text, apply
from mflc.runtime.data.dataset import read_study
from mflc.runtime.data.study import Delivery, SteadyState


@pytest.fixture
def read(tmp_path):
    """Reads rows that are separated by ' / ', with the header on line 1."""

    def read(rows, need_dv=True, **rules):
        path = tmp_path / "data.csv"
        path.write_text(rows.replace(" / ", "\n") + "\n", encoding="utf-8")
        return read_study(path, DataRules(**rules), need_dv=need_dv)

    return read


def faults(read, rows, **rules):
    with pytest.raises(MflError) as caught:
        read(rows, **rules)
    return caught.value.diagnostics


def places(diagnostics):
    return [(d.code.removeprefix("data-"), d.span.line) for d in diagnostics]


def field(study, name):
    return study.records[name].tolist()


def test_rows_keep_their_order_across_a_reset(read):
    study = read("ID,TIME,EVID,AMT,DV / 1,0,4,100,. / 1,2,0,.,8 / 1,0,4,100,. / 1,2,0,.,8")
    assert study.ids == ("1",)
    assert field(study, "time") == [0, 2, 0, 2]
    assert field(study, "reset") == [True, False, True, False]


def test_a_trough_stays_above_its_dose(read):
    study = read("ID,TIME,AMT,DV / 1,0,100,. / 1,12,.,3 / 1,12,100,. / 1,12,.,13")
    assert field(study, "amount") == [100, 0, 100, 0]
    assert field(study, "dv") == [0, 3, 0, 13]
    assert study.warnings == ()


def test_doses_are_found_without_evid(read):
    study = read("ID,TIME,AMT,MDV,DV / 1,0,100,1,. / 1,1,.,0,9 / 1,2,.,1,7")
    assert field(study, "delivery") == [Delivery.BOLUS, Delivery.NONE, Delivery.NONE]
    assert field(study, "scored") == [False, True, False]


def test_every_kind_of_dose(read):
    study = read(
        "ID,TIME,AMT,RATE,SS,II,ADDL,CMT,ADMID,DV / 1,0,0,5,1,0,0,2,.,. / 1,1,10,2,2,12,0,2,1,. / "
        "1,2,10,-1,3,12,0,.,2,. / 1,3,10,-2,0,24,6,1,.,. / 1,4,.,.,.,.,.,2,1,3"
    )
    assert field(study, "delivery") == [5, 2, 3, 4, 0]
    assert field(study, "steady") == [SteadyState.REPLACE, SteadyState.ADD, SteadyState.REPLACE, 0, 0]
    assert field(study, "rate") == [5, 2, 0, 0, 0]
    assert field(study, "repeats") == [0, 0, 0, 6, 0]
    assert field(study, "cmt") == [2, 1, 2, 1, 2]


def test_other_events_stay_and_hidden_rows_go(read):
    study = read("ID,TIME,EVID,MDV,AMT,DV / 1,0,1,1,9,0 / 1,1,2,1,0,0 / 1,2,0,100,0,5 / 1,3,0,0,0,4 / 1,0,3,1,0,0")
    assert study.lines.tolist() == [2, 3, 5, 6]
    assert field(study, "scored") == [False, False, True, False]
    assert field(study, "reset") == [False, False, False, True]


def test_an_id_that_returns_is_a_new_subject(read):
    study = read("ID,TIME,AMT,DV / 7,0,1,. / 7,1,.,1 / 2,0,1,. / 2,1,.,1 / 7,0,1,. / 7,1,.,1")
    assert (study.ids, study.starts.tolist()) == (("7", "2", "7"), [0, 2, 4, 6])
    assert places(study.warnings) == [("id-returns", 6)]


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ("1,0,1,.,1 / 1,1,.,1,1", "1,12,1,.,1 / 1,13,.,1,1"),
        ("1,0,1,.,1 / 1,13,.,1,1", "1,12,1,.,1"),
        ("1,0,1,.,1 / 1,1,.,1,1", "1,0,1,.,2 / 1,1,.,1,2"),
        ("1,8:00,1,.,1 / 1,9:00,.,1,1", "1,20:00,1,.,1 / 1,21:00,.,1,1"),
    ],
)
def test_an_id_that_returns_and_goes_on_needs_a_dialect(read, first, later):
    rows = f"ID,TIME,AMT,DV,PERIOD / {first} / 2,0,1,.,1 / 2,1,.,1,1 / {later}"
    assert places(faults(read, rows)) == [("id-returns", 6)]
    assert read(rows, dialect="NONMEM").ids == ("1", "2", "1")


def test_rows_that_may_not_be_meant_get_a_warning(read):
    rows = "ID,TIME,AMT,DV,EXCLUDE / 1,0,100,.,0 / 1,0,100,.,0 / 1,1,.,9,1 / 1,2,.,8,."
    assert places(read(rows).warnings) == [("marked", 4), ("duplicate-dose", 3)]


def test_other_codes_are_missing_unless_the_column_is_signed(read):
    study = read("ID,TIME,AMT,DV,WT,CHANGE / 1,0,100,.,-999,-999 / 1,1,.,9,70,-5")
    assert (np.isnan(study.columns["WT"]).tolist(), study.columns["CHANGE"][0]) == ([True, False], -999)


@pytest.mark.parametrize("cell", ["<0.5", "BLQ<0.5", "BLQ<(0.500)", "BQL (<0.5)"])
def test_a_laboratorys_spelling_gives_the_limit(read, cell):
    assert field(read(f"ID,TIME,AMT,DV / 1,0,100,. / 1,1,.,9 / 1,2,.,{cell}", blq="M3"), "limit")[2] == 0.5


def test_a_derived_dv_needs_its_limit_derived(read):
    rows = "ID,TIME,AMT,DV,LLOQ / 1,0,100,.,2 / 1,1,.,9,2 / 1,2,.,1,2"
    dv, lloq = ((name, apply("+", Name(name), Name(name))) for name in ("DV", "LLOQ"))
    assert places(faults(read, rows, blq="M3", derived=(dv,))) == [("blq", 1)]
    assert field(read(rows, blq="M3", derived=(dv, lloq)), "limit")[2] == 4


def test_a_negative_duration_is_a_time():
    frame = pd.DataFrame({"ID": 1, "TIME": pd.to_timedelta([-1, 0, 2], unit="h"), "AMT": [0, 1, 0], "DV": [0, 0, 8]})
    assert field(read_study(frame, DataRules()), "time") == [0, 1, 3]


@pytest.mark.parametrize("cell", [".", "", "NA", "-99", "-999", "NaN"])
def test_a_missing_dv_is_scored_only_for_predictions(read, cell):
    rows = f"ID,TIME,AMT,DV / 1,0,100,. / 1,1,.,{cell} / 1,2,.,8"
    assert field(read(rows), "scored") == [False, False, True]
    assert field(read(rows, need_dv=False), "scored") == [False, True, True]


def test_predictions_need_no_dv_column(read):
    assert read("ID,TIME,AMT / 1,0,100 / 1,1,.", need_dv=False).n_observations == 1


def test_a_logarithm_is_declared_or_pointed_at(read):
    rows = "ID,TIME,AMT,DV / 1,0,100,. / 1,1,.,2.2 / 1,36,.,-1.3"
    assert field(read(rows, log_dv=True), "dv") == pytest.approx([0, np.exp(2.2), np.exp(-1.3)])
    assert places(read(rows).warnings) == [("negative-dv", 4)]


def test_minus_99_is_never_a_weight(read):
    rows = "ID,TIME,AMT,DV,WT / 1,-99,1,.,60 / 1,1,-99,1,-99 / 1,2,.,1,80"
    assert places(faults(read, rows)) == [("missing-value", 2)]
    study = read(rows, derived=(("TIME", Name("TIME")),))
    np.testing.assert_array_equal(study.columns["WT"], [60, np.nan, 80])
    assert field(study, "time")[0] == -99


def test_study_numbers_stay_numbers_and_text_is_coded(read):
    study = read("ID,TIME,AMT,DV,STUDY,SEX / A,0,1,.,1001,male / A,1,.,1,2040,. / A,2,.,1,77,female")
    assert study.columns["STUDY"].tolist() == [1001, 2040, 77]
    assert study.levels == {"ID": ("A",), "SEX": ("female", "male")}
    np.testing.assert_array_equal(study.columns["SEX"], [1, np.nan, 0])


def test_case_separates_genotypes_but_not_words(read):
    study = read("ID,TIME,AMT,DV,SEX,GENE / 1,0,1,.,Male,AA / 1,1,.,1,MALE,Aa / 1,2,.,1,Male,aa")
    assert study.levels == {"SEX": ("Male",), "GENE": ("AA", "Aa", "aa")}
    assert places(study.warnings) == [("category", 3)]


def test_a_repeat_that_falls_on_a_sample_is_named(read):
    study = read("ID,TIME,AMT,II,ADDL,DV / 1,0,1,12,2,. / 1,0,.,.,.,1 / 1,13,.,.,.,1 / 1,24,.,.,.,1 / 1,36,.,.,.,1")
    assert places(study.warnings) == [("repeat-at-sample", 5)]
    assert "rows" not in study.warnings[0].message


BASE, DOSING = "ID,TIME,AMT,DV / 1,0,100,. / ", "ID,TIME,AMT,RATE,SS,II,ADDL,DV / {} / 1,9,.,.,.,.,.,1"


@pytest.mark.parametrize(
    ("rows", "code", "line", "words"),
    [
        ("ID,TIME,AMT,DV / 1,1,.,9", "no-doses", 1, "no doses"),
        (BASE + "1,1,100,.", "no-observations", 1, "no observations"),
        (BASE + "1,1,.,0", "no-observations", 1, "zero"),
        ("ID,TIME,AMT,DV", "empty", 1, "no records"),
        ("ID,TIME,AMT,CONC / 1,0,1,.", "missing-column", 1, "COLUMN(DV = CONC)"),
        ("ID,TIEM,AMT,DV / 1,0,1,.", "missing-column", 1, "did you mean TIEM"),
        (BASE + "1,2,.,9 / 1,1,.,9", "time-order", 4, "from 2 to 1"),
        (BASE + "1,.,.,9", "missing-value", 3, "TIME"),
        (BASE + "1,1,.,inf", "not-finite", 3, "DV"),
        (BASE + "1,1e999,.,9 / 1,2,.,9", "not-finite", 3, "TIME"),
        (BASE + "1,1,-5,.", "bad-value", 3, "AMT is -5"),
        (BASE + "1,1,.,2-1", "not-a-number", 3, "'2-1'"),
        (BASE + "1,1,.,ND", "not-a-number", 3, "'ND'"),
        (BASE + "1,1,100,9 / 1,2,.,9", "dose-and-sample", 3, "both a dose and a sample"),
        (BASE + "1,1,.,9 / 01,2,.,9", "id", 4, "01 follows 1"),
        (BASE + "1,1,.,9 / C1,2,.,9", "id", 4, "commented out"),
        (BASE + "1,1,.,9 / Total,1,.,9", "id", 4, "summary"),
        (BASE + "2,0,100,. / 2,1,.,9 / 1,1,.,9", "split-subject", 5, "not together"),
        ("ID,TIME,EVID,AMT,DV / 1,0,1,1,. / 1,1,0,5,9", "dose-on-other-row", 3, "EVID 0"),
        ("ID,TIME,EVID,AMT,DV / 1,0,10101,1,. / 1,1,0,.,9", "bad-value", 2, "nlmixr2"),
        ("ID,TIME,EVID,AMT,DV / 1,0,1,1,. / 1,0,1,.,. / 1,1,0,.,9", "dose", 3, "no amount"),
        ("ID,TIME,MDV,AMT,DV / 1,0,101,1,. / 1,1,0,.,9", "bad-value", 2, "lose this dose"),
        ("ID,TIME,AMT,CMT,DV / 1,0,1,-1,. / 1,1,.,2,9", "bad-value", 2, "CMT is -1"),
        ("ID,TIME,AMT,RATE,TINF,DV / 1,0,1,0,2,. / 1,1,.,.,.,9", "duration", 2, "AMT / TINF"),
        ("ID,TIME,AMT,CENS,DV / 1,0,1,0,. / 1,1,.,-1,9 / 1,2,.,0,8", "blq", 3, "CENS"),
        (DOSING.format("1,0,1,-3,0,0,0,."), "bad-value", 2, "RATE is -3"),
        (DOSING.format("1,0,1,0,1,0,0,."), "dose", 2, "SS needs"),
        (DOSING.format("1,0,1,0,0,0,3,."), "dose", 2, "ADDL needs"),
        (DOSING.format("1,0,1,0,0,12,1.5,."), "bad-value", 2, "whole number"),
        (DOSING.format("1,0,1,0,0,12,1e9,."), "limit", 2, "10,000,000 doses"),
        (DOSING.format("1,0,1,0,0,0,0,. / 1,1,0,0,1,0,0,5"), "dose-on-other-row", 3, "SS"),
    ],
)
def test_a_fault_names_its_line_and_cause(read, rows, code, line, words):
    found = faults(read, rows)
    assert places(found) == [(code, line)]
    assert words in str(found[0])


def test_all_faults_come_at_once_and_each_kind_is_capped(read):
    found = faults(read, BASE + "1,x,.,1 / " + " / ".join(["1,1,-1,."] * 40))
    assert [line for _, line in places(found)] == [3, 4, 5, 6, 7, 8]
    assert "35 more rows like it: lines 9-43" in found[-1].message


def test_roles_derived_columns_and_filters(read):
    study = read(
        "SUBJ,HOURS,DOSE,CONC,WT,ARM / 1,0,2,.,50,test / 1,1,.,4,50,test / 2,oops,-1,.,60,placebo",
        roles=(("ID", "SUBJ"), ("TIME", "HOURS"), ("DV", "CONC")),
        derived=(("AMT", Name("DOSE") * Name("WT")), ("DV", Name("DV") / 2)),
        filters=(apply("==", Name("ARM"), Text("Test")),),
    )
    assert (field(study, "amount"), field(study, "dv")) == ([100, 0], [0, 2])
    assert study.columns["TIME"].tolist() == study.columns["HOURS"].tolist() == [0, 1]
    assert study.levels == {"ARM": ("test",)}


def test_a_derived_column_may_hold_categories(read):
    group = apply("IF", apply("<", Name("AGE"), 18), Text("child"), Text("adult"))
    study = read("ID,TIME,AMT,DV,AGE / 1,0,1,.,17 / 1,1,.,1,18 / 1,2,.,1,.", derived=(("GROUP", group),))
    assert study.levels["GROUP"] == ("adult", "child")
    np.testing.assert_array_equal(study.columns["GROUP"], [1, 0, np.nan])


def test_a_filter_never_drops_a_row_for_a_missing_cell(read):
    rows, drug = "ID,TIME,AMT,DV,DVID,BLQ / 1,0,1,.,.,. / 1,1,.,5,1,0 / 1,1,.,6,2,0", apply("==", Name("DVID"), 1)
    assert places(faults(read, rows, filters=(drug,))) == [("filter", 2)]
    for keeps_doses in (apply("!=", Name("EVID"), 0), apply("==", Name("DVID"), Text("."))):
        assert read(rows, filters=(apply("OR", keeps_doses, drug),)).lines.tolist() == [2, 3]
    assert read(rows, filters=(apply("==", Name("BLQ"), 0),)).lines.tolist() == [2, 3, 4]


def test_faults_of_formulas(read):
    rows = "ID,TIME,AMT,DV,WT,SEX / 1,0,1,.,70,M / 1,1,.,1,70,M"
    assert "did you mean WT" in faults(read, rows, filters=(apply(">", Name("WGT"), 1),))[0].hint
    assert places(faults(read, rows, derived=(("X", Name("SEX") * 2),))) == [("text", 2), ("text", 3)]
    assert "no row passes" in faults(read, rows, filters=(apply(">", Name("WT"), 99),))[0].message


CENSORED = "ID,TIME,AMT,DV,BLQ,LLOQ / 1,0,100,.,0,1 / 1,1,.,9,0,1 / 1,30,.,0.5,1,1 / 1,40,.,.,1,1"


@pytest.mark.parametrize(
    ("method", "dv", "censored"),
    [
        (None, [9], 0),
        ("M1", [9], 0),
        ("M3", [9, 1, 1], 2),
        ("M4", [9, 1, 1], 2),
        ("M5", [9, 0.5, 0.5], 0),
        ("M6", [9, 0.5], 0),
        ("M7", [9, 0, 0], 0),
    ],
)
def test_each_blq_method_says_what_it_did(read, method, dv, censored):
    study = read(CENSORED, blq=method)
    assert study.records["dv"][study.records["scored"]].tolist() == dv
    assert study.records["censored"].sum() == study.records["limit"].sum() == censored
    assert places(study.warnings) == [("blq", 4)]
    assert "2 samples" in study.warnings[0].message


def test_filtering_blq_rows_needs_no_warning(read):
    assert read(CENSORED, filters=(apply("==", Name("BLQ"), 0),)).warnings == ()


@pytest.mark.parametrize(
    ("rows", "rules"),
    [
        (BASE + "1,1,.,9 / 1,2,.,<0.2", {}),
        (BASE + "1,1,.,9 / 1,2,.,<LLOQ", {"lloq": 0.2}),
        (BASE + "1,1,.,9 / 1,2,.,bql", {"lloq": 0.2, "derived": (("DV", Name("DV") * 10),)}),
        (BASE + "1,1,.,0.2 / 1,2,.,0.1", {"lloq": 0.2}),
        (BASE + "1,1,.,0 / 1,2,.,-3", {"lloq": 0.2, "log_dv": True}),
        ("ID,TIME,AMT,DV,LLOQ / 1,0,1,.,. / 1,1,.,9,0.2 / 1,2,.,0,0.2", {}),
        ("ID,TIME,AMT,DV,CENS / 1,0,1,.,. / 1,1,.,9,0 / 1,2,.,0.2,1", {}),
    ],
)
def test_the_limit_comes_from_wherever_it_is_given(read, rows, rules):
    study = read(rows, blq="M3", **rules)
    assert (field(study, "censored"), field(study, "limit")) == ([False, False, True], [0, 0, 0.2])


def test_blq_without_a_limit(read):
    typed = BASE + "1,1,.,9 / 1,2,.,<LLOQ"
    assert read(typed).n_observations == 1
    assert places(faults(read, typed, blq="M3")) == [("blq", 4)]
    assert places(faults(read, BASE + "1,1,.,9", blq="M3")) == [("blq", 1)]


def test_m6_starts_a_new_run_with_each_subject(read):
    study = read(BASE + "1,1,.,9 / 1,2,.,0 / 2,0,1,. / 2,1,.,0 / 2,2,.,0 / 2,3,.,5 / 2,4,.,0", blq="M6", lloq=1)
    assert study.lines.tolist() == [2, 3, 4, 5, 6, 8, 9]


def test_a_dataframe_equals_its_file(read):
    frame = pd.DataFrame({"id": ["a", "a"], "Time": [0, 1], "AMT": [5, None], "dv": pd.array([None, 2], "Int64")})
    before = frame.copy()
    expected = read("ID,TIME,AMT,DV / a,0,5,. / a,1,.,2")
    for data in (frame, frame.set_index("id"), frame.assign(Time=pd.to_timedelta([0, 60], "min"))):
        study = read_study(data, DataRules())
        assert (study.records.tolist(), study.ids, study.lines.tolist()) == (expected.records.tolist(), ("a",), [1, 2])
    pd.testing.assert_frame_equal(frame, before)


def test_reading_loads_no_compiler():
    code = "import sys, mflc.runtime.data.dataset; print(*{'numba', 'sympy', 'casadi'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_reference_datasets_have_their_published_counts(reference):
    listed = re.findall(r"\| `(\w+)` \| (\d+) \| (\d+) \|", (reference / "datasets/SOURCES.md").read_text("utf-8"))
    assert len(listed) == 34
    for name, subjects, observations in listed:
        path = reference / "datasets" / f"{name}.csv"
        frame = pd.read_csv(path)
        study = read_study(path, DataRules(blq="M7" if "BLQ" in frame else None))
        assert (len(study.ids), study.n_observations) == (int(subjects), int(observations)), name
        assert field(study, "time") == pytest.approx(frame["TIME"].tolist(), rel=1e-14), name
        assert field(study, "amount") == pytest.approx(frame["AMT"].tolist(), rel=1e-14), name


@pytest.mark.parametrize(("name", "scenarios"), [("events", 29), ("steady_state_lag", 28), ("time_varying", 1)])
def test_reference_dosing_files_load(reference, name, scenarios):
    assert read_study(reference / "dosing" / f"{name}.csv", DataRules(), need_dv=False).n_subjects == scenarios
