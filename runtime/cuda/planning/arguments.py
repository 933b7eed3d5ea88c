"""The run-time arguments of a kernel's formula slots: their views and strides, packed as ``FormulaSlot`` describes."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from tapegraph.opcodes.dtypes import scalar_bytes
from tapegraph.opcodes.errors import DeviceError
from tapegraph.opcodes.primitives.formula import Formula, Map
from tapegraph.opcodes.primitives.view import Axis, Buffer, View, coalesce
from tapegraph.opcodes.sizes import ceil_div
from tapegraph.runtime.cuda.specs import NO_FORMULA, VEC4, FormulaSlot
from tapegraph.runtime.implicit_gemm import Bound

# Indices and offsets are 32-bit, which halves the registers that they take.
INDEX_LIMIT = 2**31
# Room for this many axes, so that a batch of 1, which drops an axis, needs no other kernel.
USUAL_RANK = 6

Locate: TypeAlias = Callable[[Buffer], int]


@dataclass(eq=False)
class SubBuffer(Buffer):
    """The elements of ``whole`` from ``start`` on, for a view that reaches few of a buffer's very many."""

    whole: Buffer
    start: int

    @property
    def kind(self) -> tuple[object, ...]:
        return self.whole.kind, self.count, self.start

    def another(self, renaming: Mapping[Buffer, Buffer]) -> Buffer:
        return SubBuffer(self.dtype, self.count, renaming[self.whole], self.start)


def narrowed(view: View) -> View:
    """The same elements, in a buffer that holds little else."""
    lowest, highest = view.span
    start = lowest // VEC4 * VEC4
    part = SubBuffer(view.dtype, highest + 1 - start, view.buffer, start)
    return View(part, view.offset - start, view.shape, view.strides)


def address_of(buffer: Buffer, locate: Locate) -> int:
    return (
        locate(buffer.whole) + buffer.start * buffer.dtype.itemsize if isinstance(buffer, SubBuffer) else locate(buffer)
    )


def require_indexable(count: int) -> int:
    if count >= INDEX_LIMIT:
        raise DeviceError(
            f"a kernel would index {count:,} elements, but on CUDA the limit is {INDEX_LIMIT - 1:,}: "
            "use a smaller batch, or device='cpu'"
        )
    return count


def walk_along(views: Sequence[View], axes: Sequence[int]) -> list[Axis]:
    """The fewest axes, and at least one, that visit these axes of the views in order."""
    walk = coalesce(Axis(views[0].shape[axis], tuple(view.strides[axis] for view in views)) for axis in axes)
    return walk or [Axis.unit(len(views))]


def by_stride(view: View, axes: Sequence[int]) -> list[int]:
    """The axes from outermost in the view's memory to innermost. Broadcast axes come first."""
    return sorted(axes, key=lambda axis: -(abs(view.strides[axis]) or math.inf))


def division_magic(divisor: int) -> tuple[int, int]:
    """A multiplier and a shift: for n below 2**31, ``n // divisor == ((n * multiplier >> 32) + n) >> shift``."""
    shift = (divisor - 1).bit_length()
    return 2**32 * (2**shift - divisor) // divisor + 1, shift


@dataclass(frozen=True)
class Arguments:
    """One formula slot's arguments. The walks' strides are those of the views, and then those of the bounds."""

    views: tuple[View, ...]
    walks: tuple[Sequence[Axis], ...]
    # The walk whose innermost axis is taken a vec4 at a time. With None, every vec4 is one cell.
    vec4_walk: int | None = None
    bounds: tuple[Bound, ...] = ()
    formula: Formula = NO_FORMULA
    constants: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        counts = [*map(self.count, range(len(self.walks))), *(view.buffer.count for view in self.views)]
        require_indexable(max(counts))

    @cached_property
    def slot(self) -> FormulaSlot:
        rank = max(USUAL_RANK, *map(len, self.walks))
        along_row = self.walks[-1][-1].strides if self.formula.is_row_wise else ()
        per_row = tuple(view for view, stride in enumerate(along_row) if not stride)
        return FormulaSlot(self.formula, len(self.views), len(self.bounds), len(self.walks), rank, per_row)

    def count(self, walk: int) -> int:
        """How many indices the walk has."""
        return math.prod(axis.size for axis in self._axes(walk))

    def is_vector(self, view: int, walk: int) -> bool:
        """Whether four cells along the walk's innermost axis are contiguous and aligned, wherever the vec4 lies."""
        inner = self.walks[walk][-1]
        strides = [axis.strides[view] for each in self.walks for axis in each]
        strides.remove(inner.strides[view])
        aligned = all(step % VEC4 == 0 for step in (self.views[view].offset, *strides))
        return aligned and inner.strides[view] == 1 and not any(inner.strides[len(self.views) :])

    def pack(self, locate: Locate) -> bytes:
        slot = self.slot
        packed = bytearray(slot.nbytes)

        def put_words(offset: int, *words: int) -> None:
            struct.pack_into(f"<{len(words)}I", packed, offset, *(word % 2**32 for word in words))

        for index, view in enumerate(self.views):
            struct.pack_into(
                "<Q", packed, slot.address_at(index), address_of(view.buffer, locate) if view.in_memory else 0
            )
        for term in self.formula.terms:
            if term.operation == "constant":
                value = scalar_bytes(self.constants[term.slot], term.dtype)
                struct.pack_into("8s", packed, slot.constant_at(term.slot), value)
        put_words(slot.cursor_at(0), *self._cursor_words())
        for walk in range(slot.walks):
            axes = self._axes(walk)[::-1]
            words = [word for size, strides in axes for word in (size, *division_magic(size), *strides)]
            put_words(slot.walk_at(walk), len(axes), *words)
        return bytes(packed)

    def _axes(self, walk: int) -> list[Axis]:
        """A walk's axes as the kernel takes them: in vec4s, and with the cursor that counts the elements left."""
        axes = [Axis(size, (*strides, 0)) for size, strides in self.walks[walk]]
        if walk == self.vec4_walk:
            size, strides = self.walks[walk][-1]
            axes[-1] = Axis(ceil_div(size, VEC4), tuple(VEC4 * stride for stride in (*strides, -1)))
        return axes

    def _cursor_words(self) -> list[int]:
        walk = self.vec4_walk
        row = Axis.unit(self.slot.cursors) if walk is None else self.walks[walk][-1]
        words: list[int] = []
        for index, view in enumerate(self.views):
            vector = walk is not None and self.is_vector(index, walk)
            words += view.offset, row.strides[index], VEC4 - vector
        for coordinate, limit in self.bounds:
            words += coordinate.offset, 0, limit
        return [*words, row.size, 0, 0]


def formula_arguments(
    source: Map, walks: Sequence[Sequence[Axis]], vec4_walk: int | None, bounds: tuple[Bound, ...] = ()
) -> Arguments:
    return Arguments(source.views, tuple(walks), vec4_walk, bounds, source.formula, source.constants)
