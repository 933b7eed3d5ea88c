"""Finds the value of each named size from the shapes that a program is given."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tapegraph.opcodes.sizes.expressions import BATCH_NAME, Dim, Size, linear_in, substitute


class Source(NamedTuple):
    """The axis that gives a name its value. Its size is ``scale * name + offset``."""

    input: str
    axis: int
    scale: Dim
    offset: Dim


def sources_of(declared: Mapping[str, Sequence[Dim]]) -> dict[str, Source]:
    """For each name that the inputs' shapes determine. A source holds only names that come before it."""
    pending = deque(
        (size, tensor_id, axis)
        for tensor_id, shape in declared.items()
        for axis, size in enumerate(shape)
        if isinstance(size, Size)
    )
    sources: dict[str, Source] = {}
    waiting = defaultdict(list)
    while pending:
        size, tensor_id, axis = entry = pending.popleft()
        unknown = [name for name in size.names if name not in sources]
        if len(unknown) > 1:
            for name in unknown:
                waiting[name].append(entry)
        elif unknown and (parts := linear_in(size, unknown[0])):
            sources[unknown[0]] = Source(tensor_id, axis, *parts)
            pending.extend(dict.fromkeys(waiting.pop(unknown[0], ())))
    return sources


def solve(sources: Mapping[str, Source], given: Mapping[str, Sequence[Dim]]) -> dict[str, Dim]:
    """The value of each name, and a batch of 1 if no input has one. The caller checks that all axes then fit."""
    values: dict[str, Dim] = {BATCH_NAME: 1}
    for name, source in sources.items():
        scale, offset = substitute(source.scale, values), substitute(source.offset, values)
        values[name] = (given[source.input][source.axis] - offset) // scale if scale != 0 else 1
    return values
