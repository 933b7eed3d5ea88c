"""Brings users' arguments into the one form that opcodes take."""

import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from tapegraph.opcodes.dtypes import DTYPE_BY_NAME, DType
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.sizes import BATCH_NAME, Dim, Shape, Size, named_size

Axes: TypeAlias = int | Sequence[int] | None
SizeLike: TypeAlias = Dim | str


def as_dtype(dtype: Any) -> DType:
    try:
        return DTYPE_BY_NAME[np.dtype(object if dtype is None else dtype).name]  # To NumPy, None is float64.
    except (TypeError, ValueError, KeyError):
        raise ShapeError(f"the type {dtype!r} is not one of {', '.join(DTYPE_BY_NAME)}") from None


def as_int(value: Any, what: str) -> int:
    try:
        whole = operator.index(value)
    except TypeError:
        raise ShapeError(f"{what} must be a whole number, not {value!r}") from None
    if not -(2**63) <= whole < 2**63:
        raise ShapeError(f"{what} is {whole}, which does not fit in 64 bits")
    return whole


def as_float(value: Any, what: str) -> float:
    if not isinstance(value, Real | np.bool_):
        raise ShapeError(f"{what} must be a number, not {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise ShapeError(f"{what} is too large for a 64-bit float") from None


def as_size(size: Any, what: str = "a size") -> Dim:
    if isinstance(size, Size):
        return size
    if isinstance(size, str) and size.isidentifier():
        return named_size(size)
    if size is None or isinstance(size, str):
        raise ShapeError(f"{what} must be a whole number or a name such as {BATCH_NAME!r}, not {size!r}")
    return as_int(size, what)


def unpacked(values: Sequence[Any]) -> Sequence[Any]:
    """``f(2, 3)`` and ``f((2, 3))`` mean the same."""
    return values[0] if len(values) == 1 and isinstance(values[0], list | tuple) else values


def as_shape(sizes: Any) -> Shape:
    return tuple(map(as_size, unpacked([sizes])))


def as_axis(axis: Any, of: Ref, rank: int | None = None) -> int:
    """A negative axis counts from the end. ``rank`` is that of the result, if it has more axes."""
    if isinstance(axis, bool | np.bool_):
        raise ShapeError(f"an axis must be a whole number, not {axis}: give an option such as keepdim by its name")
    index, rank = as_int(axis, "an axis"), of.rank if rank is None else rank
    if not -rank <= index < rank:
        raise ShapeError(f"axis {index} is out of range for {of}")
    return index % rank


def as_axes(axes: Axes, of: Ref) -> tuple[int, ...]:
    """Sorted. As in PyTorch, None and an empty list mean all axes, and a scalar has an axis 0 and -1."""
    listed = [] if axes is None else unpacked([axes])
    found = tuple(sorted(as_axis(axis, of, max(1, of.rank)) for axis in listed or range(of.rank)))
    return found if of.rank else ()


def as_choice(value: Any, choices: Sequence[str], what: str) -> int:
    if not isinstance(value, str) or value not in choices:
        raise ShapeError(f"{what} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return choices.index(value)
