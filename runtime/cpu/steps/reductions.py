"""Reductions, and the second stage of any kernel that splits its depth.

Vector lanes run either along the reduced axes, to be combined at the end, or along the results, with one result in
each lane. The choice falls on whichever reads memory contiguously.
"""

from collections.abc import Sequence
from dataclasses import replace

from tapegraph.opcodes.dtypes import DType
from tapegraph.opcodes.primitives.formula import Map, flatten, storing
from tapegraph.opcodes.primitives.nodes import Reduce, ReduceOp
from tapegraph.opcodes.primitives.view import Axis, View, allocate, coalesce
from tapegraph.opcodes.sizes import ceil_div
from tapegraph.runtime.cpu.arguments import BLOCK_BYTES, MAX_OPERANDS, TERMS_PER_LANE, Grid, ReduceArguments
from tapegraph.runtime.cpu.calls import Routine
from tapegraph.runtime.cpu.steps.axes import (
    access_along,
    axes_of,
    axes_table,
    byte_strides,
    cheapest_axis,
    cycles_per_element,
    even_block,
    extent,
    in_memory_order,
    origins,
    without,
)
from tapegraph.runtime.cpu.steps.grids import as_word, constant_words, formula_grid, needs_own_pass, weight_of
from tapegraph.runtime.cpu.steps.maps import add_map
from tapegraph.runtime.cpu.steps.schedule import Schedule, blocks_of

# Sums are taken in three levels, so that rounding errors stay near those of a pairwise sum.
RUNS_PER_PART = 256
MAX_COLUMNS = 512
CALL_CYCLES = 60


class EpiloguePlan:
    """Where a kernel's results go: through the epilogue, or first to memory if they are partial or lie badly for it.

    The axes are the kernel's rows and then its columns, with the strides of the epilogue's views.
    """

    def __init__(self, schedule: Schedule, epilogue: Map, axes: Sequence[Axis], parts: int, dtype: DType) -> None:
        self._schedule, self._epilogue, self._axes = schedule, epilogue, axes
        self._stored = None
        if parts > 1 or needs_own_pass(schedule, epilogue, axes):
            self._stored = allocate([parts, *(axis.size for axis in axes)], dtype)
            epilogue = storing(self._stored)
            axes = [Axis(size, (stride,)) for size, stride in zip(epilogue.shape, self._stored.strides, strict=True)]
        self.grid = formula_grid(schedule, epilogue, axes[:-1], axes[-1])
        self.writes = epilogue.writes
        rows = coalesce(axes[:-1]) or [Axis.unit(1)]
        only_stores = len(epilogue.formula.terms) == len(epilogue.views) == len(rows) == axes[-1].strides[0] == 1
        # The output and its stride from row to row, if the results just go into one matrix.
        self.matrix = (epilogue.outputs[0], rows[0].strides[0]) if only_stores else None

    @property
    def is_fused(self) -> bool:
        """Whether the grid is the epilogue itself, and not a store for ``finish`` to read."""
        return self._stored is None

    def finish(self, combine: ReduceOp) -> None:
        if self._stored is None:
            return
        shape, count = self._stored.shape[1:], len(self._epilogue.inputs)
        strides = zip(*(axis.strides for axis in self._axes), strict=True)
        views = tuple(view.restride(shape, each) for view, each in zip(self._epilogue.views, strides, strict=True))
        reordered = replace(self._epilogue, shape=shape, inputs=views[:count], outputs=views[count:])
        finish_parts(self._schedule, combine, self._stored.permute(*range(1, self._stored.rank), 0), reordered)


def finish_parts(schedule: Schedule, combine: ReduceOp, parts: View, epilogue: Map) -> None:
    """Combine over the last axis, and apply the epilogue."""
    total = parts.select(-1, 0)
    if parts.shape[-1] > 1:
        core = Reduce(combine, flatten([parts], parts.shape))
        if total.order == epilogue.outputs[0].order:
            add_reduction(schedule, core, epilogue, "combine")
            return
        total = allocate(total.shape, total.dtype, total.order)
        add_reduction(schedule, core, storing(total), "combine")
    add_map(schedule, epilogue.with_core(total), "unpack")


