"""The manual against the product: the tutorial's output, the specs, the snippets, the commands and the links."""

import doctest
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock
from urllib.parse import urlsplit

import pandas as pd
import pytest
from command_line import command
from markdown_it import MarkdownIt

import mflc
from mflc.cli import main

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
TOKENS = {page: MarkdownIt().enable("table").parse(page.read_text("utf-8")) for page in PAGES}
NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?")


def blocks(*pages):
    """Each block of code, with its place and language."""
    for page in pages:
        for token in TOKENS[page]:
            if token.type in ("fence", "code_block"):
                yield f"{page.name}:{token.map[0] + 1}", token.info, token.content


def shows(shown, printed):
    """The same words, up to a closing `...`, and numbers within what another CPU's rounding could change."""
    words, others = shown.split(), printed.split()
    if words[-1] == "...":
        words, others = words[:-1], others[: len(words) - 1]
    shown, printed = " ".join(words), " ".join(others)
    return NUMBER.sub("0", shown) == NUMBER.sub("0", printed) and all(
        float(a) == pytest.approx(float(b), rel=0.05)
        for a, b in zip(*map(NUMBER.findall, (shown, printed)), strict=True)
    )


def output_of(line):
    if not line.startswith("mflc "):
        return subprocess.run(line, shell=True, check=True, capture_output=True, text=True).stdout
    return command(*shlex.split(line)[1:]).output


def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch):
    shutil.copy(ROOT / "examples/theophylline.csv", tmp_path)
    monkeypatch.chdir(tmp_path)
    for place, language, text in blocks(ROOT / "docs/tutorial.md"):
        assert language in ("console", "pycon"), place
        if language == "pycon":
            outcome = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, {}, place, None, 0))
            assert outcome.attempted > outcome.failed == 0
            continue
        for typed, *shown in map(str.splitlines, re.split(r"(?m)^\$ ", text)[1:]):
            rest = iter((output := output_of(typed)).splitlines())
            for line in (line for line in shown if line not in ("", "...")):
                assert any(shows(line, printed) for printed in rest), f"{typed} lacks\n{line}\nin\n{output}"
    assert (tmp_path / "run/report.html").is_file()


SPECS = {place: text for place, _, text in blocks(*PAGES) if re.match(r"(#.*\n|\s)*[A-Z]+\??\(", text)}


@pytest.mark.parametrize("place", SPECS)
def test_each_spec_passes_the_check(place, monkeypatch):
    monkeypatch.chdir(ROOT / "examples")
    found = mflc.check(SPECS[place])
    assert found.ok, "\n".join(map(str, found.diagnostics))


# The entries in extending.md are parts of mflc's source: test_catalogue.py and test_steps.py run them.
SNIPPETS = {
    place: text
    for place, language, text in blocks(*PAGES)
    if language in ("python", "pycon") and not place.startswith(("tutorial.md", "extending.md"))
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with the files that the snippets name."""
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(ROOT / "examples", folder / "examples")
    data = pd.read_csv(ROOT / "examples/theophylline.csv", na_values=".")
    data.assign(ARM=data["ID"] % 2, SEX=data["ID"] // 7, CRCL=20 + 9 * data["ID"]).to_csv(
        folder / "study.csv", index=False
    )
    model = "ROUTE(ORAL); ERROR(ADD); IIV([CL, MAT], EXP); COVARIATE(CL, CRCL, POW); ALLOMETRY?(WT, 70)"
    (spec := folder / "study.mfl").write_text(f'DATA("study.csv"); {model}')
    mflc.run(spec, out=folder / "run", report=False)
    return folder


@pytest.mark.parametrize("place", SNIPPETS)
def test_each_snippet_runs(place, project, monkeypatch):
    monkeypatch.chdir(project)
    for name in ("bootstrap", "stability"):  # few samples, for speed
        quick = partial(lambda real, *given, **options: real(*given, **options | {"samples": 8}), getattr(mflc, name))
        monkeypatch.setattr(mflc, name, quick)
    # Stands in for Slurm, and leaves the fits to threads.
    cluster = MagicMock(**{"SLURMCluster.return_value.__enter__.return_value.scheduler_address": None})
    monkeypatch.setitem(sys.modules, "dask_jobqueue", cluster)
    run, text = mflc.load("run"), SNIPPETS[place]
    names = {"mflc": mflc, "run": run, "fit": run.final, "spec": run.final.mfl, "data": "study.csv"}
    if text.startswith(">>>"):
        outcome = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, names, place, None, 0))
        assert outcome.attempted > outcome.failed == 0
    else:
        exec(compile(text, place, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_cited_source_files_exist(page):
    text, folders = (
        page.read_text("utf-8"),
        ("grammar", "compiler", "runtime", "interface", "tests", "benchmarks", "examples"),
    )
    cited = re.findall(r"`([\w/]+\.py|\w+/[\w/]+/)`", text)
    cited += [f"benchmarks/{name}.py" for name in re.findall(r"-m benchmarks\.([a-z_]+)", text)]
    known = [f"/{path.relative_to(ROOT)}{'/' * path.is_dir()}" for name in folders for path in (ROOT / name).rglob("*")]
    assert [name for name in cited if not any(path.endswith(f"/{name}") for path in known)] == []


def test_each_command_is_listed_and_each_option_shown_exists():
    listing = (ROOT / "docs/commands.md").read_text("utf-8")
    assert set(re.findall(r"`mflc ([a-z]+)", listing)) == set(main.commands)
    for page in PAGES:
        for name, rest in re.findall(r"(?m)(?:`|^\$ |^)mflc ([a-z]+)([^`#\n]* --[^`#\n]*)", page.read_text("utf-8")):
            known = {option for p in main.commands[name].params for option in (*p.opts, *p.secondary_opts)}
            assert set(re.findall(r"--[a-z-]+", rest)) <= known, f"{page.name}: mflc {name}{rest}"


def anchors(page):
    tokens = TOKENS[page]
    titles = (tokens[k + 1].content for k, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    """The file and the anchor of each relative link and image."""
    inline = (child for token in TOKENS[page] for child in token.children or ())
    for url in (urlsplit(c.attrs.get("href") or c.attrs["src"]) for c in inline if c.type in ("link_open", "image")):
        if not url.scheme:
            yield (page.parent / url.path).resolve() if url.path else page, url.fragment


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    assert [f"{to}#{at}" for to, at in links(page) if not to.exists() or (at and at not in anchors(to))] == []


def test_the_readme_links_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}
