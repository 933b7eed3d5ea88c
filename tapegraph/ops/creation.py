"""New tensors. Those made from a shape alone go into the innermost ``with tape.record`` of this thread."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from tapegraph.arguments import SizeLike, as_dtype, as_float, as_shape, as_size, unpacked
from tapegraph.opcodes.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from tapegraph.opcodes.errors import ShapeError, TapeError
from tapegraph.opcodes.native.memory import Arange
from tapegraph.opcodes.sizes import Dim, Shape, Size, known_below
from tapegraph.recorder import Recorder, active_recorder
from tapegraph.tensor import Scalar, Tensor, filled, recorder_of

Sizes: TypeAlias = SizeLike | Sequence[SizeLike]


def natural_dtype(value: object) -> DType:
    """The type that PyTorch gives a Python number."""
    return BOOL if isinstance(value, bool | np.bool_) else INT64 if isinstance(value, Integral | Size) else FLOAT32


def dtype_or(dtype: Any, default: DType) -> DType:
    return default if dtype is None else as_dtype(dtype)


def recorder_for(function: str) -> Recorder:
    try:
        return active_recorder(function)
    except TapeError as error:
        # PyTorch's habit is nn.Parameter(torch.zeros(...)).
        raise TapeError(
            f"{error} For a parameter's or a buffer's first values, use a float32 NumPy array, or nn.init"
        ) from None


def full(size: Sizes, fill_value: Scalar, *, dtype: Any = None) -> Tensor:
    """A tensor of one value, whose type by default follows from that value."""
    return filled(recorder_for("tg.full"), fill_value, dtype_or(dtype, natural_dtype(fill_value)), as_shape(size))


def zeros(*size: Sizes, dtype: Any = None) -> Tensor:
    """Zeros, by default float32."""
    return filled(recorder_for("tg.zeros"), 0, dtype_or(dtype, FLOAT32), as_shape(unpacked(size)))


def ones(*size: Sizes, dtype: Any = None) -> Tensor:
    """Ones, by default float32."""
    return filled(recorder_for("tg.ones"), 1, dtype_or(dtype, FLOAT32), as_shape(unpacked(size)))


def full_like(input: Tensor, fill_value: Scalar, *, dtype: Any = None) -> Tensor:
    """A tensor of one value, in the shape and by default the type of ``input``."""
    return filled(recorder_of(input), fill_value, dtype_or(dtype, input.dtype), input.shape)


def zeros_like(input: Tensor, *, dtype: Any = None) -> Tensor:
    """Zeros in the shape and by default the type of ``input``."""
    return full_like(input, 0, dtype=dtype)


def ones_like(input: Tensor, *, dtype: Any = None) -> Tensor:
    """Ones in the shape and by default the type of ``input``."""
    return full_like(input, 1, dtype=dtype)


def counting(recorder: Recorder, shape: Shape) -> Tensor:
    """0, 1, 2, ... in C order."""
    return Tensor(recorder, recorder.emit(Arange(y=recorder.temporary(shape, INT64))).y)


def arange(start: Scalar | str, end: Scalar | str | None = None, step: float = 1, *, dtype: Any = None) -> Tensor:
    """From ``start`` (or 0) up to but not including ``end``. Whole bounds may be free sizes."""
    recorder, bounds = recorder_for("tg.arange"), ((0, start) if end is None else (start, end))
    if not math.isfinite(as_float(step, "the step")) or step == 0:
        raise ShapeError(f"arange: the step cannot be {step}")
    whole = isinstance(step, Integral) and all(isinstance(bound, Integral | Size | str) for bound in bounds)
    first: Scalar
    count: Dim
    if whole:
        first, last = (as_size(bound, "a bound of arange") for bound in bounds)
        count = ((last - first) * (1 if step > 0 else -1) - 1) // abs(int(step)) + 1
    else:
        first, stop = (as_float(bound, "a bound of arange with a float") for bound in bounds)
        count = math.ceil(steps) if math.isfinite(steps := (stop - first) / step) else -1
    if known_below(count, 0):
        raise ShapeError(f"arange: steps of {step} do not lead from {bounds[0]} to {bounds[1]}")
    wanted = dtype_or(dtype, INT64 if whole else FLOAT32)
    if wanted == INT32 and isinstance(count, int) and isinstance(first, int | float) and count:
        for value in (first, first + (count - 1) * step):
            if not -(2**31) <= value < 2**31:
                raise ShapeError(f"arange: {value} is not a value of {wanted}")
    values = counting(recorder, (count,))
    values = values if whole else values.to(FLOAT64)
    values = values if (first, step) == (0, 1) else values * step + first
    return values if values.dtype == wanted else values.to(wanted)
