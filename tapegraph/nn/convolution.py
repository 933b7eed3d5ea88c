"""Convolutional layers."""

import math
from typing import ClassVar

from tapegraph.arguments import as_choice
from tapegraph.nn.arguments import as_count, as_divisor
from tapegraph.nn.basic import scaled_uniform
from tapegraph.nn.module import Module
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.sizes import concrete
from tapegraph.ops.spatial import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d, pad
from tapegraph.ops.spatial.images import Padding, Pair, as_window, per_axis
from tapegraph.tensor import Tensor, required


class _Convolution(Module):
    _dims: ClassVar[int]
    _transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Padding = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
    ) -> None:
        self.in_channels = as_count(in_channels, "in_channels")
        self.out_channels = as_count(out_channels, "out_channels")
        self.groups = as_divisor(groups, "groups", in_channels=in_channels, out_channels=out_channels)
        self.kernel_size = self._counts(kernel_size, "kernel_size")
        self.stride, self.dilation = self._counts(stride, "stride"), self._counts(dilation, "dilation")
        self.padding, self.padding_mode = padding, padding_mode
        as_window(stride, padding, dilation, "NCHW", self._dims)
        modes = ("zeros",) if self._transposed else ("zeros", "reflect", "replicate", "circular")
        as_choice(padding_mode, modes, "padding_mode")
        first, second = (in_channels, out_channels) if self._transposed else (out_channels, in_channels)
        fan = second // groups * math.prod(self.kernel_size)
        self.weight = scaled_uniform(fan, first, second // groups, *self.kernel_size)
        self.bias = scaled_uniform(fan, out_channels) if bias else None

    def _counts(self, value: Pair, what: str) -> tuple[int, ...]:
        return tuple(as_count(each, what) for each in per_axis(value, what, self._dims))

    def forward(self, input: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            widths = [width for ends in reversed(self._padding_widths(input)) for width in ends]
            input, padding = pad(input, widths, self.padding_mode), 0
        convolve = (conv1d, conv2d, conv3d)[self._dims - 1]
        return convolve(input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)

    def _sizes(self, input: Tensor) -> tuple[int, ...]:
        if required(input).ndim - self._dims not in (1, 2):
            raise ShapeError(f"{type(self).__name__} needs {self._dims + 1} or {self._dims + 2} axes, not {input._ref}")
        return concrete(input.shape[-self._dims :])

    def _padding_widths(self, input: Tensor) -> list[tuple[int, int]]:
        """Before and after each spatial axis."""
        window = as_window(self.stride, self.padding, self.dilation, "NCHW", self._dims)
        if not window["same"]:
            return list(zip(window["padding"][::2], window["padding"][1::2], strict=True))[-self._dims :]
        axes = zip(self._sizes(input), self.kernel_size, self.stride, self.dilation, strict=True)
        totals = [max(0, (taps - 1) * dilation - (size - 1) % stride) for size, taps, stride, dilation in axes]
        return [(total // 2, total - total // 2) for total in totals]


class Conv1d(_Convolution):
    """``tapegraph.conv1d`` with a weight (out_channels, in_channels / groups, taps)."""

    _dims = 1


class Conv2d(_Convolution):
    """``tapegraph.conv2d`` with a weight (out_channels, in_channels / groups, rows, columns)."""

    _dims = 2


class Conv3d(_Convolution):
    """``tapegraph.conv3d`` with a weight (out_channels, in_channels / groups, depth, rows, columns)."""

    _dims = 3


class _TransposedConvolution(_Convolution):
    _transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Padding = 0,
        output_padding: Pair = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Pair = 1,
        padding_mode: str = "zeros",
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode)
        self.output_padding = output_padding

    def forward(self, input: Tensor, output_size: Pair | None = None) -> Tensor:
        """``output_size`` chooses among the sizes that a strided convolution would reduce to the input's."""
        extra = self.output_padding if output_size is None else self._output_padding_for(input, output_size)
        convolve = (conv_transpose1d, conv_transpose2d, conv_transpose3d)[self._dims - 1]
        return convolve(input, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation)

    def _output_padding_for(self, input: Tensor, output_size: Pair) -> list[int]:
        if self.padding == "same":
            raise ShapeError('padding="same" decides the size of the output, so output_size cannot be given')
        if isinstance(output_size, list | tuple) and len(output_size) == required(input).ndim:
            output_size = output_size[-self._dims :]
        wanted, widths = self._counts(output_size, "output_size"), self._padding_widths(input)
        axes = zip(self._sizes(input), self.kernel_size, self.stride, self.dilation, widths, strict=True)
        least = [(size - 1) * stride + (taps - 1) * step + 1 - sum(ends) for size, taps, stride, step, ends in axes]
        most = [size + stride - 1 for size, stride in zip(least, self.stride, strict=True)]
        if not all(low <= size <= high for low, size, high in zip(least, wanted, most, strict=True)):
            raise ShapeError(f"output_size is {list(wanted)}, but {input._ref} gives sizes from {least} to {most}")
        return [size - low for size, low in zip(wanted, least, strict=True)]


class ConvTranspose1d(_TransposedConvolution):
    """``tapegraph.conv_transpose1d`` with a weight (in_channels, out_channels / groups, taps)."""

    _dims = 1


class ConvTranspose2d(_TransposedConvolution):
    """``tapegraph.conv_transpose2d`` with a weight (in_channels, out_channels / groups, rows, columns)."""

    _dims = 2


class ConvTranspose3d(_TransposedConvolution):
    """``tapegraph.conv_transpose3d`` with a weight (in_channels, out_channels / groups, depth, rows, columns)."""

    _dims = 3
