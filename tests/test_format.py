"""The formatter, and the first spec that `init` writes."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import command
from hypothesis import given, settings
from hypothesis import strategies as st
from test_commands import THEOPHYLLINE
from test_space import SPECS

import mflc
from mflc.grammar.parser import lex

EXAMPLES = Path(__file__).parents[1] / "examples"
MESSY = """

# top
data('a.csv');absorption ( [fo,seq-zo-fo] )   # why


covariate ?(@iiv,[wt, # size
crcl-2,
  # last
  "a b"
],*,+)
peripherals(0 .. 2);define(error,e){theta(s,1e-3,LOWER=-1);error(SD=(s)*f**-2-(-s))
# inside

}#end
"""
TIDY = """\
# top
DATA('a.csv')
ABSORPTION([FO, SEQ-ZO-FO])  # why

COVARIATE?(@IIV, [WT,  # size
    CRCL-2,
    # last
    "a b"
], *, +)
PERIPHERALS(0..2)
DEFINE(ERROR, E) {
    THETA(S, 1e-3, lower = -1)
    ERROR(sd = (S) * F^-2 - (-S))
    # inside
}  #end
"""


def test_layout():
    assert mflc.fmt(MESSY) == TIDY


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.mfl")), ids=lambda path: path.name)
def test_examples_are_formatted(path):
    assert not mflc.fmt_file(path, check=True)


GAPS = ["", "", "", " ", "\t", "\n", "\r\n\n", " # note (\n", "\n#é\n"]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(SPECS, st.randoms(use_true_random=True))
def test_formatting_keeps_the_tree_and_comments_and_is_idempotent(statements, random):
    text, depth = "", 0
    plain = ";".join(s for s in statements if "-2" not in s) + "\n" + (EXAMPLES / "forms.mfl").read_text()
    for token in (t for t in lex(plain.replace("\n", "\n;")) if t.type != "COMMENT"):
        depth += (token in "([") - (token in ")]")
        joined = token == "-" or text.endswith("-")
        text += ("" if joined else random.choice(GAPS if depth or token in ";{}" else GAPS[:5])) + token
        text += " " * (token == "NOT")
    formatted = mflc.fmt(text)
    before, after = mflc.parse(text), mflc.parse(formatted)
    assert (after, after.comments, mflc.fmt(formatted)) == (before, before.comments, formatted)


def test_fmt_in_place(tmp_path):
    (path := tmp_path / "a.mfl").write_bytes(b"lagtime(on)\r\n#x\r\n")
    (link := tmp_path / "link.mfl").symlink_to(path)
    (bad := tmp_path / "bad.mfl").write_text("lagtime(on")
    path.chmod(0o640)
    assert "a.mfl" in command("fmt", "--check", path, status=1).stderr
    assert path.read_bytes() == b"lagtime(on)\r\n#x\r\n"
    assert "never closed" in command("fmt", bad, link, status=1).stderr
    assert (path.read_bytes(), bad.read_text()) == (b"LAGTIME(ON)\r\n#x\r\n", "lagtime(on")
    assert (link.is_symlink(), path.stat().st_mode & 0o777, len(list(tmp_path.iterdir()))) == (True, 0o640, 3)
    command("fmt", "--check", path)
    assert command("fmt", "-e", "absorption(undefined)").stdout == "ABSORPTION(UNDEFINED)\n"


def test_init_writes_a_spec_that_runs_and_never_overwrites(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command("init", THEOPHYLLINE)
    text = (spec := tmp_path / "theophylline.mfl").read_text()
    assert all(line in text for line in ("ROUTE(ORAL)", "\nERROR(COMBINED)", "# ALLOMETRY(WT, 70)", "# UNITS("))
    assert mflc.fmt(text) == text
    assert mflc.run(spec).final.converged
    spec.write_text("# mine")
    assert "exists" in command("init", THEOPHYLLINE, status=1).stderr
    assert spec.read_text() == "# mine"


def bolus_study(path, **renamed):
    random = np.random.default_rng(0)
    data = pd.DataFrame([(i, t) for i in range(1, 21) for t in (0, 1, 2, 4, 8)], columns=["ID", "TIME"])
    each = {name: random.uniform(1, 2, 21)[data["ID"]] for name in ("AGE", "SIZE", "GROUP")}
    data["AMT"] = np.where(data["TIME"] == 0, 100 * each["SIZE"], 0)
    data["DV"] = (10 * np.exp(-0.3 * data["TIME"] * each["AGE"])).where(data["TIME"] > 0)
    data = data.assign(AGE=each["AGE"], MG=100 * each["SIZE"], LC=np.log(data["DV"]), NR=data["ID"], SITE=1)
    data['x") FIX(y #'] = np.where(each["GROUP"] > 1.5, "a", "b")
    data.rename(columns=renamed).to_csv(path, index=False)
    return path


def test_init_asks_for_what_the_data_leave_open(tmp_path):
    data = bolus_study(tmp_path / 'a "b".csv', DV="CONC")
    assert "--column DV=CONC" in command("init", data, "--out", "-", status=1).stderr
    assert "--route" in command("init", data, "--out", "-", "--column", "dv=conc", status=1).stderr
    text = command("init", data, "--out", "-", "--column", "dv=conc", "--route", "iv").stdout
    suggested = mflc.compile(text.replace("# COVARIATE", "COVARIATE")).model()
    assert [effect.form for effect in suggested.covariates] == ["POW", "CAT"]
    assert (suggested.covariates[0].covariate, suggested.settings) == ("AGE", ())
    assert mflc.check(text).ok


@pytest.mark.parametrize(("rate", "route", "line"), [(50, None, "ROUTE(IV)"), (-2, "IV", "DOSE(IV, duration = D2)")])
def test_init_reads_rates(tmp_path, rate, route, line):
    data = pd.read_csv(bolus_study(path := tmp_path / "d.csv"))
    data.assign(RATE=rate * (data["AMT"] > 0)).to_csv(path, index=False)
    assert line in mflc.init(path, route=route)


def test_init_scores_samples_below_a_known_limit(tmp_path):
    data = pd.read_csv(bolus_study(path := tmp_path / "d.csv"))
    below = data["DV"] < 0.5
    data = data.assign(BLQ=below.astype(int), DV=data["DV"].mask(below, 0))
    data.assign(LLOQ=0.5).to_csv(path, index=False)
    text = mflc.init(path, route="IV")
    assert mflc.check(text).data.n_censored == below.sum() > 0
    assert "\nERROR(PROP)" in text
    data.to_csv(path, index=False)
    assert "\n# BLQ(M3, limit)" in mflc.init(path, route="IV")


def test_a_dataset_or_a_run_folder_in_place_of_a_spec_is_named(tmp_path):
    for name in ("check", "run"):
        message, hint = command(name, THEOPHYLLINE, status=1).stderr.splitlines()
        assert "named like a dataset" in message
        assert f"--data {THEOPHYLLINE}" in hint
    (final := tmp_path / "final.mfl").write_text("ROUTE(IV)")
    assert f"its model is {final}" in command("show", tmp_path, status=1).stderr
