"""Each parameter has the count of its own updates, as in PyTorch."""

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.runtime.devices import choose_target
from tapegraph.runtime.plan import make_plan
from tapegraph.tape import data_of
from tests.released import cnn
from tests.released.saved import FOLDER, runs_of
from tests.support import relative_error

OPTIMIZERS = [
    ("Adam", {"lr": 0.05}),
    ("AdamW", {"lr": 0.05, "amsgrad": True}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.5}),
    ("RMSprop", {"momentum": 0.5}),
]


def record(tape, program, used, kind="Adam", **settings):
    with tape.record(program):
        sum((tape.tensor(name) - 3) ** 2 for name in used).backward()
        getattr(tg.optim, kind)(tape.parameters(), **settings).step()


def after(tape, *programs):
    with tg.Session(tape, "reference") as session:
        for program in programs:
            session.run(program)
        return session.to_tape()


@pytest.mark.parametrize(
    ("kind", "settings", "expected"), [("Adam", {}, -0.2), ("SGD", {"momentum": 0.9, "dampening": 0.5}, -0.312)]
)
def test_an_unfrozen_parameter_starts_at_its_first_step(tape, device, kind, settings, expected):
    head, trunk = tape.parameter("head", 0.0), tape.parameter("trunk", 0.0)
    for program in ("head", "both"):
        trunk.requires_grad_(program == "both")
        with tape.record(program):
            (head + trunk).backward()
            getattr(tg.optim, kind)([head, trunk], lr=0.05, **settings).step()
    with tg.Session(tape, device) as session:
        for program in ["head"] * 30 + ["both"] * 4:
            session.run(program)
        assert (session.read("trunk"), session.read("step")) == (pytest.approx(expected, abs=1e-3), 34)


@pytest.mark.parametrize(("kind", "settings"), OPTIMIZERS)
@pytest.mark.parametrize(
    "history",
    [
        "p=a q=ab p p q p q",
        "p=abc q=a r=bc q q p r p q",
        "p=ab p p q=b q q p r=abc r p r",
        "p=abc p p p=a p p p=b p p=abc p p",
        "p=a p q=bc q q r=b r r q=c q q=ab q",
    ],
)
def test_programs_of_different_parameters_train_as_in_pytorch(torch, tape, tmp_path, kind, settings, history):
    """``p=ab`` records a program that uses ``a`` and ``b``, and ``p`` runs it. The tape is saved in between."""
    peers = {name: torch.tensor(0.5, dtype=torch.float64, requires_grad=True) for name in "abc"}
    optimizer, uses, steps = getattr(torch.optim, kind)(peers.values(), **settings), {}, 0
    for name in peers:
        tape.parameter(name, np.float64(0.5))
    for program, _, used in (event.partition("=") for event in history.split()):
        if used:
            uses[program] = used
            record(tape, program, used, kind, **settings)
            continue
        after(tape, program).save(tmp_path / "saved.tape")
        tape, steps = tg.load(tmp_path / "saved.tape"), steps + 1
        optimizer.zero_grad()
        sum((peers[name] - 3) ** 2 for name in uses[program]).backward()
        optimizer.step()
    values = data_of(tape).values
    assert [values[name] for name in peers] == pytest.approx([peer.item() for peer in peers.values()], rel=1e-11)
    assert values["step"] == steps


def test_called_steps_and_several_steps_of_one_program_count_too(tape):
    for name in "ab":
        tape.parameter(name, 0.0)
    record(tape, "both", "ab", lr=0.1)
    with tape.record("main"):
        for _ in range(5):
            ((tape.tensor("a") - 3) ** 2).backward()
            tg.optim.Adam(tape.parameters(), lr=0.1).step()
        tape.call("both", {})
    # Adam's first step is as long as its rate.
    assert data_of(after(tape, "main")).values["b"] == pytest.approx(0.1)


def test_a_released_tape_goes_on_from_its_count_in_a_new_program():
    path = FOLDER / f"{cnn.NAME}.tape"
    tape, step = tg.load(path), runs_of(path)[1]
    before = bytes(tape.commands("train"))
    with tape.record("more"):
        logits = tape.call("predict", {"x": tape.input("x", ("batch", 1, 8, 8))})["logits"]
        logits.sum().backward()
        tg.optim.Adam(tape.parameters(), lr=0.01).step()
    assert bytes(tape.commands("train")) == before
    with tape.record("head"):
        tape.tensor("5.bias").backward()
        tg.optim.Adam(tape.parameters(), lr=0.01).step()
    with tg.Session(tape, "reference") as session:
        returned = session.run("train", step.inputs, step.expected)
    assert max(relative_error(returned[name], step.expected[name]) for name in returned) < 1e-5


def test_state_that_sat_out_a_released_tapes_steps_starts_at_its_first(tape, monkeypatch):
    for name in "ab":
        tape.parameter(name, 0.0)
    with monkeypatch.context() as released:
        released.setattr("tapegraph.tape.assign_step_counts", lambda *_: None)
        record(tape, "first", "a", lr=0.1)
        record(tape, "second", "ab", lr=0.1)
    tape = after(tape, *["first"] * 9)
    record(tape, "third", "ab", lr=0.1)
    assert data_of(after(tape, "third")).values["b"] == pytest.approx(0.1)


def test_writing_the_step_moves_the_bias_correction(tape):
    tape.parameter("a", 0.0)
    record(tape, "main", "a", lr=0.1)
    with tg.Session(tape, "reference") as session:
        session.write("step", 10**6)
        assert session.run("main", keep=["a"])["a"] == pytest.approx(0.1 * 0.1 / 0.001**0.5)


def test_counts_take_no_launch_for_each_parameter():
    def launches(parameters):
        """Of a step on all parameters: alone on its tape, and then beside a step on every other one."""
        tape, counts = tg.Tape(), []
        weights = [tape.parameter(f"w{i}", np.zeros(4, np.float32)) for i in range(parameters)]
        for program, used in (("all", weights), ("some", weights[::2])):
            with tape.record(program):
                tg.cat(used).backward(tape.input("g", (4 * len(used),)))
                tg.optim.Adam(weights).step()
            data = data_of(tape)
            counts.append(len(make_plan(data, data.programs["all"], {"batch": 1}, choose_target("cuda")).launches))
        return counts

    assert launches(40) == launches(4)


def test_a_parameter_that_accumulated_before_it_was_frozen_is_not_updated(tape):
    head, trunk = tape.parameter("head", 1.0), tape.parameter("trunk", 1.0)
    for program in ("both", "head"):
        trunk.requires_grad_(program == "both")
        with tape.record(program):
            (head + trunk).backward(accumulate=True)
    with tape.record("apply"):
        tg.optim.SGD([head, trunk], lr=0.25, weight_decay=1).step()
    values = data_of(after(tape, "head", "apply")).values
    assert (values["head"], values["trunk"]) == (0.5, 1)


def test_a_step_counts_although_the_value_before_it_is_an_output(tape):
    weight = tape.parameter("weight", 0.0)
    for program in ("first", "second"):
        with tape.record(program):
            if program == "first":
                tape.output("before", weight)
            weight.backward()
            tg.optim.Adam([weight], lr=0.1).step()
    # With a constant gradient, each of Adam's steps is as long as its rate.
    assert data_of(after(tape, "first", "first", "second")).values["weight"] == pytest.approx(-0.3)
