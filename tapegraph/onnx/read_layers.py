"""Products, norms, softmax and reductions."""

import math

from tapegraph.onnx.node import Node, Results, checked_axis, fixed, reads
from tapegraph.opcodes.dtypes import BOOL, FLOAT64, FLOATS, DType
from tapegraph.opcodes.errors import FormatError
from tapegraph.opcodes.primitives.expr import extreme
from tapegraph.opcodes.rules import require_broadcast, require_rank
from tapegraph.ops import activations, normalization, reductions
from tapegraph.ops.creation import full
from tapegraph.ops.distances import norm
from tapegraph.ops.products import linear
from tapegraph.ops.shapes import flip

# The codes of float32 and float64. Statistics are taken in the input's own type, which is one of those.
_STASH_TYPES = (1, 11)


@reads("MatMul")
def matmul(node: Node) -> Results:
    return node.tensor(0) @ node.tensor(1)


@reads("Gemm")
def gemm(node: Node) -> Results:
    a, b, addend = node.tensor(0), node.tensor(1), node.optional(2) if node["beta"] else None
    require_rank("B", b._ref, 2)
    if node.version < 29:
        require_rank("A", a._ref, 2)
    a = a.transpose(-1, -2) if node["transA"] and a.ndim > 1 else a
    if addend is not None and node["beta"] != 1:
        addend = addend * node["beta"]
    if node["transB"] and node["alpha"] == 1 and (addend is None or addend.shape == b.shape[:1]):
        return linear(a, b, addend)
    product = linear(a, b) if node["transB"] else a @ b
    product = product if node["alpha"] == 1 else product * node["alpha"]
    if addend is None:
        return product
    require_broadcast(addend._ref, product._ref)
    return product + addend


@reads("BatchNormalization")
def batch_normalization(node: Node) -> Results:
    x, scale, bias, mean, variance = *map(node.tensor, range(3)), *map(node.statistic, (3, 4))
    channels = x.unsqueeze(1) if x.ndim == 1 else x
    training = bool(node["training_mode"])
    if not training and len(node.step.outputs) > 1:
        raise FormatError("before opset 14, training mode is not supported: export the model for inference")
    running_mean, running_var = (None, None) if training else (mean, variance)
    y = normalization.batch_norm(channels, running_mean, running_var, scale, bias, training, eps=node["epsilon"])
    y = y.squeeze(1) if x.ndim == 1 else y
    if not (node.wants(1) or node.wants(2)):
        return y
    axes, kept = [0, *range(2, channels.ndim)], node["momentum"]
    current = channels.mean(axes), reductions.var(channels, axes, correction=0)
    return y, *(old * kept + new * (1 - kept) for old, new in zip((mean, variance), current, strict=True))


@reads("LayerNormalization", "RMSNormalization", stash_type=_STASH_TYPES)
def layer_normalization(node: Node) -> Results:
    x, scale, bias, epsilon = node.tensor(0), node.tensor(1), node.optional(2), node["epsilon"]
    axes = range(checked_axis(node["axis"], x.ndim), x.ndim)
    shape = x.shape[axes[0] :]
    # The commands take a weight and a bias of just the normalized shape. ONNX lets them broadcast.
    fits = scale.shape == shape and (bias is None or bias.shape == shape)
    if node.operator == "RMSNormalization":
        y = normalization.rms_norm(x, shape, scale if fits else None, epsilon)
    else:
        y = normalization.layer_norm(x, shape, scale if fits else None, bias if fits else None, epsilon)
    if not fits:
        y = y * scale if bias is None else y * scale + bias
    if not (node.wants(1) or node.wants(2)):
        return y
    variance = reductions.var(x, list(axes), correction=0, keepdim=True)
    stashed = FLOATS[_STASH_TYPES.index(node["stash_type"])]
    return y, x.mean(list(axes), keepdim=True).to(stashed), ((variance + epsilon) ** -0.5).to(stashed)


