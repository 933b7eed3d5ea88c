"""Chooses the kernels and workspaces for a graph's nodes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tapegraph.opcodes.primitives.attention import Attention, AttentionGradient
from tapegraph.opcodes.primitives.formula import Map, storing
from tapegraph.opcodes.primitives.nodes import Compute, Contract, Convolve, ConvPass, Node, Reduce, Scatter
from tapegraph.opcodes.primitives.view import Buffer, allocate
from tapegraph.runtime.cuda.planning.arguments import require_indexable
from tapegraph.runtime.cuda.planning.attention import attention_launches, gradient_launches
from tapegraph.runtime.cuda.planning.cudnn import cudnn_steps
from tapegraph.runtime.cuda.planning.depthwise import depthwise_launches, is_depthwise
from tapegraph.runtime.cuda.planning.products import Contraction, product_steps
from tapegraph.runtime.cuda.planning.reductions import reduce_launches
from tapegraph.runtime.cuda.planning.rows import row_launch
from tapegraph.runtime.cuda.planning.scatters import scatter_launches
from tapegraph.runtime.cuda.planning.steps import Step, map_launches
from tapegraph.runtime.cuda.specs import Rounding
from tapegraph.runtime.devices import Target
from tapegraph.runtime.implicit_gemm import CHECKED_BOUNDS, implicit_gemms, padded_by_copy
from tapegraph.runtime.rounding import is_worth_rounding
from tapegraph.runtime.selection import Copy, Selection, select_by_pattern

# Fewer weights than this stay in the cache, and packing them would only cost a launch.
MIN_PACKED_WEIGHTS = 4096
_KERNELS = {ConvPass.OUTPUT: "conv", ConvPass.INPUT: "conv_input", ConvPass.WEIGHT: "conv_weight"}


def select_steps(nodes: Sequence[Node], target: Target) -> list[Step]:
    def select(node: Node) -> Selection[Step]:
        copies: dict[Buffer, Copy] = {}
        rounding = _rounding(node, target)
        if by_library := cudnn_steps(node, copies, target, lambda plain: _steps(plain, {}, rounding)):
            return Selection(by_library, copies)
        return Selection(list(_steps(node, copies, rounding)), copies)

    return select_by_pattern(nodes, select, target.keeps_copies)


def _rounding(node: Node, target: Target) -> Rounding:
    if target.precision == "bfloat16" and is_worth_rounding(node):
        return Rounding.BFLOAT16
    return Rounding.TF32 if target.allow_tf32 else Rounding.NONE


def _steps(node: Node, copies: dict[Buffer, Copy], rounding: Rounding) -> Iterable[Step]:
    match node:
        case Scatter():
            return scatter_launches(node)
        case Attention():
            return attention_launches(node)
        case AttentionGradient():
            return gradient_launches(node)
        case Compute(Reduce() as core):
            return reduce_launches(core, node.map, node.commands)
        case Compute(Contract(a, b)):
            return product_steps(Contraction(a, b, node.map, commands=node.commands), rounding)
        case Compute(Convolve() as core):
            return _convolution_steps(node, core, copies, rounding)
    assert isinstance(node, Compute)
    return map_launches(node.map, node.commands) if node.element_wise else [row_launch(node.map, node.commands)]


def _convolution_steps(node: Compute, core: Convolve, copies: dict[Buffer, Copy], rounding: Rounding) -> Iterator[Step]:
    core, padding = padded_by_copy(core, node.map.shape, len(core.geometry.stride) - CHECKED_BOUNDS)
    for copy in padding:
        yield from map_launches(copy, node.commands)
    weights = core.b
    # A depthwise kernel loads its weights anew for every strip, so even a few are worth packing.
    is_direct = is_depthwise(core, node.map.shape)
    # Channels-last weights, such as cuDNN's, load in vec4s as they are. So a fallback packs nothing on each run.
    gains = is_direct or (weights.count >= MIN_PACKED_WEIGHTS and weights.strides[1] != 1)
    if core.kind is not ConvPass.WEIGHT and gains and max(weights.shape[2:]) > 1:
        # Packed weights are (taps, channel, filter), which the forward and the input pass both load in vec4s.
        order = (*range(2, weights.rank), 1, 0)
        core = replace(core, b=allocate(weights.shape, weights.dtype, order))
        copies[core.b.buffer] = Copy(weights, order, lasts=True)
        yield from map_launches(storing(core.b, weights), node.commands, "pack_weights")
    for part in implicit_gemms(core, node.map):
        if isinstance(part, Map):
            yield from map_launches(part, node.commands)
            continue
        bounds = part.bounds[-CHECKED_BOUNDS:]
        for coordinate, limit in bounds:
            # The kernel keeps half of the range to mark cells as outside.
            require_indexable(2 * max(limit, *map(abs, coordinate.span)))
        name, images, is_weight = _KERNELS[core.kind], core.a.shape[0], core.kind is ConvPass.WEIGHT
        product = Contraction(part.a, part.b, part.epilogue, bounds, name, node.commands, images, is_weight)
        if is_direct:
            yield from depthwise_launches(core, product)
        else:
            yield from product_steps(product, rounding)
