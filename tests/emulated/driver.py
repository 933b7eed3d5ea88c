"""A stand-in for libcuda: the real cuda.bindings calls into it, and kernels run on the emulator.

Queued work runs as late as the rules allow, so whatever forgets to wait sees stale data. The rules are those of
CUDA's documentation, not observed behaviour.
"""

# ruff: noqa: N802 - the methods have the C functions' names.

import time
from collections import deque
from ctypes import c_char_p, c_float, c_int, c_uint32, c_uint64, memmove, string_at
from functools import partial

from tests.emulated import machine
from tests.emulated.cubins import Module, read_cubin
from tests.emulated.exports import put
from tests.emulated.state import (
    INVALID_HANDLE,
    INVALID_VALUE,
    LAUNCH_OUT_OF_RESOURCES,
    NO_BINARY_FOR_GPU,
    NOT_FOUND,
    NOT_READY,
    DriverState,
    require,
)

ILLEGAL_STATE, CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, CAPTURED_EVENT = 401, 900, 901, 907
LEGACY_STREAM, RELAXED, DISABLE_TIMING, RECORD_EXTERNAL = 1, 2, 2, 1
MAX_PARAMETER_BYTES, MAX_SHARED_BYTES, REGISTERS_PER_BLOCK = 32_764, 48 << 10, 65_536


class Stream:
    def __init__(self):
        self.queue, self.submitted, self.captured, self.invalidated = deque(), 0, None, False

    def put(self, work):
        if self.captured is None:
            self.queue.append(work)
            self.submitted += 1
        else:
            require(not self.invalidated, CAPTURE_INVALIDATED, "an earlier call spoilt the capture")
            self.captured.append(work)

    def run_until(self, position):
        while self.submitted - len(self.queue) < position:
            try:
                self.queue.popleft()()
            except machine.KernelError:
                # As on a GPU, nothing runs after a fault. A later test would otherwise run the rest on freed memory.
                self.queue.clear()
                raise

    def refuse_capture(self, reason):
        self.invalidated = self.captured is not None
        require(not self.invalidated, CAPTURE_UNSUPPORTED, f"{reason} during a capture")


class Event:
    def __init__(self, timed):
        self.timed, self.seconds, self.wait = timed, None, lambda: None

    def stamp(self):
        self.seconds = time.perf_counter()


class Graph(list):
    pass


class Executable(list):
    pass


