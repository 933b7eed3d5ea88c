"""Normalizing layers."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from tapegraph.arguments import unpacked
from tapegraph.nn.arguments import as_count, as_divisor
from tapegraph.nn.module import Module
from tapegraph.nn.parameter import Buffer, constant
from tapegraph.opcodes.dtypes import FLOAT32, INT64
from tapegraph.opcodes.errors import ShapeError
from tapegraph.ops.normalization import batch_norm, group_norm, instance_norm, layer_norm, local_response_norm, rms_norm
from tapegraph.ops.reductions import var
from tapegraph.tensor import Tensor, required


class _ChannelNorm(Module):
    _ranks: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
    ) -> None:
        self.num_features = as_count(num_features, "num_features")
        self.eps, self.momentum = eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.weight = constant(1, num_features) if affine else None
        self.bias = constant(0, num_features) if affine and bias else None
        self.running_mean = Buffer(np.zeros(num_features, FLOAT32)) if track_running_stats else None
        self.running_var = Buffer(np.ones(num_features, FLOAT32)) if track_running_stats else None
        self.num_batches_tracked = Buffer(np.zeros((), INT64)) if track_running_stats else None

    def _check_rank(self, input: Tensor) -> None:
        if required(input).ndim not in self._ranks:
            raise ShapeError(f"{type(self).__name__} needs {' or '.join(map(str, self._ranks))} axes, not {input._ref}")


class _BatchNorm(_ChannelNorm):
    def forward(self, input: Tensor) -> Tensor:
        self._check_rank(input)
        mean, variance, count = self.running_mean, self.running_var, self.num_batches_tracked
        if not self.training and mean is not None:
            return batch_norm(input, mean, variance, self.weight, self.bias, eps=self.eps)
        if mean is None or variance is None or count is None or not self.track_running_stats:
            return batch_norm(input, None, None, self.weight, self.bias, True, eps=self.eps)
        if self.momentum is not None:
            result = batch_norm(input, mean, variance, self.weight, self.bias, True, self.momentum, self.eps)
        else:
            result = batch_norm(input, None, None, self.weight, self.bias, True, eps=self.eps)
            axes = (0, *range(2, input.ndim))
            for running, now in ((mean, input.mean(axes)), (variance, var(input, axes))):
                running.copy_(running + (now - running) / (count + 1))
        count.copy_(count + 1)
        return result


class BatchNorm1d(_BatchNorm):
    """``tapegraph.batch_norm`` of (batch, channels[, length]). A momentum of None averages all batches equally."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """``tapegraph.batch_norm`` of (batch, channels, rows, columns). A momentum of None averages all batches equally."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """``tapegraph.batch_norm`` of a batch of volumes. A momentum of None averages all batches equally."""

    _ranks = (5,)


class _InstanceNorm(_ChannelNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        self._check_rank(input)
        if input.ndim == self._ranks[0]:
            return self.forward(input.unsqueeze(0)).squeeze(0)
        own_statistics = self.training or not self.track_running_stats
        running = self.running_mean, self.running_var
        return instance_norm(input, *running, self.weight, self.bias, own_statistics, self.momentum or 0.0, self.eps)


class InstanceNorm1d(_InstanceNorm):
    """``tapegraph.instance_norm`` of a signal, or a batch."""

    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """``tapegraph.instance_norm`` of an image, or a batch."""

    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """``tapegraph.instance_norm`` of a volume, or a batch."""

    _ranks = (4, 5)


class GroupNorm(Module):
    """``tapegraph.group_norm``."""

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True, *, bias: bool = True
    ) -> None:
        self.num_channels = as_count(num_channels, "num_channels")
        self.num_groups = as_divisor(num_groups, "num_groups", num_channels=num_channels)
        self.eps, self.affine = eps, affine
        self.weight = constant(1, num_channels) if affine else None
        self.bias = constant(0, num_channels) if affine and bias else None

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _LastAxesNorm(Module):
    def __init__(self, normalized_shape: int | Sequence[int], elementwise_affine: bool) -> None:
        self.normalized_shape = tuple(as_count(size, "normalized_shape") for size in unpacked([normalized_shape]))
        self.elementwise_affine = elementwise_affine
        self.weight = constant(1, *self.normalized_shape) if elementwise_affine else None


class LayerNorm(_LastAxesNorm):
    """``tapegraph.layer_norm``."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine)
        self.eps = eps
        self.bias = constant(0, *self.normalized_shape) if elementwise_affine and bias else None

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_LastAxesNorm):
    """``tapegraph.rms_norm``."""

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float | None = None, elementwise_affine: bool = True
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine)
        self.eps = eps

    def forward(self, input: Tensor) -> Tensor:
        return rms_norm(input, self.normalized_shape, self.weight, self.eps)


class LocalResponseNorm(Module):
    """``tapegraph.local_response_norm``."""

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        self.size, self.alpha, self.beta, self.k = as_count(size, "size"), alpha, beta, k

    def forward(self, input: Tensor) -> Tensor:
        return local_response_norm(input, self.size, self.alpha, self.beta, self.k)
