"""Which command gives each tensor of an imported program, and which ones read it."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from tapegraph.opcodes.dart.memory import Copy
from tapegraph.opcodes.instruction import Instruction
from tapegraph.opcodes.native.memory import Cast, Expand, Full, Permute
from tapegraph.opcodes.operands import Ref, Role
from tapegraph.reuse import needed_commands
from tapegraph.runtime.verifier import DecodedProgram


class Dataflow:
    """Leaves out the commands that no result needs. ``numbers`` has the state that holds one constant, by id."""

    def __init__(self, source: DecodedProgram, numbers: Mapping[str, float] = {}) -> None:
        self._source, self._numbers, self._outputs = source, numbers, set(source.program.outputs.values())
        self.commands = needed_commands(source.commands, source.scope, set(self._outputs))
        instructions = [command.instruction for command in self.commands]
        writes = Counter(ref.id for each in instructions for ref in each.writes)
        self._changing = {*source.changed, *(tensor_id for tensor_id, count in writes.items() if count > 1)}
        self._writers = {ref.id: each for each in instructions if self.is_movable(each) for ref in each.writes}
        self._readers: defaultdict[str, set[Instruction]] = defaultdict(set)
        for each in instructions:
            for ref in each.reads:
                self._readers[ref.id].add(each)

    def is_movable(self, command: Instruction) -> bool:
        """Whether its tensors keep their values, so that it would give the same later in the program."""
        return self._changing.isdisjoint(ref.id for ref in command.refs(*Role))

    def is_persistent(self, ref: Ref) -> bool:
        return self._source.scope.kind(ref.id).persistent

    def writer(self, ref: Ref) -> Instruction | None:
        """None unless it is movable."""
        return self._writers.get(ref.id)

    def is_read_only_by(self, ref: Ref, *readers: Instruction) -> bool:
        return ref.id not in self._outputs and self._readers[ref.id].issubset(readers)

    def unexpanded(self, ref: Ref) -> Ref:
        """The tensor of which this one is a copy or a broadcast."""
        while isinstance(command := self.writer(ref), Expand | Copy | Cast | Permute) and (
            isinstance(command, Expand) or is_identity(command)
        ):
            ref = command.x
        return ref

    def literal(self, ref: Ref) -> float | None:
        """The number that a command fills it with."""
        command = self.writer(self.unexpanded(ref))
        return command.value if isinstance(command, Full) else None

    def number(self, ref: Ref) -> float | None:
        """The same, or the constant that it holds as state."""
        return self._numbers.get(self.unexpanded(ref).id, self.literal(ref))


def is_identity(command: Expand | Copy | Cast | Permute) -> bool:
    keeps_order = not isinstance(command, Permute) or list(command.axes) == sorted(command.axes)
    return keeps_order and command.x.type == command.y.type
