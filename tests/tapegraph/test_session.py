"""Sessions, their inputs, and their errors."""

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.session import executor_of

GOOD = {"x": [[1, 2]], "y": [0]}


@pytest.fixture
def trainable(tape):
    w = tape.parameter("w", np.eye(2, dtype=np.float32))
    with tape.record("train"):
        x, y = tape.input("x", ("batch", 2)), tape.input("y", ("batch",), "int64")
        loss = tg.cross_entropy(tg.dropout(x @ w, 0.1), y)
        loss.backward()
        tg.optim.Adam([w], 0.1).step()
        tape.output("loss", loss)
        tape.output("w", w)
    return tape


@pytest.fixture
def session(trainable, host_device):
    with tg.Session(trainable, host_device) as session:
        yield session


def state_of(session):
    return [session.read(name).tolist() for name in ("w", "w.exp_avg", "step", "train.runs")]


def test_a_session_is_a_snapshot(trainable, session, host_device):
    before = state_of(session)
    with trainable.record("later"):
        pass
    session.run("train", GOOD)
    assert state_of(session) != before == state_of(tg.Session(trainable, host_device))
    with pytest.raises(tg.InputError, match="no program 'later'"):
        session.run("later")


def test_arrays_belong_to_the_caller(session):
    x, written = np.float32([[1, 2]]), np.ones((2, 2), np.float32)
    session.write("w", written)
    written[:] = 5
    session.read("w")[:] = 6
    first = session.run("train", {"x": x, "y": [0]}, keep=["x"])
    copies = {name: value.copy() for name, value in first.items()}
    session.run("train", {"x": [[3, 4]], "y": [1]}, keep=["x"])
    np.testing.assert_equal(first, copies)
    assert abs(first["w"] - 1).max() < 0.11
    assert x.tolist() == [[1, 2]]
    assert not np.shares_memory(x, first["x"])


def test_keep_returns_results_gradients_and_state(tape, run):
    w = tape.parameter("w", [2.0])
    with tape.record("main"):
        hidden = w * 3
        (hidden * hidden).backward()
        tg.optim.SGD([w], 1).step()
    kept = [hidden.id, hidden.id + "_grad", "w_grad", "w", "lr"]
    assert run(keep=kept) == dict(zip(kept, [[6], [12], [36], [-34], 1], strict=True))
    with pytest.raises(tg.InputError, match="cannot keep 'nothing'"):
        run(keep=["nothing"])


def test_each_run_keeps_what_it_asks_for(session):
    for keep in (["x"], ["w_grad"], [], ["x", "w_grad"]):
        assert list(session.run("train", GOOD, keep)) == ["loss", "w", *keep]


def test_a_saved_session_goes_on_as_the_original_does(session, host_device, tmp_path):
    batch = {"x": np.arange(60).reshape(30, 2) / 60, "y": np.arange(30) % 2}
    session.run("train", batch)
    session.save(tmp_path / "trained.tape")
    copies = [tg.Session(tape, host_device) for tape in (tg.load(tmp_path / "trained.tape"), session.to_tape())]
    for each in (session, *copies):
        each.run("train", batch)
    assert state_of(session) == state_of(copies[0]) == state_of(copies[1])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": [[1, 2]]}, "'y' is missing"),
        (GOOD | {"z": 0}, "'z' is unknown"),
        ([[1, 2]], "must be a dict"),
        (GOOD | {"x": [1, 2]}, r"needs the shape \(batch, 2\), not \(2,\)"),
        (GOOD | {"y": [0, 1]}, "'x' makes the batch 1"),
        (GOOD | {"x": [[1, 2], [3]]}, "not an array"),
        (GOOD | {"x": [["a", "b"]]}, "real numbers"),
        (GOOD | {"x": [[1e300, 0]]}, "in range"),
        (GOOD | {"y": [0.5]}, "whole number"),
        (GOOD | {"y": [np.nan]}, "whole number"),
        (GOOD | {"y": [2]}, r"'y' holds 2 at \[0\].*0 to 1"),
    ],
)
def test_a_bad_input_is_named_and_changes_nothing(session, inputs, message):
    before = state_of(session)
    with pytest.raises(tg.InputError, match=message):
        session.run("train", inputs)
    assert state_of(session) == before
    assert np.isfinite(session.run("train", GOOD | {"y": np.float64([1])})["loss"])


@pytest.mark.parametrize(
    "look_up", [lambda w, i: tg.embedding(i, w), lambda w, i: tg.gather(w, 0, i[:, None]), lambda w, i: w[i]]
)
@pytest.mark.parametrize("position", [3, -4, 2**62])
def test_an_index_out_of_range_fails_the_run_and_changes_nothing(tape, device, look_up, position):
    w = tape.parameter("w", np.ones((3, 2), np.float32))
    with tape.record("main"):
        look_up(w, tape.input("i", (2,), "int64")).backward()
        tg.optim.SGD([w]).step()
    with tg.Session(tape, device) as session:
        with pytest.raises(tg.InputError, match=rf"holds {position} at \[1.*out of range"):
            session.run("main", {"i": [0, position]})
        assert (session.read("w") == 1).all()


@pytest.mark.parametrize("bad", ["first", "second", "third"])
def test_any_one_of_several_bad_indices_keeps_the_state(tape, host_device, bad):
    w, names = tape.parameter("w", np.ones((3, 2), np.float32)), ("first", "second", "third")
    with tape.record("main"):
        sum(tg.embedding(tape.input(name, (2,), "int64"), w) for name in names).backward()
        tg.optim.SGD([w]).step()
    with tg.Session(tape, host_device) as session:
        with pytest.raises(tg.InputError, match=f"'{bad}' holds 3"):
            session.run("main", dict.fromkeys(names, (0, 1)) | {bad: (0, 3)})
        assert (session.read("w") == 1).all()


def test_read_and_write_check_the_id_and_the_value(session):
    for misuse, message in (
        (lambda: session.read("x"), "no persistent tensor 'x'"),
        (lambda: session.write("w", [1, 2]), r"needs the shape \(2, 2\)"),
        (lambda: session.write("step", 0.5), "whole number"),
    ):
        with pytest.raises(tg.InputError, match=message):
            misuse()


def test_a_closed_session_says_so(trainable, host_device):
    with tg.Session(trainable, host_device) as session:
        session.run("train", GOOD)
    session.close()
    for use in (lambda: session.run("train", GOOD), lambda: session.read("w"), session.to_tape):
        with pytest.raises(tg.TapeError, match="closed"):
            use()


def test_a_device_error_during_a_run_closes_the_session(session, monkeypatch):
    def fail(inputs):
        raise tg.DeviceError("the device is lost")

    monkeypatch.setattr(executor_of(session), "prepare", lambda *_: (None, fail))
    with pytest.raises(tg.DeviceError):
        session.run("train", GOOD)
    with pytest.raises(tg.TapeError, match="closed"):
        session.read("w")


@pytest.mark.parametrize("settings", [{"device": "tpu"}, {"device": "cuda:x"}, {"device": None}, {"threads": 0}])
def test_an_unknown_device_is_refused(tape, settings):
    with pytest.raises(tg.DeviceError):
        tg.Session(tape, **settings)


def test_all_errors_are_tape_errors():
    assert all(
        issubclass(kind, tg.TapeError) for kind in (tg.ShapeError, tg.FormatError, tg.DeviceError, tg.InputError)
    )


def test_a_forgotten_program_name_is_explained():
    with pytest.raises(tg.InputError, match="a program's name, not dict"):
        tg.Session(tg.Tape(), "reference").run({"x": [1.0]})
