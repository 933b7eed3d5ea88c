"""Device names, and the plain description of a device that plans are made for."""

import importlib
import os
import re
import warnings
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral
from types import ModuleType

from tapegraph.opcodes.cgroups import cpu_quota
from tapegraph.opcodes.errors import DeviceError
from tapegraph.runtime.cpu.machine import Machine, host_machine
from tapegraph.runtime.cuda.probe import has_cudnn, require_software

MAX_THREADS = 256
PRECISIONS = "float32", "bfloat16"


@dataclass(frozen=True)
class Target:
    """The device that a plan is made for. A plan is a pure function of a program, its sizes and a target."""

    backend: str
    ordinal: int = 0
    threads: int = 1
    # The CPU's vectors. A GPU's size is left out on purpose: all GPUs get the same plan, and so add in the same order.
    machine: Machine = Machine()  # noqa: RUF009  It is immutable.
    # The narrowest type to which the float32 operands of a product may be rounded.
    precision: str = "float32"
    allow_tf32: bool = False
    allow_winograd: bool = True
    # True only if cuDNN is installed too: a plan that counts on it sets a workspace aside, and fuses less.
    allow_cudnn: bool = False
    # The most bytes that a session may allocate.
    memory_limit: int | None = None
    # Whether a packed copy of an operand may outlive the node that it was made for. A memory limit may end that.
    keeps_copies: bool = True
    fuse: bool = True
    # For finding a kernel that oversteps: unused bytes around every temporary.
    guard_bytes: int = 0

    @property
    def name(self) -> str:
        return f"{self.backend}:{self.ordinal}" if self.ordinal else self.backend

    def module(self, name: str) -> ModuleType:
        """A module of the back end. It is imported on first use, so that planning loads no compiler."""
        return importlib.import_module(f"tapegraph.runtime.{self.backend}.{name}")


def choose_target(
    device: str,
    threads: int | None = None,
    allow_tf32: bool = False,
    allow_winograd: bool = True,
    memory_limit: int | str | None = None,
    precision: str = "float32",
    allow_cudnn: bool = True,
) -> Target:
    """The target for a device's name. Only ``"auto"`` looks for a GPU, so a plan for one needs none here."""
    match = re.fullmatch(r"(auto|cpu|reference|cuda)(?:(?<=cuda):(\d{1,4}))?", str(device))
    if match is None:
        raise DeviceError(f"unknown device {device!r}: use 'auto', 'cpu', 'cuda', 'cuda:N' or 'reference'")
    if threads is not None and not (hasattr(threads, "__index__") and 1 <= threads <= MAX_THREADS):
        raise DeviceError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise DeviceError(f"precision must be 'float32' or 'bfloat16', not {precision!r}")
    backend = match[1]
    if backend == "auto":
        backend = "cuda" if cuda_problem() is None else "cpu"
    machine = host_machine() if backend == "cpu" else Machine()
    if precision == "bfloat16" and backend == "cpu" and "avx512_bf16" not in machine.features:
        warnings.warn("computing in float32: bfloat16 needs a CPU with AVX-512 BF16, and NumPy 2.4", stacklevel=1)
        precision = "float32"
    return Target(
        backend,
        ordinal=int(match[2] or 0),
        threads=int(threads or usable_cores()) if backend == "cpu" else 1,
        machine=machine,
        precision=precision,
        allow_tf32=allow_tf32 and backend == "cuda",
        allow_winograd=bool(allow_winograd) and backend == "cpu",
        allow_cudnn=bool(allow_cudnn) and backend == "cuda" and has_cudnn(),
        memory_limit=None if memory_limit is None else byte_count(memory_limit),
        fuse=backend != "reference",
    )


def byte_count(size: object) -> int:
    """Of a whole number, or of a text such as ``"2GiB"``."""
    if isinstance(size, Integral) and not isinstance(size, bool) and int(size) >= 0:
        return int(size)
    text = size.strip().lower() if isinstance(size, str) else ""
    if (match := re.fullmatch(r"(\d{1,18}(?:\.\d{1,18})?) ?(?:([kmgt])(i?))?b?", text)) is None:
        raise DeviceError(f"{size!r} is not a size such as 2GiB, 500MB or 1000000")
    return int(Fraction(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def cuda_problem(ordinal: int = 0) -> str | None:
    """Why this GPU cannot be used, or None if it can."""
    try:
        _cuda_driver().usable_gpu(ordinal)
    except DeviceError as error:
        return str(error)
    return None


def cuda_devices() -> list[str]:
    """A line for each GPU: its name, memory and compute capability. If there is none, ``cuda_problem`` says why."""
    try:
        return [str(gpu) for gpu in _cuda_driver().list_gpus()]
    except DeviceError:
        return []


def _cuda_driver() -> ModuleType:
    require_software()
    return Target("cuda").module("driver.api")


def usable_cores() -> int:
    """The cores that this process may use. Threads that wait for each other slow down badly if they outnumber them."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, cpu_quota() or cores, MAX_THREADS)
