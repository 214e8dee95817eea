"""CasADi's scalar instructions as LLVM IR.

Values, and with them every exp, log and branch, are the same in all directions and are computed once. What is left
for the loop over directions is multiplication and addition on vectors.
"""

import struct
from dataclasses import dataclass, field

import casadi as ca

from mflc.compiler.kernels.abi import LANES, MOVING
from mflc.compiler.kernels.builder import ROW, Port, SymbolicKernel

_VECTOR = f"<{LANES} x double>"
_ARITHMETIC = {ca.OP_ADD: "fadd", ca.OP_SUB: "fsub", ca.OP_MUL: "fmul", ca.OP_DIV: "fdiv"}
_COMPARISONS = {ca.OP_LT: "olt", ca.OP_LE: "ole", ca.OP_EQ: "oeq", ca.OP_NE: "une"}
_CALLS = {
    ca.OP_EXP: "exp",
    ca.OP_EXPM1: "expm1",
    ca.OP_LOG: "log",
    ca.OP_LOG1P: "log1p",
    ca.OP_ERF: "erf",
    ca.OP_POW: "pow",
    ca.OP_CONSTPOW: "pow",
    ca.OP_SQRT: "llvm.sqrt.f64",
    ca.OP_FABS: "llvm.fabs.f64",
    ca.OP_FMAX: "llvm.maxnum.f64",
    ca.OP_COPYSIGN: "llvm.copysign.f64",
}
DECLARATIONS = "\n".join(
    f"declare double @{name}(double{', double' * (name in ('pow', 'llvm.maxnum.f64', 'llvm.copysign.f64'))})"
    " nounwind willreturn memory(none)"
    for name in sorted(set(_CALLS.values()))
)


@dataclass
class _Program:
    """Instructions in order, each written once."""

    numbers: dict[str, str] = field(default_factory=dict)
    operands: dict[str, tuple[str, ...]] = field(default_factory=dict)
    vectors: set[str] = field(default_factory=set)
    looped: set[str] = field(default_factory=set)

    def add(self, text: str, *operands: str, vector: bool = False, looped: bool = False) -> str:
        text = text.format(*operands)
        name = self.numbers.setdefault(text, f"%v{len(self.numbers)}")
        self.operands[name] = operands
        if vector:
            self.vectors.add(name)
        if looped or not self.looped.isdisjoint(operands):
            self.looped.add(name)
        return name

    def spread(self, operand: str) -> str:
        if operand in self.vectors:
            return operand
        lane = self.add(f"insertelement {_VECTOR} poison, double {{}}, i32 0", operand)
        mask = f"<{LANES} x i32> zeroinitializer"
        return self.add(f"shufflevector {_VECTOR} {{}}, {_VECTOR} poison, {mask}", lane, vector=True)

    def arithmetic(self, operation: str, a: str, b: str) -> str:
        vector = a in self.vectors or b in self.vectors
        if operation == "fdiv" and vector and b not in self.vectors:
            operation, b = "fmul", self.arithmetic("fdiv", _literal(1), b)
        if vector:
            a, b = self.spread(a), self.spread(b)
        if operation in ("fadd", "fmul"):
            a, b = sorted((a, b))
        return self.add(f"{operation} contract nsz {_VECTOR if vector else 'double'} {{}}, {{}}", a, b, vector=vector)

    def holds(self, predicate: str, a: str, b: str) -> str:
        return self.add("uitofp i1 {} to double", self.add(f"fcmp {predicate} double {{}}, {{}}", a, b))

    def operate(self, code: int, a: str, b: str = "") -> str:
        zero, vector = _literal(0), (b or a) in self.vectors
        kind = _VECTOR if vector else "double"
        if code in _ARITHMETIC:
            return self.arithmetic(_ARITHMETIC[code], a, b)
        if code in _COMPARISONS:
            return self.holds(_COMPARISONS[code], a, b)
        if code in _CALLS:
            return self.add(
                f"call double @{_CALLS[code]}(double {{}}{', double {}' if b else ''})", *filter(None, (a, b))
            )
        match code:
            case ca.OP_NEG:
                return self.add(f"fneg contract nsz {kind} {{}}", a, vector=vector)
            case ca.OP_SQ:
                return self.arithmetic("fmul", a, a)
            case ca.OP_TWICE:
                return self.arithmetic("fmul", a, _literal(2))
            case ca.OP_INV:
                return self.arithmetic("fdiv", _literal(1), a)
            case ca.OP_NOT:
                return self.holds("oeq", a, zero)
            case ca.OP_AND | ca.OP_OR:
                both = self.holds("une", a, zero), self.holds("une", b, zero)
                return self.holds("une", self.arithmetic("fmul" if code == ca.OP_AND else "fadd", *both), zero)
            case ca.OP_SIGN:
                return self.arithmetic("fsub", self.holds("ogt", a, zero), self.holds("olt", a, zero))
            case ca.OP_IF_ELSE_ZERO:
                chosen = self.add("fcmp une double {}, 0.0", a)
                return self.add(f"select i1 {{}}, {kind} {{}}, {kind} zeroinitializer", chosen, b, vector=vector)
        raise ValueError(f"CasADi operation {code} has no lowering")

    def address(self, port: Port, slots: tuple[str, ...]) -> str:
        wire = self.add(f"getelementptr i64, ptr %wiring, i64 {slots.index(port.slot)}")
        start = self.add("load i64, ptr {}", wire)
        if port.slot == MOVING:
            start = self.add("add i64 {}, %at", start)
        if port.order <= 0:
            block = self.add(f"getelementptr double, ptr {'%row' if port.order == ROW else '%values'}, i64 {{}}", start)
            return self.add(f"getelementptr double, ptr {{}}, i64 {port.offset}", block)
        block = self.add(f"getelementptr [2 x {_VECTOR}], ptr %chunk, i64 {{}}", start, looped=True)
        return self.add(f"getelementptr {_VECTOR}, ptr {{}}, i64 {2 * port.offset + port.order - 1}", block)

    def needed(self, results: list[str]) -> set[str]:
        found: set[str] = set()
        while results:
            if (name := results.pop()) not in found:
                found.add(name)
                results += self.operands.get(name, ())
        return found


