"""``tg.no_grad()``, in the program that has it and in one that calls that."""

import numpy as np
import pytest

import tapegraph as tg
from tests.support import relative_error
from tests.tapegraph.peer import draw


def distilled(m, x, w):
    @m.no_grad()
    def teacher(x):
        with m.no_grad():
            hidden = m.tanh(x * w)
        return hidden * w

    target = teacher(x)
    assert not target.requires_grad
    assert w.requires_grad
    return (m.cat([x * w - target, target]) ** 2).sum() + (target * w).sum()


@pytest.mark.parametrize("called", [False, True])
def test_gradients_are_pytorchs(torch, tape, run, called):
    start, data = draw([(3,), (3,)])
    w = tape.parameter("w", start)
    with tape.record("inner"):
        tape.output("loss", distilled(tg, tape.input("x", (3,), "float64"), w))
    with tape.record("main"):
        x = tape.input("x", (3,), "float64", requires_grad=True)
        (tape.call("inner", {"x": x})["loss"] if called else distilled(tg, x, w)).backward()
    theirs = [torch.tensor(each, requires_grad=True) for each in (data, start)]
    distilled(torch, *theirs).backward()

    found = tg.Session(tape, "reference").run("main", {"x": data}, ["x_grad", "w_grad"])

    assert max(map(relative_error, found.values(), (each.grad for each in theirs))) < 1e-12


def test_outputs_and_persistent_results_stay_detached_in_a_caller(tape):
    w, kept = tape.parameter("w", np.ones((1, 1, 2, 2))), tape.state("kept", np.ones((1, 1, 1, 1)))
    with tape.record("inner"), tg.no_grad():
        tape.output("y", w * w)
        tg.conv2d(w, w, out=kept)
    with tape.record("main"):
        assert not tape.call("inner", {})["y"].requires_grad
        assert not kept.requires_grad


def test_a_hand_written_update_and_the_block_s_end(tape):
    w = tape.parameter("w", 3.0)
    with tape.record("main"):
        with pytest.raises(ZeroDivisionError), tg.no_grad():
            _ = 1 / 0
        (w * w).backward()
        with tg.no_grad():
            w.copy_(w - 0.5 * w.grad + 1)
    np.testing.assert_equal(tg.Session(tape, "reference").run("main", keep=["w"]), {"w": 1})
