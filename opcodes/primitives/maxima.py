"""The maxima of windows, with their int32 positions in the plane. The first of equals wins; NaN beats all."""

import math
from collections.abc import Sequence
from itertools import product

from tapegraph.opcodes.dtypes import INT32
from tapegraph.opcodes.primitives.builder import Builder
from tapegraph.opcodes.primitives.expr import Expr, apply, equal, extreme, is_nan, maximum, where
from tapegraph.opcodes.primitives.nodes import ReduceOp, channels_first_order, channels_last_order
from tapegraph.opcodes.primitives.view import View, iota
from tapegraph.opcodes.primitives.windows import (
    MAX_UNROLLED_TAPS,
    WindowAxis,
    at_tap,
    col2im,
    flat_cells,
    window_view,
    with_tap_axes,
)


def sliding_maxima(emit: Builder, image: View, dims: Sequence[WindowAxis]) -> Sequence[View]:
    sizes = [dim.cells for dim in dims]
    windows = window_view(emit, emit.channels_last(image), dims, fill=-math.inf)
    if math.prod(dim.taps for dim in dims) > MAX_UNROLLED_TAPS:
        cells = window_view(emit, iota((1, 1, *sizes), INT32), dims, fill=extreme(INT32, 1))
        return reduced_maxima(emit, windows, cells, len(dims))
    starts = [
        iota((dim.windows, *[1] * (len(dims) - 1 - axis)), INT32) * dim.stride - dim.before
        for axis, dim in enumerate(dims)
    ]
    corner = flat_cells(starts, sizes)
    # Padding never wins, even where the image itself holds only minus infinity.
    index = flat_cells(list(map(_first_cell_inside, starts, dims)), sizes)
    first, *others = product(*(range(dim.taps) for dim in dims))
    best: Expr = at_tap(first, windows)
    for tap in others:
        value, offsets = at_tap(tap, windows), [place * dim.dilation for place, dim in zip(tap, dims, strict=True)]
        wins = (value > best) | is_nan(value)
        best = where(wins, value, best)
        index = where(wins, corner + flat_cells(offsets, sizes), index)
    return emit.compute_all([best, index], channels_last_order(image.rank))


def _first_cell_inside(start: Expr, dim: WindowAxis) -> Expr:
    if not dim.before:
        return start
    return start + apply("quotient", maximum(-start, 0) + (dim.dilation - 1), dim.dilation) * dim.dilation


def reduced_maxima(emit: Builder, windows: Expr, cells: Expr, tap_axes: int) -> Sequence[View]:
    """The maxima over the last axes, and their cells. Padding has the highest int32 as its cell."""
    axes = range(-tap_axes, 0)
    best = emit.reduce(ReduceOp.MAX, windows, axes)
    # One maximum finds the last NaN, as the unrolled form does, or else the first of the best.
    merit = where(is_nan(windows), cells, where(equal(windows, best), -1 - cells, extreme(INT32, -1)))
    winner = emit.reduce(ReduceOp.MAX, merit, axes).squeeze(*axes)
    return best.squeeze(*axes), emit.compute(where(winner < 0, -1 - winner, winner))


def add_to_winners(emit: Builder, values: View, indices: View, dims: Sequence[WindowAxis]) -> View:
    """An image that has each window's value added to the cell that won it."""
    if math.prod(dim.taps for dim in dims) > MAX_UNROLLED_TAPS and not all(dim.tiles for dim in dims):
        return add_at_indices(emit, values, indices, [dim.cells for dim in dims])
    sources = [with_tap_axes(emit.channels_last(view)) for view in (values, indices)]
    return col2im(emit, sources, dims, lambda cell, value, index: where(equal(index, cell), value, 0))


def add_at_indices(emit: Builder, values: View, indices: View, sizes: Sequence[int]) -> View:
    sums = emit.scatter(ReduceOp.SUM, flat_planes(emit, values), flat_planes(emit, indices), 1, math.prod(sizes))
    return as_planes(emit, sums, sizes)


def flat_planes(emit: Builder, image: View) -> View:
    """An image as (batch, cells, channels)."""
    batch, channels, *sizes = image.shape
    return emit.reshape(image.permute(*channels_last_order(image.rank)), (batch, math.prod(sizes), channels))


def as_planes(emit: Builder, flat: Expr, sizes: Sequence[int]) -> View:
    """The reverse of ``flat_planes``."""
    batch, _, channels = flat.shape
    return emit.reshape(flat, (batch, *sizes, channels)).permute(*channels_first_order(2 + len(sizes)))
