"""Products and convolutions in bfloat16. Thresholds are lowered, so that small ones take the large tile or cuBLAS."""

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.runtime.cuda.planning import products
from tapegraph.runtime.cuda.specs import LARGE_BFLOAT16_TILE, SMALL_BFLOAT16_TILE
from tapegraph.self_test import trust
from tests.emulated.state import Gpu
from tests.runtime.cuda.convolutions import Case, plan_of
from tests.runtime.cuda.harness import Bench
from tests.runtime.test_bfloat16 import ROUNDED, check
from tests.support import relative_error, to_bfloat16

pytestmark = pytest.mark.filterwarnings("error:cuBLAS", "error:computing in float32")


@pytest.fixture(params=[SMALL_BFLOAT16_TILE, LARGE_BFLOAT16_TILE], ids=["small", "large"])
def tile(request, monkeypatch):
    if request.param == LARGE_BFLOAT16_TILE:
        monkeypatch.setattr(products, "LARGE_WORK", 1)
        monkeypatch.setattr(products, "LARGE_WORK_PER_IMAGE", 1)
    return request.param


def multiply(a, b, tile, transposed=(False, False)):
    bench = Bench()
    views = (
        bench.given(each.T).permute(1, 0) if flip else bench.given(each)
        for each, flip in zip((a, b), transposed, strict=True)
    )
    bench.matmul(*views)
    assert bench.steps(precision="bfloat16")[0].template.tile == tile
    ((actual, _),) = bench.run(precision="bfloat16")
    return actual.reshape(len(a), -1)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)], ids=str)
@pytest.mark.parametrize(("rows", "columns", "depth"), [(132, 68, 36), (129, 65, 131)])
def test_small_integers_multiply_exactly(tensor_cores, tile, rows, columns, depth, transposed):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-256, 257, (rows, depth)), rng.integers(-256, 257, (depth, columns))
    np.testing.assert_array_equal(multiply(np.float32(a), np.float32(b), tile, transposed), a @ b)


@pytest.mark.parametrize("depth", [17, 1101], ids=["whole", "split"])
def test_a_product_is_that_of_the_rounded_operands(tensor_cores, tile, depth):
    a, b = normal((70, depth), (depth, 35))
    assert relative_error(multiply(a, b, tile), to_bfloat16(a) @ to_bfloat16(b)) < 2e-6


def test_ties_go_to_even_and_what_is_not_finite_stays_in_its_row(tensor_cores, tile):
    place, quietest_nan = 2.0**-7, np.uint32(0x7F800001).view(np.float32)
    a = np.zeros((70, 16), np.float32)
    a[:6, 3] = 1 + 0.5 * place, 1 + 1.5 * place, -1 - 0.51 * place, 2 - 0.1 * place, np.inf, -np.inf
    a[6, 3] = quietest_nan
    found = multiply(a, np.ones((16, 40), np.float32), tile)[:8, 0]
    np.testing.assert_array_equal(found, [1, 1 + 2 * place, -1 - place, 2, np.inf, -np.inf, np.nan, 0])


@pytest.mark.parametrize(
    "case",
    [
        Case("conv2d", (2, 36, 5, 4), (40, 36, 3, 3), {"padding": 1}),
        Case("conv2d", (2, 68, 7, 5), (68, 34, 3, 2), {"stride": (2, 1), "dilation": (1, 2), "groups": 2}),
    ],
    ids=["padded", "strided, dilated and grouped"],
)
def test_a_convolution_s_three_passes_are_those_of_the_rounded_operands(tensor_cores, torch, tile, case):
    tape = case.record()
    steps = plan_of(tape, precision="bfloat16", allow_cudnn=False).steps
    tiled = {(step.kernel, step.template.tile) for step in steps if step.template.tile}
    assert tiled == {(f"{name}_bf16", tile) for name in ("conv", "conv_input", "conv_weight")}
    with tg.Session(tape, "cuda", precision="bfloat16") as session:
        found = session.run("main")
    x, w = (torch.from_numpy(to_bfloat16(each)).requires_grad_() for each in case.operands())
    y = torch.conv2d(x, w, **case.settings)
    y.backward(torch.from_numpy(to_bfloat16(found["y"])))
    for name, expected in (("y", y.detach()), ("dx", x.grad), ("dw", w.grad)):
        assert relative_error(found[name], expected.numpy()) < 2e-6


@pytest.mark.parametrize("name", ["linear", "batched", "pointwise", "strided", "transposed"])
def test_it_rounds_what_the_other_devices_round(tensor_cores, torch, name):
    check(torch, "cuda", ROUNDED[name], to_bfloat16)


@pytest.mark.parametrize(
    ("depth", "dtype", "allow_tf32", "kernel"),
    [
        (16, "float32", True, "matmul_bf16"),
        (15, "float32", True, "matmul_tf32"),
        (15, "float32", False, "matmul"),
        (16, "float64", False, "matmul"),
    ],
)
def test_a_product_that_is_not_worth_rounding_runs_as_it_would_have(monkeypatch, depth, dtype, allow_tf32, kernel):
    monkeypatch.setattr(products, "LARGE_WORK", 1)
    bench = Bench()
    bench.matmul(bench.random((70, depth), dtype), bench.random((depth, 40), dtype))
    assert [step.kernel for step in bench.steps(precision="bfloat16", allow_tf32=allow_tf32)] == [kernel]


OPERANDS = dict(zip("abc", normal((70, 50), (50, 40), (50, 40)), strict=True))


def two_products(rounded):
    """Their worst error in two runs. With the small tile they share a launch."""
    tape, (a, b, c) = tg.Tape(), map(rounded, OPERANDS.values())
    with tape.record("main"):
        left, *rights = (tape.input(name, value.shape) for name, value in OPERANDS.items())
        for name, right in zip("bc", rights, strict=True):
            tape.output(f"a{name}", left @ right)
    with tg.Session(tape, "cuda", precision="bfloat16") as session:
        runs = [session.run("main", OPERANDS) for _ in range(2)]
    return max(relative_error(run[name], expected) for run in runs for name, expected in (("ab", a @ b), ("ac", a @ c)))


def test_products_that_share_a_launch_round_too(tensor_cores):
    assert two_products(to_bfloat16) < 2e-6


def test_cublas_is_allowed_to_round(stand_in, monkeypatch):
    monkeypatch.setattr(products, "LIBRARY_WORK", 1)
    stand_in.cublas.compute_types.clear()
    assert two_products(to_bfloat16) < 2e-6
    assert set(stand_in.cublas.compute_types) == {75}


@pytest.mark.parametrize(("library_work", "compute_types"), [(1, {68}), (2**62, set())], ids=["cuBLAS", "ours"])
def test_an_older_gpu_warns_once_and_computes_in_float32(stand_in, monkeypatch, tile, library_work, compute_types):
    stand_in.gpus = [Gpu(capability=(7, 5))]
    # Its self-test would assemble every basic kernel anew.
    monkeypatch.setattr(trust, "cached", lambda key, build: None)
    monkeypatch.setattr(trust, "_passed", set())
    monkeypatch.setattr(products, "LIBRARY_WORK", library_work)
    stand_in.cublas.compute_types.clear()
    with pytest.warns(UserWarning, match="computing in float32: bfloat16 needs .* 8.0") as warned:
        assert two_products(np.float64) < 1e-6
    assert (len(warned), set(stand_in.cublas.compute_types)) == (1, compute_types)
