"""Repeated work is planned once, and the plan is the one that planning each part by itself gives."""

import gc
import threading

import numpy as np
import pytest

import tapegraph as tg
from benchmarks.contenders import Work, record
from tapegraph.opcodes.primitives import builder, patterns
from tapegraph.runtime import fusion
from tapegraph.runtime.collector import collector_paused
from tapegraph.runtime.cpu import planning
from tapegraph.runtime.devices import choose_target
from tapegraph.runtime.plan import make_plan
from tapegraph.runtime.printer import planning_text
from tapegraph.tape import data_of


def tape_of(function, *shapes):
    tape = tg.Tape()
    with tape.record("step"):
        inputs = [tape.input(f"x{index}", shape, requires_grad=True) for index, shape in enumerate(shapes)]
        for index, result in enumerate(function(tape, *inputs)):
            tape.output(f"y{index}", result)
    return tape


def recurrent(tape, x):
    y, _ = tape.add(tg.nn.LSTM(8, 40, bidirectional=True))(x)
    tg.dropout(y, 0.5).sum().backward()
    return [x.grad]


def same_and_other_operands(tape, a, b):
    """Commands of one form, whose operands or results turn out to be one buffer in some and not in others."""
    results = [a * b, a * a.reshape(4, 4), b * a, a * b, a @ a.t(), a @ b.t(), a.exp() * a.exp(), a.exp() * b.exp()]
    for x in (a, a, b, a.exp()):
        results += [tg.softmax(x, 1), tg.sigmoid(x), tg.layer_norm(x, (4,))]
    sum(results).sum().backward()
    return [*results, a.grad, b.grad]


def shared_weights(tape, x):
    first, second = (tape.parameter(name, np.ones((32, 32, 3, 3), np.float32)) for name in "vw")
    for weight in (first, second, first, first):
        x = tg.conv2d(x, weight, padding=1)
    return [x]


TAPES = {
    "recurrent": lambda: tape_of(recurrent, (4, 3, 8)),
    "operands": lambda: tape_of(same_and_other_operands, (4, 4), (4, 4)),
    "shared weights": lambda: tape_of(shared_weights, (2, 32, 8, 8)),
    "transformer": lambda: record(Work("Transformer", 2, "Adam")),
}


def plan_of(tape, device="cpu"):
    data = data_of(tape)
    return make_plan(data, data.programs["step"], {"batch": 2}, choose_target(device, 2))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", TAPES)
def test_the_memos_change_no_plan(name, device, monkeypatch):
    tape = TAPES[name]()

    def planned():
        data, plan = data_of(tape), plan_of(tape, device)
        text = planning_text(data, data.programs["step"], {"batch": 2}, choose_target(device, 2))
        return text, [patterns.pattern_of(step)[0] for step in (*plan.packing, *plan.steps)]

    memoised = planned()
    monkeypatch.setattr(patterns.Memo, "keep", lambda *_: None)
    assert planned() == memoised


@pytest.mark.parametrize(("owner", "stage"), [(builder, "flatten"), (fusion, "_merged"), (planning, "_add_node")])
def test_more_layers_of_one_shape_are_no_more_work(owner, stage, monkeypatch):
    def calls(layers):
        def network(tape, x):
            for index in range(layers):
                x = x + tg.softmax(x @ tape.parameter(f"w{index}", np.ones((8, 8), np.float32)), 1)
            return [x]

        counted.clear()
        plan_of(tape_of(network, (4, 8)))
        return len(counted)

    counted, original = [], getattr(owner, stage)
    monkeypatch.setattr(owner, stage, lambda *arguments: counted.append(1) or original(*arguments))
    assert calls(20) == calls(4) > 0


def test_zeros_of_both_signs_are_two_patterns(device):
    tape = tape_of(lambda tape, a, b: [1 / (a * 0.0), 1 / (b * -0.0)], (3,), (3,))
    with tg.Session(tape, device) as session:
        found = session.run("step", {"x0": np.ones(3), "x1": np.ones(3)})
    assert (found["y0"].tolist(), found["y1"].tolist()) == ([np.inf] * 3, [-np.inf] * 3)


def test_a_repeated_lookup_checks_its_own_indices():
    tape = tg.Tape()
    table = tape.parameter("table", np.eye(3, dtype=np.float32))
    with tape.record("step"):
        first, second = (tape.input(name, (2,), "int64") for name in ("first", "second"))
        tape.output("y", sum(tg.embedding(indices, table) for indices in (first, first, second)))
    with tg.Session(tape, "reference") as session, pytest.raises(tg.InputError, match="'second' holds 3"):
        session.run("step", {"first": [0, 1], "second": [2, 3]})


def test_overlapping_pauses_leave_the_collector_as_it_was():
    inside, over = threading.Event(), threading.Event()

    def other():
        with collector_paused():
            inside.set()
            over.wait()

    thread = threading.Thread(target=other)
    with collector_paused():
        thread.start()
        inside.wait()
        assert not gc.isenabled()
    over.set()
    thread.join()
    assert gc.isenabled()

    gc.disable()
    try:
        plan_of(TAPES["shared weights"]())
        assert not gc.isenabled()
    finally:
        gc.enable()
