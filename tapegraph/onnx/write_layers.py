"""Products, norms, softmax, reductions and losses."""

import math
from collections.abc import Sequence

import numpy as np

from tapegraph.onnx.builder import Builder, Term, Written, writes
from tapegraph.onnx.write_elementwise import weighted
from tapegraph.opcodes.dtypes import FLOAT32, FLOATS, INT32, INT64
from tapegraph.opcodes.native import losses, reductions
from tapegraph.opcodes.native.batch_norm import BatchNorm, BatchNormInference
from tapegraph.opcodes.native.normalization import GroupNorm, LayerNorm, NormForward, RmsNorm
from tapegraph.opcodes.native.products import Linear, Matmul
from tapegraph.opcodes.native.softmax import LogSoftmax, Softmax
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.sizes import Dim, element_count


@writes(Matmul)
def matmul(builder: Builder, command: Matmul) -> Written:
    return builder.read(command.a) @ builder.read(command.b)


@writes(Linear)
def linear(builder: Builder, command: Linear) -> Written:
    x, weight, bias = builder.read(command.x), builder.read(command.weight), builder.optional(command.bias)
    if command.x.rank == 2:
        return x.apply("Gemm", weight, bias, transB=1)
    product = x @ weight.permute(1, 0)
    return product if bias is None else product + bias


def root_mean_square(x: Term, axes: Sequence[int], eps: float) -> Term:
    return ((x * x).reduce("ReduceMean", axes) + eps).apply("Sqrt")


def _standardized(x: Term, axes: Sequence[int], eps: float) -> Term:
    deviation = x - x.reduce("ReduceMean", axes)
    return deviation / root_mean_square(deviation, axes, eps)


def _affine(builder: Builder, command: NormForward, y: Term, *shape: Dim) -> Term:
    y = y if command.weight is None else y * builder.read(command.weight, *shape)
    return y if command.bias is None else y + builder.read(command.bias, *shape)


def _per_channel(x: Ref) -> tuple[Dim, ...]:
    return x.shape[1], *[1] * (x.rank - 2)


def _given_or(builder: Builder, ref: Ref | None, value: float, shape: Sequence[Dim], like: Ref) -> Term:
    if ref is not None:
        return builder.read(ref)
    if all(isinstance(size, int) for size in shape):
        return builder.constant(np.full([int(size) for size in shape], value), like.dtype)
    return builder.full(shape, value, like.dtype)


@writes(LayerNorm)
def layer_norm(builder: Builder, command: LayerNorm) -> Written:
    x = builder.read(command.x)
    if x.dtype != FLOAT32:  # The node would take its statistics in float32.
        return _affine(builder, command, _standardized(x, command.axes(), command.eps))
    weight, bias = (
        _given_or(builder, command.weight, 1, command.affine_shape(), command.x),
        builder.optional(command.bias),
    )
    return x.apply("LayerNormalization", weight, bias, axis=-command.rank, epsilon=command.eps)


@writes(RmsNorm)
def rms_norm(builder: Builder, command: RmsNorm) -> Written:
    x = builder.read(command.x)
    return _affine(builder, command, x / root_mean_square(x, command.axes(), command.eps))


