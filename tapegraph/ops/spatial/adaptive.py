"""Pooling to a given size. A size of 1 is global pooling, and None keeps an axis as it is."""

from collections.abc import Sequence
from typing import Literal, TypeAlias, overload

from tapegraph.arguments import SizeLike
from tapegraph.opcodes.dtypes import INT64
from tapegraph.opcodes.native.adaptive_pooling import AdaptiveAvgPool2d, AdaptiveMaxPool2d
from tapegraph.opcodes.native.volumes import AdaptiveAvgPool3d, AdaptiveMaxPool3d
from tapegraph.opcodes.operands import Ref
from tapegraph.ops.spatial.images import Images, as_output_size, is_channels_last, per_axis
from tapegraph.tensor import Tensor

BinCounts: TypeAlias = SizeLike | Sequence[SizeLike | None] | None


def adaptive_avg_pool1d(input: Tensor, output_size: BinCounts, *, layout: str = "NCHW") -> Tensor:
    """The mean of each of ``output_size`` bins of a signal. Bins that do not divide it evenly overlap."""
    return adaptive_average(1, input, output_size, layout)


def adaptive_avg_pool2d(input: Tensor, output_size: BinCounts, *, layout: str = "NCHW") -> Tensor:
    """The mean of each of ``output_size`` bins of an image. Bins that do not divide it evenly overlap."""
    return adaptive_average(2, input, output_size, layout)


def adaptive_avg_pool3d(input: Tensor, output_size: BinCounts, *, layout: str = "NCHW") -> Tensor:
    """The mean of each of ``output_size`` bins of a volume. Bins that do not divide it evenly overlap."""
    return adaptive_average(3, input, output_size, layout)


@overload
def adaptive_max_pool1d(
    input: Tensor, output_size: BinCounts, return_indices: Literal[False] = ..., *, layout: str = ...
) -> Tensor: ...


@overload
def adaptive_max_pool1d(
    input: Tensor, output_size: BinCounts, return_indices: Literal[True], *, layout: str = ...
) -> tuple[Tensor, Tensor]: ...


def adaptive_max_pool1d(
    input: Tensor, output_size: BinCounts, return_indices: bool = False, *, layout: str = "NCHW"
) -> Tensor | tuple[Tensor, Tensor]:
    """The maximum of each of ``output_size`` bins, and on request its position in the signal."""
    return adaptive_maximum(1, input, output_size, return_indices, layout)


@overload
def adaptive_max_pool2d(
    input: Tensor, output_size: BinCounts, return_indices: Literal[False] = ..., *, layout: str = ...
) -> Tensor: ...


@overload
def adaptive_max_pool2d(
    input: Tensor, output_size: BinCounts, return_indices: Literal[True], *, layout: str = ...
) -> tuple[Tensor, Tensor]: ...


def adaptive_max_pool2d(
    input: Tensor, output_size: BinCounts, return_indices: bool = False, *, layout: str = "NCHW"
) -> Tensor | tuple[Tensor, Tensor]:
    """The maximum of each of ``output_size`` bins, and on request its position in the plane."""
    return adaptive_maximum(2, input, output_size, return_indices, layout)


@overload
def adaptive_max_pool3d(
    input: Tensor, output_size: BinCounts, return_indices: Literal[False] = ..., *, layout: str = ...
) -> Tensor: ...


@overload
def adaptive_max_pool3d(
    input: Tensor, output_size: BinCounts, return_indices: Literal[True], *, layout: str = ...
) -> tuple[Tensor, Tensor]: ...


def adaptive_max_pool3d(
    input: Tensor, output_size: BinCounts, return_indices: bool = False, *, layout: str = "NCHW"
) -> Tensor | tuple[Tensor, Tensor]:
    """The maximum of each of ``output_size`` bins, and on request its position in the volume."""
    return adaptive_maximum(3, input, output_size, return_indices, layout)


def adaptive_average(dims: int, input: Tensor, output_size: BinCounts, layout: str) -> Tensor:
    images = Images(input, dims, is_channels_last(layout))
    kind = AdaptiveAvgPool3d if images.is_volume else AdaptiveAvgPool2d
    command = kind(x=images.ref, y=_bins(images, output_size, dims), channels_last=images.channels_last)
    return images.result(images.recorder.emit(command).y)


def adaptive_maximum(
    dims: int, input: Tensor, output_size: BinCounts, return_indices: bool, layout: str
) -> Tensor | tuple[Tensor, Tensor]:
    images = Images(input, dims, is_channels_last(layout))
    kind, bins = AdaptiveMaxPool3d if images.is_volume else AdaptiveMaxPool2d, _bins(images, output_size, dims)
    command = images.recorder.emit(kind(x=images.ref, y=bins, channels_last=images.channels_last))
    pooled = images.result(command.y)
    return (pooled, images.result(command.indices).to(INT64)) if return_indices else pooled


def _bins(images: Images, output_size: BinCounts, dims: int) -> Ref:
    axes = zip(per_axis(output_size, "the output size", dims), images.sizes[-dims:], strict=True)
    return images.resized(as_output_size([size if bins is None else bins for bins, size in axes], dims))
