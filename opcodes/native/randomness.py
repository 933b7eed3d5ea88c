"""Random numbers that every device draws alike.

They are Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). The key is the tape's seed, and the counter is
a block's number (two words), the program's run count and the command's stream.
"""

import math
from collections.abc import Callable, Sequence
from typing import Self

from tapegraph.opcodes.dtypes import BOOL, INT32, INT64, DType
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import Backward, Instruction, opcode
from tapegraph.opcodes.operands import F64, I64, NEW, Acc, In, Out, TensorType
from tapegraph.opcodes.primitives.expr import Constant, Expr, Literal, apply, log, not_equal, sqrt, where
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.view import View, iota
from tapegraph.opcodes.rules import common_dtype

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10


def _low(word: Expr) -> Expr:
    return word & Literal(0xFFFFFFFF, INT64)


def _right(word: Expr, bits: int) -> Expr:
    return apply("shift_right", word, Literal(bits, word.dtype))


def philox(counter: Sequence[Expr], key: Sequence[Expr]) -> list[Expr]:
    """Four random 32-bit words from four words and two, each in the low half of an int64.

    The high halves hold garbage until a product or a result needs them clear.
    """
    words = list(counter)
    for _ in range(_ROUNDS):
        first, second = (_low(word) * Literal(by, INT64) for word, by in zip(words[::2], _MULTIPLIERS, strict=True))
        words = [_right(second, 32) ^ words[1] ^ key[0], second, _right(first, 32) ^ words[3] ^ key[1], first]
        key = [word + Literal(step, INT64) for word, step in zip(key, _KEY_STEPS, strict=True)]
    return [_low(word) for word in words]


def _unit(high: Expr, low: Expr, dtype: DType) -> Expr:
    """Uniform in [0, 1), from as many leading bits of two words as the type holds exactly."""
    if dtype.itemsize == 4:
        return _right(high, 8).to(INT32).to(dtype) * Literal(2.0**-24, dtype)
    return (high * Literal(2**21, INT64) + _right(low, 11)).to(dtype) * Literal(2.0**-53, dtype)


def _words(emit: Lowering, block: Expr, run_count: Expr, stream: Expr) -> list[Expr]:
    key = [Constant(word & 0xFFFFFFFF, INT64) for word in (emit.seed, emit.seed >> 32)]
    return philox([block, _right(block, 32), run_count, stream], key)


class Random(Instruction):
    counts_runs = True

    stream: I64

    def reissued(self, fresh_number: Callable[[], int]) -> Self:
        return self.replace(stream=fresh_number())

    def check_stream(self) -> None:
        if not 0 <= self.stream < 2**32:
            raise ShapeError(f"the stream is {self.stream}, which does not fit in 32 bits")

    def draw(self, emit: Lowering, shape: Sequence[int]) -> list[Expr]:
        """Four words for each block. The blocks are numbered in C order."""
        return _words(emit, iota(shape), emit.run_count, Constant(self.stream, INT64))


class RandomFill(Random):
    y: Out

    def infer(self) -> Sequence[TensorType]:
        self.check_stream()
        return [TensorType(self.y.shape, common_dtype(self.y))]


@opcode(5100, "RAND")
class Rand(RandomFill):
    """Uniform in [0, 1). Element ``i`` is the leading bits of block ``i``."""

    def lower(self, emit: Lowering) -> None:
        words = self.draw(emit, self.y.sizes)
        emit.write(self.y, _unit(words[0], words[1], self.y.dtype))


@opcode(5101, "RANDN")
class Randn(RandomFill):
    """Standard normal. Element ``i`` is the Box-Muller transform of the two halves of block ``i``."""

    def lower(self, emit: Lowering) -> None:
        words = self.draw(emit, self.y.sizes)
        radius, turn = (_unit(words[first], words[first + 1], self.y.dtype) for first in (0, 2))
        emit.write(self.y, sqrt(-2 * log(1 - radius)) * apply("cos", math.tau * turn))


def require_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ShapeError(f"the probability p is {p}, not between 0 and 1")


def _threshold(p: float) -> Expr:
    return Constant(math.ceil(p * 2**32), INT64)


def _factor(kept: Expr, p: float, dtype: DType) -> Expr:
    """Dropout is a product, as in PyTorch, so that it does not hide a NaN."""
    return kept.to(dtype) * (1 / (1 - p) if p < 1 else 0)


def dropout_factor(emit: Lowering, draw: View, shape: Sequence[int], p: float, dtype: DType) -> Expr:
    """What ``Dropout`` would multiply each element by, as one formula that stores nothing."""
    index = iota(shape)
    words = _words(emit, _right(index, 2), draw.select(0, 0), draw.select(0, 1))
    odd, upper = (not_equal(index & Literal(bit, INT64), Literal(0, INT64)) for bit in (1, 2))
    word = where(upper, where(odd, words[3], words[2]), where(odd, words[1], words[0]))
    return _factor(word >= _threshold(p), p, dtype)


@opcode(5102, "DROPOUT_ND")
class Dropout(Random):
    """``y = x * mask / (1 - p)``. Element ``i`` is kept if word ``i % 4`` of block ``i // 4`` is ``>= p * 2**32``."""

    x: In
    y: Out = NEW
    mask: Out = NEW
    p: F64

    def infer(self) -> Sequence[TensorType]:
        self.check_stream()
        require_probability(self.p)
        return [TensorType(self.x.shape, common_dtype(self.x)), TensorType(self.x.shape, BOOL)]

    def lower(self, emit: Lowering) -> None:
        # Philox costs far more than the rest, so each block is drawn once and stored as four bits.
        threshold = _threshold(self.p)
        words = self.draw(emit, [-(-self.x.count // 4)])
        first, *others = ((word >= threshold).to(INT32) * Literal(1 << i, INT32) for i, word in enumerate(words))
        blocks, index = emit.compute(sum(others, first)), iota(self.x.sizes)
        bits = apply("shift_right", blocks.gather({0: _right(index, 2)}), (index & Literal(3, INT64)).to(INT32))
        kept = not_equal(bits & Literal(1, INT32), Literal(0, INT32))
        y, mask = emit.compute_all([emit.read(self.x) * _factor(kept, self.p, self.x.dtype), kept])
        emit.write(self.y, emit.reshape(y, self.x.sizes))
        emit.write(self.mask, emit.reshape(mask, self.x.sizes))

    def flops(self) -> int:
        return 2 * self.x.count


@opcode(5103, "DROPOUT_ND_BACKWARD", gradient_of=Dropout)
class DropoutBackward(Backward):
    """``dx += dy * mask / (1 - p)``."""

    dy: In
    mask: In
    dx: Acc
    p: F64

    def as_forward(self) -> Instruction:
        return Dropout(x=self.dx, y=self.dy, mask=self.mask, p=self.p, stream=0)

    def lower(self, emit: Lowering) -> None:
        emit.accumulate(self.dx, emit.read(self.dy) * _factor(emit.read(self.mask), self.p, self.dy.dtype))


@opcode(5104, "RANDOM_DRAW")
class RandomDraw(Random):
    """The run count and the stream, as int64. With them, a forward and a backward command draw the same numbers."""

    y: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        self.check_stream()
        return [TensorType((2,), INT64)]

    def lower(self, emit: Lowering) -> None:
        emit.write(self.y, where(not_equal(iota([2]), 0), self.stream, emit.run_count))
