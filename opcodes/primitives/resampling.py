"""Changing the length of axes: by whole factors, or by a small table of the cells that each result blends."""

from collections.abc import Sequence
from typing import NamedTuple

from tapegraph.opcodes.primitives.builder import Builder
from tapegraph.opcodes.primitives.expr import Expr, equal, minimum, where
from tapegraph.opcodes.primitives.nodes import ReduceOp
from tapegraph.opcodes.primitives.view import View, allocate, iota
from tapegraph.opcodes.primitives.windows import sum_over_taps


class Blend(NamedTuple):
    """Two tables of (results, taps): the int64 cells that a result reads, and their weights."""

    cells: View
    weights: View

    def applied(self, emit: Builder, source: View, axis: int) -> View:
        """The result keeps the source's order in memory."""
        order = source.order
        axis = order.index(axis)
        tables = [table.unsqueeze(*range(1, source.rank - axis)) for table in self]

        def term(values: View, cells: View, weights: View) -> Expr:
            # A tap that is not used must not turn an infinite neighbour into NaN.
            return where(equal(weights, 0), 0, values.gather({axis: cells}) * weights)

        blended = emit.dense(sum_over_taps(emit, [source.permute(*order).unsqueeze(-1), *tables], 1, term))
        return blended.permute(*map(order.index, range(source.rank)))

    def transposed(self, emit: Builder, size: int, readers: int) -> "Blend":
        """The blend that takes gradients back. Each of ``size`` cells is read by at most ``readers`` results in a row.

        Going back then gathers too, so that no two threads add to one cell.
        """
        results, taps = self.cells.shape
        reader = emit.reshape(iota((results, 1)).broadcast((results, taps)), (results * taps,))
        used = emit.reshape(where(equal(self.weights, 0), -1, self.cells), reader.shape)
        first = emit.scatter(ReduceOp.MIN, reader, used, 0, size)
        candidates = emit.compute(minimum(first.unsqueeze(1), results) + iota((min(readers, results),)))
        candidate = candidates.unsqueeze(2)
        cell, weight = (table.unsqueeze(0).gather({1: candidate}) for table in self)
        reads = equal(cell, iota((size, 1, 1))) & (candidate < results)
        return Blend(candidates, emit.sum(where(reads, weight, 0), [2]).squeeze(2))


def blend(emit: Builder, cells: Expr, weights: Expr) -> Blend:
    return Blend(*emit.compute_all([cells, weights], (0, 1)))


def _tiled(large: View, small: Sequence[int]) -> View:
    """The small shape's axes, and then as many that run within a tile."""
    for axis, size in enumerate(small):
        large = large.split(2 * axis, size)
    return large.permute(*range(0, large.rank, 2), *range(1, large.rank, 2))


def repeat(emit: Builder, source: View, shape: Sequence[int]) -> View:
    """Each element as a tile of a result whose sizes are multiples of the source's."""
    if all(size in (1, wanted) for size, wanted in zip(source.shape, shape, strict=True)):
        return source.broadcast(tuple(shape))
    result = allocate(shape, source.dtype, source.order)
    if result.count:
        emit.store(_tiled(result, source.shape), source.unsqueeze(*range(source.rank, 2 * source.rank)))
    return result


def sum_tiles(emit: Builder, source: View, shape: Sequence[int]) -> View:
    """The reverse of ``repeat``: the sum of each tile."""
    if not source.count:
        return allocate(shape, source.dtype)
    return emit.compute(sum_over_taps(emit, [_tiled(source, shape)], source.rank))
