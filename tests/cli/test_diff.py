import numpy as np
import pytest

import tapegraph as tg
from tapegraph.runtime.devices import Target, choose_target
from tapegraph.runtime.plan import make_plan
from tapegraph.runtime.reference import backend
from tests.tapegraph.reports.models import attention, cnn, digits, raw_tape

# A second reference device, which a test makes faulty.
FAULTY = Target("reference", ordinal=1)


@pytest.fixture
def spoil(monkeypatch):
    """``spoil(change)`` has ``change(node, plan, arrays written)`` follow each node on the device "faulty"."""
    run_node, timed = backend.run_node, backend.ReferenceReplay.timed
    choose = {"faulty": FAULTY}.get
    monkeypatch.setattr(
        "tapegraph.cli.commands.diff.choose_target", lambda name, *_, **__: choose(name) or choose_target(name)
    )

    # A session's own plans have no commands.
    monkeypatch.setattr(
        "tapegraph.runtime.plan_cache.PlanCache.plan",
        lambda self, program, sizes, keep: make_plan(self._data, program, sizes, self._target, keep),
    )

    def install(change):
        def run_spoiling(replay, inputs):
            def run_and_spoil(node, memory):
                run_node(node, memory)
                if replay._plan.target == FAULTY:
                    change(node, replay._plan, [memory(buffer) for buffer in node.writes])

            monkeypatch.setattr(backend, "run_node", run_and_spoil)
            return timed(replay, inputs)

        monkeypatch.setattr(backend.ReferenceReplay, "timed", run_spoiling)

    return install


@pytest.fixture
def diff(cli):
    def run(tape, inputs, *arguments, device="faulty", status=0):
        tape.save("model.tape")
        np.savez("inputs.npz", **inputs)
        given = ["-i", "inputs.npz"] if inputs else []
        options = ["--device", device, "--against", "reference"]
        return cli("diff", "model.tape", *given, *options, *arguments, status=status).stdout

    return run


def serves(node, plan, name):
    return any(plan.graph.commands[position].instruction.name == name for position in node.commands)


def test_every_device_agrees_with_the_reference_on_a_training_step(diff, device):
    assert "agree on 27 commands" in diff(cnn(), digits(), "-p", "train", device=device)


def test_devices_agree_on_dropout_and_masked_attention(diff, device):
    assert "agree" in diff(*attention(), device=device)


def test_one_wrong_value_is_found(diff, spoil):
    def change(node, plan, arrays):
        if node.kernel == "convolve" and serves(node, plan, "CONV2D_BACKWARD_DATA"):
            arrays[0][0] += 0.01

    spoil(change)
    text = diff(cnn(), digits(), "-p", "train", status=1)
    assert "command 16 (CONV2D_BACKWARD_DATA, backward, in scope 'features/second') differs in 't_gpu_1_grad'" in text
    assert "error 0.01, tolerance " in text
    assert "at [0, 0, 0, 0]" in text
    assert "1 of 1,200 values" in text


def test_an_id_that_is_written_again_does_not_hide_the_difference(diff, spoil):
    def change(node, plan, arrays):
        if serves(node, plan, "TANH"):
            arrays[0][1] = np.nan

    spoil(change)
    exp, tanh, zero = tg.Op.EXP_ELEMENTWISE, tg.Op.TANH, tg.Op.ZERO_GRAD
    tape = raw_tape([(exp, "a", "b"), (tanh, "a", "b"), (zero, "b")], a=[0.5, 0.25], b=[0.0, 0.0])
    text = diff(tape, {}, status=1)
    assert "command 1 (TANH, forward) differs in 'b'" in text
    assert "nan on reference:1, 0.2449" in text


def test_what_a_command_leaves_of_its_output_is_no_difference(diff):
    total = tg.Op.SUM_REDUCE
    tape = raw_tape([(total, "a", "b"), (tg.Op.TANH, "a", "b"), (total, "a", "b")], a=[0.5, 0.25], b=[3.0, 4.0])
    assert "agree on 3 commands" in diff(tape, {}, device="cpu")


