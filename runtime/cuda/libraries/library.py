"""What all of NVIDIA's libraries have in common: a pooled handle, a trial against our own kernels, and one warning."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from ctypes import byref, c_void_p
from typing import ClassVar, Generic, TypeVar

import numpy as np

from tapegraph.opcodes.errors import DeviceError
from tapegraph.opcodes.primitives.view import Buffer
from tapegraph.runtime.cuda.driver.stream import DeviceBlock, Stream, Work
from tapegraph.runtime.cuda.planning.steps import LibraryStep
from tapegraph.runtime.plan_memory import PlanMemory

AnyStep = TypeVar("AnyStep", bound=LibraryStep)


class LibraryError(DeviceError):
    """A library's call failed, or its result is wrong. ``library`` is that library's name."""

    def __init__(self, library: str, message: str) -> None:
        super().__init__(message)
        self.library = library


class Library(ABC, Generic[AnyStep]):
    """One session's use of a library, which is loaded when a plan first asks for it."""

    name: ClassVar[str]

    def __init__(self, stream: Stream) -> None:
        self._stream, self._handle, self._resources = stream, c_void_p(), ExitStack()
        self._usable = True

    def bind(self, steps: Sequence[AnyStep], memory: PlanMemory, resources: ExitStack) -> Sequence[Work | None]:
        """The work of each of a plan's steps, or None where our own kernels must run. It may overwrite the arena.

        The works are valid until ``resources`` is closed.
        """
        if self._usable and steps:
            try:
                return self._bind(steps, memory, resources)
            except (DeviceError, OSError, RuntimeError, AttributeError) as error:
                self.drop(error)
        return [None] * len(steps)

    def drop(self, reason: Exception) -> None:
        """Plans that are bound already keep their calls, which have passed. A later failure of one says no more."""
        if self._usable:
            self._usable = False
            warnings.warn(f"{self.name} failed, so tapegraph's own kernels take its place: {reason}", stacklevel=2)

    def close(self) -> None:
        self._resources.close()

    @abstractmethod
    def _bind(self, steps: Sequence[AnyStep], memory: PlanMemory, resources: ExitStack) -> Sequence[Work | None]: ...

    def _take_handle(self, create: Callable[[object], None]) -> None:
        idle = self._stream.context.idle_handles[self.name]
        try:
            self._handle.value = idle.pop()
        except IndexError:
            create(byref(self._handle))
        self._resources.callback(self._stream.release, idle.append, self._handle.value)

    def _compare(self, step: AnyStep, work: Work, blocks: Mapping[Buffer, DeviceBlock]) -> None:
        """Run the work and then the step's own kernels, on operands for which both must give the same bits."""
        stream, result = self._stream, step.result
        theirs, ours = np.full((2, result.count), np.nan, result.dtype)
        # NaN shows a cell that the library leaves out, or adds to.
        blocks[result].write(theirs)
        stream.run_once([work])
        blocks[result].read(theirs)
        stream.run_once([stream.bind(launch, lambda buffer: blocks[buffer].address) for launch in step.fallback])
        blocks[result].read(ours)
        if wrong := np.count_nonzero(theirs != ours):
            raise LibraryError(
                self.name, f"the result of {step.kernel} differs from ours in {wrong:,} of {ours.size:,} cells"
            )
