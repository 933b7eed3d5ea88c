"""Sorting. It is always stable, and NaN is larger than all other values."""

from tapegraph.arguments import SizeLike, as_axis, as_size
from tapegraph.opcodes.dtypes import BOOL, INT32
from tapegraph.opcodes.native.sorting import Argsort
from tapegraph.opcodes.sizes import Dim
from tapegraph.ops.lookups import gather
from tapegraph.ops.reductions import Extremes
from tapegraph.tensor import Tensor, emitted, required


def _order(input: Tensor, dim: int, descending: bool, count: Dim | None = None) -> Tensor:
    if not required(input).ndim:
        return _order(input.reshape(1), dim, descending, count or None).reshape()
    axis, keys = as_axis(dim, input._ref), input.to(INT32) if input.dtype == BOOL else input
    count = input.shape[axis] if count is None else count
    return emitted(Argsort, x=keys, axis=axis, count=count, descending=bool(descending))


def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """The positions that sort ``input`` along ``dim``. Equal values keep their order, whatever ``stable`` is."""
    return _order(input, dim, descending)


def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Extremes:
    """``(values, indices)`` in order along ``dim``. Equal values keep their order, whatever ``stable`` is."""
    indices = _order(input, dim, descending)
    return Extremes(gather(input, dim, indices), indices)


def topk(input: Tensor, k: SizeLike, dim: int = -1, largest: bool = True, sorted: bool = True) -> Extremes:
    """``(values, indices)`` of the ``k`` largest or smallest along ``dim``, in order whatever ``sorted`` is."""
    indices = _order(input, dim, largest, as_size(k, "k"))
    return Extremes(gather(input, dim, indices), indices)
