"""Pooling over sliding windows, and unpooling."""

import math
from collections.abc import Sequence
from functools import reduce
from operator import mul

from tapegraph.opcodes.dtypes import INT32, INTEGERS, DType
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import Backward, opcode
from tapegraph.opcodes.native.images import MAX_INT32, Imaged, Windowed, require_cells
from tapegraph.opcodes.operands import I64, NEW, Acc, Bool, I64List, In, Out, Ref, TensorType
from tapegraph.opcodes.primitives.expr import Expr, Operand, apply, equal, maximum, minimum, where
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.maxima import add_to_winners, as_planes, flat_planes, sliding_maxima
from tapegraph.opcodes.primitives.nodes import ReduceOp
from tapegraph.opcodes.primitives.view import View, iota
from tapegraph.opcodes.primitives.windows import WindowAxis, col2im, sum_over_taps, window_view, with_tap_axes
from tapegraph.opcodes.rules import common_dtype, require_shape
from tapegraph.opcodes.sizes import Dim, Shape, concrete, element_count


def require_int32_cells(image: Ref, sizes: Sequence[Dim]) -> None:
    cells = element_count(sizes)
    if isinstance(cells, int) and cells > MAX_INT32:
        raise ShapeError(f"a plane of {image} has {cells} cells, more than an int32 index can tell apart")


