"""The Numba kernels for copies, maps and reductions. Formulas and strides reach them through placeholders."""

from collections.abc import Callable
from typing import Any

from numpy import int32, int64

from tapegraph.runtime.cuda.codegen.intrinsics import (
    Pointer,
    apply_epilogue,
    apply_map,
    apply_rows,
    as_words,
    cuda,
    evaluate,
    exchange,
    fold,
    identities,
    inline,
    load_like,
    load_vec4,
    merge,
    pointer,
    select_item,
    shared_address,
    store_vec4,
)
from tapegraph.runtime.cuda.codegen.row_code import EXCHANGED_CELLS
from tapegraph.runtime.cuda.specs import COPIED_BYTES, THREADS, VEC4, WARP


@inline
def _copy(target: Pointer, source: Pointer, nbytes: int) -> None:
    index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    if (index + 1) * COPIED_BYTES <= nbytes:
        store_vec4(as_words(target), index * VEC4, load_vec4(as_words(source), index * VEC4))
    # The last bytes take a thread each, as each read may cross the bus.
    last = (nbytes & -COPIED_BYTES) + index
    if last < nbytes:
        target[last] = source[last]


def copy_two(
    target: Pointer, source: Pointer, nbytes: int, other_target: Pointer, other_source: Pointer, other_nbytes: int
) -> None:
    """A row of the grid for each copy."""
    if cuda.blockIdx.y:
        _copy(other_target, other_source, other_nbytes)
    else:
        _copy(target, source, nbytes)


def map_vec4s(vec4s: int) -> None:
    index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    if index < vec4s:
        apply_map(index)


def make_reduce(element: Any, totals: int) -> Callable[..., None]:
    """A thread holds a vec4 of each total, all in one tuple."""
    cells = totals * VEC4
    shared_cells, like = THREADS * cells, (element(0),) * cells

    def reduce(
        items: int,
        depth: int,
        span: int,
        lane_shift: int,
        lane_bits: int,
        along_depth: int,
        from_partials: int,
        partials: Pointer,
    ) -> None:
        """Threads whose numbers differ only in ``lane_bits`` bits from ``lane_shift`` on share an item.

        Each row of the grid takes ``span`` of the depth. With several rows, they leave partial results.
        """
        exchanged = pointer(cuda.shared.array(shared_cells, element, alignment=16))
        thread = cuda.threadIdx.x
        lane = (thread >> lane_shift) & ((1 << lane_bits) - 1)
        item = cuda.blockIdx.x * (THREADS >> lane_bits)
        item += (thread & ((1 << lane_shift) - 1)) + (thread >> (lane_shift + lane_bits) << lane_shift)
        total = identities(like)
        if item < items:
            select_item(item)
            index = cuda.blockIdx.y * span + lane
            end = min(depth, (cuda.blockIdx.y + 1) * span)
            while index < end:
                at = (index * items + item) * cells
                total = merge(total, load_like(like, partials, at) if from_partials else evaluate(like, index))
                index += 1 << lane_bits

        distance, width = int32(1 << lane_shift), int32(1 << (lane_shift + lane_bits))
        while distance < min(width, int32(WARP)):
            total = merge(total, exchange(total, distance))
            distance = int32(distance * 2)
        if distance < width:
            store_vec4(exchanged, thread * cells, total)
            cuda.syncthreads()
            other = distance
            while (lane == 0) & (other < width):
                total = merge(total, load_like(like, exchanged, (thread + other) * cells))
                other = int32(other + distance)

        if (lane == 0) & (item < items):
            if cuda.gridDim.y > 1:
                store_vec4(partials, (cuda.blockIdx.y * items + item) * cells, total)
            else:
                apply_epilogue(1, item, fold(total) if along_depth else total)

    return reduce


def map_rows(rows: int, vec4s: int, lane_bits: int) -> None:
    """``2**lane_bits`` neighbouring threads share a row, and take its vec4s in turn."""
    exchanged = pointer(cuda.shared.array(EXCHANGED_CELLS, int64))
    thread = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    row, lane = thread >> lane_bits, thread & ((1 << lane_bits) - 1)
    own = ((vec4s - lane - 1) >> lane_bits) + 1 if row < rows else 0
    apply_rows(min(row, rows - 1), lane, lane_bits, own, shared_address(exchanged))
