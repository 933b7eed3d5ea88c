import numpy as np
import pytest

from tapegraph.opcodes.primitives.nodes import ConvGeometry, ConvPass, channels_last_order
from tests.emulated.machine import loaded_bytes
from tests.runtime.cuda.harness import Bench

KERNELS = {"depthwise", "depthwise_input", "depthwise_weight", "depthwise_weight_sum"}


def depthwise(channels, cells, kernel, stride, dilation, before, multiplier=1, dtype="float32", passes=ConvPass):
    bench, order = Bench(), channels_last_order(2 + len(cells))
    sizes = zip(cells, kernel, stride, dilation, before, strict=True)
    windows = [(size + 2 * pad - (taps - 1) * apart - 1) // step + 1 for size, taps, step, apart, pad in sizes]
    x, w = bench.random((2, channels, *cells), dtype, order), bench.random((channels * multiplier, 1, *kernel), dtype)
    dy = bench.random((2, channels * multiplier, *windows), dtype, order)
    operands = {ConvPass.OUTPUT: (x, w, dy), ConvPass.INPUT: (dy, w, x), ConvPass.WEIGHT: (x, dy, w)}
    for kind in passes:
        a, b, result = operands[kind]
        bench.convolve(kind, a, b, result.shape, ConvGeometry(stride, dilation, before, channels))
    return bench


def check(bench):
    assert {step.kernel for step in bench.steps()} - {"pack_weights", "map"} == KERNELS
    bench.check()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("channels", "stride"), [(8, 1), (7, 2), (2, 1), (460, 2)])
def test_the_three_passes_with_whole_and_broken_vec4s(cuda, channels, stride, dtype):
    check(depthwise(channels, (9, 11), (3, 3), (stride,) * 2, (1, 1), (1, 1), dtype=dtype))


@pytest.mark.parametrize("dilation", [1, 2, 3, 4])
@pytest.mark.parametrize("stride", [1, 2, 3, 6])
@pytest.mark.parametrize("taps", [1, 2, 7])
def test_every_meeting_of_stride_and_dilation(cuda, taps, stride, dilation):
    check(depthwise(4, (4, 45), (2, taps), (2, stride), (3, dilation), (1, taps - 2)))


@pytest.mark.parametrize(
    "settings",
    [
        (6, (5, 6), (3, 3), (1, 2), (1, 1), (1, 1), 3),
        (8, (1, 1), (3, 3), (1, 1), (1, 1), (1, 1)),
        (8, (7, 5), (3, 5), (1, 3), (1, 1), (0, 0)),
        (5, (6, 3), (3, 3), (1, 1), (1, 40), (1, 40)),
        (8, (4, 5, 6), (3, 2, 3), (2, 1, 1), (1, 2, 1), (1, 1, 1)),
    ],
    ids=["a multiplier", "one cell", "one window", "mostly padding", "a volume"],
)
def test_unusual_shapes(cuda, settings):
    check(depthwise(*settings))


def test_random_geometries(cuda):
    rng = np.random.default_rng(0)
    for _ in range(25):
        kernel, stride, dilation, before = (tuple(rng.integers(low, 6, 2).tolist()) for low in (1, 1, 1, 0))
        cells = [(taps - 1) * apart + int(rng.integers(1, 12)) for taps, apart in zip(kernel, dilation, strict=True)]
        check(depthwise(int(rng.integers(2, 10)), cells, kernel, stride, dilation, before, int(rng.integers(1, 3))))


@pytest.mark.parametrize("kind", ConvPass)
@pytest.mark.parametrize(("taps", "stride", "dilation"), [(3, 1, 1), (7, 1, 1), (3, 1, 2), (5, 2, 1)])
def test_a_pass_loads_less_than_one_operand_for_each_multiplication(stand_in, kind, taps, stride, dilation):
    """Without reuse it would load two."""
    settings = [(each, each) for each in (taps, stride, dilation, taps // 2 * dilation)]
    bench, before = depthwise(8, (32, 32), *settings, passes=[kind]), loaded_bytes()
    bench.check()
    products = 2 * 8 * (32 // stride * taps) ** 2
    assert 4 * products / taps**2 < loaded_bytes() - before < 4 * products
