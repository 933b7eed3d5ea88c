"""Ctrl-C in the middle of a run. It is raised at a chosen point, so that no test depends on the clock."""

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.runtime.cpu import replay
from tapegraph.runtime.cpu.thread_pool import ThreadPool
from tapegraph.runtime.devices import choose_target
from tapegraph.runtime.plan import make_plan
from tapegraph.runtime.reference import backend as reference
from tapegraph.session import executor_of
from tapegraph.tape import data_of

SIZES = {"late": 2, "middle": 3, "early": 4}


def chain(side, products):
    """Three tensors are updated before, among and after the products. With an identity, a run adds one to each."""
    tape = tg.Tape()
    counters = [tape.state(name, np.zeros(size, np.float32)) for name, size in SIZES.items()]
    with tape.record("main"):
        x = h = tape.input("x", (side, side))
        for number in range(products + 1):
            if number % (products // 2) == 0:
                counter = counters.pop()
                counter.copy_(counter + h[0, 0])
            h = h @ x
    return tape


def counts(session):
    return {float(value) for name in SIZES for value in session.read(name)}


def interrupt(patch, owner, name, call, after=False):
    real, calls = getattr(owner, name), iter(range(10**6))

    def interrupted(*arguments):
        is_chosen = next(calls) == call
        if after or not is_chosen:
            real(*arguments)
        if is_chosen:
            raise KeyboardInterrupt

    patch.setattr(owner, name, interrupted)


def products_by_segment(tape):
    data = data_of(tape)
    plan = make_plan(data, data.programs["main"], {"batch": 1}, choose_target("cpu", 2))
    return [sum(step.kernel == "product" for step in plan.steps[start:stop]) for start, stop in replay.segments(plan)]


def test_a_long_run_can_be_interrupted_about_once_a_kernel_and_a_short_one_is_one_call():
    long = products_by_segment(chain(2048, 100))
    assert sum(long) == 100
    assert max(long) <= 4
    assert products_by_segment(chain(256, 10)) == [10]


@pytest.mark.parametrize("after", [False, True], ids=["before the segment", "after it"])
@pytest.mark.parametrize("segment", [0, 1, -1])
def test_an_interrupted_run_changes_everything_or_nothing(monkeypatch, segment, after):
    monkeypatch.setattr(replay, "SEGMENT_CYCLES", 1)
    tape, inputs = chain(64, 12), {"x": np.eye(64)}
    count = len(products_by_segment(tape))
    assert count > 3
    with tg.Session(tape, "cpu", threads=2) as session:
        session.run("main", inputs)
        with monkeypatch.context() as patch:
            interrupt(patch, ThreadPool, "run", segment % count, after)
            with pytest.raises(KeyboardInterrupt):
                session.run("main", inputs)
        done = 1 + (after and segment == -1)
        assert counts(session) == {done}
        session.run("main", inputs)
        assert counts(session) == {done + 1}


def test_the_reference_undoes_an_interrupted_run_too(monkeypatch):
    with tg.Session(chain(4, 12), "reference") as session:
        session.run("main", {"x": np.eye(4)})
        plan, _ = executor_of(session).prepare(data_of(session.to_tape()).programs["main"], [(4, 4)])
        interrupt(monkeypatch, reference, "run_node", len(plan.steps) - 1)
        with pytest.raises(KeyboardInterrupt):
            session.run("main", {"x": np.eye(4)})
        assert counts(session) == {1}
