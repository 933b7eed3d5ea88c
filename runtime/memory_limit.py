"""Finds the fastest plan that fits into a session's memory limit.

A plan can shrink in three ways: it can recompute activations, give up the packed copies of weights, and give up the
workspaces of Winograd or cuDNN. Each combination of the last two is planned with as little recomputation as lets it
fit, or with as many packed copies. Only a finished plan tells its true size, so the budget for recomputation is
corrected by trial.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from tapegraph.opcodes.primitives.patterns import Renaming
from tapegraph.opcodes.primitives.view import PersistentBuffer
from tapegraph.runtime.devices import Target
from tapegraph.runtime.graph import Graph
from tapegraph.runtime.packing import constant_buffers
from tapegraph.runtime.recompute import Dropped, Recomputer

if TYPE_CHECKING:
    from tapegraph.runtime.plan import Plan

_MOST_CORRECTIONS = 6
# A plan that leaves less than this share of the room unused is not worth another attempt.
_CLOSE_ENOUGH = 0.01


class PlanSearch:
    """The graph has been through all passes but aliasing. ``finish`` makes a plan of one, and leaves it unchanged."""

    def __init__(self, graph: Graph, target: Target, finish: Callable[[Graph, Target], Plan]) -> None:
        self._targets = [
            replace(variant, keeps_copies=copies)
            for copies in (True, False)
            for variant in dict.fromkeys([target, replace(target, allow_winograd=False, allow_cudnn=False)])
        ]

        @cache
        def recomputer(keeps_copies: bool) -> Recomputer:
            return Recomputer(graph, constant_buffers(graph.nodes, graph.roots) if keeps_copies else set())

        @cache
        def plan(variant: Target, dropped: Dropped) -> Plan:
            return finish(recomputer(variant.keeps_copies).rewritten(dropped) if dropped else graph, variant)

        self._graph, self._finish, self._recomputer, self._plan = graph, finish, recomputer, plan

    @property
    def usual(self) -> Plan:
        """The plan without a limit."""
        return self._plan(self._targets[0], frozenset())

    @property
    def smallest(self) -> Plan:
        frugal = [self._tightest(variant) for variant in self._targets if not variant.keeps_copies]
        return min(self.usual, *frugal, key=lambda plan: plan.own_bytes)

    def fastest(self, room: int) -> Plan:
        """``room`` must hold the smallest plan."""
        if self.usual.own_bytes <= room:
            return self.usual
        plans = [self.smallest]
        for variant in self._targets:
            plans += [*self._recomputing(variant, room), *self._partly_packed(variant, room)]
        return min((plan for plan in plans if plan.own_bytes <= room), key=lambda plan: plan.cycles)

    def _tightest(self, variant: Target) -> Plan:
        return self._plan(variant, self._recomputer(variant.keeps_copies).tightest)

    def _recomputing(self, variant: Target, room: int) -> list[Plan]:
        plans = [self._plan(variant, frozenset())]
        if plans[0].own_bytes <= room or self._tightest(variant).own_bytes > room:
            return plans
        recomputer = self._recomputer(variant.keeps_copies)
        # The largest budget that is known to fit, and the smallest that is known not to.
        low, high = 0, recomputer.usual_peak
        budget, margin = high, int(_CLOSE_ENOUGH * room)
        while len(plans) <= _MOST_CORRECTIONS and not 0 <= (spare := room - plans[-1].own_bytes) <= margin:
            low, high = (low, budget) if spare < 0 else (budget, high)
            budget += spare - margin // 2
            budget = budget if low < budget < high else (low + high) // 2
            plans.append(self._plan(variant, recomputer.within(budget)))
        return [*plans, self._tightest(variant)]

    def _partly_packed(self, variant: Target, room: int) -> list[Plan]:
        """Bisects the number of weights that keep their copies. Work on the smallest repays its memory best."""
        packing, plans = self._plan(variant, frozenset()).packing, []
        read = dict.fromkeys(buffer for step in packing for buffer in step.reads)
        weights = sorted((each for each in read if isinstance(each, PersistentBuffer)), key=lambda each: each.nbytes)

        def is_too_large(kept: int) -> bool:
            plans.append(self._finish(_with_changing(self._graph, weights[kept:]), variant))
            return plans[-1].own_bytes > room

        bisect_left(range(len(weights)), True, key=is_too_large)
        return plans


def _with_changing(graph: Graph, weights: Sequence[PersistentBuffer]) -> Graph:
    """As if the program changed these weights, so that they are packed in every run and no copy of them stays."""
    changing = {weight.tensor_id: replace(weight, changes=True) for weight in weights}
    renaming = Renaming({buffer: buffer for node in graph.nodes for buffer in node.buffers})
    renaming.update(zip(weights, changing.values(), strict=True))
    nodes = [node.repeated(renaming, node.commands) for node in graph.nodes]
    return replace(graph, nodes=nodes, persistent=graph.persistent | changing)
