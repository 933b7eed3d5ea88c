"""The element types that a tensor can have."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
BOOL: DType = np.dtype("bool")
# Only plans have these, and NumPy has not. They stand for a bfloat16's bits, and for two of those in one word.
BFLOAT16: DType = np.dtype("uint16")
BFLOAT16_PAIR: DType = np.dtype("uint32")

FLOATS = (FLOAT32, FLOAT64)
INTEGERS = (INT32, INT64)
NUMBERS = FLOATS + INTEGERS
# A type's position here is its code on the wire, so new types go at the end.
DTYPES = (*NUMBERS, BOOL)
DTYPE_BY_NAME = {dtype.name: dtype for dtype in DTYPES}


def sum_dtype(dtype: DType) -> DType:
    """The type in which products of this type are added up."""
    return FLOAT32 if dtype in (BFLOAT16, BFLOAT16_PAIR) else dtype


def scalar_bytes(value: float, dtype: DType) -> bytes:
    """A number as a kernel's constant, converted as the reference does it: floats may overflow, and integers wrap."""
    with np.errstate(all="ignore"):
        return np.asarray(value).astype(dtype).tobytes()
