"""The integer types of quantized models. A tape has no type below 32 bits, so their values are held as int32."""

from dataclasses import replace

import onnx

from tapegraph.importing.problems import unsupported_type
from tapegraph.importing.values import StaticValue, Value
from tapegraph.onnx.node import Node
from tapegraph.opcodes.dtypes import INT32, DType
from tapegraph.opcodes.errors import FormatError

RANGES = {
    f"{sign}int{bits}": (0, 2**bits - 1) if sign else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    for sign in ("", "u")
    for bits in (2, 4, 8, 16)
}
# The operators that round a tensor, and the position of the zero point that has their result's type.
QUANTIZING = {"DynamicQuantizeLinear": None, "QLinearConv": 7, "QLinearMatMul": 7, "QuantizeLinear": 2}
# Arithmetic would wrap round in the narrow type and not in int32, so only these take one.
_MOVING = {"Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose"}
_MOVING |= {"DepthToSpace", "GatherElements", "GatherND", "SpaceToDepth", "Tile", "Unsqueeze"}
_READING = {"Cast", "ConvInteger", "DequantizeLinear", "MatMulInteger", "Shape", "Size", *QUANTIZING}


def widened(operator: str, value: Value | None, dtype: DType | None) -> Value | None:
    """An input whose type in the model is ``dtype``, as the operator's reader takes it."""
    if value is None or dtype is None or dtype.name not in RANGES:
        return value
    if operator in _MOVING or operator in _READING:
        return replace(value, array=value.array.astype(INT32), dtype=INT32) if isinstance(value, StaticValue) else value
    # A constant that is still narrow is refused if a command needs it.
    if value.dtype != dtype:
        raise unsupported_type(dtype.name)
    return value


def narrow_type(node: Node, result: Value) -> DType | None:
    """The type that the model gives one of a node's results, if that is a narrow one."""
    if result.dtype == INT32 and node.operator in QUANTIZING:
        return quantized_type(node)
    dtype = node.types[0] if node.operator in _MOVING else None
    return dtype if dtype is not None and dtype.name in RANGES else None


def quantized_type(node: Node) -> DType:
    position = QUANTIZING[node.operator]
    dtype = None if position is None or node.given(position) is None else node.types[position]
    if dtype is None:
        code = node["output_dtype"] or onnx.TensorProto.UINT8
        dtype, name = onnx.helper.tensor_dtype_to_np_dtype(code), onnx.TensorProto.DataType.Name(code).lower()
        if name in RANGES and dtype.name != name:
            raise FormatError(f"the type {name} needs a newer onnx package")
    if dtype.name not in RANGES:
        raise FormatError(f"quantizing to {dtype.name} is not supported")
    return dtype
