"""``tapegraph train --distributed``."""

import signal

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.training.batches import Batches
from tapegraph.training.state import Progress, find_saved_run
from tests.cli.models import REFERENCE, blobs, classifier, picture_network, sparse_labels, values, write_photographs
from tests.distributed.jobs import DEADLINE, finished, started
from tests.distributed.programs import recorded
from tests.support import relative_error

pytestmark = pytest.mark.usefixtures("model")
TRAIN = ("train", "model.tape", *REFERENCE)
DATA = ("--data", "data.npz")


def command(ranks, *options, data=DATA):
    return [ranks, "-m", "tapegraph.cli", *TRAIN, *data, "--distributed", "--save", "out.tape", *options]


def epoch_lines(stdout):
    """Each line's numbers, without its time."""
    return [[float(word) for word in line.split()[2:-2] if word[0].isdigit()] for line in stdout.splitlines()]


def assert_close(path, other):
    actual, expected = values(path), values(other)
    assert actual.keys() == expected.keys()
    assert max(relative_error(actual[name], expected[name]) for name in expected) < 1e-5


def test_four_ranks_train_as_one_process_does_and_speak_once(cli, tmp_path):
    np.savez(tmp_path / "data.npz", **blobs(), spare=0)
    # The last batch has 3 examples, so one rank has none.
    options = "--batch-size", 14, "--epochs", 2, "--validation", 0.1, "--schedule", "cosine", "--log", "log.csv"
    alone = cli(*TRAIN, *DATA, "--save", "alone.tape", *options)
    job = finished(command(4, *options), cwd=tmp_path)
    assert_close("out.tape", "alone.tape")
    np.testing.assert_allclose(epoch_lines(job.stdout), epoch_lines(alone.stdout), rtol=1e-4)
    assert job.stderr == alone.stderr.replace("reference", "reference in 4 ranks")
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 3
    assert bytes(tg.load("out.tape").commands("train")) == bytes(tg.load("model.tape").commands("train"))


def test_a_recipe_on_augmented_photographs_is_that_of_one_process(cli, tmp_path):
    tape = picture_network()
    optimizer = tg.optim.SGD([{"params": tape.parameters("*.weight")}, {"params": tape.parameters("*.bias")}])
    scheduler = tg.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2], 9)
    with tape.record("train"):
        logits = tape.call("predict", {"x": tape.input("x", ("batch", 3, 8, 8))})["logits"]
        tg.cross_entropy(logits, tape.input("y", ("batch",), "int64")).backward()
        optimizer.step()
        scheduler.step()
    tape.save("model.tape")
    write_photographs("photos", 5)
    # The last batch has one example, so one rank has none.
    data, options = ("--data", "photos", "--validation-data", "photos"), ["--batch-size", 7, "--epochs", 3, "--lr", 0.3]
    options += ["--augment", "flip,crop,rotate,color", "--clip-norm", 1, "--patience", 2]

    alone = cli(*TRAIN, *data, *options, "--save", "alone.tape", "--save-best", "best.tape", "--report", "alone.html")
    job = finished(
        command(2, *options, "--save-best", "shared.tape", "--report", "shared.html", data=data), cwd=tmp_path
    )

    assert_close("out.tape", "alone.tape")
    assert_close("shared.tape", "best.tape")
    assert job.stderr == alone.stderr.replace("reference", "reference in 2 ranks")
    pages = [(tmp_path / name).read_text().partition("Confusion matrix")[2] for name in ("alone.html", "shared.html")]
    assert pages[0] == pages[1] != ""


def test_a_loss_for_each_example_is_averaged_over_all_ranks(cli, tmp_path):
    recorded(lambda net: tg.cross_entropy(net.logits, net.y, reduction="none") / 9, "float32").save("model.tape")
    alone = cli(*TRAIN, *DATA, "--save", "alone.tape", "--batch-size", 7)
    job = finished(command(2, "--batch-size", 7), cwd=tmp_path)
    np.testing.assert_allclose(epoch_lines(job.stdout), epoch_lines(alone.stdout), rtol=1e-4)


def test_a_signal_to_one_rank_stops_all_and_the_run_resumes_exactly(tmp_path):
    def noisy(hidden):
        return tg.dropout(tg.batch_norm(hidden, None, None, training=True), 0.2)

    classifier(between=noisy).save(tmp_path / "model.tape")
    # The last batch has 3 examples, and batch norm cannot take a slice of one.
    options = "--batch-size", 47, "--epochs", 2
    finished(command(2, *options), cwd=tmp_path)
    unbroken = (tmp_path / "out.tape").read_bytes()
    (tmp_path / "out.tape").unlink()

    script = (
        "import signal; from tapegraph.cli.main import main; from tapegraph.training.state import Progress\n"
        "after_step = Progress.after_step\n"
        "Progress.after_step = lambda *given: signal.raise_signal(signal.SIGTERM) or after_step(*given)\n"
        "main()"
    )
    stopped = finished(command(1, *options), [1, "-c", script, *command(1, *options)[3:]], cwd=tmp_path, status=1)
    assert stopped.stderr.count("interrupted: saved 'out.tape', after step 1 of epoch 1") == 1
    finished(command(2, "--resume"), cwd=tmp_path)
    assert (tmp_path / "out.tape").read_bytes() == unbroken


