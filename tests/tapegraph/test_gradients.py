"""Backward passes, and programs that call programs."""

import numpy as np
import pytest

import tapegraph as tg
from tests.support import instructions


def test_backward_seeds_ones_or_the_given_gradient_and_calls_add_up(tape, run):
    w = tape.parameter("w", [1.0, 2.0])
    with tape.record("main"):
        shared = w * w
        shared.backward()
        tape.output("ones", w.grad)
        (shared * 3).backward(tape.input("seed", (2,)))
        shared.backward()
        tape.output("total", w.grad)
        with pytest.raises(tg.ShapeError, match="the seed is"):
            shared.backward(tg.ones(3))
    assert run(seed=[10, 100]) == {"ones": [2, 4], "total": [64, 1208]}


def test_backward_from_a_leaf_adds_up(tape, run):
    w = tape.parameter("w", [1.0])
    with tape.record("main"):
        w.backward()
        w.backward()
        w.backward(w.grad)
    assert run(keep=["w_grad"]) == {"w_grad": [4]}


def test_only_what_leads_to_the_root_gets_a_gradient(tape):
    used, unused, state = tape.parameter("used", 1.0), tape.parameter("unused", 1.0), tape.state("state", 1.0)
    with tape.record("main"):
        x = tape.input("x", ())
        unused * 2
        (used * state * x + unused.detach() + (unused > 0) + tg.argmax(unused)).backward()
        assert [each.grad is None for each in (used, unused, state, x)] == [False, True, True, True]
        with pytest.raises(tg.ShapeError, match="only floats"):
            tape.input("labels", (), "int64", requires_grad=True)


def test_each_run_starts_from_zero_unless_gradients_accumulate(tape, host_device):
    w = tape.parameter("w", [0.0])
    for name, accumulate in (("fresh", False), ("gather", True), ("fresh again", False)):
        with tape.record(name):
            (w * tape.input("x", (1,))).backward(accumulate=accumulate)
            tape.output("grad", w.grad)
    with tape.record("apply"):
        tg.optim.SGD([w], 1).step()
    with tape.record("discard"):
        tg.optim.SGD([w], 1).zero_grad()
    session = tg.Session(tape, host_device)
    order = ("fresh", "fresh", "gather", "fresh again", "gather")
    assert [session.run(name, {"x": [3]})["grad"].item() for name in order] == [3, 3, 3, 3, 6]
    session.run("apply")
    session.run("gather", {"x": [100]})
    session.run("discard")
    session.run("apply")
    assert session.read("w").tolist() == [-6]


def test_the_last_micro_batch_adds_to_the_others_and_steps(tape, host_device):
    w = tape.parameter("w", 0.0)
    for name in ("gather", "finish"):
        with tape.record(name):
            (w * tape.input("x", ())).backward(accumulate=True)
            if name == "finish":
                tg.clip_grad_value_([w], 10)
                tg.optim.SGD([w], 1).step()
    session, seen = tg.Session(tape, host_device), []
    for first, last in ((1, 2), (8, 9)):
        session.run("gather", {"x": first})
        session.run("finish", {"x": last})
        seen.append(session.read("w").item())
    assert seen == [-3, -13]


def test_step_consumes_gradients_and_skips_parameters_without(tape, run):
    a, b = tape.parameter("a", 1.0), tape.parameter("b", 1.0)
    with tape.record("main"):
        optimizer = tg.optim.SGD([a, b], 1, weight_decay=0.5)
        (a * 2).backward()
        optimizer.step()
        assert a.grad is None
        with pytest.warns(UserWarning, match="no parameter has a gradient"):
            optimizer.step()
        (a * 100).backward()
        optimizer.zero_grad()
        (a * 3).backward()
        tape.output("grad", a.grad)
    assert run(keep=["a", "b", "step"]) == {"grad": 3, "a": -1.5, "b": 1, "step": 1}


@pytest.mark.parametrize("writer", ["copy_", "step", "out"])
def test_overwriting_what_a_backward_pass_needs_is_an_error(tape, writer):
    w = tape.parameter("w", np.ones((1, 1, 1, 1), np.float32))
    with tape.record("main"):
        y = w * w
        if writer == "copy_":
            w.copy_(0)
        elif writer == "step":
            y.backward()
            tg.optim.SGD([w]).step()
        else:
            tg.conv2d(y, y, out=w)
        with pytest.raises(tg.TapeError, match=r"needs 'w'.*overwritten"):
            y.backward()
        assert w.grad is None


def test_overwriting_what_it_does_not_need_is_allowed(tape, run):
    w = tape.parameter("w", 1.0)
    with tape.record("main"):
        y = tg.relu(w + 2)
        w.copy_(-9)
        y.backward()
    assert run(keep=["w_grad"]) == {"w_grad": 1}


