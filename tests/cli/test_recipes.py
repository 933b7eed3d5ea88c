"""The options of ``train`` that make a recipe: rates, optimizers, clipping, validation data and early stopping."""

import signal
from pathlib import Path

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.optim import lr_scheduler
from tapegraph.runtime.executor import Executor
from tapegraph.training.state import MOST_EPOCHS_KEPT, Epoch, Progress, RunState, Settings
from tapegraph.training.validation import Validation
from tests.cli.models import (
    REFERENCE,
    blobs,
    classifier,
    classifier_logits,
    log_rows,
    picture_network,
    values,
    write_photographs,
)


@pytest.fixture
def train(cli, model):
    def invoke(*words, data="data.npz", save="out.tape", status=0):
        return cli("train", model, "--data", data, "--save", save, *REFERENCE, *words, status=status)

    return invoke


def pytorch_weights(torch, model, batches, make, clip=None):
    """``make`` gives the optimizer, and then any scheduler."""
    weights = {
        each.id: torch.tensor(values(model)[each.id], requires_grad=True) for each in tg.load(model).parameters()
    }
    optimizer, *schedulers = make(torch, list(weights.values()))
    x, y = map(torch.tensor, blobs().values())
    for batch in batches:
        hidden = (x[batch] @ weights["hidden.weight"].T + weights["hidden.bias"]).relu()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(hidden @ weights["fc.weight"].T + weights["fc.bias"], y[batch]).backward()
        if clip:
            assert torch.nn.utils.clip_grad_norm_(weights.values(), clip) > clip
        for each in (optimizer, *schedulers):
            each.step()
    return {name: weight.detach().numpy() for name, weight in weights.items()}


def assert_weights(expected):
    for name, weight in expected.items():
        np.testing.assert_allclose(values("out.tape")[name], weight, atol=2e-6)


@pytest.mark.parametrize(
    ("kind", "words", "settings"),
    [
        ("AdamW", [], {}),
        ("AdamW", ["--weight-decay", 0.5, "--momentum", 0.7], {"weight_decay": 0.5, "betas": (0.7, 0.999)}),
        ("SGD", ["--weight-decay", 0.1, "--momentum", 0.9], {"weight_decay": 0.1, "momentum": 0.9}),
    ],
)
def test_a_whole_recipe_follows_pytorch(train, model, taken, torch, kind, words, settings):
    recipe = "--lr", 0.02, "--warmup", 5, "--schedule", "cosine", "--clip-norm", 0.25, "--epochs", 3, "--batch-size", 16
    train("--loss", "cross-entropy", "--optimizer", kind.lower(), *words, *recipe)

    def make(m, weights):
        optimizer, schedulers = getattr(m.optim, kind)(weights, lr=0.02, **settings), m.optim.lr_scheduler
        parts = [schedulers.LinearLR(optimizer, 1 / 5, total_iters=4), schedulers.CosineAnnealingLR(optimizer, 7)]
        return optimizer, schedulers.SequentialLR(optimizer, parts, [5])

    assert_weights(pytorch_weights(torch, model, taken, make, clip=0.25))


def grouped(m, weights, lr, schedule=None):
    optimizer = m.optim.SGD([{"params": weights[:2]}, {"params": weights[2:], "lr": 10 * lr}], lr=lr, momentum=0.9)
    return [optimizer, *([schedule(m.optim.lr_scheduler, optimizer, lr)] if schedule else [])]


def save_grouped(model, schedule=None):
    tape = classifier(None)
    with tape.record("train"):
        logits = tape.call("predict", {"x": tape.input("x", ("batch", 4))})["logits"]
        tg.cross_entropy(logits, tape.input("y", ("batch",), "int64")).backward()
        for each in grouped(tg, tape.parameters(), 0.5, schedule):
            each.step()
    tape.save(model)


SCHEDULES = [
    None,
    lambda s, o, lr: s.SequentialLR(o, [s.LinearLR(o, 0.1, total_iters=3), s.CosineAnnealingLR(o, 5)], [3]),
    lambda s, o, lr: s.OneCycleLR(o, [lr, 10 * lr], 8),
]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_groups_keep_their_ratio_and_a_recorded_schedule_goes_on(train, model, taken, torch, after_step, schedule):
    save_grouped(model, schedule)
    words = "--lr", 0.003, "--epochs", 2, "--batch-size", 16, "--clip-norm", 0.25
    train(*words)

    assert_weights(pytorch_weights(torch, model, taken, lambda m, w: grouped(m, w, 0.003, schedule), clip=0.25))
    after_step(3, lambda: signal.raise_signal(signal.SIGTERM))
    train(*words, save="broken.tape", status=1)
    train(*words, "--resume", save="broken.tape")
    assert Path("broken.tape").read_bytes() == Path("out.tape").read_bytes()


