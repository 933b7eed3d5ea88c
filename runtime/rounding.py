"""Rounds the operands of products to bfloat16, for a session with that precision.

Each operand's whole buffer gets one rounded copy, which all its products share. The map that makes it follows the
buffer's last writer, so fusion moves it into that node, and drops the float32 result if nothing else reads it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace

from tapegraph.opcodes.dtypes import BFLOAT16, FLOAT32
from tapegraph.opcodes.primitives.formula import storing
from tapegraph.opcodes.primitives.nodes import Compute, Convolve, ConvPass, Node, Product
from tapegraph.opcodes.primitives.view import Buffer, whole
from tapegraph.runtime.graph import Graph

# A product gains only if its sum is this long, and some operand's elements are each used this often.
MIN_DEPTH, MIN_REUSE = 16, 8


def round_operands(graph: Graph, rounds: Callable[[Compute], bool]) -> None:
    """``rounds`` tells which nodes to take. It may depend only on a node's pattern, and on which weights change."""
    last_writer = {buffer: index for index, node in enumerate(graph.nodes) for buffer in node.writes}
    copies: dict[Buffer, Buffer] = {}
    # By the index of the node that they go before.
    inserted: defaultdict[int, list[Node]] = defaultdict(list)
    verdicts: dict[Hashable, bool] = {}
    nodes = list(graph.nodes)
    for index, node in enumerate(nodes):
        if not isinstance(node, Compute) or node.kernel not in ("contract", "convolve"):
            continue
        key = node.pattern, *(getattr(buffer, "changes", None) for buffer in node.reads)
        if key not in verdicts:
            verdicts[key] = rounds(node)
        if not verdicts[key]:
            continue
        core = node.core
        assert isinstance(core, Product)
        for buffer in core.reads:
            if buffer not in copies:
                copies[buffer], flat, writer = Buffer(BFLOAT16, buffer.count), [buffer.count], last_writer.get(buffer)
                rounding = storing(whole(copies[buffer], flat), whole(buffer, flat).to(BFLOAT16))
                place, commands = (index, node.commands) if writer is None else (writer + 1, nodes[writer].commands)
                inserted[place].append(Compute(None, rounding, commands))
        a, b = (replace(view, buffer=copies[view.buffer]) for view in (core.a, core.b))
        nodes[index] = Compute(replace(core, a=a, b=b), node.map, node.commands)
    graph.nodes = [each for index, node in enumerate(nodes) for each in (*inserted.get(index, ()), node)]


def is_worth_rounding(node: Compute) -> bool:
    """Whether it is a true matrix product in float32, and not a dot product, a depthwise filter or the like."""
    core, shape = node.core, node.map.shape
    if not isinstance(core, Product) or core.a.dtype != FLOAT32:
        return False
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
