"""What a new size costs a session, and which plans it keeps."""

import tracemalloc

import numpy as np
import pytest

import tapegraph as tg
from benchmarks.contenders import Work, record
from tapegraph.runtime import kept_plans, plan_cache
from tapegraph.runtime.cpu.replay import CpuReplay
from tapegraph.session import executor_of
from tapegraph.tape import data_of
from tests.robustness.support import counting_tape
from tests.support import relative_error


@pytest.fixture
def planned(monkeypatch):
    """The program and the batch of each plan that is made."""
    made, make_plan = [], plan_cache.make_plan

    def counted(data, program, sizes, *rest):
        made.append((program.name, sizes["batch"]))
        return make_plan(data, program, sizes, *rest)

    monkeypatch.setattr(plan_cache, "make_plan", counted)
    return made


def scale(session, batch, program="scale"):
    return session.run(program, {"x": np.ones((batch, 4))})


def test_a_larger_arena_keeps_the_plans(device, planned):
    batches = [1, 100, 3000]
    with tg.Session(counting_tape(), device) as session:
        planned.clear()  # A GPU's self-test has plans too.
        for batch in batches * 2:
            assert scale(session, batch)["y"].tolist() == [[2] * 4] * batch
    assert planned == [("scale", batch) for batch in batches]


def test_hundreds_of_small_plans_are_kept(planned):
    with tg.Session(counting_tape(), "reference") as session:
        for batch in [*range(1, 201)] * 2:
            scale(session, batch)
    assert len(planned) == 200


def test_the_least_recently_used_goes_but_never_the_last_two_of_a_program(planned, monkeypatch):
    monkeypatch.setattr(kept_plans, "MAX_BYTES", 0)
    with tg.Session(counting_tape(), "reference") as session:
        scale(session, 9, "add")
        for batch in (3, 2, 3, 1, 3, 2):
            scale(session, batch)
        scale(session, 9, "add")
    assert planned == [("add", 9), ("scale", 3), ("scale", 2), ("scale", 1), ("scale", 2)]


def test_copies_that_only_one_size_needs_count_towards_the_bound(monkeypatch):
    monkeypatch.setattr(kept_plans, "MAX_BYTES", 2 << 20)
    tape = tg.Tape()
    table = tape.state("table", np.ones((100, 1024), np.float32))
    with tape.record("main"):
        x = tape.input("x", (1, "length"))
        tape.output("y", x @ table[: x.shape[1]].exp())
    with tg.Session(tape, "cpu") as session:
        for length in range(50, 100):
            assert (
                relative_error(session.run("main", {"x": np.ones((1, length))})["y"], np.full((1, 1024), np.e * length))
                < 1e-5
            )
        assert 1 << 20 < executor_of(session).copies.nbytes < (2 << 20) + kept_plans.FREE_COPIES * 100 * 4096


def test_the_bytes_of_a_plan_are_estimated_within_a_factor_of_two():
    tape = record(Work("Transformer", 2, "Adam"))
    with tg.Session(tape, "cpu", 2) as session:
        executor = executor_of(session)
        executor.prepare(data_of(tape).programs["step"], [(2, 64)] * 2)
        tracemalloc.start()
        try:
            executor.prepare(data_of(tape).programs["step"], [(2, 64)] * 2, ("result",))
            held = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        assert 0.5 < list(executor._plans)[-1].nbytes / held < 2


@pytest.mark.parametrize("bits", ["256", "512"])
def test_no_length_packs_a_large_weight_again(bits, monkeypatch):
    monkeypatch.setenv("TAPEGRAPH_VECTOR_BITS", bits)
    packed, pack = [], CpuReplay._pack
    monkeypatch.setattr(CpuReplay, "_pack", lambda replay, steps: (packed.append(len(steps)), pack(replay, steps)))
    rng, tape = np.random.default_rng(0), tg.Tape()
    weight = rng.standard_normal((768, 384), np.float32)
    with tape.record("main"):
        tape.output("y", tg.linear(tape.input("x", ("length", 384)), tape.parameter("w", weight)))
    with tg.Session(tape, "cpu", 2) as session:
        for length in (12, 13, 21, 31, 128, 37):
            x = rng.standard_normal((length, 384), np.float32)
            assert relative_error(session.run("main", {"x": x})["y"], x.astype(np.float64) @ weight.T) < 1e-5
        assert executor_of(session).copies.nbytes == weight.nbytes
    assert sum(packed) == 1