def _literal(value: float) -> str:
    return "0x" + struct.pack(">d", value).hex()


def slots_of(kernel: SymbolicKernel) -> tuple[str, ...]:
    return tuple(dict.fromkeys(port.slot for port in (*kernel.inputs, *kernel.outputs)))


def lower(name: str, kernel: SymbolicKernel) -> str:
    """The definition of a function with the signature that `abi` describes."""
    function, slots, program = kernel.function, slots_of(kernel), _Program()
    work: dict[int, str] = {}
    early: list[str] = []  # all loads come before all stores, so that a kernel may work in place
    stores: tuple[list[str], list[str]] = ([], [])
    for k in range(function.n_instructions()):
        code, sources, targets = (
            function.instruction_id(k),
            function.instruction_input(k),
            function.instruction_output(k),
        )
        if code == ca.OP_CONST:
            work[targets[0]] = _literal(function.instruction_constant(k))
        elif code == ca.OP_INPUT:
            port = kernel.inputs[sources[1]]
            kind = _VECTOR if port.order > 0 else "double"
            work[targets[0]] = program.add(
                f"load {kind}, ptr {{}}, align 8", program.address(port, slots), vector=port.order > 0
            )
            early += [work[targets[0]]] * (port.order <= 0)
        elif code == ca.OP_OUTPUT:
            port, value = kernel.outputs[targets[1]], work[sources[0]]
            address = program.address(port, slots)
            if port.order > 0:
                stores[1].append(f"store {_VECTOR} {program.spread(value)}, ptr {address}, align 8")
            else:
                stores[0].append(f"store double {value}, ptr {address}")
                early += [value, address]
        else:
            work[targets[0]] = program.operate(code, *(work[source] for source in sources))

    for_values = program.needed(early)
    blocks: tuple[list[str], list[str], list[str]] = ([], [], [])
    for text, result in program.numbers.items():
        blocks[0 if result in for_values else 2 if result in program.looped else 1].append(f"{result} = {text}")
    lines = [
        f"define void @{name}(ptr %values, ptr %taylor, i64 %stride, i64 %directions, "
        "ptr %wiring, ptr %row, i64 %at) nounwind {",
        *blocks[0],
        *stores[0],
        "%any = icmp sgt i64 %directions, 0",
        "br i1 %any, label %partials, label %done",
        "partials:",
        *blocks[1],
        "br label %loop",
        "loop:",
        f"%count = phi i64 [{LANES}, %partials], [%counted, %loop]",
        "%chunk = phi ptr [%taylor, %partials], [%following, %loop]",
        *blocks[2],
        *stores[1],
        f"%counted = add i64 %count, {LANES}",
        "%following = getelementptr double, ptr %chunk, i64 %stride",
        "%more = icmp slt i64 %count, %directions",
        "br i1 %more, label %loop, label %done",
        "done:",
        "ret void",
        "}",
    ]
    return "\n".join(lines)
