"""Sorting, by a bitonic network of maps.

Every comparison puts the earlier element first. So a partner beyond the end can count as later than all others, and
the length need not be a power of two. Ties are settled by position, which makes the sort stable.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tapegraph.opcodes.dtypes import FLOATS, INT32, INT64, NUMBERS
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import Instruction, opcode
from tapegraph.opcodes.operands import I64, NEW, Bool, In, Out, SizeOperand, TensorType
from tapegraph.opcodes.primitives.expr import Expr, apply, equal, extreme, is_nan, where
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.nodes import ReduceOp
from tapegraph.opcodes.primitives.view import View, iota_along, splat
from tapegraph.opcodes.rules import common_dtype, require_axes
from tapegraph.opcodes.sizes import ceil_div, known_below

# With smaller groups, a shortlist saves less than it costs.
_FEWEST_MEMBERS = 4


def _position(tags: Expr, length: int) -> Expr:
    return where(tags < 0, tags + length, where(tags < length, tags, tags - length)).to(INT64)


class _Rows(NamedTuple):
    """Keys without NaN that are to ascend along ``axis``, and the distinct tags that settle their ties."""

    keys: View
    tags: View
    axis: int

    @property
    def length(self) -> int:
        return self.keys.shape[self.axis]

    def first(self, emit: Lowering, count: int) -> View:
        """The tags of so many elements that come first, in order."""
        rows, run = self, 1
        while run < rows.length:
            if run < count:
                rows, run = rows.compared(emit, 2 * run - 1), 2 * run
                distance = run // 4
            else:
                rows, distance = rows.halved(emit, run), run // 2
            while distance:
                rows, distance = rows.compared(emit, distance), distance // 2
        return rows.tags.slice(self.axis, 0, count)

    def shortlisted(self, emit: Lowering, count: int) -> "_Rows":
        """Fewer elements, among which are the ``count`` first: those of the ``count`` groups with the best leaders."""
        axis, members = self.axis, math.isqrt(self.length // count)
        if members < _FEWEST_MEMBERS:
            return self
        # A group holds the positions with one remainder, so each has an element that is no padding.
        groups = ceil_div(self.length, members)
        widths = [(0, members * groups - self.length if each == axis else 0) for each in range(self.keys.rank)]
        keys, tags = (emit.pad(each, widths, extreme(each.dtype, 1)) for each in (self.keys, self.tags))
        best = emit.reduce(ReduceOp.MIN, keys.split(axis, members), [axis])
        tied = where(equal(keys.split(axis, members), best), tags.split(axis, members), extreme(tags.dtype, 1))
        leaders = _Rows(best.squeeze(axis), emit.reduce(ReduceOp.MIN, tied, [axis]).squeeze(axis), axis)
        positions = _position(leaders.first(emit, count), self.length)
        chosen = emit.compute(positions - apply("quotient", positions, groups) * groups).unsqueeze(axis)
        places = chosen + iota_along(axis, keys.split(axis, members).shape) * groups
        places = emit.reshape(places, (*keys.shape[:axis], members * count, *keys.shape[axis + 1 :]))
        keys, tags = emit.compute_all([each.gather({axis: places}) for each in (keys, tags)])
        return _Rows(keys, tags, axis)

    def compared(self, emit: Lowering, mask: int) -> "_Rows":
        """With each element and the one at ``position ^ mask`` in order."""
        return self._chosen(emit, self.keys, self.tags, iota_along(self.axis, self.keys.shape), mask)

    def halved(self, emit: Lowering, run: int) -> "_Rows":
        """Of each two sorted runs, the elements that belong in the first, in bitonic order."""
        shape = list(self.keys.shape)
        shape[self.axis] = self.length // (2 * run) * run + min(self.length % (2 * run), run)
        kept = iota_along(self.axis, shape)
        places = kept + (kept & -run)
        keys, tags = (each.gather({self.axis: places}) for each in (self.keys, self.tags))
        return self._chosen(emit, keys, tags, places, 2 * run - 1)

    def _chosen(self, emit: Lowering, key: Expr, tag: Expr, places: Expr, mask: int) -> "_Rows":
        partners = places ^ mask
        other_key, other_tag = (each.gather({self.axis: partners}) for each in (self.keys, self.tags))
        other_first = (other_key < key) | (equal(other_key, key) & (other_tag < tag))
        swaps = (other_first ^ (partners < places)) & (partners < self.length)
        keys, tags = emit.compute_all([where(swaps, other_key, key), where(swaps, other_tag, tag)], self.keys.order)
        return _Rows(keys, tags, self.axis)


@opcode(5137, "ARGSORT")
class Argsort(Instruction):
    """The int64 positions of the ``count`` smallest values along ``axis``, or if ``descending`` the largest, in order.

    Equal values keep their order, and NaN is larger than all others.
    """

    x: In
    y: Out = NEW
    axis: I64
    count: SizeOperand
    descending: Bool

    def infer(self) -> Sequence[TensorType]:
        require_axes(self.x, [self.axis])
        common_dtype(self.x, allowed=NUMBERS)
        if known_below(self.count, 0) or known_below(self.x.shape[self.axis], self.count):
            raise ShapeError(f"cannot take {self.count} values from axis {self.axis} of {self.x}")
        return [TensorType((*self.x.shape[: self.axis], self.count, *self.x.shape[self.axis + 1 :]), INT64)]

    def lower(self, emit: Lowering) -> None:
        if not self.y.count:
            emit.write(self.y, splat(0, INT64))
            return
        rows, count = self._rows(emit), int(self.count)
        emit.write(self.y, _position(rows.shortlisted(emit, count).first(emit, count), rows.length))

    def _rows(self, emit: Lowering) -> _Rows:
        x = emit.read(self.x)
        length, direction = x.shape[self.axis], -1 if self.descending else 1
        tag: Expr = iota_along(self.axis, x.shape, INT32 if length < 2**30 else INT64)
        if x.dtype in FLOATS:
            # NaN becomes an infinity, whose tag puts it beyond the true ones.
            key = where(is_nan(x), math.inf, x) * direction
            tag = where(is_nan(x), tag + direction * length, tag)
        else:
            key = x ^ -int(self.descending)
        keys, tags = emit.compute_all([key, tag])
        return _Rows(keys, tags, self.axis)
