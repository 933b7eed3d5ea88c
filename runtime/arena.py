"""Places temporaries in one block of memory, which buffers share when their lifetimes do not overlap.

The first attempt goes through the steps in order, as an allocator would, with a best-fit free list. If that leaves
the arena well above the peak of live bytes, a second places the largest buffers first, each at the lowest offset that
is free for its whole lifetime. The smaller arena wins.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from tapegraph.opcodes.primitives.view import Buffer
from tapegraph.opcodes.sizes import round_up

# A cache line, and more than any vector access needs.
ALIGNMENT = 64
# An arena this near to the peak of live bytes is not worth a second attempt.
_CLOSE_ENOUGH = 1.02
# How many buffers the second attempt places one by one.
_MOST_SEARCHED = 4096


class _FreeList:
    """A best-fit allocator, which joins neighbouring holes."""

    def __init__(self) -> None:
        self.size = 0
        self._by_size: list[tuple[int, int]] = []
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, nbytes: int) -> int:
        fit = bisect_left(self._by_size, (nbytes, 0))
        start = self._by_size[fit][1] if fit < len(self._by_size) else self._start_of.get(self.size, self.size)
        end = self._remove(start) if start in self._end_of else start
        if start + nbytes < end:
            self._insert(start + nbytes, end)
        self.size = max(self.size, start + nbytes)
        return start

    def give_back(self, start: int, end: int) -> None:
        if end in self._end_of:
            end = self._remove(end)
        if start in self._start_of:
            start = self._start_of[start]
            self._remove(start)
        self._insert(start, end)

    def _insert(self, start: int, end: int) -> None:
        self._end_of[start], self._start_of[end] = end, start
        insort(self._by_size, (end - start, start))

    def _remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end], self._by_size[bisect_left(self._by_size, (end - start, start))]
        return end


class _Request(NamedTuple):
    """Room for a buffer, from the first step that uses it to the last."""

    first: int
    last: int
    nbytes: int


def place(lifetimes: Mapping[Buffer, tuple[int, int]], guard_bytes: int = 0) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size. A lifetime is the first and the last step that uses it.

    With guard bytes nothing is shared, and that many unused bytes lie around every buffer.
    """
    requests = [
        _Request(*span, round_up(max(1, buffer.nbytes + guard_bytes), ALIGNMENT)) for buffer, span in lifetimes.items()
    ]
    if guard_bytes:
        *offsets, size = accumulate((request.nbytes for request in requests), initial=round_up(guard_bytes, ALIGNMENT))
        return dict(zip(lifetimes, offsets, strict=True)), size
    offsets, size = _in_order_of_use(requests)
    if size > _CLOSE_ENOUGH * _peak(requests):
        offsets, size = min((offsets, size), _largest_first(requests), key=lambda placed: placed[1])
    return dict(zip(lifetimes, offsets, strict=True)), size


def _events(requests: Sequence[_Request]) -> Iterator[tuple[int, bool]]:
    """Each request's index twice, in order of time: when it is placed, and when it is released."""
    # A step's outputs are placed before its inputs are released: it reads them while it writes.
    events = [(first, False, -nbytes, index) for index, (first, _, nbytes) in enumerate(requests)]
    events += [(last, True, -nbytes, index) for index, (_, last, nbytes) in enumerate(requests)]
    return ((index, released) for _, released, _, index in sorted(events))


def _peak(requests: Sequence[_Request]) -> int:
    changes = (-requests[index].nbytes if released else requests[index].nbytes for index, released in _events(requests))
    return max(accumulate(changes), default=0)


def _in_order_of_use(requests: Sequence[_Request]) -> tuple[list[int], int]:
    """Offsets from a free list. It is fast, but a small, long-lived buffer can split a hole that a large one needs."""
    offsets, free = [0] * len(requests), _FreeList()
    for index, released in _events(requests):
        if released:
            free.give_back(offsets[index], offsets[index] + requests[index].nbytes)
        else:
            offsets[index] = free.take(requests[index].nbytes)
    return offsets, free.size


def _largest_first(requests: Sequence[_Request]) -> tuple[list[int], int]:
    """Each buffer goes as low as the larger ones allow. That is quadratic, so the smallest are placed apart, above."""
    order = sorted(range(len(requests)), key=lambda index: -requests[index].nbytes)
    large, small = order[:_MOST_SEARCHED], order[_MOST_SEARCHED:]
    # The start, the end and the lifetime of each that has been placed, from the lowest up.
    placed: list[tuple[int, int, int, int]] = []
    offsets = [0] * len(requests)
    for index in large:
        (first, last, nbytes), floor = requests[index], 0
        for start, end, since, until in placed:
            if since <= last and until >= first and end > floor:
                if start - floor >= nbytes:
                    break
                floor = end
        offsets[index] = floor
        insort(placed, (floor, floor + nbytes, first, last))
    top = max(end for _, end, _, _ in placed)
    above, extra = _in_order_of_use([requests[index] for index in small])
    for index, offset in zip(small, above, strict=True):
        offsets[index] = top + offset
    return offsets, top + extra
