"""The micro-kernels of every product: a tile of sums that stays in registers.

Each step along the depth loads a row of the right operand as vectors, and multiplies it by one broadcast element of the
left for each of the tile's rows. With too few columns to fill a vector, the lanes run along the depth instead.
"""

from collections.abc import Callable
from functools import reduce
from operator import and_, or_
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from tapegraph.opcodes.dtypes import sum_dtype
from tapegraph.opcodes.primitives.formula import Formula
from tapegraph.opcodes.primitives.nodes import ReduceOp
from tapegraph.runtime.cpu.arguments import MAX_BLOCK_ROWS, Depth, Lanes, Run, Tile
from tapegraph.runtime.cpu.machine import CACHE_LINE
from tapegraph.runtime.cpu.vector.emitter import BFLOAT, POINTER, WORD, Emitter, Type, Value, bytes_of, stored_type
from tapegraph.runtime.cpu.vector.operations import combined_lanes, fixed_value, operate


class _Run(NamedTuple):
    left_rows: list[Value]
    left_offset: Value
    right: Value
    length: Value


class _Masks:
    def __init__(self, table: Value, count: int) -> None:
        self._table, self._count = table, count
        self.all, self.any = reduce(and_, self.rows), reduce(or_, self.rows)

    @property
    def rows(self) -> list[Value]:
        """Each row's mask, loaded anew, as there are no registers to keep them in."""
        return [self._table.word(row) for row in range(self._count)]


def multiply(emit: Emitter, tile: Tile) -> None:
    """``block[m, n] (+)= sum over k of left[rows[m] + k] * right[k, n]``, for ``tiles`` tiles down the rows.

    ``depth`` is a ``Depth``, and ``columns`` counts those in use. A packed panel is prefetched from ``ahead``.
    A tile with an epilogue stores no block: ``block`` is then the number of its first row among the ``operands``.
    """
    left, rows, tiles, right, columns, depth, block, pitch, adds, ahead, column_stride, operands = emit.begin(
        POINTER, POINTER, WORD, POINTER, WORD, POINTER, POINTER, WORD, WORD, POINTER, WORD, POINTER
    )
    vector = ir.VectorType(stored_type(tile.dtype), tile.lanes)
    header = _fields(Depth, depth)
    mask = emit.first_lanes(columns - (tile.vectors - 1) * tile.lanes, tile.lanes) if tile.ragged else None
    if tile.along is Lanes.DEPTH:
        add_run = _dot_products(tile, vector, column_stride)
    else:
        add_run = _outer_products(tile, vector, header, mask, tiles, column_stride)
    with emit.loop(tiles, carried=[ahead]) as down:
        top = down.index * tile.rows
        starts = [left.shifted(rows.word(top + row)) for row in range(tile.rows)]
        zeros = [emit.constant(ir.VectorType(stored_type(sum_dtype(np.dtype(tile.dtype))), tile.lanes), 0)] * (
            tile.rows * tile.vectors
        )
        masks = _Masks(rows.shifted((top + MAX_BLOCK_ROWS) * 8), tile.rows) if tile.padded else None
        with emit.loop(header.runs, carried=[*down.carried, *zeros]) as run:
            entry = _fields(Run, depth.shifted(run.index * (8 * len(Run._fields)) + 8 * len(Depth._fields)))
            whole = _Run(starts, entry.left, right.shifted(entry.right), entry.length)
            if masks:
                run.carried = _add_inside(add_run, whole, run.carried, masks, run.index, header.zeros)
            else:
                run.carried = add_run(whole, run.carried)
        down.carried, sums = run.carried[:1], run.carried[1:]
        if tile.epilogue is not None:
            _apply_epilogue(tile, tile.epilogue, sums, operands, block.convert("ptrtoint", WORD) + top, mask)
        else:
            _store_sums(tile, sums, [block.shifted((top + row) * pitch) for row in range(tile.rows)], adds)


