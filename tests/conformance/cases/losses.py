import numpy as np

import tapegraph as tg
from tests.conformance.case import Formula, batched

LABELS = np.array([2, 0, -100, 4, 4, 1, 3])
CLASS_WEIGHTS = np.array([0.5, 2, 1, 0.25, 3])
CHANCES = np.linspace(0.01, 0.97, 20).reshape(4, 5)


def reduced(terms, reduction, weight=None):
    if reduction == "none":
        return terms
    return terms.sum() / (1 if reduction == "sum" else terms.size if weight is None else weight)


def cross_entropy(logits, target, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0):
    axis = min(1, logits.ndim - 1)
    logits = np.moveaxis(logits, axis, -1)
    classes = logits.shape[-1]
    weight = np.ones(classes) if weight is None else weight
    surprise = np.logaddexp.reduce(logits, axis=-1, keepdims=True) - logits
    if target.dtype.kind == "f":
        chosen, counted, divisor = np.moveaxis(target, axis, -1), True, None
    else:
        chosen, counted = target[..., None] == np.arange(classes), target != ignore_index
        divisor = np.sum((chosen * weight).sum(-1) * counted)
    distribution = (1 - label_smoothing) * chosen + label_smoothing / classes
    return reduced((weight * distribution * surprise).sum(-1) * counted, reduction, divisor)


def cross_entropy_case(name, logits, target, *weight, **settings):
    pair = (batched(logits), batched(target)) if len(logits) > 1 else (logits, target)
    return Formula(
        f"cross_entropy {name}",
        lambda *tensors: tg.cross_entropy(*tensors, **settings),
        lambda *arrays: cross_entropy(*arrays, **settings),
        (*pair, *weight),
        constant=(2,),
    )


def mse_case(reduction):
    return Formula(
        f"mse_loss {reduction}",
        lambda x, target: tg.mse_loss(x, target, reduction=reduction),
        lambda x, target: reduced((x - target) ** 2, reduction),
        (batched((5, 7)), batched((5, 7))),
    )


def binary_cross_entropy(x, target, pos_weight=1):
    return -(pos_weight * target * np.log(x) + (1 - target) * np.log1p(-x)).mean()


CASES = [
    *map(mse_case, ("mean", "sum", "none")),
    cross_entropy_case("mean", (7, 5), LABELS),
    cross_entropy_case("weighted and smoothed", (7, 5), LABELS, CLASS_WEIGHTS, label_smoothing=0.2),
    cross_entropy_case("ignoring a class", (6, 5), np.int32([0, 1, 2, 3, 4, 1]), ignore_index=1, reduction="sum"),
    cross_entropy_case("for each pixel", (2, 3, 4, 5), np.arange(40).reshape(2, 4, 5) % 3, reduction="none"),
    cross_entropy_case("of one sample", (40,), np.array(33)),
    cross_entropy_case("against probabilities", (4, 5), np.linspace(0, 0.4, 20).reshape(4, 5), CLASS_WEIGHTS),
    Formula(
        "nll_loss",
        lambda x, labels, weight: tg.nll_loss(tg.log_softmax(x, 1), labels, weight),
        cross_entropy,
        (batched((7, 5)), batched(LABELS), CLASS_WEIGHTS),
        constant=(2,),
    ),
    Formula("l1_loss", tg.l1_loss, lambda x, target: abs(x - target).mean(), (batched((5, 7)), batched((5, 7)))),
    Formula(
        "binary_cross_entropy",
        tg.binary_cross_entropy,
        binary_cross_entropy,
        (batched(CHANCES), batched(CHANCES[::-1] ** 2)),
    ),
    Formula(
        "binary_cross_entropy_with_logits",
        lambda x, target, pos_weight: tg.binary_cross_entropy_with_logits(x, target, pos_weight=pos_weight),
        lambda x, target, pos_weight: binary_cross_entropy(1 / (1 + np.exp(-x)), target, pos_weight),
        (batched((4, 5)), batched(CHANCES), CLASS_WEIGHTS),
        constant=(2,),
    ),
]
