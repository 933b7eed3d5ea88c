"""Constants, assignment, conversion, and views of a tensor's elements."""

from collections.abc import Sequence

import numpy as np

from tapegraph.opcodes.dtypes import BOOL, DTYPES, FLOATS, INT64, NUMBERS
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import Backward, Gradients, Instruction, opcode
from tapegraph.opcodes.operands import (
    F64,
    NEW,
    Acc,
    Bool,
    I64List,
    In,
    Out,
    SizeList,
    SizeOperand,
    TensorType,
)
from tapegraph.opcodes.primitives.expr import Constant
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.view import allocate, iota, splat
from tapegraph.opcodes.rules import common_dtype, require_axes, require_broadcast
from tapegraph.opcodes.sizes import Dim, concrete, known_below


class Movement(Instruction):
    """An opcode that does no arithmetic."""

    def flops(self) -> int:
        return 0


@opcode(4096, "FULL")
class Full(Movement):
    """``y = value``, for any type."""

    y: Out
    value: F64

    def infer(self) -> Sequence[TensorType]:
        dtype = self.y.dtype
        if dtype not in FLOATS:
            low, high = (0, 1) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
            if not (float(self.value).is_integer() and low <= self.value <= high):
                raise ShapeError(f"{self.value!r} is not a value of {dtype}")
        return [self.y.type]

    def lower(self, emit: Lowering) -> None:
        emit.write(self.y, splat(self.value if self.y.dtype in FLOATS else int(self.value), self.y.dtype))


@opcode(4097, "FULL_SIZE")
class FullSize(Movement):
    """``y = size``: a whole number that may depend on the free sizes."""

    y: Out
    size: SizeOperand

    def infer(self) -> Sequence[TensorType]:
        dtype = common_dtype(self.y, allowed=NUMBERS)
        if dtype not in FLOATS and isinstance(self.size, int):
            limits = np.iinfo(dtype)
            if not limits.min <= self.size <= limits.max:
                raise ShapeError(f"{self.size} is not a value of {dtype}")
        return [self.y.type]

    def lower(self, emit: Lowering) -> None:
        emit.write(self.y, splat(int(self.size), self.y.dtype))


@opcode(4098, "ASSIGN")
class Assign(Movement):
    """``y = x``, broadcast to the shape of ``y``. No gradient passes."""

    stops_gradient = True

    x: In
    y: Out

    def infer(self) -> Sequence[TensorType]:
        common_dtype(self.x, self.y, allowed=DTYPES)
        require_broadcast(self.x, self.y)
        return [self.y.type]

    def lower(self, emit: Lowering) -> None:
        emit.write(self.y, emit.read(self.x))


@opcode(4099, "SUM_INTO")
class SumInto(Instruction):
    """``dst += src``, or ``-=`` if ``negate``, summed over the axes along which ``dst`` would broadcast."""

    src: In
    dst: Acc
    negate: Bool = False

    def infer(self) -> Sequence[TensorType]:
        common_dtype(self.src, self.dst)
        require_broadcast(self.dst, self.src)
        return ()

    def lower(self, emit: Lowering) -> None:
        total = emit.sum_to(emit.read(self.src), self.dst.sizes)
        emit.accumulate(self.dst, -total if self.negate else total)


@opcode(4100, "CAST")
class Cast(Movement):
    """``x`` in the type of ``y``. A float becomes an integer toward zero, saturating, and NaN becomes 0."""

    x: In
    y: Out

    def infer(self) -> Sequence[TensorType]:
        return [TensorType(self.x.shape, self.y.dtype)]

    def lower(self, emit: Lowering) -> None:
        emit.write(self.y, emit.read(self.x).to(self.y.dtype))


@opcode(4101, "CAST_BACKWARD", gradient_of=Cast)
class CastBackward(Backward):
    """``dx += dy``, in the type of ``dx``."""

    dy: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        emit.accumulate(self.dx, emit.read(self.dy).to(self.dx.dtype))


