"""Softmax and its logarithm along one axis."""

from collections.abc import Sequence

from tapegraph.opcodes.instruction import Backward, Instruction, opcode
from tapegraph.opcodes.operands import I64, NEW, Acc, Bool, In, Out, Ref, TensorType
from tapegraph.opcodes.primitives.attention import finite_top, share_of
from tapegraph.opcodes.primitives.expr import apply, equal, exp, where
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.nodes import ReduceOp
from tapegraph.opcodes.primitives.view import View
from tapegraph.opcodes.rules import common_dtype, require_axes


def softmax_parts(emit: Lowering, x: View, axis: int, masked_rows: bool = False) -> tuple[View, View]:
    """The largest value, and the sum of the exponentials once it is taken off."""
    top = emit.reduce(ReduceOp.MAX, x, [axis])
    if masked_rows:
        top = emit.compute(finite_top(top))
    return top, emit.sum(exp(x - top), [axis])


class AlongAxis(Instruction):
    axis: I64

    def same_type(self, x: Ref) -> Sequence[TensorType]:
        require_axes(x, [self.axis])
        return [TensorType(x.shape, common_dtype(x))]


@opcode(4316, "SOFTMAX_ND")
class Softmax(AlongAxis):
    """``y = exp(x) / sum(exp(x))`` along ``axis``. A row that is all ``-inf`` gives NaN, or with ``masked_rows`` 0."""

    x: In
    y: Out = NEW
    masked_rows: Bool = False

    def infer(self) -> Sequence[TensorType]:
        return self.same_type(self.x)

    def lower(self, emit: Lowering) -> None:
        x = emit.read(self.x)
        top, total = softmax_parts(emit, x, self.axis, self.masked_rows)
        emit.write(self.y, exp(x - top) * emit.compute(share_of(total) if self.masked_rows else 1 / total))

    def flops(self) -> int:
        return 4 * self.x.count


@opcode(4317, "SOFTMAX_ND_BACKWARD", gradient_of=Softmax)
class SoftmaxBackward(AlongAxis, Backward):
    """``dx += y * (dy - sum(dy * y))``, the sum being along ``axis``."""

    dy: In
    y: In
    dx: Acc
    masked_rows: Bool

    def lower(self, emit: Lowering) -> None:
        dy, y = emit.read(self.dy), emit.read(self.y)
        emit.accumulate(self.dx, y * (dy - emit.sum(dy * y, [self.axis])))


@opcode(4318, "LOG_SOFTMAX")
class LogSoftmax(AlongAxis):
    """``y = x - log(sum(exp(x)))`` along ``axis``."""

    x: In
    y: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        return self.same_type(self.x)

    def lower(self, emit: Lowering) -> None:
        x = emit.read(self.x)
        below = x - emit.reduce(ReduceOp.MAX, x, [self.axis])
        # The top's own 1 stays out of the sum, which would otherwise round away all that is tiny beside it.
        others = emit.sum(where(equal(below, 0), 0, exp(below)), [self.axis])
        ties = emit.sum(equal(below, 0).to(x.dtype), [self.axis]) - 1
        # In two steps: a large top would swallow the logarithm if they were added first.
        emit.write(self.y, below - emit.compute(apply("log1p", others + ties)))

    def flops(self) -> int:
        return 4 * self.x.count


@opcode(4319, "LOG_SOFTMAX_BACKWARD", gradient_of=LogSoftmax)
class LogSoftmaxBackward(AlongAxis, Backward):
    """``dx += dy - exp(y) * sum(dy)``, the sum being along ``axis``."""

    dy: In
    y: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        dy = emit.read(self.dy)
        emit.accumulate(self.dx, dy - exp(emit.read(self.y)) * emit.sum(dy, [self.axis]))
