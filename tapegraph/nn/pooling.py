"""Layers that shrink or enlarge signals, images and volumes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from tapegraph.arguments import SizeLike
from tapegraph.nn.module import Module
from tapegraph.ops import spatial
from tapegraph.ops.spatial.adaptive import BinCounts
from tapegraph.ops.spatial.images import OutputSize, Padding, Pair
from tapegraph.tensor import Tensor


@dataclass(eq=False, repr=False)
class _Function(Module):
    """Its fields are the arguments of its function, by name."""

    _function: ClassVar[Callable[..., Any]]

    def forward(self, input: Tensor) -> Any:
        return type(self)._function(input, **{field.name: getattr(self, field.name) for field in fields(self)})


@dataclass(eq=False, repr=False)
class _Windows(_Function):
    kernel_size: Pair
    stride: Pair | None = None
    padding: Padding = 0


@dataclass(eq=False, repr=False)
class _MaxPool(_Windows):
    dilation: Pair = 1
    return_indices: bool = False
    ceil_mode: bool = False


class MaxPool1d(_MaxPool):
    """``tapegraph.max_pool1d``."""

    _function = spatial.max_pool1d


class MaxPool2d(_MaxPool):
    """``tapegraph.max_pool2d``."""

    _function = spatial.max_pool2d


class MaxPool3d(_MaxPool):
    """``tapegraph.max_pool3d``."""

    _function = spatial.max_pool3d


@dataclass(eq=False, repr=False)
class MaxUnpool2d(Module):
    """``tapegraph.max_unpool2d``."""

    kernel_size: Pair
    stride: Pair | None = None
    padding: Padding = 0

    def forward(self, input: Tensor, indices: Tensor, output_size: Sequence[SizeLike] | None = None) -> Tensor:
        return spatial.max_unpool2d(input, indices, self.kernel_size, self.stride, self.padding, output_size)


@dataclass(eq=False, repr=False)
class _AvgPool(_Windows):
    ceil_mode: bool = False
    count_include_pad: bool = True


class AvgPool1d(_AvgPool):
    """``tapegraph.avg_pool1d``."""

    _function = spatial.avg_pool1d


@dataclass(eq=False, repr=False)
class AvgPool2d(_AvgPool):
    """``tapegraph.avg_pool2d``."""

    _function = spatial.avg_pool2d
    divisor_override: int | None = None


@dataclass(eq=False, repr=False)
class AvgPool3d(_AvgPool):
    """``tapegraph.avg_pool3d``."""

    _function = spatial.avg_pool3d
    divisor_override: int | None = None


@dataclass(eq=False, repr=False)
class _Bins(_Function):
    output_size: BinCounts


class AdaptiveAvgPool1d(_Bins):
    """``tapegraph.adaptive_avg_pool1d``."""

    _function = spatial.adaptive_avg_pool1d


class AdaptiveAvgPool2d(_Bins):
    """``tapegraph.adaptive_avg_pool2d``."""

    _function = spatial.adaptive_avg_pool2d


class AdaptiveAvgPool3d(_Bins):
    """``tapegraph.adaptive_avg_pool3d``."""

    _function = spatial.adaptive_avg_pool3d


@dataclass(eq=False, repr=False)
class _MaxBins(_Bins):
    return_indices: bool = False


class AdaptiveMaxPool1d(_MaxBins):
    """``tapegraph.adaptive_max_pool1d``."""

    _function = spatial.adaptive_max_pool1d


class AdaptiveMaxPool2d(_MaxBins):
    """``tapegraph.adaptive_max_pool2d``."""

    _function = spatial.adaptive_max_pool2d


class AdaptiveMaxPool3d(_MaxBins):
    """``tapegraph.adaptive_max_pool3d``."""

    _function = spatial.adaptive_max_pool3d


@dataclass(eq=False, repr=False)
class Upsample(_Function):
    """``tapegraph.interpolate``."""

    _function = spatial.interpolate
    size: OutputSize | None = None
    scale_factor: float | Sequence[float] | None = None
    mode: str = "nearest"
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None
