"""Builds machine.c, once, and launches decoded kernels on it."""

import ctypes
import platform
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from tapegraph.runtime.cache import cached

HERE = Path(__file__).parent


class KernelError(Exception):
    """A kernel did something that is undefined, or a fault, on a GPU."""


class _Fault(ctypes.Structure):
    _fields_ = (("message", ctypes.c_char * 120), ("instruction", ctypes.c_int32))


def load_c_library(source, *options):
    """Compile C source and load it. The result is kept in the kernel cache."""
    command = ["cc", "-xc", "-", "-shared", "-fPIC", f"-I{HERE}", *options, "-lm"]
    headers = [path.read_text() for path in sorted(HERE.glob("*.h"))]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library.so")

        def build():
            subprocess.run([*command, "-o", library], input=source, text=True, check=True)
            return library.read_bytes()

        library.write_bytes(cached(repr((source, headers, options, _processor())), build))
        return ctypes.CDLL(str(library))


def _processor():
    """-march=native makes a build unfit for another processor."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return platform.machine(), next((line for line in lines if line.startswith(("flags", "Features"))), "")


@cache
def _machine():
    options = "-O3", "-march=native", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-frounding-math"
    machine = load_c_library((HERE / "machine.c").read_text(), *options, "-fno-math-errno")
    machine.launch.argtypes, machine.launch.restype = [ctypes.c_void_p], ctypes.POINTER(_Fault)
    return machine


def loaded_bytes():
    """What all threads so far have loaded from global memory. No cache is modelled."""
    return ctypes.c_uint64.in_dll(_machine(), "loaded_bytes").value


class Region:
    """Memory that kernels may touch, with a record of who touched each word."""

    def __init__(self, array):
        self.array, self.address = array, array.ctypes.data
        self._touches = np.zeros(-(-array.nbytes // 4), np.uint64)
        self.row = self.address, self.address + array.nbytes, self._touches.ctypes.data


def launch(program, grid, threads, parameters, regions):
    """``parameters`` has each parameter's bytes. Not safe from several threads at once."""
    if threads % 32:
        raise NotImplementedError("the emulator runs whole warps only")
    packed = np.zeros(program.space_bytes["param"], np.uint8)
    for (offset, size), value in zip(program.parameters, parameters, strict=True):
        packed[offset : offset + size] = np.frombuffer(value, np.uint8)
    regions = [*regions, *map(Region, program.tables)]
    bounds = np.array(sorted(region.row for region in regions) or [(0, 0, 0)], np.uint64)
    addresses = [array.ctypes.data for array in (program.code, program.constants, packed, bounds)]
    sizes = [program.registers, *program.space_bytes.values(), len(bounds), *grid, threads]
    request = np.array(addresses + sizes, np.uint64)
    if fault := _machine().launch(request.ctypes.data):
        statement = program.statements[fault.contents.instruction]
        raise KernelError(f"{program.name}: {fault.contents.message.decode()}: {statement}")
