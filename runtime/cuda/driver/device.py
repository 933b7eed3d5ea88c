"""One session's share of a GPU."""

import warnings
from typing import Any

from tapegraph.opcodes.dtypes import DType
from tapegraph.runtime.backend import QueuedReplay
from tapegraph.runtime.cuda.driver.context import context_of
from tapegraph.runtime.cuda.driver.external import adopt
from tapegraph.runtime.cuda.driver.replay import CudaReplay
from tapegraph.runtime.cuda.driver.stream import Stream
from tapegraph.runtime.cuda.libraries.cublas import Cublas
from tapegraph.runtime.cuda.libraries.cudnn import Cudnn
from tapegraph.runtime.cuda.libraries.library import Library
from tapegraph.runtime.devices import Target
from tapegraph.runtime.plan import Plan
from tapegraph.runtime.plan_memory import PlanMemory
from tapegraph.runtime.protocols import Block


class CudaBackend:
    def __init__(self, target: Target) -> None:
        context = context_of(target.ordinal)
        if target.precision == "bfloat16" and not context.can_round:
            warnings.warn("computing in float32: bfloat16 needs a GPU of compute capability 8.0 or later", stacklevel=1)
        self._stream = Stream(context)
        self._libraries: list[Library[Any]] = [Cublas(self._stream), Cudnn(self._stream)]

    def allocate(self, nbytes: int) -> Block:
        return self._stream.allocate(nbytes)

    def adopt(self, value: object, dtype: DType, what: str) -> object:
        return adopt(self._stream.context, value, dtype, what)

    def bind(self, plan: Plan, memory: PlanMemory) -> QueuedReplay:
        return CudaReplay(plan, memory, self._stream, self._libraries)

    def close(self) -> None:
        for library in self._libraries:
            library.close()
        self._stream.close()
