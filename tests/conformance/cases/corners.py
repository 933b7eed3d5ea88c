"""Clamping, losses with masked classes, and the gradient of many parts of one tensor."""

import numpy as np
from scipy.special import log_softmax

import tapegraph as tg
from tapegraph.opcodes.native.clamping import InclusiveClamp
from tapegraph.tensor import emitted
from tests.conformance.case import Formula

ROWS = np.array([[4, 0], [4, 2], [1, 4]])
MASKED = np.array([[-np.inf, 0.5, 0], [2, -np.inf, -np.inf]])
CHANCES = np.array([[0, 0.25, 0.75], [1, 0, 0]])


def parts(name, function, *inputs):
    """The function is written alike for tensors and arrays."""
    return Formula(name, function, function, inputs)


CASES = [
    Formula("clamp to numbers", lambda x: tg.clamp(x, -0.5, 0.75), lambda x: np.clip(x, -0.5, 0.75), ((5, 4),)),
    Formula("clamp to tensors", tg.clamp, np.clip, ((9, 4), (4,), (9, 1))),
    Formula(
        "clamp with the slope 1 at its bounds",
        lambda x, low, high: emitted(InclusiveClamp, x=x, low=low, high=high),
        np.clip,
        ((9, 4), (4,), (9, 1)),
    ),
    Formula(
        "masked classes of probability 0",
        lambda x, target: tg.cross_entropy(x, target, reduction="none"),
        lambda x, target: -np.sum(target * log_softmax(x, 1), 1, where=target > 0),
        (MASKED, CHANCES),
        constant=(0, 1),
    ),
    Formula(
        "infinite logits that are right",
        lambda x, target: tg.binary_cross_entropy_with_logits(x, target, reduction="none"),
        lambda x, target: np.logaddexp(0, np.where(target, -x, x)),
        (np.array([-np.inf, np.inf, 0.5]), np.array([0.0, 1, 1])),
        constant=(0, 1),
    ),
    parts("slices that tile", lambda x: x[:, 0] * x[:, 1] * x[:, 2], (2, 3, 5)),
    parts("slices with gaps and steps", lambda x: x[0, ::3] * x[0, 7::-3] * x[2, -3:], (4, 9)),
    parts(
        "slices that overlap", lambda x: x[1:3, :2] * x[2:4, 1:3] * x[1:3, :2] * x[2:0:-1, 1:3] + x[:0].sum(), (6, 5)
    ),
    parts(
        "lookups in one table", lambda x, rows: x[rows[0]] * x[rows[1]] * x[rows[2, 0]] * x[rows[2, 1]], (9, 3), ROWS
    ),
]
