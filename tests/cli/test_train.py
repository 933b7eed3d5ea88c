import os
from pathlib import Path

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.training.state import Progress
from tests.cli.models import REFERENCE, blobs, classifier, classifier_logits, log_rows, values


@pytest.fixture
def train(cli, model):
    def invoke(*words, data=("--data", "data.npz"), status=0):
        return cli("train", model, *data, "--save", "out.tape", *REFERENCE, *words, status=status)

    return invoke


def test_each_epoch_sees_every_example_once_in_a_new_order(train, model, taken):
    before = model.read_bytes()

    result = train("--epochs", 2, "--batch-size", 16)

    assert [len(batch) for batch in taken] == [16, 16, 16, 2] * 2
    first, second = np.concatenate(taken[:4]), np.concatenate(taken[4:])
    assert sorted(first) == sorted(second) == list(range(50))
    assert list(first) != list(second)
    assert [line.split()[:3] for line in result.stdout.splitlines()] == [["epoch", f"{n}/2", "loss"] for n in (1, 2)]
    assert values("out.tape")["step"] == 8
    assert model.read_bytes() == before


def test_the_seed_decides_the_result(train):
    results = []
    for seed in (1, 1, 2):
        train("--batch-size", 8, "--seed", seed)
        results.append(values("out.tape")["fc.weight"].tobytes())

    assert results[0] == results[1] != results[2]


def test_weights_losses_and_cosine_rates_follow_pytorch(train, model, taken, torch):
    train("--epochs", 3, "--batch-size", 16, "--lr", 0.02, "--schedule", "cosine", "--log", "log.csv")

    weights = {
        name: torch.tensor(values(model)[name], requires_grad=True)
        for name in (p.id for p in tg.load(model).parameters())
    }
    optimizer = torch.optim.Adam(weights.values(), lr=0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=12)
    x, y = map(torch.tensor, blobs().values())
    sums, rates = [], []
    for batch in taken:
        hidden = (x[batch] @ weights["hidden.weight"].T + weights["hidden.bias"]).relu()
        loss = torch.nn.functional.cross_entropy(hidden @ weights["fc.weight"].T + weights["fc.bias"], y[batch])
        sums.append(loss.item() * len(batch))
        rates.append(schedule.get_last_lr()[0])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()

    for name, expected in weights.items():
        np.testing.assert_allclose(values("out.tape")[name], expected.detach(), atol=1e-5)
    np.testing.assert_allclose([float(row["loss"]) for row in log_rows()], np.reshape(sums, (3, 4)).sum(1) / 50, 1e-5)
    np.testing.assert_allclose([float(row["lr"]) for row in log_rows()], rates[3::4], 1e-5)
    assert values("out.tape")["lr"] == np.float32(0.02)


def test_a_gpu_runs_ahead_under_a_schedule_and_takes_each_step_s_rate(train, stand_in, monkeypatch):
    words = "--epochs", 1, "--batch-size", 10, "--lr", 0.02, "--schedule", "cosine"
    train(*words)
    expected, launched, after_step = values("out.tape"), [], Progress.after_step
    monkeypatch.setattr(
        Progress, "after_step", lambda *given: launched.append(stand_in.calls["cuGraphLaunch"]) or after_step(*given)
    )
    stand_in.calls.clear()
    train(*words, "--device", "cuda")
    assert launched == [2, 3, 4, 5, 5]
    for name, value in values("out.tape").items():
        np.testing.assert_allclose(value, expected[name], atol=1e-5)


def test_validation_scores_examples_that_are_never_trained_on(train, taken):
    result = train("--epochs", 2, "--batch-size", 30, "--lr", 0.01, "--validation", 0.4, "--log", "log.csv")

    trained, held, _, held_again = taken
    assert sorted([*trained, *held]) == list(range(50))
    assert list(held) == list(held_again)
    data = blobs()
    accuracy = np.mean(classifier_logits(values("out.tape"), data["x"][held]).argmax(1) == data["y"][held])
    assert 0 < accuracy < 1
    assert float(log_rows()[-1]["validation_accuracy"]) == pytest.approx(accuracy)
    assert f"validation accuracy {accuracy:.6g}" in result.stdout.splitlines()[-1]


def test_validation_gives_the_loss_where_there_are_no_labels(train, model, taken):
    data = {"x": blobs()["x"], "y": blobs()["x"][:, :3]}
    np.savez("data.npz", **data)

    train("--loss", "mse", "--batch-size", 7, "--validation", 0.2, "--log", "log.csv")

    held = np.concatenate(taken[6:])
    expected = np.mean((classifier_logits(values("out.tape"), data["x"][held]) - data["y"][held]) ** 2)
    assert float(log_rows()[0]["validation_loss"]) == pytest.approx(expected, rel=1e-5)
    assert values("out.tape")["step"] == 6


