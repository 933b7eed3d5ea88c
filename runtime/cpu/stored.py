"""A plan's calls as tables of plain values, for the cache on disk. Routines, layouts and buffers go by number."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from tapegraph.opcodes.primitives.formula import Formula, Term
from tapegraph.opcodes.primitives.nodes import ReduceOp
from tapegraph.opcodes.primitives.view import Buffer
from tapegraph.runtime.cpu.arguments import Access, Lanes, Tile
from tapegraph.runtime.cpu.calls import Arguments, Call, Layout, Routine

# All that a routine's parameters may be made of, besides numbers, strings, tuples and dtypes.
_TYPES = {kind.__name__: kind for kind in (Routine, Formula, Term, Tile, Access, Lanes, ReduceOp)}


def write_calls(calls: Sequence[Call], number: Callable[[Buffer], int]) -> object:
    routines = defaultdict[Routine, int](count().__next__)
    # By the identity of a layout. The calls that share one are repetitions of each other.
    shared: dict[int, tuple[int, object]] = {}
    rows = []
    for call in calls:
        layout, buffers = call.arguments
        if id(layout) not in shared:
            numbered = [(index, routines[routine]) for index, routine in layout.routines]
            work = call.kernel, routines[call.routine], call.tasks, call.threads, call.element_wise, call.cycles
            shared[id(layout)] = len(shared), (work, layout.words, layout.links, layout.zeros, numbered, layout.places)
        used = [list(map(number, each)) for each in (buffers, call.reads, call.writes)]
        rows.append((shared[id(layout)][0], call.commands, *used))
    return list(map(_plain, routines)), [each for _, each in shared.values()], rows


def read_calls(tables: Any, buffers: Sequence[Buffer]) -> list[Call]:
    routines, buffer = list(map(_restored, tables[0])), buffers.__getitem__
    shared = []
    for (kernel, routine, *work), words, links, zeros, numbered, places in tables[1]:
        layout = Layout(words, links, zeros, tuple([(index, routines[each]) for index, each in numbered]), places)
        shared.append((partial(Call, kernel, routines[routine], *work), layout))
    calls = []
    for which, commands, used, reads, writes in tables[2]:
        call, layout = shared[which]
        arguments = Arguments(layout, tuple(map(buffer, used)))
        calls.append(call(commands, arguments, list(map(buffer, reads)), list(map(buffer, writes))))
    return calls


def _plain(value: Any) -> object:
    """A number or a string as it is, and anything else as its type's name and its parts."""
    if isinstance(value, np.dtype):
        return "dtype", value.name
    if type(value) is tuple:
        return "tuple", *map(_plain, value)
    if type(value).__name__ not in _TYPES:
        assert isinstance(value, int | float | str | None), f"a routine's parameter cannot be a {type(value)}"
        return value
    if is_dataclass(value):
        parts = [getattr(value, field.name) for field in fields(value) if field.init]
    else:
        parts = [value.value] if isinstance(value, Enum) else value
    return type(value).__name__, *map(_plain, parts)


def _restored(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    name, parts = value[0], tuple(map(_restored, value[1:]))
    return parts if name == "tuple" else np.dtype(parts[0]) if name == "dtype" else _TYPES[name](*parts)
