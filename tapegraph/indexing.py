"""What reshaping and NumPy-style indexing do to a shape that may hold free sizes."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

from tapegraph.arguments import as_int, as_size
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.sizes import (
    Dim,
    Shape,
    Size,
    batch_terms,
    differ,
    element_count,
    known_below,
    larger,
    smaller,
)


def resolve_reshape(source: Ref, sizes: Shape) -> Shape:
    """The shape with its -1, if it has one, worked out."""
    count = element_count(source.shape)
    known = element_count(size for size in sizes if size != -1)
    missing = count // known if sizes.count(-1) == 1 and known != 0 else None
    shape = tuple(missing if size == -1 and missing is not None else size for size in sizes)
    if any(known_below(size, 0) for size in shape) or differ(element_count(shape), count):
        raise ShapeError(f"cannot reshape {source}, which has {count} elements, to {sizes}")
    return shape


def resolve_expand(source: Ref, sizes: Shape) -> Shape:
    """The shape with each -1 replaced by the size of the axis that it stands over."""
    added = len(sizes) - source.rank
    if added < 0 or -1 in sizes[:added]:
        raise ShapeError(f"cannot expand {source} to {sizes}")
    return tuple(source.shape[axis - added] if size == -1 else size for axis, size in enumerate(sizes))


class AxisSlice(NamedTuple):
    start: Dim
    step: int
    length: Dim


def resolve_index(
    source: Ref, index: Any, is_tensor: Callable[[object], bool]
) -> tuple[list[AxisSlice], Shape, dict[int, Any]]:
    """The slice of each axis, and the shape after it: whole numbers drop their axis and None adds one.

    The axes of tensors and lists are left whole. The third result has those items, by their axis in that shape.
    """
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
    used = sum(item is not None and item is not Ellipsis for item in items)
    if used > source.rank or len(ellipses) > 1:
        raise ShapeError(f"the index {index!r} does not fit the {source.rank} axes of {source}")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * (source.rank - used)

    slices: list[AxisSlice] = []
    shape: list[Dim] = []
    lookups = {}
    for item in items:
        if is_tensor(item) or isinstance(item, list):
            lookups[len(shape)], item = item, slice(None)
        if item is None:
            shape.append(1)
        elif isinstance(item, slice):
            slices.append(axis_slice(item, source.shape[len(slices)]))
            shape.append(slices[-1].length)
        elif isinstance(item, bool) or not isinstance(item, Integral | Size):
            raise ShapeError(
                f"an index holds whole numbers, slices, ..., None, lists and tensors, not {type(item).__name__}"
            )
        else:
            slices.append(AxisSlice(as_size(item, "an index"), 1, 1))
    return slices, tuple(shape), lookups


def axis_slice(item: slice, size: Dim, *, cuts_batch: bool = False) -> AxisSlice:
    """As in Python, bounds beyond an end are cut short.

    If only the batch is free, they are not cut where that depends on it, and a run with too few examples is refused.
    Programs rely on that: to them ``x[:4]`` has 4 rows. With ``cuts_batch``, the batch is a size like any other.
    """
    step = 1 if item.step is None else as_int(item.step, "a slice's step")
    if step == 0:
        raise ShapeError("a slice's step cannot be 0")
    first, last = (None if each is None else as_size(each, "a slice's bound") for each in (item.start, item.stop))
    cuts = cuts_batch or not all(batch_terms(each) for each in (size, first, last) if each is not None)
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)

    def bound(position: Dim) -> Dim:
        if not cuts:
            position += size if known_below(position, 0) else 0
            return lowest if known_below(position, lowest) else highest if known_below(highest, position) else position
        if known_below(position, 0):
            return larger(position + size, lowest)
        if known_below(-1, position):
            return smaller(position, highest)
        negative = smaller(larger(-position, 0), 1)
        return smaller(larger(position + negative * size, lowest), highest)

    start = (lowest if step > 0 else highest) if first is None else bound(first)
    stop = (highest if step > 0 else lowest) if last is None else bound(last)
    distance = stop - start if step > 0 else start - stop
    if known_below(distance, 1):
        return AxisSlice(0, step, 0)
    if cuts and first is not None and last is not None:  # Only then can the bounds pass each other.
        distance = larger(distance, 0)
    # A start that is counted from the end stays so, and the command holds no size of the tensor.
    from_end = step < 0 if first is None else known_below(first, 0)
    if from_end and isinstance(start - size, int):
        start -= size
    return AxisSlice(start, step, (distance - 1) // abs(step) + 1)
