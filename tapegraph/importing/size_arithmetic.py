"""Element-wise arithmetic on static values that hold free sizes, as models do it on their shapes.

A result is a size again only if it is exact for every run. A truth value is a size that is 0 or 1.
"""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np

from tapegraph.importing.values import FractionalSize, StaticValue
from tapegraph.opcodes.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, DType
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.sizes import Dim, Size, exact_quotient, known_below, larger, scaled, smaller

# A float32 factor is tried on axes up to this size.
_LONGEST_AXIS = 2**16
_COMPARISONS = ("equal", "less", "lessorequal", "greater", "greaterorequal")


class _InexactError(Exception):
    """No size expresses the result."""


def calculate(
    operation: str, inputs: Sequence[StaticValue], axis_sizes: Collection[Dim] = (), to: DType | None = None
) -> StaticValue | None:
    """None if the operation is unknown, or if no size expresses its result. ``"cast"`` converts ``to`` a type.

    ``axis_sizes`` are those of tensors, and so not negative in any run, even where that cannot be proved.
    """
    dtype = to or (BOOL if operation in _COMPARISONS else inputs[-1].dtype)
    function = _Arithmetic(inputs[-1].dtype, dtype, axis_sizes).operations().get(operation)
    if function is None:
        return None
    arrays = np.broadcast_arrays(*(value.array for value in inputs))
    try:
        items = [function(*operands) for operands in zip(*(array.ravel().tolist() for array in arrays), strict=True)]
        with np.errstate(all="ignore"):
            items = [item if _is_free(item) else np.array(item).astype(dtype).item() for item in items]
    except (_InexactError, ShapeError, ArithmeticError, ValueError):
        return None
    return StaticValue.of_items(items, arrays[0].shape, dtype)


def meant_ratio(factor: float) -> Fraction:
    """A float32 is only close to the 1/3 or 0.6 that was meant."""
    meant = Fraction(factor).limit_denominator(1000)
    return meant if np.float32(float(meant)) == factor else Fraction(factor)