class Pooling(Windowed):
    kernel: I64List
    ceil_mode: Bool

    def pooled_shape(self, x: Ref) -> Shape:
        batch, channels, *image = self.image_shape(x)
        counts = self.window_counts(image, self.kernel, self.ceil_mode)
        if any(width >= self.span(self.kernel, side // 2) for side, width in enumerate(self.padding)):
            raise ShapeError(f"the padding {self.padding} would hold a whole window of the kernel {self.kernel}")
        if all(isinstance(size, int) for size in image):
            self._require_no_empty_window(concrete(image), concrete(counts))
        return batch, channels, *counts

    def _require_no_empty_window(self, image: Sequence[int], counts: Sequence[int]) -> None:
        for dim in self.window_axes(image, counts, self.kernel):
            starts_in_padding = range(-dim.before, 0, dim.stride)[: min(dim.windows, dim.cells + 1)]
            # Past that many, the remainders repeat.
            if dim.dilation > dim.cells and any(start % dim.dilation >= dim.cells for start in starts_in_padding):
                raise ShapeError(
                    f"with the dilation {self.dilation}, a window of the kernel {self.kernel} "
                    f"would step over the whole image {tuple(image)} and hold only padding"
                )

    def pooling_axes(self, x: Ref, y: Ref) -> list[WindowAxis]:
        return self.window_axes(self.image_sizes(x)[2:], self.image_sizes(y)[2:], self.kernel)


@opcode(4700, "MAX_POOL2D")
class MaxPool2d(Pooling):
    """Each window's maximum, and as int32 its position in the plane. The first of equals wins; NaN beats all."""

    x: In
    y: Out = NEW
    indices: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        shape = self.pooled_shape(self.x)
        sizes = enumerate(self.image_shape(self.x)[2:])
        # Positions are also computed for taps in the padding.
        require_int32_cells(self.x, [size + self.span(self.kernel, axis) - 1 for axis, size in sizes])
        return self.image_type(shape, common_dtype(self.x)), self.image_type(shape, INT32)

    def lower(self, emit: Lowering) -> None:
        best, index = sliding_maxima(emit, self.read_image(emit, self.x), self.pooling_axes(self.x, self.y))
        emit.write(self.y, self.laid_out(emit, best))
        emit.write(self.indices, self.laid_out(emit, index))

    def flops(self) -> int:
        return self.y.count * math.prod(self.kernel)


@opcode(4701, "MAX_POOL2D_BACKWARD", gradient_of=MaxPool2d)
class MaxPool2dBackward(Pooling, Backward):
    """Adds each ``dy`` to the cell of ``dx`` that won its window."""

    dy: In
    indices: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        dy, indices = (self.read_image(emit, ref) for ref in (self.dy, self.indices))
        dx = add_to_winners(emit, dy, indices, self.pooling_axes(self.dx, self.dy))
        emit.accumulate(self.dx, self.laid_out(emit, dx))


class Averaging(Pooling):
    # Whether taps on the padding count. Those that ``ceil_mode`` takes beyond the padding never do.
    count_padding: Bool
    # What every sum is divided by, or 0 to count the taps.
    divisor: I64

    def divisors(self, emit: Lowering, dims: Sequence[WindowAxis], dtype: DType) -> Operand:
        if self.divisor:
            return float(self.divisor)
        margins = [
            (dim.before, dim.after if self.same else after) if self.count_padding else (0, 0)
            for dim, after in zip(dims, self.padding[1::2], strict=True)
        ]
        if all(dim.before <= low and dim.after <= high for dim, (low, high) in zip(dims, margins, strict=True)):
            return float(math.prod(self.kernel))
        counts = [emit.compute(_taps_within(dim, *margin)) for dim, margin in zip(dims, margins, strict=True)]
        along_axes: list[Expr] = [count.unsqueeze(*range(1, len(dims) - axis)) for axis, count in enumerate(counts)]
        return emit.compute(reduce(mul, along_axes).to(dtype))


def _taps_within(dim: WindowAxis, before: int, after: int) -> Expr:
    """How many of each window's taps lie on the image or within these margins of it."""
    start = iota((dim.windows,)) * dim.stride - dim.before

    def taps_below(cell: int) -> Expr:
        return minimum(apply("quotient", maximum(cell - start, 0) + (dim.dilation - 1), dim.dilation), dim.taps)

    return taps_below(dim.cells + after) - taps_below(-before)


@opcode(4702, "AVG_POOL2D")
class AvgPool2d(Averaging):
    """Each window's sum, divided by ``divisor`` or else by the number of its taps that count."""

    x: In
    y: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        return [self.image_type(self.pooled_shape(self.x), common_dtype(self.x))]

    def lower(self, emit: Lowering) -> None:
        dims = self.pooling_axes(self.x, self.y)
        windows = window_view(emit, emit.channels_last(self.read_image(emit, self.x)), dims)
        mean = sum_over_taps(emit, [windows], self.dims) / self.divisors(emit, dims, self.x.dtype)
        emit.write(self.y, self.laid_out(emit, emit.channels_last(mean)))

    def flops(self) -> int:
        return self.y.count * math.prod(self.kernel)


@opcode(4703, "AVG_POOL2D_BACKWARD", gradient_of=AvgPool2d)
class AvgPool2dBackward(Averaging, Backward):
    """Adds to each cell of ``dx`` its share of ``dy`` from every window that holds it."""

    dy: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        dims = self.pooling_axes(self.dx, self.dy)
        shares = emit.channels_last(self.read_image(emit, self.dy) / self.divisors(emit, dims, self.dy.dtype))
        emit.accumulate(self.dx, self.laid_out(emit, col2im(emit, [with_tap_axes(shares)], dims)))


class Unpooling(Imaged):
    def winners(self, emit: Lowering, indices: Ref, image: Ref) -> tuple[View, View]:
        """The indices, and for each cell of the image the last position that names it, or a negative number."""
        cells = math.prod(self.image_sizes(image)[2:])
        emit.checked_indices(indices, cells)
        places = flat_planes(emit, self.read_image(emit, indices))
        return places, emit.scatter(ReduceOp.MAX, iota((places.shape[1], 1), INT32), places, 1, cells)


@opcode(4704, "MAX_UNPOOL2D")
class MaxUnpool2d(Unpooling):
    """Zeros, with each ``x`` at the position in its plane that ``indices`` gives. The last of a repeated index wins."""

    x: In
    indices: In
    y: Out

    def infer(self) -> Sequence[TensorType]:
        self.require_same_planes(self.x, self.y)
        require_shape("the indices", self.indices, self.x.shape)
        common_dtype(self.indices, allowed=INTEGERS)
        for image in (self.x, self.y):
            require_cells(image, self.image_shape(image)[2:])
        require_int32_cells(self.x, self.image_shape(self.x)[2:])
        return [TensorType(self.y.shape, common_dtype(self.x))]

    def lower(self, emit: Lowering) -> None:
        _, winners = self.winners(emit, self.indices, self.y)
        values = flat_planes(emit, self.read_image(emit, self.x))
        y = as_planes(emit, where(winners < 0, 0, values.gather({1: winners})), self.image_sizes(self.y)[2:])
        emit.write(self.y, self.laid_out(emit, y))

    def flops(self) -> int:
        return 0


@opcode(4705, "MAX_UNPOOL2D_BACKWARD", gradient_of=MaxUnpool2d)
class MaxUnpool2dBackward(Unpooling, Backward):
    """Adds to ``dx`` the ``dy`` of the cell that it was put in. One that lost to a repeated index gets nothing."""

    dy: In
    indices: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        places, winners = self.winners(emit, self.indices, self.dy)
        won = equal(winners.gather({1: places}), iota((places.shape[1], 1), INT32))
        dy = flat_planes(emit, self.read_image(emit, self.dy))
        dx = as_planes(emit, where(won, dy.gather({1: places}), 0), self.image_sizes(self.dx)[2:])
        emit.accumulate(self.dx, self.laid_out(emit, dx))
