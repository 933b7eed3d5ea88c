"""Several views' axes, walked together."""

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter

from tapegraph.opcodes.primitives.view import Axis, View, coalesce
from tapegraph.opcodes.sizes import ceil_div, round_up
from tapegraph.runtime.cpu.arguments import Access, Word

_SIZE = attrgetter("size")
_ACCESS = {0: Access.SAME, 1: Access.NEXT}


def axes_of(views: Sequence[View], shape: Sequence[int], start: int = 0) -> list[Axis]:
    """The axes of ``shape`` from ``start`` on that have a size above 1. The views may have more."""
    sizes = enumerate(shape[start:], start)
    return [Axis(size, tuple([view.strides[axis] for view in views])) for axis, size in sizes if size > 1]


def in_memory_order(axes: Iterable[Axis], view: int) -> list[Axis]:
    """The axes in the order in which one of the views lies in memory, merged where possible."""
    return coalesce(sorted(axes, key=lambda axis: -abs(axis.strides[view])))


def without(axes: Sequence[Axis], index: int) -> list[Axis]:
    return [*axes[:index], *axes[index + 1 :]]


def extent(axes: Iterable[Axis]) -> int:
    return math.prod(map(_SIZE, axes))


def byte_strides(axis: Axis, views: Sequence[View]) -> tuple[int, ...]:
    """Each view's stride in bytes. An iota is no memory, so its stride stays in elements."""
    pairs = zip(axis.strides, views, strict=True)
    return tuple([stride * view.buffer.dtype.itemsize if view.buffer.is_memory else stride for stride, view in pairs])


def origins(views: Sequence[View]) -> tuple[Word, ...]:
    return tuple(view if view.in_memory else view.offset for view in views)


def axes_table(axes: Sequence[Axis], views: Sequence[View]) -> tuple[int, ...]:
    axes = coalesce(axes) or [Axis.unit(len(views))]
    return len(axes), *(word for axis in reversed(axes) for word in (axis.size, *byte_strides(axis, views)))


def access_along(axis: Axis) -> tuple[Access, ...]:
    if axis.size == 1:
        return (Access.NEXT,) * len(axis.strides)
    return tuple([_ACCESS.get(stride, Access.STRIDED) for stride in axis.strides])


def cycles_per_element(axis: Axis, views: Sequence[View], lanes: int, terms: int) -> float:
    """Roughly what a formula costs if its lanes run along this axis."""
    strided = sum(stride not in (0, 1) and view.in_memory for stride, view in zip(axis.strides, views, strict=True))
    vectors = ceil_div(axis.size, lanes)
    return (vectors * (len(views) + terms / 2) + 4 + 4 * (axis.size % lanes > 0)) / axis.size + strided


def cheapest_axis(axes: Sequence[Axis], views: Sequence[View], lanes: int, terms: int) -> int:
    """The axis that is best for the lanes to run along. The innermost wins a tie."""
    return min(reversed(range(len(axes))), key=lambda axis: cycles_per_element(axes[axis], views, lanes, terms))


def even_block(count: int, largest: int, multiple: int = 1) -> int:
    """The size of the fewest near-equal blocks that cover ``count``. It is a multiple, even if above ``largest``."""
    largest = max(multiple, largest // multiple * multiple)
    return round_up(ceil_div(count, ceil_div(count, largest)), multiple)
