"""PyTorch's types and values as a tape holds them."""

import torch

from tapegraph.importing.problems import unsupported_type
from tapegraph.opcodes.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, Array, DType

HALVES = (torch.float16, torch.bfloat16)
# An int32 holds their values, and the walker wraps each result around.
NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16)
_DTYPES = {
    torch.float64: FLOAT64,
    torch.int64: INT64,
    torch.bool: BOOL,
    **dict.fromkeys((torch.float32, *HALVES), FLOAT32),
    **dict.fromkeys((torch.int32, *NARROW_INTEGERS), INT32),
}


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise unsupported_type(str(dtype))
    return _DTYPES[dtype]


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in HALVES else tensor


def array_of(tensor: torch.Tensor) -> Array:
    dtype = dtype_of(tensor.dtype)
    array: Array = widened(tensor.detach()).numpy(force=True).astype(dtype, copy=False)
    return array
