"""Winograd kernels. A task takes its tiles through every stage while they are in its cache.

The transforms mix all cells of a tile, so an output whose own window is all zeros would get the rounding errors of its
neighbours, which a ReLU's gradient or a square root magnifies. Such "blank" outputs are found, and set to zero.
"""

from tapegraph.runtime.cpu.arguments import (
    MAX_BLOCK_ROWS,
    Blocks,
    Planes,
    TiledImage,
    TileGrid,
    Tiling,
    WinogradArguments,
    WinogradWeightArguments,
)
from tapegraph.runtime.cpu.loops.grids import apply_grid, place_block, share
from tapegraph.runtime.cpu.loops.native import call, divide, inline, read, stack, words
from tapegraph.runtime.cpu.loops.products import RUNS_BYTES, multiply_panel, one_run

CELLS_BYTES, ROWS_BYTES = 8 * 36, 8 * MAX_BLOCK_ROWS
# Tiles side by side are untransformed together, so that the epilogue gets longer rows.
STAGED_TILES, STAGE_PITCH = 4, 256
STAGE_ROW_BYTES = 4 * STAGED_TILES * STAGE_PITCH
STAGE_BYTES = 4 * STAGE_ROW_BYTES
# The bits of two float32 in a word, without their signs.
MAGNITUDES = 0x7FFFFFFF7FFFFFFF
# A mask has a byte for each row of a tile, and a bit for each cell. These are the cells of the first window.
WINDOW = 0x070707


@inline
def _place_tile(address: int, tile: int) -> tuple[int, int, int, int]:
    """A tile's image, its first output's row and column, and how many tiles remain in its row."""
    grid = read(TileGrid, address)
    rest, across = divide(tile, grid.across)
    rest, column_phase = divide(rest, grid.column_dilation)
    rest, down = divide(rest, grid.down)
    image, row_phase = divide(rest, grid.row_dilation)
    top, left = down * grid.step * grid.row_dilation, across * grid.step * grid.column_dilation
    return image, top + row_phase, left + column_phase, grid.across - across


@inline
def _list_multiples(table: int, count: int, start: int, step: int) -> None:
    for index in range(count):
        words(table)[index] = start + index * step


@inline
def _is_zero(pixel: int, channels: int) -> bool:
    """Whether all its channels, of which there are at least eight, are zero. Mostly the first few decide."""
    start = 0
    while start < channels:
        eight = words(pixel + 4 * min(start, channels - 8))
        if (eight[0] | eight[1] | eight[2] | eight[3]) & MAGNITUDES:
            return False
        start += 8
    return True


@inline
def _blank_outputs(cells: int, corner: int, side: int, channels: int) -> int:
    """A mask of the tile's outputs whose windows are all zeros."""
    # Every window holds one of the four cells in the middle.
    middle, is_suspect = (side >> 1) - 1, False
    for cell in range(4):
        is_suspect |= _is_zero(corner + words(cells)[(middle + (cell >> 1)) * side + middle + (cell & 1)], channels)
    nonzero, blank = 0, 0
    if is_suspect:
        for i in range(side):
            for j in range(side):
                nonzero |= (not _is_zero(corner + words(cells)[i * side + j], channels)) << (8 * i + j)
        for i in range(side - 2):
            for j in range(side - 2):
                blank |= (nonzero & (WINDOW << (8 * i + j)) == 0) << (8 * i + j)
    # A tile of nothing but zeros needs no help, and keeps the NaN that a NaN among the weights gives it.
    return blank if nonzero else 0


@inline
def _clear_outputs(target: int, blank: int, step: int, filters: int) -> None:
    for i in range(step):
        for j in range(step):
            if blank >> (8 * i + j) & 1:
                for pair in range(filters + 1 >> 1):
                    words(target + i * STAGE_ROW_BYTES + j * STAGE_PITCH)[pair] = 0


@inline
def _transform_tiles(
    source: int,
    tile_grid: int,
    first: int,
    count: int,
    channel: int,
    channels: int,
    scratch: int,
    target: int,
    side: int,
    blanks: int,
) -> None:
    """Transform tiles into the planes, and list each one's blank outputs at ``blanks``, unless that is 0.

    A row of zeros at the start of the scratch memory stands in for cells outside the image.
    """
    image, grid, planes = read(TiledImage, source), read(TileGrid, tile_grid), read(Planes, target)
    cells = stack(CELLS_BYTES)
    for cell in range(channels + 1 >> 1):
        words(scratch)[cell] = 0
    listed_inside, ahead = False, grid.step * grid.column_dilation * image.column_stride
    for tile in range(count):
        number, top, left, _ = _place_tile(tile_grid, first + tile)
        top, left = top - image.rows_before, left - image.columns_before
        number, slice_ = divide(number, image.slices)
        corner = image.address + number * image.image_stride + slice_ * image.slice_stride
        corner += top * image.row_stride + left * image.column_stride + 4 * channel
        bottom, right = top + (image.side - 1) * grid.row_dilation, left + (image.side - 1) * grid.column_dilation
        inside = top >= 0 and left >= 0 and bottom < image.height and right < image.width
        if not (inside and listed_inside):
            for i in range(image.side):
                for j in range(image.side):
                    row, column = i * grid.row_dilation, j * grid.column_dilation
                    present = (top + row >= 0) & (top + row < image.height)
                    present &= (left + column >= 0) & (left + column < image.width)
                    distance = row * image.row_stride + column * image.column_stride
                    words(cells)[i * image.side + j] = distance if present else scratch - corner
        listed_inside = inside
        start = scratch + planes.offset + tile * planes.pitch
        call(image.transform, (cells, corner, channels, start, side * planes.plane_stride, planes.plane_stride, ahead))
        if blanks:
            words(blanks)[tile] = _blank_outputs(cells, corner, side, channels)


