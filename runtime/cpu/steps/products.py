"""Matrix products and direct convolutions, blocked for the caches.

Of the ways to see a contraction as batches, rows, columns and depth, the cheapest is chosen. The right operand is
packed into panels if that pays. The result is divided into blocks, one for each task, and a long depth into parts
whose sums a second step adds in a fixed order. A "run" is a stretch of the depth along which all strides are constant.
"""

from collections.abc import Sequence
from dataclasses import replace

from tapegraph.opcodes.dtypes import BFLOAT16, BFLOAT16_PAIR, sum_dtype
from tapegraph.opcodes.primitives.expr import ARITHMETIC, COMPARISONS
from tapegraph.opcodes.primitives.formula import Map
from tapegraph.opcodes.primitives.nodes import ReduceOp
from tapegraph.opcodes.primitives.view import Axis, coalesce
from tapegraph.opcodes.sizes import ceil_div
from tapegraph.runtime.cpu.arguments import (
    BLOCK_BYTES,
    MAX_BLOCK_ROWS,
    MAX_RUNS,
    ZEROS,
    ZEROS_BYTES,
    Blocks,
    Lanes,
    Padding,
    ProductArguments,
)
from tapegraph.runtime.cpu.machine import CACHE_LINE
from tapegraph.runtime.cpu.steps.arrangements import (
    COORDINATES,
    EPILOGUE,
    LEFT,
    RIGHT,
    TRACKED,
    Arrangement,
    arrangements,
)
from tapegraph.runtime.cpu.steps.axes import axes_table, even_block, extent, origins
from tapegraph.runtime.cpu.steps.panels import pack_panels
from tapegraph.runtime.cpu.steps.reductions import EpiloguePlan, Reduction, add_reduction
from tapegraph.runtime.cpu.steps.schedule import Schedule, blocks_of
from tapegraph.runtime.cpu.steps.tiling import tiling_of
from tapegraph.runtime.implicit_gemm import Bound, Gemm

# A block's limits, such that its piece of each operand stays in the second-level cache.
BLOCK_DEPTH, BLOCK_COLUMNS = 384, 128
# Longer sums are split, which bounds both their rounding error and the data that all tasks of a part go through.
PART_DEPTH = 16384
# An epilogue is applied in registers only for so many results, and only if it is this short and plain.
MANY_RESULTS, MAX_PLAIN_TERMS = 4096, 14
PLAIN_OPERATIONS = ("core", "load", "constant", "literal", "where", *ARITHMETIC, *COMPARISONS)
# A shorter part, for many small products that share operands (a gradient's taps), so that those stay in the cache.
CACHED_PART_DEPTH = 1024
# What a task takes to list one run.
RUN_CYCLES = 25
# Of a depthwise convolution's cycles, what each member of a group takes.
MEMBER_COST = 0.3


def add_product(schedule: Schedule, gemm: Gemm, is_matrix: bool = False) -> None:
    is_padded, epilogue, bounds = bool(gemm.bounds), gemm.epilogue, _bounds(gemm)
    choices = arrangements(schedule, replace(gemm, bounds=bounds), is_padded, is_matrix)
    best = min(choices, key=lambda each: each.cycles, default=None)
    if not is_padded and gemm.a.dtype != BFLOAT16_PAIR:
        # Dot products and matrix-vector products reuse nothing, so they are plain reductions.
        reduction = gemm.as_reduction()
        if best is None or Reduction(reduction, epilogue, schedule.machine.formula_lanes).cycles < best.cycles:
            add_reduction(schedule, reduction, epilogue)
            return
    assert best is not None
    _add_tiled(schedule, best, epilogue, bounds, is_padded)


def add_grouped_product(schedule: Schedule, gemm: Gemm, members: Axis) -> None:
    """A depthwise convolution's product, but that each channel sums over all channels of its group.

    ``gemm.b`` has the weights of each group's first member, and ``members`` leads to the others'.
    """
    bounds = _bounds(gemm)
    choices = arrangements(schedule, replace(gemm, bounds=bounds), bool(gemm.bounds), is_matrix=False)
    plan = next(each for each in choices if each.right is gemm.b and each.choice.tile.along is Lanes.BOTH_COLUMNS)
    choice = plan.choice._replace(tile=plan.choice.tile._replace(group=members.size))
    plan = replace(
        plan, choice=choice, packs=True, cycles=plan.cycles * max(1, members.size * MEMBER_COST), members=members
    )
    _add_tiled(schedule, plan, gemm.epilogue, bounds, bool(gemm.bounds))


