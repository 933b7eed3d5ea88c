"""Packs a product's right operand, so that what a tile reads lies together."""

from tapegraph.opcodes.primitives.formula import storing
from tapegraph.opcodes.primitives.view import PersistentBuffer, View, allocate
from tapegraph.opcodes.sizes import ceil_div
from tapegraph.runtime.cpu.steps.maps import add_map
from tapegraph.runtime.cpu.steps.schedule import Schedule
from tapegraph.runtime.selection import Copy


def panel_slices(columns: int, width: int) -> list[tuple[int, int, int]]:
    """The whole panels and the last one, as (first panel, panels, columns in each)."""
    panels, spare = divmod(columns, width)
    return [(first, count, used) for first, count, used in ((0, panels, width), (panels, 1, spare)) if count * used]


def pack_panels(schedule: Schedule, source: View, batch_rank: int, width: int) -> View:
    """Copy (batch..., depth..., columns) to (batch..., panels, depth..., width). Spare columns are not written."""
    *sizes, columns = source.shape
    packed = allocate((*sizes[:batch_rank], ceil_div(columns, width), *sizes[batch_rank:], width), source.dtype)
    columns_last = packed.permute(*range(batch_rank), *range(batch_rank + 1, packed.rank - 1), batch_rank, -1)
    for first, count, used in panel_slices(columns, width):
        part = source.slice(-1, first * width, count * used).split(source.rank - 1, count)
        target = columns_last.slice(-2, first, count).slice(-1, 0, used)
        add_map(schedule, storing(target, part), "pack")
    schedule.copies[packed.buffer] = Copy(source, (batch_rank, width), isinstance(source.buffer, PersistentBuffer))
    return packed
