"""Pooling, and an image's patches as columns."""

import math
from collections.abc import Sequence
from typing import ClassVar

from tapegraph.opcodes.dart.base import DartBackward, DartInstruction, require_like, require_span
from tapegraph.opcodes.dart.flat_data import accumulate_part, read_as, read_part, shaped, write_start
from tapegraph.opcodes.dart.reductions import first_maximum
from tapegraph.opcodes.dtypes import INT32, INT64
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import opcode
from tapegraph.opcodes.operands import I32, Acc, In, Out, Ref
from tapegraph.opcodes.primitives.expr import where
from tapegraph.opcodes.primitives.lowering import IndexCheck, Lowering
from tapegraph.opcodes.primitives.nodes import ReduceOp
from tapegraph.opcodes.primitives.view import View, iota
from tapegraph.opcodes.primitives.windows import WindowAxis, col2im
from tapegraph.opcodes.rules import require_at_least, require_count, require_rank


def _windows(cells: View, dims: Sequence[WindowAxis]) -> View:
    """The windows' axes, and then the taps'."""
    for axis, dim in enumerate(dims):
        cells = cells.windows(axis, dim.windows, dim.taps, dim.stride)
    return cells


def _sum_windows(emit: Lowering, windows: View, dims: Sequence[WindowAxis]) -> View:
    """The reverse of ``_windows`` for a matrix."""
    return col2im(emit, [windows.unsqueeze(0, 1)], dims).squeeze(0, 1)


class Pooling(DartInstruction):
    """The number of windows comes from the output's shape."""

    axes: ClassVar[int] = 2

    size: I32
    stride: I32

    def window_axes(self, x: Ref, y: Ref) -> list[WindowAxis]:
        sizes = zip(x.sizes, y.sizes, strict=True)
        return [WindowAxis(cells, windows, min(self.size, cells), self.stride, 1, 0) for cells, windows in sizes]

    def check_windows(self, x: Ref, y: Ref) -> None:
        require_at_least("(size, stride)", (self.size, self.stride), 1, 2)
        require_rank("the input", x, self.axes)
        require_rank("the output", y, self.axes)
        for dim in self.window_axes(x, y):
            # Dart's division rounds toward zero, so an axis a little shorter than a window gets one, cut short.
            fitting = math.trunc((dim.cells - self.size) / self.stride) + 1 if dim.cells else 0
            if dim.windows > max(fitting, 0):
                raise ShapeError(
                    f"the output {y} takes windows of {self.size} at stride {self.stride} out of the bounds of {x}"
                )


class MaxPool(Pooling):
    x: In
    y: Out
    idx: Out

    def check(self) -> None:
        self.check_windows(self.x, self.y)
        require_like("the indices", self.idx, *self.y.sizes)

    def lower(self, emit: Lowering) -> None:
        if self.y.count:
            dims = self.window_axes(self.x, self.y)
            values, places = (_windows(cells, dims) for cells in (emit.read(self.x), iota(self.x.sizes)))
            best, place = first_maximum(emit, values, places, range(self.axes, 2 * self.axes), none=-1)
            emit.write(self.y, shaped(emit, best, self.y))
            emit.write(self.idx, shaped(emit, place, self.idx))

    def flops(self) -> int:
        return self.y.count * math.prod(dim.taps for dim in self.window_axes(self.x, self.y))


class MaxPoolBackward(DartInstruction):
    dy: In
    idx: In
    dx: Acc

    def check(self) -> None:
        require_count("the indices", self.idx, self.dy.count)

    def lower(self, emit: Lowering) -> None:
        if not self.dy.count:
            return
        # Lowering.checked_indices lets one negative index pass, and the package skips them all.
        stored = emit.read(self.idx)
        indices = emit.dense(where(stored > -1, stored, -1))
        beyond = emit.reduce(ReduceOp.MAX, (indices.to(INT64) >= self.dx.count).to(INT32), range(stored.rank))
        emit.checks.append(
            IndexCheck(emit.reshape(beyond, ()), indices, self.idx.id, self.dx.count, -1, emit.commands[0])
        )
        dy = read_as(emit, self.dy, self.dy.count)
        dx = emit.scatter(ReduceOp.SUM, dy, emit.reshape(indices, dy.shape), 0, self.dx.count)
        emit.accumulate(self.dx, shaped(emit, dx, self.dx))


