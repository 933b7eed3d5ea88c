"""Joining tensors along an axis, and cutting them apart."""

from collections.abc import Sequence

from tapegraph.opcodes.dtypes import DTYPES
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import Gradients, Instruction, opcode
from tapegraph.opcodes.native.memory import Movement, Slice, SumInto
from tapegraph.opcodes.operands import I64, NEW, Acc, In, InList, Out, OutList, Ref, SizeOperand, TensorType
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.view import allocate
from tapegraph.opcodes.rules import common_dtype, require_axes
from tapegraph.opcodes.sizes import Dim, Shape, known_below, shapes_differ, simplest


def _resized(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _require_alike(first: Ref, other: Ref, axis: int) -> None:
    require_axes(first, [axis])
    if other.rank != first.rank or shapes_differ(_resized(other.shape, axis, 0), _resized(first.shape, axis, 0)):
        raise ShapeError(f"{first} and {other} may differ only along axis {axis}")


def _joined_type(parts: Sequence[Ref], axis: int) -> TensorType:
    if not parts:
        raise ShapeError("at least one part is needed")
    for part in parts:
        _require_alike(parts[0], part, axis)
    length: Dim = sum(part.shape[axis] for part in parts)
    shape = tuple(map(simplest, zip(*(part.shape for part in parts), strict=True)))
    return TensorType(_resized(shape, axis, length), common_dtype(*parts, allowed=DTYPES))


@opcode(4108, "CAT")
class Cat(Movement):
    """The ``parts`` end to end along ``axis``."""

    parts: InList
    y: Out = NEW
    axis: I64

    def infer(self) -> Sequence[TensorType]:
        return [_joined_type(self.parts, self.axis)]

    def lower(self, emit: Lowering) -> None:
        parts = [emit.read(part) for part in self.parts]
        largest = max(parts, key=lambda part: (part.in_memory, part.count))
        joined, start = allocate(self.y.sizes, self.y.dtype, largest.order), 0
        for part in parts:
            emit.store(joined.slice(self.axis, start, part.shape[self.axis]), part)
            start += part.shape[self.axis]
        emit.write(self.y, joined)

    def gradient(self, grad: Gradients) -> None:
        start: Dim = 0
        for part in self.parts:
            if grad.wants(part):
                grad.emit(CatBackward(dy=grad.of(self.y), dpart=grad.into(part), axis=self.axis, start=start))
            start += part.shape[self.axis]


@opcode(4109, "CAT_BACKWARD")
class CatBackward(Instruction):
    """``dpart +=`` the stretch of ``dy`` that begins at ``start`` along ``axis``."""

    dy: In
    dpart: Acc
    axis: I64
    start: SizeOperand

    def _stretch(self) -> Slice:
        starts = _resized((0,) * self.dy.rank, self.axis, self.start)
        return Slice(x=self.dy, y=self.dpart, starts=starts, steps=(1,) * self.dy.rank)

    def infer(self) -> Sequence[TensorType]:
        common_dtype(self.dy, self.dpart)
        _require_alike(self.dy, self.dpart, self.axis)
        if known_below(self.start, 0):
            raise ShapeError(f"the start is {self.start}, which is negative")
        self._stretch().verify()
        return ()

    def lower(self, emit: Lowering) -> None:
        emit.accumulate(self.dpart, emit.read(self.dy).slice(self.axis, int(self.start), self.dpart.sizes[self.axis]))

    def flops(self) -> int:
        return self.dpart.count


@opcode(4110, "SPLIT")
class Split(Movement):
    """``x`` cut along ``axis`` into ``parts`` of their declared sizes."""

    x: In
    parts: OutList
    axis: I64

    def infer(self) -> Sequence[TensorType]:
        if (joined := _joined_type(self.parts, self.axis)).differs_from(self.x.type):
            raise ShapeError(f"the parts add up to {joined}, but {self.x.id!r} is {self.x.type}")
        return [part.type for part in self.parts]

    def lower(self, emit: Lowering) -> None:
        start = 0
        for part in self.parts:
            emit.write(part, emit.read(self.x).slice(self.axis, start, part.sizes[self.axis]))
            start += part.sizes[self.axis]

    def gradient(self, grad: Gradients) -> None:
        # One pass over x, where slices would each make one.
        joined = grad.emit(Cat(parts=tuple(map(grad.of, self.parts)), axis=self.axis)).y
        grad.emit(SumInto(src=joined, dst=grad.into(self.x)))
