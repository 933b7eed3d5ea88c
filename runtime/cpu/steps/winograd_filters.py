"""Winograd's transform of the weights, as a packed copy and one map."""

import math
from collections.abc import Sequence
from functools import cache, reduce
from itertools import product
from operator import add

from tapegraph.opcodes.dtypes import FLOAT32
from tapegraph.opcodes.primitives.expr import Expr, Literal
from tapegraph.opcodes.primitives.formula import Formula, Map, flatten
from tapegraph.opcodes.primitives.view import View, allocate, whole
from tapegraph.runtime.cpu.steps.maps import add_map
from tapegraph.runtime.cpu.steps.panels import pack_panels, panel_slices
from tapegraph.runtime.cpu.steps.schedule import Schedule
from tapegraph.runtime.cpu.winograd_matrices import matrices


def transform_filters(schedule: Schedule, step: int, weight: View, backward: bool, width: int) -> View:
    """Gives (panel, plane, channel, filter in the panel). ``backward`` flips taps, and swaps channels and filters.

    The weight is a volume's. Its taps along the depth become more channels.
    """
    source = weight.flip([2]).permute(2, 0, 3, 4, 1) if backward else weight.permute(2, 1, 3, 4, 0)
    packed, channels, filters = pack_panels(schedule, source, 0, width), math.prod(source.shape[:2]), source.shape[-1]
    taps = whole(packed.buffer, (packed.shape[0], channels, 3, 3, width))
    if backward:
        taps = taps.flip((2, 3))
    formula, read_taps = _formula(step)
    # A spare row keeps the planes in different cache sets.
    planes = allocate((taps.shape[0], len(formula.results), channels + 1, width), FLOAT32).slice(2, 0, channels)
    for first, count, used in panel_slices(filters, width):
        some_taps, some_planes = (view.slice(0, first, count).slice(-1, 0, used) for view in (taps, planes))
        inputs = tuple(some_taps.select(3, column).select(2, row) for row, column in read_taps)
        outputs = tuple(some_planes.select(1, plane) for plane in range(len(formula.results)))
        add_map(schedule, Map(outputs[0].shape, formula, inputs, (), outputs), "pack")
    return planes


@cache
def _formula(step: int) -> tuple[Formula, list[tuple[int, int]]]:
    """The transform as a formula, and the row and column of the tap that each of its inputs is."""
    matrix, taps = matrices(step).filter, allocate((3, 3), FLOAT32)

    def mixed(weights: Sequence[float], values: Sequence[Expr]) -> Expr:
        terms = zip(weights, values, strict=True)
        return reduce(add, (Literal(weight, FLOAT32) * value for weight, value in terms if weight))

    columns = [[taps.select(1, column).select(0, row) for row in range(3)] for column in range(3)]
    half = [[mixed(row, column) for column in columns] for row in matrix]
    flat = flatten([mixed(row, line) for line, row in product(half, matrix)], ())
    return flat.formula, [divmod(view.offset, 3) for view in flat.inputs]
