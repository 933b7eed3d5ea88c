"""Drops the work that no result depends on, such as unused gradients, in one backward walk over the nodes."""

from collections.abc import Callable

from tapegraph.opcodes.primitives.formula import Map
from tapegraph.opcodes.primitives.nodes import Compute, Core
from tapegraph.opcodes.primitives.patterns import Memo
from tapegraph.opcodes.primitives.view import Buffer
from tapegraph.runtime.graph import Graph


def keep_outputs(core: Core | None, epilogue: Map, needed: Callable[[Buffer], bool]) -> tuple[Core | None, Map]:
    if all(map(needed, epilogue.writes)):
        return core, epilogue
    pruned = epilogue.keeping([position for position, buffer in enumerate(epilogue.writes) if needed(buffer)])
    uses_core = core is not None and any(term.operation == "core" for term in pruned.formula.terms)
    return core if uses_core else None, pruned


def tidied(node: Compute, needed: Callable[[Buffer], bool], memo: Memo[Compute]) -> Compute:
    """With only the outputs that are needed, and its terms in the order that lets equal formulas share a kernel."""

    def tidy() -> Compute:
        core, epilogue = keep_outputs(node.core, node.map, needed)
        return Compute(core, epilogue.renumbered(), ())

    result, renaming = memo.recall((node.pattern, *map(needed, node.writes)), node.buffers, tidy)
    return result.repeated(renaming, node.commands)


def drop_dead_code(graph: Graph) -> None:
    needed, kept, memo = graph.roots, [], Memo[Compute]()
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.writes):
            is_whole = needed.issuperset(node.writes)
            kept.append(tidied(node, needed.__contains__, memo) if isinstance(node, Compute) and not is_whole else node)
            needed.update(kept[-1].reads)
    graph.nodes = kept[::-1]
