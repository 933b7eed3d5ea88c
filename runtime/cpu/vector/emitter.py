"""A thin layer over llvmlite: values with operators, loops, and vector memory access.

It emits final SSA form, so that no optimiser has to run before code generation.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from tapegraph.opcodes.dtypes import BFLOAT16, BFLOAT16_PAIR, BOOL, FLOAT32, FLOAT64, INT32, INT64, DType

Type: TypeAlias = Any
FLAG, BYTE, SHORT, INT, WORD = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
FLOAT, DOUBLE, POINTER, VOID = ir.FloatType(), ir.DoubleType(), ir.PointerType(), ir.VoidType()


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM has this type, and llvmlite has not."""

    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = _BFloat()
_STORED = {FLOAT32: FLOAT, FLOAT64: DOUBLE, INT32: INT, INT64: WORD, BOOL: BYTE, BFLOAT16: SHORT, BFLOAT16_PAIR: INT}


def stored_type(dtype: DType | str) -> Type:
    return _STORED[np.dtype(dtype)]


def element_of(type_: Type) -> Type:
    return type_.element if isinstance(type_, ir.VectorType) else type_


def bytes_of(scalar: Type) -> int:
    return 4 if scalar == FLOAT else 8 if scalar == DOUBLE else int(scalar.width) // 8


def _suffix(type_: Type) -> str:
    if isinstance(type_, ir.VectorType):
        return f"v{type_.count}{type_.element.intrinsic_name}"
    return str(type_.intrinsic_name)


