"""Finds out whether CUDA can be used, cheapest question first. It never imports a compiler."""

import ctypes
import re
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from tapegraph.opcodes.errors import DeviceError
from tapegraph.runtime.cache import source_digest

# The CUDA version, times 1000, that a driver must support to load our cubins.
MIN_CUDA = 13_000
CUDNN_PACKAGE = "nvidia-cudnn-cu13"
_DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


def _supported_cuda() -> int:
    """By ctypes, because the CUDA packages raise errors of their own on a driver before 525."""
    try:
        library, version = ctypes.CDLL(_DRIVER_LIBRARY), ctypes.c_int()
    except OSError:
        raise DeviceError(
            f"no NVIDIA driver was found ({_DRIVER_LIBRARY} does not load): install driver 580 or later "
            "and pip install 'tapegraph[cuda]', or use device='cpu'"
        ) from None
    if status := library.cuDriverGetVersion(ctypes.byref(version)):
        raise DeviceError(f"cuDriverGetVersion gave status {status}: check the driver with nvidia-smi")
    return version.value


def _dotted(cuda_version: int) -> str:
    return f"{cuda_version // 1000}.{cuda_version % 1000 // 10}"


def describe_driver() -> str:
    """The CUDA version that the driver supports and, on Linux, its own release."""
    release = None
    with suppress(OSError):
        release = re.search(r"\d+(\.\d+)+", Path("/proc/driver/nvidia/version").read_text())
    return f"NVIDIA driver {release[0] + ' ' if release else ''}for CUDA {_dotted(_supported_cuda())}"


def require_software() -> None:
    """Passes if the ``driver`` package may be imported and kernels can be compiled."""
    if (version := _supported_cuda()) < MIN_CUDA:
        raise DeviceError(
            f"the NVIDIA driver supports CUDA {_dotted(version)}, but {_dotted(MIN_CUDA)} is needed: "
            "install driver 580 or later, or use device='cpu'"
        )
    if not all(map(_installed, ("cuda.bindings", "cuda.pathfinder", "numba_cuda"))):
        raise DeviceError("the CUDA packages are not installed: pip install 'tapegraph[cuda]', or use device='cpu'")


@cache
def software_versions() -> str:
    """Of this back end's sources and of the compiler. A toolkit that pip did not install has no version here."""
    packages = "tapegraph", "numba-cuda", "nvidia-nvvm", "nvidia-nvjitlink"
    found = [next((each.version for each in metadata.distributions(name=name)), None) for name in packages]
    return f"{source_digest(Path(__file__).parent)} {found}"


@cache
def has_cudnn() -> bool:
    """Whether NVIDIA's wheel is installed. Plans depend on the answer, so it loads nothing and needs no GPU."""
    return any(metadata.distributions(name=CUDNN_PACKAGE))


def _installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False
