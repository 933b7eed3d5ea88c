"""Products for cuBLAS. The threshold is lowered, so that small ones go there."""

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.runtime.cuda.planning import products
from tests.support import relative_error

RNG = np.random.default_rng(0)
X, W, B = RNG.standard_normal((3, 70, 20)), RNG.standard_normal((3, 20, 9)), RNG.standard_normal(9)
SEED = RNG.standard_normal((3, 70, 9))
GRADIENT = SEED * (X @ W + B > 0)
EXPECTED = {"y": np.maximum(X @ W + B, 0), "dx": GRADIENT @ W.mT, "dw": X.mT @ GRADIENT}


@pytest.fixture(autouse=True)
def _low_threshold(monkeypatch):
    monkeypatch.setattr(products, "LIBRARY_WORK", 1)


@pytest.fixture
def library(stand_in):
    stand_in.cublas.compute_types.clear()
    return stand_in.cublas


def worst_error(dtype="float32", **settings):
    """Of three products, in three layouts, of which one has an epilogue. The second run is a plain replay."""
    tape = tg.Tape()
    x, w = (tape.parameter(name, value.astype(dtype)) for name, value in (("x", X), ("w", W)))
    bias, seed = tape.state("b", B.astype(dtype)), tape.state("seed", SEED.astype(dtype))
    with tape.record("main"):
        y = tg.relu(x @ w + bias)
        y.backward(seed)
        for name, value in (("y", y), ("dx", x.grad), ("dw", w.grad)):
            tape.output(name, value)
    with tg.Session(tape, "cuda", **settings) as session:
        runs = [session.run("main") for _ in range(2)]
    return max(relative_error(run[name], expected) for run in runs for name, expected in EXPECTED.items())


@pytest.mark.filterwarnings("error:cuBLAS")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-14)])
def test_products_are_right_in_every_layout(cuda, dtype, tolerance):
    assert worst_error(dtype) < tolerance


@pytest.mark.parametrize(
    ("dtype", "allow_tf32", "compute"), [("float32", False, 68), ("float32", True, 77), ("float64", True, 70)]
)
def test_each_layout_is_checked_once_and_then_runs_in_the_graph(library, dtype, allow_tf32, compute):
    worst_error(dtype, allow_tf32=allow_tf32)
    assert library.compute_types == [compute] * (3 + 2 * 3)


@pytest.mark.parametrize(
    ("attribute", "value", "reason", "calls"),
    [("error", 1, "differs from ours", 1), ("max_size", 0, "status 15", 0), ("max_size", 60, "status 15", 3)],
    ids=["wrong", "failing", "failing inside the capture"],
)
def test_a_faulty_library_is_dropped_with_one_warning(library, monkeypatch, attribute, value, reason, calls):
    monkeypatch.setattr(library, attribute, value)
    with pytest.warns(UserWarning, match=f"cuBLAS failed.*{reason}") as warned:
        assert worst_error() < 1e-6
    assert (len(warned), len(library.compute_types)) == (1, calls)


@pytest.mark.filterwarnings("error:cuBLAS")
def test_without_the_library_our_kernels_run_and_nothing_is_said(library, monkeypatch):
    from cuda import pathfinder

    def missing(name):
        raise pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", missing)
    assert worst_error() < 1e-6
    assert library.compute_types == []