def test_a_schedule_scales_every_group_but_no_recorded_one(train, model, taken, torch):
    save_grouped(model)
    train("--lr", 0.003, "--warmup", 3, "--batch-size", 10)

    def warming(s, o, lr):
        return s.LinearLR(o, 1 / 3, total_iters=2)

    assert_weights(pytorch_weights(torch, model, taken, lambda m, w: grouped(m, w, 0.003, warming)))
    save_grouped(model, warming)
    assert "steps a scheduler of its own" in train("--schedule", "cosine", status=1).stderr


def test_a_scheduler_in_another_program_gets_a_note(train, model):
    tape = classifier()
    with tape.record("end of epoch"):
        lr_scheduler.StepLR(tg.optim.Adam(tape.parameters()), 1).step()
    tape.save(model)

    assert "the scheduler in program 'end of epoch' is not stepped" in train().stderr


def test_clipping_refuses_a_backward_pass_after_an_update(train, model):
    tape = classifier()
    with tape.record("train"):
        inputs = {"x": tape.input("x", ("batch", 4)), "y": tape.input("y", ("batch",), "int64")}
        tape.call("train", inputs)
        tape.output("loss", tape.call("train", inputs)["loss"])
    tape.save(model)

    assert "no joint norm" in train("--clip-norm", 1, status=1).stderr


def test_the_best_epoch_is_saved_and_patience_ends_the_run(train, model):
    # The outputs pass these targets on their way to the training data's.
    held = blobs(30)
    halfway = (classifier_logits(values(model), held["x"]) + np.eye(3)[held["y"]] * 3) / 2
    np.savez("held.npz", x=held["x"], y=halfway)
    np.savez("data.npz", x=blobs()["x"], y=np.eye(3)[blobs()["y"]] * 3)
    words = ["--loss", "mse", "--lr", 0.02, "--validation-data", "held.npz", "--epochs", 90, "--log", "log.csv"]

    notes = train(*words, "--patience", 3, "--save-best", "best.tape").stderr

    scores = [float(row["validation_loss"]) for row in log_rows()]
    best = int(np.argmin(scores)) + 1
    assert 1 < best == len(scores) - 3
    assert (values("best.tape")["step"], values("out.tape")["step"]) == (best, best + 3)
    error = classifier_logits(values("best.tape"), held["x"]) - halfway
    assert np.mean(error**2) == pytest.approx(min(scores), rel=1e-5)
    assert f"no better validation score in 3 epochs\nepoch {best} has the best validation loss" in notes
    assert not train(*words, "--resume").stdout
    assert len(train(*words, "--resume", "--patience", 5).stdout.splitlines()) == 2


def test_a_higher_accuracy_is_better_and_a_tie_is_not(train):
    train(
        "--validation",
        0.4,
        "--lr",
        0.02,
        "--epochs",
        40,
        "--patience",
        8,
        "--save-best",
        "best.tape",
        "--log",
        "log.csv",
    )

    scores = [float(row["validation_accuracy"]) for row in log_rows()]
    assert scores[0] < scores[-1] == 1
    assert values("best.tape")["step"] == scores.index(1) + 1 == len(scores) - 8


def test_a_recorded_loss_is_validated_in_eval_mode(train, model):
    class Attend(tg.nn.Dropout):
        def forward(self, x):
            tokens = x.unsqueeze(2)
            return tg.scaled_dot_product_attention(tokens, tokens, tokens, dropout_p=self.p * self.training).squeeze(2)

    tape, layers = tg.Tape(), (tg.nn.Linear(4, 5), tg.nn.BatchNorm1d(5), tg.nn.Dropout(), Attend())
    network = tape.add(tg.nn.Sequential(*layers, tg.nn.Linear(5, 4)))
    with tape.record("train"):
        x = tape.input("x", ("batch", 4))
        tg.mse_loss(network(x), x).backward()
        tg.optim.SGD(tape.parameters()).step()
    with tape.record("predict"):
        tape.output("y", network.eval()(tape.input("x", ("batch", 4))))
    tape.save(model)

    train("--validation-data", "data.npz", "--batch-size", 7, "--log", "log.csv")

    predicted = tg.Session(tg.load("out.tape"), "reference").run("predict", {"x": blobs()["x"]})["y"]
    assert float(log_rows()[0]["validation_loss"]) == pytest.approx(np.mean((predicted - blobs()["x"]) ** 2), rel=1e-5)


@pytest.mark.parametrize("steps", [2, 4])
def test_every_option_resumes_to_the_same_bytes(train, model, after_step, steps):
    picture_network().save(model)
    write_photographs("photos")
    write_photographs("held", 2, ["green", "red"], seed=1)
    data = "--validation-data", "held"
    recipe = ["--loss", "cross-entropy", "--optimizer", "adamw", "--weight-decay", 0.1, "--momentum", 0.8, "--lr", 0.05]
    recipe += ["--warmup", 4, "--schedule", "cosine", "--clip-norm", 1, "--augment", "flip,crop,rotate,color"]
    recipe += ["--epochs", 3, "--batch-size", 7, "--patience", 2, *data]
    train(*recipe, "--save-best", "best.tape", "--report", "whole.html", data="photos")
    unbroken = {name: Path(name).read_bytes() for name in ("out.tape", "best.tape", "whole.html")}
    for name in unbroken:
        Path(name).unlink()

    after_step(steps, lambda: signal.raise_signal(signal.SIGTERM))
    train(*recipe, "--save-best", "best.tape", data="photos", status=1)
    train("--resume", *data, "--save-best", "best.tape", "--report", "whole.html", data="photos")

    assert {name: Path(name).read_bytes() for name in unbroken} == unbroken


