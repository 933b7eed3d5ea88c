"""Scaled dot-product attention. The backward opcode recomputes the weights, so no command holds them."""

import math
from collections.abc import Sequence

from tapegraph.opcodes.dtypes import BOOL, INT32, INT64
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import Backward, Instruction, opcode
from tapegraph.opcodes.native.randomness import dropout_factor, require_probability
from tapegraph.opcodes.operands import F64, NEW, Bool, In, OptionalAcc, OptionalIn, Out, Ref, TensorType
from tapegraph.opcodes.primitives import attention
from tapegraph.opcodes.primitives.expr import minimum, not_equal, where
from tapegraph.opcodes.primitives.formula import flatten
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.nodes import ReduceOp
from tapegraph.opcodes.primitives.view import View, allocate, iota_along, splat
from tapegraph.opcodes.rules import common_dtype, require_broadcast, require_shape
from tapegraph.opcodes.sizes import Shape, broadcast_shapes, concrete, differ


class Attending(Instruction):
    """What the forward and the backward opcode agree on."""

    query: In
    key: In
    value: In
    mask: OptionalIn
    draw: OptionalIn
    scale: F64
    per_root: Bool
    causal: Bool
    grouped: Bool
    p: F64

    def scores_shape(self) -> Shape:
        """Check the three main operands, and give (..., queries, keys)."""
        query, key, value, fewest_axes = self.query, self.key, self.value, 3 if self.grouped else 2
        if min(query.rank, key.rank, value.rank) < fewest_axes or differ(key.shape[-1], query.shape[-1]):
            raise ShapeError(
                f"the query {query}, key {key} and value {value} need at least {fewest_axes} axes, "
                "and the first two as many features"
            )
        if differ(key.shape[-2], value.shape[-2]):
            raise ShapeError(f"the key {key} and the value {value} must be equally long")
        leading = [query.shape[:-2], key.shape[:-2], value.shape[:-2]]
        if self.grouped:
            heads = key.shape[-3]
            if heads == 0 or differ(query.shape[-3] % heads, 0) or differ(value.shape[-3], heads):
                raise ShapeError(f"the heads of {key} and {value} must be as many, and divide those of {query}")
            leading[1:] = [(*shape[:-1], 1) for shape in leading[1:]]
        return (*broadcast_shapes(*leading), query.shape[-2], key.shape[-2])

    def arranged(self, view: View) -> View:
        """With as many axes as the scores. Grouped heads take two: the key's head, and the place in its group."""
        view = view.unsqueeze(*range(len(self.scores_shape()) - view.rank))
        return view.split(view.rank - 3, min(self.key.sizes[-3], view.shape[-3])) if self.grouped else view

    def operands(self, emit: Lowering) -> tuple[View, View, View, attention.Scoring]:
        """The query, key and value with all the leading axes, and the scoring."""
        shape = self.arranged(splat(0, BOOL, concrete(self.scores_shape()))).shape
        query, key, value = (
            self.arranged(emit.in_memory(emit.read(ref))).broadcast((*shape[:-2], *ref.sizes[-2:]))
            for ref in (self.query, self.key, self.value)
        )
        mask = None if self.mask is None else self.arranged(emit.read(self.mask))
        reach, dropout = _reach(emit, mask, self.causal, shape), None
        if self.draw is not None:
            dropout = flatten([dropout_factor(emit, emit.read(self.draw), shape, self.p, query.dtype)], shape)
        scale = self.scale / math.sqrt(max(1, query.shape[-1])) if self.per_root else self.scale
        mask = None if mask is None else mask.broadcast(shape)
        return query, key, value, attention.Scoring(shape, scale, mask, self.causal, reach, dropout)

    def is_empty(self) -> bool:
        return not math.prod(concrete(self.scores_shape())) * self.value.sizes[-1]


def _reach(emit: Lowering, mask: View | None, causal: bool, shape: Sequence[int]) -> View | None:
    reach = iota_along(-2, shape, INT32) + 1 if causal else None
    if mask is not None:
        # Layers that share a mask share this reduction, which leaves out the axes that only repeat the mask.
        distinct = mask.unbroadcast(-1)
        visible = distinct if mask.dtype == BOOL else not_equal(distinct, -math.inf)
        masked = emit.reduce(ReduceOp.MAX, where(visible, iota_along(-1, shape, INT32) + 1, 0), [-1])
        reach = masked if reach is None else minimum(masked, reach)
    return None if reach is None else emit.in_memory(reach.to(INT64)).broadcast((*shape[:-1], 1))


