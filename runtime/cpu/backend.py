"""The CPU as a device."""

from tapegraph.runtime.backend import Backend, Replay
from tapegraph.runtime.cpu.replay import CpuReplay
from tapegraph.runtime.cpu.thread_pool import ThreadPool
from tapegraph.runtime.devices import Target
from tapegraph.runtime.host import HostBlock
from tapegraph.runtime.plan import Plan
from tapegraph.runtime.plan_memory import PlanMemory
from tapegraph.runtime.protocols import Block


class CpuBackend:
    def __init__(self, target: Target) -> None:
        self._pool = ThreadPool(target.threads, target.machine)

    def allocate(self, nbytes: int) -> Block:
        return HostBlock(nbytes)

    def bind(self, plan: Plan, memory: PlanMemory) -> Replay:
        return CpuReplay(self._pool, plan, memory)

    def close(self) -> None:
        self._pool.close()


def open_backend(target: Target) -> Backend:
    return CpuBackend(target)