def _bounds(gemm: Gemm) -> tuple[Bound, ...]:
    """The kernel always tracks two."""
    return gemm.bounds or (Bound.always(gemm.a.shape),) * 2


def _with_right(axes: Sequence[Axis], strides: Sequence[int]) -> list[Axis]:
    pairs = zip(axes, strides, strict=True)
    return [Axis(axis.size, (axis.strides[LEFT], stride, *axis.strides[RIGHT + 1 :])) for axis, stride in pairs]


def _packed(schedule: Schedule, plan: Arrangement) -> tuple[Arrangement, int]:
    """The same product with the right operand that the kernel reads, and that operand's stride between panels."""
    width, batch_rank = plan.choice.columns, len(plan.batch)
    if not plan.packs:
        return plan, width * plan.column.strides[RIGHT]
    axes = [*plan.batch, *plan.depth, *filter(None, [plan.members]), plan.column]
    source = plan.right.restride([axis.size for axis in axes], [axis.strides[RIGHT] for axis in axes])
    # For dot products each column is packed by itself, so that its depth is contiguous.
    by_column = plan.choice.tile.along is Lanes.DEPTH
    right = pack_panels(schedule, source, batch_rank, 1 if by_column else width)
    strides, outer = right.strides, right.strides[batch_rank]
    batch, depth = (
        _with_right(plan.batch, strides[:batch_rank]),
        _with_right(plan.depth, strides[batch_rank + 1 :][: len(plan.depth)]),
    )
    (column,) = _with_right([plan.column], [outer if by_column else width if plan.members else 1])
    return replace(plan, right=right, batch=batch, depth=depth, column=column), width * outer if by_column else outer


def _add_tiled(schedule: Schedule, plan: Arrangement, epilogue: Map, bounds: Sequence[Bound], padded: bool) -> None:
    plan, panel_stride = _packed(schedule, plan)
    choice, dtype = plan.choice, plan.left.dtype
    tracked = plan.left, plan.right, *(bound.coordinate for bound in bounds)
    blocks, parts = _divide(schedule, plan)
    result_axes = [axis.of(EPILOGUE) for axis in (*plan.batch, *plan.rows, plan.column)]
    output = EpiloguePlan(schedule, epilogue, result_axes, parts, sum_dtype(dtype))
    # Tiles store whole vectors.
    fills_vectors = choice.tile.along is Lanes.DEPTH or plan.column.size % choice.tile.lanes == 0
    results, results_pitch = output.matrix if output.matrix and fills_vectors else (0, 0)
    in_tiles = output.is_fused and isinstance(results, int) and _suits_tiles(plan, epilogue, result_axes)
    padding = _padding(plan, bounds) if padded else None
    tile = choice.tile._replace(
        padded=padded,
        transposed=any(axis.strides[LEFT] == 1 for axis in plan.rows[-1:]) and _left_step(plan) > CACHE_LINE,
        single_steps=padding is not None and padding.end - padding.first <= 1,
        epilogue=epilogue.formula if in_tiles else None,
    )
    arguments = ProductArguments(
        origins=origins(tracked),
        batch_axes=axes_table([axis.of(TRACKED) for axis in plan.batch], tracked),
        batches=extent(plan.batch),
        row_axes=axes_table([axis.of(TRACKED) for axis in plan.rows], tracked),
        depth_axes=axes_table(plan.depth, tracked),
        depth=extent(plan.depth),
        parts=parts,
        block_depth=even_block(ceil_div(extent(plan.depth), parts), _block_depth(plan)),
        left_panel_stride=plan.column.strides[LEFT] * choice.columns * dtype.itemsize,
        right_panel_stride=panel_stride * dtype.itemsize,
        padding=padding or 0,
        tiling=tiling_of(choice._replace(tile=tile), dtype, blocks.rows, blocks.columns, plan.column.strides[RIGHT]),
        blocks=blocks,
        results=results,
        results_pitch=results_pitch * dtype.itemsize,
        epilogue=output.grid if isinstance(results, int) else 0,
        tiles_apply_epilogue=in_tiles,
    )
    tasks = parts * arguments.batches * blocks.row_blocks * blocks.column_blocks
    kernel = "depthwise" if choice.tile.along is Lanes.BOTH_COLUMNS else "product"
    listing = tasks // parts * _runs(plan, padding) * RUN_CYCLES
    schedule.add(kernel, "products.product_block", arguments, tasks, plan.cycles + listing, output.writes)
    output.finish(ReduceOp.SUM)


def _runs(plan: Arrangement, padding: Padding | None) -> int:
    """The runs of the depth. Each step that may lie in the padding is one."""
    size = (coalesce(plan.depth) or plan.depth)[-1].size
    inside = size if padding is None else max(0, padding.end - padding.first)
    return extent(plan.depth) // size * (size - inside + (inside > 0))


