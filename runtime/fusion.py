"""Merges element-wise maps with each other, into epilogues, and into the sources of reductions.

The nodes are visited in order, and each absorbs the producers of its inputs for as long as it can. A producer thereby
moves down to its consumer, which is safe if nothing in between touches what it writes. The two must visit their shared
buffer in the same order, so one is re-indexed to match the other. Outputs that no later node reads are then dropped.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import TypeAlias

from tapegraph.opcodes.primitives.formula import Formula, Map
from tapegraph.opcodes.primitives.nodes import Compute, Core, Node, Reduce
from tapegraph.opcodes.primitives.patterns import Memo
from tapegraph.opcodes.primitives.view import Buffer, View
from tapegraph.opcodes.tape_data import Phase
from tapegraph.runtime.dead_code import keep_outputs, tidied
from tapegraph.runtime.graph import Graph

# The largest fused map. Beyond it a kernel runs out of registers, and takes long to compile.
MAX_VIEWS = 16
MAX_TERMS = 192

# From a producer, its consumer and which buffers are needed afterwards, one node for both or else None.
Merge: TypeAlias = Callable[[Compute, Compute, Callable[[Buffer], bool]], Compute | None]


def fuse(graph: Graph) -> None:
    absorb_producers(graph, _may_merge, _merged)


def absorb_producers(graph: Graph, may_merge: Callable[[Compute, Compute], bool], merge: Merge) -> None:
    """``may_merge`` is a quick test that most pairs fail."""
    nodes, updates = graph.nodes, [command.phase is Phase.UPDATE for command in graph.commands]
    last_read = {buffer: index for index, node in enumerate(nodes) for buffer in node.reads}
    last_read.update(dict.fromkeys(graph.roots, len(nodes)))
    placed: dict[int, Node] = {}
    touches: defaultdict[Buffer, list[int]] = defaultdict(list)
    memo, tidy = Memo[Compute | None](), Memo[Compute]()

    def last_touch(buffer: Buffer) -> int:
        history = touches[buffer]
        while history and history[-1] not in placed:
            history.pop()
        return history[-1] if history else -1

    def in_update(node: Node) -> bool:
        return bool(node.commands) and updates[node.commands[-1]]

    def absorb_one(consumer: Compute, index: int) -> Compute | None:
        for position in sorted(set(map(last_touch, consumer.reads)), reverse=True):
            producer = placed.get(position)
            if not isinstance(producer, Compute) or not may_merge(producer, consumer):
                continue
            if max(map(last_touch, producer.writes)) != position:
                continue
            # A gradient that moved into the update would keep its layer's activations alive until then.
            if in_update(producer) != in_update(consumer):
                continue
            needed = {buffer: last_read.get(buffer, -1) > index for buffer in producer.writes + consumer.writes}
            buffers = producer.buffers + consumer.buffers
            key = producer.pattern, consumer.pattern, *map(buffers.index, consumer.buffers), *needed.values()
            merged, renaming = memo.recall(key, buffers, partial(merge, producer, consumer, needed.__getitem__))
            if merged is not None:
                del placed[position]
                return merged.repeated(renaming, _joined(producer.commands, consumer.commands))
        return None

    for index, node in enumerate(nodes):
        while isinstance(node, Compute) and (merged := absorb_one(node, index)) is not None:
            node = merged
        placed[index] = node
        for buffer in node.reads + node.writes:
            touches[buffer].append(index)
    graph.nodes = [
        tidied(node, lambda _: True, tidy) if isinstance(node, Compute) and node is not nodes[index] else node
        for index, node in placed.items()
    ]


def _may_merge(producer: Compute, consumer: Compute) -> bool:
    return (producer.element_wise or consumer.element_wise) and "rows" not in (producer.kernel, consumer.kernel)


def _merged(producer: Compute, consumer: Compute, needed: Callable[[Buffer], bool]) -> Compute | None:
    merged = _into_map(producer, consumer)
    if merged is None and not any(map(needed, producer.writes)):
        merged = _into_reduction(producer, consumer)
    return None if merged is None else pruned(*merged, needed)


def pruned(core: Core | None, epilogue: Map, needed: Callable[[Buffer], bool]) -> Compute | None:
    """A node with only the outputs that are needed, unless it is too large even so."""
    kept = keep_outputs(core, epilogue, needed)
    return Compute(*kept, ()) if _small_enough(*kept) else None


def _small_enough(core: Core | None, epilogue: Map) -> bool:
    maps = [epilogue, core.source] if isinstance(core, Reduce) else [epilogue]
    return all(
        len(each.inputs) + len(each.outputs) <= MAX_VIEWS and len(each.formula.terms) <= MAX_TERMS for each in maps
    )


def _into_map(producer: Compute, consumer: Compute) -> tuple[Core | None, Map] | None:
    written = set(producer.writes)
    if not written.isdisjoint([*consumer.writes, *(consumer.core.reads if consumer.core else ())]):
        return None
    link = _link(producer.map, consumer.map)
    if link is None:
        return None
    output, read = link
    first, second = producer.map, None if consumer.core else aligned(consumer.map, read, output)
    if second is None and not producer.core and (moved := aligned(producer.map, output, read)):
        first, second = moved, consumer.map
    merged = None if second is None else substituted(first, second)
    return None if merged is None else (producer.core or consumer.core, merged)


def _into_reduction(producer: Compute, consumer: Compute) -> tuple[Core, Map] | None:
    if not producer.element_wise or not isinstance(core := consumer.core, Reduce):
        return None
    if not set(producer.writes).isdisjoint(consumer.map.reads):
        return None
    link = _link(producer.map, core.source)
    moved = None if link is None else aligned(producer.map, *link)
    both = None if moved is None else substituted(moved, core.source)
    if both is None:
        return None
    source = replace(both, formula=Formula(both.formula.terms, both.formula.results[-1:]), outputs=()).renumbered()
    return Reduce(core.combine, source), consumer.map


def _joined(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    return first + second if first[-1:] < second[:1] else tuple(sorted({*first, *second}))


def _link(producer: Map, consumer: Map) -> tuple[View, View] | None:
    """An output, and the view through which the consumer reads as many of its buffer's elements."""
    for output in producer.outputs:
        for read in consumer.inputs:
            if read.buffer is output.buffer and read.count == output.count:
                return output, read
    return None


