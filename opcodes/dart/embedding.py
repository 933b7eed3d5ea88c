"""Looking up rows of a table."""

from tapegraph.opcodes.dart.base import DartBackward, DartInstruction, matrix_sizes
from tapegraph.opcodes.dart.flat_data import read_as, shaped
from tapegraph.opcodes.dtypes import INT64
from tapegraph.opcodes.instruction import opcode
from tapegraph.opcodes.operands import Acc, In, Out, Ref
from tapegraph.opcodes.primitives.expr import is_nan, where
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.nodes import ReduceOp
from tapegraph.opcodes.primitives.view import View
from tapegraph.opcodes.rules import require_count


def _read_indices(emit: Lowering, ref: Ref) -> View:
    """A column of integers, in which NaN is out of range."""
    stored = read_as(emit, ref, ref.count, 1)
    return emit.compute(where(is_nan(stored), -1, stored).to(INT64))


@opcode(606, "EMBEDDING_FORWARD")
class Embedding(DartInstruction):
    """Row ``i`` of ``y`` is ``w[idx[i]]``, or zeros if that index is out of range."""

    idx: In
    w: In
    y: Out

    def check(self) -> None:
        require_count("the output", self.y, self.idx.count * matrix_sizes("the table", self.w)[1])

    def lower(self, emit: Lowering) -> None:
        indices = _read_indices(emit, self.idx)
        rows = where((indices >= 0) & (indices < self.w.sizes[0]), emit.read(self.w).gather({0: indices}), 0)
        emit.write(self.y, shaped(emit, rows, self.y))

    def flops(self) -> int:
        return 0


@opcode(607, "EMBEDDING_BACKWARD", gradient_of=Embedding)
class EmbeddingBackward(DartBackward):
    """Adds row ``i`` of ``dy`` to ``dw[idx[i]]``, unless that index is out of range."""

    dy: In
    idx: In
    dw: Acc

    def lower(self, emit: Lowering) -> None:
        rows, width = self.dw.sizes
        dy = read_as(emit, self.dy, self.idx.count, width)
        emit.accumulate(self.dw, emit.scatter(ReduceOp.SUM, dy, _read_indices(emit, self.idx), 0, rows))
