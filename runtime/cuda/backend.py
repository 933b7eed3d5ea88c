"""Runs plans on an NVIDIA GPU, each as one graph launch.

The driver's modules are imported only after the probe: without the CUDA packages, they would fail with no advice.
"""

from tapegraph.runtime.backend import Backend
from tapegraph.runtime.cuda.probe import describe_driver, require_software, software_versions
from tapegraph.runtime.devices import Target


def open_backend(target: Target) -> Backend:
    require_software()
    from tapegraph.runtime.cuda.driver.device import CudaBackend

    return CudaBackend(target)


def identity(target: Target) -> str:
    """All that a self-test's pass holds for: the GPU, its driver, the compiler and our version."""
    require_software()
    from tapegraph.runtime.cuda.driver.api import usable_gpu

    gpu = usable_gpu(target.ordinal)
    return f"{gpu.ordinal} {gpu.name} {gpu.capability} {describe_driver()} {software_versions()}"
