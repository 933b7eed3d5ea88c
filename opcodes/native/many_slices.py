"""The gradient of many slices of one tensor, at the cost of the slices and not of as many whole tensors."""

import math
from collections import defaultdict
from collections.abc import Sequence
from heapq import heappop, heappush
from typing import NamedTuple, Self

from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import Instruction, opcode
from tapegraph.opcodes.native.memory import SliceBackward
from tapegraph.opcodes.operands import Acc, I64List, InList, SizeList, TensorType
from tapegraph.opcodes.primitives.expr import Constant
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.view import View, allocate, splat
from tapegraph.opcodes.sizes import concrete


class _Piece(NamedTuple):
    """Values for the positions along each axis, which ascend."""

    positions: tuple[range, ...]
    values: View


@opcode(4115, "SLICES_BACKWARD")
class SlicesBackward(Instruction):
    """``SLICE_BACKWARD`` of each of ``dys``, whose ``starts`` and ``steps`` follow one another. They may overlap."""

    dys: InList
    dx: Acc
    starts: SizeList
    steps: I64List

    @classmethod
    def of(cls, slices: Sequence[SliceBackward]) -> Self:
        starts = tuple(start for each in slices for start in each.starts)
        steps = tuple(step for each in slices for step in each.steps)
        return cls(dys=tuple(each.dy for each in slices), dx=slices[0].dx, starts=starts, steps=steps)

    def _slices(self) -> list[SliceBackward]:
        spans = (slice(number * self.dx.rank, (number + 1) * self.dx.rank) for number in range(len(self.dys)))
        return [
            SliceBackward(dy=dy, dx=self.dx, starts=self.starts[span], steps=self.steps[span])
            for dy, span in zip(self.dys, spans, strict=True)
        ]

    def infer(self) -> Sequence[TensorType]:
        if not self.dys or {len(self.starts), len(self.steps)} != {len(self.dys) * self.dx.rank}:
            raise ShapeError(
                f"{len(self.dys)} slices of {self.dx} cannot have {len(self.starts)} starts and {len(self.steps)} steps"
            )
        for each in self._slices():
            each.verify()
        return ()

    def lower(self, emit: Lowering) -> None:
        sums: dict[tuple[range, ...], View] = {}
        for each in self._slices():
            if each.dy.count:
                positions, values = _ascending(each, emit.read(each.dy))
                sums[positions] = emit.compute(sums[positions] + values) if positions in sums else values
        if not sums:
            emit.accumulate(self.dx, splat(0, self.dx.dtype))
            return
        pieces, whole = [_Piece(*item) for item in sums.items()], tuple(map(range, self.dx.sizes))
        # Where the slices are spread out the most, the fewest of them overlap.
        axes = sorted(range(self.dx.rank), key=lambda axis: _crowding(pieces, axis))
        first, *others = _disjoint_sets(pieces, axes)
        if others:
            box = tuple(
                range(min(each[0] for each in along), max(each[-1] for each in along) + 1)
                for along in zip(*sums, strict=True)
            )
            total = _laid_out(emit, first, box)
            for other in others:
                total = emit.compute(total + _laid_out(emit, other, box))
            first = [_Piece(box, total)]
        emit.accumulate(self.dx, _laid_out(emit, first, whole))

    def flops(self) -> int:
        return sum(dy.count for dy in self.dys)


def _ascending(command: SliceBackward, values: View) -> _Piece:
    positions = []
    for axis, first in enumerate(concrete(command.first_positions(command.dx.shape))):
        count, step = values.shape[axis], command.steps[axis]
        if step < 0:
            first, values = first + (count - 1) * step, values.slice(axis, count - 1, count, -1)
        step = abs(step) if count > 1 else 1
        positions.append(range(first, first + count * step, step))
    return _Piece(tuple(positions), values)


def _crowding(pieces: Sequence[_Piece], axis: int) -> float:
    """How many different slices hold an average position along an axis."""
    distinct = {piece.positions[axis] for piece in pieces}
    return sum(map(len, distinct)) / (max(each[-1] for each in distinct) - min(each[0] for each in distinct) + 1)


def _disjoint_sets(pieces: list[_Piece], axes: Sequence[int]) -> list[list[_Piece]]:
    """The pieces, which all differ, in few sets within which none overlap. A buffer's cells are written once."""
    if len(pieces) == 1:
        return [pieces]
    alike: defaultdict[range, list[_Piece]] = defaultdict(list)
    for piece in pieces:
        alike[piece.positions[axes[0]]].append(piece)
    # Positions are ordered by their remainder first, so that x[0::2] ends before x[1::2] begins.
    period = math.gcd(*(each.step for each in alike if len(each) > 1)) or 1
    sets: list[list[_Piece]] = []
    ends: list[tuple[int, int, int]] = []
    for positions in sorted(alike, key=lambda each: (each[0] % period, each[0])):
        remainder = positions[0] % period
        for members in _disjoint_sets(alike[positions], axes[1:]):
            if ends and ends[0][:2] < (remainder, positions[0]):
                sets[number := heappop(ends)[2]].extend(members)
            else:
                number = len(sets)
                sets.append(members)
            heappush(ends, (remainder, positions[-1], number))
    return sets


def _laid_out(emit: Lowering, pieces: Sequence[_Piece], box: Sequence[range]) -> View:
    """The cells of a box: pieces that do not overlap, and zeros between them."""
    largest = max((piece.values for piece in pieces), key=lambda values: (values.in_memory, values.count))
    cells = allocate([len(each) for each in box], largest.dtype, largest.order)
    if sum(piece.values.count for piece in pieces) < cells.count:
        emit.store(cells, Constant(0, cells.dtype))
    for positions, values in pieces:
        target = cells
        for axis, (along, extent) in enumerate(zip(positions, box, strict=True)):
            target = target.slice(axis, along.start - extent.start, len(along), along.step)
        emit.store(target, values)
    return cells
