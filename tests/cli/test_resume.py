"""Whatever stops a run, its last save is whole, and resuming ends where an unbroken run does."""

import errno
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.files.tape_file import read_tape, write_tape
from tapegraph.training.batches import Batches
from tests.cli.models import REFERENCE, ROOT, blobs, classifier, values

RUN = ("--data", "data.npz", "--batch-size", 16, "--seed", 3, *REFERENCE)


@pytest.fixture
def model(model):
    """With dropout, whose masks must resume too."""
    classifier(between=tg.dropout).save(model)
    return model


def without_seconds(path):
    return [line.rsplit(",", 1)[0] for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize(("steps", "number"), [(1, signal.SIGINT), (3, signal.SIGTERM), (5, signal.SIGTERM)])
@pytest.mark.parametrize(
    "more",
    [[], ["--schedule", "cosine", "--lr", 0.1], ["--loss", "cross-entropy", "--new-head", 4, "--freeze", "*.bias"]],
)
def test_a_signal_saves_and_resuming_gives_the_same_bytes(cli, model, after_step, steps, number, more):
    words = ["train", model, *RUN, "--epochs", 3, "--validation", 0.2, *more]
    cli(*words, "--save", "whole.tape", "--log", "whole.csv")
    words += ["--save", "broken.tape", "--log", "broken.csv", "--resume"]
    handler = signal.getsignal(number)

    after_step(steps, lambda: signal.raise_signal(number))
    assert "interrupted: saved 'broken.tape'" in cli(*words, status=1).stderr
    assert steps <= values("broken.tape")["step"] < 9
    assert signal.getsignal(number) == handler
    cli(*words)

    assert Path("broken.tape").read_bytes() == Path("whole.tape").read_bytes()
    assert without_seconds("broken.csv") == without_seconds("whole.csv")


def test_resuming_is_exact_on_every_device(cli, model, after_step, device):
    words = ["train", model, *RUN, "--device", device, "--epochs", 2]
    cli(*words, "--save", "whole.tape")

    after_step(2, lambda: signal.raise_signal(signal.SIGINT))
    cli(*words, "--save", "broken.tape", status=1)
    cli(*words, "--save", "broken.tape", "--resume")

    assert Path("broken.tape").read_bytes() == Path("whole.tape").read_bytes()


@pytest.mark.parametrize(("source", "save"), [("model.tape", "a.tape"), ("a.tape", "a.tape"), ("a.tape", "b.tape")])
def test_a_finished_run_takes_more_epochs_and_remembers_its_options(cli, model, source, save):
    cli("train", model, *RUN, "--epochs", 3, "--save", "whole.tape")
    cli("train", model, *RUN, "--save", "a.tape")

    for epochs in (2, 3):
        result = cli("train", source, "--data", "data.npz", *REFERENCE, "--epochs", epochs, "--resume", "--save", save)
        assert len(result.stdout.splitlines()) == 1

    assert Path(save).read_bytes() == Path("whole.tape").read_bytes()


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_a_real_process_can_be_ended_at_any_time(cli, model, ending):
    words = [sys.executable, "-m", "tapegraph.cli", "train", model, *map(str, RUN), "--epochs", "100000"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([*words, "--save", "broken.tape"], stdout=subprocess.PIPE, env=environment) as process:
        process.stdout.readline()
        getattr(process, ending)()
        process.communicate()
    # On Windows both are a kill, with the status 1.
    assert process.returncode == (-signal.SIGKILL if (ending, os.name) == ("kill", "posix") else 1)
    epochs = int(values("broken.tape")["step"]) // 4 + 2

    cli("train", model, *RUN, "--epochs", epochs, "--save", "broken.tape", "--resume")
    cli("train", model, *RUN, "--epochs", epochs, "--save", "whole.tape")

    assert Path("broken.tape").read_bytes() == Path("whole.tape").read_bytes()


def test_a_second_ctrl_c_does_not_wait(cli, model, after_step):
    after_step(6, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])

    assert "Aborted" in cli("train", model, *RUN, "--epochs", 3, "--save", "out.tape", status=1).stderr
    assert values("out.tape")["step"] == 4


def test_an_epoch_that_was_logged_but_not_saved_is_logged_once(cli, model):
    words = ["train", model, *RUN, "--save", "out.tape", "--log", "log.csv", "--resume"]
    cli(*words, "--epochs", 1)
    saved = Path("out.tape").read_bytes()
    cli(*words, "--epochs", 2)
    expected = without_seconds("log.csv")
    Path("out.tape").write_bytes(saved)

    cli(*words, "--epochs", 2)

    assert without_seconds("log.csv") == expected
    assert [row.split(",")[0] for row in expected] == ["epoch", "1", "2"]


def test_a_full_disk_keeps_the_last_save(cli, model, after_step, monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    after_step(6, lambda: monkeypatch.setattr(os, "fsync", refuse))
    message = cli("train", model, *RUN, "--epochs", 3, "--save", "out.tape", status=1).stderr

    assert "No space left on device" in message
    assert "the last good save is 'out.tape', after epoch 1" in message
    assert values("out.tape")["step"] == 4
    assert sorted(path.name for path in Path().iterdir()) == ["data.npz", "model.tape", "out.tape"]


def test_a_nan_loss_stops_and_keeps_the_last_good_save(cli, model, after_step):
    np.save("x.npy", blobs()["x"])
    mapped = np.load("x.npy", mmap_mode="r+")
    after_step(4, lambda: mapped.fill(np.nan))

    message = cli("train", model, *RUN, "--data", "x=x.npy", "--epochs", 3, "--save", "out.tape", status=1).stderr

    assert "epoch 2, step 1: the loss is nan" in message
    assert values("out.tape")["step"] == 4
    assert all(np.isfinite(value).all() for value in values("out.tape").values())


def test_weights_that_the_last_step_ruined_are_not_saved(cli, model):
    classifier(tg.optim.SGD).save(model)
    np.savez("data.npz", x=blobs(4)["x"] * 1e20, y=[2, 0, 1, 1])

    message = cli("train", model, *RUN, "--lr", 1e30, "--save", "out.tape", status=1).stderr

    assert "is no longer finite\ntraining stopped; nothing was saved" in message
    assert not Path("out.tape").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model.tape", "--batch-size", 8], "with --batch-size 8: the run began with --batch-size 16"),
        (["model.tape", "--lr", 0.5], "the run began without --lr"),
        (["model.tape", "--epochs", 3], "the run began with --epochs 1"),
        (["model.tape", "--data", "other.npz"], "trained on other data"),
        (["other.tape"], "out.tape was not saved by training other.tape"),
    ],
)
def test_resuming_refuses_what_would_not_end_as_the_unbroken_run(cli, model, words, message):
    cli("train", model, *RUN, "--schedule", "cosine", "--save", "out.tape")
    before = Path("out.tape").read_bytes()
    np.savez("other.npz", x=blobs()["x"] + 1)
    classifier(tg.optim.SGD).save("other.tape")

    assert message in cli("train", *RUN, "--save", "out.tape", "--resume", *words, status=1).stderr
    assert Path("out.tape").read_bytes() == before


