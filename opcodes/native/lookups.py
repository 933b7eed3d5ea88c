"""Reading and writing at positions that come from data. A position that is out of range fails the run."""

from collections.abc import Sequence

from tapegraph.opcodes.dtypes import INT64, INTEGERS, NUMBERS
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import Backward, Instruction, opcode
from tapegraph.opcodes.native.memory import Movement
from tapegraph.opcodes.operands import I64, NEW, Acc, In, OptionalAcc, Out, Ref, TensorType
from tapegraph.opcodes.primitives.expr import Expr, equal, where
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.nodes import ReduceOp
from tapegraph.opcodes.primitives.view import View, iota
from tapegraph.opcodes.rules import common_dtype, require_axes, require_rank, require_shape
from tapegraph.opcodes.sizes import shapes_differ


class Lookup(Instruction):
    index: In
    axis: I64

    def check_index(self, x: Ref) -> None:
        require_axes(x, [self.axis])
        common_dtype(self.index, allowed=INTEGERS)

    def checked_index(self, emit: Lowering, x: Ref) -> View:
        return emit.checked_indices(self.index, x.sizes[self.axis])

    def index_along_axis(self, emit: Lowering, x: Ref) -> View:
        """All positions in one line, which broadcasts against the other axes of ``x``."""
        line = [self.index.count if axis == self.axis else 1 for axis in range(x.rank)]
        return emit.reshape(self.checked_index(emit, x), line)


@opcode(4111, "INDEX_SELECT")
class IndexSelect(Lookup, Movement):
    """The slices of ``x`` at ``index``, whose axes replace ``axis``. The one at ``padding_idx`` gets no gradient."""

    x: In
    y: Out = NEW
    padding_idx: I64 = -1

    def infer(self) -> Sequence[TensorType]:
        self.check_index(self.x)
        shape = (*self.x.shape[: self.axis], *self.index.shape, *self.x.shape[self.axis + 1 :])
        return [TensorType(shape, self.x.dtype)]

    def lower(self, emit: Lowering) -> None:
        slices = emit.read(self.x).gather({self.axis: self.index_along_axis(emit, self.x)})
        emit.write(self.y, emit.reshape(slices, self.y.sizes))

    def moved_bytes(self) -> int:
        return self.index.nbytes + min(self.x.nbytes, self.y.nbytes) + self.y.nbytes


@opcode(4112, "INDEX_SELECT_BACKWARD", gradient_of=IndexSelect)
class IndexSelectBackward(Lookup, Backward):
    """Adds each slice of ``dy`` to the slice of ``dx`` at its position, unless that is ``padding_idx``."""

    dy: In
    dx: Acc
    padding_idx: I64

    def lower(self, emit: Lowering) -> None:
        index: Expr = self.index_along_axis(emit, self.dx).to(INT64)
        if self.padding_idx >= 0:
            index = where(equal(index, self.padding_idx), -1, index)
        shape = [self.index.count if axis == self.axis else size for axis, size in enumerate(self.dx.sizes)]
        dy = emit.reshape(emit.read(self.dy), shape)
        emit.accumulate(self.dx, emit.scatter(ReduceOp.SUM, dy, index, self.axis, self.dx.sizes[self.axis]))

    def flops(self) -> int:
        return self.dy.count


@opcode(4113, "GATHER")
class GatherElements(Lookup, Movement):
    """``y[..., i, ...] = x[..., index[..., i, ...], ...]`` along ``axis``. The other axes are of equal sizes."""

    x: In
    y: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        self.check_index(self.x)
        others = [ref.shape[: self.axis] + ref.shape[self.axis + 1 :] for ref in (self.x, self.index)]
        if self.index.rank != self.x.rank or shapes_differ(*others):
            raise ShapeError(f"the index {self.index} may differ from {self.x} only along axis {self.axis}")
        return [TensorType(self.index.shape, self.x.dtype)]

    def lower(self, emit: Lowering) -> None:
        emit.write(self.y, emit.read(self.x).gather({self.axis: self.checked_index(emit, self.x)}))

    def moved_bytes(self) -> int:
        return self.index.nbytes + min(self.x.nbytes, self.y.nbytes) + self.y.nbytes


@opcode(4114, "GATHER_BACKWARD", gradient_of=GatherElements)
class GatherElementsBackward(Lookup, Backward):
    """Adds each element of ``dy`` to the element of ``dx`` that it was read from."""

    dy: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        dy, index = emit.read(self.dy), self.checked_index(emit, self.dx)
        emit.accumulate(self.dx, emit.scatter(ReduceOp.SUM, dy, index, self.axis, self.dx.sizes[self.axis]))

    def flops(self) -> int:
        return self.dy.count


class Replacing(Lookup):
    def check_source(self, x: Ref, source: Ref | None) -> None:
        self.check_index(x)
        require_rank("the index", self.index, 1)
        require_shape("the source", source, (*x.shape[: self.axis], *self.index.shape, *x.shape[self.axis + 1 :]))


@opcode(4116, "INDEX_COPY")
class IndexCopy(Replacing, Movement):
    """``x`` with the slices of ``source`` at the positions ``index`` along ``axis``. Of repeats, the last wins."""

    x: In
    source: In
    y: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        self.check_source(self.x, self.source)
        return [TensorType(self.x.shape, common_dtype(self.x, self.source, allowed=NUMBERS))]

    def lower(self, emit: Lowering) -> None:
        y, index = emit.read(self.x), self.index_along_axis(emit, self.x)
        if self.source.count and self.x.count:
            y = emit.replace_slices(y, emit.read(self.source), index, self.axis)
        emit.write(self.y, y)

    def moved_bytes(self) -> int:
        """As when it works in place."""
        return self.index.nbytes + 2 * self.source.nbytes


@opcode(4117, "INDEX_COPY_BACKWARD", gradient_of=IndexCopy)
class IndexCopyBackward(Replacing, Backward):
    """Adds each slice of ``dy`` to the slice of ``dsource`` or ``dx`` that it came from."""

    dy: In
    dx: OptionalAcc
    dsource: OptionalAcc

    def infer(self) -> Sequence[TensorType]:
        self.check_source(self.dy, self.dsource)
        require_shape("the gradient", self.dx, self.dy.shape)
        common_dtype(self.dy, self.dx, self.dsource)
        return ()

    def lower(self, emit: Lowering) -> None:
        dy, index = emit.read(self.dy), self.index_along_axis(emit, self.dy)
        slices = emit.reshape(iota((self.index.count,)), index.shape)
        # For each position, the last slice that names it, or a negative number.
        winners = emit.scatter(ReduceOp.MAX, slices, index, self.axis, dy.shape[self.axis])
        if self.dx is not None:
            emit.accumulate(self.dx, where(winners < 0, dy, 0))
        if self.dsource is not None:
            won = equal(winners.gather({self.axis: index}), slices)
            emit.accumulate(self.dsource, where(won, dy.gather({self.axis: index}), 0))

    def flops(self) -> int:
        return self.dy.count
