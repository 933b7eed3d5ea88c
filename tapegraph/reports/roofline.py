"""The most arithmetic and memory traffic that tapegraph reaches on a device, and a kernel's place under that roof."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from tapegraph.opcodes.dtypes import DType
from tapegraph.ops.products import linear
from tapegraph.reports.work import Work
from tapegraph.runtime.backend import Replay
from tapegraph.runtime.devices import Target
from tapegraph.runtime.executor import Executor
from tapegraph.tape import Tape, data_of

# A matrix's side, and a vector's bytes: enough to occupy every core, and to overflow every cache.
_GPU_SIZES, _CPU_SIZES = (4096, 256 << 20), (768, 64 << 20)
_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 3, 30, 0.3
_ATTEMPTS = 3
# A kernel with a lucky shape, or one that only reads, may beat the roof's own kernels by this much.
_SLACK = 1.3
# A small kernel finds its code and data colder than the roof's does, and so takes up to this many times as long.
_COLD_LAUNCH = 8

FEWER_FLOPS, CACHE, UNEXPLAINED = "fewer flops", "cache", "unexplained"


@dataclass(frozen=True)
class Roofline:
    dtype: str
    flops_per_second: float
    bytes_per_second: float
    # What a kernel with next to no work takes.
    launch_seconds: float
    # The size of the data that gave the bandwidth. Less may lie in a cache, and come faster.
    streamed_bytes: int
    # Whether the program's kernels still beat it, with no explanation, after it was measured again.
    contradicted: bool = False

    def least_seconds(self, flops: float, moved: float) -> float:
        return max(flops / self.flops_per_second, moved / self.bytes_per_second)

    def bound(self, flops: float, moved: int, seconds: float) -> str:
        """Which takes longest at best: the arithmetic, the traffic or the launch."""
        computing, moving = flops / self.flops_per_second, moved / self.bytes_per_second
        if max(computing, moving) < self.launch_seconds and seconds < _COLD_LAUNCH * self.launch_seconds:
            return "launch"
        return "compute" if computing > moving else "memory"

    def excuse(self, work: Work, seconds: float) -> str | None:
        """Why a kernel is well above the roof, or None if it is not."""
        most_flops, most_bytes = (_SLACK * seconds * rate for rate in (self.flops_per_second, self.bytes_per_second))
        multiplies_faster = work.product_dtype == self.dtype and work.fewest_flops > most_flops
        if multiplies_faster or work.bytes > max(most_bytes, self.streamed_bytes):
            return UNEXPLAINED
        return FEWER_FLOPS if work.flops > most_flops else CACHE if work.bytes > most_bytes else None


def roofline_over(target: Target, dtype: DType, kernels: Sequence[tuple[Work, float]]) -> Roofline:
    """Measured again while these kernels contradict it, as they do if other load slowed the roof's own."""
    roof = measure_roofline(target, dtype)
    for attempts_left in reversed(range(_ATTEMPTS)):
        if all(roof.excuse(work, seconds) != UNEXPLAINED for work, seconds in kernels if seconds):
            return roof
        if attempts_left:
            again = measure_roofline(target, dtype)
            roof = replace(
                roof,
                flops_per_second=max(roof.flops_per_second, again.flops_per_second),
                bytes_per_second=max(roof.bytes_per_second, again.bytes_per_second),
                launch_seconds=min(roof.launch_seconds, again.launch_seconds),
            )
    return replace(roof, contradicted=True)


def measure_roofline(target: Target, dtype: DType) -> Roofline:
    """From matrix products, from adding one long vector to another, and from adding two numbers."""
    side, vector_bytes = _GPU_SIZES if target.backend == "cuda" else _CPU_SIZES
    # The smaller product often ends before a busy machine interrupts it.
    sides, tape = (side, side // 2), Tape()
    for each in sides:
        a, b, c = (tape.state(f"{name}{each}", np.ones((each, each), dtype)) for name in "abc")
        with tape.record(f"multiply {each}"):
            c.copy_(linear(a, b))
    for count in (vector_bytes // dtype.itemsize, 1):
        x, y = (tape.state(f"{name}{count}", np.ones(count, dtype)) for name in "xy")
        with tape.record(f"add {count}"):
            y.copy_(x + y)
    data = data_of(tape)
    with closing(Executor(data, replace(target, memory_limit=None))) as executor:
        *products, addition, launch = (_best_seconds(executor.prepare(each, [])[1]) for each in data.programs.values())
    peak = max(2 * each**3 / seconds for each, seconds in zip(sides, products, strict=True))
    return Roofline(dtype.name, peak, 3 * vector_bytes / addition, launch, 3 * vector_bytes)


def _best_seconds(replay: Replay) -> float:
    """Of the main kernel alone, without what packs its operands. Other load only slows it, so the best run counts."""
    times: list[float] = []
    while len(times) < _FEWEST_RUNS or (len(times) < _MOST_RUNS and sum(times) < _SECONDS):
        times.append(max(replay.timed([])))
    return min(times)
