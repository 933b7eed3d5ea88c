"""Transcendental functions of float32 vectors, within a few units in the last place.

Each reduces its argument to a short interval, and evaluates a polynomial that is fitted when the code is generated.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from tapegraph.runtime.cpu.vector.emitter import FLOAT, INT, Value

# ln 2 in two parts, of which the first has so few bits that its product with an exponent is exact.
LN2_HIGH = 355 / 512
LN2_LOW = math.log(2) - LN2_HIGH
HALF_LN2 = 0.35
MANTISSA_BITS, EXPONENT_BIAS = 23, 127
# Adding this rounds to a whole number, which then stands in the low bits.
ROUNDER = 1.5 * 2**MANTISSA_BITS


@cache
def _coefficients(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    fit = Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return [float(coefficient) for coefficient in fit.convert(kind=Polynomial).coef]


def _approximate(function: Callable[[float], float], x: Value, low: float, high: float, degree: int) -> Value:
    *lower, highest = _coefficients(function, low, high, degree)
    total = x.like(highest)
    for coefficient in reversed(lower):
        total = total.multiply_add(x, coefficient)
    return total


def _exp_remainder(x: float) -> float:
    return (math.expm1(x) - x) / x**2


def _expm1_near_zero(x: Value) -> Value:
    return _approximate(_exp_remainder, x, -HALF_LN2, HALF_LN2, 5).multiply_add(x * x, x)


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + EXPONENT_BIAS) << MANTISSA_BITS).convert("bitcast", FLOAT)


def _reduce(x: Value) -> tuple[Value, Value]:
    """``n`` and ``expm1(r)`` such that ``x = n ln 2 + r``."""
    rounded = x.multiply_add(1 / math.log(2), ROUNDER)
    whole = rounded - ROUNDER
    rest = whole.multiply_add(-LN2_LOW, whole.multiply_add(-LN2_HIGH, x))
    return rounded.convert("bitcast", INT) - x.like(ROUNDER).convert("bitcast", INT), _expm1_near_zero(rest)


def exp(x: Value) -> Value:
    exponent, rest = _reduce(x.at_least(-105).at_most(89))
    # In two halves, so that the result can be subnormal or infinite.
    half = exponent >> 1
    return (rest + 1) * _power_of_two(half) * _power_of_two(exponent - half)


def _moderate_expm1(x: Value) -> Value:
    exponent, rest = _reduce(x)
    scale = _power_of_two(exponent)
    return rest.multiply_add(scale, scale - 1)


def expm1(x: Value) -> Value:
    return (x > 20).choose(exp(x), _moderate_expm1(x.at_least(-20).at_most(20)))


def tanh(x: Value) -> Value:
    grown = _moderate_expm1(abs(x).at_most(10) * 2)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def _erf_over_x(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _log_erfc_past_one(distance: float) -> float:
    return math.log(math.erfc(1 + distance))


def erf(x: Value) -> Value:
    size = abs(x).at_most(4)
    near = size * _approximate(_erf_over_x, size * size, 0, 1, 6)
    exponent, rest = _reduce(_approximate(_log_erfc_past_one, size - 1, 0, 3, 8))
    far = 1 - (rest + 1) * _power_of_two(exponent)
    return (size >= 1).choose(far, near).intrinsic("copysign", x)


def _atanh_remainder(square: float) -> float:
    return (math.atanh(math.sqrt(square)) / math.sqrt(square) - 1) / square


def log(x: Value) -> Value:
    subnormal = x < 2.0**-126
    bits = subnormal.choose(x * 2.0**MANTISSA_BITS, x).convert("bitcast", INT)
    exponent = (bits - x.like(math.sqrt(0.5)).convert("bitcast", INT)) >> MANTISSA_BITS
    mantissa = (bits - (exponent << MANTISSA_BITS)).convert("bitcast", FLOAT)
    whole = subnormal.choose(exponent - MANTISSA_BITS, exponent).convert("sitofp", FLOAT)
    ratio = (mantissa - 1) / (mantissa + 1)
    square = ratio * ratio
    rest = (_approximate(_atanh_remainder, square, 0, 0.03, 2) * square).multiply_add(ratio, ratio) * 2
    result = whole.multiply_add(LN2_HIGH, whole.multiply_add(LN2_LOW, rest))
    special = x.equals(0).choose(x.like(-math.inf), (x < 0).choose(x.like(math.nan), x))
    return ((x > 0) & (x < math.inf)).choose(result, special)


def log1p(x: Value) -> Value:
    total = x + 1
    # The quotient undoes the rounding of the sum.
    return (total.equals(1) | x.equals(math.inf)).choose(x, log(total) * (x / (total - 1)))


FLOAT32_FUNCTIONS = {"exp": exp, "expm1": expm1, "tanh": tanh, "erf": erf, "log": log, "log1p": log1p}
