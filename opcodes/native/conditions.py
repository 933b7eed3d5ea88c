"""Conditions on free sizes, under which alone a program is right."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import Instruction, opcode
from tapegraph.opcodes.operands import I64, SizeOperand, TensorType
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.sizes import Dim, known_below, larger, substitute


class Relation(IntEnum):
    EQUAL = 0
    UNEQUAL = 1
    AT_MOST = 2


class Condition(NamedTuple):
    left: Dim
    relation: Relation
    right: Dim

    @property
    def shortfall(self) -> Dim:
        """0 where the condition holds, and otherwise positive."""
        excess = self.left - self.right
        if self.relation is Relation.AT_MOST:
            return larger(excess, 0)
        distance = larger(excess, -excess)
        return distance if self.relation is Relation.EQUAL else larger(1 - distance, 0)

    def at(self, sizes: Mapping[str, Dim]) -> "Condition":
        return Condition(substitute(self.left, sizes), self.relation, substitute(self.right, sizes))

    def __str__(self) -> str:
        return f"{self.left} {('==', '!=', '<=')[self.relation]} {self.right}"


@opcode(4190, "REQUIRE")
class Require(Instruction):
    """Refuses a run unless ``left`` equals ``right`` (``relation`` 0), differs from it (1) or is at most that (2)."""

    left: SizeOperand
    relation: I64
    right: SizeOperand

    @property
    def condition(self) -> Condition:
        return Condition(self.left, Relation(self.relation), self.right)

    def infer(self) -> Sequence[TensorType]:
        if self.relation not in list(Relation):
            raise ShapeError(f"the relation {self.relation} is not 0, 1 or 2")
        if known_below(0, self.condition.shortfall):
            raise ShapeError(f"the model was traced for other sizes, and needs {self.condition}")
        return ()

    def lower(self, emit: Lowering) -> None:
        """Verifying it was all."""
