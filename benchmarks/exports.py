"""Checks exports in their targets: nlmixr2 evaluates each at mflc's estimates, and Pharmpy reads control streams."""

import contextlib
import io
import json
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
import pandas as pd

import mflc
from benchmarks.shared import (
    HERE,
    ROOT,
    dataset,
    header,
    nlmixr2_option,
    pharmpy_option,
    reference_option,
    row,
    rscript,
    timed,
)
from mflc.compiler.model import Structure

PREDICTIONS, OFV = 1e-5, 0.1


@dataclass(frozen=True)
class Case:
    title: str
    dataset: str  # its name, a file of examples/, or its rows with white space between them
    spec: str
    subjects: int = 16
    recognised: bool = True  # whether Pharmpy has a name for the structure
    fitted: bool = True  # if not, only predictions are compared
    bilinear: bool = False  # a rate is the product of two amounts, which Pharmpy misreads
    bimodal: bool = False  # a subject has two modes, so nlmixr2 also starts from mflc's etas


_ORAL = "ROUTE(ORAL); ERROR(COMBINED); "
_TARGET = "ROUTE(IV); PREDICTION(TARGET_TOT, dvid = 2); "
_DUAL = """PARAMETER(FRACTION = EXPIT(SPLIT)); THETA(SPLIT, 0.5); PARAMETER(SPAN); FIX(POP_SPAN, 3.3)
DOSE(ORAL, bioavailability = FRACTION); DOSE(CENTRAL, bioavailability = 1 - FRACTION, duration = SPAN)"""
_EVENTS = "IIV(NONE); INIT(POP_CL, 1.1); INIT(POP_VC, 20); INIT(POP_MAT, 0.7); ERROR(ADD); INIT(SIGMA_ADD, 1); "
_ROUTES = """ROUTE(IVORAL); DERIVE(FRACTION = BIO); DERIVE(DELAY = LAG); DERIVE(DV = 1)
DOSE(ORAL, bioavailability = 1); DOSE(IV, bioavailability = FRACTION, lag = DELAY, duration = MODEL_DUR)"""
CASES = {
    "lag": Case("Lag, combined error", "theophylline", _ORAL + "LAGTIME(ON)"),
    "zo": Case(
        "Zero-order absorption, additive error", "theophylline", "ABSORPTION(ZO); ERROR(ADD); IIV([CL, VC], EXP)"
    ),
    "seq": Case("Sequential absorption", "theophylline", _ORAL + "ABSORPTION(SEQ-ZO-FO)"),
    "transits": Case("3 transits, 1 peripheral", "warfarin_pk", _ORAL + "TRANSITS(3); PERIPHERALS(1)"),
    "mm": Case("Michaelis-Menten elimination", "acop_oral_1cpt_mm", "ROUTE(ORAL); ELIMINATION(MM); FILTER(SD == 1)", 8),
    "covariates": Case(
        "Many boluses, power and categorical covariates",
        "phenobarbital",
        "ROUTE(IV); DERIVE(LOW = APGR < 5); COVARIATE([CL, VC], WT, POW); COVARIATE(VC, LOW, CAT); IIV([CL, VC], EXP)",
        59,
    ),
    "infusion": Case(
        "Infusion, 2 peripherals, allometry, LTBS",
        "mavoglurant",
        'ROUTE(IV); PERIPHERALS(2); ALLOMETRY(WT); ERROR(LTBS); UNITS(AMT = "mg", DV = "ng/mL")',
    ),
    "steady": Case("Steady state, IOV", "moxonidine", _ORAL + "IOV(CL, EXP); COVARIATE(CL, CRCL, LIN)"),
    "addl": Case(
        "ADDL, transits without depot, power error",
        "ethambutol_addl",
        "TRANSITS(2, NODEPOT); ERROR(POWER)",
        bimodal=True,
    ),
    "ivoral": Case("IV and oral, bioavailability", "midazolam_oral_iv", "ROUTE(IVORAL); PERIPHERALS(1)"),
    "mixed": Case(
        "Mixed elimination, Box-Cox, eta on the error",
        "warfarin_pk",
        _ORAL + "ELIMINATION(MIX-FO-MM); TRANSFORM(CL, BOXCOX); ERROR(IIV); ERROR(TIME_VARYING);"
        "THETA(POP_KM, 5, lower = 0, upper = 100)",
    ),
    "weibull": Case("Weibull absorption", "theophylline", _ORAL + "ABSORPTION(WEIBULL)", recognised=False),
    "savic": Case("Estimated number of transits", "warfarin_pk", _ORAL + "TRANSITS(N)", recognised=False),
    "dual": Case("A split dose of the user's", "theophylline", _ORAL + _DUAL, recognised=False),
    "own": Case(
        "A fixed block, an error of the user's",
        "warfarin_pk",
        """ROUTE(ORAL); FIX(IIV_CL, 0.07); FIX(IIV_VC, 0.05); FIX(IIV_CL_IIV_VC, 0.01)
        THETA(SD_ADD, 0.5, lower = 0); THETA(SD_PROP, 0.1, lower = 0); ERROR(sd = SD_ADD + SD_PROP * F)""",
    ),
    "response": Case(
        "An indirect response, an error for each output",
        "warfarin_pkpd",
        _ORAL + "INDIRECTEFFECT(EMAX, PRODUCTION); ERROR(ADD, dvid = 2); IIV([CL, VC, B, EC_50], EXP)",
        recognised=False,
    ),
    "metabolite": Case(
        "A presystemic metabolite with a peripheral",
        "metabolite.csv",
        "ROUTE(ORAL); METABOLITE(PSC); PERIPHERALS(1, MET); IIV([CL, VC, CLM], EXP)",
        recognised=False,
    ),
    "tmdd": Case(
        "Full binding with total target, LTBS",
        "tmdd.csv",
        _TARGET + "TMDD(FULL); IIV([CL, R_0], EXP); ERROR(LTBS)",
        9,
        recognised=False,
        bilinear=True,
    ),
    "qss": Case(
        "QSS binding with total target", "tmdd.csv", _TARGET + "TMDD(QSS); IIV(NONE)", recognised=False, fitted=False
    ),
    "censored": Case("BLQ by M4", "ferx_blq", _ORAL + "BLQ(M4)", fitted=False),
    "order": Case(
        "Troughs, resets, two inputs to one compartment",
        """ID,TIME,EVID,AMT,CMT,ADDL,II,SEX a,0,0,0,0,0,0,F a,0,1,90,1,0,0,F a,1,0,0,0,0,0,F a,6,0,0,0,0,0,F
        a,6,1,50,2,0,0,F a,6,0,0,0,0,0,F a,6.5,1,70,1,0,0,F a,7,0,0,0,0,0,F a,9,1,50,2,5,4,F a,14,0,0,0,0,0,F
        a,0,4,40,2,0,0,F a,20,0,0,0,0,0,F b,-3,1,90,1,0,0,M b,-2,0,0,0,0,0,M b,5,0,0,0,0,0,M""",
        _EVENTS + "DERIVE(DV = 1); ROUTE(IVORAL); ABSORPTION(ZO); COVARIATE(CL, SEX, CAT); INIT(POP_CLSEX_M, 0.4)",
        recognised=False,
        fitted=False,
    ),
    "baseline": Case(
        "Repeated Weibull doses, a response with a baseline",
        "ID,TIME,AMT,ADDL,II 1,8,0,0,0 1,9,90,2,3 1,10,0,0,0 1,13,0,0,0 1,20,0,0,0 2,1,50,0,0 2,3,0,0,0",
        """IIV(NONE); ERROR(ADD); DERIVE(DV = AMT == 0); ABSORPTION(WEIBULL); INIT(POP_CL, 2); INIT(POP_VC, 20)
        INIT(POP_K, 2); INIT(POP_LAMBDA, 3); COMPARTMENT(E, initial = 3); FLOW(IN -> E, 1 + CENTRAL / VC)
        FLOW(E -> OUT, 0.2 * E); PREDICTION(E)""",
        recognised=False,
        fitted=False,
    ),
    "events": Case("Dosing scenarios", "../dosing/events", _EVENTS + _ROUTES, 99, recognised=False, fitted=False),
    "varying": Case(
        "A covariate that changes",
        "../dosing/time_varying",
        _EVENTS + "ROUTE(ORAL); DERIVE(DV = 1); PARAMETER(CL = POP_CL * (WT / 70)^0.75)",
        fitted=False,
    ),
}


