"""The lengths of vectors, and the angles between them."""

import math
from typing import Any

from tapegraph.arguments import Axes, as_float
from tapegraph.opcodes.rules import common_dtype
from tapegraph.opcodes.sizes import broadcast_shapes
from tapegraph.ops.choices import clamp, masked_fill
from tapegraph.ops.reductions import amax, amin
from tapegraph.tensor import Tensor, promote, required


def _power(x: Tensor, exponent: float) -> Tensor:
    """With no gradient at 0, where the slope may be infinite."""
    return masked_fill(x, x == 0, 0) ** exponent


def norm(
    input: Tensor, p: float | str | None = "fro", dim: Axes = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """The ``p``-norm of the elements over ``dim``, or over all axes. ``"fro"`` is 2. At 0 the gradient is 0."""
    x = required(input) if dtype is None else required(input).to(dtype)
    common_dtype(x._ref)
    order = 2.0 if p is None or p == "fro" else as_float(p, "norm: p, unless it is 'fro',")
    if order == 0:
        return (x != 0).sum(dim, keepdim).to(x.dtype)
    if math.isinf(order):
        return (amax if order > 0 else amin)(abs(x), dim, keepdim)
    if order == 1:
        return abs(x).sum(dim, keepdim)
    return _power((x**2 if order == 2 else _power(abs(x), order)).sum(dim, keepdim), 1 / order)


def normalize(input: Tensor, p: float = 2.0, dim: Axes = 1, eps: float = 1e-12) -> Tensor:
    """``input`` divided by its ``p``-norm over ``dim``, or by ``eps`` if that is larger."""
    return input / clamp(norm(input, p, dim, keepdim=True), as_float(eps, "eps"))


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along ``dim``, whose lengths count as at least ``eps``."""
    shape = broadcast_shapes(required(x1).shape, required(x2).shape)

    def direction(x: Tensor) -> Tensor:
        length = norm(x.expand(shape), 2, dim, keepdim=True)
        # As in PyTorch, a length that is raised to eps still has its gradient.
        return x / (length + clamp(as_float(eps, "eps") - length, 0).detach())

    first, second = map(direction, promote(x1, x2))
    return (first * second).sum(dim)
