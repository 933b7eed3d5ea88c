"""Element-wise expressions. Operands broadcast, types never convert unasked, and NaN propagates."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from tapegraph.opcodes.dtypes import BOOL, FLOATS, INTEGERS, DType
from tapegraph.opcodes.sizes import broadcast_shapes, concrete

# All that a back end implements, besides the leaves in formula.py. Integers wrap on overflow.
ARITHMETIC = ("add", "sub", "mul", "neg", "abs")
FLOAT_ONLY = ("div", "pow", "sqrt", "floor", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos")
# "quotient" takes a dividend of at least 0 and a divisor of at least 1. "shift_right" keeps the sign.
INTEGER_ONLY = ("quotient", "shift_left", "shift_right")
BITWISE = ("and", "or", "xor")
COMPARISONS = ("lt", "le", "eq", "ne")
# "cast" from a float to an integer truncates, and only sees values that fit. To bool it means "not zero".
OPERATIONS = (*ARITHMETIC, *FLOAT_ONLY, *INTEGER_ONLY, *BITWISE, *COMPARISONS, "where", "cast")
# Each combines its argument along the last axis of the map.
ROW_OPERATIONS = ("row_sum", "row_max", "row_min")
_ON_FLOATS = frozenset(ARITHMETIC + FLOAT_ONLY + COMPARISONS)
_ON_INTEGERS = frozenset(ARITHMETIC + INTEGER_ONLY + BITWISE + COMPARISONS)


class Expr:
    """None is ever changed. They are not frozen only because that makes them three times as slow to create."""

    __slots__ = ()

    shape: tuple[int, ...]
    dtype: DType

    def __add__(self, other: Operand) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __and__(self, other: Operand) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return apply("xor", self, other)

    def __invert__(self) -> Expr:
        return self ^ Literal(True, BOOL)

    def __lt__(self, other: Operand) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return apply("le", other, self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value: use where()")

    def to(self, dtype: DType) -> Expr:
        """Convert. A float becomes the nearest integer toward zero that fits, and NaN becomes 0."""
        if dtype == self.dtype:
            return self
        source = self
        if self.dtype in FLOATS and dtype in INTEGERS:
            lowest = self.dtype.type(np.iinfo(dtype).min)
            highest = np.nextafter(-lowest, self.dtype.type(0))
            source = where(is_nan(self), 0, clamp(self, float(lowest), float(highest)))
        return Apply("cast", (source,), self.shape, dtype)


Operand: TypeAlias = Expr | float


@dataclass(eq=False, slots=True)
class Apply(Expr):
    operation: str
    arguments: tuple[Expr, ...]
    shape: tuple[int, ...]
    dtype: DType


@dataclass(eq=False, slots=True)
class Constant(Expr):
    """A number that a kernel receives as an argument. Python numbers in an expression become these."""

    value: float
    dtype: DType
    shape: tuple[int, ...] = ()


@dataclass(eq=False, slots=True)
class Literal(Expr):
    """A number compiled into the kernel. Never one from a tape, nor one that depends on a size."""

    value: float
    dtype: DType
    shape: tuple[int, ...] = ()


@dataclass(eq=False, slots=True)
class CoreResult(Expr):
    """What a node's core computed, as its epilogue sees it."""

    shape: tuple[int, ...]
    dtype: DType


def _typed(operands: tuple[Operand, ...]) -> tuple[Expr, ...]:
    (dtype,) = {operand.dtype for operand in operands if isinstance(operand, Expr)}
    return tuple([operand if isinstance(operand, Expr) else Constant(operand, dtype) for operand in operands])


def common_shape(*operands: Expr) -> tuple[int, ...]:
    return _broadcast(*[operand.shape for operand in operands if operand.shape])


@lru_cache(maxsize=1024)
def _broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    return concrete(broadcast_shapes(*shapes))


def result_dtype(operation: str, dtype: DType) -> DType | None:
    """For operands that are all of this type. None if the operation does not take it."""
    if dtype == BOOL:
        allowed = operation in (*BITWISE, "eq", "ne")
    else:
        allowed = operation in (_ON_FLOATS if dtype in FLOATS else _ON_INTEGERS)
    return None if not allowed else BOOL if operation in COMPARISONS else dtype


def apply(operation: str, *operands: Operand) -> Expr:
    arguments = _typed(operands)
    dtype = result_dtype(operation, arguments[0].dtype)
    assert dtype is not None
    return Apply(operation, arguments, common_shape(*arguments), dtype)


def where(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    assert condition.dtype == BOOL
    arguments = (condition, *_typed((chosen, otherwise)))
    return Apply("where", arguments, common_shape(*arguments), arguments[1].dtype)


def equal(a: Expr, b: Operand) -> Expr:
    return apply("eq", a, b)


def not_equal(a: Expr, b: Operand) -> Expr:
    return apply("ne", a, b)


def is_nan(x: Expr) -> Expr:
    return not_equal(x, x)


def maximum(a: Expr, b: Operand) -> Expr:
    _, bound = _typed((a, b))
    return where(a < bound, bound, a) if _never_nan(bound) else where((a > bound) | is_nan(a), a, bound)


def minimum(a: Expr, b: Operand) -> Expr:
    _, bound = _typed((a, b))
    return where(a > bound, bound, a) if _never_nan(bound) else where((a < bound) | is_nan(a), a, bound)


def _never_nan(x: Expr) -> bool:
    """Against such a bound, one comparison and one choice are enough, which a CPU does in one instruction."""
    return x.dtype not in FLOATS or (isinstance(x, Constant | Literal) and not math.isnan(x.value))


def clamp(x: Expr, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(x, low), high)


def power(base: Operand, exponent: Operand) -> Expr:
    return apply("pow", base, exponent)


def sqrt(x: Expr) -> Expr:
    return apply("sqrt", x)


def exp(x: Expr) -> Expr:
    return apply("exp", x)


def log(x: Expr) -> Expr:
    return apply("log", x)


def extreme(dtype: DType, sign: int) -> float:
    """The highest value of a type, or with a negative sign its lowest."""
    if dtype in FLOATS:
        return math.copysign(math.inf, sign)
    return int(np.iinfo(dtype).max if sign > 0 else np.iinfo(dtype).min)
