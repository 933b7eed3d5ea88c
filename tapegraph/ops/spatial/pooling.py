"""Pooling over sliding windows, and unpooling."""

from collections.abc import Sequence
from typing import Any, Literal, overload

from tapegraph.arguments import SizeLike, as_int
from tapegraph.opcodes.dtypes import INT64
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.native.images import Windowed
from tapegraph.opcodes.native.pooling import AvgPool2d, MaxPool2d, MaxUnpool2d
from tapegraph.opcodes.native.volumes import AvgPool3d, MaxPool3d
from tapegraph.opcodes.rules import require_shape
from tapegraph.opcodes.sizes import known_below, names_in, shapes_differ
from tapegraph.ops.spatial.adaptive import adaptive_average, adaptive_maximum
from tapegraph.ops.spatial.images import (
    Images,
    Padding,
    Pair,
    Window,
    as_output_size,
    as_pair,
    as_window,
    is_channels_last,
    per_axis,
)
from tapegraph.tensor import Tensor, recorder_of, required


@overload
def max_pool1d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = ...,
    padding: Padding = ...,
    dilation: Pair = ...,
    ceil_mode: bool = ...,
    return_indices: Literal[False] = ...,
    *,
    layout: str = ...,
) -> Tensor: ...


@overload
def max_pool1d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = ...,
    padding: Padding = ...,
    dilation: Pair = ...,
    ceil_mode: bool = ...,
    *,
    return_indices: Literal[True],
    layout: str = ...,
) -> tuple[Tensor, Tensor]: ...


def max_pool1d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Padding = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    layout: str = "NCHW",
) -> Tensor | tuple[Tensor, Tensor]:
    """Each window's maximum, and on request its position in the signal. The first of equal values wins."""
    return _max_pool(1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices, layout)


@overload
def max_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = ...,
    padding: Padding = ...,
    dilation: Pair = ...,
    ceil_mode: bool = ...,
    return_indices: Literal[False] = ...,
    *,
    layout: str = ...,
) -> Tensor: ...


@overload
def max_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = ...,
    padding: Padding = ...,
    dilation: Pair = ...,
    ceil_mode: bool = ...,
    *,
    return_indices: Literal[True],
    layout: str = ...,
) -> tuple[Tensor, Tensor]: ...


def max_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Padding = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    layout: str = "NCHW",
) -> Tensor | tuple[Tensor, Tensor]:
    """Each window's maximum, and on request its position in the plane. The first of equal values wins."""
    return _max_pool(2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices, layout)


@overload
def max_pool3d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = ...,
    padding: Padding = ...,
    dilation: Pair = ...,
    ceil_mode: bool = ...,
    return_indices: Literal[False] = ...,
    *,
    layout: str = ...,
) -> Tensor: ...


@overload
def max_pool3d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = ...,
    padding: Padding = ...,
    dilation: Pair = ...,
    ceil_mode: bool = ...,
    *,
    return_indices: Literal[True],
    layout: str = ...,
) -> tuple[Tensor, Tensor]: ...


def max_pool3d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Padding = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    layout: str = "NCHW",
) -> Tensor | tuple[Tensor, Tensor]:
    """Each window's maximum, and on request its position in the volume. The first of equal values wins."""
    return _max_pool(3, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices, layout)


def _max_pool(
    dims: int,
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None,
    padding: Padding,
    dilation: Pair,
    ceil_mode: bool,
    return_indices: bool,
    layout: str,
) -> Tensor | tuple[Tensor, Tensor]:
    if (whole := _whole_axes(dims, input, kernel_size, padding, dilation, layout)) is not None:
        return adaptive_maximum(dims, whole, 1, return_indices, layout)
    kernel, window = pooling_window(dims, kernel_size, stride, padding, dilation, layout)
    images = Images(input, dims, window["channels_last"])
    kind = MaxPool3d if images.is_volume else MaxPool2d
    command = images.recorder.emit(kind(x=images.ref, kernel=kernel, ceil_mode=bool(ceil_mode), **window))
    pooled = images.result(command.y)
    return (pooled, images.result(command.indices).to(INT64)) if return_indices else pooled


