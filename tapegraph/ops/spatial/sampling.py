"""Reading images and volumes at points that a tensor holds."""

from collections.abc import Sequence
from typing import NamedTuple

from tapegraph.arguments import SizeLike, as_choice, as_shape
from tapegraph.opcodes.dtypes import INT64
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.rules import common_dtype, require_rank, require_shape
from tapegraph.opcodes.sizes import Dim, element_count, known_below, larger
from tapegraph.ops.choices import clamp, isnan, where
from tapegraph.ops.creation import counting
from tapegraph.ops.lookups import gather
from tapegraph.ops.rounding import floor, round
from tapegraph.ops.spatial.filtering import CUBIC_SLOPE, cubic
from tapegraph.tensor import Tensor, recorder_of, required

PADDING_MODES = ("zeros", "border", "reflection")
# No filter reaches an axis from so many cells beyond its end.
_OUT_OF_REACH = 3


class _Axis(NamedTuple):
    """One spatial axis of the input, and how it is read."""

    size: Dim
    mode: str
    padding_mode: str
    corners: bool

    def taps(self, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        """The cells that each point reads, as floats, and their weights. The taps of a point lie along axis 1."""
        positions = (coordinates + 1) * (self.size - 1) / 2 if self.corners else ((coordinates + 1) * self.size - 1) / 2
        if self.padding_mode != "reflection":
            positions = clamp(positions, -_OUT_OF_REACH, self.size - 1 + _OUT_OF_REACH)
        if self.mode != "bicubic":
            positions = self._folded(positions)
        if self.mode == "nearest":
            return round(positions.detach()), where(isnan(positions), positions, 1)
        below = floor(positions.detach())
        fractions = positions - below
        steps = counting(recorder_of(coordinates), (2 if self.mode == "bilinear" else 4, 1))
        if self.mode == "bilinear":
            return below + steps, where(steps == 0, 1 - fractions, fractions)
        return self._folded(below + (steps - 1)), cubic(abs(fractions - (steps - 1)), CUBIC_SLOPE)

    def _folded(self, positions: Tensor) -> Tensor:
        """The positions within the axis that stand for these."""
        if self.padding_mode == "zeros":
            return positions
        if self.padding_mode == "reflection":
            mirror, span = (0, larger(self.size - 1, 1)) if self.corners else (-0.5, self.size)
            distances = abs(positions - mirror)
            distances = distances - floor(distances.detach() / (2 * span)) * (2 * span)
            positions = where(distances < span, distances, 2 * span - distances) + mirror
        return clamp(positions, 0, self.size - 1)


def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """Images or volumes read at the points of ``grid``, which is (batch, rows, columns, 2) or (batch, ..., 3).

    A point is (x, y) or (x, y, z), so the input's last axis comes first, and -1 and 1 are the ends of an axis.
    ``mode`` is ``"bilinear"``, ``"nearest"`` or ``"bicubic"``. ``padding_mode`` says what lies beyond the ends:
    ``"zeros"``, the ``"border"`` or a ``"reflection"``.
    """
    require_rank("grid_sample: the input", required(input)._ref, 4, 5)
    require_rank("grid_sample: the grid", required(grid)._ref, input.ndim)
    common_dtype(input._ref, grid._ref)
    as_choice(mode, ("bilinear", "nearest", "bicubic"), "the mode")
    as_choice(padding_mode, PADDING_MODES, "padding_mode")
    batch, channels, *sizes = input.shape
    require_shape("grid_sample: the grid", grid._ref, (batch, *grid.shape[1:-1], len(sizes)))
    if any(known_below(size, 1) for size in sizes):
        raise ShapeError(f"grid_sample: the input {input._ref} has no cells to read")
    count = element_count(grid.shape[1:-1])
    points = grid.reshape(batch, 1, count, len(sizes))

    def along(axis: int) -> tuple[Tensor, Tensor, Tensor]:
        """With the taps on an axis of their own, so that those of all spatial axes broadcast."""
        size = sizes[axis]
        cells, weights = _Axis(size, mode, padding_mode, bool(align_corners)).taps(points[..., len(sizes) - 1 - axis])
        shape = (batch, *(cells.shape[1] if each == axis else 1 for each in range(len(sizes))), count)
        cells = cells.to(INT64).reshape(shape)
        return clamp(cells, 0, size - 1), weights.reshape(shape), (cells >= 0) & (cells < size)

    index, weights, inside = along(0)
    for axis in range(1, len(sizes)):
        cells, factors, within = along(axis)
        index, weights, inside = index * sizes[axis] + cells, weights * factors, inside & within
    taps = element_count(index.shape[1:-1])
    values = gather(input.flatten(2), 2, index.reshape(batch, 1, taps * count).expand(-1, channels, -1))
    values = values.reshape(batch, channels, taps, count)
    if padding_mode == "zeros":
        values = where(inside.reshape(batch, 1, taps, count), values, 0)
    return (values * weights.reshape(batch, 1, taps, count)).sum(2).reshape(batch, channels, *grid.shape[1:-1])


def affine_grid(theta: Tensor, size: Sequence[SizeLike], align_corners: bool | None = None) -> Tensor:
    """The grid with which ``grid_sample`` gives a result of the shape ``size``, moved by each example's matrix.

    ``theta`` is (batch, 2, 3) for images and (batch, 3, 4) for volumes.
    """
    recorder, shape = recorder_of(theta), as_shape(size)
    common_dtype(theta._ref)
    if len(shape) not in (4, 5) or any(known_below(each, 1) for each in shape[2:]):
        raise ShapeError(f"affine_grid: the size must be that of a batch of images or volumes, not {shape}")
    batch, _, *sizes = shape
    dims = len(sizes)
    require_shape("affine_grid: theta", theta._ref, (batch, dims, dims + 1))
    columns = theta.reshape(batch, *[1] * dims, dims, dims + 1)
    grid = columns[..., dims]
    for axis, cells in enumerate(sizes):
        steps = 2 * counting(recorder, (cells, *[1] * (dims - axis))) - (cells - 1)
        coordinates = steps.to(theta.dtype) / (larger(cells - 1, 1) if align_corners else cells)
        grid = grid + coordinates * columns[..., dims - 1 - axis]
    return grid
