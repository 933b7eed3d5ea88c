"""``tapegraph run`` on a folder, and on arrays in batches."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tapegraph as tg
from tests.cli.models import (
    REFERENCE,
    blobs,
    classifier,
    classifier_logits,
    picture_network,
    table_rows,
    values,
    write_photographs,
)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def test_a_folder_gets_what_each_photograph_gets_alone(cli):
    picture_network().save("net.tape")
    write_photographs("photos", 3, ["=blue", "green", "rosé"])
    cli(
        "train", "net.tape", "--loss", "cross-entropy", "--data", "photos", "--std", 9, "--save", "net.tape", *REFERENCE
    )
    Path("photos/green/0.png").rename("photos/@loose.png")
    Path("photos/notes.txt").write_text("not a picture")

    notes = cli("run", "net.tape", "-i", "photos", "--batch-size", 4, "-o", "out.csv", *REFERENCE).stderr

    header, *rows = table_rows(Path("out.csv").read_text("utf-8"))
    assert header == ["file", "class", "probability"]
    assert [row[0] for row in rows[2:5]] == ["'=blue/2.png", "'@loose.png", "green/1.png"]
    assert len(rows) == 9
    assert "'notes.txt'" in notes
    cli("run", "net.tape", "-i", "photos", "-o", "all.npz", *REFERENCE)
    together = dict(np.load("all.npz"))
    for (_, name, probability), file, logits in zip(rows, together["file"], together["logits"], strict=True):
        cli("run", "net.tape", "-i", f"x=photos/{file}", "-o", "one.npz", *REFERENCE)
        (alone,) = np.load("one.npz")["logits"]
        np.testing.assert_allclose(logits, alone, atol=1e-5)
        assert name == ["'=blue", "green", "rosé"][alone.argmax()]
        assert float(probability) == pytest.approx(softmax(alone).max(), rel=1e-5)


@pytest.mark.parametrize("batch", ["batch", 1, 16, 50])
@pytest.mark.parametrize("end", [None, tg.softmax, tg.log_softmax, lambda x, dim: x.exp() / x.exp().sum(dim, True)])
def test_arrays_get_one_softmax_in_any_batches(cli, model, batch, end):
    tape = classifier(None, batch)
    if end is not None:
        with tape.record("predict"):
            tape.output("logits", end(tape.call("predict", {"x": tape.input("x", (batch, 4))})["logits"], 1))
    tape.save(model)

    cli("run", model, "-i", "data.npz", "-o", "out.csv", *REFERENCE)

    odds = softmax(classifier_logits(values(model), blobs()["x"]))
    rows = np.array(table_rows(Path("out.csv").read_text())[1:], float)
    np.testing.assert_allclose(rows, np.c_[1:51, odds.argmax(1), odds.max(1)], rtol=1e-5)


def test_other_outputs_are_written_as_values(cli, model):
    tape = tg.Tape()
    with tape.record("predict"):
        x = tape.input("x", ("batch", 4))
        for name, output in {"pair": x[:, :2], "mean": x.mean(), "best": x.argmax(1)}.items():
            tape.output(name, output)
    tape.save(model)

    result = cli("run", model, "-i", "data.npz", "--batch-size", 7, *REFERENCE)

    header, *rows = table_rows(result.stdout)
    assert header == ["row", "pair_0", "pair_1", "best"]
    np.testing.assert_array_equal(np.array(rows, np.float32), np.c_[1:51, blobs()["x"][:, :2], blobs()["x"].argmax(1)])
    assert "their first axis is not the batch: 'mean'" in result.stderr


def test_photographs_keep_their_own_sizes(cli):
    tape = tg.Tape()
    with tape.record("predict"):
        tape.output("area", tape.input("x", ("batch", 1, "height", "width")).sum((1, 2, 3)))
    tape.save("net.tape")
    Path("photos").mkdir()
    for side in (2, 3):
        Image.new("L", (side, 5), 255).save(f"photos/{side}.png")

    assert cli("run", "net.tape", "-i", "photos", *REFERENCE).stdout == "file,area\n2.png,10.0\n3.png,15.0\n"


def test_a_terminal_gets_a_progress_bar(cli, model, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")

    result = cli("run", model, "-i", "data.npz", "--batch-size", 8, *REFERENCE)

    assert "50/50" in result.stderr
    assert len(table_rows(result.stdout)) == 51


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["-i", "data.npz", "-p", "train"], 1, "changes the tape"),
        (["-i", "data.npz", "--keep", "fc.bias"], 2, "a run in batches takes one program"),
        (["-i", ".", "-i", "data.npz"], 2, "must be the only -i"),
        (["-i", "."], 1, "a photograph needs a float input"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(cli, model, words, status, message):
    assert message in cli("run", model, *words, "-o", "out.csv", *REFERENCE, status=status).stderr
    assert not Path("out.csv").exists()


def test_several_photographs_are_not_answered_as_the_last_one(cli):
    picture_network().save("net.tape")
    write_photographs("photos", 2, ["red"])

    result = cli("run", "net.tape", "-i", "photos/red/0.png", "-i", "photos/red/1.png", "-o", "out.csv", status=2)

    assert "give -i their folder" in result.stderr
