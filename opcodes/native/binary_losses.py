"""The terms of binary cross-entropy. Weighting and reducing them are commands of their own, which fuse."""

import math
from collections.abc import Sequence

from tapegraph.opcodes.instruction import opcode
from tapegraph.opcodes.native.activations import sigmoid, softplus
from tapegraph.opcodes.native.losses import weighted
from tapegraph.opcodes.operands import NEW, In, OptionalAcc, OptionalIn, Out
from tapegraph.opcodes.pointwise import Pointwise, PointwiseBackward
from tapegraph.opcodes.primitives.expr import Expr, Operand, apply, equal, log, maximum, where


def _logarithms(x: Expr) -> tuple[Expr, Expr]:
    return maximum(log(x), -100), maximum(apply("log1p", -x), -100)


@opcode(4906, "BINARY_CROSS_ENTROPY")
class BinaryCrossEntropy(Pointwise):
    """``y = -target * log(x) - (1 - target) * log(1 - x)``, with each logarithm at least -100."""

    x: In
    target: In
    y: Out = NEW

    def formula(self, x: Expr, target: Expr) -> Expr:
        of_yes, of_no = _logarithms(x)
        return (target - 1) * of_no - target * of_yes


@opcode(4907, "BINARY_CROSS_ENTROPY_BACKWARD", gradient_of=BinaryCrossEntropy)
class BinaryCrossEntropyBackward(PointwiseBackward):
    """``dx += dy * (x - target) / max(x * (1 - x), 1e-12)``; ``dtarget += dy * (log(1 - x) - log(x))``."""

    dy: In
    x: In
    target: In
    dx: OptionalAcc
    dtarget: OptionalAcc

    def formula(self, dy: Expr, x: Expr, target: Expr) -> Sequence[Expr]:
        of_yes, of_no = _logarithms(x)
        return dy * (x - target) / maximum(x * (1 - x), 1e-12), dy * (of_no - of_yes)


@opcode(4908, "BINARY_CROSS_ENTROPY_LOGITS")
class BinaryCrossEntropyLogits(Pointwise):
    """``y = pos_weight * target * softplus(-x) + (1 - target) * softplus(x)``. A term of weight 0 adds nothing."""

    without_gradient = ("pos_weight",)

    x: In
    target: In
    pos_weight: OptionalIn
    y: Out = NEW

    def formula(self, x: Expr, target: Expr, pos_weight: Operand = 1) -> Expr:
        return weighted(pos_weight * target, softplus(-x)) + weighted(1 - target, softplus(x))


@opcode(4909, "BINARY_CROSS_ENTROPY_LOGITS_BACKWARD", gradient_of=BinaryCrossEntropyLogits)
class BinaryCrossEntropyLogitsBackward(PointwiseBackward):
    """``dx += dy * ((1 - target) * sigmoid(x) - pos_weight * target * sigmoid(-x))``, and the target's gradient."""

    dy: In
    x: In
    target: In
    pos_weight: OptionalIn
    dx: OptionalAcc
    dtarget: OptionalAcc

    def formula(self, dy: Expr, x: Expr, target: Expr, pos_weight: Operand = 1) -> Sequence[Expr]:
        # An infinite slope at a target of 0 or 1 would become NaN in the sigmoid that gave it.
        certain = (equal(x, -math.inf) & equal(target, 0)) | (equal(x, math.inf) & equal(target, 1))
        return (
            dy * ((1 - target) * sigmoid(x) - pos_weight * target * sigmoid(-x)),
            where(certain, 0, dy * (pos_weight * softplus(-x) - softplus(x))),
        )
