"""Collects a node's calls, and decides how many threads and tasks each gets."""

from collections.abc import Callable, Iterable, Sequence, Set

from tapegraph.opcodes.primitives.view import Buffer
from tapegraph.opcodes.sizes import ceil_div
from tapegraph.runtime.cpu.arguments import Blocks, Word
from tapegraph.runtime.cpu.calls import Call, Routine, laid_out, owner_of
from tapegraph.runtime.cpu.machine import Machine
from tapegraph.runtime.selection import Selection

# Less work than this is done sooner than another thread can fetch its operands and report back.
CYCLES_PER_THREAD = 10_000
# Spare tasks let a fast thread take over from a slow one.
TASKS_PER_THREAD = 4
# The cycles leave out cache misses and unaligned loads, which the usual way of doing a thing has fewest of.
UNUSUAL_HANDICAP = 1.15


class Schedule(Selection[Call]):
    def __init__(self, machine: Machine, threads: int, constant_buffers: Set[Buffer]) -> None:
        super().__init__()
        self.machine, self.threads, self.constant_buffers = machine, threads, constant_buffers
        # The copies that its own steps make of constant buffers.
        self.constant_copies: set[Buffer] = set()

    @property
    def cycles(self) -> float:
        return sum(call.cycles for call in self.steps)

    def is_constant(self, buffer: Buffer) -> bool:
        return owner_of(buffer) in self.constant_buffers or buffer in self.constant_copies

    def threads_for(self, cycles: float) -> int:
        return max(1, min(self.threads, int(cycles / CYCLES_PER_THREAD)))

    def tasks_for(self, cycles: float) -> int:
        threads = self.threads_for(cycles)
        return 1 if threads == 1 else threads * min(TASKS_PER_THREAD, int(cycles / threads / CYCLES_PER_THREAD))

    def add(
        self,
        kernel: str,
        loop: str,
        arguments: Word,
        tasks: int,
        cycles: float,
        writes: Sequence[Buffer],
        element_wise: bool = False,
    ) -> None:
        flat, threads = laid_out(arguments), min(tasks, self.threads_for(cycles))
        reads, routine = [buffer for buffer in flat.buffers if buffer not in writes], Routine(f"loops.{loop}")
        self.steps.append(Call(kernel, routine, tasks, threads, element_wise, cycles, (), flat, reads, list(writes)))

    def add_cheapest(self, ways: Iterable[Callable[["Schedule"], None]]) -> None:
        """Try each way on a schedule of its own, and take the cheapest one's steps. The first is the usual way."""
        trials = []
        for way in ways:
            trials.append(trial := Schedule(self.machine, self.threads, self.constant_buffers))
            trial.constant_copies = self.constant_copies
            way(trial)
        best = min(trials, key=lambda trial: trial.cycles * (1 if trial is trials[0] else UNUSUAL_HANDICAP))
        self.steps += best.steps
        self.copies |= best.copies


def blocks_of(rows: int, columns: int, block_rows: int, block_columns: int, by_columns: bool = False) -> Blocks:
    counts = ceil_div(rows, block_rows), ceil_div(columns, block_columns)
    return Blocks(rows, columns, block_rows, block_columns, *counts, by_columns)