def max_unpool2d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Padding = 0,
    output_size: Sequence[SizeLike] | None = None,
    *,
    layout: str = "NCHW",
) -> Tensor:
    """Zeros, with each value back where ``max_pool2d`` found it. Of values with the same index, the last wins.

    ``output_size`` is a height and width, or the whole shape of what was pooled.
    """
    recorder = recorder_of(input, required(indices))
    kernel, window = pooling_window(2, kernel_size, stride, padding, 1, layout)
    images = Images(input, 2, window["channels_last"])
    require_shape("the indices", indices._ref, input.shape)
    sizes = usual = Windowed(**window).covered_sizes(images.sizes, kernel)
    if output_size is not None:
        if isinstance(output_size, list | tuple) and len(output_size) in (3, 4):
            output_size = output_size[-3:-1] if images.channels_last else output_size[-2:]
        sizes = as_output_size(output_size, 2)
        for size, near, step in zip(sizes, usual, window["stride"], strict=True):
            if known_below(size, near - step + 1) or known_below(near + step - 1, size):
                raise ShapeError(
                    f"the output size {sizes} must be less than the stride {window['stride']} from {usual}"
                )
    command = MaxUnpool2d(
        x=images.ref, indices=images.widened(indices), y=images.resized(sizes), channels_last=images.channels_last
    )
    return images.result(recorder.emit(command).y)


def avg_pool1d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    layout: str = "NCHW",
) -> Tensor:
    """Each window's mean."""
    return _avg_pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad, None, layout)


def avg_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    layout: str = "NCHW",
) -> Tensor:
    """Each window's mean, or its sum divided by ``divisor_override``."""
    return _avg_pool(2, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, layout)


def avg_pool3d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    layout: str = "NCHW",
) -> Tensor:
    """Each window's mean, or its sum divided by ``divisor_override``."""
    return _avg_pool(3, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, layout)


def _avg_pool(
    dims: int,
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None,
    padding: Padding,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
    layout: str,
) -> Tensor:
    divisor = 0 if divisor_override is None else as_int(divisor_override, "divisor_override")
    if divisor_override is not None and not divisor:
        raise ShapeError("divisor_override cannot be 0")
    if (whole := _whole_axes(dims, input, kernel_size, padding, 1, layout)) is not None:
        end = input.ndim - is_channels_last(layout)
        axes = tuple(range(end - dims, end))
        return whole.sum(axes, keepdim=True) / divisor if divisor else adaptive_average(dims, whole, 1, layout)
    kernel, window = pooling_window(dims, kernel_size, stride, padding, 1, layout)
    images = Images(input, dims, window["channels_last"])
    return average_pool(images, kernel, window, ceil_mode, count_include_pad, divisor)


def average_pool(
    images: Images, kernel: tuple[int, ...], window: Window, ceil_mode: bool, count_padding: bool, divisor: int = 0
) -> Tensor:
    """Unlike PyTorch's functions, this takes any window: ONNX's may be dilated."""
    command = (AvgPool3d if images.is_volume else AvgPool2d)(
        x=images.ref,
        kernel=kernel,
        ceil_mode=bool(ceil_mode),
        count_padding=bool(count_padding),
        divisor=divisor,
        **window,
    )
    return images.result(images.recorder.emit(command).y)


def _whole_axes(
    dims: int, input: Tensor, kernel_size: Any, padding: Padding, dilation: Pair, layout: str
) -> Tensor | None:
    """The input, if the kernel has a free size. It must then be the image's own, which makes this global pooling."""
    kernel = per_axis(kernel_size, "the kernel size", dims)
    if not names_in(*kernel):
        return None
    window = as_window(1, padding, dilation, layout, dims)
    images, end = Images(input, dims, window["channels_last"]), input.ndim - window["channels_last"]
    shape = (*input.shape[: end - dims], *as_output_size(kernel, dims), *input.shape[end:])
    if shapes_differ(shape, input.shape) or window["same"] or any(window["padding"]) or max(window["dilation"]) > 1:
        raise ShapeError(
            f"the kernel {tuple(kernel)} has a free size, so it must cover {input._ref} exactly, "
            "with no padding or dilation"
        )
    return Tensor(images.recorder, images.recorder.with_shape(input._ref, shape))


def pooling_window(
    dims: int, kernel_size: Pair, stride: Pair | None, padding: Padding, dilation: Pair, layout: str
) -> tuple[tuple[int, ...], Window]:
    """The kernel and its window. With no stride, or as in PyTorch an empty one, windows follow each other."""
    kernel = as_pair(kernel_size, "the kernel size", dims)
    if stride is None or (isinstance(stride, list | tuple) and not stride):
        stride = kernel_size
    return kernel, as_window(stride, padding, dilation, layout, dims)
