"""The forward opcodes of flutter_ml that cut, join, reduce or slide a window over matrices."""

import math
from collections.abc import Sequence

import numpy as np

from tapegraph.onnx.builder import Builder, Term, Written, writes
from tapegraph.onnx.write_dart import starting
from tapegraph.onnx.write_resampling import maxima_of_rows
from tapegraph.opcodes.dart import reductions, slices, windows
from tapegraph.opcodes.dart.convolution import Conv2dMulti, Conv2dPlane
from tapegraph.opcodes.dart.matrices import Transpose
from tapegraph.opcodes.dtypes import INT64, Array
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.primitives.windows import WindowAxis


@writes(Transpose)
def transpose(builder: Builder, command: Transpose) -> Written:
    return builder.read(command.x).permute(1, 0).reshape(*command.y.shape)


@writes(slices.SliceRow, slices.LoadSample)
def take_piece(builder: Builder, command: slices.SliceRow) -> Written:
    start, flat = command.i * command.y.count, builder.read(command.x, command.x.count)
    return flat.slice(0, start, start + command.y.count).reshape(*command.y.shape)


def _added_at(builder: Builder, target: Ref, start: int, value: Term, count: int) -> Term:
    spread = value.reshape(count).pad([(start, target.count - start - count)])
    return builder.read(target) + spread.reshape(*target.shape)


@writes(slices.StoreSample)
def add_to_piece(builder: Builder, command: slices.StoreSample) -> Written:
    return _added_at(builder, command.dst, command.i * command.src.count, builder.read(command.src), command.src.count)


@writes(slices.SliceColumns)
def take_columns(builder: Builder, command: slices.SliceColumns) -> Written:
    return builder.read(command.x).slice(1, command.start, command.end).reshape(*command.y.shape)


@writes(slices.Stack)
def stack(builder: Builder, command: slices.Stack) -> Written:
    parts = [builder.read(part, part.count) for part in command.xs]
    return [builder.concat(parts, 0).reshape(*command.y.shape) if parts else None]


@writes(slices.Concatenate)
def concatenate(builder: Builder, command: slices.Concatenate) -> Written:
    parts = [builder.read(part, *command.as_rows(part)) for part in (command.a, command.b)]
    return builder.concat(parts, 1).reshape(*command.y.shape)


@writes(slices.Pad)
def pad(builder: Builder, command: slices.Pad) -> Written:
    axes = zip((command.top, command.left), command.x.sizes, command.y.sizes, strict=True)
    return builder.read(command.x).pad([(before, padded - size - before) for before, size, padded in axes])


@writes(reductions.SumAll)
def sum_all(builder: Builder, command: reductions.SumAll) -> Written:
    return starting(builder, command.y, builder.read(command.x).reduce("ReduceSum", range(command.x.rank)), 1)


@writes(reductions.SumColumns, reductions.MeanColumns)
def reduce_columns(builder: Builder, command: reductions.OverRows) -> Written:
    operator = "ReduceSum" if isinstance(command, reductions.SumColumns) else "ReduceMean"
    return builder.read(command.x).reduce(operator, [0]).reshape(*command.y.shape)


@writes(reductions.SumRows)
def sum_rows(builder: Builder, command: reductions.SumRows) -> Written:
    return _added_at(builder, command.y, 0, builder.read(command.x).reduce("ReduceSum", [1]), command.x.sizes[0])


def _without_nan(x: Term) -> Term:
    return x.apply("IsNaN").where(-math.inf, x)


@writes(reductions.Argmax)
def argmax(builder: Builder, command: reductions.Argmax) -> Written:
    x = builder.read(command.x)
    columns = _without_nan(x).apply("ArgMax", dtype=INT64, axis=1).to(x.dtype)
    return x.slice(1, 0, 1).apply("IsNaN").where(0, columns).reshape(*command.y.shape)


def _convolved(x: Term, sizes: Sequence[int], y: Ref, weight: Term, bias: Term | None, dims: list[WindowAxis]) -> Term:
    """The output's tensor decides how many windows there are, so the image is cut or padded to suit it."""
    pairs = [(dim.before, dim.after) for dim in dims]
    image = x.reshape(*(1, 1, *sizes)[-4:])
    # Padding comes before cutting, as a window may lie wholly outside the image.
    for choose in (max, min):
        image = image.pad([(0, 0), (0, 0), *([choose(width, 0) for width in pair] for pair in pairs)])
    return image.apply("Conv", weight, bias, strides=[dim.stride for dim in dims]).reshape(*y.shape)


@writes(Conv2dMulti)
def convolve_channels(builder: Builder, command: Conv2dMulti) -> Written:
    window = (command.kh, command.kw), (command.sh, command.sw), (1, 1), (command.pt, command.pl)
    dims = list(map(WindowAxis, command.x.sizes[-2:], command.y.sizes[1:], *window))
    weight, bias = builder.read(command.w, *command.weight_shape), builder.read(command.b, command.cout)
    return _convolved(builder.read(command.x), command.x.sizes, command.y, weight, bias, dims)


@writes(Conv2dPlane)
def convolve_plane(builder: Builder, command: Conv2dPlane) -> Written:
    dims = [
        WindowAxis(*sizes, 1, 1, 0) for sizes in zip(command.x.sizes, command.y.sizes, command.k.sizes, strict=True)
    ]
    weight = builder.read(command.k, 1, 1, *command.k.shape)
    return _convolved(builder.read(command.x), command.x.sizes, command.y, weight, None, dims)


def _window_cells(dims: Sequence[WindowAxis]) -> Array:
    """The flat position of each tap, as (windows, taps)."""
    cells = np.zeros((1, 1), INT64)
    for dim in dims:
        along = np.arange(dim.windows)[:, None] * dim.stride + np.arange(dim.taps)
        joined = cells[:, None, :, None] * dim.cells + along[:, None, :]
        cells = joined.reshape(len(cells) * dim.windows, cells.shape[1] * dim.taps)
    return cells


@writes(windows.MaxPool1d, windows.MaxPool2d)
def max_pool(builder: Builder, command: windows.MaxPool) -> Written:
    cells = _window_cells(command.window_axes(command.x, command.y))
    table = builder.constant(cells, INT64)
    taps = _without_nan(builder.read(command.x, command.x.count)).gather(0, table)
    best, places = maxima_of_rows(taps, 1, table, *cells.shape)
    places = (best > -math.inf).where(places.to(best.dtype), -1)
    return best.reshape(*command.y.shape), places.reshape(*command.idx.shape)


@writes(windows.AvgPool)
def average_pool(builder: Builder, command: windows.AvgPool) -> Written:
    taps = builder.read(command.x, command.x.count).gather(0, _window_cells(command.window_axes(command.x, command.y)))
    return (taps.reduce("ReduceSum", [1]) / command.size**2).reshape(*command.y.shape)


@writes(windows.ImageToColumns)
def image_to_columns(builder: Builder, command: windows.ImageToColumns) -> Written:
    cells = _window_cells(command.window_axes(command.x)).T
    return starting(builder, command.y, builder.read(command.x, command.x.count).gather(0, cells), cells.size)
