"""Joins the reductions and maps that go over the same rows into one node, so that a kernel reads each row once.

That makes one kernel of a softmax, a norm, a cross-entropy or the gradient of one, however it was written. The node is
a map whose formula also has terms that combine along its last axis. A value that is one number for each row, whether
input or output, has a stride of 0 there.
"""

import math
from collections.abc import Callable
from functools import partial

from tapegraph.opcodes.primitives.formula import Map, flatten
from tapegraph.opcodes.primitives.nodes import Compute, Reduce, over_row
from tapegraph.opcodes.primitives.view import Buffer, View
from tapegraph.runtime.fusion import absorb_producers, aligned, pruned, substituted
from tapegraph.runtime.graph import Graph

_KERNELS = frozenset(("map", "reduce", "rows"))


def fuse_rows(graph: Graph, takes: Callable[[int, int], bool]) -> None:
    """``takes`` says whether the back end wants a kernel for so many rows of such a length."""
    if any(node.kernel == "reduce" for node in graph.nodes):
        absorb_producers(graph, _may_merge, partial(_merged, takes))


def _may_merge(producer: Compute, consumer: Compute) -> bool:
    return {producer.kernel, consumer.kernel} <= _KERNELS and not (producer.element_wise and consumer.element_wise)


def _merged(
    takes: Callable[[int, int], bool], producer: Compute, consumer: Compute, needed: Callable[[Buffer], bool]
) -> Compute | None:
    first, second = _as_map(producer), _as_map(consumer)
    if first is None or second is None or math.prod(first.shape) != math.prod(second.shape):
        return None
    links = [(output, read) for output in first.outputs for read in second.inputs if read.buffer is output.buffer]
    if not links or not set(first.writes).isdisjoint(second.writes):
        return None
    output, read = links[0]
    reducing = [each for each, node in ((first, producer), (second, consumer)) if not node.element_wise]
    *across, length = reducing[0].shape
    if not takes(math.prod(across), length) or not all(map(_has_contiguous_rows, reducing)):
        return None
    # A scalar, such as an index check's flag, would join any map that happens to have the batch's size.
    if consumer.element_wise and math.prod(across) == 1 and not _share_a_row(first, second):
        return None
    # Re-indexing keeps the consumer's rows only if the link runs along those of both in the same way.
    if len(reducing) == 2 and (second.shape[-1], read.strides[-1]) != (length, output.strides[-1]):
        return None
    if producer.element_wise:
        moved = aligned(first, output, read, _row_last)
        merged = moved and substituted(moved, second)
    else:
        moved = aligned(second, read, output, _row_last)
        merged = moved and substituted(first, moved)
    return pruned(None, merged, needed) if merged and _has_contiguous_rows(merged) else None


def _share_a_row(first: Map, second: Map) -> bool:
    return any(view.distinct > 1 and view.buffer in second.reads for view in first.views)


def _as_map(node: Compute) -> Map | None:
    """A reduction becomes a row-wise map, if the axes that it combines can be seen as one."""
    if not isinstance(node.core, Reduce):
        return node.map
    source, rank = node.core.source, len(node.map.shape)
    shape = *node.map.shape, math.prod(source.shape[rank:])
    inputs = tuple(new for view in source.inputs if (new := view.try_reshape(shape)) is not None)
    if len(inputs) < len(source.inputs):
        return None
    (value,) = Map(shape, source.formula, inputs, source.constants, ()).expressions()
    epilogue = node.map.transform(lambda view: view.unsqueeze(-1).broadcast(shape))
    whole = flatten(epilogue.expressions(over_row(node.core.combine, value)), shape, epilogue.outputs)
    # An output that needs no reduction could be left alone by dead code elimination, in a map that repeats its stores.
    return whole if all(map(whole.formula.passes_before().__getitem__, whole.formula.results)) else None


def _row_last(view: View) -> tuple[int, ...]:
    """The axes from outermost in memory to innermost, and then the broadcast ones."""
    return tuple(sorted(range(view.rank), key=lambda axis: -abs(view.strides[axis])))


def _has_contiguous_rows(source: Map) -> bool:
    return all(view.strides[-1] in (0, 1) for view in source.views if view.in_memory)
