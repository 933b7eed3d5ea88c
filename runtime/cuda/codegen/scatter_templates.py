"""The Numba kernels for a scatter, and for sorting its indices.

A key has an entry's cell in its upper 32 bits and its position in the lower, so sorted keys list each cell's entries in
their first order.
"""

from numpy import int32, int64, uint32

from tapegraph.runtime.cuda.codegen.intrinsics import (
    Integer,
    Pointer,
    combine,
    cuda,
    divmod32,
    identity,
    inline,
    locate,
    pointer,
)
from tapegraph.runtime.cuda.specs import MERGED_RUNS, SORTED_RUN, THREADS

_POSITION = 2**32 - 1
_LAST_KEY = 2**63 - 1
# A cell's terms are added one after the other, but this many are loaded at once.
_LOADED_AT_ONCE = 8


@inline
def _first_from(keys: Pointer, start: int, end: Integer, key: int) -> int:
    """Where in ``keys[start:end]``, which are sorted, the first that is at least ``key`` lies."""
    low, high = int64(start), int64(end)
    while low < high:
        middle = (low + high) >> 1
        if keys[middle] < key:
            low = middle + 1
        else:
            high = middle
    return int(low)


def sort_runs(indices: Pointer, keys: Pointer, count: int, index_step: int, cells: int) -> None:
    """A block sorts one run of one row, with a bitonic network. An index that is out of range goes to the end."""
    held = pointer(cuda.shared.array(SORTED_RUN, int64))
    row, run = divmod32(cuda.blockIdx.x, uint32(count - 1) // SORTED_RUN + 1)
    index_at, key_at, _ = locate(0, row)
    first, size = run * SORTED_RUN, 1
    length = min(count - first, SORTED_RUN)
    while size < length:
        size *= 2
    place = int64(cuda.threadIdx.x)
    while place < size:
        key = _LAST_KEY
        if place < length:
            cell = indices[index_at + (first + place) * index_step]
            key = (cell if (cell >= 0) & (cell < cells) else cells) << 32 | first + place
        held[place] = key
        place += THREADS
    width = 2
    while width <= size:
        distance = width >> 1
        while distance:
            cuda.syncthreads()
            pair = int64(cuda.threadIdx.x)
            while 2 * pair < size:
                low = 2 * pair - (pair & (distance - 1))
                a, b = held[low], held[low + distance]
                if (a > b) == (low & width == 0):
                    held[low], held[low + distance] = b, a
                pair += THREADS
            distance >>= 1
        width *= 2
    cuda.syncthreads()
    place = int64(cuda.threadIdx.x)
    while place < length:
        keys[key_at + first + place] = held[place]
        place += THREADS


def merge_runs(runs: Pointer, merged: Pointer, count: int, total: int, length: int) -> None:
    """A thread moves one key to its rank among the neighbouring runs of its row, which have this length."""
    own = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    if own < total:
        position = divmod32(own, count)[1]
        row, key = own - position, runs[own]
        start = row + (divmod32(position, length)[0] & -MERGED_RUNS) * length
        end, rank = min(row + count, start + MERGED_RUNS * length), start
        while start < end:
            is_own = (start <= own) & (own < start + length)
            rank += (own if is_own else _first_from(runs, start, min(start + length, end), key)) - start
            start += length
        merged[rank] = key


def scatter(
    source: Pointer,
    indices: Pointer,
    output: Pointer,
    source_step: int,
    index_step: int,
    output_step: int,
    rows: int,
    count: int,
    cells: int,
    span: int,
    clears: int,
    are_keys: int,
) -> None:
    """Neighbouring threads have the same span of neighbouring rows. ``indices`` may be sorted keys."""
    part, row = divmod32(cuda.blockIdx.x * THREADS + cuda.threadIdx.x, rows)
    first, end = part * span, min(cells, (part + 1) * span)
    if first >= cells:
        return
    source_at, index_at, output_at = locate(0, row)
    for cell in range(first, end if clears else first):
        output[output_at + cell * output_step] = identity(output)
    if not are_keys:
        for entry in range(count):
            cell = indices[index_at + entry * index_step]
            if (cell >= first) & (cell < end):
                at = output_at + cell * output_step
                output[at] = combine(output[at], source[source_at + entry * source_step])
        return

    stop = int32(index_at + count)
    entry = _first_from(indices, index_at, stop, first << 32)
    while entry < stop and indices[entry] >> 32 < end:
        cell, total = indices[entry] >> 32, identity(output)
        while entry + _LOADED_AT_ONCE <= stop and indices[entry + _LOADED_AT_ONCE - 1] >> 32 == cell:
            for ahead in range(_LOADED_AT_ONCE):
                total = combine(total, source[source_at + (indices[entry + ahead] & _POSITION) * source_step])
            entry += _LOADED_AT_ONCE
        while entry < stop and indices[entry] >> 32 == cell:
            total = combine(total, source[source_at + (indices[entry] & _POSITION) * source_step])
            entry += 1
        output[output_at + cell * output_step] = total
