"""Runs a plan's primitives one by one."""

import time
from collections.abc import Sequence
from functools import partial

import numpy as np

from tapegraph.opcodes.dtypes import Array
from tapegraph.runtime.backend import Backend, Replay
from tapegraph.runtime.devices import Target
from tapegraph.runtime.host import HostBlock, host_array
from tapegraph.runtime.plan import Plan
from tapegraph.runtime.plan_memory import PlanMemory
from tapegraph.runtime.protocols import Block
from tapegraph.runtime.reference.primitives import run_node

_NODE_BYTES = 2048


class ReferenceReplay:
    def __init__(self, plan: Plan, memory: PlanMemory) -> None:
        self._plan, self._memory = plan, partial(host_array, memory)
        self.nbytes = len(plan.steps) * _NODE_BYTES

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        graph = self._plan.graph
        before = {graph.persistent[name]: self._memory(graph.persistent[name]).copy() for name in graph.new_values}
        try:
            self.timed(inputs)
        except BaseException:  # After Ctrl-C, no tensor may be left half updated.
            for buffer, value in before.items():
                self._memory(buffer)[...] = value
            raise
        return [self._memory(view.buffer).reshape(view.shape).copy() for view in self._plan.returned]

    def timed(self, inputs: Sequence[Array]) -> list[float]:
        for view, array in zip(self._plan.inputs, inputs, strict=True):
            self._memory(view.buffer).reshape(view.shape)[...] = array
        seconds = []
        with np.errstate(all="ignore"):  # NaN and infinity are results like any other.
            for node in self._plan.steps:
                start = time.perf_counter()
                run_node(node, self._memory)
                seconds.append(time.perf_counter() - start)
        return seconds

    def close(self) -> None:
        """NumPy frees all that this holds."""


class ReferenceBackend:
    def allocate(self, nbytes: int) -> Block:
        return HostBlock(nbytes)

    def bind(self, plan: Plan, memory: PlanMemory) -> Replay:
        return ReferenceReplay(plan, memory)

    def close(self) -> None:
        """It holds nothing."""


def open_backend(target: Target) -> Backend:
    return ReferenceBackend()
