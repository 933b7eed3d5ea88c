"""Element-wise maps and scatters.

A map's axes are merged where all views allow it. One becomes the columns, along which vectors run, and the rest become
the rows. That rectangle is cut into blocks, one for each task. Plain transposing copies have routines of their own.
"""

from collections.abc import Sequence

from tapegraph.opcodes.dtypes import BOOL
from tapegraph.opcodes.primitives.formula import Map, storing
from tapegraph.opcodes.primitives.nodes import ReduceOp, Scatter
from tapegraph.opcodes.primitives.view import Axis, splat
from tapegraph.opcodes.sizes import ceil_div
from tapegraph.runtime.cpu.arguments import SQUARE, Blocks, Grid, MapArguments
from tapegraph.runtime.cpu.calls import Routine
from tapegraph.runtime.cpu.steps.axes import (
    axes_of,
    byte_strides,
    cheapest_axis,
    cycles_per_element,
    even_block,
    extent,
    in_memory_order,
    without,
)
from tapegraph.runtime.cpu.steps.grids import formula_grid, grid_of, weight_of
from tapegraph.runtime.cpu.steps.schedule import Schedule, blocks_of

ELEMENTS_PER_TASK = 1 << 15
BYTES_PER_CYCLE = 32
# A block's width with a strided operand, whose cache line for each column must stay cached until the next row.
STRIDED_COLUMNS = 64
# A body that is given fewer rows than this spends its time being called.
FEW_ROWS = 6
MAX_INTERLEAVED = 4


def add_map(schedule: Schedule, source: Map, kernel: str = "map") -> None:
    views, lanes, weight = source.views, schedule.machine.formula_lanes, weight_of(source)
    axes = in_memory_order(axes_of(views, source.shape), len(source.inputs)) or [Axis.unit(len(views))]
    is_copy = (
        [term.operation for term in source.formula.terms] == ["load"] and len(views) == 2 and views[0].dtype != BOOL
    )
    if is_copy and (crossing := _crossing(axes)) is not None:
        column, rows, each = axes[-1], [*without(axes[:-1], crossing), axes[crossing]], 0.5
        grid = grid_of(Routine("vector.moves.transposing_copy", (views[0].dtype.name,)), views, rows, column, ())
    elif is_copy and _interleaves(axes):
        *rows, column, lines = axes
        body, each = Routine("vector.moves.interleave", (views[0].dtype.name, lines.size)), 0.3
        grid = grid_of(body, views, rows, column, byte_strides(lines, views)[:1])
    else:
        chosen = cheapest_axis(axes, views, lanes, weight)
        column, rows = axes[chosen], _best_innermost(without(axes, chosen), axes[chosen])
        grid, each = formula_grid(schedule, source, rows, column), cycles_per_element(column, views, lanes, weight)
    moved = sum(view.dtype.itemsize for view, stride in zip(views, column.strides, strict=True) if stride)
    cycles = extent(axes) * (each + moved / BYTES_PER_CYCLE)
    elements = min(ELEMENTS_PER_TASK, ceil_div(extent(axes), schedule.tasks_for(cycles)))
    widest = max(map(abs, column.strides))
    strided = bool(rows) and widest > 1
    width = even_block(column.size, min(elements, max(STRIDED_COLUMNS, 2048 // widest)) if strided else elements, lanes)
    # Whole runs of the innermost axis, or pieces that are thick enough to transpose.
    run = rows[-1].size if rows and rows[-1].size <= 4 * SQUARE else 2 * SQUARE if strided else 1
    height = even_block(extent(rows), elements // min(width, column.size), run)
    _add_grid(schedule, kernel, grid, blocks_of(extent(rows), column.size, height, width), cycles, source)


def _interleaves(axes: Sequence[Axis]) -> bool:
    """Whether a copy is of a few long lines, into a target where they alternate."""
    if len(axes) < 2 or axes[-1].size > MAX_INTERLEAVED or axes[-2].size < STRIDED_COLUMNS:
        return False
    return axes[-1].strides[1] == 1 and axes[-2].strides == (1, axes[-1].size)


def _crossing(axes: Sequence[Axis]) -> int | None:
    """For a copy that transposes, the axis along which its source is contiguous."""
    across = [index for index, axis in enumerate(axes[:-1]) if axis.strides[0] == 1 and axis.size >= SQUARE]
    return across[0] if across and axes[-1].strides[1] == 1 and axes[-1].size >= SQUARE else None


def _best_innermost(rows: list[Axis], column: Axis) -> list[Axis]:
    """The rows, with the axis that the body walks last: one that reuses a strided operand's lines, or a long one."""
    strided = [view for view, stride in enumerate(column.strides) if abs(stride) > 1]
    reusing = [i for i, axis in enumerate(rows) if any(0 < abs(axis.strides[view]) < 16 for view in strided)]
    long = [i for i, axis in enumerate(rows) if axis.size >= FEW_ROWS]
    preferred = [i for i in reusing if i in long or column.size >= STRIDED_COLUMNS] or long[-1:]
    return [*without(rows, preferred[-1]), rows[preferred[-1]]] if preferred else rows


def _add_grid(schedule: Schedule, kernel: str, grid: Grid, blocks: Blocks, cycles: float, work: Map | Scatter) -> None:
    tasks, is_map = blocks.row_blocks * blocks.column_blocks, isinstance(work, Map)
    schedule.add(kernel, "grids.map_block", MapArguments(grid, blocks), tasks, cycles, work.writes, is_map)


def add_scatter(schedule: Schedule, node: Scatter) -> None:
    output, views = node.output, (node.source, node.index, node.output)
    if node.combine is not ReduceOp.LAST:
        add_map(schedule, storing(output, splat(node.combine.identity(output.dtype), output.dtype)), "fill")
    *rows, column = in_memory_order(axes_of(views, output.shape[:-1]), 2) or [Axis.unit(3)]
    along = Axis(node.source.shape[-1], tuple(view.strides[-1] for view in views))
    lanes = schedule.machine.lanes(output.dtype) if column.strides == (1, 0, 1) else 1
    body = Routine("vector.moves.scatter", (output.dtype.name, node.combine, lanes))
    grid = grid_of(body, views, rows, column, (*byte_strides(along, views), along.size, output.shape[-1]))
    width = STRIDED_COLUMNS if column.strides[2] == 1 else 1
    blocks = blocks_of(extent(rows), column.size, ceil_div(ELEMENTS_PER_TASK // 8, width * along.size), width)
    _add_grid(schedule, "scatter", grid, blocks, 4 * node.source.count, node)
