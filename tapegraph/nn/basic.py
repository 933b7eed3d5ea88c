"""Linear layers, embeddings, dropout and reshaping."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tapegraph.arguments import as_int
from tapegraph.nn import init
from tapegraph.nn.arguments import as_count, as_probability
from tapegraph.nn.module import Module
from tapegraph.nn.parameter import Parameter, constant
from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.errors import ShapeError
from tapegraph.ops.lookups import embedding
from tapegraph.ops.products import linear
from tapegraph.ops.randomness import dropout, dropout1d, dropout2d, dropout3d
from tapegraph.tensor import Tensor, required


def scaled_uniform(fan: int, *shape: int) -> Parameter:
    """PyTorch's usual start: uniform within ``1 / sqrt(fan)`` of zero."""
    return init.uniform_(constant(0, *shape), -1 / math.sqrt(fan), 1 / math.sqrt(fan))


class Identity(Module):
    """Returns its input, and ignores the arguments that it is built with."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: Tensor) -> Tensor:
        return input


class Linear(Module):
    """``input @ weight.T + bias``, from (..., in_features) to (..., out_features)."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = as_count(in_features, "in_features")
        self.out_features = as_count(out_features, "out_features")
        self.weight = scaled_uniform(in_features, out_features, in_features)
        self.bias = scaled_uniform(in_features, out_features) if bias else None

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Embedding(Module):
    """Looks up rows of ``weight``. The row ``padding_idx`` starts at zero and gets no gradient."""

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        self.num_embeddings = as_count(num_embeddings, "num_embeddings")
        self.embedding_dim = as_count(embedding_dim, "embedding_dim")
        if padding_idx is not None and not -num_embeddings <= as_int(padding_idx, "padding_idx") < num_embeddings:
            raise ShapeError(f"padding_idx {padding_idx} is not one of the {num_embeddings} rows")
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings

        def first_rows(generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
            rows = generator.standard_normal(shape)
            if padding_idx is not None:
                rows[padding_idx] = 0
            return rows

        self.weight = constant(0, num_embeddings, embedding_dim)
        self.weight._initialize(first_rows)

    def forward(self, input: Tensor) -> Tensor:
        return embedding(input, self.weight, self.padding_idx)


class Dropout(Module):
    """In training, zeroes each element with probability ``p`` and divides the others by ``1 - p``."""

    _function: ClassVar[Callable[[Tensor, float], Tensor]] = dropout

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = as_probability(p, "the dropout probability")

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input, self.p) if self.training and self.p else input


class Dropout1d(Dropout):
    """``tapegraph.dropout1d``, which zeroes whole channels."""

    _function = dropout1d


class Dropout2d(Dropout):
    """``tapegraph.dropout2d``, which zeroes whole channels."""

    _function = dropout2d


class Dropout3d(Dropout):
    """``tapegraph.dropout3d``, which zeroes whole channels."""

    _function = dropout3d


@dataclass(eq=False, repr=False)
class Flatten(Module):
    """Joins the axes from ``start_dim`` to ``end_dim``."""

    start_dim: int = 1
    end_dim: int = -1

    def forward(self, input: Tensor) -> Tensor:
        return required(input).flatten(self.start_dim, self.end_dim)
