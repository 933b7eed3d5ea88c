"""Raw memory, atomics and calls by address for Numba, and the way out of Numba to plain LLVM code."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])
WORD, HALF_WORD = ir.IntType(64), ir.IntType(32)
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}


def inline(function: Function) -> Function:
    return cast(Function, njit(forceinline=True, **_OPTIONS)(function))


def export(function: Callable[..., None], symbol: str) -> str:
    """LLVM code for a C function of 64-bit words, which runs in a process that never imports Numba."""
    count = function.__code__.co_argcount
    compiled = njit(types.void(*[types.int64] * count), **_OPTIONS)(function)
    (result,) = compiled.overloads.values()
    words = ", ".join(f"i64 %word{index}" for index in range(count))
    # Numba's own functions first take the places for their result and for an exception.
    return f"""{result.library.get_llvm_str()}
define void @{symbol}({words}) nounwind {{
  %unused = alloca ptr
  call i32 @"{result.fndesc.mangled_name}"(ptr %unused, ptr %unused, {words})
  ret void
}}"""


def _intrinsic(typer: Callable[..., Any]) -> Any:
    return intrinsic(prefer_literal=True)(typer)


def _pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, WORD.as_pointer())


@_intrinsic
def words(_: Any, address: Any) -> Any:
    """The 64-bit words at an address, to be indexed without any check."""
    return types.CPointer(types.int64)(types.int64), lambda context, builder, signature, a: _pointer(builder, a[0])


@_intrinsic
def read(_: Any, named_tuple: Any, address: Any) -> Any:
    """The words at an address, as one of the classes in ``arguments.py``."""
    count = len(named_tuple.instance_class._fields)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = _pointer(builder, arguments[1])
        return cgutils.pack_array(builder, [builder.load(builder.gep(start, [WORD(i)])) for i in range(count)])

    return types.NamedUniTuple(types.int64, count, named_tuple.instance_class)(named_tuple, types.int64), generate


@_intrinsic
def write(_: Any, address: Any, values: Any) -> Any:
    """Store a tuple of words at an address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for index, value in enumerate(cgutils.unpack_tuple(builder, arguments[1])):
            builder.store(value, builder.gep(_pointer(builder, arguments[0]), [WORD(index)]))

    return types.void(types.int64, values), generate


@_intrinsic
def stack(_: Any, nbytes: Any) -> Any:
    """The address of a constant number of bytes on the stack, at the start of a cache line."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.goto_entry_block():
            slot = builder.alloca(ir.ArrayType(ir.IntType(8), nbytes.literal_value))
        slot.align = 64
        return builder.ptrtoint(slot, WORD)

    return (types.int64(nbytes), generate) if isinstance(nbytes, types.IntegerLiteral) else None


@_intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at an address with a tuple of words."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        unpacked = zip(cgutils.unpack_tuple(builder, values[1]), arguments, strict=True)
        passed = [context.cast(builder, value, type_, types.int64) for value, type_ in unpacked]
        function = ir.FunctionType(ir.VoidType(), [WORD] * len(passed))
        builder.call(builder.inttoptr(values[0], function.as_pointer()), passed)

    return types.void(types.int64, arguments), generate


@_intrinsic
def divide(_: Any, dividend: Any, divisor: Any) -> Any:
    """``divmod`` for numbers that are not negative, without the corrections for those that are."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.pack_array(builder, [builder.udiv(*arguments), builder.urem(*arguments)])

    return types.UniTuple(types.int64, 2)(types.int64, types.int64), generate


@_intrinsic
def atomic_load(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_pointer(builder, arguments[0]), "acquire", 8)

    return types.int64(types.int64), generate


@_intrinsic
def atomic_store(_: Any, address: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store_atomic(arguments[1], _pointer(builder, arguments[0]), "release", 8)

    return types.void(types.int64, types.int64), generate


@_intrinsic
def atomic_add(_: Any, address: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.atomic_rmw("add", _pointer(builder, arguments[0]), arguments[1], "acq_rel")

    return types.void(types.int64, types.int64), generate


@_intrinsic
def compare_and_swap(_: Any, address: Any, old: Any, new: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        outcome = builder.cmpxchg(_pointer(builder, arguments[0]), *arguments[1:], "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(types.int64, types.int64, types.int64), generate


def _call_by_name(builder: Any, name: str, result: Any) -> Any:
    return builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, []), name), [])


@_intrinsic
def pause(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if builder.module.triple.startswith("x86"):
            _call_by_name(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), generate


@_intrinsic
def yield_core(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _call_by_name(builder, "SwitchToThread" if "windows" in builder.module.triple else "sched_yield", HALF_WORD)

    return types.void(), generate
