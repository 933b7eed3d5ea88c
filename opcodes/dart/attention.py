"""The causal mask and rotary position embeddings."""

import math

from tapegraph.opcodes.dart.base import DartBackward, DartInstruction, matrix_sizes, require_span
from tapegraph.opcodes.dart.flat_data import join, read_as, shaped
from tapegraph.opcodes.instruction import opcode
from tapegraph.opcodes.operands import I32, Acc, In, Out, Ref
from tapegraph.opcodes.primitives.expr import Expr, where
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.view import View, iota, splat
from tapegraph.opcodes.rules import require_at_least, require_count

MASKED_SCORE = -10000


class Causal(DartInstruction):
    batch: I32
    heads: I32
    seq: I32

    def masked(self, emit: Lowering, scores: Ref, fill: float) -> Expr:
        future = iota([self.seq]) > iota([self.seq, 1])
        return where(future, fill, read_as(emit, scores, self.batch * self.heads, self.seq, self.seq))


@opcode(2002, "CAUSAL_MASK_FORWARD")
class CausalMask(Causal):
    """``y = x`` as (batch * heads, seq, seq), but -10000 where the column is past the row."""

    in_place = ("x", "y")

    x: In
    y: Out

    def check(self) -> None:
        require_at_least("(batch, heads, seq)", (self.batch, self.heads, self.seq), 1, 3)
        for scores in (self.x, self.y):
            require_count("the scores", scores, self.batch * self.heads * self.seq**2)

    def lower(self, emit: Lowering) -> None:
        emit.write(self.y, shaped(emit, self.masked(emit, self.x, MASKED_SCORE), self.y))


@opcode(2003, "CAUSAL_MASK_BACKWARD", gradient_of=CausalMask)
class CausalMaskBackward(Causal, DartBackward):
    """``dx += dy``, except where the column is past the row."""

    in_place = ("dy", "dx")

    dy: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        emit.accumulate(self.dx, shaped(emit, self.masked(emit, self.dy, 0), self.dx))


class Rotary(DartInstruction):
    batch: I32
    seq: I32
    heads: I32
    dim: I32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.batch, self.seq, self.heads, self.dim

    def rotated(self, emit: Lowering, x: Ref, tables: tuple[Ref, Ref], direction: int, unpaired: View) -> Expr:
        """An odd ``dim`` leaves the last element without a partner. It comes from ``unpaired``."""
        half = self.dim // 2
        first, second = (read_as(emit, x, *self.shape).slice(3, start, half) for start in (0, half))
        cos, sin = (emit.read(table).slice(0, 0, self.seq).slice(1, 0, half).unsqueeze(1) for table in tables)
        halves = [first * cos + second * (sin * -direction), second * cos + first * (sin * direction)]
        return join(emit, [*halves, unpaired.slice(3, 2 * half, self.dim % 2)], 3)

    def flops(self) -> int:
        return 3 * math.prod(self.shape)


@opcode(2004, "ROPE_FORWARD")
class Rope(Rotary):
    """Rotates elements ``i`` and ``i + dim // 2`` of ``x`` (batch, seq, heads, dim) by the angle at ``[position, i]``.

    An odd ``dim`` leaves the last element of ``y`` unwritten.
    """

    in_place = ("x", "y")

    x: In
    cos: In
    sin: In
    y: Out

    def check(self) -> None:
        require_at_least("(batch, seq, heads, dim)", self.shape, 1, 4)
        for vectors in (self.x, self.y):
            require_count("the tensor", vectors, math.prod(self.shape))
        for table in (self.cos, self.sin):
            rows, columns = matrix_sizes("the table", table)
            require_span("rows", table, 0, self.seq, rows)
            require_span("columns", table, 0, self.dim // 2, columns)

    def lower(self, emit: Lowering) -> None:
        y = self.rotated(emit, self.x, (self.cos, self.sin), 1, read_as(emit, self.y, *self.shape))
        emit.write(self.y, shaped(emit, y, self.y))


@opcode(2005, "ROPE_BACKWARD", gradient_of=Rope)
class RopeBackward(Rotary, DartBackward):
    """Adds ``dy``, rotated back, to ``dx``."""

    in_place = ("dy", "dx")

    dy: In
    cos: In
    sin: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        dx = self.rotated(emit, self.dy, (self.cos, self.sin), -1, splat(0, self.dtype, self.shape))
        emit.accumulate(self.dx, shaped(emit, dx, self.dx))
