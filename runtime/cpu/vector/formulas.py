"""A formula as a loop over a rectangle: storing its results, or combining them."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from tapegraph.opcodes.primitives.formula import Formula
from tapegraph.opcodes.primitives.nodes import ReduceOp
from tapegraph.runtime.cpu.arguments import SQUARE, Access
from tapegraph.runtime.cpu.vector.emitter import POINTER, WORD, Emitter, Value, bytes_of, stored_type
from tapegraph.runtime.cpu.vector.evaluator import BETWEEN_LANES, BETWEEN_VECTORS, Evaluator
from tapegraph.runtime.cpu.vector.moves import transpose
from tapegraph.runtime.cpu.vector.operations import combined, combined_lanes

STAGE_ROWS, STAGE_COLUMNS = 32, 64


def store(emit: Emitter, formula: Formula, access: tuple[Access, ...], lanes: int) -> None:
    """The body of a ``Grid``. Lanes run along a row."""
    addresses, layout, rows, columns, block, pitch = emit.begin(POINTER, POINTER, WORD, WORD, POINTER, WORD)
    evaluator = Evaluator(emit, formula, [Access.NEXT if a is Access.ACROSS else a for a in access], lanes, layout)
    starts = [addresses.word(slot) for slot in range(len(access))]
    if Access.ACROSS not in access:
        _store_rectangle(evaluator, starts, rows, columns, block, pitch)
        return
    # Operands that lie across are transposed to or from a stage, a piece at a time.
    dtypes = {term.slot: term.dtype for term in formula.terms if term.operation == "load"}
    outputs = range(len(access) - len(formula.results), len(access))
    dtypes.update((slot, formula.terms[result].dtype) for slot, result in zip(outputs, formula.results, strict=True))
    across = {slot: stored_type(dtypes[slot]) for slot, each in enumerate(access) if each is Access.ACROSS}
    stages = {slot: emit.stack(ir.ArrayType(scalar, STAGE_ROWS * STAGE_COLUMNS)) for slot, scalar in across.items()}
    row_strides, column_strides = list(evaluator.cross_strides), evaluator.lane_strides
    for slot, scalar in across.items():
        evaluator.cross_strides[slot] = rows.like(STAGE_COLUMNS * bytes_of(scalar))
    core_size = next((term.dtype.itemsize for term in formula.terms if term.operation == "core"), 0)
    with _pieces(columns, STAGE_COLUMNS) as (left, width), _pieces(rows, STAGE_ROWS) as (top, height):
        corners = [s + top * r + left * c for s, r, c in zip(starts, row_strides, column_strides, strict=True)]
        staged = [
            stages[slot].convert("ptrtoint", WORD) if slot in across else corners[slot] for slot in range(len(access))
        ]

        def ends(slot: int) -> tuple[tuple[Value, Value], tuple[Value, Value]]:
            return (corners[slot].as_pointer(), column_strides[slot]), (stages[slot], evaluator.cross_strides[slot])

        for slot in sorted(across.keys() - outputs):
            transpose(across[slot], *ends(slot)[0], *ends(slot)[1], height, width)
        _store_rectangle(evaluator, staged, height, width, block.shifted(top * pitch + left * core_size), pitch)
        for slot in sorted(across.keys() & outputs):
            transpose(across[slot], *ends(slot)[1], *ends(slot)[0], width, height)


@contextmanager
def _pieces(count: Value, largest: int) -> Iterator[tuple[Value, Value]]:
    """Loops over (start, size). The last two pieces share what is left, so that neither is too thin to transpose."""
    pieces = (count + (largest - 1)) / largest
    with count.emit.loop(pieces, carried=[count.like(0)]) as loop:
        (start,) = loop.carried
        left = count - start
        size = ((left > largest) & (left < largest + SQUARE)).choose(left.like(largest // 2), left.at_most(largest))
        yield start, size
        loop.carried = [start + size]


def _store_rectangle(
    evaluator: Evaluator, starts: list[Value], rows: Value, columns: Value, block: Value, pitch: Value
) -> None:
    with evaluator.emit.loop(rows, carried=starts) as row:
        evaluator.starts, evaluator.core = row.carried, block.shifted(row.index * pitch)
        evaluator.evaluate(BETWEEN_VECTORS)
        with evaluator.emit.loop(columns, evaluator.lanes) as column:
            evaluator.move_to(column.index, columns)
            evaluator.evaluate(BETWEEN_LANES)
            evaluator.store(evaluator.outputs)
        row.carried = evaluator.following_starts()


def combine_across_lanes(
    emit: Emitter, formula: Formula, access: tuple[Access, ...], lanes: int, combine: ReduceOp
) -> None:
    """The source of a reduction whose lanes run along the depth."""
    addresses, layout, columns, run, block = emit.begin(POINTER, POINTER, WORD, WORD, POINTER)
    evaluator = Evaluator(emit, formula, access, lanes, layout)
    dtype = formula.terms[formula.results[0]].dtype
    identity = emit.constant(evaluator.vector_type(dtype), combine.identity(dtype))
    with emit.loop(columns, carried=[addresses.word(slot) for slot in range(len(access))]) as column:
        evaluator.starts = column.carried
        evaluator.evaluate(BETWEEN_VECTORS)
        with emit.loop(run, lanes, [identity]) as depth:
            evaluator.move_to(depth.index, run)
            evaluator.evaluate(BETWEEN_LANES)
            value = emit.first_lanes(evaluator.left, lanes).choose(evaluator.values[formula.results[0]], identity)
            depth.carried = [combined(combine, depth.carried[0], value)]
        total = combined_lanes(combine, depth.carried[0])
        cell = block.shifted(column.index * dtype.itemsize)
        cell.store(combined(combine, cell.load(total.type), total))
        column.carried = evaluator.following_starts()


def combine_within_lanes(
    emit: Emitter, formula: Formula, access: tuple[Access, ...], lanes: int, combine: ReduceOp
) -> None:
    """The source of a reduction in which each lane is one result."""
    addresses, layout, columns, run, block = emit.begin(POINTER, POINTER, WORD, WORD, POINTER)
    evaluator = Evaluator(emit, formula, access, lanes, layout)
    dtype = formula.terms[formula.results[0]].dtype
    identity = emit.constant(evaluator.vector_type(dtype), combine.identity(dtype))
    with emit.loop(columns, lanes) as column:
        evaluator.move_to(column.index, columns)
        with emit.loop(run, carried=[identity, *(addresses.word(slot) for slot in range(len(access)))]) as depth:
            total, *evaluator.starts = depth.carried
            # Columns are walked one vector at a time, which no CPU foresees. The next run will want the same ones.
            for start, stride, each in zip(evaluator.starts, evaluator.cross_strides, access, strict=True):
                if each is Access.NEXT:
                    start.as_pointer().shifted(column.index * dtype.itemsize + run * stride).prefetch()
            evaluator.evaluate(BETWEEN_VECTORS)
            evaluator.evaluate(BETWEEN_LANES)
            total = combined(combine, total, evaluator.values[formula.results[0]])
            depth.carried = [total, *evaluator.following_starts()]
        cells = block.shifted(column.index * dtype.itemsize)
        cells.store(combined(combine, cells.load(identity.type), total))
