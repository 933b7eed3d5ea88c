"""Losses over classes."""

from tapegraph.onnx.node import Node, Results, reads
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.native.losses import REDUCTIONS
from tapegraph.ops.activations import log_softmax
from tapegraph.ops.losses import nll_loss

# A command always ignores some label. With this one, a stray -100 is an error, as it is in ONNX.
_NO_LABEL = -(2**31)


@reads("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", reduction=REDUCTIONS)
def loss_over_classes(node: Node) -> Results:
    scores, ignored = node.tensor(), _NO_LABEL if node["ignore_index"] is None else node["ignore_index"]
    if scores.ndim < 2:
        raise ShapeError(f"the scores {scores._ref} need an axis for the samples and one for the classes")
    # log_softmax keeps the digits of a loss near 0, which cross_entropy rounds away.
    logs = log_softmax(scores, 1) if node.operator == "SoftmaxCrossEntropyLoss" else scores
    return nll_loss(logs, node.tensor(1), node.optional(2), ignore_index=ignored, reduction=node["reduction"]), logs
