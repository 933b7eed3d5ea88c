"""Attention and rotary position embeddings."""

import math
import operator
from functools import reduce

from tapegraph.onnx.node import Node, Results, reads
from tapegraph.onnx.read_shapes import padded
from tapegraph.opcodes.dtypes import BOOL
from tapegraph.opcodes.errors import FormatError, ShapeError
from tapegraph.opcodes.native.softmax import Softmax
from tapegraph.opcodes.rules import require_broadcast, require_rank, require_shape
from tapegraph.opcodes.sizes import Dim, differ, larger
from tapegraph.ops.activations import tanh
from tapegraph.ops.attention import scaled_dot_product_attention
from tapegraph.ops.choices import where
from tapegraph.ops.creation import arange, full
from tapegraph.ops.lookups import embedding
from tapegraph.ops.shapes import cat, repeat_interleave, split, stack
from tapegraph.tensor import Tensor, emitted


def _by_head(node: Node, position: int, attribute: str) -> Tensor:
    """An input as (batch, heads, length, features). One of three axes has its heads side by side on the last."""
    x, heads = node.tensor(position), node[attribute]
    require_rank(node.schema.inputs[position].name, x._ref, 3, 4)
    if x.ndim == 4:
        return x
    if not heads or heads < 0 or differ(x.shape[2] % heads, 0):
        raise ShapeError(f"{attribute} must divide the last axis of {x._ref}, but is {heads}")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(1, 2)


def _like_the_input(node: Node, y: Tensor) -> Tensor:
    return y if len(node.value(0).shape) == 4 else y.transpose(1, 2).flatten(2)


@reads("Attention", qk_matmul_output_mode=range(4))
def attention(node: Node) -> Results:
    query, key, value = _by_head(node, 0, "q_num_heads"), *(_by_head(node, each, "kv_num_heads") for each in (1, 2))
    past_key, past_value = node.optional(4), node.optional(5)
    if (past_key is None) != (past_value is None) or not (past_key is None or node.given(6) is None):
        raise FormatError("past_key and past_value must be given together, and without nonpad_kv_seqlen")
    if past_key is not None and past_value is not None:
        key, value = cat([past_key, key], 2), cat([past_value, value], 2)
    past: Dim = 0 if past_key is None else past_key.shape[2]
    whole = not (node["softcap"] > 0 or node.wants(3))
    # Without a cache, the causal mask is the one that the fast kernels know.
    causal = bool(node["is_causal"]) and whole and past_key is None and node.given(6) is None
    mask = _mask(node, query, key.shape[2], past, bool(node["is_causal"]) and not causal)
    values = value if value.dtype == query.dtype else value.to(query.dtype)
    if whole:
        grouped = key.shape[1] != query.shape[1]
        y = scaled_dot_product_attention(query, key, values, mask, 0.0, causal, node["scale"], grouped)
        return _like_the_input(node, y), key, value, None
    stages = _stages(node, query, _for_each_head(key, query), mask)
    return (
        _like_the_input(node, stages[3] @ _for_each_head(values, query)),
        key,
        value,
        stages[node["qk_matmul_output_mode"]],
    )


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    own, heads = shared.shape[1], query.shape[1]
    if own == 0 or differ(heads % own, 0):
        raise ShapeError(f"the {own} heads of {shared._ref} do not divide the query's {heads}")
    return shared if own == heads else repeat_interleave(shared, heads // own, 1)


def _stages(node: Node, query: Tensor, key: Tensor, mask: Tensor | None) -> list[Tensor]:
    """The scores as scaled, as capped, as masked, and after the softmax."""
    scale = full((), query.shape[3], dtype=query.dtype) ** -0.5 if node["scale"] is None else node["scale"]
    scaled, cap = query @ key.transpose(2, 3) * scale, node["softcap"]
    masked = capped = tanh(scaled / cap) * cap if cap > 0 else scaled
    if mask is not None:
        require_broadcast(mask._ref, capped._ref)
        masked = where(mask, capped, -math.inf) if mask.dtype == BOOL else capped + mask
    return [scaled, capped, masked, emitted(Softmax, x=masked, axis=3, masked_rows=True)]


def _mask(node: Node, query: Tensor, keys: Dim, past: Dim, causal: bool) -> Tensor | None:
    """The node's own mask, together with what the positions of a query and a key rule out."""
    mask, allowed = node.optional(3), _allowed_positions(node, query, keys, past, causal)
    if mask is None:
        return allowed
    mask = mask if mask.dtype in (BOOL, query.dtype) else mask.to(query.dtype)
    if node.version >= 24 and mask.ndim and mask.shape[-1] != keys:  # The keys that it does not reach are masked.
        widths = [*[0] * (2 * mask.ndim - 1), larger(keys - mask.shape[-1], 0)]
        mask = padded(mask, widths, value=0 if mask.dtype == BOOL else -math.inf)
    return mask if allowed is None else mask & allowed if mask.dtype == BOOL else where(allowed, mask, -math.inf)


def _allowed_positions(node: Node, query: Tensor, keys: Dim, past: Dim, causal: bool) -> Tensor | None:
    left, right = (-1 if node[name] is None else node[name] for name in ("left_window_size", "right_window_size"))
    if min(left, right) < -1:
        raise FormatError(f"a window's size must be at least -1, not {min(left, right)}")
    right, lengths, queries = 0 if causal else right, node.optional(6), query.shape[2]
    if lengths is None and left == right == -1:
        return None
    positions, conditions = arange(keys), []
    first: Tensor | Dim = past
    if lengths is not None:  # The queries are the last of each sample's keys.
        require_shape("nonpad_kv_seqlen", lengths._ref, query.shape[:1])
        ends = lengths.reshape(query.shape[0], 1, 1, 1)
        first, conditions = ends - queries, [positions < ends]
    if max(left, right) >= 0:
        ahead = positions - (arange(queries).unsqueeze(1) + first)
        conditions += [ahead >= -left] if left >= 0 else []
        conditions += [ahead <= right] if right >= 0 else []
    return reduce(operator.and_, conditions)


@reads("RotaryEmbedding")
def rotary_embedding(node: Node) -> Results:
    x = _by_head(node, 0, "num_heads")
    rotated = node["rotary_embedding_dim"] or x.shape[3]
    if differ(rotated % 2, 0):
        raise ShapeError(f"it rotates pairs, and so cannot rotate {rotated} features")
    cos, sin = (_angles(node, position, x, rotated // 2) for position in (1, 2))
    front, *rest = (x,) if rotated == x.shape[3] else split(x, [rotated, x.shape[3] - rotated], 3)
    a, b = (front[..., 0::2], front[..., 1::2]) if node["interleaved"] else split(front, [rotated // 2] * 2, 3)
    pairs = [cos * a - sin * b, sin * a + cos * b]
    parts = [stack(pairs, 4).flatten(3)] if node["interleaved"] else pairs
    return _like_the_input(node, cat([*parts, *rest], 3))


def _angles(node: Node, position: int, x: Tensor, pairs: Dim) -> Tensor:
    """The cosines or sines, with an axis for the heads. One sample's may serve all."""
    cache, positions = node.tensor(position), node.optional(3)
    values = cache if positions is None else embedding(positions, cache)
    samples = 1 if values.shape[:1] == (1,) else x.shape[0]
    require_shape(f"what {node.schema.inputs[position].name} gives", values._ref, (samples, x.shape[2], pairs))
    return values.unsqueeze(1)