def test_ctrl_c_on_mpiexec_saves(tmp_path):
    with started(command(2, "--epochs", 10**6), cwd=tmp_path) as process:
        assert process.stdout.readline().startswith("epoch 1/")
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate(timeout=DEADLINE)
    assert stderr.count("interrupted: saved 'out.tape'") == 1
    assert find_saved_run(tmp_path / "model.tape", tmp_path / "out.tape")[1].progress != Progress()


def test_a_bad_label_on_one_rank_ends_all_and_keeps_the_last_save(cli, tmp_path):
    cli(*TRAIN, *DATA, "--save", "out.tape")
    saved, data = (tmp_path / "out.tape").read_bytes(), blobs()
    data["y"][1] = 9
    np.savez("data.npz", **data)
    job = finished(command(2, "--epochs", 2, "--resume"), cwd=tmp_path, status=1)
    assert job.stderr.count("Error") == 1
    assert "epoch 2, step 1: rank " in job.stderr
    assert "'y' holds 9" in job.stderr
    assert "the last good save is 'out.tape', after epoch 1" in job.stderr
    assert (tmp_path / "out.tape").read_bytes() == saved


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("absent.npz", "Error: rank 1: cannot read 'absent.npz'"),
        ("other.npz", "Error: ranks 0 and 1 differ in the data"),
    ],
)
def test_ranks_must_see_the_same_data(tmp_path, data, message):
    np.savez(tmp_path / "other.npz", **blobs(49))
    job = finished(command(1), command(1, data=("--data", data)), cwd=tmp_path, status=1)
    assert job.stderr.startswith(message)
    assert job.stderr.count("Error") == 1
    assert not (tmp_path / "out.tape").exists()


def test_a_failed_save_ends_all_ranks(tmp_path):
    script = (
        "from tapegraph.cli import training_job; from tapegraph.cli.main import main\n"
        "def write_tape(*_): raise training_job.TapeError('the disk is full')\n"
        "training_job.write_tape = write_tape; main()"
    )
    job = finished([1, "-c", script, *command(1)[3:]], command(1), cwd=tmp_path, status=1)
    assert job.stderr.count("rank 0: the disk is full") == 1


def test_mpiexec_without_the_flag_is_an_error(tmp_path):
    job = finished([word for word in command(2) if word != "--distributed"], cwd=tmp_path, status=2)
    assert "add --distributed" in job.stderr
    assert not (tmp_path / "out.tape").exists()


def test_a_launcher_that_mpi_does_not_know_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    script = (
        "import os; from tapegraph.cli.main import main; from mpi4py import MPI; del os.environ['PMI_SIZE']; main()"
    )
    job = finished([1, "-c", script, *command(1)[3:]], cwd=tmp_path, status=1)
    assert "2 processes were started (OMPI_COMM_WORLD_SIZE), but MPI joined only 1" in job.stderr


def test_a_batch_of_ignored_labels_is_judged_over_all_ranks(cli, tmp_path):
    recorded(lambda net: tg.cross_entropy(net.logits, net.y * 1) + (net.logits**2).mean(), "float32").save("model.tape")
    np.savez("data.npz", **sparse_labels())
    alone = cli(*TRAIN, *DATA, "--save", "alone.tape", "--batch-size", 2, "--epochs", 2)
    # In a batch with a label, one rank has it, one has an ignored label, and one has no example.
    job = finished(command(3, "--batch-size", 2, "--epochs", 2), cwd=tmp_path)
    assert_close("out.tape", "alone.tape")
    np.testing.assert_allclose(epoch_lines(job.stdout), epoch_lines(alone.stdout), rtol=1e-4)


def test_the_steps_before_one_rank_s_bad_label_are_saved(tmp_path):
    data = blobs()
    data["y"][Batches(np.arange(50), 10, 50).shuffled(0, 0)[2][-1]] = 9
    np.savez(tmp_path / "data.npz", **data)
    job = finished(command(2, "--batch-size", 10), cwd=tmp_path, status=1)
    assert "step 3: rank 1: " in job.stderr
    assert values(tmp_path / "out.tape")["step"] == 2


def test_run_does_not_let_every_rank_write_one_file(tmp_path):
    words = [2, "-m", "tapegraph.cli", "run", "model.tape", "-i", "data.npz", *REFERENCE, "--save", "out.tape"]
    assert "one of 2 processes" in finished(words, cwd=tmp_path, status=2).stderr
    assert not (tmp_path / "out.tape").exists()