@inline
def _finish_tiles(address: int, cells: int, blanks: int, first: int, count: int, filter_: int, filters: int) -> None:
    arguments = read(WinogradArguments, address)
    grid, pitch, stage = read(TileGrid, arguments.grid), read(Planes, arguments.products).pitch, stack(STAGE_BYTES)
    done = 0
    while done < count:
        image, top, left, remaining = _place_tile(arguments.grid, first + done)
        run = min(remaining, count - done, STAGED_TILES)
        for tile in range(run):
            target = stage + tile * grid.step * STAGE_PITCH
            call(
                arguments.untransform,
                (cells, (done + tile) * pitch, filters, target, STAGE_ROW_BYTES, STAGE_PITCH, pitch),
            )
            if words(blanks)[done + tile]:
                _clear_outputs(target, words(blanks)[done + tile], grid.step, filters)
        outputs = min(
            run * grid.step, divide(arguments.width - left + grid.column_dilation - 1, grid.column_dilation)[0]
        )
        for line in range(grid.step):
            row = top + line * grid.row_dilation
            if row < arguments.height:
                position = (image * arguments.height + row) * arguments.width + left
                apply_grid(
                    arguments.epilogue, position, outputs, filter_, filters, stage + line * STAGE_ROW_BYTES, STAGE_PITCH
                )
        done += run


def convolve_block(address: int, task: int, thread: int) -> None:
    arguments = read(WinogradArguments, address)
    inputs, products = read(Planes, arguments.inputs), read(Planes, arguments.products)
    panel_width, side = read(Tiling, arguments.tiling).columns, read(TiledImage, arguments.image).side
    _, first, count, left, width = place_block(arguments.blocks, task)
    scratch = arguments.scratch + thread * arguments.scratch_stride
    rows, cells, depth, blanks = stack(ROWS_BYTES), stack(CELLS_BYTES), stack(RUNS_BYTES), stack(ROWS_BYTES)
    _transform_tiles(
        arguments.image, arguments.grid, first, count, 0, arguments.channels, scratch, arguments.inputs, side, blanks
    )
    _list_multiples(rows, count, 0, inputs.pitch)
    _list_multiples(cells, side * side, scratch + products.offset, products.plane_stride)
    one_run(depth, 4, 4 * panel_width, arguments.channels)
    filters = arguments.filters + divide(left, panel_width)[0] * side * side * arguments.filter_plane_stride
    column = 0
    while column < width:
        used = min(panel_width, width - column)
        for plane in range(side * side):
            a, block = scratch + inputs.offset + plane * inputs.plane_stride, words(cells)[plane]
            following = filters + arguments.filter_plane_stride
            multiply_panel(
                arguments.tiling, a, rows, count, filters, used, depth, block, products.pitch, 0, following, 0
            )
            filters = following
        _finish_tiles(address, cells, blanks, first, count, left + column, used)
        column += panel_width


def weight_block(address: int, task: int, thread: int) -> None:
    """The forward pass transposed: transformed inputs times transformed gradients, summed over tiles."""
    arguments = read(WinogradWeightArguments, address)
    inputs, gradients = read(Planes, arguments.inputs), read(Planes, arguments.gradients)
    products, side = read(Planes, arguments.products), read(TiledImage, arguments.image).side
    tiling = read(Tiling, arguments.tiling)
    part, top, height, left, width = place_block(arguments.blocks, task)
    start, stop = share(arguments.tiles, part, arguments.parts)
    scratch = arguments.scratch + thread * arguments.scratch_stride
    rows, cells, depth = stack(ROWS_BYTES), stack(CELLS_BYTES), stack(RUNS_BYTES)
    # Whole tiles of rows. Those beyond the block's channels multiply scratch memory, and are never read.
    tall = divide(height + tiling.rows - 1, tiling.rows)[0] * tiling.rows
    _list_multiples(rows, tall, 0, 4)
    _list_multiples(cells, side * side, scratch + products.offset, products.plane_stride)
    first = start
    while first < stop:
        count, adds = min(arguments.block_tiles, stop - first), first > start
        _transform_tiles(arguments.image, arguments.grid, first, count, top, height, scratch, arguments.inputs, side, 0)
        _transform_tiles(
            arguments.gradient, arguments.grid, first, count, left, width, scratch, arguments.gradients, side, 0
        )
        one_run(depth, inputs.pitch, gradients.pitch, count)
        for plane in range(side * side):
            a, column = scratch + inputs.offset + plane * inputs.plane_stride, 0
            while column < width:
                b = scratch + gradients.offset + plane * gradients.plane_stride + 4 * column
                block, ahead, used = words(cells)[plane] + 4 * column, b + gradients.plane_stride, width - column
                multiply_panel(arguments.tiling, a, rows, tall, b, used, depth, block, products.pitch, adds, ahead, 0)
                column += tiling.columns
        first += count
    pitch, channels = arguments.results_pitch, read(Blocks, arguments.blocks).rows
    for row in range(height):
        target = arguments.results + (part * channels + top + row) * 9 * pitch + 4 * left
        call(arguments.untransform, (cells, row * products.pitch, width, target, 3 * pitch, pitch, 0))
