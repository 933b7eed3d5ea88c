"""Comparisons, logic, and functions that choose between values. All broadcast."""

import math
from numbers import Integral

import numpy as np

from tapegraph.arguments import as_size
from tapegraph.opcodes.dtypes import BOOL, FLOATS, INTEGERS
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.native.choices import Maximum, Where
from tapegraph.opcodes.native.clamping import Clamp, ConstantClamp, SharedClamp
from tapegraph.opcodes.sizes import Dim
from tapegraph.ops.creation import counting, natural_dtype
from tapegraph.tensor import Scalar, Tensor, emitted, filled, promote, recorder_of, required


def eq(input: Tensor, other: Tensor | Scalar) -> Tensor:
    """``input == other``."""
    return required(input) == other


def ne(input: Tensor, other: Tensor | Scalar) -> Tensor:
    """``input != other``."""
    return required(input) != other


def lt(input: Tensor, other: Tensor | Scalar) -> Tensor:
    """``input < other``."""
    return required(input) < other


def le(input: Tensor, other: Tensor | Scalar) -> Tensor:
    """``input <= other``."""
    return required(input) <= other


def gt(input: Tensor, other: Tensor | Scalar) -> Tensor:
    """``input > other``."""
    return required(input) > other


def ge(input: Tensor, other: Tensor | Scalar) -> Tensor:
    """``input >= other``."""
    return required(input) >= other


def _truth(input: Tensor) -> Tensor:
    return input if required(input).dtype == BOOL else input.to(BOOL)


def logical_and(input: Tensor, other: Tensor) -> Tensor:
    """Where neither is zero."""
    return _truth(input) & _truth(other)


def logical_or(input: Tensor, other: Tensor) -> Tensor:
    """Where at least one is not zero."""
    return _truth(input) | _truth(other)


def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    """Where exactly one is not zero."""
    return _truth(input) ^ _truth(other)


def logical_not(input: Tensor) -> Tensor:
    """Where it is zero."""
    return ~_truth(input)


def where(condition: Tensor, input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    """``input`` where the mask holds, and ``other`` elsewhere."""
    if not isinstance(input, Tensor) and not isinstance(other, Tensor):
        input = filled(recorder_of(condition), input, natural_dtype(input))
    a, b = promote(input, other)
    return emitted(Where, condition=condition, a=a, b=b)


def masked_fill(input: Tensor, mask: Tensor, value: Tensor | Scalar) -> Tensor:
    """``input`` with ``value`` where the mask holds."""
    recorder = recorder_of(input, required(mask))
    if isinstance(value, Tensor) and value.ndim:
        raise ShapeError(f"masked_fill: the value {value._ref} must be a scalar")
    fill = value.to(input.dtype) if isinstance(value, Tensor) else filled(recorder, value, input.dtype)
    return where(mask, fill, input)


def _within_type(input: Tensor, bound: Tensor | Scalar, upper: bool) -> Tensor | Scalar:
    """A bound that no integer of the input's type can pass is replaced by that type's own limit."""
    if not (isinstance(input, Tensor) and input.dtype in INTEGERS and isinstance(bound, Integral)):
        return bound
    limits = np.iinfo(input.dtype)
    return min(int(bound), limits.max) if upper else max(int(bound), limits.min)


def maximum(input: Tensor, other: Tensor | Scalar) -> Tensor:
    """The larger of the two. NaN wins, and equal values share the gradient."""
    a, b = promote(input, _within_type(input, other, upper=False))
    return a | b if a.dtype == BOOL else emitted(Maximum, a=a, b=b, smallest=False)


def minimum(input: Tensor, other: Tensor | Scalar) -> Tensor:
    """The smaller of the two. NaN wins, and equal values share the gradient."""
    a, b = promote(input, _within_type(input, other, upper=True))
    return a & b if a.dtype == BOOL else emitted(Maximum, a=a, b=b, smallest=True)


def clamp(input: Tensor, min: Tensor | Scalar | None = None, max: Tensor | Scalar | None = None) -> Tensor:
    """``input`` brought within the bounds that are given. NaN stays NaN.

    At a bound that is a number the slope is 0. A bound that is a tensor shares the gradient where the two are equal.
    """
    given = {name: bound for name, bound in (("low", min), ("high", max)) if bound is not None}
    x, *promoted = promote(required(input), *(_within_type(input, given[name], name == "high") for name in given))
    bounds = dict(zip(given, promoted, strict=True))
    tensors = [name for name, bound in given.items() if isinstance(bound, Tensor)]
    if len(tensors) != 1:
        return _clamped(SharedClamp if tensors else ConstantClamp, x, bounds)
    for name, bound in bounds.items():
        if name in tensors:
            x = emitted(Maximum, a=x, b=bound, smallest=name == "high")
        else:
            x = _clamped(ConstantClamp, x, {name: bound})
    return x


def _clamped(kind: type[Clamp], x: Tensor, bounds: dict[str, Tensor]) -> Tensor:
    return emitted(kind, x=x, low=bounds.get("low"), high=bounds.get("high"))


def _diagonals(input: Tensor) -> Tensor:
    """Each element's column less its row."""
    recorder = recorder_of(input)
    if input.ndim < 2:
        raise ShapeError(f"{input._ref} needs at least two axes to have a triangle")
    return counting(recorder, input.shape[-1:]) - counting(recorder, (input.shape[-2], 1))


def tril(input: Tensor, diagonal: Dim = 0) -> Tensor:
    """The last two axes' lower triangle up to ``diagonal``, and zeros above it."""
    return masked_fill(input, _diagonals(input) > as_size(diagonal, "the diagonal"), 0)


def triu(input: Tensor, diagonal: Dim = 0) -> Tensor:
    """The last two axes' upper triangle from ``diagonal`` on, and zeros below it."""
    return masked_fill(input, _diagonals(input) < as_size(diagonal, "the diagonal"), 0)


def isnan(input: Tensor) -> Tensor:
    """Where it is NaN."""
    return required(input) != input


def isfinite(input: Tensor) -> Tensor:
    """Where it is neither NaN nor infinite."""
    return abs(input) < math.inf if required(input).dtype in FLOATS else input == input


def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """With these numbers in place of NaN and the infinities, for which the type's limits are the default."""
    if required(input).dtype not in FLOATS:
        return input.clone()
    limit = float(np.finfo(input.dtype).max)
    result = masked_fill(input, isnan(input), 0.0 if nan is None else nan)
    result = masked_fill(result, input == math.inf, limit if posinf is None else posinf)
    return masked_fill(result, input == -math.inf, -limit if neginf is None else neginf)
