"""Activation functions."""

import math
from typing import Any

from tapegraph.arguments import as_axis, as_choice, as_float
from tapegraph.opcodes.dart import activations as dart
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.native import activations
from tapegraph.opcodes.native.softmax import AlongAxis, LogSoftmax, Softmax
from tapegraph.opcodes.sizes import differ, element_count
from tapegraph.ops.choices import where
from tapegraph.ops.functions import of_floats
from tapegraph.ops.shapes import split
from tapegraph.tensor import Tensor, emitted, required


def relu(input: Tensor) -> Tensor:
    """``max(input, 0)``. NaN stays NaN."""
    return emitted(activations.Relu, x=input)


def relu6(input: Tensor) -> Tensor:
    """``min(max(input, 0), 6)``."""
    return emitted(activations.Hardtanh, x=input, low=0.0, high=6.0)


def leaky_relu(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """``input`` where it is positive, and ``negative_slope * input`` elsewhere."""
    return emitted(activations.LeakyRelu, x=input, slope=as_float(negative_slope, "negative_slope"))


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """A leaky ReLU whose slope is a tensor: one value, or one for each channel (axis 1)."""
    channels = required(input).shape[1] if required(input).ndim > 1 else 1
    if required(weight).ndim > 1 or element_count(weight.shape) not in (1, channels):
        raise ShapeError(f"prelu: the weight {weight._ref} needs 1 value, or {channels} for the input {input._ref}")
    slope = weight.reshape(-1, *[1] * (input.ndim - 2)) if input.ndim else weight.reshape()
    # An infinity that the slope does not apply to stays out of the product, whose gradient it would turn into NaN.
    positive = input > 0
    return where(positive, input, where(positive, 0, input) * slope)


def elu(input: Tensor, alpha: float = 1.0) -> Tensor:
    """``input`` where it is positive, and ``alpha * (exp(input) - 1)`` elsewhere."""
    return emitted(activations.Elu, x=input, alpha=as_float(alpha, "alpha"))


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """``input`` times the normal distribution function of it, exactly or by the ``"tanh"`` approximation."""
    kinds = dart.Gelu, activations.GeluTanh
    return emitted(kinds[as_choice(approximate, ("none", "tanh"), "approximate")], x=input)


def silu(input: Tensor) -> Tensor:
    """``input * sigmoid(input)``."""
    return emitted(activations.Silu, x=input)


def sigmoid(input: Tensor) -> Tensor:
    """``1 / (1 + exp(-input))``."""
    return of_floats(dart.Sigmoid, input)


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return of_floats(dart.Tanh, input)


def hardsigmoid(input: Tensor) -> Tensor:
    """``relu6(input + 3) / 6``."""
    return relu6(required(input) + 3) / 6


def hardswish(input: Tensor) -> Tensor:
    """``input * hardsigmoid(input)``."""
    return emitted(activations.Hardswish, x=input)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """``log(1 + exp(beta * input)) / beta``, or ``input`` where ``beta * input > threshold``."""
    return emitted(
        activations.Softplus, x=input, beta=as_float(beta, "beta"), threshold=as_float(threshold, "the threshold")
    )


def _along(kind: type[AlongAxis], input: Tensor, dim: int) -> Tensor:
    if not required(input).ndim:
        return _along(kind, input.reshape(1), dim).reshape()
    return emitted(kind, x=input, axis=as_axis(dim, input._ref))


def softmax(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """``exp(input) / sum(exp(input))`` along ``dim``."""
    return _along(Softmax, input if dtype is None else required(input).to(dtype), dim)


def log_softmax(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """The logarithm of ``softmax``, which stays finite where that rounds to 0."""
    return _along(LogSoftmax, input if dtype is None else required(input).to(dtype), dim)


def mish(input: Tensor) -> Tensor:
    """``input * tanh(softplus(input))``."""
    return input * tanh(softplus(input))


def logsigmoid(input: Tensor) -> Tensor:
    """The logarithm of ``sigmoid``, which stays finite where that rounds to 0."""
    return softplus(input, -1.0, math.inf)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along ``dim`` times the ``sigmoid`` of the second."""
    size = required(input).size(dim)
    if differ(size % 2, 0):
        raise ShapeError(f"glu: axis {dim} of {input._ref} cannot be halved")
    values, gates = split(input, [size // 2] * 2, dim)
    return values * sigmoid(gates)
