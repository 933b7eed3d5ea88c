"""The processes of one job, and how an error on one of them reaches all."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, NoReturn, TypeVar

from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.errors import InputError

if TYPE_CHECKING:
    from mpi4py import MPI

Value = TypeVar("Value")

# A wait shorter than this is the usual gap between ranks, and waking from sleep would lengthen every step.
SPIN_SECONDS = 0.01
LONGEST_NAP_SECONDS = 0.01
# Before MPI 4.0, a message's count is a 32-bit integer.
MAX_MESSAGE_ELEMENTS = 2**30
_KNOWN_TO_ALL = "known_to_all_ranks"


class _Failure(NamedTuple):
    kind: type[Exception]
    message: str


class Ranks:
    """Without a communicator, one process on its own.

    Every exchange begins with the same collective call, that of ``gather``. So a rank that fails can make that
    call from anywhere, and it meets the others wherever they next wait.
    """

    def __init__(self, comm: MPI.Intracomm | None = None) -> None:
        self.comm = comm
        self.rank, self.size = (0, 1) if comm is None else (comm.Get_rank(), comm.Get_size())

    @property
    def leads(self) -> bool:
        """Whether this is the rank that prints and saves."""
        return self.rank == 0

    def gather(self, make: Callable[[], Value]) -> list[Value]:
        """What ``make`` returns on each rank. If it raises on any, all raise the first such rank's error."""
        try:
            value = make()
        except Exception as error:
            self.fail(error)
        return self._exchange(value, None)

    def fail(self, error: Exception | None) -> NoReturn:
        """Raise the first failed rank's error on all ranks. ``error`` is None on one that only knows of a failure."""
        self._exchange(None if error is None else _describe(error), error)
        raise AssertionError("no rank has failed")

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block that all ranks leave at once, with the same error if any has one. It must not be nested."""
        try:
            yield
        except Exception as error:
            if hasattr(error, _KNOWN_TO_ALL):
                raise
            self.fail(error)
        self.gather(lambda: None)

    def require_same(self, facts: Callable[[], Mapping[str, object]], advice: str) -> None:
        self.compare(self.gather(facts), advice)

    def compare(self, gathered: list[Mapping[str, object]], advice: str) -> None:
        """The keys say what the values describe. Text is shown, and anything else is taken for a checksum."""
        first = gathered[0]
        for rank, facts in enumerate(gathered):
            if facts != first:
                what = next(key for key in (*first, *facts) if first.get(key) != facts.get(key))
                shown = f" ({first.get(what)} and {facts.get(what)})" if isinstance(first.get(what), str) else ""
                raise known_to_all(InputError(f"ranks 0 and {rank} differ in {what}{shown}: {advice}"))

    def sums(self, numbers: Sequence[float]) -> list[float]:
        return [sum(each) for each in zip(*self.gather(lambda: numbers), strict=True)]

    def add_up(self, buffers: list[Array]) -> None:
        """Sum each flat buffer over the ranks, in place. MPI gives all ranks the same bits."""
        from mpi4py import MPI

        assert self.comm is not None
        _wait_idly(self.comm.Ibarrier())
        for buffer in buffers:
            for start in range(0, len(buffer), MAX_MESSAGE_ELEMENTS):
                self.comm.Allreduce(MPI.IN_PLACE, buffer[start : start + MAX_MESSAGE_ELEMENTS])

    def _exchange(self, value: Value, error: Exception | None) -> list[Value]:
        if self.comm is None or self.size == 1:
            if error is not None:
                raise error
            return [value]
        _wait_idly(self.comm.Ibarrier())
        values: list[Value] = self.comm.allgather(value)
        for rank, failure in enumerate(values):
            if isinstance(failure, _Failure):
                place = (
                    "" if all(isinstance(each, _Failure) and each == failure for each in values) else f"rank {rank}: "
                )
                raise known_to_all(failure.kind(place + failure.message)) from error
        return values


def known_to_all(error: Exception) -> Exception:
    """Marks an error that every rank raises at the same point, so that none waits to hear of it."""
    setattr(error, _KNOWN_TO_ALL, True)
    return error


def _describe(error: Exception) -> _Failure:
    """With the nearest class that another rank can make from a message alone."""

    def portable(kind: type[Exception]) -> bool:
        try:
            kind(str(error))
        except Exception:
            return False
        return "<locals>" not in kind.__qualname__

    return _Failure(next(filter(portable, type(error).__mro__)), str(error))


def _wait_idly(request: MPI.Request) -> None:
    """MPI's own waits spin, which takes a core from a rank that is compiling or saving, and holds back Ctrl-C."""
    start = time.perf_counter()
    while not request.Test():
        waited = time.perf_counter() - start
        if waited < SPIN_SECONDS and hasattr(os, "sched_yield"):
            os.sched_yield()
        else:
            time.sleep(min(waited / 20, LONGEST_NAP_SECONDS))
