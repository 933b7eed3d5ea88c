"""A plan bound to memory and to the thread pool."""

import time
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.primitives.view import Buffer, PersistentBuffer
from tapegraph.runtime.cpu.table import Table
from tapegraph.runtime.cpu.thread_pool import ThreadPool
from tapegraph.runtime.host import HostBlock, host_array
from tapegraph.runtime.plan import Plan
from tapegraph.runtime.plan_memory import PlanMemory

# An input or result of this size or more is used in place, which is then quicker than copying it.
BORROWED_BYTES = 1 << 15
# How long one native call lasts, if the plan allows: about a tenth of a second.
SEGMENT_CYCLES = 300_000_000


class CpuReplay:
    def __init__(self, pool: ThreadPool, plan: Plan, memory: PlanMemory) -> None:
        self._pool, self._memory = pool, memory
        self._packing, self._table = (
            Table(steps, memory.address, plan.target.machine) for steps in (plan.packing, plan.steps)
        )
        self.nbytes = self._packing.nbytes + self._table.nbytes
        self._segments = [(self._table.row_address(start), stop - start) for start, stop in segments(plan)]
        relocators = self._table.relocators(_borrowed_buffers(plan), plan.graph.owners)
        self._inputs, self._returned = (
            [(host_array(memory, view.buffer).reshape(view.shape), relocators.get(view.buffer)) for view in views]
            for views in (plan.inputs, plan.returned)
        )

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        made = self._begin(inputs)
        for first_row, steps in self._segments:
            self._pool.run(first_row, steps, self._table.parallel)
        return [made[index] if move else slot.copy() for index, (slot, move) in enumerate(self._returned)]

    def timed(self, inputs: Sequence[Array]) -> list[float]:
        made, seconds = self._begin(inputs), []
        for step in range(self._table.steps):
            start = time.perf_counter()
            self._pool.run(self._table.row_address(step), 1, self._table.parallel)
            seconds.append(time.perf_counter() - start)
        del made  # The steps were writing there until now.
        return seconds

    def _pack(self, steps: Sequence[int]) -> None:
        for step in steps:
            self._pool.run(self._packing.row_address(step), 1, self._packing.parallel)

    def _begin(self, inputs: Sequence[Array]) -> dict[int, Array]:
        """Hand the inputs to the steps. Returns the new arrays that they will write, by position among the results."""
        self._memory.begin_run(self._pack)
        for (slot, move), array in zip(self._inputs, inputs, strict=True):
            if move is None or not (array.flags.c_contiguous and array.flags.aligned):
                slot[...] = array
                array = slot
            if move:
                move(array.ctypes.data)
        made = {}
        for index, (slot, move) in enumerate(self._returned):
            if move:
                block = HostBlock(slot.nbytes)
                move(block.address)
                made[index] = np.ndarray(slot.shape, slot.dtype, block.bytes)
        return made

    def close(self) -> None:
        """It holds nothing of its own."""


def segments(plan: Plan) -> list[tuple[int, int]]:
    """The start and stop of the steps of each native call. Python notices Ctrl-C only between those calls.

    The last one holds every write to a persistent tensor, so an interrupted run changes all of them or none.
    """
    starts, cycles = [0], 0.0
    for position, step in enumerate(plan.steps):
        if cycles >= SEGMENT_CYCLES:
            starts.append(position)
            cycles = 0
        if any(isinstance(plan.graph.owners.get(buffer, buffer), PersistentBuffer) for buffer in step.writes):
            break
        cycles += step.cycles / step.threads
    return list(pairwise([*starts, len(plan.steps)]))


def _borrowed_buffers(plan: Plan) -> list[Buffer]:
    """The large inputs and results that are only one or the other. With guard bytes, all must stay in the arena."""
    if plan.target.guard_bytes:
        return []
    roles = Counter([*(view.buffer for view in plan.inputs), *plan.graph.returned])
    views = *plan.inputs, *plan.graph.results.values()
    return [view.buffer for view in views if roles[view.buffer] == 1 and view.buffer.nbytes >= BORROWED_BYTES]
