"""Tells the NaN of a mean over no labels, which is 0 / 0 and has zero gradients, from a real one."""

from collections.abc import Mapping

import numpy as np

from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.native.losses import MEAN, OverClasses
from tapegraph.opcodes.tape_data import Phase, Program, TapeData
from tapegraph.runtime.verifier import decoded


class IgnoredLabels:
    """The losses over labels that a program's loss is made of, and the other terms that join them.

    ``outputs`` are those that the program needs, besides its loss, for ``evidence``. Usually there are none.
    """

    def __init__(self, data: TapeData, program: Program, loss: str) -> None:
        needed, sources = {loss}, []
        for command in reversed(decoded(data, program).commands):
            if command.phase is Phase.FORWARD and any(ref.id in needed for ref in command.instruction.writes):
                sources.append(command.instruction)
                needed.update(ref.id for ref in command.instruction.reads)
        self.values: set[int] = set()
        self._means: list[OverClasses] = []
        terms, downstream = set(), set()
        for instruction in reversed(sources):
            reads, writes = ({ref.id for ref in refs} for refs in (instruction.reads, instruction.writes))
            if isinstance(instruction, OverClasses) and instruction.has_labels:
                self.values.add(instruction.ignore_index)
                if instruction.reduction == MEAN:
                    self._means.append(instruction)
                    downstream |= writes
                    continue
            if reads & downstream:
                terms |= reads - downstream
                downstream |= writes
        self._terms = sorted(terms - downstream)
        watched = [*self._terms, *(ref.id for each in self._means for ref in (each.target, *each.writes))]
        self.outputs = {_output(name): name for name in watched if name != loss and name not in program.inputs}
        self._loss = loss

    def evidence(self, loss: Array, inputs: Mapping[str, Array], results: Mapping[str, Array]) -> list[int]:
        """Counts that add up over the ranks: the terms that are not finite, and for each mean, its labels and NaNs."""

        def value(name: str) -> Array:
            return loss if name == self._loss else results[_output(name)] if _output(name) in results else inputs[name]

        counts = [sum(not np.isfinite(value(name)).all() for name in self._terms)]
        for each in self._means:
            counts.append(int(np.count_nonzero(value(each.target.id) != each.ignore_index)))
            counts.append(int(not np.isfinite(value(each.writes[0].id))))
        return counts


def explains_nan(evidence: list[float] | list[int]) -> bool:
    """Whether some mean had no label, and all else is finite."""
    broken_terms, labels, broken_means = evidence[0], evidence[1::2], evidence[2::2]
    return not (broken_terms or all(labels) or any(map(min, labels, broken_means)))


def _output(tensor_id: str) -> str:
    return f"part of the loss: {tensor_id}"
