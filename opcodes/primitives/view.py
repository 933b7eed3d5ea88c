"""Buffers, and strided views of them. Slicing, permuting and most reshaping move no data."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress
from typing import ClassVar, NamedTuple

from tapegraph.opcodes.dtypes import INT64, DType
from tapegraph.opcodes.primitives.expr import Expr, clamp, common_shape


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory that is written before it is read and never changes afterwards.

    Several nodes may each write a part. Only the planner lets two buffers share memory.
    """

    is_memory: ClassVar[bool] = True

    dtype: DType
    count: int
    # The id of the tensor that was first given this value, for reports. It never bears on a plan or a cache key.
    label: str = field(default="", kw_only=True, compare=False)

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    @property
    def kind(self) -> tuple[object, ...]:
        """All that a pattern holds of it."""
        return type(self), self.dtype, self.count

    def another(self, renaming: Mapping[Buffer, Buffer]) -> Buffer:
        """A new buffer of its kind. Any that it is a part of are renamed."""
        return type(self)(self.dtype, self.count)


@dataclass(eq=False, slots=True)
class PersistentBuffer(Buffer):
    """A persistent tensor's value at the start of the run, in C order."""

    tensor_id: str
    # True if the program writes or differentiates it. Its packed copies are then not cached.
    changes: bool = False


@dataclass(eq=False, slots=True)
class Splat(Buffer):
    """A buffer that takes no memory: every element is ``value``."""

    is_memory = False

    value: float

    @property
    def kind(self) -> tuple[object, ...]:
        return Splat, self.dtype, repr(self.value)

    def another(self, renaming: Mapping[Buffer, Buffer]) -> Buffer:
        return Splat(self.dtype, self.count, self.value)


class Iota(Buffer):
    """A buffer that takes no memory: every element is its own offset."""

    is_memory = False


