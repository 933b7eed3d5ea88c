"""Loss functions. ``reduction`` is ``"mean"``, ``"sum"`` or ``"none"``."""

import math

from tapegraph.arguments import as_choice, as_float, as_int
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.native import binary_losses, losses
from tapegraph.opcodes.rules import common_dtype, require_broadcast, require_shape
from tapegraph.ops.choices import clamp, where
from tapegraph.ops.functions import exp, log
from tapegraph.tensor import Tensor, emitted, recorder_of, required


def _reduction(name: str) -> int:
    return as_choice(name, losses.REDUCTIONS, "the reduction")


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """``(input - target)**2``. The shapes must be equal: broadcasting here is nearly always a mistake."""
    return emitted(losses.MseLoss, x=input, target=target, reduction=_reduction(reduction))


def _checked_target(input: Tensor, target: Tensor, *weights: Tensor | None) -> Tensor:
    require_shape("the target", required(target)._ref, required(input).shape)
    common_dtype(input._ref, target._ref)
    for weight in weights:
        if weight is not None:
            require_broadcast(required(weight)._ref, input._ref)
    recorder = recorder_of(input, target)
    return target if target.shape == input.shape else Tensor(recorder, recorder.with_shape(target._ref, input.shape))


def _reduced(terms: Tensor, weight: Tensor | None, reduction: str) -> Tensor:
    code = _reduction(reduction)
    terms = terms if weight is None else terms * weight
    return terms if code == losses.NONE else terms.mean() if code == losses.MEAN else terms.sum()


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """``abs(input - target)``. The shapes must be equal."""
    target = _checked_target(input, target)
    return _reduced(abs(input - target), None, reduction)


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """Of probabilities. Each logarithm is at least -100, and an input outside [0, 1] gives NaN."""
    target = _checked_target(input, target, weight)
    return _reduced(emitted(binary_losses.BinaryCrossEntropy, x=input, target=target), weight, reduction)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """Of logits, however large. ``pos_weight`` multiplies the positive examples' terms."""
    target = _checked_target(input, target, weight, pos_weight)
    terms = emitted(binary_losses.BinaryCrossEntropyLogits, x=input, target=target, pos_weight=pos_weight)
    return _reduced(terms, weight, reduction)


def _over_classes(
    kind: type[losses.OverClasses], input: Tensor, target: Tensor, ignore_index: int, reduction: str, **more: object
) -> Tensor:
    single = required(input).ndim == 1
    loss = emitted(
        kind,
        logits=input.unsqueeze(0) if single else input,
        target=required(target).unsqueeze(0) if single else target,
        reduction=_reduction(reduction),
        ignore_index=as_int(ignore_index, "ignore_index"),
        **more,
    )
    return loss.reshape() if single and loss.ndim else loss


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Of logits (classes,) or (batch, classes, ...), against integer labels or float probabilities."""
    smoothing = as_float(label_smoothing, "label_smoothing")
    return _over_classes(
        losses.CrossEntropy, input, target, ignore_index, reduction, weight=weight, label_smoothing=smoothing
    )


def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """Of log-probabilities (classes,) or (batch, classes, ...), against integer labels."""
    return _over_classes(losses.NllLoss, input, target, ignore_index, reduction, weight=weight)


def _huber_terms(input: Tensor, target: Tensor, width: float) -> Tensor:
    distance = abs(input - target)
    # The parabola sees only its own part, so that an infinite distance still has a slope.
    inner = clamp(distance, max=width)
    return where(distance < width, 0.5 * inner**2, width * (distance - 0.5 * width))


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    """``d**2 / 2`` for a distance ``d`` below ``delta``, and ``delta * (d - delta / 2)`` beyond. Shapes are equal."""
    if not as_float(delta, "delta") > 0:
        raise ShapeError(f"huber_loss: delta must be above 0, not {delta}")
    return _reduced(_huber_terms(input, _checked_target(input, target, weight), float(delta)), weight, reduction)


def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """``huber_loss`` with ``delta=beta``, divided by ``beta``. For 0 it is ``l1_loss``."""
    if not as_float(beta, "beta") >= 0:
        raise ShapeError(f"smooth_l1_loss: beta must be at least 0, not {beta}")
    if beta == 0:
        return l1_loss(input, target, reduction=reduction)
    return _reduced(_huber_terms(input, _checked_target(input, target), float(beta)) / float(beta), None, reduction)


def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """``target * (log(target) - input)``, for log-probabilities ``input``. A target of probability 0 adds nothing.

    The reduction ``"batchmean"`` divides the sum by the size of the first axis, which gives the divergence.
    """
    as_choice(reduction, (*losses.REDUCTIONS, "batchmean"), "the reduction")
    absent = required(target) == (-math.inf if log_target else 0)
    chances, logs = (exp(target), target) if log_target else (target, log(where(absent, 1, target)))
    terms = chances * where(absent, 0, logs - required(input))
    if reduction == "batchmean":
        return terms.sum() / input.shape[0] if input.ndim else terms.sum()
    return _reduced(terms, None, reduction)
