"""The angle of a point. Back ends have no arc tangent, so it is found from the sine and the cosine."""

import math
from collections.abc import Sequence

from tapegraph.opcodes.instruction import opcode
from tapegraph.opcodes.operands import In, OptionalAcc
from tapegraph.opcodes.pointwise import Binary, PointwiseBackward
from tapegraph.opcodes.primitives.expr import Expr, apply, equal, maximum, minimum, where


def _arc_tangent(slope: Expr) -> Expr:
    """For a slope from 0 to 1. The guess is within 0.004, so three terms of the series correct it to the last bit."""
    guess = slope * (math.pi / 4 + 0.273 * (1 - slope))
    sin, cos = apply("sin", guess), apply("cos", guess)
    miss = (slope * cos - sin) / (cos + slope * sin)
    square = miss * miss
    return guess + miss * (1 + square * (square * 0.2 - 1 / 3))


def _is_negative(x: Expr) -> Expr:
    """True for -0 too."""
    return (x < 0) | (1 / x < 0)


@opcode(5131, "ATAN2")
class Atan2(Binary):
    """``y = atan2(a, b)``: the angle of the point (b, a), from -pi to pi."""

    def formula(self, a: Expr, b: Expr) -> Expr:
        short, long = minimum(abs(a), abs(b)), maximum(abs(a), abs(b))
        angle = _arc_tangent(where(equal(long, 0), 0, where(equal(short, long), 1, short / long)))
        angle = where(abs(a) > abs(b), math.pi / 2 - angle, angle)
        angle = where(_is_negative(b), math.pi - angle, angle)
        return where(_is_negative(a), -angle, angle)


@opcode(5132, "ATAN2_BACKWARD", gradient_of=Atan2)
class Atan2Backward(PointwiseBackward):
    """``da += dy * b / (a**2 + b**2)``; ``db -= dy * a / (a**2 + b**2)``. At the origin both are 0."""

    dy: In
    a: In
    b: In
    da: OptionalAcc
    db: OptionalAcc

    def formula(self, dy: Expr, a: Expr, b: Expr) -> Sequence[Expr]:
        square = a * a + b * b
        scale = where(equal(square, 0), 0, dy / square)
        return scale * b, -scale * a