def scaled_in_float32(size: Size, factor: float) -> Dim | None:
    """``floor(size * factor)`` with a float32 product, if its rounding is that of the ratio that was meant."""
    ratio, sizes = meant_ratio(factor), np.arange(_LONGEST_AXIS)
    if not 0 < factor < _LONGEST_AXIS or ratio.denominator > _LONGEST_AXIS:
        return None
    products = np.floor(sizes.astype(FLOAT32) * np.float32(factor))
    same = np.array_equal(products, sizes * ratio.numerator // ratio.denominator)
    return size * ratio.numerator // ratio.denominator if same else None


def _is_free(item: object) -> bool:
    return isinstance(item, Size | FractionalSize)


def _ratio(item: Any) -> tuple[Dim, int]:
    """The numerator and denominator of a value with which a float still calculates exactly."""
    if isinstance(item, FractionalSize):
        if item.factor == 1 and isinstance(item.divisor, int) and item.divisor.bit_count() == 1:
            return item.size, item.divisor
    elif not isinstance(item, float):
        return item if isinstance(item, Size) else int(item), 1
    elif abs(item) <= 2**24 and (item.is_integer() or max(map(abs, item.as_integer_ratio())) <= 256):
        return item.as_integer_ratio()
    raise _InexactError


def _whole(item: Any) -> Dim:
    numerator, denominator = _ratio(item)
    if denominator != 1:
        raise _InexactError
    return numerator


def _fraction(numerator: Dim, denominator: Dim) -> Any:
    if (exact := exact_quotient(numerator, denominator)) is not None:
        return exact
    if isinstance(numerator, int) and isinstance(denominator, int):
        return numerator / denominator
    return FractionalSize(numerator, denominator)


def _on_numerators(function: Callable[[Dim, Dim], Dim], a: Any, b: Any) -> Any:
    (left, below_left), (right, below_right) = _ratio(a), _ratio(b)
    common = max(below_left, below_right)
    return _fraction(function(left * (common // below_left), right * (common // below_right)), common)


class _Arithmetic:
    """The operations on single items. The two types are those of the operands and of the result."""

    def __init__(self, dtype: DType, result: DType, axis_sizes: Collection[Dim]) -> None:
        self._dtype, self._result, self._axis_sizes = dtype, result, axis_sizes

    def operations(self) -> dict[str, Callable[..., Any]]:
        return {
            "abs": lambda a: self._max(a, self._multiply(a, -1)),
            "add": lambda a, b: _on_numerators(operator.add, a, b) if _is_free(a) or _is_free(b) else a + b,
            "and": smaller,
            "cast": self._cast,
            "ceil": lambda a: -self._floor(self._multiply(a, -1)),
            "div": self._divide,
            "equal": self._equal,
            "floor": self._floor,
            "fmod": lambda a, b: _whole(a) - self._truncated(_whole(a), _whole(b)) * _whole(b),
            "greater": lambda a, b: self._less(b, a),
            "greaterorequal": lambda a, b: 1 - self._less(a, b),
            "less": self._less,
            "lessorequal": lambda a, b: 1 - self._less(b, a),
            "max": lambda *items: reduce(self._max, items),
            "min": lambda *items: reduce(self._min, items),
            "mod": lambda a, b: _whole(a) % _whole(b),
            "mul": self._multiply,
            "neg": lambda a: self._multiply(a, -1),
            "not": lambda a: 1 - a,
            "or": larger,
            "sub": lambda a, b: _on_numerators(operator.sub, a, b) if _is_free(a) or _is_free(b) else a - b,
            "where": self._where,
        }

    def _is_natural(self, size: Dim) -> bool:
        return size in self._axis_sizes or known_below(-1, size)

    def _multiply(self, a: Any, b: Any) -> Any:
        if not _is_free(a):
            return self._multiply(b, a) if _is_free(b) else a * b
        if isinstance(a, FractionalSize) and b == -1:
            return FractionalSize(-a.size, a.divisor, a.factor)
        try:
            (left, below_left), (right, below_right) = _ratio(a), _ratio(b)
        except _InexactError:
            if isinstance(a, Size) and isinstance(b, float):
                return FractionalSize(a, factor=b)
            raise
        return _fraction(left * right, below_left * below_right)

    def _divide(self, a: Any, b: Any) -> Any:
        if self._dtype not in FLOATS:
            return self._truncated(a, b)
        if not (_is_free(a) or _is_free(b)):
            return a / b
        (left, below_left), (right, below_right) = _ratio(a), _ratio(b)
        if right == 0:
            raise _InexactError
        return _fraction(left * below_right, right * below_left)

    def _truncated(self, a: Dim, b: Dim) -> Dim:
        """The quotient toward zero, where ``//`` gives the one below."""
        if (exact := exact_quotient(a, b)) is not None:
            return exact
        if known_below(b, 0):
            return self._truncated(-a, -b)
        if not self._is_natural(b):
            raise _InexactError
        return a // b if self._is_natural(a) else larger(a, 0) // b - larger(-a, 0) // b

    def _floor(self, a: Any) -> Any:
        if not isinstance(a, FractionalSize):
            return a if isinstance(a, Size) else math.floor(a)
        if a.factor == 1:  # Rounding never takes a quotient of whole numbers up to the next one.
            return a.size // a.divisor
        if isinstance(a.size, Size) and self._is_natural(a.size):
            floor = scaled(a.size, a.factor) if self._dtype == FLOAT64 else scaled_in_float32(a.size, a.factor)
            if floor is not None:
                return floor
        raise _InexactError

    def _cast(self, a: Any) -> Any:
        if self._result == BOOL:
            return 1 - self._equal(a, 0)
        if not isinstance(a, FractionalSize):
            return a
        if self._result in FLOATS:
            return _fraction(*_ratio(a))
        return self._truncated(a.size, a.divisor) if a.factor == 1 else self._floor(a)

    def _less(self, a: Any, b: Any) -> Dim:
        if not (_is_free(a) or _is_free(b)):
            return int(a < b)
        if not _is_free(a) and a < 0 and b in self._axis_sizes:
            return 1
        if not _is_free(b) and b <= 0 and a in self._axis_sizes:
            return 0
        excess, _ = _ratio(_on_numerators(operator.sub, b, a))
        return 1 if known_below(0, excess) else smaller(larger(excess, 0), 1)

    def _equal(self, a: Any, b: Any) -> Dim:
        if not (_is_free(a) or _is_free(b)):
            return int(a == b)
        below, above = self._less(a, b), self._less(b, a)
        return 0 if 1 in (below, above) else 1 - below - above

    def _min(self, a: Any, b: Any) -> Any:
        below = self._less(a, b)
        return _on_numerators(smaller, a, b) if isinstance(below, Size) else a if below else b

    def _max(self, a: Any, b: Any) -> Any:
        below = self._less(a, b)
        return _on_numerators(larger, a, b) if isinstance(below, Size) else b if below else a

    def _where(self, condition: Any, a: Any, b: Any) -> Any:
        if isinstance(condition, Size):
            return _whole(b) + condition * (_whole(a) - _whole(b))
        return a if condition else b