@dataclass(unsafe_hash=True, slots=True)
class View(Expr):
    """Offset and strides count elements. An axis of size 1 has stride 0, so that equal views compare equal."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def distinct(self) -> int:
        """Its count without the repetitions of broadcast axes."""
        return math.prod(compress(self.shape, self.strides))

    @property
    def in_memory(self) -> bool:
        return self.buffer.is_memory

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from outermost in memory to innermost. Broadcast axes keep their place."""
        return _order(self.strides)

    @property
    def span(self) -> tuple[int, int]:
        """The offsets of its lowest and its highest element."""
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.offset + sum(min(each, 0) for each in reaches), self.offset + sum(max(each, 0) for each in reaches)

    def fills_buffer(self, order: Sequence[int] | None = None) -> bool:
        """Whether the view covers its whole buffer exactly once, with the axes in ``order`` (by default, C order)."""
        whole = self.in_memory and self.offset == 0 and self.count == self.buffer.count
        return whole and self.strides == dense_strides(self.shape, order)

    def restride(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> View:
        lowest = highest = offset = self.offset + skip
        steps = []
        for size, stride in zip(shape, strides, strict=True):
            steps.append(0 if size == 1 else stride)
            if stride < 0:
                lowest += (size - 1) * stride
            else:
                highest += (size - 1) * stride
        view, smallest = View(self.buffer, offset, tuple(shape), tuple(steps)), min(shape, default=1)
        # Kernels use raw pointers, so a lowering's mistake must stop here, under `python -O` too.
        if smallest < 0 or (smallest and not 0 <= lowest <= highest < self.buffer.count):
            raise AssertionError(f"{view} leaves its buffer")
        return view

    def permute(self, *axes: int) -> View:
        assert _is_permutation(axes, len(self.shape))
        shape, strides = tuple(map(self.shape.__getitem__, axes)), tuple(map(self.strides.__getitem__, axes))
        return View(self.buffer, self.offset, shape, strides)

    def transposed(self) -> View:
        """The view with its last two axes swapped."""
        return self.permute(*range(self.rank - 2), -1, -2)

    def broadcast(self, shape: Sequence[int]) -> View:
        if self.shape == shape:
            return self
        missing = len(shape) - self.rank
        if not all(size in (1, wanted) for size, wanted in zip(self.shape, shape[missing:], strict=True)):
            raise AssertionError(f"{self} does not broadcast to {shape}")
        return View(self.buffer, self.offset, tuple(shape), (0,) * missing + self.strides)

    def unbroadcast(self, *kept: int) -> View:
        """The view with size 1 along the axes that only repeat it, except those that are to be ``kept``."""
        shape = [min(size, 1) if not stride else size for size, stride in zip(self.shape, self.strides, strict=True)]
        for axis in kept:
            shape[axis] = self.shape[axis]
        return View(self.buffer, self.offset, tuple(shape), self.strides)

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> View:
        last = start + (count - 1) * step
        assert not count or (0 <= start < self.shape[axis] and 0 <= last < self.shape[axis])
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return self.restride(shape, strides, start * self.strides[axis])

    def flip(self, axes: Collection[int]) -> View:
        offset = self.offset + sum((self.shape[axis] - 1) * self.strides[axis] for axis in axes)
        strides = tuple(-stride if axis in axes else stride for axis, stride in enumerate(self.strides))
        return View(self.buffer, offset, self.shape, strides)

    def select(self, axis: int, position: int) -> View:
        """The view at one position along an axis, without that axis."""
        return self.slice(axis, position, 1).squeeze(axis)

    def squeeze(self, *axes: int) -> View:
        assert all(self.shape[axis] == 1 for axis in axes)
        kept = sorted(set(range(self.rank)) - {axis % self.rank for axis in axes})
        return self.restride([self.shape[axis] for axis in kept], [self.strides[axis] for axis in kept])

    def unsqueeze(self, *axes: int) -> View:
        """The view with new axes of size 1 at these positions of the result."""
        shape, strides = list(self.shape), list(self.strides)
        for axis in sorted(axis % (self.rank + len(axes)) for axis in axes):
            shape.insert(axis, 1)
            strides.insert(axis, 0)
        return self.restride(shape, strides)

    def split(self, axis: int, outer: int) -> View:
        """The view with one axis split in two, of which the first has size ``outer``."""
        inner, stride = self.shape[axis] // outer, self.strides[axis]
        assert outer * inner == self.shape[axis]
        return self.restride(
            (*self.shape[:axis], outer, inner, *self.shape[axis + 1 :]),
            (*self.strides[:axis], stride * inner, stride, *self.strides[axis + 1 :]),
        )

    def windows(self, axis: int, count: int, taps: int, stride: int, dilation: int = 1) -> View:
        """``count`` sliding windows along an axis. Their taps are a new last axis."""
        assert (count - 1) * stride + (taps - 1) * dilation < self.shape[axis]
        starts = self.slice(axis, 0, count, stride)
        return self.restride((*starts.shape, taps), (*starts.strides, dilation * self.strides[axis]))

    def try_reshape(self, shape: Sequence[int]) -> View | None:
        """The same elements in C order under another shape, or None if that needs a copy."""
        assert math.prod(shape) == self.count
        if not self.count:
            return self.restride(shape, [0] * len(shape))
        runs = coalesce(map(Axis, self.shape, zip(self.strides)))
        strides, left, stride = [], 1, 0
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, (stride,) = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.restride(shape, strides[::-1])

    def gather(self, indices: Mapping[int, Expr]) -> Expr:
        """Read at computed positions along some axes, clamped to the axis. The other axes broadcast."""
        shape = [1 if axis in indices else size for axis, size in enumerate(self.shape)]
        if not self.count:
            return splat(0, self.dtype, common_shape(splat(0, self.dtype, shape), *indices.values()))
        first, *others = (
            clamp(index.to(INT64), 0, self.shape[axis] - 1) * self.strides[axis] for axis, index in indices.items()
        )
        origin, shift = self.restride(shape, self.strides), sum(others, first)
        full_shape = common_shape(origin, shift)
        if isinstance(self.buffer, Splat):
            return origin.broadcast(full_shape)
        if isinstance(self.buffer, Iota):
            return origin + shift.to(self.dtype)
        return Gather(origin, shift, full_shape, self.dtype)


@dataclass(eq=False, slots=True)
class Gather(Expr):
    """The element that lies ``shift`` elements past ``origin``'s own."""

    origin: View
    shift: Expr
    shape: tuple[int, ...]
    dtype: DType


@lru_cache(maxsize=4096)
def _order(strides: tuple[int, ...]) -> tuple[int, ...]:
    moving = [axis for axis, stride in enumerate(strides) if stride]
    by_stride = iter(sorted(moving, key=lambda axis: -abs(strides[axis])))
    return tuple(next(by_stride) if stride else axis for axis, stride in enumerate(strides))


@lru_cache(maxsize=4096)
def _is_permutation(axes: tuple[int, ...], rank: int) -> bool:
    return sorted(axis % rank for axis in axes) == list(range(rank))


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step if shape[axis] != 1 else 0
        step *= shape[axis]
    return tuple(strides)


def whole(buffer: Buffer, shape: Sequence[int], order: Sequence[int] | None = None) -> View:
    return View(buffer, 0, tuple(shape), dense_strides(shape, order))


def allocate(shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None) -> View:
    return whole(Buffer(dtype, math.prod(shape)), shape, order)


def splat(value: float, dtype: DType, shape: Sequence[int] = ()) -> View:
    return View(Splat(dtype, 1, value), 0, tuple(shape), (0,) * len(shape))


def iota(shape: Sequence[int], dtype: DType = INT64) -> View:
    """A view of the numbers 0, 1, 2, ... in C order."""
    return whole(Iota(dtype, math.prod(shape)), shape)


def iota_along(axis: int, shape: Sequence[int], dtype: DType = INT64) -> View:
    """Each element's position along one axis. The other axes have size 1."""
    return iota([size if other == axis % len(shape) else 1 for other, size in enumerate(shape)], dtype)


class Axis(NamedTuple):
    """An axis that several views share: its size, and each view's stride along it in elements."""

    size: int
    strides: tuple[int, ...]

    @classmethod
    def unit(cls, views: int) -> Axis:
        return cls(1, (0,) * views)

    def of(self, views: slice) -> Axis:
        return Axis(self.size, self.strides[views])


def coalesce(axes: Iterable[Axis]) -> list[Axis]:
    """The fewest axes that walk the views in the same order."""
    merged: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if merged and merged[-1].strides == tuple([stride * axis.size for stride in axis.strides]):
            axis = Axis(merged.pop().size * axis.size, axis.strides)
        merged.append(axis)
    return merged
