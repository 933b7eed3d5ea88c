"""The arithmetic of a node and the memory that it touches, whatever the device."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tapegraph.opcodes.primitives.formula import Map
from tapegraph.opcodes.primitives.nodes import (
    Composite,
    Compute,
    Contract,
    Convolve,
    ConvPass,
    Node,
    Reduce,
    ReduceOp,
    Scatter,
)
from tapegraph.opcodes.primitives.patterns import Pattern
from tapegraph.opcodes.primitives.view import Buffer, View

# CPUs and GPUs both do about this many FLOPs in the time that a byte takes to come from memory.
FLOPS_PER_BYTE = 16


class NodeWork(NamedTuple):
    """``flops`` counts one for each element of a map or a reduction, however long its formula."""

    flops: int
    touched: dict[Buffer, int]

    @property
    def cost(self) -> int:
        return self.flops + FLOPS_PER_BYTE * sum(self.touched.values())


def work_of(nodes: Iterable[Node]) -> Iterator[NodeWork]:
    known: dict[Pattern, tuple[int, list[int]]] = {}
    for node in nodes:
        if node.pattern not in known:
            touched = _touched(node)
            known[node.pattern] = _flops(node), [min(buffer.nbytes, touched[buffer]) for buffer in node.buffers]
        flops, counts = known[node.pattern]
        yield NodeWork(flops, {buffer: count for buffer, count in zip(node.buffers, counts, strict=True) if count})


def _flops(node: Node) -> int:
    if isinstance(node, Composite):
        return node.flops
    if isinstance(node, Scatter):
        return node.source.count
    match node.core:
        case Contract(a):
            return 2 * a.count
        case Convolve(a, b, kind):
            own = node.map.shape
            results, weights = {ConvPass.OUTPUT: (own, b.shape), ConvPass.INPUT: (a.shape, b.shape)}.get(
                kind, (b.shape, own)
            )
            return 2 * math.prod(results) * math.prod(weights[1:])
        case Reduce(_, source):
            return math.prod(source.shape)
    return math.prod(node.map.shape)


def _touched(node: Node) -> Counter[Buffer]:
    if isinstance(node, Composite):
        return _viewed([*node.inputs, *node.outputs])
    if isinstance(node, Scatter):
        written = node.source.count if node.combine is ReduceOp.LAST else node.output.count
        return _viewed([node.source, node.index]) + Counter({node.output.buffer: written * node.output.dtype.itemsize})
    assert isinstance(node, Compute)
    if isinstance(node.core, Reduce):
        return _mapped(node.core.source) + _mapped(node.map)
    return _viewed([node.core.a, node.core.b] if node.core else []) + _mapped(node.map)


def _mapped(source: Map) -> Counter[Buffer]:
    gathered = {buffer: math.prod(source.shape) * buffer.dtype.itemsize for buffer in source.gathered}
    return _viewed(view for view in source.views if view.buffer not in gathered) + Counter(gathered)


def _viewed(views: Iterable[View]) -> Counter[Buffer]:
    counts = Counter[Buffer]()
    for view in views:
        if view.buffer.is_memory:
            counts[view.buffer] += view.distinct * view.dtype.itemsize
    return counts
