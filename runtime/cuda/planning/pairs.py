"""Finds two reductions in a row that read one tensor, so that one pass over it serves both.

They are a mean and the squared deviations from it, as in a batch norm, or two sums that do not depend on each other, as
in its gradient. A pair becomes one reduction with several running totals, which its epilogue sees as several cores.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tapegraph.opcodes.dtypes import FLOATS
from tapegraph.opcodes.primitives.expr import CoreResult, Literal
from tapegraph.opcodes.primitives.formula import Formula, Map, flatten, storing
from tapegraph.opcodes.primitives.nodes import Compute, Node, Reduce, ReduceOp
from tapegraph.opcodes.primitives.view import Buffer
from tapegraph.runtime.fusion import MAX_VIEWS


def pair_reductions(nodes: Sequence[Node], owners: Mapping[Buffer, Buffer]) -> list[Node]:
    """The nodes, with one for each pair. Its source has a result for each of the totals in ``specs.TOTALS``."""
    paired: list[Node] = []
    for node in nodes:
        if paired and (pair := _pair(paired[-1], node, owners)):
            paired[-1] = pair
        else:
            paired.append(node)
    return paired


def _pair(first: Node, second: Node, owners: Mapping[Buffer, Buffer]) -> Compute | None:
    if not (isinstance(first, Compute) and isinstance(second, Compute) and _is_sum(first) and _is_sum(second)):
        return None
    source, other = _source(first), _source(second)
    if (source.shape, source.result_dtypes, first.map.shape) != (other.shape, other.result_dtypes, second.map.shape):
        return None
    if len({*source.inputs, *other.inputs}) > MAX_VIEWS or _overwrites(second, first, owners):
        return None
    # The thread that computes one of the first's results has it at hand, but no other.
    taken = [view for view in second.map.inputs if view.buffer in first.writes]
    if any(view not in first.map.outputs or view.buffer in second.map.gathered for view in taken):
        return None
    totals = source.expressions()
    if set(first.writes).isdisjoint(other.reads) and _share_a_tensor(source, other):
        totals += other.expressions()
    elif _are_moments(source, first.map, other):
        # Deviations are taken from the first element, which leaves no large mean to cost the running mean digits.
        (x,), rank = source.inputs, len(first.map.shape)
        start = x.restride((*x.shape[:rank], *[1] * (x.rank - rank)), x.strides)
        totals += Literal(0, x.dtype), Literal(1, x.dtype), x - start
    else:
        return None
    core, commands = Reduce(ReduceOp.SUM, flatten(totals, source.shape)), sorted({*first.commands, *second.commands})
    return Compute(core, first.map.followed_by(_on_second_total(second.map)).renumbered(), tuple(commands))


def _is_sum(node: Compute) -> bool:
    if node.kernel != "reduce" or not isinstance(core := node.core, Reduce):
        return False
    return core.combine is ReduceOp.SUM and core.source.result_dtypes[0] in FLOATS


def _source(node: Compute) -> Map:
    assert isinstance(node.core, Reduce)
    return node.core.source


def _overwrites(second: Compute, first: Compute, owners: Mapping[Buffer, Buffer]) -> bool:
    """Whether the second stores into memory that the first uses, which is safe only once the first has finished."""
    used = {owners.get(buffer, buffer) for buffer in first.buffers}
    return any(owners.get(buffer, buffer) in used for buffer in second.writes)


def _share_a_tensor(source: Map, other: Map) -> bool:
    shared = (view for view in source.inputs if view in other.inputs and view.in_memory and view.dtype in FLOATS)
    return any(view.distinct == view.count for view in shared)


def _are_moments(source: Map, epilogue: Map, other: Map) -> bool:
    """Whether the first stores the mean of a tensor, and the second adds up the squared deviations from that."""
    if len(source.inputs) != 1 or source != flatten(source.inputs, source.shape):
        return False
    (x,), mean = source.inputs, epilogue.outputs[0]
    reduced = range(mean.rank, x.rank)
    deviation = x - mean.unsqueeze(*reduced)
    divides = storing(mean, CoreResult(mean.shape, x.dtype) / math.prod(x.shape[axis] for axis in reduced))
    return epilogue == divides and other == flatten([deviation * deviation], x.shape)


def _on_second_total(epilogue: Map) -> Map:
    terms = [term._replace(slot=1) if term.operation == "core" else term for term in epilogue.formula.terms]
    return replace(epilogue, formula=Formula(tuple(terms), epilogue.formula.results))
