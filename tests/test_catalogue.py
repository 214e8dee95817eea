"""The catalogue of built-in options, and the entries that docs/extending.md adds to it."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import mflc
from mflc.compiler import catalogue
from mflc.compiler.statistics import bare_statistics
from mflc.compiler.system import system_of

ROOT = Path(__file__).resolve().parents[1]
# Each option of the manual with its data, and the same model as a user would write it.
ADDED = {
    "ABSORPTION(PARALLEL)": (
        "dual_absorption",
        "PARAMETER([FZO, DZO]); DOSE(DEPOT, bioavailability = 1 - FZO)\n"
        "DOSE(CENTRAL, bioavailability = FZO, duration = DZO)",
    ),
    "ELIMINATION(INHIBITED)": (
        "theophylline",
        "ELIMINATION(MM); PARAMETER(KSI)\n"
        "FLOW(CENTRAL -> OUT, CLMM * KM * CENTRAL / (KM * VC + CENTRAL + CENTRAL^2 / VC / KSI))",
    ),
    "ERROR(SUMMED)": ("theophylline", "ERROR(sd = SQRT(SIGMA_ADD) + SQRT(SIGMA_PROP) * F)"),
    "COVARIATE(VC,WT,LOGARITHMIC,*)": (
        "theophylline",
        "THETA(BY_WT, {POP_VCWT}); PARAMETER(VC = POP_VC * (1 + BY_WT * LOG(WT / 70)))",
    ),
    "DIRECTEFFECT(EXPONENTIAL)": (
        "response",
        "DIRECTEFFECT(LINEAR); PREDICTION(B * EXP(SLOPE * DRUG) + 0 * RESPONSE, dvid = 2)",
    ),
}
USE = """
import dataclasses, json, sys
import mflc
from mflc.editor.assistance import complete
from mflc.grammar.sources import Source
from mflc.runtime.soundness import flaws

found = {}
for option, data in json.loads(sys.argv[1]).items():
    given = "REFERENCE(WT, 70)" * ("WT" in option) + "FIX(POP_KM, 2000); FIX(POP_KSI, 3000)" * ("ELIM" in option)
    spec = f"ROUTE(ORAL)\\n{given}\\n{option}"
    fit = mflc.fit(spec, data)
    far = {name: 1e9 * x for name, x in fit.parameters.items() if name in ("POP_DZO", "POP_KSI")}
    estimate = dataclasses.replace(fit.estimate, parameters=fit.parameters | far, fixed=frozenset())
    found[option] = {
        "flaws": dict(flaws(estimate)),
        "features": mflc.check(spec).features,
        "help": {s.text: s.detail for s in complete(Source(spec), spec.rindex("," if "WT" in option else ")") - 1)},
        "ofv": fit.ofv,
        "parameters": fit.parameters,
        "shown": str(mflc.show(spec)),
        "exported": mflc.export(fit.mfl, data=data, to="nonmem").files["model.ctl"],
    }
found["candidates"] = [str(s) for s in mflc.compile("ABSORPTION(*); LAGTIME(*); TRANSITS([0, 1])").structures]
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """In units that a fit must convert."""
    folder = tmp_path_factory.mktemp("data")
    for name, _ in ADDED.values():
        table = pd.read_csv(ROOT / f"examples/{name}.csv", na_values=".").query("ID <= 8")
        table.assign(TIME=table.TIME * 60, DV=table.DV * 100).to_csv(folder / f"{name}.csv", index=False)
    return {option: str(folder / f"{name}.csv") for option, (name, _) in ADDED.items()}


@pytest.fixture(scope="module")
def extended(tmp_path_factory, data):
    """What a copy of the source gives, with the manual's entries and no other change."""
    package = tmp_path_factory.mktemp("source") / "mflc"
    shutil.copytree(ROOT / "interface", package)
    for stage in ("grammar", "compiler", "runtime"):
        shutil.copytree(ROOT / stage, package / stage)
    page = (ROOT / "docs/extending.md").read_text("utf-8")
    for file, entry in re.findall(r"(?s)```python\n# (compiler/catalogue/\w+\.py)\n(.*?)```", page):
        source = (package / file).read_text("utf-8")
        (package / file).write_text(source.removesuffix("}\n") + entry + "}\n", "utf-8")
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    done = subprocess.run(
        [sys.executable, "-c", USE, json.dumps(data)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("option", ADDED)
def test_one_entry_makes_an_option_that_fits_as_its_formulas_do(option, extended, data):
    found, name = extended[option], re.findall(r"[A-Z]+", option)[-1]
    assert not mflc.check(option).ok
    assert option in found["features"]
    assert found["help"][name]
    values = found["parameters"]
    assert all(key in found["shown"] and key in found["exported"] for key in values)
    stated = "".join(f"\nINIT({key}, {x!r})" for key, x in values.items() if key != "POP_VCWT")
    own = mflc.fit(f"ROUTE(ORAL); {ADDED[option][1].format(**values)}{stated}", data[option], evaluate=True)
    assert found["ofv"] == pytest.approx(own.ofv, abs=0.01)


def test_an_entry_joins_the_wildcard_with_what_it_can_stand_beside(extended):
    assert [s.split(";")[1:3] for s in extended["candidates"] if "PARALLEL" in s] == [
        ["TRANSITS(0,DEPOT)", "LAGTIME(OFF)"],
        ["TRANSITS(0,DEPOT)", "LAGTIME(ON)"],
    ]


def test_an_entrys_parameter_is_judged_by_its_unit(extended):
    assert "run away beside VC/CL" in extended["ABSORPTION(PARALLEL)"]["flaws"]["POP_DZO"]
    assert "run away beside the concentrations" in extended["ELIMINATION(INHIBITED)"]["flaws"]["POP_KSI"]


def test_an_error_form_is_exported_by_its_own_variance(extended):
    assert "SQRT(THETA" in extended["ERROR(SUMMED)"]["exported"]


@pytest.mark.parametrize("keyword", ["ABSORPTION", "ELIMINATION", "DIRECTEFFECT", "ERROR"])
def test_each_entry_declares_the_parameters_that_its_formulas_use(keyword):
    others = {
        "ABSORPTION": {"CL", "VC"},
        "ELIMINATION": {"MAT", "VC"},
        "DIRECTEFFECT": {"CL", "VC", "MAT", "B", "DVID"},
    }
    for name, entry in catalogue.ENTRIES[keyword].items():
        model = mflc.compile(f"ROUTE(ORAL); {keyword}({name})").model()
        used = entry.variance.names() if keyword == "ERROR" else system_of(model).names()
        assert {p.name for p in entry.parameters} == set(used) - others.get(keyword, {"F"}), name


def test_parts_that_can_meet_in_a_model_share_no_name():
    """Except N, for which such a model is excluded."""
    parts = catalogue.OF_ABSORPTION, catalogue.OF_ELIMINATION, catalogue.OF_RESPONSE
    names = [name for part in parts for name in part]
    assert {name for name in names if names.count(name) > 1} == {"N"}


def test_allometry_scales_a_parameter_once_through_a_metabolites_volume():
    spec = "ROUTE(IV); METABOLITE(BASIC); ALLOMETRY(WT); THETA(KME, 0.1); PARAMETER(CLM = KME * VM)"
    scaled = {name for name in bare_statistics(mflc.compile(spec).model()).thetas if name.startswith("ALLO_")}
    assert scaled == {"ALLO_CL", "ALLO_VC", "ALLO_VM"}
