"""Whole networks, saved and loaded, beside PyTorch. Some faults only show where layers meet.

A few steps barely move the loss or the weights, so these tests compare how each weight has changed.
"""

from typing import NamedTuple

import numpy as np
import pytest

import tapegraph as tg
from benchmarks import contenders
from benchmarks.contenders import Work
from benchmarks.models import MODELS
from tests.support import relative_error

ADAM, SGD = ("Adam", {"lr": 1e-3}), ("SGD", contenders.OPTIMIZERS["SGD"])


class Trained(NamedTuple):
    """One weight or running statistic: before training, and after it in each library."""

    start: np.ndarray
    ours: np.ndarray
    theirs: np.ndarray


@pytest.fixture
def train(torch, tmp_path):
    """Trains a model in both libraries, holding their losses together. Returns each ``Trained`` by name."""

    def in_both(name, optimizer, batches, device="cpu", dtype="float32", side=None):
        torch.manual_seed(0)
        model, tape, rng, (kind, settings) = MODELS[name], tg.Tape(), np.random.default_rng(0), optimizer
        shape, label_shape = model.shape, model.label_shape
        if side:
            shape, label_shape = (shape[0], side, side), (side,) * len(label_shape)
        theirs, ours = model.build(torch).to(getattr(torch, dtype)), tape.add(model.build(tg).to(dtype))
        their_optimizer = getattr(torch.optim, kind)(theirs.parameters(), **settings)
        with tape.record("train"):
            x, y = tape.input("x", ("batch", *shape), dtype), tape.input("y", ("batch", *label_shape), "int64")
            loss = tg.cross_entropy(ours(x), y)
            loss.backward()
            getattr(tg.optim, kind)(tape.parameters(), **settings).step()
            tape.output("loss", loss)
        tape.load_weights(theirs.state_dict())
        tape.save(tmp_path / "model.tape")
        # These tensors share their memory with the module, so they follow its training.
        state = {name: tensor.numpy() for name, tensor in theirs.state_dict().items() if tensor.is_floating_point()}
        start = {name: value.copy() for name, value in state.items()}

        with tg.Session(tg.load(tmp_path / "model.tape"), device, threads=5) as session:
            for batch in batches:
                x, y = (
                    rng.standard_normal((batch, *shape), dtype),
                    rng.integers(model.classes, size=(batch, *label_shape)),
                )
                their_optimizer.zero_grad()
                expected = torch.nn.functional.cross_entropy(theirs(torch.from_numpy(x)), torch.from_numpy(y))
                expected.backward()
                their_optimizer.step()
                assert session.run("train", {"x": x, "y": y})["loss"] == pytest.approx(expected.item(), abs=1e-3)
            return {name: Trained(start[name], session.read(name), state[name]) for name in state}

    return in_both


def assert_changed_alike_in_float32(weights):
    """Only in the norm: where rounding flips a ReLU, a few cells of a gradient change by a lot."""
    for name, (start, ours, theirs) in weights.items():
        rounding = np.linalg.norm(np.spacing(start))
        assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs - start) + rounding, name


def test_the_mnist_cnn_follows_pytorch_over_six_adam_steps(train, device):
    # The emulated GPU is slow.
    batches = (2, 1, 3, 2, 1, 2) if device == "cuda" else (16, 5, 32, 1, 16, 23)
    assert_changed_alike_in_float32(train("MNIST CNN", ADAM, batches, device))


@pytest.mark.parametrize("name", ["U-Net", "Mixed CNN", "ResNet-18"])
def test_each_weight_changes_as_in_pytorch_at_the_benchmarks_sizes(train, name):
    assert_changed_alike_in_float32(train(name, SGD, (2, 2, 2)))


@pytest.mark.parametrize(("name", "side"), [("U-Net", 24), ("Mixed CNN", 28), ("ResNet-18", 40)])
def test_each_cell_of_each_weight_changes_as_in_pytorch_in_float64(train, name, side):
    for weight, (start, ours, theirs) in train(name, SGD, (2, 2), dtype="float64", side=side).items():
        assert relative_error(ours - start, theirs - start) < 1e-9, weight


@pytest.mark.parametrize("work", [Work("MobileNetV2", 1), Work("ResNet-50", 1), Work("Mixed CNN", 2, "SGD")], ids=str)
def test_the_benchmarks_contenders_compute_the_same(torch, work, tmp_path):
    weights = contenders.save_weights(work, tmp_path)
    ours, theirs = contenders.tapegraph_step(work, weights, 5), contenders.pytorch_step(work, weights, 1)
    assert relative_error([ours() for _ in range(3)], [theirs() for _ in range(3)]) < 1e-3
