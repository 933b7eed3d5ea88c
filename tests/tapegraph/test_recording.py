"""Recording, ids, persistent tensors, values and types."""

import operator
import threading

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.runtime.verifier import decoded
from tapegraph.tape import data_of
from tests.support import instructions


def saved_bytes(tape, path):
    tape.save(path / "saved.tape")
    return (path / "saved.tape").read_bytes()


@pytest.mark.parametrize("ask", [bool, float, int, np.asarray, lambda t: max(t, t + 1), lambda t: np.float32(t)])
def test_a_tensor_has_no_value(tape, ask):
    with tape.record("main"), pytest.raises(tg.TapeError, match=r"no value yet.*tape\.output"):
        ask(tape.input("x", ()))


def test_a_bad_shape_fails_at_its_line_and_recording_goes_on(tape, run):
    with tape.record("main"):
        a, b = tape.input("a", (2,)), tape.input("b", (3,))
        with pytest.raises(tg.ShapeError, match=r"ADD_ND.*\(2,\) and \(3,\)"):
            a + b
        tape.output("y", a.sum() + b)
    assert run(a=[1, 2], b=[0, 1, 2]) == {"y": [3, 4, 5]}


def test_a_block_that_raises_leaves_the_tape_unchanged(tape, tmp_path):
    w = tape.parameter("w", [1.0, 2.0])

    def record(lr, fail):
        with tape.record("main"):
            extra = tape.state("extra", 1.0) if fail else 1
            tg.dropout(w * extra).backward(accumulate=fail)
            tg.optim.Adam([w], lr).step()
            if fail:
                raise KeyboardInterrupt

    record(0.1, fail=False)
    before = saved_bytes(tape, tmp_path)
    with pytest.raises(KeyboardInterrupt):
        record(0.5, fail=True)
    assert saved_bytes(tape, tmp_path) == before


def test_a_tensor_from_a_failed_block_is_refused(tape):
    with pytest.raises(ZeroDivisionError), tape.record("main"):  # noqa: PT012
        lost = tape.state("lost", 1.0)
        raise ZeroDivisionError
    with tape.record("main"), pytest.raises(tg.TapeError, match="no longer on the tape"):
        lost + 1


def test_recording_a_name_again_replaces_it_when_the_block_ends(tape, run):
    with tape.record("main"):
        tape.output("y", tape.input("x", ()) * 2)
    with tape.record("main"):
        tape.output("z", tape.call("main", {"x": tape.input("x", ())})["y"] + 1)
    assert (tape.programs, run(x=3)) == (["main"], {"z": 7})


def test_operations_need_a_recording_of_their_own_tape(tape):
    w, foreign = tape.parameter("w", 1.0), tg.Tape().parameter("v", 1.0)
    for outside in (lambda: w + 1, lambda: tape.input("x", ()), lambda: tg.zeros(2), lambda: tg.randn(2)):
        with pytest.raises(tg.TapeError, match=r"tape\.record"):
            outside()
    with tape.record("first"):
        stale = w * 2
        with pytest.raises(tg.TapeError, match="different tapes"):
            w + foreign
        with pytest.raises(tg.TapeError, match="inside the recording"), tape.record("inner"):
            pass
        with pytest.raises(tg.TapeError, match="still being recorded"):
            tg.Session(tape, "reference")
    with tape.record("second"), pytest.raises(tg.TapeError, match="earlier recording, of 'first'"):
        stale + 1


def test_new_tensors_go_into_the_innermost_recording_of_their_thread(tape):
    other = tg.Tape()

    def elsewhere():
        with other.record("threaded"):
            other.output("y", tg.ones(1))

    with tape.record("main"):
        with other.record("inner"):
            other.output("y", tg.ones(1))
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        tape.output("y", tg.zeros(1))
    assert (tape.programs, other.programs) == (["main"], ["inner", "threaded"])


def test_scopes_label_commands_and_their_gradients(tape):
    w = tape.parameter("w", [1.0])
    with tape.record("main"):
        with tape.scope("block"), tape.scope("inner"):
            y = tg.relu(w)
        y.backward()
    data = data_of(tape)
    labels = [(c.instruction.name, c.phase, c.scope) for c in decoded(data, data.programs["main"]).commands]
    assert labels == [
        ("RELU_ND", "forward", "block/inner"),
        ("FILL", "backward", ""),
        ("RELU_ND_BACKWARD", "backward", "block/inner"),
    ]
    assert bytes(tape.commands("main")) == b"".join(bytes(tape.commands("main", p)) for p in ("forward", "backward"))


