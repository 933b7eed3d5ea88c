"""What a called program sees of the caller's tensors, and which gradients it leaves."""

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.tape import data_of


@pytest.mark.parametrize("make", [tg.Tape.state, tg.Tape.parameter])
def test_an_input_has_the_value_of_the_calls_line(tape, run, make):
    memory = make(tape, "memory", [5.0])
    with tape.record("swap"):
        x = tape.input("x", (1,))
        memory.copy_(memory * 0)
        tape.output("y", x * x + 1)
        tape.output("x", x)
    with tape.record("main"):
        results = tape.call("swap", {"x": memory})
        for name, result in results.items():
            tape.output(name, result)
        if memory.requires_grad:
            results["y"].backward()
            tape.output("grad", memory.grad)
    assert run(keep=["memory"]) == {"y": [26], "x": [5], "memory": [0]} | (
        {"grad": [10]} if memory.requires_grad else {}
    )


def test_an_input_that_is_returned_is_a_value_of_its_own(tape, run):
    with tape.record("same"):
        tape.output("x", tape.input("x", (1, 1, 1)))
    with tape.record("main"):
        passed = tg.full((1, 1, 1), 3.0)
        returned = tape.call("same", {"x": passed})["x"]
        tg.conv1d(passed, passed, out=passed)
        tape.output("y", tg.cat([returned, passed]).flatten())
    assert run() == {"y": [3, 9]}


@pytest.fixture
def k(tape):
    """With programs that find its gradient, 8, and then leave it, step by it or drop it."""
    k = tape.parameter("k", 4.0)
    for program in ("grad", "step", "zero_grad"):
        with tape.record(program):
            loss = k * k
            loss.backward()
            tape.output("loss", loss)
            tape.output("grad", k.grad)
            if program != "grad":
                getattr(tg.optim.SGD([k], lr=0.125, name="inner"), program)()
    with tape.record("nested"):
        tape.call("grad", {})
    return k


@pytest.mark.parametrize(
    ("before_the_step", "expected"),
    [
        (lambda call, k: call("grad"), 3.2),
        (lambda call, k: call("grad", []), 3.2),
        (lambda call, k: call("nested"), 3.2),
        (lambda call, k: (call("grad"), call("grad")), 2.4),
        (lambda call, k: (k.backward(), call("grad"), k.backward()), 3),
        (lambda call, k: (call("grad"), tg.clip_grad_value_(k, 1)), 3.9),
        (lambda call, k: (call("step"), k.backward()), 2.9),
        (lambda call, k: (call("zero_grad"), k.backward()), 3.9),
        (lambda call, k: (call("grad")["loss"] / 2).backward(), 3.6),
        (lambda call, k: (call("grad"), tg.optim.SGD([k], lr=0.1).step(), call("grad")), 2.56),
    ],
    ids=["once", "no outputs", "nested", "twice", "own too", "clipped", "used up", "dropped", "redone", "two steps"],
)
def test_a_step_uses_the_gradients_that_called_programs_leave(
    tape, k, tmp_path, host_device, before_the_step, expected
):
    tape.save(tmp_path / "saved.tape")
    tape = tg.load(tmp_path / "saved.tape")
    with tape.record("main"):
        before_the_step(lambda program, outputs=None: tape.call(program, {}, outputs), tape.tensor("k"))
        tg.optim.SGD(tape.parameters(), lr=0.1).step()
    assert tg.Session(tape, host_device).run("main", keep=["k"])["k"] == pytest.approx(expected)


def test_each_call_returns_its_own_gradient_and_names_the_loss(tape, k, run):
    with tape.record("main"):
        first, second = tape.call("grad", {}), tape.call("grad", {})
        tape.output("grads", tg.stack([first["grad"], second["grad"], k.grad]))
    assert run() == {"grads": [8, 8, 16]}
    assert data_of(tape).programs["main"].loss == second["loss"].id


def test_a_frozen_parameter_gets_no_gradient_from_a_call(tape, k):
    k.requires_grad_(False)
    with tape.record("main"):
        tape.call("grad", {})
        assert k.grad is None


@pytest.mark.parametrize("returned", [False, True])
def test_a_called_backward_pass_goes_on_through_its_inputs_unless_it_returns_their_gradients(tape, run, returned):
    trunk, head = tape.parameter("trunk", 2.0), tape.parameter("head", 5.0)
    with tape.record("top"):
        x = tape.input("x", (), requires_grad=True)
        (x * head).backward()
        tg.optim.SGD([head], lr=1).step()
        if returned:
            tape.output("dx", x.grad)
    with tape.record("main"):
        features = trunk * trunk
        results = tape.call("top", {"x": features})
        if returned:
            features.backward(results["dx"])
    assert run(keep=["trunk_grad", "head"]) == {"trunk_grad": 20, "head": 1}


def test_an_accumulated_gradient_that_a_call_uses_up_is_gone(tape):
    k = tape.parameter("k", np.float32(4))
    with tape.record("gather"):
        (k * k).backward(accumulate=True)
    with tape.record("apply"):
        tg.optim.Adam([k]).step()
    with tape.record("main"):
        tape.call("gather", {})
        assert k.grad is not None
        tape.call("apply", {})
        with pytest.warns(UserWarning, match="no parameter has a gradient") as caught:
            tg.optim.Adam([k]).step()
    assert caught[0].filename == __file__


@pytest.mark.parametrize(("order", "expected"), [("call", 3), ("call own", 1), ("call zero own", 1), ("own call", 4)])
def test_a_backward_pass_replaces_what_a_called_step_left_unused(tape, run, recwarn, order, expected):
    generator, critic = tape.parameter("generator", 3.0), tape.parameter("critic", 2.0)
    with tape.record("generate"):
        (generator * critic).backward()
        tg.optim.SGD([generator], lr=1).step()
    lines = {"call": lambda: tape.call("generate", {}), "zero": tg.optim.SGD([critic]).zero_grad}
    with tape.record("main"):
        for line in order.split():
            lines.get(line, critic.backward)()
        tape.output("grad", critic.grad)
    assert run() == {"grad": expected}
    assert [(each.filename, "'critic'" in str(each.message)) for each in recwarn] == [(__file__, True)] * (
        order == "call own"
    )


def test_a_called_step_cannot_add_a_runs_gradient_to_an_accumulated_one(tape):
    k = tape.parameter("k", 4.0)
    with tape.record("gather"):
        k.backward(accumulate=True)
    with tape.record("apply"):
        tg.optim.SGD([k]).step()
    with tape.record("main"):
        k.backward()
        with pytest.raises(tg.TapeError, match=r"accumulated gradient of 'k'.*accumulate=True"):
            tape.call("apply", {})


@pytest.mark.parametrize("name", ["passed", "own"])
def test_a_parameter_that_is_returned_keeps_its_gradient_after_a_step(tape, run, name):
    k = tape.parameter("k", 4.0)
    with tape.record("same"):
        tape.output("passed", tape.input("x", ()))
        tape.output("own", k)
    with tape.record("main"):
        before = tape.call("same", {"x": k})[name]
        k.backward()
        tg.optim.SGD([k], lr=1).step()
        (before * before + k).backward()
        tape.output("grad", k.grad)
    assert run() == {"grad": 9}
