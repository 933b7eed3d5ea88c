"""The kernel of every matrix product and direct convolution.

A task computes one block of the result. It lists the offsets of the block's rows and the runs of the depth, so that the
micro-kernel needs to know nothing of layouts. With padding, each row also gets a mask of the runs inside the image.
"""

from tapegraph.runtime.cpu.arguments import (
    BLOCK_BYTES,
    MAX_BLOCK_ROWS,
    MAX_RUNS,
    Blocks,
    Depth,
    Grid,
    Padding,
    ProductArguments,
    Run,
    Tiling,
)
from tapegraph.runtime.cpu.loops.grids import ADDRESSES_BYTES, apply_grid, locate, place_block, share
from tapegraph.runtime.cpu.loops.native import call, divide, inline, read, stack, words, write

ROWS_BYTES = 4 * 8 * MAX_BLOCK_ROWS
DEPTH_BYTES, RUN_BYTES = 8 * len(Depth._fields), 8 * len(Run._fields)
RUN_WORDS, RUN_PLACE = len(Run._fields), Run._fields.index("image_row")
KNOWN_PLACES, FAR = 32, 1 << 62
KNOWN_BYTES = 16 * KNOWN_PLACES
RUNS_BYTES = DEPTH_BYTES + MAX_RUNS * RUN_BYTES


@inline
def multiply_panel(
    address: int,
    left: int,
    rows: int,
    height: int,
    right: int,
    width: int,
    depth: int,
    block: int,
    pitch: int,
    adds: int,
    ahead: int,
    operands: int,
) -> None:
    """One tile's width of a product, as ``vector.tiles.multiply`` describes it, for any number of rows."""
    tiling = read(Tiling, address)
    tiles, spare_rows = divide(height, tiling.rows)
    narrow = width < tiling.columns
    rest = tiling.column_stride, operands
    if tiles:
        routine = tiling.last_columns if narrow else tiling.whole
        call(routine, (left, rows, tiles, right, width, depth, block, pitch, adds, ahead, *rest))
    if spare_rows:
        routine, top = tiling.corner if narrow else tiling.last_rows, height - spare_rows
        call(routine, (left, rows + 8 * top, 1, right, width, depth, block + top * pitch, pitch, adds, right, *rest))


@inline
def one_run(depth: int, left_step: int, right_step: int, length: int) -> None:
    write(depth, Depth(left_step, right_step, 1, 0))
    write(depth + DEPTH_BYTES, Run(0, 0, 0, 0, length))


@inline
def _list_rows(axes: int, top: int, height: int, origins: int, rows: int) -> None:
    """Fill four lists: each row's offset, room for its mask, and its row and column in the image."""
    row, table, steps, place = 0, words(rows), words(axes + 16), stack(32)
    while row < height:
        run = min(height - row, locate(axes, top + row, 4, origins, place))
        offset, y, x = words(place)[0] - words(origins)[0], words(place)[2], words(place)[3]
        for index in range(row, row + run):
            table[index], table[index + 2 * MAX_BLOCK_ROWS], table[index + 3 * MAX_BLOCK_ROWS] = offset, y, x
            offset, y, x = offset + steps[0], y + steps[2], x + steps[3]
        row += run


@inline
def _list_runs(axes: int, start: int, stop: int, padding: int, depth: int) -> int:
    """List the runs of the depth from ``start`` on. Returns where it stopped: early, if there is no room for more."""
    runs, size, origins = 0, words(axes)[1], stack(32)
    write(origins, (0, 0, 0, 0))
    while start < stop and runs < MAX_RUNS:
        run = depth + DEPTH_BYTES + runs * RUN_BYTES
        length = locate(axes, start, 4, origins, run)
        if padding:
            edges, position = read(Padding, padding), size - length
            length = edges.end - position if edges.first <= position < edges.end else 1
        words(run)[4] = min(stop - start, length)
        start, runs = start + words(run)[4], runs + 1
    write(depth, Depth(words(axes)[2], words(axes)[3], runs, read(Padding, padding).zeros if padding else 0))
    return start


