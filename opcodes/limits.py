"""How much a tape may ask for. An environment variable moves each limit, and docs/guarantees.md states them."""

import ctypes
import os
import sys
from typing import NamedTuple

from tapegraph.opcodes.cgroups import memory_quota
from tapegraph.opcodes.errors import DeviceError, FormatError, ShapeError, TapeError


class Limit(NamedTuple):
    variable: str
    default: int
    error: type[TapeError]
    ceiling: int = 2**62

    @property
    def value(self) -> int:
        text = os.environ.get(self.variable)
        if not text:
            return self.default
        if not (text.isdecimal() and len(text) < 20 and 1 <= int(text) <= self.ceiling):
            raise TapeError(f"{self.variable} must be a whole number from 1 to {self.ceiling}, not {text!r}")
        return int(text)

    def refusal(self, found: str) -> TapeError:
        return self.error(f"{found}; the limit is {self.value:,}, and the variable {self.variable} raises it")


def _physical_memory() -> int:
    if sys.platform == "win32":
        # A MEMORYSTATUSEX, which starts with its own size. Its second 64-bit word is the total.
        status = (ctypes.c_uint64 * 8)(64)
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**62


def _host_memory() -> int:
    """The machine's, or the process's quota if that is less. Linux promises more, and kills whoever takes it."""
    physical = _physical_memory()
    return min(physical, memory_quota() or physical)


# A stock msgpack.Unpacker takes no value above 100 MiB, and the file gives the length 32 bits.
HEADER_BYTES = Limit("TAPEGRAPH_MAX_HEADER_BYTES", 96 << 20, FormatError, ceiling=2**32 - 1)
COMMANDS = Limit("TAPEGRAPH_MAX_COMMANDS", 1_000_000, FormatError)
# NumPy takes 64 axes, and a view of tiles doubles them.
RANK = Limit("TAPEGRAPH_MAX_RANK", 16, ShapeError, ceiling=32)
STRIDE_PHASES = Limit("TAPEGRAPH_MAX_STRIDE_PHASES", 16_384, ShapeError)
UNROLLED_STEPS = Limit("TAPEGRAPH_MAX_UNROLLED_STEPS", 100_000, ShapeError)
HOST_BYTES = Limit("TAPEGRAPH_MAX_MEMORY_BYTES", _host_memory(), DeviceError)
# A GPU refuses by itself what it does not have.
GPU_BYTES = HOST_BYTES._replace(default=4 << 40)
