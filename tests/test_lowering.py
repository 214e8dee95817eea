"""Machine code against CasADi's interpreter, and the cache that keeps it."""

import ctypes
import itertools

import numpy as np
import pytest
from scipy import special

import mflc
from mflc.compiler.kernels import native
from mflc.compiler.kernels.abi import LANES, MOVING
from mflc.compiler.kernels.builder import ROW, Builder
from mflc.compiler.kernels.generate import symbolic_kernels
from mflc.compiler.kernels.requests import FormulaRequest, LikelihoodRequest, StructureRequest, kernels_for
from mflc.compiler.kernels.translate import log_normal_cdf
from mflc.compiler.statistics import VARIANCES
from mflc.compiler.system import system_of
from mflc.grammar.formula import Name, apply

BLOCK, CHUNKS, AT = 100, 2, 7
POINTER, WORD = ctypes.c_void_p, ctypes.c_int64
KERNEL = ctypes.CFUNCTYPE(None, POINTER, POINTER, WORD, WORD, POINTER, POINTER, WORD)
X, Y, Z = map(Name, "XYZ")


def structure(text, **options):
    return StructureRequest(system_of(mflc.compile(text).model()), **options)


FORMULAS = (
    *(apply(name, X / 2) for name in ("EXP", "LOG", "SQRT", "EXPIT", "LOGIT", "LGAMMA")),
    *(apply(name, X - Y) for name in ("ABS", "EXPREL")),
    *(apply(name, X, Y) * Z for name in ("MIN", "MAX", "<", "<=", ">", ">=", "==", "!=")),
    *(apply("IF", apply(name, apply("<", X, Y), apply("NOT", apply("<", Y, Z))), X, Y**2) for name in ("AND", "OR")),
    X**Y / Z**3 - X**0.75,
)
REQUESTS = {
    "formulas": FormulaRequest(FORMULAS, ("Z",)),
    "closed form": structure("TRANSITS(2); PERIPHERALS(1)", infused=True, steady=True, varying=True),
    "corners": structure("ABSORPTION(ZO); LAGTIME(ON); PERIPHERALS(1)", infused=True),
    "cumulative": structure("ABSORPTION(WEIBULL)"),
    "density": structure("ROUTE(IVORAL); TRANSITS(N); ELIMINATION(MM)", infused=True),
    "censored": LikelihoodRequest(VARIANCES["POWER"], censoring="M4"),
    "autocorrelated": LikelihoodRequest(VARIANCES["ADD"], logarithmic=True, autocorrelated=True, channels=2),
}


@pytest.mark.parametrize("kind", REQUESTS)
def test_machine_code_computes_what_casadi_does(kind):
    generator = np.random.default_rng(0)
    compiled = kernels_for(REQUESTS[kind]).by_name
    for name, kernel in symbolic_kernels(REQUESTS[kind])[0].items():
        slots = compiled[name].slots
        wiring = BLOCK * generator.permutation(len(slots))

        def place(port, slots=slots, wiring=wiring):
            return wiring[slots.index(port.slot)] + port.offset + AT * (port.slot == MOVING)

        for chunks in (0, *[CHUNKS] * 5):
            values, row = generator.uniform(0.3, 1.5, (2, BLOCK * len(slots) + 1))
            taylor = generator.normal(size=(CHUNKS, len(values), 2, LANES))
            expected_values, expected_taylor = values.copy(), taylor.copy()
            for chunk, lane in itertools.product(range(CHUNKS), range(LANES)):
                sources = {ROW: row, 0: values, 1: taylor[chunk, :, 0, lane], 2: taylor[chunk, :, 1, lane]}
                results = kernel.function([sources[port.order][place(port)] for port in kernel.inputs])
                for port, result in zip(kernel.outputs, results.full().ravel(), strict=True):
                    if not port.order:
                        expected_values[place(port)] = result
                    elif chunks:
                        expected_taylor[chunk, place(port), port.order - 1, lane] = result
            addresses = [array.ctypes.data for array in (values, taylor, wiring, row)]
            KERNEL(compiled[name].address)(*addresses[:2], taylor[0].size, chunks * LANES, *addresses[2:], AT)
            assert np.isfinite(expected_values).all(), name
            np.testing.assert_allclose(values, expected_values, 1e-8, 1e-11, err_msg=name)
            np.testing.assert_allclose(taylor, expected_taylor, 1e-8, 1e-9, err_msg=name)


def computed(kernel, points):
    """A one-variable kernel's value and two derivatives."""
    results = [kernel.function([(x, 1, 0)[port.order] for port in kernel.inputs]).full().ravel() for x in points]
    return np.array(results).T


def test_special_functions_are_scipys():
    def of(name):
        return symbolic_kernels(FormulaRequest((apply(name, X),)))[0]["formulas"]

    x = np.geomspace(1e-3, 1e3, 50)
    expected = special.gammaln(x), special.digamma(x), special.polygamma(1, x)
    np.testing.assert_allclose(computed(of("LGAMMA"), x), expected, 1e-10, 1e-12)

    x = np.array([-30, -0.021, -0.019, -1e-9, 0, 1e-9, 0.019, 0.021, 30])
    expected = [special.hyp1f1(k + 1, k + 2, x) / (k + 1) for k in range(3)]
    np.testing.assert_allclose(computed(of("EXPREL"), x), expected, 1e-9)

    builder, x = Builder(), np.array([-300, -40, -8, -3.001, -2.999, 0, 2, 9, 40])
    hazard = np.exp(-(x**2) / 2 - special.log_ndtr(x)) / np.sqrt(2 * np.pi)
    found = computed(builder.kernel({"result": log_normal_cdf(builder, builder.jet("x"))}), x)
    np.testing.assert_allclose(found, [special.log_ndtr(x), hazard, -hazard * (x + hazard)], 1e-6, 1e-14)


@pytest.fixture
def new_process(tmp_path, monkeypatch):
    """Loads code that returns a number, as a new process would. Gives that number, and whether it was built."""
    monkeypatch.setenv("MFLC_CACHE_DIR", str(tmp_path / "cache"))

    def load(number):
        built = []

        def build():
            built.append(number)
            return native.compile_ir(f"define i64 @number() {{ ret i64 {number} }}", ("number",), {})

        monkeypatch.setattr(native, "_loaded", {})
        library = native.load(f"the number {number}", build)
        return ctypes.CFUNCTYPE(WORD)(library.addresses["number"])(), bool(built)

    return load


def test_code_is_built_once(new_process):
    assert [new_process(n) for n in (1, 1, 2, 1)] == [(1, True), (1, False), (2, True), (1, False)]


@pytest.mark.parametrize("kept", [0, 30, 65, 100, -1])
def test_a_truncated_entry_is_rebuilt(new_process, kept):
    new_process(1)
    (entry,) = native.cache_folder().iterdir()
    entry.write_bytes(entry.read_bytes()[:kept])
    assert [new_process(1), new_process(1)] == [(1, True), (1, False)]


def test_another_models_entry_is_never_run(new_process):
    new_process(1)
    (first,) = native.cache_folder().iterdir()
    new_process(2)
    (second,) = set(native.cache_folder().iterdir()) - {first}
    first.write_bytes(second.read_bytes())
    assert new_process(1) == (1, True)


def test_a_cache_that_cannot_be_written_costs_only_time(new_process):
    native.cache_folder().write_text("a file where the folder should be")
    assert [new_process(1), new_process(1)] == [(1, True), (1, True)]
