"""Bodies of a ``Grid`` that move data about."""

from llvmlite import ir

from tapegraph.opcodes.primitives.nodes import ReduceOp
from tapegraph.runtime.cpu.arguments import SQUARE
from tapegraph.runtime.cpu.vector.emitter import POINTER, WORD, Emitter, Type, Value, bytes_of, stored_type
from tapegraph.runtime.cpu.vector.operations import combined


def transposing_copy(emit: Emitter, dtype: str) -> None:
    """Copies a source whose columns are contiguous to a target whose rows are."""
    addresses, layout, rows, columns = emit.begin(POINTER, POINTER, WORD, WORD)
    source, target = (addresses.word(slot).as_pointer() for slot in range(2))
    transpose(stored_type(dtype), source, layout.word(2), target, layout.word(1), rows, columns)


def transpose(
    scalar: Type, source: Value, source_pitch: Value, target: Value, target_pitch: Value, rows: Value, columns: Value
) -> None:
    """Emit a transposing copy. ``rows`` and ``columns`` are the target's."""
    emit, vector, size = source.emit, ir.VectorType(scalar, SQUARE), bytes_of(scalar)

    def by_squares() -> list[Value]:
        # The last square of a side steps back to fit, and copies some cells twice.
        with emit.loop(columns, SQUARE) as column:
            left = column.index.at_most(columns - SQUARE)
            with emit.loop(rows, SQUARE) as row:
                top = row.index.at_most(rows - SQUARE)
                corner = source.shifted(left * source_pitch + top * size)
                lines = _transposed([corner.shifted(source_pitch * line).load(vector) for line in range(SQUARE)])
                corner = target.shifted(top * target_pitch + left * size)
                for index, line in enumerate(lines):
                    corner.shifted(target_pitch * index).store(line)
        return []

    def by_cells() -> list[Value]:
        with emit.loop(rows) as row, emit.loop(columns) as column:
            value = source.shifted(column.index * source_pitch + row.index * size).load(vector.element)
            target.shifted(row.index * target_pitch + column.index * size).store(value)
        return []

    emit.either((rows >= SQUARE) & (columns >= SQUARE), by_squares, by_cells)


def _transposed(lines: list[Value]) -> list[Value]:
    """Transpose a square in registers. Each round swaps the off-diagonal blocks of one size."""
    for size in (1, 2, 4):
        low = [lane + SQUARE - size if lane & size else lane for lane in range(SQUARE)]
        high = [lane + size for lane in low]
        lines = [lines[i & ~size].shuffle(lines[i | size], high if i & size else low) for i in range(SQUARE)]
    return lines


def interleave(emit: Emitter, dtype: str, lines: int) -> None:
    """Copies a few lines, such as an image's colours, so that they alternate. The constant is their distance."""
    addresses, layout, rows, columns = emit.begin(POINTER, POINTER, WORD, WORD)
    vector, size, distance = ir.VectorType(stored_type(dtype), SQUARE), bytes_of(stored_type(dtype)), layout.word(4)
    with emit.loop(rows) as row, emit.loop(columns, SQUARE) as column:
        source, target = ((addresses.word(slot) + row.index * layout.word(slot)).as_pointer() for slot in range(2))
        source, target = source.shifted(column.index * size), target.shifted(column.index * (size * lines))
        left = columns - column.index

        def copy(mask: Value | None, target_mask: Value | None) -> list[Value]:
            loaded = [source.shifted(distance * line).load(vector, mask) for line in range(lines)]
            target.store(emit.vector([line.lane(lane) for lane in range(SQUARE) for line in loaded]), target_mask)
            return []

        emit.either(
            left >= SQUARE,
            lambda: copy(None, None),
            lambda: copy(emit.first_lanes(left, SQUARE), emit.first_lanes(left * lines, SQUARE * lines)),
        )


def scatter(emit: Emitter, dtype: str, combine: ReduceOp, lanes: int) -> None:
    """A scatter, whose operands are the source, the index and the output. A vector's lanes share one index.

    The constants are their strides along the scattered axis, then its length in the source and in the output.
    """
    addresses, layout, rows, columns = emit.begin(POINTER, POINTER, WORD, WORD)
    source_step, index_step, output_step, length, cells = (layout.word(6 + slot) for slot in range(5))
    vector = ir.VectorType(stored_type(dtype), lanes)
    starts, row_strides, column_strides = (
        [table.word(first + slot) for slot in range(3)] for table, first in ((addresses, 0), (layout, 0), (layout, 3))
    )
    with emit.loop(rows) as row, emit.loop(length) as along, emit.loop(columns, lanes) as column:
        source, index, output = (
            (start + row.index * down + column.index * across).as_pointer()
            for start, down, across in zip(starts, row_strides, column_strides, strict=True)
        )
        place = index.shifted(along.index * index_step).load(WORD)
        with emit.builder.if_then(((place >= 0) & (place < cells)).raw):
            mask = emit.first_lanes(columns - column.index, lanes) if lanes > 1 else None
            cell, value = (
                output.shifted(place * output_step),
                source.shifted(along.index * source_step).load(vector, mask),
            )
            cell.store(combined(combine, cell.load(vector, mask), value), mask)
