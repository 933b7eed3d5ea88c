"""``train --loss`` on a tape that has a model in both its modes."""

import numpy as np
import pytest

import tapegraph as tg
from tapegraph import nn
from tapegraph.tape import data_of
from tapegraph.training.modes import pair_modes
from tests.cli.models import REFERENCE, blobs, log_rows, values
from tests.support import instructions


@pytest.fixture
def tape():
    tape = tg.Tape()
    model = tape.add(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 3)))
    for name, training in (("predict", False), ("forward", True)):
        with tape.record(name):
            tape.output("output", model.train(training)(tape.input("x", ("batch", 4))))
    pair_modes(data_of(tape), "predict", "forward")
    return tape


@pytest.fixture
def tune(cli, tape):
    def invoke(loss, *words, **data):
        tape.save("in.tape")
        np.savez("data.npz", **data or blobs())
        cli("train", "in.tape", "--data", "data.npz", "--save", "out.tape", "--loss", loss, *REFERENCE, *words)
        return values("out.tape")

    return invoke


@pytest.mark.parametrize("words", [(), ("-p", "predict"), ("-p", "forward"), ("--new-head", 4)])
def test_training_moves_the_statistics_and_drops_out(tune, words):
    weights = tune("cross-entropy", *words)

    np.testing.assert_allclose(weights["0.running_mean"], 0.1 * blobs()["x"].mean(0), rtol=1e-5)
    assert any("DROPOUT" in each.name for each in instructions(tg.load("out.tape"), "train"))


@pytest.mark.parametrize("words", [(), ("-p", "forward")])
def test_the_validation_loss_is_that_of_predict(tune, words):
    x = np.ones((8, 4), np.float32)

    weights = tune("mse", "--validation", 0.5, "--log", "log.csv", *words, x=x, y=x[:, :3])

    normal = (1 - weights["0.running_mean"]) / np.sqrt(weights["0.running_var"] + 1e-5)
    output = weights["2.weight"] @ (normal * weights["0.weight"] + weights["0.bias"]) + weights["2.bias"]
    assert float(log_rows()[0]["validation_loss"]) == pytest.approx(np.mean((output - 1) ** 2), rel=1e-5)


def test_both_modes_share_a_new_head_under_the_old_ids(tune):
    assert tune("cross-entropy", "--new-head", 5)["2.weight"].shape == (5, 4)

    tuned = tg.load("out.tape")
    assert [each.id for each in tuned.parameters()] == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert "2.weight" in tuned.state_dict("predict").keys() & tuned.state_dict("forward").keys()


def test_recording_predict_anew_ends_the_pairing(tune, tape):
    with tape.record("predict"):
        tape.output("output", 2 * tape.call("predict", {"x": tape.input("x", ("batch", 4))})["output"])

    assert not tune("cross-entropy")["0.running_mean"].any()


def test_a_module_from_pytorch_is_fine_tuned_as_it_is_there(cli, torch):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 3))
    x, y = map(torch.from_numpy, blobs().values())
    tg.from_torch(module, {"input": x[:1]}).save("in.tape")
    np.savez("data.npz", input=x, y=y)

    recipe = "--loss", "cross-entropy", "--optimizer", "sgd", "--lr", 0.1, "--epochs", 2
    cli("train", "in.tape", "--data", "data.npz", "--save", "out.tape", *recipe, *REFERENCE)

    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(x), y).backward()
        optimizer.step()
    tuned = {name: torch.from_numpy(array) for name, array in tg.load("out.tape").state_dict().items()}
    torch.testing.assert_close(tuned, dict(module.state_dict()))
