"""Cubic and antialiased resizing, from tables of the cells that each result reads and of their weights."""

import math

from tapegraph.opcodes.dtypes import FLOAT64, INT64
from tapegraph.opcodes.native.lookups import IndexSelect
from tapegraph.opcodes.rules import common_dtype
from tapegraph.opcodes.sizes import Dim, larger, smaller
from tapegraph.ops.choices import clamp, where
from tapegraph.ops.creation import counting
from tapegraph.ops.rounding import floor
from tapegraph.tensor import Tensor, emitted, filled, recorder_of

# The slope of PyTorch's cubic filter at a distance of 1. With antialiasing it has Pillow's.
CUBIC_SLOPE, _ANTIALIASED_SLOPE = -0.75, -0.5


def cubic(distance: Tensor, slope: float) -> Tensor:
    """The weight of a cell at this distance, which is not negative."""
    near = ((slope + 2) * distance - (slope + 3)) * distance**2 + 1
    far = slope * (((distance - 5) * distance + 8) * distance - 4)
    return where(distance <= 1, near, where(distance < 2, far, 0))


def filtered(
    x: Tensor, axis: int, results: Dim, factor: float, is_cubic: bool, corners: bool, antialias: bool
) -> Tensor:
    """``x`` resized along one axis, as PyTorch does it. A ``factor`` of 0 stands for the ratio of the sizes."""
    recorder, size = recorder_of(x), x.shape[axis]
    common_dtype(x._ref)
    rise, run = ((size - 1) * smaller(results - 1, 1), larger(results - 1, 1)) if corners else (size, results)
    by_factor = factor and not corners
    step = filled(recorder, 1, FLOAT64) / factor if by_factor else filled(recorder, rise, FLOAT64) / run
    positions = counting(recorder, (results, 1)).to(FLOAT64)
    positions = positions * step if corners and not antialias else (positions + 0.5) * step - 0.5
    radius = 2 if is_cubic else 1
    reach: Dim = radius
    if antialias:
        reach = larger(radius, math.ceil(radius / factor) if by_factor else -(-radius * rise // run))
    cells = floor(positions).to(INT64) + (counting(recorder, (2 * reach,)) + (1 - reach))
    distances = abs(cells - positions)
    if antialias:
        distances = distances / clamp(step, 1)
        weights = cubic(distances, _ANTIALIASED_SLOPE) if is_cubic else clamp(1 - distances, 0)
        weights = where((cells < 0) | (cells >= size), 0, weights)
        total = weights.sum(1, keepdim=True)
        weights = weights / where(total == 0, 1, total)
    else:
        weights = cubic(distances, CUBIC_SLOPE)
    weights = weights.to(x.dtype).reshape(*cells.shape, *[1] * (x.ndim - 1 - axis))
    return (emitted(IndexSelect, x=x, index=clamp(cells, 0, size - 1), axis=axis) * weights).sum(axis + 1)
