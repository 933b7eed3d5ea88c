"""The ways to map a contraction onto the one matrix kernel, and what each would cost.

The left operand is read where it lies. The right one gives the vectors, so it is packed unless they are contiguous.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tapegraph.opcodes.primitives.view import Axis, View, coalesce
from tapegraph.opcodes.sizes import ceil_div
from tapegraph.runtime.cpu.arguments import Lanes
from tapegraph.runtime.cpu.machine import CACHE_LINE
from tapegraph.runtime.cpu.steps.axes import axes_of, extent, in_memory_order, without
from tapegraph.runtime.cpu.steps.grids import epilogue_cycles
from tapegraph.runtime.cpu.steps.schedule import Schedule
from tapegraph.runtime.cpu.steps.tiling import TileChoice, choose_tile
from tapegraph.runtime.implicit_gemm import Gemm

# An axis holds the strides of both operands and of both coordinates, and a kept one then those of the epilogue's views.
LEFT, RIGHT = 0, 1
COORDINATES, TRACKED, EPILOGUE = slice(2, 4), slice(4), slice(4, None)

# The overhead of a task, and of listing one row.
TASK_CYCLES, ROW_CYCLES = 400, 4
# With this many rows of the left operand, a copy of the right one costs next to nothing.
REUSING_ROWS = 128
# Cycles for each element of a transposed copy, and of a copy of overlapping windows, which leaves the cache.
PACK_CYCLES, UNFOLD_CYCLES = 0.6, 4
# Dot products, in ordinary steps: one of theirs, with its masked loads, and adding up each sum's lanes at the end.
DOT_STEP, DOT_FINISH = 2, 12
# A matrix of so many weights has one packed copy for all lengths and batches. A better tile would not repay a second.
LARGE_WEIGHTS = 1 << 18
# Such weights come from memory. As the left operand they are not prefetched, and the tiles take this much longer.
STREAMED_LEFT = 1.15


@dataclass(frozen=True)
class Arrangement:
    left: View
    right: View
    batch: list[Axis]
    rows: list[Axis]
    column: Axis
    depth: list[Axis]
    choice: TileChoice
    packs: bool
    cycles: float
    # For a tile with groups, the right operand's axis along the members of one.
    members: Axis | None = None


def arrangements(schedule: Schedule, gemm: Gemm, padded: bool, is_matrix: bool) -> Iterator[Arrangement]:
    epilogue = gemm.epilogue
    for left, right in ((gemm.a, gemm.b), (gemm.b, gemm.a)):
        tracked = left, right, *(bound.coordinate for bound in gemm.bounds)
        kept = axes_of((*tracked, *epilogue.views), epilogue.shape)
        kept = in_memory_order(kept, len(tracked) + len(epilogue.inputs))
        depth = in_memory_order(axes_of(tracked, left.shape, len(epilogue.shape)), LEFT) or [Axis.unit(len(tracked))]
        streams_left = schedule.is_constant(left.buffer) and left.distinct >= LARGE_WEIGHTS
        for index, column in enumerate(kept):
            rows = [axis for axis in without(kept, index) if not axis.strides[RIGHT]]
            if padded:  # A tile's rows then mostly lie at one place in the image, and are inside or outside together.
                rows.sort(key=lambda axis: -abs(axis.strides[LEFT]))
            batch = [axis for axis in without(kept, index) if axis.strides[RIGHT]]
            elements = extent(batch) * extent(depth) * column.size
            unfolds = elements > right.buffer.count
            is_fixed = schedule.is_constant(right.buffer) and not unfolds
            same_width = is_matrix and is_fixed and elements >= LARGE_WEIGHTS
            result_axes = [axis.of(EPILOGUE) for axis in (*batch, *rows, column)]
            finishing = extent(kept) * epilogue_cycles(schedule, epilogue, result_axes)
            for along in _possible_lanes(column, depth[-1]):
                choice = choose_tile(schedule.machine, left.dtype, extent(rows), column.size, along, same_width)
                packs = (depth[-1] if along is Lanes.DEPTH else column).strides[RIGHT] != 1
                if padded and right is gemm.a:
                    if packs:
                        continue
                elif along is not Lanes.DEPTH and (is_fixed or (extent(rows) >= REUSING_ROWS and not unfolds)):
                    packs |= _is_scattered(choice, depth[-1].strides[RIGHT], left.dtype.itemsize, is_fixed)
                runs = coalesce([Axis(axis.size, (axis.strides[LEFT], *axis.strides[COORDINATES])) for axis in depth])
                steps = _steps(choice, extent(depth), (runs if packs and runs else depth)[-1].size)
                packing = elements * (UNFOLD_CYCLES if unfolds else PACK_CYCLES) if packs and not is_fixed else 0
                slowdown = STREAMED_LEFT if streams_left else 1
                each = choice.cycles * steps * slowdown + TASK_CYCLES + extent(rows) * ROW_CYCLES
                cycles = extent(batch) * each + finishing + packing
                yield Arrangement(left, right, batch, rows, column, depth, choice, packs, cycles)


def _possible_lanes(column: Axis, run: Axis) -> list[Lanes]:
    if not column.strides[RIGHT] or column.strides[LEFT] not in (0, 1) or any(column.strides[COORDINATES]):
        return []
    if column.strides[LEFT]:
        return [Lanes.BOTH_COLUMNS]
    return [Lanes.COLUMNS, Lanes.DEPTH] if run.strides[LEFT] == 1 else [Lanes.COLUMNS]


def _is_scattered(choice: TileChoice, stride: int, itemsize: int, is_fixed: bool) -> bool:
    """Whether a panel's rows lie so that packing them pays, even though each is contiguous."""
    if abs(stride) <= choice.columns:
        return False
    # Short rows that are far apart, or that straddle cache lines, waste most of the first-level cache.
    return is_fixed or choice.columns * itemsize <= CACHE_LINE or stride * itemsize % CACHE_LINE > 0


def _steps(choice: TileChoice, depth: int, run: int) -> float:
    """The cost of the depth in steps of a tile, including the start of each run and the storing of the sums."""
    if choice.tile.along is Lanes.DEPTH:
        return DOT_STEP * depth / run * (ceil_div(run, choice.tile.lanes) + 1) + DOT_FINISH
    return depth / run * (run + 1) + 2
