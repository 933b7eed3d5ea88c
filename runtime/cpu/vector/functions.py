"""Transcendental functions of float32 vectors, within a few units in the last place.

Each reduces its argument to a short interval, and evaluates a polynomial that is fitted when the code is generated.
AVX-512 has instructions that scale by a power of two and look up a table, which halve the work of exp and erf.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
from llvmlite import ir
from numpy.polynomial import Chebyshev, Polynomial

from tapegraph.runtime.cpu.vector.emitter import FLOAT, INT, SHORT, Operand, Value

# ln 2 in two parts, of which the first has so few bits that its product with an exponent is exact.
LN2_HIGH = 355 / 512
LN2_LOW = math.log(2) - LN2_HIGH
HALF_LN2 = 0.35
MANTISSA_BITS, EXPONENT_BIAS = 23, 127
# Adding this rounds to a whole number, which then stands in the low bits.
ROUNDER = 1.5 * 2**MANTISSA_BITS
# The floats in an AVX-512 register, and so the entries of a table.
REGISTER_LANES = 16
# The table's polynomials for erf lie so far apart. Around the last one, erf rounds to 1.
ERF_SPACING = 9 / 32


@cache
def _coefficients(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    fit = Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return [float(coefficient) for coefficient in fit.convert(kind=Polynomial).coef]


def _approximate(function: Callable[[float], float], x: Value, low: float, high: float, degree: int) -> Value:
    return _horner(_coefficients(function, low, high, degree), x)


def _horner(coefficients: Sequence[Operand], x: Value) -> Value:
    *lower, highest = coefficients
    total = x.like(highest)
    for coefficient in reversed(lower):
        total = total.multiply_add(x, coefficient)
    return total


def _exp_remainder(x: float) -> float:
    return (math.expm1(x) - x) / x**2 if x else 0.5


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + EXPONENT_BIAS) << MANTISSA_BITS).convert("bitcast", FLOAT)


def _by_registers(function: Callable[..., Value], *vectors: Value) -> Value:
    """Apply a function of whole AVX-512 registers to vectors of any length."""
    lanes = vectors[0].type.count
    pieces = [
        function(*(each.shuffle(each, [(first + lane) % lanes for lane in range(REGISTER_LANES)]) for each in vectors))
        for first in range(0, lanes, REGISTER_LANES)
    ]
    while len(pieces) > 1:
        pieces = [a.shuffle(b, range(2 * a.type.count)) for a, b in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0].shuffle(pieces[0], range(lanes))


def _reduce(x: Value) -> tuple[Value, Value, Value]:
    """``n``, as an integer and as a float, and ``r`` such that ``x = n ln 2 + r``."""
    rounded = x.multiply_add(1 / math.log(2), ROUNDER)
    whole = rounded - ROUNDER
    rest = whole.multiply_add(-LN2_LOW, whole.multiply_add(-LN2_HIGH, x))
    return rounded.convert("bitcast", INT) - x.like(ROUNDER).convert("bitcast", INT), whole, rest


def _exp_near_zero(x: Value) -> Value:
    return _horner([1, 1, *_coefficients(_exp_remainder, -HALF_LN2, HALF_LN2, 4)], x)


def _scaled(x: Value, exponent: Value) -> Value:
    all_lanes, usual_rounding = x.emit.constant(SHORT, -1), x.emit.constant(INT, 4)
    return x.emit.call("llvm.x86.avx512.mask.scalef.ps.512", x.type, x, exponent, x, all_lanes, usual_rounding)


def exp(x: Value) -> Value:
    exponent, whole, rest = _reduce(x.at_least(-105).at_most(89))
    if x.emit.has_avx512:
        return _by_registers(_scaled, _exp_near_zero(rest), whole)
    # In two halves, so that the result can be subnormal or infinite.
    half = exponent >> 1
    return _exp_near_zero(rest) * _power_of_two(half) * _power_of_two(exponent - half)


def _moderate_expm1(x: Value) -> Value:
    exponent, _, rest = _reduce(x)
    near_zero = _approximate(_exp_remainder, rest, -HALF_LN2, HALF_LN2, 5).multiply_add(rest * rest, rest)
    scale = _power_of_two(exponent)
    return near_zero.multiply_add(scale, scale - 1)


def expm1(x: Value) -> Value:
    return (x > 20).choose(exp(x), _moderate_expm1(x.at_least(-20).at_most(20)))


def tanh(x: Value) -> Value:
    grown = _moderate_expm1(abs(x).at_most(10) * 2)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def _erf_over_x(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _log_erfc_past_one(distance: float) -> float:
    return math.log(math.erfc(1 + distance))


@cache
def _erf_around(centre: float) -> list[float]:
    """The coefficients of a polynomial in the distance from the centre. The first is exact, so erf(0) is 0."""
    reach, value = ERF_SPACING / 2, math.erf(centre)
    # The nodes avoid 0, as the interval is not symmetric.
    low = -1.001 * reach if centre else 0
    return [value, *_coefficients(lambda distance: (math.erf(centre + distance) - value) / distance, low, reach, 4)]


def _erf_by_table(x: Value) -> Value:
    size = abs(x).at_most((REGISTER_LANES - 1) * ERF_SPACING)
    rounded = size.multiply_add(1 / ERF_SPACING, ROUNDER)

    def look_up(table: Sequence[float], entries: Value) -> Value:
        values = x.emit.constant(ir.VectorType(FLOAT, REGISTER_LANES), table)
        return x.emit.call("llvm.x86.avx512.permvar.sf.512", values.type, values, entries)

    tables = zip(*(_erf_around(entry * ERF_SPACING) for entry in range(REGISTER_LANES)), strict=True)
    coefficients = [_by_registers(partial(look_up, table), rounded.convert("bitcast", INT)) for table in tables]
    return _horner(coefficients, (rounded - ROUNDER).multiply_add(-ERF_SPACING, size)).intrinsic("copysign", x)


def erf(x: Value) -> Value:
    if x.emit.has_avx512:
        return _erf_by_table(x)
    size = abs(x).at_most(4)
    near = size * _approximate(_erf_over_x, size * size, 0, 1, 6)
    exponent, _, rest = _reduce(_approximate(_log_erfc_past_one, size - 1, 0, 3, 8))
    far = 1 - _exp_near_zero(rest) * _power_of_two(exponent)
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
