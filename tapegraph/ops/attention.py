"""Attention."""

import math

from tapegraph.arguments import as_float
from tapegraph.opcodes.dtypes import BOOL
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.native.softmax import Softmax
from tapegraph.opcodes.rules import common_dtype, require_broadcast
from tapegraph.opcodes.sizes import Dim, differ
from tapegraph.ops.choices import tril, where
from tapegraph.ops.randomness import dropout
from tapegraph.tensor import Tensor, emitted, filled, recorder_of, required


def _shared_heads(tensor: Tensor, heads: Dim) -> Tensor:
    """With each head repeated for all the query's heads of its group."""
    *leading, own, length, width = tensor.shape
    if own == 0 or differ(heads % own, 0):
        raise ShapeError(f"the {own} heads of {tensor._ref} do not divide the query's {heads}")
    repeated = tensor.unsqueeze(-3).expand(*leading, own, heads // own, length, width)
    return repeated.reshape(*leading, heads, length, width)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """``softmax(query @ key.T * scale + attn_mask) @ value`` on (..., length, features).

    A bool mask is true where a key takes part. A query with no key at all gives zeros.
    """
    recorder, fewest_axes = recorder_of(query, required(key), required(value), attn_mask), 3 if enable_gqa else 2
    if min(query.ndim, key.ndim, value.ndim) < fewest_axes or differ(key.shape[-1], query.shape[-1]):
        raise ShapeError(
            f"the query {query._ref}, key {key._ref} and value {value._ref} need at least {fewest_axes} axes, "
            "and the first two as many features"
        )
    if enable_gqa:
        key, value = (_shared_heads(each, query.shape[-3]) for each in (key, value))
    factor = filled(recorder, query.shape[-1], query.dtype) ** -0.5 if scale is None else as_float(scale, "the scale")
    scores = query @ key.transpose(-1, -2) * factor
    if attn_mask is not None:
        common_dtype(attn_mask._ref, allowed=[BOOL, query.dtype])
        require_broadcast(attn_mask._ref, scores._ref)
        scores = where(attn_mask, scores, -math.inf) if attn_mask.dtype == BOOL else scores + attn_mask
    if is_causal:
        scores = where(tril(filled(recorder, True, BOOL, scores.shape[-2:])), scores, -math.inf)
    weights = emitted(Softmax, x=scores, axis=scores.ndim - 1, masked_rows=True)
    return (dropout(weights, dropout_p) if dropout_p else weights) @ value
