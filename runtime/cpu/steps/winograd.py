"""Winograd's F(4x4, 3x3) and F(2x2, 3x3) in all three passes, where a cost model says that they pay.

Input tiles and filters are transformed so that a convolution becomes one matrix product for each cell of a tile, here
called a "plane". F(4x4, 3x3) then needs 36 multiplications for 16 outputs, where the direct sum needs 144.

A volume's slices are convolved as images, whose channels are those of all the slices that the kernel's depth covers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tapegraph.opcodes.dtypes import FLOAT32
from tapegraph.opcodes.primitives.builder import Builder
from tapegraph.opcodes.primitives.formula import Map
from tapegraph.opcodes.primitives.nodes import Compute, Convolve, ConvPass, ReduceOp
from tapegraph.opcodes.primitives.view import Axis, View, allocate
from tapegraph.opcodes.sizes import ceil_div, round_up
from tapegraph.runtime.cpu.arguments import Planes, TiledImage, TileGrid, WinogradArguments, WinogradWeightArguments
from tapegraph.runtime.cpu.calls import Routine
from tapegraph.runtime.cpu.machine import CACHE_LINE, Machine
from tapegraph.runtime.cpu.steps.axes import even_block
from tapegraph.runtime.cpu.steps.grids import formula_grid
from tapegraph.runtime.cpu.steps.maps import add_map
from tapegraph.runtime.cpu.steps.reductions import finish_parts
from tapegraph.runtime.cpu.steps.schedule import Schedule, blocks_of
from tapegraph.runtime.cpu.steps.tiling import MAX_TILE_ROWS, choose_tile, tiling_of
from tapegraph.runtime.cpu.steps.winograd_filters import transform_filters
from tapegraph.runtime.cpu.winograd_matrices import Matrix, matrices, transposed

MIN_CHANNELS = 8
# A block of tiles should stay in the cache, but more channels make the filters dearer to read again for each block.
MIN_TILES, TILES_PER_CHANNEL, MAX_TILES = 24, 0.375, 96
# Cycles to transform one vector of one cell, and to fetch a line of filters from beyond the core's own caches.
TRANSFORM_CYCLES, STREAM_CYCLES = 4, 6
MAX_WEIGHT_BLOCK, WEIGHT_BLOCK_TILES, PART_TILES = 128, 96, 4096


@dataclass(frozen=True)
class Winograd:
    grid: TileGrid
    tiles: int
    channels: int
    filters: int
    cycles: float

    @property
    def side(self) -> int:
        return self.grid.step + 2


def choose_winograd(
    schedule: Schedule, core: Convolve, shape: Sequence[int], direct_speedup: int = 1
) -> Winograd | None:
    """The cheapest tile size, or None if the direct sum is as good. ``shape`` is that of the pass's result."""
    machine, of_weight = schedule.machine, core.kind is ConvPass.WEIGHT
    fixed_weights = not of_weight and core.b.buffer in schedule.constant_buffers
    taps = shape[2:] if of_weight else core.b.shape[2:]
    batch, filters, *slices, height, width = core.b.shape if of_weight else shape
    images, channels = batch * math.prod(slices), core.a.shape[1] * math.prod(taps[:-2])
    stride, (*depth_dilation, down, across), _, groups = core.geometry
    is_plain = max(*stride, *depth_dilation, groups) == 1 and core.a.dtype == FLOAT32
    if not is_plain or tuple(taps[-2:]) != (3, 3) or min(channels, filters) < MIN_CHANNELS:
        return None
    lanes, choices = machine.lanes(FLOAT32), []

    def multiplying(count: int) -> float:
        rows, depth = (channels, count) if of_weight else (count, channels)
        return choose_tile(machine, FLOAT32, rows, filters).cycles * (depth + 2)

    def streaming(planes: int) -> float:
        return planes * channels * filters * 4 / CACHE_LINE * STREAM_CYCLES

    for step in (4, 2):
        grid = TileGrid(step, ceil_div(height, step * down), ceil_div(width, step * across), down, across)
        tiles, planes = images * grid.down * grid.across * down * across, (step + 2) ** 2
        transforming = tiles * planes * (ceil_div(channels, lanes) + ceil_div(filters, lanes) + 1) * TRANSFORM_CYCLES
        preparing = 0 if fixed_weights else streaming(planes) * (1 if of_weight else 2)
        cycles = max(planes * multiplying(tiles), streaming(planes)) + transforming + preparing
        choices.append(Winograd(grid, tiles, channels, filters, cycles))
    best = min(choices, key=lambda choice: choice.cycles)
    direct = max(9 * multiplying(images * height * width), streaming(9)) / direct_speedup
    return best if best.cycles < 0.9 * direct else None


