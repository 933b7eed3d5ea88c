"""The arithmetic and the memory traffic of each step of a plan."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tapegraph.opcodes.dtypes import sum_dtype
from tapegraph.opcodes.primitives.attention import AttentionPass
from tapegraph.opcodes.primitives.nodes import Compute, Convolve, ConvPass, Node, Product
from tapegraph.opcodes.primitives.view import Buffer
from tapegraph.runtime.graph import Graph
from tapegraph.runtime.node_work import work_of
from tapegraph.runtime.plan import Plan, planner_of

# F(4x4, 3x3) needs 36 multiplications where the direct sum needs 144.
_WINOGRAD_FRACTION = 1 / 4


class Work(NamedTuple):
    """``flops`` is the textbook's count, and ``fewest_flops`` the least that the step's algorithm does of it."""

    flops: float
    fewest_flops: float
    bytes: int
    # The type of its sums, if it is a product. Only their counts are exact: the others are conventions.
    product_dtype: str | None


def step_work(plan: Plan, seconds: Sequence[float]) -> list[Work]:
    """A command's FLOPs go to the steps that multiply for it, or else to all of its steps, shared by time."""
    multiplying, serving = _multiplying_steps(plan), defaultdict(list)
    for index, step in enumerate(plan.steps):
        for position in step.commands:
            serving[position].append(index)
    flops, fewest = [0.0] * len(plan.steps), [0.0] * len(plan.steps)
    again = recomputed_flops(plan.graph)
    for position, indices in serving.items():
        chosen = [index for index in indices if index in multiplying] or indices
        count = plan.graph.commands[position].instruction.flops() + again[position]
        fraction = _WINOGRAD_FRACTION if any(plan.steps[index].kernel == "winograd" for index in chosen) else 1
        for index, share in _shares(chosen, seconds):
            flops[index] += count * share
            fewest[index] += count * share * min(fraction, _unpadded_fraction(multiplying.get(index)))
    # Attention is left out, as a mask may spare it any part of its work.
    dtypes = {at: sum_dtype(node.reads[0].dtype).name for at, node in multiplying.items() if isinstance(node, Compute)}
    moved = [sum(nbytes for _, nbytes in touched) for touched in touched_bytes(plan, seconds)]
    return [Work(flops[at], fewest[at], moved[at], dtypes.get(at)) for at in range(len(moved))]


def recomputed_flops(graph: Graph) -> list[int]:
    """What a memory limit adds to each command: the share of its nodes' arithmetic that runs again."""
    first, again, added = Counter[int](), Counter[int](), [0] * len(graph.commands)
    for node, work in zip(graph.nodes, work_of(graph.nodes), strict=True) if graph.recomputed else ():
        (first if graph.recomputed.isdisjoint(node.writes) else again).update(dict.fromkeys(node.commands, work.flops))
    for command, flops in (+again).items():
        added[command] = graph.commands[command].instruction.flops() * flops // max(first[command], flops)
    return added


def _shares(indices: Sequence[int], seconds: Sequence[float]) -> list[tuple[int, float]]:
    took = sum(seconds[index] for index in indices)
    return [(index, seconds[index] / took if took else 1 / len(indices)) for index in indices]


def _multiplying_steps(plan: Plan) -> dict[int, Node]:
    """With the product or the attention that each belongs to."""
    nodes, multiplying = plan.graph.nodes, {}
    of_nodes = {buffer for node in nodes for buffer in (*node.reads, *node.writes)}
    of_products = {buffer: node for node in nodes if _multiplies(node) for buffer in node.writes}
    # Backwards, since a step that fills a product's workspace is part of that product.
    for index, step in reversed(list(enumerate(plan.steps))):
        if node := next(filter(None, map(of_products.get, step.writes)), None):
            if len(step.reads) > 1:  # Otherwise it only pads or packs an operand.
                multiplying[index] = node
            of_products |= {buffer: node for buffer in step.reads if buffer not in of_nodes}
    return multiplying


def _multiplies(node: Node) -> bool:
    return isinstance(node, AttentionPass) or (isinstance(node, Compute) and isinstance(node.core, Product))


def _unpadded_fraction(node: Node | None) -> float:
    """A kernel may leave out a convolution's terms that lie in the padding."""
    if not isinstance(node, Compute) or not isinstance(core := node.core, Convolve):
        return 1
    a, b, result = core.a.shape, core.b.shape, node.map.shape
    x, w, y = {ConvPass.OUTPUT: (a, b, result), ConvPass.INPUT: (result, b, a), ConvPass.WEIGHT: (a, result, b)}[
        core.kind
    ]
    fraction = 1.0
    for size, taps, outputs, stride, dilation, before in zip(x[2:], w[2:], y[2:], *core.geometry[:3], strict=True):
        cells = np.add.outer(np.arange(outputs) * stride, np.arange(taps) * dilation) - before
        fraction *= float(np.mean((cells >= 0) & (cells < size)))
    return fraction


def touched_bytes(plan: Plan, seconds: Sequence[float]) -> list[list[tuple[Buffer, int]]]:
    """What each step reads and writes of each buffer.

    A slice or a look-up takes only a part of its buffer, which the nodes know and the steps do not.
    Steps that each write a part of one buffer, as those of a padded copy do, share its bytes by time.
    """
    taken: defaultdict[tuple[int, ...], dict[Buffer, int]] = defaultdict(dict)
    for node, work in zip(plan.graph.nodes, work_of(plan.graph.nodes), strict=True):
        for buffer, nbytes in work.touched.items():
            taken[node.commands][buffer] = max(nbytes, taken[node.commands].get(buffer, 0))
    writers, reserved = defaultdict(list), planner_of(plan.target).reserved_buffers
    for index, step in enumerate(plan.steps):
        for buffer in dict.fromkeys(step.writes):
            if buffer not in reserved(step):
                writers[buffer].append(index)
    parts = [[(buffer, 1.0) for buffer in dict.fromkeys(step.reads)] for step in plan.steps]
    for buffer, indices in writers.items():
        for index, share in _shares(indices, seconds):
            parts[index].append((buffer, share))
    return [
        [
            (buffer, min(math.ceil(buffer.nbytes * share), taken[step.commands].get(buffer, buffer.nbytes)))
            for buffer, share in own
        ]
        for step, own in zip(plan.steps, parts, strict=True)
    ]
