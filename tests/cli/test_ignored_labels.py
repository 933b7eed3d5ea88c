"""A batch whose labels are all ignored has a mean loss of 0 / 0."""

import signal
from pathlib import Path

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.training.batches import Batches, split
from tapegraph.training.state import Settings
from tests.cli.models import REFERENCE, blobs, layer, log_rows, sparse_labels, values

LOSSES = {
    "plain": lambda ops, scores, y: ops.cross_entropy(scores, y),
    "smoothed": lambda ops, scores, y: ops.cross_entropy(scores, y, label_smoothing=0.1),
    "nll": lambda ops, scores, y: ops.nll_loss(ops.log_softmax(scores, 1), y),
    "computed labels": lambda ops, scores, y: ops.cross_entropy(scores, y + 1, ignore_index=-99) * 0.5,
    "with a penalty": lambda ops, scores, y: ops.cross_entropy(scores, y) + (scores * scores).mean(),
    "two heads": lambda ops, scores, y: ops.cross_entropy(scores, y) + ops.cross_entropy(scores, y * 0),
}


@pytest.fixture
def train(cli):
    np.savez("data.npz", **sparse_labels())

    def invoke(loss, *words, save="out.tape", status=0):
        tape = tg.Tape()
        weights = layer(tape, "fc", 3, 4)
        with tape.record("train"):
            scores = tg.linear(tape.input("x", ("batch", 4)), *weights)
            loss(tg, scores, tape.input("y", ("batch",), "int64")).backward()
            tg.optim.Adam(tape.parameters(), lr=0.05).step()
        tape.save("net.tape")
        options = "--data", "data.npz", "--batch-size", 2, "--log", "log.csv", "--save", save, *REFERENCE
        return cli("train", "net.tape", *options, *words, status=status)

    return invoke


def assert_as_pytorch(torch, loss):
    weights = {name: torch.tensor(values("net.tape")[name], requires_grad=True) for name in ("fc.weight", "fc.bias")}
    optimizer, losses = torch.optim.Adam(weights.values(), lr=0.05), []
    x, y = map(torch.tensor, sparse_labels().values())
    for batch in Batches(np.arange(8), 2, 8).shuffled(0, 0):
        optimizer.zero_grad()
        value = loss(torch.nn.functional, x[batch] @ weights["fc.weight"].T + weights["fc.bias"], y[batch])
        value.backward()
        optimizer.step()
        losses.append(value.item())
    assert 0 < np.isnan(losses).sum() < 4
    assert float(log_rows()[0]["loss"]) == pytest.approx(np.nanmean(losses), rel=1e-5)
    for name, expected in weights.items():
        np.testing.assert_allclose(values("out.tape")[name], expected.detach(), atol=1e-5)


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_it_trains_as_in_pytorch_and_stays_out_of_the_mean(train, torch, loss):
    train(loss)

    assert_as_pytorch(torch, loss)


def test_every_device_pairs_a_loss_with_its_own_labels(train, torch, device):
    train(LOSSES["plain"], "--device", device)

    assert_as_pytorch(torch, LOSSES["plain"])


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_the_run_resumes_exactly(train, after_step, steps):
    train(LOSSES["plain"], save="whole.tape")
    expected = log_rows()[0]["loss"]

    after_step(steps, lambda: signal.raise_signal(signal.SIGTERM))
    train(LOSSES["plain"], status=1)
    train(LOSSES["plain"], "--resume")

    assert Path("out.tape").read_bytes() == Path("whole.tape").read_bytes()
    assert log_rows()[0]["loss"] == expected


@pytest.mark.parametrize(
    "loss",
    [
        lambda _, scores, y: tg.cross_entropy(scores, y) + (scores.detach().sum() * 0 - 1).sqrt(),
        lambda _, scores, y: tg.cross_entropy(scores, y) + tg.cross_entropy(scores.detach() * np.nan, y * 0),
    ],
    ids=["another term", "another head"],
)
def test_a_real_nan_beside_it_stops_training(train, loss):
    np.savez("data.npz", x=blobs(8)["x"], y=np.full(8, -100))

    assert "step 1: the loss is nan" in train(loss, status=1).stderr


def test_a_nan_in_an_ignored_example_is_not_saved(train):
    np.savez("data.npz", x=np.full((2, 4), np.nan), y=[-100, -100])

    assert "is no longer finite" in train(LOSSES["plain"], status=1).stderr
    assert not Path("out.tape").exists()


def test_an_epoch_without_labels_says_so(train):
    np.savez("data.npz", x=blobs(8)["x"], y=np.full(8, -100))

    assert "epoch 1 has no mean loss" in train(LOSSES["plain"]).stderr


def test_the_validation_loss_leaves_it_out(train):
    data, held = blobs(12), split(12, Settings(validation=0.5))[1]
    data["y"][held[:4]] = -100
    np.savez("data.npz", **data)

    train(LOSSES["plain"], "--validation", 0.5)

    scores = data["x"][held[4:]] @ values("out.tape")["fc.weight"].T + values("out.tape")["fc.bias"]
    expected = np.mean(np.log(np.exp(scores).sum(1)) - scores[[0, 1], data["y"][held[4:]]])
    assert float(log_rows()[0]["validation_loss"]) == pytest.approx(expected, rel=1e-5)


def test_accuracy_passes_over_the_label_that_the_loss_ignores(cli):
    tape = tg.Tape()
    scale = tape.parameter("scale", np.float32(1))
    with tape.record("predict"):
        tape.output("logits", tape.input("x", ("batch", 4)) * scale)
    with tape.record("train"):
        scores = tape.input("x", ("batch", 4)) * scale
        tg.cross_entropy(scores, tape.input("y", ("batch",), "int64"), ignore_index=255).backward()
        tg.optim.SGD([scale]).step()
    tape.save("net.tape")
    np.savez("data.npz", x=np.eye(4)[[1] * 20], y=[1, 255] * 10)

    result = cli("train", "net.tape", "--data", "data.npz", "--validation", 0.5, "--save", "out.tape", *REFERENCE)

    assert "validation accuracy 1 " in result.stdout
