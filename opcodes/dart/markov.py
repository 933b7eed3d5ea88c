"""Markov chains over states that are held as floats."""

from tapegraph.opcodes.dart.base import DartInstruction, matrix_sizes, require_like, require_span
from tapegraph.opcodes.dart.flat_data import read_as, shaped
from tapegraph.opcodes.dtypes import INT64
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import opcode
from tapegraph.opcodes.operands import I32, Acc, In, Out, Ref
from tapegraph.opcodes.primitives.expr import apply, where
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.nodes import ReduceOp
from tapegraph.opcodes.primitives.view import View, iota, splat
from tapegraph.opcodes.rules import require_at_least, require_count

# A history is numbered in an int64.
MAX_ORDER = 62


class Chain(DartInstruction):
    order: I32
    states: I32

    def check_table(self, table: Ref) -> None:
        if not (0 <= self.order <= MAX_ORDER and self.states >= 1):
            raise ShapeError(f"an order of 0 to {MAX_ORDER} and a state are needed, not {self.order} and {self.states}")
        rows, _ = matrix_sizes("the table", table)
        require_like("the table", table, rows, self.states)
        require_span("rows", table, 0, (self.states - 1) * (2**self.order - 1) + 1, rows)

    def history_rows(self, emit: Lowering, histories: View) -> View:
        """The package numbers histories in base 2, however many states there are."""
        return emit.sum(apply("shift_left", histories.to(INT64), self.order - 1 - iota([self.order])), [1])


@opcode(900, "MARKOV_COUNT")
class MarkovCount(Chain):
    """``counts[h, s] += 1`` for each state ``s`` of ``seq`` that follows ``order`` others, read in base 2 as ``h``.

    A state that is out of range fails the run.
    """

    seq: In
    counts: Acc

    def check(self) -> None:
        self.check_table(self.counts)

    def lower(self, emit: Lowering) -> None:
        transitions = self.seq.count - self.order
        if transitions > 0:
            seq = emit.reshape(emit.checked_indices(self.seq, self.states), [self.seq.count])
            rows = self.history_rows(emit, seq.windows(0, transitions, self.order, 1)).squeeze(1)
            cells = rows * self.states + seq.slice(0, self.order, transitions).to(INT64)
            counts = emit.scatter(ReduceOp.SUM, splat(1, self.dtype), cells, 0, self.counts.count)
            emit.accumulate(self.counts, shaped(emit, counts, self.counts))


@opcode(902, "MARKOV_NORMALIZE")
class MarkovNormalize(DartInstruction):
    """Each row of ``counts`` over its sum, or ``1 / states`` where the sum is not positive."""

    in_place = ("counts", "probs")

    counts: In
    probs: Out
    rows: I32
    states: I32

    def check(self) -> None:
        require_at_least("(rows, states)", (self.rows, self.states), 1, 2)
        for table in (self.counts, self.probs):
            require_count("the table", table, self.rows * self.states)

    def lower(self, emit: Lowering) -> None:
        counts = read_as(emit, self.counts, self.rows, self.states)
        total = emit.sum(counts, [1])
        emit.write(self.probs, shaped(emit, where(total > 0, counts / total, 1 / self.states), self.probs))


@opcode(904, "MARKOV_PREDICT")
class MarkovPredict(Chain):
    """``y[r] = probs[h]``, where ``h`` is ``hist[r]`` read in base 2. A state that is out of range fails the run."""

    hist: In
    probs: In
    y: Out

    def check(self) -> None:
        self.check_table(self.probs)
        rows, _ = matrix_sizes("the histories", self.hist)
        require_like("the histories", self.hist, rows, self.order)
        require_like("the output", self.y, rows, self.states)

    def lower(self, emit: Lowering) -> None:
        rows = self.history_rows(emit, emit.checked_indices(self.hist, self.states))
        emit.write(self.y, shaped(emit, emit.read(self.probs).gather({0: rows}), self.y))