def _store_sums(tile: Tile, sums: list[Value], lines: list[Value], adds: Value) -> None:
    if tile.along is Lanes.DEPTH:
        sums = [combined_lanes(ReduceOp.SUM, total) for total in sums]
    cells = [line.shifted(i * _bytes(sums[0].type)) for line in lines for i in range(tile.vectors)]

    def store(added: bool) -> list[Value]:
        for cell, total in zip(cells, sums, strict=True):
            cell.store(total + cell.load(total.type) if added else total)
        return []

    adds.emit.either(adds.equals(0), lambda: store(False), lambda: store(True))


def _apply_epilogue(
    tile: Tile, formula: Formula, sums: list[Value], operands: Value, top: Value, mask: Value | None
) -> None:
    """``operands`` holds the address of a ``Grid``'s layout, and then each operand's. The outputs are the last."""
    vector, layout = sums[0].type, operands.word(0).as_pointer()
    inputs = sum(term.operation == "load" for term in formula.terms)
    count = inputs + len(formula.results)
    fixed = {
        index: fixed_value(term, layout.shifted(16 * count), tile.lanes)
        for index, term in enumerate(formula.terms)
        if term.operation in ("constant", "literal")
    }
    origins = [(operands.word(1 + slot), layout.word(slot)) for slot in range(count)]
    for row in range(tile.rows):
        starts = [(origin + (top + row) * stride).as_pointer() for origin, stride in origins]
        for column in range(tile.vectors):
            values, used = dict(fixed), mask if column == tile.vectors - 1 else None
            for index, term in enumerate(formula.terms):
                if term.arguments:
                    values[index] = operate(term, [values[each] for each in term.arguments], None)
                elif term.operation == "load":
                    values[index] = starts[term.slot].shifted(column * _bytes(vector)).load(vector, used)
                elif term.operation == "core":
                    values[index] = sums[row * tile.vectors + column]
            for start, result in zip(starts[inputs:], formula.results, strict=True):
                start.shifted(column * _bytes(values[result].type)).store(values[result], used)


# (run, [prefetch address, *accumulators]) -> the updated list.
_AddRun = Callable[[_Run, list[Value]], list[Value]]


def _fields(layout: Any, address: Value) -> Any:
    return layout(*(address.word(index) for index in range(len(layout._fields))))


def _add_inside(
    add_run: _AddRun, run: _Run, carried: list[Value], masks: _Masks, index: Value, zeros: Value
) -> list[Value]:
    """A row for which the run lies outside the image reads zeros. If that is every row, nothing at all is read."""
    emit = index.emit

    def inside(mask: Value) -> Value:
        return ((mask >> index) & 1).differs(0)

    def add_some_rows() -> list[Value]:
        outside = (zeros - run.left_offset).as_pointer()
        rows = [inside(mask).choose(start, outside) for mask, start in zip(masks.rows, run.left_rows, strict=True)]
        return add_run(run._replace(left_rows=rows), carried)

    def at_an_edge() -> list[Value]:
        return emit.either(inside(masks.any), add_some_rows, lambda: carried)

    return emit.either(inside(masks.all), lambda: add_run(run, carried), at_an_edge)


