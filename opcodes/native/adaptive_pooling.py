"""Pooling to a given size. Of ``n`` bins over ``size`` cells, bin ``i`` is every cell that
``i * size / n`` to ``(i + 1) * size / n`` touches.
"""

import math
from collections.abc import Sequence

from tapegraph.opcodes.dtypes import INT32, DType
from tapegraph.opcodes.instruction import Backward, opcode
from tapegraph.opcodes.native.images import Imaged, require_cells
from tapegraph.opcodes.native.pooling import require_int32_cells
from tapegraph.opcodes.operands import NEW, Acc, In, Out, Ref, TensorType
from tapegraph.opcodes.primitives.expr import Expr, apply, minimum, where
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.maxima import add_at_indices, add_to_winners, reduced_maxima, sliding_maxima
from tapegraph.opcodes.primitives.nodes import channels_first_order, channels_last_order
from tapegraph.opcodes.primitives.resampling import Blend, blend, repeat, sum_tiles
from tapegraph.opcodes.primitives.view import View, iota
from tapegraph.opcodes.primitives.windows import WindowAxis, flat_cells, with_tap_axes
from tapegraph.opcodes.rules import common_dtype


def _longest_bin(size: int, bins: int) -> int:
    return (size + bins - math.gcd(size, bins) - 1) // bins + 1


def _bin_span(index: Expr, size: int, bins: int) -> tuple[Expr, Expr]:
    """A bin's first cell and its length."""
    scaled = index * size
    first = apply("quotient", scaled, bins)
    return first, apply("quotient", scaled + (size + bins - 1), bins) - first


def _bin_cells(size: int, bins: int) -> tuple[Expr, Expr, Expr]:
    """Each bin's first cell, its length, and its taps 0, 1, 2, ... up to the longest bin's."""
    return *_bin_span(iota((bins, 1)), size, bins), iota((_longest_bin(size, bins),))


def _bin_means(emit: Lowering, size: int, bins: int, dtype: DType) -> Blend:
    first, length, tap = _bin_cells(size, bins)
    return blend(emit, first + minimum(tap, length - 1), where(tap < length, 1 / length.to(dtype), 0))


def _bin_shares(emit: Lowering, size: int, bins: int, dtype: DType) -> Blend:
    """The reverse of ``_bin_means``. A cell touches bins just as a bin touches cells."""
    first, count, tap = _bin_cells(bins, size)
    touched = first + minimum(tap, count - 1)
    _, length = _bin_span(touched, size, bins)
    return blend(emit, touched, where(tap < count, 1 / length.to(dtype), 0))


class Adaptive(Imaged):
    def pooled_type(self, x: Ref, y: Ref) -> TensorType:
        self.require_same_planes(x, y)
        for image in (x, y):
            require_cells(image, self.image_shape(image)[2:])
        return TensorType(y.shape, common_dtype(x))

    def axes(self, x: Ref, y: Ref) -> list[tuple[int, int]]:
        """The cells and the bins along each spatial axis."""
        return list(zip(self.image_sizes(x)[2:], self.image_sizes(y)[2:], strict=True))

    def even_window_axes(self, x: Ref, y: Ref) -> list[WindowAxis] | None:
        """The bins as windows, if they divide the image evenly."""
        if any(size % bins for size, bins in self.axes(x, y)):
            return None
        return [WindowAxis(size, bins, size // bins, size // bins, 1, 0) for size, bins in self.axes(x, y)]


@opcode(4706, "ADAPTIVE_AVG_POOL2D")
class AdaptiveAvgPool2d(Adaptive):
    """The mean of each bin. ``y`` has as many bins as it has cells."""

    x: In
    y: Out

    def infer(self) -> Sequence[TensorType]:
        return [self.pooled_type(self.x, self.y)]

    def lower(self, emit: Lowering) -> None:
        image = self.read_image(emit, self.x)
        if dims := self.even_window_axes(self.x, self.y):
            sums = sum_tiles(emit, image, self.image_sizes(self.y))
            image = emit.compute(sums / float(math.prod(dim.taps for dim in dims)))
        else:
            for axis, (size, bins) in enumerate(self.axes(self.x, self.y), 2):
                image = image if size == bins else _bin_means(emit, size, bins, image.dtype).applied(emit, image, axis)
        emit.write(self.y, self.laid_out(emit, image))


@opcode(4707, "ADAPTIVE_AVG_POOL2D_BACKWARD", gradient_of=AdaptiveAvgPool2d)
class AdaptiveAvgPool2dBackward(Adaptive, Backward):
    """Adds to each cell of ``dx`` its share of ``dy`` from every bin that holds it."""

    dy: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        image = self.read_image(emit, self.dy)
        if dims := self.even_window_axes(self.dx, self.dy):
            shares = emit.compute(image / float(math.prod(dim.taps for dim in dims)))
            image = repeat(emit, shares, self.image_sizes(self.dx))
        else:
            for axis, (size, bins) in enumerate(self.axes(self.dx, self.dy), 2):
                image = image if size == bins else _bin_shares(emit, size, bins, image.dtype).applied(emit, image, axis)
        emit.accumulate(self.dx, self.laid_out(emit, image))


@opcode(4708, "ADAPTIVE_MAX_POOL2D")
class AdaptiveMaxPool2d(Adaptive):
    """The maximum of each bin, and as int32 its position in the plane. ``y`` has as many bins as it has cells."""

    x: In
    y: Out
    indices: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        pooled = self.pooled_type(self.x, self.y)
        require_int32_cells(self.x, self.image_shape(self.x)[2:])
        return pooled, TensorType(pooled.shape, INT32)

    def lower(self, emit: Lowering) -> None:
        image = self.read_image(emit, self.x)
        if dims := self.even_window_axes(self.x, self.y):
            results = sliding_maxima(emit, image, dims)
        else:
            results = self._uneven_maxima(emit, image)
        for ref, result in zip((self.y, self.indices), results, strict=True):
            emit.write(ref, self.laid_out(emit, result))

    def _uneven_maxima(self, emit: Lowering, image: View) -> list[View]:
        """A short bin repeats its last cell. The axes are (batch, bins..., channel, taps...)."""
        tables = {}
        for axis, (size, bins) in enumerate(self.axes(self.x, self.y)):
            first, length, tap = _bin_cells(size, bins)
            others = [other for other in range(2 * self.dims + 1) if other not in (axis, self.dims + 1 + axis)]
            tables[1 + axis] = emit.compute(first + minimum(tap, length - 1)).unsqueeze(*others)
        windows = with_tap_axes(image.permute(*channels_last_order(image.rank))).gather(tables)
        cells = flat_cells(list(tables.values()), image.shape[2:]).to(INT32)
        results = reduced_maxima(emit, windows, cells, self.dims)
        return [result.permute(*channels_first_order(image.rank)) for result in results]


@opcode(4709, "ADAPTIVE_MAX_POOL2D_BACKWARD", gradient_of=AdaptiveMaxPool2d)
class AdaptiveMaxPool2dBackward(Adaptive, Backward):
    """Adds each ``dy`` to the cell of ``dx`` that won its bin."""

    dy: In
    indices: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        dy, indices = (self.read_image(emit, ref) for ref in (self.dy, self.indices))
        if dims := self.even_window_axes(self.dx, self.dy):
            dx = add_to_winners(emit, dy, indices, dims)
        else:
            dx = add_at_indices(emit, dy, indices, self.image_sizes(self.dx)[2:])
        emit.accumulate(self.dx, self.laid_out(emit, dx))