@opcode(4102, "PERMUTE")
class Permute(Movement):
    """Axis ``i`` of ``y`` is axis ``axes[i]`` of ``x``."""

    x: In
    y: Out = NEW
    axes: I64List

    def infer(self) -> Sequence[TensorType]:
        require_axes(self.x, self.axes)
        if len(self.axes) != self.x.rank:
            raise ShapeError(f"{self.axes} does not name all {self.x.rank} axes of {self.x}")
        return [TensorType(tuple(self.x.shape[axis] for axis in self.axes), self.x.dtype)]

    def lower(self, emit: Lowering) -> None:
        emit.write(self.y, emit.read(self.x).permute(*self.axes))


@opcode(4103, "PERMUTE_BACKWARD", gradient_of=Permute)
class PermuteBackward(Backward):
    """``dx += dy``, with the axes put back."""

    dy: In
    dx: Acc
    axes: I64List

    def lower(self, emit: Lowering) -> None:
        emit.accumulate(self.dx, emit.read(self.dy).permute(*map(self.axes.index, range(self.dx.rank))))


class Strided(Instruction):
    starts: SizeList
    steps: I64List

    def first_positions(self, shape: Sequence[Dim]) -> list[Dim]:
        return [
            start + size if known_below(start, 0) else start for start, size in zip(self.starts, shape, strict=True)
        ]


@opcode(4104, "SLICE")
class Slice(Strided, Movement):
    """Along each axis, as many elements as ``y`` has, ``step`` apart. A negative start counts from the end."""

    x: In
    y: Out

    def infer(self) -> Sequence[TensorType]:
        if {len(self.starts), len(self.steps), self.y.rank} != {self.x.rank} or 0 in self.steps:
            raise ShapeError(f"{self.x} cannot be sliced from {self.starts} by {self.steps} into {self.y}")
        axes = zip(self.x.shape, self.first_positions(self.x.shape), self.steps, self.y.shape, strict=True)
        for axis, (size, first, step, count) in enumerate(axes):
            last = first + (count - 1) * step
            if count != 0 and any(known_below(end, 0) or known_below(size - 1, end) for end in (first, last)):
                raise ShapeError(f"positions {first} to {last} are outside axis {axis} of {self.x}")
        return [TensorType(self.y.shape, self.x.dtype)]

    def lower(self, emit: Lowering) -> None:
        view = emit.read(self.x)
        for axis, first in enumerate(concrete(self.first_positions(self.x.shape))):
            view = view.slice(axis, first, self.y.sizes[axis], self.steps[axis])
        emit.write(self.y, view)

    def moved_bytes(self) -> int:
        return 2 * self.y.nbytes


@opcode(4105, "SLICE_BACKWARD", gradient_of=Slice)
class SliceBackward(Strided, Backward):
    """Adds ``dy`` to the sliced elements of ``dx``."""

    dy: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        dy = emit.read(self.dy)
        if not dy.count:
            emit.accumulate(self.dx, splat(0, dy.dtype))
            return
        whole = chosen = allocate(self.dx.sizes, dy.dtype, dy.order)
        for axis, first in enumerate(concrete(self.first_positions(self.dx.shape))):
            chosen = chosen.slice(axis, first, dy.shape[axis], self.steps[axis])
        if chosen.count < whole.count:
            emit.store(whole, Constant(0, dy.dtype))
        emit.store(chosen, dy)
        emit.accumulate(self.dx, whole)


@opcode(4106, "EXPAND")
class Expand(Movement):
    """``y = x``, broadcast to the shape of ``y``."""

    x: In
    y: Out

    def infer(self) -> Sequence[TensorType]:
        require_broadcast(self.x, self.y)
        return [TensorType(self.y.shape, self.x.dtype)]

    def lower(self, emit: Lowering) -> None:
        emit.write(self.y, emit.read(self.x))

    def gradient(self, grad: Gradients) -> None:
        grad.emit(SumInto(src=grad.of(self.y), dst=grad.into(self.x)))


@opcode(4107, "ARANGE")
class Arange(Movement):
    """``y = 0, 1, 2, ...`` in C order, as int64."""

    y: Out

    def infer(self) -> Sequence[TensorType]:
        return [TensorType(self.y.shape, INT64)]

    def lower(self, emit: Lowering) -> None:
        emit.write(self.y, iota(self.y.sizes))
