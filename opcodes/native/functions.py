"""Mathematical functions of one value."""

import math

from tapegraph.opcodes.instruction import opcode
from tapegraph.opcodes.operands import Acc, In
from tapegraph.opcodes.pointwise import PointwiseBackward, Unary
from tapegraph.opcodes.primitives.expr import Expr, apply, exp, log


class SlopeAtInput(PointwiseBackward):
    dy: In
    x: In
    dx: Acc


@opcode(4211, "LOG_ND")
class Log(Unary):
    """``y = log(x)``. Unlike ``LOG_ELEMENTWISE``, it does not clamp ``x``."""

    def formula(self, x: Expr) -> Expr:
        return log(x)


@opcode(4212, "LOG_ND_BACKWARD", gradient_of=Log)
class LogBackward(SlopeAtInput):
    """``dx += dy / x``."""

    def formula(self, dy: Expr, x: Expr) -> Expr:
        return dy / x


@opcode(4213, "ERF")
class Erf(Unary):
    """``y = erf(x)``."""

    def formula(self, x: Expr) -> Expr:
        return apply("erf", x)


@opcode(4214, "ERF_BACKWARD", gradient_of=Erf)
class ErfBackward(SlopeAtInput):
    """``dx += dy * 2 * exp(-x**2) / sqrt(pi)``."""

    def formula(self, dy: Expr, x: Expr) -> Expr:
        return dy * (exp(-(x * x)) * (2 / math.sqrt(math.pi)))


@opcode(4215, "SIN")
class Sin(Unary):
    """``y = sin(x)``."""

    def formula(self, x: Expr) -> Expr:
        return apply("sin", x)


@opcode(4216, "SIN_BACKWARD", gradient_of=Sin)
class SinBackward(SlopeAtInput):
    """``dx += dy * cos(x)``."""

    def formula(self, dy: Expr, x: Expr) -> Expr:
        return dy * apply("cos", x)


@opcode(4217, "COS")
class Cos(Unary):
    """``y = cos(x)``."""

    def formula(self, x: Expr) -> Expr:
        return apply("cos", x)


@opcode(4218, "COS_BACKWARD", gradient_of=Cos)
class CosBackward(SlopeAtInput):
    """``dx -= dy * sin(x)``."""

    def formula(self, dy: Expr, x: Expr) -> Expr:
        return -dy * apply("sin", x)


@opcode(5127, "LOG1P")
class Log1p(Unary):
    """``y = log(1 + x)``, without rounding the sum."""

    def formula(self, x: Expr) -> Expr:
        return apply("log1p", x)


@opcode(5128, "LOG1P_BACKWARD", gradient_of=Log1p)
class Log1pBackward(SlopeAtInput):
    """``dx += dy / (1 + x)``."""

    def formula(self, dy: Expr, x: Expr) -> Expr:
        return dy / (1 + x)


@opcode(5129, "EXPM1")
class Expm1(Unary):
    """``y = exp(x) - 1``, without rounding the power."""

    def formula(self, x: Expr) -> Expr:
        return apply("expm1", x)


@opcode(5130, "EXPM1_BACKWARD", gradient_of=Expm1)
class Expm1Backward(SlopeAtInput):
    """``dx += dy * exp(x)``."""

    def formula(self, dy: Expr, x: Expr) -> Expr:
        return dy * exp(x)
