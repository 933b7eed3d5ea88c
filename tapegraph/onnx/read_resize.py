"""Resize, and the Upsample that came before it."""

import math
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np

from tapegraph.arguments import as_float
from tapegraph.importing.size_arithmetic import meant_ratio, scaled_in_float32
from tapegraph.importing.values import computed
from tapegraph.onnx.node import Node, Results, fixed, reads
from tapegraph.opcodes.dtypes import FLOAT64, INT64
from tapegraph.opcodes.errors import FormatError, ShapeError
from tapegraph.opcodes.native.lookups import IndexSelect
from tapegraph.opcodes.native.resizing import Coordinates, Resize, Sampling
from tapegraph.opcodes.operands import TensorType
from tapegraph.opcodes.sizes import Dim, Size, batch_terms, known_below, larger, names_in
from tapegraph.ops.choices import clamp, maximum, minimum, where
from tapegraph.ops.creation import arange, full
from tapegraph.ops.rounding import floor
from tapegraph.ops.spatial.filtering import cubic
from tapegraph.tensor import Tensor, emitted


class Change(NamedTuple):
    """What happens to one axis. A ``scale`` of 0 stands for the exact ratio of the two sizes."""

    axis: int
    results: Dim
    scale: float
    # True also if only some runs shrink it.
    shrinks: bool
    region: tuple[float, ...] = ()


@reads(
    "Resize",
    "Upsample",
    mode=("nearest", "linear", "cubic"),
    coordinate_transformation_mode=[each.name.lower() for each in Coordinates],
    nearest_mode=[each.name.lower() for each in Sampling if each != Sampling.LINEAR],
    keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"),
)
def resize(node: Node) -> Results:
    x, coordinates = node.tensor(), Coordinates[(node["coordinate_transformation_mode"] or "asymmetric").upper()]
    changes = _changes(node, x)
    if coordinates == Coordinates.TF_CROP_AND_RESIZE:
        roi = [as_float(edge, "an edge of the roi") for edge in node.required("roi")]
        edges = zip(changes, roi[: len(changes)], roi[len(changes) :], strict=True)
        changes = [change._replace(region=(start, end)) for change, start, end in edges]
    changes = [
        each for each in changes if each.results != x.shape[each.axis] or each.scale or each.region not in ((), (0, 1))
    ]
    by_sampling: dict[Sampling, list[Change]] = {}
    for change in changes:
        if node["mode"] == "cubic" or (node["mode"] == "linear" and node["antialias"] and change.shrinks):
            x = _filtered(node, x, change, coordinates)
        else:
            by_sampling.setdefault(_sampling(node, change.shrinks), []).append(change)
    for sampling, group in by_sampling.items():
        shape = list(x.shape)
        for change in group:
            shape[change.axis] = change.results
        operands = _operands(group, sampling, coordinates) | {"outside": node["extrapolation_value"] or 0.0}
        x = emitted(Resize, x=x, y=TensorType(tuple(shape), x.dtype), **operands)
    return x


def _sampling(node: Node, shrinks: bool) -> Sampling:
    if node["mode"] != "nearest":
        return Sampling.LINEAR
    # Before opset 11 the standard leaves the rounding open. This is what its tests and ONNX Runtime do.
    return Sampling[(node["nearest_mode"] or ("ceil" if shrinks else "floor")).upper()]


def _operands(changes: list[Change], sampling: Sampling, coordinates: Coordinates) -> dict[str, object]:
    by_sizes = coordinates in (Coordinates.ALIGN_CORNERS, Coordinates.TF_CROP_AND_RESIZE)
    return {
        "axes": tuple(change.axis for change in changes),
        "scales": tuple(0.0 if by_sizes else change.scale for change in changes),
        "region": tuple(edge for change in changes for edge in change.region),
        "sampling": sampling,
        "coordinates": coordinates,
    }


