"""Resizing by the nearest cell or by linear interpolation, with the coordinate and rounding modes of ONNX."""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from tapegraph.opcodes.dtypes import FLOAT32, FLOAT64, INT64, DType
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import Backward, Instruction, opcode
from tapegraph.opcodes.native.images import require_cells
from tapegraph.opcodes.operands import F64, I64, Acc, Bool, F64List, I64List, In, Out, Ref, TensorType
from tapegraph.opcodes.primitives.expr import Constant, Expr, apply, clamp, equal, minimum, where
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.resampling import Blend, blend, repeat, sum_tiles
from tapegraph.opcodes.primitives.view import View, iota
from tapegraph.opcodes.rules import common_dtype, require_axes
from tapegraph.opcodes.sizes import Dim, larger, smaller


class Sampling(IntEnum):
    """What a position between two cells reads. All but the first are named as ONNX's ``nearest_mode``."""

    LINEAR = 0
    FLOOR = 1
    CEIL = 2
    ROUND_PREFER_FLOOR = 3
    ROUND_PREFER_CEIL = 4


class Coordinates(IntEnum):
    """Where a result's cell lies in the source. Named as ONNX's ``coordinate_transformation_mode``."""

    ASYMMETRIC = 0
    HALF_PIXEL = 1
    PYTORCH_HALF_PIXEL = 2
    HALF_PIXEL_SYMMETRIC = 3
    ALIGN_CORNERS = 4
    TF_HALF_PIXEL_FOR_NN = 5
    TF_CROP_AND_RESIZE = 6


# With these, enlarging by a whole factor repeats every cell.
_REPEATING = {
    (Coordinates.ASYMMETRIC, Sampling.FLOOR),
    (Coordinates.TF_HALF_PIXEL_FOR_NN, Sampling.FLOOR),
    *(
        (coordinates, sampling)
        for coordinates in (Coordinates.HALF_PIXEL, Coordinates.PYTORCH_HALF_PIXEL, Coordinates.HALF_PIXEL_SYMMETRIC)
        for sampling in (Sampling.ROUND_PREFER_FLOOR, Sampling.ROUND_PREFER_CEIL)
    ),
}


class Stretch(NamedTuple):
    """Along ``axis``, result ``i`` lies at ``(i + lead) * rise / run + shift`` in the source.

    Dividing last keeps a position that is exactly on a cell, or exactly between two, from being rounded off it.
    """

    axis: int
    size: int
    results: int
    lead: float
    rise: float
    run: float
    shift: float

    def position(self, result: int) -> float:
        return (result + self.lead) * self.rise / self.run + self.shift

    def readers(self, taps: int) -> int:
        """At least as many results as read any one cell. Those that lie beyond an end read the cell there."""
        ends = self.position(0), self.position(self.results - 1)
        reach = max(taps, 1 - min(ends), max(ends) - (self.size - 2)) + self.size * 2.0**-21  # Room for rounding.
        return math.floor(min(self.results, reach * abs(self.run / self.rise) + 1)) if self.rise else self.results


