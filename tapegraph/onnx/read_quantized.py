"""Quantizing, dequantizing, and the products of quantized values."""

from dataclasses import replace

import numpy as np

from tapegraph.importing.values import StaticValue
from tapegraph.onnx.loading import dtype_of
from tapegraph.onnx.narrow_types import RANGES, quantized_type
from tapegraph.onnx.node import OPERATORS, Node, Results, checked_axis, reads
from tapegraph.onnx.read_windows import convolution
from tapegraph.opcodes.dtypes import FLOAT32, FLOAT64, INT32
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.rules import require_broadcast, require_shape
from tapegraph.opcodes.sizes import element_count
from tapegraph.ops import rounding
from tapegraph.ops.choices import clamp, where
from tapegraph.ops.reductions import amax, amin
from tapegraph.ops.shapes import narrow, repeat_interleave
from tapegraph.tensor import Tensor


def _spread(node: Node, position: int, x: Tensor) -> Tensor:
    """A scale or a zero point is one number, one for each place along an axis, or one for each block of that."""
    values, block = node.tensor(position), node["block_size"] or 0
    if not block and element_count(values.shape) == 1:
        return values.reshape()
    axis = checked_axis(node["axis"] or 0, x.ndim)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if block < 0:
        raise ShapeError(f"its block_size cannot be {block}")
    if not block:
        require_shape("a scale or a zero point", values._ref, (size,))
        return values.reshape(size, *[1] * len(after))
    blocks = -(-size // block)
    require_shape("a scale or a zero point", values._ref, (*before, blocks, *after))
    return narrow(repeat_interleave(values, block, axis), axis, 0, size)


def _saturated(node: Node, steps: Tensor, zero: Tensor | None) -> Tensor:
    whole = rounding.round(steps)
    return clamp(whole if zero is None else whole + zero, *RANGES[quantized_type(node).name]).to(INT32)


@reads("QuantizeLinear")
def quantize(node: Node) -> Results:
    x = node.tensor()
    return _saturated(node, x / _spread(node, 1, x), None if node.given(2) is None else _spread(node, 2, x))


@reads("DequantizeLinear")
def dequantize(node: Node) -> Results:
    x = node.tensor()
    steps = x if node.given(2) is None else x - _spread(node, 2, x)
    return steps.to(dtype_of(node["output_dtype"]) if node["output_dtype"] else FLOAT32) * _spread(node, 1, x)


@reads("DynamicQuantizeLinear")
def quantize_over_own_range(node: Node) -> Results:
    # A gradient through the scale alone would reach two elements, and mislead.
    x = node.tensor().detach()
    low, high = clamp(amin(x), max=0), clamp(amax(x), min=0)
    scale = where(high == low, 1, (high - low) / 255)
    zero = _saturated(node, -low / scale, None)
    return _saturated(node, x / scale, zero), scale, zero


def _along(values: Tensor, axis: int, x: Tensor) -> Tensor:
    """A scale or a zero point that broadcasts to ``x``. A vector lies along the axis, which counts from the end."""
    if element_count(values.shape) == 1:
        return values.reshape()
    values = values.reshape(*values.shape, *[1] * (-1 - axis)) if values.ndim == 1 else values
    require_broadcast(values._ref, x._ref)
    return values


def _sums(node: Node, operands: tuple[int, int], zeros: tuple[int, int]) -> Tensor:
    """The product of two inputs less their zero points, as whole floats of a type that holds every partial sum."""
    is_convolution = "Conv" in node.operator
    dtype = FLOAT32 if not is_convolution and _largest_sum(node, operands[1], zeros[1]) <= 2**24 else FLOAT64
    a, b = map(node.tensor, operands)
    axes = (1 - a.ndim, -b.ndim) if is_convolution else (-2, -1)
    a, b = (
        (x if zero is None else x - _along(zero, axis, x)).to(dtype)
        for x, zero, axis in zip((a, b), map(node.optional, zeros), axes, strict=True)
    )
    # Not every way to convolve is exact on whole numbers.
    return rounding.round(convolution(replace(node, inputs=[a, b]))) if is_convolution else a @ b


def _largest_sum(node: Node, weight: int, zero: int) -> float:
    """Of any 8-bit values times a column of the weight."""
    values = node.value(weight)
    centre = StaticValue.of(np.zeros((), INT32)) if node.given(zero) is None else node.value(zero)
    if not (isinstance(values, StaticValue) and isinstance(centre, StaticValue)):
        return np.inf
    sizes = np.abs(values.array - centre.array)
    return 255 * float(sizes.sum(max(sizes.ndim - 2, 0), np.int64).max(initial=0))


@reads("ConvInteger", "MatMulInteger", auto_pad=OPERATORS["Conv"].choices["auto_pad"])
def integer_product(node: Node) -> Results:
    return _sums(node, (0, 1), (2, 3)).to(INT32)


@reads("QLinearConv", "QLinearMatMul", auto_pad=OPERATORS["Conv"].choices["auto_pad"])
def quantized_product(node: Node) -> Results:
    sums, bias = _sums(node, (0, 3), (2, 5)), node.optional(8)
    rows, columns = (1 - sums.ndim,) * 2 if node.operator == "QLinearConv" else (-2, -1)
    sums = (sums if bias is None else sums + _along(bias, columns, sums)).to(FLOAT32)
    scales = (_along(node.tensor(position), axis, sums) for position, axis in ((1, rows), (4, columns), (6, rows)))
    of_input, of_weight, of_result = scales
    return _saturated(node, sums * (of_input * of_weight / of_result), _along(node.tensor(7), rows, sums))
