"""Sums, means and the place of the maximum."""

import math
from collections.abc import Sequence

from tapegraph.opcodes.dart.base import DartBackward, DartInstruction, matrix_sizes, require_like, require_span
from tapegraph.opcodes.dart.flat_data import accumulate_part, read_as, read_part, shaped, write_start
from tapegraph.opcodes.instruction import opcode
from tapegraph.opcodes.native.normalization import mean_over
from tapegraph.opcodes.operands import Acc, In, Out
from tapegraph.opcodes.primitives.expr import Expr, equal, is_nan, where
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.nodes import ReduceOp
from tapegraph.opcodes.primitives.view import View, iota


def first_maximum(emit: Lowering, values: View, places: View, axes: Sequence[int], none: int) -> tuple[View, Expr]:
    """The maximum over the axes, and the lowest place that holds it, as a float.

    NaN never wins, and the place is ``none`` if nothing exceeds minus infinity.
    """
    best = emit.reduce(ReduceOp.MAX, where(is_nan(values), -math.inf, values), axes)
    beyond = places.buffer.count
    place = emit.reduce(ReduceOp.MIN, where(equal(values, best), places, beyond), axes)
    return best, where(best > -math.inf, place.to(values.dtype), none)


@opcode(600, "SUM_REDUCE")
class SumAll(DartInstruction):
    """``y[0] = sum(x)``."""

    x: In
    y: Out

    def check(self) -> None:
        require_span("values", self.y, 0, 1, self.y.count)

    def lower(self, emit: Lowering) -> None:
        write_start(emit, self.y, emit.sum(emit.read(self.x)))


@opcode(601, "SUM_REDUCE_BACKWARD", gradient_of=SumAll)
class SumAllBackward(DartBackward):
    """``dx += dy[0]``."""

    dy: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        emit.accumulate(self.dx, read_part(emit, self.dy, 0))


class OverRows(DartInstruction):
    """One value for each column of a matrix."""

    x: In
    y: Out

    def check(self) -> None:
        require_like("the output", self.y, matrix_sizes("the input", self.x)[1])


@opcode(602, "SUM_REDUCE_COLUMNS")
class SumColumns(OverRows):
    """``y[c] = sum(x[:,c])``."""

    def lower(self, emit: Lowering) -> None:
        emit.write(self.y, shaped(emit, emit.sum(emit.read(self.x), [0]), self.y))


@opcode(604, "SUM_REDUCE_ROWS")
class SumRows(DartInstruction):
    """``y[r] += sum(x[r,:])``. ``y`` may be longer than ``x`` has rows."""

    x: In
    y: Acc

    def check(self) -> None:
        require_span("values", self.y, 0, matrix_sizes("the input", self.x)[0], self.y.count)

    def lower(self, emit: Lowering) -> None:
        accumulate_part(emit, self.y, 0, emit.sum(emit.read(self.x), [1]))


@opcode(816, "GLOBAL_AVG_POOL_FORWARD")
class MeanColumns(OverRows):
    """``y[c] = mean(x[:,c])``."""

    def lower(self, emit: Lowering) -> None:
        emit.write(self.y, shaped(emit, mean_over(emit, emit.read(self.x), [0]), self.y))


@opcode(817, "GLOBAL_AVG_POOL_BACKWARD", gradient_of=MeanColumns)
class MeanColumnsBackward(DartBackward):
    """``dx[r,c] += dy[c] / rows``."""

    dy: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        rows, columns = self.dx.sizes
        emit.accumulate(self.dx, read_as(emit, self.dy, columns) / rows)


@opcode(2008, "ARGMAX_FORWARD")
class Argmax(DartInstruction):
    """``y[r]`` is the column of the first maximum of ``x[r,:]``, as a float. NaN wins only in column 0."""

    x: In
    y: Out

    def check(self) -> None:
        rows, columns = matrix_sizes("the input", self.x)
        require_span("columns", self.x, 0, 1, columns)
        require_like("the output", self.y, rows)

    def lower(self, emit: Lowering) -> None:
        x = emit.read(self.x)
        _, column = first_maximum(emit, x, iota(x.shape[1:]), [1], none=0)
        emit.write(self.y, shaped(emit, where(is_nan(x.slice(1, 0, 1)), 0, column), self.y))