def test_npy_files_of_other_types_train_as_the_archive_does(train):
    train("--batch-size", 16)
    expected = values("out.tape")["fc.weight"]
    np.save("x.npy", np.asfortranarray(blobs()["x"].astype(">f8")))
    np.save("y.npy", blobs()["y"].astype(np.float32)[:, None])

    train("--batch-size", 16, data=("--data", "x=x.npy", "--data", "y=y.npy"))

    np.testing.assert_array_equal(values("out.tape")["fc.weight"], expected)


def test_a_fixed_batch_leaves_out_the_short_one_and_says_so(train, model, taken):
    classifier(batch=16).save(model)

    assert "cannot take a last batch of 2" in train().stderr
    assert [len(batch) for batch in taken] == [16] * 3
    assert "fixed batch of 16, not 8" in train("--batch-size", 8, status=1).stderr


def test_batch_norm_leaves_out_a_last_batch_of_one(train, model, taken):
    classifier(between=lambda x: tg.batch_norm(x, None, None, training=True)).save(model)

    assert "cannot take a last batch of 1" in train("--batch-size", 7).stderr
    assert [len(batch) for batch in taken] == [7] * 7


def test_the_root_of_the_backward_pass_stands_in_for_a_loss_output(train, model):
    tape = tg.Tape()
    weight = tape.parameter("w", [0.0])
    with tape.record("fit"):
        ((tape.input("x", ("batch", 4)) - weight) * tape.input("scale", ())).mean().backward()
        tg.optim.SGD([weight], lr=1, name="sgd").step()
    tape.save(model)
    np.savez("data.npz", x=np.ones((4, 4)), scale=2)

    assert "loss 2 " in train("--lr", 0.25).stdout
    assert values("out.tape")["w"] == 0.5


def test_a_terminal_gets_a_progress_bar_on_stderr(train, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")

    result = train("--batch-size", 10)

    assert "5/5" in result.stderr
    assert "\x1b" not in result.stdout


@pytest.mark.parametrize(
    ("arrays", "words", "status", "message"),
    [
        ({"y": None}, [], 1, "missing input 'y' int64 (batch,)"),
        ({"y": np.zeros(49)}, [], 1, "'x' has 50, 'y' has 49"),
        ({"x": np.zeros((0, 4)), "y": np.zeros(0)}, [], 1, "no examples"),
        ({"x": np.zeros((50, 5))}, [], 1, "needs the shape (batch, 4)"),
        ({"y": np.int64(1)}, [], 1, "needs the shape (batch,), not ()"),
        ({"y": np.full(50, 3)}, [], 1, "holds 3"),
        ({}, ["-p", "predict"], 1, "derive a training program with --loss"),
        ({}, ["--validation", 0.001], 1, "would hold out 0 of 50"),
        ({}, ["--save", "absent/out.tape"], 1, f"cannot write {os.path.join('absent', 'out.tape')!r}"),
        ({}, ["--save", "data.npz"], 2, "would overwrite"),
        ({}, ["--log", "model.tape"], 2, "would overwrite"),
        ({}, ["--lr", "nan"], 2, "--lr must be a number"),
        ({}, ["--epochs", 0], 2, "--epochs"),
        ({}, ["--freeze", "*"], 2, "needs --loss"),
        ({}, ["--std", "1,one"], 2, "numbers between commas"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_saved(train, arrays, words, status, message):
    np.savez("data.npz", **{name: array for name, array in (blobs() | arrays).items() if array is not None})

    assert message in train("--log", "log.csv", *words, status=status).stderr
    assert sorted(path.name for path in Path().iterdir()) == ["data.npz", "model.tape"]


def test_one_rate_for_several_optimizers_gets_a_note(train, model):
    tape = tg.Tape()
    trunk, top = tape.parameter("a", [0.0]), tape.parameter("b", [0.0])
    with tape.record("train"):
        (tape.input("x", ("batch", 4)) + trunk + top).mean().backward()
        tg.optim.SGD([trunk], lr=0.002, name="trunk").step()
        tg.optim.SGD([top], lr=0.04, name="top").step()
    tape.save(model)

    assert "--lr" not in train().stderr
    notes = train("--lr", 0.01).stderr

    assert "--lr 0.01 replaces the rates of all 2 optimizers: 'trunk.lr' was 0.002, 'top.lr' was 0.04" in notes
    np.testing.assert_allclose([values("out.tape")[name] for name in "ab"], -0.01, rtol=1e-6)


@pytest.mark.parametrize("data", [["data.npz"], ["x=data.npz", "--data", "y=data.npz"]])
def test_an_array_of_objects_matters_only_if_it_is_needed(train, data):
    np.savez("data.npz", **blobs(), meta={"source": "lab"})
    assert "not used from data.npz: 'meta'\n" in train(data=("--data", *data)).stderr

    np.savez("data.npz", x=blobs()["x"], y=blobs()["y"].astype(object))
    assert "data.npz: 'y' holds an array of Python objects" in train(data=("--data", *data), status=1).stderr
