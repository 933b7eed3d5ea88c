"""Rounding, signs, and division with a remainder."""

import math
from collections.abc import Sequence
from enum import IntEnum

from tapegraph.opcodes.dtypes import FLOAT32, FLOAT64, FLOATS, NUMBERS
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import opcode
from tapegraph.opcodes.operands import I64, Acc, In, OptionalAcc, TensorType
from tapegraph.opcodes.pointwise import Binary, PointwiseBackward, Unary
from tapegraph.opcodes.primitives.expr import Expr, apply, equal, extreme, maximum, not_equal, where
from tapegraph.opcodes.primitives.view import splat

# Each takes 23 bits off the quotient, so these cover all that float32 can hold.
_REMAINDER_STEPS = 6


class Rounding(IntEnum):
    """Named as the ONNX operators."""

    FLOOR = 0
    CEIL = 1
    ROUND = 2


def _floor(x: Expr) -> Expr:
    return apply("floor", x)


def _nearest_even(x: Expr) -> Expr:
    below = _floor(abs(x))
    fraction, odd = abs(x) - below, not_equal(_floor(below * 0.5) * 2, below)
    size = where((fraction > 0.5) | (equal(fraction, 0.5) & odd), below + 1, below)
    return where(x < 0, -size, where(x > 0, size, x))


class NoSlope(PointwiseBackward):
    dy: In
    dx: Acc

    def formula(self, dy: Expr) -> Expr:
        return splat(0, dy.dtype, dy.shape)


@opcode(5120, "ROUND")
class Round(Unary):
    """``x`` as a whole number. ``mode`` is 0 down, 1 up, or 2 to the nearest, with ties to the even one."""

    mode: I64

    def infer(self) -> Sequence[TensorType]:
        if self.mode not in tuple(Rounding):
            raise ShapeError(f"mode {self.mode} is not a way to round")
        return super().infer()

    def formula(self, x: Expr) -> Expr:
        if self.mode == Rounding.ROUND:
            return _nearest_even(x)
        return _floor(x) if self.mode == Rounding.FLOOR else -_floor(-x)


@opcode(5121, "ROUND_BACKWARD", gradient_of=Round)
class RoundBackward(NoSlope):
    """``dx += 0``."""

    mode: I64


@opcode(5122, "SIGN")
class Sign(Unary):
    """``y = 1`` where ``x > 0``, -1 where ``x < 0``, and 0 elsewhere, as for NaN."""

    accepts = NUMBERS

    def formula(self, x: Expr) -> Expr:
        return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@opcode(5123, "SIGN_BACKWARD", gradient_of=Sign)
class SignBackward(NoSlope):
    """``dx += 0``."""


def _signs_differ(a: Expr, b: Expr) -> Expr:
    return not_equal(a, 0) & ((a < 0) ^ (b < 0))


def _float_remainder(a: Expr, b: Expr) -> Expr:
    """Exact, as a float64. The divisor is split in two, so that its products with 24 bits of a quotient are exact."""
    a, b = a.to(FLOAT64), b.to(FLOAT64)
    high = b.to(FLOAT32).to(FLOAT64)
    high = where(abs(high) < math.inf, high, b)
    rest, low = a, b - high
    for _ in range(_REMAINDER_STEPS):
        quotient = _floor((rest / b).to(FLOAT32).to(FLOAT64) + 0.5)
        rest = rest - quotient * high - quotient * low
    rest = where(abs(a) < abs(b), a, rest)
    return where(_signs_differ(rest, b), rest + b, rest)


def _float_quotient(a: Expr, b: Expr) -> Expr:
    """The floor of ``a / b`` would be too large where the division rounds up to a whole number, as 1 / 0.1 does."""
    whole = _nearest_even((a.to(FLOAT64) - _float_remainder(a, b)) / b.to(FLOAT64)).to(a.dtype)
    below_one = where(_signs_differ(a, b), -1, a / b * 0)
    return where(
        abs(a) < abs(b), below_one, where((abs(a / b) > 2.0**64) & (abs(a) < math.inf) | equal(b, 0), a / b, whole)
    )


def _whole_quotient(a: Expr, b: Expr) -> Expr:
    """Back ends divide only what is not negative. No case negates the lowest integer, which would overflow."""
    dividend = where(b > 0, where(a < 0, -1 - a, a), where(a > 0, a - 1, maximum(b - a, 0)))
    size = apply("quotient", dividend, maximum(abs(maximum(b, -extreme(b.dtype, 1))), 1))
    quotient = where(_signs_differ(a, b), -1 - size, where((b < 0) & (a <= b), size + 1, size))
    return where(equal(b, 0), 0, quotient)


@opcode(5124, "FLOOR_DIVIDE")
class FloorDivide(Binary):
    """``y = a // b``, as in Python. An integer divided by 0 gives 0. No gradient passes."""

    accepts = NUMBERS
    stops_gradient = True

    def formula(self, a: Expr, b: Expr) -> Expr:
        return _float_quotient(a, b) if a.dtype in FLOATS else _whole_quotient(a, b)


@opcode(5125, "REMAINDER")
class Remainder(Binary):
    """``y = a % b``, as in Python. It is 0 for an integer ``b`` of 0, and NaN if ``a / b`` is beyond float32."""

    accepts = NUMBERS

    def formula(self, a: Expr, b: Expr) -> Expr:
        if a.dtype in FLOATS:
            return _float_remainder(a, b).to(a.dtype)
        return where(equal(b, 0), 0, a - _whole_quotient(a, b) * b)


@opcode(5126, "REMAINDER_BACKWARD", gradient_of=Remainder)
class RemainderBackward(PointwiseBackward):
    """``da += dy``; ``db -= dy * (a // b)``."""

    dy: In
    a: In
    b: In
    da: OptionalAcc
    db: OptionalAcc

    def formula(self, dy: Expr, a: Expr, b: Expr) -> Sequence[Expr]:
        return dy, -dy * _float_quotient(a, b)