def test_a_small_wrong_step_on_a_large_parameter_is_found(diff, spoil):
    tape = tg.Tape()
    weight = tape.parameter("w", [1.5, 2.5])
    with tape.record("main"):
        weight.sum().backward()
        tg.optim.SGD([weight], lr=1e-4).step()

    def change(node, plan, arrays):
        if serves(node, plan, "SGD_STEP"):
            arrays[0] += 2e-5

    spoil(change)
    assert "(SGD_STEP, update) differs in 'w'" in diff(tape, {}, status=1)


def test_rounding_that_cancels_and_is_amplified_is_no_difference(diff, spoil):
    """The bias has no effect, so its gradient is all rounding, and Adam turns that into a full step."""
    random, tape = np.random.default_rng(0), tg.Tape()
    weight, bias = tape.parameter("w", random.normal(size=(4, 6)).tolist()), tape.parameter("b", [0.5] * 4)
    with tape.record("main"):
        hidden = tg.linear(tape.input("x", (50, 6)), weight, bias)
        centred = hidden - hidden.mean(0)
        (centred * centred * centred).sum().backward()
        tg.optim.Adam([weight, bias], lr=0.1).step()

    def change(node, plan, arrays):
        if node.kernel == "reduce":
            arrays[0] += np.float32(2e-5) * serves(node, plan, "SUM_INTO")

    spoil(change)
    assert "closest: " in diff(tape, {"x": random.normal(size=(50, 6))})


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_gradient_that_is_all_rounding_is_no_difference(diff, dtype):
    tape = tg.Tape()
    with tape.record("main"):
        x = tape.input("x", (600, 40), dtype, requires_grad=True)
        tg.batch_norm(x, None, None, training=True).backward()
        tape.output("gradient", x.grad)
    assert "agree" in diff(tape, {"x": np.random.default_rng(0).normal(3, 1, (600, 40))}, device="cpu")


def test_new_garbage_on_every_run_does_not_pass_as_rounding(diff, spoil):
    random = np.random.default_rng(0)
    spoil(lambda node, plan, arrays: np.add(arrays[0], random.normal(0, 0.01), out=arrays[0], casting="unsafe"))
    assert "command 0 (CONV2D" in diff(cnn(), {"x": digits()["x"]}, status=1)


def test_a_mask_is_no_difference_and_hides_none(diff, spoil):
    tape = tg.Tape()
    mask = tape.state("mask", [0, -np.inf, 0])
    with tape.record("main"):
        tape.output("y", tape.input("x", (3,)) + mask)
    assert "agree" in diff(tape, {"x": [1, 2, 3]})
    spoil(lambda node, plan, arrays: np.add(arrays[0], 0.01, out=arrays[0]))
    assert "2 of 3 values" in diff(tape, {"x": [1, 2, 3]}, status=1)


def test_a_fault_that_only_fusion_brings_out_is_located(diff, spoil):
    def change(node, plan, arrays):
        if node.kernel == "convolve" and serves(node, plan, "RELU_ND") and len(arrays) == 1:
            arrays[0] *= 1.5

    spoil(change)
    text = diff(cnn(), {"x": digits()["x"]}, status=1)
    assert "command 1 (RELU_ND, forward, in scope 'features/first')" in text
    assert "suspect fusion" in text


def test_mistakes_get_a_message(cli):
    cnn().save("cnn.tape")
    assert "--against" in cli("diff", "cnn.tape", "--device", "cpu", status=2).stderr
    assert "missing input" in cli("diff", "cnn.tape", "--device", "cpu", "--against", "cpu", status=1).stderr
    assert "unknown device" in cli("diff", "cnn.tape", "--device", "tpu", "--against", "cpu", status=1).stderr
