"""A GPU's primary context and the kernels loaded into it, which all sessions of a process share."""

import threading
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from cuda.bindings import driver as cu

from tapegraph.runtime.cuda.codegen.compiler import cubin
from tapegraph.runtime.cuda.driver.api import Gpu, call, usable_gpu
from tapegraph.runtime.cuda.specs import TENSOR_CORE_CAPABILITY, JoinedKernel, Kernel
from tapegraph.runtime.devices import usable_cores

_contexts: dict[Gpu, "Context"] = {}
_lock = threading.Lock()


class Context:
    """Driver calls go inside ``with``. That works on any thread, and leaves another library's context current.

    It is never released: creating it again would cost every session a good part of a second.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.can_round = gpu.capability >= TENSOR_CORE_CAPABILITY
        self._handle = call(cu.cuDevicePrimaryCtxRetain, gpu.handle)
        self._functions: dict[Kernel | JoinedKernel, Any] = {}
        self._loading = threading.Lock()
        # Handles that no session is using, by library. Destroying one would synchronise the device, and so
        # invalidate whatever another thread is capturing.
        self.idle_handles: defaultdict[str, list[int]] = defaultdict(list)

    def __enter__(self) -> None:
        call(cu.cuCtxPushCurrent, self._handle)

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()

    def load(self, kernels: Iterable[Kernel | JoinedKernel]) -> None:
        """Load the kernels that are not loaded yet, compiling them in parallel."""
        with self._loading:
            missing = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._functions]
            if not missing:
                return
            with ThreadPoolExecutor(usable_cores()) as pool:
                images = list(pool.map(partial(cubin, capability=self.gpu.capability), map(self._supported, missing)))
            for kernel, image in zip(missing, images, strict=True):
                module = call(cu.cuModuleLoadData, image)
                self._functions[kernel] = call(cu.cuModuleGetFunction, module, kernel.name.encode())

    def function(self, kernel: Kernel | JoinedKernel) -> Any:
        if kernel not in self._functions:
            self.load([kernel])
        return self._functions[kernel]

    def _supported(self, kernel: Kernel | JoinedKernel) -> Kernel | JoinedKernel:
        """Rounding is allowed, never required: an older GPU runs the same tile in float32."""
        if self.can_round:
            return kernel
        if isinstance(kernel, JoinedKernel):
            return JoinedKernel(tuple(map(_unrounded, kernel.members)))
        return _unrounded(kernel)


def _unrounded(kernel: Kernel) -> Kernel:
    tile = kernel.template.tile
    if tile is None or not tile.rounding:
        return kernel
    return kernel._replace(template=kernel.template._replace(tile=tile.unrounded))


def context_of(ordinal: int) -> Context:
    gpu = usable_gpu(ordinal)
    with _lock:
        if gpu not in _contexts:
            _contexts[gpu] = Context(gpu)
        return _contexts[gpu]