class Reduction:
    """How a reduction would be walked, and at what cost."""

    def __init__(self, core: Reduce, epilogue: Map, lanes: int) -> None:
        self.views: Sequence[View] = core.source.inputs
        everything, weight = (*self.views, *epilogue.views), weight_of(core.source) + 1
        self.source, self.result = slice(len(self.views)), slice(len(self.views), None)
        kept = _merged_for_source(axes_of(everything, epilogue.shape), self.views) or [Axis.unit(len(everything))]
        depth = _merged_for_source(axes_of(self.views, core.source.shape, len(epilogue.shape)), self.views)
        depth = depth or [Axis.unit(len(self.views))]
        column = cheapest_axis([axis.of(self.source) for axis in kept], self.views, lanes, weight)
        run = cheapest_axis(depth, self.views, lanes, weight)
        within = cycles_per_element(kept[column].of(self.source), self.views, lanes, weight + 2)
        across = cycles_per_element(depth[run], self.views, lanes, weight + 2) + 12 / depth[run].size
        self.across_lanes = across < within
        if self.across_lanes:
            column = cheapest_axis([axis.of(self.result) for axis in kept], epilogue.views, lanes, 1)
        else:
            run = max(reversed(range(len(depth))), key=lambda axis: min(depth[axis].size, 8))
        self.rows, self.column = without(kept, column), kept[column]
        self.depth = [*without(depth, run), depth[run]]
        each = min(within, across) + CALL_CYCLES / (self.column.size * depth[run].size)
        self.cycles = extent(kept) * (extent(depth) * each + (1 + weight_of(epilogue)) / lanes)


def _merged_for_source(axes: Sequence[Axis], views: Sequence[View]) -> list[Axis]:
    """The axes in the memory order of the largest view that is read, merged where possible."""
    if not views:
        return list(axes)
    return in_memory_order(axes, max(range(len(views)), key=lambda i: views[i].in_memory * views[i].buffer.count))


def add_reduction(schedule: Schedule, core: Reduce, epilogue: Map, kernel: str = "reduce") -> None:
    lanes, (dtype,) = schedule.machine.formula_lanes, core.source.result_dtypes
    walk = Reduction(core, epilogue, lanes)
    rows, columns, depth = extent(walk.rows), walk.column.size, extent(walk.depth)
    longest_run = TERMS_PER_LANE * (lanes if walk.across_lanes else 1)
    wanted = schedule.tasks_for(walk.cycles)
    width = even_block(columns, MAX_COLUMNS, lanes)
    parts = ceil_div(depth, RUNS_PER_PART * min(longest_run, walk.depth[-1].size))
    if not (walk.across_lanes and columns >= wanted * lanes):
        parts = max(parts, min(ceil_div(wanted, rows * ceil_div(columns, width)), depth // longest_run))
    width = even_block(columns, min(width, ceil_div(columns, ceil_div(wanted, rows * parts))), lanes)
    tallest = BLOCK_BYTES // 4 // (width * dtype.itemsize)
    height = even_block(rows, min(tallest, ceil_div(rows, ceil_div(wanted, parts * ceil_div(columns, width)))))
    blocks = blocks_of(rows, columns, height, width)

    output = EpiloguePlan(
        schedule, epilogue, [axis.of(walk.result) for axis in (*walk.rows, walk.column)], parts, dtype
    )
    arguments = ReduceArguments(
        source=_source_grid(core, walk, lanes),
        depth_axes=axes_table(walk.depth, walk.views),
        depth=depth,
        parts=parts,
        longest_run=longest_run,
        identity=as_word(core.combine.identity(dtype), dtype),
        itemsize=dtype.itemsize,
        blocks=blocks,
        epilogue=output.grid,
    )
    tasks = parts * blocks.row_blocks * blocks.column_blocks
    schedule.add(kernel, "reductions.reduce_block", arguments, tasks, walk.cycles, output.writes)
    output.finish(core.combine)


def _source_grid(core: Reduce, walk: Reduction, lanes: int) -> Grid:
    views, column, run = walk.views, walk.column.of(walk.source), walk.depth[-1]
    assert len(views) <= MAX_OPERANDS
    name, cross, along = ("across", column, run) if walk.across_lanes else ("within", run, column)
    body = Routine(
        f"vector.formulas.combine_{name}_lanes", (core.source.formula, access_along(along), lanes, core.combine)
    )
    layout = *byte_strides(cross, views), *byte_strides(along, views), *constant_words(core.source)
    row_axes = axes_table([axis.of(walk.source) for axis in walk.rows], views)
    return Grid(0, body, len(views), (*origins(views), *byte_strides(column, views)), row_axes, layout)
