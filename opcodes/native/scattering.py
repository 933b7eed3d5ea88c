"""Writing or adding single elements at positions that come from data."""

from collections.abc import Sequence

from tapegraph.opcodes.dtypes import NUMBERS
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import Backward, opcode
from tapegraph.opcodes.native.lookups import Lookup
from tapegraph.opcodes.operands import NEW, Bool, In, OptionalAcc, Out, Ref, TensorType
from tapegraph.opcodes.primitives.expr import Expr, equal, where
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.nodes import ReduceOp
from tapegraph.opcodes.primitives.view import iota_along
from tapegraph.opcodes.rules import common_dtype, require_shape
from tapegraph.opcodes.sizes import shapes_differ


class Scattering(Lookup):
    adds: Bool

    def check_source(self, x: Ref, source: Ref | None) -> None:
        self.check_index(x)
        others = [ref.shape[: self.axis] + ref.shape[self.axis + 1 :] for ref in (x, self.index)]
        if self.index.rank != x.rank or shapes_differ(*others):
            raise ShapeError(f"the index {self.index} may differ from {x} only along axis {self.axis}")
        require_shape("the source", source, self.index.shape)


@opcode(5138, "SCATTER")
class ScatterElements(Scattering):
    """``x`` with each element of ``source`` at its position ``index`` along ``axis``. Of repeats, the last wins.

    With ``adds``, they are all added to what is there.
    """

    x: In
    source: In
    y: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        self.check_source(self.x, self.source)
        return [TensorType(self.x.shape, common_dtype(self.x, self.source, allowed=NUMBERS))]

    def lower(self, emit: Lowering) -> None:
        x, source, index = emit.read(self.x), emit.read(self.source), self.checked_index(emit, self.x)
        if not (source.count and x.count):
            emit.write(self.y, x)
        elif self.adds:
            emit.write(self.y, x + emit.scatter(ReduceOp.SUM, source, index, self.axis, x.shape[self.axis]))
        else:
            emit.write(self.y, emit.replace_slices(x, source, index, self.axis))

    def flops(self) -> int:
        return self.source.count * self.adds


@opcode(5139, "SCATTER_BACKWARD", gradient_of=ScatterElements)
class ScatterElementsBackward(Scattering, Backward):
    """Adds each element of ``dy`` to the elements of ``dsource`` and ``dx`` that it came from."""

    dy: In
    dx: OptionalAcc
    dsource: OptionalAcc

    def infer(self) -> Sequence[TensorType]:
        self.check_source(self.dy, self.dsource)
        require_shape("the gradient", self.dx, self.dy.shape)
        common_dtype(self.dy, self.dx, self.dsource)
        return ()

    def lower(self, emit: Lowering) -> None:
        dy, index = emit.read(self.dy), self.checked_index(emit, self.dy)
        dx: Expr = dy
        dsource = dy.gather({self.axis: index})
        if not self.adds:
            turns = iota_along(self.axis, index.shape)
            # For each element, the last turn that names it, or a negative number.
            winners = emit.scatter(ReduceOp.MAX, turns, index, self.axis, dy.shape[self.axis])
            dx = where(winners < 0, dy, 0)
            dsource = where(equal(winners.gather({self.axis: index}), turns), dsource, 0)
        for target, value in ((self.dx, dx), (self.dsource, dsource)):
            if target is not None:
                emit.accumulate(target, value)

    def flops(self) -> int:
        return self.dy.count
