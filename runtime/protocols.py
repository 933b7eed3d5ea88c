"""The two things that a plan holds of a back end: its steps, and its blocks of memory."""

from collections.abc import Sequence
from typing import Protocol

from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.primitives.view import Buffer


class Step(Protocol):
    """One kernel call, as a back end's planning describes it. A workspace is just another buffer."""

    @property
    def kernel(self) -> str:
        """A short name for reports."""

    @property
    def element_wise(self) -> bool:
        """Whether it is a map or a copy. Only those are hoisted out of a run when they depend on weights alone."""

    @property
    def commands(self) -> tuple[int, ...]:
        """The indices of the commands that it serves."""

    @property
    def reads(self) -> Sequence[Buffer]: ...

    @property
    def writes(self) -> Sequence[Buffer]: ...


class Block(Protocol):
    """Memory on the device, aligned to at least ``arena.ALIGNMENT``."""

    address: int
    nbytes: int

    def write(self, source: Array) -> None:
        """Copy a C-contiguous array to the start of the block."""

    def read(self, target: Array, offset: int = 0) -> None:
        """Fill a C-contiguous array from this byte offset."""

    def free(self) -> None: ...
