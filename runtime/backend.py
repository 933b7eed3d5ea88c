"""What a back end provides.

Each is a package with two entry points. ``planning.PLANNER`` is its ``plan.Planner``, which chooses kernels and
workspaces. ``backend.open_backend(target)`` gives a ``Backend``, which runs them.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from tapegraph.opcodes.dtypes import Array, DType
from tapegraph.opcodes.errors import DeviceError
from tapegraph.runtime.plan import Plan
from tapegraph.runtime.plan_memory import PlanMemory
from tapegraph.runtime.protocols import Block


class NotStartedError(DeviceError):
    """A replay failed before any of its steps ran, so the session's tensors are intact."""


class Replay(Protocol):
    """A plan bound to memory."""

    # Roughly what it and its steps' arguments hold, on the host and on the device.
    nbytes: int

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        """Run once. The inputs are those of ``plan.inputs``, in order, with the right shapes and types.

        Returns new arrays for ``plan.returned``, in order.
        """

    def timed(self, inputs: Sequence[Array]) -> list[float]:
        """Run once, and return the seconds that each of ``plan.steps`` took."""

    def close(self) -> None: ...


class QueuedReplay(Replay, Protocol):
    """A replay on a device that works while the host goes on."""

    def start(self, inputs: Sequence[Array]) -> Callable[[], list[Array]]:
        """Queue a run behind those before it. Calling the result, once, waits for it, even after ``close``."""


@runtime_checkable
class LibraryReplay(Replay, Protocol):
    """A replay in which the back end's own kernels may have taken a library's place."""

    def kernel_names(self) -> list[str]: ...


def kernels_run(plan: Plan, replay: Replay) -> list[str]:
    """The name of what really runs for each of the plan's steps."""
    return replay.kernel_names() if isinstance(replay, LibraryReplay) else [step.kernel for step in plan.steps]


class Backend(Protocol):
    def allocate(self, nbytes: int) -> Block:
        """Uninitialised memory. ``nbytes`` may be 0."""

    def bind(self, plan: Plan, memory: PlanMemory) -> Replay: ...

    def close(self) -> None:
        """Called last, once every replay is closed and every block is freed."""


@runtime_checkable
class Accelerator(Backend, Protocol):
    """A back end with memory of its own, where an input may already be."""

    def adopt(self, value: object, dtype: DType, what: str) -> Any:
        """As ``arrays.convert``, or something else with a ``shape``, which its replays take in place of an array."""
