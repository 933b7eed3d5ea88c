"""Normalization. Channels are axis 1."""

import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from tapegraph.arguments import SizeLike, as_float, as_int, as_shape, as_size
from tapegraph.opcodes.errors import ShapeError, TapeError
from tapegraph.opcodes.native.batch_norm import BatchNorm, BatchNormInference, BatchNormTrack
from tapegraph.opcodes.native.normalization import GroupNorm, LayerNorm, RmsNorm
from tapegraph.opcodes.rules import common_dtype, require_shape
from tapegraph.opcodes.sizes import element_count, shapes_differ
from tapegraph.ops.reductions import var
from tapegraph.ops.shapes import cat
from tapegraph.tensor import Tensor, emitted, filled, recorder_of, required


def _eps(eps: float) -> float:
    if not as_float(eps, "eps") >= 0:
        raise ShapeError(f"eps must be at least 0, not {eps}")
    return float(eps)


def _last_axes(input: Tensor, normalized_shape: SizeLike | Sequence[SizeLike]) -> int:
    shape = as_shape(normalized_shape)
    if not shape or shapes_differ(required(input).shape[-len(shape) :], shape):
        raise ShapeError(f"the normalized shape {shape} is not how the shape of {required(input)._ref} ends")
    return len(shape)


def layer_norm(
    input: Tensor,
    normalized_shape: SizeLike | Sequence[SizeLike],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """``(input - mean) / sqrt(variance + eps) * weight + bias``, over the last axes."""
    return emitted(
        LayerNorm, x=input, weight=weight, bias=bias, eps=_eps(eps), rank=_last_axes(input, normalized_shape)
    )


def rms_norm(
    input: Tensor,
    normalized_shape: SizeLike | Sequence[SizeLike],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """``input / sqrt(mean(input**2) + eps) * weight``, over the last axes. ``eps`` defaults to the type's epsilon."""
    rank = _last_axes(input, normalized_shape)
    eps = float(np.finfo(common_dtype(input._ref)).eps) if eps is None else _eps(eps)
    return emitted(RmsNorm, x=input, weight=weight, bias=None, eps=eps, rank=rank)


def group_norm(
    input: Tensor, num_groups: SizeLike, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalizes each group of a sample's channels. ``weight`` and ``bias`` hold a value for each channel."""
    groups = as_size(num_groups, "the number of groups")
    return emitted(GroupNorm, x=input, weight=weight, bias=bias, eps=_eps(eps), groups=groups)


def _tracked(input: Tensor, running_mean: Tensor | None, running_var: Tensor | None) -> list[Tensor]:
    """The running statistics that training is to update: both, or none."""
    if running_mean is None and running_var is None:
        return []
    if running_mean is None or running_var is None:
        raise ShapeError("running_mean and running_var go together: give both or neither")
    for running in (running_mean, running_var):
        if not recorder_of(input, running).kind(running.id).persistent:
            raise TapeError(f"the running statistic {running.id!r} would not outlast a run: make it with tape.state")
        require_shape("the running statistic", running._ref, input.shape[1:2])
        common_dtype(input._ref, running._ref)
    return [running_mean, running_var]


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalizes each channel: in training by the batch's statistics, toward which the running ones move."""
    operands = {"x": input, "weight": weight, "bias": bias, "eps": _eps(eps)}
    if not training:
        if running_mean is None or running_var is None:
            raise ShapeError("outside training, running_mean and running_var are needed")
        return emitted(BatchNormInference, running_mean=running_mean, running_var=running_var, **operands)
    tracked = _tracked(input, running_mean, running_var)
    result = emitted(BatchNorm, **operands)
    if tracked:
        step = as_float(momentum, "the momentum")
        emitted(BatchNormTrack, x=input, running_mean=running_mean, running_var=running_var, momentum=step)
    return result


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalizes each channel of each sample. The running statistics move toward the samples' average ones."""
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    if element_count(required(input).shape[2:]) == 1:
        raise ShapeError(f"instance_norm: {input._ref} needs more than 1 value in each channel of a sample")
    tracked = _tracked(input, running_mean, running_var)
    result = group_norm(input, input.shape[1], weight, bias, eps)
    if tracked:
        step, cells = as_float(momentum, "the momentum"), tuple(range(2, input.ndim))
        for running, now in zip(tracked, (input.mean(cells), var(input, cells)), strict=True):
            running.copy_((1 - step) * running + step * now.mean(0))
    return result


def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """``input / (k + alpha * mean(input**2)) ** beta``, the mean being over ``size`` neighbouring channels."""
    recorder = recorder_of(input)
    if input.ndim < 3 or as_int(size, "the size") < 1:
        raise ShapeError(f"local_response_norm needs 3 or more axes and a positive size, not {input._ref} and {size}")
    batch, channels, *cells = input.shape
    before, after = (filled(recorder, 0, input.dtype, (batch, width, *cells)) for width in (size // 2, (size - 1) // 2))
    squares = cat([before, input**2, after], 1)
    total = reduce(operator.add, (squares[:, first : first + channels] for first in range(size)))
    return input * (total * (as_float(alpha, "alpha") / size) + as_float(k, "k")) ** -as_float(beta, "beta")
