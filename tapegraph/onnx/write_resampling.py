"""Resizing and adaptive pooling. Where no node means just the same, tables say which cells a result reads."""

from typing import Any

from tapegraph.onnx.builder import Builder, Term, Written, writes
from tapegraph.onnx.write_windows import flat_positions, laid_out, max_pool, read_image
from tapegraph.opcodes.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from tapegraph.opcodes.native.adaptive_pooling import AdaptiveAvgPool2d, AdaptiveMaxPool2d
from tapegraph.opcodes.native.resizing import Coordinates, Interpolate, Resize, Sampling, drops_factor
from tapegraph.opcodes.native.volumes import AdaptiveAvgPool3d, AdaptiveMaxPool3d
from tapegraph.opcodes.sizes import Dim, element_count, exact_quotient


def _blended(x: Term, rank: int, axis: int, cells: Term, weights: Term) -> Term:
    """The two tables are (results, taps)."""
    factors = _along(weights.to(x.dtype), 2, rank - 1 - axis)
    # A tap that is not used must not turn an infinite neighbour into NaN.
    terms = factors.apply("Equal", 0).where(0, x.gather(axis, cells) * factors)
    return terms.reduce("ReduceSum", [axis + 1], keepdim=False)


def _along(table: Term, rank: int, later_axes: int) -> Term:
    """So that it broadcasts against a tensor with that many axes after its own."""
    return table.apply("Unsqueeze", table.builder.sizes(range(rank, rank + later_axes))) if later_axes else table


