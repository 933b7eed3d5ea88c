"""Plans reductions: which threads share a result, and when the work takes two passes.

An "item" is one result, or a vec4 of neighbouring results, and a power of two of threads share it. If there are too few
items to fill the GPU, a first launch leaves partial results, and a second combines them.
"""

from dataclasses import replace

from tapegraph.opcodes.primitives.formula import Map
from tapegraph.opcodes.primitives.nodes import Reduce
from tapegraph.opcodes.primitives.view import Axis, Buffer, View
from tapegraph.opcodes.sizes import ceil_div
from tapegraph.runtime.cuda.planning.arguments import (
    Arguments,
    by_stride,
    formula_arguments,
    walk_along,
)
from tapegraph.runtime.cuda.planning.steps import BUSY_THREADS, Launch
from tapegraph.runtime.cuda.specs import THREADS, TOTALS, VEC4, WARP, KernelTemplate
from tapegraph.runtime.implicit_gemm import Bound

# A second pass costs a launch, which pays once it spares each thread this many iterations.
ITERATIONS_WORTH_A_PASS = 16
# Neighbouring threads read this many neighbouring vec4s: a whole cache line.
VEC4S_PER_LINE = 8


def reduce_launches(
    core: Reduce, epilogue: Map, commands: tuple[int, ...], name: str = "", bounds: tuple[Bound, ...] = ()
) -> list[Launch]:
    """The number of the source's results selects the template, whose name the launches have by default."""
    template = next(each for each, totals in TOTALS.items() if totals == len(core.source.formula.results))
    source, results, along_depth = _arguments(core.source, epilogue, bounds)
    items, depth = source.count(0), source.count(1)
    dtype = core.source.result_dtypes[0]

    def launch(depth: int, splits: int, partials: Buffer | int, from_partials: bool) -> Launch:
        lane_bits = _lane_bits(items, depth, along_depth)
        item_bits = _bits(THREADS) - lane_bits
        scalars = (items, depth, ceil_div(depth, splits), 0 if along_depth else item_bits, lane_bits)
        return Launch(
            name or template,
            commands,
            [*core.reads, *epilogue.reads],
            epilogue.writes,
            KernelTemplate(template, dtype),
            (ceil_div(items, 1 << item_bits), splits),
            (*scalars, along_depth, from_partials, partials),
            (source, results),
            items * depth * VEC4 * (1 + len(core.source.formula.terms)),
            core.combine,
        )

    lanes = 1 << _lane_bits(items, depth, along_depth)
    iterations = depth // lanes
    splits = min(BUSY_THREADS // max(items * lanes, THREADS), 2 * iterations // ITERATIONS_WORTH_A_PASS)
    if splits < 2:
        return [launch(depth, 1, 0, False)]
    # Both passes are the same kernel, so a batch that grows into two compiles nothing.
    partials = Buffer(dtype, splits * items * VEC4 * TOTALS[template])
    return [
        replace(launch(depth, splits, partials, False), reads=core.reads, writes=[partials]),
        replace(launch(splits, 1, partials, True), reads=[partials, *epilogue.reads]),
    ]


def _arguments(source: Map, epilogue: Map, bounds: tuple[Bound, ...]) -> tuple[Arguments, Arguments, bool]:
    """The source's and the epilogue's arguments, and whether vec4s lie along a reduced axis.

    They lie along the largest input's innermost axis.
    """
    rank, full_rank = len(epilogue.shape), len(source.shape)
    # This view supplies the shape when the formula has none, and its strides change no coalescing.
    nowhere = View(Buffer(source.result_dtypes[0], 1), 0, source.shape, (0,) * full_rank)
    largest = max((view for view in source.inputs if view.in_memory), key=lambda view: view.distinct, default=nowhere)
    kept, reduced = by_stride(largest, range(rank)), by_stride(largest, range(rank, full_rank))
    moving = by_stride(largest, [axis for axis, size in enumerate(source.shape) if size > 1])
    along_depth = not moving or moving[-1] >= rank

    cursors = [*source.inputs, *(bound.coordinate for bound in bounds)]
    split = len(cursors)
    # The two slots number the results alike, so their kept axes are joined alike.
    joint = walk_along([*cursors, *epilogue.views], kept)
    deep = [Axis(size, strides[:split]) for size, strides in walk_along([*cursors, nowhere], reduced)]
    vec4_axes = deep if along_depth else joint
    if any(vec4_axes[-1].strides[len(source.inputs) : split]):
        # Bounds are checked once a vec4.
        vec4_axes.append(Axis.unit(len(vec4_axes[-1].strides)))
    walks = [[Axis(size, strides[:split]) for size, strides in joint], deep]
    results = [Axis(size, strides[split:]) for size, strides in joint]
    return (
        formula_arguments(source, walks, int(along_depth), bounds),
        formula_arguments(epilogue, [results], None if along_depth else 0),
        along_depth,
    )


def _bits(count: int) -> int:
    """The exponent of the first power of two that reaches ``count``."""
    return (count - 1).bit_length()


def _lane_bits(items: int, depth: int, along_depth: bool) -> int:
    """The log2 of the threads that share an item: enough to fill the GPU, with coalesced reads."""
    wanted = _bits(ceil_div(BUSY_THREADS, items))
    if along_depth:
        return min(max(wanted, _bits(WARP)), _bits(depth), _bits(THREADS))
    return min(wanted, _bits(depth), _bits(THREADS) - _bits(min(items, VEC4S_PER_LINE)))