def _suits_tiles(plan: Arrangement, epilogue: Map, result_axes: Sequence[Axis]) -> bool:
    """Whether to apply the epilogue in registers. That pays after a short sum, but its code is unrolled."""
    depth, run, terms = extent(plan.depth), (coalesce(plan.depth) or plan.depth)[-1], epilogue.formula.terms
    runs = depth if any(run.strides[COORDINATES]) else depth // run.size
    if plan.choice.tile.along is Lanes.DEPTH or depth > _block_depth(plan) or runs > MAX_RUNS:
        return False
    is_matrix = len(coalesce(result_axes[:-1])) <= 1 and set(result_axes[-1].strides) == {1}
    dtypes = sum_dtype(plan.left.dtype), BFLOAT16
    arithmetic = [term for term in terms if (term.operation, term.dtype) != ("cast", BFLOAT16)]
    is_plain = all(term.operation in PLAIN_OPERATIONS for term in arithmetic) and len(arithmetic) <= MAX_PLAIN_TERMS
    is_one_type = all(term.dtype == dtypes[0] or term.operation in COMPARISONS for term in arithmetic)
    is_stored = all(dtype in dtypes for dtype in epilogue.result_dtypes)
    return is_matrix and is_plain and is_one_type and is_stored and extent(result_axes) >= MANY_RESULTS


def _left_step(plan: Arrangement) -> int:
    """The left operand's stride along the depth, in bytes."""
    return abs(plan.depth[-1].strides[LEFT]) * plan.left.dtype.itemsize


def _block_depth(plan: Arrangement) -> int:
    itemsize, step = plan.left.dtype.itemsize, _left_step(plan)
    if plan.choice.tile.along is Lanes.DEPTH:
        return 8 * BLOCK_DEPTH
    # A strided left operand takes a cache line a step, which a narrow tile has no time to fetch twice.
    depth = BLOCK_DEPTH // 2 if step > itemsize and plan.choice.columns * itemsize <= CACHE_LINE else BLOCK_DEPTH
    # A run outside a padded image is read from the block of zeros instead.
    return min(depth, 1 + ZEROS_BYTES // 4 // max(1, step))


def _padding(plan: Arrangement, bounds: Sequence[Bound]) -> Padding:
    *outer, run = coalesce(plan.depth) or plan.depth
    first, end = 0, run.size
    for index, (coordinate, size) in enumerate(bounds, COORDINATES.start):
        if step := run.strides[index]:
            reach = sum((axis.size - 1) * axis.strides[index] for axis in (*plan.batch, *plan.rows, *outer))
            first, end = (
                max(first, ceil_div(-coordinate.offset, step)),
                min(end, ceil_div(size - coordinate.offset - reach, step)),
            )
    return Padding(bounds[0].limit, bounds[1].limit, first, end, ZEROS)


def _divide(schedule: Schedule, plan: Arrangement) -> tuple[Blocks, int]:
    """The largest blocks that fit the caches and still give every thread work, and the parts of the depth."""
    rows, columns, depth, batches = extent(plan.rows), plan.column.size, extent(plan.depth), extent(plan.batch)
    tile_rows, panel = plan.choice.tile.rows, plan.choice.columns
    # With a short depth the epilogue counts, and wants the block in the first-level cache.
    cells = (BLOCK_BYTES if depth > 128 else BLOCK_BYTES // 4) // plan.left.dtype.itemsize
    width = even_block(columns, BLOCK_COLUMNS, panel)
    height = even_block(rows, min(MAX_BLOCK_ROWS, cells // width), tile_rows)
    rereads = batches > 4 and max(rows, columns) <= 64 and plan.choice.tile.along is not Lanes.DEPTH
    parts, wanted = ceil_div(depth, CACHED_PART_DEPTH if rereads else PART_DEPTH), schedule.tasks_for(plan.cycles)
    while (tasks := parts * batches * ceil_div(rows, height) * ceil_div(columns, width)) < wanted or (
        tasks < 4 * wanted and tasks % schedule.threads_for(plan.cycles)
    ):
        if depth // (parts + 1) >= max(BLOCK_DEPTH, 8 * max(min(rows, height), min(columns, width))):
            parts += 1
        elif height > tile_rows and (height > width or width == panel):
            height = even_block(rows, height - tile_rows, tile_rows)
        elif width > panel:
            width = even_block(columns, width - panel, panel)
        else:
            break
    return blocks_of(rows, columns, height, width, by_columns=columns > rows), parts
