"""Joins maps that update persistent tensors by one formula into one launch, as an optimizer's do.

It works on placed memory, because only that shows when a new value overwrites what another map still reads.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.primitives.view import Buffer
from tapegraph.runtime.cuda.planning.arguments import Locate
from tapegraph.runtime.cuda.planning.steps import Launch, Step
from tapegraph.runtime.cuda.specs import THREADS, Kernel, KernelTemplate
from tapegraph.runtime.plan import Plan

# A map moves up past at most this many other launches to join its kind.
MAX_OVERTAKEN = 8


class _Footprint:
    """Byte ranges by the persistent tensor or packed copy that holds them, or under None, in the arena."""

    def __init__(self) -> None:
        self._ranges: defaultdict[Buffer | None, set[tuple[int, int]]] = defaultdict(set)

    def add(self, places: Iterable[tuple[Buffer | None, int, int]]) -> None:
        for tensor, start, end in places:
            self._ranges[tensor].add((start, end))

    def meets(self, places: Iterable[tuple[Buffer | None, int, int]]) -> bool:
        return any(start < high and low < end for tensor, start, end in places for low, high in self._ranges[tensor])


class _Group:
    def __init__(self, code: Kernel | None) -> None:
        self.code, self.reads, self.writes = code, _Footprint(), _Footprint()
        self.positions: list[int] = []


def launch_groups(plan: Plan) -> list[list[int]]:
    """The positions of the plan's steps, a list for each launch, in an order that gives the same results."""

    def place(buffer: Buffer) -> tuple[Buffer | None, int, int]:
        owner = plan.graph.owners.get(buffer, buffer)
        if owner not in plan.offsets:
            return owner, 0, owner.nbytes
        return None, plan.offsets[owner], plan.offsets[owner] + owner.nbytes

    groups: list[_Group] = []
    step: Step
    for position, step in enumerate(plan.steps):
        reads, writes = list(map(place, step.reads)), list(map(place, step.writes))
        code, joined = None, None
        if isinstance(step, Launch) and step.element_wise and all(tensor for tensor, _, _ in writes):
            code = step.code
            for group in groups[: -MAX_OVERTAKEN - 2 : -1]:
                if group.writes.meets([*reads, *writes]) or group.reads.meets(writes):
                    break
                if group.code == code:
                    joined = group
                    break
        if joined is None:
            groups.append(joined := _Group(code))
        joined.positions.append(position)
        joined.reads.add(reads)
        joined.writes.add(writes)
    return [group.positions for group in groups]


def table_bytes(plan: Plan) -> int:
    """Steps that share a launch have their arguments in a table, in the GPU's memory."""
    joined = [[plan.steps[position] for position in group] for group in launch_groups(plan) if len(group) > 1]
    return sum(joined_table(launches, lambda _: 0)[0].nbytes for launches in joined)


def joined_kernel(launch: Launch) -> Kernel:
    return launch.code._replace(template=KernelTemplate("maps"))


def joined_table(launches: Sequence[Launch], locate: Locate) -> tuple[Array, int]:
    """What ``templates.map_many`` reads (a row a block, then each map's arguments), and the number of blocks."""
    blocks, nbytes = sum(launch.grid[0] for launch in launches), launches[0].code.slots[0].nbytes
    rows, row = np.zeros((blocks, 4), np.int32), 0
    for index, launch in enumerate(launches):
        own = rows[row : row + launch.grid[0]]
        own[:, 0], own[:, 2] = rows.nbytes + index * nbytes, launch.arguments[0].count(0)
        own[:, 1] = THREADS * np.arange(len(own))
        row += len(own)
    arguments = b"".join(launch.arguments[0].pack(locate) for launch in launches)
    return np.concatenate([rows.ravel(), np.frombuffer(arguments, np.int32)]), blocks