@reads("InstanceNormalization")
def instance_normalization(node: Node) -> Results:
    x, scale, bias = node.tensors()
    require_rank("the scale", scale._ref, 1)
    return normalization.group_norm(x, fixed(scale.shape[0], "each channel is a group"), scale, bias, node["epsilon"])


@reads("GroupNormalization", stash_type=_STASH_TYPES)
def group_normalization(node: Node) -> Results:
    x, scale, bias = node.tensors()
    groups = node["num_groups"]
    if node.version < 21:  # A scale and a bias for each group, where later opsets have them for each channel.
        members = x.shape[checked_axis(1, x.ndim)] // groups
        scale, bias = (each.reshape(groups, 1).expand(groups, members).flatten() for each in (scale, bias))
    return normalization.group_norm(x, groups, scale, bias, node["epsilon"])


@reads("LRN")
def local_response_normalization(node: Node) -> Results:
    settings = node["size"], node["alpha"], node["beta"], node["bias"]
    if node["size"] % 2:
        return normalization.local_response_norm(node.tensor(), *settings)
    # An even window reaches further toward the later channels in ONNX, and toward the earlier ones here.
    return flip(normalization.local_response_norm(flip(node.tensor(), [1]), *settings), [1])


@reads("Softmax", "LogSoftmax")
def softmax(node: Node) -> Results:
    x, function = node.tensor(), activations.softmax if node.operator == "Softmax" else activations.log_softmax
    axis = checked_axis(node["axis"], x.ndim)
    if node.version >= 13 or all(size == 1 for size in x.shape[axis + 1 :]):
        return function(x, axis)
    return function(x.flatten(axis), axis).reshape(x.shape)


def _of_nothing(dtype: DType, sign: int) -> float:
    return sign > 0 if dtype == BOOL else sign * math.inf if dtype in FLOATS else extreme(dtype, sign)


@reads("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2", "ReduceProd", "ReduceLogSumExp")
def reduction(node: Node) -> Results:
    x, keepdim = node.tensor(), bool(node["keepdims"])
    axes = node.axes(x.ndim) or ([] if node["noop_with_empty_axes"] else list(range(x.ndim)))
    if not axes:
        return abs(x) if node.operator in ("ReduceL1", "ReduceL2") else x
    match node.operator:
        case "ReduceSum":
            result = x.sum(axes, keepdim)
        case "ReduceMean":
            result = x.mean(axes, keepdim)
        case "ReduceL1":
            result = abs(x).sum(axes, keepdim)
        case "ReduceL2":
            result = norm(x, 2, axes, keepdim, dtype=None if x.dtype in FLOATS else FLOAT64)
        case "ReduceLogSumExp":
            result = reductions.logsumexp(x if x.dtype in FLOATS else x.to(FLOAT64), axes, keepdim)
        case "ReduceProd":
            result = reductions.prod(x, axes, keepdim)
        case _ if any(x.shape[axis] == 0 for axis in axes):
            shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]
            result = full(shape, _of_nothing(x.dtype, -1 if node.operator == "ReduceMax" else 1), dtype=x.dtype)
        case _:
            result = (reductions.amax if node.operator == "ReduceMax" else reductions.amin)(x, axes, keepdim)
    return result if result.dtype == x.dtype else result.to(x.dtype)


@reads("ArgMax", "ArgMin")
def position_of_extreme(node: Node) -> Results:
    x, find = node.tensor(), reductions.argmax if node.operator == "ArgMax" else reductions.argmin
    axis, keepdim = checked_axis(node["axis"], x.ndim), bool(node["keepdims"])
    if node["select_last_index"]:
        return -find(flip(x, [axis]), axis, keepdim) + (x.shape[axis] - 1)
    return find(x, axis, keepdim)


@reads("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: Node) -> Results:
    x, pool = node.tensor(), reductions.mean if node.operator == "GlobalAveragePool" else reductions.amax
    return pool(x, list(range(checked_axis(2, x.ndim), x.ndim)), keepdim=True)
