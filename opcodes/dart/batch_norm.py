"""What the package calls batch normalisation. It works on one sample, whose first axis holds the channels."""

from typing import ClassVar

from tapegraph.opcodes.dart.base import DartBackward, DartInstruction, require_like
from tapegraph.opcodes.dart.flat_data import read_as, shaped
from tapegraph.opcodes.instruction import opcode
from tapegraph.opcodes.native.normalization import mean_over, moments
from tapegraph.opcodes.operands import F32, Acc, Bool, In, InOut, Out, Ref, Role
from tapegraph.opcodes.primitives.expr import Expr, sqrt
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.view import View, splat
from tapegraph.opcodes.rules import require_rank


def _per_channel(emit: Lowering, x: Ref, *vectors: Ref) -> list[View]:
    return [read_as(emit, vector, vector.count, *(1,) * (x.rank - 1)) for vector in vectors]


class BatchNorm(DartInstruction):
    rank: ClassVar[int]
    in_place = ("x", "y")

    x: In
    gamma: In
    beta: In
    rm: InOut
    rv: InOut
    y: Out
    mean: Out
    istd: Out
    mom: F32
    eps: F32
    training: Bool

    def check(self) -> None:
        require_rank("the input", self.x, self.rank)
        require_like("the output", self.y, *self.x.sizes)
        for name, ref in self.named_refs(*Role):
            if name not in ("x", "y"):
                require_like(name, ref, self.x.sizes[0])

    def train(self, emit: Lowering) -> tuple[Expr, Expr]:
        """Update the running statistics, and give the mean and the variance to normalise with."""
        raise NotImplementedError

    def lower(self, emit: Lowering) -> None:
        gamma, beta, *running = _per_channel(emit, self.x, self.gamma, self.beta, self.rm, self.rv)
        mean, variance = self.train(emit) if self.training else running
        istd = emit.compute(1 / sqrt(variance + self.eps))
        y = (emit.read(self.x) - mean) * istd * gamma + beta
        for ref, value in ((self.mean, mean), (self.istd, istd), (self.y, y)):
            emit.write(ref, shaped(emit, value, ref))

    def blend(self, emit: Lowering, running: Ref, sample: Expr) -> View:
        (before,) = _per_channel(emit, self.x, running)
        after = emit.compute(self.mom * before + (1 - self.mom) * sample)
        emit.write(running, shaped(emit, after, running))
        return after

    def flops(self) -> int:
        return 4 * self.x.count


class BatchNormBackward(DartBackward):
    dy: In
    x: In
    gamma: In
    mean: In
    istd: In
    dx: Acc
    dgamma: Acc
    dbeta: Acc

    def lower(self, emit: Lowering) -> None:
        gamma, mean, istd = _per_channel(emit, self.x, self.gamma, self.mean, self.istd)
        dy = read_as(emit, self.dy, *self.x.sizes)
        emit.accumulate(self.dx, dy * gamma * istd)
        for ref, terms in ((self.dgamma, dy * ((emit.read(self.x) - mean) * istd)), (self.dbeta, dy)):
            emit.accumulate(ref, shaped(emit, emit.sum(terms, range(1, self.x.rank)), ref))


@opcode(820, "BATCH_NORM_1D_FORWARD")
class BatchNorm1d(BatchNorm):
    """``y = gamma * (x - mean) * istd + beta`` for vectors, with ``mean = rm`` and ``istd = 1 / sqrt(rv + eps)``.

    In training, first ``rm = mom * rm + (1 - mom) * x`` and ``rv = mom * rv``.
    """

    rank = 1

    def train(self, emit: Lowering) -> tuple[Expr, Expr]:
        return self.blend(emit, self.rm, emit.read(self.x)), self.blend(emit, self.rv, splat(0, self.dtype))


@opcode(821, "BATCH_NORM_1D_BACKWARD", gradient_of=BatchNorm1d)
class BatchNorm1dBackward(BatchNormBackward):
    """``dx += dy * gamma * istd``; ``dgamma += dy * (x - mean) * istd``; ``dbeta += dy``."""

    in_place = ("dy", "dx")


@opcode(822, "BATCH_NORM_2D_FORWARD")
class BatchNorm2d(BatchNorm):
    """``y = gamma * (x - mean) * istd + beta`` for each channel of ``x`` (channels, rows, columns).

    Training uses the plane's mean and biased variance, and blends them into ``rm`` and ``rv``, whose old
    values have the weight ``mom``. Otherwise ``rm`` and ``rv`` are used.
    """

    rank = 3

    def train(self, emit: Lowering) -> tuple[Expr, Expr]:
        x = emit.read(self.x)
        mean, (_, variance) = mean_over(emit, x, (1, 2)), moments(emit, x, (1, 2))
        self.blend(emit, self.rm, mean)
        self.blend(emit, self.rv, variance)
        return mean, variance


@opcode(823, "BATCH_NORM_2D_BACKWARD", gradient_of=BatchNorm2d)
class BatchNorm2dBackward(BatchNormBackward):
    """As ``BATCH_NORM_1D_BACKWARD``, with ``dgamma`` and ``dbeta`` summed over each plane."""
