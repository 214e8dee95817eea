"""Text to candidates and models, and models back to text."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mflc
from mflc.compiler.candidates import describe
from mflc.compiler.model import CovariateEffect, Eta, Flow, Input, Setting, Theta
from mflc.compiler.writer import write
from mflc.grammar.formula import Name

PAPER = "ABSORPTION([FO,ZO,SEQ-ZO-FO]);LAGTIME([OFF,ON]);TRANSITS([0,1,3,10],DEPOT);PERIPHERALS(0..1)"


def model(text, route="ORAL"):
    return mflc.compile(text, route=route).model()


def etas(model):
    """Blocks in brackets, then the lone etas."""
    joined = model.iiv.joined
    lone = [eta.parameter for eta in model.iiv.etas if not any(eta.parameter in block for block in joined)]
    return " ".join([*(f"[{' '.join(block)}]" for block in joined), *lone])


@pytest.mark.parametrize(
    ("algorithm", "sizes"), [(None, [7, 14, 3]), ("exhaustive_stepwise", [7, 14, 6]), ("EXHAUSTIVE", [15])]
)
def test_paper_space(algorithm, sizes):
    expansion = mflc.expand(PAPER, algorithm=algorithm)
    assert [sum(layer.values()) for layer in expansion.layers] == sizes
    assert len(expansion.excluded) == 48 - 16


def test_exclusions_have_reasons():
    plan = mflc.expand("ABSORPTION([FO,ZO]);TRANSITS([0,3]);LAGTIME(*);EXCLUDE(LAGTIME(ON),ABSORPTION([ZO,INST]))").plan
    reasons = {describe(e.structure): e.reason for e in plan.excluded}
    assert reasons["1 cpt, ZO abs, 3 transits"] == "ABSORPTION(ZO) cannot be combined with transits"
    assert reasons["1 cpt, ZO abs, lag"] == "EXCLUDE(ABSORPTION(ZO), LAGTIME(ON))"
    assert plan.n_distinct == 3


def test_exclusion_cuts_no_candidate_off():
    plan = mflc.expand("ROUTE(IV);PERIPHERALS(0..3);EXCLUDE(PERIPHERALS([0,2]))").plan
    assert (plan.base.peripherals, [(c.structure.peripherals, c.parents) for c in plan]) == (1, [(3, (plan.base,))])


def test_exclusion_of_a_random_effect():
    assert len(mflc.compile("LAGTIME(*);PERIPHERALS(0..1);EXCLUDE(IIV(MDT,EXP),PERIPHERALS(1))")) == 3


@pytest.mark.parametrize(
    ("text", "route"),
    [
        ("ABSORPTION(FO)", "ORAL"),
        ("LAGTIME(*)", "ORAL"),
        ("ABSORPTION(INST)", "IV"),
        ("ABSORPTION(FO);DOSE(IV,cmt=5)", "IVORAL"),
        ("ROUTE(IVORAL);ABSORPTION(FO)", "IVORAL"),
        ("PERIPHERALS(1);TRANSITS(0)", None),
    ],
)
def test_route(text, route):
    assert mflc.compile(text).route == route


def test_no_route_is_an_error_once_it_is_needed():
    with pytest.raises(mflc.MflError, match="--route"):
        mflc.expand("PERIPHERALS(0..1)")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "[CL VC] MAT"),
        ("LAGTIME(ON)", "[CL VC] MAT"),
        ("ELIMINATION(MM);TRANSITS(2,NODEPOT)", "[CLMM VC] MDT"),
        ("ABSORPTION(WEIBULL)", "[CL VC]"),
        ("IIV([CL,VC],EXP)", "CL VC"),
        ("IIV(NONE)", ""),
        ("PERIPHERALS(1);IIV(@DISTRIBUTION,EXP);COVARIANCE(IIV,*)", "[QP1 VC VP1]"),
        ("COVARIANCE(IIV,@IIV);ERROR(IIV)", "[CL MAT VC]"),
        ("IIV([CL,VC],EXP);COVARIANCE(IIV,[CL,RUV]);ERROR(IIV)", "[CL RUV] VC"),
        ("PARAMETER(KA, MAT = 1/KA);INIT(POP_KA,1);IIV(@PK,EXP)", "CL KA VC"),
        ("COMPARTMENT(GUT);DOSE(GUT);FLOW(GUT->CENTRAL,GUT)", "[CL VC]"),
    ],
)
def test_random_effects_of_one_model(text, expected):
    assert etas(model(text)) == expected


@pytest.mark.parametrize(
    ("extra", "base", "last"),
    [
        ("", "[CL VC] MAT", "[CL VC] MAT MDT"),
        ("SEARCH(STRUCTURE,EXHAUSTIVE,iiv=NO_ADD)", "[CL VC] MAT", "[CL VC] MAT"),
        ("SEARCH(STRUCTURE,iiv=ADD_DIAGONAL)", "[CL VC] MAT", "[CL VC] MAT MDT QP1 VP1"),
        ("SEARCH(STRUCTURE,iiv=FULLBLOCK)", "[CL VC] MAT", "[CL MAT MDT QP1 VC VP1]"),
        ("IIV([CL,QP1],EXP)", "CL", "CL QP1"),
        ("IIV(CL,EXP);SEARCH(STRUCTURE,iiv=ABSORPTION_DELAY)", "CL", "CL MDT"),
    ],
)
def test_iiv_strategies(extra, base, last):
    models = list(mflc.compile("LAGTIME(*);PERIPHERALS(0..1);" + extra))
    assert (etas(models[0]), etas(models[-1])) == (base, last)


def test_bioavailability_has_a_logit_eta():
    assert Eta("BIO", "LOG") in model("", "IVORAL").iiv.etas


def test_what_is_written_out_overrides_a_symbol():
    found = model("IIV(@PK,EXP);IIV(CL,ADD);COVARIATE(@IIV,[WT,AGE],EXP);COVARIATE(CL,WT,POW,+)", "IV")
    assert found.iiv.etas == (Eta("CL", "ADD"), Eta("VC"))
    assert found.covariates[:2] == (CovariateEffect("CL", "AGE", "EXP"), CovariateEffect("CL", "WT", "POW", "+"))
    assert len(found.covariates) == 4


@pytest.mark.parametrize(
    ("amount", "concentration", "scale"),
    [("mg", "ng/mL", 1000), ("mg", "µg/mL", 1), ("ug", "mg/L", 0.001), ("mg/kg", "mg/dL", 0.1), ("umol", "nM", 1000)],
)
def test_units_make_volumes_litres(amount, concentration, scale):
    assert model(f'UNITS(AMT = "{amount}", DV = "{concentration}")').data.scale == scale


def test_open_language():
    found = model(
        """COLUMN(LOG_DV = lndv); DERIVE(A = B * 2, B = B + 1); BLQ(M3, 0.5)
        THETA(K0, -1e-2, upper = 0); FIX(K0); INIT(POP_CL, 2); FIX(POP_CL)
        COMPARTMENT(R); FLOW(IN -> R, K0); DOSE(ORAL, lag = 1); DOSE(ORAL, cmt = 3)"""
    )
    assert (found.data.roles, found.data.log_dv, found.error.form) == ((("DV", "LNDV"),), True, "LTBS")
    assert ([name for name, _ in found.data.derived], found.data.blq, found.data.lloq) == (["B", "A"], "M3", 0.5)
    assert found.definitions.thetas == (Theta("K0", upper=0),)
    assert found.settings == (Setting("K0", -0.01, True), Setting("POP_CL", 2, True))
    assert found.definitions.flows == (Flow(None, "R", Name("K0")),)
    assert replace(found.definitions.inputs[0], lag=None) == Input("ORAL", 3)
    assert model("ERROR(sd = F + 1)").error.variance == (Name("F") + 1) ** 2


def test_setting_applies_where_its_parameter_exists():
    assert [len(m.settings) for m in mflc.compile("LAGTIME(*);INIT(POP_MDT,1)")] == [0, 1]


# One choice from each row makes a valid spec.
ROWS = [
    ["ROUTE(ORAL)", "ROUTE(IVORAL)"],
    ["", "ABSORPTION([FO,ZO])", "ABSORPTION(SEQ-ZO-FO);ABSORPTION(FO)"],
    ["", "TRANSITS([0,2],*)", "TRANSITS(N);TRANSITS(3)", "LAGTIME(*)"],
    ["", "PERIPHERALS(1..2)", "ELIMINATION(MIX-FO-MM);ELIMINATION(ZO)"],
    [
        "",
        "IIV(NONE)",
        "IIV(@PK,EXP);IIV(VC,PROP);COVARIANCE(IIV,*);TRANSFORM(VC,MANLY)",
        "SEARCH(STRUCTURE,iiv=FULLBLOCK)",
    ],
    ["", "IOV([VC,MAT],EXP);COVARIANCE(IOV,[MAT,VC]);COLUMN(OCC=VISIT)"],
    ["", "ERROR(POWER);ERROR([IIV,AUTOCORRELATED])", "ERROR(LTBS,sd=SD*F^-1);THETA(SD,0.1,lower=0);FIX(SD)"],
    ["", 'ERROR(by="a b");ERROR(TIME_VARYING);REFERENCE(TAD,2)', 'COLUMN(LOG_DV="ln.c");BLQ(M4,1e-7)'],
    [
        "",
        "ALLOMETRY(WT,0.00001);COVARIATE(VC,CRCL-2,LIN,+)",
        'COVARIATE(VC,S,CAT);REFERENCE(S,"f""");INIT(POP_VCS_M,-.1)',
    ],
    ["", 'UNITS(AMT="mg");UNITS(DV="ng/mL");DERIVE(Z=1);DERIVE(A=Z);FILTER(A>0);FILTER(NOT B);ESTIMATION(FOCE)'],
    ["", "PARAMETER(KA);PARAMETER(MAT=1/KA);INIT(POP_KA,1);DOSE(ORAL,bioavailability=BIO);FIX(POP_VC)"],
    ["", "COMPARTMENT(E,initial=2);FLOW(E->OUT,E);FLOW(IN->E,CENTRAL);PREDICTION(E);DOSE(E,cmt=7,lag=1);DOSE(E,cmt=7)"],
]
SPECS = st.tuples(*map(st.sampled_from, ROWS)).map(lambda rows: ";".join(filter(None, rows)).split(";"))
QUICK = settings(derandomize=True, deadline=None, max_examples=40)


@QUICK
@given(SPECS, st.integers(0, 99), st.floats(1e-300, 1e300))
def test_written_model_compiles_to_itself(statements, pick, value):
    space = mflc.compile("\n".join([*statements, f"INIT(POP_VC, {value!r})"]))
    chosen = space.model(space.structures[pick % len(space)])
    assert list(mflc.compile(write(chosen))) == [chosen]


@QUICK
@given(SPECS, st.randoms(use_true_random=False))
def test_statement_order_and_repetition_do_not_matter(statements, random):
    shuffled = random.sample([*statements, statements[-1]], len(statements) + 1)
    first, second = mflc.compile("\n".join(statements)), mflc.compile("\n".join(shuffled))
    assert (first, first.plan, list(first)) == (second, second.plan, list(second))
