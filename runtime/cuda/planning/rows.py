"""Plans row-wise maps, such as a softmax or a norm. A power of two of threads share a row, up to a whole block."""

from tapegraph.opcodes.primitives.formula import Map
from tapegraph.opcodes.primitives.view import Axis
from tapegraph.opcodes.sizes import ceil_div
from tapegraph.runtime.cuda.planning.arguments import by_stride, formula_arguments, walk_along
from tapegraph.runtime.cuda.planning.steps import Launch
from tapegraph.runtime.cuda.specs import THREADS, VEC4, KernelTemplate

# Up to this length, a block's pass along a row takes no longer than the two launches of a split reduction.
SHORT_ROW = 8 * THREADS * VEC4
# About a block for each multiprocessor of the largest GPUs.
MANY_ROWS = 128


def takes_rows(rows: int, length: int) -> bool:
    """A few long rows would leave the GPU idle. They stay reductions, which split each among many blocks."""
    return length > 1 and (length <= SHORT_ROW or rows >= MANY_ROWS)


def row_launch(source: Map, commands: tuple[int, ...]) -> Launch:
    """With a thread for each vec4, a row stays in registers. A longer one is read again in each pass."""
    views, length = source.views, source.shape[-1]
    largest = max(views, key=lambda view: view.distinct * view.in_memory)
    across = walk_along(views, by_stride(largest, range(len(source.shape) - 1)))
    arguments = formula_arguments(source, [across, [Axis(length, tuple(view.strides[-1] for view in views))]], 1)
    rows, vec4s = arguments.count(0), arguments.count(1)
    lane_bits = (min(max(vec4s, 2), THREADS) - 1).bit_length()
    is_long = vec4s > THREADS
    repeats = max(source.formula.passes_before()) if is_long else 1
    return Launch(
        "rows",
        commands,
        source.reads,
        source.writes,
        KernelTemplate("long_rows" if is_long else "rows"),
        (ceil_div(rows << lane_bits, THREADS), 1),
        (rows, vec4s, lane_bits),
        (arguments,),
        rows * vec4s * VEC4 * len(source.formula.terms) * repeats,
    )
