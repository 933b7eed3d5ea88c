"""The plans that a session keeps, bounded by the bytes that they hold."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from tapegraph.opcodes.primitives.view import Buffer
from tapegraph.runtime.backend import Replay
from tapegraph.runtime.plan import Plan
from tapegraph.runtime.plan_memory import PackedCopies, PackedCopy

MAX_BYTES = 128 << 20
# Packed copies count towards that only beyond so many times the weights, which both of Winograd's forms fit in.
FREE_COPIES = 8
# These stay whatever their size, or an epoch's full batches and its last one could evict each other.
LATEST_OF_A_PROGRAM = 2
# Python's objects for a plan, and for each of its steps.
_PLAN_BYTES, _STEP_BYTES = 8192, 1024


@dataclass(eq=False)
class KeptPlan:
    """It holds its packed copies for as long as it is kept, and its replay only until the arena moves."""

    plan: Plan
    packed: dict[Buffer, PackedCopy]
    resources: ExitStack
    replay: Replay | None = None
    nbytes: int = 0

    def bind(self, replay: Replay) -> None:
        self.replay = replay
        self.nbytes = _PLAN_BYTES + _STEP_BYTES * (len(self.plan.steps) + len(self.plan.packing)) + replay.nbytes

    def unbind(self) -> None:
        replay, self.replay = self.replay, None
        if replay is not None:
            replay.close()


class KeptPlans:
    """In the order of their last use."""

    def __init__(self, copies: PackedCopies, weight_bytes: int) -> None:
        self._plans: dict[Hashable, KeptPlan] = {}
        self._copies, self._free_bytes = copies, FREE_COPIES * weight_bytes

    def __iter__(self) -> Iterator[KeptPlan]:
        return iter(self._plans.values())

    def use(self, key: Hashable) -> KeptPlan | None:
        if (kept := self._plans.pop(key, None)) is not None:
            self._plans[key] = kept
        return kept

    def add(self, key: Hashable, plan: Plan) -> KeptPlan:
        with ExitStack() as resources:
            packed = self._copies.acquire(plan, resources)
            kept = self._plans[key] = KeptPlan(plan, packed, resources.pop_all())
        return kept

    def drop(self, key: Hashable) -> None:
        kept = self._plans.pop(key)
        with kept.resources:
            kept.unbind()

    def drop_all(self) -> None:
        for key in list(self._plans):
            self.drop(key)

    def drop_packing(self, spared: Hashable) -> None:
        """Drop the plans that hold packed copies, but for one."""
        for key, kept in list(self._plans.items()):
            if kept.packed and key != spared:
                self.drop(key)

    def trim(self) -> None:
        """Drop the least recently used until the rest fit."""
        held = sum(kept.nbytes for kept in self)

        def fit() -> bool:
            return held + max(0, self._copies.nbytes - self._free_bytes) <= MAX_BYTES

        if fit():
            return
        counts = Counter(kept.plan.graph.program for kept in self)
        for key, kept in list(self._plans.items()):
            if counts[kept.plan.graph.program] > LATEST_OF_A_PROGRAM:
                counts[kept.plan.graph.program] -= 1
                held -= kept.nbytes
                self.drop(key)
                if fit():
                    return
