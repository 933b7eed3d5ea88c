"""The machine's float32 multiply-add rate: a full tile whose operands never leave the first-level cache."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tapegraph.opcodes.dtypes import FLOAT32
from tapegraph.runtime.cpu.arguments import Depth, Run
from tapegraph.runtime.cpu.calls import Routine
from tapegraph.runtime.cpu.loader import native_function
from tapegraph.runtime.cpu.machine import host_machine
from tapegraph.runtime.cpu.steps.tiling import choose_tile
from tapegraph.runtime.host import HostBlock

STEPS = 10_000_000


def peak_flops(threads):
    # A prefetch would run on through unmapped pages, and slow the tile.
    tile = choose_tile(host_machine(), FLOAT32, 768, 768).tile._replace(prefetches=0)
    multiply = native_function(Routine("vector.tiles.multiply", (tile,)), 12, host_machine())
    depth = np.array([*Depth(0, 0, 1, 0), *Run(0, 0, 0, 0, STEPS)])

    def spin(_):
        block = HostBlock(8192)
        block.bytes[:] = 0
        zeros = block.address
        multiply(zeros, zeros, 1, zeros, 0, depth.ctypes.data, zeros + 4096, 256, 0, zeros, 0, 0)

    def seconds(pool):
        start = time.perf_counter()
        list(pool.map(spin, range(threads)))
        return time.perf_counter() - start

    with ThreadPoolExecutor(threads) as pool:
        return 2 * tile.rows * tile.vectors * tile.lanes * STEPS * threads / min(seconds(pool) for _ in range(9))
