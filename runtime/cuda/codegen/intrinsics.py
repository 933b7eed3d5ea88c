"""What the templates need beyond Python: placeholders for generated code, and instructions that Numba does not expose.

Only this module and ``toolchain.py`` import Numba-CUDA. Each function here types a call and gives its code.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from llvmlite import ir

if not hasattr(np, "row_stack"):  # NumPy 2.5 removed it, and numba-cuda 0.30 reads it on its first compilation.
    setattr(np, "row_stack", np.vstack)  # noqa: B010

from numba import cuda as cuda
from numba.cuda import types as types
from numba.cuda.extending import intrinsic as numba_intrinsic

# Inside a kernel these are Numba's types, which mypy cannot follow.
Integer: TypeAlias = Any
Pointer: TypeAlias = Any
Vec4: TypeAlias = Any
Function = TypeVar("Function", bound=Callable[..., Any])

_I32, _I64, _F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
_CONSTRAINTS = {"i32": "r", "i64": "l", "float": "f", "double": "d"}
# NVVM's number for the address space of shared memory.
_SHARED_SPACE = 3


def inline(function: Function) -> Function:
    """A device function. Any other kind than an inlined one needs a driver to compile."""
    return cast(Function, cuda.jit(device=True, inline="always")(function))


def _intrinsic(typer: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], numba_intrinsic(typer))


def _assembly(builder: Any, text: str, outputs: Sequence[Any], inputs: Sequence[Any], *attributes: str) -> list[Any]:
    constraints = [*("=" + _CONSTRAINTS[str(kind)] for kind in outputs), *(_CONSTRAINTS[str(v.type)] for v in inputs)]
    result = ir.LiteralStructType(outputs) if len(outputs) > 1 else outputs[0] if outputs else ir.VoidType()
    kind = ir.FunctionType(result, [value.type for value in inputs])
    called = builder.call(ir.InlineAsm(kind, text, ",".join(constraints), side_effect=True), inputs, attrs=attributes)
    return [builder.extract_value(called, i) for i in range(len(outputs))] if len(outputs) > 1 else [called]


def _flat(builder: Any, values: Sequence[Any]) -> list[Any]:
    def items(value: Any) -> list[Any]:
        is_tuple = isinstance(value.type, ir.ArrayType)
        return [builder.extract_value(value, i) for i in range(value.type.count)] if is_tuple else [value]

    return [item for value in values for item in items(value)]


def _placeholder(name: str, slot: Any, result: Any, unused: Sequence[Any], *inputs: Any) -> Any:
    """Emit a PTX comment that names its registers, for ``inlining`` to replace.

    ``unused`` are the types of leading arguments that only select the placeholder.
    """
    if isinstance(slot, types.Type) and not isinstance(slot, types.IntegerLiteral):
        return None  # Numba then asks again, with the literal.
    number = getattr(slot, "literal_value", slot)

    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        is_tuple = isinstance(result, types.UniTuple)
        outputs = [context.get_value_type(kind) for kind in (result if is_tuple else [result]) if kind != types.void]
        values = _flat(builder, arguments[len(unused) :])
        names = [f"${index}" for index in range(len(outputs) + len(values))]
        text = f"// placeholder {name} {number}: {' '.join(names[: len(outputs)])} = {' '.join(names[len(outputs) :])}"
        found = _assembly(builder, text, outputs, values)
        if is_tuple:
            return context.make_tuple(builder, result, found)
        return found[0] if outputs else context.get_dummy_value()

    return result(*unused, *inputs), generate


@_intrinsic
def locate(_: Any, slot: Any, index: Any) -> Any:
    """The slot's first three cursors at this index of its first walk."""
    return _placeholder("locate", slot, types.UniTuple(types.int32, 3), [slot], types.int32)


@_intrinsic
def advance(_: Any, slot: Any, index: Any) -> Any:
    """What this index of the slot's second walk adds to those cursors."""
    return _placeholder("advance", slot, types.UniTuple(types.int32, 3), [slot], types.int32)


@_intrinsic
def select_item(_: Any, index: Any) -> Any:
    """Fix the index of the first slot's first walk, for ``evaluate``."""
    return _placeholder("select_item", 0, types.void, [], types.int32)


