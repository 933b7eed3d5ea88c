"""Sliding windows as views of an image (im2col without a copy), and the sum that reverses them (col2im).

A "tap" is one position inside a window, and a "cell" one position of the image. col2im would naturally scatter, which
needs atomics. It gathers instead: cells whose positions are equal modulo the stride, a "phase", lie under the same
taps, so each phase is one sum over a strided view of the windows.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any, NamedTuple, TypeAlias

from tapegraph.opcodes.dtypes import INT32
from tapegraph.opcodes.primitives.builder import Builder
from tapegraph.opcodes.primitives.expr import Constant, Expr
from tapegraph.opcodes.primitives.nodes import channels_last_order
from tapegraph.opcodes.primitives.view import View, allocate, iota

# Up to this many taps are spelled out in a formula, which fuses with its neighbours. More become a reduction.
MAX_UNROLLED_TAPS = 9


class _Pairs(Sequence[tuple[int, int]]):
    """Two ranges side by side. A file can ask for billions of taps, so they are never listed."""

    def __init__(self, first: range, second: range) -> None:
        self._first, self._second = first, second

    def __len__(self) -> int:
        return len(self._first)

    def __getitem__(self, index: Any) -> Any:
        return self._first[index], self._second[index]


class WindowAxis(NamedTuple):
    """Along one axis, tap ``t`` of window ``i`` lies on cell ``i * stride + t * dilation - before``."""

    cells: int
    windows: int
    taps: int
    stride: int
    dilation: int
    before: int

    @property
    def after(self) -> int:
        """How far the last window reaches past the end. Negative if it stops short."""
        return (self.windows - 1) * self.stride + (self.taps - 1) * self.dilation + 1 - self.before - self.cells

    @property
    def tiles(self) -> bool:
        """Whether the windows follow each other with no gap and no overlap."""
        return self.dilation == 1 and (self.taps == self.stride or self.windows == 1)

    def taps_of_phase(self, phase: int) -> Sequence[tuple[int, int]]:
        """The (tap, shift) pairs by which cell ``q * stride + phase`` lies in window ``q + shift``."""
        cell, common = phase + self.before, math.gcd(self.stride, self.dilation)
        if cell % common:
            return ()
        period, fall = self.stride // common, self.dilation // common
        taps = range(cell // common * pow(fall, -1, period) % period, self.taps, period)
        shift = (cell - taps.start * self.dilation) // self.stride
        return _Pairs(taps, range(shift, shift - len(taps) * fall, -fall))

    def phases(self) -> range:
        return range(min(self.stride, self.cells))

    def cells_in(self, phase: int) -> int:
        return len(range(phase, self.cells, self.stride))

    def window_margins(self) -> tuple[int, int]:
        """How many empty windows to add at each end for every ``q + shift`` to exist."""
        reached = [
            window
            for phase in self.phases()
            if (meeting := self.taps_of_phase(phase))
            for window in (meeting[-1][1], meeting[0][1] + self.cells_in(phase) - 1)
        ]
        return max(0, -min(reached, default=0)), max(0, max(reached, default=0) + 1 - self.windows)


def at_tap(tap: Sequence[int], view: View) -> View:
    """The view at one position along its last axes, which are dropped. Those of size 1 broadcast."""
    for position in reversed(tap):
        view = view.select(-1, position if view.shape[-1] > 1 else 0)
    return view


def sum_over_taps(
    emit: Builder, views: Sequence[View], tap_axes: int, term: Callable[..., Expr] = lambda value: value
) -> Expr:
    """The sum of ``term(*views)`` over the views' last axes, which are dropped."""
    axes = range(-tap_axes, 0)
    taps = [max(view.shape[axis] for view in views) for axis in axes]
    if math.prod(taps) > MAX_UNROLLED_TAPS:
        return emit.sum(term(*views), axes).squeeze(*axes)
    return reduce(operator.add, (term(*map(partial(at_tap, tap), views)) for tap in product(*map(range, taps))))


def window_view(emit: Builder, image: View, dims: Sequence[WindowAxis], fill: float = 0) -> View:
    """An image as (batch, channels, windows along each spatial axis, taps along each)."""
    view = emit.pad(image, [(0, 0), (0, 0), *((dim.before, dim.after) for dim in dims)], fill)
    for axis, dim in enumerate(dims, 2):
        view = view.windows(axis, dim.windows, dim.taps, dim.stride, dim.dilation)
    return view


