"""The software that a bug report must name."""

import platform
from contextlib import suppress
from importlib import metadata

from tapegraph.opcodes.errors import DeviceError
from tapegraph.runtime.cuda.probe import CUDNN_PACKAGE, describe_driver

_PACKAGES = (
    *("tapegraph", "numpy", "numba", "llvmlite", "torch"),
    *("numba-cuda", "cuda-bindings", "cuda-core", "cuda-pathfinder"),
    *("nvidia-nvvm", "nvidia-nvjitlink", "nvidia-cublas", CUDNN_PACKAGE),
)


def versions() -> dict[str, str]:
    """Of the system, the GPU driver if there is one, and each package that bears on the kernels."""
    found = {"system": platform.platform(), "python": platform.python_version()}
    with suppress(DeviceError):
        found["driver"] = describe_driver()
    for name in _PACKAGES:
        found[name] = next((each.version for each in metadata.distributions(name=name)), "not installed")
    return found
