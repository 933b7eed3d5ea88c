"""Opcodes that scan, sort or scatter along an axis."""

import math

import numpy as np

from tapegraph.onnx.builder import Builder, Written, writes
from tapegraph.opcodes.dtypes import FLOAT64, FLOATS, INT64
from tapegraph.opcodes.native.scans import Cumsum, Prod
from tapegraph.opcodes.native.scattering import ScatterElements
from tapegraph.opcodes.native.sorting import Argsort


@writes(Cumsum)
def cumsum(builder: Builder, command: Cumsum) -> Written:
    return builder.read(command.x).apply("CumSum", builder.size(command.axis))


@writes(Prod)
def prod(builder: Builder, command: Prod) -> Written:
    return builder.read(command.x).reduce("ReduceProd", [command.axis])


@writes(Argsort)
def argsort(builder: Builder, command: Argsort) -> Written:
    keys = builder.read(command.x)
    if keys.dtype in FLOATS:  # ONNX leaves open where NaN goes, so it takes the place of infinity.
        keys = keys.apply("IsNaN").where(math.inf, keys.to(FLOAT64).apply("Min", float(np.finfo(FLOAT64).max)))
    values, indices = builder.fresh(keys.dtype), builder.fresh(INT64)
    builder.add(
        "TopK", [keys, builder.sizes([command.count])], [values, indices], axis=command.axis, largest=command.descending
    )
    return indices


@writes(ScatterElements)
def scatter(builder: Builder, command: ScatterElements) -> Written:
    x, index, source = map(builder.read, (command.x, command.index, command.source))
    return x.apply("ScatterElements", index, source, axis=command.axis, reduction="add" if command.adds else "none")
