"""Inputs to convolution and pooling that other libraries got wrong. Gradients are of the output's sum."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tapegraph as tg
from tapegraph.opcodes.primitives.nodes import Compute, Convolve
from tapegraph.runtime.devices import choose_target
from tapegraph.runtime.plan import make_plan
from tapegraph.tape import data_of
from tests.support import evaluate

COUNTING = np.arange(25, dtype=np.float32).reshape(1, 1, 5, 5)


def image(rows):
    return np.array(rows, np.float32, ndmin=4)


def test_same_with_an_even_kernel_pads_at_the_end(device):
    y, _ = evaluate(lambda x, w: tg.conv2d(x, w, padding="same"), image([1, 2, 3, 4]), image([1, 10]), device=device)
    assert_array_equal(y, image([21, 32, 43, 4]))


def test_same_allows_for_dilation(device):
    def same(dilation):
        return lambda x, w: tg.conv2d(x, w, padding="same", dilation=dilation)

    y, _ = evaluate(same((2, 3)), image(np.ones((28, 31))), image(np.ones((3, 5))), device=device)
    assert y.shape == (1, 1, 28, 31)
    y, _ = evaluate(same(2), image([1, 2, 3, 4, 5]), image([1, 1, 1]), device=device)
    assert_array_equal(y, image([4, 6, 9, 6, 8]))


def test_output_padding_may_rest_on_the_dilation(device):
    x, w = np.ones((1, 4, 1, 1), np.float32), np.ones((4, 1, 3, 3), np.float32)
    y, (dx, dw) = evaluate(lambda x, w: tg.conv_transpose2d(x, w, dilation=2, output_padding=1), x, w, device=device)
    assert_array_equal(y, image(4 * np.outer([1, 0] * 3, [1, 0] * 3)))
    assert_array_equal(dx, 9 * x)
    assert_array_equal(dw, w)
    with pytest.raises(tg.ShapeError, match=r"output padding \(2, 2\).*stride \(1, 1\).*dilation \(2, 2\)"):
        evaluate(lambda x, w: tg.conv_transpose2d(x, w, dilation=2, output_padding=2), x, w)


def test_ceil_mode_adds_no_window_that_starts_in_the_padding(device):
    y, _ = evaluate(lambda x: tg.max_pool2d(x, 2, 2, 1, ceil_mode=True), COUNTING, device=device)
    assert_array_equal(y, image([[0, 2, 4], [10, 12, 14], [20, 22, 24]]))


# Small windows are unrolled, large ones are reduced, and uneven bins are gathered.
MAXIMA = {
    "unrolled": (2, lambda x: tg.max_pool2d(x, 2, return_indices=True)),
    "reduced": (4, lambda x: tg.max_pool2d(x, 4, return_indices=True)),
    "gathered": (3, lambda x: tg.adaptive_max_pool2d(x, 2, return_indices=True)),
}


def first_window(kind, corner, device):
    """The maximum, index and gradient of the first window, where all but the corner is very low."""
    size, pool = MAXIMA[kind]
    x = image(np.pad(np.array(corner, np.float32), (0, size - 2), constant_values=-np.inf))
    y, (dx,) = evaluate(lambda x: pool(x)[0][..., 0, 0], x, device=device)
    return y.item(), evaluate(lambda x: pool(x)[1], x, device=device)[0][0, 0, 0, 0], dx[0, 0, :2, :2].tolist()


@pytest.mark.parametrize("kind", MAXIMA)
def test_the_first_of_equal_maxima_wins(device, kind):
    assert first_window(kind, [[1, 2], [2, 2]], device) == (2, 1, [[0, 1], [0, 0]])


@pytest.mark.parametrize("kind", MAXIMA)
def test_max_pooling_does_not_hide_nan(device, kind):
    best, index, dx = first_window(kind, [[1, np.nan], [5, 6]], device)
    assert np.isnan(best)
    assert (index, dx) == (1, [[0, 1], [0, 0]])


@pytest.mark.parametrize("kernel", [3, 4])
def test_padding_never_wins_even_against_minus_infinity(device, kernel):
    x = image(np.full((4, 4), -np.inf))
    indices, _ = evaluate(lambda x: tg.max_pool2d(x, kernel, 2, 1, return_indices=True)[1], x, device=device)
    assert_array_equal(indices[0, 0], [[0, 1], [4, 5]])


def test_overlapping_unpool_picks_one_winner(device):
    def round_trip(x):
        return tg.max_unpool2d(*tg.max_pool2d(x, (1, 2), 1, return_indices=True), (1, 2), 1)

    y, (dx,) = evaluate(round_trip, image([1, 5, 2]), device=device)
    assert_array_equal(y, image([0, 5, 0]))
    assert_array_equal(dx, image([0, 1, 0]))


def test_unpool_to_an_odd_size_counts_indices_within_a_plane(device):
    x = np.tile(COUNTING, (2, 3, 1, 1))
    indices, _ = evaluate(lambda x: tg.max_pool2d(x, 2, return_indices=True)[1], x, device=device)
    assert_array_equal(indices, np.tile([[6, 8], [16, 18]], (2, 3, 1, 1)), strict=True)
    y, _ = evaluate(
        lambda x: tg.max_unpool2d(*tg.max_pool2d(x, 2, return_indices=True), 2, output_size=(5, 5)), x, device=device
    )
    assert_array_equal(y, np.where(np.isin(x, [6, 8, 16, 18]), x, 0))


@pytest.mark.parametrize("index", [-1, 4, 2**40])
def test_unpool_refuses_an_index_outside_the_plane_and_changes_nothing(device, index):
    tape = tg.Tape()
    state = tape.state("state", image(np.ones((2, 2))))
    with tape.record("main"):
        state.copy_(tg.max_unpool2d(tape.input("x", (1, 1, 1, 1)), tape.input("i", (1, 1, 1, 1), "int64"), 2))
    with tg.Session(tape, device) as session:
        with pytest.raises(tg.InputError, match=str(index)):
            session.run("main", {"x": image([3]), "i": [[[[index]]]]})
        assert_array_equal(session.read("state"), image(np.ones((2, 2))))


@pytest.mark.parametrize(("count_padding", "expected"), [(True, [1, 3, 2]), (False, [1.5, 3, 4])])
def test_average_pool_divisor(device, count_padding, expected):
    y, _ = evaluate(
        lambda x: tg.avg_pool2d(x, (1, 3), 2, (0, 1), True, count_padding), image([1, 2, 3, 4]), device=device
    )
    assert_allclose(y, image(expected), rtol=1e-6)


def test_an_infinite_cell_spoils_only_the_bins_that_hold_it(device):
    y, _ = evaluate(lambda x: tg.adaptive_avg_pool2d(x, (1, 3)), image([1, np.inf, 3, 5, 7]), device=device)
    assert_array_equal(y, image([np.inf, np.inf, 6]))


EMPTY_BATCH = {
    "conv2d": (lambda x, w: tg.conv2d(x, w), (3, 6, 6)),
    "conv_transpose2d": (lambda x, w: tg.conv_transpose2d(x, w, stride=2), (3, 17, 17)),
    "max_pool2d": (lambda x, w: tg.max_pool2d(x, 5, 1), (3, 4, 4)),
    "max_unpool2d": (lambda x, w: tg.max_unpool2d(*tg.max_pool2d(x, 2, return_indices=True), 2), (3, 8, 8)),
    "avg_pool2d": (lambda x, w: tg.avg_pool2d(x, 3, 2, 1), (3, 4, 4)),
    "global average": (lambda x, w: tg.adaptive_avg_pool2d(x, 1), (3, 1, 1)),
    "adaptive": (lambda x, w: tg.adaptive_avg_pool2d(x, 3) + tg.adaptive_max_pool2d(x, 3), (3, 3, 3)),
    "fold": (lambda x, w: tg.fold(tg.unfold(x, 3), 8, 3), (3, 8, 8)),
    "pad": (lambda x, w: tg.pad(x, (1, 2), "reflect"), (3, 8, 11)),
    "interpolate": (lambda x, w: tg.interpolate(x, 11, mode="bilinear"), (3, 11, 11)),
}


@pytest.mark.parametrize("name", EMPTY_BATCH)
def test_an_empty_batch_gives_an_empty_result(device, name):
    function, shape = EMPTY_BATCH[name]
    x, w = np.zeros((0, 3, 8, 8), np.float32), np.ones((3, 3, 3, 3), np.float32)
    y, (dx, dw) = evaluate(function, x, w, device=device)
    assert (y.shape, dx.shape) == ((0, *shape), x.shape)
    assert dw is None or not dw.any()


def test_unfold_past_two_billion_elements_has_an_exact_plan(device):
    tape = tg.Tape()
    with tape.record("main"):
        tape.output("patches", tg.unfold(tape.input("x", (1, 32, 2800, 2800)), 3, padding=1))
    data, count = data_of(tape), 32 * 9 * 2800 * 2800
    plan = make_plan(data, data.programs["main"], {"batch": 1}, choose_target(device))
    assert plan.graph.results["patches"].buffer.count == count > 2**31
    assert 4 * count < plan.arena_bytes < 4 * count * 1.25


@pytest.mark.parametrize(
    ("convolve", "weight", "multiply_adds"),
    [(tg.conv2d, (12, 2, 3, 3), 5 * 12 * 4 * 5 * 2 * 9), (tg.conv_transpose2d, (6, 4, 3, 3), 5 * 6 * 9 * 11 * 4 * 9)],
)
def test_each_backward_pass_costs_what_the_forward_does(convolve, weight, multiply_adds):
    tape = tg.Tape()
    with tape.record("main"):
        x = tape.input("x", ("batch", 6, 9, 11), requires_grad=True)
        w, b = tape.parameter("w", np.ones(weight, np.float32)), tape.parameter("b", np.ones(12, np.float32))
        convolve(x, w, b, stride=2, groups=3).backward()
    ops = tg.cost(tape, "main", batch=5, device="reference").to_dict()["ops"]
    assert [op["flops"] for op in ops if op["name"].startswith("CONV")] == [2 * multiply_adds] * 3


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("convolve", [tg.conv2d, tg.conv_transpose2d, tg.conv1d])
def test_bias_residual_and_activation_fuse_into_the_convolution(device, convolve, layout):
    tape, dims = tg.Tape(), 1 if convolve is tg.conv1d else 2
    w, b = tape.parameter("w", np.ones((8, 8, 3, 3)[: 2 + dims], np.float32)), tape.parameter("b", [0.0] * 8)
    with tape.record("main"):
        x = tape.input("x", (2, 8, 8, 8)[: 2 + dims])
        tape.output("y", tg.relu(convolve(x, w, b, padding=1, layout=layout) + x))
    data = data_of(tape)
    plan = make_plan(data, data.programs["main"], {"batch": 1}, replace(choose_target(device), fuse=True))
    (fused,) = [node for node in plan.graph.nodes if isinstance(node, Compute) and isinstance(node.core, Convolve)]
    served = [plan.graph.commands[index].instruction.name for index in fused.commands]
    assert {"ADD_ND", "RELU_ND"} < set(served)
    assert plan.graph.persistent["b"] in fused.map.reads
    # Whatever else runs only moves data between layouts.
    others = [node.map.formula.terms for node in plan.graph.nodes if node is not fused]
    assert {term.operation for terms in others for term in terms} <= {"load"}
    assert any(set(fused.commands) <= set(step.commands) for step in plan.steps)
