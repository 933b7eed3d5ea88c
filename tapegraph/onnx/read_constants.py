"""Operators whose results are often known at import, and conversion between types."""

import math
from typing import Any

import numpy as np

from tapegraph.importing.size_arithmetic import calculate
from tapegraph.importing.values import StaticValue
from tapegraph.onnx.loading import dtype_of
from tapegraph.onnx.node import Node, Results, fixed, reads
from tapegraph.opcodes.dtypes import FLOAT32, INT64, DType
from tapegraph.opcodes.errors import FormatError, ShapeError
from tapegraph.opcodes.sizes import Size, element_count, larger
from tapegraph.ops.creation import arange, full
from tapegraph.tensor import Tensor

_CONSTANT_TYPES = {
    "sparse_value": None,
    "value": None,
    "value_float": FLOAT32,
    "value_floats": FLOAT32,
    "value_int": INT64,
    "value_ints": INT64,
}


@reads("Constant", folds=False)
def constant(node: Node) -> Results:
    names = list(node.step.attributes)
    if len(names) != 1 or names[0] not in _CONSTANT_TYPES:
        raise FormatError(f"it needs one value of numbers, but has {names}")
    return StaticValue.of(np.asarray(node[names[0]], _CONSTANT_TYPES[names[0]]))


@reads("ConstantOfShape", folds=False)
def constant_of_shape(node: Node) -> Results:
    shape = node.required("input")
    value = np.zeros((), FLOAT32) if node["value"] is None else node["value"].reshape(())
    if any(isinstance(size, Size) for size in shape):
        return full(shape, value.item(), dtype=value.dtype)
    return StaticValue.of(np.broadcast_to(value, shape))


@reads("Shape", folds=False)
def shape(node: Node) -> Results:
    sizes = node.value(0).shape[node["start"] : node["end"]]
    return StaticValue.of_items(sizes, [len(sizes)], INT64)


@reads("Size", folds=False)
def size(node: Node) -> Results:
    return StaticValue.of_items([element_count(node.value(0).shape)], (), INT64)


@reads("Identity", folds=False)
def identity(node: Node) -> Results:
    value = node.value(0)
    return node.tensor() if isinstance(value, StaticValue) and value.trainable else value


@reads("Range", folds=False)
def range_(node: Node) -> Results:
    (start,), (limit,), (delta,) = (node.required(name) for name in ("start", "limit", "delta"))
    dtype = node.value(0).dtype
    if delta == 0:
        raise ShapeError("its delta cannot be 0")
    if any(isinstance(each, Size) for each in (start, limit, delta)):
        return _free_range(start, limit, delta, dtype)
    count = (
        math.ceil(float(dtype.type(limit) - dtype.type(start)) / delta)
        if dtype.kind == "f"
        else len(range(start, limit, delta))
    )
    return StaticValue.of((start + np.arange(max(count, 0)) * delta).astype(dtype))


def _free_range(start: Any, limit: Any, delta: Any, dtype: DType) -> Tensor:
    """A float such as 0.25 is counted in quarters."""
    ratios = [each.as_integer_ratio() if isinstance(each, float) else (each, 1) for each in (start, limit, delta)]
    common = max(denominator for _, denominator in ratios)
    if common > 256:
        fixed(next(each for each in (limit, start, delta) if isinstance(each, Size)), "rounding decides its length")
    first, end, step = (numerator * (common // denominator) for numerator, denominator in ratios)
    values = arange(larger(-((first - end) // step), 0))
    values = values if (first, step) == (0, 1) else values * step + first
    values = values if values.dtype == dtype else values.to(dtype)
    return values if common == 1 else values / common


@reads("Cast", "CastLike", folds=False)
def cast(node: Node) -> Results:
    value = node.value(0)
    dtype = dtype_of(node["to"]) if node.operator == "Cast" else node.value(1).dtype
    if (
        isinstance(value, StaticValue)
        and value.symbolic
        and (sizes := calculate("cast", [value], node.axis_sizes, dtype))
    ):
        return sizes
    if not isinstance(value, StaticValue) or value.trainable or value.symbolic:
        tensor = node.tensor()
        return tensor if tensor.dtype == dtype else tensor.to(dtype)
    if value.dtype.kind == "O":
        raise FormatError("strings are not supported")
    with np.errstate(all="ignore"):
        return StaticValue.of(value.array.astype(dtype))
