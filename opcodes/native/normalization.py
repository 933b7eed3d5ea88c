"""Normalization by a tensor's own statistics: the shared passes, and the layer, RMS and group norms.

The variance is taken about the mean, in a second reduction, so a large mean costs no digits. A backward
opcode restates the statistics, and the builder finds them already computed.
"""

import math
from collections.abc import Sequence
from typing import ClassVar

from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import Backward, Instruction, opcode
from tapegraph.opcodes.operands import F64, I64, NEW, In, OptionalAcc, OptionalIn, Out, Ref, SizeOperand, TensorType
from tapegraph.opcodes.primitives.expr import Expr, sqrt
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.view import View
from tapegraph.opcodes.rules import common_dtype, require_shape
from tapegraph.opcodes.sizes import Shape, differ, known_below


def mean_over(emit: Lowering, value: Expr, axes: Sequence[int]) -> View:
    return emit.compute(emit.sum(value, axes) / math.prod(value.shape[axis] for axis in axes))


def moments(emit: Lowering, x: View, axes: Sequence[int], centred: bool = True) -> tuple[Expr, View]:
    """The deviation from the mean (or, if not ``centred``, from 0), and the mean of its square."""
    deviation = x - mean_over(emit, x, axes) if centred else x
    return deviation, mean_over(emit, deviation * deviation, axes)


def channel_shape(x: Ref) -> Shape:
    if x.rank < 2:
        raise ShapeError(f"the input {x} needs a batch axis and a channel axis")
    return (x.shape[1],)


def per_channel(vector: View, x: Ref) -> View:
    return vector.unsqueeze(0, *range(2, x.rank))


def _sum_over(emit: Lowering, value: Expr, axes: Sequence[int]) -> Expr:
    """Stores nothing if there is nothing to add up."""
    return emit.sum(value, axes) if any(value.shape[axis] != 1 for axis in axes) else value


class Norm(Instruction):
    """What the forward and the backward opcode of one norm agree on."""

    centred: ClassVar[bool] = True

    x: In
    weight: OptionalIn
    eps: F64

    def affine_shape(self) -> Shape:
        """Check ``x`` and the settings, and give the shape of the weight and the bias."""
        raise NotImplementedError

    def arranged(self, activation: View) -> View:
        """A view in which the statistics are taken over whole axes."""
        return activation

    def arranged_affine(self, weight: View) -> View:
        """A weight or a bias that broadcasts against that view, with as many axes."""
        raise NotImplementedError

    def axes(self) -> Sequence[int]:
        """Those of the view over which the statistics are taken."""
        raise NotImplementedError

    def deviation_and_variance(self, emit: Lowering, x: View) -> tuple[Expr, View]:
        return moments(emit, x, self.axes(), self.centred)

    def statistics(self, emit: Lowering) -> tuple[Expr, View]:
        """The deviation from the mean, and the reciprocal of the standard deviation."""
        deviation, variance = self.deviation_and_variance(emit, self.arranged(emit.read(self.x)))
        return deviation, emit.compute(1 / sqrt(variance + self.eps))

    def weighted(self, emit: Lowering, value: Expr) -> Expr:
        return value if self.weight is None else value * self.arranged_affine(emit.read(self.weight))

    def scale(self, emit: Lowering, inverse_deviation: View) -> Expr:
        """Stored if that takes less than a pass over the input."""
        scale = self.weighted(emit, inverse_deviation)
        return emit.compute(scale) if math.prod(scale.shape) < self.x.count else scale


class NormForward(Norm):
    bias: OptionalIn
    y: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        shape = self.affine_shape()
        require_shape("the weight", self.weight, shape)
        require_shape("the bias", self.bias, shape)
        return [TensorType(self.x.shape, common_dtype(self.x, self.weight, self.bias))]

    def lower(self, emit: Lowering) -> None:
        deviation, inverse_deviation = self.statistics(emit)
        y = deviation * self.scale(emit, inverse_deviation)
        if self.bias is not None:
            y += self.arranged_affine(emit.read(self.bias))
        emit.write(self.y, emit.reshape(y, self.y.sizes))

    def flops(self) -> int:
        return (7 if self.centred else 4) * self.x.count


