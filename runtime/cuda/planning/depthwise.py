"""Plans depthwise convolutions, whose channels share nothing, so that a tiled product would be all but empty.

Along a row, each of the three passes is ``result[i] = sum(a[i * stride + t * dilation] * b[t] for t in taps)``. In the
weights' gradient ``b`` is ``dy``: its results are the kernel's taps, and its taps are the windows.

A thread has a strip of results, and slides a window of ``a`` along the row in its registers. For each tap to need only
one new element, the strip's results must lie as far apart in ``a`` as the taps do. So it takes every ``spacing``-th
result, and goes through the taps in ``phases`` rounds, which makes both distances the least common multiple.
"""

import math
from dataclasses import replace

from tapegraph.opcodes.primitives.nodes import Convolve, ConvPass
from tapegraph.opcodes.primitives.view import View
from tapegraph.opcodes.sizes import ceil_div
from tapegraph.runtime.cuda.planning.arguments import formula_arguments, require_indexable, walk_along
from tapegraph.runtime.cuda.planning.products import Contraction, operand_arguments, summed_in_parts
from tapegraph.runtime.cuda.planning.steps import BUSY_THREADS, Launch
from tapegraph.runtime.cuda.specs import STRIP, THREADS, VEC4, KernelTemplate
from tapegraph.runtime.implicit_gemm import Bound

# With more filters for each channel, a tiled product reuses enough.
MAX_MULTIPLIER = 4
# A thread of the weights' gradient sums at least this many terms, so that its part is small beside what it reads.
MIN_TERMS = 32
_KERNELS = {ConvPass.OUTPUT: "depthwise", ConvPass.INPUT: "depthwise_input", ConvPass.WEIGHT: "depthwise_weight"}


def is_depthwise(core: Convolve, result: tuple[int, ...]) -> bool:
    filters, channels = (result if core.kind is ConvPass.WEIGHT else core.b.shape)[:2]
    return channels == 1 and core.geometry.groups > 1 and filters <= MAX_MULTIPLIER * core.geometry.groups


def depthwise_launches(core: Convolve, product: Contraction) -> list[Launch]:
    """``product`` is one of the pass's implicit products, whose axes ``implicit_gemm`` describes."""
    of_weight, name, rank = core.kind is ConvPass.WEIGHT, _KERNELS[core.kind], len(product.epilogue.shape)
    group, strip, slide = (0, rank - 1, product.a.rank - 1) if of_weight else (1, rank - 1, product.a.rank - 2)
    product = _ascending(replace(product, name=name), slide)
    a, b, epilogue = product.a, product.b, product.epilogue
    outer, deep = [axis for axis in range(strip) if axis != group], [at for at in range(rank, a.rank) if at != slide]
    channels, results, taps = a.shape[group], a.shape[strip], a.shape[slide]
    rows, depth = (math.prod(a.shape[axis] for axis in axes) for axes in (outer, deep))

    columns = product.bounds[-1].coordinate.strides
    # An axis of one position has no stride, and any will do.
    stride, dilation = columns[strip] or columns[slide] or 1, columns[slide] or columns[strip] or 1
    common = math.gcd(stride, dilation)
    spacing, phases = min(dilation // common, results), min(stride // common, taps)
    step = spacing * stride if spacing < results else phases * dilation
    strips = spacing * ceil_div(ceil_div(results, spacing), STRIP)

    threads, span, finish = rows * strips * ceil_div(channels, VEC4), depth, list[Launch]()
    result_axes = [*outer, strip]
    if of_weight:
        span = min(depth, max(ceil_div(depth * threads, BUSY_THREADS), ceil_div(MIN_TERMS, taps)))
        epilogue, finish = summed_in_parts(product, ceil_div(depth, span), [*result_axes, group])
        threads, result_axes = threads * ceil_div(depth, span), [rank, *result_axes]
    walk = walk_along(epilogue.views, result_axes) + walk_along(epilogue.views, [group])
    launch = Launch(
        name,
        product.commands,
        [a.buffer, b.buffer, *epilogue.reads],
        epilogue.writes,
        KernelTemplate("depthwise", a.dtype),
        (ceil_div(require_indexable(threads), THREADS), 1),
        (
            a.buffer,
            *(*_channel_access(a, group), core.a.strides[-1], *(bound.limit for bound in product.bounds)),
            b.buffer,
            *(*_channel_access(b, group), b.strides[slide]),
            *(threads, channels, strips, rows, depth, span),
            *(results, taps, stride, dilation, spacing, phases, step),
        ),
        (
            operand_arguments(a, product.bounds, outer, deep),
            operand_arguments(b, (), outer, deep),
            formula_arguments(epilogue, [walk], vec4_walk=0),
        ),
        # A product's multiply-add, and about as much again to move the window.
        2 * threads * span * taps * STRIP * VEC4,
    )
    return [launch, *finish]


def _ascending(product: Contraction, axis: int) -> Contraction:
    """The same sum, with taps that go from left to right. Those of the input's gradient come in the other order."""
    if product.bounds[-1].coordinate.strides[axis] >= 0:
        return product
    bounds = tuple(Bound(coordinate.flip([axis]), limit) for coordinate, limit in product.bounds)
    return replace(product, a=product.a.flip([axis]), b=product.b.flip([axis]), bounds=bounds)


def _channel_access(view: View, axis: int) -> tuple[int, bool]:
    """The stride between channels, and whether every vec4 of them takes one load."""
    others = [stride for other, stride in enumerate(view.strides) if other != axis]
    aligned = all(each % VEC4 == 0 for each in (view.offset, view.shape[axis], *others))
    return view.strides[axis], aligned and view.strides[axis] == 1
