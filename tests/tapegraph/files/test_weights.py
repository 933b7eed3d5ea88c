import numpy as np
import pytest
import safetensors.numpy

import tapegraph as tg
from tapegraph.files.arrays import read_archive
from tapegraph.tape import data_of

X = {"x": np.linspace(-1, 1, 12).reshape(4, 3)}


def weights():
    return {"w": np.arange(6, dtype="f4").reshape(2, 3), "scale": np.array(0.5, "f4"), "other": np.array([3, 4])}


@pytest.fixture
def tape():
    tape = tg.Tape()
    w, scale = tape.parameter("w", np.ones((2, 3), "f4")), tape.state("scale", 2.0)
    tape.state("other", [1, 2])
    with tape.record("train"):
        tg.dropout(tg.linear(tape.input("x", ("batch", 3)), w) * scale).sum().backward()
        tg.optim.Adam([w]).step()
    with tape.record("predict"):
        tape.output("y", tg.linear(tape.input("x", ("batch", 3)), w) * scale)
    return tape


def assert_holds(tape, expected):
    for name, value in expected.items():
        np.testing.assert_array_equal(data_of(tape).values[name], value, strict=True)


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_weights_go_out_without_optimizer_state_and_come_back(tape, tmp_path, suffix):
    before = dict(data_of(tape).values)
    tape.export(tmp_path / f"w{suffix}")
    tape.load_weights(weights())
    assert_holds(tape, weights())
    assert set(read_archive(tmp_path / f"w{suffix}")) == {"w", "scale", "other"}
    tape.load_weights(tmp_path / f"w{suffix}")
    assert_holds(tape, before)
    tape.export(tmp_path / f"w{suffix}", "train")
    assert set(read_archive(tmp_path / f"w{suffix}")) == {"w", "scale"}


@pytest.mark.parametrize("reorder", [np.asfortranarray, lambda a: a[::-1].copy()[::-1], lambda a: a.astype(">f4")])
def test_memory_order_does_not_reach_the_file(tape, tmp_path, reorder):
    tape.load_weights(weights() | {"w": reorder(weights()["w"])})
    tape.export(tmp_path / "w.safetensors")
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "w.safetensors"), weights())


def test_loading_copies_and_leaves_open_sessions_alone(tape):
    given = weights()
    with tg.Session(tape, "reference") as session:
        tape.load_weights(given)
        given["w"][:] = 0
        assert session.read("scale") == 2
    assert_holds(tape, weights())


@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
def test_half_precision_is_widened(tape, tmp_path, torch, kind):
    from safetensors.torch import save_file

    halves = {name: torch.tensor(weights()[name] / 7).to(getattr(torch, kind)) for name in ("w", "scale")}
    raw = {
        name: half.view(torch.int16).numpy().view("f2" if kind == "float16" else "V2") for name, half in halves.items()
    }
    save_file(halves | {"other": torch.tensor([3, 4])}, tmp_path / "w.safetensors")
    np.savez(tmp_path / "w.npz", other=[3, 4], **raw)
    for source in (tmp_path / "w.safetensors", tmp_path / "w.npz", halves | {"other": [3, 4]}):
        tape.load_weights(weights())
        tape.load_weights(source)
        assert_holds(tape, {name: half.float().numpy() for name, half in halves.items()})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            {"w": np.zeros((3, 2)), "other": [5, 6], "stray": 1},
            r"missing: 'scale'\n  extra: 'stray'\n  misshapen: 'w' is \(3, 2\), and the tape's is \(2, 3\)$",
        ),
        (weights() | {"other": [0.5, 1]}, "'other' holds 0.5"),
        (weights() | {"other": ["a", "b"]}, "'other' must hold real numbers"),
        ([1, 2], "a path or a dict"),
        ("absent.npz", "cannot read 'absent.npz'"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(tape, given, message):
    before = dict(data_of(tape).values)
    with pytest.raises(tg.TapeError, match=message):
        tape.load_weights(given)
    assert_holds(tape, before)


def test_step_counts_are_never_extra_and_optimizer_state_may_be_given(tape):
    tape.load_weights(weights() | {"bn.num_batches_tracked": 7, "step": 3})
    assert data_of(tape).values["step"] == 3


def test_a_slim_tape_has_one_program_and_predicts_the_same(tape, tmp_path):
    data_of(tape).metadata.update(training={"epoch": 1}, note="kept")
    tape.export(tmp_path / "slim.tape")
    slim = tg.load(tmp_path / "slim.tape")
    assert (slim.programs, list(data_of(slim).tensors)) == (["predict"], ["w", "scale"])
    assert data_of(slim).metadata == {"note": "kept"}
    assert tape.programs == ["train", "predict"]
    np.testing.assert_equal(*(tg.Session(each, "reference").run("predict", X) for each in (slim, tape)))


def test_onnx_takes_the_predicting_program(tape, tmp_path):
    pytest.importorskip("onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    tape.export(tmp_path / "model.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["y"], {"x": X["x"].astype("f4")})
    np.testing.assert_allclose(found, 2 * X["x"] @ np.ones((3, 2)), rtol=1e-6)


def test_an_exported_training_program_still_trains(tape, tmp_path):
    tape.export(tmp_path / "slim.tape", "train")
    sessions = [tg.Session(each, "reference") for each in (tg.load(tmp_path / "slim.tape"), tape)]
    np.testing.assert_equal(*(session.run("train", X, keep=["w", "w.exp_avg"]) for session in sessions))


@pytest.mark.parametrize(
    ("name", "program", "message"),
    [("w.pt", None, "must end in one of"), ("w.npz", "eval", "no program 'eval'"), ("no/w.npz", None, "cannot write")],
)
def test_a_refused_export_writes_nothing(tape, tmp_path, name, program, message):
    with pytest.raises(tg.TapeError, match=message):
        tape.export(tmp_path / name, program)
    assert not list(tmp_path.iterdir())


def test_export_asks_for_the_program_when_it_is_not_clear(tmp_path):
    with pytest.raises(tg.InputError, match="which program"):
        tg.Tape().export(tmp_path / "slim.tape")


def test_a_state_dict_has_copies_of_what_is_exported(tape):
    tape.load_weights(weights())
    np.testing.assert_equal(tape.state_dict(), weights())
    assert list(tape.state_dict("train")) == ["w", "scale"]
    tape.state_dict()["w"][...] = 9
    assert_holds(tape, weights())