@opcode(810, "MAX_POOL_1D_FORWARD")
class MaxPool1d(MaxPool):
    """Each window's maximum, and its place in the vector ``x``.

    The first of equals wins and NaN never does. The place is -1 if nothing exceeds minus infinity.
    """

    axes = 1


@opcode(811, "MAX_POOL_1D_BACKWARD")
class MaxPool1dBackward(MaxPoolBackward):
    """``dx[idx[i]] += dy[i]``. A negative index is skipped, and one past the end fails the run."""


@opcode(812, "MAX_POOL_2D_FORWARD")
class MaxPool2d(MaxPool):
    """As ``MAX_POOL_1D_FORWARD``, with square windows on a matrix. ``idx`` counts through the flat ``x``."""


@opcode(813, "MAX_POOL_2D_BACKWARD")
class MaxPool2dBackward(MaxPoolBackward):
    """The same as ``MAX_POOL_1D_BACKWARD``, on flat data."""


@opcode(814, "AVG_POOL_2D_FORWARD")
class AvgPool(Pooling):
    """The sum of each square window of the matrix ``x``, over ``size**2``."""

    x: In
    y: Out

    def check(self) -> None:
        self.check_windows(self.x, self.y)

    def lower(self, emit: Lowering) -> None:
        if self.y.count:
            windows = _windows(emit.read(self.x), self.window_axes(self.x, self.y))
            emit.write(self.y, emit.sum(windows, (2, 3)).squeeze(2, 3) / self.size**2)


@opcode(815, "AVG_POOL_2D_BACKWARD", gradient_of=AvgPool)
class AvgPoolBackward(Pooling, DartBackward):
    """Adds ``dy / size**2`` to every cell of its window in ``dx``."""

    dy: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        if self.dy.count:
            total = _sum_windows(emit, emit.read(self.dy).unsqueeze(2, 3), self.window_axes(self.dx, self.dy))
            emit.accumulate(self.dx, total / self.size**2)


class Patches(DartInstruction):
    kh: I32
    kw: I32

    def window_axes(self, image: Ref) -> list[WindowAxis]:
        """The package's engines take the first two axes as rows and columns, even if there are three."""
        sizes = zip(image.sizes[:2], (self.kh, self.kw), strict=True)
        return [WindowAxis(cells, max(0, cells - taps + 1), taps, 1, 1, 0) for cells, taps in sizes]

    def column_values(self, image: Ref) -> int:
        return math.prod(dim.windows * dim.taps for dim in self.window_axes(image))


@opcode(808, "IM2COL")
class ImageToColumns(Patches):
    """``y[u * kw + v, i * columns + j] = x[i + u, j + v]``, where a row of ``x`` has ``columns`` windows.

    Of an ``x`` with three axes, the first two are taken as a matrix's, and only the start of ``y`` is written.
    """

    x: In
    y: Out

    def check(self) -> None:
        require_at_least("(kh, kw)", (self.kh, self.kw), 1, 2)
        require_rank("the image", self.x, 2, 3)
        require_span("values", self.x, 0, math.prod(self.x.sizes[:2]), self.x.count)
        require_span("values", self.y, 0, self.column_values(self.x), self.y.count)
        if self.x.rank == 2:
            require_count("the columns", self.y, self.column_values(self.x))

    def lower(self, emit: Lowering) -> None:
        if self.column_values(self.x):
            windows = _windows(read_part(emit, self.x, 0, *self.x.sizes[:2]), self.window_axes(self.x))
            write_start(emit, self.y, windows.permute(2, 3, 0, 1))

    def flops(self) -> int:
        return 0


@opcode(809, "COL2IM", gradient_of=ImageToColumns)
class ColumnsToImage(Patches, DartBackward):
    """Adds each value of ``dy`` to the cell of ``dx`` that ``IM2COL`` takes it from."""

    dy: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        if self.column_values(self.dx):
            down, across = dims = self.window_axes(self.dx)
            columns = read_part(emit, self.dy, 0, self.kh, self.kw, down.windows, across.windows)
            accumulate_part(emit, self.dx, 0, _sum_windows(emit, columns.permute(2, 3, 0, 1), dims))