def test_ids_are_counted_for_each_tape_and_go_on_after_loading(tape, tmp_path):
    def record(tape, name):
        with tape.record(name):
            x = tape.input("x", (), requires_grad=True)
            y = -x
            y.backward()
            return x.id, x.grad.id, y.id, y.grad.id

    assert record(tape, "a") == record(tg.Tape(), "a") == ("x", "x_grad", "t_gpu_0", "t_gpu_0_grad")
    tape.save(tmp_path / "a.tape")
    assert record(tape, "b")[2] == record(tg.load(tmp_path / "a.tape"), "b")[2] == "t_gpu_1"


@pytest.mark.parametrize("name", ["t_gpu_7", "w_grad", "w", "x", "", "a\nb", 3])
def test_reserved_and_repeated_ids_are_refused(tape, name):
    tape.parameter("w", 1.0)
    with tape.record("main"):
        tape.input("x", ())
        for declare in (tape.parameter, tape.state, tape.input):
            with pytest.raises(tg.TapeError, match=r"reserved|taken|printable"):
                declare(name, ())


def test_input_and_output_names_belong_to_one_program(tape):
    for name, shape in (("a", (2,)), ("b", (3, 1))):
        with tape.record(name):
            x = tape.input("x", shape)
            tape.output("x", x + 1)
            with pytest.raises(tg.TapeError, match="already has an output 'x'"):
                tape.output("x", x)
    with pytest.raises(tg.TapeError, match="input of program 'a'"):
        tape.state("x", 0.0)


def test_persistent_tensors_are_copied_found_and_listed_in_order(tape):
    values = np.ones(2)
    for name in ("b.weight", "a.weight", "a.bias"):
        tape.parameter(name, values)
    tape.state("a.mean", values)
    values[:] = 7
    assert [each.id for each in tape.parameters()] == ["b.weight", "a.weight", "a.bias"]
    assert [each.id for each in tape.parameters("a.*")] == ["a.weight", "a.bias"]
    assert (tape.tensor("a.bias").requires_grad, tape.tensor("a.mean").requires_grad) == (True, False)
    assert tg.Session(tape, "reference").read("a.mean").tolist() == [1, 1]
    with pytest.raises(tg.TapeError, match=r"no persistent tensor 'c'.*'b\.weight'"):
        tape.tensor("c")


@pytest.mark.parametrize(
    "derive",
    [
        lambda s: s[:],
        lambda s: s.reshape(2),
        lambda s: s.T,
        lambda s: s.detach(),
        lambda s: s.to("float32"),
        lambda s: s.expand(2),
        lambda s: s.squeeze(),
        lambda s: tg.cat([s]),
        lambda s: tg.split(s, 2)[0],
        lambda s: tg.flip(s, []),
        lambda s: tg.dropout(s, training=False),
    ],
)
def test_a_derived_tensor_is_the_value_at_its_line(tape, run, derive):
    state = tape.state("s", [1.0, 2.0])
    with tape.record("main"):
        tape.output("itself", state)
        derived = derive(state)
        state.copy_(state * 10)
        tape.output("derived", derived)
    assert run(keep=["s"]) == {"itself": [1, 2], "derived": [1, 2], "s": [10, 20]}


def test_a_gradient_is_the_value_at_its_line(tape, run):
    w = tape.parameter("w", [1.0])
    with tape.record("main"):
        (w * 2).backward()
        first = w.grad
        (w * 3).backward()
        second = w.grad
        tg.clip_grad_value_([w], 4)
        for name, gradient in (("first", first), ("second", second), ("clipped", w.grad)):
            tape.output(name, gradient)
    assert run() == {"first": [2], "second": [5], "clipped": [4]}


def test_only_persistent_tensors_are_written_and_only_by_copy(tape):
    w = tape.parameter("w", np.ones((1, 1, 1, 1), np.float32))
    with tape.record("main"):
        x = tape.input("x", w.shape)
        for target in (x, x + 1, w[0]):
            with pytest.raises(tg.TapeError, match="only to parameters and state"):
                target.copy_(0)
        with pytest.raises(tg.TapeError, match="input 'x' cannot be overwritten"):
            tg.conv2d(w, w, out=x)
        with pytest.raises(tg.TapeError, match="copy_"):
            w += 1
        with pytest.raises(tg.TapeError, match="copy_"):
            w[0] = 1
        with pytest.raises(tg.ShapeError, match="does not broadcast"):
            w.copy_(tg.ones(2))
        rebound = x
        rebound += 1
        assert rebound.id != x.id


