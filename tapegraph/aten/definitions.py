"""Operators in terms of simpler ones, where PyTorch has no such definition or one that a tape cannot use.

Each takes the arguments of all its overloads, and raises an error for those that it cannot serve.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten


def _squeeze(x: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
    """Whether a free axis goes is a branch on its size, which shows only outside an operator."""
    chosen = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = {dim % max(x.ndim, 1) for dim in chosen}
    return x.view([size for axis, size in enumerate(x.shape) if axis not in axes or size != 1])


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    positions = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten()[positions].reshape(x.shape), x)


def _searchsorted(
    bounds: Tensor, values: Tensor, *, out_int32: bool = False, right: bool = False, side: str | None = None
) -> Tensor:
    """NaN comes after all bounds."""
    bounds, values = bounds.unsqueeze(-2) if bounds.ndim > 1 else bounds, values.unsqueeze(-1)
    beyond = bounds > values if right or side == "right" else bounds >= values
    return (~beyond).sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """A maximum is the mean of the values that reach it, so these share its gradient."""
    source = source[tuple(map(slice, index.shape))]
    taken = torch.ones_like(source, dtype=torch.bool)
    kept = (torch.zeros_like(x).scatter_add(dim, index, taken.to(x.dtype)) == 0) | include_self
    if reduce in ("amax", "amin"):
        pick = torch.maximum if reduce == "amax" else torch.minimum
        # Of several values for one position, the last stays. NaN must win either way.
        order = (source if reduce == "amax" else -source).argsort(dim=dim, stable=True)
        best = x.scatter(dim, index.gather(dim, order), source.gather(dim, order)).detach()
        best = pick(best, x.detach()) if include_self else best
        taken, kept = (source == best.gather(dim, index)) | source.isnan(), kept & ((x == best) | x.isnan())
    elif reduce not in ("sum", "mean"):
        raise NotImplementedError(reduce)
    total = torch.where(kept, x, 0).scatter_add(dim, index, torch.where(taken, source, 0))
    count = kept.to(x.dtype).scatter_add(dim, index, taken.to(x.dtype))
    return total if reduce == "sum" else total.div(count, rounding_mode=None if x.is_floating_point() else "floor")


def _embedding_bag(
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    factors: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor | None, ...]:
    """``mode`` 0 adds up, and 1 averages. The further results serve only PyTorch's backward pass."""
    if mode not in (0, 1):
        raise NotImplementedError(mode)
    bags = _searchsorted(offsets, torch.arange(ids.shape[0], device=ids.device), right=True) - 1
    counted = (ids != (-1 if padding_idx is None else padding_idx)).to(weight.dtype)
    shares = counted if factors is None else counted * factors
    rows = functional.embedding(ids, weight, scale_grad_by_freq=scale_grad_by_freq) * shares.unsqueeze(1)
    result = weight.new_zeros(offsets.shape[0], weight.shape[1]).index_add(0, bags, rows)
    if mode == 1:
        result = result / counted.new_zeros(offsets.shape).index_add(0, bags, counted).clamp(min=1).unsqueeze(1)
    return result[:-1] if include_last_offset else result, None, None, None


def _running_extreme(sign: int, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Of equal values the last counts. Each position's rank is compared with all before it."""
    ranks = (x * sign).nan_to_num(torch.inf, torch.inf, -torch.inf).argsort(dim=dim, stable=True).argsort(dim=dim)
    rows = (ranks + 1).movedim(dim, -1).unsqueeze(-2)
    indices = rows.expand(*rows.shape[:-2], x.shape[dim], -1).tril().argmax(-1).movedim(-1, dim)
    return x.gather(dim, indices), indices


def _cdist(a: Tensor, b: Tensor, p: float = 2.0, compute_mode: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


DEFINITIONS: dict[Any, Callable[..., Any]] = {
    aten.bucketize: lambda values, bounds, **options: _searchsorted(bounds, values, **options),
    aten.cdist: _cdist,
    aten.cummax: partial(_running_extreme, 1),
    aten.cummin: partial(_running_extreme, -1),
    aten.embedding_bag: _embedding_bag,
    aten.masked_scatter: _masked_scatter,
    aten.scatter_reduce: _scatter_reduce,
    aten.searchsorted: _searchsorted,
    aten.squeeze: _squeeze,
}
