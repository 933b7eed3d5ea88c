"""Checks the rules that every pass must keep. A broken rule is our own bug, and never a tape's."""

from collections import Counter
from collections.abc import Iterator

from tapegraph.opcodes.dtypes import BOOL, FLOATS, INT64, DType, sum_dtype
from tapegraph.opcodes.primitives.expr import result_dtype
from tapegraph.opcodes.primitives.formula import Map, Term
from tapegraph.opcodes.primitives.nodes import Composite, Compute, Contract, Node, Reduce, Scatter
from tapegraph.opcodes.primitives.view import Buffer, PersistentBuffer, View
from tapegraph.runtime.graph import Graph


def check_graph(graph: Graph) -> None:
    """Buffers are written before they are read, views stay inside their buffers, and types and shapes agree.

    A buffer may have several writers, whose parts may overlap, but none may come after its first reader.
    """
    written = Counter({view.buffer: view.count for view in graph.inputs.values()})
    read: set[Buffer] = set()

    def is_ready(buffer: Buffer) -> bool:
        return isinstance(buffer, PersistentBuffer) or written[buffer] >= buffer.count

    for position, outer in enumerate(graph.nodes):
        for node in _members(outer):
            faults = list(_scatter_faults(node) if isinstance(node, Scatter) else _compute_faults(node))
            faults += [
                f"it reads {buffer} before all of it is written" for buffer in node.reads if not is_ready(buffer)
            ]
            read.update(node.reads)
            for view in [node.output] if isinstance(node, Scatter) else node.map.outputs:
                written[view.buffer] += view.distinct
                if view.buffer in read and not isinstance(view.buffer, PersistentBuffer):
                    faults.append(f"it writes {view.buffer} after that was read")
            if faults:
                raise AssertionError(f"node {position} ({node.kernel}): {faults[0]}")
    for buffer in graph.roots:
        if not is_ready(buffer):
            raise AssertionError(f"the result {buffer} is not written in full")


def _members(node: Node) -> list[Compute | Scatter]:
    return [leaf for member in node.decompose() for leaf in _members(member)] if isinstance(node, Composite) else [node]


def _scatter_faults(node: Scatter) -> Iterator[str]:
    for view in (node.source, node.index):
        yield from _view_faults(view, (*node.output.shape[:-1], node.source.shape[-1]))
    yield from _view_faults(node.output, node.output.shape)
    if (node.source.dtype, node.index.dtype) != (node.output.dtype, INT64):
        yield f"it scatters {node.source.dtype} into {node.output.dtype} by indices of {node.index.dtype}"


def _compute_faults(node: Compute) -> Iterator[str]:
    core, shape, dtype = node.core, node.map.shape, None
    if isinstance(core, Reduce):
        yield from _map_faults(core.source, None)
        (dtype,), shape = core.source.result_dtypes, core.source.shape
    elif core is not None:
        dtype, shape = sum_dtype(core.a.dtype), core.a.shape if isinstance(core, Contract) else shape
        for view in (core.a, core.b):
            yield from _view_faults(view, shape if isinstance(core, Contract) else view.shape)
        if not (core.a.in_memory and core.b.in_memory and core.b.dtype == core.a.dtype and dtype in FLOATS):
            yield "its operands are not floats of one type in memory"
    if shape[: len(node.map.shape)] != node.map.shape:
        yield f"its core's shape {shape} does not begin with its epilogue's, {node.map.shape}"
    yield from _map_faults(node.map, dtype)
    if (stored := [view.dtype for view in node.map.outputs]) != node.map.result_dtypes:
        yield f"it stores {node.map.result_dtypes} as {stored}"


def _map_faults(source: Map, core_dtype: DType | None) -> Iterator[str]:
    for view in source.views:
        yield from _view_faults(view, source.shape)
    for number, term in enumerate(source.formula.terms):
        if max(term.arguments, default=-1) >= number:
            yield f"term {number} uses a later one"
        elif (expected := _expected_dtype(source, term, core_dtype)) is None or expected != term.dtype:
            yield f"term {number} ({term.operation}) cannot be {term.dtype}"


def _expected_dtype(source: Map, term: Term, core_dtype: DType | None) -> DType | None:
    arguments = [source.formula.terms[argument].dtype for argument in term.arguments]
    match term.operation:
        case "load" | "iota" | "gather":
            return source.inputs[term.slot].dtype if arguments in ([], [INT64]) else None
        case "core":
            return core_dtype
        case "constant" | "literal" | "cast":
            return term.dtype
        case "row_sum" | "row_max" | "row_min":
            return arguments[0] if core_dtype is None else None
        case "where":
            return arguments[1] if arguments == [BOOL, arguments[1], arguments[1]] else None
    return result_dtype(term.operation, arguments[0]) if len(set(arguments)) == 1 else None


def _view_faults(view: View, shape: tuple[int, ...]) -> Iterator[str]:
    lowest, highest = view.span
    if view.shape != shape or not view.count:
        yield f"a view of {view.buffer} is empty, or has the shape {view.shape} for {shape}"
    elif view.in_memory and not 0 <= lowest <= highest < view.buffer.count:
        yield f"a view reaches the elements {lowest} to {highest} of {view.buffer}"
