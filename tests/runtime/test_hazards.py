"""Programs on which fusing, pruning, overwriting or packing too eagerly would give a wrong result."""

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.runtime.devices import choose_target
from tests.conformance.case import Run
from tests.conformance.guards import replay_poisoned
from tests.support import relative_error

SIDE = 200
ORDER = np.random.default_rng(0).permutation(SIDE)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


# Each reads one tensor twice: cell by cell, and in some other way.
READ_TWICE = {
    "through an index": lambda x, order: x[order] + x,
    "transposed": lambda x, order: x.T - x * 2,
    "in a sum and after it": lambda x, order: x.sum(0) + x[0],
    "as a factor and after the product": lambda x, order: x @ x.T + x,
}


@pytest.mark.parametrize("function", READ_TWICE.values(), ids=READ_TWICE)
def test_a_value_that_is_read_twice(device, function):
    tape, x = tg.Tape(), normal(SIDE, SIDE)
    with tape.record("main"):
        given = tape.input("x", x.shape)
        tape.output("y", function(given * given, tape.state("order", ORDER)))
    for _, returned in replay_poisoned(tape, [Run("main", {"x": x}, {})], choose_target(device, threads=2)):
        assert relative_error(returned["y"], function(np.float64(x) ** 2, ORDER)) < 1e-5


@pytest.mark.parametrize("function", READ_TWICE.values(), ids=READ_TWICE)
def test_an_update_that_reads_its_tensor_twice(device, function):
    tape, start = tg.Tape(), normal(SIDE, SIDE)
    state = tape.state("x", start)
    with tape.record("main"):
        state.copy_(function(state, tape.state("order", ORDER)).expand(SIDE, SIDE))
    with tg.Session(tape, device, threads=2) as session:
        session.run("main")
        expected = np.broadcast_to(function(np.float64(start), ORDER), start.shape)
        assert relative_error(session.read("x"), expected) < 1e-5


def test_a_large_input_is_not_overwritten(device):
    """The CPU reads it where the caller has it."""
    tape, x = tg.Tape(), normal(SIDE, SIDE)
    with tape.record("main"):
        doubled = tape.input("x", x.shape) * 2
        tape.output("y", doubled.sum(0) + doubled.sum(1))
    with tg.Session(tape, device) as session:
        session.run("main", {"x": x})
    np.testing.assert_array_equal(x, normal(SIDE, SIDE))


def test_two_slices_of_one_weight_are_packed_apart(device):
    tape, w, x = tg.Tape(), normal(2, 48, 40), normal(30, 40, seed=1)
    weight = tape.parameter("w", w)
    with tape.record("main"):
        given = tape.input("x", x.shape)
        for half in range(2):
            tape.output(f"y{half}", tg.linear(given, weight[half]))
    with tg.Session(tape, device) as session:
        returned = session.run("main", {"x": x})
    for half in range(2):
        assert relative_error(returned[f"y{half}"], np.float64(x) @ w[half].T) < 1e-5


def test_a_weight_joined_to_an_input_is_no_constant(device):
    """As a class token is. One kernel scales it, for the joined tensor and for another reader."""
    tape, token = tg.Tape(), normal(1, 8)
    weight = tape.parameter("token", token)
    with tape.record("main"):
        scaled = weight * 2
        tape.output("y", tg.cat([scaled, tape.input("x", (3, 8))]).sum(0) * scaled)
    runs = [Run("main", {"x": normal(3, 8, seed=seed)}, {}) for seed in (1, 2)]
    for run, returned in replay_poisoned(tape, runs, choose_target(device, threads=2)):
        assert relative_error(returned["y"], (2 * token + np.float64(run.inputs["x"]).sum(0)) * 2 * token) < 1e-5


def test_a_weight_broadcast_over_the_batch_is_not_kept_between_runs():
    tape = tg.Tape()
    weight = tape.parameter("w", normal(64))
    with tape.record("main"):
        x = tape.input("x", ("batch", 64))
        rows = tg.exp(weight.expand(x.shape))
        tape.output("y", rows.T @ x)
    small, large = (tg.cost(tape, "main", batch=batch, device="cpu").memory for batch in (1000, 2000))
    assert small.packed_bytes == large.packed_bytes


def test_the_winners_of_a_pool_take_no_memory_when_nobody_reads_them():
    tape = tg.Tape()
    with tape.record("main"):
        tape.output("y", tg.max_pool2d(tape.input("x", (1, 8, 8, 16)), 2, layout="NHWC"))
    assert tg.cost(tape, "main", device="cpu").temporary_bytes == (8 * 8 + 4 * 4) * 16 * 4


@pytest.mark.parametrize("device_name", ["cpu", "cuda"])
def test_weights_that_are_being_trained_are_not_kept_packed(device_name):
    """Another program will soon update them, and the copies would only take memory."""
    tape = tg.Tape()
    weight = tape.parameter("w", normal(64, 32, 3, 3))
    for program in ("predict", "train"):
        with tape.record(program):
            tape.output("y", y := tg.conv2d(tape.input("x", (2, 32, 8, 8)), weight, stride=2))
            if program == "train":
                y.sum().backward(accumulate=True)
    predict, train = (tg.cost(tape, program, device=device_name).memory.packed_bytes for program in tape.programs)
    assert (predict >= 64 * 32 * 9 * 4, train) == (True, 0)