class _Scratch:
    """One thread's memory. It begins with room for a row of zeros."""

    def __init__(self, zeros: int) -> None:
        self.nbytes = round_up(4 * zeros, CACHE_LINE)

    def planes(self, count: int, rows: int, columns: int, skewed: bool = False) -> Planes:
        """Reserve planes. They, and ``skewed`` rows, lie an odd number of lines apart, so in different cache sets."""
        pitch = (ceil_div(4 * columns, CACHE_LINE) | skewed) * CACHE_LINE
        planes = Planes(self.nbytes, (rows * pitch // CACHE_LINE | 1) * CACHE_LINE, pitch)
        self.nbytes += count * planes.plane_stride
        return planes

    def allocate(self, threads: int) -> View:
        return allocate((threads * self.nbytes // 4,), FLOAT32)


def _transform(machine: Machine, matrix: Matrix, channels: int = 0) -> Routine:
    """The routine that applies a matrix to a tile. Given the number of channels, it reads no further than they go."""
    lanes = machine.lanes(FLOAT32)
    return Routine("vector.transforms.transform", (matrix, lanes, channels % lanes > 0))


def _as_volume(view: View) -> View:
    return view.unsqueeze(2) if view.rank == 4 else view


def _stacked(schedule: Schedule, image: View, taps: int, before: int, slices: int) -> View:
    """A volume of so many ``slices``, each with the channels of ``taps`` consecutive ones. An image stays as it is."""
    if image.rank == 4 or (taps, before, slices) == (1, 0, image.shape[2]):
        return image
    # With the depth next to the channels in memory, the stacks are overlapping views of one padded copy.
    emit, order = Builder(), (0, 3, 4, 2, 1)
    widths = [(0, 0), (0, 0), (before, slices + taps - 1 - before - image.shape[2]), (0, 0), (0, 0)]
    padded = emit.dense(emit.pad(image, widths, order=order), order)
    for node in emit.nodes:
        assert isinstance(node, Compute)
        add_map(schedule, node.map)
    batch, channels, _, *plane = padded.shape
    return padded.restride((batch, taps * channels, slices, *plane), (padded.strides[0], 1, *padded.strides[2:]))


def _tiled(machine: Machine, image: View, before: Sequence[int], matrix: Matrix) -> TiledImage:
    image = _as_volume(image)
    return TiledImage(
        address=image,
        image_stride=4 * image.strides[0],
        slices=image.shape[2],
        slice_stride=4 * image.strides[2],
        row_stride=4 * image.strides[3],
        column_stride=4 * image.strides[4],
        height=image.shape[3],
        width=image.shape[4],
        rows_before=before[-2],
        columns_before=before[-1],
        side=len(matrix[0]),
        transform=_transform(machine, matrix, image.shape[1]),
    )


def add_winograd(schedule: Schedule, plan: Winograd, core: Convolve, epilogue: Map) -> None:
    (_add_weight_pass if core.kind is ConvPass.WEIGHT else _add_image_pass)(schedule, plan, core, epilogue)


def _add_image_pass(schedule: Schedule, plan: Winograd, core: Convolve, epilogue: Map) -> None:
    machine, planes, backward = schedule.machine, plan.side**2, core.kind is ConvPass.INPUT
    _, dilation, before, _ = core.geometry
    if backward:  # The input's gradient is a convolution with flipped and transposed weights.
        axes = zip(core.b.shape[2:], dilation, before, strict=True)
        before = tuple((taps - 1) * spacing - cells for taps, spacing, cells in axes)
    source = _stacked(schedule, core.a, core.b.shape[2], before[0], epilogue.shape[2])
    # Too few tiles for all threads take narrower panels, of which there are more.
    sharing = ceil_div(schedule.threads, ceil_div(plan.tiles, MAX_TILE_ROWS))
    widest = round_up(ceil_div(plan.filters, sharing), 2 * machine.lanes(FLOAT32))
    choice = choose_tile(machine, FLOAT32, min(plan.tiles, 96), min(plan.filters, widest))
    filters = transform_filters(schedule, plan.grid.step, _as_volume(core.b), backward, choice.columns)
    height, width = _divide_tiles(schedule, plan, choice.tile.rows, choice.columns)
    blocks = blocks_of(plan.tiles, plan.filters, height, width)
    tasks, scratch = blocks.row_blocks * blocks.column_blocks, _Scratch(plan.channels)
    inputs, products = scratch.planes(planes, height, plan.channels), scratch.planes(planes, height, choice.columns)
    memory = scratch.allocate(schedule.threads)
    views = epilogue.views
    image, column, *plane = (
        Axis(size, tuple(view.strides[i] for view in views)) for i, size in enumerate(epilogue.shape)
    )
    arguments = WinogradArguments(
        scratch=memory,
        scratch_stride=scratch.nbytes,
        grid=plan.grid,
        image=_tiled(machine, source, before, matrices(plan.grid.step).input),
        channels=plan.channels,
        inputs=inputs,
        filters=filters,
        filter_plane_stride=4 * filters.strides[1],
        products=products,
        untransform=_transform(machine, matrices(plan.grid.step).output),
        height=epilogue.shape[-2],
        width=epilogue.shape[-1],
        tiling=tiling_of(choice, FLOAT32, plan.tiles, plan.filters),
        blocks=blocks,
        # One phase's outputs lie a dilation apart.
        epilogue=formula_grid(schedule, epilogue, [image, *plane], column, spacing=dilation[-1]),
    )
    writes = [view.buffer for view in (memory, *epilogue.outputs)]
    schedule.add("winograd", "winograd.convolve_block", arguments, tasks, plan.cycles, writes)


def _divide_tiles(schedule: Schedule, plan: Winograd, tile_rows: int, panel: int) -> tuple[int, int]:
    """A task's tiles and filters. Splitting the tiles rereads the filters; splitting those repeats transforms."""
    threads = schedule.threads_for(plan.cycles)
    height = even_block(plan.tiles, min(MAX_TILES, max(MIN_TILES, int(plan.channels * TILES_PER_CHANNEL))), tile_rows)
    width = round_up(plan.filters, panel)
    while (tasks := ceil_div(plan.tiles, height) * ceil_div(plan.filters, width)) % threads and tasks < 8 * threads:
        if height > tile_rows and (height > MAX_TILES // 2 or width == panel):
            height = even_block(plan.tiles, height - tile_rows, tile_rows)
        elif width > panel:
            width = even_block(plan.filters, width - panel, panel)
        else:
            break
    return height, width


def _add_weight_pass(schedule: Schedule, plan: Winograd, core: Convolve, epilogue: Map) -> None:
    machine, planes, (inputs, filter_, output) = schedule.machine, plan.side**2, matrices(plan.grid.step)
    choice, lanes = choose_tile(machine, FLOAT32, plan.channels, plan.filters), machine.lanes(FLOAT32)
    height = even_block(plan.channels, MAX_WEIGHT_BLOCK, lanes)
    width = even_block(plan.filters, MAX_WEIGHT_BLOCK, choice.columns)
    blocks = blocks_of(plan.channels, plan.filters, height, width)
    tasks, threads = blocks.row_blocks * blocks.column_blocks, schedule.threads_for(plan.cycles)
    parts = ceil_div(plan.tiles, PART_TILES)
    while parts * tasks % threads and parts * tasks < 8 * threads and plan.tiles // (parts + 1) >= 16:
        parts += 1
    block_tiles = even_block(ceil_div(plan.tiles, parts), WEIGHT_BLOCK_TILES)
    height, width = min(height, plan.channels), min(width, plan.filters)
    scratch, whole_tiles = _Scratch(max(height, width)), round_up(height, choice.tile.rows)
    transformed = [scratch.planes(planes, block_tiles, columns, skewed=True) for columns in (height, width)]
    products, memory = scratch.planes(planes, whole_tiles, width), scratch.allocate(schedule.threads)
    source = _stacked(schedule, core.a, epilogue.shape[2], core.geometry.before[0], core.b.shape[2])
    results = allocate((parts, plan.channels, 3, 3, round_up(plan.filters, lanes)), FLOAT32)
    arguments = WinogradWeightArguments(
        scratch=memory,
        scratch_stride=scratch.nbytes,
        grid=plan.grid,
        image=_tiled(machine, source, core.geometry.before, inputs),
        gradient=_tiled(machine, core.b, (0, 0), transposed(output)),
        tiles=plan.tiles,
        parts=parts,
        block_tiles=block_tiles,
        inputs=transformed[0],
        gradients=transformed[1],
        products=products,
        untransform=_transform(machine, transposed(filter_)),
        tiling=tiling_of(choice, FLOAT32, whole_tiles, plan.filters),
        blocks=blocks,
        results=results,
        results_pitch=4 * results.shape[-1],
    )
    schedule.add(
        "winograd", "winograd.weight_block", arguments, parts * tasks, plan.cycles, [memory.buffer, results.buffer]
    )
    by_part = results.slice(-1, 0, plan.filters).permute(4, 1, 2, 3, 0)
    if core.a.rank == 5:
        by_part = by_part.split(1, epilogue.shape[2]).permute(0, 2, 1, 3, 4, 5)
    finish_parts(schedule, ReduceOp.SUM, by_part, epilogue)
