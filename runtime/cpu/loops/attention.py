"""The kernels of attention. The scores of one block of queries go through every stage in a thread's scratch memory."""

from tapegraph.runtime.cpu.arguments import (
    MAX_BLOCK_ROWS,
    AttentionArguments,
    AttentionGradientArguments,
    Factors,
    Grid,
    Scores,
    Tiling,
)
from tapegraph.runtime.cpu.loops.grids import ADDRESSES_BYTES, apply_grid, locate
from tapegraph.runtime.cpu.loops.native import call, divide, inline, read, stack, words
from tapegraph.runtime.cpu.loops.products import RUNS_BYTES, multiply_panel, one_run

ROWS_BYTES = 8 * MAX_BLOCK_ROWS


def multiply(address: int, batch: int, scratch: int, top: int, height: int, width: int, depth: int, adds: int) -> None:
    """One of the products, for the block of queries from ``top`` on. It is reached by its address."""
    factors = read(Factors, address)
    tiling, places, rows, run = read(Tiling, factors.tiling), stack(16), stack(ROWS_BYTES), stack(RUNS_BYTES)
    locate(factors.batch_axes, batch, 2, factors.origins, places)
    left = words(places)[0] + top * factors.left_query_stride + scratch * factors.left_in_scratch
    right = words(places)[1] + top * factors.right_query_stride
    for row in range(min(height, factors.block_rows)):
        words(rows)[row] = row * factors.left_row_stride
    depth = (depth + factors.in_pairs) >> factors.in_pairs
    for start in range(0, depth, factors.block_depth):
        one_run(run, factors.left_step, factors.right_step, min(factors.block_depth, depth - start))
        for first in range(0, height, factors.block_rows):
            a, b = (
                left + start * factors.left_step + first * factors.left_row_stride,
                right + start * factors.right_step,
            )
            count, block = min(factors.block_rows, height - first), scratch + factors.result + first * factors.pitch
            for column in range(0, width, tiling.columns):
                cells, ahead = block + column * tiling.itemsize, b + factors.panel_stride
                multiply_panel(
                    factors.tiling, a, rows, count, b, width - column, run, cells, factors.pitch, adds | start, ahead, 0
                )
                b = ahead


@inline
def _product(address: int, batch: int, scratch: int, top: int, height: int, width: int, depth: int, adds: int) -> None:
    call(read(Factors, address).multiply, (address, batch, scratch, top, height, width, depth, adds))


@inline
def _visible_keys(address: int, batch: int, top: int, height: int) -> tuple[int, int]:
    """How many keys the block needs, and how many columns of whole tiles cover those."""
    scores = read(Scores, address)
    if not scores.reach:
        return scores.keys, scores.keys
    place, reach = stack(8), 1
    for row in range(height):
        locate(scores.reach_axes, batch * scores.queries + top + row, 1, scores.reach, place)
        reach = max(reach, words(words(place)[0])[0])
    keys = min(scores.keys, divide(reach + scores.key_multiple - 1, scores.key_multiple)[0] * scores.key_multiple)
    return keys, min(
        scores.keys, divide(keys + scores.column_multiple - 1, scores.column_multiple)[0] * scores.column_multiple
    )


@inline
def _clear(address: int, nbytes: int) -> None:
    for cell in range(nbytes >> 3):
        words(address)[cell] = 0


@inline
def _apply_to_scores(address: int, batch: int, scratch: int, top: int, height: int, keys: int) -> None:
    scores = read(Scores, address)
    grid, addresses = read(Grid, scores.grid), stack(ADDRESSES_BYTES)
    if (height | keys) & 1:
        _clear(scratch + scores.rounded, scores.rounded_bytes)
    locate(grid.row_axes, batch * scores.queries + top, grid.operands, grid.addresses, addresses)
    for operand in range(grid.operands):
        if scores.in_scratch >> operand & 1:
            words(addresses)[operand] += scratch - top * words(grid.layout)[operand]
    call(grid.body, (addresses, grid.layout, height, keys))


@inline
def _finish(grid: int, factors: int, scratch: int, top: int, height: int, width: int) -> None:
    product = read(Factors, factors)
    apply_grid(grid, top, height, 0, width, scratch + product.result, product.pitch)


def attend(address: int, task: int, thread: int) -> None:
    """A task is one block of queries."""
    arguments = read(AttentionArguments, address)
    scores = read(Scores, arguments.scores)
    batch, block = divide(task, scores.blocks)
    scratch, top = scores.scratch + thread * scores.scratch_stride, block * scores.block_queries
    height, width = min(scores.block_queries, scores.queries - top), arguments.value_features
    keys, columns = _visible_keys(arguments.scores, batch, top, height)
    _product(arguments.products, batch, scratch, top, height, columns, arguments.key_features, 0)
    _apply_to_scores(arguments.scores, batch, scratch, top, height, keys)
    _product(arguments.mixture, batch, scratch, top, height, width, keys, 0)
    _finish(arguments.output, arguments.mixture, scratch, batch * scores.queries + top, height, width)


@inline
def _pair_queries(address: int, scratch: int, height: int, keys: int) -> None:
    grid, addresses = read(Grid, address), stack(ADDRESSES_BYTES)
    for operand in range(grid.operands):
        words(addresses)[operand] = scratch + words(grid.addresses)[operand]
    call(grid.body, (addresses, grid.layout, height + 1 >> 1, keys, 0, 0))


def attend_backward(address: int, task: int, thread: int) -> None:
    """A task is every ``parts``-th block of one head's queries. It has sums of its own for the keys and the values."""
    arguments = read(AttentionGradientArguments, address)
    scores = read(Scores, arguments.scores)
    part, batch = divide(task, arguments.batches)
    scratch = scores.scratch + thread * scores.scratch_stride
    key_width, value_width = arguments.key_features, arguments.value_features
    for sums in (read(Factors, arguments.key_sums), read(Factors, arguments.value_sums)):
        _clear(scratch + sums.result, scores.keys * sums.pitch)
    for block in range(part, scores.blocks, arguments.parts):
        top = block * scores.block_queries
        height = min(scores.block_queries, scores.queries - top)
        keys, columns = _visible_keys(arguments.scores, batch, top, height)
        _product(arguments.products, batch, scratch, top, height, columns, key_width, 0)
        _product(arguments.dweights, batch, scratch, top, height, columns, value_width, 0)
        _apply_to_scores(arguments.scores, batch, scratch, top, height, keys)
        if arguments.pairing:
            _pair_queries(arguments.pairing, scratch, height, keys)
        _product(arguments.value_sums, batch, scratch, top, keys, value_width, height, 1)
        _product(arguments.key_sums, batch, scratch, top, keys, key_width, height, 1)
        _product(arguments.query_sums, batch, scratch, top, height, key_width, keys, 0)
        _finish(arguments.dquery, arguments.query_sums, scratch, batch * scores.queries + top, height, key_width)
    _finish(arguments.dkey, arguments.key_sums, scratch, task * scores.keys, scores.keys, key_width)
    _finish(arguments.dvalue, arguments.value_sums, scratch, task * scores.keys, scores.keys, value_width)