def _changes(node: Node, x: Tensor) -> list[Change]:
    axes, scales, sizes = node.axes(x.ndim) or range(x.ndim), node.setting("scales"), node.setting("sizes")
    if bool(scales) == bool(sizes):
        raise FormatError("it needs either scales or sizes")
    if scales:
        return [_scaled(axis, x.shape[axis], scale) for axis, scale in zip(axes, scales, strict=True)]
    pairs = list(zip(axes, sizes or (), strict=True))
    if node["keep_aspect_ratio_policy"] in (None, "stretch"):
        sized = [(axis, x.shape[axis] if size == node.as_exported(x.shape[axis]) else size) for axis, size in pairs]
        return [_sized(axis, x.shape[axis], results) for axis, results in sized]
    choose = min if node["keep_aspect_ratio_policy"] == "not_larger" else max
    why = "keep_aspect_ratio_policy compares the axes"
    ratio = choose(Fraction(fixed(size, why), fixed(x.shape[axis], why)) for axis, size in pairs)
    lengths = [(axis, ratio * int(x.shape[axis])) for axis in axes]
    return [
        _sized(axis, x.shape[axis], math.floor(length + 0.5), float(ratio) * (length.denominator > 1))
        for axis, length in lengths
    ]


def _sized(axis: int, size: Dim, results: Dim, scale: float = 0) -> Change:
    return Change(axis, results, scale, not known_below(size - 1, results))


def _scaled(axis: int, size: Dim, scale: float) -> Change:
    if not 0 < as_float(scale, "a scale") < math.inf:
        raise ShapeError(f"a scale must be positive, not {scale}")
    ratio = meant_ratio(scale)  # The difference could choose another cell.
    if not isinstance(size, Size):
        results: Dim = math.floor(np.float32(size) * np.float32(scale))
    else:
        results = size * ratio.numerator // ratio.denominator
        if scaled_in_float32(size, scale) is None and not batch_terms(size):
            fixed(size, f"with the scale {scale:.8g}, rounding in float32 decides the result's size")
    return Change(
        axis, results, 0 if size * ratio.numerator == results * ratio.denominator else float(ratio), scale < 1
    )


def _filtered(node: Node, x: Tensor, change: Change, coordinates: Coordinates) -> Tensor:
    """Cubic and antialiased resizing, from tables of the cells that each result reads and of their weights."""
    if change.region:
        raise FormatError("tf_crop_and_resize is supported only for nearest and plain linear resizing")
    command = Resize(x=x._ref, y=x._ref, **_operands([change], Sampling.LINEAR, coordinates))  # type: ignore[arg-type]
    if names_in(x.shape[change.axis], change.results):
        cells, weights = _tables(node, command, change)
    else:
        tables = zip(("cells", "weights"), computed(lambda _: _tables(node, command, change)), strict=True)
        cells, weights = (
            node.constants.tensor(replace(table, name=f"{node.step.outputs[0]}.{name}{change.axis}"))
            for name, table in tables
            if table
        )
    return (emitted(IndexSelect, x=x, index=cells, axis=change.axis) * weights).sum(change.axis + 1)


def _tables(node: Node, command: Resize, change: Change) -> tuple[Tensor, Tensor]:
    x, real = command.x, partial(full, (), dtype=FLOAT64)
    size, results, (scale,) = x.shape[change.axis], change.results, command.scales
    rise, run = (1.0, scale) if scale else (real(size), real(results))
    lead, rise, run, shift = command.line(0, size, results, rise, run, real)
    positions = (arange(results, dtype=FLOAT64).unsqueeze(1) + lead) * rise / run + shift
    reach: Dim = 2 if node["mode"] == "cubic" else 1
    squeeze: Tensor | float = 1.0
    if node["antialias"] and change.scale:
        squeeze = min(1.0, change.scale)
        reach = math.ceil(int(reach) / squeeze)
    elif node["antialias"]:
        squeeze, reach = minimum(real(results) / size, 1), larger(reach, -(-reach * size // results))
    cells = floor(positions).to(INT64) + (arange(2 * reach) + (1 - reach))
    distances = abs(cells - positions) * squeeze
    weights = cubic(distances, node["cubic_coeff_a"]) if node["mode"] == "cubic" else maximum(1 - distances, 0)
    if node["exclude_outside"]:
        weights = where((cells < 0) | (cells >= size), 0, weights)
    weights = (weights / weights.sum(1, keepdim=True)).reshape(*cells.shape, *[1] * (x.rank - 1 - change.axis))
    return clamp(cells, 0, size - 1), weights.to(x.dtype)