def aligned(
    source: Map, own: View, wanted: View, order: Callable[[View], tuple[int, ...]] = attrgetter("order")
) -> Map | None:
    """The same map, re-indexed so that its view ``own`` becomes ``wanted``. None if no strides can do that."""
    if own == wanted:
        return source
    own_order, wanted_order = order(own), order(wanted)
    shape = wanted.permute(*wanted_order).shape
    back = [wanted_order.index(axis) for axis in range(wanted.rank)]

    def moved(view: View) -> View | None:
        reshaped = view.permute(*own_order).try_reshape(shape)
        return None if reshaped is None else reshaped.permute(*back)

    if moved(own) != wanted:
        return None
    inputs, outputs = (
        [new for new in map(moved, views) if new is not None] for views in (source.inputs, source.outputs)
    )
    if len(inputs) + len(outputs) < len(source.inputs) + len(source.outputs):
        return None
    return Map(wanted.shape, source.formula, tuple(inputs), source.constants, tuple(outputs))


def substituted(first: Map, second: Map) -> Map | None:
    """One map for both, unless the second reads what the first writes at some other index."""
    written = {view.buffer for view in first.outputs}
    if len(written) < len(first.outputs) or not written.isdisjoint(second.gathered):
        return None
    if any(view.buffer in written and view not in first.outputs for view in second.inputs):
        return None
    return first.followed_by(second)
