"""Lays steps out in memory, with real addresses, for the thread pool to run."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate

import numpy as np

from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.primitives.view import Buffer
from tapegraph.runtime.cpu.arguments import ZEROS_BYTES, TableRow
from tapegraph.runtime.cpu.calls import Call, Layout
from tapegraph.runtime.cpu.loader import address_of
from tapegraph.runtime.cpu.machine import Machine

# Enough chunks to even out threads that run at different speeds, and few enough that claiming costs nothing.
CHUNKS_PER_THREAD = 16
_ROW_WORDS = len(TableRow._fields)
# What a layout takes as Python's objects, for each of its words.
_LAYOUT_WORD_BYTES = 40


class Table:
    """A row for each step, and then each step's arguments."""

    def __init__(self, steps: Sequence[Call], locate: Callable[[Buffer], int], machine: Machine) -> None:
        ends = list(accumulate((len(step.arguments.layout.words) for step in steps), initial=len(steps) * _ROW_WORDS))
        self._words, self._steps, self._starts = np.empty(ends[-1], np.int64), steps, ends[:-1]
        self.address: int = self._words.ctypes.data
        rows: list[int] = []
        words: list[int] = []
        # By the identity of a layout, which repeated steps share: its words with the addresses of its routines.
        linked: dict[int, list[int]] = {}
        for step, start in zip(steps, self._starts, strict=True):
            (layout, buffers), address = step.arguments, self.address + 8 * start
            if id(layout) not in linked:
                linked[id(layout)] = _linked(layout, machine)
            own = linked[id(layout)].copy()
            for index in layout.links:
                own[index] += address
            for index, slot in layout.places:
                own[index] += locate(buffers[slot])
            words += own
            chunks = min(step.tasks, step.threads * CHUNKS_PER_THREAD)
            rows += TableRow(address_of(step.routine, machine), address, step.tasks, chunks, step.threads)
        self._words[:] = rows + words
        self.nbytes = self._words.nbytes + _LAYOUT_WORD_BYTES * sum(map(len, linked.values()))
        self.steps = len(steps)
        self.parallel = any(step.threads > 1 for step in steps)

    def row_address(self, step: int) -> int:
        return self.address + step * 8 * _ROW_WORDS

    def relocators(
        self, buffers: Sequence[Buffer], owners: Mapping[Buffer, Buffer]
    ) -> dict[Buffer, Callable[[int], None]]:
        """For each buffer, a function that moves it to an address, with those that share its memory."""
        uses: dict[Buffer, list[tuple[int, int]]] = {owners.get(buffer, buffer): [] for buffer in buffers}
        for step, start in zip(self._steps, self._starts, strict=True) if buffers else ():
            layout, own = step.arguments
            for index, slot in layout.places:
                if (places := uses.get(owners.get(own[slot], own[slot]))) is not None:
                    places.append((start + index, layout.words[index]))
        words = self._words.data

        def move(places: list[tuple[int, int]], address: int) -> None:
            for index, offset in places:
                words[index] = address + offset

        return {buffer: partial(move, uses[owners.get(buffer, buffer)]) for buffer in buffers}


@cache
def _zeros() -> Array:
    """The block that padding is read from. It is never written, so it takes no physical memory."""
    return np.zeros(ZEROS_BYTES, np.uint8)


def _linked(layout: Layout, machine: Machine) -> list[int]:
    words = list(layout.words)
    for index, routine in layout.routines:
        words[index] += address_of(routine, machine)
    for index in layout.zeros:
        words[index] += _zeros().ctypes.data
    return words
