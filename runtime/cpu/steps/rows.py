"""Row-wise maps, such as a softmax or a norm. A task takes whole rows."""

from collections.abc import Sequence

from tapegraph.opcodes.primitives.formula import Map
from tapegraph.opcodes.primitives.view import Axis
from tapegraph.opcodes.sizes import ceil_div
from tapegraph.runtime.cpu.arguments import SAVED_COLUMNS, Grid, MapArguments
from tapegraph.runtime.cpu.calls import Routine
from tapegraph.runtime.cpu.steps.axes import (
    access_along,
    axes_of,
    cycles_per_element,
    even_block,
    extent,
    in_memory_order,
)
from tapegraph.runtime.cpu.steps.grids import constant_words, grid_of, weight_of
from tapegraph.runtime.cpu.steps.maps import BYTES_PER_CYCLE, ELEMENTS_PER_TASK
from tapegraph.runtime.cpu.steps.schedule import Schedule, blocks_of

# Shorter rows leave most lanes empty. Longer ones outgrow the second-level cache, and are too few to share out.
ROW_LENGTHS = range(8, (1 << 16) + 1)
# Combining a vector's lanes, and waiting for that.
PASS_CYCLES = 25


def _along_row(source: Map) -> Axis:
    return Axis(source.shape[-1], tuple(view.strides[-1] for view in source.views))


def row_grid(schedule: Schedule, source: Map, rows: Sequence[Axis]) -> Grid:
    column = _along_row(source)
    parameters = (
        source.formula,
        access_along(column),
        schedule.machine.formula_lanes,
        column.size <= SAVED_COLUMNS,
    )
    return grid_of(Routine("vector.rows.store", parameters), source.views, rows, column, constant_words(source))


def row_cycles(schedule: Schedule, source: Map) -> float:
    """For one row that is in the cache."""
    column, passes = _along_row(source), max(source.formula.passes_before())
    each = cycles_per_element(column, source.views, schedule.machine.formula_lanes, weight_of(source) + 2 * passes)
    return column.size * each + passes * PASS_CYCLES


def add_rows(schedule: Schedule, source: Map) -> None:
    views, column = source.views, _along_row(source)
    rows = in_memory_order(axes_of(views, source.shape[:-1]), len(source.inputs))
    moved = sum(view.dtype.itemsize for view in views if view.distinct == view.count)
    cycles = extent(rows) * (row_cycles(schedule, source) + column.size * moved / BYTES_PER_CYCLE)
    height = min(ceil_div(ELEMENTS_PER_TASK, column.size), ceil_div(extent(rows), schedule.tasks_for(cycles)))
    blocks = blocks_of(extent(rows), column.size, even_block(extent(rows), height), column.size)
    arguments = MapArguments(row_grid(schedule, source, rows), blocks)
    schedule.add("rows", "grids.map_block", arguments, blocks.row_blocks, cycles, source.writes)
