"""Convolutions through cuDNN, if it gives what our own kernels give.

Its engines change with the shape, so each execution plan is tried at its real size. That happens in the arena, which
holds nothing between runs, and so takes no memory beyond what the cost report counts.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial

import numpy as np

from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.primitives.view import Buffer
from tapegraph.opcodes.sizes import round_up
from tapegraph.runtime.cuda.driver.stream import DeviceBlock, Stream, Work
from tapegraph.runtime.cuda.libraries.cudnn_api import Api, Attribute, Kind
from tapegraph.runtime.cuda.libraries.cudnn_plans import Device, ExecutionPlan, choose_plan, variant_pack
from tapegraph.runtime.cuda.libraries.library import Library
from tapegraph.runtime.cuda.planning.arguments import Locate
from tapegraph.runtime.cuda.planning.cudnn import LibraryConvolution, Problem
from tapegraph.runtime.plan_memory import PlanMemory

# A workspace is aligned as an allocation of its own would be.
_ALIGNMENT = 256
# The least whole number that TF32 rounds, and how many cells of a trial hold it. So few keep every sum exact.
_BEYOND_TF32, _CELLS_BEYOND_TF32 = 2**11 + 1, 256


class Cudnn(Library[LibraryConvolution]):
    name = LibraryConvolution.library

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        # Each problem with the rank of an engine that has passed.
        self._passed: set[tuple[Problem, int]] = set()

    def describe_device(self) -> str:
        """The GPU as JSON, from which cuDNN can build plans on a machine without it."""
        api = self._api
        with ExitStack() as scope:
            return api.device_json(api.build(scope, Kind.DEVICEPROP, (Attribute.DEVICEPROP_HANDLE, self._handle)))

    @cached_property
    def _api(self) -> Api:
        api = Api()
        self._take_handle(partial(api.call, "cudnnCreate"))
        api.call("cudnnSetStream", self._handle, int(self._stream.handle))
        return api

    def _bind(self, steps: Sequence[LibraryConvolution], memory: PlanMemory, resources: ExitStack) -> list[Work | None]:
        # A plan owns the code of any kernel that it has compiled, so it must outlive the graphs that launch it.
        scope = ExitStack()
        resources.callback(self._stream.release, ExitStack.close, scope)
        api, device, works = self._api, Device.of_handle(self._handle), list[Work | None]()
        plans: dict[tuple[Problem, int], ExecutionPlan | None] = {}
        for step in steps:
            room, addresses = _trial_layout(step, memory)
            if (key := (step.problem, room)) not in plans:
                plans[key] = plan = choose_plan(api, scope, device, *key)
                if plan is not None:
                    self._try(step, plan, addresses, scope)
            plan = plans[key]
            works.append(None if plan is None else self._work(step, plan, memory.address, scope))
        return works

    def _work(self, step: LibraryConvolution, plan: ExecutionPlan, locate: Locate, scope: ExitStack) -> Work:
        pack = variant_pack(
            self._api, scope, [*map(locate, step.tensors)], round_up(locate(step.workspace), _ALIGNMENT)
        )
        return partial(self._api.call, "cudnnBackendExecute", self._handle, plan.descriptor, pack)

    def _try(
        self, step: LibraryConvolution, plan: ExecutionPlan, addresses: dict[Buffer, int], scope: ExitStack
    ) -> None:
        work = self._work(step, plan, addresses.__getitem__, scope)
        # Whatever the library sets up on a plan's first call must happen outside a capture.
        work()
        if (step.problem, plan.rank) not in self._passed:
            blocks = {buffer: DeviceBlock(self._stream, at, buffer.nbytes) for buffer, at in addresses.items()}
            for buffer, values in _exact_operands(step):
                blocks[buffer].write(values)
            self._compare(step, work, blocks)
            self._passed.add((step.problem, plan.rank))


def _exact_operands(step: LibraryConvolution) -> Iterator[tuple[Buffer, Array]]:
    """Small whole numbers, which multiply and add exactly in any order. A few larger ones show any use of TF32."""
    random = np.random.default_rng(0)
    for index, buffer in enumerate(step.reads):
        values = random.integers(-2, 3, buffer.count, np.int8).astype(buffer.dtype)
        # Only the second operand gets those, as the product of two would leave no room for an exact sum.
        if index and not step.problem.allow_tf32:
            values[random.integers(buffer.count, size=_CELLS_BEYOND_TF32)] = _BEYOND_TF32
        yield buffer, values


def _trial_layout(step: LibraryConvolution, memory: PlanMemory) -> tuple[int, dict[Buffer, int]]:
    """The bytes of workspace that an engine may use, and where each buffer lies in a trial.

    A trial must not touch weights or their packed copies, so the end of the workspace stands in for those.
    """
    start = memory.address(step.workspace)
    room, addresses = step.workspace.nbytes // _ALIGNMENT * _ALIGNMENT, {}
    for buffer in (*step.reads, *step.writes):
        if memory.is_in_arena(buffer):
            addresses[buffer] = memory.address(buffer)
        else:
            room -= round_up(buffer.nbytes, _ALIGNMENT)
            addresses[buffer] = start + room
    return room - _ALIGNMENT, addresses
