"""Rounding, remainders, and the functions that ONNX has no operator for."""

import math

from tapegraph.onnx.builder import Builder, Term, Written, writes
from tapegraph.opcodes.dtypes import FLOATS
from tapegraph.opcodes.native.angles import Atan2
from tapegraph.opcodes.native.functions import Expm1, Log1p
from tapegraph.opcodes.native.rounding import FloorDivide, Remainder, Round, Rounding, Sign


@writes(Round)
def round_(builder: Builder, command: Round) -> Written:
    return builder.read(command.x).apply(Rounding(command.mode).name.capitalize())


@writes(Sign)
def sign(builder: Builder, command: Sign) -> Written:
    # The operator Sign leaves open what becomes of NaN.
    x = builder.read(command.x)
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@writes(Remainder, FloorDivide)
def divide(builder: Builder, command: Remainder | FloorDivide) -> Written:
    a, b = builder.read(command.a), builder.read(command.b)
    by_zero, is_float = b.apply("Equal", 0), a.dtype in FLOATS
    divisor = b if is_float else by_zero.where(1, b)
    # Mod with fmod goes through a float in some runtimes, which rounds large integers.
    rest = a.apply("Mod", b, fmod=1) if is_float else a - a / divisor * divisor
    overshot = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    if isinstance(command, Remainder):
        return overshot.where(rest + b, rest)
    quotient = ((a - rest) / b).apply("Round") if is_float else a / divisor
    return by_zero.where(a / b if is_float else 0, quotient - overshot.to(a.dtype))


@writes(Log1p)
def log1p(builder: Builder, command: Log1p) -> Written:
    """Near 0, the logarithm of the rounded sum is scaled by what that rounding did."""
    x = builder.read(command.x)
    total = x + 1
    plain = total.apply("Log")
    return total.apply("Equal", 1).where(x, (x > 1).where(plain, plain * (x / (total - 1))))


@writes(Expm1)
def expm1(builder: Builder, command: Expm1) -> Written:
    x = builder.read(command.x)
    power = x.apply("Exp")
    return (x.apply("Abs") < 1).where((x * 0.5).apply("Tanh") * (power + 1), power - 1)


def _is_negative(x: Term) -> Term:
    """True for -0 too."""
    return (x < 0) | (1 / x < 0)


@writes(Atan2)
def atan2(builder: Builder, command: Atan2) -> Written:
    a, b = builder.read(command.a), builder.read(command.b)
    rise, run = a.apply("Abs"), b.apply("Abs")
    angle = rise.apply("Equal", run).where((rise > 0).to(a.dtype), rise / run).apply("Atan")
    angle = _is_negative(b).where(math.pi - angle, angle)
    return _is_negative(a).where(-angle, angle)
