"""Replays a tape's programs on a device."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from tapegraph.files.atomic import PathLike
from tapegraph.opcodes.dtypes import Array
from tapegraph.runtime.executor import Executor
from tapegraph.self_test.trust import trusted_target
from tapegraph.tape import Tape, data_of, tape_of

if TYPE_CHECKING:
    from mpi4py import MPI


class Session:
    """A snapshot of a tape on a device. It has its own copy of the persistent tensors.

    ``device`` is ``"auto"``, ``"cpu"``, ``"cuda"``, ``"cuda:N"`` or ``"reference"``. ``threads`` is for
    the CPU, and defaults to the cores that the process may use. With ``precision="bfloat16"``, products, convolutions
    and attention may round their operands to that type, and ``allow_tf32`` lets a GPU round them to TF32. Without
    ``allow_winograd``, every convolution is a direct sum, and without ``allow_cudnn``, none goes to cuDNN. With
    ``memory_limit``, in bytes or as in ``"2GiB"``, the session allocates no more, and recomputes activations to fit.

    A GPU must pass a self-test on its first use: if it fails, ``"auto"`` warns and takes the CPU.

    With ``comm``, a communicator of mpi4py, every rank makes a session of the same tape. A program that trains is
    then run by all ranks together, each on its own slice of the batch.
    """

    def __init__(
        self,
        tape: Tape,
        device: str = "auto",
        threads: int | None = None,
        allow_tf32: bool = False,
        *,
        comm: MPI.Intracomm | None = None,
        allow_winograd: bool = True,
        memory_limit: int | str | None = None,
        precision: str = "float32",
        allow_cudnn: bool = True,
    ) -> None:
        data = data_of(tape)
        switches: dict[str, Any] = {
            "allow_tf32": allow_tf32,
            "allow_winograd": allow_winograd,
            "memory_limit": memory_limit,
            "precision": precision,
            "allow_cudnn": allow_cudnn,
        }
        if comm is None:
            self._executor = Executor(data, trusted_target(device, threads, **switches))
        else:
            from tapegraph.distributed.executor import SharedExecutor
            from tapegraph.distributed.launch import ranks_of, shared_target

            ranks = ranks_of(comm)
            self._executor = SharedExecutor(data, ranks, shared_target(ranks, device, threads, **switches))
        self._close = weakref.finalize(self, self._executor.close)
        self._close.atexit = False  # Another thread may still be running, and the process frees it all anyway.

    @property
    def device(self) -> str:
        """The device in use, with ``"auto"`` resolved."""
        return self._executor.target.name

    def run(self, program: str, inputs: Mapping[str, Any] | None = None, keep: Iterable[str] = ()) -> dict[str, Array]:
        """Run a program once. Returns new arrays: its outputs, and the final value of each id in ``keep``."""
        kept = (keep,) if isinstance(keep, str) else tuple(keep)
        return self._executor.run(program, {} if inputs is None else inputs, kept)

    def read(self, id: str) -> Array:
        """A copy of a persistent tensor."""
        with self._executor.open_pool() as pool:
            return pool.read(id)

    def write(self, id: str, value: Any) -> None:
        """Replace a persistent tensor's values."""
        with self._executor.open_pool() as pool:
            pool.write(id, value)

    def to_tape(self) -> Tape:
        """A new tape with the persistent tensors as they are now."""
        return tape_of(self._executor.snapshot())

    def save(self, path: PathLike) -> None:
        self.to_tape().save(path)

    def close(self) -> None:
        """Release the memory and the threads."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def executor_of(session: Session) -> Executor:
    """For the package's own tools. It is no method, so that it is no part of the public interface."""
    return session._executor
