"""Replaces attention that an imported program spells out by one command, which stores no scores."""

import math
from collections.abc import Mapping
from functools import partial

from tapegraph.importing.attention_patterns import Bias, Factor, Fill, Finder, Logits, SpelledOut, Zeroed
from tapegraph.importing.dataflow import Dataflow
from tapegraph.importing.rerecording import record_again
from tapegraph.opcodes.dart.memory import Copy
from tapegraph.opcodes.dtypes import BOOL, INT64
from tapegraph.opcodes.native.attention import Attention
from tapegraph.opcodes.native.randomness import RandomDraw
from tapegraph.opcodes.sizes import Shape
from tapegraph.ops import reductions
from tapegraph.ops.choices import where
from tapegraph.ops.creation import full, zeros_like
from tapegraph.recorder import Recorder
from tapegraph.runtime.verifier import decoded
from tapegraph.tape import Tape, data_of
from tapegraph.tensor import Tensor, optional_ref


def fuse_attention(tape: Tape, program: str, numbers: Mapping[str, float] = {}) -> None:
    """``numbers`` has the state that may be taken as a constant where it is filled in, by id."""
    data = data_of(tape)
    source = decoded(data, data.program(program))
    flow = Dataflow(source, numbers)
    found = ((command.position, Finder(flow).attention(command.instruction)) for command in flow.commands)
    if substitutes := {position: partial(_record, each) for position, each in found if each}:
        record_again(tape, source, flow.commands, substitutes=substitutes)
        # Only the last product of each was replaced, and the commands that led to it are now unused.
        source = decoded(data, data.program(program))
        record_again(tape, source, Dataflow(source).commands)


def _record(found: SpelledOut, recorder: Recorder) -> None:
    logits, zeroed, dropout, product = found
    query, key, mask = _operands(logits, recorder)
    value = _regrouped(Tensor(recorder, product.b), product.y.shape[:-2], query.shape[:-2])
    if mask is not None and logits.has_finite_fill:
        # A row that is all one finite value weighs all keys alike and passes no gradient, as a query of zeros does.
        has_key = _has_key(mask)
        query, mask = where(has_key, query, 0), mask | ~has_key
    command = Attention(
        query=query._ref,
        key=key._ref,
        value=value._ref,
        mask=optional_ref(mask),
        draw=None if dropout is None else recorder.emit(RandomDraw(stream=dropout.stream)).y,
        scale=logits.scale,
        per_root=False,
        causal=False,
        grouped=False,
        p=0.0 if dropout is None else dropout.p,
    )
    command = recorder.emit(command)
    y, share = Tensor(recorder, command.y), Tensor(recorder, command.share)
    if zeroed is Zeroed.NAN_ROWS:
        y = where(share != share, 0, y)
    elif zeroed is Zeroed.NO_ROWS and mask is not None and not logits.has_finite_fill:
        # The command gives zeros for a row of -inf, and a softmax NaN. A free number of keys may turn out to be 0.
        y = where(_has_key(mask) | (full((), key.shape[-2], dtype=INT64) == 0), y, math.nan)
    recorder.emit(Copy(x=y._ref, y=product.y))


def _operands(logits: Logits, recorder: Recorder) -> tuple[Tensor, Tensor, Tensor | None]:
    """The query, key and mask. Their matrices are grouped as at the last step, so that its mask stays small."""
    leading = logits.steps[-1].leading if logits.steps else logits.leading
    query, key = Tensor(recorder, logits.query), Tensor(recorder, logits.transposed_key).transpose(-1, -2)
    query, key, mask = _regrouped(query, logits.leading, leading), _regrouped(key, logits.leading, leading), None
    if query.shape[:-2] != leading:
        query = query.expand(*leading, *query.shape[-2:])
    for step in logits.steps:
        operand = _regrouped(Tensor(recorder, step.ref), step.leading, leading)
        if isinstance(step, Factor):
            query = query / operand if step.divides else query * operand
        else:
            mask = _joined(mask, step, operand)
    return query, key, mask


def _joined(mask: Tensor | None, step: Bias | Fill, operand: Tensor) -> Tensor:
    """The mask that does what an earlier one and this step do."""
    if isinstance(step, Fill):
        visible = ~operand if step.inverted else operand
        return visible if mask is None else mask & visible if mask.dtype == BOOL else where(visible, mask, -math.inf)
    bias = operand if step.value == 1 else operand * step.value
    if mask is None:
        return bias
    return (where(mask, zeros_like(mask, dtype=bias.dtype), -math.inf) if mask.dtype == BOOL else mask) + bias


def _has_key(mask: Tensor) -> Tensor:
    visible = mask if mask.dtype == BOOL else mask != -math.inf
    return reductions.any(visible, -1, keepdim=True) if visible.ndim else visible


def _regrouped(x: Tensor, old: Shape, new: Shape) -> Tensor:
    """What broadcasts to matrices with the leading axes ``old``, for the same matrices reshaped to ``new``."""
    if old == new or x.ndim <= 2:
        return x
    return x.expand(*old, *x.shape[-2:]).reshape(*new, *x.shape[-2:])
