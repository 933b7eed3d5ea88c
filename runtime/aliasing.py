"""Decides which buffers take over another's memory: updates in place, and maps over an input that is no longer needed.

Until this pass, every value has a buffer of its own. An output may alias an input if the node is that input's last
reader, and reads each element only at the index where it writes it. A copy that thereby lands on its own source
gets no step, which is how a scatter comes to work in place.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from functools import partial
from itertools import takewhile

from tapegraph.opcodes.primitives.formula import storing
from tapegraph.opcodes.primitives.nodes import Compute, Node, ReduceOp, Scatter
from tapegraph.opcodes.primitives.view import Buffer, PersistentBuffer, whole
from tapegraph.runtime.graph import Graph
from tapegraph.runtime.packing import constant_buffers


def choose_aliases(graph: Graph, borrows_inputs: bool, packs_weights: bool, smallest: int) -> None:
    """Fill in ``graph.owners``. The two traits say which buffers must stay as they are.

    A map's result of fewer bytes than ``smallest`` gets memory of its own, unless a scatter is to work on it in place.

    A new value that cannot be written straight into its persistent buffer gets a copy at the end of the graph.
    """
    kept = constant_buffers(graph.nodes, graph.roots) if packs_weights else set()
    kept.update(view.buffer for view in graph.inputs.values() if borrows_inputs)
    nodes = list(graph.nodes)
    last_read = {buffer: index for index, node in enumerate(nodes) for buffer in node.reads}
    # Each buffer's first writer.
    writer = {buffer: index for index, node in reversed(list(enumerate(nodes))) for buffer in node.writes}
    overwritten = {node.output.buffer for node in nodes if isinstance(node, Scatter) and node.combine is ReduceOp.LAST}
    roots = graph.roots | kept
    owners, verdicts = graph.owners, dict[Hashable, bool]()

    def may_alias(node: Node, old: Buffer, new: Buffer) -> bool:
        if not isinstance(node, Compute):
            return False
        if (key := (node.pattern, node.buffers.index(old), node.buffers.index(new))) not in verdicts:
            verdicts[key] = _may_alias(node, old, new)
        return verdicts[key]

    def earlier_versions(buffer: Buffer) -> Iterator[Buffer]:
        """The buffer, and back through the scatters' results that it is a copy of, while nothing else needs those."""
        yield buffer
        while (source := _copied(nodes[writer[buffer]])) in overwritten and source not in roots:
            if source is None or last_read[source] != writer[buffer]:
                return
            yield (buffer := source)

    def can_take(persistent: Buffer, new: Buffer) -> bool:
        read_until, index = last_read.get(persistent, -1), writer[new]
        return read_until < index or (read_until == index and may_alias(nodes[index], persistent, new))

    for tensor_id, value in graph.new_values.items():
        if not value.count:
            continue
        persistent = graph.persistent[tensor_id]
        versions = list(takewhile(partial(can_take, persistent), earlier_versions(value.buffer)))
        owners.update(dict.fromkeys(versions, persistent))
        if not versions:
            commands = nodes[writer[value.buffer]].commands
            graph.nodes.append(Compute(None, storing(whole(persistent, value.shape), value), commands))

    writers = Counter(buffer for node in nodes for buffer in node.writes)

    def is_worth_it(new: Buffer) -> bool:
        return writers[new] == 1 and new.nbytes >= smallest

    for index, node in enumerate(nodes):
        dying = [
            old
            for old in dict.fromkeys(node.reads)
            if last_read[old] == index and old not in roots and not isinstance(owners.get(old, old), PersistentBuffer)
        ]
        for new in node.writes:
            old = next((old for old in dying if may_alias(node, old, new)), None)
            if old is not None and new not in owners and (new in overwritten or is_worth_it(new)):
                owners[new] = owners.get(old, old)
                dying.remove(old)


def is_redundant(node: Node, graph: Graph) -> bool:
    """Whether it copies a buffer to an alias of that buffer."""
    if not (len(node.reads) == len(node.writes) == 1):
        return False
    source, target = (graph.owners.get(buffer, buffer) for buffer in (*node.reads, *node.writes))
    return source is target and _copied(node) is not None


def _copied(node: Node) -> Buffer | None:
    """The buffer that the node copies whole, each element to the same offset, if that is all it does."""
    if not (isinstance(node, Compute) and node.element_wise and len(node.reads) == len(node.writes) == 1):
        return None
    is_plain = [term.operation for term in node.map.formula.terms] == ["load"]
    return node.reads[0] if is_plain and _may_alias(node, node.reads[0], node.writes[0]) else None


def _may_alias(node: Compute, old: Buffer, new: Buffer) -> bool:
    """Whether the node reads each element of ``old`` only at the index where it writes that of ``new``."""
    if (old.dtype, old.count) != (new.dtype, new.count):
        return False
    if old in node.map.gathered or (node.core is not None and old in node.core.reads):
        return False
    views = [view for view in node.map.views if view.buffer in (old, new)]
    # A row's one number is read all along the row, by several threads on a GPU.
    return len({(view.offset, view.strides) for view in views}) == 1 and views[0].distinct == views[0].count
