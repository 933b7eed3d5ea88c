"""Writing some slices of a persistent tensor, as a key/value cache does: in place, and undone if the run fails."""

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.runtime.devices import choose_target
from tapegraph.runtime.plan import make_plan
from tapegraph.tape import data_of

START = np.random.default_rng(0).standard_normal((2, 500, 64), np.float32)


def cache_tape(writes):
    """``check`` is an index that is looked at only after the cache has been written and read."""
    tape = tg.Tape()
    cache = tape.state("cache", START)
    with tape.record("step"):
        positions, rows = tape.input("positions", ("length",), "int64"), tape.input("rows", (2, "length", 64))
        for shift in range(writes):
            cache.index_copy_(1, positions + shift, rows * (shift + 1))
        scores = (rows @ cache.transpose(1, 2)).sum(-1)
        tape.output("y", scores.index_select(0, tape.input("check", (1,), "int64") + (scores.sum() > np.inf)))
    return tape


@pytest.mark.parametrize("writes", [1, 2])
def test_a_cache_is_written_at_an_input_s_positions_and_a_failed_run_changes_nothing(device, writes):
    expected, rng = START.copy(), np.random.default_rng(1)
    with tg.Session(cache_tape(writes), device) as session:
        for positions in ([3, 4, 498], [0], [7, 7]):
            rows = rng.standard_normal((2, len(positions), 64), np.float32)
            inputs = {"positions": positions, "rows": rows, "check": [1]}
            for wrong in ({"check": [2]}, {"positions": [*positions[:-1], 500]}):
                with pytest.raises(tg.InputError, match="out of range"):
                    session.run("step", inputs | wrong)
                np.testing.assert_array_equal(session.read("cache"), expected)
            for shift in range(writes):
                expected[:, np.add(positions, shift)] = rows * (shift + 1)
            scores = (rows.astype(float) @ expected.transpose(0, 2, 1)).sum(-1)
            np.testing.assert_allclose(session.run("step", inputs)["y"], scores[1:], atol=1e-3)
            np.testing.assert_array_equal(session.read("cache"), expected)


@pytest.mark.parametrize("device_name", ["reference", "cpu", "cuda"])
@pytest.mark.parametrize("writes", [1, 2])
def test_no_step_copies_the_cache(device_name, writes):
    data = data_of(cache_tape(writes))
    plan = make_plan(data, data.programs["step"], {"batch": 1, "length": 1}, choose_target(device_name))
    assert {step.kernel for step in plan.steps if any(each.count >= START.size for each in step.writes)} == {"scatter"}
    assert plan.arena_bytes < START.nbytes / 4


def test_a_value_read_before_the_write_or_returned_after_it_is_kept(device):
    tape = tg.Tape()
    cache, other = tape.state("cache", np.arange(4, dtype=np.float32)), tape.state("other", np.zeros(4, np.float32))
    with tape.record("step"):
        position, before = tape.input("position", (), "int64"), cache.clone()
        cache.index_copy_(0, position, tg.full((1,), 9.0))
        other.copy_(cache)
        tape.output("between", cache)
        cache.index_copy_(0, position + 1, cache[:1] - 5)
        tape.output("difference", cache - before)
    with tg.Session(tape, device) as session:
        results = session.run("step", {"position": 1})
        assert results["between"].tolist() == session.read("other").tolist() == [0, 9, 2, 3]
        assert results["difference"].tolist() == [0, 8, -7, 0]
        with pytest.raises(tg.InputError):
            session.run("step", {"position": 3})
        assert (session.read("cache").tolist(), session.read("other").tolist()) == ([0, 9, -5, 3], [0, 9, 2, 3])


def test_the_value_between_two_writes_is_kept_until_it_is_read(device):
    tape = tg.Tape()
    cache = tape.state("cache", np.zeros(3, np.float32))
    with tape.record("step"):
        position = tape.input("position", (), "int64")
        between = cache.index_copy_(0, position, tg.ones(1)).clone()
        cache.index_copy_(0, position, tg.full((1,), 5.0))
        tape.output("difference", cache - between)
    with tg.Session(tape, device) as session:
        assert session.run("step", {"position": 1})["difference"].tolist() == [0, 4, 0]


def test_masks_and_integers_are_written_too(device):
    tape = tg.Tape()
    seen, tokens = tape.state("seen", np.zeros(3, bool)), tape.state("tokens", np.zeros(3, np.int64))
    with tape.record("step"):
        position = tape.input("position", (1,), "int64")
        seen.index_copy_(0, position, position >= 0)
        tokens.index_copy_(0, position, position + 2**40)
    with tg.Session(tape, device) as session:
        session.run("step", {"position": [2]})
        assert (session.read("seen").tolist(), session.read("tokens").tolist()) == ([0, 0, 1], [0, 0, 2**40 + 2])


def test_a_source_of_another_shape_is_refused():
    with pytest.raises(tg.ShapeError, match=r"the source .* needs the shape \(2, 3\)"), (tape := tg.Tape()).record("a"):
        tg.index_copy(tape.input("x", (2, 5)), 1, tape.input("i", (3,), "int64"), tape.input("source", (1, 3)))