@_intrinsic
def evaluate(_: Any, like: Any, index: Any) -> Any:
    """The first slot's formula at this index of its second walk: a vec4 a result. Missing cells get the identity."""
    return _placeholder("evaluate", 0, like, [like], types.int32)


@_intrinsic
def score(_: Any, exists: Any, row: Any, index: Any, first: Any, second: Any) -> Any:
    """The first slot's two results from two vec4s, at these indices of its second and third walk, as eight values.

    Missing cells get the identity in the first result, and zero in the second.
    """
    return _placeholder("score", 0, types.UniTuple(first.dtype, 8), [], *[types.int32] * 3, first, second)


@_intrinsic
def apply_epilogue(_: Any, slot: Any, index: Any, core: Any) -> Any:
    """Apply the slot's formula to a vec4 of the core's results, and store what it gives."""
    return _placeholder("apply_epilogue", slot, types.void, [slot], types.int32, core)


@_intrinsic
def apply_map(_: Any, index: Any) -> Any:
    return _placeholder("apply_epilogue", 0, types.void, [], types.int32)


@_intrinsic
def apply_rows(_: Any, row: Any, lane: Any, lane_bits: Any, vec4s: Any, exchanged: Any) -> Any:
    """A thread's part in a row-wise formula: see ``row_code.RowPlace``. Every thread of the block must get here."""
    return _placeholder("apply_rows", 0, types.void, [], *[types.int32] * 5)


@_intrinsic
def identity(_: Any, like: Any) -> Any:
    """The identity of the kernel's way to combine, in the type that ``like`` points to."""
    return _placeholder("identity", 0, like.dtype, [like])


@_intrinsic
def combine(_: Any, a: Any, b: Any) -> Any:
    return _placeholder("combine", 0, a, [], a, a)


@_intrinsic
def identities(_: Any, like: Any) -> Any:
    """A reduction's totals before their first term."""
    return _placeholder("identity", 0, like, [like])


@_intrinsic
def merge(_: Any, a: Any, b: Any) -> Any:
    """The totals of the terms of both."""
    return _placeholder("merge", 0, a, [], a, a)


@_intrinsic
def fold(_: Any, totals: Any) -> Any:
    """The totals of all four lanes' terms, in every lane."""
    return _placeholder("fold", 0, totals, [], totals)


