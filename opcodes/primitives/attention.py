"""Attention and its gradient, as composite nodes. A back end with kernels for them need not store the scores.

All views have the same leading axes, by broadcasting. The forward pass leaves two numbers for each query, from which
the backward pass recomputes any of its weights: ``exp(logit - top) * share``. Their log-sum-exp alone would not do,
because a huge ``top``, as of a row that a finite mask hides, would swallow the logarithm.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tapegraph.opcodes.dtypes import BOOL, INT32
from tapegraph.opcodes.primitives.builder import Builder
from tapegraph.opcodes.primitives.expr import Expr, equal, exp, where
from tapegraph.opcodes.primitives.formula import Map
from tapegraph.opcodes.primitives.nodes import Composite, Node, ReduceOp, over_row
from tapegraph.opcodes.primitives.view import View, allocate, iota_along


class Scoring(NamedTuple):
    """What happens between the products of queries and keys, and the weights. Its shape is (..., queries, keys)."""

    shape: tuple[int, ...]
    scale: float
    # A bool mask hides the keys where it is false, and a float one is added.
    mask: View | None
    causal: bool
    # For each query, as int64 (..., queries, 1): all keys from this one on are hidden, so a kernel may skip them.
    reach: View | None
    # What dropout multiplies each weight by.
    dropout: Map | None

    def logits(self, products: Expr) -> Expr:
        logits = products * self.scale
        if self.mask is not None:
            logits = where(self.mask, logits, -math.inf) if self.mask.dtype == BOOL else logits + self.mask
        if self.causal:
            query, key = (iota_along(axis, self.shape, INT32) for axis in (-2, -1))
            logits = where(key <= query, logits, -math.inf)
        return logits

    def dropped(self, weights: Expr) -> Expr:
        return weights if self.dropout is None else weights * self.dropout.expressions()[0]

    @property
    def views(self) -> list[View]:
        given = [view for view in (self.mask, self.reach) if view is not None]
        return [*given, *(self.dropout.inputs if self.dropout else ())]


def finite_top(top: Expr) -> Expr:
    """What is taken off a row's logits. A row that is all hidden then has weights of 0, and not NaN."""
    return where(equal(top, -math.inf), 0, top)


def share_of(total: Expr) -> Expr:
    return where(equal(total, 0), 0, 1 / total)


@dataclass(frozen=True, eq=False)
class AttentionPass(Composite):
    """What both passes have. ``top`` and ``share`` are (..., queries, 1)."""

    query: View
    key: View
    value: View
    scoring: Scoring
    top: View
    share: View

    # The operands of its products. If they are bfloat16, the weights are rounded to that too.
    factors: ClassVar[tuple[str, ...]] = "query", "key", "value"

    def _softmax(self, emit: Builder, top: View, share: View) -> Expr:
        """The weights before dropout. It fills ``top`` and ``share``."""
        logits = emit.compute(self.scoring.logits(emit.matmul(self.query, self.key.transposed())))
        emit.store(top, finite_top(emit.reduce(ReduceOp.MAX, logits, [-1])))
        emit.store(share, share_of(emit.sum(exp(logits - top), [-1])))
        return exp(logits - top) * share


@dataclass(frozen=True, eq=False)
class Attention(AttentionPass):
    output: View

    kernel = "attention"

    @property
    def inputs(self) -> list[View]:
        return [self.query, self.key, self.value, *self.scoring.views]

    @property
    def outputs(self) -> list[View]:
        return [self.output, self.top, self.share]

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.scoring.shape) * (self.query.shape[-1] + self.value.shape[-1])

    def decompose(self) -> list[Node]:
        emit = Builder(self.commands)
        kept = self.scoring.dropped(self._softmax(emit, self.top, self.share))
        emit.store(self.output, emit.matmul(emit.compute(kept.to(self.value.dtype)), self.value))
        return emit.nodes


@dataclass(frozen=True, eq=False)
class AttentionGradient(AttentionPass):
    """Each gradient has all the leading axes, even those along which its operand is broadcast."""

    doutput: View
    # For each query, the sum of ``output * doutput``. That equals the mean of the weights' gradient under the weights,
    # which must be taken instead if the products round: where one key has all the weight, the two have to cancel.
    drift: View | None
    dquery: View
    dkey: View
    dvalue: View
    # Only for a mask that is trained.
    dlogits: View | None

    kernel = "attention_gradient"
    factors = *AttentionPass.factors, "doutput"

    @property
    def inputs(self) -> list[View]:
        given = [self.query, self.key, self.value, *self.scoring.views, self.top, self.share, self.doutput]
        return given if self.drift is None else [*given, self.drift]

    @property
    def outputs(self) -> list[View]:
        return [view for view in (self.dquery, self.dkey, self.dvalue, self.dlogits) if view is not None]

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.scoring.shape) * (3 * self.query.shape[-1] + 2 * self.value.shape[-1])

    def weights_and_slopes(self, products: Expr, dweights: Expr) -> tuple[Expr, Expr]:
        """The weights after dropout and the logits' gradient, from ``query @ key.T`` and ``doutput @ value.T``."""
        weights, dweights = exp(self.scoring.logits(products) - self.top) * self.share, self.scoring.dropped(dweights)
        drift = over_row(ReduceOp.SUM, weights * dweights) if self.drift is None else self.drift
        return self.scoring.dropped(weights).to(self.value.dtype), (weights * (dweights - drift)).to(self.key.dtype)

    def decompose(self) -> list[Node]:
        """It takes nothing from the forward pass, whose products may be rounded differently."""
        emit = Builder(self.commands)
        softmax = emit.compute(self._softmax(emit, *(allocate(self.top.shape, self.top.dtype) for _ in range(2))))
        dweights = emit.compute(self.scoring.dropped(emit.matmul(self.doutput, self.value.transposed())))
        drift = emit.sum(softmax * dweights, [-1])
        weights = emit.compute(self.scoring.dropped(softmax).to(self.value.dtype))
        slopes = emit.compute((softmax * (dweights - drift)).to(self.key.dtype))
        if self.dlogits is not None:
            emit.store(self.dlogits, slopes)
        emit.store(self.dvalue, emit.matmul(weights.transposed(), self.doutput))
        emit.store(self.dquery, emit.matmul(slopes, self.key) * self.scoring.scale)
        emit.store(self.dkey, emit.matmul(slopes.transposed(), self.query) * self.scoring.scale)
        return emit.nodes
