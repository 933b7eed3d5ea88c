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

FLOATS = (FLOAT32, FLOAT64)
INTEGERS = (INT32, INT64)
NUMBERS = FLOATS + INTEGERS
# A type's position here is its code on the wire, so new types go at the end.
DTYPES = (*NUMBERS, BOOL)
DTYPE_BY_NAME = {dtype.name: dtype for dtype in DTYPES}


def scalar_bytes(value: float, dtype: DType) -> bytes:
    """A number as a kernel's constant, converted as the reference does it: floats may overflow, and integers wrap."""
    with np.errstate(all="ignore"):
        return np.asarray(value).astype(dtype).tobytes()
