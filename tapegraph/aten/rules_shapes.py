"""Rules for the operators that rearrange, select and replace elements."""

from collections.abc import Callable, Sequence
from typing import Any

from tapegraph.arguments import as_axis
from tapegraph.aten.rules_elementwise import converted, filled, same_names
from tapegraph.indexing import AxisSlice, axis_slice
from tapegraph.opcodes.dtypes import BOOL
from tapegraph.opcodes.errors import FormatError
from tapegraph.opcodes.native.lookups import IndexSelect
from tapegraph.opcodes.native.memory import Slice
from tapegraph.opcodes.operands import TensorType
from tapegraph.opcodes.sizes import Dim, element_count, known_below
from tapegraph.opcodes.tape_data import MAX_ELEMENTS
from tapegraph.ops import choices, creation, lookups, scattering, shapes
from tapegraph.tensor import Tensor, emitted


def _along(x: Tensor, dim: int, start: Dim | None, end: Dim | None, step: int) -> AxisSlice:
    is_open = isinstance(end, int) and end > MAX_ELEMENTS
    bounds = slice(None if start == 0 else start, None if is_open else end, step)
    return axis_slice(bounds, x.shape[dim], cuts_batch=True)


def _slice(x: Tensor, dim: int, start: Dim | None, end: Dim | None, step: int = 1) -> Tensor:
    whole = [AxisSlice(0, 1, size) for size in x.shape]
    slices = whole.copy()
    slices[dim] = _along(x, dim, start, end, step)
    starts, steps, lengths = zip(*slices, strict=True)
    return x if slices == whole else emitted(Slice, x=x, y=TensorType(lengths, x.dtype), starts=starts, steps=steps)


def _from_start(x: Tensor, dim: int, position: Dim) -> Dim:
    return position + x.shape[dim] if known_below(position, 0) else position


def _slice_scatter(x: Tensor, source: Tensor, dim: int, start: Dim | None, end: Dim | None, step: int = 1) -> Tensor:
    first, _, length = _along(x, dim, start, end, step)
    if length == x.shape[dim]:
        return source
    return lookups.index_copy(x, dim, creation.arange(length) * step + _from_start(x, dim, first), source)


def _select_scatter(x: Tensor, source: Tensor, dim: int, index: Dim) -> Tensor:
    return lookups.index_copy(x, dim, creation.full(1, _from_start(x, dim, index)), source.unsqueeze(dim))


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    if any(each is not None and each.dtype == BOOL for each in indices):
        raise FormatError("with a mask as an index, a size depends on the values in a tensor")
    return x[tuple(slice(None) if each is None else each for each in indices)]


def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    *skipped, mask = indices
    if mask is not None and mask.dtype == BOOL and all(each is None for each in skipped):
        # Each selected element gets the same values, so their number need not be known.
        rest = x.ndim - len(skipped) - mask.ndim
        if element_count(values.shape[: values.ndim - rest]) == 1 or values.ndim <= rest:
            values = converted(values.reshape(values.shape[max(0, values.ndim - rest) :]), x.dtype)
            return choices.where(mask.reshape(*mask.shape, *[1] * rest), x + values if accumulate else values, x)
    positions = _index(creation.arange(element_count(x.shape)).reshape(x.shape), indices)
    source = filled(values, TensorType(positions.shape, x.dtype)).reshape(-1)
    put = scattering.index_add if accumulate else lookups.index_copy
    return put(x.reshape(-1), 0, positions.reshape(-1), source).reshape(x.shape)


def _cat(parts: Sequence[Tensor], dim: int) -> Tensor:
    """PyTorch passes over an empty vector, whatever the others' shapes."""
    return shapes.cat([part for part in parts if part.shape != (0,)] or parts, dim)


def _windows(x: Tensor, dim: int, size: Dim, step: int) -> Tensor:
    """``Tensor.unfold``: the windows along an axis, each on a new last axis."""
    axis, count = as_axis(dim, x._ref), (x.size(dim) - size) // step + 1
    positions = creation.arange(count)[:, None] * step + creation.arange(size)
    windows = emitted(IndexSelect, x=x, index=positions, axis=axis)
    return windows.permute(*(each for each in range(windows.ndim) if each != axis + 1), axis + 1)


_RESHAPING = "view reshape _unsafe_view view_as reshape_as flatten.using_ints unflatten.int unsqueeze"

RULES: dict[str, Callable[..., Any]] = {
    "view reshape _unsafe_view": lambda x, shape: x.reshape(shape),
    "view_as reshape_as": Tensor.view_as,
    "flatten.using_ints": Tensor.flatten,
    "unflatten.int": lambda x, dim, sizes: x.reshape(*x.shape[:dim], *sizes, *x.shape[dim % x.ndim + 1 :]),
    "unsqueeze": Tensor.unsqueeze,
    "expand broadcast_to": lambda x, shape: x.expand(shape),
    "expand_as": Tensor.expand_as,
    "repeat": lambda x, counts: x.repeat(counts),
    "permute": shapes.permute,
    "transpose.int": shapes.transpose,
    "t numpy_T": lambda x: x.T,
    **same_names(shapes, "diagonal flip narrow roll"),
    "repeat_interleave.self_int": shapes.repeat_interleave,
    "unfold": _windows,
    "slice.Tensor": _slice,
    "select.int": lambda x, dim, index: x[(slice(None),) * (dim % x.ndim) + (index,)],
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    "cat": _cat,
    "stack": shapes.stack,
    "split.Tensor split_with_sizes": shapes.split,
    "chunk": shapes.chunk,
    "unbind.int": shapes.unbind,
    "index.Tensor _unsafe_index.Tensor": _index,
    "index_put": _index_put,
    **same_names(lookups, "index_copy index_select one_hot take_along_dim"),
    "gather": lambda x, dim, index, sparse_grad=False: lookups.gather(x, dim, index),
    "scatter.src scatter.value": scattering.scatter,
    **same_names(scattering, "index_add scatter_add"),
}

# For some views, a quicker way than the general one to give the base with the view's elements replaced.
PUT_BACK: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(
        f"{_RESHAPING} alias contiguous detach dropout to.dtype to.dtype_layout type_as".split(),
        lambda base, new, *_: new if new.shape == base.shape else new.reshape(base.shape),
    ),
    "transpose.int": lambda _, new, first, second: new.transpose(first, second),
    "slice.Tensor": _slice_scatter,
    "select.int": _select_scatter,
}
