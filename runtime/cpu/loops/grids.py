"""Finds the addresses of strided operands, and holds the kernel of a map, which does little else."""

from tapegraph.runtime.cpu.arguments import MAX_OPERANDS, Blocks, Grid, MapArguments
from tapegraph.runtime.cpu.loops.native import call, divide, inline, read, stack, words

ADDRESSES_BYTES = 8 * MAX_OPERANDS


@inline
def locate(axes: int, index: int, operands: int, origins: int, addresses: int) -> int:
    """Set each operand's address at a flat index. Returns how far the innermost axis goes on from there."""
    table, source, target = words(axes), words(origins), words(addresses)
    index, position = divide(index, table[1])
    run: int = table[1] - position
    for operand in range(operands):
        target[operand] = source[operand] + position * table[2 + operand]
    for axis in range(1, table[0]):
        entry = 1 + axis * (operands + 1)
        index, position = divide(index, table[entry])
        for operand in range(operands):
            target[operand] += position * table[entry + 1 + operand]
    return run


@inline
def place_block(address: int, task: int) -> tuple[int, int, int, int, int]:
    """The rectangle that a task belongs to, then its block's top, height, left and width."""
    blocks = read(Blocks, address)
    if blocks.by_columns:
        rest, down = divide(task, blocks.row_blocks)
        rectangle, across = divide(rest, blocks.column_blocks)
    else:
        rest, across = divide(task, blocks.column_blocks)
        rectangle, down = divide(rest, blocks.row_blocks)
    top, left = down * blocks.block_rows, across * blocks.block_columns
    return (
        rectangle,
        top,
        min(blocks.block_rows, blocks.rows - top),
        left,
        min(blocks.block_columns, blocks.columns - left),
    )


@inline
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """The start and end of one of several near-equal pieces of ``range(count)``."""
    return divide(count * part, parts)[0], divide(count * (part + 1), parts)[0]


@inline
def apply_grid(grid: int, top: int, height: int, left: int, width: int, block: int, pitch: int) -> None:
    call(read(Grid, grid).sweep, (grid, top, height, left, width, block, pitch))


def sweep(address: int, top: int, height: int, left: int, width: int, block: int, pitch: int) -> None:
    """Run a grid's body on a rectangle. It is reached by its address, so that it is compiled once."""
    grid = read(Grid, address)
    origins, addresses = stack(ADDRESSES_BYTES), stack(ADDRESSES_BYTES)
    for operand in range(grid.operands):
        words(origins)[operand] = words(grid.addresses)[operand] + left * words(grid.layout)[grid.operands + operand]
    done = 0
    while done < height:
        rows = min(height - done, locate(grid.row_axes, top + done, grid.operands, origins, addresses))
        call(grid.body, (addresses, grid.layout, rows, width, block + done * pitch, pitch))
        done += rows


def map_block(address: int, task: int, thread: int) -> None:
    arguments = read(MapArguments, address)
    _, top, height, left, width = place_block(arguments.blocks, task)
    apply_grid(arguments.grid, top, height, left, width, 0, 0)
