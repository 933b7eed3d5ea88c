"""The single operations that a device is calibrated on. They cover each kind of kernel at small and large sizes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

import numpy as np

from tapegraph.ops.activations import gelu, softmax
from tapegraph.ops.attention import scaled_dot_product_attention
from tapegraph.ops.lookups import embedding
from tapegraph.ops.normalization import batch_norm, layer_norm
from tapegraph.ops.products import linear
from tapegraph.ops.spatial import conv2d, max_pool2d
from tapegraph.optim import SGD, Adam
from tapegraph.runtime.devices import Target
from tapegraph.tape import Tape
from tapegraph.tensor import Tensor

Shape: TypeAlias = tuple[int, ...]

# A GPU needs this many times the rows, or the images, to be busy.
GPU_SCALE = 8
# Of each of three vectors: from the nearest cache to beyond the last.
STREAM_ELEMENTS = [1 << power for power in (14, 16, 18, 20, 22, 23)]
# Rows, depth and columns.
PRODUCTS = [
    (2, 48, 80),
    (24, 112, 96),
    (48, 200, 160),
    (4, 1536, 1280),
    (96, 640, 896),
    (480, 320, 448),
    (1536, 160, 320),
]
# Images, their side, channels, filters, the kernel's side, stride and groups.
CONVOLUTIONS = [
    (1, 12, 16, 32, 3, 1, 1),
    (1, 20, 48, 48, 3, 1, 1),
    (1, 10, 32, 32, 3, 1, 32),
    (1, 24, 160, 160, 3, 1, 160),
    (4, 80, 3, 24, 5, 2, 1),
    (8, 30, 16, 48, 3, 1, 1),
    (2, 40, 80, 80, 3, 1, 1),
    (1, 18, 192, 320, 3, 1, 1),
    (4, 10, 384, 384, 3, 1, 1),
    (4, 36, 48, 112, 3, 2, 1),
    (6, 52, 40, 176, 1, 1, 1),
    (6, 60, 80, 80, 3, 1, 80),
    (2, 16, 448, 448, 5, 1, 448),
    (4, 44, 112, 112, 3, 2, 112),
]
# Heads, tokens and features.
ATTENTIONS = [(2, 20, 16), (8, 72, 48), (4, 320, 80)]
# Images, their side and channels, for the operations that go through a tensor a few times.
FEATURE_MAPS = [(1, 6, 48), (2, 16, 80), (4, 26, 208), (10, 50, 112)]


def nothing() -> Tape:
    tape = Tape()
    with tape.record("main"):
        tape.output("y", tape.state("x", np.ones(1, np.float32)))
    return tape


def streams(target: Target) -> Iterator[Tape]:
    for count in STREAM_ELEMENTS:
        tape = Tape()
        x, y, z = (tape.state(name, np.ones(count * _scale(target), np.float32)) for name in "xyz")
        with tape.record("main"):
            z.copy_(x + y)
        yield tape


def operations(target: Target) -> Iterator[Tape]:
    scale = _scale(target)
    for trains in (False, True):
        for rows, depth, columns in PRODUCTS:
            yield _program(linear, trains, (rows * scale, depth), (columns, depth), (columns,))
        for images, side, channels, filters, kernel, stride, groups in CONVOLUTIONS:
            convolve = _on_images(partial(conv2d, stride=stride, padding=kernel // 2, groups=groups))
            weights = filters, channels // groups, kernel, kernel
            yield _program(convolve, trains, (images * scale, side, side, channels), weights, (filters,))
        for heads, tokens, features in ATTENTIONS:
            yield _program(scaled_dot_product_attention, trains, *[(scale, heads, tokens, features)] * 3)
    for images, side, channels in FEATURE_MAPS:
        shape, affine = (images * scale, side, side, channels), [(channels,)] * 2
        yield _program(lambda x: x @ x.transpose(2, 3), True, shape)
        yield _program(gelu, True, shape)
        yield _program(lambda x: softmax(x, -1), True, shape)
        yield _program(lambda x, *rest: layer_norm(x, x.shape[-1:], *rest), True, shape, *affine)
        yield _program(_on_images(lambda x, w, b: batch_norm(x, None, None, w, b, True)), True, shape, *affine)
        yield _program(_on_images(lambda x: max_pool2d(x, 3, 2, 1)), True, shape)
        yield _look_up(images * scale * side, channels)


def _scale(target: Target) -> int:
    return GPU_SCALE if target.backend == "cuda" else 1


def _values(shape: Shape) -> np.ndarray:
    """No zeros, which some kernels treat apart."""
    return np.resize(np.linspace(0.1, 1, 1009, dtype=np.float32), shape)


def _on_images(operation: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Channels-last, as images are between layers."""
    return lambda x, *rest: operation(x.permute(0, 3, 1, 2), *rest).permute(0, 2, 3, 1)


def _program(operation: Callable[..., Tensor], trains: bool, *shapes: Shape) -> Tape:
    tape = Tape()
    x, *weights = (tape.parameter(f"operand{index}", _values(shape)) for index, shape in enumerate(shapes))
    with tape.record("main"):
        y = operation(x, *weights)
        if trains:
            (y * y).mean().backward()
            SGD([x, *weights], lr=0).step()
        else:
            tape.state("y", _values(y._ref.sizes)).copy_(y)
    return tape


def _look_up(rows: int, width: int) -> Tape:
    tape = Tape()
    table, ids = tape.parameter("table", _values((8 * rows, width))), tape.state("ids", 7 * np.arange(rows))
    with tape.record("main"):
        (embedding(ids, table) ** 2).mean().backward()
        Adam([table], lr=0).step()
    return tape
