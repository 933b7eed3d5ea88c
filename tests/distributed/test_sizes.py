"""Steps on several ranks, with a length that changes from step to step."""

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.distributed.stages import split_program
from tapegraph.tape import data_of
from tests.distributed.jobs import finished, on_ranks
from tests.distributed.programs import state

# Each rank's examples, and the length.
STEPS = [((2, 1), 5), ((0, 3), 2), ((1, 1), 5), ((2, 0), 7)]


def language_model():
    tape, rng = tg.Tape(), np.random.default_rng(0)
    words, places = tape.parameter("words", rng.normal(size=(6, 4))), tape.parameter("places", rng.normal(size=(8, 4)))
    with tape.record("train"):
        ids = tape.input("ids", ("batch", "length"), "int64")
        x = tg.embedding(ids, words) + places[: ids.shape[1]]
        logits = tg.linear(tg.scaled_dot_product_attention(x, x, x, is_causal=True), words)
        loss = tg.cross_entropy(logits[:, :-1].reshape(-1, 6), ids[:, 1:].flatten()) + x.mean() / ids.shape[1]
        loss.backward()
        tg.optim.SGD(tape.parameters(), lr=0.1).step()
        tape.output("loss", loss)
    return tape


def trained(comm=None):
    rng = np.random.default_rng(1)
    with tg.Session(language_model(), "reference", comm=comm) as session:
        for counts, length in STEPS:
            ids = rng.integers(6, size=(sum(counts), length))
            session.run("train", {"ids": np.split(ids, counts[:1])[comm.rank] if comm else ids})
        if comm:
            with pytest.raises(tg.InputError, match="the size 'length'"):
                session.run("train", {"ids": np.zeros((1, 3 + comm.rank), int)})
        return state(session)


def test_ranks_follow_one_process_and_must_agree_on_the_length(tmp_path):
    expected = trained()
    for actual in on_ranks(2, trained, tmp_path):
        for name, value in expected.items():
            np.testing.assert_allclose(actual[name], value, rtol=1e-12)


def test_train_splits_examples_of_the_data_s_length(tmp_path):
    language_model().save(tmp_path / "model.tape")
    np.savez(tmp_path / "data.npz", ids=np.random.default_rng(0).integers(6, size=(5, 7)))
    words = (
        "-m",
        "tapegraph.cli",
        "train",
        "model.tape",
        "--data",
        "data.npz",
        "--batch-size",
        2,
        "--device",
        "reference",
    )
    for ranks in (1, 2):
        finished([ranks, *words, "--distributed", "--save", f"{ranks}.tape"], cwd=tmp_path)
    one, two = (tg.Session(tg.load(tmp_path / f"{ranks}.tape"), "reference").read("words") for ranks in (1, 2))
    np.testing.assert_allclose(two, one, rtol=1e-12)


def test_sizes_that_do_not_grow_evenly_with_the_batch_are_refused():
    for mixed in (lambda x: x[::2], lambda x: x * (x.shape[0] // 2), lambda x: tg.pad(x, (x.shape[0], -x.shape[0]))):
        tape = tg.Tape()
        with tape.record("train"):
            mixed(tape.input("x", ("batch", 3)) * tape.parameter("w", [1.0])).sum().backward()
            tg.optim.SGD(tape.parameters()).step()
        with pytest.raises(tg.InputError, match="cannot be split among ranks"):
            split_program(data_of(tape), data_of(tape).programs["train"])
