"""The kernel and the table of arguments for steps that share a launch. ``codegen/joining.py`` reads that table."""

from collections.abc import Sequence

import numpy as np

from tapegraph.opcodes.dtypes import Array
from tapegraph.runtime.cuda.planning.arguments import Locate
from tapegraph.runtime.cuda.planning.steps import Launch
from tapegraph.runtime.cuda.specs import JOINED_ROW_WORDS, JoinedKernel, Kernel
from tapegraph.runtime.plan import Plan


def kernel_of(launches: Sequence[Launch]) -> Kernel | JoinedKernel:
    """What runs these steps in one launch."""
    return JoinedKernel(tuple(dict.fromkeys(each.code for each in launches))) if launches[1:] else launches[0].code


def table_bytes(plan: Plan) -> int:
    """Steps that share a launch have their arguments in a table, in the GPU's memory."""
    joined = (plan.steps[position] for group in plan.launches if len(group) > 1 for position in group)
    return sum(4 * JOINED_ROW_WORDS * launch.blocks + _record_bytes(launch) for launch in joined)


def joined_table(launches: Sequence[Launch], locate: Locate) -> Array:
    """A row for each block, and then a record for each step.

    A row holds the byte offset of its step's record, the block's x and y in that step's grid, and its kernel's number.
    A record holds the slots' arguments, and then 8 bytes for each size of the grid and for each scalar.
    """
    kernels = list(dict.fromkeys(launch.code for launch in launches))
    rows, records = np.zeros((sum(launch.blocks for launch in launches), JOINED_ROW_WORDS), np.int32), bytearray()
    start = 0
    for launch in launches:
        own, start = rows[start : start + launch.blocks], start + launch.blocks
        own[:, 0], own[:, 3] = rows.nbytes + len(records), kernels.index(launch.code)
        own[:, 2], own[:, 1] = np.divmod(np.arange(launch.blocks), launch.grid[0])
        scalars, packed = launch.located(locate)
        records += packed + np.array([*launch.grid, *scalars], np.int64).tobytes()
    return np.concatenate([rows.ravel(), np.frombuffer(records, np.int32)])


def _record_bytes(launch: Launch) -> int:
    return sum(each.slot.nbytes for each in launch.arguments) + 8 * (len(launch.grid) + len(launch.scalars))
