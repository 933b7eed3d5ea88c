"""Rules for the operators that reduce, scan and sort."""

from collections.abc import Callable
from typing import Any

from tapegraph.aten.rules_elementwise import converted, same_names
from tapegraph.opcodes.errors import FormatError
from tapegraph.opcodes.operands import TensorType
from tapegraph.ops import creation, distances, reductions, rounding, sorting
from tapegraph.tensor import Tensor


def _in_result_type(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def rule(x: Tensor, *args: Any, traced: TensorType) -> Tensor:
        return function(converted(x, traced.dtype), *args)

    return rule


def _variance(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, dim, unbiased, keepdim: function(x, dim, unbiased=unbiased, keepdim=keepdim)


def _with_mean(function: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def rule(x: Tensor, dim: Any, correction: float | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
        return function(x, dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)

    return rule


def _histogram(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    if low == high:
        raise FormatError("it needs a min and a max that differ")
    values = x.detach().reshape(-1, 1)
    places = rounding.floor((values - low) * bins / (high - low)).clamp(max=bins - 1)
    return ((places == creation.arange(bins)) & (values <= high)).sum(0)


RULES: dict[str, Callable[..., Any]] = {
    "sum sum.dim_IntList": _in_result_type(reductions.sum),
    "mean mean.dim": _in_result_type(reductions.mean),
    "prod prod.dim_int": _in_result_type(reductions.prod),
    "cumsum": _in_result_type(reductions.cumsum),
    "linalg_vector_norm": _in_result_type(distances.norm),
    "cosine_similarity": distances.cosine_similarity,
    "var.correction": reductions.var,
    "std.correction": reductions.std,
    "var.dim": _variance(reductions.var),
    "std.dim": _variance(reductions.std),
    "var_mean.correction": _with_mean(reductions.var),
    "std_mean.correction": _with_mean(reductions.std),
    "max max.dim": reductions.max,
    "min min.dim": reductions.min,
    "any any.dim any.dims": reductions.any,
    "all all.dim all.dims": reductions.all,
    **same_names(reductions, "amax amin argmax argmin logsumexp"),
    "histc": _histogram,
    "sort sort.stable": sorting.sort,
    "argsort argsort.stable": sorting.argsort,
    "topk": sorting.topk,
}