def test_validation_data_must_match(train, model):
    np.savez("held.npz", **blobs(9))
    train("--validation-data", "held.npz")
    assert "began with --validation-data" in train("--resume", status=1).stderr
    assert "with other --validation-data" in train("--resume", "--validation-data", "data.npz", status=1).stderr

    picture_network().save(model)
    write_photographs("photos", 1)
    write_photographs("held", 1, ["green", "grey"])
    message = train("--loss", "cross-entropy", "--validation-data", "held", data="photos", status=1).stderr
    assert "held has the classes 'grey', which the training data lacks" in message


def test_patience_starts_anew_in_a_run_that_kept_no_scores():
    assert not RunState(Settings(patience=2), Progress(9), "train", "", 0).is_out_of_patience


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones((6, 3))}, "the input 'x' needs the shape (batch, 4)"),
        ({"y": np.eye(3, dtype=int)[[0, 1, 2] * 2]}, "the input 'y' needs the shape (batch,)"),
        ({"y": [-1, 1, 2, 0, 3, 1]}, "the input 'y' holds 3 at [4], but the network scores the classes 0 to 2"),
        ({"y": [0, 1, 2, 0, 1.5, 1]}, "the input 'y' holds 1.5 at [4]"),
    ],
)
def test_bad_validation_arrays_are_refused_before_the_first_step(train, change, message):
    np.savez("held.npz", **blobs(6) | change)

    assert f"--validation-data: {message}" in train("--validation-data", "held.npz", status=1).stderr
    assert not Path("out.tape").exists()


def test_a_prediction_that_is_nan_gives_no_accuracy(train):
    held = blobs(6)
    held["x"][3] = np.nan
    np.savez("held.npz", **held)

    assert "validation accuracy nan" in train("--validation-data", "held.npz", "--save-best", "best.tape").stdout
    assert not Path("best.tape").exists()


def test_an_epoch_is_saved_if_its_validation_does_not_fit(train, monkeypatch):
    def refuse(*_):
        raise tg.DeviceError("out of memory")

    train("--validation", 0.2, "--batch-size", 8)
    unbroken = Path("out.tape").read_bytes()
    Path("out.tape").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(Validation, "score", refuse)
        assert "after step 5 of epoch 1" in train("--validation", 0.2, "--batch-size", 8, status=1).stderr

    train("--resume")
    assert Path("out.tape").read_bytes() == unbroken


def test_under_a_memory_limit_training_frees_its_arena_for_validation(train, monkeypatch):
    words, executors, held, run = ("--validation", 0.2, "--epochs", 2), {}, [], Executor.run
    train(*words)
    unlimited = Path("out.tape").read_bytes()

    def watched(executor, name, *arguments):
        executors[name] = executor
        if name == "predict":
            held.append(executors["train"].arena.nbytes)
        return run(executor, name, *arguments)

    monkeypatch.setattr(Executor, "run", watched)
    train(*words, "--memory-limit", "1MB")

    assert held == [0, 0]
    assert Path("out.tape").read_bytes() == unlimited


def test_a_long_history_is_thinned_evenly():
    state = RunState(Settings(), Progress(), "train", "", 0)
    for number in range(1, 1001):
        state = state.after_epoch(Epoch(number, 1.0, None, None), lower_is_better=True)
        assert len(state.history) <= MOST_EPOCHS_KEPT + 1
    assert [each.number for each in state.history] == [*range(1, 1000, 4), 1000]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--patience", 2], 2, "--patience follows the validation score"),
        (["--save-best", "best.tape"], 2, "--save-best follows the validation score"),
        (["--validation", 0.2, "--validation-data", "data.npz"], 2, "either --validation or --validation-data"),
        (["--validation", 0.2, "--save-best", "out.tape"], 2, "two outputs"),
        (["--log", "same", "--report", "same"], 2, "two outputs"),
        (["--report", "data.npz"], 2, "would overwrite"),
        (["--weight-decay", 0.1], 2, "needs --loss"),
        (["--augment", "flip,blur"], 2, "there is no 'blur'"),
        (["--augment", "flip"], 1, "--augment needs a batch of images"),
        (["--label", "kind"], 2, "is not a table"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(train, words, status, message):
    assert message in train(*words, status=status).stderr
    assert sorted(path.name for path in Path().iterdir()) == ["data.npz", "model.tape"]


def test_the_help_has_groups(cli):
    lines = cli("train", "--help").stdout.splitlines()
    headings = [line for line in lines if line.endswith(":") and line[0] != " "]
    assert headings == ["Data:", "Recipe:", "Fine-tuning:", "Validation:", "Outputs:", "Running:"]
