"""Operators that read or write at positions that a tensor holds."""

import numpy as np

from tapegraph.importing.values import StaticValue
from tapegraph.onnx.node import Node, Results, checked_axis, fixed, reads
from tapegraph.opcodes.dtypes import FLOATS, INT64
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.native.lookups import IndexSelect
from tapegraph.opcodes.rules import require_shape
from tapegraph.opcodes.sizes import Dim, element_count, shapes_differ
from tapegraph.ops.choices import maximum, minimum, where
from tapegraph.ops.creation import arange, counting, ones_like
from tapegraph.ops.lookups import gather
from tapegraph.ops.scattering import scatter, scatter_add
from tapegraph.ops.shapes import cat, narrow, split
from tapegraph.ops.sorting import argsort
from tapegraph.tensor import Tensor, checked_positions, emitted, from_the_start, recorder_of

_REDUCTIONS = ("none", "add", "mul", "max", "min", "mean")


def _from_the_start(node: Node, size: Dim) -> Tensor:
    """The indices, of which ONNX counts the negative ones from the end."""
    indices = node.value(1)
    if isinstance(indices, StaticValue) and not indices.symbolic and isinstance(size, int):
        if (outside := indices.array[(indices.array < -size) | (indices.array >= size)]).size:
            raise ShapeError(f"the index {outside[0]} is out of range for an axis of size {size}")
        if np.all(indices.array >= 0):
            return node.tensor(1)
    return from_the_start(node.tensor(1), size)


@reads("Gather")
def gather_slices(node: Node) -> Results:
    x, position = node.tensor(), node.number(1)
    axis = checked_axis(node["axis"], x.ndim)
    if position is not None and not node.value(1).shape:
        return x[(*[slice(None)] * axis, position)]
    return emitted(IndexSelect, x=x, index=_from_the_start(node, x.shape[axis]), axis=axis)


@reads("GatherElements")
def gather_elements(node: Node) -> Results:
    x = node.tensor()
    axis = checked_axis(node["axis"], x.ndim)
    return gather(x, axis, _from_the_start(node, x.shape[axis]))


def _rows(x: Tensor, indices: Tensor, shared: int) -> tuple[Tensor, Tensor]:
    """``x`` with the axes that the coordinates name as one, and their positions along that."""
    used = shared + fixed(
        indices.shape[checked_axis(-1, indices.ndim)], "the indices' last axis decides how many axes they name"
    )
    fits = 0 <= shared < min(used, indices.ndim) and used <= x.ndim
    if not fits or shapes_differ(x.shape[:shared], indices.shape[:shared]):
        raise ShapeError(
            f"the indices {indices._ref} do not fit {x._ref}" + f" with batch_dims={shared}" * bool(shared)
        )
    # Each coordinate is checked by itself, so that one out of range cannot pass for another row's.
    places = [
        (checked_positions(from_the_start(indices[..., axis], size), size), size)
        for axis, size in enumerate(x.shape[shared:used])
    ]
    first = counting(recorder_of(x), (*x.shape[:shared], *[1] * (indices.ndim - 1 - shared))) if shared else None
    rows = places.pop(0)[0] if first is None else first
    for place, size in places:
        rows = rows * size + place
    return x.flatten(0, used - 1), rows


@reads("GatherND")
def gather_by_coordinates(node: Node) -> Results:
    table, rows = _rows(node.tensor(0), node.tensor(1), node["batch_dims"] or 0)
    return emitted(IndexSelect, x=table, index=rows, axis=0)


@reads("ScatterND", reduction=_REDUCTIONS)
def scatter_by_coordinates(node: Node) -> Results:
    x, indices, updates = node.tensors()
    table, rows = _rows(x, indices, 0)
    require_shape("the updates", updates._ref, (*rows.shape, *table.shape[1:]))
    shape = element_count(rows.shape), *table.shape[1:]
    index = rows.reshape(shape[0], *[1] * (table.ndim - 1)).expand(shape)
    return _scattered(table, 0, index, updates.reshape(shape), node["reduction"]).reshape(x.shape)


@reads("Scatter", "ScatterElements", reduction=_REDUCTIONS)
def scatter_elements(node: Node) -> Results:
    x, updates = node.tensor(0), node.tensor(2)
    axis = checked_axis(node["axis"], x.ndim)
    index = _from_the_start(node, x.shape[axis])
    require_shape("the updates", updates._ref, index.shape)
    return _scattered(x, axis, index, updates, node["reduction"])


def _scattered(x: Tensor, axis: int, index: Tensor, updates: Tensor, reduction: str | None) -> Tensor:
    if reduction == "add":
        return scatter_add(x, axis, index, updates)
    if reduction == "mean":
        total = scatter_add(x, axis, index, updates)
        count = scatter_add(ones_like(x), axis, index, ones_like(updates))
        return total / count if x.dtype in FLOATS else total // count
    if reduction == "mul":
        order = argsort(index, axis)
        index = gather(index, axis, order)
        return x * scatter(ones_like(x), axis, index, _running_products(index, gather(updates, axis, order), axis))
    if reduction not in ("max", "min"):
        return scatter(x, axis, index, updates)
    # The last update of a position wins, so the extremes go last. Floats are negated, to keep NaN at the end.
    negated = reduction == "min" and x.dtype in FLOATS
    order = argsort(-updates if negated else updates, axis, descending=reduction == "min" and not negated)
    extremes = scatter(x, axis, gather(index, axis, order), gather(updates, axis, order))
    return (maximum if reduction == "max" else minimum)(x, extremes)


def _running_products(keys: Tensor, factors: Tensor, axis: int) -> Tensor:
    """Within each run of equal keys. Every round doubles the number of factors that an element holds."""
    count = fixed(keys.shape[axis], "a product takes a round for each doubling of the updates")
    for shift in (2**turn for turn in range(max(count - 1, 0).bit_length())):
        same = narrow(keys, axis, 0, count - shift) == narrow(keys, axis, shift, count - shift)
        earlier, (done, later) = narrow(factors, axis, 0, count - shift), split(factors, [shift, count - shift], axis)
        factors = cat([done, where(same, later * earlier, later)], axis)
    return factors


@reads("OneHot")
def one_hot(node: Node) -> Results:
    """Unlike ``tg.one_hot``, it takes any label: one that is out of range has no class."""
    labels, (depth,), values = node.tensor(0).to(INT64), node.required("depth"), node.tensor(2)
    require_shape("the values", values._ref, (2,))
    axis, classes = checked_axis(node["axis"], labels.ndim + 1), int(depth) if isinstance(depth, float) else depth
    if node.version >= 11:
        labels = from_the_start(labels, classes)
    chosen = labels.unsqueeze(axis) == arange(classes).reshape(classes, *[1] * (labels.ndim - axis))
    return where(chosen, values[1], values[0])
