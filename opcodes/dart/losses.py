"""Loss functions."""

from tapegraph.opcodes.dart.base import DartBackward, DartInstruction, matrix_sizes, require_like
from tapegraph.opcodes.dart.flat_data import read_as, shaped
from tapegraph.opcodes.dtypes import INT64
from tapegraph.opcodes.instruction import opcode
from tapegraph.opcodes.native.softmax import softmax_parts
from tapegraph.opcodes.operands import Acc, In, Out, Ref
from tapegraph.opcodes.primitives.expr import Expr, clamp, equal, exp, log
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.view import iota
from tapegraph.opcodes.rules import require_count

LOWEST_PROBABILITY, HIGHEST_PROBABILITY = 1e-9, 0.999999


class MeanLoss(DartInstruction):
    p: In
    t: In
    loss: Out

    def term(self, p: Expr, t: Expr) -> Expr:
        raise NotImplementedError

    def check(self) -> None:
        require_count("the target", self.t, self.p.count)
        require_count("the loss", self.loss, 1)

    def lower(self, emit: Lowering) -> None:
        terms = self.term(emit.read(self.p), read_as(emit, self.t, *self.p.sizes))
        emit.write(self.loss, shaped(emit, emit.sum(terms) / self.p.count, self.loss))

    def flops(self) -> int:
        return 3 * self.p.count


class MeanLossBackward(DartBackward):
    in_place = ("p", "t", "dp")

    dloss: In
    p: In
    t: In
    dp: Acc

    def slope(self, p: Expr, t: Expr) -> Expr:
        raise NotImplementedError

    def lower(self, emit: Lowering) -> None:
        slope = self.slope(emit.read(self.p), read_as(emit, self.t, *self.p.sizes))
        emit.accumulate(self.dp, read_as(emit, self.dloss) * slope)


@opcode(400, "MSE_LOSS_FORWARD")
class MseLoss(MeanLoss):
    """``loss = mean((p - t)**2)``."""

    def term(self, p: Expr, t: Expr) -> Expr:
        error = p - t
        return error * error


@opcode(401, "MSE_LOSS_BACKWARD", gradient_of=MseLoss)
class MseLossBackward(MeanLossBackward):
    """``dp += dloss * 2 * (p - t) / n``, for ``n`` elements."""

    def slope(self, p: Expr, t: Expr) -> Expr:
        return 2 * (p - t) / self.p.count


def _clamped_odds(p: Expr) -> tuple[Expr, Expr]:
    """``q`` and ``1 - q``. Each is clamped by itself, as float32's 0.999999 would put ``1 - q`` out by 1%."""
    return (
        clamp(p, LOWEST_PROBABILITY, HIGHEST_PROBABILITY),
        clamp(1 - p, 1 - HIGHEST_PROBABILITY, 1 - LOWEST_PROBABILITY),
    )


@opcode(402, "BCE_LOSS_FORWARD")
class BceLoss(MeanLoss):
    """``loss = -mean(t * log(q) + (1 - t) * log(1 - q))``, with ``q = clamp(p, 1e-9, 0.999999)``."""

    def term(self, p: Expr, t: Expr) -> Expr:
        yes, no = _clamped_odds(p)
        return -(t * log(yes) + (1 - t) * log(no))


@opcode(403, "BCE_LOSS_BACKWARD", gradient_of=BceLoss)
class BceLossBackward(MeanLossBackward):
    """``dp += dloss * (q - t) / (q * (1 - q))``, which is the gradient of the sum and not of the mean."""

    def slope(self, p: Expr, t: Expr) -> Expr:
        yes, no = _clamped_odds(p)
        return (1 - t) / no - t / yes


def _read_classes(emit: Lowering, t: Ref, z: Ref) -> Expr:
    rows, classes = z.sizes
    return emit.reshape(emit.checked_indices(t, classes), (rows, 1)).to(INT64)


@opcode(2006, "CROSS_ENTROPY_FORWARD")
class CrossEntropy(DartInstruction):
    """``loss[r] = logsumexp(z[r]) - z[r, t[r]]``, not reduced. A class that is out of range fails the run."""

    z: In
    t: In
    loss: Out

    def check(self) -> None:
        rows, _ = matrix_sizes("the logits", self.z)
        require_like("the target", self.t, rows)
        require_like("the loss", self.loss, rows)

    def lower(self, emit: Lowering) -> None:
        z = emit.read(self.z)
        top, total = softmax_parts(emit, z, 1)
        chosen = z.gather({1: _read_classes(emit, self.t, self.z)}) - top
        emit.write(self.loss, shaped(emit, log(total) - chosen, self.loss))

    def flops(self) -> int:
        return 4 * self.z.count


@opcode(2007, "CROSS_ENTROPY_BACKWARD", gradient_of=CrossEntropy)
class CrossEntropyBackward(DartBackward):
    """``dz[r] += dloss[r] * (softmax(z[r]) - one_hot(t[r]))``."""

    in_place = ("z", "dz")

    dloss: In
    z: In
    t: In
    dz: Acc

    def lower(self, emit: Lowering) -> None:
        rows, classes = self.z.sizes
        z = emit.read(self.z)
        top, total = softmax_parts(emit, z, 1)
        one_hot = equal(iota([classes]), _read_classes(emit, self.t, self.z)).to(self.dtype)
        emit.accumulate(self.dz, read_as(emit, self.dloss, rows, 1) * (exp(z - top) / total - one_hot))
