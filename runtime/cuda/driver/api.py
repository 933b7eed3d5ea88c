"""Checked calls into the CUDA driver, and what it says of its devices."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cuda.bindings import driver as cu

from tapegraph.opcodes.errors import DeviceError
from tapegraph.runtime.cuda.specs import OLDEST_CAPABILITY

_SUCCESS = cu.CUresult.CUDA_SUCCESS
_CAPTURE_INVALIDATED = cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
_KERNEL_FAULT = "a kernel failed. Restart the process, and find the step with `tapegraph diff` or compute-sanitizer"
_ADVICE = {
    "CUDA_ERROR_OUT_OF_MEMORY": "out of memory. Use a smaller batch, or free the GPU of other work",
    "CUDA_ERROR_NO_DEVICE": "the driver finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use device='cpu'",
    "CUDA_ERROR_NOT_INITIALIZED": "CUDA does not survive a fork. Start processes with 'spawn'",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "the driver's library and kernel module differ. Reboot, or reinstall it",
    "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED": "another thread keeps synchronising the GPU. Pause it, and run again",
    "CUDA_ERROR_ILLEGAL_ADDRESS": _KERNEL_FAULT,
    "CUDA_ERROR_MISALIGNED_ADDRESS": _KERNEL_FAULT,
    "CUDA_ERROR_LAUNCH_FAILED": _KERNEL_FAULT,
}


class CaptureInvalidatedError(DeviceError):
    """A call that no capture allows, perhaps from another thread, has spoilt this one. The next may succeed."""


def call(function: Callable[..., Any], *arguments: object) -> Any:
    """The function's one result, or a list of them. The bindings return a status first and do not raise."""
    status, *results = function(*arguments)
    if status != _SUCCESS:
        advice = _ADVICE.get(status.name, "check the GPU with nvidia-smi, or use device='cpu'")
        kind = CaptureInvalidatedError if status == _CAPTURE_INVALIDATED else DeviceError
        raise kind(f"{function.__name__} gave {status.name}: {advice}")
    return results[0] if len(results) == 1 else results


class Gpu(NamedTuple):
    ordinal: int
    handle: int
    name: str
    memory_bytes: int
    capability: tuple[int, int]

    def __str__(self) -> str:
        major, minor = self.capability
        memory = f"{self.memory_bytes / 2**30:.1f} GiB"
        return f"cuda:{self.ordinal}  {self.name}, {memory}, compute capability {major}.{minor}"


def list_gpus() -> list[Gpu]:
    """All GPUs. Asking creates no context, so it takes no GPU memory."""
    call(cu.cuInit, 0)
    return [_describe(ordinal) for ordinal in range(call(cu.cuDeviceGetCount))]


def usable_gpu(ordinal: int) -> Gpu:
    gpus = list_gpus()
    if ordinal >= len(gpus):
        raise DeviceError(f"there is no cuda:{ordinal}: the driver finds {len(gpus)} GPU(s); see `tapegraph devices`")
    if gpus[ordinal].capability < OLDEST_CAPABILITY:
        raise DeviceError(f"{gpus[ordinal]} is too old: 7.5 or later is needed; use device='cpu'")
    return gpus[ordinal]


def _describe(ordinal: int) -> Gpu:
    handle, attribute = call(cu.cuDeviceGet, ordinal), cu.CUdevice_attribute
    major = call(cu.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle)
    minor = call(cu.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle)
    name = call(cu.cuDeviceGetName, 256, handle).split(b"\0")[0].decode(errors="replace")
    return Gpu(ordinal, int(handle), name, call(cu.cuDeviceTotalMem, handle), (major, minor))
