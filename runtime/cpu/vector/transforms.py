"""Winograd's transforms of one tile, with a channel in each lane."""

from collections.abc import Sequence
from functools import cache

from llvmlite import ir

from tapegraph.runtime.cpu.vector.emitter import FLOAT, POINTER, WORD, Emitter, Value
from tapegraph.runtime.cpu.winograd_matrices import Matrix


def transform(emit: Emitter, matrix: Matrix, lanes: int, ragged: bool) -> None:
    """``matrix @ tile @ matrix.T``. ``cells`` lists the tile's addresses, to which ``shift`` is added.

    The next tile, ``ahead`` bytes on, is prefetched. Whole vectors are stored, so the target needs room for them.
    """
    cells, shift, channels, target, down, across, ahead = emit.begin(POINTER, WORD, WORD, POINTER, WORD, WORD, WORD)
    vector, side = ir.VectorType(FLOAT, lanes), len(matrix[0])
    with emit.loop(channels, lanes) as channel:
        offset = channel.index * 4
        mask = emit.first_lanes(channels - channel.index, lanes) if ragged else None
        # Through memory, so that one line of the tile is in registers at a time.
        half = emit.stack(ir.ArrayType(vector, side * len(matrix)))
        with emit.loop(offset.like(side)) as column:
            starts = [cells.word(column.index + row * side).as_pointer() for row in range(side)]
            line = [start.shifted(shift + offset).load(vector, mask) for start in starts]
            for start in starts:
                start.shifted(shift + offset + ahead).prefetch()
            for row, value in enumerate(_multiply(matrix, line)):
                half.shifted((column.index + row * side) * (4 * lanes)).store(value)
        with emit.loop(offset.like(len(matrix))) as row_loop:
            line = [half.shifted((row_loop.index * side + cell) * (4 * lanes)).load(vector) for cell in range(side)]
            start = target.shifted(row_loop.index * down + offset)
            for cell, value in enumerate(_multiply(matrix, line)):
                start.shifted(across * cell).store(value)


def _multiply(matrix: Matrix, line: Sequence[Value]) -> list[Value]:
    """``matrix @ line``. The points come in opposite pairs, so rows share their even and their odd terms."""

    @cache
    def combination(weights: tuple[tuple[float, int], ...]) -> Value:
        (first, start), *rest = sorted(weights, key=lambda term: term[0] != 1)
        total = line[start] if first == 1 else line[start] * first
        for weight, cell in rest:
            total = total + line[cell] if weight == 1 else line[cell].multiply_add(weight, total)
        return total

    def row_value(row: Sequence[float]) -> Value:
        even, odd = (tuple((row[i], i) for i in range(first, len(row), 2) if row[i]) for first in (0, 1))
        mirrored = tuple(weight * (-1) ** i for i, weight in enumerate(row))
        if not (even and odd and mirrored in matrix):
            return combination(even + odd)
        scale = odd[-1][0]
        return combination(tuple((weight / scale, i) for weight, i in odd)).multiply_add(scale, combination(even))

    return [row_value(row) for row in matrix]
