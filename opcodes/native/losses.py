"""Loss functions."""

import math
from collections.abc import Sequence

from tapegraph.opcodes.dtypes import INT64, INTEGERS
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import Backward, Instruction, opcode
from tapegraph.opcodes.native.softmax import softmax_parts
from tapegraph.opcodes.operands import F64, I64, NEW, Acc, In, OptionalAcc, OptionalIn, Out, Ref, TensorType
from tapegraph.opcodes.primitives.expr import Constant, Expr, Literal, Operand, equal, exp, log, where
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.view import View, iota_along, splat
from tapegraph.opcodes.rules import common_dtype, require_shape
from tapegraph.opcodes.sizes import Shape, shapes_differ

# A reduction's position here is its code on the wire.
REDUCTIONS = ("none", "mean", "sum")
NONE, MEAN, SUM = range(3)


def weighted(weight: Expr, surprise: Expr) -> Expr:
    """Their product. A class of weight or probability 0 adds nothing, even if its logit is ``-inf``."""
    zero = Literal(0, weight.dtype)
    return where(equal(weight, zero), zero, weight * surprise)


class Loss(Instruction):
    reduction: I64

    def loss_shape(self, unreduced: Shape) -> Shape:
        if self.reduction not in (NONE, MEAN, SUM):
            raise ShapeError(f"the reduction is {self.reduction}, not 0 (none), 1 (mean) or 2 (sum)")
        return unreduced if self.reduction == NONE else ()

    def write_loss(self, emit: Lowering, loss: Ref, terms: Expr, weight: Operand) -> None:
        """``weight`` is what a mean divides by."""
        total = emit.reshape(terms if self.reduction == NONE else emit.sum(terms), loss.sizes)
        emit.write(loss, total / weight if self.reduction == MEAN else total)

    def term_gradient(self, dloss: View, weight: Operand) -> Expr:
        return dloss / weight if self.reduction == MEAN else dloss


class ElementLoss(Loss):
    """A loss with one term for each element of a prediction and a target of one shape."""

    x: In
    target: In

    def loss_type(self) -> TensorType:
        require_shape("the target", self.target, self.x.shape)
        return TensorType(self.loss_shape(self.x.shape), common_dtype(self.x, self.target))


@opcode(4900, "MSE_LOSS")
class MseLoss(ElementLoss):
    """``(x - target)**2``, reduced."""

    loss: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        return [self.loss_type()]

    def lower(self, emit: Lowering) -> None:
        error = emit.read(self.x) - emit.read(self.target)
        self.write_loss(emit, self.loss, error * error, self.x.count)

    def flops(self) -> int:
        return 3 * self.x.count


@opcode(4901, "MSE_LOSS_ND_BACKWARD", gradient_of=MseLoss)
class MseLossBackward(ElementLoss, Backward):
    """Adds ``2 * (x - target)`` times each term's gradient to ``dx``, and takes it from ``dtarget``."""

    dloss: In
    dx: OptionalAcc
    dtarget: OptionalAcc

    def lower(self, emit: Lowering) -> None:
        error = emit.read(self.x) - emit.read(self.target)
        slope = (error + error) * self.term_gradient(emit.read(self.dloss), self.x.count)
        for target, value in ((self.dx, slope), (self.dtarget, -slope)):
            if target is not None:
                emit.accumulate(target, value)


class OverClasses(Loss):
    """The parts of a loss over classes that both passes need. All of them keep the class axis, which is axis 1."""

    without_gradient = ("weight",)

    logits: In
    target: In
    weight: OptionalIn
    ignore_index: I64

    @property
    def has_labels(self) -> bool:
        return self.target.dtype in INTEGERS

    @property
    def classes(self) -> int:
        return self.logits.sizes[1]

    def loss_type(self) -> TensorType:
        if self.logits.rank < 2 or self.logits.shape[1] == 0:
            raise ShapeError(f"the logits {self.logits} need a batch axis and at least one class")
        batch, classes, *rest = self.logits.shape
        if shapes_differ(self.target.shape, (batch, *rest) if self.has_labels else self.logits.shape):
            raise ShapeError(
                f"the logits {self.logits} need int64 labels {(batch, *rest)} or probabilities "
                f"{self.logits.shape}, but the target {self.target.id!r} is {self.target.type}"
            )
        require_shape("the class weight", self.weight, (classes,))
        dtype = common_dtype(self.logits, self.weight, None if self.has_labels else self.target)
        return TensorType(self.loss_shape((batch, *rest)), dtype)

    def labels(self, emit: Lowering) -> Expr:
        return emit.checked_indices(self.target, self.classes, self.ignore_index).unsqueeze(1).to(INT64)

    def class_weights(self, emit: Lowering) -> View:
        weights = splat(1, self.logits.dtype, [self.classes]) if self.weight is None else emit.read(self.weight)
        return weights.unsqueeze(0, *range(2, self.logits.rank))

    def label_weights(self, emit: Lowering) -> Expr:
        labels = self.labels(emit)
        return where(equal(labels, self.ignore_index), 0, self.class_weights(emit).gather({1: labels}))

    def mean_divisor(self, emit: Lowering) -> Operand:
        if self.has_labels:
            return emit.reshape(emit.sum(self.label_weights(emit)), ())
        return self.logits.count // self.classes

    def sample_gradient(self, emit: Lowering, dloss: View) -> Expr:
        return self.term_gradient(dloss.unsqueeze(1) if dloss.rank else dloss, self.mean_divisor(emit))