def _outer_products(
    tile: Tile, vector: Type, header: Any, mask: Value | None, tiles: Value, column_stride: Value
) -> _AddRun:
    emit, last, left_step, right_step = tiles.emit, tile.vectors - 1, header.left_step, header.right_step
    ahead_step = (tiles.like(tile.vectors * _bytes(vector)) / tiles).at_most(tile.prefetches * CACHE_LINE)

    def load_row(start: Value) -> list[Value]:
        return [start.shifted(i * _bytes(vector)).load(vector, mask if i == last else None) for i in range(last + 1)]

    def left_factors(start: Value) -> list[Value]:
        if tile.along is Lanes.BOTH_COLUMNS:
            return load_row(start)
        return [start.load(vector.element).splat(tile.lanes)] * tile.vectors

    def add_groups(rows: list[Value], offset: Value, right: Value, sums: list[Value]) -> list[Value]:
        """The right operand has a row for each member of a group."""
        sums, size = list(sums), _bytes(vector)
        for column in range(tile.vectors):
            used = mask if column == last else None
            starts = (right.shifted(column_stride * member + column * size) for member in range(tile.group))
            weights = [start.load(vector, used) for start in starts]
            for cell, row in zip(range(column, len(sums), tile.vectors), rows, strict=True):
                left = row.shifted(offset + column * size).load(vector, used)
                for member, weight in enumerate(weights):
                    spread = left.shuffle(left, [lane - lane % tile.group + member for lane in range(tile.lanes)])
                    sums[cell] = _add_product(sums[cell], spread, weight)
        return sums

    def add_step(rows: list[Value], offset: Value, right: Value, sums: list[Value]) -> list[Value]:
        if tile.group > 1:
            return add_groups(rows, offset, right, sums)
        right_row = load_row(right)
        pairs = (pair for row in rows for pair in zip(left_factors(row.shifted(offset)), right_row, strict=True))
        return [_add_product(total, a, b) for (a, b), total in zip(pairs, sums, strict=True)]

    def add_run(run: _Run, carried: list[Value]) -> list[Value]:
        if tile.single_steps:
            return [carried[0], *add_step(run.left_rows, run.left_offset, run.right, carried[1:])]
        with emit.loop(run.length, carried=[run.left_offset, run.right, *carried]) as k:
            offset, right, ahead, *sums = k.carried
            for line in range(tile.prefetches):
                ahead.shifted(line * CACHE_LINE).prefetch()
            if tile.transposed:  # Prefetch for the tiles further down.
                run.left_rows[0].shifted(offset).shifted(2 * CACHE_LINE).prefetch()
            sums = add_step(run.left_rows, offset, right, sums)
            k.carried = [
                _optimization_barrier(offset + left_step),
                right.shifted(right_step),
                ahead.shifted(ahead_step),
                *sums,
            ]
        return k.carried[2:]

    return add_run


def _dot_products(tile: Tile, vector: Type, column_stride: Value) -> _AddRun:
    emit = column_stride.emit

    def add_run(run: _Run, carried: list[Value]) -> list[Value]:
        with emit.loop(run.length, tile.lanes, carried[1:]) as k:
            mask, offset = (
                emit.first_lanes(run.length - k.index, tile.lanes),
                _optimization_barrier(k.index * bytes_of(vector.element)),
            )
            rights = [run.right.shifted(column_stride * i + offset).load(vector, mask) for i in range(tile.vectors)]
            lefts = (row.shifted(run.left_offset + offset).load(vector, mask) for row in run.left_rows)
            pairs = ((a, b) for a in lefts for b in rights)
            k.carried = [_add_product(total, a, b) for (a, b), total in zip(pairs, k.carried, strict=True)]
        return [carried[0], *k.carried]

    return add_run


def _add_product(total: Value, a: Value, b: Value) -> Value:
    """Operands that are not floats are pairs of bfloat16."""
    if a.is_float:
        return a.multiply_add(b, total)
    lanes = a.type.count
    halves = (Value(a.emit, a.emit.builder.bitcast(each.raw, ir.VectorType(BFLOAT, 2 * lanes))) for each in (a, b))
    return a.emit.call(f"llvm.x86.avx512bf16.dpbf16ps.{32 * lanes}", total.type, total, *halves)


def _bytes(vector: Type) -> int:
    return int(vector.count) * bytes_of(vector.element)


def _optimization_barrier(word: Value) -> Value:
    """Hides a sum from LLVM, which would otherwise step each row's address on its own and run out of registers."""
    return Value(word.emit, word.emit.builder.asm(ir.FunctionType(WORD, [WORD]), "", "=r,0", [word.raw], False))