class Resizing(Instruction):
    axes: I64List
    # For each of the axes, the factor that positions are divided by, or 0 for the ratio of the two sizes.
    scales: F64List
    sampling: I64
    coordinates: I64
    # Positions are multiplied by a float32 step in float32, which is how PyTorch finds the nearest cell.
    float32_steps: Bool = False
    # Only for TF_CROP_AND_RESIZE: each axis's start and end as fractions, and the value outside the source.
    region: F64List = ()
    outside: F64 = 0.0

    @property
    def crops(self) -> bool:
        return self.coordinates == Coordinates.TF_CROP_AND_RESIZE

    def scale(self, number: int, size: int, results: int) -> float:
        return self.scales[number]

    def stretch(self, number: int, size: int, results: int) -> Stretch:
        scale = self.scale(number, size, results)
        rise, run = (1.0, scale) if scale else (float(size), float(results))
        return Stretch(self.axes[number], size, results, *self.line(number, size, results, rise, run, float))

    def line(
        self, number: int, size: Dim, results: Dim, rise: Any, run: Any, real: Callable[[Any], Any]
    ) -> tuple[Any, Any, Any, Any]:
        """A stretch's lead, rise, run and shift. ``real`` makes a float of a size, or for a free one, a tensor."""
        match self.coordinates:
            case Coordinates.ASYMMETRIC:
                return 0, rise, run, 0
            case Coordinates.TF_HALF_PIXEL_FOR_NN:
                return 0.5, rise, run, 0
            case Coordinates.HALF_PIXEL:
                return 0.5, rise, run, -0.5
            case Coordinates.HALF_PIXEL_SYMMETRIC:
                return real(1 - results) / 2, rise, run, real(size - 1) / 2
        # In the other modes a lone result has a place of its own.
        several = real(smaller(results - 1, 1))
        if self.coordinates == Coordinates.PYTORCH_HALF_PIXEL:
            return 0.5, rise * several, run, -0.5 * several
        start, end = (edge * real(size - 1) for edge in self.region[2 * number : 2 * number + 2] or (0, 1))
        shift = start * several + (start + end) / 2 * (1 - several) if self.crops else 0
        return 0, (end - start) * several, real(larger(results - 1, 1)), shift

    def split_work(self, x: Ref, y: Ref) -> tuple[list[Stretch], list[int]]:
        """The axes that need blending, and the shape that this gives. From there to ``y``, cells only repeat."""
        stretches, shape = [], list(x.sizes)
        for number, axis in enumerate(self.axes):
            size, results = x.sizes[axis], y.sizes[axis]
            stretch = self.stretch(number, size, results)
            whole_factor = results % size == 0 and self.scale(number, size, results) in (0, results // size)
            # A step that float32 rounds down can fall short of the next cell.
            short = self.float32_steps and float(FLOAT32.type(size / results)) < size / results
            repeats = whole_factor and not short and (self.coordinates, self.sampling) in _REPEATING
            unmoved = size == results and (stretch.position(0), stretch.position(size - 1)) == (0, size - 1)
            if not (repeats or unmoved or (size == 1 and not self.crops)):
                stretches.append(stretch)
                shape[axis] = results
        return stretches, shape

    def positions_of(self, stretch: Stretch) -> Expr:
        result = iota((stretch.results, 1)).to(FLOAT64) + stretch.lead
        if self.float32_steps:
            return (result.to(FLOAT32) * Constant(stretch.rise / stretch.run, FLOAT32)).to(FLOAT64) + stretch.shift
        return result * stretch.rise / stretch.run + stretch.shift

    def is_outside(self, stretch: Stretch) -> Expr:
        position = self.positions_of(stretch)
        return (position < 0) | (position > stretch.size - 1)

    def blend_for(self, emit: Lowering, stretch: Stretch, dtype: DType) -> Blend:
        position = clamp(self.positions_of(stretch), 0, stretch.size - 1)
        below = apply("floor", position)
        fraction = position - below
        weights: Expr = Constant(1, FLOAT64)
        if self.sampling == Sampling.LINEAR:
            tap = iota((2,))
            weights = where(equal(tap, 0), 1 - fraction, fraction)
            cells = minimum(below.to(INT64) + tap, stretch.size - 1)
        else:
            # One formula for every rounding mode, so that they share a kernel.
            threshold = {Sampling.FLOOR: 1, Sampling.CEIL: 0, Sampling.ROUND_PREFER_FLOOR: 0.5}.get(
                Sampling(self.sampling), math.nextafter(0.5, 0)
            )
            cells = below.to(INT64) + (fraction > threshold).to(INT64)
        if self.crops:
            weights = where(self.is_outside(stretch), 0, weights)
        return blend(emit, cells, weights.to(dtype))


@opcode(4716, "RESIZE")
class Resize(Resizing):
    """``x`` resampled along ``axes`` to the sizes of ``y``.

    ``sampling`` is 0 linear, 1 floor, 2 ceil, 3 round_prefer_floor or 4 round_prefer_ceil. ``coordinates`` is
    0 asymmetric, 1 half_pixel, 2 pytorch_half_pixel, 3 half_pixel_symmetric, 4 align_corners,
    5 tf_half_pixel_for_nn or 6 tf_crop_and_resize. These mean what they do in ONNX.
    """

    x: In
    y: Out

    def infer(self) -> Sequence[TensorType]:
        require_axes(self.x, self.axes)
        if self.sampling not in tuple(Sampling) or self.coordinates not in tuple(Coordinates):
            raise ShapeError(f"sampling {self.sampling} with coordinates {self.coordinates} is not a way to resize")
        if len(self.region) != 2 * len(self.axes) * self.crops or not all(abs(edge) < 2**31 for edge in self.region):
            raise ShapeError(f"the region {self.region} must be a start and an end for each axis, and only to crop")
        if len(self.scales) != len(self.axes) or not all(scale == 0 or 2**-63 < scale < 2**63 for scale in self.scales):
            raise ShapeError(
                f"the scales {self.scales} must be 0 or a positive factor for each of the axes {self.axes}"
            )
        if self.y.rank != self.x.rank:
            raise ShapeError(f"{self.x} cannot be resized to {self.y}, which has another number of axes")
        shape = list(self.x.shape)
        for image in (self.x, self.y):
            require_cells(image, [image.shape[axis] for axis in self.axes])
        for axis, scale in zip(self.axes, self.scales, strict=True):
            size, results = self.x.shape[axis], self.y.shape[axis]
            if scale and isinstance(size, int) and isinstance(results, int) and abs(size * scale - results) > 1:
                raise ShapeError(f"the scale {scale} does not take the {size} cells of axis {axis} to {results}")
            shape[axis] = results
        return [TensorType(tuple(shape), common_dtype(self.x))]

    def lower(self, emit: Lowering) -> None:
        stretches, _ = self.split_work(self.x, self.y)
        view = emit.read(self.x)
        for stretch in stretches:
            view = self.blend_for(emit, stretch, view.dtype).applied(emit, view, stretch.axis)
        for stretch in stretches if self.crops else ():
            view = self._filled_outside(emit, view, stretch)
        emit.write(self.y, repeat(emit, view, self.y.sizes))

    def _filled_outside(self, emit: Lowering, view: View, stretch: Stretch) -> View:
        mask = emit.reshape(self.is_outside(stretch), (stretch.results, *[1] * (view.rank - 1 - stretch.axis)))
        return emit.compute(where(mask, self.outside, view))


@opcode(4717, "RESIZE_BACKWARD", gradient_of=Resize)
class ResizeBackward(Resizing, Backward):
    """Adds each ``dy`` to the cells of ``dx`` that it was read from, with their weights."""

    dy: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        stretches, shape = self.split_work(self.dx, self.dy)
        view = sum_tiles(emit, emit.read(self.dy), shape)
        for stretch in reversed(stretches):
            forward = self.blend_for(emit, stretch, view.dtype)
            back = forward.transposed(emit, stretch.size, stretch.readers(taps=forward.cells.shape[1]))
            view = back.applied(emit, view, stretch.axis)
        emit.accumulate(self.dx, view)


def drops_factor(sampling: int, coordinates: int, size: Dim, results: Dim) -> bool:
    """PyTorch has shortcuts for an axis that keeps its size or doubles, which pay no heed to the factor."""
    nearest = (sampling, coordinates) == (Sampling.FLOOR, Coordinates.ASYMMETRIC)
    return (results == size and (nearest or sampling == Sampling.LINEAR)) or (nearest and results == size * 2)


class Interpolating(Resizing):
    def scale(self, number: int, size: int, results: int) -> float:
        return 0 if drops_factor(self.sampling, self.coordinates, size, results) else self.scales[number]


@opcode(4720, "INTERPOLATE")
class Interpolate(Interpolating, Resize):
    """``RESIZE``, but as in PyTorch a scale counts as 0 where a run's sizes are such that an axis keeps its size.

    That holds for linear sampling, and for floor with asymmetric coordinates, where it also holds if the axis doubles.
    """

    backward_opcodes = ()


@opcode(4721, "INTERPOLATE_BACKWARD", gradient_of=Interpolate)
class InterpolateBackward(Interpolating, ResizeBackward):
    """``RESIZE_BACKWARD`` for ``INTERPOLATE``."""