@_intrinsic
def exchange(_: Any, values: Any, distance: Any) -> Any:
    """The tuple of the lane whose number differs by an exclusive or with ``distance``. The whole warp takes part."""
    words = ir.VectorType(_I32, values.dtype.bitwidth // 32)

    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        text, received = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", []
        for value in _flat(builder, arguments[:1]):
            halves = builder.bitcast(value, words)
            for index in map(_I32, range(words.count)):
                given = builder.extract_element(halves, index), arguments[1]
                halves = builder.insert_element(halves, _assembly(builder, text, [_I32], given, "convergent")[0], index)
            received.append(builder.bitcast(halves, value.type))
        return context.make_tuple(builder, values, received)

    return values(values, types.int32), generate


@_intrinsic
def pointer(_: Any, array: Any) -> Any:
    """An array's raw pointer. Indexing it is one instruction, as it is not tested for a negative index."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        return context.make_array(array)(context, builder, arguments[0]).data

    return types.CPointer(array.dtype)(array), generate


@_intrinsic
def shared_address(_: Any, base: Any) -> Any:
    """What ``ld.shared`` takes, for a pointer into shared memory."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        in_shared = arguments[0].type.pointee.as_pointer(_SHARED_SPACE)
        return builder.ptrtoint(builder.addrspacecast(arguments[0], in_shared), _I32)

    return types.int32(base), generate


@_intrinsic
def as_words(_: Any, base: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        return builder.bitcast(arguments[0], _I32.as_pointer())

    return types.CPointer(types.int32)(base), generate


def _vectors(context: Any, builder: Any, kind: Any, base: Any, index: Any) -> list[Any]:
    """Pointers to the 128-bit pieces of a tuple of this kind at ``base[index]``."""
    width = 128 // kind.dtype.bitwidth
    vector = ir.VectorType(context.get_value_type(kind.dtype), width)
    first = builder.bitcast(builder.gep(base, [index], inbounds=True), vector.as_pointer())
    return [builder.gep(first, [_I32(piece)], inbounds=True) for piece in range(kind.count // width)]


@_intrinsic
def load_vec4(_: Any, base: Any, index: Any) -> Any:
    """``base[index : index + 4]``, whose address must be a multiple of 16."""

    return types.UniTuple(base.dtype, 4)(base, types.int64), _load


@_intrinsic
def load_like(_: Any, like: Any, base: Any, index: Any) -> Any:
    """As many vec4s as the tuple ``like`` holds."""
    return like(like, base, types.int64), _load


def _load(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
    addresses = _vectors(context, builder, signature.return_type, *arguments[-2:])
    pieces = [builder.load(address, align=16) for address in addresses]
    items = [builder.extract_element(piece, _I32(i)) for piece in pieces for i in range(piece.type.count)]
    return context.make_tuple(builder, signature.return_type, items)


@_intrinsic
def store_vec4(_: Any, base: Any, index: Any, vec4: Any) -> Any:
    """Store a tuple of one vec4 or of several."""
    kind = types.UniTuple(base.dtype, vec4.count)

    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        items = iter(_flat(builder, arguments[2:]))
        for address in _vectors(context, builder, kind, *arguments[:2]):
            piece = ir.Constant(address.type.pointee, ir.Undefined)
            for i in range(piece.type.count):
                piece = builder.insert_element(piece, next(items), _I32(i))
            builder.store(piece, address, align=16)
        return context.get_dummy_value()

    return types.void(base, types.int64, kind), generate


@_intrinsic
def divmod32(_: Any, dividend: Any, divisor: Any) -> Any:
    """``divmod`` of values that are not negative. Python's would be 64-bit, with fix-ups for signs."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        items = [builder.zext(operation(*arguments), _I64) for operation in (builder.udiv, builder.urem)]
        return context.make_tuple(builder, signature.return_type, items)

    return types.UniTuple(types.int64, 2)(types.uint32, types.uint32), generate


@_intrinsic
def in_register(_: Any, value: Any) -> Any:
    """The value, in a 32-bit register. The compiler would otherwise work it out anew in each iteration."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        return _assembly(builder, "mov.b32 $0, $1;", [_I32], arguments)[0]

    return types.int32(types.int32), generate


@_intrinsic
def round_tf32(_: Any, value: Any) -> Any:
    """Adds half of TF32's last place, as tensor cores cut the low bits off. ``cvt.rna`` is four instructions."""
    text = "{ .reg .b32 power; and.b32 power, $1, 0xFF800000; fma.rn.f32 $0, power, 0f3A000000, $1; }"

    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        return _assembly(builder, text, [_F32], arguments)[0]

    return types.float32(types.float32), generate


@_intrinsic
def pair_bfloat16(_: Any, low: Any, high: Any) -> Any:
    """Both, rounded to the nearest even bfloat16, as the bits of one float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        return builder.bitcast(_assembly(builder, "cvt.rn.bf16x2.f32 $0, $2, $1;", [_I32], arguments)[0], _F32)

    return types.float32(types.float32, types.float32), generate


@_intrinsic
def mma_tf32(_: Any, a: Any, b: Any, c: Any) -> Any:
    """``A[16, 8] @ B[8, 8] + C[16, 8]``, by all 32 lanes of a warp at once. With ``g, t = divmod(lane, 4)``:

    a = A[g, t], A[g + 8, t], A[g, t + 4], A[g + 8, t + 4]
    b = B[t, g], B[t + 4, g]
    c = C[g, 2t], C[g, 2t + 1], C[g + 8, 2t], C[g + 8, 2t + 1]
    """
    return _mma("m16n8k8.row.col.f32.tf32.tf32.f32", a, b, c)


@_intrinsic
def mma_bfloat16(_: Any, a: Any, b: Any, c: Any) -> Any:
    """As ``mma_tf32``, where each element of A and B is a pair of terms from ``pair_bfloat16``."""
    return _mma("m16n8k16.row.col.f32.bf16.bf16.f32", a, b, c)


def _mma(form: str, a: Any, b: Any, c: Any) -> Any:
    text = f"mma.sync.aligned.{form} " + "{$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};"

    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        factors = [builder.bitcast(value, _I32) for value in _flat(builder, arguments[:2])]
        sums = _assembly(builder, text, [_F32] * 4, factors + _flat(builder, arguments[2:]), "convergent")
        return context.make_tuple(builder, c, sums)

    return c(a, b, c), generate
