"""Operators with a sliding window: convolution, pooling and their reverses."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tapegraph.onnx.node import Node, Results, fixed, reads
from tapegraph.onnx.read_elementwise import truncated_quotient
from tapegraph.onnx.read_shapes import padded
from tapegraph.opcodes.dtypes import INT64
from tapegraph.opcodes.errors import FormatError, ShapeError
from tapegraph.opcodes.native.pooling import MaxPool2d, MaxUnpool2d
from tapegraph.opcodes.native.volumes import MaxPool3d
from tapegraph.opcodes.operands import TensorType
from tapegraph.opcodes.rules import require_at_least, require_shape
from tapegraph.opcodes.sizes import Dim, element_count, exact_quotient, larger, names_in
from tapegraph.ops.creation import counting, full
from tapegraph.ops.spatial.convolution import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from tapegraph.ops.spatial.images import Images, Window, as_pair, as_window
from tapegraph.ops.spatial.patches import fold
from tapegraph.ops.spatial.pooling import average_pool
from tapegraph.tensor import Tensor, emitted, recorder_of

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


class Axis(NamedTuple):
    """A window along one spatial axis."""

    taps: int
    stride: int
    dilation: int
    pads: tuple[Dim, Dim]

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def covered(self, windows: Dim) -> Dim:
        return (windows - 1) * self.stride + self.span - sum(self.pads)

    def padded_by(self, total: Dim, auto_pad: str) -> "Axis":
        less, more = total // 2, total - total // 2
        return self._replace(pads=(less, more) if auto_pad == "SAME_UPPER" else (more, less))


def _axes(node: Node, kernel: Sequence[Dim], dims: int, most: int | None = None) -> list[Axis]:
    if dims < 1 or (most is not None and dims > most):
        raise FormatError(f"{max(dims, 0)} spatial axes are not supported")
    strides, dilations, pads = (
        node["strides"] or [1] * dims,
        node["dilations"] or [1] * dims,
        node["pads"] or [0] * 2 * dims,
    )
    taps = [fixed(size, "a kernel's size is part of its command") for size in kernel]
    for name, values in (("the kernel", taps), ("strides", strides), ("dilations", dilations)):
        require_at_least(name, values, 1, dims)
    require_at_least("pads", pads, 0, 2 * dims)
    if any(pads) and node["auto_pad"] not in (None, "NOTSET"):
        raise ShapeError(f"the pads {pads} cannot be combined with auto_pad={node['auto_pad']!r}")
    pairs = zip(pads[:dims], pads[dims:], strict=True)
    return [Axis(*each) for each in zip(taps, strides, dilations, pairs, strict=True)]


def _with_auto_pad(node: Node, x: Tensor, axes: list[Axis]) -> list[Axis]:
    if not node["auto_pad"].startswith("SAME"):
        return axes
    pairs = zip(x.shape[2:], axes, strict=True)
    return [
        each.padded_by(larger(0, each.span - each.stride + -size % each.stride), node["auto_pad"])
        for size, each in pairs
    ]


def _with_padding(node: Node, x: Tensor, axes: list[Axis], value: float = 0) -> tuple[Tensor, Any]:
    """The image, and the padding that is left to the window. Of widths that vary, a window knows only SAME_UPPER."""
    widths = [width for axis in axes for width in axis.pads]
    if not names_in(*widths):
        return x, [axis.pads for axis in axes]
    return (x, "same") if node["auto_pad"] == "SAME_UPPER" else (padded(x, [0] * 4 + widths, value=value), 0)


def _convolution_axes(node: Node, x: Tensor, weight: Tensor) -> list[Axis]:
    if node["kernel_shape"] not in (None, list(weight.shape[2:])):
        raise ShapeError(f"the kernel_shape {node['kernel_shape']} is not that of the weight {weight._ref}")
    return _axes(node, weight.shape[2:], x.ndim - 2, most=3)


@reads("Conv", auto_pad=_AUTO_PADS)
def convolution(node: Node) -> Tensor:
    x, weight = node.tensor(0), node.tensor(1)
    axes = _with_auto_pad(node, x, _convolution_axes(node, x, weight))
    (x, pads), (_, strides, dilations, _) = _with_padding(node, x, axes), zip(*axes, strict=True)
    convolve = (conv1d, conv2d, conv3d)[len(axes) - 1]
    return convolve(x, weight, node.optional(2), strides, pads, dilations, node["group"])


@reads("ConvTranspose", auto_pad=_AUTO_PADS)
def transposed_convolution(node: Node) -> Results:
    x, weight = node.tensor(0), node.tensor(1)
    axes = _convolution_axes(node, x, weight)
    extras = list(node["output_padding"] or [0] * len(axes))
    require_at_least("output_padding", extras, 0, len(axes))
    if node["output_shape"] or node["auto_pad"].startswith("SAME"):
        usual = [size * axis.stride for size, axis in zip(x.shape[2:], axes, strict=True)]
        wanted = (node["output_shape"] or usual)[-len(axes) :]
        for place, (size, axis, results) in enumerate(zip(x.shape[2:], axes, wanted, strict=True)):
            total = axis._replace(pads=(0, 0)).covered(size) + extras[place] - results
            total = fixed(total, "output_shape makes the padding depend on the image")
            # One missing cell goes at the end. On where more would go, the standard and its runtimes disagree.
            if total < -1 or (total < 0 and node["auto_pad"].startswith("SAME")):
                raise FormatError(f"a result of {wanted} cells would need negative padding")
            axes[place] = axis.padded_by(max(total, 0), node["auto_pad"])
            extras[place] += total < 0
    _, strides, dilations, pads = zip(*axes, strict=True)
    convolve = (conv_transpose1d, conv_transpose2d, conv_transpose3d)[len(axes) - 1]
    return convolve(x, weight, node.optional(2), strides, pads, extras, node["group"], dilations)


@reads("MaxPool", "AveragePool", auto_pad=_AUTO_PADS, storage_order=(0, 1))
def pool(node: Node) -> Results:
    x = node.tensor()
    axes = _with_auto_pad(node, x, _axes(node, node["kernel_shape"], x.ndim - 2))
    if node["ceil_mode"]:
        _refuse_disputed_rounding(node, x, axes)
    if len(axes) <= 3:
        return _pool_planes(node, x, axes)
    if node.wants(1):
        raise FormatError(f"indices over {len(axes)} spatial axes are not supported")
    # A box's maximum or mean can be taken along one axis after the other.
    for place, axis in enumerate(axes, 2):
        before, after = x.shape[:place], x.shape[place + 1 :]
        planes = x.reshape(before[0], element_count(before[1:]), x.shape[place], element_count(after))
        pooled = _pool_planes(node, planes, [axis, Axis(1, 1, 1, (0, 0))])[0]
        x = pooled.reshape(*before, pooled.shape[2], *after)
    return x


def _refuse_disputed_rounding(node: Node, x: Tensor, axes: list[Axis]) -> None:
    for size, axis in zip(x.shape[2:], axes, strict=True):
        if exact_quotient(size + sum(axis.pads) - axis.span, axis.stride) is not None:
            continue
        if node["auto_pad"] == "VALID":
            raise FormatError("the standard and its runtimes disagree on ceil_mode with auto_pad='VALID'")
        if node["count_include_pad"] and axis.dilation > 1 and node["auto_pad"] == "NOTSET":
            raise FormatError("the standard and its runtimes disagree on ceil_mode with count_include_pad and dilation")


def _pool_planes(node: Node, x: Tensor, axes: list[Axis]) -> list[Tensor]:
    taps, strides, dilations, _ = zip(*axes, strict=True)
    kernel, ceil_mode = as_pair(taps, "the kernel", len(axes)), bool(node["ceil_mode"]) and node["auto_pad"] == "NOTSET"

    def windows_of(source: Tensor, value: float = 0) -> tuple[Images, Window]:
        image, pads = _with_padding(node, source, axes, value)
        return Images(image, len(axes), channels_last=False), as_window(strides, pads, dilations, "NCHW", len(axes))

    def averaged(source: Tensor) -> Tensor:
        images, window = windows_of(source)
        return average_pool(images, kernel, window, ceil_mode, node["count_include_pad"])

    widths = [width for axis in axes for width in axis.pads]
    padded_first = node["auto_pad"] == "SAME_LOWER" and bool(names_in(*widths))
    if node.operator == "AveragePool":
        if padded_first and not node["count_include_pad"]:
            return [averaged(x) / averaged(full((1, 1, *x.shape[2:]), 1, dtype=x.dtype))]
        return [averaged(x)]
    for size in x.shape[2:] if padded_first and node.wants(1) else ():
        fixed(size, "its indices would count the padding of SAME_LOWER")
    images, window = windows_of(x, -math.inf)
    kind = MaxPool3d if images.is_volume else MaxPool2d
    command = images.recorder.emit(kind(x=images.ref, kernel=kernel, ceil_mode=ceil_mode, **window))
    if not node.wants(1):
        return [images.result(command.y)]
    indices = images.result(command.indices)
    if node["storage_order"]:
        indices = _column_major(indices, images.sizes)
    # ONNX counts over the whole tensor, and the command within each plane.
    planes = counting(recorder_of(x), (*x.shape[:2], *[1] * len(axes)))
    return [images.result(command.y), indices.to(INT64) + planes * element_count(x.shape[2:])]


def _column_major(positions: Tensor, sizes: Sequence[Dim]) -> Tensor:
    """From positions in C order."""
    if len(sizes) == 1:
        return positions
    rest = element_count(sizes[1:])
    first = truncated_quotient(positions, rest)
    return _column_major(positions - first * rest, sizes[1:]) * sizes[0] + first


@reads("MaxUnpool")
def max_unpool(node: Node) -> Results:
    x, indices = node.tensor(0), node.tensor(1)
    require_shape("the indices", indices._ref, x.shape)
    axes = _axes(node, node["kernel_shape"], x.ndim - 2)
    covered = [axis.covered(size) for size, axis in zip(x.shape[2:], axes, strict=True)]
    shape = node.setting("output_shape") or [*x.shape[:2], *covered]
    if shape[0] == node.as_exported(x.shape[0]):
        shape[0] = x.shape[0]
    # The indices count over the whole tensor, which so is one plane.
    values, places = (each.reshape(1, 1, 1, -1) for each in (x, indices))
    plane = TensorType((1, 1, 1, element_count(shape)), x.dtype)
    return emitted(MaxUnpool2d, x=values, indices=places, y=plane, channels_last=False).reshape(shape)


@reads("Col2Im")
def columns_to_image(node: Node) -> Results:
    sizes = node.required("image_shape")
    axes = _axes(node, node.required("block_shape"), len(sizes), most=2)
    taps, strides, dilations, pads = zip(*[Axis(1, 1, 1, (0, 0)), *axes][-2:], strict=True)
    image = fold(node.tensor(), [1, *sizes][-2:], taps, dilations, pads, strides)
    return image.squeeze(2) if len(sizes) == 1 else image