@inline
def _mask_rows(padding: int, depth: int, height: int, rows: int) -> None:
    """Give each row a bit for every run that lies inside the image."""
    runs, table, known = read(Depth, depth).runs, words(rows), words(stack(KNOWN_BYTES))
    for row in range(height):
        table[row + MAX_BLOCK_ROWS] = -1
    for axis in range(2):
        size, places = words(padding)[axis], words(depth + DEPTH_BYTES + 8 * (RUN_PLACE + axis))
        lowest, highest = FAR, -FAR
        for run in range(runs):
            lowest, highest = min(lowest, places[run * RUN_WORDS]), max(highest, places[run * RUN_WORDS])
        # Few places lie near an edge, and they come again and again, so their masks are remembered.
        for slot in range(KNOWN_PLACES):
            known[2 * slot] = FAR
        for row in range(height):
            place = table[row + (2 + axis) * MAX_BLOCK_ROWS]
            if place + lowest < 0 or place + highest >= size:
                slot = place & (KNOWN_PLACES - 1)
                if known[2 * slot] != place:
                    mask = 0
                    for run in range(runs):
                        cell = place + places[run * RUN_WORDS]
                        mask |= ((cell >= 0) & (cell < size)) << run
                    known[2 * slot], known[2 * slot + 1] = place, mask
                table[row + MAX_BLOCK_ROWS] &= known[2 * slot + 1]


@inline
def _list_operands(address: int, column: int, operands: int) -> None:
    grid = read(Grid, address)
    words(operands)[0] = grid.layout
    for index in range(grid.operands):
        words(operands)[1 + index] = words(grid.addresses)[index] + column * words(grid.layout)[grid.operands + index]


def product_block(address: int, task: int, thread: int) -> None:
    arguments = read(ProductArguments, address)
    blocks, tiling = read(Blocks, arguments.blocks), read(Tiling, arguments.tiling)
    rectangle, top, height, left, width = place_block(arguments.blocks, task)
    part, batch = divide(rectangle, arguments.batches)
    start, stop = share(arguments.depth, part, arguments.parts)
    block, pitch = stack(BLOCK_BYTES), blocks.block_columns * tiling.itemsize
    if arguments.results:
        pitch = arguments.results_pitch
        block = arguments.results + (rectangle * blocks.rows + top) * pitch + left * tiling.itemsize
    origins, operands, rows, depth = stack(32), stack(ADDRESSES_BYTES), stack(ROWS_BYTES), stack(RUNS_BYTES)
    locate(arguments.batch_axes, batch, 4, arguments.origins, origins)
    _list_rows(arguments.row_axes, top, height, origins, rows)
    first_panel, adds = divide(left, tiling.columns)[0], 0
    while start < stop:
        start = _list_runs(
            arguments.depth_axes, start, min(stop, start + arguments.block_depth), arguments.padding, depth
        )
        if arguments.padding:
            _mask_rows(arguments.padding, depth, height, rows)
        panel, column = first_panel, 0
        while column < width:
            a = words(origins)[0] + panel * arguments.left_panel_stride
            b = words(origins)[1] + panel * arguments.right_panel_stride
            # The next piece of the right operand arrives while this one is used.
            ahead = b + read(Run, depth + DEPTH_BYTES).right + arguments.block_depth * read(Depth, depth).right_step
            if start == stop:
                ahead = b + arguments.right_panel_stride
            cells = block + column * tiling.itemsize
            if arguments.tiles_apply_epilogue:
                _list_operands(arguments.epilogue, left + column, operands)
                cells, pitch = rectangle * blocks.rows + top, 1
            multiply_panel(
                arguments.tiling, a, rows, height, b, width - column, depth, cells, pitch, adds, ahead, operands
            )
            panel, column = panel + 1, column + tiling.columns
        adds = 1
    if not (arguments.results or arguments.tiles_apply_epilogue):
        apply_grid(arguments.epilogue, rectangle * blocks.rows + top, height, left, width, block, pitch)
