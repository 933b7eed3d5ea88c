"""The memory of a plan in one session: the arena, the persistent tensors, and packed copies of weights."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from tapegraph.opcodes.primitives.patterns import pattern_of
from tapegraph.opcodes.primitives.view import Buffer, PersistentBuffer
from tapegraph.runtime.plan import Plan
from tapegraph.runtime.pool import TensorPool
from tapegraph.runtime.protocols import Block

Found = TypeVar("Found")


@dataclass(eq=False)
class PackedCopy:
    block: Block
    users: int = 0
    # The sum of the versions of what it was made from. They only rise, so any change to one changes it.
    version: int | None = None


class PlanMemory:
    def __init__(self, plan: Plan, arena: Block, pool: TensorPool, packed: Mapping[Buffer, PackedCopy]) -> None:
        self._plan, self._arena, self._pool, self._packed = plan, arena, pool, packed
        read = {buffer for step in plan.packing for buffer in step.reads}
        self._sources = {buffer: buffer.tensor_id for buffer in read if isinstance(buffer, PersistentBuffer)}
        self._packed_versions: list[int] = []

    def locate(self, buffer: Buffer) -> tuple[Block, int]:
        """The block that holds a buffer, and the byte offset in it."""
        owner = self._plan.graph.owners.get(buffer, buffer)
        if isinstance(owner, PersistentBuffer):
            return self._pool.blocks[owner.tensor_id], 0
        return (self._packed[owner].block, 0) if owner in self._packed else (self._arena, self._plan.offsets[owner])

    def address(self, buffer: Buffer) -> int:
        block, offset = self.locate(buffer)
        return block.address + offset

    def is_in_arena(self, buffer: Buffer) -> bool:
        return self.locate(buffer)[0] is self._arena

    def begin_run(self, pack: Callable[[Sequence[int]], object]) -> None:
        """If copies are stale, call ``pack`` with the positions of the steps in ``plan.packing`` that make them."""
        versions = self._pool.versions
        if (current := [versions[tensor_id] for tensor_id in self._sources.values()]) != self._packed_versions:
            self._refresh(dict(zip(self._sources, current, strict=True)), pack)
            self._packed_versions = current
        for tensor_id in self._plan.graph.new_values:
            versions[tensor_id] += 1

    def _refresh(self, versions: dict[Buffer, int], pack: Callable[[Sequence[int]], object]) -> None:
        steps = self._plan.packing
        for step in steps:
            total = sum(versions[buffer] for buffer in step.reads)
            versions.update({buffer: versions.get(buffer, 0) + total for buffer in step.writes})
        stale = {buffer for buffer, copy in self._packed.items() if copy.version != versions[buffer]}
        pack([position for position, step in enumerate(steps) if not stale.isdisjoint(step.writes)])
        for buffer in stale:
            self._packed[buffer].version = versions[buffer]


class PackedCopies:
    """A session's packed copies. Plans that would make the same copy share it, and the last of them frees it."""

    def __init__(self, allocate: Callable[[int], Block]) -> None:
        self.nbytes = 0
        self._allocate, self._copies = allocate, dict[Hashable, PackedCopy]()

    def acquire(self, plan: Plan, resources: ExitStack) -> dict[Buffer, PackedCopy]:
        """The plan's copies, which it holds until ``resources`` is closed."""
        return _copies_of(plan, partial(self._hold, resources=resources))

    def missing_bytes(self, plan: Plan) -> int:
        """What ``acquire`` would allocate."""
        missing: dict[Hashable, int] = {}

        def find(recipe: Hashable, nbytes: int) -> Hashable:
            if recipe not in self._copies:
                missing[recipe] = nbytes
            return self._copies.get(recipe, recipe)

        _copies_of(plan, find)
        return sum(missing.values())

    def _hold(self, recipe: Hashable, nbytes: int, resources: ExitStack) -> PackedCopy:
        if (copy := self._copies.get(recipe)) is None:
            copy = self._copies[recipe] = PackedCopy(self._allocate(nbytes))
            self.nbytes += nbytes
        copy.users += 1
        resources.callback(self._release, recipe)
        return copy

    def _release(self, recipe: Hashable) -> None:
        copy = self._copies[recipe]
        copy.users -= 1
        if not copy.users:
            self.nbytes -= copy.block.nbytes
            self._copies.pop(recipe).block.free()


def _copies_of(plan: Plan, find: Callable[[Hashable, int], Found]) -> dict[Buffer, Found]:
    """A copy is known by its recipe: the patterns of the steps that write it, and the tensors and copies they read."""
    copies: dict[Buffer, Found] = {}
    recipes: dict[Buffer, list[Hashable]] = {}
    last_writers = {buffer: step for step in plan.packing for buffer in step.writes}
    for step in plan.packing:
        pattern, _ = pattern_of(step.arguments, step.reads, step.writes)
        sources = [each.tensor_id if isinstance(each, PersistentBuffer) else copies[each] for each in step.reads]
        for index, buffer in enumerate(dict.fromkeys(step.writes)):
            recipes.setdefault(buffer, []).append((pattern, index, *sources))
            if last_writers[buffer] is step:
                copies[buffer] = find(tuple(recipes[buffer]), buffer.nbytes)
    return copies
