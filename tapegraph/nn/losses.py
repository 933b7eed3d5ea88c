"""Losses as layers. A ``weight`` is a tensor of the tape, such as ``tape.state`` gives."""

from dataclasses import KW_ONLY, dataclass

from tapegraph.nn.module import Module
from tapegraph.ops import losses
from tapegraph.ops.ctc import Lengths, ctc_loss
from tapegraph.ops.distances import cosine_similarity
from tapegraph.tensor import Tensor


@dataclass(eq=False, repr=False, kw_only=True)
class MSELoss(Module):
    """``tapegraph.mse_loss``."""

    reduction: str = "mean"

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return losses.mse_loss(input, target, reduction=self.reduction)


@dataclass(eq=False, repr=False, kw_only=True)
class L1Loss(Module):
    """``tapegraph.l1_loss``."""

    reduction: str = "mean"

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return losses.l1_loss(input, target, reduction=self.reduction)


@dataclass(eq=False, repr=False)
class _WeightedLoss(Module):
    weight: Tensor | None = None
    _: KW_ONLY
    reduction: str = "mean"


class BCELoss(_WeightedLoss):
    """``tapegraph.binary_cross_entropy``."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return losses.binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


@dataclass(eq=False, repr=False, kw_only=True)
class BCEWithLogitsLoss(_WeightedLoss):
    """``tapegraph.binary_cross_entropy_with_logits``."""

    pos_weight: Tensor | None = None

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return losses.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


@dataclass(eq=False, repr=False, kw_only=True)
class NLLLoss(_WeightedLoss):
    """``tapegraph.nll_loss``."""

    ignore_index: int = -100

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return losses.nll_loss(input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction)


@dataclass(eq=False, repr=False, kw_only=True)
class CrossEntropyLoss(_WeightedLoss):
    """``tapegraph.cross_entropy``."""

    ignore_index: int = -100
    label_smoothing: float = 0.0

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return losses.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


@dataclass(eq=False, repr=False)
class HuberLoss(Module):
    """``tapegraph.huber_loss``."""

    reduction: str = "mean"
    delta: float = 1.0

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return losses.huber_loss(input, target, self.reduction, self.delta)


@dataclass(eq=False, repr=False, kw_only=True)
class SmoothL1Loss(Module):
    """``tapegraph.smooth_l1_loss``."""

    reduction: str = "mean"
    beta: float = 1.0

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return losses.smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


@dataclass(eq=False, repr=False, kw_only=True)
class KLDivLoss(Module):
    """``tapegraph.kl_div``."""

    reduction: str = "mean"
    log_target: bool = False

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return losses.kl_div(input, target, reduction=self.reduction, log_target=self.log_target)


@dataclass(eq=False, repr=False)
class CTCLoss(Module):
    """``tapegraph.ctc_loss``."""

    blank: int = 0
    reduction: str = "mean"
    zero_infinity: bool = False

    def forward(self, log_probs: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths) -> Tensor:
        return ctc_loss(
            log_probs, targets, input_lengths, target_lengths, self.blank, self.reduction, self.zero_infinity
        )


@dataclass(eq=False, repr=False)
class CosineSimilarity(Module):
    """``tapegraph.cosine_similarity``."""

    dim: int = 1
    eps: float = 1e-8

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return cosine_similarity(x1, x2, self.dim, self.eps)
