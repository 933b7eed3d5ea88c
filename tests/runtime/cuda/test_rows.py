"""The row kernel: every way of sharing a row among threads, and that it keeps a formula's meaning."""

import numpy as np
import pytest

import tapegraph as tg
from tests.runtime.cpu.test_rows import FUNCTIONS, run, softmax
from tests.runtime.cuda.test_launches import launches_with, plan_of
from tests.support import relative_error

# Part of a warp, a warp, some warps and a block for each row, and then rows that outgrow the registers.
SHAPES = [(2, 2), (9, 9), (21, 128), (77, 301), (3, 1024), (3, 1025), (2, 8191)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", ["softmax", "layer norm", "cross-entropy"])
def test_every_way_of_sharing_a_row(cuda, name, shape):
    function, value, gradient = FUNCTIONS[name]
    x = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    exact = x.astype(np.float64)
    kernels, result = run(function, x, device=cuda)
    assert kernels == ["rows", "reduce"][: 1 + (name == "cross-entropy")]
    assert relative_error(result, value(exact)) < 1e-6
    if shape[1] > 2:  # The norm of two numbers is all but constant, and its gradient is rounding.
        assert relative_error(run(function, x, True, cuda)[1], gradient(exact, exact[::-1])) < 2e-6


def softmaxes(*shapes):
    tape = tg.Tape()
    with tape.record("main"):
        for number, shape in enumerate(shapes):
            tape.output(f"y{number}", tg.softmax(tape.input(f"x{number}", shape), -1))
    return tape


def test_a_few_long_rows_are_split_among_many_blocks(cuda):
    passes = [step for step in plan_of(softmaxes((2, 2**17))).steps if any(each.count == 2**18 for each in step.reads)]
    assert min(step.blocks for step in passes) >= 32
    assert [step.kernel for step in plan_of(softmaxes((500, 2**17))).steps] == ["rows"]
    x = np.random.default_rng(0).standard_normal((2, 50_257)).astype(np.float32)
    assert relative_error(run(FUNCTIONS["softmax"][0], x, device=cuda)[1], softmax(x.astype(np.float64))) < 1e-6


def test_rows_of_different_lengths_share_a_launch(cuda):
    shapes, rng = [(70, 9), (5, 301), (3, 1024), (2, 1500), (3, 2500)], np.random.default_rng(0)
    tape, inputs = softmaxes(*shapes), [rng.standard_normal(shape, np.float32) for shape in shapes]
    assert sorted(map(len, launches_with(plan_of(tape), "rows"))) == [2, 3]
    with tg.Session(tape, cuda) as session:
        found = session.run("main", {f"x{number}": x for number, x in enumerate(inputs)})
    for number, x in enumerate(inputs):
        assert relative_error(found[f"y{number}"], softmax(x.astype(np.float64))) < 1e-6


@pytest.mark.parametrize("length", [37, 150, 1030])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nan_wins_an_extreme_wherever_it_lies(cuda, dtype, length):
    places = np.linspace(0, length - 1, 37).astype(int)
    x = np.tile(np.arange(length, dtype=dtype), (38, 1))
    x[range(37), places] = np.nan
    kernels, result = run(lambda x: (x.amax(1, True) > x) | (x.amin(1, True) < x), x, device=cuda)
    assert kernels == ["rows"]
    np.testing.assert_array_equal(result, np.broadcast_to(np.arange(38)[:, None] == 37, x.shape))


@pytest.mark.parametrize("length", [7, 1030])
def test_a_row_that_is_all_masked_spoils_no_other(cuda, length):
    x = np.random.default_rng(0).standard_normal((5, length)).astype(np.float32)
    x[1, :-1] = x[3] = -np.inf
    with np.errstate(invalid="ignore"):
        expected = softmax(x.astype(np.float64))
    assert np.isnan(expected).any(1).tolist() == [False, False, False, True, False]
    assert relative_error(run(lambda x: tg.softmax(x, -1), x, device=cuda)[1], expected) < 1e-6


@pytest.mark.parametrize("length", [70, 1030])
def test_totals_of_several_types_and_a_number_for_each_row_that_dies(cuda, length):
    """``shift`` and ``count`` could share memory, but all of a row's threads read the one, and one writes the other."""
    x, tape = np.random.default_rng(0).integers(-(2**40), 2**40, (6, length)), tg.Tape()
    with tape.record("main"):
        values, shift = tape.input("x", x.shape, "int64"), tape.input("shift", (6, 1), "int64")
        is_high = values + shift > values.amin(1, True) // 2
        tape.output("count", is_high.sum(1, True) + shift)
    shift = np.arange(6)[:, None] * 2**37
    with tg.Session(tape, cuda) as session:
        count = session.run("main", {"x": x, "shift": shift})["count"]
    np.testing.assert_array_equal(count, (x + shift > x.min(1, keepdims=True) // 2).sum(1, keepdims=True) + shift)
