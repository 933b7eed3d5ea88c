"""Row kernels: which work becomes one, and that it keeps its meaning."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.runtime.devices import choose_target
from tapegraph.runtime.executor import Executor
from tapegraph.runtime.plan import make_plan
from tapegraph.tape import data_of
from tests.support import relative_error


def run(function, x, with_gradient=False, device="cpu"):
    """The kernels that touch as much as ``x``, and the result, or the gradient of its product with ``x`` reversed."""
    tape = tg.Tape()
    operand = tape.parameter("x", x)
    with tape.record("main"):
        y = function(operand)
        if with_gradient:
            y.backward(tape.state("dy", x[::-1].copy()) if y.ndim else None)
        tape.output("y", y)
        tape.output("result", operand.grad if with_gradient else y)
    data, target = data_of(tape), replace(choose_target(device, 2), guard_bytes=64)
    steps = make_plan(data, data.programs["main"], {"batch": 1}, target).steps
    with closing(Executor(data, target)) as executor:
        result = executor.run("main", {})["result"]
    return [step.kernel for step in steps if any(each.count == x.size for each in step.reads)], result


def softmax(x):
    grown = np.exp(x - x.max(-1, keepdims=True))
    return grown / grown.sum(-1, keepdims=True)


def mean(x):
    return x.mean(-1, keepdims=True)


def normed(x):
    return x / np.sqrt(mean(x * x) + 1e-5)


def normed_slope(x, dy):
    return (dy - normed(x) * mean(dy * normed(x))) / np.sqrt(mean(x * x) + 1e-5)


def centred(x):
    return x - mean(x)


# The function, its value, and its gradient.
FUNCTIONS = {
    "softmax": (
        lambda x: tg.softmax(x, -1),
        softmax,
        lambda x, dy: softmax(x) * (dy - mean(dy * softmax(x)) * x.shape[1]),
    ),
    "log softmax": (
        lambda x: tg.log_softmax(x, -1),
        lambda x: np.log(softmax(x)),
        lambda x, dy: dy - softmax(x) * dy.sum(-1, keepdims=True),
    ),
    "layer norm": (
        lambda x: tg.layer_norm(x, x.shape[-1:]),
        lambda x: normed(centred(x)),
        lambda x, dy: centred(normed_slope(centred(x), dy)),
    ),
    "rms norm": (lambda x: tg.rms_norm(x, x.shape[-1:], eps=1e-5), normed, normed_slope),
    "cross-entropy": (
        lambda x: tg.cross_entropy(x, tg.arange(x.shape[0])),
        lambda x: -np.log(softmax(x).diagonal()).mean(),
        lambda x, dy: (softmax(x) - np.eye(*x.shape)) / len(x),
    ),
}


@pytest.mark.parametrize("shape", [(9, 9), (77, 301), (3, 5001)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_pass_is_one_kernel(name, shape):
    function, value, gradient = FUNCTIONS[name]
    x = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    exact, gathers = x.astype(np.float64), name == "cross-entropy"
    kernels, result = run(function, x)
    assert kernels == ["rows", "reduce"][: 1 + gathers]
    assert relative_error(result, value(exact)) < 1e-6
    kernels, result = run(function, x, with_gradient=True)
    assert len(kernels) <= 2 + gathers
    assert relative_error(result, gradient(exact, exact[::-1])) < 2e-6


@pytest.mark.parametrize("axes", [(0, 1), (1, 0), (0, 0), (1, 1)])
@pytest.mark.parametrize("keepdim", [False, True])
def test_a_square_keeps_its_rows_and_columns_apart(axes, keepdim):
    x = np.random.default_rng(0).standard_normal((12, 12)).astype(np.float32)
    _, result = run(lambda x: x - (x * x.sum(axes[0], keepdim)).amax(axes[1], keepdim), x)
    assert relative_error(result, x - (x * x.sum(axes[0], keepdims=keepdim)).max(axes[1], keepdims=keepdim)) < 1e-6


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nan_wins_an_extreme_wherever_it_lies(dtype):
    x = np.where(np.eye(38, 37), np.nan, np.arange(37)).astype(dtype)
    kernels, result = run(lambda x: (x.amax(1, True) > x) | (x.amin(1, True) < x), x)
    assert kernels == ["rows"]
    np.testing.assert_array_equal(result, np.broadcast_to(np.arange(38)[:, None] == 37, x.shape))
