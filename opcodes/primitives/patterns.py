"""Planning does each piece of work once for each pattern, however many layers or time steps repeat it.

A value's *pattern* is all of it but the identity of its buffers: formulas, constants, shapes, strides, the buffers'
types and sizes, and which views share one. Lowering, the passes and the choice of kernels see nothing else. So their
result for one value serves every other of its pattern, once the buffers have been renamed.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, Generic, TypeAlias, TypeVar

from tapegraph.opcodes.primitives.formula import Formula, Map
from tapegraph.opcodes.primitives.view import Buffer, View

T = TypeVar("T")
Pattern: TypeAlias = Hashable

# A memo that is this full starts again, so that a program without repetition does not pay in memory.
MAX_ENTRIES = 1 << 14


class Renaming(dict[Buffer, Buffer]):
    """From the buffers of an earlier result to those of its repetition. One that the work made is made again."""

    def __missing__(self, buffer: Buffer) -> Buffer:
        made = self[buffer] = buffer.another(self)
        return made


def renamed(value: Any, renaming: Renaming) -> Any:
    """The same value on other buffers. It may be made of views, maps, tuples, lists and dataclasses."""
    kind: type = type(value)
    if kind is View:
        return View(renaming[value.buffer], value.offset, value.shape, value.strides)
    if kind is Map:
        inputs = tuple([renamed(view, renaming) for view in value.inputs])
        outputs = tuple([renamed(view, renaming) for view in value.outputs])
        return Map(value.shape, value.formula, inputs, value.constants, outputs)
    if isinstance(value, tuple | list):
        return getattr(kind, "_make", kind)([renamed(item, renaming) for item in value])
    if isinstance(value, Buffer):
        return renaming[value]
    if names := _field_names(kind):
        return kind(*[renamed(getattr(value, name), renaming) for name in names])
    return value


def pattern_of(*values: object) -> tuple[Pattern, tuple[Buffer, ...]]:
    """Also gives their distinct buffers, in an order that depends only on the pattern."""
    slots: dict[Buffer, int] = {}
    described = _described(values, slots)
    described += [buffer.kind for buffer in slots]
    # Unlike a tuple, a frozenset computes its hash only once.
    return frozenset([tuple(described)]), tuple(slots)


def _described(values: Iterable[Any], slots: dict[Buffer, int]) -> list[Hashable]:
    """Floats are given as text, because 0.0 equals -0.0."""
    described: list[Hashable] = []
    for value in values:
        kind: type = type(value)
        if kind is View:
            described.append((slots.setdefault(value.buffer, len(slots)), value.offset, value.shape, value.strides))
        elif value is None or kind is int:
            described.append(value)
        elif kind is Map:
            described.append((value.shape, value.formula, repr(value.constants), *_described(value.views, slots)))
        elif isinstance(value, tuple | list):
            described.append((kind, *_described(value, slots)))
        elif isinstance(value, Buffer):
            described.append((Buffer, slots.setdefault(value, len(slots))))
        elif names := _field_names(kind):
            described.append((kind, *_described([getattr(value, name) for name in names], slots)))
        else:
            described.append(repr(value) if isinstance(value, float) else value)
    return described


@cache
def _field_names(kind: type) -> Sequence[str]:
    """Those of a dataclass that may hold buffers."""
    return [field.name for field in fields(kind)] if is_dataclass(kind) and kind is not Formula else ()


class Memo(dict[Hashable, tuple[Sequence[Buffer], T]], Generic[T]):
    """Results by pattern, each with the buffers that it was first made for. It lives as long as one stage of a plan."""

    def keep(self, key: Hashable, buffers: Sequence[Buffer], result: T) -> None:
        if len(self) >= MAX_ENTRIES:
            self.clear()
        self[key] = buffers, result

    def recall(self, key: Hashable, buffers: Sequence[Buffer], work: Callable[[], T]) -> tuple[T, Renaming]:
        """What ``work`` gave for this key, and how to rename it. The key must hold all else that it depends on."""
        if (known := self.get(key)) is None:
            known = buffers, work()
            self.keep(key, *known)
        return known[1], Renaming(zip(known[0], buffers, strict=True))