@dataclass(frozen=True)
class Expected:
    fit: mflc.Fit
    predictions: pd.DataFrame
    warnings: tuple[mflc.Diagnostic, ...]


def prepare(case: Case, reference: Path, folder: Path) -> Expected:
    rows = io.StringIO("\n".join(case.dataset.split()))
    path = ROOT / "examples" / case.dataset if case.dataset.endswith(".csv") else dataset(reference, case.dataset)
    data = pd.read_csv(rows if "," in case.dataset else path)
    data = data[data["ID"].isin(data["ID"].unique()[: case.subjects])]
    fit = mflc.fit(case.spec, data, evaluate=not case.fitted)
    warnings = mflc.export(fit.mfl, "nlmixr2", data, out=folder / "nlmixr2").warnings
    mflc.export(fit.mfl, "nonmem", data, out=folder / "nonmem")
    if case.bimodal:
        pd.DataFrame(fit.estimate.etas).to_csv(folder / "nlmixr2/etas.csv", index=False)
    if case.recognised:
        (folder / "nonmem/recognised").touch()
    with contextlib.suppress(mflc.MflError):
        mflc.export(fit.mfl, "pharmpy", out=folder / "nonmem")
    return Expected(fit, mflc.predict(fit.mfl, data), warnings)


def in_nlmixr2(case: Case, expected: Expected, folder: Path) -> tuple[list[str], bool]:
    result = json.loads((folder / "result.json").read_text())
    if "error" in result:
        return [result["error"], "", ""], False
    ours, theirs = expected.predictions["PRED"].to_numpy(), np.array(result["predictions"], float)
    constant = [re.search(r"minus (\S+)", w.message) for w in expected.warnings if w.code == "export-differs"]
    offset = sum(float(match[1]) for match in constant if match)
    if len(ours) != len(theirs):  # samples before any drug are exported unscored
        ours, theirs = ours[ours != 0], theirs[theirs != 0]
    error = np.max(np.abs(theirs - ours) / np.maximum(np.abs(ours), 1e-6 * ours.max()))
    if not case.fitted:
        return [f"{error:.0e}", "", ""], bool(error <= PREDICTIONS)
    difference = result["ofv"] + offset - expected.fit.ofv
    shown = f"{difference:+z.3f}"
    if case.bimodal:
        difference = result["restarted"] + offset - expected.fit.ofv
        shown += f"; from mflc's etas {difference:+z.3f}"
    passed = bool(error <= PREDICTIONS and abs(difference) <= OFV)
    return [f"{error:.0e}", f"{expected.fit.ofv:.3f}", shown], passed


