"""Small programs that together reach every kind of kernel. A new kernel gets a trial here.

Most trials run one or two kernels, so the first that fails points at the faulty one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.tape_data import TapeData
from tapegraph.ops.activations import gelu, softmax, softplus, tanh
from tapegraph.ops.attention import scaled_dot_product_attention
from tapegraph.ops.functions import cos, log, sin, sqrt
from tapegraph.ops.lookups import embedding
from tapegraph.ops.losses import cross_entropy
from tapegraph.ops.normalization import batch_norm
from tapegraph.ops.products import linear
from tapegraph.ops.randomness import dropout
from tapegraph.ops.spatial.convolution import conv2d, conv_transpose2d
from tapegraph.optim import SGD, Adam
from tapegraph.tape import Tape, data_of
from tapegraph.tensor import Tensor

PROGRAM = "trial"


class Operands:
    """Makes a trial's tensors. The values are quarters, so their products are exact even in bfloat16."""

    def __init__(self, dtype: str) -> None:
        self.tape = Tape()
        self.inputs: dict[str, Array] = {}
        self._dtype, self._random = dtype, np.random.default_rng(0)

    def input(self, *shape: int) -> Tensor:
        return self._declare(self._values(shape))

    def indices(self, limit: int, *shape: int) -> Tensor:
        return self._declare(self._random.integers(limit, size=shape))

    def parameter(self, *shape: int) -> Tensor:
        return self.tape.parameter(f"weight{len(self.tape.parameters())}", self._values(shape))

    def gradient(self, result: Tensor, parameter: Tensor) -> Tensor:
        result.backward(self._declare(self._values([int(size) for size in result.shape])))
        assert parameter.grad is not None
        return parameter.grad

    def _values(self, shape: Sequence[int]) -> Array:
        return (self._random.integers(-4, 5, shape) / 4).astype(self._dtype)

    def _declare(self, value: Array) -> Tensor:
        name = f"input{len(self.inputs)}"
        self.inputs[name] = value
        return self.tape.input(name, value.shape, value.dtype)


class Trial(NamedTuple):
    name: str
    record: Callable[[Operands], Sequence[Tensor]]
    dtype: str = "float32"
    allow_tf32: bool = False
    precision: str = "float32"

    def make(self) -> tuple[TapeData, dict[str, Array]]:
        """A tape with the one program ``PROGRAM``, and its inputs."""
        make = Operands(self.dtype)
        with make.tape.record(PROGRAM):
            for number, result in enumerate(self.record(make)):
                make.tape.output(f"result{number}", result)
        return data_of(make.tape), make.inputs


def _formulas(make: Operands) -> list[Tensor]:
    x, row = make.input(9, 35), make.input(35)
    return [tanh(x) * row + gelu(x), sqrt(x + 2) / softplus(row), sin(x) * cos(row) + log(x + 2) + (x + 2) ** row]


def _sums(make: Operands) -> list[Tensor]:
    x = make.input(37, 300)
    return [x.sum(0), x.sum(1), x.amax(1), x.argmax(0), (x * x).sum()]


def _rows(lengths: Sequence[int], make: Operands) -> list[Tensor]:
    return [softmax(make.input(11, length), -1) * length for length in lengths]


def _embedding_gradient(words: int, tokens: int, make: Operands) -> list[Tensor]:
    table = make.parameter(words, 6)
    return [make.gradient(embedding(make.indices(words, tokens), table), table)]


def _replaced_rows(make: Operands) -> list[Tensor]:
    return [make.input(3, 11, 6).index_copy(1, make.indices(11, 7), make.input(3, 7, 6))]


def _product(rows: int, depth: int, columns: int, make: Operands) -> list[Tensor]:
    return [make.input(rows, depth) @ make.input(depth, columns)]


def _convolution(make: Operands) -> list[Tensor]:
    return [conv2d(make.input(2, 4, 7, 9), make.parameter(6, 4, 3, 3), make.parameter(6), padding=1)]


def _transposed_convolution(make: Operands) -> list[Tensor]:
    return [conv_transpose2d(make.input(2, 6, 4, 5), make.parameter(6, 4, 3, 3), stride=2, padding=1)]


def _weight_gradient(make: Operands) -> list[Tensor]:
    weight = make.parameter(6, 4, 3, 3)
    return [make.gradient(conv2d(make.input(2, 4, 7, 9), weight, padding=1), weight)]


