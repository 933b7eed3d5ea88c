"""``ctc_loss`` in the forms of call and at the edges that PyTorch's samples leave out."""

import numpy as np
import pytest

import tapegraph as tg
from tests.tapegraph.peer import compare

PADDED, JOINED = [[1, 2, 2], [3, 0, 0], [2, 1, 0]], [1, 2, 2, 3, 2, 1]


@pytest.mark.parametrize(
    ("shape", "targets", "frames", "lengths", "options"),
    [
        ((7, 3, 4), PADDED, [7, 3, 5], [3, 1, 2], {}),
        ((7, 3, 4), JOINED, [7, 3, 5], [3, 1, 2], {"reduction": "none"}),
        ((2, 3, 4), JOINED, [2, 2, 2], [3, 1, 2], {"zero_infinity": True}),
        ((7, 3, 5), PADDED, [7, 0, 5], [3, 0, 0], {"blank": 4, "reduction": "sum"}),
        ((3, 2, 4), np.zeros((2, 0), int), [3, 2], [0, 0], {}),
        ((6, 4), [1, 3, 3], 5, 3, {"reduction": "none"}),
        ((300, 2, 9), np.arange(80).reshape(2, 40) ** 2 % 8 + 1, [300, 210], [40, 33], {}),
    ],
    ids=["padded", "joined", "more labels than frames", "empty", "all empty", "one example", "long"],
)
def test_the_layer_agrees_with_pytorch(torch, shape, targets, frames, lengths, options):
    def loss(m, logits, *others):
        return (tg if m is tg else torch).nn.CTCLoss(**options)(logits.log_softmax(-1), *others)

    compare(torch, loss, [shape, targets, frames, lengths])


@pytest.fixture
def losses(tape):
    """The losses and their gradient, with every size free."""
    with tape.record("main"):
        x = tape.input("x", ("frames", "batch", 4), "float64", requires_grad=True)
        frames, lengths = (tape.input(name, ("batch",), "int32") for name in ("frames", "lengths"))
        loss = tg.ctc_loss(x, tape.input("targets", ("labels",), "int64"), frames, lengths, reduction="none")
        loss.sum().backward()
        tape.output("loss", loss)
        tape.output("dx", x.grad)

    def run(x, targets, frames, lengths):
        with tg.Session(tape, "reference") as session:
            results = session.run("main", {"x": x, "targets": targets, "frames": frames, "lengths": lengths})
        return results["loss"], results["dx"]

    return run


def uniform(frames, batch):
    return np.full((frames, batch, 4), np.log(0.25))


def test_padding_and_impossible_targets_harm_no_other_example(losses):
    x = uniform(3, 2)
    x[2] = np.nan
    loss, dx = losses(x, [1, 2, 2], [2, 2], [1, 2])
    # Three of the 16 paths give the first target.
    np.testing.assert_allclose(loss, [np.log(16 / 3), np.inf])
    np.testing.assert_allclose(dx[:2, 0], [[0.25 - 1 / 3, 0.25 - 2 / 3, 0.25, 0.25]] * 2)
    assert not dx[2].any()
    assert not dx[:, 1].any()


@pytest.mark.parametrize(
    ("targets", "frames", "lengths", "message"),
    [
        ([1, 4], [3, 3], [1, 1], "holds 4 at"),
        ([1, 2], [3, 4], [1, 1], r"'frames' holds 4 at \[1\]"),
        ([1, 2], [3, 3], [3, -1], r"'lengths' holds 3 at \[0\]"),
        ([1, 2, 3], [3, 3], [1, 1], "holds -1 at"),
    ],
)
def test_a_label_or_a_length_out_of_range_fails_the_run(losses, targets, frames, lengths, message):
    with pytest.raises(tg.InputError, match=message):
        losses(uniform(3, 2), targets, frames, lengths)


def test_the_frames_of_a_program_are_limited(losses, monkeypatch):
    monkeypatch.setenv("TAPEGRAPH_MAX_UNROLLED_STEPS", "9")
    losses(uniform(4, 1), [1], [4], [1])
    with pytest.raises(tg.ShapeError, match="its sequences take 10 steps in all; the limit is 9"):
        losses(uniform(5, 1), [1], [5], [1])
