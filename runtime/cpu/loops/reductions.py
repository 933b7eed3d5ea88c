"""The kernel of a reduction."""

from tapegraph.runtime.cpu.arguments import BLOCK_BYTES, Blocks, Grid, ReduceArguments
from tapegraph.runtime.cpu.loops.grids import ADDRESSES_BYTES, apply_grid, locate, place_block, share
from tapegraph.runtime.cpu.loops.native import call, read, stack, words


def reduce_block(address: int, task: int, thread: int) -> None:
    """Reduce one part of the depth for one block. The source's column strides follow its addresses in memory."""
    arguments = read(ReduceArguments, address)
    source, blocks = read(Grid, arguments.source), read(Blocks, arguments.blocks)
    part, top, height, left, width = place_block(arguments.blocks, task)
    start, stop = share(arguments.depth, part, arguments.parts)
    block, pitch = stack(BLOCK_BYTES), blocks.block_columns * arguments.itemsize
    for cell in range(height * pitch >> 3):
        words(block)[cell] = arguments.identity
    origins, addresses = stack(ADDRESSES_BYTES), stack(ADDRESSES_BYTES)
    for row in range(height):
        locate(source.row_axes, top + row, source.operands, source.addresses, origins)
        for operand in range(source.operands):
            words(origins)[operand] += left * words(source.addresses)[source.operands + operand]
        index = start
        while index < stop:
            run = locate(arguments.depth_axes, index, source.operands, origins, addresses)
            run = min(run, stop - index, arguments.longest_run)
            call(source.body, (addresses, source.layout, width, run, block + row * pitch))
            index += run
    apply_grid(arguments.epilogue, part * blocks.rows + top, height, left, width, block, pitch)