def _three_passes(channels: int, filters: int, groups: int, make: Operands, images: int = 1) -> list[Tensor]:
    image, weight = make.parameter(images, channels, 16, 16), make.parameter(filters, channels // groups, 3, 3)
    result = conv2d(image, weight, padding=1, groups=groups)
    image_gradient = make.gradient(result, image)
    assert weight.grad is not None
    return [result, image_gradient, weight.grad]


def _batch_norm(make: Operands) -> list[Tensor]:
    x, weight, bias = make.parameter(4500, 6), make.parameter(6), make.parameter(6)
    result = batch_norm(x, None, None, weight, bias, True)
    return [result, make.gradient(result, x)]


def _attention(features: int, is_causal: bool, make: Operands) -> list[Tensor]:
    query, key, value = (make.parameter(1, 2, length, features) for length in (70, 45, 45))
    result = scaled_dot_product_attention(query, key, value, is_causal=is_causal)
    query_gradient = make.gradient(result, query)
    assert key.grad is not None
    assert value.grad is not None
    return [result, query_gradient, key.grad, value.grad]


def _library_passes(make: Operands) -> list[Tensor]:
    """Just large enough for cuDNN, with every setting that it is told of."""
    image, weight = make.parameter(2, 256, 16, 32), make.parameter(256, 128, 3, 3)
    result = conv2d(image, weight, stride=(1, 2), padding=(2, 1), dilation=(2, 1), groups=2)
    image_gradient = make.gradient(result, image)
    assert weight.grad is not None
    return [result, image_gradient, weight.grad]


def _updates(make: Operands) -> list[Tensor]:
    weights = [make.parameter(count) for count in (5, 1100, 33)]
    for weight in weights:
        make.gradient(weight * 2, weight)
    Adam(weights, lr=0.5).step()
    return []


def _training_step(make: Operands) -> list[Tensor]:
    """Smooth throughout and without Adam, so that rounding cannot flip a ReLU or the sign of a step."""
    pixels = embedding(make.indices(9, 4, 6, 6), make.parameter(9, 4)).permute(0, 3, 1, 2)
    features = tanh(conv2d(pixels, make.parameter(5, 4, 3, 3), make.parameter(5)) / 4).flatten(1)
    loss = cross_entropy(linear(dropout(features, 0.25), make.parameter(3, 80)), make.indices(3, 4))
    loss.backward()
    SGD(make.tape.parameters(), lr=1.0, momentum=0.5).step()
    return [loss]


# What a GPU must pass before its first session. They use only kernels that any training needs compiled anyway.
SELF_TEST = (
    Trial("copy", lambda make: [make.input(1001), make.input(70_000)]),
    Trial("element-wise map", _formulas),
    Trial("random numbers", lambda make: [dropout(make.input(500), 0.5)]),
    Trial("reduction", lambda make: [make.input(37, 300).sum(1)]),
    Trial("row-wise map", partial(_rows, (301,))),
    Trial("scatter", partial(_embedding_gradient, 11, 40)),
    Trial("matrix product", partial(_product, 35, 50, 40)),
    Trial("convolution", _convolution),
    Trial("transposed convolution", _transposed_convolution),
    Trial("convolution's weight gradient", _weight_gradient),
    Trial("maps joined in an update", _updates),
    Trial("joined reductions", _sums),
    Trial("joined rows", partial(_rows, (10, 301))),
    Trial("training step", _training_step),
)

TRIALS = (
    *SELF_TEST,
    Trial("long reduction", lambda make: [make.input(3, 70_000).sum(1)]),
    Trial("batch norm", _batch_norm),
    Trial("long rows", partial(_rows, (2500,))),
    Trial("causal attention", partial(_attention, 20, True)),
    Trial("attention with wide heads", partial(_attention, 72, False)),
    Trial("long product", partial(_product, 9, 20_000, 40)),
    Trial("sorted scatter", partial(_embedding_gradient, 200, 2500)),
    Trial("scatter in place", _replaced_rows),
    Trial("dot product", partial(_product, 1, 300, 1)),
    Trial("depthwise convolution", partial(_three_passes, 24, 24, 24)),
    Trial("large convolution", partial(_three_passes, 32, 64, 1)),
    Trial("large convolution in TF32", partial(_three_passes, 32, 64, 1), allow_tf32=True),
    Trial("large convolution in bfloat16", partial(_three_passes, 32, 64, 1, images=2), precision="bfloat16"),
    Trial("library convolution", _library_passes),
    Trial("library convolution in TF32", _library_passes, allow_tf32=True),
    Trial("large product", partial(_product, 512, 512, 512)),
    Trial("large product in TF32", partial(_product, 512, 512, 512), allow_tf32=True),
    Trial("large product in bfloat16", partial(_product, 512, 512, 512), precision="bfloat16"),
    Trial("map in float64", _formulas, "float64"),
    Trial("training step in float64", _training_step, "float64"),
)
