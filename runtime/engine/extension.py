"""Teaches Numba to read a Machine in place and to call kernels.

Numba's own arrays would be passed by value and counted by reference. Through one pointer, the driver compiles
faster and needs nothing of Numba at run time.
"""

# Numba's extension API has no annotations.
# mypy: disable-error-code="no-untyped-call, untyped-decorator, override"

import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, registry
from numba.core.typing import templates

from mflc.compiler.kernels.abi import WIDTH
from mflc.runtime.arrays import Floats, Integers
from mflc.runtime.engine.machine import LAYOUT, Machine

_Function = TypeVar("_Function", bound=Callable[..., Any])
_WORD, _DOUBLE = ir.IntType(64), ir.DoubleType()


class _MachineType(types.Opaque):
    pass


class _Table(types.Opaque):
    """An array field. Indices are neither wrapped nor checked."""

    def __init__(self, item: types.Type) -> None:
        self.item = item
        super().__init__(f"Table({item})")


MACHINE = _MachineType("Machine")
_TYPES: dict[Any, Any] = {
    int: types.int64,
    float: types.float64,
    Floats: _Table(types.float64),
    Integers: _Table(types.int64),
}
_TYPES |= {bool: types.boolean, None: types.none, Machine: MACHINE}
for _kind in (_MachineType, _Table):
    extending.register_model(_kind)(extending.models.OpaqueModel)


class _Dispatcher(registry.CPUDispatcher):
    """Numba would compile a function anew for each constant that is passed to it."""

    declared: Any

    def compile(self, sig: Any = None) -> Any:
        return super().compile(self.declared)


def compiled(function: _Function) -> _Function:
    """Marks a function of the driver. It is compiled once, for the types of its annotations."""
    *arguments, result = (_TYPES[kind] for kind in function.__annotations__.values())
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    dispatcher = _Dispatcher(function, targetoptions={"nopython": True, "fastmath": {"contract", "nsz"}, **options})
    dispatcher.declared = result(*arguments)
    return cast(_Function, dispatcher)


def _field(builder: Any, machine: Any, name: str, kind: Any = _WORD) -> Any:
    return builder.gep(builder.bitcast(machine, kind.as_pointer()), [_WORD(LAYOUT[name][1])])


def _word(builder: Any, table: Any, index: int, kind: Any = _WORD) -> Any:
    word = builder.load(builder.gep(builder.bitcast(table, kind.as_pointer()), [_WORD(index)]))
    word.set_metadata("invariant.load", builder.module.add_metadata([]))
    return word


def _apart(builder: Any, access: Any, place: Any) -> Any:
    """Tells LLVM that no two fields overlap, nor tables of different types, which spares it many loads."""
    module = builder.module
    kind = module.add_metadata([str(place), module.add_metadata(["Machine"]), _WORD(0)])
    access.set_metadata("tbaa", module.add_metadata([kind, kind, _WORD(0)]))
    return access


def _element(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    (table_type, index_type, *_), (table, index, *_) = signature.args, arguments
    several = isinstance(index_type, types.BaseTuple)
    indices = cgutils.unpack_tuple(builder, index) if several else [index]
    flat = indices[0]
    for dimension, position in enumerate(indices[1:], 1):
        flat = builder.add(builder.mul(flat, _word(builder, table, dimension)), position)
    return builder.gep(_word(builder, table, 0, context.get_value_type(table_type.item).as_pointer()), [flat])


@templates.infer_getattr
class _Fields(templates.AttributeTemplate):
    key = _MachineType

    def generic_resolve(self, machine: types.Type, name: str) -> types.Type | None:
        return _TYPES[LAYOUT[name][0]] if name in LAYOUT else None


@extending.lower_getattr_generic(_MachineType)
def _get_field(context: Any, builder: Any, _: Any, machine: Any, name: str) -> Any:
    kind = _TYPES[LAYOUT[name][0]]
    if isinstance(kind, _Table):
        return builder.bitcast(_field(builder, machine, name), cgutils.voidptr_t)
    return _apart(builder, builder.load(_field(builder, machine, name, context.get_value_type(kind))), name)


@extending.lower_setattr_generic(_MachineType)
def _set_field(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    kind = _TYPES[LAYOUT[name][0]]
    value = context.cast(builder, arguments[1], signature.args[1], kind)
    _apart(builder, builder.store(value, _field(builder, arguments[0], name, value.type)), name)


@templates.infer_global(operator.getitem)
class _GetItem(templates.AbstractTemplate):
    def generic(self, arguments: Any, _: Any) -> Any:
        return arguments[0].item(*arguments) if isinstance(arguments[0], _Table) else None


@templates.infer_global(operator.setitem)
class _SetItem(templates.AbstractTemplate):
    def generic(self, arguments: Any, _: Any) -> Any:
        table, index, _ = arguments
        return types.none(table, index, table.item) if isinstance(table, _Table) else None


@extending.lower_builtin(operator.getitem, _Table, types.Any)
def _get_item(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return _apart(builder, builder.load(_element(context, builder, signature, arguments)), signature.args[0])


@extending.lower_builtin(operator.setitem, _Table, types.Any, types.Any)
def _set_item(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    _apart(builder, builder.store(arguments[2], _element(context, builder, signature, arguments)), signature.args[0])
    return context.get_dummy_value()


@extending.intrinsic
def _call(_: Any, machine: Any, call: Any, record: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        def row(name: str, index: Any, kind: Any) -> Any:
            table = _field(builder, arguments[0], name)
            return builder.gep(
                _word(builder, table, 0, kind.as_pointer()), [builder.mul(index, _word(builder, table, 1))]
            )

        wiring = row("wiring", arguments[1], _WORD)
        passed = [
            *(row(name, _WORD(0), _DOUBLE) for name in ("values", "taylor")),
            *(builder.load(_field(builder, arguments[0], name)) for name in ("stride", "directions")),
            builder.gep(wiring, [_WORD(1)]),
            row("rows", arguments[2], _DOUBLE),
            arguments[3],
        ]
        kernel = ir.FunctionType(ir.VoidType(), [argument.type for argument in passed])
        builder.call(builder.inttoptr(builder.load(wiring), kernel.as_pointer()), passed)
        return context.get_dummy_value()

    return types.none(machine, types.int64, types.int64, types.int64), generate


@extending.intrinsic
def _blend(_: Any, table: Any, target: Any, a: Any, x: Any, b: Any, y: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        table, target, a, x, b, y = arguments
        vector = ir.VectorType(_DOUBLE, WIDTH)

        def place(index: Any) -> Any:
            element = builder.gep(_word(builder, table, 0, _DOUBLE.as_pointer()), [index])
            return builder.bitcast(element, vector.as_pointer())

        def term(factor: Any, index: Any) -> Any:
            lane = builder.insert_element(vector(None), factor, _WORD(0))
            spread = builder.shuffle_vector(lane, lane, ir.VectorType(ir.IntType(32), WIDTH)(None))
            return builder.fmul(spread, builder.load(place(index), align=8))

        _apart(builder, builder.store(builder.fadd(term(a, x), term(b, y)), place(target), align=8), signature.args[0])
        return context.get_dummy_value()

    return types.none(table, types.int64, *(types.float64, types.int64) * 2), generate


# blend(table, target, a, x, b, y) sets WIDTH elements from `target` on to a times those at x plus b times those at y.
blend = cast(Callable[[Floats, int, float, int, float, int], None], _blend)
# run(m, call, record, at) runs the kernel in that row of the wiring table, on that record's data.
run = cast(Callable[[Machine, int, int, int], None], _call)
