"""Matrix products."""

from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.native.products import Linear
from tapegraph.opcodes.rules import require_rank
from tapegraph.opcodes.sizes import differ
from tapegraph.tensor import Tensor, emitted, required


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """``input @ other``: the last two axes multiply, the others broadcast, and either may be a vector."""
    return required(input) @ other


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """``matmul`` of (count, rows, inner) and (count, inner, columns), with no broadcasting."""
    if (required(input).ndim, required(mat2).ndim) != (3, 3) or differ(input.shape[0], mat2.shape[0]):
        raise ShapeError(f"bmm: {input._ref} and {mat2._ref} need 3 axes, of which the first are equal: use matmul")
    return input @ mat2


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``input @ weight.T + bias``, from (..., in) with a weight (out, in) to (..., out)."""
    return emitted(Linear, x=input, weight=weight, bias=bias)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The matrix of each element of one vector times each of another."""
    for vector in (input, vec2):
        require_rank("outer: the vector", required(vector)._ref, 1)
    return input.unsqueeze(1) * vec2