def test_a_value_that_was_overwritten_unread_gets_no_gradient(tape, run):
    first, second = (tape.parameter(name, np.full((1, 1, 1, 1), 2, np.float32)) for name in ("first", "second"))
    with tape.record("main"):
        x = tape.input("x", (1, 1, 1, 1))
        y = tg.conv2d(x, first)
        tg.conv2d(x, second, out=y).backward()
        assert first.grad is None
    assert run(keep=["second_grad"], x=[[[[3]]]]) == {"second_grad": [[[[3]]]]}


def test_a_long_chain_needs_no_recursion(tape):
    y = tape.parameter("w", 1.0)
    with tape.record("main"):
        for _ in range(1200):
            y = -y
        y.backward()
    assert tg.Session(tape, "reference").run("main", keep=["w_grad"]) == {"w_grad": 1}


@pytest.fixture
def model(tape):
    """Records "predict", and gives the id of the features before its head."""
    body, head = tape.parameter("body", [2.0, 3.0]), tape.parameter("head", [10.0, 100.0])
    with tape.record("predict"):
        features = tape.input("x", ("batch", 2)) * body
        tape.output("y", features @ head)
    return features.id


def test_a_loaded_program_is_called_differentiably_at_any_batch(tape, model, tmp_path, host_device):
    tape.save(tmp_path / "model.tape")
    loaded = tg.load(tmp_path / "model.tape")
    with loaded.record("main"):
        x = loaded.input("x", ("batch", 2), requires_grad=True)
        (
            loaded.call("predict", {"x": tg.cat([x, x])})["y"].sum() + loaded.call("predict", {"x": x[:1]})["y"]
        ).backward()
    result = tg.Session(loaded, host_device).run("main", {"x": [[1, 1], [1, 2]]}, ["x_grad", "head_grad"])
    assert result["x_grad"].tolist() == [[60, 900], [40, 600]]
    assert result["head_grad"].tolist() == [10, 21]


def test_call_cuts_off_a_head(tape, model, run):
    with tape.record("main"):
        features = tape.call("predict", {"x": tape.input("x", (1, 2))}, outputs=[model])
        assert list(features) == [model]
        features[model].backward()
        assert tape.tensor("head").grad is None
    assert run(x=[[5, 7]], keep=["body_grad"]) == {"body_grad": [5, 7]}
    assert "MATMUL_ND" not in [each.name for each in instructions(tape, "main")]


@pytest.mark.parametrize(
    ("program", "name", "shape", "outputs", "message"),
    [
        ("missing", "x", (1, 2), None, "no program 'missing'"),
        ("predict", "z", (1, 2), None, "'x' is missing, 'z' is unknown"),
        ("predict", "x", (1, 3), None, r"\(batch, 2\).*\(1, 3\)"),
        ("predict", "x", (1, 2), ["nothing"], "no tensor 'nothing'"),
    ],
)
def test_a_bad_call_says_what_is_wrong(tape, model, program, name, shape, outputs, message):
    with tape.record("main"), pytest.raises(tg.TapeError, match=message):
        tape.call(program, {name: tg.zeros(shape)}, outputs)


def test_call_takes_a_dict_of_tensors(tape, model):
    with tape.record("main"):
        for inputs in (tg.zeros(1, 2), [tg.zeros(1, 2)], {"x": np.zeros((1, 2))}):
            with pytest.raises(tg.TapeError, match=r"dict|expected a tensor"):
                tape.call("predict", inputs)


def test_a_called_training_step_trains_each_time(tape, run):
    w = tape.parameter("w", 0.0)
    with tape.record("step"):
        loss = (w - tape.input("x", ())) ** 2
        loss.backward()
        tg.optim.SGD([w], 0.25).step()
        tape.output("loss", loss)
    with tape.record("main"):
        x = tape.input("x", ())
        tape.output("losses", tg.stack([tape.call("step", {"x": x})["loss"] for _ in range(3)]))
    assert run(x=8, keep=["w", "step"]) == {"losses": [64, 16, 4], "w": 7, "step": 3}


def test_a_called_program_keeps_its_mode_and_draws_new_masks(tape, run):
    mean, variance = tape.state("mean", [0.0]), tape.state("variance", [1.0])
    with tape.record("noisy"):
        x = tape.input("x", (64, 1), requires_grad=True)
        tg.batch_norm(x, mean, variance, training=True, momentum=0.5)
        y = tg.dropout(x)
        y.backward()
        tape.output("y", y)
        tape.output("grad", x.grad)
    with tape.record("main"):
        for call in ("first", "second"):
            for name, result in tape.call("noisy", {"x": tg.ones(64, 1)}).items():
                tape.output(f"{call} {name}", result)
    result = run(keep=["mean"])
    assert result["first y"] == result["first grad"] != result["second y"] == result["second grad"]
    assert result["mean"] == [0.75]
