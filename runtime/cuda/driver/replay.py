"""A plan as one CUDA graph: uploads from pinned memory, every kernel, and downloads."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.errors import DeviceError
from tapegraph.opcodes.primitives.view import View
from tapegraph.opcodes.sizes import round_up
from tapegraph.runtime import arena
from tapegraph.runtime.backend import NotStartedError
from tapegraph.runtime.cuda.driver.api import call
from tapegraph.runtime.cuda.driver.external import ExternalArray
from tapegraph.runtime.cuda.driver.stream import Stream, Work, allocate_pinned
from tapegraph.runtime.cuda.libraries.library import Library, LibraryError
from tapegraph.runtime.cuda.planning.batching import joined_table, kernel_of
from tapegraph.runtime.cuda.planning.steps import Launch, LibraryStep
from tapegraph.runtime.plan import Plan
from tapegraph.runtime.plan_memory import PlanMemory

_UNTIMED = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
# An allowance for a step's arguments and for its node in the driver's graph.
_STEP_BYTES = 16 << 10


class _Staging:
    """The pinned memory of one run in flight, and its graphs, by which inputs come from the host."""

    def __init__(self, inputs: list[Array], returned: list[Array], done: Any) -> None:
        self.inputs, self.returned, self.done = inputs, returned, done
        self.graphs: dict[tuple[bool, ...], Any] = {}
        # The inputs of the run, so that those on the GPU outlive it.
        self.borrowed: Sequence[object] = ()

    def unpin(self) -> None:
        self.returned = [array.copy() for array in self.returned]


class CudaReplay:
    def __init__(self, plan: Plan, memory: PlanMemory, stream: Stream, libraries: Sequence[Library[Any]]) -> None:
        self._plan, self._memory, self._stream = plan, memory, stream
        self._libraries = {library.name: library for library in libraries}
        self._inputs, self._groups = plan.inputs, plan.launches
        staged = sum(view.buffer.nbytes for view in (*self._inputs, *plan.returned))
        self.nbytes = staged + _STEP_BYTES * (len(plan.steps) + len(plan.packing))
        self._resources = ExitStack()
        self._free: list[_Staging] = []
        self._closed = False
        try:
            with stream.context:
                self._input_ready = self._event(_UNTIMED, self._resources)
                stream.context.load(step.code for step in plan.packing)
                self._packing = [stream.bind(step, memory.address) for step in plan.packing]
                self._calls = self._bind_libraries()
                self._works = self._bind_steps()
                self._free.append(self._new_staging())
                self._graph(self._free[0], (True,) * len(self._inputs))
        except BaseException:
            self._resources.close()
            raise

    def __call__(self, inputs: Sequence[Array | ExternalArray]) -> list[Array]:
        return self.start(inputs)()

    def start(self, inputs: Sequence[Array | ExternalArray]) -> Callable[[], list[Array]]:
        with self._stream.context:
            try:
                if not self._free:
                    self._free.append(self._new_staging())
                graph = self._graph(self._free[-1], self._stage(self._free[-1], inputs))
            except DeviceError as error:
                raise NotStartedError(f"{error}; nothing was changed") from None
            self._memory.begin_run(self._pack)
            staging = self._free.pop()
            call(cu.cuGraphLaunch, graph, self._stream.handle)
            call(cu.cuEventRecord, staging.done, self._stream.handle)
        return partial(self._finish, staging)

    def timed(self, inputs: Sequence[Array | ExternalArray]) -> list[float]:
        """Each step's seconds. Steps that share a launch share its time, by their work."""
        stream, steps = self._stream, self._plan.steps
        with stream.context, ExitStack() as resources:
            staging = self._free[-1] if self._free else self._new_staging()
            events = [self._event(0, resources) for _ in range(len(self._works) + 1)]
            external = cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL.value
            first, *marks = (partial(call, cu.cuEventRecordWithFlags, each, stream.handle, external) for each in events)
            works = self._uploads(staging, self._stage(staging, inputs))
            works.append(first)
            for own, mark in zip(self._works, marks, strict=True):
                works += own
                works.append(mark)
            self._memory.begin_run(self._pack)
            stream.run_once(works)
            elapsed = [call(cu.cuEventElapsedTime, *pair) / 1000 for pair in pairwise(events)]
        seconds = [0.0] * len(steps)
        for group, total in zip(self._groups, elapsed, strict=True):
            sizes = [steps[position].operations for position in group]
            for position, size in zip(group, sizes, strict=True):
                seconds[position] = total * size / sum(sizes)
        return seconds

    def kernel_names(self) -> list[str]:
        return [
            step.fallback_kernel if isinstance(step, LibraryStep) and position not in self._calls else step.kernel
            for position, step in enumerate(self._plan.steps)
        ]

    def close(self) -> None:
        self._closed = True
        self._resources.close()

    def _pack(self, steps: Sequence[int]) -> None:
        """Outside the graph, as it is seldom needed. The stream orders it before the run."""
        for step in steps:
            self._packing[step]()

    def _own(self, handle: Any, destroy: Callable[[Any], object], resources: ExitStack) -> Any:
        resources.callback(self._stream.release, destroy, handle)
        return handle

    def _event(self, flags: int, resources: ExitStack) -> Any:
        return self._own(call(cu.cuEventCreate, flags), cu.cuEventDestroy, resources)

    def _bind_libraries(self) -> dict[int, Work]:
        """The work of each step that a library takes, by its position."""
        calls: dict[int, Work] = {}
        steps = {position: step for position, step in enumerate(self._plan.steps) if isinstance(step, LibraryStep)}
        for name, library in self._libraries.items():
            own = {position: step for position, step in steps.items() if step.library == name}
            works = library.bind(list(own.values()), self._memory, self._resources)
            calls |= {position: work for position, work in zip(own, works, strict=True) if work}
        return calls

    def _bind_steps(self) -> list[list[Work]]:
        """The work of each group."""
        stream = self._stream
        groups = [[self._plan.steps[position] for position in group] for group in self._groups]
        stream.context.load(kernel_of(group) for group in groups if isinstance(group[0], Launch))
        return [
            [self._bind_joined(group)] if others else self._bind_one(first)
            for group, (first, *others) in zip(groups, self._groups, strict=True)
        ]

    def _bind_one(self, position: int) -> list[Work]:
        if position in self._calls:
            return [self._calls[position]]
        step = self._plan.steps[position]
        launches = step.fallback if isinstance(step, LibraryStep) else [step]
        return [self._stream.bind(launch, self._memory.address) for launch in launches]

    def _bind_joined(self, launches: Sequence[Launch]) -> Work:
        words, blocks = joined_table(launches, self._memory.address), sum(launch.blocks for launch in launches)
        table = self._stream.allocate(words.nbytes)
        self._resources.callback(table.free)
        table.write(words)
        return self._stream.launcher(kernel_of(launches), (blocks, 1), [table.address])

    def _new_staging(self) -> _Staging:
        views = [*self._inputs, *self._plan.returned]
        sizes = [round_up(view.buffer.nbytes, arena.ALIGNMENT) for view in views]
        pinned = allocate_pinned(max(1, sum(sizes)))
        arrays = [
            _shaped(part, view)
            for part, view in zip(np.split(pinned, np.cumsum(sizes, dtype=int)), views, strict=False)
        ]
        self._own(pinned.ctypes.data, cu.cuMemFreeHost, self._resources)
        staging = _Staging(
            arrays[: len(self._inputs)], arrays[len(self._inputs) :], self._event(_UNTIMED, self._resources)
        )
        self._resources.callback(self._keep_results, staging)
        return staging

    def _keep_results(self, staging: _Staging) -> None:
        """A plan may be dropped with a run in flight, whose results must outlive the pinned memory."""
        if staging not in self._free:
            self._stream.release(_Staging.unpin, staging)

    def _stage(self, staging: _Staging, inputs: Sequence[Array | ExternalArray]) -> tuple[bool, ...]:
        """Copy the inputs to pinned memory, or on the GPU. Returns which of them the graph must upload."""
        staging.borrowed = inputs
        for view, pinned, value in zip(self._inputs, staging.inputs, inputs, strict=True):
            if isinstance(value, ExternalArray):
                value.copy_to(view, self._memory.address(view.buffer), self._stream, self._input_ready)
            else:
                pinned[...] = value
        return tuple(not isinstance(value, ExternalArray) for value in inputs)

    def _uploads(self, staging: _Staging, from_host: Sequence[bool]) -> list[Work]:
        staged = zip(self._inputs, staging.inputs, from_host, strict=True)
        pairs = [(self._memory.address(view.buffer), pinned) for view, pinned, used in staged if used]
        return self._stream.transfers(pairs, to_device=True)

    def _graph(self, staging: _Staging, from_host: tuple[bool, ...]) -> Any:
        if from_host not in staging.graphs:
            addresses = [self._memory.address(view.buffer) for view in self._plan.returned]
            downloads = self._stream.transfers(list(zip(addresses, staging.returned, strict=True)), to_device=False)

            graph = self._capture(self._uploads(staging, from_host), downloads)
            staging.graphs[from_host] = self._own(graph, cu.cuGraphExecDestroy, self._resources)
        return staging.graphs[from_host]

    def _capture(self, uploads: Sequence[Work], downloads: Sequence[Work]) -> Any:
        """If a library fails, our kernels take its steps. The inputs may be in the arena, so nothing is tried anew."""
        while True:
            try:
                return self._stream.capture([*uploads, *(work for group in self._works for work in group), *downloads])
            except LibraryError as error:
                self._libraries[error.library].drop(error)
                steps = self._plan.steps
                for index, (position, *_) in enumerate(self._groups):
                    if position in self._calls and steps[position].library == error.library:
                        del self._calls[position]
                        self._works[index] = self._bind_one(position)

    def _finish(self, staging: _Staging) -> list[Array]:
        if self._closed:
            return staging.returned
        with self._stream.context:
            call(cu.cuEventSynchronize, staging.done)
        staging.borrowed = ()
        self._free.append(staging)
        return [array.copy() for array in staging.returned]


def _shaped(pinned: Array, view: View) -> Array:
    return pinned[: view.buffer.nbytes].view(view.dtype).reshape(view.shape)
