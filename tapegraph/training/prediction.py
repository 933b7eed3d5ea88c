"""Reads the end of a predicting program: its output, its last layer, and what lies between them."""

from typing import NamedTuple

from tapegraph.opcodes.dart.memory import Copy
from tapegraph.opcodes.dtypes import FLOATS
from tapegraph.opcodes.errors import InputError
from tapegraph.opcodes.instruction import Instruction
from tapegraph.opcodes.native.convolution import Conv2d
from tapegraph.opcodes.native.memory import Permute
from tapegraph.opcodes.native.products import Linear, Matmul
from tapegraph.opcodes.native.softmax import LogSoftmax, Softmax
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.sizes import element_count
from tapegraph.opcodes.tape_data import Program, TapeData
from tapegraph.runtime.verifier import decoded


class Link(NamedTuple):
    """A command, and the one operand through which the program's inputs reach it."""

    instruction: Instruction
    source: Ref


class Prediction:
    """The output ``logits``, or else the first float. Only a chain without branches is followed back from it."""

    def __init__(self, data: TapeData, program: Program) -> None:
        if not program.outputs:
            raise InputError(f"program {program.name!r} has no output to train")
        outputs = decoded(data, program).outputs
        self.name = min(outputs, key=lambda name: (name != "logits", outputs[name].dtype not in FLOATS))
        self.output = outputs[self.name]
        self.instructions = decoded(data, program).instructions
        self.head: Link | None = None
        self.softmax: Link | None = None
        # The commands between the head and the output, in their order.
        self.tail: list[Link] = []
        varying, wanted, reshapes_only = self.downstream_of(set(program.inputs)), self.output.id, True
        for instruction in reversed(self.instructions):
            if wanted not in (ref.id for ref in instruction.writes):
                continue
            sources = {ref for ref in instruction.reads if ref.id in varying}
            if len(sources) != 1:
                break
            link = Link(instruction, sources.pop())
            if isinstance(instruction, Linear | Matmul | Conv2d) and link.source == instruction.reads[0]:
                self.head = link
                break
            self.tail.insert(0, link)
            if reshapes_only and isinstance(instruction, Softmax | LogSoftmax):
                self.softmax = link
            reshapes_only &= isinstance(instruction, Copy)
            wanted = link.source.id

    @property
    def class_axis(self) -> int:
        """Last where a matrix product gives the scores, as in a language model, or in NHWC. Otherwise as in PyTorch."""
        layer = self.head and self.head.instruction
        if isinstance(layer, Linear | Matmul) and layer.y.shape == self.output.shape:
            return self.output.rank - 1
        permuted = any(isinstance(link.instruction, Permute) for link in self.tail)
        if isinstance(layer, Conv2d) and layer.channels_last and self.output.rank == layer.y.rank and not permuted:
            return self.output.rank - 1 if self.output.shape[-1] == layer.y.shape[-1] else 1
        return min(1, self.output.rank - 1)

    @property
    def per_pixel(self) -> bool:
        """Whether the head is a convolution whose scores are not pooled to one a class."""
        layer = self.head and self.head.instruction
        return (
            isinstance(layer, Conv2d)
            and self.output.rank > 2
            and element_count(self.output.shape[1:]) != layer.weight.shape[0]
        )

    def downstream_of(self, sources: set[str]) -> set[str]:
        reached = set(sources)
        for instruction in self.instructions:
            if any(ref.id in reached for ref in instruction.reads):
                reached.update(ref.id for ref in instruction.writes)
        return reached
