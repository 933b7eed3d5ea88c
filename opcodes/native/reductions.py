"""Reductions over any axes."""

import math
from collections.abc import Sequence

from tapegraph.opcodes.dtypes import INT64, NUMBERS, DType
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import Backward, Instruction, opcode
from tapegraph.opcodes.operands import NEW, Acc, Bool, I64List, In, Out, Ref, TensorType
from tapegraph.opcodes.primitives.expr import Expr, Literal, equal, is_nan, where
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.nodes import ReduceOp
from tapegraph.opcodes.primitives.view import View, iota
from tapegraph.opcodes.rules import common_dtype, require_axes


class OverAxes(Instruction):
    axes: I64List
    keepdim: Bool

    def reduced_type(self, x: Ref, dtype: DType) -> TensorType:
        require_axes(x, self.axes)
        kept = [(axis, size) for axis, size in enumerate(x.shape) if self.keepdim or axis not in self.axes]
        return TensorType(tuple(1 if axis in self.axes else size for axis, size in kept), dtype)

    def terms(self, x: Ref) -> int:
        return math.prod(x.sizes[axis] for axis in self.axes)

    def declared(self, result: View) -> View:
        """A result with its reduced axes of size 1, in the shape that the command declares."""
        return result if self.keepdim else result.squeeze(*self.axes)

    def aligned(self, result: View) -> View:
        """The reverse: a result that broadcasts against the input."""
        return result if self.keepdim else result.unsqueeze(*self.axes)


@opcode(4400, "SUM")
class Sum(OverAxes):
    """The sum of ``x`` over ``axes``."""

    x: In
    y: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        return [self.reduced_type(self.x, common_dtype(self.x, allowed=NUMBERS))]

    def lower(self, emit: Lowering) -> None:
        emit.write(self.y, self.declared(emit.sum(emit.read(self.x), self.axes)))


@opcode(4401, "SUM_BACKWARD", gradient_of=Sum)
class SumBackward(OverAxes, Backward):
    """``dx += dy``, broadcast over ``axes``."""

    dy: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        emit.accumulate(self.dx, self.aligned(emit.read(self.dy)))


@opcode(4402, "MEAN")
class Mean(OverAxes):
    """The mean of ``x`` over ``axes``."""

    x: In
    y: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        return [self.reduced_type(self.x, common_dtype(self.x))]

    def lower(self, emit: Lowering) -> None:
        emit.write(self.y, self.declared(emit.sum(emit.read(self.x), self.axes)) / self.terms(self.x))


@opcode(4403, "MEAN_BACKWARD", gradient_of=Mean)
class MeanBackward(OverAxes, Backward):
    """``dx += dy / n``, broadcast over ``axes``, which hold ``n`` elements."""

    dy: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        emit.accumulate(self.dx, self.aligned(emit.read(self.dy)) / self.terms(self.dx))


class Extremum(OverAxes):
    smallest: Bool

    def extreme_type(self, x: Ref) -> TensorType:
        result = self.reduced_type(x, common_dtype(x, allowed=NUMBERS))
        if any(x.shape[axis] == 0 for axis in self.axes):
            raise ShapeError(f"{x} has no elements over the axes {self.axes}, so none is the largest or smallest")
        return result

    def extreme(self, emit: Lowering, x: View) -> View:
        return emit.reduce(ReduceOp.MIN if self.smallest else ReduceOp.MAX, x, self.axes)

    def places(self, x: Ref) -> View:
        """Each element's position among those that it is compared with, in C order."""
        return iota([size if axis in self.axes else 1 for axis, size in enumerate(x.sizes)])


def _attains(x: Expr, extreme: Expr) -> Expr:
    return equal(x, extreme) | is_nan(x)


@opcode(4404, "AMAX")
class Amax(Extremum):
    """The largest value of ``x`` over ``axes``, or with ``smallest`` the smallest. NaN wins."""

    x: In
    y: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        return [self.extreme_type(self.x)]

    def lower(self, emit: Lowering) -> None:
        emit.write(self.y, self.declared(self.extreme(emit, emit.read(self.x))))


@opcode(4405, "AMAX_BACKWARD", gradient_of=Amax)
class AmaxBackward(Extremum, Backward):
    """Shares ``dy`` equally among the elements of ``dx`` at which ``x`` equals ``y``."""

    dy: In
    x: In
    y: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        chosen = _attains(emit.read(self.x), self.aligned(emit.read(self.y)))
        share = emit.compute(self.aligned(emit.read(self.dy)) / emit.sum(chosen.to(self.x.dtype), self.axes))
        emit.accumulate(self.dx, where(chosen, share, Literal(0, share.dtype)))


@opcode(4406, "MAX_WITH_INDICES")
class MaxWithIndices(Extremum):
    """As ``AMAX``, with the first such value's int64 position, counted in C order over ``axes``."""

    x: In
    y: Out = NEW
    indices: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        values = self.extreme_type(self.x)
        return [values, TensorType(values.shape, INT64)]

    def lower(self, emit: Lowering) -> None:
        x = emit.read(self.x)
        extreme = self.extreme(emit, x)
        candidates = where(_attains(x, extreme), self.places(self.x), self.terms(self.x))
        emit.write(self.y, self.declared(extreme))
        emit.write(self.indices, self.declared(emit.reduce(ReduceOp.MIN, candidates, self.axes)))


@opcode(4407, "MAX_WITH_INDICES_BACKWARD", gradient_of=MaxWithIndices)
class MaxWithIndicesBackward(Extremum, Backward):
    """Adds ``dy`` to the elements of ``dx`` at ``indices``."""

    dy: In
    indices: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        dy, indices = (self.aligned(emit.read(ref)) for ref in (self.dy, self.indices))
        emit.accumulate(self.dx, where(equal(self.places(self.dx), indices), dy, Literal(0, dy.dtype)))
