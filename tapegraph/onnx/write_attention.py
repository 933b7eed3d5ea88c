"""Attention, spelled out: ONNX's own operator needs a later opset, and has no dropout and only four axes."""

import math

from tapegraph.onnx.builder import Builder, Term, Written, writes
from tapegraph.onnx.write_elementwise import dropped
from tapegraph.opcodes.dtypes import BOOL, FLOAT64
from tapegraph.opcodes.native.attention import Attention
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.sizes import larger


@writes(Attention)
def attention(builder: Builder, command: Attention) -> Written:
    logits, shape = _logits(builder, command), command.scores_shape()
    top = logits.reduce("ReduceMax", [-1])
    has_no_key = top.apply("Equal", -math.inf)
    weights = has_no_key.where(0, logits.apply("Softmax", axis=-1))
    if command.draw is not None:
        weights, _ = dropped(builder, weights, shape, command.p)
    share = 1 / (logits - top).apply("Exp").reduce("ReduceSum", [-1])
    statistics = [has_no_key.where(0, each).expand(command.top.shape) for each in (top, share)]
    return weights @ _for_each_head(builder, command, command.value), *statistics


def _logits(builder: Builder, command: Attention) -> Term:
    key, rank = _for_each_head(builder, command, command.key), command.key.rank
    logits = builder.read(command.query) @ key.permute(*range(rank - 2), rank - 1, rank - 2) * _scale(builder, command)
    if command.mask is not None:
        mask = builder.read(command.mask)
        logits = mask.where(logits, -math.inf) if mask.dtype == BOOL else logits + mask
    if command.causal:
        visible = builder.counting(command.key.shape[-2]) <= builder.counting(command.query.shape[-2], 1)
        logits = visible.where(logits, -math.inf)
    return logits


def _scale(builder: Builder, command: Attention) -> Term | float:
    features = larger(command.query.shape[-1], 1) if command.per_root else 1
    if isinstance(features, int):
        return command.scale / math.sqrt(features)
    return (command.scale / builder.size(features).to(FLOAT64).apply("Sqrt")).to(command.query.dtype)


def _for_each_head(builder: Builder, command: Attention, shared: Ref) -> Term:
    if not command.grouped:
        return builder.read(shared)
    heads = command.query.shape[-3]
    return builder.read(shared).gather(-3, builder.counting(heads) / builder.size(heads // shared.shape[-3]))
