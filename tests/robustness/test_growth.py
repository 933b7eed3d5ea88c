"""Work and memory grow in proportion, or not at all."""

import cProfile
import gc
import os
import pstats
import sys

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.runtime import kept_plans
from tapegraph.runtime.devices import choose_target
from tapegraph.runtime.plan import make_plan
from tapegraph.tape import data_of
from tests.robustness.support import counting_tape, output_of, start_python, tape_of_function


def chain(tape, x, index):
    return -x


def layers(tape, x, index):
    return tg.tanh(x @ tape.parameter(f"w{index}", np.eye(4, dtype=np.float32)))


def lookups(tape, x, index):
    return x + tg.embedding(tape.input(f"i{index}", ("batch",), "int64"), tape.tensor("table"))


def many_losses(tape, x, index):
    (tape.tensor("table") * index).backward()
    return x


def calls_by_stage(step, count, path):
    """Function calls stand in for time, which no test can rely on."""
    tape, calls = tg.Tape(), {}

    def counted(stage, work):
        with cProfile.Profile() as profile:
            result = work()
        calls[stage] = pstats.Stats(profile).total_calls
        return result

    def forward():
        x = tape.input("x", ("batch", 4)) @ tape.parameter("table", np.eye(4, dtype=np.float32))
        for index in range(count):
            x = step(tape, x, index)
        return x

    with tape.record("main"):
        counted("backward", counted("record", forward).backward)
        counted("update", tg.optim.SGD(tape.parameters()).step)
    counted("save", lambda: tape.save(path))
    data = data_of(counted("load", lambda: tg.load(path)))
    counted("plan", lambda: make_plan(data, data.programs["main"], {"batch": 2}, choose_target("cpu")))
    return calls


@pytest.mark.parametrize(("step", "count"), [(chain, 400), (layers, 30), (lookups, 60), (many_losses, 100)])
def test_five_times_the_commands_cost_five_times_the_work(tmp_path, step, count):
    _, few, many = (calls_by_stage(step, each, tmp_path / "long.tape") for each in (1, count, 5 * count))
    # In proportion is 5 and quadratic is 25. A chain's first fused kernel is cheaper to plan than the others.
    assert {stage: ratio for stage in few if (ratio := many[stage] / few[stage]) > 6.5} == {}


def test_a_chain_far_deeper_than_the_recursion_limit_runs():
    def deep(x):
        for _ in range(2 * sys.getrecursionlimit() + 1):
            x = -x
        return x

    with tg.Session(tape_of_function(deep, (2,)), "cpu") as session:
        returned = session.run("main", {"x": [1, 2]})
    assert (returned["y"].tolist(), returned["dx"].tolist()) == ([-1, -2], [-1, -1])


def resident_bytes():
    gc.collect()
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def held():
    return np.array([resident_bytes(), sys.getallocatedblocks()])


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")


@on_linux
@pytest.mark.parametrize("batches", [[2] * 100_000, range(540, 40, -1), range(41, 541)], ids=["steps", "down", "up"])
def test_many_steps_and_many_batch_sizes_leave_memory_flat(batches, monkeypatch):
    monkeypatch.setattr(kept_plans, "MAX_BYTES", 400_000)
    rows = np.ones((540, 4), np.float32)
    with tg.Session(counting_tape(), "cpu") as session:
        for batch in range(540, 0, -13):
            session.run("scale", {"x": rows[:batch]})
        session.run("add", {"x": rows[:0:-1] * 0})
        before = held()
        for batch in batches:
            session.run("add", {"x": rows[:batch]})
        grown_bytes, grown_objects = held() - before
        assert session.read("total")[0] == sum(batches)
    assert grown_bytes < 4 << 20
    assert grown_objects < 5000


@on_linux
def test_closing_releases_the_weights_and_the_arena():
    tape, size = tg.Tape(), 64 << 20
    weight = tape.state("w", np.ones(size // 4, np.float32))
    with tape.record("main"):
        tape.output("y", tg.cat([weight, weight[:1]]).sum())
    with tg.Session(tape, "cpu") as session:
        session.run("main")
        while_open = resident_bytes()
    assert while_open - resident_bytes() > 1.9 * size
    assert session.device == "cpu"  # It is still alive, so closing did this.


HUGE = """
import resource, sys, numpy as np, tapegraph as tg
count, marks = 2**30 + 1000, [0, 2**29, 2**30 - 1, 2**30, -1]
if sys.argv[2] == "save":
    tape, value = tg.Tape(), np.zeros(count, np.float32)
    value[marks] = [1, 2, 3, 4, 5]
    huge = tape.state("huge", value)
    with tape.record("main"):
        tape.output("sum", huge.sum())
        tape.output("marks", tg.stack([huge[mark] for mark in marks]))
    tape.save(sys.argv[1])
else:
    tape = tg.load(sys.argv[1])
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 < 1.05 * 4 * count
    print({name: value.tolist() for name, value in tg.Session(tape, "cpu").run("main").items()})
"""


@on_linux
@pytest.mark.skipif(not os.environ.get("TAPEGRAPH_TEST_HUGE"), reason="needs 9 GB of memory: set TAPEGRAPH_TEST_HUGE=1")
def test_a_tensor_over_4_gib_round_trips_and_is_held_once(tmp_path):
    path = tmp_path / "huge.tape"
    try:
        output_of(start_python(HUGE, path, "save"))
        assert output_of(start_python(HUGE, path, "load")) == "{'sum': 15.0, 'marks': [1.0, 2.0, 3.0, 4.0, 5.0]}\n"
    finally:
        path.unlink(missing_ok=True)
