"""The tiled kernel in each of its shapes. Thresholds are lowered, so that small problems take the large tiles."""

import subprocess
import sys

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.opcodes.dtypes import FLOAT32
from tapegraph.opcodes.primitives.nodes import ConvGeometry, ConvPass, channels_last_order
from tapegraph.opcodes.primitives.view import allocate
from tapegraph.runtime.cuda.planning import products
from tapegraph.runtime.cuda.specs import LARGE_TILE, NARROW_TILE, SMALL_TILE, Rounding
from tests.emulated.state import Gpu
from tests.runtime.cuda.harness import Bench
from tests.support import norm_error, relative_error


@pytest.fixture(params=["small", "large", "tf32"])
def tiling(request, monkeypatch):
    if request.param != "small":
        monkeypatch.setattr(products, "LARGE_WORK", 1)
        monkeypatch.setattr(products, "LARGE_WORK_PER_IMAGE", 1)
    if request.param == "tf32":
        request.getfixturevalue("tensor_cores")
    return request.param


def check(bench, tiling):
    tiles = {step.template.tile for step in bench.steps(allow_tf32=tiling == "tf32")} - {None}
    large = {
        tile._replace(rounding=Rounding.TF32 if tiling == "tf32" else Rounding.NONE)
        for tile in (LARGE_TILE, NARROW_TILE)
    }
    assert tiles
    assert tiles <= ({SMALL_TILE} if tiling == "small" else large)
    for actual, expected in bench.run(allow_tf32=tiling == "tf32"):
        # Rounding to TF32 errs by 3e-4. Cutting the low bits off would err by twice that.
        low, high = (1e-4, 4e-4) if tiling == "tf32" else (0, 1e-6)
        assert low <= norm_error(actual, expected) < high
        assert relative_error(actual, expected) < (1e-3 if tiling == "tf32" else high)


@pytest.mark.parametrize("orders", [((0, 1, 2), (0, 1, 2)), ((0, 2, 1), (0, 2, 1))], ids=["plain", "transposed"])
@pytest.mark.parametrize(
    "sizes", [(1, 128, 64, 16), (2, 129, 65, 33), (1, 127, 31, 261), (3, 68, 36, 132), (1, 70, 5, 1100)], ids=str
)
def test_matrix_products_around_the_tiles_edges(cuda, tiling, sizes, orders):
    batch, rows, columns, depth = sizes
    bench = Bench()
    a, b = bench.random((batch, rows, depth), order=orders[0]), bench.random((batch, depth, columns), order=orders[1])
    bench.matmul(a, b)
    assert len(bench.steps()) == (2 if depth > 1000 else 1)
    check(bench, tiling)