def _resize_attributes(command: Resize) -> dict[str, Any] | None:
    """Those of a node that runtimes agree on, if there is one."""
    pairs = [(command.x.shape[axis], command.y.shape[axis]) for axis in command.axes]
    factors = [exact_quotient(results, size) for size, results in pairs]
    if command.crops or any(scale not in (0, factor) for scale, factor in zip(command.scales, factors, strict=True)):
        return None
    if command.sampling == Sampling.LINEAR:
        spatial = command.x.rank in (3, 4, 5) and set(command.axes) <= {2, 3, 4}
        if not spatial or command.coordinates == Coordinates.TF_HALF_PIXEL_FOR_NN:
            return None
        return {"mode": "linear", "coordinate_transformation_mode": Coordinates(command.coordinates).name.lower()}
    repeats = command.sampling == Sampling.FLOOR and command.coordinates == Coordinates.ASYMMETRIC
    # With any other factor, rounding in float32 can choose another cell.
    if repeats and all(isinstance(factor, int) and factor.bit_count() == 1 for factor in factors):
        return {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return None


def _positions(builder: Builder, command: Resize, number: int) -> Term:
    """The place in the source that each result reads, in float64."""
    size, results = (each.shape[command.axes[number]] for each in (command.x, command.y))

    def real(value: Dim) -> Term:
        return builder.size(value).to(FLOAT64)

    rise, run = real(size), real(results)
    if scale := command.scales[number]:
        dropped = builder.constant(False, BOOL)
        for multiple in (1, 2) if isinstance(command, Interpolate) else ():
            if drops_factor(command.sampling, command.coordinates, 1, multiple):
                dropped = dropped | run.apply("Equal", rise * multiple)
        rise, run = dropped.where(rise, 1), dropped.where(run, scale)
    lead, rise, run, shift = command.line(number, size, results, rise, run, real)
    places = builder.counting(results).to(FLOAT64).apply("Add", lead)
    if command.float32_steps:
        places = (places.to(FLOAT32) * (rise / run).to(FLOAT32)).to(FLOAT64)
    else:
        places = places * rise / run
    return builder.node("Add", places, shift)


def _sampled(x: Term, command: Resize, axis: int, positions: Term) -> Term:
    builder, last = x.builder, x.builder.size(command.x.shape[axis] - 1)
    inside = positions.apply("Max", 0).apply("Min", last.to(FLOAT64))
    below = inside.to(INT64)
    fractions = inside - below.to(FLOAT64)
    if command.sampling == Sampling.FLOOR:
        return x.gather(axis, below)
    if command.sampling != Sampling.LINEAR:
        half = 0 if command.sampling == Sampling.CEIL else 0.5
        rounds_up = fractions >= half if command.sampling == Sampling.ROUND_PREFER_CEIL else fractions > half
        return x.gather(axis, below + rounds_up.to(INT64))
    cells, share = (_along(below, 1, 1) + builder.counting(2)).apply("Min", last), _along(fractions, 1, 1)
    return _blended(x, command.x.rank, axis, cells, builder.concat([1 - share, share], 1))


@writes(Resize, Interpolate)
def resize(builder: Builder, command: Resize) -> Written:
    x = builder.read(command.x)
    if attributes := _resize_attributes(command):
        return x.apply("Resize", None, None, builder.sizes(command.y.shape), **attributes)
    positions = {axis: _positions(builder, command, number) for number, axis in enumerate(command.axes)}
    for axis, places in positions.items():
        x = _sampled(x, command, axis, places)
    for axis, places in positions.items() if command.crops else ():
        outside = (places < 0) | (places > builder.size(command.x.shape[axis] - 1).to(FLOAT64))
        x = _along(outside, 1, command.x.rank - 1 - axis).where(command.outside, x)
    return x


def _bins(builder: Builder, size: Dim, bins: Dim) -> tuple[Term, Term, Dim]:
    """Each bin's cells, of which a short bin repeats its last, their shares in its mean, and the most that one has."""
    taps = (size + 2 * bins - 2) // bins
    total, count = builder.size(size), builder.size(bins)
    scaled = builder.counting(bins, 1) * total
    first, end = scaled / count, (scaled + builder.size(size + bins - 1)) / count
    cells = first + builder.counting(taps)
    return cells.apply("Min", end - 1), (cells < end).to(FLOAT64) / (end - first).to(FLOAT64), taps


def _even_window(command: AdaptiveAvgPool2d | AdaptiveMaxPool2d) -> dict[str, Any] | None:
    sizes, bins = (command.image_shape(each)[2:] for each in (command.x, command.y))
    kernel = list(map(exact_quotient, sizes, bins))
    return {"kernel_shape": kernel, "strides": kernel} if all(isinstance(taps, int) for taps in kernel) else None


@writes(AdaptiveAvgPool2d, AdaptiveAvgPool3d)
def adaptive_average_pool(builder: Builder, command: AdaptiveAvgPool2d) -> Written:
    x = read_image(builder, command, command.x)
    sizes, bins = (command.image_shape(each)[2:] for each in (command.x, command.y))
    if all(count == 1 for count in bins):
        return laid_out(command, x.apply("GlobalAveragePool"))
    if window := _even_window(command):
        return laid_out(command, x.apply("AveragePool", **window))
    for axis, pair in enumerate(zip(sizes, bins, strict=True), 2):
        x = _blended(x, command.x.rank, axis, *_bins(builder, *pair)[:2])
    return laid_out(command, x)


def maxima_of_rows(windows: Term, axis: int, cells: Term, count: Dim, taps: Dim) -> tuple[Term, Term]:
    """The maxima along the last axis, ``axis``, and the cells that they come from. ``cells`` is (count, taps)."""
    starts = windows.builder.counting(count) * windows.builder.size(taps)
    winners = windows.apply("ArgMax", dtype=INT64, axis=axis, keepdims=0) + starts
    return windows.reduce("ReduceMax", [axis], keepdim=False), cells.reshape(count * taps).gather(0, winners)


@writes(AdaptiveMaxPool2d, AdaptiveMaxPool3d)
def adaptive_max_pool(builder: Builder, command: AdaptiveMaxPool2d) -> Written:
    x, (batch, channels, *sizes) = read_image(builder, command, command.x), command.image_shape(command.x)
    shape = command.image_shape(command.y)
    if window := _even_window(command):
        y, indices = max_pool(x, sizes, **window)
    else:
        tables, taps = [], []
        for axis, (size, bins) in enumerate(zip(sizes, shape[2:], strict=True)):
            table, _, longest = _bins(builder, size, bins)
            # The axes are (bins..., taps...).
            tables.append(table.reshape(bins, *[1] * (command.dims - 1), longest, *[1] * (command.dims - 1 - axis)))
            taps.append(longest)
        counts = element_count(shape[2:]), element_count(taps)
        cells = flat_positions(tables, sizes).reshape(*counts)
        windows = x.reshape(batch, channels, element_count(sizes)).gather(2, cells)
        y, indices = (each.reshape(*shape) for each in maxima_of_rows(windows, 3, cells, *counts))
    return laid_out(command, y), laid_out(command, indices.to(INT32))
