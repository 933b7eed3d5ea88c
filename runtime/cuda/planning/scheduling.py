"""Orders a plan's steps so that independent ones of the same kernel share a launch.

A launch in a graph costs microseconds, which is more than the work of a bias gradient or of one weight's update. So a
backward sweep delays each step to the last launch of its kind that it can reach, and a forward sweep then advances each
launch to the first. Steps with a scalar result, such as index checks, also join reductions of other formulas.

This comes before memory is placed, and the buffers of one launch are alive together, so its steps share none by chance.
A step that moves keeps its buffers alive for longer. It stays if that would raise the peak by more than a little.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tapegraph.opcodes.primitives.nodes import Compute, Node
from tapegraph.opcodes.primitives.view import Buffer, PersistentBuffer
from tapegraph.runtime.cuda.planning.steps import Launch, Step
from tapegraph.runtime.cuda.specs import Kernel
from tapegraph.runtime.devices import Target
from tapegraph.runtime.graph import Graph

# The peak of live bytes may rise by this share, or by this many bytes if that is more.
SPARE_SHARE, SPARE_BYTES = 1 / 64, 2**20
# A launch holds the code of at most this many kernels.
MAX_KERNELS = 4
# How many launches a step tries to join.
_MOST_TRIED = 4
_READ, _TAKES_SCALARS = "read", "takes scalars"


@dataclass
class _Group:
    """The steps of one launch."""

    positions: list[int]
    # Empty if no other step can join it.
    kernels: list[Kernel]
    is_scalar: bool
    # How it uses each owner of memory. Groups that use one in equal ways may run in either order.
    uses: dict[Buffer, Hashable]

    def use(self, owner: Buffer, way: Hashable) -> None:
        self.uses[owner] = way if self.uses.get(owner, way) == way else object()

    def has_room_for(self, other: "_Group") -> bool:
        return len({*self.kernels, *other.kernels}) <= MAX_KERNELS

    def absorb(self, other: "_Group") -> None:
        self.positions += other.positions
        self.kernels += [kernel for kernel in other.kernels if kernel not in self.kernels]
        self.is_scalar &= other.is_scalar
        for owner, way in other.uses.items():
            self.use(owner, way)


def schedule(steps: Sequence[Step], graph: Graph, target: Target) -> list[list[int]]:
    """The positions of the steps, a list for each launch, in an order that gives the same results."""
    overwritten = _overwritten(graph.nodes)
    groups = [_alone(position, step, graph.owners, overwritten) for position, step in enumerate(steps)]
    inputs, returned = (
        {graph.owners.get(buffer, buffer) for buffer in buffers}
        for buffers in ([view.buffer for view in graph.inputs.values()], graph.returned)
    )
    # What no step writes is a packed copy of weights, which lies outside the arena.
    temporaries = inputs | {owner for group in groups for owner, way in group.uses.items() if way != _READ}
    sizes = {owner: owner.nbytes for owner in temporaries if not isinstance(owner, PersistentBuffer)}
    memory = _Memory(groups[::-1], sizes, returned, inputs)
    # A plan that gives up its packed copies is short of memory.
    ceiling = memory.peak + (max(int(memory.peak * SPARE_SHARE), SPARE_BYTES) if target.keeps_copies else 0)
    groups = _sweep(groups[::-1], memory, ceiling)[::-1]
    groups = _sweep(groups, _Memory(groups, sizes, inputs, returned), ceiling)
    return [sorted(group.positions) for group in groups]


def _overwritten(nodes: Sequence[Node]) -> set[Buffer]:
    """The buffers whose writers do not have a part each, as when one fills in zeros and the next stores a slice."""
    writers = defaultdict(list)
    for node in nodes:
        for buffer in dict.fromkeys(node.writes):
            writers[buffer].append(node)

    def cells(node: Node, buffer: Buffer) -> int:
        if not isinstance(node, Compute):
            return buffer.count
        return sum(view.distinct for view in node.map.outputs if view.buffer is buffer)

    # Every cell is written, so the parts are disjoint if they add up to the whole.
    shared = (buffer for buffer, own in writers.items() if len(own) > 1)
    return {buffer for buffer in shared if sum(cells(node, buffer) for node in writers[buffer]) != buffer.count}


def _alone(position: int, step: Step, owners: Mapping[Buffer, Buffer], overwritten: Container[Buffer]) -> _Group:
    group = _Group([position], [], False, {})
    if isinstance(step, Launch) and step.template.joins:
        group.kernels.append(step.code)
        group.is_scalar = step.template.name in ("map", "reduce") and all(each.count == 1 for each in step.writes)
    for buffer in step.reads:
        group.use(owners.get(buffer, buffer), _READ)
    for buffer in step.writes:
        group.use(owners.get(buffer, buffer), buffer if group.kernels and buffer not in overwritten else object())
    return group


class _Memory:
    """The live bytes at each time of a sweep. It errs high, as a buffer that a move frees sooner still counts."""

    def __init__(
        self, groups: Sequence[_Group], sizes: Mapping[Buffer, int], before: Iterable[Buffer], after: Iterable[Buffer]
    ) -> None:
        """``before`` are alive when the sweep begins, and ``after`` when it ends."""
        times = [(time, owner) for time, group in enumerate(groups) for owner in group.uses]
        times = [*((0, owner) for owner in before), *times, *((len(groups), owner) for owner in after)]
        self._sizes, self._first = sizes, {owner: time for time, owner in reversed(times)}
        # Floats, as a size from a file may not fit an integer of NumPy's.
        changes = [0.0] * (len(groups) + 2)
        for owner, last in {owner: time for time, owner in times}.items():
            changes[self._first[owner]] += sizes.get(owner, 0)
            changes[last + 1] -= sizes.get(owner, 0)
        self._live = np.cumsum(changes)
        self.peak = self._live.max()

    def fits(self, group: _Group, ceiling: float, time: int) -> bool:
        """Whether the group can move back to this time."""
        added, end = 0, time
        for first, nbytes in sorted(self._later(group, time), reverse=True):
            added, end = added + nbytes, first
            if self._live[time:end].max() + added > ceiling:
                return False
        return True

    def move(self, group: _Group, time: int) -> None:
        for first, nbytes in self._later(group, time):
            self._live[time:first] += nbytes
        self._first.update({owner: min(time, self._first[owner]) for owner in group.uses})

    def _later(self, group: _Group, time: int) -> list[tuple[int, int]]:
        """When each of the group's temporaries that is not yet alive comes to life, and its size."""
        owners = (owner for owner in group.uses if owner in self._sizes and self._first[owner] > time)
        return [(self._first[owner], self._sizes[owner]) for owner in owners]