def with_tap_axes(image: View) -> View:
    """An image with a tap axis of size 1 for each spatial axis, so that all taps of a window have its value."""
    return image.unsqueeze(*range(image.rank, 2 * image.rank - 2))


def flat_cells(coordinates: Sequence[Any], sizes: Sequence[Any]) -> Any:
    """Positions in a plane of these sizes, in C order. All may be numbers or expressions."""
    position = coordinates[0]
    for coordinate, size in zip(coordinates[1:], sizes[1:], strict=True):
        position = position * size + coordinate
    return position


Contribution: TypeAlias = Callable[..., Expr]


def col2im(
    emit: Builder,
    sources: Sequence[View],
    dims: Sequence[WindowAxis],
    contribution: Contribution = lambda cell, value: value,
) -> View:
    """The reverse of ``window_view``: each cell gets the sum of what the taps that lie on it contribute.

    The sources are shaped as ``window_view`` gives, or have tap axes of size 1. ``contribution`` gets the
    cells' int32 positions in their plane and then the sources, and must give 0 for sources of 0.
    """
    if all(dim.tiles for dim in dims):
        return _col2im_tiles(emit, sources, dims, contribution)
    sizes = [dim.cells for dim in dims]
    emit.count_phases(sizes, [dim.stride for dim in dims])
    margins = [dim.window_margins() for dim in dims]
    padded = [emit.pad(source, [(0, 0), (0, 0), *margins, *[(0, 0)] * len(dims)]) for source in sources]
    image = allocate((*sources[0].shape[:2], *sizes), sources[0].dtype, channels_last_order(2 + len(dims)))
    plane = iota((1, 1, *sizes), INT32)
    reached = [[phase for phase in dim.phases() if dim.taps_of_phase(phase)] for dim in dims]
    if any(len(phases) < len(dim.phases()) for phases, dim in zip(reached, dims, strict=True)):
        emit.store(image, Constant(0, image.dtype))
    for phases in product(*reached):
        target, cells, taps = image, plane, padded
        for axis, (dim, phase, (margin, _)) in enumerate(zip(dims, phases, margins, strict=True), 2):
            target, cells = (view.slice(axis, phase, dim.cells_in(phase), dim.stride) for view in (target, cells))
            taps = [_taps_on_phase(source, axis, dim, phase, margin) for source in taps]
        emit.store(target, sum_over_taps(emit, [with_tap_axes(cells), *taps], len(dims), contribution))
    return image


def _taps_on_phase(source: View, axis: int, dim: WindowAxis, phase: int, margin: int) -> View:
    """The source with the phase's cells in place of the windows, and only the taps that lie on them.

    Those taps are evenly spaced and so are their windows, so a diagonal of the source holds them.
    """
    meeting, tap_axis = dim.taps_of_phase(phase), axis + source.rank // 2 - 1
    pairs = meeting[0], meeting[min(1, len(meeting) - 1)]
    first, second = (tap * source.strides[tap_axis] + shift * source.strides[axis] for tap, shift in pairs)
    shape, strides = list(source.shape), list(source.strides)
    shape[axis], shape[tap_axis], strides[tap_axis] = dim.cells_in(phase), len(meeting), second - first
    return source.restride(shape, strides, margin * source.strides[axis] + first)


def _col2im_tiles(
    emit: Builder, sources: Sequence[View], dims: Sequence[WindowAxis], contribution: Contribution
) -> View:
    """Windows that tile the image need one pass, into which whatever follows can fuse."""
    count, planes = len(dims), sources[0].shape[:2]
    coordinates = [
        iota((dim.windows, dim.taps, *(1, 1) * (count - 1 - axis)), INT32) - dim.before for axis, dim in enumerate(dims)
    ]
    interleaved = [axis for windows in range(2, 2 + count) for axis in (windows, windows + count)]
    tiled = [source.permute(0, 1, *interleaved) for source in sources]
    shape = (*planes, *(size for dim in dims for size in (dim.windows, dim.taps)))
    tiles = allocate(shape, sources[0].dtype, channels_last_order(len(shape)))
    emit.store(tiles, contribution(flat_cells(coordinates, [dim.cells for dim in dims]), *tiled))
    image = emit.reshape(tiles, (*planes, *(dim.windows * dim.taps for dim in dims)))
    return emit.pad(image, [(0, 0), (0, 0), *((-dim.before, -dim.after) for dim in dims)])