class Driver(DriverState):
    """``launched`` has the name of each kernel that has run."""

    def __init__(self):
        super().__init__()
        self.launched, self._legacy = deque(maxlen=4096), {}

    def stream(self, handle):
        if handle == LEGACY_STREAM:
            return self._legacy.setdefault(self.ordinal, Stream())
        return self.find(handle, Stream)

    def synchronize_device(self):
        """As cudaDeviceSynchronize on any thread does, it invalidates every capture on the device."""
        for value, ordinal in list(self.objects.values()):
            if isinstance(value, Stream) and ordinal == self.ordinal:
                value.invalidated = value.captured is not None
                value.run_until(value.submitted)

    def require_device(self, address, nbytes):
        found = self.owner(self.device_memory, address, nbytes)
        require(found == self.ordinal, INVALID_VALUE, f"{nbytes} bytes at {address:#x} are not this device's memory")

    def _is_pinned(self, address, nbytes):
        return self.owner(self.pinned_memory, address, nbytes) is not None

    def _copy(self, stream, target, source, nbytes, device, pinned=None):
        """Memory must exist both when a copy is queued and when it runs."""

        def copy():
            self.require_device(device, nbytes)
            require(pinned is None or self._is_pinned(pinned, nbytes), INVALID_VALUE, "pinned memory was freed")
            memmove(target, source, nbytes)

        self.require_device(device, nbytes)
        stream.put(copy)

    def cuMemcpyHtoDAsync(self, target, source, nbytes, handle):
        stream, pinned = self.stream(handle), self._is_pinned(source, nbytes)
        if not pinned:
            stream.refuse_capture("pageable memory")
        self._copy(
            stream, target, source if pinned else string_at(source, nbytes), nbytes, target, source if pinned else None
        )

    def cuMemcpyDtoHAsync(self, target, source, nbytes, handle):
        stream, pinned = self.stream(handle), self._is_pinned(target, nbytes)
        if not pinned:
            stream.refuse_capture("pageable memory")
        self._copy(stream, target, source, nbytes, source, target if pinned else None)

    def cuMemcpyDtoDAsync(self, target, source, nbytes, handle):
        self.require_device(target, nbytes)
        self._copy(self.stream(handle), target, source, nbytes, source)

    def cuMemsetD32Async(self, target, word: c_uint32, count, handle):
        require(target % 4 == 0, INVALID_VALUE, "misaligned words")
        self._copy(self.stream(handle), target, bytes(c_uint32(word)) * count, 4 * count, target)

    def cuStreamCreate(self, out, flags: c_uint32):
        require(flags == 1, INVALID_VALUE, "only non-blocking streams are emulated")
        self.create(out, Stream())

    def cuStreamDestroy(self, handle):
        self.destroy(handle, Stream)

    def cuStreamSynchronize(self, handle):
        stream = self.stream(handle)
        stream.refuse_capture("waiting")
        stream.run_until(stream.submitted)

    def cuEventCreate(self, out, flags: c_uint32):
        self.create(out, Event(not flags & DISABLE_TIMING))

    def cuEventDestroy(self, handle):
        self.destroy(handle, Event)

    def cuEventRecord(self, event, stream):
        self.cuEventRecordWithFlags(event, stream, 0)

    def cuEventRecordWithFlags(self, event_handle, handle, flags: c_uint32):
        event, stream = self.find(event_handle, Event), self.stream(handle)
        capturing = stream.captured is not None
        require(capturing or not flags, ILLEGAL_STATE, "an external record outside a capture")
        require(not capturing or flags == RECORD_EXTERNAL, CAPTURED_EVENT, "such an event would only order nodes")
        stream.put(event.stamp)
        event.seconds, event.wait = None, partial(stream.run_until, stream.submitted)

    def cuEventSynchronize(self, handle):
        self.find(handle, Event).wait()

    def cuStreamWaitEvent(self, handle, event, flags: c_uint32):
        stream = self.stream(handle)
        stream.refuse_capture("waiting for an outside event")
        stream.put(self.find(event, Event).wait)

    def cuEventElapsedTime(self, out, start, end):
        start, end = self.find(start, Event), self.find(end, Event)
        require(start.timed and end.timed, INVALID_HANDLE, "timing is disabled")
        require(None not in (start.seconds, end.seconds), NOT_READY, "an event has not happened")
        put(out, 1000 * (end.seconds - start.seconds), c_float)

    def cuModuleLoadData(self, out, image):
        module, (major, minor) = read_cubin(image), self.gpu(self.ordinal).capability
        require(10 * major <= module.architecture <= 10 * major + minor, NO_BINARY_FOR_GPU, module.architecture)
        self.create(out, module)

    def cuModuleGetFunction(self, out, handle, name: c_char_p):
        require(self.find(handle, Module).program.name == name.decode(), NOT_FOUND, name)
        put(out, handle)

    def cuFuncGetAttribute(self, out, which: c_int, function):
        module = self.find(function, Module)
        put(out, {1: module.program.space_bytes["shared"], 3: module.stack_bytes, 4: module.registers}[which], c_int)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, out, function, threads: c_int, dynamic_bytes):
        """An H100's multiprocessor has 2,048 threads and 228 KiB, of which each block costs one more than it asks."""
        module = self.find(function, Module)
        shared = module.program.space_bytes["shared"] + dynamic_bytes + 1024
        by_registers = REGISTERS_PER_BLOCK // (threads * -(-module.registers // 8) * 8)
        put(out, min(2048 // threads, (228 << 10) // shared, by_registers), c_int)

    def cuLaunchKernel(
        self,
        function,
        grid_x: c_uint32,
        grid_y: c_uint32,
        grid_z: c_uint32,
        threads: c_uint32,
        block_y: c_uint32,
        block_z: c_uint32,
        dynamic_bytes: c_uint32,
        handle,
        pointers,
        extra,
    ):
        program, _, registers, _ = self.find(function, Module)
        require((grid_z, block_y, block_z, dynamic_bytes, extra) == (1, 1, 1, 0, 0), INVALID_VALUE, "not emulated")
        require(0 < grid_x < 2**31 and 0 < grid_y < 2**16, INVALID_VALUE, f"a grid of {grid_x} by {grid_y}")
        require(0 < threads <= program.max_threads, INVALID_VALUE, f"a block of {threads}")
        require(threads * -(-registers // 8) * 8 <= REGISTERS_PER_BLOCK, LAUNCH_OUT_OF_RESOURCES, "registers")
        require(program.space_bytes["shared"] <= MAX_SHARED_BYTES, INVALID_VALUE, "too much shared memory")
        require(program.space_bytes["param"] <= MAX_PARAMETER_BYTES, INVALID_VALUE, "too many parameters")
        values = [
            string_at(c_uint64.from_address(pointers + 8 * index).value, size)
            for index, (_, size) in enumerate(program.parameters)
        ]
        self.stream(handle).put(partial(self._run, program, (grid_x, grid_y), threads, values, self.ordinal))

    def _run(self, program, grid, threads, values, ordinal):
        self.launched.append(program.name)
        # With unified addressing, kernels reach pinned memory by its host address.
        pinned = [region for region, _ in self.pinned_memory.values()]
        machine.launch(program, grid, threads, values, self.regions(ordinal) + pinned)

    def cuStreamBeginCapture(self, handle, mode: c_int):
        stream = self.stream(handle)
        require(handle != LEGACY_STREAM, CAPTURE_UNSUPPORTED, "the legacy stream")
        require(stream.captured is None, ILLEGAL_STATE, "already capturing")
        require(mode == RELAXED, INVALID_VALUE, "only the relaxed mode is emulated")
        stream.captured, stream.invalidated = Graph(), False

    def cuStreamEndCapture(self, handle, out):
        stream = self.stream(handle)
        graph, stream.captured = stream.captured, None
        require(graph is not None, ILLEGAL_STATE, "not capturing")
        require(not stream.invalidated, CAPTURE_INVALIDATED, "an earlier call spoilt the capture")
        self.create(out, graph)

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        self.create(out, Executable(self.find(graph, Graph)))

    def cuGraphLaunch(self, executable, handle):
        stream = self.stream(handle)
        stream.refuse_capture("launching a graph")
        for work in self.find(executable, Executable):
            stream.put(work)

    def cuGraphDestroy(self, handle):
        self.destroy(handle, Graph)

    def cuGraphExecDestroy(self, handle):
        self.destroy(handle, Executable)