@pytest.mark.parametrize(
    "change",
    [{"progress": 3}, {"progress": {"epoch": -1}}, {"settings": {"batch_size": "16"}}, {"settings": {"freeze": [1]}}],
)
def test_malformed_resume_state_is_refused(cli, model, change):
    cli("train", model, *RUN, "--save", "out.tape")
    data = read_tape("out.tape")
    state = data.metadata["training"]
    state |= {key: state[key] | value if isinstance(value, dict) else value for key, value in change.items()}
    write_tape("out.tape", replace(data, metadata={"training": state}))

    assert "'training' is malformed" in cli("train", model, *RUN, "--save", "out.tape", "--resume", status=1).stderr


@pytest.mark.parametrize(
    "stage",
    [
        ["--data", "other.npz"],
        ["--data", "other.npz", "--batch-size", 5],
        ["--data", "data.npz", "--lr", 0.01],
        ["--data", "other.npz", "--loss", "cross-entropy", "--new-head", 4],
    ],
)
def test_a_second_stage_may_always_pass_resume(cli, model, after_step, stage):
    np.savez("other.npz", **blobs(40))
    first = ["train", model, *RUN, "--epochs", 4, "--resume", "--save", "pre.tape"]
    second = ["train", "pre.tape", *stage, *REFERENCE, "--epochs", 2, "--save"]
    cli(*first)
    cli(*second, "whole.tape")

    after_step(1, lambda: signal.raise_signal(signal.SIGTERM))
    assert "other data or options: starting" in cli(*second, "fine.tape", "--resume", status=1).stderr
    cli(*first)
    assert "resuming 'fine.tape'" in cli(*second, "fine.tape", "--resume").stderr

    assert Path("fine.tape").read_bytes() == Path("whole.tape").read_bytes()


@pytest.mark.parametrize(("save", "message"), [("pre.tape", "trained on other data"), ("model.tape", "not saved by")])
def test_a_second_stage_replaces_no_file_of_another_run(cli, model, save, message):
    np.savez("other.npz", **blobs(40))
    cli("train", model, *RUN, "--save", "pre.tape")
    before = Path(save).read_bytes()

    assert message in cli("train", "pre.tape", "--data", "other.npz", "--resume", "--save", save, status=1).stderr
    assert Path(save).read_bytes() == before


def test_the_steps_before_a_bad_label_are_saved(cli, model, device):
    data = blobs()
    data["y"][Batches(np.arange(50), 16, 50).shuffled(3, 0)[2][0]] = 7
    np.savez("data.npz", **data)

    message = cli("train", model, *RUN, "--device", device, "--save", "out.tape", status=1).stderr

    assert "the last good save is 'out.tape', after step 2 of epoch 1" in message
    assert values("out.tape")["step"] == 2
