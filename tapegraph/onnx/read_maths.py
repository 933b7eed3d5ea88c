"""Rounding, angles, logarithms, vector norms, and summation by an equation."""

import math

from tapegraph.onnx.node import Node, Results, checked_axis, reads
from tapegraph.ops import activations, functions, rounding
from tapegraph.ops.choices import isnan, nan_to_num, where
from tapegraph.ops.creation import ones_like
from tapegraph.ops.distances import norm
from tapegraph.ops.einsum import einsum
from tapegraph.ops.reductions import amax


@reads("Round")
def round_(node: Node) -> Results:
    return rounding.round(node.tensor())


@reads("Sign")
def sign(node: Node) -> Results:
    x = node.tensor()
    return where(isnan(x), x, rounding.sign(x))


@reads("Tan")
def tan(node: Node) -> Results:
    return functions.tan(node.tensor())


@reads("Atan")
def atan(node: Node) -> Results:
    x = node.tensor()
    return functions.atan2(x, ones_like(x))


@reads("Log1p")
def log1p(node: Node) -> Results:
    return functions.log1p(node.tensor())


@reads("Expm1")
def expm1(node: Node) -> Results:
    return functions.expm1(node.tensor())


@reads("Mish")
def mish(node: Node) -> Results:
    return activations.mish(node.tensor())


@reads("LpNormalization", p=(1, 2))
def unit_vectors(node: Node) -> Results:
    x = node.tensor()
    axis = checked_axis(node["axis"], x.ndim)
    if x.shape[axis] == 0:
        return x
    # There is no eps, so the values are scaled first: their squares could overflow or vanish. Zeros stay zeros.
    largest = nan_to_num(amax(abs(x.detach()), axis, keepdim=True), 1, 1)
    x = x / where(largest == 0, 1, largest)
    length = norm(x, node["p"], axis, keepdim=True)
    return x / where(length == 0, 1, length)


@reads("IsInf")
def is_infinite(node: Node) -> Results:
    x = node.tensor()
    return (x == math.inf) & bool(node["detect_positive"]) | (x == -math.inf) & bool(node["detect_negative"])


@reads("Einsum")
def summation(node: Node) -> Results:
    return einsum(node["equation"], node.tensors())