class _Hazards:
    """For each owner of memory: the way it was last used, the last time of that, and that of any other way before."""

    def __init__(self) -> None:
        self._last: dict[Buffer, tuple[Hashable, int, int]] = {}

    def latest(self, group: _Group) -> int:
        """The last time of any group that this one must follow."""
        return max((self._conflict(owner, way) for owner, way in group.uses.items()), default=-1)

    def record(self, group: _Group, time: int) -> None:
        for owner, way in group.uses.items():
            last = self._last[owner][1] if owner in self._last else -1
            self._last[owner] = way, max(last, time), self._conflict(owner, way)

    def _conflict(self, owner: Buffer, way: Hashable) -> int:
        last_way, last, before = self._last.get(owner, (None, -1, -1))
        return before if way == last_way else last


def _sweep(groups: Sequence[_Group], memory: _Memory, ceiling: float) -> list[_Group]:
    """Move each group back into the first that it can join. Hazards are symmetric, so this works in reverse too."""
    kept: dict[int, _Group] = {}
    times_of: defaultdict[Hashable, list[int]] = defaultdict(list)
    hazards = _Hazards()

    def destination(group: _Group) -> int | None:
        for key in [*group.kernels[:1], *[_TAKES_SCALARS] * group.is_scalar]:
            times = times_of[key]
            start = bisect_right(times, hazards.latest(group))
            start = bisect_left(times, True, start, key=partial(memory.fits, group, ceiling))
            for time in times[start : start + _MOST_TRIED]:
                if kept[time].has_room_for(group):
                    return time
        return None

    for now, group in enumerate(groups):
        time = destination(group)
        hazards.record(group, now if time is None else time)
        if time is not None:
            memory.move(group, time)
            kept[time].absorb(group)
            continue
        kept[now] = group
        for kernel in group.kernels[:1]:
            times_of[kernel].append(now)
            if group.is_scalar or kernel.template.name == "reduce":
                times_of[_TAKES_SCALARS].append(now)
    return list(kept.values())
