"""Keeps the processes that ``mpiexec`` or ``srun`` starts from writing one file over each other."""

import os
import re
from pathlib import Path

import click

from tapegraph.distributed.launch import SIZE_VARIABLES, launched_processes

_RANK_VARIABLES = dict(zip(SIZE_VARIABLES, ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"), strict=True))


def refuse_shared_output(path: Path) -> None:
    """A name whose last number is the process's rank can be no other's.

    The ranks cannot compare names: joining MPI would hang where only some of them run this command.
    """
    processes, variable = launched_processes()
    if processes == 1:
        return
    numbers, rank = re.findall("[0-9]+", path.name), os.getenv(_RANK_VARIABLES[variable], "")
    if not (numbers and rank.isdecimal() and int(numbers[-1]) == int(rank)):
        raise click.UsageError(
            f"this is one of {processes} processes, which would each run alone and overwrite {str(path)!r}: start "
            f"just one, or end the name in the rank (${_RANK_VARIABLES[variable]}), or unset {variable} if the names "
            "differ; to share the work of training, use `tapegraph train --distributed`"
        )
