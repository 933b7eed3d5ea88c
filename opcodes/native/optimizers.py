"""Optimizer updates, with PyTorch's maths. The rate and the step are tensors, so they move between runs."""

import math
from collections.abc import Sequence

from tapegraph.opcodes.dtypes import INT64
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import Instruction, opcode
from tapegraph.opcodes.operands import F64, Bool, In, InOut, OptionalInOut, Ref, Role, TensorType
from tapegraph.opcodes.primitives.expr import Constant, Expr, apply, equal, log, maximum, sqrt, where
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.rules import common_dtype, require_shape


@opcode(5000, "COUNT_STEP")
class CountStep(Instruction):
    """``step += 1``."""

    stops_gradient = True

    step: InOut

    def infer(self) -> Sequence[TensorType]:
        common_dtype(self.step, allowed=[INT64])
        return ()

    def lower(self, emit: Lowering) -> None:
        emit.write(self.step, emit.read(self.step) + 1)


class Update(Instruction):
    """One parameter's update. ``step`` counts that parameter's updates from 1, and has already been advanced."""

    stops_gradient = True

    parameter: InOut
    grad: In
    lr: In
    step: In
    weight_decay: F64
    maximize: Bool

    def infer(self) -> Sequence[TensorType]:
        alike = [*self.refs(Role.UPDATE), self.grad]
        common_dtype(*alike)
        for ref in alike:
            require_shape("the gradient or state", ref, self.parameter.shape)
        common_dtype(self.lr)
        common_dtype(self.step, allowed=[INT64])
        require_shape("the learning rate", self.lr, ())
        require_shape("the step", self.step, ())
        return ()

    @property
    def counted_state(self) -> Ref | None:
        """The state whose number of updates ``step`` has to be. None if the result never depends on ``step``."""
        return None

    def rate(self, emit: Lowering) -> Expr:
        return emit.read(self.lr).to(self.parameter.dtype)

    def factor(self, emit: Lowering, momentum: float | Ref) -> float | Expr:
        """A momentum, which is a setting, or a tensor where a scheduler cycles it."""
        return emit.read(momentum).to(self.parameter.dtype) if isinstance(momentum, Ref) else momentum

    def descent_gradient(self, emit: Lowering, penalize: bool = True) -> Expr:
        grad = -emit.read(self.grad) if self.maximize else emit.read(self.grad)
        return grad + self.weight_decay * emit.read(self.parameter) if self.weight_decay and penalize else grad


@opcode(5001, "SGD_STEP")
class SgdStep(Update):
    """``torch.optim.SGD``. Without a ``momentum_buffer`` there is no momentum."""

    momentum_buffer: OptionalInOut
    momentum: F64
    dampening: F64
    nesterov: Bool

    @property
    def counted_state(self) -> Ref | None:
        return self.momentum_buffer

    def lower(self, emit: Lowering) -> None:
        direction = grad = self.descent_gradient(emit)
        if self.momentum_buffer is not None:
            momentum = self.factor(emit, self.momentum)
            velocity = momentum * emit.read(self.momentum_buffer) + (1 - self.dampening) * grad
            if self.dampening:  # The first step is not dampened.
                velocity = where(equal(emit.read(self.step), 1), grad, velocity)
            velocity = emit.compute(velocity)
            emit.write(self.momentum_buffer, velocity)
            direction = grad + momentum * velocity if self.nesterov else velocity
        emit.write(self.parameter, emit.read(self.parameter) - self.rate(emit) * direction)

    def flops(self) -> int:
        return (2 if self.momentum_buffer is None else 5) * self.parameter.count


def bias_correction(beta: float | Expr, step: Expr) -> Expr:
    """``1 - beta**step``. Written so, it would lose four of float32's seven digits for a beta of 0.999."""
    if isinstance(beta, Expr):
        return -apply("expm1", step * log(beta))
    return -apply("expm1", step * math.log(beta)) if beta else Constant(1, step.dtype)


