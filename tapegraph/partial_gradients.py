"""Joins the backward commands of slices and lookups, of which each would make a pass over the whole gradient."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeAlias

from tapegraph.opcodes.dart.memory import Copy
from tapegraph.opcodes.instruction import Instruction
from tapegraph.opcodes.native.joining import Cat
from tapegraph.opcodes.native.lookups import GatherElementsBackward, IndexSelectBackward
from tapegraph.opcodes.native.many_slices import SlicesBackward
from tapegraph.opcodes.native.memory import SliceBackward
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.sizes import Dim, element_count, terms
from tapegraph.recorder import Recorder

PartialGradient: TypeAlias = SliceBackward | IndexSelectBackward | GatherElementsBackward


@dataclass
class _Group:
    scope: str
    commands: list[PartialGradient] = field(default_factory=list)
    # The size of their ``dy`` operands together, as a fraction of the gradient that they add to.
    share: float = 0


class PartialGradients:
    """Holds such commands back until their gradient is needed.

    They go out early once their parts are as large as the whole. A pass then costs no more than the parts do,
    and the parts that wait never take more memory than that.
    """

    def __init__(self, recorder: Recorder, append: Callable[[Instruction, str], None]) -> None:
        self._recorder, self._append = recorder, append
        self._groups: dict[str, dict[Hashable, _Group]] = {}

    def add(self, command: PartialGradient, scope: str) -> None:
        key = None
        if not isinstance(command, SliceBackward):
            key = command.name, command.index.type, *command.settings().values()
        groups = self._groups.setdefault(command.dx.id, {})
        group = groups.setdefault(key, _Group(scope))
        group.commands.append(command)
        group.share += _fraction(element_count(command.dy.shape), element_count(command.dx.shape))
        # A little above 1, or rounding could cut the last slice off from those that tile a tensor with it.
        if group.share > 1.001:
            self._emit(groups.pop(key))

    def flush(self, gradient_id: str | None = None) -> None:
        """Emit what is to be added to this gradient, or by default to any."""
        for each in list(self._groups) if gradient_id is None else [gradient_id]:
            for group in self._groups.pop(each, {}).values():
                self._emit(group)

    def _emit(self, group: _Group) -> None:
        def emitted(command: Cat | Copy) -> Ref:
            command = self._recorder.complete(command)
            self._append(command, group.scope)
            return command.y

        def joined(parts: list[Ref], axis: int, new_axis: bool) -> Ref:
            if new_axis:
                shape = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
                parts = [emitted(Copy(x=part, y=self._recorder.temporary(shape, part.dtype))) for part in parts]
            return emitted(Cat(parts=tuple(parts), axis=axis))

        first, *others = commands = group.commands
        merged: Instruction = first
        if others and isinstance(first, SliceBackward):
            merged = SlicesBackward.of([each for each in commands if isinstance(each, SliceBackward)])
        elif others and not isinstance(first, SliceBackward):
            indices = [each.index for each in commands if not isinstance(each, SliceBackward)]
            scalar, index_axis = not first.index.rank, first.axis if isinstance(first, GatherElementsBackward) else 0
            dy = joined([each.dy for each in commands], first.axis, scalar)
            merged = first.replace(dy=dy, index=joined(indices, index_axis, scalar))
        self._append(self._recorder.complete(merged), group.scope)


def _fraction(part: Dim, whole: Dim) -> float:
    """For large free sizes. It is 0 where the two grow differently with those, so that the command waits."""
    (growth, factor), (whole_growth, whole_factor) = (next(iter(terms(size).items())) for size in (part, whole))
    return factor / whole_factor if growth == whole_growth and whole_factor else 0