def _binary(on_floats: str, on_integers: str, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    def operator(self: Value, other: Operand) -> Value:
        operands = [self.raw, self.like(other).raw]
        instruction = getattr(self.emit.builder, on_floats if self.is_float else on_integers)
        return Value(self.emit, instruction(*(operands[::-1] if swapped else operands)))

    return operator


def _comparison(sign: str) -> Callable[[Value, Operand], Value]:
    def operator(self: Value, other: Operand) -> Value:
        builder = self.emit.builder
        on_floats = builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered
        compare = on_floats if self.is_float else builder.icmp_signed
        return Value(self.emit, compare(sign, self.raw, self.like(other).raw))

    return operator


@dataclass(eq=False)
class Value:
    """A scalar or a vector. A Python number beside it takes its type."""

    emit: Emitter
    raw: Any

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", swapped=True)
    __truediv__ = _binary("fdiv", "sdiv")
    __and__, __or__, __xor__ = _binary("", "and_"), _binary("", "or_"), _binary("", "xor")
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "ashr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Value:
        return Value(self.emit, self.emit.builder.fneg(self.raw)) if self.is_float else 0 - self

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.is_float else (self < 0).choose(-self, self)

    @property
    def type(self) -> Type:
        return self.raw.type

    @property
    def is_float(self) -> bool:
        return element_of(self.type) in (FLOAT, DOUBLE)

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.emit.constant(self.type, other)

    def choose(self, chosen: Value, otherwise: Operand) -> Value:
        return Value(self.emit, self.emit.builder.select(self.raw, chosen.raw, chosen.like(otherwise).raw))

    def at_most(self, limit: Operand) -> Value:
        """The minimum with a limit. NaN stays NaN."""
        return (self > limit).choose(self.like(limit), self)

    def at_least(self, limit: Operand) -> Value:
        return (self < limit).choose(self.like(limit), self)

    def intrinsic(self, name: str, *others: Operand) -> Value:
        return self.emit.call(f"llvm.{name}.{_suffix(self.type)}", self.type, self, *map(self.like, others))

    def multiply_add(self, factor: Operand, addend: Operand) -> Value:
        """``self * factor + addend``, as one instruction where the CPU has it."""
        return self.intrinsic("fmuladd", factor, addend)

    def convert(self, instruction: str, element: Type) -> Value:
        type_ = ir.VectorType(element, self.type.count) if isinstance(self.type, ir.VectorType) else element
        return Value(self.emit, getattr(self.emit.builder, instruction)(self.raw, type_))

    def lane(self, index: int) -> Value:
        return Value(self.emit, self.emit.builder.extract_element(self.raw, INT(index)))

    def shuffle(self, other: Value, order: Sequence[int]) -> Value:
        mask = ir.VectorType(INT, len(order))(list(order))
        return Value(self.emit, self.emit.builder.shuffle_vector(self.raw, other.raw, mask))

    def splat(self, lanes: int) -> Value:
        first = self.emit.vector([self])
        return first.shuffle(first, [0] * lanes)

    def shifted(self, offset: Operand) -> Value:
        """This pointer, so many bytes further."""
        distance = offset.raw if isinstance(offset, Value) else WORD(offset)
        return Value(self.emit, self.emit.builder.gep(self.raw, [distance], source_etype=BYTE))

    def load(self, type_: Type, mask: Value | None = None) -> Value:
        """What this pointer points at. Lanes outside the mask are not touched, and read as zero."""
        alignment = bytes_of(element_of(type_))
        if mask is None:
            return Value(self.emit, self.emit.builder.load(self.raw, typ=type_, align=alignment))
        operands = self, self.emit.constant(INT, alignment), mask, self.emit.constant(type_, 0)
        return self.emit.call(f"llvm.masked.load.{_suffix(type_)}.p0", type_, *operands)

    def store(self, value: Value, mask: Value | None = None) -> None:
        alignment = bytes_of(element_of(value.type))
        if mask is None:
            self.emit.builder.store(value.raw, self.raw, align=alignment)
        else:
            operands = value, self, self.emit.constant(INT, alignment), mask
            self.emit.call(f"llvm.masked.store.{_suffix(value.type)}.p0", VOID, *operands)

    def prefetch(self) -> None:
        """Prefetch this address into the second-level cache. Any address is harmless."""
        self.emit.call("llvm.prefetch.p0", VOID, self, *(self.emit.constant(INT, flag) for flag in (0, 2, 1)))

    def word(self, index: Operand, type_: Type = WORD) -> Value:
        """An entry of the table that this pointer points at."""
        return self.shifted(index * 8).load(type_)

    def as_pointer(self) -> Value:
        return self.convert("inttoptr", POINTER)


Operand: TypeAlias = Value | float


@dataclass
class Loop:
    """The body replaces ``carried`` with the values for the next iteration. After the loop they are the last ones."""

    index: Value
    carried: list[Value]


class Emitter:
    """Builds one function that returns nothing."""

    def __init__(self, symbol: str, has_avx512: bool) -> None:
        self.module, self._symbol, self.has_avx512 = ir.Module(), symbol, has_avx512

    def begin(self, *types: Type) -> list[Value]:
        function = ir.Function(self.module, ir.FunctionType(VOID, types), self._symbol)
        function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(function.append_basic_block())
        return [Value(self, argument) for argument in function.args]

    def finish(self) -> str:
        self.builder.ret_void()
        return str(self.module)

    def constant(self, type_: Type, number: float | Sequence[float]) -> Value:
        if isinstance(type_, ir.VectorType) and not isinstance(number, Sequence):
            number = [number] * type_.count
        return Value(self, type_(number))

    def vector(self, scalars: Sequence[Value]) -> Value:
        vector = ir.VectorType(scalars[0].type, len(scalars))(ir.Undefined)
        for lane, scalar in enumerate(scalars):
            vector = self.builder.insert_element(vector, scalar.raw, INT(lane))
        return Value(self, vector)

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """A mask of the first ``count`` lanes."""
        return self.constant(ir.VectorType(INT, lanes), list(range(lanes))) < count.convert("trunc", INT).splat(lanes)

    def call(self, name: str, result: Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return Value(self, self.builder.call(function, [argument.raw for argument in arguments]))

    def stack(self, type_: Type) -> Value:
        block = self.builder.block
        self.builder.position_at_start(self.builder.function.entry_basic_block)
        slot = self.builder.alloca(type_)
        slot.type = POINTER
        self.builder.position_at_end(block)
        return Value(self, slot)

    @contextmanager
    def loop(self, stop: Value, step: int = 1, carried: Sequence[Value] = ()) -> Iterator[Loop]:
        """A loop that counts from 0, and runs at least once."""
        before, body = self.builder.block, self.builder.append_basic_block()
        self.builder.branch(body)
        self.builder.position_at_end(body)
        first = [stop.like(0), *carried]
        index, *current = phis = [Value(self, self.builder.phi(value.type)) for value in first]
        yield (loop := Loop(index, current))
        following = [index + step, *loop.carried]
        for phi, entering, repeated in zip(phis, first, following, strict=True):
            phi.raw.add_incoming(entering.raw, before)
            phi.raw.add_incoming(repeated.raw, self.builder.block)
        after = self.builder.append_basic_block()
        self.builder.cbranch((following[0] < stop).raw, body, after)
        self.builder.position_at_end(after)

    def either(
        self, condition: Value, usually: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        """An if-else, and the values that the chosen branch gives."""
        blocks = [self.builder.append_basic_block() for _ in range(3)]
        self.builder.cbranch(condition.raw, *blocks[:2]).set_weights([15, 1])
        ends = []
        for block, branch in zip(blocks, (usually, otherwise), strict=False):
            self.builder.position_at_end(block)
            ends.append((branch(), self.builder.block))
            self.builder.branch(blocks[2])
        self.builder.position_at_end(blocks[2])
        merged = [Value(self, self.builder.phi(value.type)) for value in ends[0][0]]
        for values, end in ends:
            for phi, value in zip(merged, values, strict=True):
                phi.raw.add_incoming(value.raw, end)
        return merged

    def lane_by_lane(self, count: Value, type_: Type, compute: Callable[..., Value], *vectors: Value) -> Value:
        """A vector of ``compute(lane, *scalars)`` for the first ``count`` lanes, and zeros. Small, but slow."""
        result, size = self.stack(type_), bytes_of(type_.element)
        result.store(self.constant(type_, 0))
        readers = [self.lane_reader(vector) for vector in vectors]
        with self.loop(count) as lane:
            result.shifted(lane.index * size).store(compute(lane.index, *(read(lane.index) for read in readers)))
        return result.load(type_)

    def lane_reader(self, vector: Value) -> Callable[[Value], Value]:
        """Reads a lane whose number is only known when the code runs."""
        slot, element = self.stack(vector.type), vector.type.element
        slot.store(vector)
        return lambda lane: slot.shifted(lane * bytes_of(element)).load(element)
