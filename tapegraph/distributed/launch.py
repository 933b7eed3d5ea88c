"""Joins the job that ``mpiexec`` or ``srun`` started, and shares each host among its ranks."""

import atexit
import os
import socket
import sys
from functools import cache, partial
from typing import Any

from tapegraph.distributed.ranks import Ranks
from tapegraph.opcodes.errors import DeviceError, InputError
from tapegraph.runtime.devices import Target, usable_cores
from tapegraph.self_test.trust import trusted_target

# Set by MPICH and its relatives, Open MPI, and Slurm's srun.
SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def launched_processes() -> tuple[int, str]:
    """How many copies of this process a launcher started, and the variable that says so. It does not load MPI."""
    return next(((int(os.environ[name]), name) for name in SIZE_VARIABLES if os.getenv(name, "").isdecimal()), (1, ""))


def world() -> Ranks:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise DeviceError(f"training on several ranks needs MPI: pip install 'tapegraph[mpi]' ({error})") from None
    ranks, (launched, variable) = ranks_of(MPI.COMM_WORLD), launched_processes()
    if ranks.size < launched:
        raise DeviceError(
            f"{launched} processes were started ({variable}), but MPI joined only {ranks.size}: "
            "use the mpiexec of the MPI library that mpi4py loads, or another --mpi option of srun"
        )
    return ranks


def ranks_of(comm: object) -> Ranks:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise InputError(f"comm must be a communicator of mpi4py, such as MPI.COMM_WORLD, not {comm!r}")
    ranks = Ranks(comm)
    if ranks.size > 1:
        _abort_after_uncaught_error()
    return ranks


def abort_at_exit() -> None:
    """End all ranks when this one exits. MPI would otherwise wait there for ranks that are waiting for this one."""
    from mpi4py.run import set_abort_status

    set_abort_status(1)


@cache
def _abort_after_uncaught_error() -> None:
    atexit.register(lambda: abort_at_exit() if hasattr(sys, "last_value") else None)


def shared_target(ranks: Ranks, device: str, threads: int | None, **switches: Any) -> Target:
    """By default the ranks of a host divide its cores, and take its GPUs in turn."""
    host, cores = socket.gethostname(), os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    places = ranks.gather(lambda: (host, cores))
    # A launcher may already have bound each rank to cores of its own.
    rivals = sum(other == host and not cores.isdisjoint(theirs) for other, theirs in places)
    turn = sum(other == host for other, _ in places[: ranks.rank])
    # Sums may round differently on another number of threads, so all ranks take the smallest share.
    share = min(ranks.gather(lambda: max(1, usable_cores() // rivals)))
    chosen = partial(trusted_target, device, share if threads is None else threads, turn=turn, **switches)
    return ranks.gather(chosen)[ranks.rank]