def _laid_out_like(operand: View, features: int) -> View:
    """Heads that were cut from one matrix are then joined again without a copy. The features stay contiguous."""
    order = [axis for axis in operand.order if axis != operand.rank - 1]
    return allocate((*operand.shape[:-1], features), operand.dtype, [*order, operand.rank - 1])


@opcode(5400, "ATTENTION")
class Attention(Attending):
    """``y = dropout(softmax(query @ key.T * scale + mask)) @ value`` on (..., length, features).

    With ``per_root``, the scale is divided by the root of the features. A bool ``mask`` hides the keys where it is
    false, and ``causal`` those after the query's own position. A query with no key gives zeros. With ``grouped``,
    consecutive heads of the query, on the third axis from the end, share one of the key and the value.

    ``draw`` comes from ``RANDOM_DRAW``, and drops the weights as ``DROPOUT_ND`` would with ``p``. For each query,
    ``top`` is its largest logit and ``share`` is ``1 / sum(exp(logit - top))``. With no key or no result, both are 0.
    """

    y: Out = NEW
    top: Out = NEW
    share: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        shape, dtype = self.scores_shape(), common_dtype(self.query, self.key, self.value)
        if self.mask is not None:
            common_dtype(self.mask, allowed=[BOOL, dtype])
            require_broadcast(self.mask, Ref("the scores", shape, dtype))
        require_probability(self.p)
        if self.draw is not None:
            common_dtype(self.draw, allowed=[INT64])
            require_shape("the draw", self.draw, (2,))
        elif self.p:
            raise ShapeError(f"the probability p is {self.p}, but there is no draw")
        per_query = TensorType((*shape[:-1], 1), dtype)
        return [TensorType((*shape[:-1], self.value.shape[-1]), dtype), per_query, per_query]

    def lower(self, emit: Lowering) -> None:
        results = self.y, self.top, self.share
        if self.is_empty():
            for ref in results:
                emit.write(ref, splat(0, ref.dtype))
            return
        query, key, value, scoring = self.operands(emit)
        top, share = (allocate((*query.shape[:-1], 1), query.dtype) for _ in range(2))
        y = _laid_out_like(query, value.shape[-1])
        emit.append(attention.Attention(emit.commands, query, key, value, scoring, top, share, y))
        for ref, view in zip(results, (y, top, share), strict=True):
            emit.write(ref, emit.reshape(view, ref.sizes))

    def flops(self) -> int:
        return math.prod(concrete(self.scores_shape())) * (2 * (self.query.sizes[-1] + self.value.sizes[-1]) + 5)


@opcode(5401, "ATTENTION_BACKWARD", gradient_of=Attention)
class AttentionBackward(Attending, Backward):
    """Adds the gradients of ``ATTENTION``."""

    dy: In
    y: In
    top: In
    share: In
    dquery: OptionalAcc
    dkey: OptionalAcc
    dvalue: OptionalAcc
    dmask: OptionalAcc

    def lower(self, emit: Lowering) -> None:
        if self.is_empty():
            return
        query, key, value, scoring = self.operands(emit)
        dy, y, top, share = (
            self.arranged(emit.in_memory(emit.read(ref))) for ref in (self.dy, self.y, self.top, self.share)
        )
        dquery, dkey, dvalue = (_laid_out_like(view, view.shape[-1]) for view in (query, key, value))
        dlogits = None if self.dmask is None else allocate(scoring.shape, query.dtype)
        given = query, key, value, scoring, top, share, dy, emit.sum(dy * y, [-1])
        emit.append(attention.AttentionGradient(emit.commands, *given, dquery, dkey, dvalue, dlogits))
        for ref, view in ((self.dquery, dquery), (self.dkey, dkey), (self.dvalue, dvalue), (self.dmask, dlogits)):
            if ref is not None and view is not None:
                total = emit.sum_to(view, self.arranged(splat(0, ref.dtype, ref.sizes)).shape)
                emit.accumulate(ref, emit.reshape(total, ref.sizes))

    def flops(self) -> int:
        return 2 * super().flops()
