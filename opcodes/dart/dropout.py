"""Dropout, with the package's own hash for its random numbers."""

from tapegraph.opcodes.dart.base import Flat
from tapegraph.opcodes.dart.flat_data import read_as, shaped
from tapegraph.opcodes.dtypes import INT64
from tapegraph.opcodes.instruction import Backward, opcode
from tapegraph.opcodes.native.randomness import philox
from tapegraph.opcodes.operands import F32, I32, Acc, In, Out
from tapegraph.opcodes.primitives.expr import Constant, Expr, Literal, apply, equal, where
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.view import iota

RANDOM_BITS = 24


def _random_bits(seed: Expr, index: Expr) -> Expr:
    """The package works in unsigned 32 bits, and this in the low half of an int64."""

    def number(value: int) -> Literal:
        return Literal(value, index.dtype)

    state = (seed + index * number(0x853C49E6)) & number(0xFFFFFFFF)
    state ^= apply("shift_right", state, number(13))
    state = (state * number(0x00815451)) & number(0xFFFFFFFF)
    state ^= apply("shift_right", state, number(11))
    return state & number(2**RANDOM_BITS - 1)


@opcode(826, "DROPOUT_FORWARD")
class Dropout(Flat):
    """``mask`` is 0 with probability ``rate``, else ``1 / (1 - rate)``; ``y = x * mask``, and 0 where dropped.

    The mask is a hash of ``seed`` and the flat index. The first run uses ``seed`` itself. A later one uses
    the first word of Philox4x32-10, with the key (``seed``, 0) and the counter (runs finished, 0, 0, 0).
    """

    counts_runs = True

    x: In
    y: Out
    mask: Out
    rate: F32
    seed: I32

    def lower(self, emit: Lowering) -> None:
        # The hash gives neighbouring seeds nearly the same or the opposite mask, so the seed cannot just count up.
        seed, zero = Constant(self.seed, INT64), Literal(0, INT64)
        drawn = philox([emit.run_count, zero, zero, zero], [seed, zero])[0]
        bits = _random_bits(emit.compute(where(equal(emit.run_count, zero), seed, drawn)), iota(self.y.sizes))
        dropped = bits.to(self.dtype) < self.rate * 2**RANDOM_BITS
        mask = emit.compute(where(dropped, 0, 1 / Constant(1 - self.rate, self.dtype)))
        emit.write(self.mask, shaped(emit, mask, self.mask))
        emit.write(self.y, where(equal(mask, 0), 0, read_as(emit, self.x, *self.y.sizes) * mask))


@opcode(827, "DROPOUT_BACKWARD", gradient_of=Dropout)
class DropoutBackward(Flat, Backward):
    """``dx += dy * mask``."""

    dy: In
    mask: In
    dx: Acc

    def formula(self, dy: Expr, mask: Expr) -> Expr:
        return dy * mask