class NormBackward(Norm, Backward):
    dy: In
    dx: OptionalAcc
    dweight: OptionalAcc
    dbias: OptionalAcc

    def lower(self, emit: Lowering) -> None:
        dy = self.arranged(emit.read(self.dy))
        deviation, inverse_deviation = self.statistics(emit)
        affine = next((ref for ref in (self.weight, self.dbias) if ref is not None), None)
        affine_shape = (1,) * dy.rank if affine is None else self.arranged_affine(emit.read(affine)).shape
        # Summed first along the axes on which the weight is constant, these two serve all three gradients.
        shared = [axis for axis in self.axes() if affine_shape[axis] == 1]
        total, moment = _sum_over(emit, dy, shared), _sum_over(emit, dy * deviation, shared)
        for target, terms in ((self.dweight, moment * inverse_deviation), (self.dbias, total)):
            if target is not None:
                emit.accumulate(target, emit.reshape(emit.sum_to(terms, affine_shape), target.sizes))
        if self.dx is None:
            return
        count = math.prod(dy.shape[axis] for axis in self.axes())
        if count == 1 and self.centred:
            # The gradient is 0. The terms below would cancel only up to a rounding error divided by sqrt(eps).
            emit.accumulate(self.dx, emit.reshape(dy * deviation, self.dx.sizes))
            return
        drift, slope = (
            _sum_over(emit, self.weighted(emit, terms), self.axes()) / count * inverse_deviation
            for terms in (total, moment)
        )
        dx = dy * self.scale(emit, inverse_deviation)
        dx -= deviation * emit.compute(slope * inverse_deviation * inverse_deviation)
        emit.accumulate(self.dx, emit.reshape(dx - emit.compute(drift) if self.centred else dx, self.dx.sizes))


class OverLastAxes(Norm):
    rank: I64

    def affine_shape(self) -> Shape:
        if not 1 <= self.rank <= self.x.rank:
            raise ShapeError(f"{self.x} cannot be normalized over its last {self.rank} axes")
        return self.x.shape[-self.rank :]

    def arranged_affine(self, weight: View) -> View:
        return weight.unsqueeze(*range(self.x.rank - self.rank))

    def axes(self) -> Sequence[int]:
        return range(self.x.rank - self.rank, self.x.rank)


@opcode(4800, "LAYER_NORM_ND")
class LayerNorm(OverLastAxes, NormForward):
    """``y = (x - mean) / sqrt(variance + eps) * weight + bias``, over the last ``rank`` axes."""


@opcode(4801, "LAYER_NORM_ND_BACKWARD", gradient_of=LayerNorm)
class LayerNormBackward(OverLastAxes, NormBackward):
    """Adds the gradients of ``LAYER_NORM_ND``."""


@opcode(4802, "RMS_NORM_ND")
class RmsNorm(OverLastAxes, NormForward):
    """``y = x / sqrt(mean(x**2) + eps) * weight + bias``, over the last ``rank`` axes."""

    centred = False


@opcode(4803, "RMS_NORM_ND_BACKWARD", gradient_of=RmsNorm)
class RmsNormBackward(OverLastAxes, NormBackward):
    """Adds the gradients of ``RMS_NORM_ND``."""

    centred = False


class OverGroups(Norm):
    groups: SizeOperand

    def affine_shape(self) -> Shape:
        (channels,) = channel_shape(self.x)
        if known_below(self.groups, 1) or differ(channels % self.groups, 0):
            raise ShapeError(f"the {channels} channels of {self.x} do not divide into {self.groups} groups")
        return (channels,)

    def arranged(self, activation: View) -> View:
        return activation.split(1, int(self.groups))

    def arranged_affine(self, weight: View) -> View:
        return self.arranged(per_channel(weight, self.x))

    def axes(self) -> Sequence[int]:
        return range(2, self.x.rank + 1)

    def deviation_and_variance(self, emit: Lowering, x: View) -> tuple[Expr, View]:
        # Summed by channel and stored by channel, so that in a channels-last image no pass stops at each group.
        def group_mean(value: Expr) -> View:
            by_channel = mean_over(emit, value, self.axes()[1:])
            return emit.dense(mean_over(emit, by_channel, [2]).broadcast(by_channel.shape))

        deviation = x - group_mean(x)
        return deviation, group_mean(deviation * deviation)


@opcode(4804, "GROUP_NORM")
class GroupNorm(OverGroups, NormForward):
    """Normalizes each of a sample's ``groups`` groups of channels. ``weight`` and ``bias`` are by channel."""


@opcode(4805, "GROUP_NORM_BACKWARD", gradient_of=GroupNorm)
class GroupNormBackward(OverGroups, NormBackward):
    """Adds the gradients of ``GROUP_NORM``."""
