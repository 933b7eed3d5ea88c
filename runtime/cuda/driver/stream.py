"""A session's stream, and the memory, launches and graphs on it."""

import contextlib
import ctypes
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from cuda.bindings import driver as cu

from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.errors import DeviceError
from tapegraph.opcodes.sizes import ceil_div
from tapegraph.runtime.cuda.driver.api import CaptureInvalidatedError, call
from tapegraph.runtime.cuda.driver.context import Context
from tapegraph.runtime.cuda.planning.arguments import Locate
from tapegraph.runtime.cuda.planning.steps import Launch
from tapegraph.runtime.cuda.specs import COPIED_BYTES, COPY, MAX_KERNEL_COPY_BYTES, THREADS, JoinedKernel, Kernel

# A function that puts work on the stream and does nothing else, so that it can be captured.
Work: TypeAlias = Callable[[], object]

CAPTURE_RETRY_SECONDS = (0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1)


class Stream:
    """Except for ``allocate`` and ``release``, its methods need the context to be current."""

    def __init__(self, context: Context) -> None:
        self.context = context
        with context:
            # A stream that waited for the default stream could not be captured while another library uses that.
            self.handle = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value)

    def allocate(self, nbytes: int) -> "DeviceBlock":
        with self.context:
            if not nbytes:
                return DeviceBlock(self, 0, 0)
            free, total = call(cu.cuMemGetInfo)
            try:
                return DeviceBlock(self, int(call(cu.cuMemAlloc, nbytes)), nbytes)
            except DeviceError as error:
                raise DeviceError(
                    f"{nbytes:,} bytes are needed on cuda:{self.context.gpu.ordinal}, "
                    f"where {free:,} of {total:,} are free: {error}"
                ) from None

    def release(self, destroy: Callable[[Any], object], handle: object) -> None:
        """Destroy a handle once the work that may use it is done. Errors are ignored, so that closing always works."""
        with contextlib.suppress(DeviceError), self.context:
            cu.cuStreamSynchronize(self.handle)
            destroy(handle)

    def close(self) -> None:
        self.release(cu.cuStreamDestroy, self.handle)

    def synchronize(self) -> None:
        call(cu.cuStreamSynchronize, self.handle)

    def upload(self, address: int, source: Array) -> None:
        if source.nbytes:
            call(cu.cuMemcpyHtoDAsync, address, source.ctypes.data, source.nbytes, self.handle)

    def download(self, target: Array, address: int) -> None:
        if target.nbytes:
            call(cu.cuMemcpyDtoHAsync, target.ctypes.data, address, target.nbytes, self.handle)

    def transfers(self, pairs: Sequence[tuple[int, Array]], to_device: bool) -> list[Work]:
        """Copies between each address and its pinned array, both aligned. Small ones go two to a kernel launch."""
        works: list[Work] = []
        small = []
        for address, pinned in pairs:
            if pinned.nbytes > MAX_KERNEL_COPY_BYTES:
                works.append(
                    partial(self.upload, address, pinned) if to_device else partial(self.download, pinned, address)
                )
            elif pinned.nbytes:
                ends = (address, pinned.ctypes.data) if to_device else (pinned.ctypes.data, address)
                small.append((*ends, pinned.nbytes))
        for start in range(0, len(small), 2):
            two = small[start : start + 2]
            grid = ceil_div(max(nbytes for _, _, nbytes in two), COPIED_BYTES * THREADS), len(two)
            works.append(self.launcher(COPY, grid, [*two[0], *two[-1]]))
        return works

    def launcher(
        self, kernel: Kernel | JoinedKernel, grid: tuple[int, int], scalars: Sequence[int], packed: bytes = b""
    ) -> Work:
        function, threads = self.context.function(kernel), kernel.template.threads
        # The driver reads as many bytes as each parameter has, so a little-endian cell suits any width.
        cells = np.concatenate([np.array(scalars, np.int64), np.frombuffer(packed, np.int64)])
        pointers = cells.ctypes.data + 8 * np.arange(len(scalars) + 1, dtype=np.uint64)

        def launch(_alive: Array = cells) -> None:
            call(cu.cuLaunchKernel, function, *grid, 1, threads, 1, 1, 0, self.handle, pointers.ctypes.data, 0)

        return launch

    def bind(self, launch: Launch, locate: Locate) -> Work:
        return self.launcher(launch.code, launch.grid, *launch.located(locate))

    def capture(self, works: Sequence[Work]) -> Any:
        """One executable graph. Its arguments are frozen, so whatever varies must lie in memory.

        Synchronising the device, on any thread, invalidates a capture. Nothing has run by then, so it is tried again.
        """
        for pause in CAPTURE_RETRY_SECONDS:
            with contextlib.suppress(CaptureInvalidatedError):
                return self._capture_once(works)
            time.sleep(pause)
        return self._capture_once(works)

    def _capture_once(self, works: Sequence[Work]) -> Any:
        # In a stricter mode, the garbage collector would spoil the capture by closing another session.
        call(cu.cuStreamBeginCapture, self.handle, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        with contextlib.ExitStack() as cleanup:
            try:
                for work in works:
                    work()
            finally:
                # Until the capture ends, the stream is of no use. If it was invalidated, this raises in place of a
                # work's own error: a library reports only that it failed.
                graph = call(cu.cuStreamEndCapture, self.handle)
                cleanup.callback(cu.cuGraphDestroy, graph)
            return call(cu.cuGraphInstantiate, graph, 0)

    def run_once(self, works: Sequence[Work]) -> None:
        """Run the works and wait. They go as a graph, so that the host's pace leaves no gaps between them."""
        graph = self.capture(works)
        try:
            call(cu.cuGraphLaunch, graph, self.handle)
            self.synchronize()
        finally:
            self.release(cu.cuGraphExecDestroy, graph)


class DeviceBlock:
    def __init__(self, stream: Stream, address: int, nbytes: int) -> None:
        self._stream, self.address, self.nbytes = stream, address, nbytes

    def write(self, source: Array) -> None:
        """A scalar, such as a learning rate, travels in the call itself, so queued runs need not be waited for."""
        with self._stream.context:
            if source.nbytes in (4, 8):
                for index, word in enumerate(np.frombuffer(source.tobytes(), np.uint32).tolist()):
                    call(cu.cuMemsetD32Async, self.address + 4 * index, word, 1, self._stream.handle)
            else:
                self._stream.upload(self.address, source)
                self._stream.synchronize()

    def read(self, target: Array, offset: int = 0) -> None:
        with self._stream.context:
            self._stream.download(target, self.address + offset)
            self._stream.synchronize()

    def free(self) -> None:
        if self.address:
            self._stream.release(cu.cuMemFree, self.address)
            self.address = 0


def allocate_pinned(nbytes: int) -> Array:
    """Page-locked bytes, which dangle once ``cuMemFreeHost`` has had their address."""
    try:
        address = int(call(cu.cuMemHostAlloc, nbytes, 0))
    except DeviceError as error:
        raise DeviceError(f"{nbytes:,} bytes of page-locked host memory are needed: {error}") from None
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)), (nbytes,))