def slopes(fit: mflc.Fit, record: dict[str, float]) -> dict[str, float]:
    """At the point that exports_pharmpy.py takes."""
    model = mflc.functions(fit.model)
    levels = {f'[{name} == "{x:g}"]': 1.0 for name, x in record.items()}
    covariates = [(record | levels).get(name, 0.0) for name in model.covariates]
    p = model.individual([fit.parameters[name] for name in model.thetas], 0, covariates)[0]
    amounts = [sum(name.encode()) % 17 + 1 for name in model.states]
    return dict(zip(model.states, model.rhs(amounts, 0, p).elements(), strict=True))


def in_pharmpy(case: Case, expected: Expected, folder: Path) -> tuple[list[str], bool]:
    result, fit = json.loads((folder / "read.json").read_text()), expected.fit
    routine = re.findall(r"ADVAN\d+", (folder / "model.ctl").read_text())[0]
    if "error" in result:
        return [routine, result["error"]], False
    # A model without etas has a variance fixed at 0, and one with an error of the user's a variance fixed at 1.
    values = {name: value for name, value in result["values"].items() if name not in ("OMEGA_1_1", "SIGMA_1_1")}
    faults = [
        name
        for name in values.keys() | fit.parameters.keys()
        if not np.isclose(values.get(name, np.nan), fit.parameters.get(name, np.nan), rtol=1e-7, atol=1e-7)
        or (name in result["fixed"]) != (name in fit.estimate.fixed)
    ]
    stated = {atom.partition("(")[0]: atom for atom in (*str(Structure()).split(";"), *result["features"])}
    structure = fit.model.structure
    if not structure.depot:  # Pharmpy's reader counts the compartment that takes the depot's place
        stated["TRANSITS"] = re.sub(r"\d+", lambda count: str(int(count[0]) - 1), stated["TRANSITS"])
    if case.recognised:
        faults += set(str(structure).split(";")) - set(stated.values())
    record = pd.read_csv(folder / "data.csv").iloc[0].to_dict()
    ours = slopes(fit, record) if result["slopes"] and not case.bilinear else {}
    faults += [f"d{name}/dt" for name, x in ours.items() if not np.isclose(result["slopes"].get(name, np.nan), x)]
    verdict = ", ".join(["features"] * case.recognised + ["ODEs"] * bool(ours) + ["parameters"])
    return [routine, f"differs in {', '.join(faults)}" if faults else verdict], not faults


@click.command(help=__doc__)
@reference_option
@nlmixr2_option
@pharmpy_option
@click.option("--keep", type=click.Path(path_type=Path), help="A new folder in which to leave the exports.")
@click.argument("names", type=click.Choice(list(CASES)), nargs=-1)
def main(reference: Path, nlmixr2: Path | None, pharmpy: Path | None, keep: Path | None, names: tuple[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root, cases = (keep or Path(scratch)).resolve(), {name: CASES[name] for name in names or CASES}
        expected = {name: prepare(case, reference, root / name) for name, case in cases.items()}
        titles, checks = ["Model"], []
        if nlmixr2:
            rscript(nlmixr2, "exports.R", *(root / name / "nlmixr2" for name in cases))
            titles += ["Predictions", "mflc's OFV", "nlmixr2's minus it"]
            checks.append((in_nlmixr2, "nlmixr2"))
        if pharmpy:
            folders = (root / name / "nonmem" for name in cases)
            timed(pharmpy / "bin/python", HERE / "exports_pharmpy.py", *folders)
            titles += ["Routine", "Pharmpy reads the same"]
            checks.append((in_pharmpy, "nonmem"))
        header(*titles)
        passed = True
        for name, case in cases.items():
            results = [check(case, expected[name], root / name / target) for check, target in checks]
            row(case.title, *(cell for cells, _ in results for cell in cells))
            passed &= all(ok for _, ok in results)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
