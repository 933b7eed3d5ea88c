"""Runs a table of steps on a work-stealing thread pool.

The calling thread deals a step's chunks into one queue for each thread. A thread empties its own, then steals from the
far end of the others. Nobody waits for a thread that has claimed nothing, so a worker that is asleep, short of a core
or lost in a fork only costs speed. A task's result does not depend on who runs it.
"""

from tapegraph.runtime.cpu.arguments import (
    POOL_BUSY,
    POOL_FINISHED,
    POOL_QUEUES,
    POOL_ROW,
    POOL_THREADS,
    QUEUE_PITCH,
    TableRow,
)
from tapegraph.runtime.cpu.loops.grids import share
from tapegraph.runtime.cpu.loops.native import (
    atomic_add,
    atomic_load,
    atomic_store,
    call,
    compare_and_swap,
    inline,
    pause,
    read,
    words,
    yield_core,
)

ROW_BYTES = 8 * len(TableRow._fields)
SPINS_BEFORE_YIELD, SPINS_BEFORE_SLEEP = 1000, 3000
# A queue is one word: its first chunk times this, plus its end.
FRONT = 1 << 32


@inline
def _back_off(spins: int) -> None:
    if spins < SPINS_BEFORE_YIELD:
        pause()
    else:
        yield_core()  # The thread that has the work may need this core.


@inline
def _claim(queue: int, from_front: bool) -> int:
    """Take a chunk from a queue, or -1 if the queue is empty."""
    while True:
        state: int = atomic_load(queue)
        first, end = state >> 32, state & (FRONT - 1)
        if first >= end:
            return -1
        if compare_and_swap(queue, state, state + FRONT if from_front else state - 1):
            return first if from_front else end - 1


@inline
def _work(pool: int, thread: int) -> None:
    threads, finished = words(pool + POOL_THREADS)[0], 0
    for distance in range(threads):
        owner = thread + distance - (threads if thread + distance >= threads else 0)
        while True:
            chunk = _claim(pool + POOL_QUEUES + owner * QUEUE_PITCH, distance == 0)
            if chunk < 0:
                break
            # Read after the claim: the calling thread cannot move on while a claimed chunk is unfinished.
            row = read(TableRow, atomic_load(pool + POOL_ROW))
            first, end = share(row.tasks, chunk, row.chunks)
            for task in range(first, end):
                call(row.routine, (row.arguments, task, thread))
            finished += 1
    if finished:
        atomic_add(pool + POOL_FINISHED, finished)


def run_steps(pool: int, table: int, steps: int) -> None:
    for step in range(steps):
        row = read(TableRow, table + step * ROW_BYTES)
        if row.threads == 1:
            for task in range(row.tasks):
                call(row.routine, (row.arguments, task, 0))
            continue
        atomic_store(pool + POOL_ROW, table + step * ROW_BYTES)
        goal, spins = atomic_load(pool + POOL_FINISHED) + row.chunks, 0
        for thread in range(row.threads):
            first, end = share(row.chunks, thread, row.threads)
            atomic_store(pool + POOL_QUEUES + thread * QUEUE_PITCH, first * FRONT + end)
        _work(pool, 0)
        while atomic_load(pool + POOL_FINISHED) != goal:
            _back_off(spins)
            spins += 1
    atomic_store(pool + POOL_BUSY, 0)


def run_worker(pool: int, thread: int) -> None:
    """A worker's loop. It returns, so that the worker can sleep, once no replay has run for a moment."""
    spins = 0
    while spins < SPINS_BEFORE_SLEEP or atomic_load(pool + POOL_BUSY):
        state = atomic_load(pool + POOL_QUEUES + thread * QUEUE_PITCH)
        if state >> 32 < state & (FRONT - 1):
            _work(pool, thread)
            spins = 0
        _back_off(spins)
        spins += 1
