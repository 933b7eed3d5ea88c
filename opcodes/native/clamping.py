"""Clamping. The opcodes give the same values, and differ in the gradient where a value equals a bound."""

from collections.abc import Sequence

from tapegraph.opcodes.dtypes import NUMBERS
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import opcode
from tapegraph.opcodes.operands import NEW, Acc, In, OptionalAcc, OptionalIn, Out, TensorType
from tapegraph.opcodes.pointwise import Pointwise, PointwiseBackward
from tapegraph.opcodes.primitives.expr import Expr, Literal, equal, maximum, minimum, where


class Clamp(Pointwise):
    accepts = NUMBERS

    x: In
    low: OptionalIn
    high: OptionalIn
    y: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        if self.low is None and self.high is None:
            raise ShapeError(f"{self.x} needs a lower bound, an upper bound or both")
        return super().infer()

    def formula(self, x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
        raised = x if low is None else maximum(x, low)
        return raised if high is None else minimum(raised, high)


@opcode(4230, "CLAMP_ND")
class InclusiveClamp(Clamp):
    """``y = min(max(x, low), high)``. One bound may be absent. NaN wins."""


@opcode(4231, "CLAMP_ND_BACKWARD", gradient_of=InclusiveClamp)
class InclusiveClampBackward(PointwiseBackward):
    """Adds ``dy`` to ``dx`` where ``low <= x <= high``, and elsewhere to the gradient of the bound that held."""

    dy: In
    x: In
    low: OptionalIn
    high: OptionalIn
    dx: OptionalAcc
    dlow: OptionalAcc
    dhigh: OptionalAcc

    def formula(self, dy: Expr, x: Expr, low: Expr | None = None, high: Expr | None = None) -> Sequence[Expr]:
        low = Literal(float("-inf"), x.dtype) if low is None else low
        high = Literal(float("inf"), x.dtype) if high is None else high
        chosen = (x >= low) & (x <= high), (x < low) & (low < high), (x > high) | (high < low)
        return [where(each, dy, Literal(0, dy.dtype)) for each in chosen]


@opcode(4232, "CLAMP_CONSTANT")
class ConstantClamp(Clamp):
    """As ``CLAMP_ND``, for bounds that are constants. The slope at a bound is 0."""

    without_gradient = ("low", "high")


@opcode(4233, "CLAMP_CONSTANT_BACKWARD", gradient_of=ConstantClamp)
class ConstantClampBackward(PointwiseBackward):
    """``dx += dy`` where ``low < x < high``."""

    dy: In
    x: In
    low: OptionalIn
    high: OptionalIn
    dx: Acc

    def formula(self, dy: Expr, x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
        zero = Literal(0, dy.dtype)
        above = dy if low is None else where(x > low, dy, zero)
        return above if high is None else where(x < high, above, zero)


@opcode(4234, "CLAMP_SHARED")
class SharedClamp(Clamp):
    """As ``CLAMP_ND``, with both bounds. A value and a bound that are equal share the gradient."""

    low: In
    high: In


@opcode(4235, "CLAMP_SHARED_BACKWARD", gradient_of=SharedClamp)
class SharedClampBackward(PointwiseBackward):
    """Adds ``dy`` to the gradient of the operand that was chosen.

    Where ``x`` equals one bound, each gets half. Where all three are equal, ``x`` gets it all.
    """

    dy: In
    x: In
    low: In
    high: In
    dx: OptionalAcc
    dlow: OptionalAcc
    dhigh: OptionalAcc

    def formula(self, dy: Expr, x: Expr, low: Expr, high: Expr) -> Sequence[Expr]:
        zero, half = Literal(0, dy.dtype), dy * 0.5
        at_low, at_high = (equal(x, bound) & (low < high) for bound in (low, high))
        return (
            where((x < low) | (x > high), zero, where(at_low | at_high, half, dy)),
            where((x < low) & (low <= high), dy, where(at_low, half, zero)),
            where(((x > high) & (low <= high)) | (high < low), dy, where(at_high, half, zero)),
        )
