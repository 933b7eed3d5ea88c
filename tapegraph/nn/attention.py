"""Multi-head attention."""

import math
import operator
from functools import reduce

from tapegraph.nn import init
from tapegraph.nn.arguments import as_count, as_divisor, as_probability
from tapegraph.nn.basic import Linear
from tapegraph.nn.module import Module
from tapegraph.nn.parameter import Parameter, constant
from tapegraph.opcodes.dtypes import BOOL, FLOATS, DType
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.rules import require_shape
from tapegraph.opcodes.sizes import differ, shapes_differ
from tapegraph.ops.activations import softmax
from tapegraph.ops.attention import scaled_dot_product_attention
from tapegraph.ops.choices import masked_fill, triu
from tapegraph.ops.creation import full, zeros, zeros_like
from tapegraph.ops.products import linear
from tapegraph.ops.randomness import dropout
from tapegraph.ops.shapes import cat, chunk
from tapegraph.ops.spatial import pad
from tapegraph.tensor import Tensor, required


class MultiheadAttention(Module):
    """Attention in ``num_heads`` subspaces, on (length, batch, features), or with the batch first, or with none."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
    ) -> None:
        self.embed_dim = as_count(embed_dim, "embed_dim")
        self.num_heads = as_divisor(num_heads, "num_heads", embed_dim=embed_dim)
        self.head_dim = embed_dim // num_heads
        self.dropout = as_probability(dropout, "dropout")
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first
        self.kdim = embed_dim if kdim is None else as_count(kdim, "kdim")
        self.vdim = embed_dim if vdim is None else as_count(vdim, "vdim")
        self.in_proj_weight: Parameter | None = None
        if self.kdim == self.vdim == embed_dim:
            self.in_proj_weight = init.xavier_uniform_(constant(0, 3 * embed_dim, embed_dim))
        else:
            self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
                init.xavier_uniform_(constant(0, embed_dim, width)) for width in (embed_dim, self.kdim, self.vdim)
            )
        self.in_proj_bias = constant(0, 3 * embed_dim) if bias else None
        self.bias_k = init.xavier_normal_(constant(0, 1, 1, embed_dim)) if add_bias_kv else None
        self.bias_v = init.xavier_normal_(constant(0, 1, 1, embed_dim)) if add_bias_kv else None
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and on request the weights (batch[, heads], queries, keys).

        A bool mask is true where a key is left out, and a float one is added to the scores. ``key_padding_mask`` is
        (batch, keys); ``attn_mask`` is (queries, keys) or (batch * heads, queries, keys). Without an ``attn_mask``,
        ``is_causal`` hides later keys.
        """
        batched = self._check_inputs(query, key, value)
        q, k, v = (self._split_heads(each) for each in self._project(query, key, value))
        mask, causal = self._mask(q, k, key_padding_mask, attn_mask, batched), is_causal and attn_mask is None
        if added := (self.bias_k is not None) + bool(self.add_zero_attn):
            # Every query sees the added keys, although they come last.
            mask, causal = _hiding_later_keys(mask, q, k) if causal else mask, False
            mask = None if mask is None else pad(mask, (0, added))
            k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
        rate, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = q @ k.transpose(-1, -2) * self.head_dim**-0.5
            bias = _hiding_later_keys(mask, q, k) if causal else mask
            weights = dropout(softmax(scores if bias is None else scores + bias, -1), rate)
        if weights is not None and rate:
            mixed = weights @ v
        else:  # No dropout ties the output to the weights, so a run computes those only if something reads them.
            mixed = scaled_dot_product_attention(q, k, v, mask, rate, causal)
        if weights is not None:
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights.squeeze(0)
        mixed = mixed.permute(0, 2, 1, 3) if self.batch_first else mixed.permute(2, 0, 1, 3)
        return self.out_proj(mixed.reshape(query.shape)), weights

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> bool:
        """Whether they are batches."""
        ranks, batch_axis = {required(each).ndim for each in (query, key, value)}, int(not self.batch_first)
        if (
            ranks not in ({2}, {3})
            or shapes_differ([each.shape[-1] for each in (query, key, value)], [self.embed_dim, self.kdim, self.vdim])
            or shapes_differ(key.shape[:-1], value.shape[:-1])
            or (ranks == {3} and differ(query.shape[batch_axis], key.shape[batch_axis]))
        ):
            axes = "batch, length" if self.batch_first else "length, batch"
            raise ShapeError(
                f"the query {query._ref}, key {key._ref} and value {value._ref} must be ({axes}, features) of one "
                f"batch, with {self.embed_dim}, {self.kdim} and {self.vdim} features, and a value for each key"
            )
        return ranks == {3}

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        if self.in_proj_weight is None:
            weights: tuple[Tensor, ...] = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        elif query is key is value:
            return chunk(linear(query, self.in_proj_weight, self.in_proj_bias), 3, -1)
        else:
            weights = chunk(self.in_proj_weight, 3)
        biases = (None,) * 3 if self.in_proj_bias is None else chunk(self.in_proj_bias, 3)
        return tuple(map(linear, (query, key, value), weights, biases))

    def _split_heads(self, tensor: Tensor) -> Tensor:
        """As (batch, heads, length, head_dim)."""
        leading = tensor.shape[:-1] if tensor.ndim == 3 else (1, tensor.shape[0])
        heads = tensor.reshape(*leading, self.num_heads, self.head_dim)
        return heads.permute(0, 2, 1, 3) if self.batch_first or tensor.ndim == 2 else heads.permute(1, 2, 0, 3)

    def _extended(self, heads: Tensor, bias: Tensor | None) -> Tensor:
        """With the learned key or value and the zero one after the sequence, if the layer has them."""
        one_more = (heads.shape[0], self.num_heads, 1, self.head_dim)
        added = [] if bias is None else [bias.reshape(one_more[1:]).expand(one_more)]
        added += [zeros(one_more, dtype=heads.dtype)] if self.add_zero_attn else []
        return cat([heads, *added], 2) if added else heads

    def _mask(self, q: Tensor, k: Tensor, padding: Tensor | None, mask: Tensor | None, batched: bool) -> Tensor | None:
        """What is added to the scores."""
        (batch, heads, queries, _), keys = q.shape, k.shape[2]
        terms = []
        if mask is not None:
            each_head = required(mask).ndim == 3
            require_shape("attn_mask", mask._ref, (batch * heads, queries, keys) if each_head else (queries, keys))
            terms.append(_additive(mask.reshape(batch, heads, queries, keys) if each_head else mask, q.dtype))
        if padding is not None:
            require_shape("key_padding_mask", required(padding)._ref, (batch, keys) if batched else (keys,))
            terms.append(_additive(padding.reshape(batch, 1, 1, keys), q.dtype))
        return reduce(operator.add, terms) if terms else None


def _hiding_later_keys(mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor:
    later = triu(full((q.shape[2], k.shape[2]), -math.inf, dtype=q.dtype), 1)
    return later if mask is None else later + mask


def _additive(mask: Tensor, dtype: DType) -> Tensor:
    if mask.dtype not in (BOOL, *FLOATS):
        raise ShapeError(f"an attention mask is bool (true leaves a key out) or float, not {mask.dtype}")
    return masked_fill(zeros_like(mask, dtype=dtype), mask, -math.inf) if mask.dtype == BOOL else mask
