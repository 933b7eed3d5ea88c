"""Products in bfloat16, as products of 32-bit words.

The CPU multiplies two pairs of bfloat16, and adds both products to one float32 sum. So each operand is seen as words
that hold two neighbours along one summed axis. To the rest of planning, it is an ordinary product of half the depth.
"""

from dataclasses import replace
from typing import TypeVar

from tapegraph.opcodes.dtypes import BFLOAT16, BFLOAT16_PAIR
from tapegraph.opcodes.primitives.expr import Apply, Constant, Expr
from tapegraph.opcodes.primitives.formula import storing
from tapegraph.opcodes.primitives.nodes import Convolve, ConvPass, Product
from tapegraph.opcodes.primitives.view import View, allocate
from tapegraph.opcodes.sizes import ceil_div
from tapegraph.runtime.cpu.calls import Words
from tapegraph.runtime.cpu.steps.maps import add_map
from tapegraph.runtime.cpu.steps.schedule import Schedule
from tapegraph.runtime.selection import Copy

AnyProduct = TypeVar("AnyProduct", bound=Product)

# The summed axis of each operand that is paired: channels, filters or images.
_PAIRED_AXES = {ConvPass.OUTPUT: (1, 1), ConvPass.INPUT: (1, 0), ConvPass.WEIGHT: (0, 0)}


def in_pairs(schedule: Schedule, core: AnyProduct, rank: int) -> AnyProduct:
    """``rank`` is that of the result. A product of any other type stays as it is."""
    if core.a.dtype != BFLOAT16:
        return core
    if isinstance(core, Convolve):
        axes = _PAIRED_AXES[core.kind]
    else:

        def merit(axis: int) -> tuple[int, float]:
            size = core.a.shape[axis]
            return _has_pairs(core.a, axis) + _has_pairs(core.b, axis), size / ceil_div(size, 2)

        axes = (max(reversed(range(rank, core.a.rank)), key=merit),) * 2
    return replace(core, a=paired(schedule, core.a, axes[0]), b=paired(schedule, core.b, axes[1]))


def _has_pairs(view: View, axis: int) -> bool:
    """Whether neighbours along the axis already share a word."""
    others = (stride for other, stride in enumerate(view.strides) if other != axis)
    return view.strides[axis] == 1 and not any(each % 2 for each in (view.shape[axis], view.offset, *others))


def paired(schedule: Schedule, view: View, axis: int, order: tuple[int, ...] | None = None) -> View:
    """The view as words, of which there are half as many along the axis. An odd last element is paired with zero.

    If that takes a copy, it has its axes in ``order``, or else as the view has them.
    """
    halves, size = list(view.shape), view.shape[axis]
    halves[axis] = ceil_div(size, 2)
    if _has_pairs(view, axis):
        strides = [1 if other == axis else stride // 2 for other, stride in enumerate(view.strides)]
        return View(Words.of(view.buffer), view.offset // 2, (), ()).restride(halves, strides)
    source = view.unbroadcast(axis)
    words = allocate(
        [*source.shape[:axis], halves[axis], *source.shape[axis + 1 :]], BFLOAT16_PAIR, order or source.order
    )
    if count := size // 2:
        low, high = (source.slice(axis, first, count, 2) for first in (0, 1))
        _store_pairs(schedule, words.slice(axis, 0, count), low, high)
    if size % 2:
        _store_pairs(schedule, words.slice(axis, count, 1), source.slice(axis, size - 1, 1), Constant(0, BFLOAT16))
    schedule.copies[words.buffer] = Copy(source, ("pairs", axis, order), lasts=False)
    if view.buffer in schedule.constant_buffers:
        schedule.constant_copies.add(words.buffer)
    return words.broadcast(halves)


def _store_pairs(schedule: Schedule, target: View, low: Expr, high: Expr) -> None:
    add_map(schedule, storing(target, pair(low, high)), "pack")


def pair(low: Expr, high: Expr) -> Expr:
    return Apply("pair", (low, high), low.shape, BFLOAT16_PAIR)
