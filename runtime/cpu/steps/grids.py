"""A formula over rows and columns, alone or as an epilogue, and what it costs."""

from collections.abc import Sequence
from functools import lru_cache

from tapegraph.opcodes.dtypes import BOOL, DType, scalar_bytes
from tapegraph.opcodes.primitives.formula import CACHED_FORMULAS, Formula, Map
from tapegraph.opcodes.primitives.view import Axis, View, coalesce
from tapegraph.runtime.cpu.arguments import HEAVY_TERMS, MAX_OPERANDS, SQUARE, Access, Grid
from tapegraph.runtime.cpu.calls import Routine
from tapegraph.runtime.cpu.machine import narrowed
from tapegraph.runtime.cpu.steps.axes import access_along, axes_table, byte_strides, cycles_per_element, extent, origins
from tapegraph.runtime.cpu.steps.schedule import Schedule

SWEEP = Routine("loops.grids.sweep")
# With fewer rows than this, a body of another width is not worth compiling.
MANY_ROWS = 1024
# A formula of such a weight waits for its own results, unless it works on two registers at a time.
LONG_CHAIN = range(20, 100)
# The most operands that a body transposes, as each takes room on the stack.
MAX_STAGED = 16
# Extra cycles for each element of an operand that is not contiguous along the lanes.
_ACCESS_CYCLES = {Access.ACROSS: 0.4, Access.STRIDED: 2}
# An epilogue as a step of its own: its cycles for each element, and the fewest elements that repay the step.
OWN_PASS_CYCLES, OWN_PASS_ELEMENTS = 1.8, 4096


def weight_of(source: Map) -> int:
    return _weight(source.formula)


@lru_cache(CACHED_FORMULAS)
def _weight(formula: Formula) -> int:
    return sum(HEAVY_TERMS.get(term.operation, 1) for term in formula.terms if term.arguments)


def as_word(value: float, dtype: DType) -> int:
    """A word filled with copies of the value."""
    return int.from_bytes(scalar_bytes(value, dtype) * (8 // dtype.itemsize), "little", signed=True)


def constant_words(source: Map) -> tuple[int, ...]:
    dtypes = {term.slot: term.dtype for term in source.formula.terms if term.operation == "constant"}
    return tuple(as_word(value, dtypes[slot]) for slot, value in enumerate(source.constants))


def grid_of(
    body: Routine, views: Sequence[View], rows: Sequence[Axis], column: Axis, constants: Sequence[int], spacing: int = 1
) -> Grid:
    assert len(views) <= MAX_OPERANDS
    innermost = (coalesce(rows) or [Axis.unit(len(views))])[-1]
    layout = *(spacing * stride for stride in byte_strides(innermost, views)), *byte_strides(column, views), *constants
    return Grid(SWEEP, body, len(views), origins(views), axes_table(rows, views), layout)


def formula_grid(schedule: Schedule, source: Map, rows: Sequence[Axis], column: Axis, spacing: int = 1) -> Grid:
    """The grid that applies a map. With a ``spacing``, the rows that its body is given lie that many apart."""
    lanes = schedule.machine.formula_lanes
    if weight_of(source) in LONG_CHAIN and schedule.machine.registers > 16 and column.size % (2 * lanes) == 0:
        lanes *= 2
    elif extent(rows) >= MANY_ROWS:
        lanes = narrowed(lanes, column.size)
    body = Routine("vector.formulas.store", (source.formula, _access(source, rows, column, spacing), lanes))
    return grid_of(body, source.views, rows, column, constant_words(source), spacing)


def _access(source: Map, rows: Sequence[Axis], column: Axis, spacing: int = 1) -> tuple[Access, ...]:
    access, innermost = list(access_along(column)), coalesce(rows)[-1:]
    if innermost and min(innermost[0].size, column.size) >= SQUARE:
        for slot in _stageable(source)[:MAX_STAGED]:
            if access[slot] is Access.STRIDED and innermost[0].strides[slot] * spacing == 1:
                access[slot] = Access.ACROSS
    return tuple(access)


def _cycles_in_order(schedule: Schedule, source: Map, axes: Sequence[Axis]) -> float:
    """The cycles for one element, if the last axis is the columns."""
    access, views = _access(source, axes[:-1], axes[-1]), source.views
    plain = Axis(axes[-1].size, (1,) * len(views))
    moving = sum(_ACCESS_CYCLES.get(each, 0) for each, view in zip(access, views, strict=True) if view.in_memory)
    return cycles_per_element(plain, views, schedule.machine.formula_lanes, weight_of(source)) + moving


def needs_own_pass(schedule: Schedule, epilogue: Map, axes: Sequence[Axis]) -> bool:
    """Whether a kernel with these rows and columns had better store its results, for a map to go through them."""
    return extent(axes) > OWN_PASS_ELEMENTS and _is_slow(epilogue, _cycles_in_order(schedule, epilogue, axes))


def epilogue_cycles(schedule: Schedule, epilogue: Map, axes: Sequence[Axis]) -> float:
    fused = _cycles_in_order(schedule, epilogue, axes)
    return OWN_PASS_CYCLES if extent(axes) > OWN_PASS_ELEMENTS and _is_slow(epilogue, fused) else fused


def _is_slow(epilogue: Map, cycles: float) -> bool:
    return cycles > OWN_PASS_CYCLES + weight_of(epilogue) / 8


def _stageable(source: Map) -> list[int]:
    gathered = {term.slot for term in source.formula.terms if term.operation == "gather"}
    views = enumerate(source.views)
    return [slot for slot, view in views if view.in_memory and view.dtype != BOOL and slot not in gathered]
