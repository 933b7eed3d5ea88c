"""Plans scatters. A thread owns a span of cells in one row, so it needs no atomics and keeps the order of the sums.

To find its entries, a thread scans all of its row's indices. Where many threads would do that, the indices are sorted
first, once for all rows that share them, and each thread searches for its own.
"""

from tapegraph.opcodes.dtypes import INT64
from tapegraph.opcodes.primitives.nodes import ReduceOp, Scatter
from tapegraph.opcodes.primitives.view import Buffer, View, allocate
from tapegraph.opcodes.sizes import ceil_div
from tapegraph.runtime.cuda.planning.arguments import Arguments, by_stride, require_indexable, walk_along
from tapegraph.runtime.cuda.planning.steps import BUSY_THREADS, Launch
from tapegraph.runtime.cuda.specs import MERGED_RUNS, SORTED_RUN, THREADS, KernelTemplate

# Scanning is kept if it reads at most this many indices for each entry and cell.
MAX_SCANS = 16
# More threads than this for a row would only add scans.
MAX_SCANNING_THREADS = 1024
# The most cells that share a search. With more, frequent neighbours, such as a text's commonest tokens, would all fall
# to one thread.
MAX_SEARCHED_SPAN = 8


def scatter_launches(node: Scatter) -> list[Launch]:
    count, cells = require_indexable(node.source.shape[-1]), node.output.shape[-1]
    rows, clears = node.output.count // cells, node.combine is not ReduceOp.LAST
    span = ceil_div(cells, min(ceil_div(BUSY_THREADS, rows), MAX_SCANNING_THREADS, cells if clears else count))
    index, sorting, reads = node.index, list[Launch](), count
    if ceil_div(cells, span) * count > MAX_SCANS * (count + cells * clears):
        index, sorting = _sorted_keys(node)
        span = min(ceil_div(cells * rows, BUSY_THREADS), MAX_SEARCHED_SPAN) if clears else span
        reads = count.bit_length()
    views, threads = (node.source, index, node.output), require_indexable(rows * ceil_div(cells, span))
    buffers, steps = [view.buffer for view in views], [view.strides[-1] for view in views]
    scatter = Launch(
        "scatter",
        node.commands,
        buffers[:2],
        node.writes,
        KernelTemplate("scatter", node.output.dtype),
        (ceil_div(threads, THREADS), 1),
        (*buffers, *steps, rows, count, cells, span, clears, bool(sorting)),
        (Arguments(views, (walk_along(views, by_stride(node.output, range(node.output.rank - 1))),)),),
        rows * (cells * clears + count) + threads * reads,
        node.combine,
    )
    return [*sorting, scatter]


def _sorted_keys(node: Scatter) -> tuple[View, list[Launch]]:
    """A merge sort of each distinct row of indices. Its keys hold a cell and a position, which makes it stable."""
    *outer, count = node.index.shape
    shape = *(size if stride else 1 for size, stride in zip(outer, node.index.strides, strict=False)), count
    index, keys = node.index.restride(shape, node.index.strides), allocate(shape, INT64)
    total, depth = require_indexable(keys.count), min(count, SORTED_RUN).bit_length()

    def launch(template: str, source: Buffer, blocks: int, scalars: tuple[int, ...], *arguments: Arguments) -> Launch:
        return Launch(
            "sort",
            node.commands,
            [source],
            [keys.buffer],
            KernelTemplate(template, INT64),
            (blocks, 1),
            (source, keys.buffer, count, *scalars),
            arguments,
            total * depth * depth * MERGED_RUNS,
        )

    rows = Arguments((index, keys), (walk_along((index, keys), range(len(outer))),))
    blocks, scalars = total // count * ceil_div(count, SORTED_RUN), (index.strides[-1], node.output.shape[-1])
    launches, run = [launch("sort_runs", index.buffer, blocks, scalars, rows)], SORTED_RUN
    while run < count:
        runs, keys = keys, allocate(shape, INT64)
        launches.append(launch("merge_runs", runs.buffer, ceil_div(total, THREADS), (total, run)))
        run *= MERGED_RUNS
    return keys.broadcast(node.index.shape), launches