def all_passes(channels, filters, kernel, stride, dilation, before, groups):
    bench, cells = Bench(), (9, 11)
    windows = [(size + 2 * before - (kernel - 1) * dilation - 1) // stride + 1 for size in cells]
    x = bench.random((2, channels, *cells), order=channels_last_order(4))
    w = bench.random((filters, channels // groups, kernel, kernel))
    dy = bench.random((2, filters, *windows), order=channels_last_order(4))
    geometry = ConvGeometry((stride,) * 2, (dilation,) * 2, (before,) * 2, groups)
    for kind, a, b, result in ((ConvPass.OUTPUT, x, w, dy), (ConvPass.INPUT, dy, w, x), (ConvPass.WEIGHT, x, dy, w)):
        bench.convolve(kind, a, b, result.shape, geometry)
    return bench


@pytest.mark.parametrize(
    "settings",
    [
        (16, 36, 3, 1, 1, 1, 1),
        (3, 10, 5, 2, 1, 2, 1),
        (8, 12, 3, 2, 2, 2, 2),
        (36, 8, 1, 2, 1, 0, 1),
        (4, 4, 2, 3, 1, -1, 1),
    ],
    ids=["packed", "odd channels", "grouped and dilated", "pointwise", "cropped"],
)
def test_a_convolution_s_three_passes(cuda, tiling, settings):
    check(all_passes(*settings), tiling)


def test_two_passes_share_one_packed_copy_of_the_weights():
    kernels = [step.kernel for step in all_passes(16, 36, 3, 1, 1, 1, 1).steps()]
    assert kernels == ["pack_weights", "conv", "conv_input", "conv_weight", "conv_weight_sum"]


def test_a_contraction_over_scattered_axes(cuda):
    bench = Bench()
    a, b = bench.random((5, 1, 6, 1, 7, 3), order=(5, 2, 0, 4, 1, 3)), bench.random((1, 9, 6, 10, 7, 3))
    bench.contract(a.slice(4, 6, 7, -1), b, [4, 5])
    assert bench.steps()[0].template.tile == SMALL_TILE
    bench.check()


def test_tf32_rounds_to_the_nearest_and_keeps_what_is_not_finite(tensor_cores, monkeypatch):
    monkeypatch.setattr(products, "LARGE_WORK", 1)
    place, loudest_nan = 2.0**-10, np.uint32(0x7FFFFFFF).view(np.float32)
    a, bench = np.zeros((70, 2), np.float32), Bench()
    a[:7, 0] = 1 + 0.49 * place, 1 + 0.51 * place, -1 - 0.51 * place, 2 - 0.1 * place, np.inf, -np.inf, loudest_nan
    bench.matmul(bench.given(a), bench.given(np.ones((2, 40), np.float32)))
    ((actual, _),) = bench.run(allow_tf32=True)
    np.testing.assert_array_equal(actual[::40][:7], [1, 1 + place, -1 - place, 2, np.inf, -np.inf, np.nan])


def test_tf32_gradients_differ_by_more_than_rounding_only_through_flipped_relus(tensor_cores, monkeypatch):
    monkeypatch.setattr(products, "LARGE_WORK", 1)
    rng, tape = np.random.default_rng(0), tg.Tape()
    x, w, v, seed = (rng.standard_normal(shape, np.float32) for shape in ((256, 96), (96, 128), (128, 72), (256, 72)))
    first, second, inputs, seeds = tape.parameter("w", w), *map(tape.state, ("v", "x", "seed"), (v, x, seed))
    with tape.record("main"):
        hidden = tg.relu(inputs @ first)
        (hidden @ second).backward(seeds)
        tape.output("hidden", hidden)
        tape.output("dw", first.grad)
    with tg.Session(tape, "cuda", allow_tf32=True) as session:
        found = session.run("main")
    exact, active = x.astype(np.float64) @ w, found["hidden"] > 0
    assert 0 < np.abs(exact[active != (exact > 0)]).max() < 1e-3 * exact.std()
    assert norm_error(found["dw"], x.T @ (seed @ v.T * (exact > 0))) > 3e-3
    assert relative_error(found["dw"], x.T @ (seed @ v.T * active)) < 6e-4


@pytest.mark.parametrize(("rows", "columns", "depth"), [(3136, 512, 4608), (576, 64, 200704), (2304, 256, 12544)])
def test_a_split_product_loads_an_h100_s_multiprocessors_evenly(rows, columns, depth, monkeypatch):
    monkeypatch.setattr(products, "LIBRARY_WORK", 2**62)
    bench = Bench()
    bench.matmul(allocate((rows, depth), FLOAT32), allocate((depth, columns), FLOAT32))
    each = np.prod(bench.steps()[0].grid) / 132
    assert each / np.ceil(each) > 0.9
    assert each > 2.7


def test_a_gpu_without_tensor_cores_computes_in_float32(stand_in, monkeypatch):
    monkeypatch.setattr(products, "LARGE_WORK", 1)
    stand_in.gpus = [Gpu(capability=(7, 5))]
    bench = Bench()
    bench.matmul(bench.random((70, 20)), bench.random((20, 40)))
    assert bench.steps(allow_tf32=True)[0].template.tile.rounding is Rounding.TF32
    assert relative_error(*bench.run(allow_tf32=True)[0]) < 1e-6


def test_the_tests_of_rounding_skip_on_a_gpu_that_does_not_round(stand_in):
    code = (
        "import sys, pytest; from tests.emulated import Gpu, plugged_in\n"
        "with plugged_in(Gpu(capability=(7, 5))): sys.exit(pytest.main(sys.argv[1:]))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, __file__, "-q", "-k", "tf32"], text=True)
    assert " skipped" in printed.splitlines()[-1]
