"""Rounds the operands of products to bfloat16, for a session with that precision.

Each operand's whole buffer gets one rounded copy, which all its products share. The map that makes it follows the
buffer's last writer, so fusion moves it into that node, and drops the float32 result if nothing else reads it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

from tapegraph.opcodes.dtypes import BFLOAT16, FLOAT32
from tapegraph.opcodes.primitives.attention import AttentionGradient, AttentionPass
from tapegraph.opcodes.primitives.formula import storing
from tapegraph.opcodes.primitives.nodes import Compute, Convolve, ConvPass, Node, Product
from tapegraph.opcodes.primitives.view import Buffer, View, whole
from tapegraph.runtime.graph import Graph

# A product gains only if its sum is this long, and some operand's elements are each used this often.
MIN_DEPTH, MIN_REUSE = 16, 8


def round_operands(graph: Graph, rounds: Callable[[Node], bool]) -> None:
    """``rounds`` tells which nodes to take. It may depend only on a node's pattern, and on which weights change."""
    last_writer = {buffer: index for index, node in enumerate(graph.nodes) for buffer in node.writes}
    copies: dict[Buffer, Buffer] = {}
    # By the index of the node that they go before.
    inserted: defaultdict[int, list[Node]] = defaultdict(list)
    verdicts: dict[Hashable, bool] = {}
    nodes = list(graph.nodes)

    def rounded(view: View, reader: int) -> View:
        if (buffer := view.buffer) not in copies:
            copies[buffer], flat, writer = Buffer(BFLOAT16, buffer.count), [buffer.count], last_writer.get(buffer)
            rounding = storing(whole(copies[buffer], flat), whole(buffer, flat).to(BFLOAT16))
            place, served = (reader, nodes[reader]) if writer is None else (writer + 1, nodes[writer])
            inserted[place].append(Compute(None, rounding, served.commands))
        return replace(view, buffer=copies[buffer])

    for index, node in enumerate(graph.nodes):
        if node.element_wise:
            continue
        if (key := (node.pattern, *(getattr(buffer, "changes", None) for buffer in node.reads))) not in verdicts:
            verdicts[key] = rounds(node)
        if verdicts[key]:
            nodes[index] = _with_factors(node, partial(rounded, reader=index))
    graph.nodes = [each for index, node in enumerate(nodes) for each in (*inserted.get(index, ()), node)]


def _with_factors(node: Node, change: Callable[[View], View]) -> Node:
    if isinstance(node, AttentionPass):
        factors: dict[str, Any] = {name: change(getattr(node, name)) for name in node.factors}
        node = replace(node, **factors)
        return replace(node, drift=None) if isinstance(node, AttentionGradient) else node
    assert isinstance(node, Compute)
    assert isinstance(node.core, Product)
    return Compute(replace(node.core, a=change(node.core.a), b=change(node.core.b)), node.map, node.commands)


def is_worth_rounding(node: Node) -> bool:
    """Whether it is a true matrix product in float32, and not a dot product, a depthwise filter or the like."""
    if isinstance(node, AttentionPass):
        return node.query.dtype == FLOAT32 and min(node.key.shape[-1], node.value.shape[-1]) >= MIN_DEPTH
    if not (isinstance(node, Compute) and isinstance(core := node.core, Product)) or core.a.dtype != FLOAT32:
        return False
    shape = node.map.shape
    if isinstance(core, Convolve):
        filters, channels = shape[:2] if core.kind is ConvPass.WEIGHT else core.b.shape[:2]
        filters //= core.geometry.groups
        # Terms are taken in pairs: of images in the weights' gradient, and otherwise of channels in a group.
        if core.kind is ConvPass.WEIGHT:
            return core.a.shape[0] > 1 and min(filters, channels) >= MIN_REUSE
        summed, kept = (channels, filters) if core.kind is ConvPass.OUTPUT else (filters, channels)
        return summed >= MIN_DEPTH and summed % 2 == 0 and kept >= MIN_REUSE
    a, b = core.a, core.b
    shared = (size for size, left, right in zip(shape, a.strides, b.strides, strict=False) if bool(left) != bool(right))
    has_windows = any(view.distinct > view.buffer.count for view in (a, b))
    return math.prod(a.shape[len(shape) :]) >= MIN_DEPTH and max(shared, default=1) >= MIN_REUSE and not has_windows