@opcode(5002, "ADAM_STEP")
class AdamStep(Update):
    """``torch.optim.Adam``; ``AdamW`` if the decay is ``decoupled``; AMSGrad with a ``max_exp_avg_sq``."""

    exp_avg: InOut
    exp_avg_sq: InOut
    max_exp_avg_sq: OptionalInOut
    beta1: F64
    beta2: F64
    eps: F64
    decoupled: Bool

    @property
    def counted_state(self) -> Ref | None:
        return self.exp_avg

    def infer(self) -> Sequence[TensorType]:
        if not (0 <= self.beta1 < 1 and 0 <= self.beta2 < 1):
            raise ShapeError(f"the betas {self.beta1, self.beta2} must be at least 0 and below 1")
        return super().infer()

    def lower(self, emit: Lowering) -> None:
        step, rate = emit.read(self.step).to(self.parameter.dtype), self.rate(emit)
        beta1 = self.factor(emit, self.beta1)
        step_size, unbias = emit.compute_all(
            [rate / bias_correction(beta1, step), 1 / sqrt(bias_correction(self.beta2, step))]
        )
        grad = self.descent_gradient(emit, penalize=not self.decoupled)
        mean = emit.compute(beta1 * emit.read(self.exp_avg) + (1 - beta1) * grad)
        square = emit.compute(self.beta2 * emit.read(self.exp_avg_sq) + (1 - self.beta2) * grad * grad)
        emit.write(self.exp_avg, mean)
        emit.write(self.exp_avg_sq, square)
        if self.max_exp_avg_sq is not None:
            square = emit.compute(maximum(square, emit.read(self.max_exp_avg_sq)))
            emit.write(self.max_exp_avg_sq, square)
        parameter: Expr = emit.read(self.parameter)
        if self.decoupled and self.weight_decay:
            parameter *= 1 - rate * self.weight_decay
        emit.write(self.parameter, parameter - step_size * mean / (sqrt(square) * unbias + self.eps))

    def flops(self) -> int:
        return 13 * self.parameter.count


@opcode(5003, "RMSPROP_STEP")
class RmspropStep(Update):
    """``torch.optim.RMSprop``: centred with a ``grad_avg``, and with momentum with a ``momentum_buffer``."""

    square_avg: InOut
    grad_avg: OptionalInOut
    momentum_buffer: OptionalInOut
    alpha: F64
    eps: F64
    momentum: F64

    def lower(self, emit: Lowering) -> None:
        grad = self.descent_gradient(emit)
        variance: Expr = emit.compute(self.alpha * emit.read(self.square_avg) + (1 - self.alpha) * grad * grad)
        emit.write(self.square_avg, variance)
        if self.grad_avg is not None:
            mean = emit.compute(self.alpha * emit.read(self.grad_avg) + (1 - self.alpha) * grad)
            emit.write(self.grad_avg, mean)
            variance -= mean * mean
        direction = grad / (sqrt(variance) + self.eps)
        if self.momentum_buffer is not None:
            direction = emit.compute(self.factor(emit, self.momentum) * emit.read(self.momentum_buffer) + direction)
            emit.write(self.momentum_buffer, direction)
        emit.write(self.parameter, emit.read(self.parameter) - self.rate(emit) * direction)

    def flops(self) -> int:
        return 9 * self.parameter.count


def _check_momentum(momentum: Ref) -> None:
    common_dtype(momentum)
    require_shape("the momentum", momentum, ())


@opcode(5300, "SGD_CYCLED_STEP")
class SgdCycledStep(SgdStep):
    """``SGD_STEP`` with its momentum in a tensor, which a scheduler changes."""

    momentum: In  # type: ignore[assignment]

    def infer(self) -> Sequence[TensorType]:
        _check_momentum(self.momentum)
        return super().infer()


@opcode(5301, "ADAM_CYCLED_STEP")
class AdamCycledStep(AdamStep):
    """``ADAM_STEP`` with its first beta in a tensor, which a scheduler changes."""

    beta1: In  # type: ignore[assignment]

    def infer(self) -> Sequence[TensorType]:
        _check_momentum(self.beta1)
        if not 0 <= self.beta2 < 1:
            raise ShapeError(f"the second beta {self.beta2} must be at least 0 and below 1")
        return Update.infer(self)


@opcode(5302, "RMSPROP_CYCLED_STEP")
class RmspropCycledStep(RmspropStep):
    """``RMSPROP_STEP`` with its momentum in a tensor, which a scheduler changes."""

    momentum: In  # type: ignore[assignment]

    def infer(self) -> Sequence[TensorType]:
        _check_momentum(self.momentum)
        return super().infer()
