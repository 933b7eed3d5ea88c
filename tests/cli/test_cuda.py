"""The commands on a GPU: the emulated one, unless there is a real one."""

import numpy as np
import pytest

import tapegraph as tg
from benchmarks.contenders import Work, record
from examples.digits import load_digits
from tapegraph.runtime.cuda.planning import products
from tests.support import relative_error


def test_the_mnist_cnn_trains_from_its_file_as_on_the_cpu(cuda, cli):
    pytest.importorskip("mlxtend")
    record(Work("MNIST CNN", 4, "Adam")).save("cnn.tape")
    np.savez("digits.npz", **load_digits(train=4, test=0)[0])

    def losses(device):
        cli("train", "cnn.tape", "--data", "digits.npz", "--epochs", 3, "--lr", 1e-3, "--device", device,
            "--save", f"{device}.tape", "--log", f"{device}.csv")  # fmt: skip
        return np.genfromtxt(f"{device}.csv", delimiter=",", names=True)["loss"]

    expected = losses("cpu")
    np.testing.assert_allclose(losses(cuda), expected, rtol=0, atol=1e-4)
    assert expected[2] < expected[0] - 0.5


@pytest.fixture
def exact(tensor_cores, cli, monkeypatch):
    """Saves a tape whose one product is large enough for TF32, with its data, and gives the exact product."""
    monkeypatch.setattr(products, "LARGE_WORK", 1)
    rng, tape = np.random.default_rng(0), tg.Tape()
    x, w = rng.standard_normal((160, 48), np.float32), rng.standard_normal((48, 72), np.float32)
    weight = tape.parameter("w", w)
    with tape.record("predict"):
        tape.output("y", tape.input("x", ("batch", 48)) @ weight)
    with tape.record("train"):
        (tape.input("x", ("batch", 48)) @ weight).abs().mean().backward()
        tg.optim.SGD([weight], lr=0.0).step()
    tape.save("product.tape")
    np.savez("data.npz", x=x)
    return x.astype(np.float64) @ w


def test_run_rounds_to_tf32_only_if_allowed(exact, cli):
    def error(*flags):
        cli("run", "product.tape", "-i", "data.npz", "--device", "cuda", "-o", "y.npz", *flags)
        return relative_error(np.load("y.npz")["y"], exact)

    assert error() < 1e-6 < 1e-4 < error("--allow-tf32") < 1e-3


def test_train_and_its_validation_round_to_tf32_only_if_allowed(exact, cli):
    def scores(*flags):
        cli("train", "product.tape", "--data", "data.npz", "--batch-size", 80, "--validation", 0.5, "--device", "cuda",
            "--save", "out.tape", "--log", "log.csv", *flags)  # fmt: skip
        return np.array(np.genfromtxt("log.csv", delimiter=",", names=True)[["loss", "validation_loss"]].tolist())

    plain, rounded = scores(), scores("--allow-tf32")
    assert plain.mean() == pytest.approx(np.abs(exact).mean(), rel=1e-6)
    assert rounded == pytest.approx(plain, rel=1e-3)
    assert (rounded != plain).all()


def test_diff_does_not_take_tf32_s_rounding_for_a_fault(exact, cli):
    words = "diff", "product.tape", "-i", "data.npz", "--device", "cuda", "--against", "reference"
    assert "agree on 1 command" in (printed := cli(*words, "--allow-tf32").stdout)
    assert float(printed.split("error ")[1].split(",")[0]) > 1e-4


def test_cost_measures_the_tf32_kernels(exact, cli, monkeypatch):
    monkeypatch.setattr("tapegraph.reports.roofline._GPU_SIZES", (32, 4096))
    words = (
        "cost",
        "product.tape",
        "-p",
        "predict",
        "-i",
        "data.npz",
        "--device",
        "cuda",
        "--measure",
        "--format",
        "json",
    )
    assert "matmul_tf32" in cli(*words, "--allow-tf32").stdout
    assert "matmul_tf32" not in cli(*words).stdout
