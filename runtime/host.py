"""Memory in the host's own address space, for the back ends that run there."""

import numpy as np

from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.errors import DeviceError
from tapegraph.opcodes.primitives.view import Buffer
from tapegraph.runtime.arena import ALIGNMENT
from tapegraph.runtime.plan_memory import PlanMemory


class HostBlock:
    def __init__(self, nbytes: int) -> None:
        try:
            raw = np.empty(nbytes + ALIGNMENT, np.uint8)
        except (MemoryError, ValueError):
            raise DeviceError(f"out of memory: {nbytes:,} bytes are needed; try a smaller batch") from None
        start = -raw.ctypes.data % ALIGNMENT
        self.bytes: Array = raw[start : start + nbytes]
        self.address: int = raw.ctypes.data + start
        self.nbytes = nbytes

    def write(self, source: Array) -> None:
        self.bytes[: source.nbytes] = source.reshape(-1).view(np.uint8)

    def read(self, target: Array, offset: int = 0) -> None:
        target.reshape(-1).view(np.uint8)[:] = self.bytes[offset : offset + target.nbytes]

    def free(self) -> None:
        del self.bytes


def host_array(memory: PlanMemory, buffer: Buffer) -> Array:
    """A buffer's elements, in place."""
    block, offset = memory.locate(buffer)
    assert isinstance(block, HostBlock)
    return block.bytes[offset : offset + buffer.nbytes].view(buffer.dtype)
