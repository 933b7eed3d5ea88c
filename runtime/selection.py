"""Has a back end select the steps for each pattern of node once, and repeats them for the other nodes."""

from collections.abc import Callable, Hashable, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

from tapegraph.opcodes.primitives.nodes import Node
from tapegraph.opcodes.primitives.patterns import Memo, Renaming, renamed
from tapegraph.opcodes.primitives.view import Buffer, View


class Repeatable(Protocol):
    @property
    def writes(self) -> Sequence[Buffer]: ...

    def repeated(self, renaming: Renaming, commands: tuple[int, ...]) -> Self:
        """The same step on other buffers, for other commands."""


AnyStep = TypeVar("AnyStep", bound=Repeatable)


class Copy(NamedTuple):
    """An operand in another layout. Nodes that need the same one share it."""

    source: View
    layout: Hashable
    # If not, only nodes of the same commands share it, so that it does not stay alive for long.
    lasts: bool


@dataclass
class Selection(Generic[AnyStep]):
    """The steps of one node, chosen as if it were the only one."""

    steps: list[AnyStep] = field(default_factory=list)
    # By the buffer that holds each. The steps that write it write nothing else.
    copies: dict[Buffer, Copy] = field(default_factory=dict)


def select_by_pattern(
    nodes: Sequence[Node],
    select: Callable[[Node], Selection[AnyStep]],
    share_copies: bool,
    constant: Set[Buffer] = frozenset(),
) -> list[AnyStep]:
    """``select`` may depend on a node's pattern, and on which of its buffers are among the constant ones."""
    memo, steps = Memo[Selection[AnyStep]](), []
    made: dict[Hashable, Buffer] = {}
    for node in nodes:
        key = node.pattern, *map(constant.__contains__, node.buffers)
        selection, renaming = memo.recall(key, node.buffers, partial(select, node))
        present = set()
        for buffer, (source, layout, lasts) in selection.copies.items() if share_copies else ():
            copy = renamed(source, renaming), layout, lasts or node.commands
            if copy in made:
                renaming[buffer] = made[copy]
                present.add(buffer)
            made[copy] = renaming[buffer]
        steps += [step.repeated(renaming, node.commands) for step in selection.steps if present.isdisjoint(step.writes)]
    return steps
