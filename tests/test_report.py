"""The report: what it says, which files it touches, and what a browser makes of it."""

import csv
import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from html import unescape
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from command_line import command
from playwright.sync_api import sync_playwright
from test_evaluation import TRUE
from test_evaluation import study as simulated

import mflc
from mflc.folders.folder import locked
from mflc.grammar.formula import Text
from mflc.reporting import charts, document
from mflc.runtime.search import Progress

EXAMPLES = Path(__file__).parents[1] / "examples"
DATA = EXAMPLES / "theophylline.csv"
ONE = "ROUTE(ORAL); ERROR(COMBINED)\n"
FOUR = ONE + "TRANSITS(0..1); PERIPHERALS(0..1)\n"
IDS = [
    "</script><img src=x onerror=alert(1)>",
    "=1+1",
    "@SUM(A1)",
    "+A1",
    "$x^2$",
    "{{7*7}}",
    "a\"b'c\\",
    "<!--<script>",
]
GROUPS = ["<b>x</b>", '=HYPERLINK("a")', "$\\alpha$", "__proto__"]


def words(html):
    return " ".join(unescape(re.sub(r"<(script|style).*?</\1>|<[^>]*>", " ", html, flags=re.S)).split())


def layers(panel, kind):
    return [pd.DataFrame(layer["data"]["values"]) for layer in panel["layer"] if layer["mark"]["type"] == kind]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return mflc.run(FOUR, DATA, out=tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def report(run):
    return mflc.report(run)


@pytest.fixture
def folder(run, tmp_path):
    return shutil.copytree(run.folder, tmp_path / "run")


@pytest.fixture(scope="module")
def browse():
    """Opens a page, and fails on any message, dialog or request for anything else."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])

        def open_page(path):
            page, faults = browser.new_page(offline=True), []
            page.on("console", lambda message: faults.append(message.text))
            page.on("pageerror", lambda error: faults.append(error))
            page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
            page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))
            page.goto(path.as_uri())
            page.wait_for_selector("body[data-ready]", timeout=90_000)
            assert faults == []
            assert page.locator(".plot > svg").count() == page.locator("figure").count() > 5
            assert page.locator(".failure").count() == 0
            return page

        yield open_page
        browser.close()


def test_a_browser_draws_every_plot_offline_sorts_and_prints(run, browse):
    page = browse(run.folder / "report.html")
    assert page.locator("#plot-predictions .mark-symbol path").count() > 2 * run.final.n_observations - 1

    def column(number):
        return [
            float(x.replace("−", "-"))
            for x in page.locator(f"#table-candidates td:nth-child({number})").all_inner_texts()
        ]

    assert column(1) == [1, 2, 3, 4]
    page.get_by_role("button", name="OFV").click()
    assert column(3) == sorted(round(fit.ofv, 2) for fit in run.ranking)
    page.get_by_role("button", name="OFV").click()
    assert column(3) == sorted((round(fit.ofv, 2) for fit in run.ranking), reverse=True)
    assert column(1) == run.table.sort_values("ofv", ascending=False)["rank"].tolist()
    page.emulate_media(media="print")
    assert not page.locator("nav").is_visible()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_it_opens_with_the_answer_and_keeps_its_order(run, report):
    assert not report.warnings
    assert (run.folder / "report.html").read_text(encoding="utf-8") == report.html == mflc.report(run.folder).html
    wanted = "answer plot-diagram table-parameters plot-search-tree table-decisions table-candidates plot-predictions"
    wanted += " plot-residuals plot-individuals plot-etas plot-eta-covariates plot-vpc table-npc warnings reproduce"
    places = [report.html.index(f'id="{name}"') for name in wanted.split()]
    assert places == sorted(places)
    text, s = words(report.html), run.final.model.structure
    assert f"Of 4 models fitted, the search chose a {('one', 'two')[s.peripherals]}-compartment model" in text
    assert f"Its BIC is {run.start.bic - run.final.bic:.1f} below that of the start model" in text
    assert all(decision.reason in text for decision in run.decisions)
    tree = words(report.plots["search-tree"].drawing)
    assert all(f"{fit.bic - run.final.bic:+.1f}" in tree for fit in run.ranking[1:])


def test_plots_hold_the_numbers_of_the_tables(run, report):
    residuals, check = run.final.residuals(), run.final.vpc()
    pd.testing.assert_frame_equal(report.tables["residuals"], residuals)
    (points,) = layers(report.plots["predictions"].spec["concat"][1], "circle")
    np.testing.assert_allclose(points[["x", "y"]], residuals[["IPRED", "DV"]], 1e-5)
    bands = layers(report.plots["vpc"].spec["concat"][0], "area")
    for band, (_, rows) in zip(bands, check.table.groupby("percentile"), strict=True):
        np.testing.assert_allclose(band[["x", "y", "y2"]], rows[["time", "lower", "upper"]], 1e-5)
    weights = pd.read_csv(DATA).groupby("ID")["WT"].first()
    for row in report.tables["eta-covariates"].itertuples():
        assert row.r == pytest.approx(run.final.etas[row.eta].corr(weights.rename(str)))


def test_the_smooth_is_a_local_weighted_line():
    generator = np.random.default_rng(0)
    x = generator.exponential(size=200)
    y = np.sin(2 * x) + generator.normal(0, 0.1, 200)
    for at, value in zip(*charts.smooth(x, y, 0.5).values(), strict=True):
        weights = np.clip(1 - (np.abs(x - at) / np.sort(np.abs(x - at))[100] / 1.001) ** 3, 0, None) ** 3
        assert value == pytest.approx(np.polyval(np.polyfit(x, y, 1, w=np.sqrt(weights)), at))


def test_its_recipe_reproduces_the_run(run, folder, monkeypatch):
    line, spec = map(unescape, re.findall("<pre>(.*?)</pre>", (folder / "report.html").read_text("utf-8"), re.S)[1:3])
    monkeypatch.chdir(run.folder)
    Path("again.mfl").write_text(spec)
    assert json.loads(command(*shlex.split(line)[1:], "--no-report", "--json").stdout) == run.to_dict()
    assert not Path("again/report.html").exists()


def test_formulas_keep_their_brackets_and_a_wrong_model_is_called_out():
    fit = mflc.fit(ONE + "ALLOMETRY(WT, 70); FIX(POP_MAT, 0.02); IIV(CL, EXP)", DATA)
    text = words(mflc.report(fit).html)
    assert "(WT / 70)^ALLO_CL" in text
    assert "does not reproduce these data" in text


@pytest.mark.parametrize(
    ("dialect", "rule"), [("NONMEM", "later row's value holds"), ("MONOLIX", "earlier row's value")]
)
def test_it_names_the_rule_for_a_changing_covariate(dialect, rule):
    data = pd.DataFrame({"ID": 1, "TIME": [0, 10], "AMT": [100, None], "WT": [70, 140], "DV": [None, 1]})
    spec = f"ROUTE(IV); READ(dialect = {dialect}); PARAMETER(CL = WT / 70); INIT(POP_VC, 10); IIV(NONE)"
    made = mflc.report(mflc.fit(spec + "; INIT(SIGMA_PROP, 0.1)", data, evaluate=True))
    assert re.search(
        f"Time-varying covariates Between two rows, the {rule}[^.]*. In this model it bears on WT", words(made.html)
    )
    assert "not fitted" in words(made.html) and not made.warnings


def test_a_partial_run_also_while_it_holds_its_folder(tmp_path):
    class Stop(Progress):
        def fitted(self, trial):
            if trial.proposal.layer:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mflc.run(FOUR, DATA, out=tmp_path, workers=1, progress=Stop())
    with locked(tmp_path):
        assert "--out FILE" in command("report", tmp_path, status=1).stderr
        command("report", tmp_path, "--out", tmp_path / "so far.html")
    assert json.loads(command("report", tmp_path, "--json").stdout)["warnings"] == []
    text = words((tmp_path / "report.html").read_text("utf-8"))
    assert "has not finished" in text and "the best so far is" in text and "not fitted" in text
    mflc.run(FOUR, DATA, out=tmp_path)
    assert "has not finished" not in (tmp_path / "report.html").read_text("utf-8")


def test_a_failure_loses_neither_the_run_nor_the_rest(tmp_path, monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("<no luck>")

    monkeypatch.setattr(mflc.Fit, "curves", broken)
    result = command("fit", "-e", ONE, "--data", DATA, "--out", tmp_path / "a")
    html = (tmp_path / "a/report.html").read_text("utf-8")
    assert "<no luck>" in result.stderr
    assert html.count("The individual fits could not be made: RuntimeError: &lt;no luck&gt;") == 2
    assert 'id="plot-residuals"' in html and 'id="plot-vpc"' in html
    monkeypatch.setattr(document, "cached_text", broken)
    result = command("fit", "-e", ONE, "--data", DATA, "--out", tmp_path / "b")
    assert "report.html could not be made" in result.stderr
    assert mflc.load(tmp_path / "b").converged and (tmp_path / "b/final.mfl").exists()


def test_a_failed_fit_has_a_report(run):
    failed = replace(run.final.estimate, ofv=float("inf"), failure="the solver gave up", converged=False)
    made = mflc.report(replace(run.final, estimate=failed))
    assert "could not be fitted, as the solver gave up" in words(made.html) and not made.warnings


def test_no_file_of_the_users_is_replaced(folder, tmp_path):
    page = folder / "report.html"
    page.write_text("mine")
    for arguments in (
        ("report", folder),
        ("report", folder, "--out", page),
        ("run", "-e", FOUR, "--data", DATA, "--out", folder),
    ):
        result = command(*arguments, status=1)
        assert "report.html exists" in result.stderr
    command("run", "-e", FOUR, "--data", DATA, "--out", folder, "--no-report")
    assert page.read_text() == "mine"
    command("report", tmp_path / "nothing", status=1)
    assert not (tmp_path / "nothing").exists()


@pytest.mark.parametrize("options", [("--stratify", "WGT"), ("--replicates", 3), ("--seed", -1), ("--max-samples", 0)])
def test_a_wrong_option_is_refused(folder, options):
    before = (folder / "report.html").read_bytes()
    command("report", folder, *options, status=1)
    assert (folder / "report.html").read_bytes() == before


def test_resampling_joins_the_report(folder):
    found = mflc.bootstrap(folder, samples=10, restarts=False)
    mflc.influence(folder, ids="1,2")
    mflc.stability(folder, samples=1)
    made = mflc.report(folder)
    assert (folder / "report.html").read_text("utf-8") == made.html and not made.warnings
    pd.testing.assert_frame_equal(made.tables["bootstrap"], found.table)
    assert all(b"<path" in made.plots[name].render() for name in ("bootstrap", "influence", "feature-frequencies"))
    assert (
        made.plots["bootstrap"].render("png")[:4] == b"\x89PNG" and made.plots["diagram"].render("pdf")[:4] == b"%PDF"
    )


def test_only_a_design_for_these_estimates_joins_the_report(run, folder):
    regimen = {"dose": 320, "times": [0.5, 1, 2, 4, 8, 24], "subjects": 40}
    found = mflc.design(folder, optimise="times", generations=2, **regimen)
    mflc.design(re.sub(r"INIT\(POP_CL, .*\)", "INIT(POP_CL, 9)", run.final.mfl), out=folder, **regimen)
    made = mflc.report(folder)
    assert f"from {found.path.name}" in words(made.html) and (folder / "design-2.json").exists() and not made.warnings
    np.testing.assert_allclose(made.tables["design"][["rse", "given_rse"]].T, [found.table.rse, found.given.table.rse])
    pd.testing.assert_frame_equal(made.tables["design-schedule"], found.schedule)


def test_a_joint_search_shows_its_front(report):
    joint = mflc.run(FOUR + "SEARCH(JOINT, GA)", DATA)
    assert mflc.report(joint).tables["front"]["ofv"].tolist() == [fit.ofv for fit in joint.front]
    assert "front" not in report.tables


def test_outputs_are_plotted_apart():
    data = pd.read_csv(EXAMPLES / "binary.csv", na_values=".")
    made = mflc.report(mflc.fit("ROUTE(ORAL); DIRECTEFFECT(LINEAR); ERROR(BINARY, dvid = 2)", data, evaluate=True))
    assert not made.warnings
    for dvid, rows in data[~(data["AMT"] > 0)].groupby("DVID"):
        (points,) = layers(made.plots[f"predictions-output{dvid:.0f}"].spec["concat"][0], "circle")
        np.testing.assert_allclose(points["y"], rows["DV"], 1e-5)
        assert {f"{name}-output{dvid:.0f}" for name in ("residuals", "individuals", "vpc")} <= made.plots.keys()
    (line,) = layers(made.plots["vpc-output2"].spec["concat"][0], "line")
    np.testing.assert_allclose(line["y"], rows.groupby("TIME")["DV"].mean(), 1e-5)


def test_extensions_have_a_tree_of_their_own():
    spec = "ROUTE(ORAL); TRANSITS(0..1); DIRECTEFFECT(LINEAR); IIV(CL, EXP); FILTER(ID <= 6)"
    run = mflc.run(spec, EXAMPLES / "response.csv")
    plots = mflc.report(run, replicates=20).plots
    for name, decision in zip(("search-tree", "extension-tree"), run.decisions[1:], strict=False):
        assert f"BIC {decision.fit.bic:.1f}, chosen" in words(plots[name].drawing)
        assert "not fitted" not in plots[name].drawing


def test_a_model_without_doses():
    made = mflc.report(mflc.fit("PARAMETER(A); PREDICTION(A); ERROR(POISSON); INIT(POP_A, 5)", EXAMPLES / "counts.csv"))
    assert not made.warnings and "Doses none" in words(made.html)


def test_5000_subjects_and_5000_candidates_stay_under_5_mb(run):
    one, generator = pd.read_csv(DATA, na_values="."), np.random.default_rng(0)
    data = pd.concat(one.assign(ID=one["ID"] + 12 * k) for k in range(417)).query("ID <= 5000")
    data["DV"] *= np.exp(generator.normal(0, 0.05, len(data)))
    data = data.assign(**{f"X{k}": generator.normal(50, 5, 5001)[data["ID"]] for k in range(12)})
    final = mflc.fit(run.final.mfl, data, evaluate=True)
    others = tuple(replace(run.ranking[1 + k % 3], bic=final.bic + k + 1, study=final.study) for k in range(5000))
    made = mflc.report(mflc.Run(others[0], others[1:], (final, *others)))
    assert len(made.html.encode()) < 5e6 and not made.warnings
    assert (len(made.tables["candidates"]), len(made.tables["residuals"])) == (5001, final.n_observations)
    for said in ("20 of the 5,000 subjects", f"of the {final.n_observations:,} observations", "2,000 of 5,001 models"):
        assert said in words(made.html)


def test_users_text_stays_text(tmp_path, browse):
    data = pd.read_csv(DATA, na_values=".")
    number = data["ID"] - 1
    data["ID"] = [IDS[k] if k < len(IDS) else f"s{k}" for k in number]
    data["=<i>Site</i> $a$"] = np.array(GROUPS)[number % 4]
    column = "I_SITE_I_A"
    spec = (
        ONE + f'COVARIATE(CL, {column}, CAT); REFERENCE({column}, {Text(GROUPS[1])}); UNITS(TIME = "h")\nTRANSITS(0..1)'
    )
    run = mflc.run(spec, data, out=tmp_path / "run")
    mflc.influence(run)
    shown = browse(tmp_path / "run/report.html")
    assert shown.locator("main :is(img, i, script:not([type='application/json']))").count() == 0
    assert {f"ID {name}" for name in IDS[1:]} <= set(shown.locator("#plot-individuals text").all_text_contents())
    strata = shown.locator("#plot-vpc-strata1 text").all_text_contents()
    assert {f"{column} = {group}" for group in GROUPS} <= set(strata)
    assert set(shown.locator("#table-influence td:first-child").all_text_contents()) & set(IDS)

    command("report", run.folder, "--files", tmp_path / "files")
    pictures = {path.stem: ElementTree.parse(path).getroot() for path in (tmp_path / "files").glob("*.svg")}
    assert pictures.keys() == mflc.report(run).plots.keys()
    assert {f"ID {name}" for name in IDS[1:]} <= set(pictures["individuals"].itertext())
    final = run.folder / "final.mfl"
    assert mflc.fit(final, evaluate=True).ofv == pytest.approx(run.final.ofv)
    command("simulate", run.folder, "--out", tmp_path / "simulated")
    for target in ("nonmem", "nlmixr2", "mrgsolve"):
        mflc.export(final, target, out=tmp_path / target)
    (tmp_path / "predict.csv").write_text(command("predict", final).stdout)
    for table in ("residuals", "individuals"):
        (tmp_path / f"{table}.csv").write_text(command("diagnose", run.folder, "--table", table).stdout)
    cells = {
        path: {cell for row in csv.reader(path.read_text("utf-8").splitlines()) for cell in row}
        for path in tmp_path.rglob("*.csv")
    }
    for path, found in cells.items():
        assert not [c for c in found if re.match(r"\s*[=+@-]", c) and not re.fullmatch(r"-[\d.]+([eE][+-]?\d+)?", c)], (
            path
        )
    for name in (
        "run/data",
        "run/influence-1-subjects",
        "files/residuals",
        "simulated/samples",
        "nonmem/names",
        "predict",
    ):
        assert "'=1+1" in cells[tmp_path / f"{name}.csv"]


def test_a_warm_report_imports_no_slow_library(run):
    code = "import sys, mflc; mflc.report(sys.argv[1]).html\n"
    code += "print(*{'sympy', 'casadi', 'numba', 'vl_convert'} & set(sys.modules))"
    assert (
        subprocess.run([sys.executable, "-c", code, run.folder], capture_output=True, text=True, check=True).stdout
        == "\n"
    )


def test_the_parameter_table_says_how_its_errors_came_about(tmp_path):
    few = pd.read_csv(DATA, na_values=".").query("ID <= 4")
    text = "ROUTE(ORAL); IIV(CL, EXP); ERROR(ADD); THETA(A, 20, upper = 21); PARAMETER(VC = A)"
    boot = mflc.bootstrap(text, few, samples=12, restarts=False, out=tmp_path / "fit")
    made = mflc.report(tmp_path / "fit")
    page = words(made.html)
    assert made.tables["parameters"].set_index("parameter")["se"].isna().to_dict() == {
        name: name == "A" for name in boot.fit.parameters
    }
    assert "by the inverse Hessian" in page and "no standard error for A, and" in page and "such as CL/F" in page
    assert "95% CI from" in page and made.warnings == ()
    bars = [layers(panel, charts.BARS["type"])[0] for panel in made.plots["bootstrap"].spec["concat"]]
    assert {bar["y"].sum() for bar in bars} == {12}


def test_a_wrong_fraction_below_the_limit_gets_a_warning():
    for clearance in (4, 3):
        text = TRUE.replace("POP_CL, 4", f"POP_CL, {clearance}") + "BLQ(M1, 1.2)"
        fit = mflc.fit(text, simulated(100), evaluate=True)
        assert ("fraction below the limit lies outside" in words(mflc.report(fit).html)) == (clearance == 3)