class Classification(OverClasses):
    """What cross-entropy adds to those parts."""

    label_smoothing: F64

    def softmax_parts(self, emit: Lowering) -> tuple[View, View]:
        return softmax_parts(emit, emit.read(self.logits), 1)

    def smoothed(self, emit: Lowering) -> Expr:
        """The weighted target distribution, less the share that a label itself holds."""
        weights = self.class_weights(emit)
        even_share = self.label_smoothing / self.classes
        if self.has_labels:
            return where(equal(self.labels(emit), self.ignore_index), 0, weights * even_share)
        return weights * (emit.read(self.target) * (1 - self.label_smoothing) + even_share)


@opcode(4902, "CROSS_ENTROPY")
class CrossEntropy(Classification):
    """Cross-entropy of ``logits`` (batch, classes, ...) against integer labels or float probabilities.

    A class of probability or weight 0 adds nothing, even if its logit is ``-inf``.
    """

    loss: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        if not 0 <= self.label_smoothing <= 1:
            raise ShapeError(f"label_smoothing is {self.label_smoothing}, not between 0 and 1")
        return [self.loss_type()]

    def lower(self, emit: Lowering) -> None:
        logits = emit.read(self.logits)
        top, total = self.softmax_parts(emit)
        parts: list[Expr] = []
        if self.has_labels:
            surprise = log(total) - (logits.gather({1: self.labels(emit)}) - top)
            term = weighted(self.label_weights(emit), surprise)
            parts.append(weighted(Constant(1 - self.label_smoothing, term.dtype), term))
        if self.label_smoothing or not self.has_labels:
            parts.append(emit.sum(weighted(self.smoothed(emit), emit.compute(log(total)) - (logits - top)), [1]))
        self.write_loss(emit, self.loss, sum(parts[1:], parts[0]), self.mean_divisor(emit))

    def flops(self) -> int:
        return 4 * self.logits.count


@opcode(4903, "CROSS_ENTROPY_ND_BACKWARD", gradient_of=CrossEntropy)
class CrossEntropyBackward(Classification, Backward):
    """Adds the gradients of the logits and, if the target holds probabilities, of the target.

    A probability of 0 whose logit is ``-inf`` gets none.
    """

    dloss: In
    dlogits: OptionalAcc
    dtarget: OptionalAcc

    def lower(self, emit: Lowering) -> None:
        logits, dloss = emit.read(self.logits), emit.read(self.dloss)
        top, total = self.softmax_parts(emit)
        scale = self.sample_gradient(emit, dloss)
        if self.dlogits is not None:
            emit.accumulate(self.dlogits, self._logits_gradient(emit, exp(logits - top) / total, scale))
        if self.dtarget is not None:
            # An infinite slope at a probability of 0 would become NaN in the softmax that masked the same class.
            masked = equal(logits, -math.inf) & equal(emit.read(self.target), 0)
            surprise = where(masked, 0, log(total) - (logits - top))
            emit.accumulate(
                self.dtarget, weighted(scale * self.class_weights(emit) * (1 - self.label_smoothing), surprise)
            )

    def _logits_gradient(self, emit: Lowering, softmax: Expr, scale: Expr) -> Expr:
        if not self.has_labels:
            return scale * self._smoothed_slope(emit, softmax)
        labels = self.labels(emit)
        one_hot = equal(iota_along(1, softmax.shape), labels).to(softmax.dtype)
        slope = weighted(self.label_weights(emit) * (1 - self.label_smoothing), softmax - one_hot)
        if self.label_smoothing:
            slope += self._smoothed_slope(emit, softmax)
        return where(equal(labels, self.ignore_index), 0, scale * slope)

    def _smoothed_slope(self, emit: Lowering, softmax: Expr) -> Expr:
        distribution = self.smoothed(emit)
        return weighted(emit.sum(distribution, [1]), softmax) - distribution


@opcode(4904, "NLL_LOSS")
class NllLoss(OverClasses):
    """``-logits[label]`` of log-probabilities (batch, classes, ...), weighted by class and reduced."""

    loss: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        common_dtype(self.target, allowed=INTEGERS)
        return [self.loss_type()]

    def lower(self, emit: Lowering) -> None:
        terms = weighted(self.label_weights(emit), -emit.read(self.logits).gather({1: self.labels(emit)}))
        self.write_loss(emit, self.loss, terms, self.mean_divisor(emit))

    def flops(self) -> int:
        return 2 * self.target.count


@opcode(4905, "NLL_LOSS_BACKWARD", gradient_of=NllLoss)
class NllLossBackward(OverClasses, Backward):
    """Takes each sample's weighted gradient from ``dlogits`` at its label."""

    dloss: In
    dlogits: Acc

    def lower(self, emit: Lowering) -> None:
        labels = self.labels(emit)
        slope = -self.label_weights(emit) * self.sample_gradient(emit, emit.read(self.dloss))
        counted = emit.compute(where(equal(labels, self.ignore_index), 0, slope))
        emit.accumulate(self.dlogits, where(equal(iota_along(1, self.logits.sizes), labels), counted, 0))
