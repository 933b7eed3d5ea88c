"""Trades time for memory: drops values of the forward pass, and computes them again where the backward pass reads them.

A *dropped* buffer is free after its last reader in the forward pass. Its writers are cloned, onto a new buffer, just
before the first later node or clone that reads it. So no node runs more than twice. Results and new values of
persistent tensors are never dropped: statistics move once, and random numbers, which come from a counter, repeat.

What to drop is chosen in two steps. The forward pass is cut into segments, where few bytes cross from one to the next,
and all else is dropped: this is gradient checkpointing. Then buffers are kept again for as long as the budget allows,
beginning with those that cost most to recompute for their size.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Set
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.primitives.nodes import Compute, Node, Product
from tapegraph.opcodes.primitives.patterns import Renaming
from tapegraph.opcodes.primitives.view import Buffer, PersistentBuffer
from tapegraph.opcodes.tape_data import Phase
from tapegraph.runtime.dead_code import drop_dead_code
from tapegraph.runtime.fusion import fuse
from tapegraph.runtime.graph import Graph
from tapegraph.runtime.node_work import work_of

Dropped: TypeAlias = frozenset[Buffer]

# Each way to cut the forward pass has segments this much smaller than the one before.
_SHRINKING, _MOST_CUTTINGS = 0.8, 24
# How many of the cuttings that fit a budget are filled up to it, to find the cheapest.
_MOST_COMPARED = 4
# Room above the lowest peak, for what is small and dear, such as a norm's statistics.
_SLACK = 1.01
_MOST_ROUNDS = 8


class _Entry(NamedTuple):
    """A node of the graph, to run at the place of node ``time``. If that is a later one, it is a clone."""

    node: int
    time: int


class _Schedule(NamedTuple):
    entries: list[_Entry]
    recomputed: Set[Buffer]
    # The bytes alive during each entry.
    alive: Array
    # The entries during which each recomputed buffer is absent.
    gaps: dict[Buffer, slice]

    @property
    def peak(self) -> int:
        return int(self.alive.max(initial=0))


class Recomputer:
    """For a graph that has no aliases yet. Its byte counts leave out aliasing, workspaces and gaps in the arena."""

    def __init__(self, graph: Graph, hoisted: Set[Buffer]) -> None:
        self._nodes = [part for node in graph.nodes for part in _without_activation(node)]
        self._was_split = len(self._nodes) > len(graph.nodes)
        self._graph = graph = replace(graph, nodes=self._nodes)
        self._costs = [work.cost for work in work_of(graph.nodes)]
        phases = [graph.commands[node.commands[-1]].phase if node.commands else None for node in graph.nodes]
        self._forward = [index for index, phase in enumerate(phases) if phase is Phase.FORWARD]
        self._outside_arena = hoisted | {view.buffer for view in graph.new_values.values()}
        others = [node for node, phase in zip(graph.nodes, phases, strict=True) if phase is not Phase.FORWARD]
        fixed = graph.roots | hoisted | {buffer for node in others for buffer in node.writes}
        # For each buffer that may be dropped: its last use in the forward pass, and its first reader after that.
        self._forward_end: dict[Buffer, int] = {}
        self._late_reader: dict[Buffer, int] = {}
        for index in self._forward:
            node = graph.nodes[index]
            self._forward_end.update({buffer: index for buffer in node.reads if buffer in self._forward_end})
            self._forward_end.update({buffer: index for buffer in node.writes if buffer not in fixed})
        for index, node in enumerate(graph.nodes):
            for buffer in node.reads:
                if index > self._forward_end.get(buffer, index):
                    self._late_reader.setdefault(buffer, index)

    @property
    def usual_peak(self) -> int:
        return self._schedule(frozenset()).peak

    @cached_property
    def tightest(self) -> Dropped:
        """The choice that needs least memory."""
        return self.within(int(_SLACK * self._cuttings[0][0]))

    def within(self, budget: int) -> Dropped:
        """The cheapest choice found that needs no more than these bytes, or else one that comes nearest."""
        fitting = [dropped for peak, dropped in self._cuttings if peak <= budget] or [self._cuttings[0][1]]
        spread = fitting[:: -(-len(fitting) // _MOST_COMPARED)]
        return min((self._filled(dropped, budget) for dropped in spread), key=self._extra_cost)

    def rewritten(self, dropped: Dropped) -> Graph:
        schedule, nodes = self._schedule(dropped), []
        clones = {buffer: replace(buffer) for buffer in schedule.recomputed}
        for index, time in schedule.entries:
            node = self._nodes[index]
            renaming = Renaming({buffer: buffer for buffer in node.buffers})
            renaming.update({buffer: clones[buffer] for buffer in node.reads if self._is_clone(buffer, time, dropped)})
            if time > index:  # An output that was kept is written nowhere: dead code elimination removes it.
                renaming.update({buffer: clones.get(buffer) or replace(buffer) for buffer in node.writes})
            nodes.append(node.repeated(renaming, node.commands))
        graph = replace(self._graph, nodes=nodes, recomputed=frozenset(clones.values()))
        drop_dead_code(graph)
        if self._was_split:
            fuse(graph)
            drop_dead_code(graph)
        return graph

    def _is_clone(self, buffer: Buffer, time: int, dropped: Dropped) -> bool:
        """Whether a reader at this time gets the recomputed buffer."""
        return buffer in dropped and time > self._forward_end[buffer]

    def _schedule(self, dropped: Dropped) -> _Schedule:
        needed_at = {buffer: time for buffer, time in self._late_reader.items() if buffer in dropped}
        entries = [_Entry(index, index) for index in range(len(self._nodes))]
        for index in reversed(self._forward):
            node = self._nodes[index]
            if outputs := [buffer for buffer in node.writes if buffer in needed_at]:
                entries.append(_Entry(index, time := min(needed_at[buffer] for buffer in outputs)))
                # A buffer's earlier writers must stay before this one.
                needed_at.update(dict.fromkeys(outputs, time))
                for buffer in node.reads:
                    if self._is_clone(buffer, time, dropped):
                        needed_at[buffer] = min(time, needed_at.get(buffer, time))
        entries.sort(key=lambda entry: (entry.time, entry.node))

        # By a buffer and whether it is the clone: the first and the last entry that use it.
        spans = {(view.buffer, False): [0, 0] for view in self._graph.inputs.values()}
        for position, (index, time) in enumerate(entries):
            node = self._nodes[index]
            for buffer in node.reads:
                spans.setdefault((buffer, self._is_clone(buffer, time, dropped)), [position, 0])[1] = position
            for buffer in node.writes:
                if time == index or buffer in needed_at:
                    spans.setdefault((buffer, time > index), [position, 0])[1] = position
        for buffer in self._graph.returned:
            spans.setdefault((buffer, False), [0, 0])[1] = len(entries) - 1
        changes = [0] * (len(entries) + 2)
        for (buffer, _), (first, last) in spans.items():
            if buffer.is_memory and not isinstance(buffer, PersistentBuffer) and buffer not in self._outside_arena:
                changes[first] += buffer.nbytes
                changes[last + 1] -= buffer.nbytes
        gaps = {buffer: slice(spans[buffer, False][1] + 1, spans[buffer, True][0]) for buffer in needed_at}
        return _Schedule(entries, needed_at.keys(), np.cumsum(changes, dtype=np.float64), gaps)

    def _extra_cost(self, dropped: Dropped) -> int:
        return sum(self._costs[index] for index, time in self._schedule(dropped).entries if time > index)

    @cached_property
    def _cuttings(self) -> list[tuple[int, Dropped]]:
        """Ways to cut the forward pass, each with its peak, from the lowest up."""
        saved = sum(buffer.nbytes for buffer in self._late_reader)
        everything = frozenset(self._forward_end)
        ways = [everything.difference(self._checkpoints(saved * _SHRINKING**turn)) for turn in range(_MOST_CUTTINGS)]
        distinct = dict.fromkeys([frozenset(), *ways])
        return sorted(((self._schedule(dropped).peak, dropped) for dropped in distinct), key=lambda pair: pair[0])

    def _checkpoints(self, room: float) -> Iterator[Buffer]:
        """What crosses the cuts. Later segments are shorter, as more checkpoints are alive beside them."""
        start, smallest = 0, room / 4
        while start < len(self._forward):
            stop = self._segment_end(start, max(room, smallest))
            last = self._forward[stop - 1]
            written = {buffer for index in self._forward[start:stop] for buffer in self._nodes[index].writes}
            crossing = [buffer for buffer in written if self._forward_end.get(buffer, last) > last]
            yield from crossing
            start, room = stop, room - sum(buffer.nbytes for buffer in crossing)

    def _segment_end(self, start: int, room: float) -> int:
        """Of the cuts that fill half the room or more, the one that frees most bytes for each that crosses it."""
        saved, crossing, seen, ending = 0, 0, set(), Counter[int]()
        cuts: list[tuple[int, int, int]] = []
        for stop in range(start + 1, len(self._forward) + 1):
            index = self._forward[stop - 1]
            for buffer in self._nodes[index].writes:
                if buffer in self._forward_end and buffer not in seen:
                    seen.add(buffer)
                    saved += buffer.nbytes if buffer in self._late_reader else 0
                    crossing += buffer.nbytes
                    ending[self._forward_end[buffer]] += buffer.nbytes
            crossing -= ending[index]
            if cuts and saved > room:
                break
            cuts.append((saved, crossing, stop))
        return max((saved / (crossing + 1), stop) for saved, crossing, stop in cuts if 2 * saved >= cuts[-1][0])[1]

    def _filled(self, dropped: Dropped, budget: int) -> Dropped:
        """With as much kept again as fits. Keeping a buffer may free its sources, so it takes several rounds."""
        for _ in range(_MOST_ROUNDS):
            _, recomputed, alive, gaps = self._schedule(dropped)
            costs, sources = self._costs_of(recomputed)
            kept, passed = set(), set[Buffer]()
            # Of equals the later goes first, as it is kept for a shorter time.
            for buffer in sorted(costs, key=lambda buffer: costs[buffer] / max(1, buffer.nbytes))[::-1]:
                if buffer not in passed and alive[gaps[buffer]].max(initial=0) + buffer.nbytes <= budget:
                    alive[gaps[buffer]] += buffer.nbytes
                    kept.add(buffer)
                    unread = [buffer]
                    while unread:
                        passed.update(further := sources[unread.pop()] - passed)
                        unread += further
            if not kept:
                break
            dropped -= kept
        return dropped

    def _costs_of(self, recomputed: Set[Buffer]) -> tuple[dict[Buffer, float], dict[Buffer, set[Buffer]]]:
        """What each costs, with its share of the sources that are recomputed only for other clones; and those."""
        clones = [index for index in self._forward if not recomputed.isdisjoint(self._nodes[index].writes)]
        readers = Counter(buffer for index in clones for buffer in set(self._nodes[index].reads))
        costs: defaultdict[Buffer, float] = defaultdict(float)
        sources: defaultdict[Buffer, set[Buffer]] = defaultdict(set)
        for index in clones:
            node = self._nodes[index]
            own = [
                buffer for buffer in dict.fromkeys(node.reads) if buffer in costs and buffer not in self._late_reader
            ]
            cost = self._costs[index] + sum(costs[buffer] / readers[buffer] for buffer in own)
            for buffer in filter(recomputed.__contains__, node.writes):
                costs[buffer] += cost
                sources[buffer].update(own)
        return costs, sources


def _without_activation(node: Node) -> list[Node]:
    """A product that stores its result and also a function of it, in two, so that the latter is cheap to recompute."""
    if isinstance(node, Compute) and len(set(node.writes)) == len(node.writes) > 1 and isinstance(node.core, Product):
        for position in range(len(node.writes)):
            rest = node.map.after_output(position)
            if all(term.operation != "core" for term in rest.formula.terms):
                first = node.map.keeping([position]).renumbered()
                return [Compute(node.core, first, node.commands), Compute(None, rest, node.commands)]
    return [node]