@writes(GroupNorm)
def group_norm(builder: Builder, command: GroupNorm) -> Written:
    batch, channels, *cells = command.x.shape
    groups = builder.read(command.x, batch, command.groups, channels // command.groups * element_count(cells))
    y = _standardized(groups, [2], command.eps).reshape(*command.x.shape)
    return _affine(builder, command, y, *_per_channel(command.x))


@writes(BatchNorm)
def batch_norm(builder: Builder, command: BatchNorm) -> Written:
    y = _standardized(builder.read(command.x), command.axes(), command.eps)
    return _affine(builder, command, y, *_per_channel(command.x))


@writes(BatchNormInference)
def batch_norm_for_inference(builder: Builder, command: BatchNormInference) -> Written:
    affine = ((command.weight, 1), (command.bias, 0))
    vectors = [_given_or(builder, ref, value, command.x.shape[1:2], command.x) for ref, value in affine]
    vectors += [builder.read(command.running_mean), builder.read(command.running_var)]
    return builder.read(command.x).apply("BatchNormalization", *vectors, epsilon=command.eps)


@writes(Softmax)
def softmax(builder: Builder, command: Softmax) -> Written:
    x = builder.read(command.x)
    y = x.apply("Softmax", axis=command.axis)
    return x.reduce("ReduceMax", [command.axis]).apply("Equal", -math.inf).where(0, y) if command.masked_rows else y


@writes(LogSoftmax)
def log_softmax(builder: Builder, command: LogSoftmax) -> Written:
    return builder.read(command.x).apply("LogSoftmax", axis=command.axis)


@writes(reductions.Sum, reductions.Mean)
def sum_or_mean(builder: Builder, command: reductions.Sum | reductions.Mean) -> Written:
    x = builder.read(command.x)
    if isinstance(command, reductions.Sum):
        return x.reduce("ReduceSum", command.axes, command.keepdim)
    return x.mean(command.x.shape, command.axes, command.keepdim)


@writes(reductions.Amax, reductions.MaxWithIndices)
def extreme(builder: Builder, command: reductions.Amax | reductions.MaxWithIndices) -> Written:
    x = builder.read(command.x)
    values = x.reduce("ReduceMin" if command.smallest else "ReduceMax", command.axes, command.keepdim)
    indices = _first_extreme(command, x, "ArgMin" if command.smallest else "ArgMax")
    if x.dtype in FLOATS:  # Runtimes may pass over NaN.
        is_nan = x.apply("IsNaN").to(INT32)
        has_nan = is_nan.reduce("ReduceMax", command.axes, command.keepdim) > 0
        values = has_nan.where(math.nan, values)
        indices = has_nan.where(_first_extreme(command, is_nan, "ArgMax"), indices)
    return values if isinstance(command, reductions.Amax) else (values, indices)


def _first_extreme(command: reductions.Amax | reductions.MaxWithIndices, x: Term, find: str) -> Term:
    if len(command.axes) == 1:
        return x.apply(find, dtype=INT64, axis=command.axes[0], keepdims=command.keepdim)
    kept = [axis for axis in range(command.x.rank) if axis not in command.axes]
    rows = x.permute(*kept, *sorted(command.axes)).apply("Flatten", axis=len(kept))
    return rows.apply(find, dtype=INT64, axis=1).reshape(*command.y.shape)


def _reduced(command: losses.Loss, terms: Term, shape: Sequence[Dim], weight: Term | None = None) -> Term:
    """``weight`` is what a mean divides by, if not the number of terms."""
    if command.reduction == losses.NONE:
        return terms
    if command.reduction == losses.MEAN and weight is None:
        return terms.mean(shape, range(len(shape)), keepdim=False)
    total = terms.reduce("ReduceSum", range(len(shape)), keepdim=False)
    return total if command.reduction == losses.SUM or weight is None else total / weight


@writes(losses.MseLoss)
def mean_squared_error(builder: Builder, command: losses.MseLoss) -> Written:
    error = builder.read(command.x) - builder.read(command.target)
    return _reduced(command, error * error, command.x.shape)


@writes(losses.CrossEntropy, losses.NllLoss)
def loss_over_classes(builder: Builder, command: losses.CrossEntropy | losses.NllLoss) -> Written:
    scores, target, smoothing = builder.read(command.logits), builder.read(command.target), 0.0
    if isinstance(command, losses.CrossEntropy):
        scores, smoothing = scores.apply("LogSoftmax", axis=1), command.label_smoothing
    batch, classes, *rest = command.logits.shape
    weights = _given_or(builder, command.weight, 1, [classes], command.logits)
    surprise = weighted(weights.reshape(*_per_channel(command.logits)), -scores)
    even_share = smoothing / builder.size(classes).to(scores.dtype)
    if not command.has_labels:
        terms = weighted(target * (1 - smoothing) + even_share, surprise).reduce("ReduceSum", [1], keepdim=False)
        return _reduced(command, terms, (batch, *rest))
    ignored = target.to(INT64).apply("Equal", command.ignore_index)
    labels = ignored.where(0, target)
    terms = surprise.apply("GatherElements", labels.reshape(batch, 1, *rest), axis=1).reshape(batch, *rest)
    if smoothing:
        even = surprise.reduce("ReduceSum", [1], keepdim=False) * even_share
        terms = even if smoothing == 1 else terms * (1 - smoothing) + even
    counted = ignored.where(0, weights.apply("Gather", labels)).reduce("ReduceSum", range(1 + len(rest)), False)
    return _reduced(command, ignored.where(0, terms), (batch, *rest), counted)
