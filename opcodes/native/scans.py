"""Running sums, and products along an axis. Both take a logarithmic number of maps, in an order that is fixed."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce

from tapegraph.opcodes.dtypes import NUMBERS
from tapegraph.opcodes.instruction import Backward, Instruction, opcode
from tapegraph.opcodes.operands import I64, NEW, Acc, In, Out, TensorType
from tapegraph.opcodes.primitives.expr import Expr
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.view import View
from tapegraph.opcodes.rules import common_dtype, require_axes

# How many partial results each pass joins.
_RADIX = 4


def _padded(emit: Lowering, x: View, axis: int, before: int, after: int, fill: int) -> View:
    return emit.pad(x, [(before, after) if each == axis else (0, 0) for each in range(x.rank)], fill)


def _scan(emit: Lowering, x: View, axis: int, combine: Callable[[Expr, Expr], Expr], identity: int) -> View:
    """Each element combined with all before it. Every pass multiplies the ``reach`` that the elements cover."""
    length, reach = x.shape[axis], 1
    while reach < length and x.count:
        shifts = range(0, min(length, _RADIX * reach), reach)
        padded = _padded(emit, x, axis, shifts[-1], 0, identity)
        terms: list[Expr] = [padded.slice(axis, shift, length) for shift in shifts]
        x, reach = emit.compute(reduce(combine, terms)), reach * _RADIX
    return x


@opcode(5133, "CUMSUM")
class Cumsum(Instruction):
    """Each element of ``x`` added to all before it along ``axis``."""

    x: In
    y: Out = NEW
    axis: I64

    def infer(self) -> Sequence[TensorType]:
        require_axes(self.x, [self.axis])
        return [TensorType(self.x.shape, common_dtype(self.x, allowed=NUMBERS))]

    def lower(self, emit: Lowering) -> None:
        emit.write(self.y, _scan(emit, emit.read(self.x), self.axis, operator.add, 0))


@opcode(5134, "CUMSUM_BACKWARD", gradient_of=Cumsum)
class CumsumBackward(Backward):
    """Adds to each element of ``dx`` the sum of ``dy`` from there on."""

    dy: In
    dx: Acc
    axis: I64

    def lower(self, emit: Lowering) -> None:
        sums = _scan(emit, emit.read(self.dy).flip([self.axis]), self.axis, operator.add, 0)
        emit.accumulate(self.dx, sums.flip([self.axis]))


@opcode(5135, "PROD")
class Prod(Instruction):
    """The product of ``x`` along ``axis``, which remains with size 1."""

    x: In
    y: Out = NEW
    axis: I64

    def infer(self) -> Sequence[TensorType]:
        require_axes(self.x, [self.axis])
        shape = tuple(1 if axis == self.axis else size for axis, size in enumerate(self.x.shape))
        return [TensorType(shape, common_dtype(self.x, allowed=NUMBERS))]

    def lower(self, emit: Lowering) -> None:
        x, axis = emit.read(self.x), self.axis
        while (length := x.shape[axis]) != 1:
            half = max(1, (length + 1) // 2)
            x = _padded(emit, x, axis, 0, 2 * half - length, 1)
            x = emit.compute(x.slice(axis, 0, half, 2) * x.slice(axis, 1, half, 2))
        emit.write(self.y, x)


@opcode(5136, "PROD_BACKWARD", gradient_of=Prod)
class ProdBackward(Backward):
    """Adds to each element of ``dx`` the product of ``dy`` and the other elements, with no division by a zero."""

    dy: In
    x: In
    dx: Acc
    axis: I64

    def lower(self, emit: Lowering) -> None:
        x, axis = emit.read(self.x), self.axis
        before, after = (
            _scan(emit, _padded(emit, each, axis, 1, -1, 1), axis, operator.mul, 1) for each in (x, x.flip([axis]))
        )
        emit.accumulate(self.dx, emit.read(self.dy) * (before * after.flip([axis])))