@pytest.mark.parametrize("write", ["&=", "|=", "^="])
def test_augmented_logic_on_a_persistent_mask_names_copy(tape, write):
    mask = tape.state("mask", [True])
    with tape.record("main"), pytest.raises(tg.TapeError, match="copy_"):
        {"&=": operator.iand, "|=": operator.ior, "^=": operator.ixor}[write](mask, True)


def test_copy_is_outside_autograd(tape):
    w, state = tape.parameter("w", 1.0), tape.state("s", 0.0)
    with tape.record("main"):
        assert not state.copy_(w * 2).requires_grad
        with pytest.raises(tg.TapeError, match="depends on no parameter"):
            (state * 3).backward()


def test_sizes_that_hold_the_batch_go_wherever_a_size_does(tape, run):
    with tape.record("main"):
        x = tape.input("x", (4, "batch"))
        batch = x.shape[1]
        assert (str(2 * batch + 1), 4 * batch // 2, batch * 3 - batch) == ("2*batch+1", batch + batch, 2 * batch)
        heads = x.reshape(batch * 2, -1)
        longer = tape.input("longer", (batch + 1,))
        tape.output("y", heads[batch:, 0] / batch + longer[1:] * tg.arange("batch"))
    assert heads.shape == (2 * batch, 2)
    assert run(x=np.arange(4).reshape(4, 1), longer=[5, 6]) == {"y": [2]}
    assert run(x=np.arange(8).reshape(4, 2), longer=[5, 6, 7]) == {"y": [2, 10]}


@pytest.mark.parametrize(
    "misuse",
    [
        lambda n: n / 2,
        lambda n: 1 / n,
        lambda n: n * 0.5,
        lambda n: n > 1,
        lambda n: n**0.5,
        range,
        float,
    ],
)
def test_what_cannot_be_known_of_the_batch_is_refused(tape, misuse):
    with tape.record("main"), pytest.raises(tg.ShapeError, match="batch"):
        misuse(tape.input("x", ("batch",)).shape[0])


def test_a_batch_too_small_for_a_slice_is_an_input_error(tape, run):
    with tape.record("main"):
        tape.output("y", tape.input("x", ("batch",))[2])
    assert run(x=[4, 5, 6]) == {"y": 6}
    with pytest.raises(tg.InputError, match="cannot take a batch of 2"):
        run(x=[4, 5])


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        ([1.5], "float32"),
        (2.0, "float32"),
        ([1, 2], "int64"),
        ([True], "bool"),
        (np.ones(1), "float64"),
        (np.ones(1, ">f4"), "float32"),
        (np.ones(1, "float16"), "float32"),
        (np.ones(1, "uint8"), "int32"),
    ],
)
def test_arrays_keep_their_type_and_lists_of_floats_become_float32(tape, value, dtype):
    assert tape.state("s", value).dtype == dtype


def test_python_numbers_take_the_type_of_the_tensor(tape, run):
    with tape.record("main"):
        wide, narrow, whole = (tape.input(name, (), name) for name in ("float64", "float32", "int64"))
        assert (np.float64(2) * narrow).dtype == (whole / 2).dtype == (whole * 0.5).dtype == "float32"
        tape.output("wide", wide + 0.1)
        tape.output("whole", whole + (2**62 + 1))
    assert run(float64=0, float32=0, int64=1) == {"wide": 0.1, "whole": 2**62 + 2}


@pytest.mark.parametrize(
    "mix",
    [
        operator.add,
        operator.matmul,
        operator.lt,
        tg.maximum,
        tg.clamp,
        tg.mse_loss,
        tg.l1_loss,
        lambda a, b: a.copy_(b),
        lambda a, b: tg.cat([a, b]),
        lambda a, b: tg.where(a > 0, a, b),
        lambda a, b: tg.layer_norm(a, 2, b),
    ],
)
def test_mixing_float32_and_float64_names_the_cure(tape, mix):
    narrow, wide = tape.state("narrow", np.ones(2, "float32")), tape.state("wide", np.ones(2))
    with tape.record("main"), pytest.raises(tg.ShapeError, match=r"\.to\(dtype\)"):
        mix(narrow, wide)


def test_dart_opcodes_are_emitted_where_they_mean_the_same(tape):
    with tape.record("main"):
        tg.relu(tg.log(tg.gelu(tg.tanh(tg.sigmoid(tg.abs(tg.exp(tape.input("x", ("batch", 2)))))))))
    assert [each.number for each in instructions(tape, "main")] == [114, 118, 302, 304, 306, 4211, 4300]
