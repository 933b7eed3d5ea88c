"""Two reductions in one pass: a mean with its squared deviations, and two sums."""

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.runtime.cuda.planning.pairs import pair_reductions
from tests.runtime.cuda.harness import Bench
from tests.runtime.cuda.test_launches import plan_of
from tests.support import relative_error

# Across rows and along them, with odd ends, in one launch and in two.
LAYOUTS = [((2, 5), (0,)), ((300, 7), (0,)), ((4500, 6), (0,)), ((5, 3, 33), (0, 2)), ((2, 20_001), (1,))]


def normalizing(x, axes):
    """A batch norm's training step, with the axes that it sums over first and last. It stores the exact statistics."""
    tape, x = tg.Tape(), x.T if axes == (1,) else x
    mean, variance = (tape.state(name, np.zeros(x.shape[1], x.dtype)) for name in ("mean", "variance"))
    with tape.record("main"):
        given = tape.input("x", x.shape[::-1], x.dtype).T if axes == (1,) else tape.input("x", x.shape, x.dtype)
        tape.output("y", tg.batch_norm(given, mean, variance, training=True, momentum=1.0))
    return tape


def statistics(x, axes):
    tape = normalizing(x, axes)
    assert {step.kernel for step in plan_of(tape).steps} == {"moments", "map"}
    with tg.Session(tape, "cuda") as session:
        session.run("main", {"x": x})
        return session.read("mean"), session.read("variance")


@pytest.mark.parametrize(("dtype", "offset", "tolerance"), [("float32", 1e5, 1e-6), ("float64", 1e13, 1e-14)])
@pytest.mark.parametrize(("shape", "axes"), LAYOUTS, ids=str)
def test_a_large_mean_costs_the_variance_no_digits(cuda, shape, axes, dtype, offset, tolerance):
    x = (np.random.default_rng(0).standard_normal(shape) + offset).astype(dtype)
    mean, variance = statistics(x, axes)
    exact = x.astype(np.float64) - offset
    np.testing.assert_allclose(mean, exact.mean(axes) + offset, rtol=tolerance)
    np.testing.assert_allclose(variance, exact.var(axes, ddof=1), rtol=tolerance)


def test_neither_does_a_first_element_far_from_the_rest(cuda):
    x = np.random.default_rng(0).standard_normal((4500, 6), np.float32)
    x[0] = 10.0 ** np.arange(1, 7)
    mean, variance = statistics(x, (0,))
    np.testing.assert_allclose(mean, x.mean(0, np.float64), rtol=0, atol=1e-6 * x[0].max() / len(x))
    np.testing.assert_allclose(variance, x.var(0, np.float64, ddof=1), rtol=2e-6)


def test_what_is_not_finite_spoils_only_its_own_channel(cuda):
    x = np.full((300, 7), 3e30, np.float32)
    x[0, 0], x[299, 1], x[0, 2], x[150, 3] = np.nan, np.nan, np.inf, -np.inf
    mean, variance = statistics(x, (0,))
    np.testing.assert_allclose(mean, [np.nan, np.nan, np.inf, -np.inf, 3e30, 3e30, 3e30], rtol=1e-6)
    np.testing.assert_array_equal(variance, [np.nan] * 4 + [0] * 3)


@pytest.mark.parametrize(("shape", "axes"), LAYOUTS, ids=str)
def test_two_sums_over_one_tensor_take_one_pass(cuda, shape, axes):
    bench = Bench()
    x, y = bench.random(shape), bench.random(shape)
    bench.sum(x * y, axes)
    bench.sum(x, axes)
    assert {step.kernel for step in bench.steps()} == {"sums"}
    bench.check()


def test_a_sum_that_overwrites_what_the_other_reads_is_not_paired():
    bench = Bench()
    x, scale = bench.random((6, 6)), bench.random((6,))
    bench.sum(x * scale, [1])
    result = bench.sum(x, [1])
    assert len(pair_reductions(bench.nodes, {})) == 1
    assert pair_reductions(bench.nodes, {result.buffer: scale.buffer}) == bench.nodes


@pytest.mark.parametrize(
    "centre", [lambda total: total / 5, lambda total: total / 6 + 1, lambda total: (total / 6).T], ids=range(3)
)
def test_deviations_from_anything_but_the_mean_are_not_taken_for_moments(cuda, centre):
    tape, x = tg.Tape(), np.random.default_rng(0).standard_normal((6, 6), np.float32)
    with tape.record("main"):
        given = tape.input("x", x.shape)
        deviation = given - centre(given.sum(0, keepdim=True))
        tape.output("y", (deviation * deviation).sum(0))
    with tg.Session(tape, cuda) as session:
        found = session.run("main", {"x": x})["y"]
    assert relative_error(found, ((x - centre(x.sum(0, np.float64, keepdims=True))) ** 2).sum(0)) < 1e-6


def test_a_batch_norm_s_gradient_takes_one_pass_for_its_sums_and_one_for_the_result():
    tape = tg.Tape()
    x, norm = tape.parameter("x", np.zeros((64, 8), np.float32)), tape.add(tg.nn.BatchNorm1d(8))
    with tape.record("main"):
        norm(x).backward(tape.input("dy", x.shape))
        for number, parameter in enumerate(tape.parameters()):
            tape.output(f"gradient{number}", parameter.grad)
    assert [step.kernel for step in plan_of(tape).steps if step.kernel != "map"] == ["moments", "sums"]
